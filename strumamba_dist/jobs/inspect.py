"""What a point file, a shard set, a checkpoint or a model holds. Checksums are verified."""

from typing import Any

import numpy as np

from strumamba_dist.common import storage
from strumamba_dist.common.errors import UserError
from strumamba_dist.data.cloud import Cloud
from strumamba_dist.data.picture import Cell, save_cloud_grid
from strumamba_dist.data.readers import describe_file, read_clouds
from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding.shard_set import ShardSet, is_shard_set
from strumamba_dist.jobs.load import load
from strumamba_dist.model.card import CARD_FILE, WEIGHTS_FILE, model_folder
from strumamba_dist.train.checkpoint import CHECKPOINT_FILE, CheckpointRecord, read_checkpoint

_PICTURE_COLUMNS = 6


def inspect(path: str, picture: str | None = None) -> dict[str, Any]:
    """Facts that are fit for JSON. `picture` names a PNG of samples to write."""
    if is_shard_set(path):
        (shard_set := ShardSet(path)).verify()
        if picture:
            save_cloud_grid([_cells_of(path, split) for split in shard_set.splits], picture)
        return describe_shard_set(shard_set)
    if not (path.startswith("models:") or storage.exists(path)):
        raise UserError(f"{path} does not exist")
    if (facts := _describe_weights(path)) is not None:
        if picture:
            raise UserError("--picture is for point files and shards")
        return facts
    if storage.list_names(path):
        raise UserError(
            f"{path} is a folder, but not shards, a checkpoint or a model: name something in it, "
            "or run `strumamba shard` on a folder of point files"
        )
    if picture:
        clouds = read_clouds(path, stop=_PICTURE_COLUMNS)
        save_cloud_grid([[_cell(cloud.upright()) for cloud in clouds]], picture)
    return describe_file(path)


def describe_shard_set(shard_set: ShardSet) -> dict[str, Any]:
    shards = shard_set.shards
    return {
        "samples": sum(shard_set.splits.values()),
        "splits": shard_set.splits,
        "points": sum(shard.points for shard in shards),
        "shards": len(shards),
        "bytes": sum(shard.bytes for shard in shards),
        **shard_set.manifest.model_dump(exclude={"shards"}),
    }


def _describe_weights(path: str) -> dict[str, Any] | None:
    """Of a checkpoint or a model; None if the path is neither."""
    names = set(storage.list_names(path))
    if CHECKPOINT_FILE in names:
        record = CheckpointRecord.read(storage.join(path, CHECKPOINT_FILE))
        weights = read_checkpoint(path).task.values()
        return record.model_dump(include={"format", "version", "step"}) | {
            "parameters": sum(tensor.numel() for tensor in weights),
            "last_metrics": record.recent_metrics[-1] if record.recent_metrics else None,
        }
    is_model = {CARD_FILE, WEIGHTS_FILE} <= names
    if path.startswith("models:") or is_model or model_folder(path) != path:
        model = load(path, "cpu")
        parameters = sum(parameter.numel() for parameter in model.encoder.parameters())
        return model.card.model_dump(mode="json") | {"parameters": parameters}
    return None


def _cells_of(url: str, split: str) -> list[Cell]:
    samples = open_samples(url, split)
    shown = np.unique(np.linspace(0, len(samples) - 1, _PICTURE_COLUMNS).astype(int))
    return list(map(_cell, samples.read(shown)))


def _cell(cloud: Cloud) -> Cell:
    """Each cloud fills its cell, whatever its size."""
    centred = cloud.points - cloud.points.mean(axis=0)
    scaled = centred / (np.linalg.norm(centred, axis=1).max() or 1)
    return scaled if cloud.point_labels is None else (scaled, cloud.point_labels)
