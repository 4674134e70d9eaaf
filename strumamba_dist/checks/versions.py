"""Which code this process runs."""

import functools
import hashlib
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
