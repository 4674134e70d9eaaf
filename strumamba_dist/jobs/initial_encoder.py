"""The encoder that a finetune job starts from, copied once into the job's folder."""

import tempfile
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from strumamba_dist import storage
from strumamba_dist.errors import UserError
from strumamba_dist.model.card import CARD_FILE, WEIGHTS_FILE, ModelCard, model_folder
from strumamba_dist.model.config import EncoderConfig
from strumamba_dist.redaction import redact
from strumamba_dist.stored import StoredDocument

FOLDER_NAME = "initial-encoder"
_ORIGIN_FILE = "origin.json"

# No tensor's shape or meaning depends on these.
_ADJUSTABLE = frozenset(
    {"points", "tokens", "patch_points", "patch_radius", "normalize", "drop_path", "token_order"}
)


class Origin(StoredDocument):
    """Written last: the copy exists once this file does."""

    format: Literal["strumamba-encoder-origin"] = "strumamba-encoder-origin"
    version: Literal[1] = 1
    asked: str
    lineage: dict[str, str]


def pin_encoder(
    asked: str, changes: EncoderConfig, copy: str
) -> tuple[EncoderConfig, dict[str, str]]:
    """The settings to finetune with, and the lineage. A resumed job keeps its first `copy`.

    Only those keys of `changes` count that were given.
    """
    origin_url = storage.join(copy, _ORIGIN_FILE)
    if storage.exists(origin_url):
        origin = Origin.read(origin_url)
        if origin.asked != redact(asked):
            raise UserError(
                f"this out= was started from encoder={origin.asked}, not {asked}: choose another"
            )
        return adjusted(
            ModelCard.read(storage.join(copy, CARD_FILE)).encoder, changes
        ), origin.lineage

    from strumamba_dist.inference.point_model import PointModel

    with tempfile.TemporaryDirectory() as scratch:
        if asked.startswith("models:"):
            from strumamba_dist.tracking.registry import download, source_run

            source, uri = scratch, download(asked, Path(scratch))
            lineage = {"encoder": uri, "encoder_mlflow_run": source_run(uri)}
        else:
            source, lineage = model_folder(asked), {"encoder": redact(asked)}
        card = PointModel.from_folder(source, "cpu").card  # refuses a bad tensor before training
        config = adjusted(card.encoder, changes)
        for name in (WEIGHTS_FILE, CARD_FILE):
            content = storage.read_bytes(storage.join(source, name))
            storage.write_bytes(storage.join(copy, name), content)
    lineage["encoder_sha256"] = card.weights_sha256
    for key in ("run", "data_fingerprint"):
        if key in card.lineage:
            lineage[f"encoder_{key}"] = str(card.lineage[key])
    Origin(asked=redact(asked), lineage=lineage).write(origin_url)
    return config, lineage


def adjusted(pretrained: EncoderConfig, changes: EncoderConfig) -> EncoderConfig:
    own, given = pretrained.model_dump(), changes.model_dump(exclude_unset=True)
    for key, value in given.items():
        if key not in _ADJUSTABLE and value != own[key]:
            raise UserError(
                f"model.{key}={value} contradicts the encoder, which has {own[key]}. "
                f"Finetuning can change only {', '.join(sorted(_ADJUSTABLE))}."
            )
    try:
        return EncoderConfig.model_validate(own | given)
    except ValidationError as error:
        raise UserError(f"model: {error.errors()[0]['ctx']['error']}") from None
