"""Every worker count, ZeRO stage and accumulation trains like one plain PyTorch loop."""

import functools
import shutil

import pytest
import torch

from strumamba_dist.inference.scores import Scores
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.runs.journal import Journal
from strumamba_dist.runs.writer import RunWriter
from strumamba_dist.train.group import Placement, process_group
from tests.ops.support import KERNELS
from tests.support import last_weights, logged
from tests.train.runs import STEPS, batches, build, micro_config, samples_of, train

STAGES = (0, 1, 2, 3)
CLIPPED = "optimizer.clip=0.01"
SAVE_HALF_WAY = ("checkpoint.every=3",)


@functools.cache
def plain_run(shapes, *overrides):
    config = micro_config(shapes, *overrides)
    task = build(config)
    trained = {name: p for name, p in task.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p], "weight_decay": 0.05 * (p.ndim == 2 and "log_" not in name)}
        for name, p in trained.items()
    ]
    adam, losses = torch.optim.AdamW(groups), {}
    for step, batch in zip(range(STEPS), batches(config), strict=False):
        for own, student in zip(task.teacher.parameters(), task.encoder.parameters(), strict=True):
            own.copy_(0.8 * own + 0.2 * student.detach())
        loss = task(batch)["loss"].mean()
        adam.zero_grad()
        loss.backward()
        if config.optimizer.clip:
            torch.nn.utils.clip_grad_norm_(trained.values(), config.optimizer.clip)
        for group in adam.param_groups:
            group["lr"] = config.optimizer.lr_at(step, STEPS)
        adam.step()
        losses[step + 1] = loss.item()
    return losses, task.state_dict()


def assert_like_plain(out, shapes, *overrides):
    losses, weights = plain_run(shapes, *overrides)
    assert logged(out) == pytest.approx(losses, rel=2e-5)
    got, start = last_weights(out), build(micro_config(shapes)).state_dict()
    assert got.keys() == weights.keys()
    for part in ("encoder", "decoder", "teacher"):
        names = [name for name in weights if name.startswith(part)]
        error = torch.cat([(got[name] - weights[name]).flatten() for name in names]).norm()
        moved = torch.cat([(start[name] - weights[name]).flatten() for name in names]).norm()
        assert error < 1e-3 * moved, part


def half_way(source, target):
    """The run in `source`, as if it had been killed after its first checkpoint."""
    shutil.copytree(source, target)
    shutil.rmtree(target / "checkpoints" / f"step-{STEPS:09d}")


def poison(task):
    """Give one sample of rank 1's third batch a non-finite loss."""
    calls = iter(range(100))

    def hook(module, inputs):
        if next(calls) == 2 and torch.distributed.get_rank() == 1:
            inputs[0]["points"][1] = torch.nan

    task.register_forward_pre_hook(hook)


def two_rank_runs(rank, shapes, folder):
    with process_group(Placement(rank, 2, f"file://{folder}/rendezvous", threads=1), 300):
        for stage in STAGES:
            zero = f"zero={stage}"
            train(shapes, folder / f"plain-{stage}", zero, *SAVE_HALF_WAY)
            train(shapes, folder / f"accumulated-{stage}", zero, "accumulation=2", CLIPPED)
            train(shapes, folder / f"poisoned-{stage}", zero, "steps=4", prepare=poison)
            if rank == 0:
                half_way(folder / f"plain-{stage}", folder / f"resumed-{stage}")
            torch.distributed.barrier()
            train(shapes, folder / f"resumed-{stage}", zero)


@pytest.fixture(scope="module")
def two_ranks(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-ranks")
    torch.multiprocessing.spawn(two_rank_runs, (shapes, folder), nprocs=2)
    return folder


@pytest.mark.parametrize("stage", STAGES)
def test_one_worker(alone, shapes, tmp_path, stage):
    train(shapes, tmp_path, f"zero={stage}", f"accumulation={1 + stage % 2}")
    assert_like_plain(tmp_path, shapes)


@pytest.mark.parametrize("stage", STAGES)
def test_two_workers(two_ranks, shapes, stage):
    assert_like_plain(two_ranks / f"plain-{stage}", shapes)


@pytest.mark.parametrize("stage", STAGES)
def test_two_workers_with_accumulation_and_clipping(two_ranks, shapes, stage):
    assert plain_run(shapes, CLIPPED)[0] != pytest.approx(plain_run(shapes)[0], rel=2e-5)
    assert_like_plain(two_ranks / f"accumulated-{stage}", shapes, CLIPPED)


@pytest.mark.parametrize("stage", STAGES)
def test_a_resume_is_exact(two_ranks, stage):
    unbroken, resumed = two_ranks / f"plain-{stage}", two_ranks / f"resumed-{stage}"
    assert logged(resumed) == logged(unbroken)
    torch.testing.assert_close(last_weights(resumed), last_weights(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize("stage", STAGES)
def test_a_resume_on_another_worker_count_and_stage(two_ranks, alone, shapes, tmp_path, stage):
    half_way(two_ranks / f"plain-{stage}", tmp_path / "run")
    train(shapes, tmp_path / "run", f"zero={(stage + 1) % 4}")
    assert_like_plain(tmp_path / "run", shapes)


@pytest.mark.parametrize("stage", STAGES)
def test_a_non_finite_loss_on_one_rank_skips_the_step_on_all(two_ranks, shapes, stage):
    folder, config = RunFolder(str(two_ranks / f"poisoned-{stage}")), micro_config(shapes)
    third = next(batch for step, batch in enumerate(batches(config)) if step == 2)
    name = samples_of(config).key(int(third["ids"][5]))
    notes = [note for entry in Journal(folder).after(0) for note in entry.notes]
    assert notes == [f"step 3 was skipped: non-finite loss or gradient for {name}"]
    checkpoint, _ = RunWriter(folder).newest_checkpoint()
    assert checkpoint.optimizer["step"] == 3
    assert all(t.isfinite().all() for t in (checkpoint.task | checkpoint.optimizer).values())
    want = last_weights(two_ranks / "poisoned-0")
    torch.testing.assert_close(checkpoint.task, want, rtol=0, atol=2e-4)


def runs_on_each_backend(rank, shapes, folder):
    gpu = 0 if torch.cuda.is_available() else None
    short = ("steps=3", "batch=2", "model.depth=1", "bf16=false", "model.tokens=5", "compile=false")

    def skip_scores(task):  # they are slow in the interpreter, and train nothing
        task.evaluate = lambda context: Scores()

    with process_group(Placement(gpu=gpu), 600) as device:
        for kernels in ("torch", *KERNELS):
            out = folder / kernels
            train(shapes, out, *short, f"kernels={kernels}", prepare=skip_scores, device=device)


def test_training_through_the_kernels_matches_the_definitions(shapes, tmp_path):
    torch.multiprocessing.spawn(runs_on_each_backend, (shapes, tmp_path))
    want = last_weights(tmp_path / "torch")
    for kernels in KERNELS:
        assert logged(tmp_path / kernels) == pytest.approx(logged(tmp_path / "torch"), rel=1e-4)
        got = last_weights(tmp_path / kernels)
        torch.testing.assert_close(got, want, rtol=0, atol=5e-4)
        assert not all(torch.equal(got[name], want[name]) for name in want)
