"""The encoder that a finetune job starts from, copied once into the job's folder."""

from typing import Literal, NamedTuple

from pydantic import ValidationError

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError, redact
from strumamba_dist.common.settings import StoredDocument
from strumamba_dist.jobs.load import model_files
from strumamba_dist.model.card import (
    CARD_FILE,
    WEIGHTS_FILE,
    EncoderConfig,
    ModelCard,
)
from strumamba_dist.runs.folder import RunFolder
from strumamba_dist.tasks import open_model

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


class InitialEncoder(NamedTuple):
    folder: str
    lineage: dict[str, str]


def pin_encoder(
    asked: str, changes: EncoderConfig, folder: RunFolder
) -> tuple[EncoderConfig, InitialEncoder]:
    """The settings to finetune with, and the copy. A resumed job keeps its first copy.

    Only those keys of `changes` count that were given.
    """
    copy = folder.path("initial-encoder")
    origin_url = storage.join(copy, _ORIGIN_FILE)
    if storage.exists(origin_url):
        origin = Origin.read(origin_url)
        if origin.asked != redact(asked):
            raise UserError(
                f"this out= was started from encoder={origin.asked}, not {asked}: choose another"
            )
        card = ModelCard.read(storage.join(copy, CARD_FILE))
        return adjusted(card.encoder, changes), InitialEncoder(copy, origin.lineage)

    with model_files(asked) as (source, lineage):
        card = open_model(source, "cpu").card  # refuses a bad tensor before training
        config = adjusted(card.encoder, changes)
        for name in (WEIGHTS_FILE, CARD_FILE):
            content = storage.read_bytes(storage.join(source, name))
            storage.write_bytes(storage.join(copy, name), content)
    lineage["encoder_sha256"] = card.weights_sha256
    for key in ("run", "data_fingerprint"):
        if key in card.lineage:
            lineage[f"encoder_{key}"] = str(card.lineage[key])
    Origin(asked=redact(asked), lineage=lineage).write(origin_url)
    return config, InitialEncoder(copy, lineage)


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
