import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """Fill fresh tensors with NaN, or the largest integer, so that reading one shows."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan().all()
    yield
    torch.use_deterministic_algorithms(was_on)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
