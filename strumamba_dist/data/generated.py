"""Labelled simple shapes, so that everything can be tried without a download."""

import io
from collections.abc import Callable

import numpy as np

from strumamba_dist.common import storage

_TEST_SHARE = 0.2

_Generator = np.random.Generator


def _around_z(radius: np.ndarray | float, height: np.ndarray, random: _Generator) -> np.ndarray:
    angle = random.uniform(0, 2 * np.pi, len(height))
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), height], axis=1)


def _sphere(count: int, random: _Generator) -> np.ndarray:
    height = random.uniform(-1, 1, count)
    return _around_z(np.sqrt(1 - height**2), height, random)


def _box(count: int, random: _Generator) -> np.ndarray:
    points = random.uniform(-1, 1, (count, 3))
    points[np.arange(count), random.integers(3, size=count)] = random.choice([-1, 1], count)
    return points


def _cylinder(count: int, random: _Generator) -> np.ndarray:
    height = random.uniform(-1.5, 1.5, count)  # what passes an end lies on that end's cap
    radius = np.where(abs(height) > 1, np.sqrt(random.random(count)), 1)
    return _around_z(radius, height.clip(-1, 1), random)


def _cone(count: int, random: _Generator) -> np.ndarray:
    radius = np.sqrt(random.random(count))
    return _around_z(radius, np.where(random.random(count) < 0.3, -1, 1 - 2 * radius), random)


def _torus(count: int, random: _Generator) -> np.ndarray:
    tube, angle = random.uniform(0.15, 0.4), random.uniform(0, 2 * np.pi, count)
    return _around_z(1 + tube * np.cos(angle), tube * np.sin(angle), random)


def _pyramid(count: int, random: _Generator) -> np.ndarray:
    points = random.uniform(-1, 1, (count, 3))
    slope = 1 - 2 * abs(points[:, :2]).max(axis=1)
    points[:, 2] = np.where(random.random(count) < 0.3, -1, slope)
    return points


_SHAPES: dict[str, Callable[[int, _Generator], np.ndarray]] = {
    "box": _box,
    "cone": _cone,
    "cylinder": _cylinder,
    "pyramid": _pyramid,
    "sphere": _sphere,
    "torus": _torus,
}


def write_generated_shapes(folder: storage.Location, *, count: int, points: int, seed: int) -> None:
    """Write `count` shapes as `SPLIT/CLASS/NUMBER.npy`. The last fifth are the test split.

    A file that is already right is left untouched, so that sharding again has nothing to do.
    """
    names = list(_SHAPES)
    for number in range(count):
        random = np.random.default_rng([seed, number])
        name = names[number % len(names)]
        cloud = _SHAPES[name](points, random) * random.uniform(0.5, 1, 3)
        cloud += random.normal(0, 0.005, cloud.shape)
        content = io.BytesIO()
        np.save(content, cloud.astype(np.float32))
        split = "test" if number >= count - int(count * _TEST_SHARE) else "train"
        filesystem, path = storage.locate(storage.join(folder, split, name, f"{number:06d}.npy"))
        if not filesystem.exists(path) or filesystem.cat_file(path) != content.getvalue():
            filesystem.pipe_file(path, content.getvalue())
