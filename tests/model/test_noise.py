import torch

from strumamba_dist.data.augment import Augmentation
from strumamba_dist.data.augment_config import AugmentConfig
from strumamba_dist.model.encoder import DropPath
from strumamba_dist.model.tokenizer import centre_clouds
from strumamba_dist.ops.noise import stream_id, uniform


def test_draws_are_uniform_and_independent_across_seeds_counters_and_streams():
    seeds = torch.arange(20_000)
    draws = torch.cat([uniform(seeds, stream_id(name), 8) for name in "ab"], 1)
    assert 0 <= draws.min() <= draws.max() < 1
    assert (torch.histc(draws, 10, 0, 1) / draws.numel() - 0.1).abs().max() < 0.003
    columns = torch.cat([draws[1:], draws[:-1]], 1).T
    assert (torch.corrcoef(columns) - torch.eye(32)).abs().max() < 0.035


def test_drop_path_keeps_the_mean_and_drops_more_in_later_blocks():
    scales = torch.stack(DropPath(3, 0.4, "test")(torch.arange(20_000))).flatten(1)
    torch.testing.assert_close(scales.mean(1), torch.ones(3), atol=0.02, rtol=0)
    dropped = (scales == 0).float().mean(1)
    torch.testing.assert_close(dropped, torch.tensor([0, 0.2, 0.4]), atol=0.01, rtol=0)


def test_augmentation_fills_its_ranges():
    points = torch.randn(1, 50, 3).expand(2000, -1, -1)
    moved = Augmentation(AugmentConfig(), normalize=True)(points, torch.arange(2000))
    scale = moved.std(1) / centre_clouds(points, normalize=True).std(1)
    assert 0.666 < scale.min() < 0.68 and 1.49 < scale.max() < 1.501
    assert -0.201 < moved.mean(1).min() < -0.19 and 0.19 < moved.mean(1).max() < 0.201


def test_rotation_is_about_the_up_axis():
    points = centre_clouds(torch.randn(4, 50, 3), normalize=False)
    config = AugmentConfig(scale=(1, 1), shift=0, rotate=True)
    turned = Augmentation(config, normalize=False)(points, torch.arange(4))
    torch.testing.assert_close(turned[..., 2], points[..., 2])
    torch.testing.assert_close(turned.norm(dim=-1), points.norm(dim=-1))
    assert not torch.allclose(turned, points, atol=0.1)
