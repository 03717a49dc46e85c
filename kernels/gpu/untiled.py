"""Products without tiles: narrow ones, and those of a persistent scan.

In such a scan a group has a few rows, and reads all of the weights. Neighbouring threads have
neighbouring columns. If that leaves threads over, they form `slices`, which share out the depth and
are added up in local memory.
"""

import math

from mokosh.engine.gpu.source import Cutting, GpuKernel, GpuTarget, c_type
from mokosh.engine.integers import ceil_div, divisors

from ..ir.expr import Formula, load
from ..products.geometry import Product
from .pointwise import evaluate, named, read, store, touched, write
from .reduce import reduce_kernels
from .space import Space

NARROW, LEAST_NARROW_ROWS, MOST_NARROW_TERMS = 16, 32, 2**18
MOST_ROWS = 4  # that a thread has sums for
LEAST_DEPTH = 8  # of a slice
# In a turn: the bytes that a compute unit loads if it is alone, and if all do; its multiply-adds.
_BYTES_ALONE, _BYTES_TOGETHER, _MULTIPLY_ADDS = 19_000, 7_000, 38_000
_FOUR_IN_FLIGHT = '_Pragma("unroll 4")'
_FEW_TERMS = 2**20  # so few gain nothing from tiles
_TILED_TURNS = 10  # the least that the tiled product takes


def is_narrow(product: Product) -> bool:
    """As a classifier's last layer is. As a reduction, it shares launches with its neighbours."""
    terms = math.prod(product.shape) * product.depth
    return product.n <= NARROW and product.m >= LEAST_NARROW_ROWS and terms <= MOST_NARROW_TERMS


def untiled_kernels(
    target: GpuTarget, product: Product, formula: Formula
) -> list[GpuKernel] | None:
    """None if the product should be tiled. A scan is then launched step by step."""
    floats = product.a.dtype.kind == product.b.dtype.kind == "f"
    if target.persistent and floats and product.a.ndim == 2 and not product.flips[1]:
        return [_by_columns(target, product, formula)]
    few = target.persistent and math.prod(product.shape) * product.depth <= _FEW_TERMS
    if few or is_narrow(product):
        return reduce_kernels(target, *product.as_reduction(), formula)
    return None


def _by_columns(target: GpuTarget, product: Product, formula: Formula) -> GpuKernel:
    rows, weights = product.m, product.b.size

    def turns(groups: int) -> float:
        each, crowd = rows // groups, groups / target.units
        loaded = each // _rows_at_once(each) * weights * product.b.itemsize
        alone = loaded / _BYTES_ALONE + each * weights / _MULTIPLY_ADDS
        return 2 + max(alone * math.ceil(crowd), loaded * crowd / _BYTES_TOGETHER)

    def written(groups: int) -> GpuKernel:
        return _FewRows(target, product, formula, groups).write()

    kernel = written(rows)
    usual = _TILED_TURNS + rows * weights / (target.units * _MULTIPLY_ADDS)
    kernel.cutting = Cutting(rows, usual, turns, written)
    return kernel


def _rows_at_once(count: int) -> int:
    return divisors(count, MOST_ROWS)[-1]


class _FewRows:
    def __init__(self, target: GpuTarget, product: Product, formula: Formula, groups: int) -> None:
        self.product, self.formula, threads = product, formula, target.threads
        sizes = product.m, product.n, product.depth
        self.kernel = GpuKernel(named("rows", sizes), threads, groups, reach=max(sizes))
        self.results = Space.matrix(product.shape).shared_out("row")
        self.lanes = math.gcd(
            self.results.lanes(touched(formula)), self._right(0).lanes([product.b])
        )
        self.depths = self._left(0).lanes([product.a])
        self.each = product.m // groups
        self.rows, self.teams = _rows_at_once(self.each), product.n // self.lanes
        self.across = ceil_div(self.teams, ceil_div(self.teams, threads))
        self.slices = min(threads // self.across, ceil_div(product.depth, LEAST_DEPTH))
        self.sums = [[f"sum{r}_{n}" for n in range(self.lanes)] for r in range(self.rows)]

    def _left(self, row: int) -> Space:
        return Space(self.product.a.shape, **{f"row{row}": [0], "term0": [1]}).shared_out(
            f"row{row}"
        )

    def _right(self, depth: int) -> Space:
        return Space(self.product.b.shape, **{f"term{depth}": [0], "column": [1]})

    def write(self) -> GpuKernel:
        kernel, each, kind = self.kernel, self.each, c_type(self.product.a.dtype)
        with (
            kernel.block(f"for (idx done = 0; done < {each}; done += {self.rows})"),
            kernel.block(f"for (idx left = 0; left < {self.teams}; left += {self.across})"),
        ):
            kernel.add(
                f"const idx slice = lane / {self.across}, team = lane % {self.across};",
                f"const idx column = (left + team) * {self.lanes};",
                *(f"const idx row{r} = group * {each} + done + {r};" for r in range(self.rows)),
                *(f"{kind} {name} = 0;" for names in self.sums for name in names),
            )
            inside = f"column < {self.product.n}" if self.teams % self.across else ""
            with kernel.when(f"slice < {self.slices}", inside):
                self._multiply()
            if self.slices > 1:
                self._add_up_slices()
            with kernel.when("slice == 0", inside):
                for r, names in enumerate(self.sums):
                    with kernel.block():
                        kernel.add(f"const idx row = row{r};")
                        store(kernel, self.formula, self.results, self.lanes, names)
            if self.slices > 1 and self.rows < each:
                kernel.add("LOCAL_BARRIER;")
        return kernel

    def _multiply(self) -> None:
        kernel, a, b, depth = self.kernel, self.product.a, self.product.b, self.product.depth
        step = self.slices * self.depths
        with kernel.block(f"{_FOUR_IN_FLIGHT} for (idx at = 0; at < {depth}; at += {step})"):
            first = f"at + slice * {self.depths}"
            kernel.add(*(f"const idx term{k} = {first} + {k};" for k in range(self.depths)))
            with kernel.when(f"term0 < {depth}" if depth % step else ""):
                weights = [
                    evaluate(kernel, [load(b)], self._right(k), self.lanes)[0]
                    for k in range(self.depths)
                ]
                for r, names in enumerate(self.sums):
                    (factors,) = evaluate(kernel, [load(a)], self._left(r), self.depths)
                    for x, row in zip(factors, weights, strict=True):
                        pairs = zip(names, row, strict=True)
                        kernel.add(*(f"{total} = fma({x}, {w}, {total});" for total, w in pairs))

    def _add_up_slices(self) -> None:
        """Leaves the sums with the first slice."""
        kernel, dtype, width = self.kernel, self.product.a.dtype, self.across * self.lanes
        cells = [kernel.local(dtype, self.slices * width) for _ in self.sums]
        with kernel.when(f"slice < {self.slices}"):
            for cell, names in zip(cells, self.sums, strict=True):
                write(kernel, f"{cell} + lane * {self.lanes}", dtype, names, "LOCAL")
        kernel.add("LOCAL_BARRIER;")
        loop = f"for (idx other = 1; other < {self.slices}; other++)"
        with kernel.when("slice == 0"), kernel.block(loop):
            for cell, names in zip(cells, self.sums, strict=True):
                place = f"{cell} + other * {width} + lane * {self.lanes}"
                values = read(kernel, place, dtype, self.lanes, "LOCAL")
                kernel.add(*(f"{total} += {x};" for total, x in zip(names, values, strict=True)))
