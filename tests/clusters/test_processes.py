"""Workers on one machine, without Ray."""

import os
import signal
import time
from functools import partial

import psutil
import pytest

from strumamba_dist.cluster.machine import address_file
from strumamba_dist.cluster.mapping import map_tasks
from strumamba_dist.common.errors import UserError, WorkerDiedError
from strumamba_dist.data.generated import write_generated_shapes
from tests.support import finish, start, succeed, wait_until

map_on_processes = partial(map_tasks, on_ray=False)


def test_a_death_costs_only_its_own_task_a_second_try(tmp_path):
    def task(number):
        with (tmp_path / "begun").open("a") as log:
            log.write(f"{number}\n")
        if number == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while number == 0 and (tmp_path / "begun").read_text().count("1") < 2:
            time.sleep(0.01)
        return -number

    assert dict(map_on_processes(task, range(4), workers=2, retries=1)) == {
        0: 0,
        1: -1,
        2: -2,
        3: -3,
    }
    assert sorted((tmp_path / "begun").read_text().split()) == ["0", "1", "1", "2", "3"]


def test_errors_and_endless_deaths_reach_the_caller():
    def refuses(number):
        raise UserError("no room")

    with pytest.raises(UserError, match=r"^no room$"):
        list(map_on_processes(refuses, [0], workers=1, retries=1))
    with pytest.raises(WorkerDiedError, match="kept dying"):
        list(map_on_processes(os._exit, [1], workers=1, retries=1))


SLEEPING_JOB = """
import os, pathlib, signal, time
from strumamba_dist.cluster.mapping import map_tasks

def task(number):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
list(map_tasks(task, [0], on_ray=False, workers=1, retries=0))
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_driver(tmp_path, number):
    driver = start(cwd=tmp_path, program=("-c", SLEEPING_JOB))
    (mark,) = wait_until(lambda: list(tmp_path.glob("*.pid")), driver)
    worker = psutil.Process(int(mark.stem))
    driver.send_signal(number)
    finish(driver, timeout=60)  # the worker holds the output open
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_sharding_on_one_machine_never_imports_ray(tmp_path):
    write_generated_shapes(tmp_path / "files", count=12, points=64, seed=0)
    program = ("-X", "importtime", "-m", "strumamba_dist")
    output = succeed("shard", "files", "shards", cwd=tmp_path, program=program)
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "loky" in imported and not {"ray", "torch"} & imported
    assert (tmp_path / "shards" / "manifest.json").exists()


@pytest.mark.parametrize("variables", [(), ("TMPDIR",), ("TMPDIR", "RAY_TMPDIR")])
def test_the_address_file_is_where_ray_writes_it(monkeypatch, variables):
    from ray._common.utils import get_ray_address_file

    for name in ("TMPDIR", "RAY_TMPDIR"):
        monkeypatch.delenv(name, raising=False)
    for name in variables:
        monkeypatch.setenv(name, f"/{name}")
    assert str(address_file()) == get_ray_address_file(None)
