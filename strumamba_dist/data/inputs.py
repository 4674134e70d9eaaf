"""The files, folders and shard sets that a model is run on, in parts that any process can read."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError, redact
from strumamba_dist.data.cloud import Axis, Cloud
from strumamba_dist.data.readers import ReadOptions
from strumamba_dist.data.readers.contents import spans
from strumamba_dist.data.samples import Samples, open_samples
from strumamba_dist.data.sharding.shard_set import ShardSet, is_shard_set
from strumamba_dist.data.sources.files import SourceFile, clouds_of, stack_size
from strumamba_dist.data.sources.listing import Listing
from strumamba_dist.data.sources.recipes import find_recipe, holds_points
from strumamba_dist.data.sources.report import Report

_PART_CLOUDS = 512


class InputOptions(ReadOptions):
    # Of the files; else a known data set's, the format's, or z. Shards are upright already.
    up_axis: Axis | None = None
    # Of a shard set; by default all its splits.
    split: str | None = None
    labels: bool = False


@dataclass(frozen=True)
class FilePart:
    """A file's one cloud, or some of its stack."""

    url: str
    file: SourceFile
    options: InputOptions

    def __len__(self) -> int:
        return (self.file.stop or 1) - self.file.start

    def read(self) -> Iterator[Cloud]:
        return map(next, clouds_of(self.file, self.url, self.options, self.options.up_axis))


@dataclass(frozen=True)
class ShardPart:
    url: str
    fingerprint: str
    split: str
    span: slice

    def __len__(self) -> int:
        return self.span.stop - self.span.start

    def read(self) -> Iterator[Cloud]:
        samples = _opened_split(self.url, self.fingerprint, self.split)
        for cloud in samples.read(np.r_[self.span], described=True):
            cloud.label_name = None if cloud.label is None else samples.label_names[cloud.label]
            yield cloud


InputPart = FilePart | ShardPart


def list_inputs(paths: Sequence[str], options: InputOptions) -> list[InputPart]:
    """In the order of the paths; within a folder, by name."""
    parts: list[InputPart] = []
    for path in paths:
        filesystem, inner = storage.locate(path)
        if is_shard_set(path):
            parts += _shard_parts(ShardSet(path), options)
        elif not filesystem.exists(inner):
            raise UserError(f"{path} does not exist")
        elif options.split:
            raise UserError(f"split= is for shard sets, and {path} is not one")
        elif filesystem.isdir(inner):
            parts += _folder_parts(path, options)
        else:
            parts += _file_parts(path, options)
    return parts


def read_inputs(parts: Iterable[InputPart], problems: list[str]) -> Iterator[Cloud]:
    """Upright clouds. What no model can take is left out, and its cause added to `problems`."""
    for part in parts:
        try:
            for cloud in part.read():
                if flaw := cloud.flaw():
                    problems.append(f"{cloud.name} {flaw}")
                else:
                    yield cloud
        except UserError as error:
            problems.append(str(error))


def _shard_parts(shard_set: ShardSet, options: InputOptions) -> Iterator[ShardPart]:
    if options.up_axis not in (None, "z"):
        raise UserError(f"up_axis= is for files: the shards at {shard_set.url} are upright already")
    for split in [options.split] if options.split else shard_set.splits:
        opening = shard_set.url, shard_set.fingerprint, split
        for span in spans(0, len(_opened_split(*opening)), _PART_CLOUDS):
            yield ShardPart(*opening, span)


def _folder_parts(folder: str, options: InputOptions) -> Iterator[FilePart]:
    with closing(Listing(folder, leave_out=storage.join(folder, ".none"))) as listing:
        names = [name for name, _ in listing.files() if holds_points(name)]
        if not options.up_axis and (match := find_recipe(listing, "auto", Report(io.BytesIO()))):
            options = options.model_copy(update={"up_axis": match.recipe.up_axis})
    if not names:
        raise UserError(f"{folder} has no point files")
    for name in names:
        yield from _file_parts(storage.join(folder, name), options)


def _file_parts(path: str, options: InputOptions) -> list[FilePart]:
    whole, count = SourceFile(redact(path)), stack_size(path, options)
    files = whole.divided(count, _PART_CLOUDS) if count > 1 else [whole]
    return [FilePart(storage.absolute(path), file, options) for file in files]


@lru_cache(maxsize=4)
def _opened_split(url: str, fingerprint: str, split: str) -> Samples:
    """The fingerprint keeps a set that was written anew from being taken for the cached one."""
    return open_samples(url, split)
