import pytest

from benchmarks.sharding import sharding_rows
from strumamba_dist.experiments.bench.suites import loader_rows


def test_the_loader_benchmark_reads_one_epoch_with_each_reader():
    rows = list(loader_rows(scale=0, rounds=2))
    assert [row.implementation for row in rows] == ["strumamba", "webdataset"] * 2
    assert [row.per_second * row.median for row in rows] == pytest.approx([128] * 4)


def test_the_sharding_benchmark_reports_both_commands():
    ours, first, total, plain, *_ = sharding_rows(scale=0.01, formats=["laz"], multiples=[1])
    assert ours.baseline_ratio == pytest.approx(ours.per_second / plain.per_second)
    assert total.median >= first.median > 0
