"""Presets: YAML files of settings, which extend one another and name their command."""

from pathlib import Path
from typing import Any, Literal

import yaml

from strumamba_dist.common.errors import UserError

# Two ways to say one thing: the one given later replaces the other.
ALTERNATIVES = {"steps": "epochs", "epochs": "steps"}
_CHECKOUT_FOLDERS = {"presets": "configs", "recipes": "shards"}


def bundled_folder(name: Literal["presets", "recipes"]) -> Path:
    """The folder inside an installed wheel, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    installed = package / name
    return installed if installed.is_dir() else package.parent / _CHECKOUT_FOLDERS[name]


def read_preset(preset: str, command: str) -> dict[str, Any]:
    """The keys of a bundled preset's name or a YAML file's path, unless another command owns it."""
    values = _read_preset(preset, ())
    if (owner := values.pop("command", command)) != command:
        own = ", ".join(name for name in _bundled() if _read_preset(name, ())["command"] == command)
        raise UserError(f"{preset} is a preset of `strumamba {owner}`. Those of {command}: {own}")
    return values


def _bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled_folder("presets").glob("*.yaml"))}


def _read_preset(preset: str, extending: tuple[Path, ...]) -> dict[str, Any]:
    presets = _bundled()
    folder = extending[-1].parent if extending else Path()
    path = presets.get(preset, folder / preset).resolve()
    if not path.is_file():
        raise UserError(f"'{preset}' is neither a file nor a preset: {', '.join(sorted(presets))}")
    if path in extending:
        raise UserError(f"{path} extends itself")
    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    if extending:  # a finetuning preset may start from a pretraining one
        values.pop("command", None)
    parent = values.pop("extends", None)
    return layered(_read_preset(str(parent), (*extending, path)), values) if parent else values


def layered(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in lower.items() if ALTERNATIVES.get(key) not in upper}
    if "data" in upper:  # a mix of data sets is replaced whole
        kept.pop("data", None)
    return merged_keys(kept, upper)


def merged_keys(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    merged = dict(lower)
    for key, value in upper.items():
        nested = isinstance(value, dict) and isinstance(lower.get(key), dict)
        merged[key] = merged_keys(lower[key], value) if nested else value
    return merged
