"""Keep credentials out of what is printed, stored or tracked."""

import re

_USER_INFO = re.compile(r"(?<=://)[^\s/\"']+(?=@)")
_QUERY = re.compile(r"(://[^\s?\"']*\?)[^\s\"']+")


def redact(text: str) -> str:
    """Blank the user, password and query of every URL in the text."""
    return _QUERY.sub(r"\1***", _USER_INFO.sub("***", text))
