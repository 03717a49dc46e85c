"""A gather on a GPU, and the finding of places that it shares with the scatters."""

import math

from mokosh.engine import Array
from mokosh.engine.gpu.source import GpuKernel, GpuTarget

from ..gpu.pointwise import evaluate, named, read, store, sweep, touched
from ..gpu.space import Space
from ..ir.expr import Expr, Formula, loads
from .places import Places


def gather_kernel(target: GpuTarget, table: Array, places: Places, formula: Formula) -> GpuKernel:
    """The elements of `table` at `places`, as the core of `formula`."""
    space = Space.flat(places.domain, "element").shared_out("element")
    count, lanes = math.prod(places.domain), _lanes(table, places, formula, space)
    with sweep(named("gather", places.domain), target, count, lanes, turns=2) as kernel:
        sound(kernel, places, space)
        address = f"{kernel.pointer(table)} + {place_in(kernel, table, places, space)}"
        store(kernel, formula, space, lanes, read(kernel, address, table.dtype, lanes))
    return kernel


def _lanes(table: Array, places: Places, formula: Formula, space: Space) -> int:
    """Whole rows move as vectors, if each is aligned."""
    window, indices = places.window(table), loads(places.roots)
    if space.is_uniform(window) or not all(map(space.is_uniform, indices)):
        return 1
    pairs = zip(places.picks, table.layout.strides, strict=True)
    strides = [stride for pick, stride in pairs if isinstance(pick, Expr)]
    return math.gcd(space.lanes([window, *indices, *touched(formula)]), *strides)


def value_of(kernel: GpuKernel, root: Expr | None, space: Space) -> str:
    """The name of one element of `root`; for None, an empty condition."""
    return "" if root is None else evaluate(kernel, [root], space, 1)[0][0]


def place_in(kernel: GpuKernel, table: Array, places: Places, space: Space) -> str:
    """The name of the current element's offset in the storage of `table`."""
    offset = value_of(kernel, places.offset(table), space)
    return kernel.let("idx", f"(idx)({space.offset(places.window(table))}) + (idx){offset}")


def sound(kernel: GpuKernel, places: Places, space: Space) -> None:
    """Set the alarm if the current element's index is out of range."""
    wrong = places.wrong
    if wrong is not None and places.alarm is not None:
        with kernel.when(value_of(kernel, wrong, space)):
            kernel.add(f"{kernel.pointer(places.alarm, write=True)}[0] = 1;")
