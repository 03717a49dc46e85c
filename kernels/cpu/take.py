"""Kernels that move rows about: gathers, which convert on the way; scatters; and joins."""

import math
from collections.abc import Sequence

from mokosh.engine import Array
from mokosh.engine.cpu.ir import INDEX, Index, Kernel, Pointer, Value, Variable
from mokosh.engine.cpu.target import Target
from mokosh.engine.integers import ceil_div
from mokosh.engine.memory.storage import ALIGNMENT

from ..ir.expr import Formula, nodes
from ..ir.spans import Span
from .pointwise import Grid, cycles, vectors
from .summation import LONGEST_PLAIN_SUM, RUN, carry_stored, clear

AHEAD_BYTES = 12288  # rows lie anywhere in memory: ask for this much before it is needed


def _row(k: Kernel, indices: Array, at: Index, count: int) -> Value:
    """Which of `count` rows an index names: from the end if negative, and else the nearest."""
    index = k.pointer(indices).load(at).cast(INDEX)
    index = (index < 0).choose(index + count, index)
    return index.intrinsic("smax", 0).intrinsic("smin", count - 1)


def row_at(k: Kernel, source: Array, indices: Array, at: Index) -> Pointer:
    """Where the row begins that index number `at` names."""
    return k.pointer(source) + _row(k, indices, at, source.shape[0]) * math.prod(source.shape[1:])


def lanes_for(target: Target, formula: Formula) -> int:
    return min(target.lanes(node.dtype) for node in nodes(value for _, value in formula))


def take_kernel(target: Target, source: Array, indices: Array, formula: Formula) -> Kernel:
    """The rows of `source` at `indices`, as the core of `formula`."""
    count, width = indices.size, math.prod(source.shape[1:])
    values, lanes = [value for _, value in formula], lanes_for(target, formula)
    row_bytes = width * source.dtype.itemsize
    work = count * (20 + width / lanes * cycles(values) + row_bytes / 4)
    k = Kernel("take", (count, width), target, target.pieces(work, count))
    grid, line = Grid(k, formula, split=1), ALIGNMENT // source.dtype.itemsize
    ahead = min(16, ceil_div(AHEAD_BYTES, row_bytes))
    first, stop = k.share(count)
    for at in k.loop(first, stop):
        current = row_at(k, source, indices, at)
        coming = row_at(k, source, indices, k.least(at + ahead, stop - 1))
        for start, covered in k.tiles(width, max(line, lanes)):
            coming.prefetch(start)
            for offset, size in vectors(covered, lanes):
                grid.store(at, start + offset, size, current.load(start + offset, size))
    return k


def windows_kernel(
    target: Target, operands: Sequence[Array], place_bits: int, formula: Formula
) -> Kernel:
    """Each line of a window is put together pixel by pixel, and then goes through the formula."""
    source, rows, columns, indices = operands
    (count, height), width = rows.shape, columns.shape[1]
    channels, sample = math.prod(source.shape[3:]), math.prod(source.shape[1:])
    values, line = [value for _, value in formula], width * channels
    lanes, mask = min(target.lanes(node.dtype) for node in nodes(values)), (1 << place_bits) - 1
    work = count * height * (2 * width + line / lanes * cycles(values))
    k = Kernel("take_windows", formula[0][0].shape, target, target.pieces(work, count))
    grid, pixels = Grid(k, formula, split=1), k.scratch(height * line, source.dtype)
    for at in k.loop(*k.share(count)):
        image = k.pointer(source) + _row(k, indices, at, source.shape[0]) * sample
        for y in k.loop(0, height):
            row = k.pointer(rows).load(at * height + y).cast(INDEX)
            start = image + (row & mask) * (source.shape[2] * channels)
            for x in k.loop(0, width):
                column = k.pointer(columns).load(at * width + x).cast(INDEX)
                blank = (row & column) > mask
                for first, size in k.tiles(channels, 1 if channels < lanes else lanes):
                    pixel = start.load((column & mask) * channels + first, size if size > 1 else 0)
                    chosen = (blank.splat(size) if size > 1 else blank).choose(pixel.like(0), pixel)
                    pixels.store(y * line + x * channels + first, chosen)
        for first, size in k.tiles(height * line, lanes):
            grid.store(at, first, size, pixels.load(first, size))
    return k


def scatter_kernel(target: Target, values: Array, indices: Array, output: Array) -> Kernel:
    """Each piece owns some rows of the output, so the order of a sum is that of the indices."""
    count, width = output.shape[0], output.size // output.shape[0]
    lanes = target.lanes(output.dtype)
    work = (output.size + values.size) / lanes
    k = Kernel("scatter", (indices.size, count, width), target, target.pieces(work, count))
    first, stop = k.share(count)
    for row in k.loop(first, stop):
        for start, size in k.tiles(width, lanes):
            k.pointer(output).store(row * width + start, k.constant(0, output.dtype, size))
    long_sums = None
    if indices.size > LONGEST_PLAIN_SUM:
        long_sums = _RowSums(k, output, (first, stop), indices.size)
    for at in k.loop(0, indices.size):
        row = _row(k, indices, at, count)
        with k.when((row >= first) & (row < stop)):
            for start, size in k.tiles(width, lanes):
                to = k.pointer(output) + row * width + start
                to.store(0, to.load(0, size) + k.pointer(values).load(at * width + start, size))
            if long_sums:
                long_sums.count(row)
    if long_sums:
        long_sums.finish()
    return k


class _RowSums:
    """Carries each of a piece's `rows` of a scatter's output after every run of its own terms.

    A row gets a total only once it has had a run, so the totals are few beside the `terms`.
    """

    def __init__(self, k: Kernel, output: Array, rows: tuple[Index, Index], terms: int) -> None:
        self._k, self._output, self._rows = k, k.pointer(output), rows
        self._width, self._lanes = output.size // output.shape[0], k.target.lanes(output.dtype)
        most = ceil_div(output.shape[0], k.pieces)
        self._counts, self._slots = k.scratch(most, INDEX), k.scratch(most, INDEX)
        self._totals = k.scratch(min(most, terms // RUN) * self._width, output.dtype)
        self._used = Variable(k.constant(0))
        clear(k, self._counts, most)

    def _total(self, own: Index) -> Pointer:
        return self._totals + self._slots.load(own) * self._width

    def count(self, row: Value) -> None:
        k, own = self._k, row - self._rows[0]
        count = self._counts.load(own) + 1
        self._counts.store(own, count)
        with k.when((count % RUN).equals(0)):
            with k.when(count.equals(RUN)):
                self._slots.store(own, self._used.get())
                self._used.set(self._used.get() + 1)
                clear(k, self._total(own), self._width)
            total, run = self._total(own), self._output + row * self._width
            for at, lanes in k.tiles(self._width, self._lanes):
                carry_stored(total + at, run + at, lanes)

    def finish(self) -> None:
        k = self._k
        for row in k.loop(*self._rows):
            own = row - self._rows[0]
            with k.when(self._counts.load(own) >= RUN):
                total, run = self._total(own), self._output + row * self._width
                for at, lanes in k.tiles(self._width, self._lanes):
                    run.store(at, total.load(at, lanes) + run.load(at, lanes))


def join_kernel(target: Target, spans: Sequence[Span], axis: int, formula: Formula) -> Kernel:
    """`spans`, one after another along `axis`, as the core of `formula`."""
    shape, values = formula[0][0].shape, [value for _, value in formula]
    rows, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    lanes = min(target.lanes(node.dtype) for node in nodes(values))
    dtype = next(span.array.dtype for span in spans if span.array is not None)
    work = math.prod(shape) / lanes * cycles(values)
    k = Kernel("join", shape, target, target.pieces(work, rows))
    grid = Grid(k, formula, split=axis)
    for row in k.loop(*k.share(rows)):
        column = 0
        for array, first, length in spans:
            for start, size in k.tiles(length * inner, lanes):
                value = k.constant(0, dtype, size)
                if array is not None:
                    place = (row * array.shape[axis] + first) * inner + start
                    value = k.pointer(array).load(place, size)
                grid.store(row, column + start, size, value)
            column += length * inner
    return k
