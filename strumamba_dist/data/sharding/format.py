"""What is in a shard set. docs/shard-format.md is the promise that this module keeps."""

import json
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from strumamba_dist.common.settings import digest
from strumamba_dist.data.cloud import Cloud

FORMAT_NAME = "strumamba-shards"
FORMAT_VERSION = 1

MANIFEST_FILE = "manifest.json"
REPORT_FILE = "report.jsonl"
JOB_FILE = "job.json"

POINT_TYPE = np.dtype("<f4")
PART_TYPE = np.dtype("<i4")

# One row a sample. The `*_at` fields count from `offset`.
INDEX_ROW = np.dtype(
    [
        ("offset", "<u8"),
        ("size", "<u8"),
        ("checksum", "<u8"),
        ("points", "<u8"),
        ("points_at", "<u8"),
        ("parts_at", "<u8"),  # 0 without per-point labels
        ("json_at", "<u8"),
        ("json_size", "<u4"),
        ("label", "<i4"),
    ]
)

_DESCRIBED = ("name", "source", "label", "origin", "source_up_axis", "tile", "geographic_origin")


def description(sample: Cloud) -> bytes:
    """A sample's .json member."""
    fields = {name: getattr(sample, name) for name in _DESCRIBED}
    return json.dumps(fields | {"source_up_axis": sample.source_up_axis or "z"}).encode()


def read_description(content: bytes) -> dict[str, Any]:
    fields = json.loads(content)
    return {k: tuple(fields[k]) if isinstance(fields[k], list) else fields[k] for k in _DESCRIBED}


class Shard(BaseModel):
    # The pattern keeps a manifest from naming files outside its own folder.
    name: str = Field(pattern=r"^[A-Za-z0-9_-]+$")
    samples: int = Field(gt=0)
    points: int
    bytes: int
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    index_sha256: str

    @property
    def tar_file(self) -> str:
        return f"{self.name}.tar"

    @property
    def index_file(self) -> str:
        return f"{self.name}.idx"


class Manifest(BaseModel):
    """Unknown keys are ignored, so that a later release can add some within one version."""

    format: str = FORMAT_NAME
    version: int = FORMAT_VERSION
    fingerprint: str = ""
    up_axis: str = "z"
    label_names: list[str]
    part_names: list[str]
    category_parts: list[list[int]] | None
    shards: dict[str, list[Shard]]
    layout: str
    settings: dict[str, Any]
    notes: list[str]

    def content_digest(self) -> str:
        shards = {
            split: [[shard.samples, shard.bytes, shard.sha256, shard.index_sha256] for shard in own]
            for split, own in self.shards.items()
        }
        return digest([self.label_names, self.part_names, self.category_parts, shards])
