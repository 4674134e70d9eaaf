import json
import os
import subprocess
import sys
import time
from concurrent.futures import wait
from functools import partial

import psutil
import pytest

from benchmarks.interfaces import interface_rows
from strumamba_dist import cli
from strumamba_dist.common.errors import UserError
from strumamba_dist.experiments import bench
from strumamba_dist.experiments.bench import steps
from strumamba_dist.experiments.workload import Workload
from strumamba_dist.model.checks import MismatchError
from strumamba_dist.train.group import Placement, process_group
from tests.support import wait_until
from tests.train.runs import micro_config


def bench_rows(folder, *suites):
    preset, out = folder / "micro.yaml", folder / "rows.jsonl"
    preset.write_text(
        "extends: quickstart\nbatch: 2\nmodel: {width: 16, depth: 1, states: 4, embedder_width: 4}"
    )
    cli.bench([*suites, f"preset={preset}", f"out={out}", "rounds=2"])
    return [json.loads(line) for line in out.read_text().splitlines()]


def test_each_step_is_timed_beside_its_baselines(tmp_path):
    rows = bench_rows(tmp_path, "pretrain", "finetune", "embed")
    assert all(row["hardware"] and row["versions"]["torch"] for row in rows)
    for work in ("pretraining step", "finetune step", "embedding"):
        own = {
            r["implementation"]: r for r in rows if r["work"] == work and r["measure"] == "seconds"
        }
        ours, baseline = own["strumamba"], own[own["strumamba"]["baseline"]]
        assert ours["baseline_ratio"] == pytest.approx(baseline["median"] / ours["median"])
        assert (own["mamba-ssm"]["status"] == "absent") == (own["mamba-ssm"]["median"] is None)


def test_a_step_that_computes_something_else_is_not_timed(shapes):
    calls = []

    class Drifting(Workload):
        def task(self):
            task = super().task()
            task.decoder.head.bias.data += len(calls)
            calls.append(task)
            return task

    with process_group(Placement(), 60) as device, pytest.raises(MismatchError, match="loss"):
        next(steps.step_rows(Drifting("step", micro_config(shapes)), device, 2))


def test_a_failing_suite_keeps_the_others_rows_and_the_safest_runs_first(tmp_path, capsys):
    out = tmp_path / "rows.jsonl"
    with pytest.raises(UserError, match="failed: embed, pretrain"):
        cli.bench(["pretrain", "embed", "loader", "preset=absent", "scale=0.01", f"out={out}"])
    said = capsys.readouterr().out
    assert said.index("loader (at most 1800 s)") < said.index("embed FAILED") < said.index("pretr")
    assert "'absent' is neither a file nor a preset" in said and "webdataset" in out.read_text()


def end_badly(ending, mark):
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    mark.write_text(str(subprocess.Popen(sleeper).pid if ending == "hang" else os.getpid()))
    if ending == "hang":
        time.sleep(600)
    if ending == "crash":
        os._exit(7)
    raise KeyError("planted")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("raise", "KeyError: 'planted'"), ("crash", "status 7"), ("hang", "not finished after")],
)
def test_a_suite_that_fails_leaves_no_process(ending, cause, tmp_path, monkeypatch):
    mark = tmp_path / "process"

    def out_of_time_once_begun(running, timeout):
        wait_until(lambda: mark.exists() and mark.read_text())
        return wait(running, 0)

    if ending == "hang":
        monkeypatch.setattr(bench, "wait", out_of_time_once_begun)
    with pytest.raises(UserError, match=cause):
        bench.run_apart(partial(end_badly, ending, mark), timeout=600)
    wait_until(lambda: has_ended(int(mark.read_text())), timeout=60)


def has_ended(process):
    try:
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_interfaces_are_timed_cold_and_warm_at_each_size():
    only = ["a configuration error", "read_points"]
    rows = list(interface_rows("tiny", 0.001, only))
    assert [row.work for row in rows] == [only[0]] * 2 + [only[1]] * 4
    assert (
        len({(row.shape, row.measure) for row in rows}) == 4 and min(row.median for row in rows) > 0
    )


def test_an_unknown_suite_is_refused():
    with pytest.raises(UserError, match="no suite 'scna'"):
        cli.bench(["scna"])
