"""Products in a loop on the CPU, whose weights are packed into panels once, before it."""

from collections.abc import Collection, Sequence

from mokosh.engine import Array
from mokosh.engine.cpu.bfloat16 import PAIR
from mokosh.engine.cpu.ir import Index, Kernel
from mokosh.engine.cpu.target import Target
from mokosh.engine.graph.array import ALIGNMENT
from mokosh.engine.graph.recording import Op, result
from mokosh.engine.integers import ceil_div
from mokosh.engine.memory.storage import Storage

from ..cpu.pairs import is_mixed, pair_neighbours
from ..cpu.panels import pack_matrix
from ..cpu.pointwise import Grid
from ..cpu.tile import Tile, best_panel, best_rows
from ..ir.formula import FormulaOp
from ..ops.matmul import MatMul
from .lifting import is_product

LEAST_PAIRED = 32  # rows and columns of weights that gain by mixed precision


class Pack(Op):
    """Copies a matrix (depth, columns) into `panels`, (count, steps, width).

    If they are `paired`, each step has two rows in bfloat16.
    """

    takes_views = True

    def __init__(self, weights: Array, width: int, *, paired: bool) -> None:
        depth, columns = weights.shape
        steps, dtype = (ceil_div(depth, 2), PAIR) if paired else (depth, weights.dtype)
        self.panels = result((ceil_div(columns, width), steps, width), dtype)
        self.reads, self.writes = [weights], [self.panels]

    def cpu(self, target: Target) -> list[Kernel]:
        return [pack_matrix(target, self.reads[0], self.panels)]


class PackedProduct(FormulaOp):
    """A matrix with contiguous rows, times panels. It is made for the CPU, and has no other form.

    Attributes:
        soon: Dense arrays that later kernels will touch, each with a distance in elements from
            where it lies now. They are fetched while the arithmetic leaves memory idle.
    """

    takes_views = True
    soon: Sequence[tuple[Array, int]] = ()

    def __init__(self, product: MatMul, panels: Array) -> None:
        self.operands, self.shape = [product.operands[0], panels], product.shape
        self.owner = product.owner
        self._set(product.formula)

    def cpu(self, target: Target) -> list[Kernel]:
        (a, panels), (rows, columns) = self.operands, self.shape
        count, depth, width = panels.shape
        cycles, height = best_rows(target, rows, width // target.lanes(a.dtype))
        tiles, pitch = ceil_div(rows, height), a.layout.strides[0]
        pieces = target.pieces(cycles * depth * count, count * tiles)
        column_cuts = min(pieces, count)
        row_cuts = pieces // column_cuts
        name = "packed_matmul_bf16" if panels.dtype == PAIR else "packed_matmul"
        k = Kernel(name, (rows, columns, a.shape[1]), target, column_cuts * row_cuts)
        k.multiply_adds = rows * columns * depth * a.itemsize // 4
        grid = Grid(k, self.formula)
        own_panels = k.share(count, k.piece % column_cuts, column_cuts)
        own_tiles = k.share(tiles, k.piece // column_cuts, row_cuts)
        source = k.pointer(a)
        if panels.dtype == PAIR:
            pairs = k.scratch(rows * depth, PAIR)
            for row in k.loop(own_tiles[0] * height, k.least(own_tiles[1] * height, rows)):
                pair_neighbours(k, pairs + row * depth, source + row * pitch, a.shape[1])
            source, pitch = pairs, depth
        for column, covered in k.tiles(columns, width, own_panels):
            for row, size in k.tiles(rows, height, own_tiles):
                self._fetch(k, column // width * tiles + row // height, count * tiles)
                tile = Tile(k, a.dtype, size, covered, depth)
                left, right = source + row * pitch, k.pointer(panels) + column * depth
                tile.accumulate(left, [r * pitch for r in range(size)], 1, right, width, depth)
                for r, at, lanes, value in tile.results():
                    grid.store(row + r, column + at, lanes, value)
        return [k]

    def _fetch(self, k: Kernel, turn: Index, turns: int) -> None:
        for array, distance in self.soon:
            line = ALIGNMENT // array.itemsize
            each = ceil_div(array.size, line * turns) * line
            start = k.pointer(array) + (turn * each + distance)
            for at in k.loop(0, each, line):
                start.prefetch(at)


def by_weights(op: Op, varying: Collection[Storage], target: Target) -> bool:
    """Whether it is a product that panels suit, by a matrix that is the same at every step."""
    if not (isinstance(op, MatMul) and is_product(op) and len(op.shape) == 2):
        return False
    a, b = op.operands
    fills = b.shape[1] >= target.lanes(b.dtype) and b.shape[0] > 1
    return b.storage not in varying and a.layout.strides[1] == 1 and a.dtype.kind == "f" and fills


def with_panels(
    body: Sequence[Op], varying: Collection[Storage], target: Target, rows: int | None = None
) -> tuple[list[Op], list[Op]]:
    """The ops that pack, and the body that reads their panels, for products of so many `rows`."""
    packs: list[Op] = []
    steps = list(body)
    for at, op in enumerate(body):
        if isinstance(op, MatMul) and by_weights(op, varying, target):
            weights = op.operands[1]
            lanes = target.lanes(weights.dtype)
            width = best_panel(target, rows or op.shape[0], op.shape[1], lanes)[1]
            paired = is_mixed(target, weights) and min(weights.shape) >= LEAST_PAIRED
            packs.append(packing := Pack(weights, width, paired=paired))
            packing.owner, steps[at] = op.owner, PackedProduct(op, packing.panels)
    return packs, steps
