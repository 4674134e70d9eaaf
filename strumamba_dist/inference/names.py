"""Labels are matched by name: a model and a data set may number them differently."""

from collections.abc import Sequence

import numpy as np

from strumamba_dist.errors import UserError

_NAMES_SHOWN = 20


def numbers_of(names: Sequence[str], known: Sequence[str], kind: str) -> list[int]:
    """Each name's place in `known`, the model's names for this `kind` of label."""
    places = {name: place for place, name in enumerate(known)}
    if unknown := [name for name in dict.fromkeys(names) if name not in places]:
        raise UserError(f"the model has no {kind} {_some(unknown)}; it knows {_some(known)}")
    return [places[name] for name in names]


def renumbered(
    labels: np.ndarray, names: Sequence[str], known: Sequence[str], kind: str
) -> np.ndarray:
    """Numbers in `names` -> numbers in `known`. Only names that occur must be known; -1 stays."""
    occurring = np.unique(labels[labels >= 0])
    table = np.full(len(names) + 1, -1)
    table[occurring] = numbers_of([names[label] for label in occurring], known, kind)
    return table[labels]


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + rest
