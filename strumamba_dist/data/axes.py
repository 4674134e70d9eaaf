"""The one convention for which way is up: z."""

import numpy as np


def to_z_up(points: np.ndarray, up_axis: str | None) -> np.ndarray:
    """Rotate, and never mirror, points (n, 3) whose `up_axis` points up."""
    if up_axis == "x":
        return points[:, [1, 2, 0]]
    if up_axis == "y":
        turned = points[:, [0, 2, 1]]
        turned[:, 1] *= -1
        return turned
    return points
