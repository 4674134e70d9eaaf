"""The base of every component's settings, and where the bundled YAML files are."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

_CHECKOUT_FOLDERS = {"presets": "configs", "recipes": "shards"}


class Settings(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def bundled_folder(name: Literal["presets", "recipes"]) -> Path:
    """The folder inside an installed wheel, or at the top of a checkout."""
    package = Path(__file__).parent
    installed = package / name
    return installed if installed.is_dir() else package.parent / _CHECKOUT_FOLDERS[name]
