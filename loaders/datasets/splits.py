"""Dividing samples between training and validation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from mokosh.engine import InputError
from mokosh.engine.errors import suggest
from mokosh.engine.graph.array import Host
from mokosh.engine.random import generator

from .dataset import SPLITS, Dataset


class Fold(NamedTuple):
    """One of so many `folds`, from 1. The `seed` decides which sample is in which."""

    number: int
    folds: int
    seed: int


_fold: ContextVar[Fold | None] = ContextVar("fold", default=None)


@contextmanager
def holding_out(fold: Fold) -> Iterator[None]:
    """A loader that is made inside validates on this fold, whatever its `validation_ratio`."""
    token = _fold.set(fold)
    try:
        yield
    finally:
        _fold.reset(token)


def current_fold() -> Fold | None:
    return _fold.get()


def divide(
    dataset: Dataset,
    ratio: float | None,
    rng: np.random.Generator,
    labels: tuple[Host, Sequence[Any]] | None,
    *,
    lenient: bool = False,
    fold: Fold | None = None,
) -> dict[str, Host]:
    """A data set's splits, checked; with a `ratio`, training and validation are drawn afresh.

    `labels` are the samples' class numbers, and the classes. With `lenient`, a class of one
    sample goes to training. A `fold` takes the place of the ratio.
    """
    given = dataset.splits()
    if unknown := [split for split in given if split not in SPLITS]:
        raise InputError(f'there is no split "{unknown[0]}". {suggest(unknown[0], SPLITS)}')
    splits = {split: np.asarray(given.get(split, ()), np.int64) for split in SPLITS}
    for split, indices in splits.items():
        if ((indices < 0) | (indices >= len(dataset))).any():
            raise InputError(f"the {split} split has indices outside [0, {len(dataset)}).")
    if not len(splits["train"]):
        raise InputError("the data set has no train samples.")
    if fold is not None:
        pool = np.union1d(splits["train"], splits["valid"])
        splits["train"], splits["valid"] = _leave_out(pool, fold, labels and labels[0])
    elif ratio is not None:
        pool = np.concatenate([splits["train"], splits["valid"]])
        alone = np.zeros(len(pool), bool)
        if lenient and labels is not None:
            _, groups, sizes = np.unique(labels[0][pool], return_inverse=True, return_counts=True)
            alone = sizes[groups] == 1
        elif labels is not None and np.count_nonzero(labels[0][pool] < 0) == 1:
            alone = labels[0][pool] < 0  # an ignored label is needed on neither side
        train, splits["valid"] = hold_out(
            pool[~alone], 0 if alone.all() else ratio, rng, *labels or ()
        )
        splits["train"] = np.concatenate([train, pool[alone]])
    return splits


def deal_folds(pool: Host, folds: int, seed: int, y: Host | None = None) -> Host:
    """The fold, from 0, of each index in `pool`. They are dealt like a pack of cards.

    Args:
        y: The labels or targets of all samples, of which the first column counts. The pack is
            sorted by it, so that each fold gets its share of each class, or of each size.
    """
    order = generator(seed, "folds").permutation(len(pool))
    if y is not None:
        order = order[np.argsort(y.reshape(len(y), -1)[pool[order], 0], kind="stable")]
    return np.argsort(order) % folds


def _leave_out(pool: Host, fold: Fold, labels: Host | None) -> tuple[Host, Host]:
    """The other folds, and this one, of a sorted `pool`."""
    if len(pool) < fold.folds:
        raise InputError(f"{len(pool)} samples cannot make {fold.folds} folds. Ask for fewer.")
    validates = deal_folds(pool, fold.folds, fold.seed, labels) == fold.number - 1
    return pool[~validates], pool[validates]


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


def evenly_spread(count: int, most: int) -> list[int]:
    """Up to `most` indices of so many samples, from the first to the last."""
    return [int(at) for at in np.unique(np.linspace(0, count - 1, most).astype(int))]
