import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from strumamba_dist.data.readers import Cloud, ReadOptions, read_chunks, read_clouds
from strumamba_dist.inference.canonical import Grid
from tests.data.sources import cloud


def numbered(count):
    rows = np.arange(count)
    attributes = {"intensity": rows / 2, "colour": rows[:, None] + [1, 2, 3]}
    return Cloud(cloud(0, count), 7 * rows, attributes=attributes, rows=range(count))


@given(st.lists(st.lists(st.integers(0, 19), max_size=9), min_size=1, max_size=4))
def test_all_that_belongs_to_a_point_follows_it(choices):
    whole = numbered(20)
    joined = Cloud.join([whole.select(np.array(chosen, int)) for chosen in choices])
    rows = np.concatenate(choices).astype(int)
    assert joined.per_point().keys() == whole.per_point().keys()
    for key, values in joined.per_point().items():
        np.testing.assert_array_equal(values, whole.per_point()[key][rows])


@settings(max_examples=25)
@given(st.sets(st.integers(0, 29), max_size=29), st.sampled_from([1, 7, 100]))
def test_a_point_knows_its_row_in_the_file(tmp_path_factory, spoilt, chunk_points):
    points, path = cloud(1, 30), tmp_path_factory.mktemp("rows") / "scan.npy"
    points[list(spoilt), 1] = np.nan
    np.save(path, points)
    options = ReadOptions(chunk_points=chunk_points)
    for read in (*read_clouds(path, options), Cloud.join(list(read_chunks(path, options)))):
        assert list(read.rows) == sorted(set(range(30)) - spoilt)
        assert read.dropped == len(spoilt)
        np.testing.assert_array_equal(read.points, points[list(read.rows)])


@given(st.sampled_from("xyz"))
def test_an_upright_cloud_knows_the_way_back(up_axis):
    upright = numbered(5).upright(up_axis)
    np.testing.assert_array_equal(upright.points[:, 2], cloud(0, 5)[:, "xyz".index(up_axis)])
    np.testing.assert_array_equal(upright.source_points(), cloud(0, 5))


@settings(max_examples=25)
@given(st.integers(1, 200), st.integers(1, 64), st.integers(0, 3))
def test_a_draw_gives_the_rows_of_its_points(available, wanted, view):
    clouds = torch.from_numpy(np.stack([cloud(seed, available) for seed in range(2)]))
    draw = Grid(clouds, wanted, normalize=True).draw(view)
    chosen = draw.all_cells.take_along_dim(draw.indices[..., None], 1)
    assert torch.equal(draw.placed(chosen), draw.points)
    assert [len(set(rows)) for rows in draw.indices.tolist()] == [min(available, wanted)] * 2
