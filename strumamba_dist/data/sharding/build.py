"""A source to a shard set: list, plan, run the tasks, and write the manifest last."""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.common.settings import digest
from strumamba_dist.data.cloud import NO_LABEL
from strumamba_dist.data.sharding.destination import (
    REJECTED_FILE,
    check_destination,
    claim_destination,
    tidy_destination,
)
from strumamba_dist.data.sharding.format import MANIFEST_FILE, REPORT_FILE, Manifest, Shard
from strumamba_dist.data.sharding.plan import ShardConfig, TaskPlan
from strumamba_dist.data.sharding.shard_set import ShardSet, is_shard_set
from strumamba_dist.data.sharding.worker import ShardJob, TaskOutcome
from strumamba_dist.data.sources.conversion import FEW_POINTS, MANY_POINTS, SourceFacts
from strumamba_dist.data.sources.files import Layout
from strumamba_dist.data.sources.known_layouts import find_layout
from strumamba_dist.data.sources.listing import Listing
from strumamba_dist.data.sources.report import Report

# Calls a function on each task number, anywhere and in any order.
MapTasks = Callable[[Callable[[int], int], Sequence[int]], Iterable[object]]


def write_shard_set(
    source: storage.Location,
    destination: storage.Location,
    config: ShardConfig | None = None,
    map_tasks: MapTasks = map,
) -> ShardSet:
    """Resumes an interrupted job, and returns a finished one as it is."""
    config = config or ShardConfig()
    destination = storage.absolute(destination)
    if is_shard_set(source):
        raise UserError(f"{source} is already a shard set")
    check_destination(destination)
    with ExitStack() as stack:
        listing = stack.enter_context(closing(Listing(source, leave_out=destination)))
        report = Report(stack.enter_context(tempfile.TemporaryFile()))
        layout = find_layout(listing, config, report)
        plan = stack.enter_context(closing(TaskPlan(listing, layout.files, config)))
        facts = SourceFacts(
            root=listing.root,
            up_axis=config.up_axis or layout.up_axis,
            labels_in_files=layout.labels_in_files,
            label_count=len(layout.label_names),
            category_parts=layout.category_parts,
        )
        job = ShardJob(facts, destination, config)
        settings = [config.content_settings(), layout.title, layout.label_names, facts.up_axis]
        identity = {"source files": plan.source_stamp, "settings": digest(settings)}
        if claim_destination(destination, identity, config.overwrite):
            return ShardSet(destination)
        tasks, pending = _write_plans(job, plan)
        for _ in map_tasks(job.run_task, pending) if pending else ():
            pass
        _finish(job, layout, report, tasks)
    shard_set = ShardSet(destination)
    tidy_destination(shard_set)
    return shard_set


def _write_plans(job: ShardJob, plan: TaskPlan) -> tuple[int, list[int]]:
    """The number of tasks, and those that are still to do."""
    present = {storage.join(job.work_folder, name) for name in storage.list_names(job.work_folder)}
    tasks, pending = 0, []
    for task in plan.tasks():
        if job.plan_url(tasks) not in present:
            storage.write_bytes(job.plan_url(tasks), task)
        elif storage.read_bytes(job.plan_url(tasks)) != task:
            raise UserError(
                f"{job.destination} was begun with another release: start again with overwrite=true"
            )
        if job.outcome_url(tasks) not in present:
            pending.append(tasks)
            if job.crash_log_url(tasks) in present:  # stopping the job is no file's fault
                storage.remove(job.crash_log_url(tasks))
        tasks += 1
    return tasks, pending


class _Totals:
    def __init__(self, outcomes: Iterable[TaskOutcome], report: Report) -> None:
        self.shards: dict[str, list[Shard]] = defaultdict(list)
        self.label_parts: dict[int, set[int]] = defaultdict(set)
        self.counts: Counter[str] = Counter()
        self.files = 0
        self.unreadable: set[str] = set()
        self.tasks_with_unreadable: set[int] = set()
        for task, outcome in enumerate(outcomes):
            self.shards[outcome.split] += outcome.shards
            self.counts.update(outcome.counts)
            self.files += outcome.files
            for label, parts in outcome.label_parts.items():
                self.label_parts[label].update(set(parts) - {NO_LABEL})
            for finding in outcome.findings:
                report.add(finding)
                if finding.kind == "unreadable":
                    self.unreadable.add(finding.file)
                    self.tasks_with_unreadable.add(task)
        self.splits = {split: sum(s.samples for s in own) for split, own in self.shards.items()}


def _finish(job: ShardJob, layout: Layout, report: Report, tasks: int) -> None:
    totals = _Totals(map(job.read_outcome, range(tasks)), report)
    _add_notes(job, layout, totals, report)
    report_url = storage.join(job.destination, REPORT_FILE)
    storage.copy_from(report.spool, report_url)
    if fault := _rejection(totals, job.config.max_bad_share):
        storage.write_bytes(storage.join(job.work_folder, REJECTED_FILE), fault.encode())
        for task in totals.tasks_with_unreadable:  # a rerun tries them again
            storage.remove(job.outcome_url(task))
        raise UserError("\n".join([f"{fault}. {report_url} has the whole list.", *report.notes()]))

    label_count = max(totals.label_parts) + 1
    label_names = (layout.label_names or _numbered(label_count)) if label_count else []
    part_count = max((max(parts) + 1 for parts in totals.label_parts.values() if parts), default=0)
    seen_parts = [sorted(totals.label_parts[label]) for label in range(len(label_names))]
    manifest = Manifest(
        label_names=label_names,
        part_names=(layout.part_names or _numbered(part_count)) if part_count else [],
        category_parts=(layout.category_parts or seen_parts) if part_count else None,
        shards=totals.shards,
        layout=layout.title,
        settings=job.config.content_settings(),
        notes=report.notes(),
    )
    manifest.fingerprint = manifest.content_digest()
    content = json.dumps(manifest.model_dump(), indent=1).encode()
    storage.write_bytes(storage.join(job.destination, MANIFEST_FILE), content)


def _rejection(totals: _Totals, max_bad_share: float) -> str | None:
    bad, files = len(totals.unreadable), totals.files
    if bad > max_bad_share * files:
        return (
            f"{bad:,} of {files:,} files could not be read, which is more than "
            f"max_bad_share={max_bad_share}"
        )
    for split, samples in totals.splits.items():
        if not samples:
            return f"No sample of the {split} split is left"
    return None if files else "The source has none of the files that its lists name"


def _add_notes(job: ShardJob, layout: Layout, totals: _Totals, report: Report) -> None:
    counts, samples = totals.counts, sum(totals.splits.values())
    for axis in "xy":
        if turned := counts[f"{axis} up"]:
            report.note(f"samples turned from {axis} up to z up: {turned:,}")
    if counts["axis assumed"]:
        report.note("took z as the up axis; if it is not, pass up_axis=y or up_axis=x")
    if layout.expected and layout.expected != totals.splits and not job.config.cuts_tiles:
        whole = ", ".join(f"{count:,} {split}" for split, count in layout.expected.items())
        report.note(f"this is not the published {layout.title}, which has {whole}")
    if 0 < counts["with parts"] < samples:
        report.note(f"samples without per-point labels: {samples - counts['with parts']:,}")
    for key, text in {
        "non-finite": "non-finite points dropped",
        "own labels": "clouds whose folder overrode their own label (see class_folders)",
        "few points": f"samples under {FEW_POINTS} points, which training repeats (see min_points)",
        "many points": f"samples over {MANY_POINTS:,} points, slow to load (see tile_points)",
    }.items():
        if counts[key]:
            report.note(f"{text}: {counts[key]:,}")


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]
