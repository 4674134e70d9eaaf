import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.inference.models import random_cloud, untrained


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def test_clouds_of_different_sizes_share_a_batch_unchanged():
    model = untrained("pretrain")
    clouds = [random_cloud(points, points) for points in (800, 5, 64, 2500, 333, 9000, 100)]
    alone = [model.embed([cloud], tokens=max(8, len(cloud) // 8)) for cloud in clouds]
    np.testing.assert_allclose(model.embed(clouds, "auto"), np.concatenate(alone), atol=1e-5)


def test_a_longer_sequence_repeats_no_point_of_a_small_cloud():
    model, seen = untrained("pretrain"), []
    model.encoder.tokenizer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.embed([random_cloud(points, 0) for points in (100, 1000, 20)], tokens=32)
    assert [points.shape[1] for points in seen] == [100, 256, 64]


def test_no_tensor_grows_faster_than_the_cloud():
    model, largest = untrained("segment"), []
    for tokens in (1024, 4096):
        with LargestTensor() as watch:
            model.segment([random_cloud(8 * tokens, 0)], tokens, category="post")
        largest.append(watch.elements)
    assert largest[1] <= 4 * largest[0] and largest[1] < 4096**2 / 8
