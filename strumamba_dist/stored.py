"""The base of the JSON documents that jobs store. Each carries a format name and a version."""

from typing import Self

from pydantic import ValidationError

from strumamba_dist import storage
from strumamba_dist.errors import UserError
from strumamba_dist.settings import Settings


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
