"""From the clouds in a source file to samples: labelled, upright, tiled and centred."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import LARGEST_COORDINATE, NO_LABEL, Axis, Cloud
from strumamba_dist.data.hashing import choose_points, hash_key
from strumamba_dist.data.sources.files import SourceFile, SourceOptions, clouds_of
from strumamba_dist.data.sources.report import Finding
from strumamba_dist.data.sources.tiling import cut_tiles

MAX_LABEL = 99_999
FEW_POINTS = 256
MANY_POINTS = 200_000


@dataclass(frozen=True)
class SourceFacts:
    """What holds for every file of a source."""

    root: str
    up_axis: Axis | None
    labels_in_files: bool
    label_count: int  # 0 if the labels have no names
    category_parts: list[list[int]]


class Converter:
    """Turns files into samples, and keeps count of what it met."""

    def __init__(self, source: SourceFacts, options: SourceOptions) -> None:
        self._source, self._options = source, options
        self.findings: list[Finding] = []
        self.label_parts: dict[int, set[int]] = {}
        self.counts: Counter[str] = Counter()

    def samples(self, file: SourceFile) -> Iterator[Cloud]:
        root, options = self._source.root, self._options
        url, chunked = storage.join(root, file.name), options.cuts_tiles and not file.parts_file
        try:
            for chunks in clouds_of(file, url, options, self._source.up_axis, chunked=chunked):
                yield from self._samples_of_cloud(file, chunks)
        except UserError as error:
            # Without the source's address, the report is the same wherever the source lies.
            reason = str(error).replace(f"{root}/", "").removeprefix(f"{file.name}: ")
            if file.stop is not None:
                reason += f" (in clouds {file.start} to {file.stop - 1})"
            self.findings.append(Finding("unreadable", file.name, reason))

    def _samples_of_cloud(self, file: SourceFile, chunks: Iterator[Cloud]) -> Iterator[Cloud]:
        first, options = next(chunks), self._options
        if not len(first.points):  # only in a stack, whose other clouds go on
            self.findings.append(Finding("small", first.name, "it has no finite point"))
            return
        self.counts["axis assumed"] += first.source_up_axis is None
        label = self._label(file, first)
        labelled = (self._labelled(file, c, label) for c in itertools.chain([first], chunks))
        for cloud in cut_tiles(labelled, options) if options.cuts_tiles else labelled:
            if (count := len(cloud.points)) < options.min_points:
                self.findings.append(Finding("small", cloud.name, f"it has {count}"))
                continue
            if options.keep_points and count > options.keep_points:
                keys = np.array([hash_key(cloud.name)], np.uint64)
                (kept,) = choose_points(keys, np.array([count]), options.keep_points)
                cloud = cloud.select(np.sort(kept))
            self._count(sample := _centred(cloud))
            yield sample

    def _label(self, file: SourceFile, cloud: Cloud) -> int | None:
        source = self._source
        if not source.labels_in_files:
            self.counts["own labels"] += cloud.label is not None
            return file.label
        if cloud.label is None or cloud.label < 0:
            # Parts belong to a category, so a set without classes gets a single one.
            has_parts = cloud.point_labels is not None or file.parts_file is not None
            return 0 if has_parts and not source.label_count else None
        if source.label_count and cloud.label >= source.label_count:
            raise UserError(f"its label {cloud.label} is past the {source.label_count} class names")
        if cloud.label > MAX_LABEL:
            raise UserError(f"its label {cloud.label} is above the limit of {MAX_LABEL:,}")
        return int(cloud.label)

    def _labelled(self, file: SourceFile, cloud: Cloud, label: int | None) -> Cloud:
        self.counts["non-finite"] += cloud.dropped
        labels = cloud.point_labels
        if file.parts_file is not None:
            labels = _read_parts(storage.join(self._source.root, file.parts_file), cloud)
            labels += file.part_shift
        if labels is not None and len(labels):
            low, high = int(labels.min()), int(labels.max())
            if high > MAX_LABEL:
                raise UserError(f"its part label {high} is above the limit of {MAX_LABEL:,}")
            if self._source.category_parts and label is not None:
                allowed = self._source.category_parts[label]
                if low < allowed[0] or high > allowed[-1]:
                    raise UserError(f"it has parts {low} to {high}, but its class has {allowed}")
            labels = np.maximum(labels.astype(np.int64), NO_LABEL)
        return replace(cloud, label=label, point_labels=labels)

    def _count(self, sample: Cloud) -> None:
        label = NO_LABEL if sample.label is None else sample.label
        parts = self.label_parts.setdefault(label, set())
        if sample.point_labels is not None:
            parts.update(np.unique(sample.point_labels).tolist())
            self.counts["with parts"] += 1
        self.counts[f"{sample.source_up_axis} up"] += 1
        if len(sample.points) < FEW_POINTS:
            self.counts["few points"] += 1
        elif len(sample.points) > MANY_POINTS:
            self.counts["many points"] += 1


def _centred(cloud: Cloud) -> Cloud:
    """Subtract the mean in float64: float32 would round survey coordinates to half a metre."""
    points, centred = cloud.points, np.empty(cloud.points.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        # By columns, as NumPy is slow along rows of three.
        x, y, z = origin = [float(column.sum()) / len(points) for column in points.T]
        for axis in range(3):
            np.subtract(points[:, axis], origin[axis], out=centred[:, axis], casting="same_kind")
    if not -LARGEST_COORDINATE < centred.min() <= centred.max() < LARGEST_COORDINATE:
        raise UserError(f"its extent passes the limit of {LARGEST_COORDINATE:g}")
    return replace(cloud, points=centred, origin=(x, y, z))


def _read_parts(url: str, cloud: Cloud) -> np.ndarray:
    try:
        with storage.reaching(url):
            content = storage.read_bytes(url)
        labels = np.array(content.decode("utf-8-sig").split(), np.int64)
    except storage.StoreError:
        raise
    except FileNotFoundError:
        raise UserError(f"its part labels {url} are missing") from None
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(f"its part labels {url} must be whole numbers: {error}") from None
    if cloud.dropped:
        raise UserError(f"it has non-finite points, so the lines of {url} cannot be matched to it")
    if len(labels) != len(cloud.points):
        raise UserError(
            f"it has {len(cloud.points):,} points, but {url} has {len(labels):,} labels"
        )
    return labels
