"""Several training runs under one folder, which share their shards, encoder and launcher."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from statistics import fmean, pstdev
from typing import Any

from strumamba_dist.errors import UserError
from strumamba_dist.jobs.launchers import open_launcher, torchrun_size
from strumamba_dist.jobs.progress import say
from strumamba_dist.jobs.results import refuse_others_folder, write_result
from strumamba_dist.jobs.training import Config, check_job, take_folder
from strumamba_dist.train.folder import RunFolder


@contextmanager
def open_series(config: Config) -> Iterator[tuple[Config, RunFolder]]:
    """Gives the settings with their inputs in the series' folder, and that folder."""
    if torchrun_size():
        raise UserError("torchrun starts one run: use Ray, or give one seed= or few_shot.episode=")
    folder = check_job(config)
    refuse_others_folder(folder, "series")
    with ExitStack() as stack:
        launcher = open_launcher(config, stack)
        shared = take_folder(config, folder, stack)
        launcher.connect()
        yield shared, folder


def summarise(results: Mapping[str, Mapping[str, Any]], folder: RunFolder) -> dict[str, Any]:
    """Write each score's mean under its own name, and its standard deviation as `NAME_std`."""
    first = next(iter(results.values()))
    summary: dict[str, Any] = {"steps": first["steps"]}
    say(f"\nMean and standard deviation of {len(results)} runs:")
    for name in (name for name, value in first.items() if isinstance(value, float)):
        values = [result[name] for result in results.values()]
        summary |= {name: fmean(values), f"{name}_std": pstdev(values)}
        say(f"  {name} {summary[name]:.4g} ± {summary[f'{name}_std']:.2g}")
    return write_result(folder, "series", summary | {"runs": results})
