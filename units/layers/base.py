"""What all layers share."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from mokosh.engine import Array, OpUnit
from mokosh.engine.random import generator


class Layer(OpUnit):
    """A unit that maps `input` to `output`. Override `forward`, and `build` if it has weights.

    The backward pass follows from the ops that `forward` calls.

    Attributes:
        parameters: The Arrays that the solver trains, by name.
        buffers: The other Arrays that belong to the model, such as running statistics.
    """

    state_names = ("parameters", "buffers")
    input: Array

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        vars(layer).update(_given=(args, kwargs), parameters={}, buffers={})
        return layer.demand("input")

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.parameters: dict[str, Array]
        self.buffers: dict[str, Array]

    def build(self, x: Array, rng: np.random.Generator) -> None:
        """Make `parameters` and `buffers` for inputs of the shape and type of `x`."""

    def forward(self, x: Array, training: bool) -> Array:
        """Emit the ops for one batch. It is called once for training, and again to evaluate."""
        raise NotImplementedError

    def initialize(self) -> None:
        self.build(self.input, generator(self.seed, "weights", self.path))

    def emit(self) -> None:
        self.output = self.forward(self.input, training=True)

    def weights(self) -> dict[str, Array]:
        return self.parameters | self.buffers

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments by name, with which a saved model makes the layer again."""
        args, kwargs = self._given
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        return dict(zip(names, args, strict=False)) | dict(kwargs)


def initial_weights(shape: Sequence[int], like: Array, rng: np.random.Generator) -> Array:
    """Uniform, with a variance of one over the number of inputs: all axes but the last."""
    limit = math.sqrt(3 / math.prod(shape[:-1]))
    return Array(rng.uniform(-limit, limit, shape), like.dtype)
