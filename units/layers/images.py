"""Layers over NHWC images. Sizes, strides and paddings are one number, or (down, across)."""

import numpy as np

from mokosh import kernels as ops
from mokosh.engine import Array, WorkflowError
from mokosh.engine.errors import whole_number
from mokosh.kernels.window import Pair, pair

from .base import Layer, initial_weights


def _images(layer: Layer, x: Array) -> Array:
    if x.ndim not in (3, 4):
        raise WorkflowError(
            f"{layer.name} needs images, (height, width, channels) each, and gets samples of "
            f"shape {x.shape[1:]}. Reshape the data, or put the layer before any Dense."
        )
    return x if x.ndim == 4 else ops.reshape(x, (*x.shape, 1))


class Conv2d(Layer):
    """A convolution, padded with zeros. Its weights are (height, width, channels, filters)."""

    def __init__(
        self,
        filters: int,
        size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        *,
        bias: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.filters, self.bias = whole_number("filters", filters), bias
        self.size, self.stride = pair("size", size), pair("stride", stride)
        self.padding = pair("padding", padding, least=0)

    def build(self, x: Array, rng: np.random.Generator) -> None:
        shape = (*self.size, _images(self, x).shape[3], self.filters)
        self.parameters["weights"] = initial_weights(shape, x, rng)
        if self.bias:
            self.parameters["bias"] = Array.zeros(self.filters, x.dtype)

    def forward(self, x: Array, training: bool) -> Array:
        y = ops.conv2d(_images(self, x), self.parameters["weights"], self.stride, self.padding)
        return y + self.parameters["bias"] if self.bias else y


class _Pool(Layer):
    def __init__(
        self, size: Pair, stride: Pair | None = None, padding: Pair = 0, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.size, self.padding = pair("size", size), pair("padding", padding, least=0)
        self.stride = self.size if stride is None else pair("stride", stride)


class MaxPool(_Pool):
    """The largest value in each window. `stride` defaults to `size`."""

    def forward(self, x: Array, training: bool) -> Array:
        return ops.max_pool(_images(self, x), self.size, self.stride, self.padding)


class AvgPool(_Pool):
    """The mean of each window, in which padding counts as zeros. `stride` defaults to `size`."""

    def forward(self, x: Array, training: bool) -> Array:
        return ops.avg_pool(_images(self, x), self.size, self.stride, self.padding)


class GlobalAvgPool(Layer):
    """The mean of each channel: (batch, channels)."""

    def forward(self, x: Array, training: bool) -> Array:
        return ops.mean(_images(self, x), (1, 2))


class GlobalMaxPool(Layer):
    """The largest value of each channel: (batch, channels)."""

    def forward(self, x: Array, training: bool) -> Array:
        return ops.max(_images(self, x), (1, 2))
