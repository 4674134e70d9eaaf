"""One worker's task: read some files, and write their shards and an account of them."""

import json
from dataclasses import dataclass

from pydantic import BaseModel

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.data.sharding.destination import WORK_FOLDER
from strumamba_dist.data.sharding.format import Shard
from strumamba_dist.data.sharding.plan import ShardConfig, read_task
from strumamba_dist.data.sharding.writer import ShardWriter
from strumamba_dist.data.sources.conversion import Converter, SourceFacts
from strumamba_dist.data.sources.report import Finding

_DEATHS_TO_BLAME = 2


class TaskOutcome(BaseModel):
    split: str
    files: int
    shards: list[Shard]
    findings: list[Finding]
    label_parts: dict[int, list[int]]  # the labels and parts seen
    counts: dict[str, int]

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)


@dataclass(frozen=True)
class ShardJob:
    """All that a worker needs, besides the number of its task."""

    source: SourceFacts
    destination: str
    config: ShardConfig

    @property
    def work_folder(self) -> str:
        return storage.join(self.destination, WORK_FOLDER)

    def plan_url(self, task: int) -> str:
        return storage.join(self.work_folder, f"{task:06d}.plan")

    def crash_log_url(self, task: int) -> str:
        return storage.join(self.work_folder, f"{task:06d}.crashes")

    def outcome_url(self, task: int) -> str:
        return storage.join(self.work_folder, f"{task:06d}.done")

    def read_outcome(self, task: int) -> TaskOutcome:
        return TaskOutcome.model_validate(json.loads(storage.read_bytes(self.outcome_url(task))))

    def run_task(self, task: int) -> int:
        """Safe to run twice. Returns the number of samples."""
        if storage.exists(self.outcome_url(task)):
            return self.read_outcome(task).samples
        if not storage.exists(self.plan_url(task)):
            raise UserError(
                f"it cannot see {self.destination}; on a cluster, the source and the destination "
                "must be on shared storage"
            )
        files = read_task(storage.read_bytes(self.plan_url(task)))
        split = files[0].split
        writer = ShardWriter(self.destination, f"{split}-{task:06d}", self.config.shard_bytes)
        converter = Converter(self.source, self.config)
        crash_log = CrashLog(self.crash_log_url(task))
        for number, file in enumerate(files):
            if crash_log.begin(number):
                for sample in converter.samples(file):
                    writer.add(sample)
            else:
                reason = "reading it kills the worker, by a crash or for lack of memory"
                converter.findings.append(Finding("unreadable", file.name, reason))
        outcome = TaskOutcome(
            split=split,
            files=sum(file.start == 0 for file in files),
            shards=writer.finish(),
            findings=converter.findings,
            label_parts={label: sorted(parts) for label, parts in converter.label_parts.items()},
            counts=converter.counts,
        )
        storage.write_bytes(self.outcome_url(task), json.dumps(outcome.model_dump()).encode())
        return outcome.samples


class CrashLog:
    """Finds the file that kills a worker, by a crash in a format library or by its memory.

    A first attempt at a task only marks its start. Later ones record each file they begin.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._is_retry = storage.exists(url)
        self._died_at: list[int] = json.loads(storage.read_bytes(url)) if self._is_retry else []
        if not self._is_retry:
            storage.write_bytes(url, b"[]")

    def begin(self, file: int) -> bool:
        """False if this file has killed too many workers to be tried again."""
        if self._died_at.count(file) >= _DEATHS_TO_BLAME:
            return False
        if self._is_retry:
            storage.write_bytes(self._url, json.dumps([*self._died_at, file]).encode())
        return True
