"""What every layout gives."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    """A source file, or the clouds `start` to `stop` of one that holds a stack."""

    file: str
    size: int
    split: str
    label: int | None = None  # None leaves it to the file
    parts_file: str | None = None  # one label a line, for each point of `file`
    part_shift: int = 0  # from the numbers in `parts_file` to part ids
    label_column: int | None = None
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Layout:
    title: str
    entries: Iterable[Entry]  # can be read once
    label_names: list[str] = field(default_factory=list)
    labels_in_files: bool = False
    part_names: list[str] = field(default_factory=list)
    category_parts: list[list[int]] = field(default_factory=list)  # if the data set fixes them
    up_axis: str | None = None
    expected: dict[str, int] = field(default_factory=dict)


def listed_lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]
