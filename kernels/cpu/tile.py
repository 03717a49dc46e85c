"""The register tile: the one inner loop behind matrix products and convolutions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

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
    """`rows` by `width` sums, kept in registers. `start(row, column, lanes)` loads them.

    A tile of half a vector or less works on pairs: its odd lanes take every second step, or every
    second row, whichever of the two lie side by side in A.
    """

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
        self._narrow = start is None and 2 * width <= self._lanes
        self._paired: Literal["steps", "rows"] | None = None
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
        # With few channels, rows meet the same elements. To keep those, LLVM would spill the sums.
        places = {offset + i * a_step for offset in a_rows for i in range(UNROLL)}
        overlap = len(places) < UNROLL * len(a_rows)
        if self._narrow and a_step == 1:
            self._paired = "steps"
        elif self._narrow and [x + 1 for x in a_rows[::2]] == list(a_rows[1::2]):
            self._paired = "rows"

        def steps(first: Index, count: int) -> None:
            left, right = a + first * a_step, b + first * b_step
            if self._paired:
                self._add_pairs(left, a_rows, a_step, right, b_step, count)
                return
            for i in range(count):
                row = [
                    right.load(i * b_step + at, self._lanes if packed else size).resize(self._lanes)
                    for at, size in self._vectors
                ]
                for offset, sums in zip(a_rows, self._sums, strict=True):
                    factor = left.load(offset + i * a_step, afresh=overlap).splat(self._lanes)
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

    def _add_pairs(
        self, a: Pointer, a_rows: Sequence[int], a_step: int, b: Pointer, b_step: int, count: int
    ) -> None:
        half, sums = self._lanes // 2, [total for (total,) in self._sums]
        rows = [b.load(i * b_step, self._vectors[0][1]).resize(half) for i in range(count)]
        weave = [lane // 2 + lane % 2 * half for lane in range(self._lanes)]

        def add(total: Variable, offset: int, size: int, values: Value) -> None:
            pair = a.load(offset, size).resize(2).shuffle([0, 1] * half)
            total.set(pair.multiply_add(values, total.get()))

        if self._paired == "steps":
            for i in range(0, count, 2):
                values = rows[i].shuffle(weave, *rows[i + 1 : i + 2])
                for total, offset in zip(sums, a_rows, strict=True):
                    add(total, offset + i, min(2, count - i), values)
            return
        for i, row in enumerate(rows):  # odd steps have sums of their own, so that none waits
            values = row.shuffle(weave, row)
            for total, offset in zip(sums[i % 2 :: 2], a_rows[::2], strict=True):
                add(total, offset + i * a_step, 2, values)

    def results(self) -> Iterator[tuple[int, int, int, Value]]:
        """Each vector's row, first column, lane count and value."""
        if self._paired:
            size, totals = self._vectors[0][1], [total.get() for (total,) in self._sums]
            lanes = [range(0, 2 * size, 2), range(1, 2 * size, 2)]
            for row, total in enumerate(totals):
                if self._paired == "steps":
                    yield row, 0, size, total.shuffle(lanes[0]) + total.shuffle(lanes[1])
                else:
                    yield row, 0, size, (total + totals[row ^ 1]).shuffle(lanes[row % 2])
            return
        for row, sums in enumerate(self._sums):
            for (at, size), variable in zip(self._vectors, sums, strict=True):
                yield row, at, size, variable.get().resize(size)

    def add_to(self, sums: Pointer, pitch: int) -> None:
        for row, at, lanes, value in self.results():
            sums.store(row * pitch + at, sums.load(row * pitch + at, lanes) + value)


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
