import numpy as np
from matplotlib.image import imread

from strumamba_dist.data.picture import save_cloud_grid
from tests.data.sources import cloud


def drawn_height(cell):
    return np.ptp(np.flatnonzero((cell[..., :3] < 0.9).any(axis=(1, 2))))


def test_a_row_shares_one_scale_with_z_up(tmp_path):
    pole = cloud(0) * [0.01, 0.01, 1]
    save_cloud_grid([[pole, (pole / 4, np.arange(300))]], tmp_path / "a.png")
    whole, quarter = map(drawn_height, np.split(imread(tmp_path / "a.png"), 2, axis=1))
    assert 3.5 < whole / quarter < 4.5


def test_awkward_cells_and_titles_are_drawn(tmp_path):
    rows = [[np.zeros((1, 3)), np.full((5, 3), np.nan)], [np.empty((0, 3))]]
    save_cloud_grid(rows, tmp_path / "a.png", column_titles=["$\\oops$", "b"])
    assert imread(tmp_path / "a.png").shape[:2] == (480, 480)
