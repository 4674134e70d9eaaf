"""Recipes of known data sets, and recognising one from the files of a source."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import yaml
from pydantic import Field, ValidationError

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.presets import bundled_folder
from strumamba_dist.common.settings import Settings
from strumamba_dist.data.cloud import Axis
from strumamba_dist.data.readers import is_point_file
from strumamba_dist.data.sources.listing import Listing
from strumamba_dist.data.sources.report import Report

SPLIT_NAME = r"^[A-Za-z0-9_-]{1,32}$"


class Category(Settings):
    name: str
    parts: int = Field(gt=0)


class Recipe(Settings):
    title: str
    layout: Literal["folders", "stacks", "shapenet55", "modelnet-text", "shapenetpart"]
    up_axis: Axis
    markers: list[str] = Field(min_length=1)  # files that all stand in the data set's folder
    absent: list[str] = Field(default_factory=list)  # and files that do not
    folder: str = ".*"  # a regular expression for that folder's name
    family: str = ""  # recipes that one download can hold side by side
    rank: int = 0  # among those, the lowest is the default
    expected: dict[str, int] = Field(default_factory=dict)
    splits: dict[str, str] = Field(default_factory=dict)  # each one's list or stack
    labels: list[str] = Field(default_factory=list)
    labels_file: str | None = None
    categories: dict[str, Category] = Field(default_factory=dict)  # in the order of part ids


class Match(NamedTuple):
    name: str
    recipe: Recipe
    folder: str  # a prefix of names in the listing


def bundled_recipes() -> dict[str, Recipe]:
    return {path.stem: _read(path) for path in sorted(bundled_folder("recipes").glob("*.yaml"))}


def find_recipe(listing: Listing, choice: str, report: Report) -> Match | None:
    """`choice` is `auto`, `none`, a bundled recipe's name, or the path of a YAML file."""
    if choice == "none":
        return None
    recipes = bundled_recipes()
    if choice == "auto":
        return _recognise(listing, recipes, report)
    if choice not in recipes and not Path(choice).is_file():
        raise UserError(f"recipe={choice} is neither a file nor one of: {', '.join(recipes)}")
    recipe = recipes.get(choice) or _read(Path(choice))
    matches = _matches(listing, Path(choice).stem, recipe)
    if not matches:
        raise UserError(
            f"recipe={choice} needs {', '.join(recipe.markers)} in a folder whose name matches "
            f"{recipe.folder}, and {listing.root} has none"
        )
    return _choose(matches, report)


def _recognise(listing: Listing, recipes: dict[str, Recipe], report: Report) -> Match | None:
    matches = [m for name, recipe in recipes.items() for m in _matches(listing, name, recipe)]
    if not matches:
        return None
    first = _choose(matches, report)
    kin = first.recipe.family or first.name
    family = tuple(m.folder for m in matches if (m.recipe.family or m.name) == kin)
    for name, _ in listing.files() if "" not in family else ():
        if not name.startswith(family) and holds_points(name):
            raise UserError(
                f"{listing.root} holds {first.recipe.title} in {first.folder} and other point "
                f"files such as {name}: name one data set's folder, or pass recipe=none"
            )
    return first


def _choose(matches: list[Match], report: Report) -> Match:
    first, *others = sorted(matches, key=lambda match: (match.recipe.rank, match.folder))
    if others:
        places = ", ".join(f"{match.name} in {match.folder or './'}" for match in others[:6])
        report.note(
            f"took {first.name} in {first.folder or './'}; to take another, pass recipe= or name "
            f"its folder: {places}"
        )
    return first


def _matches(listing: Listing, name: str, recipe: Recipe) -> list[Match]:
    return [
        Match(name, recipe, folder)
        for folder in listing.folders_holding(recipe.markers[0])
        if all(folder + marker in listing for marker in recipe.markers)
        and not any(folder + file in listing for file in recipe.absent)
        and re.fullmatch(recipe.folder, listing.url(folder).rstrip("/").rpartition("/")[2])
    ]


_PROSE_OR_LIST = re.compile(
    r"(readme|licen[cs]e|copying|filelist|synsetoffset2category|.*shape_names|classes"
    r"|all_object_categories|(train|val|test)(\w*_files?(_list)?)?)\.txt",
    re.IGNORECASE,
)


def holds_points(name: str) -> bool:
    """By its name alone. Data sets keep their notes and lists in .txt files too."""
    return is_point_file(name) and not _PROSE_OR_LIST.fullmatch(name.rpartition("/")[2])


def _read(path: Path) -> Recipe:
    try:
        recipe = Recipe.model_validate(yaml.safe_load(path.read_bytes()))
        re.compile(recipe.folder)
    except (yaml.YAMLError, ValidationError, re.error) as error:
        raise UserError(f"{path} is not a valid recipe: {error}") from None
    for split in recipe.splits:
        if not re.fullmatch(SPLIT_NAME, split):
            raise UserError(f"{path}: the split name {split!r} must match {SPLIT_NAME}")
    return recipe
