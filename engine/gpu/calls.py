"""A compiled kernel, and a call of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..array import Array

Bound = Callable[..., Any]
"""Queues one launch on fixed buffers."""


@dataclass(frozen=True)
class Function:
    """`handle` is the driver's. `most_threads` is the largest group that it can run in."""

    name: str
    handle: Any
    most_threads: int


@dataclass(frozen=True)
class Call:
    """`groups` groups of `group` threads, each along the same one to three axes."""

    function: Function
    groups: Sequence[int]
    group: Sequence[int]
    args: Sequence[Array | np.generic]
