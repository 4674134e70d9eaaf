"""What `embed` and `predict` share: their settings, and their care for files."""

import os
from collections.abc import Callable, Sequence

from pydantic import PositiveInt

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.data.inputs import FilePart, InputOptions, InputPart, list_inputs

_PROBLEMS_SHOWN = 20


class FilesConfig(InputOptions):
    device: str = "auto"
    tokens: PositiveInt | None = None


def checked_inputs(
    paths: Sequence[str], output: str, config: FilesConfig
) -> tuple[list[InputPart], Callable[[str], None]]:
    """The inputs, and a function that refuses to let a URL replace one of them."""
    if not paths:
        raise UserError("name at least one file, folder or shard set")
    parts = list_inputs(paths, config)
    files = {_real(part.url) for part in parts if isinstance(part, FilePart)}

    def refuse_input(url: str) -> None:
        if _real(url) in files:
            raise UserError(f"{url} is one of the inputs: choose another output")

    refuse_input(output)
    _check_writable(output)
    return parts, refuse_input


def report_problems(problems: Sequence[str], written: int) -> None:
    """Call last: the clouds that could be read are written even if others could not."""
    if not problems:
        return
    lines = list(dict.fromkeys(problems))
    rest = [f"and {len(lines) - _PROBLEMS_SHOWN:,} more"] if len(lines) > _PROBLEMS_SHOWN else []
    outcome = [f"The output holds the other {written:,} clouds."] if written else []
    raise UserError("\n".join([*lines[:_PROBLEMS_SHOWN], *rest, *outcome]))


def _real(url: str) -> str:
    url = storage.absolute(url)
    return os.path.realpath(url) if storage.is_local(url) else url


def _check_writable(output: str) -> None:
    """Before the work, not after it."""
    if not storage.is_local(output):
        return
    path = storage.absolute(output)
    if not output.endswith("/"):
        if os.path.isdir(path):
            raise UserError(f"-o {output} is a folder")
        path = os.path.dirname(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    if not (os.path.isdir(path) and os.access(path, os.W_OK)):
        raise UserError(f"cannot write {output}: {path} is not a writable folder")
