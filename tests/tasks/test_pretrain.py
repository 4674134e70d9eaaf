import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from strumamba_dist.model.acceleration import GraphReplay, compile_regions
from strumamba_dist.ops import use_backend
from strumamba_dist.tasks.pretrain.task import Masking, state_sensitivity
from strumamba_dist.train.gradients import GradientPass, group_by_decay
from tests.train.runs import first_batch, micro_task

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def gradient_pass(shapes, *overrides, device="cpu", bf16=False):
    task = micro_task(shapes, *overrides).to(device)
    groups = list(group_by_decay(task, 1).values())
    return (
        task,
        GradientPass(task, groups, bf16=bf16),
        lambda: torch.cat([g.gradients for g in groups]),
    )


def test_masks_split_the_tokens_as_the_paper_does():
    visible, masked = Masking(64, 38)(torch.arange(3000))
    assert visible.shape == (3000, 26) and (visible.diff() > 0).all()
    assert (torch.cat([visible, masked], 1).sort().values == torch.arange(64)).all()
    assert (masked.flatten().bincount() / 3000 - 38 / 64).abs().max() < 0.04


def test_the_decoder_never_sees_a_masked_patch(shapes):
    task, batch = micro_task(shapes), first_batch(shapes)
    patches = task.encoder.tokenize(batch["points"])
    patches.offsets.requires_grad_()
    visible, masked = task.masking(batch["seeds"])
    task.decoder(task.encoder(patches.select(visible)), patches, visible, masked).sum().backward()
    used = patches.offsets.grad.flatten(2).any(-1)
    assert used.gather(1, visible).all() and not used.gather(1, masked).any()


def test_sensitivity_is_zero_for_states_that_ignore_the_tokens(shapes):
    encoder = micro_task(shapes).encoder
    patches = encoder.tokenize(first_batch(shapes)["points"])
    assert state_sensitivity(encoder, patches) > 0.01
    for block in encoder.stack.blocks:
        block.token_map.scale.data.zero_()
        block.selection.weight.data.zero_()
    assert state_sensitivity(encoder, patches) < 1e-6


def test_every_trained_parameter_gets_a_gradient_and_only_matrices_decay(shapes):
    task = micro_task(shapes)
    groups = group_by_decay(task, 1)
    GradientPass(task, list(groups.values()), bf16=False)(first_batch(shapes))
    gradients = {n: g for group in groups.values() for n, g in group.split(group.gradients).items()}
    assert [name for name, gradient in gradients.items() if not gradient.any()] == []
    assert not any(name.startswith("teacher") for name in gradients)
    spared = {name.rpartition(".")[2] for name in groups[False].parameters}
    assert {"log_decay", "log_tau", "mask_token", "bias", "skip"} <= spared
    assert all(p.ndim == 2 for p in groups[True].parameters.values())


def test_the_pass_never_reads_a_value_on_the_host(shapes):
    # Fake tensors have no values, so any wait for the device or data-dependent shape raises.
    _, run, _ = gradient_pass(shapes)
    batch = first_batch(shapes)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, use_backend("triton"):
        rows = run({name: mode.from_tensor(tensor) for name, tensor in batch.items()})
        assert rows.shape == (4, 8)
        with pytest.raises(DataDependentOutputException):
            rows.sum().item()


def test_the_pass_can_be_repeated(shapes):
    _, run, gradients = gradient_pass(shapes)
    first = run(first_batch(shapes)), gradients()
    assert all(map(torch.equal, first, (run(first_batch(shapes)), gradients())))


@pytest.mark.parametrize("recompute", [False, True])
def test_bfloat16_follows_the_weights_and_is_close_to_float32(shapes, recompute):
    results = []
    for bf16 in (False, True):
        task, run, gradients = gradient_pass(shapes, bf16=bf16)
        task.encoder.stack.recompute_activations = recompute
        task.decoder.head.weight.data.mul_(2)
        results.append((run(first_batch(shapes))[0], gradients()))
    (loss, gradient), (low_loss, low_gradient) = results
    torch.testing.assert_close(low_loss, loss, rtol=0.02, atol=0)
    assert 0 < (low_gradient - gradient).norm() < 0.2 * gradient.norm()


def test_regions_compile_whole_and_blocks_share_their_graphs(shapes):
    torch._dynamo.reset()
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    _, eager, eager_gradients = gradient_pass(shapes, "model.depth=4")
    task, compiled, gradients = gradient_pass(shapes, "model.depth=4")
    compile_regions(task, record, fullgraph=True)
    torch.testing.assert_close(compiled(first_batch(shapes)), eager(first_batch(shapes)))
    torch.testing.assert_close(gradients(), eager_gradients())
    assert sum("mixer" in graph.code for graph in graphs) == 3  # teacher, student, decoder


@needs_gpu
def test_a_replayed_graph_follows_new_batches_and_weights(shapes):
    task, run, gradients = gradient_pass(shapes, device="cuda", bf16=True)
    compile_regions(task, fullgraph=True)
    replay = GraphReplay(run)
    for seed in range(3):
        batch = {name: tensor.cuda() for name, tensor in first_batch(shapes, seed).items()}
        task.decoder.head.weight.data.mul_(1.5)
        replayed = replay(batch).clone(), gradients()
        torch.testing.assert_close(replayed, (run(batch), gradients()), rtol=0.02, atol=1e-4)
