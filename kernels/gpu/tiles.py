"""The inner tiles of a product: in plain registers, and on CUDA's tensor cores.

Each lays out the operands' tiles in local memory, multiplies them, and hands over its sums. Its
lines see `turn`, the stage of local memory in use, and in `put` a place: `i` outer, `k` in depth.
"""

from collections.abc import Callable

from mokosh.engine.gpu.source import GpuKernel, c_type
from mokosh.engine.integers import ceil_div

from .cost_model import Problem, Tile
from .operands import Operand
from .pointwise import Lanes, read, write
from .warps import Matrix, local_pool, multiply_blocks, row_pieces

Store = Callable[[str, str, Lanes], None]
"""Takes a row and a column within the group's tile, and the sums that begin there."""


class PlainTiles:
    """Both tiles lie depth by outer. A thread's rows and columns come in fours, spread over the
    tile, so that neighbouring threads read neighbouring vectors."""

    def __init__(
        self, kernel: GpuKernel, tile: Tile, problem: Problem, a: Operand, b: Operand
    ) -> None:
        self.kernel, self.tile, self.operands, self.dtype = kernel, tile, (a, b), a.array.dtype
        self.kind = c_type(self.dtype)
        self.pitches = [tile.lying(problem, side)[1] for side in (0, 1)]
        self.stage = tile.depth * sum(self.pitches)
        self.area = tile.rows * tile.columns
        self.memory = kernel.local(self.dtype, tile.local_bytes(problem) // problem.itemsize)
        self.team = tile.rows // tile.down, tile.columns // tile.across

    def cell(self, side: int, depth: str, outer: str, turn: str = "turn") -> str:
        start = f"{turn} * {self.stage} + {side * self.tile.depth * self.pitches[0]}"
        return f"{self.memory} + ({start} + ({depth}) * {self.pitches[side]} + {outer})"

    def _within(self, side: int, index: str) -> str:
        """The row (or column) of the group's tile that is this thread's `index`-th."""
        return f"({index} / 4 * {self.team[side]} + mine{side}) * 4 + {index} % 4"

    def begin(self) -> None:
        tile, (tall, wide) = self.tile, self.team
        self.kernel.add(
            f"const idx mine1 = lane % {wide}, mine0 = lane / {wide} % {tall};",
            f"const idx slice = {f'lane / {tall * wide}' if tile.slices > 1 else 0};",
            f"{self.kind} sums[{tile.down}][{tile.across}];",
        )
        with self.kernel.unrolled("i", tile.down), self.kernel.unrolled("j", tile.across):
            self.kernel.add("sums[i][j] = 0;")

    def put(self, side: int, values: Lanes) -> None:
        if self.operands[side].along_depth:
            for lane, value in enumerate(values):
                write(
                    self.kernel, self.cell(side, f"k + {lane}", "i"), self.dtype, [value], "LOCAL"
                )
        else:
            write(self.kernel, self.cell(side, "k", "i"), self.dtype, values, "LOCAL")

    def multiply(self) -> None:
        kernel, tile = self.kernel, self.tile
        with kernel.unrolled("k", tile.depth // tile.slices):
            for side, count in enumerate((tile.down, tile.across)):
                values: list[str] = []
                for start in range(0, count, 4):
                    cell = self.cell(
                        side, f"k * {tile.slices} + slice", self._within(side, str(start))
                    )
                    values += read(kernel, cell, self.dtype, 4, "LOCAL")
                kernel.add(f"const {self.kind} factor{side}[] = {{{', '.join(values)}}};")
            for i in range(tile.down):
                kernel.add(" ".join(
                    f"sums[{i}][{j}] = fma(factor0[{i}], factor1[{j}], sums[{i}][{j}]);"
                    for j in range(tile.across)
                ))  # fmt: skip

    def finish(self, lanes: int, store: Store) -> None:
        kernel, tile = self.kernel, self.tile
        if tile.slices == 1:
            self._each(lanes, store)
            return

        def share(row: str, column: str, sums: Lanes) -> None:
            cell = f"{self.memory} + (slice * {self.area} + ({row}) * {tile.columns} + {column})"
            write(kernel, cell, self.dtype, sums, "LOCAL")

        kernel.add("LOCAL_BARRIER;")
        self._each(4, share)
        kernel.add("LOCAL_BARRIER;")
        lanes = min(lanes, max(1, self.area // tile.threads))
        step = tile.threads * lanes
        with kernel.block(f"for (idx at = lane * {lanes}; at < {self.area}; at += {step})"):
            totals = [f"total{lane}" for lane in range(lanes)]
            kernel.add(*(f"{self.kind} {total} = 0;" for total in totals))
            with kernel.unrolled("n", tile.slices):
                parts = read(
                    kernel, f"{self.memory} + (n * {self.area} + at)", self.dtype, lanes, "LOCAL"
                )
                kernel.add(*(f"{x} += {part};" for x, part in zip(totals, parts, strict=True)))
            store(f"at / {tile.columns}", f"at % {tile.columns}", totals)

    def _each(self, lanes: int, store: Store) -> None:
        with (
            self.kernel.unrolled("i", self.tile.down),
            self.kernel.unrolled("j", self.tile.across // lanes),
        ):
            sums = [f"sums[i][j * {lanes} + {lane}]" for lane in range(lanes)]
            store(self._within(0, "i"), self._within(1, f"(j * {lanes})"), sums)


class WarpTiles:
    """A warp's part of the tile is blocks of 16 x 16, with float32 sums. Each operand's tile lies
    as it does in global memory, and in the same type, so that `cp.async` can fill it. Float32 is
    rounded as it is read from there."""

    def __init__(
        self, kernel: GpuKernel, tile: Tile, problem: Problem, a: Operand, b: Operand
    ) -> None:
        self.kernel, self.tile, self.problem, self.operands = kernel, tile, problem, (a, b)
        stages = min(tile.stages, ceil_div(min(tile.chunk, problem.depth), tile.depth))
        self.memory = local_pool(kernel, stages * tile.stage_bytes(problem), problem.local_bytes)
        self.blocks = tile.down // 16, tile.across // 16

    def _matrix(self, side: int, turn: str = "turn") -> Matrix:
        tile, problem, operand = self.tile, self.problem, self.operands[side]
        start = f"{turn} * {tile.stage_bytes(problem)} + {side * tile.operand_bytes(problem, 0)}"
        pitch = tile.lying(problem, side)[1]
        return Matrix(f"{self.memory} + ({start})", operand.array.dtype, pitch, operand.along_depth)

    def cell(self, side: int, depth: str, outer: str, turn: str = "turn") -> str:
        return self._matrix(side, turn).cell(outer, depth)

    def begin(self) -> None:
        tile, (tall, wide) = self.tile, self.blocks
        beside = tile.columns // tile.across
        self.kernel.add(
            f"const idx mine0 = lane / {32 * beside} * {tile.down};",
            f"const idx mine1 = lane / 32 % {beside} * {tile.across};",
            f"f32 sums[{tall}][{2 * wide}][4] = {{}};",
        )

    def multiply(self) -> None:
        kernel, tf32 = self.kernel, self.problem.tf32
        step = 8 if tf32 else 16
        with kernel.unrolled("k", self.tile.depth // step):
            for side, count in enumerate(self.blocks):
                matrix = self._matrix(side)
                load = matrix.load_tf32 if tf32 else matrix.load
                kernel.add(f"u32 factor{side}[{count}][4];")
                with kernel.unrolled("n", count):
                    outer, depth = f"mine{side} + n * 16", f"k * {step}"
                    load(kernel, f"factor{side}[n]", outer, depth, right=side == 1)
            with kernel.unrolled("i", self.blocks[0]), kernel.unrolled("j", self.blocks[1]):
                multiply_blocks(kernel, "sums[i] + 2 * j", "factor0[i]", "factor1[j]", step)

    def finish(self, lanes: int, store: Store) -> None:
        kernel, (tall, wide) = self.kernel, self.blocks
        with (
            kernel.unrolled("i", tall),
            kernel.unrolled("j", wide),
            row_pieces(kernel, "sums[i] + 2 * j", lanes) as (row, column, sums),
        ):
            store(f"mine0 + i * 16 + {row}", f"mine1 + j * 16 + {column}", sums)
