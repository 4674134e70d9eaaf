"""NPY, NPZ and HDF5: stacks, labels and shapes."""

import h5py
import numpy as np
import pytest

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers import (
    ReadOptions,
    count_clouds,
    describe_file,
    read_clouds,
    read_points,
)
from tests.data.readers.writers import read_one, write_h5

STACK = np.random.default_rng(0).normal(size=(7, 100, 6)).astype(np.float32)
PARTS = np.arange(700).reshape(7, 100)
POINTS = STACK[0, :, :3]


@pytest.fixture(params=["npz", "h5"])
def write(request, tmp_path):
    def write_arrays(**arrays):
        path = tmp_path / f"a.{request.param}"
        (write_h5 if request.param == "h5" else np.savez_compressed)(path, **arrays)
        return path

    return write_arrays


def test_a_range_of_a_stack_keeps_its_labels_aligned(write):
    stack = STACK.copy()
    stack[3, 5, 0] = stack[4] = np.nan
    path = write(data=stack, normal=-STACK, label=np.arange(7)[:, None] + 10, pid=PARTS)
    clouds = list(read_clouds(path, ReadOptions(chunk_points=250), start=2, stop=6))
    assert count_clouds(path) == describe_file(path)["clouds"] == 7
    assert [(cloud.label, cloud.dropped) for cloud in clouds] == [
        (12, 0),
        (13, 1),
        (14, 100),
        (15, 0),
    ]
    np.testing.assert_array_equal(clouds[1].points, np.delete(STACK[3, :, :3], 5, axis=0))
    np.testing.assert_array_equal(clouds[1].point_labels, np.delete(PARTS[3], 5))
    with pytest.raises(UserError, match="stack of 7 clouds"):
        read_points(path)


@pytest.mark.parametrize("stored", [STACK, np.asfortranarray(STACK), STACK.transpose(0, 2, 1)])
def test_npy_stacks(tmp_path, stored):
    np.save(tmp_path / "a.npy", stored)
    clouds = read_clouds(tmp_path / "a.npy", start=5, stop=99)
    np.testing.assert_array_equal([cloud.points for cloud in clouds], STACK[5:, :, :3])


@pytest.mark.parametrize("stored", [STACK[0], STACK[:1], POINTS.T, STACK[0].T.copy()])
def test_shapes_of_one_cloud(tmp_path, stored):
    np.save(tmp_path / "a.npy", stored)
    np.testing.assert_array_equal(read_points(tmp_path / "a.npy"), POINTS)
    assert count_clouds(tmp_path / "a.npy") == (1 if stored.ndim == 3 else None)
    assert not list(read_clouds(tmp_path / "a.npy", start=1))


def test_labels_of_one_cloud(write):
    cloud = read_one(write(points=POINTS, seg=PARTS[0], label=4), chunk_points=30)
    assert (cloud.label, cloud.point_labels.tolist()) == (4, list(range(100)))
    for arrays, column in [
        ({"a": np.c_[POINTS, PARTS[0]]}, 3),
        ({"a": POINTS, "mask": PARTS[0]}, "mask"),
    ]:
        assert read_one(write(**arrays), label_column=column).point_labels.tolist() == list(
            range(100)
        )


def test_unclear_arrays_are_refused(write):
    with pytest.raises(UserError, match=r"'first', 'second'.*array_key"):
        read_points(write(first=POINTS, second=-POINTS))
    cloud = read_one(write(first=POINTS, second=-POINTS), array_key="second")
    np.testing.assert_array_equal(cloud.points, -POINTS)
    with pytest.raises(UserError, match="do not fit"):
        read_one(write(points=POINTS, label=np.arange(9)))
    for array in (np.ones((200, 200)), np.ones((9, 2)), np.ones(9), np.ones((9, 3), complex)):
        with pytest.raises(UserError, match="is not points"):
            read_points(write(points=array))


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([Marker(tmp_path / "unpickled")])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", points=POINTS, label=objects)
    with pytest.raises(UserError, match="pickled"):
        read_points(tmp_path / "a.npy")
    assert len(read_one(tmp_path / "a.npz").points) == 100
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("kind", ["link", "virtual", "external"])
def test_hdf5_opens_no_other_file(tmp_path, kind):
    other = write_h5(tmp_path / "other.h5", data=POINTS)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if kind == "link":
            file["data"] = h5py.ExternalLink(other, "data")
        elif kind == "virtual":
            layout = h5py.VirtualLayout(POINTS.shape, "f4")
            layout[:] = h5py.VirtualSource(other, "data", POINTS.shape)
            file.create_virtual_dataset("data", layout)
        else:
            file.create_dataset("data", (10, 3), "f4", external=[(other, 0, 120)])
    with pytest.raises(UserError, match="other files"):
        read_points(tmp_path / "a.h5")
