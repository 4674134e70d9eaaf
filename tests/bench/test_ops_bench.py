import json
import sys

import pytest
import torch
from rich.console import Console

from benchmarks.kernel_report import KernelFacts, facts_table, instructions_per_exponential
from strumamba_dist import ops
from strumamba_dist.experiments import baselines
from strumamba_dist.experiments.bench import ops as bench
from strumamba_dist.experiments.bench.rows import (
    Timing,
    comparison_rows,
    show_rows,
    time_contenders,
    write_rows,
)
from strumamba_dist.model.checks import MismatchError
from strumamba_dist.ops.scan import naive
from tests.ops.support import assert_near, needs_gpu, scan_inputs, with_gradients

CPU = torch.device("cpu")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def rendered(table):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(table)
    return capture.get()


def forget_mamba():
    for name in [name for name in sys.modules if name.startswith("mamba_ssm")]:
        del sys.modules[name]


@pytest.fixture
def small_shapes(monkeypatch):
    for kind in ("CPU", "GPU"):
        monkeypatch.setattr(bench, f"{kind}_SCANS", [(2, 5, 8)])
        monkeypatch.setattr(bench, f"{kind}_CLOUDS", [(2, 40, 4)])


def test_contenders_warm_up_and_then_take_turns():
    calls = []
    contenders = {name: lambda name=name: calls.append(name) for name in "ab"}
    assert time_contenders(contenders, CPU, rounds=3, warmup=2).keys() == {"a", "b"}
    assert "".join(calls) == "aabb" + "ababab"


def test_an_outlier_moves_neither_median_nor_spread():
    assert Timing.of([1, 2, 3, 4, 500]) == Timing(median=3, spread=2)


def test_ratio_is_above_one_when_faster(capsys):
    timings = {"ours": Timing(0.002, 0), "theirs": Timing(0.006, 0)}
    rows = comparison_rows("work", "1", timings, "theirs", CPU)
    assert [row.baseline_ratio for row in rows] == [3, 1]
    show_rows(rows)
    assert "3.00x" in capsys.readouterr().out


def test_an_absent_baseline_is_reported_and_not_estimated(tmp_path, capsys):
    rows = comparison_rows("work", "1", {"ours": Timing(0.002, 0)}, "theirs", CPU)
    write_rows(rows, tmp_path / "rows.jsonl")
    ours, theirs = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert (ours["baseline_ratio"], theirs["status"], theirs["median"]) == (None, "absent", None)
    assert torch.__version__.startswith(ours["versions"]["torch"])
    show_rows(rows)
    assert "absent" in capsys.readouterr().out


@pytest.mark.usefixtures("small_shapes")
def test_every_op_is_timed_beside_a_baseline():
    rows = list(bench.op_rows(DEVICE, rounds=2))
    ours = [row for row in rows if row.implementation == bench.OURS]
    assert len({row.work for row in ours}) == 5
    assert all(row.baseline_ratio > 0 and row.baseline != bench.OURS for row in ours)


@pytest.mark.parametrize("piece", [1 << 28, 2 * 4 * 8 * 5])
@pytest.mark.parametrize("tokens", [1, 13, 32])
def test_the_parallel_baseline_is_the_scan(monkeypatch, tokens, piece):
    monkeypatch.setattr(baselines, "PIECE_ENTRIES", piece)
    inputs = scan_inputs(2, tokens, 8, 4)
    del inputs["h0"]
    want = with_gradients(lambda **given: naive.structural_scan(**given, h0=None)[0], inputs)
    assert_near(with_gradients(baselines.parallel_scan, inputs), want, 1e-5)


@needs_gpu
@pytest.mark.usefixtures("small_shapes")
def test_a_mamba_that_imports_and_then_raises_is_left_out(monkeypatch, tmp_path, capsys):
    (folder := tmp_path / "mamba_ssm" / "ops").mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    (folder / "selective_scan_interface.py").write_text(
        "def selective_scan_fn(*given): raise RuntimeError('built without its extension')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    forget_mamba()
    rows = list(bench.scan_rows(2, 5, 8, DEVICE, rounds=2))
    forget_mamba()
    assert {row.status for row in rows if row.implementation == bench.MAMBA} == {"absent"}
    assert rows[0].baseline == bench.PARALLEL
    assert "built without its extension" in capsys.readouterr().err


@pytest.mark.usefixtures("small_shapes")
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("structural_scan", lambda outputs: (1.1 * outputs[0], outputs[1])),
        ("farthest_points", lambda picks: picks.flip(1)),
        ("nearest_neighbours", lambda nearest: nearest.flip(2)),
        ("chamfer_distance", lambda distance: distance * torch.nan),
    ],
)
def test_a_wrong_result_is_never_timed(monkeypatch, name, spoil):
    op = getattr(ops, name)
    monkeypatch.setattr(ops, name, lambda *args, **options: spoil(op(*args, **options)))
    with pytest.raises(MismatchError, match="is wrong"):
        list(bench.op_rows(CPU, rounds=2))


def test_only_loops_with_exponentials_are_counted():
    sass = """
        /*0000*/ MUFU.EX2 R0, R0 ;
        /*0010*/ @P0 BRA 0x30 ;
        /*0020*/ MUFU.EX2 R1, R1 ;
        /*0030*/ FFMA R2, R1, R2, R3 ;
        /*0040*/ @P1 BRA 0x20 ;
        /*0050*/ BRA 0x50;
    """
    facts = KernelFacts("scan", "case", 64, 0, 0, instructions_per_exponential(sass))
    assert facts.per_exponential == (3.0,)
    assert "3.0" in rendered(facts_table([facts]))
