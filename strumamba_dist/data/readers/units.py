"""Bring the three axes to one length unit, so that a shape keeps its proportions."""

import numpy as np

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers.contents import DEGREE, ReadOptions, Units


class UnitConverter:
    """Converts the chunks of one cloud in place. Its first point anchors them all."""

    def __init__(self, units: Units, options: ReadOptions) -> None:
        horizontal, vertical = units
        self._in_degrees = options.coordinates == "degrees" or (
            options.coordinates == "auto" and horizontal == DEGREE
        )
        self._in_doubt = options.coordinates == "auto" and horizontal is None
        self._scale: tuple[float, float, float] | None = None
        self.geographic_origin: tuple[float, float] | None = None
        if vertical and vertical.metres:
            across = 1.0 if self._in_degrees else horizontal and horizontal.metres
            # The international foot and the US survey foot differ by only 2 in a million.
            if across and abs(across / vertical.metres - 1) > 1e-5:
                self._scale = (across, across, vertical.metres)

    def convert(self, points: np.ndarray) -> None:
        if not len(points):
            return
        if self._in_degrees:
            self._project(points)
        elif self._in_doubt and looks_like_degrees(points):
            raise UserError(
                "x and y look like degrees and z like metres; set the option coordinates to "
                "'degrees' (x is longitude, y is latitude) or to 'lengths'"
            )
        self._in_doubt = False
        if self._scale:
            points *= self._scale

    def _project(self, points: np.ndarray) -> None:
        from pyproj import Proj

        if not _within_globe(points):
            raise UserError(
                "x and y should be longitude and latitude but lie outside their range; set the "
                "option coordinates to 'lengths' if they are not degrees, or xyz_columns if "
                "they are swapped"
            )
        if self.geographic_origin is None:
            self.geographic_origin = (float(points[0, 0]), float(points[0, 1]))
        longitude, latitude = self.geographic_origin
        equidistant = Proj(proj="aeqd", lon_0=longitude, lat_0=latitude, ellps="WGS84")
        points[:, 0], points[:, 1] = equidistant(points[:, 0], points[:, 1])


def looks_like_degrees(points: np.ndarray) -> bool:
    """Read as lengths, such a cloud is a needle that stands far from the origin."""
    (x, y, _), (last_x, last_y, _) = points[0].tolist(), points[-1].tolist()
    distance = max(abs(x), abs(y))
    if distance > 360 or 10 * max(abs(x - last_x), abs(y - last_y)) > distance:
        return False  # nearly every file is cleared here, without a pass over its points
    width, depth, height = (float(np.ptp(axis)) for axis in points.T)
    across = max(width, depth)
    return min(width, depth) > 0 and across < min(1, distance / 10, height / 50)


def _within_globe(points: np.ndarray) -> bool:
    return bool(np.abs(points[:, 0]).max() <= 360 and np.abs(points[:, 1]).max() <= 90)
