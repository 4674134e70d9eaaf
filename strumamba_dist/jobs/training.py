"""A training job from start to end: data, folder, workers, registration."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import fmean, pstdev
from typing import Any

from strumamba_dist.cluster.launchers import ProcessLauncher, open_launcher, torchrun_size
from strumamba_dist.common import storage
from strumamba_dist.common.console import say
from strumamba_dist.common.errors import UserError
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.jobs.config import JobConfig
from strumamba_dist.jobs.initial_encoder import pin_encoder
from strumamba_dist.jobs.shard import as_shard_set
from strumamba_dist.jobs.worker import Assignment, Job, run_worker
from strumamba_dist.runs.folder import RunFolder, RunRecord, claim
from strumamba_dist.runs.lock import exclusive
from strumamba_dist.runs.supervision import StopRequest, supervise
from strumamba_dist.tracking.config import is_private
from strumamba_dist.tracking.tracker import Tracker, say_delivery

# How long a failed or stopped job waits to tell MLflow so.
_FAREWELL_SECONDS = 4


def train(config: JobConfig) -> dict[str, Any]:
    """Run or resume the job: one run, or one for each of its task's seeds or episodes.

    Returns what it wrote to `result.json`; on torchrun's other ranks, nothing.
    """
    if not (members := config.task.series()):
        return _run(Job(config))
    with open_series(config) as (shared, folder):
        results: dict[str, dict[str, Any]] = {}
        for name, changes in members.items():
            say(f"\n{name} ({len(results) + 1} of {len(members)})")
            member = shared.config.changed(**changes, out=folder.path(name))
            results[name] = _run(Job(member, shared.initial))
        return folder.write_result({"job": "series", **_summary(results), "runs": results})


@contextmanager
def open_series(config: JobConfig) -> Iterator[tuple[Job, RunFolder]]:
    """The job with its inputs in its folder, and a launcher that the runs inside share."""
    if torchrun_size():
        raise UserError("torchrun starts one run: use Ray, or give one seed= or few_shot.episode=")
    folder = _checked_folder(config)
    folder.refuse_others("series")
    with ExitStack() as stack:
        launcher = open_launcher(config, stack)
        stack.enter_context(exclusive(folder))
        shared = _with_inputs(Job(config), folder)
        launcher.connect()
        yield shared, folder


def _run(job: Job) -> dict[str, Any]:
    config, folder = job.config, _checked_folder(job.config)
    stop = StopRequest(folder, config.faults.grace)
    with ExitStack() as stack:
        launcher = open_launcher(config, stack)
        if isinstance(launcher, ProcessLauncher) and launcher.placement.rank:
            with stop.listening():
                launcher.run(partial(run_worker, None, config.faults))
            return {}
        stack.enter_context(exclusive(folder))
        job = _with_inputs(job, folder)
        run, total_steps = _claim(job, folder)
        stop.withdraw()
        settings = job.config.flat() | {"data_fingerprint": run.data_fingerprint}
        settings |= {"lineage": job.lineage} if job.lineage else {}
        tracker = Tracker(config.tracking, folder, run.id, settings)
        try:
            # Under torchrun the other ranks are waiting, whether or not there is work.
            if folder.training_result().get("steps") != total_steps or torchrun_size():
                assignment = Assignment(job, run, tracker.uri if is_private(tracker.uri) else None)
                workers = partial(launcher.run, partial(run_worker, assignment, config.faults))
                launcher.connect()
                with stop.listening():  # after Ray, which sets a handler of its own
                    supervise(
                        workers, folder, total_steps, config.faults, stop, lambda: tracker.problem
                    )
        except BaseException:
            tracker.finish("FAILED", _FAREWELL_SECONDS)
            raise
        result = folder.training_result()
        if result.get("steps") != total_steps:
            tracker.finish("KILLED", _FAREWELL_SECONDS)
            saved = folder.saved_step()
            kept = f"with step {saved} saved" if saved else "before the first checkpoint"
            say(f"Stopped {kept}. The same command resumes.")
            stop.exit()
        if delivery := tracker.finish("FINISHED", config.tracking.patience):
            result |= {"model_uri": delivery.model_uri, "mlflow_run_id": delivery.run_id}
            folder.write_result(result)
    scores = [f"{key} {value:.4g}" for key, value in result.items() if isinstance(value, float)]
    say(f"Finished {result['steps']} steps: {', '.join(scores)}")
    say(f"Model:      {folder.model}")
    say_delivery(tracker, delivery)
    return result


def _checked_folder(config: JobConfig) -> RunFolder:
    """Refuses paths that cannot work, before anything slow starts."""
    folder = RunFolder.at(config.out)
    for source in _sources(config):
        if not storage.exists(source):
            raise UserError(f"data={source} does not exist")
    return folder


def _with_inputs(job: Job, folder: RunFolder) -> Job:
    """Shard raw data into the folder, and copy the encoder there, as its alias could move."""
    config = job.config.changed(out=folder.url, data=_sharded_data(job.config, folder))
    if job.initial:
        return Job(config, job.initial)
    task, data = config.task, Job(config).data()
    task.select(data, config.seed)
    for remark in task.remarks(data):
        say(remark)
    if not task.initial_encoder:
        return Job(config)
    model, initial = pin_encoder(task.initial_encoder, task.model, folder)
    lineage = initial.lineage
    say(f"Encoder:    {lineage['encoder']}, weights {lineage['encoder_sha256'][:12]}")
    return Job(config.changed(model=model), initial)


def _sources(config: JobConfig) -> dict[str, float]:
    return {config.data: 1.0} if isinstance(config.data, str) else config.data or {}


def _sharded_data(config: JobConfig, folder: RunFolder) -> str | dict[str, float]:
    """`data` as absolute shard sets. Raw files are sharded into the run's folder."""
    sources = _sources(config)
    if not sources and config.generated:
        sources = {folder.path("generated"): 1.0}
        write_generated_shapes(folder.path("generated"), **config.generated.model_dump())
    shard_sets = {}
    for index, (source, weight) in enumerate(sources.items()):
        destination, use_cluster = folder.path("shards", str(index)), config.launcher != "process"
        shard_set = as_shard_set(source, destination, config.shard, use_cluster=use_cluster)
        shard_sets[shard_set.url] = weight
    return shard_sets if len(shard_sets) > 1 else next(iter(shard_sets))


def _claim(job: Job, folder: RunFolder) -> tuple[RunRecord, int]:
    config, samples = job.config, job.splits().train
    identity = config.identity() | {"lineage": job.lineage}
    run = claim(folder, identity, config.flat(exclude_defaults=True), samples.fingerprint)
    total_steps = config.total_steps(len(samples))
    if (saved := folder.saved_step()) > total_steps:
        raise UserError(
            f"{folder.url} is already at step {saved}, past the {total_steps} asked for"
        )
    return run, total_steps


def _summary(results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Each score's mean under its own name, and its standard deviation as `NAME_std`."""
    first = next(iter(results.values()))
    summary: dict[str, Any] = {"steps": first["steps"]}
    say(f"\nMean and standard deviation of {len(results)} runs:")
    for name in (name for name, value in first.items() if isinstance(value, float)):
        values = [result[name] for result in results.values()]
        summary |= {name: fmean(values), f"{name}_std": pstdev(values)}
        say(f"  {name} {summary[name]:.4g} ± {summary[f'{name}_std']:.2g}")
    return summary
