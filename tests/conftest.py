import os
import uuid
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from strumamba_dist.common import storage
from strumamba_dist.common.installation import cache_folder

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Workers unpickle classes that the tests define.
_paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
# DeepSpeed keeps the accelerator of its first import, so GPU engines get processes of their own.
os.environ["DS_ACCELERATOR"] = "cpu"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("RAY_ADDRESS", None)
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

import tests.support  # noqa: E402, F401  (it copies the environment as it is now)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("STRUMAMBA_REAL_DATA")
    if not folder:
        pytest.skip("STRUMAMBA_REAL_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture(scope="module")
def ray_cluster():
    """Not for the whole session: even an idle cluster takes a share of a core."""
    from strumamba_dist.cluster.session import ray_session

    with ray_session():
        yield


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Shards of 48 train and 12 test shapes in six classes."""
    from strumamba_dist.data.generated import write_generated_shapes
    from strumamba_dist.data.sharding import ShardConfig, write_shard_set

    folder = tmp_path_factory.mktemp("shapes")
    write_generated_shapes(folder / "files", count=60, points=128, seed=0)
    write_shard_set(folder / "files", folder / "shards", ShardConfig())
    return folder / "shards"


@pytest.fixture(scope="session", autouse=True)
def tracking_store(tmp_path_factory):
    """Jobs that run inside the test process share one store, outside the checkout."""
    uri = f"sqlite:///{tmp_path_factory.mktemp('tracking') / 'mlflow.db'}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        yield uri


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """No first-run check has passed yet. The CPU's kernels stay compiled."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "kernels").symlink_to(cache_folder("kernels"))
    monkeypatch.setenv("STRUMAMBA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def s3():
    """A real S3 server on loopback."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        s3fs.S3FileSystem.clear_instance_cache()
        yield storage.locate("s3://any")[0]
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.mkdir(name)
    return f"s3://{name}"
