"""Weights, cut into panels as wide as the register tile."""

from collections.abc import Iterator

from mokosh.engine import Array
from mokosh.engine.cpu.bfloat16 import PAIR
from mokosh.engine.cpu.ir import Index, Kernel
from mokosh.engine.cpu.target import Target
from mokosh.engine.graph.recording import result
from mokosh.engine.integers import ceil_div, round_up

from .pairs import pack_pairs
from .tile import best_panel, best_rows, pack


def panels(k: Kernel, like: Array, rows: int, columns: int) -> Iterator[tuple[Index, int, int]]:
    """Each panel's first column, its width, and the tile height that suits it."""
    lanes = k.target.lanes(like.dtype)
    for column, width in k.tiles(columns, best_panel(k.target, rows, columns, lanes)[1]):
        yield column, width, best_rows(k.target, rows, ceil_div(width, lanes))[1]


def whole_vectors(target: Target, like: Array, count: int) -> int:
    """`count` elements of the type of `like`, rounded up to whole vectors."""
    return round_up(count, target.lanes(like.dtype))


def pack_matrix(target: Target, matrix: Array, packed: Array) -> Kernel:
    """Copy (depth, columns) into panels (count, steps, width), of pairs if that is their type."""
    (depth, columns), (count, steps, width) = matrix.shape, packed.shape
    copy, (down, across) = pack_pairs if packed.dtype == PAIR else pack, matrix.layout.strides
    k = Kernel("pack", matrix.shape, target, target.pieces(matrix.size / 2, count))
    k.prepares = packed
    for column, covered in k.tiles(columns, width, k.share(count)):
        panel = k.pointer(packed) + column * steps
        if covered < width:  # lanes that nothing stores must still be quick to multiply
            for step in k.loop(0, steps):
                for at in k.loop(covered, width):
                    panel.store(step * width + at, k.constant(0, panel.dtype))
        copy(k, panel, width, k.pointer(matrix) + column * across, (down, across), depth, covered)
    return k


def packed_panels(
    target: Target,
    weights: Array,
    rows: int,
    shape: tuple[int, int, int],
    strides: tuple[int, int],
    *,
    paired: bool = False,
) -> tuple[Kernel, Array]:
    """Pack `shape` = (matrices, depth, columns) into the panels that `panels` gives.

    If they are `paired`, they hold pairs of bfloat16, and are half as deep.
    """
    matrices, depth, columns = shape
    steps, dtype = (ceil_div(depth, 2), PAIR) if paired else (depth, weights.dtype)
    packed = result((matrices, whole_vectors(target, weights, columns) * steps), dtype)
    copy = pack_pairs if paired else pack
    k = Kernel("pack", shape, target, target.pieces(weights.size / 2, matrices))
    k.prepares = packed
    for matrix in k.loop(*k.share(matrices)):
        for column, width, _ in panels(k, weights, rows, columns):
            panel = k.pointer(packed) + matrix * packed.shape[1] + column * steps
            source = k.pointer(weights) + matrix * (depth * columns) + column * strides[1]
            copy(k, panel, whole_vectors(target, weights, width), source, strides, depth, width)
    return k, packed
