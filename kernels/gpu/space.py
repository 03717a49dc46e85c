"""Index arithmetic: from a thread's flat indices to its place in each broadcast array."""

import copy
import math
from collections.abc import Iterable, Sequence

from mokosh.engine import Array
from mokosh.engine.graph.array import Shape

WIDEST = 4  # elements in one load: sixteen bytes of float32


def strides(operand: Shape, shape: Shape) -> list[int]:
    """The strides of a C-ordered array that is broadcast to `shape`."""
    padded = (1,) * (len(shape) - len(operand)) + operand
    return [math.prod(padded[at + 1 :]) if length > 1 else 0 for at, length in enumerate(padded)]


def runs(lengths: Sequence[int], steps: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of a length and a stride, innermost first, with axes joined wherever they can be."""
    joined: list[tuple[int, int]] = []
    for length, step in zip(lengths[::-1], steps[::-1], strict=True):
        if joined and step == joined[-1][0] * joined[-1][1]:
            joined[-1] = (joined[-1][0] * length, joined[-1][1])
        elif length > 1:
            joined.append((length, step))
    return joined


def offset(index: str, lengths: Sequence[int], steps: Sequence[int]) -> str:
    """The offset of the element whose flat index over `lengths` is `index`."""
    terms, inner, joined = [], 1, runs(lengths, steps)
    for at, (length, step) in enumerate(joined):
        if step:
            place = f"{index} / {inner}" if inner > 1 else index
            if at < len(joined) - 1:
                place += f" % {length}"
            terms.append(f"{place} * {step}" if step != 1 else place)
        inner *= length
    return " + ".join(terms) or "0"


class Space:
    """A shape whose axes are shared out among index variables, each flat over its own axes.

    A vector runs along the last of the variables.
    """

    def __init__(self, shape: Shape, **axes: Sequence[int]) -> None:
        self._shape, self._axes = shape, axes
        self._shared_out: Sequence[int] = ()

    @classmethod
    def flat(cls, shape: Shape, index: str) -> "Space":
        """`index` covers all the axes."""
        return cls(shape, **{index: range(len(shape))})

    @classmethod
    def matrix(cls, shape: Shape, split: int = -1) -> "Space":
        """`row` covers the axes before `split`, and `column` the rest."""
        axes = range(len(shape))
        return cls(shape, row=axes[:split], column=axes[split:])

    def shared_out(self, *indices: str) -> "Space":
        """The same, for a kernel whose groups take equal runs of these indices, outermost first."""
        space = copy.copy(self)
        space._shared_out = [at for index in indices for at in self._axes[index]]
        return space

    def grain(self, array: Array) -> int:
        """Into how many equal parts its storage falls, each touched by one such run alone."""
        if not (joined := runs(*self._along(array, self._shared_out))):
            return 1
        length, step = joined[-1]
        low, high = array.layout.span
        apart = low >= 0 and high - (length - 1) * step < step
        return length if apart and length * step == array.all_memory().size else 1

    def _along(self, array: Array, axes: Sequence[int]) -> tuple[list[int], list[int]]:
        steps = array.layout.broadcast(self._shape).strides
        return [self._shape[at] for at in axes], [steps[at] for at in axes]

    def _innermost(self, array: Array) -> tuple[int, int]:
        joined = runs(*self._along(array, list(self._axes.values())[-1]))
        return joined[0] if joined else (1, 0)

    def offset(self, array: Array) -> str:
        """Where in `array` the index variables point."""
        terms = [offset(name, *self._along(array, axes)) for name, axes in self._axes.items()]
        text = " + ".join(term for term in terms if term != "0") or "0"
        # Unsigned sums wrap, so a negative stride comes out right before it meets a pointer.
        return text if array.dense else f"(idx)({array.layout.offset} + {text})"

    def is_uniform(self, array: Array) -> bool:
        """Whether all the lanes of a vector see the same element."""
        return self._innermost(array)[1] == 0

    def lanes(self, arrays: Iterable[Array]) -> int:
        """The widest vector that is aligned, or uniform, in each of `arrays`."""
        return math.gcd(WIDEST, *map(self._aligned, arrays))

    def _aligned(self, array: Array) -> int:
        length, step = self._innermost(array)
        if step == 0 or (step == 1 and array.dense):
            return length
        if step != 1:
            return 1
        joined = [run for axes in self._axes.values() for run in runs(*self._along(array, axes))]
        joined.remove((length, step))
        return math.gcd(length, array.layout.offset, *(stride for _, stride in joined))
