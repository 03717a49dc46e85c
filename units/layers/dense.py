"""The fully connected layer."""

import numpy as np

from mokosh import kernels as ops
from mokosh.engine import Array
from mokosh.engine.errors import whole_number

from .base import Layer, initial_weights


class Dense(Layer):
    """`width` outputs from each flattened sample. Its weights are (inputs, width)."""

    def __init__(self, width: int, *, bias: bool = True, name: str | None = None) -> None:
        super().__init__(name=name)
        self.width, self.bias = whole_number("the width of Dense", width), bias

    def build(self, x: Array, rng: np.random.Generator) -> None:
        self.parameters["weights"] = initial_weights((x.size // x.shape[0], self.width), x, rng)
        if self.bias:
            self.parameters["bias"] = Array.zeros(self.width, x.dtype)

    def forward(self, x: Array, training: bool) -> Array:
        y = ops.reshape(x, (x.shape[0], -1)) @ self.parameters["weights"]
        return y + self.parameters["bias"] if self.bias else y
