"""Kernels that move values about: gathers, joins and transposes."""

import itertools
import math
from collections.abc import Sequence

from mokosh.engine import Array
from mokosh.engine.gpu.source import GpuKernel, GpuTarget, c_type
from mokosh.engine.integers import ceil_div

from ..ir.expr import Formula
from ..ir.spans import Span
from .pointwise import named, read, store, sweep, touched
from .space import Space, offset, strides

SIDE = 32  # of a transposed tile: a warp reads or writes one whole row of it


def take_kernel(
    target: GpuTarget,
    parts: Sequence[Array],
    indices: Array,
    formula: Formula,
    window: tuple[Array, Array, int] | None = None,
) -> GpuKernel:
    """`parts` hold the source's rows, one part after another. For `window`, see `TakeWindows`."""
    shape, dtype = formula[0][0].shape, parts[0].dtype
    space, width = Space.matrix(shape, 1).shared_out("row", "column"), math.prod(shape[1:])
    lanes = space.lanes(touched(formula))
    count = sum(part.shape[0] for part in parts)
    with sweep(named("take", shape), target, math.prod(shape), lanes, turns=2) as kernel:
        kernel.add(f"const idx row = element / {width}, column = element % {width};")
        kernel.add(f"u64 pick = {_clipped(kernel, indices, 'row', count)};")
        kernel.add(f"GLOBAL const {c_type(dtype)} *source = {kernel.pointer(parts[0])};")
        if len(parts) > 1:
            kernel.add("const u64 whole = pick;")
        start = 0
        for before, part in itertools.pairwise(parts):
            start += before.shape[0]
            with kernel.when(f"whole >= {start}"):
                kernel.add(f"source = {kernel.pointer(part)};", f"pick = whole - {start};")
        kernel.add(f"source += (idx)pick * {math.prod(parts[0].shape[1:])};")
        if window is None:
            values = read(kernel, "source + column", dtype, lanes)
        else:
            values = [_pixel(kernel, parts[0], *window, f"(column + {n})") for n in range(lanes)]
        store(kernel, formula, space, lanes, values)
    return kernel


def _pixel(
    kernel: GpuKernel, source: Array, rows: Array, columns: Array, bits: int, at: str
) -> str:
    """Element `at` of this sample's window."""
    height, width, mask = rows.shape[1], columns.shape[1], (1 << bits) - 1
    channels = math.prod(source.shape[3:])
    y = kernel.let("u32", f"{kernel.pointer(rows)}[row * {height} + {at} / {width * channels}]")
    x = kernel.let("u32", f"{kernel.pointer(columns)}[row * {width} + {at} / {channels} % {width}]")
    place = f"((idx)({y} & {mask}) * {source.shape[2]} + ({x} & {mask})) * {channels}"
    value = f"({y} & {x}) > {mask} ? 0 : source[{place} + {at} % {channels}]"
    return kernel.let(c_type(source.dtype), value)


def transpose_kernel(
    target: GpuTarget, x: Array, axes: Sequence[int], formula: Formula
) -> GpuKernel:
    """`x` with its axes in the order `axes`, as the core of `formula`."""
    shape = formula[0][0].shape
    steps = [strides(x.shape, x.shape)[axis] for axis in axes]
    long = [at for at, length in enumerate(shape) if length > 1]
    if long and steps[long[-1]] > 1 and min(shape[long[-1]], shape[steps.index(1)]) >= SIDE // 4:
        return _through_tiles(target, x, steps, steps.index(1), long[-1], formula)
    with sweep(named("transpose", shape), target, x.size, 1) as kernel:
        value = read(kernel, f"{kernel.pointer(x)} + {offset('element', shape, steps)}", x.dtype, 1)
        store(kernel, formula, Space.flat(shape, "element"), 1, value)
    return kernel


def _through_tiles(
    target: GpuTarget, x: Array, steps: Sequence[int], down: int, across: int, formula: Formula
) -> GpuKernel:
    """Reads run along the result's axis `down`, and writes along its axis `across`."""
    shape = formula[0][0].shape
    others = [at for at in range(len(shape)) if at not in (down, across)]
    rows, columns = ceil_div(shape[down], SIDE), ceil_div(shape[across], SIDE)
    groups = rows * columns * math.prod(shape[at] for at in others)
    kernel = GpuKernel(named("transpose", shape), target.threads, groups)
    tile = kernel.local(x.dtype, SIDE * (SIDE + 1))  # the odd pitch spreads a column over the banks
    kernel.add(
        f"const idx left = group % {columns} * {SIDE}, top = group / {columns} % {rows} * {SIDE};",
        f"const idx rest = group / {rows * columns};",
    )
    start = offset("rest", [shape[at] for at in others], [steps[at] for at in others])
    for reading, (i, j) in ((True, "%/"), (False, "/%")):
        with kernel.block(f"for (idx at = lane; at < {SIDE * SIDE}; at += {target.threads})"):
            kernel.add(f"const idx row = top + at {i} {SIDE}, column = left + at {j} {SIDE};")
            cell = f"{tile}[at {i} {SIDE} * {SIDE + 1} + at {j} {SIDE}]"
            with kernel.when(f"row < {shape[down]}", f"column < {shape[across]}"):
                if reading:
                    place = f"{start} + row + column * {steps[across]}"
                    kernel.add(f"{cell} = {kernel.pointer(x)}[{place}];")
                else:
                    space = Space(shape, rest=others, row=[down], column=[across])
                    store(kernel, formula, space, 1, [cell])
        if reading:
            kernel.add("LOCAL_BARRIER;")
    return kernel


def join_kernel(target: GpuTarget, spans: Sequence[Span], axis: int, formula: Formula) -> GpuKernel:
    """`spans`, one after another along `axis`, as the core of `formula`."""
    shape = formula[0][0].shape
    space = Space.matrix(shape, axis).shared_out("row", "column")
    rows, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    arrays = [span.array for span in spans if span.array is not None]
    edges = [*(n for span in spans for n in span[1:]), *(x.shape[axis] for x in arrays)]
    lanes = math.gcd(space.lanes(touched(formula)), *(edge * inner for edge in edges))
    with sweep(named("join", shape), target, math.prod(shape), lanes, turns=1) as kernel:
        width, values, column = shape[axis] * inner, [f"value{at}" for at in range(lanes)], 0
        kernel.add(f"const idx row = element / {width}, column = element % {width};")
        kernel.add(*(f"{c_type(arrays[0].dtype)} {value} = 0;" for value in values))
        for array, first, length in spans:
            if array is not None:
                with kernel.when(f"column - {column} < {length * inner}"):  # it wraps if below
                    place = f"(row * {array.shape[axis]} + {first}) * {inner} + (column - {column})"
                    grain = rows if array.nbytes == array.storage.nbytes else 1
                    pointer = kernel.pointer(array, grain=grain)
                    found = read(kernel, f"{pointer} + {place}", array.dtype, lanes)
                    kernel.add(*(f"{a} = {b};" for a, b in zip(values, found, strict=True)))
            column += length * inner
        store(kernel, formula, space, lanes, values)
    return kernel


def _clipped(kernel: GpuKernel, indices: Array, at: str, count: int) -> str:
    """An index as a u64 below `count`: from the end if negative, and else the nearest."""
    index = kernel.let(c_type(indices.dtype), f"{kernel.pointer(indices)}[{at}]")
    if indices.dtype.kind == "i":
        index = kernel.let("i64", f"{index} < 0 ? (i64){index} + {count} : {index}")
    most = f"(u64){count - 1}"
    return f"{index} <= 0 ? 0 : (u64){index} < {most} ? (u64){index} : {most}"
