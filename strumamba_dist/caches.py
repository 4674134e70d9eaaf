"""Where to keep what is only slow to make again, also when the home folder is read-only."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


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
