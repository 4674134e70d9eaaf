"""Binary glTF scenes, through trimesh, with every node's transform applied."""

import io
import json
import struct
from typing import Any

import numpy as np
from trimesh.exchange.gltf import load_glb

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.readers.contents import Contents, Mesh, Scan, Source, check_claim
from strumamba_dist.data.readers.meshes import check_corners

_HEADER = struct.Struct("<4sIII4s")
_POINTS, _TRIANGLES, _STRIP, _FAN = 0, 4, 5, 6
_UNREAD_EXTENSIONS = {
    *("KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"),
    "EXT_mesh_gpu_instancing",
}
_NODE_KEYS = ("children", "mesh", "matrix", "translation", "rotation", "scale")


def read(source: Source) -> Contents:
    content = source.read_whole()
    if len(content) < _HEADER.size or not content.startswith(b"glTF"):
        raise UserError("it does not start as a GLB file does")
    magic, version, length, json_length, json_tag = _HEADER.unpack_from(content)
    json_end = _HEADER.size + json_length
    check_claim(max(length, json_end), source.size)
    document = _geometry_only(json.loads(content[_HEADER.size : json_end]), source)
    text, rest = json.dumps(document).encode(), content[json_end:length]
    header = _HEADER.pack(magic, version, _HEADER.size + len(text + rest), len(text), json_tag)
    return _flatten(load_glb(io.BytesIO(header + text + rest), skip_materials=True), source)


def _geometry_only(document: dict[str, Any], source: Source) -> dict[str, Any]:
    """What trimesh gets to see: no links, no sizes beyond the file, nothing that it misreads."""
    if unread := _UNREAD_EXTENSIONS.intersection(document.get("extensionsUsed", ())):
        raise UserError(f"the extension {min(unread)} is not supported; export it without")
    for buffer in document.get("buffers", ()):
        uri = buffer.get("uri")
        if uri is not None and not (uri.startswith("data:") and "base64," in uri):
            raise UserError("it keeps its data in other files, which are never opened")
    accessors: dict[int, int] = {}
    views: dict[int, int] = {}

    def kept(index: int) -> int:
        return accessors.setdefault(index, len(accessors))

    meshes = []
    for mesh in document.get("meshes", ()):
        primitives = []
        for primitive in mesh["primitives"]:
            mode = primitive.get("mode", _TRIANGLES)
            position = primitive["attributes"].get("POSITION")
            if mode == _FAN:
                raise UserError("triangle fans are not supported; export it with triangles")
            if mode in (_POINTS, _TRIANGLES, _STRIP) and position is not None:
                indices = {"indices": kept(primitive["indices"])} if "indices" in primitive else {}
                primitives.append(
                    {"mode": mode, "attributes": {"POSITION": kept(position)}} | indices
                )
        meshes.append({"primitives": primitives})

    used = [document["accessors"][index] for index in accessors]
    for accessor in used:
        if "bufferView" not in accessor or "sparse" in accessor or accessor.get("normalized"):
            raise UserError("sparse and normalised positions are not supported; export plain ones")
        view = document["bufferViews"][accessor["bufferView"]]
        check_claim(view["byteLength"], source.size)
        check_claim(accessor["count"], view["byteLength"], "values")
    used = [a | {"bufferView": views.setdefault(a["bufferView"], len(views))} for a in used]
    used_views = [document["bufferViews"][index] for index in views]
    nodes = [
        {key: node[key] for key in _NODE_KEYS if key in node} for node in document.get("nodes", ())
    ]
    children = [child for node in nodes for child in node.get("children", ())]
    if len(children) != len(set(children)):
        raise UserError("its nodes do not form a tree")
    if not nodes:  # a library of meshes that no scene places
        nodes = [{"mesh": index} for index in range(len(meshes))]
    scenes = document.get("scenes") or [{"nodes": sorted(set(range(len(nodes))) - set(children))}]

    # Views may overlap, and any number of primitives and nodes may repeat the same values.
    loads = [sum(_bytes_to_load(part, used) for part in mesh["primitives"]) for mesh in meshes]
    placed = sum(loads[node["mesh"]] for node in nodes if "mesh" in node)
    decoded = sum(view["byteLength"] for view in used_views) + max(sum(loads), placed)
    source.options.check_expansion(decoded, source.size)
    return {
        "buffers": document.get("buffers", []),
        "bufferViews": used_views,
        "accessors": used,
        "meshes": meshes,
        "nodes": nodes,
        "scenes": [{"nodes": scenes[document.get("scene", 0)].get("nodes", [])}],
    }


def _bytes_to_load(primitive: dict[str, Any], accessors: list[dict[str, Any]]) -> int:
    vertices = accessors[primitive["attributes"]["POSITION"]]["count"]
    corners = accessors[primitive["indices"]]["count"] if "indices" in primitive else vertices
    bookkeeping = 1024
    return 24 * vertices + 8 * corners + bookkeeping


def _flatten(scene: dict[str, Any], source: Source) -> Contents:
    """All surfaces as one mesh; the point primitives only if there is no surface."""
    to_world = {scene["base_frame"]: np.eye(4)}
    clouds, vertices, triangles, count = [], [], [], 0
    for edge in scene["graph"]:  # parents come before their children
        matrix = to_world[edge["frame_to"]] = to_world[edge["frame_from"]] @ edge["matrix"]
        if "geometry" not in edge:
            continue
        geometry = scene["geometry"][edge["geometry"]]
        points = geometry["vertices"] @ matrix[:3, :3].T + matrix[:3, 3]
        if "faces" not in geometry:
            clouds.append(Cloud(points))
            continue
        check_corners(geometry["faces"], len(points))
        vertices.append(points)
        triangles.append(geometry["faces"].astype(np.int64) + count)
        source.options.check_points(count := count + len(points), "vertices")
    if not vertices:
        return Scan(clouds, up_axis="y")
    return Mesh(np.concatenate(vertices), np.concatenate(triangles), up_axis="y")
