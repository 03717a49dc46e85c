"""The matrix product: tiles over packed panels of B, blocked for the caches and the threads."""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from mokosh.engine import Array
from mokosh.engine.cpu.ir import Index, Kernel, Pointer, Value
from mokosh.engine.cpu.target import Target
from mokosh.engine.graph.array import ALIGNMENT
from mokosh.engine.graph.recording import result
from mokosh.engine.integers import ceil_div, power_of_two, round_up
from mokosh.engine.memory.storage import Counting

from ..ir.expr import Formula, load, select
from ..ir.reduction import Reduction
from ..products.geometry import Product, transposed
from . import outer, pointwise
from .nest import nest_kernels, sum_partials
from .stack import grid_for, matrix_start, partial_offset
from .summation import LONGEST_PLAIN_PRODUCT, carry
from .tile import UNROLL, Tile, best_panel, best_rows, pack

DEEPEST = 1024  # a tile's rows of A, this long, still fit the first-level cache
LONG_CHUNK = 256  # is whole cache lines, so that no two threads share a line of A
LONGEST_STRETCH = 32  # steps: time enough for a row of the output to arrive
MOST_PIECES_A_THREAD = 16
PACKED_ROW_BYTES = 1536  # of depth: then a group has enough panels to repay packing a transposed A
MANY_TILES = 16  # of rows. A is then likely to be in no near cache, and so is the output.
FEW_STREAMING_ROWS, MOST_STREAMING_ROWS = 4, 48  # so few leave no time to fetch ahead in
SHALLOW = 16  # steps
WORTH_HALVING = 64, 128  # the least side and depth of a symmetric product that repay mirroring
STRIP_TILES = 8  # how many tiles' worth of a transposed A are packed at once


class TiledProduct:
    """C[m, n] = A[m, depth] B[depth, n], cut into pieces along any of the three, and the stack.

    A piece packs a group of B's panels, and passes all its rows of A over them. If the depth is
    cut, pieces leave partial sums, and a second kernel adds those and applies the formula.

    A piece takes its depth in chunks. If they come to a long sum, each chunk is summed apart and
    carried into the partial sums, and a second layer of those holds what is rounded away.

    A symmetric product skips the tiles under its diagonal, which the second kernel mirrors.
    """

    name = "matmul"
    terms = 1  # of the depth, in one step of a tile

    def __init__(self, target: Target, product: Product, formula: Formula) -> None:
        self.target, self.product, self.formula = target, product, formula
        self.a, self.b, self.matrices = product.a, product.b, product.matrices
        self.m, self.n, self.depth = product.m, product.n, product.depth
        self.a_strides, self.b_strides = product.a_strides, product.b_strides
        self.lanes = target.lanes(self.a.dtype)
        side, depth = WORTH_HALVING
        self.symmetric = product.symmetric and self.n >= side and self.depth >= depth
        # Over few steps, to add up a folded tile's lanes takes longer than folding has saved.
        if self.matrices > 1 and self.depth < SHALLOW:
            self.lanes = min(self.lanes, power_of_two(self.n))
        cycles, self.width = best_panel(target, self.m, self.n, self.lanes)
        if self.symmetric:  # narrow panels follow the diagonal closely
            self.width = min(self.width, self.lanes * max(2, self.n // (4 * self.lanes)))
        self.height = best_rows(target, self.m, self.width // self.lanes)[1]
        self.tiles, self.panels = ceil_div(self.m, self.height), ceil_div(self.n, self.width)
        self.work = cycles * self.depth / self.terms + self.m * self.n / 4  # of one matrix
        self._cut()
        self._block()

    def _cut(self) -> None:
        """Choose the cut whose largest piece is soonest done, counting what it must fetch."""
        matrices, total = self.matrices, self.work * self.matrices
        most = self.target.pieces(total, matrices * self.tiles * self.panels * self.depth)

        def cycles(cut: tuple[int, int, int, int]) -> float:
            m = min(self.m, ceil_div(self.tiles, cut[0]) * self.height)
            n = min(self.n, ceil_div(self.panels, cut[1]) * self.width)
            depth = ceil_div(self.depth, cut[2])
            fetched = m * depth + 2 * depth * n + (6 * m * n if cut[2] > 1 else 0)
            work = self.work * (m * n * depth) / (self.m * self.n * self.depth)
            if self.symmetric and cut[2] == 1 < cut[0] * cut[1]:
                work *= 1.5  # the pieces under the diagonal are idle
            return (work + fetched / 4) * ceil_div(matrices, cut[3])

        self.m_cuts, self.n_cuts, self.depth_cuts, self.stack_cuts = min(
            (
                (m, n, depth, stack)
                for stack in range(1, min(most, matrices) + 1)
                for m in range(1, min(most // stack, self.tiles) + 1)
                for n in range(1, min(most // (stack * m), self.panels) + 1)
                for depth in {1, min(most // (stack * m * n), ceil_div(self.depth, 16))}
            ),
            key=lambda cut: (cycles(cut), cut),
        )
        self.cuts = outer.Cuts(self.m_cuts, self.n_cuts, self.depth_cuts)
        if self.stack_cuts == most:
            self.stack_cuts = self.target.pieces(total, matrices, spare=4)

    def _block(self) -> None:
        size, target = self.a.dtype.itemsize, self.target
        rows, panels = ceil_div(self.m, self.m_cuts), ceil_div(self.panels, self.n_cuts)
        share = ceil_div(self.depth, self.depth_cuts)
        # Few rows use a panel too little to repay a copy, and few panels are compact as they lie.
        few = rows <= 2 * self.height
        compact = self.panels <= 2 and abs(self.b_strides[0]) <= 2 * self.width
        # But then each vector may straddle two cache lines, which low tiles wait for the most.
        straddles = target.isa == "avx512" and self.b_strides[0] % self.lanes
        if straddles and rows >= (7 if self.height <= 4 else MANY_TILES) * self.height:
            compact = False
        streamed = self._streamed_chunk(rows, panels)
        self.streams, self.fetches_b = streamed > 0, streamed > 0 and rows > FEW_STREAMING_ROWS
        self.packs_b = self.b_strides[1] != 1 or not (few or compact or self.streams)
        deepest = streamed or DEEPEST
        if self.product.flips[0] and not (few or self.streams or self.product.fixed_order):
            deepest = PACKED_ROW_BYTES // size
        self._chunks_of(ceil_div(share, ceil_div(share, deepest)))
        many_rows = rows >= MANY_TILES * self.height and self.a_strides[1] == 1
        panel_bytes = self.chunk * self.width * size
        in_order = many_rows and self.direct  # the output is then best written along its rows
        if panels * panel_bytes <= (target.l2_bytes // 2 if in_order else target.l1_bytes):
            self.group = panels
        elif rows * self.chunk * size <= target.l2_bytes // 2 and self.a_strides[1] == 1:
            self.group = 1  # A stays in the second-level cache, and one panel in the first
        else:
            self.group = max(1, target.l2_bytes // 2 // panel_bytes)
            self.group = ceil_div(panels, ceil_div(panels, self.group))
        self._cut_finer(ceil_div(panels, self.group))
        self.fetches_a = many_rows and self.group >= 3
        # A transposed A takes a cache line for each step, and long strides share cache sets.
        stride = abs(self.a_strides[1]) * size
        self.packs_a = stride >= 256 and self.group > 2 and (self.chunk > 128 or stride % 1024 == 0)

    def _streamed_chunk(self, rows: int, panels: int) -> int:
        """With few rows of A, a large B is best read along its own rows, this many at a time and
        as they lie. It is 0 if that is not so."""
        size, room = self.a.dtype.itemsize, self.target.l2_bytes
        large = self.depth * self.n * size > room and self.n * size >= 1024
        if not large or self.b_strides[1] != 1:
            return 0
        if rows > FEW_STREAMING_ROWS and 32 * panels * self.width * size <= room // 2:
            return 32 if rows <= MOST_STREAMING_ROWS else 0
        return 16 if rows <= MOST_STREAMING_ROWS // 2 else 0

    def _chunks_of(self, chunk: int) -> None:
        share = ceil_div(self.depth, self.depth_cuts)
        if chunk >= LONG_CHUNK:
            chunk = min(self.depth, round_up(chunk, ALIGNMENT // self.a.itemsize))
        self.chunk, self.chunks = chunk, ceil_div(self.depth, chunk)
        self.depth_cuts = min(self.depth_cuts, self.chunks)
        rounds = self.a.dtype.kind == "f"
        self.long = rounds and share > LONGEST_PLAIN_PRODUCT and self.chunks > self.depth_cuts
        self.direct = self.chunks == 1 and not self.symmetric  # with no partial sums

    def _cut_finer(self, groups: int) -> None:
        """Each group costs a pass over A in any case, so long work may as well be cut finer."""
        if self.target.threads > 1 and self.work > 2e6 * self.target.threads:
            self.n_cuts = min(self.panels, self.n_cuts * min(groups, MOST_PIECES_A_THREAD))

    def _reserve(self) -> None:
        packed_columns = self.group * self.width if self.packs_b else 0
        packed_rows = STRIP_TILES * self.height if self.packs_a else 0
        self.packed = self.k.scratch(packed_columns * self.chunk, self.a.dtype)
        self.strip = self.k.scratch(packed_rows * self.chunk, self.a.dtype)

    def kernels(self) -> list[Kernel]:
        product, each = self.product, self.m_cuts * self.n_cuts * self.depth_cuts
        shape = (*product.stack, self.m, self.n, self.depth)
        self.k = k = Kernel(self.name, shape, self.target, each * self.stack_cuts)
        products = math.prod(shape) * self.a.dtype.itemsize // self.terms
        k.multiply_adds = products // (8 if self.symmetric else 4)
        layers = 2 * self.depth_cuts if self.long else self.depth_cuts
        self.partials = result((layers, *product.shape), self.a.dtype)
        self.pitch = product.result_pitch
        self._reserve()

        piece, matrices = k.piece, k.share(self.matrices, pieces=1)
        if self.stack_cuts > 1:
            piece = k.piece % each if each > 1 else 0
            matrices = k.share(self.matrices, k.piece // each, self.stack_cuts)
        for matrix in k.loop(*matrices):
            self.matrix = matrix
            self._one_matrix(piece)
        if self.direct:
            return [k]
        return [k, *self._second_pass()]

    def _one_matrix(self, piece: Index) -> None:
        k = self.k
        self.grid = grid_for(k, self.formula, self.product, self.matrix)
        self.layer = piece // (self.m_cuts * self.n_cuts) if self.depth_cuts > 1 else 0
        tiles = k.share(self.tiles, piece // self.n_cuts % self.m_cuts, self.m_cuts)
        first, stop = k.share(self.panels, piece % self.n_cuts, self.n_cuts)
        chunks = k.share(self.chunks, self.layer, self.depth_cuts)
        for chunk in k.loop(*chunks):
            start = chunk * self.chunk
            depth = (
                k.least(self.chunk, self.depth - start) if self.depth % self.chunk else self.chunk
            )
            self.resumes = k.index(chunk) > chunks[0]
            for panel in k.loop(first, stop, self.group):
                self._multiply(tiles, (panel, k.least(panel + self.group, stop)), start, depth)

    def _second_pass(self) -> list[Kernel]:
        partials = self.partials
        if not self.symmetric:
            return sum_partials("matmul_sum", self.target, partials, self.formula)
        places = Array.zeros(self.n, np.int32)
        places.storage = Counting(places.nbytes)  # a table would be an input that no plan knows of
        upper = load(places.alias((self.n, 1))) <= places
        reduction = Reduction("sum", [select(upper, partials, transposed(partials))], (0,))
        return nest_kernels("matmul_mirror", self.target, partials.shape, self.formula, reduction)

    def _a_at(self, step: Index) -> Pointer:
        """Where the present matrix's A has this step of the depth."""
        return matrix_start(self.k, self.product, self.a, self.matrix) + step * self.a_strides[1]

    def _b_at(self, step: Index) -> Pointer:
        return matrix_start(self.k, self.product, self.b, self.matrix) + step * self.b_strides[0]

    def _panel(self, column: Index, start: Index, first: Index) -> tuple[Pointer, int, bool]:
        """The panel at `column` in the chunk at `start`, its pitch, and whether it is packed.
        `first` is the number of its group's first panel."""
        if self.packs_b:
            return self.packed + (column - first * self.width) * self.chunk, self.width, True
        return self._b_at(start) + column, self.b_strides[0], False

    def _b_ahead(self) -> int:
        """How far on the part of B lies that is to be fetched meanwhile: here, the next chunk."""
        return self.chunk * self.b_strides[0]

    def _multiply(
        self, tiles: tuple[Index, Index], panels: tuple[Index, Index], start: Index, depth: Index
    ) -> None:
        k, (a_row, a_step) = self.k, self.a_strides
        a = self._a_at(start)

        def sweep(rows: Pointer, step: int, row: Index, height: int) -> None:
            offsets = [r * a_row for r in range(height)]
            for column, width in k.tiles(self.n, self.width, panels):
                with k.when(k.index(row) < column + width) if self.symmetric else nullcontext():
                    tile = self._begin(row, column, height, width)
                    number = column // self.width - panels[0]
                    panel, pitch, packed = self._panel(column, start, panels[0])
                    for first, count in self._stretches(row, column, height, width, depth):
                        left, right = rows + first * step, panel + first * pitch
                        ahead = self._rows_ahead(row, start + first, height, number)
                        if self.fetches_b:
                            ahead += self._lines_ahead(right, pitch, row, width)
                        tile.accumulate(
                            left, offsets, step, right, pitch, count, packed=packed, ahead=ahead
                        )
                    self._finish(tile, row, column, height, width)

        if self.symmetric:
            last = (panels[1] * self.width + (self.height - 1)) // self.height
            tiles = tiles[0], k.least(tiles[1], last)
        if self.packs_b:
            b = self._b_at(start)
            self._pack(self.packed, b, self.b_strides, self.n, self.width, panels, depth)
        if not self.packs_a:
            for row, height in k.tiles(self.m, self.height, tiles):
                self._before_rows(row, height, start, panels[0])
                sweep(a + row * a_row, a_step, row, height)
            return
        for first in k.loop(*tiles, STRIP_TILES):
            strip = (first, k.least(first + STRIP_TILES, tiles[1]))
            self._pack(self.strip, a, (a_step, 1), self.m, self.height, strip, depth)
            for row, height in k.tiles(self.m, self.height, strip):
                sweep(
                    self.strip + (row - first * self.height) * self.chunk, self.height, row, height
                )

    def _before_rows(self, row: Index, height: int, start: Index, panel: Index) -> None:
        """Called before a chunk of these rows of A passes over the group that begins at `panel`."""

    def _rows_ahead(
        self, row: Index, step: Index, height: int, panel: Index
    ) -> list[tuple[Pointer, int]]:
        """Which rows of the next tile to fetch meanwhile. The panels of a group share them out."""
        if not self.fetches_a:
            return []
        rows = [row + height + (panel + r) % height for r in range(0, height, self.group)]
        return [(self._a_at(step) + at * self.a_strides[0], 1) for at in rows]

    def _lines_ahead(
        self, panel: Pointer, pitch: int, row: Index, width: int
    ) -> list[tuple[Pointer, int]]:
        """Which lines of B to fetch meanwhile. The tiles share them out."""
        line, coming = ALIGNMENT // self.a.dtype.itemsize, panel + self._b_ahead()
        lines = ceil_div(width, line)
        each = ceil_div(UNROLL * lines, ceil_div(self.tiles, self.m_cuts))
        own = [(row // self.height * each + i) % (UNROLL * lines) for i in range(each)]
        return [(coming + (j // lines * pitch + j % lines * line), pitch) for j in own]

    def _pack(
        self,
        to: Pointer,
        source: Pointer,
        strides: tuple[int, int],
        total: int,
        width: int,
        span: tuple[Index, Index],
        depth: Index,
    ) -> None:
        """Pack panels `width` wide, reading along the source's rows whichever way they run."""
        k = self.k
        by_row = strides[1] == 1 and self.group > 1
        for row in k.loop(0, depth if by_row else 1):
            for at, covered in k.tiles(total, width, span):
                panel = to + (at - span[0] * width) * self.chunk + row * width
                origin = source + at * strides[1] + row * strides[0]
                pack(k, panel, width, origin, strides, 1 if by_row else depth, covered)

    def _partial(self, row: Index, column: Index) -> Pointer:
        start = self.k.pointer(self.partials)
        if not self.product.stack:
            return start + (self.layer * self.m + row) * self.n + column
        return start + partial_offset(self.product, self.layer, self.matrix, row, column)

    def _begin(self, row: Index, column: Index, height: int, width: int) -> Tile:
        if self.chunks == self.depth_cuts or self.long:
            return Tile(self.k, self.a.dtype, height, width, self.chunk, lanes=self.lanes)
        sums = self._partial(row, column)

        def resume(r: int, at: int, size: int) -> Value:
            return self.resumes.choose(sums.load(r * self.pitch + at, size), 0)

        return Tile(self.k, self.a.dtype, height, width, self.chunk, resume, lanes=self.lanes)

    def _stretches(
        self, row: Index, column: Index, height: int, width: int, depth: Index
    ) -> Iterator[tuple[Index, Index]]:
        """Parts of a tile's depth. Before each, one row of a large output is asked for: to ask
        for all at once would stall the tile's own loads."""
        size, length, steps = self.a.dtype.itemsize, 0, ceil_div(self.depth, self.terms)
        if self.direct and self.m * self.n * size > self.target.l2_bytes // 4:
            length = min(steps // height // UNROLL * UNROLL, LONGEST_STRETCH)
            if length <= UNROLL:
                length = 0
            for r in self.k.loop(0, height) if length else range(height):
                for at in range(0, width, ALIGNMENT // size):
                    self.grid.prefetch(row + r, column + at)
                if length:
                    yield r * length, length
        if not length or height * length < steps:
            yield height * length, depth - height * length

    def _finish(self, tile: Tile, row: Index, column: Index, height: int, width: int) -> None:
        long = pointwise.cycles([value for _, value in self.formula]) >= pointwise.LONG_FORMULA
        if (
            long
            and self.direct
            and isinstance(self.grid, pointwise.Grid)
            and not width % self.lanes
        ):
            # Written out for each of the tile's sums, it would spill them, and be slow to compile.
            cores = self.k.scratch(height * width, self.a.dtype)
            for r, at, _, value in tile.results():
                cores.store(r * width + at, value)
            self.grid.store_rows(cores, row, column, height, width)
            return
        for r, at, size, value in tile.results():
            if self.direct:
                self.grid.store(row + r, column + at, size, value)
            elif self.long:
                self._carry(self._partial(row, column) + (r * self.pitch + at), value)
            else:
                self._partial(row, column).store(r * self.pitch + at, value)

    def _carry(self, total: Pointer, chunk: Value) -> None:
        lost = total + self.depth_cuts * self.matrices * self.m * self.n
        total.store(0, self.resumes.choose(total.load(0, chunk.lanes), 0))
        lost.store(0, carry(total, chunk + self.resumes.choose(lost.load(0, chunk.lanes), 0)))
