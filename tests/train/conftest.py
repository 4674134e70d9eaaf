import pytest
import torch.distributed as dist

from strumamba_dist.train.group import Placement, process_group


@pytest.fixture
def alone():
    """A process group of this process only."""
    with process_group(Placement(), 60):
        yield
    assert not dist.is_initialized()
