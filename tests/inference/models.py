"""Small models and labelled data for the tests of inference and finetuning."""

import numpy as np
import torch

from strumamba_dist.data.sharding import write_shard_set
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.model.card import EncoderConfig, HeadConfig, ModelCard
from strumamba_dist.model.weights import export_model
from strumamba_dist.tasks.classify.model import ClassifierModel
from strumamba_dist.tasks.segment.model import SegmenterModel

ENCODER = {
    "width": 16,
    "depth": 2,
    "states": 4,
    "embedder_width": 8,
    "geometry_width": 4,
    "points": 64,
    "tokens": 8,
    "patch_points": 8,
    "patch_radius": 0.4,
}
SHAPES = ["box", "cone", "cylinder", "pyramid", "sphere", "torus"]
MODELS = {"pretrain": PointModel, "classify": ClassifierModel, "segment": SegmenterModel}
NAMES = {
    "pretrain": {},
    "classify": {"label_names": SHAPES},
    "segment": {
        "label_names": ["post", "slab"],
        "part_names": ["0", "1", "2", "3"],
        "category_parts": [[0, 1], [2, 3]],
    },
}


def card_of(task, encoder=None, **names):
    head = None if task == "pretrain" else HeadConfig(width=16)
    config = EncoderConfig(**ENCODER | (encoder or {}))
    return ModelCard(task=task, encoder=config, head=head, **NAMES[task] | names)


def untrained(task, encoder=None, seed=0, **names):
    """Its head has no biases and large weights, so that its answers differ between inputs."""
    torch.manual_seed(seed)
    card = card_of(task, encoder, **names)
    network = MODELS[task].network(card).eval().requires_grad_(False)
    for name, parameter in network.named_parameters():
        if name.startswith("head.") and "norm" not in name:
            parameter.mul_(0 if name.endswith("bias") else 30 if "from_point" in name else 3)
    model = MODELS[task](network, card)
    if task == "segment":  # so that no part wins everywhere
        output, logits = network.head.output, []
        with output.register_forward_hook(lambda _, given, made: logits.append(made)):
            model.predict([random_cloud(200)], category=card.label_names[0])
        output.bias.sub_(logits[0].mean((0, 1)))
    return model


def saved(model, folder):
    export_model(str(folder), model.encoder, model.card)
    return str(folder)


def random_cloud(points, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(points, 3)) * random.uniform(0.2, 1, 3)


def write_parts(folder, test_shapes=8):
    """Shards of posts cut into low and high, and of slabs cut into left and right."""
    for number in range(24 + test_shapes):
        is_slab = number % 2
        random = np.random.default_rng(number)
        points = random.uniform(-1, 1, (90 + number, 3)) * ([1, 1, 0.2], [0.2, 0.2, 1])[not is_slab]
        parts = 2 + (points[:, 0] > 0) if is_slab else points[:, 2] > 0
        place = folder / "files" / ("train" if number < 24 else "test") / ("post", "slab")[is_slab]
        place.mkdir(parents=True, exist_ok=True)
        np.save(place / f"{number}.npy", points)
        np.savetxt(place / f"{number}.seg", parts, "%d")
    write_shard_set(folder / "files", folder / "shards")
    return folder / "shards"
