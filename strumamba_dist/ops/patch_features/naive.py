"""The patch features' definition."""

from typing import NamedTuple

from torch import Tensor

from strumamba_dist.ops.linear import linear
from strumamba_dist.ops.norm import norm_and_relu
from strumamba_dist.ops.pooled_linear import pooled_linear
from strumamba_dist.ops.tensors import by_token_pieces


class PointNetWeights(NamedTuple):
    """Matrices are (outputs, inputs). `own` and `from_pooled` add up to the wide features."""

    first: Tensor
    first_bias: Tensor
    narrow_scale: Tensor
    narrow_shift: Tensor
    to_pooled: Tensor
    to_pooled_bias: Tensor
    from_pooled: Tensor
    wide_bias: Tensor
    own: Tensor
    wide_scale: Tensor
    wide_shift: Tensor
    last: Tensor
    last_bias: Tensor


def patch_features(offsets: Tensor, w: PointNetWeights) -> Tensor:
    def of_piece(piece: Tensor) -> Tensor:
        narrow = linear(piece, w.first, w.first_bias)
        narrow = norm_and_relu(narrow, None, w.narrow_scale, w.narrow_shift)
        pooled = pooled_linear(narrow, w.to_pooled, w.to_pooled_bias)
        shared = linear(pooled, w.from_pooled, w.wide_bias)[:, :, None]
        wide = norm_and_relu(linear(narrow, w.own), shared, w.wide_scale, w.wide_shift)
        return pooled_linear(wide, w.last, w.last_bias).float()

    return by_token_pieces(of_piece, offsets, offsets.shape[2] * len(w.own))
