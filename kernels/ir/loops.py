"""The two ops that are loops over expressions: the elementwise one, and the reduction."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mokosh.engine import Array
from mokosh.engine.cpu.ir import Kernel
from mokosh.engine.cpu.target import Target
from mokosh.engine.gpu.source import GpuKernel, GpuTarget
from mokosh.engine.graph.array import Host, Shape
from mokosh.engine.graph.layout import Layout
from mokosh.engine.graph.recording import Memory, Op, storages
from mokosh.engine.memory.storage import Storage

from ..cpu.nest import nest_kernels
from ..cpu.pointwise import grid_strides
from ..gpu.pointwise import map_kernel
from ..gpu.reduce import reduce_kernels
from ..rewrites.recomputing import recomputed
from .aliasing import any_clash
from .expr import (
    Expr,
    Formula,
    compute,
    extent,
    in_memory,
    load,
    loads,
    loads_among,
    nodes,
    substitute,
)
from .formula import MOST_STORES, FormulaOp
from .onnx import OnnxGraph
from .promotion import has_numpy_types
from .reduction import Reduction

_NUMPY = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


class Map(FormulaOp):
    """An elementwise op: it is all formula, and has no core.

    Attributes:
        traced: It comes from numpy code, whose loops and temporaries are ours to choose.
    """

    split = None
    takes_views = True

    def __init__(self, formula: Formula) -> None:
        self.operands, self.shape = (), formula[0][0].shape
        self.traced = has_numpy_types()
        self._set(formula)

    def cpu(self, target: Target) -> list[Kernel]:
        return nest_kernels("map", target, self.shape, self.formula, free=self.traced)

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        return [map_kernel(target, self.shape, self.formula)]

    def onnx(self, graph: OnnxGraph) -> None:
        for target, value in self.formula:
            if not target.storage.result:
                raise graph.refusal("an assignment")
            if not target.dense:
                name = graph.spread(graph.expression(value), extent([value])[0], target.shape)
                graph.store(target, name)
            elif flat := _flattened(target.shape, value):
                graph.define(target.alias(flat[0]), graph.expression(flat[1]))
            else:
                name = graph.expression(value)
                graph.define(target, graph.spread(name, extent([value])[0], target.shape))

    def inline(self, producer: Op, alone: bool) -> Sequence[Op] | None:
        values = _without(producer, [value for _, value in self.formula], self, self.shape, alone)
        if values is None or any_clash(self.writes, loads(values)):
            return None
        return [self.with_formula(list(zip(self.writes, values, strict=True)))]

    def fuse(self, producer: Op, shared: Collection[Storage]) -> Op | None:
        if not isinstance(producer, FormulaOp) or len(shared) >= MOST_STORES:
            return None
        if producer.shape != self.shape:
            restated = self._in_shape(producer.shape)
            return None if restated is None else restated.fuse(producer, shared)
        overwritten = storages(self.writes)
        if overwritten & storages(producer.operands):
            return None
        loaded = loads_among(self._order)
        dense = all(array.dense for array in (*loaded, *self.writes))
        if not dense and not isinstance(producer, Map | Reduce):
            return None
        if producer.split is not None and not all(
            grid_strides(array.shape, self.shape, producer.split) for array in loaded
        ):
            return None
        values = producer.inlined_into(
            [value for _, value in self.formula], self._order, self.shape
        )
        if values is None:
            return None
        replaced = {(target.storage, target.layout) for target in self.writes}
        earlier = [
            (target, value)
            for target, value in producer.formula
            if target.storage in shared and (target.storage, target.layout) not in replaced
        ]
        fused = producer.with_formula([*earlier, *zip(self.writes, values, strict=True)])
        touched = [*fused.reads, *fused.writes]
        if not all(array.dense for array in touched) and any_clash(fused.writes, touched):
            return None
        return fused

    def _in_shape(self, shape: Shape) -> "Map | None":
        """The same op over a shape that differs only in axes of length 1; or None."""
        if [n for n in shape if n > 1] != [n for n in self.shape if n > 1]:
            return None

        def seen(array: Array) -> Array:
            wide = array.layout.broadcast(self.shape)
            steps = (step for n, step in zip(wide.shape, wide.strides, strict=True) if n > 1)
            strides = [next(steps) if length > 1 else 0 for length in shape]
            return array.seen_as(Layout.of(shape, strides, wide.offset).unbroadcast())

        values = substitute([value for _, value in self.formula], lambda x: load(seen(x)))
        op = copy.copy(self)
        op.shape = shape
        op._set([(x.alias(shape), value) for x, value in zip(self.writes, values, strict=True)])
        return op


class ComplexMap(Op):
    """A Map that moves complex numbers, for which there are no kernels."""

    takes_views = takes_complex = True

    def __init__(self, formula: Formula) -> None:
        self._map = Map(formula)
        self.reads, self.writes = self._map.reads, self._map.writes

    def reference(self, memory: Memory) -> None:
        self._map.reference(memory)


class Reduce(FormulaOp):
    """Reduces one or more expressions in a single pass. Each gives a core.

    Attributes:
        domain: The shape that the expressions are broadcast to.
        reduction: Has the `kind` ("sum", "prod", "max" or "min"), the `values` and the `axes`.
    """

    split = None
    takes_views = True

    def __init__(self, reduction: Reduction, domain: Shape, outputs: Sequence[Array]) -> None:
        self.reduction, self.domain = reduction, domain
        self._inner, self.traced = nodes(reduction.values), has_numpy_types()
        super().__init__(in_memory(loads(reduction.values)), *outputs)
        for output, value in zip(outputs, reduction.values, strict=True):
            output.storage.weak = value.weak

    def _set(self, formula: Formula) -> None:
        super()._set(formula)
        self.weak_float64 |= any(node.weak for node in self._inner)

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
        name, reduction = self.reduction.kind, self.reduction
        return nest_kernels(name, target, self.domain, self.formula, reduction, free=self.traced)

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        return reduce_kernels(target, self.domain, self.reduction, self.formula)

    def onnx_cores(self, graph: OnnxGraph) -> list[str]:
        kind, totals = f"Reduce{self.reduction.kind.title()}", []
        for value in self.reduction.values:
            whole = graph.spread(graph.expression(value), extent([value])[0], self.domain)
            axes = graph.constant(self.reduction.axes)
            narrow = value.dtype.kind != "f" and value.dtype not in (np.int32, np.int64)
            whole = graph.cast(whole, np.int64) if narrow else whole  # runtimes lack the others
            keeps = int(len(self.shape) == len(self.domain))
            total = graph.node(kind, whole, axes, keepdims=keeps, noop_with_empty_axes=1)
            totals.append(graph.cast(total, value.dtype) if narrow else total)
        return totals

    def fuse(self, producer: Op, shared: Collection[Storage]) -> Op | None:
        if not isinstance(producer, Map) or shared:
            return None
        if storages(producer.writes) & storages(loads(value for _, value in self.formula)):
            return None
        if storages(self.writes) & storages(producer.reads):
            return None
        values = producer.inlined_into(self.reduction.values, self._inner, self.domain)
        return None if values is None else self.with_values(values)

    def inline(self, producer: Op, alone: bool) -> Sequence[Op] | None:
        values = _without(producer, self.reduction.values, self, self.domain, alone)
        if values is None or storages(self.writes) & storages(loads(values)):
            return None
        return [self.with_values(values)]

    def with_values(self, values: Sequence[Expr]) -> "Reduce":
        fused = copy.copy(self)
        fused.reduction, fused._inner = replace(self.reduction, values=values), nodes(values)
        fused.operands = in_memory(loads(values))
        return fused.with_formula(self.formula)


def _without(
    producer: Op, values: Sequence[Expr], reader: Map | Reduce, domain: Shape, alone: bool
) -> list[Expr] | None:
    if type(producer) is not Map or len(producer.formula) > 1:
        return None
    return recomputed(values, domain, producer.formula[0], alone=alone, traced=reader.traced)


def _wide(kind: str, value: Expr) -> np.dtype[np.generic]:
    """numpy adds along an outer axis one row at a time, which float32 cannot take for long."""
    return np.dtype(np.float64) if kind == "sum" and value.dtype.kind == "f" else value.dtype


def _flattened(shape: Shape, value: Expr) -> tuple[Shape, Expr] | None:
    """The same on whole samples, if the last axis is 1: onnxruntime broadcasts along it singly."""
    arrays = loads([value])
    if len(shape) < 3 or shape[-1] > 1 or not any(x.shape == shape for x in arrays):
        return None
    if any(x.shape not in (shape, shape[1:], (), (1,)) or not x.dense for x in arrays):
        return None
    flat = (shape[0], math.prod(shape[1:]))
    views = {x: x.alias(flat if x.shape == shape else (x.size,)) for x in arrays}
    return flat, substitute([value], lambda x: load(views[x]))[0]
