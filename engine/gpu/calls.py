"""A compiled kernel, and a call of it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import WorkflowError
from ..graph.array import Array
from ..memory.storage import Storage

Bound = Callable[..., Any]
"""Queues one launch on fixed buffers."""


@dataclass(frozen=True)
class Function:
    """`handle` is the driver's. `most_threads` is the largest group that it can run in.

    `sizes` are those of its parameters, where the driver does not check them itself.
    `dynamic_bytes` is the local memory that each launch must ask for.
    """

    name: str
    handle: Any
    most_threads: int
    sizes: Sequence[int] | None = None
    dynamic_bytes: int = 0


@dataclass(frozen=True)
class Call:
    """`groups` groups of `group` threads, each along the same one to three axes.

    Attributes:
        written: All that it changes. None for a unit's own kernel, which could touch anything.
        counts_groups: Its function has a counter of its own, so two calls of it must not overlap.
    """

    function: Function
    groups: Sequence[int]
    group: Sequence[int]
    args: Sequence[Array | np.generic]
    written: Collection[Storage] | None = None
    counts_groups: bool = False

    def require_count(self, count: int) -> None:
        if count != len(self.args):
            name = self.function.name
            raise WorkflowError(f"{name} takes {count} arguments, not {len(self.args)}.")

    def wrong_argument(self, at: int) -> WorkflowError:
        return WorkflowError(
            f"argument {at + 1} of {self.function.name} cannot be {self.args[at]!r}. A pointer "
            "takes an Array, `int` an int, `float` a float, and other types a numpy scalar."
        )
