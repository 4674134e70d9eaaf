"""A model's labels for files and shards."""

from collections.abc import Iterator, Sequence

from pydantic import PositiveInt

from strumamba_dist.common.console import progress_bar, say
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.inputs import read_inputs
from strumamba_dist.jobs.files import FilesConfig, checked_inputs, report_problems
from strumamba_dist.jobs.load import load

_GROUP_CLOUDS = 512


class PredictConfig(FilesConfig):
    votes: PositiveInt = 1
    # For a segmenter of several categories. Shards bring their own.
    category: str | None = None


def predict(model: str, paths: Sequence[str], output: str, config: PredictConfig) -> None:
    parts, refuse_input = checked_inputs(paths, output, config)

    from strumamba_dist.inference.batches import batched
    from strumamba_dist.inference.point_model import PredictionRequest

    total = sum(map(len, parts))
    problems: list[str] = []

    def groups() -> Iterator[list[Cloud]]:
        done = 0
        with progress_bar("Predicting", total) as show:
            for group in batched(read_inputs(parts, problems), _GROUP_CLOUDS):
                yield group
                show(done := done + len(group))

    options = config.tokens, config.votes, config.category
    request = PredictionRequest(groups(), total, output, refuse_input, *options)
    if written := load(model, config.device).write_predictions(request):
        say(f"Wrote the labels of {written:,} clouds to {output}")
    report_problems(problems, written)
