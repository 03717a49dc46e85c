"""A batch's gather inside the product that first reads it.

Rows of a data set lie anywhere in memory, and a gather alone only waits for them. Here each tile's
rows are fetched during the tile before, and are then in the cache of the core that multiplies them.
"""

from collections.abc import Hashable, Sequence

from mokosh.engine import Array
from mokosh.engine.cpu.ir import Index, Kernel, Pointer
from mokosh.engine.cpu.target import Target
from mokosh.engine.graph.recording import Op, storages

from ..cpu.matmul import best_form
from ..cpu.pointwise import Grid
from ..cpu.take import lanes_for, row_at
from ..cpu.tiled import TiledProduct
from ..ir.signature import Signature
from ..ops.matmul import MatMul
from ..ops.shapes import Take

LEAST_ROW_BYTES = 256  # a gather of shorter rows fetches far enough ahead by itself
FARTHEST = 16  # ops, from the gather to the product


def with_gathers(ops: Sequence[Op]) -> list[Op]:
    """`ops`, with each gather of pinned data moved into its first reader, if that is a product."""
    steps: list[Op | None] = list(ops)
    for at, take in enumerate(ops):
        if type(take) is not Take or not take.operands[0].storage.pinned:
            continue
        reads, writes = storages(take.reads), storages(take.writes)
        for later, op in enumerate(steps[at + 1 : at + 1 + FARTHEST], at + 1):
            assert op is not None
            if storages(op.writes) & (reads | writes):
                break
            if storages(op.reads) & writes:
                if type(op) is MatMul and _multiplies_rows(take, op):
                    steps[at], steps[later] = None, GatherAndMultiply(take, op)
                break
    return [op for op in steps if op is not None]


def _multiplies_rows(take: Take, product: MatMul) -> bool:
    """Whether the gathered rows are its A, each whole, and it reads them in no other way."""
    a, (source, indices) = product.operands[0], take.operands
    if indices.ndim != 1 or source.nbytes // source.shape[0] < LEAST_ROW_BYTES:
        return False
    uses = [array for array in product.reads if array.storage in storages(take.writes)]
    whole = a.dense and a.shape == (indices.size, source.size // source.shape[0])
    return whole and not product.flips[0] and len(uses) == 1 and uses[0] is a


class GatherAndMultiply(Op):
    """It is made when a plan is lowered for the CPU, and has no other form."""

    takes_views = True

    def __init__(self, take: Take, product: MatMul) -> None:
        self._take, self._product, self.owner = take, product, product.owner
        self.reads, self.writes = [*take.reads, *product.reads], [*take.writes, *product.writes]

    def signature(self) -> tuple[Hashable, Sequence[Array]] | None:
        first, second = self._take.signature(), self._product.signature()
        if first is None or second is None:
            return None
        both = Signature()
        return (first[0], second[0], both.of([*first[1], *second[1]])), both.arrays

    def cpu(self, target: Target) -> list[Kernel]:
        product, formula = self._product.geometry(), self._product.formula
        form = best_form(target, product, formula)
        if not isinstance(form, TiledProduct):
            return [*self._take.cpu(target), *form]
        if form.n_cuts > 1 or form.streams:  # several threads need a row, or B is the burden
            return [*self._take.cpu(target), *form.kernels()]
        fused = _GatheringProduct(target, product, formula)
        fused.take = self._take
        return fused.kernels()


class _GatheringProduct(TiledProduct):
    name = "take_matmul"
    take: Take

    def _source(self, row: Index) -> Pointer:
        source, indices = self.take.operands
        return row_at(self.k, source, indices, row)

    def _before_rows(self, row: Index, height: int, start: Index, panel: Index) -> None:
        with self.k.when(self.k.index(panel).equals(0)):
            self._gather(row, height, start)

    def _gather(self, row: Index, height: int, start: Index) -> None:
        k, number = self.k, start // self.chunk
        grid, lanes = Grid(k, self.take.formula, split=1), lanes_for(self.target, self.take.formula)
        for _, length in k.tiles(self.depth, self.chunk, (number, number + 1)):
            for at in k.loop(row, row + height):
                source = self._source(at) + start
                for column, size in k.tiles(length, lanes):
                    grid.store(at, start + column, size, source.load(column, size))

    def _rows_ahead(
        self, row: Index, step: Index, height: int, panel: Index
    ) -> list[tuple[Pointer, int]]:
        own = range(0, self.height, self.group)
        rows = [self.k.least(row + height + (panel + r) % self.height, self.m - 1) for r in own]
        return [(self._source(at) + step, 1) for at in rows]
