"""Damaged and oversized files, read in a child process under a memory cap."""

import io
import json
import random
import re
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers import ReadOptions, read_chunks
from tests.data.readers.writers import (
    CLOUD_WRITERS,
    POLYGON_WRITERS,
    SQUARE,
    TRIANGLE_WRITERS,
    edited_glb,
    read_one,
    saved,
    write_las,
)

POINTS = np.random.default_rng(0).integers(-640, 640, (40, 3)) / 64
MUTANTS_A_FILE = 60

# Prints one outcome for each file. Any error but UserError, or an abort, fails the process.
CAPPED_READER = """
import json, pathlib, resource, sys
import h5py, laspy, numpy, psutil, pye57, pyproj, trimesh
from strumamba_dist.data.readers import read_clouds
from strumamba_dist.common.errors import UserError

cap = psutil.Process().memory_info().vms + (300 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
outcomes = {}
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    print(path.name, file=sys.stderr)
    try:
        assert all([numpy.isfinite(cloud.points).all() for cloud in read_clouds(path)])
        outcomes[path.name] = "read"
    except UserError as error:
        assert not isinstance(error.__cause__, MemoryError)
        outcomes[path.name] = str(error)
assert "torch" not in sys.modules
print(json.dumps(outcomes))
"""


def read_capped(folder):
    command = [sys.executable, "-c", CAPPED_READER, folder]
    child = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr[-1500:]
    return json.loads(child.stdout)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for name, write in CLOUD_WRITERS.items():
        write(folder / name, POINTS)
    for name, write in POLYGON_WRITERS.items():
        saved(folder / f"polygons-{name}", write(POINTS, [[0, 1, 2], [3, 4, 5, 6], [7, 8, 9]]))
    for name, write in TRIANGLE_WRITERS.items():
        saved(folder / f"triangles-{name}", write(SQUARE, [[0, 1, 2], [0, 2, 3]]))
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def mutated(content, rng):
    at = rng.randrange(min(len(content), rng.choice([300, 1000, len(content)])))
    numbers = list(re.finditer(rb"\d+", content))
    match rng.randrange(6):
        case 0:
            return content[:at]
        case 1:
            return content[:at] + content[at + rng.randint(1, 20) :]
        case 2:
            return content[:at] + rng.choice([b"\xff\xff\xff\x7f", bytes(4)]) + content[at + 4 :]
        case 3 if numbers:
            start, end = rng.choice(numbers[:30]).span()
            return (
                content[:start]
                + rng.choice([b"-1", b"0", b"9" * 10, b"1e308", b""])
                + content[end:]
            )
        case 4:
            return content[:at] + rng.choice(b'\n " , ; # / \\'.split(b" ")) + content[at:]
    return content[:at] + rng.randbytes(1) + content[at + 1 :]


def test_mutated_files_give_points_or_a_message(tmp_path, originals):
    for name, content in originals.items():
        rng = random.Random(name)
        for index in range(MUTANTS_A_FILE):
            saved(tmp_path / f"{index}-{name}", mutated(content, rng))
    outcomes = read_capped(tmp_path)
    refusals = {name: message for name, message in outcomes.items() if message != "read"}
    assert len(outcomes) > len(refusals) > len(outcomes) / 3
    assert all(name in message and "\n" not in message for name, message in refusals.items())


def patched(content, offset, layout, value):
    packed = struct.pack(layout, value)
    return content[:offset] + packed + content[offset + len(packed) :]


def npy_header(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


def write_false_claims(folder, originals):
    many = 40_000_000  # within max_points, and far past the memory cap
    for name in (
        "ascii.ply",
        "big.ply",
        "points.off",
        "counted.pts",
        "ascii.pcd",
        "binary.pcd",
        "compressed.pcd",
    ):
        saved(folder / name, re.sub(rb"(?m)(^| )40( 0 0)?$", rb"\g<1>%d\2" % many, originals[name]))
    saved(folder / "faces.ply", originals["polygons-big.ply"].replace(b"face 3", b"face %d" % many))
    saved(folder / "count.stl", patched(originals["triangles-trimesh.stl"], 80, "<I", many))
    saved(folder / "count.npy", npy_header((many, 3)) + bytes(120))
    for name, offset in {"offset.las": 96, "records.las": 100, "count.las": 107}.items():
        saved(folder / name, patched(originals["plain.las"], offset, "<I", 2**32 - 1))
    laz = originals["layered.laz"]
    (start,) = struct.unpack_from("<I", laz, 96)
    (table,) = struct.unpack_from("<q", laz, start)
    saved(folder / "count.laz", patched(laz, 247, "<Q", 1_000_000))
    saved(folder / "chunks.laz", patched(laz, table + 4, "<I", 2**32 - 1))
    saved(folder / "layer.laz", patched(laz, start + 8 + 36 + 4, "<I", 2**32 - 1))
    saved(folder / "short.e57", originals["scan.e57"][:-1024])
    glb = edited_glb(originals["points.glb"], lambda gltf: gltf["accessors"][0].update(count=many))
    saved(folder / "count.glb", glb)
    for name, chunks in {"unwritten.h5": None, "unwritten-chunks.h5": True}.items():
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("data", (many, 3), "f4", chunks=chunks)


def write_bombs(folder):
    rows, zeros = 8_000_000, bytes(12_000_000)
    archive = zipfile.ZipFile(folder / "bomb.npz", "w", zipfile.ZIP_DEFLATED)
    with archive, archive.open("points.npy", "w") as member:
        for content in (npy_header((rows, 3)), *[zeros] * 8):
            member.write(content)
    with h5py.File(folder / "bomb.h5", "w") as file:
        data = file.create_dataset(
            "data", (rows, 3), "f4", chunks=(rows // 8, 3), compression="gzip"
        )
        data[: rows // 8] = 0
        _, chunk = data.id.read_direct_chunk((0, 0))
        for start in range(rows // 8, rows, rows // 8):
            data.id.write_direct_chunk((start, 0), chunk)
    CLOUD_WRITERS["points.glb"](folder / "bomb.glb", np.tile(POINTS, (100, 1)))
    repeat = lambda gltf: gltf.update(nodes=[{"mesh": 0}] * 9000, scenes=[])  # noqa: E731
    saved(folder / "bomb.glb", edited_glb((folder / "bomb.glb").read_bytes(), repeat))


def test_false_claims_and_bombs_are_refused_under_a_memory_cap(tmp_path, originals):
    write_false_claims(tmp_path, originals)
    write_bombs(tmp_path)
    outcomes = read_capped(tmp_path)
    assert len(outcomes) == 23
    for name, message in outcomes.items():
        assert ("max_expansion" if "bomb" in name else "claims") in message, name


def test_stated_limits(tmp_path, originals):
    for name in ("plain.xyz", "plain.las", "rows.npy"):
        path = saved(tmp_path / name, originals[name])
        with pytest.raises(UserError, match="max_points"):
            read_one(path, max_points=39)
        chunks = read_chunks(path, ReadOptions(max_points=39, chunk_points=10))
        assert sum(len(chunk.points) for chunk in chunks) == 40
    for name in originals:
        if name.startswith("triangles"):
            with pytest.raises(UserError, match="max_bytes"):
                read_one(saved(tmp_path / name, originals[name]), max_bytes=50)


def test_a_laz_file_cut_anywhere_is_refused(tmp_path):
    content = write_las(tmp_path / "a.laz", np.tile(POINTS, (50, 1))).read_bytes()
    for length in range(1, len(content) - 8, 97):
        with pytest.raises(UserError):
            read_one(saved(tmp_path / "a.laz", content[:length]))
