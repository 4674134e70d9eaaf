"""One worker's task: read some files, and write their shards and an account of them."""

import json
from dataclasses import dataclass

from pydantic import BaseModel

from strumamba_dist import storage
from strumamba_dist.data.conversion import Converter, SourceFacts
from strumamba_dist.data.crash_log import CrashLog
from strumamba_dist.data.destination import WORK_FOLDER
from strumamba_dist.data.plan import read_task
from strumamba_dist.data.report import Finding
from strumamba_dist.data.shard_config import ShardConfig
from strumamba_dist.data.shard_format import Shard
from strumamba_dist.data.shard_writer import ShardWriter
from strumamba_dist.errors import UserError


class Outcome(BaseModel):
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
class Job:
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

    def read_outcome(self, task: int) -> Outcome:
        return Outcome.model_validate(json.loads(storage.read_bytes(self.outcome_url(task))))

    def run_task(self, task: int) -> int:
        """Safe to run twice. Returns the number of samples."""
        if storage.exists(self.outcome_url(task)):
            return self.read_outcome(task).samples
        if not storage.exists(self.plan_url(task)):
            raise UserError(
                f"it cannot see {self.destination}; on a cluster, the source and the destination "
                "must be on shared storage"
            )
        entries = read_task(storage.read_bytes(self.plan_url(task)))
        split = entries[0].split
        writer = ShardWriter(self.destination, f"{split}-{task:06d}", self.config.shard_bytes)
        converter = Converter(self.source, self.config)
        crash_log = CrashLog(self.crash_log_url(task))
        for number, entry in enumerate(entries):
            if crash_log.begin(number):
                for sample in converter.samples(entry):
                    writer.add(sample)
            else:
                reason = "reading it kills the worker, by a crash or for lack of memory"
                converter.findings.append(Finding("unreadable", entry.file, reason))
        outcome = Outcome(
            split=split,
            files=sum(entry.start == 0 for entry in entries),
            shards=writer.finish(),
            findings=converter.findings,
            label_parts={label: sorted(parts) for label, parts in converter.label_parts.items()},
            counts=converter.counts,
        )
        storage.write_bytes(self.outcome_url(task), json.dumps(outcome.model_dump()).encode())
        return outcome.samples
