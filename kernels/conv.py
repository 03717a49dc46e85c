"""Two-dimensional convolution, and its two gradients."""

import functools
from collections.abc import Sequence

import numpy as np

from mokosh.engine import Array, WorkflowError, differentiable
from mokosh.engine.array import Host, Shape
from mokosh.engine.cpu.ir import Kernel
from mokosh.engine.cpu.target import Target
from mokosh.engine.gpu.source import GpuKernel, GpuTarget
from mokosh.engine.graph import Memory, emit, result

from .cpu import conv as tuned
from .elementwise import cast
from .expr import common_type
from .formula import FormulaOp
from .gpu.operands import by_channel, matrix, patches, spread
from .gpu.product import product_kernels
from .window import Pair, Window


class WindowOp(FormulaOp):
    def __init__(self, window: Window, operands: Sequence[Array], *outputs: Array) -> None:
        super().__init__(operands, *outputs)
        self.window = window

    def patches(self, x: Host) -> Host:
        """One row for each output pixel, holding the inputs under the window."""
        taps = list(self.window.taps(self.window.pad(x)))
        return np.concatenate(taps, axis=-1).reshape(-1, len(taps) * x.shape[-1])


class Conv(WindowOp):
    def cores(self, memory: Memory) -> Sequence[Host]:
        x, weights = map(memory, self.operands)
        return [(self.patches(x) @ weights.reshape(-1, self.shape[-1])).reshape(self.shape)]

    def cpu(self, target: Target) -> list[Kernel]:
        x, weights = self.operands
        return tuned.forward(target, self.window, x, weights, self.formula)

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        x, weights = self.operands
        left, right = patches(self.window, x), matrix(weights, transposed=True)
        return product_kernels("conv", target, left, right, self.formula)


class ConvByInput(WindowOp):
    def cores(self, memory: Memory) -> Sequence[Host]:
        weights, gradient = map(memory, self.operands)
        padded, rows = self.window.blank(gradient.dtype), gradient.reshape(-1, weights.shape[3])
        matrices = weights.reshape(-1, *weights.shape[2:])
        for tap, block in zip(self.window.taps(padded), matrices, strict=True):
            tap += (rows @ block.T).reshape(tap.shape)
        return [self.window.inside(padded)]

    def cpu(self, target: Target) -> list[Kernel]:
        weights, gradient = self.operands
        return tuned.by_input(target, self.window, gradient, weights, self.formula)

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        weights, gradient = self.operands
        left, right = spread(self.window, gradient), by_channel(weights)
        return product_kernels("conv_by_input", target, left, right, self.formula)


class ConvByWeights(WindowOp):
    split = None

    def cores(self, memory: Memory) -> Sequence[Host]:
        x, gradient = map(memory, self.operands)
        return [(self.patches(x).T @ gradient.reshape(-1, self.shape[-1])).reshape(self.shape)]

    def cpu(self, target: Target) -> list[Kernel]:
        x, gradient = self.operands
        return tuned.by_weights(target, self.window, x, gradient, self.formula)

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        x, gradient = self.operands
        left, right = patches(self.window, x).transposed(), matrix(gradient, transposed=True)
        return product_kernels("conv_by_weights", target, left, right, self.formula)


def conv2d(x: Array, weights: Array, stride: Pair = 1, padding: Pair = 0) -> Array:
    """Slide filters over images, with zeros as padding and no flip of the filters.

    Args:
        x: (batch, height, width, channels).
        weights: (height, width, channels, filters). PyTorch's need `transpose(2, 3, 1, 0)`.
    """
    if weights.ndim != 4 or (x.ndim == 4 and weights.shape[2] != x.shape[3]):
        raise WorkflowError(
            f"{weights!r} cannot filter {x!r}: weights are (height, width, channels, filters)."
        )
    dtype = common_type([x, weights, 1.0])
    x, weights = cast(x, dtype), cast(weights, dtype)
    window = Window.over(x, weights.shape[:2], stride, padding)
    return _complete(window, weights.shape, x, weights, None)


def _complete(
    window: Window, filters: Shape, x: Array | None, weights: Array | None, y: Array | None
) -> Array:
    """Emit the one of the three that is None, from the other two.

    The sum of y * conv(x, weights) is linear in each, and each op is its gradient by one of them.
    So the gradients of all three ops are those same three ops.
    """
    given = [x, weights, y]
    missing = given.index(None)
    operands = [array for array in given if array is not None]
    kind, shape = [
        (ConvByInput, window.images),
        (ConvByWeights, filters),
        (Conv, window.output(filters[3])),
    ][missing]
    batch = y if x is None else x
    rows = None if weights is None or batch is None else batch.rows
    output = result(shape, operands[0].dtype, rows)
    emit(kind(window, operands, output))

    def backward(at: int, gradient: Array) -> Array:
        others = [None if n == at else gradient if n == missing else a for n, a in enumerate(given)]
        return _complete(window, filters, *others)

    rules = [(array, functools.partial(backward, at)) for at, array in enumerate(given)]
    return differentiable(output, *rules)
