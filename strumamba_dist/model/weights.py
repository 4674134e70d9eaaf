"""Weight files: safetensors, checked against a digest and loaded strictly."""

import hashlib
from collections.abc import Mapping

import safetensors.torch
from torch import Tensor, nn

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.model.card import CARD_FILE, WEIGHTS_FILE, ModelCard


def write_tensors(url: str, tensors: Mapping[str, Tensor]) -> str:
    """Returns the file's SHA-256."""
    # safetensors refuses views into one buffer, which trained weights are.
    content = safetensors.torch.save(
        {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    )
    storage.write_bytes(url, content)
    return hashlib.sha256(content).hexdigest()


def read_tensors(url: str, sha256: str) -> dict[str, Tensor]:
    try:
        content = storage.read_bytes(url)
    except FileNotFoundError:
        raise UserError(f"{url} is missing") from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{url} is damaged: it does not match its checksum")
    return safetensors.torch.load(content)


def load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    try:
        module.load_state_dict(tensors, strict=True)
    except RuntimeError as error:
        raise UserError(f"{source} does not fit the model. {error}") from None


def export_model(folder: str, module: nn.Module, card: ModelCard) -> None:
    digest = write_tensors(storage.join(folder, WEIGHTS_FILE), module.state_dict())
    card.model_copy(update={"weights_sha256": digest}).write(storage.join(folder, CARD_FILE))


def read_model(folder: str) -> tuple[ModelCard, dict[str, Tensor]]:
    card = ModelCard.read(storage.join(folder, CARD_FILE))
    return card, read_tensors(storage.join(folder, WEIGHTS_FILE), card.weights_sha256)
