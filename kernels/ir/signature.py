"""Describes an op apart from which arrays it works on, so that equal ops share their kernels."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from mokosh.engine import Array
from mokosh.engine.memory.steady import is_steady
from mokosh.engine.memory.storage import Storage

from .expr import Expr, nodes


class Signature:
    """Turns values into keys, in which a storage is known by the order of its first mention.

    Attributes:
        arrays: One for each storage met so far.
        complete: False once a value was met that no key can stand for.
    """

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.complete = True
        self._storages: dict[Storage, int] = {}
        self._nodes: dict[Expr, int] = {}

    def of(self, value: object) -> Hashable:
        if value is None or isinstance(value, str | int | range | type | np.dtype):
            return value
        if isinstance(value, list | tuple):
            return tuple(map(self.of, value))
        if isinstance(value, Array):
            if value.storage not in self._storages:
                self._storages[value.storage] = len(self.arrays)
                self.arrays.append(value)
            storage = value.storage
            facts = (
                value.layout,
                value.dtype,
                storage.nbytes,
                storage.pinned,
                is_steady(value),
                type(storage).__name__,
            )
            return self._storages[storage], *facts
        if isinstance(value, Expr):
            return self._expression(value)
        if isinstance(value, float | np.generic):
            return np.asarray(value).tobytes()  # tells -0.0 from 0.0, and NaN equals itself
        if dataclasses.is_dataclass(value):
            return self.of([type(value), *vars(value).values()])
        self.complete = False
        return None

    def _expression(self, root: Expr) -> Hashable:
        new = []
        for node in nodes([root]):
            if node not in self._nodes:
                self._nodes[node] = len(self._nodes)
                args = [self._nodes[arg] for arg in node.args]
                new.append((node.function, node.dtype, self.of(node.value), *args))
        return self._nodes[root], *new
