"""Checked values: each component's settings, and the versioned documents that jobs store."""

import difflib
import hashlib
import json
from collections.abc import Mapping
from typing import Any, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError


class Settings(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


SettingsType = TypeVar("SettingsType", bound=Settings)


def validated(
    cls: type[SettingsType], values: Mapping[str, Any], *others: type[Settings]
) -> SettingsType:
    """Checked settings. A misspelt key is also looked for among those of `others`."""
    try:
        return cls.model_validate(values)
    except ValidationError as error:
        known = dotted_fields(cls, *others)
        problems = dict.fromkeys(_describe(known, problem) for problem in error.errors())
        raise UserError("\n".join(problems)) from None


def dotted_fields(*classes: type[BaseModel]) -> dict[str, FieldInfo]:
    fields = {}
    for name, field in (item for cls in classes for item in cls.model_fields.items()):
        fields[name] = field
        for option in () if field.exclude else (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, BaseModel):
                fields |= {f"{name}.{key}": inner for key, inner in dotted_fields(option).items()}
    return fields


def _describe(known: Mapping[str, FieldInfo], problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        close = [name for name in known if name.endswith(f".{key}")]
        close = close or difflib.get_close_matches(key, known, n=2)
        return f"unknown key '{key}'" + (f"; did you mean {' or '.join(close)}?" if close else "")
    if problem["type"] == "missing":
        meaning = key in known and known[key].description
        return f"{key}= is required" + (f": {meaning}" if meaning else "")
    if problem["type"] == "value_error":
        return (f"{key}: " if key else "") + str(problem["ctx"]["error"])
    return f"{key}={problem['input']}: {problem['msg'].lower()}"


class NewerFormatError(UserError):
    """The document is whole, but a later release wrote it."""


class StoredDocument(Settings):
    """Subclasses narrow `format` and `version` to literals, with defaults."""

    format: str
    version: int

    def write(self, url: str) -> None:
        storage.write_bytes(url, self.model_dump_json(indent=1).encode())

    @classmethod
    def read(cls, url: str) -> Self:
        name = cls.model_fields["format"].default
        try:
            return cls.model_validate_json(storage.read_bytes(url))
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{url} is missing, so this is not a {name}") from None
        except ValidationError as error:
            problems = {problem["loc"]: problem for problem in error.errors()}
        if ("version",) in problems and ("format",) not in problems:
            found = problems[("version",)]["input"]
            raise NewerFormatError(f"{url} is a {name} of version {found}: upgrade to open it")
        where, problem = next(iter(problems.items()))
        raise UserError(
            f"{url} is not a valid {name}: {'.'.join(map(str, where))} {problem['msg']}"
        )


def digest(content: object) -> str:
    """The SHA-256 of compact JSON with sorted keys."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
