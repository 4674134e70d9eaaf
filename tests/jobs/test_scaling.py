import csv

import pytest
import torch

from strumamba_dist import cli
from strumamba_dist.experiments.scaling.costs import measure_part
from strumamba_dist.tracking.client import connect
from tests.train.runs import micro_config


def table(out, experiment):
    with open(out / "results" / f"{experiment}.csv") as file:
        return list(csv.DictReader(file))


def test_a_sweep_records_running_out_of_memory_resumes_and_reaches_mlflow(
    ray_cluster, shapes, tmp_path, tracking_store
):
    keys = [f"out={tmp_path}", f"data={shapes}", "size=smoke", "device=cpu"]
    keys += ["tracking.experiment=sweep", "length.memory_limit_gib=0.5", "length.parts=[mamba]"]
    cli.scaling([*keys, "experiments=[length]"])
    (first,) = table(tmp_path, "length")

    cli.scaling([*keys, "length.tokens=[64,32768]"])
    again, too_long = table(tmp_path, "length")
    assert again == first and float(first["seconds"]) > 0
    assert (too_long["status"], too_long["seconds"]) == ("out of memory", "")
    assert len({(row["variant"], row["tokens"]) for row in table(tmp_path, "transfer")}) == 8
    assert float(table(tmp_path, "workers")[0]["clouds_per_second"]) > 0

    client = connect(tracking_store)
    newest, _ = client.search_runs([client.get_experiment_by_name("sweep").experiment_id])
    logged = {file.path for file in client.list_artifacts(newest.info.run_id, "results")}
    names = ("length", "transfer", "workers")
    assert logged == {f"results/{name}.{kind}" for name in names for kind in ("csv", "png")}


def test_only_attention_needs_more_than_linear_arithmetic(shapes, monkeypatch):
    monkeypatch.setattr("strumamba_dist.experiments.scaling.costs._MOST_ROUNDS", 1)

    def multiply_adds(part, tokens, *keys):
        config = micro_config(shapes, f"model.tokens={tokens}", f"model.points={2 * tokens}", *keys)
        return measure_part(part, config, torch.device("cpu"))["giga_multiply_adds"]

    assert multiply_adds("strumamba", 600) == pytest.approx(
        2 * multiply_adds("strumamba", 300), 0.01
    )
    # A second direction in two blocks, of 32 channels and 4 states.
    one_way = multiply_adds("strumamba", 300, "model.bidirectional=false")
    assert (multiply_adds("strumamba", 300) - one_way) * 1e9 == pytest.approx(2 * 3 * 300 * 32 * 4)
    # Two blocks of width 16, each with two products of tokens by tokens.
    excess = multiply_adds("transformer", 600) - 2 * multiply_adds("transformer", 300)
    assert excess * 1e9 == pytest.approx(2 * 2 * 16 * (600**2 - 2 * 300**2), rel=0.01)
