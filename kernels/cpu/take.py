"""Gathers rows, converting and normalising them on the way."""

import math

from mokosh.engine import Array
from mokosh.engine.array import ALIGNMENT
from mokosh.engine.cpu.ir import INDEX, Index, Kernel, Pointer
from mokosh.engine.cpu.target import Target
from mokosh.engine.integers import ceil_div

from ..expr import Formula, nodes
from .pointwise import Grid, cycles, vectors

AHEAD_BYTES = 4096  # rows lie anywhere in memory: ask for this much before it is needed


def take_kernel(target: Target, source: Array, indices: Array, formula: Formula) -> Kernel:
    count, width = indices.size, math.prod(source.shape[1:])
    values = [value for _, value in formula]
    lanes = min(target.lanes(node.dtype) for node in nodes(values))
    row_bytes = width * source.dtype.itemsize
    work = count * (20 + width / lanes * cycles(values) + row_bytes / 4)
    k = Kernel("take", (count, width), target, target.pieces(work, count))
    grid, line = Grid(k, formula, split=1), ALIGNMENT // source.dtype.itemsize

    def row(at: Index) -> Pointer:
        index = k.pointer(indices).load(at).cast(INDEX)
        return k.pointer(source) + k.least(index.intrinsic("smax", 0), source.shape[0] - 1) * width

    ahead = min(16, ceil_div(AHEAD_BYTES, row_bytes))
    first, stop = k.share(count)
    for at in k.loop(first, stop):
        current, coming = row(at), row(k.least(at + ahead, stop - 1))
        for start, covered in k.tiles(width, max(line, lanes)):
            coming.prefetch(start)
            for offset, size in vectors(covered, lanes):
                grid.store(at, start + offset, size, current.load(start + offset, size))
    return k
