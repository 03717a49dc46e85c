"""Arrays that hold float32 values in bfloat16. They exist only between a GPU's kernels."""

from typing import Any

import numpy as np

from mokosh.engine import Array
from mokosh.engine.graph.array import Shape
from mokosh.engine.graph.recording import result
from mokosh.engine.memory.storage import Storage

from ..ir.promotion import FLOAT32


class _Bfloat16(Storage):
    """Its uint16 elements are the upper halves of floats."""


def bfloat16_result(shape: Shape) -> Array:
    array = result(shape, np.uint16)
    array.storage = _Bfloat16(array.nbytes)
    array.storage.result = True
    return array


def is_bfloat16(array: Array) -> bool:
    return isinstance(array.storage, _Bfloat16)


def value_type(array: Array) -> np.dtype[Any]:
    """The type of its elements once they are in registers."""
    return FLOAT32 if is_bfloat16(array) else array.dtype
