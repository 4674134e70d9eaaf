"""The check of the first compiled or replayed step, with planted faults."""

import pytest
import torch

from strumamba_dist.inference.replays import CheckedReplay
from strumamba_dist.model.acceleration import GraphReplay, compile_regions
from strumamba_dist.model.checks import MismatchError
from strumamba_dist.train.first_step import CheckedPass
from strumamba_dist.train.gradients import GradientPass, group_by_decay
from strumamba_dist.train.group import Placement, process_group
from tests.ops.support import DEVICE, needs_gpu
from tests.train.runs import build, first_batch, micro_config, micro_task

pytestmark = pytest.mark.usefixtures("empty_cache")
both_precisions = pytest.mark.parametrize("bf16", [False, True])


class Step:
    """A micro task's pass. `wrap` stands between the check and the pass, as a graph does."""

    def __init__(self, shapes, *, bf16=False, wrap=None, miscompiled=False):
        self.task = micro_task(shapes).to(DEVICE)
        self.batch = {name: tensor.to(DEVICE) for name, tensor in first_batch(shapes).items()}
        self.groups = list(group_by_decay(self.task, 1).values())
        self.plain = GradientPass(self.task, self.groups, bf16=bf16)
        if miscompiled:
            torch._dynamo.reset()
            compile_regions(self.task.encoder.embedder, halving_compiler)
        fast = wrap(self.plain) if wrap else self.plain
        self.checked = CheckedPass(
            fast, self.plain, self.groups, bf16=bf16, compiled=miscompiled, subject="micro"
        )

    def run(self):
        return self.checked(self.batch)


def halving_compiler(graph, example_inputs):
    """Right values, and half of each gradient."""
    return lambda *inputs: [(out + out.detach()) / 2 for out in graph(*inputs)]


def faithful(run):
    return GraphReplay(run) if DEVICE == "cuda" else lambda batch: run(batch)


def stale(run):
    """As a graph that goes on reading the batch of its capture."""
    batches = []
    return lambda batch: batches.append(batch) or run(batches[0])


@both_precisions
def test_a_sound_step_passes_unchanged_and_is_remembered(shapes, bf16):
    step = Step(shapes, bf16=bf16, wrap=faithful)
    weights = [group.values.clone() for group in step.groups]
    torch.testing.assert_close(step.run().clone(), step.plain(step.batch), rtol=0, atol=0)
    assert all(map(torch.equal, weights, (group.values for group in step.groups)))
    Step(shapes, bf16=bf16, wrap=stale).run()
    with pytest.raises(MismatchError):
        Step(shapes, bf16=not bf16, wrap=stale).run()


@both_precisions
def test_a_graph_that_ignores_its_input_is_caught_every_time(shapes, bf16):
    for _ in range(2):
        with pytest.raises(MismatchError, match=r"replayed step differs.*\ncuda_graphs=false"):
            Step(shapes, bf16=bf16, wrap=stale).run()


@both_precisions
@pytest.mark.parametrize("wrap", [None, faithful])
def test_a_miscompiled_gradient_is_caught(shapes, bf16, wrap):
    with pytest.raises(MismatchError, match=r"gradient of encoder.embedder.*\ncompile=false"):
        Step(shapes, bf16=bf16, wrap=wrap, miscompiled=True).run()


def test_an_engine_stops_before_a_miscompiled_step_changes_a_weight(shapes, monkeypatch):
    from strumamba_dist.train import engine

    def miscompile(task):
        compile_regions(task.encoder.embedder, halving_compiler)

    torch._dynamo.reset()
    monkeypatch.setattr(engine, "compile_regions", miscompile)
    config = micro_config(shapes, "compile=true")
    task = build(config)
    with process_group(Placement(), 60) as device:
        faulty = engine.Engine(task, config, device)
        with pytest.raises(MismatchError, match="compile=false"):
            faulty.step(first_batch(shapes), lr=1)
        faulty.sync_weights()
    torch.testing.assert_close(task.state_dict(), build(config).state_dict(), rtol=0, atol=0)


def test_a_non_finite_batch_leaves_the_check_to_the_next(shapes):
    step = Step(shapes, wrap=stale)
    spoilt = step.batch | {"points": step.batch["points"] * torch.nan}
    assert step.checked(spoilt)[-1].all()
    with pytest.raises(MismatchError):
        step.run()


def test_an_eager_step_that_does_not_fit_is_reported_and_not_remembered(shapes):
    step, calls = Step(shapes, wrap=faithful), []

    def exhaust_once(*_):
        if not calls:
            calls.append(1)
            raise torch.OutOfMemoryError

    step.task.register_forward_pre_hook(exhaust_once)
    with pytest.warns(UserWarning, match="not checked"):
        assert step.run().isfinite().all()
    with pytest.raises(MismatchError):
        Step(shapes, wrap=stale).run()


@needs_gpu
def test_a_models_graph_with_a_frozen_input_is_caught():
    rows, reads = torch.rand(4, 3, device="cuda"), []

    def through_the_host(inputs):
        if not torch.cuda.is_current_stream_capturing():
            reads.append(inputs["rows"].sum().item())
        return inputs["rows"] * reads[-1]

    assert torch.equal(CheckedReplay(lambda inputs: 2 * inputs["rows"])({"rows": rows}), 2 * rows)
    with pytest.raises(MismatchError, match="CUDA graph differs"):
        CheckedReplay(through_the_host)({"rows": rows})
