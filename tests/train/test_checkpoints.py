import errno
import json
import os
import shutil
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from strumamba_dist.common.errors import UserError
from strumamba_dist.runs import journal
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.journal import Journal, JournalEntry
from strumamba_dist.runs.writer import RunWriter
from strumamba_dist.train.config import OptimizerConfig
from strumamba_dist.train.group import Placement, process_group
from tests.support import last_weights, logged, saved_step
from tests.train.runs import train

EVERY_TWO = ("checkpoint.every=2", "log.every=4")


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    with process_group(Placement(), 60):
        train(shapes, out, *EVERY_TWO)
    return out


@pytest.fixture
def run(finished, tmp_path):
    shutil.copytree(finished, tmp_path / "run")
    (tmp_path / "run" / "result.json").unlink()
    return tmp_path / "run"


def newest(run):
    return run / "checkpoints" / "step-000000006"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda folder: flip_a_bit(folder / "task.safetensors"),
    "a cut file": lambda folder: os.truncate(folder / "optimizer.safetensors", 1000),
    "a missing file": lambda folder: (folder / "task.safetensors").unlink(),
    "a cut record": lambda folder: os.truncate(folder / "checkpoint.json", 20),
    "never committed": lambda folder: (folder / "checkpoint.json").unlink(),
    "none": lambda folder: None,
}


def test_only_the_newest_checkpoints_are_kept_and_none_is_a_pickle(finished):
    assert RunFolder(str(finished)).checkpoint_steps(committed=False) == [4, 6]
    suffixes = {path.suffix for path in finished.rglob("*") if path.is_file()}
    assert suffixes == {".json", ".jsonl", ".safetensors", ".png"}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_run_ends_the_same_whatever_became_of_its_newest_checkpoint(
    alone, shapes, finished, run, damage
):
    DAMAGE[damage](newest(run))
    train(shapes, run, *EVERY_TWO)
    torch.testing.assert_close(last_weights(run), last_weights(finished), rtol=0, atol=0)
    assert (run / "result.json").read_text() == (finished / "result.json").read_text()
    notes = [note for entry in Journal(RunFolder(str(run))).after(0) for note in entry.notes]
    assert any("resumed from step 4" in note for note in notes) == damage.startswith("a ")


def test_with_no_whole_checkpoint_the_run_does_not_start_over(alone, shapes, run):
    for folder in (run / "checkpoints").iterdir():
        flip_a_bit(folder / "task.safetensors")
    with pytest.raises(UserError, match=r"step-000000004/task.safetensors is damaged"):
        train(shapes, run)
    assert RunFolder(str(run)).checkpoint_steps() == [4, 6]


def test_a_later_releases_checkpoint_is_not_taken_for_damage(run):
    record = newest(run) / "checkpoint.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="version 2: upgrade"):
        RunWriter(RunFolder(str(run))).newest_checkpoint()


def test_a_full_disk_ends_the_run_with_its_checkpoints_intact(alone, shapes, run, tmp_path):
    size = sum(path.stat().st_size for path in run.rglob("*")) + 100_000
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        shutil.copytree(run, disk / "run")
        with pytest.raises(UserError, match=os.strerror(errno.ENOSPC)):
            train(shapes, disk / "run", "steps=10", *EVERY_TWO)
        checkpoint, damaged = RunWriter(RunFolder(str(disk / "run"))).newest_checkpoint()
        assert (checkpoint.step, damaged) == (6, [])
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_loss_that_stays_non_finite_stops_the_run(alone, shapes, tmp_path):
    def break_weights(task):
        task.decoder.head.bias.data.fill_(torch.inf)

    with pytest.raises(UserError, match=r"step 3 was skipped.*\.npy.*3 steps in a row"):
        train(shapes, tmp_path, "faults.max_skipped=2", prepare=break_weights)
    assert not (tmp_path / "model").exists()


def test_a_request_to_stop_saves_where_the_run_is(alone, shapes, finished, tmp_path):
    (tmp_path / "stop").touch()
    train(shapes, tmp_path, "steps=1000")
    assert 0 < saved_step(tmp_path) == max(logged(tmp_path)) < 1000
    assert not (tmp_path / "result.json").exists()


@settings(max_examples=25)
@given(st.lists(st.integers(-6, 6), max_size=12))
def test_the_journal_holds_each_step_once_through_any_rewinds(tmp_path_factory, moves):
    folder, step = RunFolder(str(tmp_path_factory.mktemp("journal"))), 0
    writer = Journal(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "_SEGMENT_ENTRIES", 3)
        for move in moves:
            if move > 0:
                writer.append([JournalEntry(step + 1 + n, 0.0, {}, [], []) for n in range(move)])
                step += move
            else:
                step, writer = max(0, step + move), Journal(folder)
                writer.rewind(step)
    for cursor in range(step + 1):
        assert [entry.step for entry in writer.after(cursor)] == list(range(cursor + 1, step + 1))


def test_the_rate_ramps_up_and_then_follows_a_cosine():
    schedule = OptimizerConfig(lr=1.0, final_lr=0.2, warmup=0.1)
    rates = [schedule.lr_at(step, 100) for step in (0, 9, 10, 55, 99)]
    assert rates == pytest.approx([0.1, 1, 1, 0.6, 0.2], abs=1e-3)
