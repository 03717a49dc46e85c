"""Convolution of series, images and volumes: plain, grouped and transposed, with gradients."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mokosh.engine import Array, WorkflowError, differentiable
from mokosh.engine.cpu.ir import Kernel
from mokosh.engine.cpu.target import Target
from mokosh.engine.errors import whole_number
from mokosh.engine.gpu.source import GpuKernel, GpuTarget
from mokosh.engine.graph.array import Host, Shape
from mokosh.engine.graph.recording import Memory, emit, result

from ..cpu.windows import conv as tuned
from ..gpu.operands import Operand, by_channel, matrix, patches, spread
from ..gpu.product import product_kernels
from ..ir.calculus import broadcast, in_kind
from ..ir.expr import common_kind
from ..ir.onnx import OnnxGraph
from ..ir.promotion import Types
from ..ir.views import view
from ..ir.window import (
    AXES,
    SAMPLES,
    Padding,
    Sizes,
    Window,
    WindowOp,
    padding_ends,
    per_axis,
    reach_of,
    require_samples,
)
from .concatenate import concatenate, narrow
from .depthwise import Depthwise, DepthwiseByInput, DepthwiseByWeights
from .elementwise import where

LEAST_CHANNELS = 16  # groups narrower than this are merged, as the tiles would be half empty


class AnyConv(WindowOp):
    """Its operands are (batch, ..., channels), and weights (*size, channels, filters)."""

    weights_at = 1

    def cores(self, memory: Memory) -> Sequence[Host]:
        x, weights = map(memory, self.operands)
        return [(self.patches(x) @ weights.reshape(-1, self.shape[-1])).reshape(self.shape)]

    def cpu(self, target: Target) -> list[Kernel]:
        x, weights = self.operands
        return tuned.forward(target, self.window, x, weights, self.formula)

    def gpu_operands(self) -> tuple[Operand, Operand]:
        x, weights = self.operands
        return patches(self.window, x), matrix(weights, transposed=True)

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        return product_kernels("conv", target, *self.gpu_operands(), self.formula)

    def onnx_cores(self, graph: OnnxGraph) -> list[str]:
        return [self.onnx_window(graph, "Conv", *self.operands, group=1)]


class AnyConvByInput(WindowOp):
    """The gradient of `AnyConv` by its images. Its operands are the weights and the gradient."""

    weights_at = 0

    def cores(self, memory: Memory) -> Sequence[Host]:
        weights, gradient = map(memory, self.operands)
        rows, shape = gradient.reshape(-1, weights.shape[-1]), self.window.output(weights.shape[-2])
        matrices = weights.reshape(-1, *weights.shape[-2:])
        shares = ((rows @ block.T).reshape(shape) for block in matrices)
        return [self.window.spread_taps(shares, gradient.dtype)]

    def cpu(self, target: Target) -> list[Kernel]:
        weights, gradient = self.operands
        return tuned.by_input(target, self.window, gradient, weights, self.formula)

    def gpu_operands(self) -> tuple[Operand, Operand]:
        weights, gradient = self.operands
        return spread(self.window, gradient), by_channel(weights)

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        return product_kernels("conv_by_input", target, *self.gpu_operands(), self.formula)

    def onnx_cores(self, graph: OnnxGraph) -> list[str]:
        weights, gradient = self.operands
        return [self.onnx_window(graph, "ConvTranspose", gradient, weights, group=1)]


class AnyConvByWeights(WindowOp):
    """The gradient of `AnyConv` by its weights. Its operands are the images and the gradient."""

    split, by_weights = None, True

    def cores(self, memory: Memory) -> Sequence[Host]:
        x, gradient = map(memory, self.operands)
        return [(self.patches(x).T @ gradient.reshape(-1, self.shape[-1])).reshape(self.shape)]

    def cpu(self, target: Target) -> list[Kernel]:
        x, gradient = self.operands
        return tuned.by_weights(target, self.window, x, gradient, self.formula)

    def gpu_operands(self) -> tuple[Operand, Operand]:
        x, gradient = self.operands
        return patches(self.window, x).transposed(), matrix(gradient, transposed=True)

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        return product_kernels("conv_by_weights", target, *self.gpu_operands(), self.formula)


# A backend that knows these three may take their windows to be `plain`.
class Conv(AnyConv):
    """Its operands are images and weights (height, width, channels, filters)."""


class ConvByInput(AnyConvByInput):
    """The gradient of `Conv` by its images. Its operands are the weights and the gradient."""


class ConvByWeights(AnyConvByWeights):
    """The gradient of `Conv` by its weights. Its operands are the images and the gradient."""


def conv1d(
    x: Array,
    weights: Array,
    stride: Sizes = 1,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """As `conv2d`, of series.

    Args:
        x: (batch, time, channels).
        weights: (size, channels / groups, filters). PyTorch's need `transpose(2, 1, 0)`.
        padding: It may also be (before, after); or "causal", so that no output sees a later step.
    """
    return _convolved(1, x, weights, stride, padding, dilation, groups)


def conv2d(
    x: Array,
    weights: Array,
    stride: Sizes = 1,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """Slide filters over images, with zeros as padding and no flip of the filters.

    Args:
        x: (batch, height, width, channels).
        weights: (height, width, channels / groups, filters). PyTorch's need
            `transpose(2, 3, 1, 0)`.
        padding: A number; or for each axis a number or (before, after); or "valid" for none; or
            "same", with which a side of n becomes n / stride, rounded up.
        dilation: The distance between two taps of a filter.
        groups: Channels and filters are cut into this many runs, and each sees only its own.
    """
    return _convolved(2, x, weights, stride, padding, dilation, groups)


def conv3d(
    x: Array,
    weights: Array,
    stride: Sizes = 1,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """As `conv2d`, of volumes.

    Args:
        x: (batch, depth, height, width, channels).
        weights: (depth, height, width, channels / groups, filters). PyTorch's need
            `transpose(2, 3, 4, 1, 0)`.
    """
    return _convolved(3, x, weights, stride, padding, dilation, groups)


def conv_transpose1d(
    x: Array,
    weights: Array,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """As `conv_transpose2d`, of series, with weights (size, filters / groups, channels)."""
    return _transposed(1, x, weights, stride, padding, output_padding, dilation, groups)


def conv_transpose2d(
    x: Array,
    weights: Array,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """The gradient of `conv2d` by its input, as a layer: `stride` enlarges the images.

    Args:
        weights: (height, width, filters / groups, channels). PyTorch's need
            `transpose(2, 3, 1, 0)`.
        padding: Pixels to leave off each side of the result. With "same", a side of n becomes
            n * stride.
        output_padding: Pixels to add below and to the right, fewer than `stride`.
    """
    return _transposed(2, x, weights, stride, padding, output_padding, dilation, groups)


def conv_transpose3d(
    x: Array,
    weights: Array,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    """As `conv_transpose2d`, of volumes, with weights (*size, filters / groups, channels)."""
    return _transposed(3, x, weights, stride, padding, output_padding, dilation, groups)


def _convolved(
    rank: int,
    x: Array,
    weights: Array,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> Array:
    groups = whole_number("groups", groups)
    fits = weights.ndim == rank + 2
    if not fits or (x.ndim == weights.ndim and weights.shape[-2] * groups != x.shape[-1]):
        channels = f"channels / {groups}" if groups > 1 else "channels"
        raise WorkflowError(
            f"{weights!r} cannot filter {x!r}: weights are ({AXES[rank]}, {channels}, filters)."
        )
    if weights.shape[-1] % groups:
        raise WorkflowError(f"{weights.shape[-1]} filters cannot be cut into {groups} groups.")
    kind = common_kind([x, weights], Types.FLOAT)
    x, weights = in_kind(x, kind), in_kind(weights, kind)
    require_samples(x, rank)
    window = Window.of(x.shape, weights.shape[:rank], stride, padding, dilation)
    if groups > 1 and weights.shape[-2] > 1:
        return _by_group(x, weights, window, groups, transposed=False)
    if groups > 1 and (times := weights.shape[-1] // groups) > 1:
        repeated = broadcast(view(x, (*x.shape, 1)), (*x.shape, times))
        x = view(repeated, (*x.shape[:-1], groups * times))
    return _complete(replace(window, images=x.shape), weights.shape, x, weights, None)


def _transposed(
    rank: int,
    y: Array,
    weights: Array,
    stride: Sizes,
    padding: Padding,
    output_padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Array:
    groups = whole_number("groups", groups)
    if not y.ndim == weights.ndim == rank + 2 or weights.shape[-1] != y.shape[-1]:
        raise WorkflowError(
            f"{weights!r} cannot spread {y!r}: {SAMPLES[rank]} are (batch, {AXES[rank]}, "
            f"channels), and weights ({AXES[rank]}, filters, channels)."
        )
    if y.shape[-1] % groups:
        raise WorkflowError(f"{y.shape[-1]} channels cannot be cut into {groups} groups.")
    size = weights.shape[:rank]
    sides = _enlarged(y.shape[1:-1], size, stride, padding, output_padding, dilation)
    images = (y.shape[0], *sides, weights.shape[-2] * groups)
    window = Window.of(images, size, stride, padding, dilation)
    kind = common_kind([y, weights], Types.FLOAT)
    y, weights = in_kind(y, kind), in_kind(weights, kind)
    if groups > 1 and weights.shape[-2:] != (1, groups):
        return _by_group(y, weights, window, groups, transposed=True)
    return _complete(window, weights.shape, None, weights, y)


def _enlarged(
    steps: Shape, size: Shape, stride: Sizes, padding: Padding, extra: Sizes, dilation: Sizes
) -> Shape:
    """The sides of a transposed convolution's result."""
    rank = len(steps)
    strides, extras = per_axis("stride", stride, rank), per_axis("output_padding", extra, rank, 0)
    if padding in ("same", "causal"):
        if padding == "causal" or any(extras):
            raise WorkflowError(
                'a transposed convolution takes no padding "causal", and with "same" no '
                "output_padding. Give the padding as numbers."
            )
        return tuple(map(operator.mul, steps, strides))
    reach = reach_of(size, per_axis("dilation", dilation, rank))
    cut = map(sum, padding_ends(padding, steps, reach, strides))
    axes = zip(steps, strides, reach, cut, extras, strict=True)
    sides = tuple((n - 1) * step + length - less + more for n, step, length, less, more in axes)
    if min(sides) < 1 or any(map(operator.ge, extras, strides)):
        raise WorkflowError(
            f"the padding ({padding}) must leave some pixels, and the output_padding "
            f"({extra}) must be less than the stride ({stride})."
        )
    return sides


def _by_group(x: Array, weights: Array, window: Window, groups: int, *, transposed: bool) -> Array:
    """One convolution for each group; or for several, with zeros between their weights."""
    *size, channels, filters = weights.shape
    merged = max(n for n in range(1, groups + 1) if n == 1 or _merges(n, groups, channels))
    if merged > 1:
        own = np.arange(merged)[:, None, None] == np.arange(filters) // (filters // groups) % merged
        blocks = where(Array(own), view(weights, (*size, 1, channels, filters)), 0)
        weights = view(blocks, (*size, merged * channels, filters))
    window = replace(window, images=(*window.images[:-1], merged * channels))

    def convolved(part: Array, own: Array) -> Array:
        given = (None, own, part) if transposed else (part, own, None)
        return _complete(window, own.shape, *given)

    if (count := groups // merged) == 1:
        return convolved(x, weights)
    width, share = x.shape[-1] // count, filters // count
    pairs = (
        (narrow(x, -1, n * width, width), narrow(weights, -1, n * share, share))
        for n in range(count)
    )
    return concatenate([convolved(*two) for two in pairs], -1)


def _merges(count: int, groups: int, channels: int) -> bool:
    return groups % count == 0 and count * channels <= LEAST_CHANNELS


def _complete(
    window: Window, filters: Shape, x: Array | None, weights: Array | None, y: Array | None
) -> Array:
    """Emit the one of the three that is None, from the other two.

    The sum of y * conv(x, weights) is linear in each, and each op is its gradient by one of them.
    So the gradients of all three ops are those same three ops.
    """
    given = [x, weights, y]
    missing = [array is None for array in given].index(True)
    operands = [array for array in given if array is not None]
    kinds: Sequence[type[WindowOp]] = (AnyConvByInput, AnyConvByWeights, AnyConv)
    if filters[-2] < window.channels:
        kinds = (DepthwiseByInput, DepthwiseByWeights, Depthwise)
    elif window.plain:
        kinds = (ConvByInput, ConvByWeights, Conv)
    kind, shape = kinds[missing], (window.images, filters, window.output(filters[-1]))[missing]
    batch = y if x is None else x
    rows = None if weights is None or batch is None else batch.rows
    output = result(shape, operands[0].dtype, rows)
    emit(kind(window, operands, output))

    def backward(at: int, gradient: Array) -> Array:
        others = [None if n == at else gradient if n == missing else a for n, a in enumerate(given)]
        return _complete(window, filters, *others)

    rules = [(array, functools.partial(backward, at)) for at, array in enumerate(given)]
    return differentiable(output, *rules)
