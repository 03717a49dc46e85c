"""The matrix product in mixed precision: operands are rounded to bfloat16 as they are packed."""

from collections.abc import Iterator

from mokosh.engine.cpu.bfloat16 import PAIR
from mokosh.engine.cpu.ir import Index, Pointer
from mokosh.engine.cpu.target import Target
from mokosh.engine.graph.array import ALIGNMENT
from mokosh.engine.integers import ceil_div, power_of_two, round_up

from ..products.geometry import Product
from .pairs import is_mixed, pack_pairs, pair_neighbours, two_rows
from .pointwise import vectors
from .tiled import STRIP_TILES, TiledProduct

DEEPEST = 1280  # elements in a chunk. With more, too few panels share the packing of A.
SHORT_CHUNK = 256  # of a transposed A that is deeper: its strip then stays in the first cache
GROUP_BYTES = 512 * 1024  # half the second-level cache of the cores that have the instructions
LINE = ALIGNMENT // PAIR.itemsize
LEAST_DEPTH = 16
# The products that an element takes part in, on average. Float32 hides the fetching of a large
# transposed A behind its arithmetic, so that needs more.
LEAST_USES, LEAST_USES_FROM_AFAR = 15, 40


def suits(target: Target, product: Product) -> bool:
    """Whether each element takes part in enough products to repay its rounding."""
    m, n, depth = product.m, product.n, product.depth
    far = product.flips[0] and (m + n) * depth * product.a.itemsize > 2 * target.l2_bytes
    uses = LEAST_USES_FROM_AFAR if far else LEAST_USES
    return is_mixed(target, product.a) and depth >= LEAST_DEPTH and m * n >= uses * (m + n)


class MixedProduct(TiledProduct):
    """Both operands are always packed: a group of B's panels, and A just before it passes over
    them. A goes a tile at a time, or if it is transposed a strip of tiles."""

    name, terms = "matmul_bf16", 2

    def _block(self) -> None:
        share = ceil_div(self.depth, self.depth_cuts)
        self.transposed = self.a_strides[1] != 1
        deepest = SHORT_CHUNK if self.transposed and share > DEEPEST else DEEPEST
        self._chunks_of(min(self.depth, round_up(ceil_div(share, ceil_div(share, deepest)), 32)))
        self.steps, panels = ceil_div(self.chunk, 2), ceil_div(self.panels, self.n_cuts)
        most = max(1, GROUP_BYTES // (self.steps * self.width * PAIR.itemsize))
        self.group = ceil_div(panels, ceil_div(panels, most))
        self._cut_finer(ceil_div(panels, self.group))

    def _reserve(self) -> None:
        # A tile of a transposed A is written with some excess. Odd sizes spread over the cache.
        self.panel_size = _odd_lines(self.steps * self.width)
        self.row_size = _odd_lines(self.steps)
        self.tile_size = _odd_lines(self.steps * self.height + self.lanes)
        strip = STRIP_TILES * self.tile_size if self.transposed else self.height * self.row_size
        self.packed = self.k.scratch(self.group * self.panel_size, PAIR)
        self.strip = self.k.scratch(strip, PAIR)

    def _multiply(
        self, tiles: tuple[Index, Index], panels: tuple[Index, Index], start: Index, depth: Index
    ) -> None:
        k, a_row = self.k, self.a_strides[0]
        a, b = self._a_at(start), self._b_at(start)
        steps = (depth + 1) // 2

        def sweep(rows: Pointer, pitch: int, step: int, row: Index, height: int) -> None:
            offsets = [r * pitch for r in range(height)]
            for column, width in k.tiles(self.n, self.width, panels):
                number = column // self.width - panels[0]
                tile, panel = self._begin(row, column, height, width), number * self.panel_size
                for first, count in self._stretches(row, column, height, width, steps):
                    coming = a + ((row + height) * a_row + 2 * first)
                    ahead = self._coming_rows(coming, height, number)
                    left, right = rows + first * step, self.packed + (panel + first * self.width)
                    tile.accumulate(left, offsets, step, right, self.width, count, ahead=ahead)
                self._finish(tile, row, column, height, width)

        for length in self._length(start):
            self._pack_group(b, panels, length)
        if not self.transposed:
            for row, height in k.tiles(self.m, self.height, tiles):
                for length in self._length(start):
                    for r in k.loop(0, height):
                        to = self.strip + r * self.row_size
                        pair_neighbours(k, to, a + (row + r) * a_row, length)
                sweep(self.strip, self.row_size, 1, row, height)
            return
        for first in k.loop(*tiles, STRIP_TILES):
            strip = (first, k.least(first + STRIP_TILES, tiles[1]))
            for length in self._length(start):
                self._pack_strip(a, strip, length)
            for row, height in k.tiles(self.m, self.height, strip):
                rows = self.strip + (row // self.height - first) * self.tile_size
                sweep(rows, 1, self.height, row, height)

    def _length(self, start: Index) -> Iterator[int]:
        """That of the chunk at `start`, as a plain int: the body is written for each there is."""
        number = start // self.chunk
        for _, length in self.k.tiles(self.depth, self.chunk, (number, number + 1)):
            yield length

    def _coming_rows(self, rows: Pointer, height: int, panel: Index) -> list[tuple[Pointer, int]]:
        """Which rows of the next tile to fetch meanwhile. The panels of a group share them out."""
        far = not self.transposed and self.a.nbytes > self.target.l2_bytes // 2
        own = range(0, height, self.group) if far else ()
        return [(rows + (panel + r) % height * self.a_strides[0], 2) for r in own]

    def _pack_group(self, b: Pointer, panels: tuple[Index, Index], depth: int) -> None:
        """It reads along B's rows, whichever way they run."""
        k, (down, across) = self.k, self.b_strides
        for row, rows in k.tiles(depth, 2 if across == 1 else depth):
            for column, width in k.tiles(self.n, self.width, panels):
                panel = self.packed + (column // self.width - panels[0]) * self.panel_size
                to, source = panel + row // 2 * self.width, b + (row * down + column * across)
                pack_pairs(k, to, self.width, source, self.b_strides, rows, width)

    def _pack_strip(self, a: Pointer, tiles: tuple[Index, Index], depth: int) -> None:
        """Whole vectors are rounded, and dealt out to the tiles. What a tile's step is given too
        much, the next step overwrites."""
        k, height, lanes, down = self.k, self.height, self.lanes, self.a_strides[1]
        length, top = STRIP_TILES * height, tiles[0] * height
        whole = k.index(top + length) <= self.m
        with k.when(whole):
            for row, rows in k.tiles(depth, 2):
                to, source = self.strip + row // 2 * height, a + (row * down + top)
                parts = [
                    two_rows(source + at, down, rows, size).resize(lanes)
                    for at, size in vectors(length, lanes)
                ]
                for tile in range(STRIP_TILES):
                    for at, size in vectors(height, lanes):
                        part, lane = divmod(tile * height + at, lanes)
                        order = range(lane, lane + power_of_two(size))
                        following = parts[min(part + 1, len(parts) - 1)]
                        to.store(tile * self.tile_size + at, parts[part].shuffle(order, following))
        with k.when(whole ^ 1):
            for row, count in k.tiles(self.m, height, tiles):
                to = self.strip + (row // height - tiles[0]) * self.tile_size
                pack_pairs(k, to, height, a + row, (down, 1), depth, count)


def _odd_lines(count: int) -> int:
    return (ceil_div(count, LINE) | 1) * LINE
