"""Which code this is, and where it keeps what is slow to make again, even with a read-only home."""

import functools
import hashlib
import os
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path


@functools.cache
def code_digest() -> str:
    """Of the package's sources: an edited checkout keeps its version number."""
    code = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        code.update(file.read_bytes())
    return code.hexdigest()[:8]


def installed_version(package: str) -> str:
    """Empty if the package is absent."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return ""


def usual_cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("STRUMAMBA_CACHE") or home / "strumamba")


def cache_folder(name: str) -> Path | None:
    """A folder that this user can write to: in their cache, or else among the temporary files."""
    if _is_writable(folder := usual_cache() / name):
        return folder
    with suppress(OSError):
        own = Path(tempfile.gettempdir(), f"strumamba-{os.getuid()}")
        own.mkdir(mode=0o700, exist_ok=True)
        # Anyone could have made it first.
        if own.lstat().st_uid == os.getuid() and _is_writable(own / name):
            return own / name
    return None


def give_triton_a_cache() -> None:
    """Triton compiles nothing if it cannot write to its folder."""
    usual = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton")
    if os.environ.get("TRITON_CACHE_DIR") or _is_writable(usual):
        return
    if folder := cache_folder("triton"):
        os.environ["TRITON_CACHE_DIR"] = str(folder)


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK | os.X_OK)
