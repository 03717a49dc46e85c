"""The register tile: the one inner loop behind matrix products and convolutions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mokosh.engine.cpu.ir import Index, Kernel, Pointer, Value, Variable
from mokosh.engine.cpu.target import Target
from mokosh.engine.integers import ceil_div

from .pointwise import vectors

UNROLL = 4
MOST_ROWS = 12


def _cycles(rows: int, count: int) -> float:
    """One step of a tile of `rows` by `count` vectors, on a core with two multiply-add units and
    two loads a cycle. Each sum waits four cycles for the one before; loads at the limit stall."""
    fetching = 0.03 * rows + 0.12 * count  # a vector of B often comes from the second cache
    return max(rows * count / 2, 0.6 * (rows + count), 4) + fetching


def _cover(length: int, size: int) -> list[int]:
    return [size] * (length // size) + [length % size] * (length % size > 0)


def best_rows(target: Target, rows: int, count: int) -> tuple[float, int]:
    """The cycles a step, and the tile height, that cover `rows` best at `count` vectors wide."""
    # A tile also holds one row of B and one broadcast element of A.
    most = min(MOST_ROWS, rows, (target.registers - count - 1) // count)
    cost, height = min(
        (rows // size * _cycles(size, count) + (rows % size and _cycles(rows % size, count)), -size)
        for size in range(1, most + 1)
    )
    return cost, -height


def best_panel(target: Target, rows: int, columns: int, lanes: int) -> tuple[float, int]:
    """The cycles a step, and the panel width, that cover `rows` by `columns` best, when each
    panel may have its own tile height."""
    total = ceil_div(columns, lanes)
    cost, count = min(
        (sum(best_rows(target, rows, part)[0] for part in _cover(total, count)), count)
        for count in range(1, min(total, 4 if rows > 2 else 6) + 1)
    )
    return cost, count * lanes


class Tile:
    """`rows` by `width` sums, kept in registers. `start(row, column, lanes)` loads them."""

    def __init__(
        self,
        kernel: Kernel,
        dtype: np.dtype[Any],
        rows: int,
        width: int,
        start: Callable[[int, int, int], Value] | None = None,
    ) -> None:
        self._k, self._lanes = kernel, kernel.target.lanes(dtype)
        self._vectors = list(vectors(width, self._lanes))
        zero = kernel.constant(0, dtype, self._lanes)
        self._sums = [
            [Variable(start(row, *v).resize(self._lanes) if start else zero) for v in self._vectors]
            for row in range(rows)
        ]

    def accumulate(
        self,
        a: Pointer,
        a_rows: Sequence[int],
        a_step: int,
        b: Pointer,
        b_step: int,
        depth: Index,
        *,
        packed: bool = True,
    ) -> None:
        """Add, for each i below `depth`, a[a_rows[r] + i * a_step] times the row at b[i * b_step].

        The rows of a `packed` B are padded to whole vectors, with values that do not matter.
        """

        def steps(first: Index, count: int) -> None:
            left, right = a + first * a_step, b + first * b_step
            for i in range(count):
                row = [
                    right.load(i * b_step + at, self._lanes if packed else size).resize(self._lanes)
                    for at, size in self._vectors
                ]
                for offset, sums in zip(a_rows, self._sums, strict=True):
                    factor = left.load(offset + i * a_step).splat(self._lanes)
                    for total, value in zip(sums, row, strict=True):
                        total.set(factor.multiply_add(value, total.get()))

        if isinstance(depth, int):
            for first, count in self._k.tiles(depth, UNROLL):
                steps(first, count)
            return
        whole = depth - depth % UNROLL
        for first in self._k.loop(0, whole, UNROLL):
            steps(first, UNROLL)
        for first in self._k.loop(whole, depth):
            steps(first, 1)

    def results(self) -> Iterator[tuple[int, int, int, Value]]:
        """Each vector's row, first column, lane count and value."""
        for row, sums in enumerate(self._sums):
            for (at, size), total in zip(self._vectors, sums, strict=True):
                yield row, at, size, total.get().resize(size)


def pack(
    k: Kernel,
    panel: Pointer,
    pitch: int,
    source: Pointer,
    strides: tuple[int, int],
    depth: Index,
    width: int,
) -> None:
    """Copy `depth` by `width` elements into rows `pitch` apart. One of the source's two strides,
    along the depth or along the width, is 1."""
    down, across = strides
    if across == 1:
        lanes = k.target.lanes(source.dtype)
        for row in k.loop(0, depth):
            for at, size in vectors(width, lanes):
                panel.store(row * pitch + at, source.load(row * down + at, size))
        return
    whole = depth - depth % 4
    for start, count in k.tiles(width, 4):
        to, origin = panel + start, source + start * across
        for row in k.loop(0, whole, 4):
            block = [origin.load(row + min(i, count - 1) * across, 4) for i in range(4)]
            for i, line in enumerate(_transposed(block)):
                to.store((row + i) * pitch, line.resize(count))
        for row in k.loop(whole, depth):
            for i in range(count):
                to.store(row * pitch + i, origin.load(row + i * across))


def _transposed(block: Sequence[Value]) -> Sequence[Value]:
    for _ in range(2):
        block = [
            block[i].shuffle(order, block[i + 2])
            for i in range(2)
            for order in ([0, 4, 1, 5], [2, 6, 3, 7])
        ]
    return block
