"""From the files of a source to what each one is: its split, its class and its part labels."""

import dataclasses

from strumamba_dist.data.layouts import folders, known
from strumamba_dist.data.layouts.layout import Entry, Layout
from strumamba_dist.data.listing import Listing
from strumamba_dist.data.recipes import find_recipe
from strumamba_dist.data.report import Report
from strumamba_dist.data.shard_config import ShardConfig

__all__ = ["Entry", "Layout", "find_layout"]

_KNOWN = {
    "stacks": known.stacks,
    "shapenet55": known.shapenet55,
    "modelnet-text": known.modelnet_text,
    "shapenetpart": known.shapenetpart,
}


def find_layout(listing: Listing, config: ShardConfig, report: Report) -> Layout:
    match = find_recipe(listing, config.recipe, report)
    if match is None:
        return folders.folders(listing, "", report, config.class_folders)
    recipe = match.recipe
    layout = (
        folders.folders(listing, match.folder, report)
        if recipe.layout == "folders"
        else _KNOWN[recipe.layout](listing, match.folder, recipe, report)
    )
    return dataclasses.replace(
        layout, title=recipe.title, up_axis=recipe.up_axis, expected=recipe.expected
    )
