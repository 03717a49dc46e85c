"""How a product is cut up: a rough model of a GPU ranks the ways.

The model alone fixes the order of the sums. Timing then chooses only among tiles that keep that
order, so a result never depends on a measurement.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from mokosh.engine.integers import ceil_div, power_of_two, round_up

from .operands import most_lanes

VARIANTS = 4  # each costs a compilation at the first run
LONGEST_RUN = 4096  # products added one after another, for float32's sake
GRAIN = 32  # splits begin at multiples of this, whatever the tile
PAD = 4  # floats after each row of a tile in local memory, to spread it over the banks
FEWEST_STAGES, MOST_STAGES = 3, 4  # of a pipeline of asynchronous copies
MOST_HELD = 32  # of the operands' words, for one thread to fetch in a step

# One compute unit of a recent GPU, in cycles. Only the ratios matter.
_LANES, _REGISTERS, _RESIDENT_THREADS, _LOCAL_BYTES = 128, 65536, 1536, 96 * 1024
_BYTES_A_CYCLE, _TENSOR_LANES, _LATENCY, _LAUNCH = 32, 1024, 500, 3500


class Factor(NamedTuple):
    """How an operand lies in memory. The other fields are those of its `Operand`."""

    itemsize: int
    along_depth: bool
    run: int
    arithmetic: int


@dataclass(frozen=True)
class Problem:
    """
    Attributes:
        itemsize: That of a sum.
        local_bytes: The local memory for a group that loads through registers.
        pipeline_bytes: That for one that copies asynchronously; 0 if none can.
    """

    rows: int
    columns: int
    depth: int
    itemsize: int
    factors: tuple[Factor, Factor]
    tensor_cores: bool
    threads: int
    units: int
    local_bytes: int
    pipeline_bytes: int
    matrices: int = 1
    tf32: bool = False


@dataclass(frozen=True)
class Tile:
    """A group's part of the result, and the `depth` that it takes in at a time.

    Attributes:
        down, across: A thread's part of the tile; on tensor cores, a warp's.
        slices: The group is this many teams. Team s sums the depths that leave remainder s.
        chunk: The depth that one group sums. A second pass adds the chunks up.
        stages: How many steps' tiles local memory holds. Two are filled through registers, and
            more by asynchronous copies.
    """

    rows: int
    columns: int
    depth: int
    down: int
    across: int
    slices: int
    threads: int
    chunk: int
    stages: int = 2

    @property
    def pipelined(self) -> bool:
        return self.stages >= FEWEST_STAGES

    def lying(self, problem: Problem, side: int) -> tuple[int, int]:
        """The lines of an operand's tile in local memory, and their pitch in elements.

        The padding gives each thread of a warp banks of its own as it reads.
        """
        extent, factor = self.columns if side else self.rows, problem.factors[side]
        if not problem.tensor_cores:
            return self.depth, extent + PAD
        # TF32 reads single floats at neighbouring depths. For bfloat16 they are read in pairs.
        narrow_pad = factor.itemsize == 4 and factor.along_depth == problem.tf32
        pad = PAD if narrow_pad else 2 * PAD
        return (extent, self.depth + pad) if factor.along_depth else (self.depth, extent + pad)

    def operand_bytes(self, problem: Problem, side: int) -> int:
        lines, pitch = self.lying(problem, side)
        return lines * pitch * problem.factors[side].itemsize

    def stage_bytes(self, problem: Problem) -> int:
        return self.operand_bytes(problem, 0) + self.operand_bytes(problem, 1)

    def local_bytes(self, problem: Problem) -> int:
        """The local memory that a group needs."""
        joining = self.slices * self.rows * self.columns if self.slices > 1 else 0
        return max(self.stages * self.stage_bytes(problem), problem.itemsize * joining)


@functools.lru_cache(1024)
def best_tiles(problem: Problem) -> list[Tile]:
    """A few tiles that all sum in the same order, the most promising first."""
    ranked = sorted(_tiles(problem), key=lambda tile: _cycles(problem, tile))
    if problem.tensor_cores and not problem.tf32:
        # Whether an operand is stored rounded may depend on where it comes from. The bits must not.
        first, second = (factor._replace(itemsize=2) for factor in problem.factors)
        if (first, second) != problem.factors:
            chunk = best_tiles(replace(problem, factors=(first, second)))[0].chunk
            ranked = [tile for tile in ranked if tile.chunk == chunk]
    best, shapes = ranked[0], dict[tuple[int, ...], Tile]()
    for tile in ranked:
        like = (tile.slices, tile.chunk) == (best.slices, best.chunk)
        if like and _cycles(problem, tile) < 1.5 * _cycles(problem, best):
            shapes.setdefault((tile.rows, tile.columns, tile.threads), tile)
    tiles = list(shapes.values())[:VARIANTS]
    if problem.tensor_cores or not problem.pipeline_bytes or problem.itemsize != 4:
        return tiles
    # A copy that transposes moves single floats, so the way through registers stays in the race.
    pipelined = [_pipelined(problem, tile) for tile in tiles]
    return tiles if pipelined[0] == best else [*pipelined[: VARIANTS - 1], best]


def _pipelined(problem: Problem, tile: Tile) -> Tile:
    """A plain tile with asynchronous copies, in shallower steps if they need the room; or itself,
    if it has too few steps for that, or too few threads."""
    for depth in (tile.depth, tile.depth // 2):
        steps = ceil_div(min(tile.chunk, problem.depth), depth)
        if steps < FEWEST_STAGES or depth < max(8, tile.slices):
            continue
        if (tile.rows + tile.columns) * depth > MOST_HELD * tile.threads:
            continue
        for stages in range(min(steps, MOST_STAGES), FEWEST_STAGES - 1, -1):
            staged = replace(tile, depth=depth, stages=stages)
            if staged.local_bytes(problem) <= problem.local_bytes:
                return staged
    return tile


def _tiles(problem: Problem) -> Iterator[Tile]:
    counts = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512]
    counts.append(ceil_div(problem.depth, LONGEST_RUN))
    chunks = sorted({round_up(ceil_div(problem.depth, count), GRAIN) for count in counts})
    room = max(problem.local_bytes, problem.pipeline_bytes if problem.tensor_cores else 0)
    for shape in _tensor_shapes(problem) if problem.tensor_cores else _shapes(problem):
        tile = Tile(*shape, GRAIN)
        if problem.tensor_cores:  # more than the fewest stages only if two groups still fit
            stages = min(MOST_STAGES, room // 2 // tile.stage_bytes(problem))
            tile = replace(tile, stages=max(FEWEST_STAGES, stages))
        if tile.local_bytes(problem) <= room:
            longest = LONGEST_RUN * tile.slices
            yield from (Tile(*shape, chunk, tile.stages) for chunk in chunks if chunk <= longest)


def _sides(length: int, least: int) -> list[int]:
    return [n for n in (4, 8, 16, 32, 64, 128) if least <= n <= max(least, power_of_two(length))]


Geometry = tuple[int, int, int, int, int, int, int]


def _shapes(problem: Problem) -> Iterator[Geometry]:
    parts = [(4, 4), (8, 4), (4, 8)]
    if problem.itemsize == 4:
        parts.append((8, 8))
    for (down, across), slices in itertools.product(parts, (1, 2, 4, 8, 16, 32)):
        for rows, columns in itertools.product(
            _sides(problem.rows, down), _sides(problem.columns, across)
        ):
            threads = rows // down * (columns // across) * slices
            for depth in (8, 16, 32, 64, 128):
                held = (rows + columns) * depth / threads  # registers that the next tiles wait in
                if (
                    threads <= problem.threads
                    and slices <= depth
                    and (held <= MOST_HELD or depth == 8)
                ):
                    yield rows, columns, depth, down, across, slices, threads


def _tensor_shapes(problem: Problem) -> Iterator[Geometry]:
    parts = [(16, 16), (32, 16), (16, 32), (32, 32), (64, 32), (32, 64)]
    first, second = (factor.itemsize for factor in problem.factors)
    if first == second == 2:
        parts.append((64, 64))
    for down, across in parts:
        for rows, columns in itertools.product(
            _sides(problem.rows, down), _sides(problem.columns, across)
        ):
            threads = rows // down * (columns // across) * 32
            for depth in (16, 32) if problem.tf32 else (32, 64):
                words = (rows * first + columns * second) * depth / 4
                if threads <= problem.threads and words <= MOST_HELD * threads:
                    yield rows, columns, depth, down, across, 1, threads


def _fetch(problem: Problem, factor: Factor) -> float:
    """The instructions for one element. Plain tiles transpose what lies along the depth."""
    lanes = math.gcd(most_lanes(factor.itemsize), factor.run)
    return (factor.arithmetic + 2) / lanes + int(factor.along_depth and not problem.tensor_cores)


def _cycles(problem: Problem, tile: Tile) -> float:
    splits = ceil_div(problem.depth, tile.chunk)
    groups = ceil_div(problem.rows, tile.rows) * ceil_div(problem.columns, tile.columns) * splits
    groups *= problem.matrices
    steps = ceil_div(min(tile.chunk, problem.depth), tile.depth)
    area, edge = tile.rows * tile.columns, (tile.rows + tile.columns) * tile.depth
    idle = max(1, 32 / tile.threads)  # a group smaller than a warp still takes a whole one

    a, b = problem.factors
    fetches = tile.depth * (tile.rows * _fetch(problem, a) + tile.columns * _fetch(problem, b))
    if problem.tensor_cores:
        multiplying = area * tile.depth / _TENSOR_LANES * (2 if problem.tf32 else 1)
        # A warp reads its operands once, and local memory gives 128 bytes a cycle.
        reading = area * tile.depth * (a.itemsize / tile.across + b.itemsize / tile.down) / 128
        issue = max(multiplying, reading) + fetches / _LANES
    else:
        reads = area * tile.depth * (1 / tile.down + 1 / tile.across)
        issue = max((area * tile.depth + reads / 4 + fetches) / _LANES, reads / 64) * idle
    fetched = tile.depth * (tile.rows * a.itemsize + tile.columns * b.itemsize)
    step = max(issue, fetched / _BYTES_A_CYCLE)
    alone = issue * max(1, _LANES / tile.threads / idle)

    sums = area * tile.slices / tile.threads
    held = 0 if tile.pipelined else edge / tile.threads
    registers = (sums + held) * problem.itemsize / 4 + 40
    latency = _LATENCY / (tile.stages - 1)
    room = _REGISTERS / registers, _RESIDENT_THREADS
    memory = max(_LOCAL_BYTES, problem.pipeline_bytes if tile.pipelined else 0)
    resident = max(
        1, int(min(min(room) / tile.threads / idle, memory / tile.local_bytes(problem), 16))
    )
    share = ceil_div(groups, problem.units)
    waits = ceil_div(share, resident) * (steps * max(latency, alone) + 2 * _LATENCY + 20 * sums)
    work = share * (steps * step + area * tile.slices * problem.itemsize / _BYTES_A_CYCLE)
    # Neither hides the other entirely.
    total = max(waits, work) + 0.25 * min(waits, work)
    if splits > 1:
        traffic = splits * problem.matrices * problem.rows * problem.columns * problem.itemsize
        total += _LAUNCH + traffic / (problem.units * _BYTES_A_CYCLE / 2)
    return total
