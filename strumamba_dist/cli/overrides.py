"""Dotted `key=value` arguments as settings."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

import yaml
from pydantic.fields import FieldInfo

from strumamba_dist.common.errors import UserError
from strumamba_dist.common.presets import merged_keys
from strumamba_dist.common.settings import SettingsType, dotted_fields, validated
from strumamba_dist.tasks import tasks_of

if TYPE_CHECKING:
    from strumamba_dist.jobs.config import JobConfig

_SETTING = re.compile(r"[a-z_][a-z0-9_.]*=")


def settings_from(cls: type[SettingsType], overrides: Sequence[str] | None) -> SettingsType:
    return validated(cls, parse_overrides(overrides, dotted_fields(cls)))


def job_from(command: str, preset: str, overrides: Sequence[str] | None) -> "JobConfig":
    from strumamba_dist.jobs.config import job_config

    return job_config(command, preset, parse_overrides(overrides, job_fields(command)))


def job_fields(command: str, prefix: str = "") -> dict[str, FieldInfo]:
    from strumamba_dist.jobs.config import JobConfig

    fields = dotted_fields(JobConfig, *tasks_of(command).values())
    return {prefix + key: field for key, field in fields.items()}


def paths_and_settings(
    cls: type[SettingsType], arguments: Sequence[str]
) -> tuple[list[str], SettingsType]:
    """An existing file's name may look like a setting."""
    overrides = [text for text in arguments if _SETTING.match(text) and not os.path.exists(text)]
    return [text for text in arguments if text not in overrides], settings_from(cls, overrides)


def parse_overrides(
    overrides: Sequence[str] | None, fields: Mapping[str, FieldInfo]
) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for override in overrides or ():
        given = merged_keys(given, _parsed(override, fields))
    return given


def _parsed(override: str, fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if key.startswith("-"):
        raise UserError(f"there is no option {key}: give a setting as {key.lstrip('-')}=VALUE")
    if not equals:
        raise UserError(f"'{override}' is not of the form key=value")
    annotation = fields[key].annotation if key in fields else None
    # A path such as `007` or `on` stays the text that was typed.
    is_text = annotation is str or (str in get_args(annotation) and not text.startswith("{"))
    if int in get_args(annotation) and re.fullmatch(r"-?\d+", text):
        is_text = False
    try:
        value: Any = text if is_text else yaml.safe_load(text)
    except yaml.YAMLError:
        raise UserError(f"{key}: cannot read the value '{text}'") from None
    for name in reversed(key.split(".")):
        value = {name: value}
    return value
