import pytest

from strumamba_dist.jobs.training import train
from strumamba_dist.train.watchdog import RankError
from tests.faults.faulty import faulty_job
from tests.support import MICRO, saved_step


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise_on_purpose", r"(?s)rank 1 failed.*ArithmeticError: on purpose"),
        ("hang_on_purpose", r"(?s)rank 1 hung.*hang_on_purpose"),
    ],
)
def test_the_job_ends_with_that_ranks_error(ray_cluster, shapes, tmp_path, capsys, fault, message):
    keys = f"data={shapes} out={tmp_path} workers=2 checkpoint.every=5 faults.stall_timeout=8"
    config = faulty_job(fault, [*MICRO, *keys.split()])
    with pytest.raises(RankError, match=message):
        train(config)
    assert saved_step(tmp_path) >= 15
    assert "Restarting" not in capsys.readouterr().out
