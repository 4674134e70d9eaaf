"""Files, folders and shard sets as named clouds, in pieces that any process can read."""

import io
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from strumamba_dist import storage
from strumamba_dist.data.axes import to_z_up
from strumamba_dist.data.listing import Listing
from strumamba_dist.data.readers import ReadOptions, count_clouds, read_clouds
from strumamba_dist.data.readers.contents import Axis
from strumamba_dist.data.recipes import find_recipe, holds_points
from strumamba_dist.data.report import Report
from strumamba_dist.data.samples import Samples, open_samples
from strumamba_dist.data.shard_set import ShardSet, is_shard_set
from strumamba_dist.errors import UserError
from strumamba_dist.inference.clouds import checked_cloud
from strumamba_dist.redaction import redact

_PIECE_CLOUDS = 512


class SourceOptions(ReadOptions):
    # Of the files; else a known data set's, the format's, or z. Shards are upright already.
    up_axis: Axis | None = None
    # Of a shard set; by default all its splits.
    split: str | None = None
    labels: bool = False


class NamedCloud(NamedTuple):
    key: str
    points: np.ndarray  # (n, 3), finite, z up
    up_axis: str  # of the source
    origin: tuple[float, float, float] = (0, 0, 0)
    category: str | None = None

    def source_points(self) -> np.ndarray:
        """(n, 3) float64 in the source's own coordinates."""
        return (self.points + np.array(self.origin, float)) @ to_z_up(np.eye(3), self.up_axis).T


@dataclass(frozen=True)
class FilePiece:
    """A file's one cloud, or some of its stack."""

    url: str
    key: str
    options: SourceOptions
    stacked: range | None

    def __len__(self) -> int:
        return len(self.stacked or [0])

    def read(self, problems: list[str]) -> Iterator[NamedCloud]:
        """What cannot be read is left out, and its cause added to `problems`."""
        numbers = self.stacked or range(1)
        try:
            clouds = read_clouds(self.url, self.options, numbers.start, numbers.stop)
            for number, cloud in zip(numbers, clouds, strict=False):
                key = f"{self.key}#{number}" if self.stacked else self.key
                up_axis = self.options.up_axis or cloud.up_axis or "z"
                try:
                    points = checked_cloud(cloud.points, up_axis, key).points
                except UserError as error:
                    problems.append(str(error))
                    continue
                yield NamedCloud(key, points, up_axis)
        except UserError as error:
            problems.append(str(error))


@dataclass(frozen=True)
class ShardPiece:
    url: str
    fingerprint: str
    split: str
    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, problems: list[str]) -> Iterator[NamedCloud]:
        try:
            samples = _opened_split(self.url, self.fingerprint, self.split)
            for stored in samples.read(np.array(self.indices)):
                about = stored.description()
                category = samples.label_names[stored.label] if stored.label >= 0 else None
                yield NamedCloud(
                    about["name"], stored.points, about["source_up_axis"], about["origin"], category
                )
        except UserError as error:
            problems.append(str(error))


Piece = FilePiece | ShardPiece


def list_pieces(paths: Sequence[str], options: SourceOptions) -> list[Piece]:
    """In the order of the paths; within a folder, by name."""
    pieces: list[Piece] = []
    for path in paths:
        filesystem, inner = storage.locate(path)
        if is_shard_set(path):
            pieces += _shard_pieces(ShardSet(path), options)
        elif not filesystem.exists(inner):
            raise UserError(f"{path} does not exist")
        elif options.split:
            raise UserError(f"split= is for shard sets, and {path} is not one")
        elif filesystem.isdir(inner):
            pieces += _folder_pieces(path, options)
        else:
            pieces += _file_pieces(path, options)
    return pieces


def _shard_pieces(shard_set: ShardSet, options: SourceOptions) -> Iterator[ShardPiece]:
    if options.up_axis not in (None, "z"):
        raise UserError(f"up_axis= is for files: the shards at {shard_set.url} are upright already")
    for split in [options.split] if options.split else shard_set.splits:
        samples = _opened_split(shard_set.url, shard_set.fingerprint, split)
        for indices in _ranges(len(samples)):
            yield ShardPiece(shard_set.url, shard_set.fingerprint, split, indices)


def _folder_pieces(folder: str, options: SourceOptions) -> Iterator[FilePiece]:
    with closing(Listing(folder, leave_out=storage.join(folder, ".none"))) as listing:
        names = [name for name, _ in listing.files() if holds_points(name)]
        if not options.up_axis and (match := find_recipe(listing, "auto", Report(io.BytesIO()))):
            options = options.model_copy(update={"up_axis": match.recipe.up_axis})
    if not names:
        raise UserError(f"{folder} has no point files")
    for name in names:
        yield from _file_pieces(storage.join(folder, name), options)


def _file_pieces(path: str, options: SourceOptions) -> list[FilePiece]:
    try:
        count = count_clouds(path, options) or 1
    except UserError:  # reported when the file is read
        count = 1
    parts: Sequence[range | None] = _ranges(count) if count > 1 else [None]
    return [FilePiece(storage.absolute(path), redact(path), options, part) for part in parts]


def _ranges(count: int) -> list[range]:
    return [range(count)[at : at + _PIECE_CLOUDS] for at in range(0, count, _PIECE_CLOUDS)]


@lru_cache(maxsize=4)
def _opened_split(url: str, fingerprint: str, split: str) -> Samples:
    """The fingerprint keeps a set that was written anew from being taken for the cached one."""
    return open_samples(url, split)
