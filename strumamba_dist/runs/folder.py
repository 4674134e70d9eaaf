"""A run's folder: where things are in it, which run it holds, and that run's result."""

import json
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.settings import StoredDocument
from strumamba_dist.train.checkpoint import CHECKPOINT_FILE

_OUTPUTS = ("checkpoints", "journal", "model", "result.json", "reviews", "stop")

Keys = Mapping[str, Any]


@dataclass(frozen=True)
class RunFolder:
    url: str

    @classmethod
    def at(cls, out: str) -> Self:
        """The folder of a user's `out=`, unless it would not last."""
        if is_in_passing_folder(url := storage.absolute(out)):
            raise UserError(
                f"out={url} is in the job's working directory, which Ray deletes: "
                "give an absolute path or a URL"
            )
        return cls(url)

    def path(self, *names: str) -> str:
        return storage.join(self.url, *names)

    @property
    def model(self) -> str:
        return self.path("model")

    @property
    def record(self) -> str:
        return self.path("run.json")

    @property
    def result(self) -> str:
        return self.path("result.json")

    @property
    def stop_request(self) -> str:
        return self.path("stop")

    def checkpoint(self, step: int) -> str:
        return self.path("checkpoints", f"step-{step:09d}")

    def checkpoint_steps(self, *, committed: bool = True) -> list[int]:
        """Oldest first. With `committed` off, also those whose writing never finished."""
        names = storage.list_names(self.path("checkpoints"))
        return [
            step
            for step in map(int, filter(str.isdecimal, (n.removeprefix("step-") for n in names)))
            if not committed or storage.exists(storage.join(self.checkpoint(step), CHECKPOINT_FILE))
        ]

    def saved_step(self) -> int:
        return max(self.checkpoint_steps(), default=0)

    def write_result(self, result: Mapping[str, Any]) -> dict[str, Any]:
        storage.write_bytes(self.result, json.dumps(result, indent=1).encode())
        return dict(result)

    def training_result(self) -> dict[str, Any]:
        """Empty unless the model is there too: the last checkpoint can make both again."""
        whole = storage.exists(self.result) and storage.exists(self.model)
        return json.loads(storage.read_bytes(self.result)) if whole else {}

    def refuse_others(self, job: str) -> None:
        """A job that is not one training run may replace its own kind of result, and no other."""
        if storage.exists(self.record) or (storage.exists(self.result) and self._job() != job):
            raise UserError(f"{self.url} holds another job's results: choose another out=")

    def _job(self) -> str | None:
        try:
            return json.loads(storage.read_bytes(self.result))["job"]
        except (ValueError, KeyError, TypeError):
            return None


def is_in_passing_folder(path: str | Path) -> bool:
    """`ray job submit --working-dir` runs a job in a copy that Ray deletes afterwards."""
    return "/runtime_resources/working_dir_files/" in f"{path}/"


class RunRecord(StoredDocument):
    format: Literal["strumamba-run"] = "strumamba-run"
    version: Literal[1] = 1
    id: str
    data_fingerprint: str
    identity: dict[str, Any]


def read_run(folder: RunFolder) -> RunRecord | None:
    return RunRecord.read(folder.record) if storage.exists(folder.record) else None


def claim(folder: RunFolder, identity: Keys, chosen: Keys, data_fingerprint: str) -> RunRecord:
    """The folder's run if it is this one, or a new one if the folder holds no work.

    `chosen` are the settings that are not at their defaults.
    """
    earlier = read_run(folder)
    if earlier is None:
        if taken := set(storage.list_names(folder.url)).intersection(_OUTPUTS):
            raise UserError(f"{folder.url} already holds {min(taken)}: choose another out=")
    else:
        changes = list(_differences(earlier.identity, identity, chosen))
        if earlier.data_fingerprint != data_fingerprint:
            changes.append("the data is another set")
        if not changes:
            return earlier
        if folder.checkpoint_steps() or storage.exists(folder.model):
            raise UserError(
                f"{folder.url} holds another run: {'; '.join(changes)}. Choose another out=."
            )
    run = RunRecord(id=uuid.uuid4().hex, data_fingerprint=data_fingerprint, identity=dict(identity))
    run.write(folder.record)
    return run


def _differences(old: Keys, new: Keys, chosen: Keys, prefix: str = "") -> Iterator[str]:
    for key, was in old.items():
        if isinstance(was, dict) and isinstance(new.get(key), dict):
            yield from _differences(was, new[key], chosen.get(key) or {}, f"{prefix}{key}.")
        elif key not in new:
            yield f"it was another kind of job, with {prefix}{key} settings"
        elif was != new[key]:
            yield f"{prefix}{key} was {was}, not {new[key]}"
    # A setting that a later release added is not in the stored run, which ran with its default.
    for key in new:
        if key not in old and key in chosen:
            yield f"{prefix}{key} was at its default, not {chosen[key]}"
