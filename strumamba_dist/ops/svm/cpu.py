"""The SVM on a CPU, a class a task: coordinate descent on the dual (Hsieh et al., 2008).

A sample's dual variable is its weight in w. Samples far on their own side are set aside, and are
looked at again only once the others have settled.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from strumamba_dist.ops.simd.launch import Kernel
from strumamba_dist.ops.simd.memory import Floats, as_integers, load, offset, store
from strumamba_dist.ops.simd.vectors import fma, full, inlined, total

_LANES = 32
# As in scikit-learn.
_TOLERANCE, _MOST_PASSES = 1e-4, 1000


def fit_svm(features: Tensor, signs: Tensor, penalty: float) -> Tensor:
    samples, width = features.shape
    padded = functional.pad(features.float(), (0, -width % _LANES)).contiguous()
    weights = padded.new_zeros(len(signs), padded.shape[1])
    damping = torch.tensor([0.5 / penalty], dtype=torch.float32)
    curvatures = torch.linalg.vector_norm(padded, dim=1).square() + damping
    problem = padded, *padded.shape, signs.float().contiguous(), curvatures, damping
    _descend(len(signs), *problem, weights, scratch=2 * samples)
    return weights[:, :width]


@inlined
def _dot(first, second, width):
    products = full(0, _LANES)
    for c in range(0, width, _LANES):
        products = fma(load(first, c, _LANES), load(second, c, _LANES), products)
    return total(products)


@inlined
def _shuffle(order, count, state):
    """By a linear congruential generator, whose next state it returns."""
    for i in range(count - 1, 0, -1):
        state = (state * 1_664_525 + 1_013_904_223) & 0xFFFFFFFF
        j = state * (i + 1) >> 32
        order[i], order[j] = order[j], order[i]
    return state


@Kernel
def _descend(
    task,
    duals,
    features: Floats,
    samples: int,
    width: int,
    signs: Floats,
    curvatures: Floats,
    damping: Floats,
    weights: Floats,
):
    w, order = offset(weights, task * width), as_integers(offset(duals, samples))
    for i in range(samples):
        duals[i], order[i] = 0, i
    active, far, state = samples, math.inf, 0
    for _ in range(_MOST_PASSES):
        state = _shuffle(order, active, state)
        highest, lowest, place = -math.inf, math.inf, 0
        while place < active:
            i = order[place]
            x, sign = offset(features, i * width), signs[task * samples + i]
            slope = sign * _dot(w, x, width) - 1 + damping[0] * duals[i]
            if duals[i] == 0 and slope > far:
                active -= 1
                order[place], order[active] = order[active], i
                continue
            place += 1
            slope = slope if duals[i] > 0 else min(slope, 0)
            highest, lowest = max(highest, slope), min(lowest, slope)
            if slope:
                step = max(-slope / curvatures[i], -duals[i])
                duals[i] += step
                for c in range(0, width, _LANES):
                    store(w, c, fma(load(x, c, _LANES), step * sign, load(w, c, _LANES)))
        far = highest if highest > 0 else math.inf
        if max(highest, 0) - min(lowest, 0) <= _TOLERANCE:
            if active == samples:
                break
            active, far = samples, math.inf
