"""Dividing samples between training and validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mokosh.engine import InputError
from mokosh.engine.array import Host


def hold_out(
    pool: Host,
    ratio: float,
    rng: np.random.Generator,
    labels: Host | None = None,
    classes: Sequence[Any] = (),
) -> tuple[Host, Host]:
    """Split the indices in `pool` into training and validation, with each class on both sides."""
    if ratio == 0:
        return pool, pool[:0]
    shuffled = rng.permutation(pool)
    groups = np.zeros(len(pool), int) if labels is None else labels[shuffled]
    present, sizes = np.unique(groups, return_counts=True)
    if sizes.min() < 2:
        rare = [f'"{classes[number]}"' for number in present[sizes < 2]] if classes else []
        subject = f"class {', '.join(rare[:5])}" if rare else "the training data"
        more = f" (so have {len(rare) - 5} more classes)" if rare[5:] else ""
        raise InputError(
            f"{subject} has only one sample{more}, and validation_ratio needs one for each side. "
            'Add samples, or pass validation_ratio=0. If y is a quantity, pass task="regression".'
        )
    # Round down, then give the samples still owed to the classes that lost most by it.
    exact = sizes * ratio
    held = np.floor(exact + 1e-9).clip(1, sizes - 1).astype(int)
    open_classes = [
        at for at in np.argsort(held - exact, kind="stable") if held[at] < sizes[at] - 1
    ]
    held[open_classes[: max(0, round(len(pool) * ratio) - held.sum())]] += 1

    by_class = shuffled[np.argsort(groups, kind="stable")]
    rank = np.arange(len(pool)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    validates = rank < np.repeat(held, sizes)
    return np.sort(by_class[~validates]), np.sort(by_class[validates])
