"""What is in a shard set. docs/shard-format.md is the promise that this module keeps."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

FORMAT_NAME = "strumamba-shards"
FORMAT_VERSION = 1

MANIFEST_FILE = "manifest.json"
REPORT_FILE = "report.jsonl"
JOB_FILE = "job.json"

NO_LABEL = -1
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


@dataclass(frozen=True)
class Sample:
    """`points + origin` are the source's coordinates, turned so that z is up."""

    name: str
    source: str
    points: np.ndarray  # (n, 3) float32
    origin: tuple[float, float, float]
    source_up_axis: str = "z"
    label: int | None = None
    point_labels: np.ndarray | None = None  # (n,)
    tile: int | None = None
    # Longitude and latitude, if the source was in degrees and x and y are metres from there.
    geographic_origin: tuple[float, float] | None = None

    def description(self) -> dict[str, Any]:
        """The content of the sample's .json member."""
        return {field: getattr(self, field) for field in DESCRIBED_FIELDS}


DESCRIBED_FIELDS = (
    "name",
    "source",
    "label",
    "origin",
    "source_up_axis",
    "tile",
    "geographic_origin",
)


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


def digest(content: object) -> str:
    """The SHA-256 of compact JSON with sorted keys."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
