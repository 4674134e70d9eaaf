"""A user's own files: flat or in class folders, with split folders on either level."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.sources.files import Layout, SourceFile
from strumamba_dist.data.sources.listing import Listing, listed_lines
from strumamba_dist.data.sources.recipes import holds_points
from strumamba_dist.data.sources.report import Report

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_HDF5 = (".h5", ".hdf5")
_STACKS = (*_HDF5, ".npz", ".npy")
_PART_SUFFIXES = (".seg", ".labels")
_NAME_LISTS = ("shape_names.txt", "classes.txt")


def own_layout(listing: Listing, root: str, report: Report, name_classes: bool = True) -> Layout:
    places: Counter[str] = Counter()
    ignored: Counter[str] = Counter()
    named_splits: set[str | None] = set()
    all_hdf5, has_part_files = True, False
    for name, _ in listing.files(root):
        if holds_points(name):
            places[name.rpartition("/")[0]] += 1
            if None not in named_splits:
                named_splits.add(_split_in_name(name))
                all_hdf5 &= name.lower().endswith(_HDF5)
        elif name.endswith(_PART_SUFFIXES):
            has_part_files = True
        elif not name.lower().endswith(".txt"):
            ignored[_suffix(name)] += 1
    kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in ignored.most_common(8))
    if not places:
        raise UserError(f"{listing.root} has no point files" + (f", only {kinds}" if kinds else ""))
    if ignored:
        report.note(f"ignored, as not point files: {kinds}")

    classes = _classes(places, report) if name_classes else {}
    numbers = {name: n for n, name in enumerate(sorted(set(classes.values())))}
    unsplit = sum(count for folder, count in places.items() if _parse(folder)[0] is None)
    # A lone test.npy is more likely a trial than a held-out split.
    by_name = None not in named_splits and (all_hdf5 or "train" in named_splits)
    if 0 < unsplit < places.total() and not by_name:
        report.note(f"files in no train, val or test folder, put in train: {unsplit:,}")

    def files() -> Iterator[SourceFile]:
        for name, size in listing.files(root):
            if holds_points(name):
                folder = name.rpartition("/")[0]
                split = _parse(folder)[0] or (by_name and _split_in_name(name)) or "train"
                label = numbers[classes[folder]] if folder in classes else None
                parts_file = _parts_file(listing, name) if has_part_files else None
                yield SourceFile(name, size, split, label, parts_file)

    if numbers:
        return Layout("class folders", files(), list(numbers))
    return Layout("files", files(), _listed_names(listing, places), labels_in_files=True)


@lru_cache(maxsize=1024)
def _parse(folder: str) -> tuple[str | None, tuple[str, ...]]:
    """The split that a folder's path names, and the rest of the path."""
    steps = folder.split("/") if folder else []
    splits = [_SPLITS[step.lower()] for step in steps if step.lower() in _SPLITS]
    rest = tuple(step for step in steps if step.lower() not in _SPLITS)
    return (splits[-1] if splits else None), rest


def _classes(places: Counter[str], report: Report) -> dict[str, str]:
    """Each folder's class: the first step at which the paths part ways."""
    paths = {folder: _parse(folder)[1] for folder in places}
    for depth in range(max(map(len, paths.values()))):
        classes = {folder: path[depth] for folder, path in paths.items() if len(path) > depth}
        if len(set(classes.values())) > 1:
            break
    else:
        return {}
    if outside := sum(count for folder, count in places.items() if folder not in classes):
        report.note(f"files in no class folder, kept without a label: {outside:,}")
    return classes


def _split_in_name(name: str) -> str | None:
    """As in ply_data_train0.h5."""
    stem = name.rpartition("/")[2].lower()
    splits = {_SPLITS[word] for word in re.findall("[a-z]+", stem) if word in _SPLITS}
    return splits.pop() if len(splits) == 1 and stem.endswith(_STACKS) else None


def _parts_file(listing: Listing, name: str) -> str | None:
    stem = name.rpartition(".")[0]
    stems = (stem, re.sub(r"(^|/)points/(?=[^/]*$)", r"\1points_label/", stem))
    return next((s + end for s in stems for end in _PART_SUFFIXES if s + end in listing), None)


def _listed_names(listing: Listing, places: Counter[str]) -> list[str]:
    """Names for the class numbers that stand in the files themselves."""
    for file in _NAME_LISTS:
        for folder in reversed(listing.folders_holding(file)):
            if all(f"{place}/".startswith(folder) for place in places):
                return listed_lines(listing.read_text(folder + file))
    return []


def _suffix(name: str) -> str:
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return f".{suffix.lower()}" if dot else "without a suffix"
