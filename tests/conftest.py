import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("STRUMAMBA_REAL_DATA")
    if not folder:
        pytest.skip("STRUMAMBA_REAL_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def ray_cluster():
    from strumamba_dist.cluster.session import ray_session

    with ray_session():
        yield
