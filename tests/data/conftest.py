import numpy as np
import pytest

from tests.data.sources import cloud, shard_files


@pytest.fixture(scope="session")
def sorted_set(tmp_path_factory):
    """240 train clouds in one stack that is sorted by class, in 24 shards. Read it only."""
    stack = {
        "data": np.stack([cloud(seed, 64) for seed in range(240)]),
        "label": np.repeat(np.arange(6), 40),
        "pid": np.tile(np.arange(64), (240, 1)),
    }
    folder = tmp_path_factory.mktemp("sorted")
    shard_set = shard_files(folder, {"clouds.h5": stack}, shard_mb=34_000 / 2**20)
    assert len(shard_set.shards) == 24
    return shard_set
