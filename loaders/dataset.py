"""Data sets: sequences of keyed samples, divided into splits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mokosh.engine import InputError
from mokosh.engine.array import Host
from mokosh.engine.errors import suggest

SPLITS = ("train", "valid", "test")
TASKS = ("classification", "regression")

Part = ArrayLike | tuple[ArrayLike, ArrayLike]


class Dataset:
    """A sequence of samples, each a dict. "x" is the input, and "y" any label or target.

    A subclass gives `__len__` and `__getitem__`, and overrides `column` if it can do better.

    Attributes:
        task: "classification", "regression", or None to tell from "y": floats, and several
            numbers a sample, are targets; anything else is a label.
    """

    task: str | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        raise NotImplementedError

    def keys(self) -> list[str]:
        return list(self[0])

    def splits(self) -> Mapping[str, ArrayLike]:
        """The sample indices of "train", "valid" and "test". One that is absent is empty."""
        return {"train": np.arange(len(self))}

    def column(self, key: str) -> Host:
        """One key of every sample, stacked along a new first axis."""
        return _stack(key, [self[index][key] for index in range(len(self))])

    @staticmethod
    def from_arrays(
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        valid: Part | None = None,
        test: Part | None = None,
        task: str | None = None,
    ) -> Dataset:
        """Wrap arrays with one sample in each row. Images are (count, height, width, channels).

        `valid` and `test` are each a pair (x, y), or just x if there is no `y`. With neither,
        nothing is copied.
        """
        if task is not None and task not in TASKS:
            raise InputError(f'there is no task "{task}". {suggest(task, TASKS)}')
        parts: dict[str, Mapping[str, Any]] = {}
        parts["train"] = {"x": x} if y is None else {"x": x, "y": y}
        for split, part in (("valid", valid), ("test", test)):
            if part is None:
                continue
            if y is None:
                parts[split] = {"x": part}
            elif isinstance(part, tuple | list) and len(part) == 2:
                parts[split] = {"x": part[0], "y": part[1]}
            else:
                raise InputError(f"{split} must be a pair (x, y), as the training data is.")
        return ArrayDataset(parts, task)


class ArrayDataset(Dataset):
    """Whole columns in memory, given by split and then by key."""

    def __init__(self, parts: Mapping[str, Mapping[str, Any]], task: str | None = None) -> None:
        self.task = task
        self._splits: dict[str, ArrayLike] = {}
        self._length = 0
        columns: dict[str, list[Host]] = {}
        for split, part in parts.items():
            arrays = {key: _stack(f"{split} {key}", values) for key, values in part.items()}
            for key, values in arrays.items():
                if len(values) != len(arrays["x"]):
                    raise InputError(
                        f"the {split} data has {len(arrays['x'])} rows of x but {len(values)} of "
                        f"{key}. Give one of each for every sample."
                    )
                earlier = columns.setdefault(key, [])
                if earlier and earlier[0].shape[1:] != values.shape[1:]:
                    raise InputError(
                        f"{key} has shape {values.shape[1:]} in the {split} data, but "
                        f"{earlier[0].shape[1:]} in the training data."
                    )
                earlier.append(values)
            self._splits[split] = np.arange(len(arrays["x"])) + self._length
            self._length += len(arrays["x"])
        self._columns = {k: np.concatenate(v) if v[1:] else v[0] for k, v in columns.items()}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {key: values[index] for key, values in self._columns.items()}

    def keys(self) -> list[str]:
        return list(self._columns)

    def splits(self) -> Mapping[str, ArrayLike]:
        return self._splits

    def column(self, key: str) -> Host:
        return self._columns[key]


def _stack(what: str, values: Any) -> Host:
    try:
        array = np.asarray(values)
    except ValueError as error:
        shapes = [np.shape(np.asarray(value, object)) for value in values]
        odd = next((row for row, shape in enumerate(shapes) if shape != shapes[0]), None)
        if odd is None:
            raise InputError(f"{what} is ragged. Pad the samples to one shape.") from error
        raise InputError(
            f"{what}: sample {odd} has shape {shapes[odd]}, but sample 0 has {shapes[0]}. "
            "Pad or resize the samples to one shape."
        ) from error
    if not array.ndim:
        raise InputError(f"{what} must have one row for each sample, and is {values!r}.")
    return array
