"""A training job from start to end: data, folder, workers, registration."""

import json
import shlex
import shutil
import sys
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from strumamba_dist import storage
from strumamba_dist.data.generated import write_generated_shapes
from strumamba_dist.errors import UserError
from strumamba_dist.jobs import UI_PORT
from strumamba_dist.jobs.claim import claim, exclusive
from strumamba_dist.jobs.config import refuse_other_commands_preset, resolve_config
from strumamba_dist.jobs.job_config import JobConfig
from strumamba_dist.jobs.launchers import ProcessLauncher, open_launcher, torchrun_size
from strumamba_dist.jobs.progress import say
from strumamba_dist.jobs.shard import as_shard_set
from strumamba_dist.jobs.supervision import StopRequest, supervise
from strumamba_dist.jobs.worker import Plan
from strumamba_dist.tracking.config import is_private, page_url, sqlite_file, tracking_uri
from strumamba_dist.tracking.tracker import Delivery, Tracker
from strumamba_dist.train.folder import RunFolder

Config = TypeVar("Config", bound=JobConfig)

# How long a failed or stopped job waits to tell MLflow so.
_FAREWELL_SECONDS = 4


def resolve_job(cls: type[Config], preset: str, overrides: list[str]) -> Config:
    refuse_other_commands_preset(preset, cls.command)
    implied = {"out": f"runs/{Path(preset).stem}"}
    if size := torchrun_size():
        overrides = [*overrides, f"workers={size}", "launcher=process", "faults.retries=0"]
    elif "launcher=process" in overrides:  # one worker, however many the preset has
        overrides = ["workers=1", *overrides]
    return resolve_config(cls, preset, overrides, implied)


def run_training(config: JobConfig) -> dict[str, Any]:
    """Run or resume the job. Returns what it wrote to `result.json`; on other ranks, nothing."""
    folder = check_job(config)
    stop = StopRequest(folder, config.faults.grace)
    with ExitStack() as stack:
        launcher = open_launcher(config, stack)
        if isinstance(launcher, ProcessLauncher) and launcher.placement.rank:
            with stop.listening():
                launcher.run(None)
            return {}
        config = take_folder(config, folder, stack)
        plan, total_steps = _plan(config, folder)
        settings = config.model_dump(mode="json") | {"data_fingerprint": plan.run.data_fingerprint}
        tracker = Tracker(job_store(), config.tracking, folder, plan.run.id, settings)
        try:
            # Under torchrun the other ranks are waiting, whether or not there is work.
            if _read_result(folder).get("steps") != total_steps or torchrun_size():
                launcher.connect()
                with stop.listening():  # after Ray, which sets a handler of its own
                    run = partial(launcher.run, plan)
                    supervise(run, folder, total_steps, config.faults, stop, tracker)
        except BaseException:
            tracker.finish("FAILED", _FAREWELL_SECONDS)
            raise
        result = _read_result(folder)
        if result.get("steps") != total_steps:
            tracker.finish("KILLED", _FAREWELL_SECONDS)
            saved = max(folder.checkpoint_steps(), default=0)
            kept = f"with step {saved} saved" if saved else "before the first checkpoint"
            say(f"Stopped {kept}. The same command resumes.")
            stop.exit()
        if delivery := tracker.finish("FINISHED", config.tracking.patience):
            result |= {"model_uri": delivery.model_uri, "mlflow_run_id": delivery.run_id}
            storage.write_bytes(folder.result, json.dumps(result, indent=1).encode())
    _say_result(result, folder, tracker, delivery)
    return result


def check_job(config: JobConfig) -> RunFolder:
    """Refuse paths that cannot work, before anything slow starts. Gives the job's folder."""
    folder = RunFolder(storage.absolute(config.out))
    refuse_passing_folder(folder.url)
    _check_sources(config)
    return folder


def take_folder(config: Config, folder: RunFolder, stack: ExitStack) -> Config:
    """Hold the folder until `stack` closes, and put the job's inputs into it."""
    stack.enter_context(exclusive(folder))
    data = _sharded_data(config, folder)
    return config.model_copy(update={"out": folder.url, "data": data}).pinned(folder)


def _in_passing_folder(path: str | Path) -> bool:
    """`ray job submit --working-dir` runs a job in a copy that Ray deletes afterwards."""
    return "/runtime_resources/working_dir_files/" in f"{path}/"


def refuse_passing_folder(out: str) -> None:
    if _in_passing_folder(out):
        raise UserError(
            f"out={out} is in the job's working directory, which Ray deletes: "
            "give an absolute path or a URL"
        )


def job_store() -> str:
    uri = tracking_uri()
    if (database := sqlite_file(uri)) and _in_passing_folder(database):
        return f"sqlite:///{Path.home() / database.name}"
    return uri


def _sources(config: JobConfig) -> dict[str, float]:
    return {config.data: 1.0} if isinstance(config.data, str) else config.data or {}


def _check_sources(config: JobConfig) -> None:
    for source in _sources(config):
        if not storage.exists(source):
            raise UserError(f"data={source} does not exist")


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


def _plan(config: JobConfig, folder: RunFolder) -> tuple[Plan, int]:
    samples = config.training_samples()
    run = claim(folder, config.identity(), samples.fingerprint)
    total_steps = config.total_steps(len(samples))
    if (saved := max(folder.checkpoint_steps(), default=0)) > total_steps:
        raise UserError(
            f"{folder.url} is already at step {saved}, past the {total_steps} asked for"
        )
    if storage.exists(folder.stop_request):
        storage.remove(folder.stop_request)
    store = job_store()
    return Plan(config, run, store if is_private(store) else None), total_steps


def _read_result(folder: RunFolder) -> dict[str, Any]:
    """Empty unless the model is there too: the last checkpoint can make both again."""
    whole = storage.exists(folder.result) and storage.exists(folder.model)
    return json.loads(storage.read_bytes(folder.result)) if whole else {}


def _say_result(
    result: dict[str, Any], folder: RunFolder, tracker: Tracker, delivery: Delivery | None
) -> None:
    scores = [f"{key} {value:.4g}" for key, value in result.items() if isinstance(value, float)]
    say(f"Finished {result['steps']} steps: {', '.join(scores)}")
    say(f"Model:      {folder.model}")
    say_delivery(tracker, delivery)


@cache  # once, however many runs a series has
def _say_tracking_is_off() -> None:
    say("MLflow is not installed, so tracking is off. With it, the same command delivers the run.")


def say_delivery(tracker: Tracker, delivery: Delivery | None) -> None:
    if not tracker.is_on:
        _say_tracking_is_off()
        return
    if delivery is None:
        say(f"MLflow at {tracker.uri} is failing: {tracker.problem}")
        say("Nothing is lost. The same command delivers what MLflow lacks.")
        return
    if delivery.model_uri:
        say(f"Registered: {delivery.model_uri}")
    page = f"experiments/{delivery.experiment_id}/runs/{delivery.run_id}/model-metrics"
    if tracker.uri.startswith("http"):
        print(f"MLflow:     {page_url(tracker.uri, page)}")
        return
    program = Path(sys.executable).with_name("strumamba")
    on_path = shutil.which("strumamba") == str(program) or not program.exists()
    command = f"{'strumamba' if on_path else shlex.quote(str(program))} ui"
    if tracker.uri != tracking_uri():
        command = f"MLFLOW_TRACKING_URI={shlex.quote(tracker.uri)} {command}"
    say(f"MLflow:     {command}")
    print(f"            then open {page_url(f'http://127.0.0.1:{UI_PORT}', page)}")
