"""The layouts in which the field's data sets are downloaded."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.sources.files import Layout, SourceFile, SourceOptions
from strumamba_dist.data.sources.listing import Listing, listed_lines
from strumamba_dist.data.sources.own_layouts import own_layout
from strumamba_dist.data.sources.recipes import Recipe, find_recipe, holds_points
from strumamba_dist.data.sources.report import Finding, Report

_SHAPENETPART_LABEL_COLUMN = 6  # after the position and the normal


def find_layout(listing: Listing, options: SourceOptions, report: Report) -> Layout:
    """A known data set's layout, or else that of a user's own folders."""
    match = find_recipe(listing, options.recipe, report)
    if match is None:
        return own_layout(listing, "", report, options.class_folders)
    recipe = match.recipe
    known = {
        "stacks": _stacks,
        "shapenet55": _shapenet55,
        "modelnet-text": _modelnet_text,
        "shapenetpart": _shapenetpart,
    }
    layout = (
        own_layout(listing, match.folder, report)
        if recipe.layout == "folders"
        else known[recipe.layout](listing, match.folder, recipe, report)
    )
    return replace(layout, title=recipe.title, up_axis=recipe.up_axis, expected=recipe.expected)


def _stacks(listing: Listing, root: str, recipe: Recipe, report: Report) -> Layout:
    """One file a split, with the labels inside, as in ScanObjectNN."""
    splits = {split: [root + file] for split, file in recipe.splits.items()}
    files = _listed(listing, splits, SourceFile, report)
    return Layout("", files, _label_names(listing, root, recipe), labels_in_files=True)


def _shapenet55(listing: Listing, root: str, recipe: Recipe, report: Report) -> Layout:
    """shapenet_pc/<synset>-<id>.npy, labelled by synset."""
    folder = f"{root}shapenet_pc/"
    splits = {
        split: [folder + line for line in listed_lines(text)]
        for split, text in _split_lists(listing, root, recipe)
    }

    def synset(file: str) -> str:
        return file.removeprefix(folder).partition("-")[0]

    names = sorted({synset(file) for files in splits.values() for file in files})

    def describe(file: str, size: int, split: str) -> SourceFile:
        return SourceFile(file, size, split, names.index(synset(file)))

    return Layout("", _listed(listing, splits, describe, report, [folder]), names)


def _modelnet_text(listing: Listing, root: str, recipe: Recipe, report: Report) -> Layout:
    """<class>/<class>_NNNN.txt."""
    names = _label_names(listing, root, recipe)
    splits = {
        split: [f"{root}{line.rpartition('_')[0]}/{line}.txt" for line in listed_lines(text)]
        for split, text in _split_lists(listing, root, recipe)
    }

    def describe(file: str, size: int, split: str) -> SourceFile:
        return SourceFile(file, size, split, _class_number(names, file, root, recipe.labels_file))

    folders = [f"{root}{name}/" for name in names]
    return Layout("", _listed(listing, splits, describe, report, folders), names)


def _shapenetpart(listing: Listing, root: str, recipe: Recipe, report: Report) -> Layout:
    """<synset>/<id>.txt with part ids, or .pts with .seg files that count from 1 in each class."""
    synsets, names = _read_synsets(listing, f"{root}{recipe.labels_file}")
    part_names: list[str] = []
    parts: dict[str, list[int]] = {}
    for synset, category in recipe.categories.items():
        parts[synset] = list(range(len(part_names), len(part_names) + category.parts))
        part_names += [f"{category.name}/{part}" for part in range(category.parts)]
    if not parts.keys() >= set(synsets):  # a user's own classes in this layout
        part_names, parts = [], {}

    def locate(shape: str) -> str:
        synset, _, name = shape.removeprefix("shape_data/").partition("/")
        separate = f"{root}{synset}/points/{name}.pts"
        return separate if separate in listing else f"{root}{synset}/{name}.txt"

    def describe(file: str, size: int, split: str) -> SourceFile:
        label = _class_number(synsets, file, root, recipe.labels_file)
        if file.endswith(".txt"):
            return SourceFile(file, size, split, label, label_column=_SHAPENETPART_LABEL_COLUMN)
        folder, _, name = file.removesuffix(".pts").rpartition("/")
        first_part = parts[synsets[label]][0] if parts else 0
        return SourceFile(file, size, split, label, f"{folder}_label/{name}.seg", first_part - 1)

    splits = {
        split: list(map(locate, _json_names(text, listing.url(root + recipe.splits[split]))))
        for split, text in _split_lists(listing, root, recipe)
    }
    folders = [f"{root}{synset}/" for synset in synsets]
    return Layout(
        "",
        _listed(listing, splits, describe, report, folders),
        names,
        part_names=part_names,
        category_parts=[parts[synset] for synset in synsets] if parts else [],
    )


def _listed(
    listing: Listing,
    splits: dict[str, list[str]],
    describe: Callable[[str, int, str], SourceFile],
    report: Report,
    folders: Iterable[str] = (),
) -> Iterator[SourceFile]:
    """Follow the split lists, and report where they disagree with `folders` or each other."""
    first_split: dict[str, str] = {}
    for split, files in splits.items():
        seen: set[str] = set()
        for file in files:
            size = listing.size(file)
            if file in seen:
                report.add(Finding("repeated", file, f"again in {split}"))
            elif size is None:
                report.add(Finding("missing", file, f"listed in {split}"))
            else:
                if first_split.setdefault(file, split) != split:
                    report.add(Finding("overlap", file, f"in {first_split[file]} and {split}"))
                yield describe(file, size, split)
            seen.add(file)
    for folder in folders:
        for file, _ in listing.files(folder):
            if file not in first_split and holds_points(file):
                report.add(Finding("unlisted", file, f"in none of {', '.join(splits)}"))


def _split_lists(listing: Listing, root: str, recipe: Recipe) -> Iterator[tuple[str, str]]:
    for split, file in recipe.splits.items():
        if root + file in listing:
            yield split, listing.read_text(root + file)


def _label_names(listing: Listing, root: str, recipe: Recipe) -> list[str]:
    if recipe.labels_file is None:
        return recipe.labels
    return listed_lines(listing.read_text(root + recipe.labels_file))


def _class_number(classes: list[str], file: str, root: str, labels_file: str | None) -> int:
    folder = file.removeprefix(root).partition("/")[0]
    if folder not in classes:
        raise UserError(f"a split list names {file}, but {labels_file} has no class {folder}")
    return classes.index(folder)


def _read_synsets(listing: Listing, file: str) -> tuple[list[str], list[str]]:
    rows = [line.rsplit(maxsplit=1) for line in listed_lines(listing.read_text(file))]
    if any(len(row) != 2 for row in rows):
        raise UserError(f"{listing.url(file)} must have a name and a folder on each line")
    return [synset for _, synset in rows], [name for name, _ in rows]


def _json_names(text: str, url: str) -> list[str]:
    try:
        names = json.loads(text)
    except ValueError as error:
        raise UserError(f"{url} is not valid JSON: {error}") from None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{url} must hold a list of names")
    return names
