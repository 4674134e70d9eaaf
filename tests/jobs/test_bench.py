import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch

from strumamba_dist.bench import steps
from strumamba_dist.bench.interfaces import interface_figures
from strumamba_dist.bench.isolation import SuiteError, from_own_process
from strumamba_dist.bench.launches import launch_figures
from strumamba_dist.checks.kernels import MismatchError
from strumamba_dist.errors import UserError
from strumamba_dist.jobs.bench import bench_command
from strumamba_dist.jobs.workloads import workload
from strumamba_dist.train.group import Placement, process_group
from tests.support import wait_until
from tests.train.runs import micro_config


def bench_rows(folder, *suites):
    preset, out = folder / "micro.yaml", folder / "rows.jsonl"
    preset.write_text(
        "extends: quickstart\nbatch: 2\nmodel: {width: 16, depth: 1, states: 4, embedder_width: 4}"
    )
    bench_command([*suites, f"preset={preset}", f"out={out}", "rounds=2"])
    return [json.loads(line) for line in out.read_text().splitlines()]


def test_each_step_is_timed_beside_its_baselines(tmp_path):
    rows = bench_rows(tmp_path, "pretrain", "finetune", "embed")
    assert all(row["hardware"] and row["versions"]["torch"] for row in rows)
    for work in ("pretraining step", "finetune step", "embedding"):
        own = {r["implementation"]: r for r in rows if r["work"] == work and "median" in r}
        ours, baseline = own["strumamba"], own[own["strumamba"]["baseline"]]
        assert ours["baseline_ratio"] == pytest.approx(baseline["median"] / ours["median"])
        assert (own["mamba-ssm"]["status"] == "absent") == (own["mamba-ssm"]["median"] is None)


def test_a_step_that_computes_something_else_is_not_timed(shapes):
    right, calls = workload("step", micro_config(shapes)), []

    def build_task(model):
        task = right.build_task(model)
        task.decoder.head.bias.data += len(calls)
        calls.append(task)
        return task

    with process_group(Placement(), 60) as device, pytest.raises(MismatchError, match="loss"):
        next(steps.step_rows(replace(right, build_task=build_task), device, 2))


def test_a_failing_suite_keeps_the_others_rows_and_the_safest_runs_first(tmp_path, capsys):
    out = tmp_path / "rows.jsonl"
    with pytest.raises(UserError, match="failed: embed, pretrain"):
        bench_command(["pretrain", "embed", "loader", "preset=absent", "scale=0.01", f"out={out}"])
    said = capsys.readouterr().out
    assert said.index("loader (at most 1800 s)") < said.index("embed FAILED") < said.index("pretr")
    assert "'absent' is neither a file nor a preset" in said and "webdataset" in out.read_text()


def one_row_and_then(ending):
    if ending == "hang":
        yield subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid
        time.sleep(600)
    yield os.getpid()
    if ending == "crash":
        os._exit(7)
    raise KeyError("planted")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("raise", "KeyError: 'planted'"), ("crash", "status 7"), ("hang", "not finished after")],
)
def test_a_suite_that_fails_keeps_its_rows_and_leaves_no_process(ending, cause, monkeypatch):
    rows = from_own_process(partial(one_row_and_then, ending), timeout=600)
    process = next(rows)
    if ending == "hang":
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 600)
    with pytest.raises(SuiteError, match=cause):
        next(rows)
    wait_until(lambda: has_ended(process), timeout=60)


def has_ended(process):
    try:
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_interfaces_are_timed_cold_and_warm_at_each_size(shapes):
    model, only = micro_config(shapes).model, ["a configuration error", "read_points"]
    rows = list(interface_figures("tiny", model, torch.device("cpu"), 0.001, only))
    assert [row.work for row in rows] == [only[0]] * 2 + [only[1]] * 4
    assert len({row.name for row in rows}) == 4 and min(row.value for row in rows) > 0


def test_an_unknown_suite_is_refused():
    with pytest.raises(UserError, match="no suite 'scna'"):
        bench_command(["scna"])


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="uses Inductor's internals")
def test_launches_are_counted_for_every_call_of_a_region(shapes):
    torch._dynamo.reset()
    config = micro_config(shapes, "objective.consistency_weight=0", "objective.decoder_depth=3")
    counts = {f.name: f.value for f in launch_figures(workload("step", config))}
    # Five blocks' scans in both passes; sampling twice; a search for the patches and two a stack.
    assert counts["launches, scan and point ops"] == 2 * 5 + 2 + 1 + 2 * 2
    assert counts["launches"] > counts["launches, fused glue"] > 0
