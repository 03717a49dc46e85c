"""A product by weights that seldom change, whose panels are packed once for many runs."""

from mokosh.engine.cpu.ir import Index, Kernel, Pointer
from mokosh.engine.graph.recording import result
from mokosh.engine.integers import ceil_div
from mokosh.engine.memory.steady import is_steady

from ..products.geometry import Product
from .panels import pack_matrix
from .tiled import DEEPEST, MANY_TILES, TiledProduct

LEAST_BYTES = 2**14  # a smaller B stays in the first cache however it lies


def suits(product: Product) -> bool:
    """One row of A reads B as quickly as it lies."""
    plain = not (product.stack or product.symmetric or product.flips[0])
    return plain and product.m > 1 and product.b.nbytes >= LEAST_BYTES and is_steady(product.b)


class PrepackedProduct(TiledProduct):
    """A piece goes through its panels in the order of their memory, and fetches one ahead."""

    def _block(self) -> None:
        size, room = self.a.dtype.itemsize, self.target.l2_bytes // 2
        rows, panels = ceil_div(self.m, self.m_cuts), ceil_div(self.panels, self.n_cuts)
        share = ceil_div(self.depth, self.depth_cuts)
        self._chunks_of(ceil_div(share, ceil_div(share, DEEPEST)))
        panel_bytes = self.chunk * self.width * size
        most = 1 if rows * self.chunk * size <= room else max(1, room // panel_bytes)
        self.group = ceil_div(panels, ceil_div(panels, most))
        self._cut_finer(ceil_div(panels, self.group))
        self.fetches_a = rows >= MANY_TILES * self.height and self.group >= 3
        self.fetches_b = self.b.nbytes > room and self.tiles > self.m_cuts
        self.packs_a = self.packs_b = self.streams = False

    def kernels(self) -> list[Kernel]:
        self._panels = result((self.panels, self.depth, self.width), self.b.dtype)
        return [pack_matrix(self.target, self.b, self._panels), *super().kernels()]

    def _panel(self, column: Index, start: Index, first: Index) -> tuple[Pointer, int, bool]:
        panel = self.k.pointer(self._panels) + (column * self.depth + start * self.width)
        return panel, self.width, True

    def _b_ahead(self) -> int:
        return self.group * self.depth * self.width
