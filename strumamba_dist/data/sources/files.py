"""From a source's file to its named, upright clouds: for sharding and inference alike."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pydantic import PositiveFloat, PositiveInt

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Axis, Cloud
from strumamba_dist.data.readers import count_clouds, read_chunks, read_clouds
from strumamba_dist.data.readers.contents import ReadOptions, spans


class SourceOptions(ReadOptions):
    recipe: str = "auto"  # a recipe's name, the path of a YAML file, or "none"
    up_axis: Axis | None = None  # of the source; else the recipe's, the format's, or z
    class_folders: bool = True  # whether a user's folders name classes
    tile_size: PositiveFloat | None = None  # the side of a square column, in source units
    tile_points: PositiveInt | None = None  # the most points in a tile
    keep_points: PositiveInt | None = None  # larger clouds and tiles are thinned to this
    min_points: PositiveInt = 1  # smaller ones are left out, and reported

    @property
    def cuts_tiles(self) -> bool:
        return self.tile_size is not None or self.tile_points is not None


class SourceFile(NamedTuple):
    """A source file, or the clouds `start` to `stop` of one that holds a stack."""

    name: str
    size: int = 0
    split: str = "train"
    label: int | None = None  # None leaves it to the file
    parts_file: str | None = None  # one label a line, for each point of the file
    part_shift: int = 0  # from the numbers in `parts_file` to part ids
    label_column: int | None = None
    start: int = 0
    stop: int | None = None

    def divided(self, clouds: int, step: int) -> list["SourceFile"]:
        """A stack of `clouds`, `step` at a time."""
        return [
            self._replace(
                size=self.size * (at.stop - at.start) // clouds, start=at.start, stop=at.stop
            )
            for at in spans(0, clouds, step)
        ]


@dataclass(frozen=True)
class Layout:
    """What each file of a source is: its split, its class and its part labels."""

    title: str
    files: Iterable[SourceFile]  # can be read once
    label_names: list[str] = field(default_factory=list)
    labels_in_files: bool = False
    part_names: list[str] = field(default_factory=list)
    category_parts: list[list[int]] = field(default_factory=list)  # if the data set fixes them
    up_axis: Axis | None = None
    expected: dict[str, int] = field(default_factory=dict)


def stack_size(url: str, options: ReadOptions) -> int:
    """Zero for a file of one cloud, and for a bad one, which is reported when it is read."""
    try:
        return count_clouds(url, options) or 0
    except UserError:
        return 0


def clouds_of(
    file: SourceFile, url: str, options: ReadOptions, up_axis: Axis | None, *, chunked: bool = False
) -> Iterator[Iterator[Cloud]]:
    """Each cloud of the file at `url`: whole, or in chunks if `chunked` and it is no stack."""

    def named(name: str, chunks: Iterable[Cloud]) -> Iterator[Cloud]:
        return (replace(chunk, name=name, source=file.name).upright(up_axis) for chunk in chunks)

    if file.label_column is not None and options.label_column is None:
        options = options.model_copy(update={"label_column": file.label_column})
    if chunked and count_clouds(url, options) is None:
        yield named(file.name, read_chunks(url, options))
        return
    clouds = read_clouds(url, options, file.start, file.stop)
    if not (first_two := list(itertools.islice(clouds, 2))):
        raise UserError(f"{url}: it holds no clouds")
    is_stack = file.stop is not None or len(first_two) == 2
    for number, cloud in enumerate(itertools.chain(first_two, clouds), file.start):
        yield named(f"{file.name}#{number}" if is_stack else file.name, [cloud])
