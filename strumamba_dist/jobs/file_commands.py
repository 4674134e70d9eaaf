"""What `embed` and `predict` share: their arguments, and their care for files."""

import os
import re
from collections.abc import Sequence
from typing import TypeVar

from pydantic import PositiveInt

from strumamba_dist import storage
from strumamba_dist.errors import UserError
from strumamba_dist.inference.sources import FilePiece, Piece, SourceOptions, list_pieces
from strumamba_dist.jobs.config import resolve_config

_SETTING = re.compile(r"[a-z_][a-z0-9_.]*=")
_PROBLEMS_SHOWN = 20


class FileCommandConfig(SourceOptions):
    device: str = "auto"
    tokens: PositiveInt | None = None


Config = TypeVar("Config", bound=FileCommandConfig)


def parse_inputs(
    cls: type[Config], arguments: Sequence[str], output: str
) -> tuple[list[Piece], Config]:
    """Paths and `key=value` settings. An existing file's name may look like a setting."""
    settings = [text for text in arguments if _SETTING.match(text) and not os.path.exists(text)]
    config = resolve_config(cls, None, settings)
    paths = [text for text in arguments if text not in settings]
    if not paths:
        raise UserError("name at least one file, folder or shard set")
    pieces = list_pieces(paths, config)
    refuse_replacing_input(output, input_files(pieces))
    _check_writable(output)
    return pieces, config


def input_files(pieces: Sequence[Piece]) -> set[str]:
    return {_real(piece.url) for piece in pieces if isinstance(piece, FilePiece)}


def refuse_replacing_input(output: str, inputs: set[str]) -> None:
    if _real(output) in inputs:
        raise UserError(f"{output} is one of the inputs: choose another output")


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
