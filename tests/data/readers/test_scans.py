"""The variants of the scanner formats, and their units."""

import laspy
import lazrs
import numpy as np
import pye57
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr
from pye57 import libe57

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers import (
    ReadOptions,
    describe_file,
    is_point_file,
    read_chunks,
    read_points,
)
from tests.data.readers.writers import read_one, saved, text_rows, write_e57, write_las

POINTS = np.random.default_rng(0).integers(0, 6400, (120, 3)) / 64
# On the equator, a thousandth of a degree is 111.32 m east and 110.57 m north.
DEGREES = np.array([[10, 0, 5], [10.001, 0, 6], [10, 0.001, 7]])
METRES = [[0, 0, 5], [111.32, 0, 6], [0, 110.57, 7]]


def geo_keys(values):
    record = GeoKeyDirectoryVlr()
    record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in values.items()]
    record.geo_keys_header.number_of_keys = len(values)
    return record


def wkt(code):
    return WktCoordinateSystemVlr(pyproj.CRS(code).to_wkt())


@pytest.mark.parametrize(
    "system",
    [
        {"records": [geo_keys({1024: 2, 2048: 4326})]},
        {"records": [geo_keys({2048: 4269})]},
        {"records": [wkt("EPSG:4979")]},
        {"extended": [wkt("EPSG:4326")], "point_format": 6},
    ],
)
def test_degrees_in_a_las_file_become_metres_in_every_chunk(tmp_path, system):
    path = write_las(tmp_path / "a.laz", DEGREES, scale=1e-7, **system)
    chunks = list(read_chunks(path, ReadOptions(chunk_points=1)))
    np.testing.assert_allclose([chunk.points[0] for chunk in chunks], METRES, atol=0.01)
    assert {(chunk.geographic_origin, chunk.up_axis) for chunk in chunks} == {((10, 0), "z")}
    assert describe_file(path)["bbox_max"] == pytest.approx([10.001, 0.001, 7])


@pytest.mark.parametrize(
    ("record", "scale"),
    [
        (geo_keys({1024: 1, 3072: 26910, 4099: 9002}), [1, 1, 0.3048]),
        (geo_keys({1024: 1, 3072: 2992, 4096: 5703}), [0.3048, 0.3048, 1]),
        (wkt("EPSG:26910+6360"), [1, 1, 1200 / 3937]),
        (geo_keys({1024: 1, 3076: 9002, 4099: 9003}), 1),
        (geo_keys({1024: 1, 2048: 4326, 3072: 32767}), 1),
        (WktCoordinateSystemVlr("not a system"), 1),
    ],
)
def test_axes_in_different_units_become_metres(tmp_path, record, scale):
    path = write_las(tmp_path / "a.las", POINTS, records=[record])
    np.testing.assert_allclose(read_points(path), POINTS * scale)


def test_units_in_column_names(tmp_path):
    path = saved(tmp_path / "a.csv", "Lat,Lon,Alt\n" + text_rows(DEGREES[:, [1, 0, 2]], ","))
    np.testing.assert_allclose(read_points(path), METRES, atol=0.01)
    assert read_points(saved(path, "x (m),y (m),z_mm\n1,2,3000\n")).tolist() == [[1, 2, 3]]
    across_date_line = read_points(saved(path, "lon,lat,z\n179.9995,0,0\n-179.9995,0,0\n"))
    assert across_date_line[1, 0] == pytest.approx(111.32, abs=0.01)
    with pytest.raises(UserError, match="outside their range"):
        read_points(saved(path, "lon,lat,z\n500000,4000000,1\n"))


def test_suspected_degrees_need_the_option(tmp_path):
    np.save(path := tmp_path / "a.npy", DEGREES)
    with pytest.raises(UserError, match="option coordinates"):
        read_points(path)
    assert describe_file(path)["units"]["horizontal"] == "degree (suspected)"
    np.testing.assert_allclose(read_one(path, coordinates="degrees").points, METRES, atol=0.01)
    np.testing.assert_array_equal(read_one(path, coordinates="lengths").points, DEGREES)
    np.save(path, pole := POINTS * [1e-3, 1e-3, 0.1] + [0.3, 0.3, 0])
    np.testing.assert_array_equal(read_points(path), pole)


@pytest.mark.parametrize("point_format", [1, 6, 8, 10])
def test_laz_of_several_chunks_with_labels(tmp_path, point_format):
    points = np.tile(POINTS, (450, 1)) + np.array([1.4e6, 4.2e6, 0])
    labels = np.arange(len(points)) % 20
    path = write_las(tmp_path / "a.laz", points, point_format, classification=labels, label=-labels)
    np.testing.assert_array_equal(read_points(path), points)
    np.testing.assert_array_equal(read_one(path, chunk_points=7000).point_labels, -labels)
    np.testing.assert_array_equal(
        read_one(path, label_column="Classification").point_labels, labels
    )


def test_laz_with_chunks_of_varying_size(tmp_path):
    """As in cloud-optimised files."""
    path = write_las(tmp_path / "a.laz", POINTS, point_format=6)
    records = laspy.read(path, laz_backend=laspy.LazBackend.Lazrs).points.array
    fixed, varying = (lazrs.LazVlr.new_for_compression(6, 0, flag) for flag in (False, True))
    header = path.read_bytes()[: int.from_bytes(path.read_bytes()[96:100], "little")]
    assert fixed.record_data() in header
    with path.open("w+b") as file:
        file.write(header.replace(fixed.record_data(), varying.record_data()))
        compressor = lazrs.LasZipCompressor(file, varying)
        compressor.compress_chunks([part.tobytes() for part in np.split(records, [1, 50])])
        compressor.done()
    np.testing.assert_array_equal(read_one(path, chunk_points=40).points, POINTS)


def test_pcd_with_padding_arrays_and_holes(tmp_path):
    record = [("h", "<f4", 2), ("xyz", "<f8", 3), ("_", "u1", 3), ("label", "<u4")]
    rows = np.zeros(4, record)
    rows["xyz"], rows["label"] = POINTS[:4], [5, 6, 7, 8]
    rows["xyz"][1] = np.nan
    header = (
        "# .PCD v0.7\r\nFIELDS h x y z _ label\r\nSIZE 4 8 8 8 1 4\r\nTYPE F F F F U U\r\n"
        "COUNT 2 1 1 1 3 1\r\nWIDTH 2\r\nHEIGHT 2\r\nDATA "
    )
    text = text_rows([*h, *xyz, *padding, label] for h, xyz, padding, label in rows)
    for content in (f"{header}ascii\r\n{text}", f"{header}binary\n".encode() + rows.tobytes()):
        cloud = read_one(saved(tmp_path / "a.pcd", content))
        np.testing.assert_array_equal(cloud.points, POINTS[[0, 2, 3]])
        assert (cloud.point_labels.tolist(), cloud.dropped) == ([5, 7, 8], 1)


def test_pcd_with_the_oldest_header(tmp_path):
    path = saved(tmp_path / "a.pcd", "COLUMNS x y z\nPOINTS 1\nDATA ascii\n1 2 3")
    assert read_points(path).tolist() == [[1, 2, 3]]


def test_e57_scans_are_moved_by_their_poses(tmp_path):
    pose = {"rotation": np.array([0.5**0.5, 0, 0, 0.5**0.5]), "translation": np.array([1e6, 0, 2])}
    path = write_e57(tmp_path / "a.e57", (POINTS, {}), (POINTS, pose))
    moved = POINTS[:, [1, 0, 2]] * [-1, 1, 1] + pose["translation"]
    np.testing.assert_allclose(read_points(path), np.r_[POINTS, moved], rtol=0, atol=1e-6)


def test_e57_spherical_with_invalid_returns(tmp_path):
    fields = {
        "sphericalRange": [2.0, 9, 3],
        "sphericalAzimuth": [np.pi / 2, 0, 0],
        "sphericalElevation": [0, 0, np.pi / 2],
        "sphericalInvalidState": [0, 2, 0],
    }
    with pye57.E57(str(tmp_path / "a.e57"), mode="w") as file:
        image = file.image_file
        prototype, scan = libe57.StructureNode(image), libe57.StructureNode(image)
        for name in fields:
            is_state = "State" in name
            node = libe57.IntegerNode(image, 0, 0, 2) if is_state else libe57.FloatNode(image, 0.0)
            prototype.set(name, node)
        records = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
        scan.set("points", records)
        file.data3d.append(scan)
        arrays, buffers = file.make_buffers(fields, 3)
        for name, values in fields.items():
            arrays[name][:] = values
        writer = records.writer(buffers)
        writer.write(3)
        writer.close()
    cloud = read_one(tmp_path / "a.e57")
    np.testing.assert_allclose(cloud.points, [[0, 2, 0], [0, 0, 3]], atol=1e-9)
    assert cloud.dropped == 1


def test_e57_names_no_other_file(tmp_path):
    content = write_e57(tmp_path / "a.e57", (POINTS, {})).read_bytes()
    declaration = b'<?xml version="1.0" encoding="UTF-8"?>'
    linked = content.replace(declaration, b'<!DOCTYPE a SYSTEM "a.dtd">'.ljust(len(declaration)))
    with pytest.raises(UserError, match="other files"):
        read_points(saved(tmp_path / "a.e57", linked))


@pytest.mark.parametrize("width", [3, 5, 6])
def test_a_sweep_of_another_width_is_not_taken_for_kitti(tmp_path, width):
    np.c_[POINTS * [1, 0.5, 0.02], np.ones((120, width - 3))].astype("<f4").tofile(
        tmp_path / "a.bin"
    )
    with pytest.raises(UserError, match=f"there were {width}; .*bin_columns"):
        read_points(tmp_path / "a.bin")
    np.testing.assert_array_equal(
        read_one(tmp_path / "a.bin", bin_columns=width).points[:, 0], POINTS[:, 0]
    )


@pytest.mark.parametrize("name", ["pipe:a b.XYZ", "é [1]*.v2.Xyz", "a::b.xyz"])
def test_names_stay_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / name, "1 2 3")
    assert is_point_file(name)
    assert read_points(name).tolist() == [[1, 2, 3]]


def test_what_is_no_point_file(tmp_path):
    (tmp_path / "folder.ply").mkdir()
    saved(tmp_path / "empty.las", "")
    causes = {
        "folder.ply": "not a regular",
        "empty.las": "empty",
        "gone.npy": "no such file",
        "a.pkl": "suffixes",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}: .*{cause}"):
            read_points(tmp_path / name)
    assert not is_point_file("a.pkl")
