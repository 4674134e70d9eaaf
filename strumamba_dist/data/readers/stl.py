"""STL, binary or text, through trimesh."""

import io
import re

import numpy as np
from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers.contents import Contents, Mesh, Source, check_claim
from strumamba_dist.data.readers.records import line_blocks

_HEADER_BYTES, _TRIANGLE_BYTES = 84, 50
_SOLID_LINE = re.compile(r"\n[ \t]*(end)? ?solid[^\n]*")


def read(source: Source) -> Contents:
    source.options.check_bytes(source.size)
    start = source.file.read(512)
    source.file.seek(0)
    # Binary files may start with "solid" too, but the top byte of their count is zero.
    is_text = b"\0" not in start and b"solid" in start.lower()
    loaded = _load_text(source) if is_text else _load_binary(source, start)
    if "vertices" not in loaded:
        raise UserError("it has no triangles")
    vertices = loaded["vertices"]
    return Mesh(vertices, np.arange(len(vertices)).reshape(-1, 3))


def _load_binary(source: Source, start: bytes) -> dict:
    check_claim(_HEADER_BYTES, source.size)
    held = (source.size - _HEADER_BYTES) // _TRIANGLE_BYTES
    # Writers that stream leave the count at zero.
    triangles = int.from_bytes(start[_HEADER_BYTES - 4 : _HEADER_BYTES], "little") or held
    check_claim(triangles, held, "triangles")
    count = triangles.to_bytes(4, "little")
    # trimesh would guess the encoding of the free text, and refuses padding at the end.
    source.file.seek(_HEADER_BYTES)
    content = bytes(_HEADER_BYTES - 4) + count + source.file.read(triangles * _TRIANGLE_BYTES)
    return load_stl_binary(io.BytesIO(content))


def _load_text(source: Source) -> dict:
    text = "".join("\n" + "\n".join(lines) for lines in line_blocks(source)).lower()
    if _SOLID_LINE.findall(text)[-1:] != ["end"]:  # trimesh would leave the last solid out
        raise UserError("it does not close with 'endsolid'; it is cut short or damaged")
    # One solid without a name or normals, in which trimesh could find nothing to misread.
    facets = _SOLID_LINE.sub("", text).replace("normal", "")
    loaded = load_stl_ascii(io.StringIO(f"solid{facets}\nendsolid"))
    if len(loaded.get("vertices", ())) != 3 * text.count("endloop"):
        raise UserError("a facet does not have three vertices of three numbers")
    return loaded
