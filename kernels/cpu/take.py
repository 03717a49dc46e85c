"""Gathers rows, converting and normalising them on the way."""

import math
from collections.abc import Sequence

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
        index = k.pointer(indices).load(at).cast(INDEX)
        image = (
            k.pointer(source) + k.least(index.intrinsic("smax", 0), source.shape[0] - 1) * sample
        )
        for y in k.loop(0, height):
            row = k.pointer(rows).load(at * height + y).cast(INDEX)
            start = image + (row & mask) * (source.shape[2] * channels)
            for x in k.loop(0, width):
                column = k.pointer(columns).load(at * width + x).cast(INDEX)
                blank = (row & column) > mask
                for first, size in k.tiles(channels, 1 if channels < lanes else lanes):
                    pixel = start.load((column & mask) * channels + first, size * (size > 1))
                    chosen = (blank.splat(size) if size > 1 else blank).choose(pixel.like(0), pixel)
                    pixels.store(y * line + x * channels + first, chosen)
        for first, size in k.tiles(height * line, lanes):
            grid.store(at, first, size, pixels.load(first, size))
    return k
