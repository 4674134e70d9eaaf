"""What users are told: errors that print without a traceback, and no credentials."""

import re

_USER_INFO = re.compile(r"(?<=://)[^\s/\"']+(?=@)")
_QUERY = re.compile(r"(://[^\s?\"']*\?)[^\s\"']+")


class UserError(ValueError):
    """A mistake in settings or input. The message names the cause and, if it can, the fix."""


class WorkerDiedError(UserError):
    """A task killed its worker each time it was tried."""

    def __str__(self) -> str:
        return "a worker kept dying, perhaps for lack of memory: fewer workers= need less"


def redact(text: str) -> str:
    """Blank the user, password and query of every URL in the text."""
    return _QUERY.sub(r"\1***", _USER_INFO.sub("***", text))
