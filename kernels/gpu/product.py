"""The tiled matrix product, which also does convolution and both its gradients.

A group walks along the depth, with a tile of each operand in local memory for each step. Where
there is `cp.async`, the tiles go straight there, two or three steps ahead. Elsewhere the next
step's are fetched into registers while this one's are multiplied. Either way one barrier a step is
enough. The formula is applied to the sums while they are still in registers.
"""

import functools
import math
from collections.abc import Sequence

from mokosh.engine import Array
from mokosh.engine.gpu.source import GpuKernel, GpuTarget
from mokosh.engine.graph.recording import result
from mokosh.engine.integers import ceil_div

from ..ir.expr import Formula, core
from ..products.geometry import Product
from .bfloat16 import value_type
from .cost_model import Factor, Problem, Tile, best_tiles
from .operands import Address, Operand, strided
from .pointwise import Lanes, named, read, store, touched
from .reduce import join_parts, reduce_kernels
from .space import Space
from .tiles import PlainTiles, WarpTiles
from .warps import start_copy

TINY = 128  # elements: matrices up to this size leave most of a group idle
SECTOR = 16  # depths that neighbouring threads fetch: 64 bytes, with few bank conflicts after
THINNEST = 8  # a thinner product would fill little of a tensor core's 16 x 8 x 16


def matmul_operands(product: Product) -> tuple[Operand, Operand] | None:
    """None if it is better done as a reduction."""
    small = product.m * product.n <= TINY or min(product.m, product.n) == 1
    if value_type(product.a).kind != "f" or (product.stack and small):
        return None
    (left, right), (flip_a, flip_b) = product.lying(), product.flips
    a = strided(left, product.stack, transposed=flip_a)
    return a, strided(right, product.stack, transposed=not flip_b)


def matmul_kernels(target: GpuTarget, product: Product, formula: Formula) -> list[GpuKernel]:
    """Kernels for `product` as the core of `formula`."""
    if (operands := matmul_operands(product)) is None:
        return reduce_kernels(target, *product.as_reduction(), formula)
    return product_kernels("matmul", target, *operands, formula, product.stack_axes)


def suits_tensor_cores(a: Operand, b: Operand) -> bool:
    return value_type(a.array).itemsize == 4 and min(a.outer, b.outer, a.depth) >= THINNEST


def product_kernels(
    kind: str,
    target: GpuTarget,
    a: Operand,
    b: Operand,
    formula: Formula,
    stack: Sequence[int] = (),
) -> list[GpuKernel]:
    """Element (i, j) is the sum along the depth of a[i] * b[j].

    `stack` has those of the result's axes that number the matrices, if there are several.
    """
    lengths = [formula[0][0].shape[at] for at in stack]
    mixed, sizes = target.tensor_cores and suits_tensor_cores(a, b), (a.outer, b.outer, a.depth)
    first, second = (Factor(x.array.itemsize, x.along_depth, x.run, x.arithmetic) for x in (a, b))
    limits = target.threads, target.units, target.local_bytes, target.pipeline_bytes
    itemsize, matrices = value_type(a.array).itemsize, math.prod(lengths)
    problem = Problem(
        *sizes, itemsize, (first, second), mixed, *limits, matrices, mixed and target.tf32
    )

    def variant(tile: Tile) -> list[GpuKernel]:
        product = _Product(named(kind, (*lengths, *sizes)), a, b, tile, problem, formula, stack)
        product.write()
        if product.parts is None:
            return [product.kernel]
        return [product.kernel, *join_parts(target, "sum", [product.parts], formula)]

    return target.choose([functools.partial(variant, tile) for tile in best_tiles(problem)])


class _Product:
    def __init__(
        self,
        name: str,
        a: Operand,
        b: Operand,
        tile: Tile,
        problem: Problem,
        formula: Formula,
        stack: Sequence[int],
    ) -> None:
        self.operands, self.tile, self.dtype = (a, b), tile, value_type(a.array)
        self.splits = ceil_div(a.depth, tile.chunk)
        self.grid = ceil_div(a.outer, tile.rows), ceil_div(b.outer, tile.columns)
        shape = formula[0][0].shape
        self.stacked, matrices = bool(stack), math.prod(shape[at] for at in stack)
        groups = self.grid[0] * self.grid[1] * self.splits * matrices
        self.kernel = GpuKernel(name, tile.threads, groups, reach=max(a.outer, a.depth))
        self.inner: PlainTiles | WarpTiles
        if problem.tensor_cores:
            self.inner = WarpTiles(self.kernel, tile, problem, a, b)
        else:
            self.inner = PlainTiles(self.kernel, tile, problem, a, b)
        rows = [at for at in range(len(shape) - 1) if at not in stack]
        self.formula = formula
        self.space = Space(shape, matrix=stack, row=rows, column=[len(shape) - 1])
        self.parts: Array | None = None
        if self.splits > 1:
            self.parts = result((self.splits, math.prod(shape)), self.dtype)
            boxes = self.parts.alias((self.splits, *shape))
            self.formula = [(boxes, core(self.dtype))]
            stack, rows = [at + 1 for at in stack], [at + 1 for at in rows]
            self.space = Space(boxes.shape, split=[0], matrix=stack, row=rows, column=[len(shape)])

    def write(self) -> None:
        kernel, tile, (down, across) = self.kernel, self.tile, self.grid
        depth, split = self.operands[0].depth, f"group / {down * across}"
        if self.stacked:
            kernel.add(f"const idx matrix = {split} / {self.splits};")
            split += f" % {self.splits}"
        kernel.add(
            f"const idx left = group % {across} * {tile.columns};",
            f"const idx top = group / {across} % {down} * {tile.rows};",
            f"const idx split = {split if self.splits > 1 else 0};",
            f"const idx begin = split * {tile.chunk};",
            f"const idx end = begin + {tile.chunk} < {depth} ? begin + {tile.chunk} : {depth};",
        )
        self.inner.begin()
        if isinstance(self.inner, PlainTiles) and not tile.pipelined:
            self._walk_through_registers(self.inner)
        else:
            self._walk_asynchronously()
        self.inner.finish(self.space.lanes(touched(self.formula)), self._store)

    def _walk_asynchronously(self) -> None:
        """Every step commits a batch of copies, if only an empty one, so the count is fixed."""
        kernel, depth, stages = self.kernel, self.tile.depth, self.tile.stages
        with kernel.unrolled("stage", stages - 1):
            self._start_copies(f"begin + stage * {depth}", "stage")
        advance = f"at += {depth}, turn = turn == {stages - 1} ? 0 : turn + 1"
        with kernel.block(f"for (idx at = begin, turn = 0; at < end; {advance})"):
            # After the barrier this step's tiles are whole, and the last step's are free.
            kernel.add(f"wait_for_copies<{stages - 2}>();", "LOCAL_BARRIER;")
            ahead, freed = f"at + {(stages - 1) * depth}", f"(turn ? turn - 1 : {stages - 1})"
            self._start_copies(ahead, freed)
            self.inner.multiply()

    def _start_copies(self, start: str, turn: str) -> None:
        kernel = self.kernel
        with kernel.when(f"{start} < end"):
            for side, operand in enumerate(self.operands):
                with kernel.unrolled("n", self._turns(side)), kernel.when(self._place(side)):
                    offset, conditions = self._source(side, start)
                    present = " && ".join(filter(None, conditions))
                    to, source = (
                        self.inner.cell(side, "k", "i", turn),
                        kernel.pointer(operand.array),
                    )
                    nbytes = self._lanes(side) * operand.array.itemsize
                    start_copy(kernel, to, source, offset, nbytes, present)
        kernel.add("commit_copies();")

    def _walk_through_registers(self, inner: PlainTiles) -> None:
        kernel, tile, depth = self.kernel, self.tile, self.operands[0].depth
        for side, operand in enumerate(self.operands):
            count = self._turns(side) * operand.lanes
            kernel.add(f"{inner.kind} next{side}[{count}];")
        self._fetch("begin")
        with kernel.block(
            f"for (idx at = begin, turn = 0; at < end; at += {tile.depth}, turn ^= 1)"
        ):
            for side in (0, 1):
                self._put(inner, side)
            kernel.add("LOCAL_BARRIER;")
            if min(tile.chunk, depth) > tile.depth:
                with kernel.when(f"at + {tile.depth} < end"):
                    self._fetch(f"at + {tile.depth}")
            inner.multiply()

    def _extent(self, side: int) -> int:
        return self.tile.columns if side else self.tile.rows

    def _lanes(self, side: int) -> int:
        """The elements that a thread fetches at once."""
        operand = self.operands[side]
        transposes = isinstance(self.inner, PlainTiles) and operand.along_depth
        return 1 if transposes and self.tile.pipelined else operand.lanes

    def _vectors(self, side: int) -> int:
        return self._extent(side) * self.tile.depth // self._lanes(side)

    def _turns(self, side: int) -> int:
        return ceil_div(self._vectors(side), self.tile.threads)

    def _place(self, side: int) -> str:
        """Declare `i` and `k`, this thread's place in an operand's tile at its `n`-th turn.

        Returns the condition on which it has one.
        """
        operand, extent, threads = self.operands[side], self._extent(side), self.tile.threads
        lanes, sector = self._lanes(side), self.tile.depth
        if isinstance(self.inner, PlainTiles):
            sector = min(SECTOR, sector)

        def digit(unit: int, base: int) -> str:
            """Of lane + n * threads. All are powers of two, so the two parts never carry."""
            return f"(lane / {unit} % {base} + n * {threads} / {unit} % {base})"

        if operand.along_depth:
            near = sector // lanes
            i, far = digit(near, extent), digit(near * extent, self.tile.depth // sector)
            k = f"{digit(1, near)} * {lanes} + {far} * {sector}"
        else:
            i, k = f"{digit(1, extent // lanes)} * {lanes}", digit(extent // lanes, self.tile.depth)
        self.kernel.add(f"const idx i = {i}, k = {k};")
        return f"lane < {self._vectors(side)}" if self._vectors(side) < threads else ""

    def _source(self, side: int, start: str) -> Address:
        """Where in its operand this thread's place is, at the step that begins at `start`."""
        operand, tile = self.operands[side], self.tile
        self.kernel.add(f"const idx outer = {'left' if side else 'top'} + i, depth = {start} + k;")
        offset, inside = operand.address("outer", "depth")
        conditions = []
        if operand.outer % self._extent(side):
            conditions.append(f"outer < {operand.outer}")
        if operand.depth % tile.depth or (self.splits > 1 and tile.chunk % tile.depth):
            conditions.append("depth < end")
        return offset, [*conditions, *inside]

    def _fetch(self, start: str) -> None:
        kernel = self.kernel
        for side, operand in enumerate(self.operands):
            with kernel.unrolled("n", self._turns(side)):
                present, lanes = self._place(side), operand.lanes
                offset, conditions = self._source(side, start)
                cells = [f"next{side}[n * {lanes} + {lane}]" for lane in range(lanes)]
                kernel.add(f"{' = '.join(cells)} = 0;")
                with kernel.when(present, *conditions):
                    values = read(
                        kernel, f"{kernel.pointer(operand.array)} + ({offset})", self.dtype, lanes
                    )
                    kernel.add(*(f"{cell} = {x};" for cell, x in zip(cells, values, strict=True)))

    def _put(self, inner: PlainTiles, side: int) -> None:
        lanes = self.operands[side].lanes
        with self.kernel.unrolled("n", self._turns(side)), self.kernel.when(self._place(side)):
            inner.put(side, [f"next{side}[n * {lanes} + {lane}]" for lane in range(lanes)])

    def _store(self, row: str, column: str, sums: Lanes) -> None:
        kernel, tile, (a, b) = self.kernel, self.tile, self.operands
        with kernel.block():
            kernel.add(f"const idx row = top + {row}, column = left + {column};")
            conditions = []
            if a.outer % tile.rows:
                conditions.append(f"row < {a.outer}")
            if b.outer % tile.columns:
                conditions.append(f"column < {b.outer}")
            with kernel.when(*conditions):
                store(kernel, self.formula, self.space, len(sums), sums)
