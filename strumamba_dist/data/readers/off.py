"""OFF and its variants. trimesh accepts a file that is cut short and refuses one without faces."""

import re

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.readers.columns import XYZ
from strumamba_dist.data.readers.contents import Contents, Source
from strumamba_dist.data.readers.meshes import counted_faces, mesh_or_points
from strumamba_dist.data.readers.records import batches, content_lines, count_in_header, text_chunks

# The keyword is optional, and ModelNet glues the counts to it.
_KEYWORD = re.compile(r"(?:(?:ST)?[CN]{0,2}(4?n?)(?i:OFF))?\s*(.*)")


def read(source: Source) -> Contents:
    source.options.check_bytes(source.size)
    if b"OFF BINARY" in source.file.read(32):
        raise UserError("binary OFF is not supported; save it as text")
    source.file.seek(0)
    lines = content_lines(source)
    keyword = _KEYWORD.match(next(lines, ""))
    if not keyword or keyword[1]:
        raise UserError("only OFF files in three dimensions are supported")
    counts = [count_in_header(word) for word in (keyword[2] or next(lines, "")).split()[:2]]
    if len(counts) < 2:
        raise UserError("the header lacks the numbers of vertices and faces")
    vertices = text_chunks(source, lines, counts[0], 3, XYZ)
    faces = batches(lines, counts[1], "faces", source.options.chunk_points)
    return mesh_or_points(vertices, map(counted_faces, faces))
