"""The variants of the mesh formats."""

import numpy as np
import pytest
import trimesh

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers import describe_file, read_points
from tests.data.readers.writers import (
    POLYGON_WRITERS,
    SQUARE,
    TRIANGLE_WRITERS,
    edited_glb,
    ply_bytes,
    ply_faces,
    ply_vertices,
    read_one,
    saved,
    text_rows,
)

ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]
HALVES = [[0, 1, 2], [0, 2, 3]]
CORNERS, OBJ_CORNERS = text_rows(SQUARE), text_rows(SQUARE, prefix="v ")
STL = TRIANGLE_WRITERS["trimesh.stl"](SQUARE, HALVES)
TEXT_STL = TRIANGLE_WRITERS["ascii.stl"](SQUARE, HALVES).decode()
GLB = TRIANGLE_WRITERS["trimesh.glb"](SQUARE, HALVES)
TEXT_PLY = POLYGON_WRITERS["ascii.ply"](SQUARE, HALVES)


def assert_unit_square(points):
    assert np.all((points >= 0) & (points <= [1, 1, 0]))
    cells, *_ = np.histogram2d(*points.T[:2], bins=4, range=[(0, 1), (0, 1)])
    np.testing.assert_allclose(cells, len(points) / 16, rtol=0.2)


SQUARES = {
    "glued.off": f"OFF4 1 0\n{CORNERS}4 0 1 2 3\n",
    "no-keyword.off": f"4 1 4\n{CORNERS}4 0 1 2 3",
    "comments.off": f"# an OFF file\nOFF\n\n4 1 0 # counts\n{CORNERS}# faces\n4 0 1 2 3 # one\n",
    "colours.off": "COFF\n4 2 0\n"
    + CORNERS.replace("\n", " 9 9 9 9\n")
    + "3 0 1 2 .5 0 0\n3 0 2 3",
    "relative.obj": "v 0 0 0\nv 1 0 0\nv 1 1 0\nf -3 -2 -1\nv 0 1 0\nf 1 -2 -1\nv 9 9 9\n",
    "tabs.obj": "\ufeff" + f"{OBJ_CORNERS}  f 1//1 2//1 3//1 4//1 # x\n".replace(" ", "\t"),
    "continued.obj": f"mtllib a.mtl\r\n{OBJ_CORNERS}vn 0 0 1\nvt 0 0\nl 1 2\nf 1 2 \\\r\n3 4",
    "long.obj": OBJ_CORNERS + "f 1 2 \\\n3 4\n" * 100_000,
    "crlf.ply": TEXT_PLY.replace(b"\n", b"\r\n"),
    "cr.ply": TEXT_PLY.replace(b"\n", b"\r"),
    "long-header.ply": TEXT_PLY.replace(b"comment", b"comment caf\xe9\n" * 999 + b"obj_info"),
    "says-solid.stl": b"solid \xe9".ljust(80) + STL[80:] + b"padding",
    "no-count.stl": STL[:80] + bytes(4) + STL[84:],
    "names.STL": TEXT_STL.replace("solid", "solid vertex 1 solid \xe9").upper(),
    "camera.glb": edited_glb(GLB, lambda gltf: [node.update(camera=0) for node in gltf["nodes"]]),
    "no-scene.glb": edited_glb(GLB, lambda gltf: gltf.pop("scenes")),
    "texture-link.glb": edited_glb(GLB, lambda gltf: gltf.update(images=[{"uri": "gone.png"}])),
}


@pytest.mark.parametrize("name", SQUARES)
def test_variants_of_one_square(tmp_path, name):
    assert_unit_square(read_points(saved(tmp_path / name, SQUARES[name])))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "elements",
    [
        [ply_faces(HALVES), ply_vertices(SQUARE)],
        [("camera", ["float view"], [[1.0]]), ply_vertices(SQUARE), ply_faces([[0, 1], *HALVES])],
        [("note", ["list int uchar text"], [[[1]], [[]]]), ply_vertices(SQUARE), ply_faces(HALVES)],
        [
            ply_vertices(SQUARE),
            ("tristrips", ["list int int vertex_indices"], [[[1, 0, 2, 3, -1]]]),
        ],
        [
            (
                "vertex",
                ["float z", "list uchar int seen", "float y", "float x"],
                [[z, [7] * i, y, x] for i, (x, y, z) in enumerate(SQUARE.tolist())],
            ),
            (
                "face",
                ["list uchar float texcoord", "uchar flag", "list uchar ushort vertex_index"],
                [[[0.5] * 6, 1, face] for face in HALVES],
            ),
        ],
    ],
)
def test_ply_elements_in_any_order_and_shape(tmp_path, encoding, elements):
    assert_unit_square(read_points(saved(tmp_path / "a.ply", ply_bytes(encoding, *elements))))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_samples_take_the_label_of_a_near_vertex(tmp_path, encoding):
    rows = [[*corner, int(corner[0])] for corner in SQUARE.tolist()]
    vertices = ("vertex", ["float x", "float y", "float z", "ushort label"], rows)
    path = saved(tmp_path / "a.ply", ply_bytes(encoding, vertices, ply_faces(HALVES)))
    cloud = read_one(path, mesh_points=500)
    assert cloud.point_labels.shape == (500,)
    assert set(cloud.point_labels[cloud.points[:, 0] < 0.3]) == {0}
    assert set(cloud.point_labels[cloud.points[:, 0] > 0.7]) == {1}


@pytest.mark.parametrize("name", POLYGON_WRITERS)
def test_a_concave_face_is_not_sampled_outside_itself(tmp_path, name):
    ell = np.array([[2, 1, 0], [1, 1, 0], [1, 2, 0], [0, 2, 0], [0, 0, 0], [2, 0, 0]], float)
    points = read_points(saved(tmp_path / name, POLYGON_WRITERS[name](ell, [list(range(6))])))
    cells, *_ = np.histogram2d(*points.T[:2], bins=2, range=[(0, 2), (0, 2)])
    np.testing.assert_allclose(cells / 8192, [[1 / 3, 1 / 3], [1 / 3, 0]], rtol=0.06)


def test_faces_with_a_vertex_that_is_not_finite_are_left_out(tmp_path):
    content = f"{OBJ_CORNERS}v nan 0 0\nv inf 0 0\nf 1 2 3 4\nf 1 2 5\nf 1 3 6\n"
    assert_unit_square(read_points(saved(tmp_path / "a.obj", content)))
    assert describe_file(tmp_path / "a.obj")["dropped"] == 2


@pytest.mark.parametrize("geometry", [trimesh.Trimesh(SQUARE, HALVES), trimesh.PointCloud(SQUARE)])
def test_glb_nodes_place_each_instance(tmp_path, geometry):
    def place(gltf):
        quarter_turn = [0, 0, 0.5**0.5, 0.5**0.5]
        gltf["scenes"] = [{"nodes": [0, 2]}]
        gltf["nodes"] = [
            {"children": [1], "translation": [10, 0, 5], "rotation": quarter_turn},
            {"mesh": 0, "scale": [3, 1, 1]},
            {"mesh": 0},
            {"mesh": 0, "translation": [99, 99, 99]},  # in no scene
        ]

    cloud = read_one(saved(tmp_path / "a.glb", edited_glb(geometry.export(file_type="glb"), place)))
    moved = cloud.points[cloud.points[:, 2] > 1]
    np.testing.assert_allclose([moved.min(0), moved.max(0)], [[9, 0, 5], [10, 3, 5]], atol=0.02)
    share = 0.75 if isinstance(geometry, trimesh.Trimesh) else 0.5
    assert len(moved) / len(cloud.points) == pytest.approx(share, abs=1e-3)
    assert cloud.up_axis == "y"


REFUSED = {
    "index.off": (f"OFF\n4 1 0\n{CORNERS}3 0 1 4\n", "not among the 4"),
    "negative.off": (f"OFF\n4 1 0\n{CORNERS}3 0 1 -1\n", "not among the 4"),
    "short.off": (f"OFF\n4 2 0\n{CORNERS}3 0 1 2\n", "claims 2 faces"),
    "corner.off": (f"OFF\n4 1 0\n{CORNERS}4 0 1 2\n", "does not have 4 corners"),
    "four.off": ("4OFF\n1 0 0\n1 2 3 4\n", "three dimensions"),
    "binary.off": (b"OFF BINARY\n\0\0\0\1", "binary OFF"),
    "zero.obj": (f"{OBJ_CORNERS}f 0 1 2\n", "not among the 4"),
    "flat.obj": (f"{OBJ_CORNERS}f 1 2 2\n", "no area"),
    "short.stl": (STL[:-10], "claims 2 triangles"),
    "open.stl": (TEXT_STL + TEXT_STL[:150], "endsolid"),
    "draco.glb": (
        edited_glb(GLB, lambda g: g.update(extensionsUsed=["KHR_draco_mesh_compression"])),
        "draco",
    ),
    "link.glb": (edited_glb(GLB, lambda g: g["buffers"][0].update(uri="a.bin")), "other files"),
    "cycle.glb": (
        edited_glb(GLB, lambda g: g.update(nodes=[{"children": [1]}, {"children": [1]}])),
        "tree",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_file_and_the_cause(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        read_points(saved(tmp_path / name, content))
