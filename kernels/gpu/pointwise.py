"""Writes expressions and formulas into a kernel, for a few neighbouring elements at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mokosh.engine import Array
from mokosh.engine.gpu.launches.sweep import sweep as sweep
from mokosh.engine.gpu.source import GpuKernel, GpuTarget, c_type
from mokosh.engine.graph.array import Shape
from mokosh.engine.integers import ceil_div
from mokosh.engine.memory.storage import Counting

from ..ir.expr import FUNCTIONS, Expr, Formula, loads, nodes
from ..ir.promotion import Types
from .bfloat16 import is_bfloat16
from .space import Space

Lanes = Sequence[str]
"""The C expression for each element of a vector."""


def call(function: str, dtype: np.dtype[Any], *args: str) -> str:
    """A function of `Expr`, as C. `dtype` is that of its result; `args` are plain names."""
    entry = FUNCTIONS[function]
    if dtype.kind == "f":
        return entry.c.format(*args)
    text = (entry.c_integer or entry.c).format(*args, u="u64" if dtype.itemsize == 8 else "u32")
    if dtype.kind == "b" and entry.types is Types.SAME:  # a bool must stay 0 or 1
        text = f"({text}) != 0"
    return f"({c_type(dtype)})({text})"


def literal(value: float, dtype: np.dtype[Any]) -> str:
    if dtype.kind != "f":
        return f"({c_type(dtype)}){int(value) % 256**dtype.itemsize:#x}U"
    if math.isfinite(value):
        return f"({float(value)!r}f)" if dtype.itemsize == 4 else f"({float(value)!r})"
    name = "NOT_A_NUMBER" if math.isnan(value) else "INF" if value > 0 else "-INF"
    return f"({c_type(dtype)})({name})"


def read(
    kernel: GpuKernel, address: str, dtype: np.dtype[Any], lanes: int, at: str = "GLOBAL"
) -> Lanes:
    """Load a vector. `at` is its address space."""
    kind = c_type(dtype, lanes)
    name = kernel.let(kind, f"*({at} const {kind} *)({address})")
    return [name] if lanes == 1 else [f"{name}.{part}" for part in "xyzw"[:lanes]]


def write(kernel: GpuKernel, address: str, dtype: Any, values: Lanes, at: str = "GLOBAL") -> None:
    kind = c_type(dtype, len(values))
    place = f"*({at} {kind} *)({address})"
    if len(values) == 1:
        kernel.add(f"{place} = {values[0]};")
    else:
        parts = " ".join(f"t.{part} = {x};" for part, x in zip("xyzw", values, strict=False))
        kernel.add(f"{{ {kind} t; {parts} {place} = t; }}")


def fetch(kernel: GpuKernel, array: Array, offset: str, lanes: int, grain: int = 1) -> Lanes:
    """Load a vector from an array. Those of bfloat16 give float32."""
    address = f"{kernel.pointer(array, grain=grain)} + {offset}"
    if not is_bfloat16(array):
        return read(kernel, address, array.dtype, lanes)
    words = read(kernel, address, np.dtype("u4" if lanes > 1 else "u2"), ceil_div(lanes, 2))
    bits = [half for word in words for half in (f"(u32){word} << 16", f"{word} & 0xffff0000U")]
    return [kernel.let("f32", f"__int_as_float({half})") for half in bits[:lanes]]


def put(kernel: GpuKernel, array: Array, offset: str, values: Lanes, grain: int = 1) -> None:
    """Store a vector in an array, rounded if that is of bfloat16."""
    address = f"{kernel.pointer(array, write=True, grain=grain)} + {offset}"
    if is_bfloat16(array):
        write_rounded(kernel, address, values)
    else:
        write(kernel, address, array.dtype, values)


def write_rounded(kernel: GpuKernel, address: str, values: Lanes) -> None:
    """Store float32 values as bfloat16. Only CUDA can."""
    if len(values) == 1:
        write(kernel, address, np.uint16, [f"(u16)pack_bf16({values[0]}, 0)"])
    else:
        pairs = zip(values[::2], values[1::2], strict=True)
        write(kernel, address, np.uint32, [f"pack_bf16({low}, {high})" for low, high in pairs])


def evaluate(
    kernel: GpuKernel, roots: Sequence[Expr], space: Space, lanes: int, cores: Sequence[Lanes] = ()
) -> list[Lanes]:
    """Compute `lanes` elements of each root."""
    loaded = {}
    for array in loads(roots):
        width = 1 if space.is_uniform(array) else lanes
        if isinstance(array.storage, Counting):
            first = kernel.let("i32", f"(i32)({space.offset(array)})")
            places = [kernel.let("i32", f"{first} + {lane}") for lane in range(width)]
            loaded[array] = places * (lanes // width)
            continue
        vector = fetch(kernel, array, space.offset(array), width, space.grain(array))
        loaded[array] = list(vector) * (lanes // width)
    values: dict[Expr, Lanes] = {}
    for node in nodes(roots):
        if node.function == "load":
            values[node] = loaded[node.value]
        elif node.function == "constant":
            values[node] = [literal(node.value, node.dtype)] * lanes
        elif node.function == "core":
            values[node] = cores[node.value]
        else:
            texts = [
                _text(node, args) for args in zip(*map(values.__getitem__, node.args), strict=True)
            ]
            names = {text: kernel.let(c_type(node.dtype), text) for text in dict.fromkeys(texts)}
            values[node] = [names[text] for text in texts]
    return [values[root] for root in roots]


def _text(node: Expr, args: Sequence[str]) -> str:
    if node.function != "cast":
        return call(node.function, node.dtype, *args)
    return f"{args[0]} != 0" if node.dtype.kind == "b" else f"({c_type(node.dtype)}){args[0]}"


def touched(formula: Formula) -> list[Array]:
    return [*loads(value for _, value in formula), *(target for target, _ in formula)]


def store(kernel: GpuKernel, formula: Formula, space: Space, lanes: int, *cores: Lanes) -> None:
    """Apply a formula to `lanes` elements."""
    values = evaluate(kernel, [value for _, value in formula], space, lanes, cores)
    for (target, _), value in zip(formula, values, strict=True):
        put(kernel, target, space.offset(target), value, space.grain(target))


def named(kind: str, shape: Shape) -> str:
    return f"{kind}_{'x'.join(map(str, shape)) or 1}"


def map_kernel(target: GpuTarget, shape: Shape, formula: Formula) -> GpuKernel:
    space = Space.flat(shape, "element").shared_out("element")
    lanes = space.lanes(touched(formula))
    if target.persistent and math.prod(shape[1:]) <= target.threads:
        lanes = 1  # a group may have a single row, and the step waits for its slowest thread
    with sweep(named("map", shape), target, math.prod(shape), lanes, turns=1) as kernel:
        store(kernel, formula, space, lanes)
    return kernel
