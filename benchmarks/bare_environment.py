"""A virtual environment that links to a few of this one's packages, and so lacks all others."""

import venv
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def make_bare_environment(folder: Path, packages: Iterable[str]) -> str:
    """Link `packages` and what they require. Returns the environment's interpreter."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    waiting, seen = list(map(Requirement, packages)), set()
    while waiting:
        wanted = waiting.pop()
        package = metadata.distribution(wanted.name)
        for entry in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
            if not (site / entry).is_symlink():
                (site / entry).symlink_to(str(package.locate_file(entry)))
        for extra in {"", *wanted.extras}:
            if (package.name, extra) not in seen:
                seen.add((package.name, extra))
                needs = map(Requirement, package.requires or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return str(folder / "bin" / "python")
