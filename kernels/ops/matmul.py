"""The matrix product, of two matrices or of two stacks of them."""

import math
from collections.abc import Sequence

import numpy as np

from mokosh.engine import Array, WorkflowError, differentiable
from mokosh.engine.cpu.ir import Kernel
from mokosh.engine.cpu.target import Target
from mokosh.engine.gpu.source import GpuKernel, GpuTarget
from mokosh.engine.graph.array import Counts, Host, Shape
from mokosh.engine.graph.recording import Memory, emit, result

from ..cpu import matmul as cpu
from ..gpu import product as gpu
from ..gpu.operands import Operand
from ..gpu.untiled import is_narrow, untiled_kernels
from ..ir.calculus import evaluate, fewest_rows, in_kind, zeros
from ..ir.expr import common_kind, load
from ..ir.formula import FormulaOp
from ..ir.onnx import OnnxGraph
from ..ir.promotion import FLOAT32, Kind
from ..ir.views import permuted, view
from ..products.geometry import Product
from ..products.layouts import (
    memory_order,
    regrouped,
    swapped,
    unpadded,
    with_counts,
    without_axes,
)

Flips = tuple[bool, bool]

FEW_ROWS = 32  # matrices with fewer are worth copying into one, which packs their factor once


class MatMul(FormulaOp):
    """The product of two matrices of floats or integers, or of two stacks of matrices.

    Its core is `np.moveaxis(np.matmul(*operands), -2, rows.start).reshape(shape)`.

    Attributes:
        operands: Views with equally many axes, in which one of the last two strides is 1.
        rows: The axes of `shape` that the product's rows are spread over.
        flips: Says of each operand whether its columns are contiguous, and not its rows.
        fixed_order: The CPU may not take another way than the register tile, even if that is
            quicker. Networks' results depend on the order of their sums.
    """

    takes_views = True

    def __init__(
        self, a: Array, b: Array, output: Array, rows: range, flips: Flips, fixed_order: bool
    ) -> None:
        super().__init__([a, b], output)
        self.rows, self.flips, self.fixed_order = rows, flips, fixed_order
        if a.ndim > 2:
            self.split = None

    def cores(self, memory: Memory) -> Sequence[Host]:
        product = np.matmul(*map(memory, self.operands))
        if product.ndim > 2:
            product = np.moveaxis(product, -2, self.rows.start)
        return [product.reshape(self.shape)]

    def geometry(self) -> Product:
        a, b = self.operands
        return Product(a, b, self.flips, self.shape, self.rows, self.fixed_order)

    def cpu(self, target: Target) -> list[Kernel]:
        return cpu.matmul_kernels(target, self.geometry(), self.formula)

    def gpu_operands(self) -> tuple[Operand, Operand] | None:
        product = self.geometry()
        return None if is_narrow(product) else gpu.matmul_operands(product)

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        product = self.geometry()
        untiled = untiled_kernels(target, product, self.formula)
        return untiled or gpu.matmul_kernels(target, product, self.formula)

    def onnx_cores(self, graph: OnnxGraph) -> list[str]:
        dtype, rank = self.operands[0].dtype, self.operands[0].ndim
        if rank == 2 < len(self.shape) and self.shape[-1] == self.operands[1].shape[-1]:
            a, b = self.operands  # with the result's axes, so that what follows can be fused again
            if (rows := a.layout.reshaped((*self.shape[:-1], a.shape[-1]))) is not None:
                return [_onnx_matmul(graph, [graph.value(a.seen_as(rows)), graph.value(b)], dtype)]
        names = [graph.value(x) for x in self.geometry().lying()]
        if dtype.kind == "f" and rank == 2:
            name = graph.node("Gemm", *names, transA=int(self.flips[0]), transB=int(self.flips[1]))
        else:
            swap = [*range(rank - 2), rank - 1, rank - 2]
            pairs = zip(names, self.flips, strict=True)
            names = [graph.transposed(x, swap) if flip else x for x, flip in pairs]
            name = _onnx_matmul(graph, names, dtype)
        if rank < len(self.shape):
            return [graph.reshaped(name, self.shape)]
        if self.rows.start < rank - 2:
            order = [*range(rank - 2), rank - 1]
            order.insert(self.rows.start, rank - 2)
            name = graph.transposed(name, order)
        return [name]


def _onnx_matmul(graph: OnnxGraph, names: Sequence[str], dtype: np.dtype[np.generic]) -> str:
    if dtype.kind == "f":
        return graph.node("MatMul", *names)
    # Runtimes multiply only wide integers.
    wide = [graph.node("Cast", x, to=graph.element_type(np.int64)) for x in names]
    return graph.node("Cast", graph.node("MatMul", *wide), to=graph.element_type(dtype))


def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """The product of `a` (..., m, k) and `b` (..., k, n), either of which may be a vector (k,).

    The leading axes broadcast, as in numpy. Transposing is free, and so is any view in which one
    of the last two strides is 1. A product that sums over a batch's axis leaves the padding out.
    Integers stay integers, which wrap.
    """
    flips = transpose_a and a.ndim > 1, transpose_b and b.ndim > 1
    stack = check_shapes(a, b, flips)
    if a.ndim == 1 or b.ndim == 1:
        return _with_vector(a, b, flips)
    kind = common_kind([a, b])
    shape = (*stack, a.shape[-1 if flips[0] else -2], b.shape[-2 if flips[1] else -1])
    counts, inner = _counts(a, b, flips, shape)
    if not a.size or not b.size:
        return zeros(shape, load(a) * b, counts)
    # A sum of zeros and ones is above zero exactly if one of them is, however it is rounded.
    working = Kind(FLOAT32) if kind.dtype.kind == "b" else kind
    a, b = in_kind(a, working), in_kind(b, working)
    if inner is not None:
        if flips[0] or a.ndim - 1 in a.counts:
            a = unpadded(a, {a.ndim - (2 if flips[0] else 1): inner})
        b = unpadded(b, {b.ndim - (1 if flips[1] else 2): inner})
    heads = None if flips[1] else b
    product = _product(a, b, flips, counts, like=heads)
    return evaluate(load(product) > 0) if kind.dtype.kind == "b" else product


def check_shapes(a: Array, b: Array, flips: Flips = (False, False)) -> Shape:
    """The shape that the stacks broadcast to, if the two can be multiplied."""
    problem = "they must be matrices whose inner lengths agree"
    if a.ndim and b.ndim and a.shape[-2 if flips[0] else -1] == b.shape[-2:][int(flips[1])]:
        try:
            return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            problem = "the axes before their last two do not broadcast together"
    left = f"{a!r} transposed" if flips[0] else repr(a)
    right = f"{b!r} transposed" if flips[1] else repr(b)
    raise WorkflowError(f"cannot multiply {left} by {right}: {problem}.")


def _with_vector(a: Array, b: Array, flips: Flips) -> Array:
    left, right = (view(x, (x.size, 1), x.counts) if x.ndim == 1 else x for x in (a, b))
    product = matmul(left, right, transpose_a=flips[0] or a.ndim == 1, transpose_b=flips[1])
    dropped = [product.ndim + at for at, x in ((-2, a), (-1, b)) if x.ndim == 1]
    return without_axes(product, dropped)


def _counts(a: Array, b: Array, flips: Flips, shape: Shape) -> tuple[Counts, Array | None]:
    """The live places along the product's axes, and along the axis that it sums over."""
    rank, found = len(shape), dict[int | None, Array | None]()
    for x, flip, last_two in ((a, flips[0], (rank - 2, None)), (b, flips[1], (None, rank - 1))):
        axes = [*range(rank - x.ndim, rank - 2), *(last_two[::-1] if flip else last_two)]
        for at, count in x.counts.items():
            axis = axes[at]
            if axis is None or x.shape[at] == shape[axis]:  # a lone row is always live
                found[axis] = fewest_rows([found.get(axis), count])
    counts = {axis: x for axis, x in found.items() if axis is not None and x is not None}
    return counts, found.get(None)


def _product(a: Array, b: Array, flips: Flips, counts: Counts, like: Array | None) -> Array:
    """No masks here: a gradient is zero in the padding already.

    If `like` has heads cut out of a wider axis, the result lies as they do, so that they can be
    joined again with no copy.
    """
    (a, flip_a), (b, flip_b) = _as_it_lies(a, flips[0]), _as_it_lies(b, flips[1])
    fixed_order = a.ndim == b.ndim == 2 and flips == (flip_a, flip_b)
    stored, order = _emit(a, b, (flip_a, flip_b), like, fixed_order=fixed_order)
    stored.counts = {order.index(at): count for at, count in counts.items()}

    def in_order(x: Array) -> Array:
        return x if order == sorted(order) else permuted(x, np.argsort(order).tolist())

    def by_a(g: Array) -> Array:
        if flip_a:
            return _gradient(a, b, in_order(g), (flip_b, True))
        return _gradient(a, in_order(g), b, (False, not flip_b))

    def by_b(g: Array) -> Array:
        if flip_b:
            return _gradient(b, in_order(g), a, (True, flip_a))
        return _gradient(b, a, in_order(g), (not flip_a, False))

    return in_order(differentiable(stored, (a, by_a), (b, by_b)))


def _as_it_lies(x: Array, flip: bool) -> tuple[Array, bool]:
    """An operand with contiguous rows, and whether that is to be transposed. Its gradient has
    the layout of the memory under a transposed view, and so fuses with a solver's update."""
    if x.shape[-1] == 1 or x.layout.strides[-1] == 1:
        return x, flip
    if x.shape[-2] == 1 or x.layout.strides[-2] == 1:
        return swapped(x), not flip
    return x.compact(), flip


def _emit(
    a: Array, b: Array, flips: Flips, like: Array | None, *, fixed_order: bool
) -> tuple[Array, list[int]]:
    """Returns the product, with no gradient, and the order in which it has its axes."""
    a, b = (with_counts(x, {}) for x in (a, b))
    a, b = swapped(a) if flips[0] else a, swapped(b) if flips[1] else b
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    rank, tall = len(shape), (a.size // a.shape[-1], a.shape[-1])
    order = list(range(rank))
    if math.prod(b.shape[:-2]) == 1 and (a.shape[-2] < FEW_ROWS or a.layout.reshaped(tall)):
        if a.ndim > 2:
            a, flip = _as_it_lies(view(a, tall), False)
            a, flips = swapped(a) if flip else a, (flip, flips[1])
        output = result(shape, a.dtype)
        emit(MatMul(a, view(b, b.shape[-2:]), output, range(rank - 1), flips, fixed_order))
        return output, order

    if like is not None and like.shape[:-2] == shape[:-2]:
        order = memory_order(like) if memory_order(like)[-1] == rank - 1 else order
    axes, row = [*(at for at in order if at < rank - 2), rank - 2, rank - 1], order.index(rank - 2)
    a, b = (permuted(_with_rank(x, rank), axes) for x in (a, b))
    output = result([shape[at] for at in order], a.dtype)
    emit(MatMul(a, b, output, range(row, row + 1), flips, fixed_order))
    return output, order


def _with_rank(x: Array, rank: int) -> Array:
    return view(x, (1,) * (rank - x.ndim) + x.shape)


def _gradient(x: Array, left: Array, right: Array, flips: Flips) -> Array:
    """A product in the shape of `x`. The axes along which `x` was broadcast join the depth."""
    rank = max(left.ndim, right.ndim)
    stack, extra = np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), rank - x.ndim
    summed = [at for at, n in enumerate(stack) if at < extra or x.shape[at - extra] != n]

    def deepened(y: Array, depth_first: bool) -> Array:
        y = _with_rank(with_counts(y, {}), rank)
        kept = [at for at in range(rank - 2) if at not in summed]
        outer = [1 if at in summed else y.shape[at] for at in range(extra, rank - 2)]
        times, (height, width) = math.prod(y.shape[at] for at in summed), y.shape[-2:]
        if depth_first:
            return regrouped(
                y, [*kept, *summed, rank - 2, rank - 1], (*outer, times * height, width)
            )
        return regrouped(y, [*kept, rank - 2, *summed, rank - 1], (*outer, height, times * width))

    if summed:
        left, right = deepened(left, flips[0]), deepened(right, not flips[1])
    return _product(left, right, flips, x.counts, like=x)
