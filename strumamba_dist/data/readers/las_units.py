"""The units that a LAS file's coordinate system states, as WKT or as GeoTIFF keys."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr

from strumamba_dist.data.readers.contents import DEGREE, FOOT, METRE, Unit, Units

_MODEL_TYPE, _GEOGRAPHIC_SYSTEM, _PROJECTED_SYSTEM, _VERTICAL_SYSTEM = 1024, 2048, 3072, 4096
_HORIZONTAL_UNIT, _VERTICAL_UNIT = 3076, 4099
_PROJECTED_MODEL, _GEOGRAPHIC_MODEL = 1, 2
_EPSG_CODES = range(1024, 32767)
_UNITS_BY_CODE = {9001: METRE, 9002: FOOT, 9003: Unit("US survey foot", 1200 / 3937)}


def stated_units(records: Iterable[Any]) -> Units:
    from_wkt = from_keys = Units()
    for record in records:
        if isinstance(record, WktCoordinateSystemVlr) and record.string:
            from_wkt = _units_of_system(record.string)
        elif isinstance(record, GeoKeyDirectoryVlr):
            inline = (key for key in record.geo_keys if not key.tiff_tag_location)
            from_keys = _units_of_keys({key.id: key.value_offset for key in inline})
    return Units(
        from_wkt.horizontal or from_keys.horizontal, from_wkt.vertical or from_keys.vertical
    )


def _units_of_keys(keys: dict[int, int]) -> Units:
    def system(key: int) -> Units:
        return _units_of_system(keys[key]) if keys.get(key, 0) in _EPSG_CODES else Units()

    def unit(key: int) -> Unit | None:
        return _UNITS_BY_CODE.get(keys.get(key, 0))

    model = keys.get(_MODEL_TYPE)
    if model == _GEOGRAPHIC_MODEL and _PROJECTED_SYSTEM not in keys:
        horizontal: Unit | None = DEGREE
    else:
        horizontal = unit(_HORIZONTAL_UNIT) or system(_PROJECTED_SYSTEM).horizontal
    # A projection names the geographic system that it is based on, so that alone says nothing.
    if horizontal is None and model != _PROJECTED_MODEL:
        horizontal = system(_GEOGRAPHIC_SYSTEM).horizontal
    return Units(horizontal, unit(_VERTICAL_UNIT) or system(_VERTICAL_SYSTEM).vertical)


@lru_cache(maxsize=64)  # a look-up takes up to 30 ms, and a survey's tiles share one system
def _units_of_system(definition: str | int) -> Units:
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    try:
        system = (
            CRS.from_wkt(definition) if isinstance(definition, str) else CRS.from_epsg(definition)
        )
    except CRSError:
        return Units()  # the points are still good, and degrees are still recognised by their look
    horizontal = vertical = None
    for axis in system.axis_info:
        unit = Unit(axis.unit_name, axis.unit_conversion_factor)
        if axis.direction in ("up", "down"):
            vertical = unit
        else:
            horizontal = DEGREE if system.is_geographic else unit
    return Units(horizontal, vertical)
