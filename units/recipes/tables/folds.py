"""Which of a table's rows each member learns from, and on which it is validated."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mokosh.engine.graph.array import Host
from mokosh.engine.random import generator
from mokosh.loaders import Dataset
from mokosh.loaders.datasets.splits import deal_folds

MOST_VALIDATED = 8192  # rows, out of fold
NO_FOLD = -1


class Folded(Dataset):
    """A data set with other splits, in which each sample has a "fold" too.

    Args:
        folds: (samples,): the member that does not learn from each, or NO_FOLD.
    """

    def __init__(self, base: Dataset, splits: Mapping[str, ArrayLike], folds: Host) -> None:
        self.base, self._splits, self._folds = base, splits, folds
        self.task, self.notices, self.reading = base.task, base.notices, base.reading
        self.thread_safe, self.vectorized = base.thread_safe, base.vectorized
        self.varies, self.has_folds = base.varies, bool(folds.max(initial=NO_FOLD) > NO_FOLD)

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self.base[index], "fold": self._folds[index]}

    def read_batch(self, indices: Host) -> dict[str, Host]:
        return self.base.read_batch(indices) | {"fold": self._folds[indices]}

    def splits(self) -> Mapping[str, ArrayLike]:
        return self._splits

    def target_column(self) -> Host:
        return self.base.target_column()

    def as_stored(self, index: int) -> Mapping[str, Any]:
        return self.base.as_stored(index)

    def fitted_to(self, train: Host) -> Self:
        other = copy.copy(self)
        other.base = self.base.fitted_to(train)
        other.reading = other.base.reading
        return other


def in_folds(dataset: Dataset, y: Host, members: int, seed: int) -> Folded:
    """Its training rows are validated on too, each by the one member that has not learnt from it.

    Args:
        y: (samples, ...) of class numbers or quantities. Each fold gets its share of each value.
    """
    splits = {split: np.asarray(x, np.int64) for split, x in dataset.splits().items()}
    train, folds = splits["train"], np.full(len(dataset), NO_FOLD, np.int32)
    folds[train] = deal_folds(train, members, seed, y)
    valid = generator(seed, "folds").permutation(train)[:MOST_VALIDATED]
    return Folded(dataset, splits | {"valid": np.sort(valid)}, folds)


def with_splits(dataset: Dataset, splits: Mapping[str, ArrayLike]) -> Folded:
    """Every member learns from all the training rows."""
    return Folded(dataset, splits, np.full(len(dataset), NO_FOLD, np.int32))
