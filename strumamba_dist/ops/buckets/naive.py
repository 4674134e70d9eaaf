"""The definition of a level of the tree. It never waits for a GPU."""

from torch import Tensor


def sort_parts(members: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Sort members (parts, size) and points (parts, size, 3) along each part's longest side."""
    planes = points.mT.contiguous()
    longest = (planes.amax(2) - planes.amin(2)).argmax(1)
    along = planes.gather(1, longest[:, None, None].expand(-1, 1, planes.shape[2]))
    order = along[:, 0].argsort(dim=1, stable=True)
    return members.gather(1, order), points.gather(1, order[..., None].expand(-1, -1, 3))
