"""Write each format, with its usual library where that can write the variant."""

import io
import json
import struct

import h5py
import laspy
import numpy as np
import pye57
import pypcd4
import trimesh

from strumamba_dist.data.readers import ReadOptions, read_clouds

SQUARE = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], float)


def read_one(path, **options):
    (cloud,) = read_clouds(path, ReadOptions(**options))
    return cloud


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def text_rows(rows, delimiter=" ", prefix=""):
    return "".join(prefix + delimiter.join(map(str, row)) + "\n" for row in rows)


def ply_bytes(encoding, *elements):
    """Each element is (name, property declarations, rows); a list property's value is a list."""
    codes = {"uchar": "B", "ushort": "H", "int": "i", "float": "f", "double": "d"}
    order = ">" if "big" in encoding else "<"
    header, body = f"ply\nformat {encoding} 1.0\ncomment made for a test\n", b""
    for name, properties, rows in elements:
        header += f"element {name} {len(rows)}\n" + "".join(f"property {p}\n" for p in properties)
        for row in rows:
            layout, values = order, []
            for declaration, value in zip(properties, row, strict=True):
                words = declaration.split()
                if words[0] == "list":
                    layout += codes[words[1]] + codes[words[2]] * len(value)
                    values += [len(value), *value]
                else:
                    layout += codes[words[0]]
                    values.append(value)
            is_text = encoding == "ascii"
            body += text_rows([values]).encode() if is_text else struct.pack(layout, *values)
    return f"{header}end_header\n".encode() + body


def ply_vertices(points):
    return "vertex", ["double x", "double y", "double z"], np.asarray(points).tolist()


def ply_faces(faces):
    return "face", ["list uchar int vertex_indices"], [[face] for face in faces]


def write_las(path, points, point_format=3, scale=1 / 64, records=(), extended=(), **dimensions):
    header = laspy.LasHeader(
        point_format=point_format, version="1.4" if point_format > 5 else "1.2"
    )
    header.scales, header.offsets = [scale] * 3, np.floor(points[0])
    header.vlrs.extend(records)
    if "label" in dimensions:
        header.add_extra_dim(laspy.ExtraBytesParams("label", np.int16))
    las = laspy.LasData(header)
    las.x, las.y, las.z = points.T
    for name, values in dimensions.items():
        las[name] = values
    if extended:
        las.evlrs = laspy.vlrs.vlrlist.VLRList(extended)
    las.write(path, laz_backend=laspy.LazBackend.Lazrs)
    return path


def write_e57(path, *scans):
    """Each scan is (points, keyword arguments of its pose)."""
    with pye57.E57(str(path), mode="w") as file:
        for points, pose in scans:
            fields = {f"cartesian{axis}": points[:, i].copy() for i, axis in enumerate("XYZ")}
            file.write_scan_raw(fields, **pose)
    return path


def write_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip" if np.ndim(array) else None)
    return path


def edited_glb(content, edit):
    """The same GLB after `edit` has changed its JSON in place."""
    end = 20 + int.from_bytes(content[12:16], "little")
    document = json.loads(content[20:end])
    edit(document)
    text = json.dumps(document).encode()
    length = 20 + len(text) + len(content[end:])
    return struct.pack("<4sIII4s", b"glTF", 2, length, len(text), b"JSON") + text + content[end:]


def _pcd(encoding):
    return lambda path, points: pypcd4.PointCloud.from_xyz_points(points).save(path, encoding)


def _ply(encoding):
    return lambda path, points: saved(path, ply_bytes(encoding, ply_vertices(points)))


def _sweep(width):
    return lambda path, points: np.pad(points, [(0, 0), (0, width - 3)]).astype("<f4").tofile(path)


def _npy(arrange):
    return lambda path, points: np.save(path, arrange(points))


def _exported(file_type):
    return lambda path, points: saved(path, trimesh.PointCloud(points).export(file_type=file_type))


def _text(head, delimiter=" ", prefix=""):
    return lambda path, points: saved(
        path, head.format(len(points)) + text_rows(points.tolist(), delimiter, prefix)
    )


CLOUD_WRITERS = {
    "ascii.ply": _ply("ascii"),
    "big.ply": _ply("binary_big_endian"),
    "trimesh.ply": _exported("ply"),
    "ascii.pcd": _pcd(pypcd4.Encoding.ASCII),
    "binary.pcd": _pcd(pypcd4.Encoding.BINARY),
    "compressed.pcd": _pcd(pypcd4.Encoding.BINARY_COMPRESSED),
    "plain.las": write_las,
    "pointwise.laz": write_las,
    "layered.laz": lambda path, points: write_las(path, points, point_format=7),
    "scan.e57": lambda path, points: write_e57(path, (points, {})),
    "points.glb": _exported("glb"),
    "points.off": _text("OFF\n{} 0 0\n"),
    "points.obj": _text("# {} vertices\n", prefix="v "),
    "plain.xyz": _text(""),
    "counted.pts": _text("{}\n"),
    "named.csv": _text("x,y,z\n", ","),
    "tabs.txt": _text("X\tY\tZ\n", "\t"),
    "kitti.bin": _sweep(4),
    "nuscenes.pcd.bin": _sweep(5),
    "rows.npy": _npy(lambda points: points.astype(">f4")),
    "fortran.npy": _npy(np.asfortranarray),
    "records.npy": _npy(lambda points: np.rec.fromarrays(points.T[::-1], names="Z,Y,X")),
    "named.npz": lambda path, points: np.savez_compressed(path, normals=-points, xyz=points),
    "axes.npz": lambda path, points: np.savez(path, **dict(zip("xyz", points.T, strict=True))),
    "nested.h5": lambda path, points: write_h5(path, **{"scan/points": points}),
}


def _trimesh_bytes(file_type):
    def write(vertices, faces):
        exported = io.BytesIO()
        trimesh.Trimesh(vertices, faces, process=False).export(exported, file_type=file_type)
        return exported.getvalue()

    return write


def _ply_mesh(encoding):
    return lambda vertices, faces: ply_bytes(encoding, ply_vertices(vertices), ply_faces(faces))


# Each takes vertices and faces, and returns the file's content.
POLYGON_WRITERS = {
    "ascii.ply": _ply_mesh("ascii"),
    "little.ply": _ply_mesh("binary_little_endian"),
    "big.ply": _ply_mesh("binary_big_endian"),
    "mesh.off": lambda vertices, faces: (
        f"OFF\n{len(vertices)} {len(faces)} 0\n"
        + text_rows([*vertices.tolist(), *([len(face), *face] for face in faces)])
    ),
    "mesh.obj": lambda vertices, faces: (
        text_rows(vertices.tolist(), prefix="v ")
        + text_rows(([f"{i + 1}/1/1" for i in face] for face in faces), prefix="f ")
    ),
}
TRIANGLE_WRITERS = {
    **{f"trimesh.{kind}": _trimesh_bytes(kind) for kind in ("ply", "off", "obj", "stl", "glb")},
    "ascii.stl": _trimesh_bytes("stl_ascii"),
}
