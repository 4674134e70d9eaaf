"""An exported model's `config.json`. Reading it needs no PyTorch."""

from typing import Any, Literal

from pydantic import Field

from strumamba_dist.model.config import EncoderConfig
from strumamba_dist.stored import StoredDocument

CARD_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


class ModelCard(StoredDocument):
    format: Literal["strumamba-model"] = "strumamba-model"
    version: Literal[1] = 1
    task: Literal["pretrain"]
    encoder: EncoderConfig
    label_names: list[str] = Field(default_factory=list)
    # Where the weights came from: the run, its step count and its data's fingerprint.
    lineage: dict[str, Any] = Field(default_factory=dict)
    weights_sha256: str = ""
