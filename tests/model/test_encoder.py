import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from strumamba_dist.model import geometry
from strumamba_dist.model.card import EncoderConfig
from strumamba_dist.model.encoder import Encoder, pool_tokens
from strumamba_dist.model.tokenizer import Patches, centre_clouds, curve_order
from strumamba_dist.ops import tensors, use_backend

SMALL = dict(  # noqa: C408
    width=16, depth=2, states=4, points=64, tokens=10, patch_points=8, embedder_width=8
)


def build(**changes):
    torch.manual_seed(0)
    return Encoder(EncoderConfig(**SMALL | changes))


def clouds(batch=3, points=64, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return centre_clouds(torch.randn(batch, points, 3, generator=generator), normalize=True)


def encode(encoder, points, **options):
    return encoder(encoder.tokenize(points), **options)


def test_the_base_encoder_has_the_papers_size():
    with torch.device("meta"):
        count = sum(p.numel() for p in Encoder(EncoderConfig()).parameters())
    assert count == pytest.approx(15.8e6, rel=0.03)


def small_network(network, index, inputs):
    hidden = network.weight.shape[1]
    rows = slice(index * hidden, (index + 1) * hidden)
    first = functional.linear(inputs, network.first.weight[rows], network.first.bias[rows])
    return first.relu() @ network.weight[index]


def convolved(network, features, positions, channel_map):
    rows = []
    for own in positions:
        near = (positions - own).norm(dim=1).argsort()[:4]
        inputs = torch.cat([positions[near] - own, own.expand(4, 3)], 1)
        rows.append(small_network(network, 0, inputs).softmax(0) @ features[near])
    return functional.silu(torch.stack(rows) * channel_map.scale + channel_map.bias)


def test_a_block_follows_the_equations_written_out():
    stack = build(depth=1, states=6).stack
    block, shared = stack.blocks[0], stack.geometry
    for parameter in block.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    tokens, at, states, states_at = (torch.randn(n, d) for n in (7, 6) for d in (16, 3))

    residual = tokens + shared.position_embedding(at)
    values, gate = block.token_input(block.token_norm(residual)).chunk(2, -1)
    x = convolved(shared.token_weights, values, at, block.token_map)
    h0 = block.state_input(block.state_norm(states))
    h0 = convolved(shared.state_weights, h0, states_at, block.state_map)
    narrow, B, C = block.selection(x).split([1, 6, 6], -1)
    B = B + small_network(shared.offset_terms, 0, at[:, None] - states_at)
    C = C + small_network(shared.offset_terms, 1, at[:, None] - states_at)
    delta = functional.softplus(block.delta(narrow))
    delta = block.log_tau.exp() * delta / delta.sum(0)
    y, last = list(block.skip * x), 0
    for A, order in zip(-block.log_decay.exp(), (range(7), range(6, -1, -1)), strict=True):
        h = h0
        for i in order:
            h = (delta[i] * A).exp() * h + B[i, :, None] * delta[i] * x[i]
            y[i] = y[i] + C[i] @ h
        last = last + h
    want_tokens = stack.token_norm(residual + block.output(torch.stack(y) * functional.silu(gate)))
    want_states = stack.state_norm(states + block.output(last))

    got = stack(tokens[None], at[None], states[None], states_at[None])
    torch.testing.assert_close(got.tokens[0], want_tokens, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(got.states[0], want_states, atol=1e-4, rtol=1e-4)


@settings(max_examples=8)
@given(batch=st.integers(2, 5), seed=st.integers(0, 1000))
def test_no_result_depends_on_the_rest_of_the_batch(batch, seed):
    encoder, points, seeds = build(drop_path=0.5), clouds(batch, seed=seed), torch.arange(batch)
    together = encode(encoder, points, seeds=seeds + seed)
    alone = encode(encoder, points[-1:], seeds=seeds[-1:] + seed)
    torch.testing.assert_close(together.tokens[-1:], alone.tokens)
    torch.testing.assert_close(together.states[-1:], alone.states)


def test_the_kernels_and_both_forms_of_the_convolution_agree(monkeypatch):
    encoder = build()
    on_kernels = encode(encoder, clouds())
    with use_backend("torch"):
        dense = encode(encoder, clouds())
        monkeypatch.setattr(geometry, "_DENSE_LIMIT", 0)
        torch.testing.assert_close(encode(encoder, clouds()).tokens, dense.tokens)
    torch.testing.assert_close(on_kernels, dense)


def test_recomputing_activations_changes_no_gradient():
    gradients = []
    for recompute in (False, True):
        encoder = build()
        encoder.stack.recompute_activations = recompute
        features = encode(encoder, clouds(), seeds=torch.arange(3))
        (features.tokens[..., 0].sum() + features.states[..., 0].sum()).backward()
        gradients.append([p.grad for p in encoder.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "change",
    [
        {"spatial_states": False, "token_conv": "causal"},
        {"offset_terms": False},
        {"input_terms": False},
        {"token_conv": "none"},
        {"state_conv": False},
        {"bidirectional": False},
        {"adaptive_update": False},
    ],
    ids=str,
)
def test_an_ablation_changes_the_weights_and_leaves_none_unused(change):
    encoder = build(**change)
    shapes = [{k: v.shape for k, v in e.state_dict().items()} for e in (encoder, build())]
    assert shapes[0] != shapes[1]
    encode(encoder, clouds()).tokens[..., 0].sum().backward()
    assert [n for n, p in encoder.named_parameters() if p.grad is None or not p.grad.any()] == []


def test_plain_one_way_mamba_is_causal():
    encoder = build(
        spatial_states=False, token_conv="causal", bidirectional=False, adaptive_update=False
    )
    patches = encoder.tokenize(clouds())
    first_six = patches.select(torch.arange(6).expand(3, 6))
    torch.testing.assert_close(encoder(patches).tokens[:, :6], encoder(first_six).tokens)


@pytest.mark.parametrize(("curve", "longest_hop"), [("hilbert", 1), ("z", 15)])
def test_curves_walk_a_grid(curve, longest_hop):
    grid = torch.tensor(list(itertools.product(range(8), repeat=3))).float()
    grid = grid[torch.randperm(len(grid))]
    walk = grid[curve_order(grid[None], curve)[0]]
    assert walk.diff(dim=0).abs().sum(1).max() == longest_hop


def test_token_order_only_reorders_the_patches():
    sampled, ordered = (build(token_order=o).tokenize(clouds()) for o in ("sampled", "hilbert"))
    assert torch.equal(sampled.state_positions, ordered.state_positions)
    assert not torch.equal(sampled.token_positions, ordered.token_positions)
    assert torch.equal(*(p.offsets.sort(1).values for p in (sampled, ordered)))


@settings(max_examples=10)
@given(
    lengths=st.lists(st.integers(2, 20), min_size=2, max_size=4),
    conv=st.sampled_from(["neighbours", "causal"]),
)
def test_padding_changes_no_result_and_no_gradient(lengths, conv):
    encoder = build(states=2, token_conv=conv)
    apart = [encoder.tokenize(clouds(1, 10 + 5 * n, seed=n), n) for n in lengths]

    def outputs(patches):
        features = encoder(patches)
        return torch.cat([pool_tokens(features.tokens, patches.padding), features.states[:, 0]], 1)

    results = []
    for vectors in (outputs(Patches.join(apart)), torch.cat([outputs(one) for one in apart])):
        results.append((vectors, torch.autograd.grad(vectors.sin().sum(), [*encoder.parameters()])))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_work_in_pieces_equals_work_done_whole(monkeypatch):
    encoder, results = build(), []
    for budget in (1 << 24, 1000):
        monkeypatch.setattr(tensors, "_BOUNDED_ELEMENTS", budget)
        tokens = encode(encoder, clouds()).tokens
        results.append((tokens, torch.autograd.grad(tokens[..., 0].sum(), [*encoder.parameters()])))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_the_patch_embedder_is_a_pointnet():
    embedder, offsets = build().embedder, 0.1 * torch.randn(2, 3, 8, 3)
    local = embedder.local(offsets / embedder.patch_radius)
    joined = embedder.from_point(local) + embedder.from_pooled(local.amax(2, keepdim=True))
    torch.testing.assert_close(embedder(offsets), embedder.output(joined).amax(2))
