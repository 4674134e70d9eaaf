"""Pictures of clouds."""

from collections.abc import Sequence

import numpy as np

from strumamba_dist.common import storage
from strumamba_dist.common.tables import write_figure

Cell = np.ndarray | tuple[np.ndarray, np.ndarray]

_MOST_POINTS = 20_000
_CELL_INCHES = 2.4


def _camera(azimuth: float, elevation: float) -> np.ndarray:
    """Columns: the picture's right, its up, and the way to the viewer."""
    right = np.array([np.cos(azimuth), np.sin(azimuth), 0])
    level = np.cross(right, [0, 0, 1])
    to_viewer = level * np.cos(elevation) + np.array([0, 0, np.sin(elevation)])
    return np.stack([right, np.cross(to_viewer, right), to_viewer], axis=1)


def save_cloud_grid(
    rows: Sequence[Sequence[Cell]],
    path: storage.Location,
    *,
    column_titles: Sequence[str] | None = None,
) -> None:
    """Write a PNG. A cell is z-up points (n, 3), or points with an integer colour for each.

    The cells of a row share one scale and centre.
    """
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    columns = max(map(len, rows))
    figure = Figure(figsize=(_CELL_INCHES * columns, _CELL_INCHES * len(rows)), layout="tight")
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, title in zip(grid[0], column_titles or (), strict=False):
        axes.set_title(title, fontsize=10, parse_math=False)
    for row, row_axes in zip(rows, grid, strict=True):
        views = [_view(cell) for cell in row]
        everything = np.concatenate([points for points, _ in views])
        if not len(everything):
            continue
        low, high = everything[:, :2].min(axis=0), everything[:, :2].max(axis=0)
        centre, reach = (low + high) / 2, 0.53 * (high - low).max() or 1.0
        for (points, colours), axes in zip(views, row_axes, strict=False):
            style = (
                {"c": points[:, 2], "cmap": "viridis"}
                if colours is None
                else {"c": colormaps["tab10"](colours % 10)}
            )
            size = np.clip(4000 / max(len(points), 1), 0.3, 5)
            axes.scatter(*(points[:, :2] - centre).T, s=size, linewidths=0, **style)
            axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
    write_figure(figure, path)


def _view(cell: Cell) -> tuple[np.ndarray, np.ndarray | None]:
    """The finite points in the camera's frame, the farthest first."""
    points, colours = cell if isinstance(cell, tuple) else (cell, None)
    points = np.asarray(points, np.float64)
    shown = np.flatnonzero(np.isfinite(points).all(axis=1))
    shown = shown[:: len(shown) // _MOST_POINTS + 1]
    seen = points[shown] @ _camera(np.radians(35), np.radians(25))
    order = np.argsort(seen[:, 2])
    return seen[order], None if colours is None else np.asarray(colours, np.int64)[shown[order]]
