"""Convolution by Winograd's method, with up to a quarter of the multiplications.

The output is cut into tiles of m by m pixels, and a row of tiles is a strip. A block of strips is
transformed down its columns, into n lines. Each line in turn is transformed across its tiles into n
planes of (tiles, channels), each of which is one matrix product on the register tile. So only a
line's planes exist at a time, and they are small enough for the nearest caches.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from mokosh.engine import Array
from mokosh.engine.cpu.fetching import fetch_lines
from mokosh.engine.cpu.ir import Index, Kernel, Pointer, Value
from mokosh.engine.cpu.target import Target
from mokosh.engine.graph.array import Host, Shape
from mokosh.engine.graph.recording import result
from mokosh.engine.integers import ceil_div, round_up
from mokosh.engine.memory.storage import ALIGNMENT

from ...ir.expr import Formula
from ...ir.window import Window
from ..nest import sum_partials
from ..panels import packed_panels, panels
from ..pointwise import Grid
from ..summation import LONGEST_PLAIN_SUM, MemorySums
from ..tile import Tile, best_panel
from .toom_cook import POINTS, from_points, matrices, to_points

# In a block. Few keep their planes in the first cache; many repay weights that come from afar.
FEW_TILES, SOME_TILES, MANY_TILES = 16, 24, 48
GROWTH = 4  # of the weights when they are transformed, at most
TRANSFORM_CYCLES = 3.5  # for one vector of one plane, with its way through the second cache
ACROSS_CYCLES = 16  # to take one vector across a tile
FAR_BYTES_A_CYCLE = 16  # from beyond that cache


class Winograd:
    """One way to do a convolution of stride 1 whose filters are square."""

    def __init__(self, target: Target, window: Window, filters: int, like: Array, n: int) -> None:
        self.target, self.window, self.filters, self.like = target, window, filters, like
        self.r, self.n, self.m = window.size[0], n, n - window.size[0] + 1
        self.channels, self.lanes = window.images[3], target.lanes(like.dtype)
        self.down, self.across = (ceil_div(steps, self.m) for steps in window.steps)
        self.strips = window.images[0] * self.down
        self.depth, self.width = (round_up(x, self.lanes) for x in (self.channels, filters))
        self.weight_bytes = n * n * self.channels * self.width * like.dtype.itemsize
        self.block = self._strips_in_block()
        self.blocks, self.tiles = ceil_div(self.strips, self.block), self.block * self.across

    @staticmethod
    def can_slide(window: Window) -> bool:
        size = window.size[0]
        square = window.size == (size, size) and 3 <= size < max(POINTS) and not window.dilated
        return square and window.stride == (1, 1) and min(*window.padding, *window.after) >= 0

    @classmethod
    def ways(cls, target: Target, window: Window, filters: int, like: Array) -> list["Winograd"]:
        """One for each size of transform that can slide `window`."""
        sizes = [n for n in POINTS if n > window.size[0]] if cls.can_slide(window) else []
        return [cls(target, window, filters, like, n) for n in sizes]

    def _strips_in_block(self) -> int:
        crowding = self.weight_bytes / self.target.l2_bytes
        most = FEW_TILES if crowding <= 0.5 else SOME_TILES if crowding <= 1.25 else MANY_TILES
        most = min(ceil_div(most, self.across), ceil_div(self.strips, self.target.threads))

        def cycles(strips: int) -> float:
            product = best_panel(self.target, strips * self.across, self.filters, self.lanes)[0]
            return product * ceil_div(self.strips, strips * self.target.threads)

        return min(range(most, most * 2 // 3, -1), key=cycles)

    def cycles(self, *, by_weights: bool = False) -> float:
        """An estimate, for all threads together."""
        planes, target = self.n**2, self.target
        rows, depth = (self.channels, self.tiles) if by_weights else (self.tiles, self.channels)
        passes = 2 if by_weights else 1  # over a tile's results: sums are read as well as written
        products = best_panel(target, rows, self.filters, self.lanes)[0] * (depth + 3 * passes)
        moves = self.tiles * (self.depth + self.width) / self.lanes * TRANSFORM_CYCLES
        far = (
            self.weight_bytes / FAR_BYTES_A_CYCLE if self.weight_bytes > target.l2_bytes // 2 else 0
        )
        once = self.weight_bytes / 4 * (target.threads if by_weights else 1)
        if target.fetches and not by_weights:  # this is one block, and the weights serve them all
            once = 0
        return self.blocks * (planes * (products + moves) + far * passes) + once

    def forward(
        self, name: str, x: Array, weights: Array, formula: Formula, *, flipped: bool = False
    ) -> list[Kernel]:
        """`flipped` turns the weights half round, and swaps filters with channels."""
        shape = self.r**2, self.channels, self.filters
        strides = (1, self.channels) if flipped else (self.filters, 1)
        packing, taps = packed_panels(self.target, weights, self.tiles, shape, strides)
        transforming, transformed = self._transform_weights(taps, flipped)
        k = self._kernel(name, spare=8)
        matrix, grid = matrices(self.m, self.r).inputs, Grid(k, formula)
        inputs = _Spread(self, k, x, self.window.padding, matrix, room=self.width)
        for first, count in self._blocks(k):
            inputs.down(first, count)
            for i in k.loop(0, self.n):
                inputs.across(i, count)
                for j in k.loop(0, self.n):
                    plane = i * self.n + j
                    self._fetch_ahead(k, [x], first + self.block, plane)
                    self._fetch_ahead(k, grid.whole_arrays(), first, plane)
                    # A product takes the place of the plane before its own, which is in the cache.
                    b = k.pointer(transformed) + plane * transformed.shape[1]
                    self._multiply(k, inputs.plane(j), b, inputs.plane(j - 1))
                self._back_across(k, inputs, i, count)
            for slot in k.loop(0, count):
                self._store_strip(k, inputs, grid, first + slot, slot)
        return [packing, transforming, k]

    def _multiply(self, k: Kernel, a: Pointer, b: Pointer, to: Pointer) -> None:
        for column, width, height in panels(k, self.like, self.tiles, self.filters):
            panel, pitch = b + column * self.channels, round_up(width, self.lanes)
            for row, rows in k.tiles(self.tiles, height):
                tile = Tile(k, self.like.dtype, rows, pitch, self.channels)
                offsets = range(0, rows * self.depth, self.depth)
                tile.accumulate(a + row * self.depth, offsets, 1, panel, pitch, self.channels)
                corner = to + (row * self.width + column)
                for r, at, _, value in tile.results():
                    corner.store(r * self.width + at, value)

    def by_weights(self, x: Array, gradient: Array, formula: Formula) -> list[Kernel]:
        """Each piece sums its own blocks plane by plane, and transforms the sums back once."""
        k, own = self._kernel("winograd_by_weights", spare=1), matrices(self.m, self.r)
        inputs = _Spread(self, k, x, self.window.padding, own.inputs)
        gradients = _Spread(self, k, gradient, (0, 0), own.outputs)
        pitch = _odd_lines(self.channels * self.width, x)
        sums = k.scratch(self.n**2 * pitch, x.dtype)
        _clear(k, sums, self.n**2 * pitch)
        long = ceil_div(self.blocks, k.pieces) > LONGEST_PLAIN_SUM
        long_sums = MemorySums(k, sums, self.n**2 * pitch, long=long)
        for first, count in self._blocks(k):
            inputs.down(first, count)
            gradients.down(first, count)
            for i in k.loop(0, self.n):
                inputs.across(i, count)
                gradients.across(i, count)
                for j in k.loop(0, self.n):
                    plane = i * self.n + j
                    self._fetch_ahead(k, [x, gradient], first + self.block, plane)
                    a, b = inputs.plane(j), gradients.plane(j)
                    self._add_outer(k, a, b, count * self.across, sums + plane * pitch)
            long_sums.count()
        long_sums.finish()
        shape = formula[0][0].shape
        partials, tap = result((k.pieces, *shape), x.dtype), self.channels * self.filters
        for channel in k.loop(0, self.channels):
            for at, size in k.tiles(self.filters, self.lanes):
                source = sums + channel * self.width + at
                points = [source.load(p * pitch, self.lanes) for p in range(self.n**2)]
                to = k.pointer(partials) + k.piece * math.prod(shape) + channel * self.filters + at
                for number, value in enumerate(_both_ways(from_points, own.taps, points)):
                    to.store(number * tap, value.resize(size))
        return [k, *sum_partials("conv_by_weights_sum", self.target, partials, formula)]

    def _add_outer(self, k: Kernel, a: Pointer, b: Pointer, tiles: Index, sums: Pointer) -> None:
        for column, width, height in panels(k, self.like, self.channels, self.filters):
            for row, rows in k.tiles(self.channels, height):
                tile = Tile(k, self.like.dtype, rows, round_up(width, self.lanes), self.tiles)
                tile.accumulate(a + row, range(rows), self.depth, b + column, self.width, tiles)
                tile.add_to(sums + (row * self.width + column), self.width)

    def _kernel(self, name: str, spare: int) -> Kernel:
        pieces = self.target.pieces(self.cycles(), self.blocks, spare=spare)
        if pieces > self.target.threads and self.blocks < 3 * pieces:
            pieces = self.blocks  # or some would be twice as long as others
        k = Kernel(name, (*self.window.images, self.r, self.r, self.filters), self.target, pieces)
        products = self.strips * self.across * self.n**2 * self.channels * self.filters
        k.multiply_adds = products * self.like.dtype.itemsize // 4
        return k

    def _blocks(self, k: Kernel) -> Iterator[tuple[Index, Index]]:
        """The first strip of each of this piece's blocks, and how many it has."""
        for block in k.loop(*k.share(self.blocks)):
            first, short = block * self.block, self.strips % self.block
            yield first, k.least(self.block, self.strips - first) if short else self.block

    def _fetch_ahead(self, k: Kernel, images: Sequence[Array], first: Index, plane: Index) -> None:
        """With each plane's product goes a part of the rows of the block that begins at `first`."""
        for array in images:
            height, row = array.shape[1], math.prod(array.shape[2:])
            if array.nbytes < 4 * self.target.l2_bytes:
                continue
            line = ALIGNMENT // array.dtype.itemsize
            rows = ceil_div(self.block * height, self.down) + 1
            part = round_up(ceil_div(rows * row, self.n**2), line)
            top = first // self.down * height + first % self.down * self.m
            for at in k.loop(0, part, line):
                k.pointer(array).prefetch(top * row + plane * part + at)

    def _transform_weights(self, taps: Array, flipped: bool) -> tuple[Kernel, Array]:
        length, planes = taps.shape[1], self.n**2
        transformed = result((planes, _odd_lines(length, taps)), taps.dtype)
        pieces = self.target.pieces(self.weight_bytes / 8, length // self.lanes)
        k = Kernel("winograd_weights", (planes, self.channels, self.filters), self.target, pieces)
        k.prepares = transformed
        for vector in k.loop(*k.share(length // self.lanes)):
            source, to = (k.pointer(array) + vector * self.lanes for array in (taps, transformed))
            values = [source.load(tap * length, self.lanes) for tap in range(self.r**2)]
            matrix, values = matrices(self.m, self.r).taps, values[:: -1 if flipped else 1]
            for plane, value in enumerate(_both_ways(to_points, matrix, values)):
                to.store(plane * transformed.shape[1], value)
        return k, transformed

    def _back_across(self, k: Kernel, spread: "_Spread", i: Index, count: Index) -> None:
        """Take a line's products across each tile, into the place that the line had."""
        matrix = matrices(self.m, self.r).outputs
        for slot in k.loop(0, count):
            for tile in k.loop(0, self.across):
                source = spread.plane(-1) + (slot * self.across + tile) * self.width
                to = spread.line(i, slot) + tile * (self.m * self.width)
                for at in k.loop(0, self.width, self.lanes):
                    fetch_lines(k, ACROSS_CYCLES)
                    start = source + at
                    points = [start.load(j * spread.plane_pitch, self.lanes) for j in range(self.n)]
                    for j, value in enumerate(from_points(matrix, points)):
                        (to + at).store(j * self.width, value)

    def _store_strip(
        self, k: Kernel, spread: "_Spread", grid: Grid, strip: Index, slot: Index
    ) -> None:
        """Take the lines back down all the strip's columns."""
        matrix, (height, length) = matrices(self.m, self.r).outputs, self.window.steps
        top = strip % self.down * self.m
        corner = (strip // self.down * height + top) * length
        for x in k.loop(0, length):
            for at, size in k.tiles(self.filters, self.lanes):
                source = spread.line(0, slot) + (x * self.width + at)
                points = [source.load(i * spread.line_pitch, self.lanes) for i in range(self.n)]
                for i, value in enumerate(from_points(matrix, points)):
                    if i < (height % self.m or self.m):
                        grid.store(corner + i * length + x, at, size, value)
                        continue
                    with k.when(k.index(top + i) < height):
                        grid.store(corner + i * length + x, at, size, value)


class _Spread:
    """Takes a block's strips down whole rows into lines, and a line across each tile into planes.

    Args:
        room: The elements of a pixel that come back through the same memory.
    """

    def __init__(
        self, way: Winograd, k: Kernel, images: Array, padding: Shape, matrix: Host, room: int = 0
    ) -> None:
        self._way, self._k, self._images, self._padding = way, k, images, padding
        self._matrix, self._span, channels = matrix, matrix.shape[1], images.shape[3]
        self._depth = round_up(channels, way.lanes)
        self._length = ((way.across - 1) * way.m + self._span - 1) * channels + self._depth
        self._strip = round_up(max(self._length, way.across * way.m * room), way.lanes)
        self.line_pitch = _odd_lines(way.block * self._strip, images)
        self.plane_pitch = _odd_lines(way.tiles * max(self._depth, room), images)
        self._lines = k.scratch(way.n * self.line_pitch, images.dtype)
        self._planes = k.scratch((way.n + 1) * self.plane_pitch, images.dtype)
        self._zeros = k.scratch(self._strip, images.dtype)  # they stand for the rows of padding
        _clear(k, self._zeros, self._strip)

    def line(self, i: Index, slot: Index) -> Pointer:
        """The part of a line that the block's strip number `slot` has."""
        return self._lines + (i * self.line_pitch + slot * self._strip)

    def plane(self, j: Index) -> Pointer:
        """From -1, which is spare."""
        return self._planes + (j + 1) * self.plane_pitch

    def down(self, first: Index, count: Index) -> None:
        way, k, (_, height, width, channels) = self._way, self._k, self._images.shape
        length, left = width * channels, self._padding[1] * channels
        for slot in k.loop(0, count):
            strip, lines = first + slot, self.line(0, slot)
            image = k.pointer(self._images) + strip // way.down * (height * length)
            top = k.index(strip % way.down * way.m) - self._padding[0]
            rows = [
                (image + y * length).or_else((y >= 0) & (y < height), self._zeros)
                for y in (top + i for i in range(self._span))
            ]
            for at, size in k.tiles(length, way.lanes):
                values = [row.load(at, size).resize(way.lanes) for row in rows]
                for i, value in enumerate(to_points(self._matrix, values)):
                    (lines + left + at).store(i * self.line_pitch, value.resize(size))
            for start, stop in ((0, left), (left + length, self._length)):
                for at, size in k.tiles(stop - start, way.lanes):
                    for i in range(way.n):
                        zero = k.constant(0, self._images.dtype, size)
                        (lines + start + at).store(i * self.line_pitch, zero)

    def across(self, i: Index, count: Index) -> None:
        way, k, channels = self._way, self._k, self._images.shape[3]
        for slot in k.loop(0, count):
            for tile in k.loop(0, way.across):
                source = self.line(i, slot) + tile * (way.m * channels)
                to = self.plane(0) + (slot * way.across + tile) * self._depth
                for at in k.loop(0, self._depth, way.lanes):
                    fetch_lines(k, ACROSS_CYCLES)
                    start = source + at
                    values = [start.load(j * channels, way.lanes) for j in range(self._span)]
                    for j, value in enumerate(to_points(self._matrix, values)):
                        (to + at).store(j * self.plane_pitch, value)


def _odd_lines(count: int, like: Array) -> int:
    """Rows that lie an odd number of cache lines apart do not compete for the same sets."""
    line = ALIGNMENT // like.dtype.itemsize
    return (ceil_div(count, line) | 1) * line


def _clear(k: Kernel, memory: Pointer, count: int) -> None:
    lanes = k.target.lanes(memory.dtype)
    for at in k.loop(0, count, lanes):
        memory.store(at, k.constant(0, memory.dtype, lanes))


def _both_ways(
    product: Callable[[Host, Sequence[Value]], list[Value]], matrix: Host, square: Sequence[Value]
) -> Sequence[Value]:
    """Along the rows of a square of values, and then along its columns."""
    apply = functools.partial(product, matrix)
    side = math.isqrt(len(square))
    rows = [apply(square[at : at + side]) for at in range(0, len(square), side)]
    columns = map(apply, zip(*rows, strict=True))
    return [value for row in zip(*columns, strict=True) for value in row]
