"""Sums, means and extremes along axes. Over a batch's first axis, they leave padding out."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mokosh.engine import Array, WorkflowError, differentiable
from mokosh.engine.array import Host, Shape, Storage
from mokosh.engine.cpu.ir import Kernel
from mokosh.engine.cpu.target import Target
from mokosh.engine.graph import Memory, Op, emit, result, storages

from .cpu.nest import Reduction, identity, nest_kernels
from .expr import Expr, Term, apply, compute, extent, load, loads, nodes, select, term
from .formula import FormulaOp, Map, evaluate
from .shapes import live, positions

Axes = int | Sequence[int] | None

_NUMPY = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class Reduce(FormulaOp):
    """Reduces one or more expressions over `domain` in a single pass."""

    split = None

    def __init__(self, reduction: Reduction, domain: Shape, outputs: Sequence[Array]) -> None:
        super().__init__(loads(reduction.values), *outputs)
        self.reduction, self.domain = reduction, domain
        self._inner = nodes(reduction.values)

    def cores(self, memory: Memory) -> Sequence[Host]:
        values, (kind, axes) = (
            compute(self._inner, memory),
            (self.reduction.kind, self.reduction.axes),
        )
        return [
            _NUMPY[kind]
            .reduce(np.broadcast_to(values[value], self.domain), axes, _wide(kind, value))
            .astype(value.dtype)
            .reshape(self.shape)
            for value in self.reduction.values
        ]

    def cpu(self, target: Target) -> list[Kernel]:
        return nest_kernels(self.reduction.kind, target, self.domain, self.formula, self.reduction)

    def fuse(self, producer: Op, shared: Collection[Storage]) -> Op | None:
        if not isinstance(producer, Map) or shared:
            return None
        if storages(producer.writes) & storages(loads(value for _, value in self.formula)):
            return None
        if storages(self.writes) & storages(producer.reads):
            return None
        values = producer.inlined_into(self.reduction.values, self.domain)
        if values is None:
            return None
        fused = copy.copy(self)
        fused.reduction, fused._inner = replace(self.reduction, values=values), nodes(values)
        fused.operands = loads(values)
        return fused.with_formula(self.formula)


def _wide(kind: str, value: Expr) -> np.dtype[np.generic]:
    """numpy adds along an outer axis one row at a time, which float32 cannot take for long."""
    return np.dtype(np.float64) if kind == "sum" and value.dtype.kind == "f" else value.dtype


def reduce(
    kind: str,
    terms: Sequence[Term],
    axis: Axes = None,
    *,
    keepdims: bool = False,
    padding_is_zero: bool = False,
) -> list[Array]:
    """Emit one pass that reduces each of `terms`, with no gradient rule."""
    values = [term(value) for value in terms]
    domain, rows = extent(values)
    axes = resolve(axis, domain)
    if rows is not None and 0 in axes:
        if not padding_is_zero:
            mask = live(domain, rows)
            values = [select(mask, x, term(identity(kind, x.dtype), x.dtype)) for x in values]
        rows = None
    outputs = [result(_shape(domain, axes, keepdims), value.dtype, rows) for value in values]
    emit(Reduce(Reduction(kind, values, axes), domain, outputs))
    return outputs


def resolve(axis: Axes, shape: Shape) -> tuple[int, ...]:
    given = range(len(shape)) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    if any(not -len(shape) <= at < len(shape) for at in given):
        raise WorkflowError(f"an array of shape {shape} has no axis {axis}.")
    return tuple(sorted({at % len(shape) for at in given}))


def _shape(domain: Shape, axes: Sequence[int], keepdims: bool) -> list[int]:
    return [1 if at in axes else n for at, n in enumerate(domain) if keepdims or at not in axes]


def _spread(reduced: Array, x: Array, axes: Sequence[int]) -> Expr:
    """A reduction's result or its gradient, lined up with `x` again."""
    return load(reduced.alias(_shape(x.shape, axes, keepdims=True)))


def _masked(value: Expr, x: Array, axes: Sequence[int]) -> Expr:
    return select(live(x.shape, x.rows), value, 0) if x.rows is not None and 0 in axes else value


def count(x: Array, axes: Sequence[int], dtype: np.dtype[np.generic]) -> Expr:
    """How many live elements a reduction of `x` takes in."""
    total = math.prod(x.shape[at] for at in axes)
    if x.rows is not None and 0 in axes:
        return term(x.rows, dtype) * (total // x.shape[0])
    return term(total, dtype)


def sum_to(gradient: Array, x: Array) -> Array:
    """The gradient of `x`, from that of `x` broadcast and converted."""
    padded = (1,) * (gradient.ndim - x.ndim) + x.shape
    axes = [at for at, length in enumerate(padded) if length != gradient.shape[at]]
    if axes:
        squeeze = x.shape == tuple(_shape(gradient.shape, axes, keepdims=False))
        gradient = reduce("sum", [gradient], axes, keepdims=not squeeze, padding_is_zero=True)[0]
    if gradient.shape != x.shape:
        gradient = gradient.alias(x.shape)
    return gradient if gradient.dtype == x.dtype else evaluate(term(gradient, x.dtype))


def sum(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The sum along `axis`, by default all. Integers and bools are added as int64."""
    axes = resolve(axis, x.shape)
    value = term(x, None if x.dtype.kind == "f" else np.int64)
    (output,) = reduce("sum", [value], axes, keepdims=keepdims)
    return differentiable(
        output, (x, lambda g: evaluate(_masked(_spread(g, x, axes), x, axes), like=x))
    )


def mean(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The mean along `axis`, by default all. That of integers is float32."""
    axes = resolve(axis, x.shape)
    value = term(x, None if x.dtype.kind == "f" else np.float32)
    size = count(x, axes, value.dtype)
    output = evaluate(load(reduce("sum", [value], axes, keepdims=keepdims)[0]) / size)
    return differentiable(
        output, (x, lambda g: evaluate(_masked(_spread(g, x, axes) / size, x, axes), like=x))
    )


def max(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The largest along `axis`, or NaN if there is one. Equals share the gradient."""
    return _extreme("max", x, resolve(axis, x.shape), keepdims)


def min(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The smallest along `axis`, or NaN if there is one. Equals share the gradient."""
    return _extreme("min", x, resolve(axis, x.shape), keepdims)


def _extreme(kind: str, x: Array, axes: Sequence[int], keepdims: bool) -> Array:
    (output,) = reduce(kind, [x], axes, keepdims=keepdims)

    def backward(gradient: Array) -> Array:
        hit = apply("equal", x, _spread(output, x, axes)).cast(x.dtype)
        (ties,) = reduce("sum", [hit], axes, keepdims=True)
        return evaluate(_masked(hit * _spread(gradient, x, axes) / ties, x, axes))

    return differentiable(output, (x, backward))


def argmax(x: Array, axis: int = -1, *, keepdims: bool = False) -> Array:
    """The int32 index of the first largest element along `axis`, or of the first NaN."""
    return _locate("max", x, axis, keepdims)


def argmin(x: Array, axis: int = -1, *, keepdims: bool = False) -> Array:
    """The int32 index of the first smallest element along `axis`, or of the first NaN."""
    return _locate("min", x, axis, keepdims)


def _locate(kind: str, x: Array, axis: int, keepdims: bool) -> Array:
    (best,) = reduce(kind, [x], axis, keepdims=True)
    hit = apply("equal", x, best) | apply("not_equal", x, x)
    place = select(hit, positions(x.shape, axis), x.shape[axis])
    return reduce("min", [place], axis, keepdims=keepdims)[0]
