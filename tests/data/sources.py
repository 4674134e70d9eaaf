"""Small generated sources, and ways to look at what became of them."""

import json

import h5py
import numpy as np

from strumamba_dist.data.samples import open_samples
from strumamba_dist.data.sharding import ShardConfig, write_shard_set


def cloud(seed, count=300):
    return np.random.default_rng(seed).normal(size=(count, 3))


def write(path, content):
    """Text, bytes, an array by the path's suffix, or a dict of arrays as HDF5."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    elif isinstance(content, dict):
        with h5py.File(path, "w") as file:
            file.update(content)
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        np.savetxt(path, content, fmt="%.9g")


def write_files(folder, files):
    """`files` maps names to contents, or lists names that each get a cloud of their own."""
    if not isinstance(files, dict):
        files = {name: cloud(seed) for seed, name in enumerate(files)}
    for name, content in files.items():
        write(folder / name, content)
    return folder


def shard_files(folder, files, **settings):
    source = write_files(folder / "source", files)
    return write_shard_set(source, folder / "shards", ShardConfig(**settings))


def by_name(shard_set, split="train"):
    samples = open_samples(shard_set.url, split)
    return {sample.name: sample for sample in map(samples.sample, range(len(samples)))}


def placement(shard_set):
    """Each sample's split and label name."""
    return {
        name: (split, None if sample.label is None else shard_set.label_names[sample.label])
        for split in shard_set.splits
        for name, sample in by_name(shard_set, split).items()
    }


def restored(sample):
    return sample.points + np.array(sample.origin)


def findings(folder):
    return [json.loads(line) for line in (folder / "report.jsonl").read_text().splitlines()]


def folder_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip_byte(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
