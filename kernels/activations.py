"""Activation functions. Where it can, a gradient uses the output, so the input is fused away."""

import math

from mokosh.engine import Array, differentiable

from .elementwise import pointwise
from .expr import Expr, apply, load, select
from .formula import evaluate
from .reduce import reduce


def relu(x: Array) -> Array:
    return pointwise(select(load(x) < 0, 0, x), (x, lambda g, y: select(y > 0, g, 0)))


def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    return pointwise(
        select(load(x) < 0, load(x) * slope, x),
        (x, lambda g, y: select((y if slope >= 0 else load(x)) > 0, g, g * slope)),
    )


def tanh(x: Array) -> Array:
    return pointwise(apply("tanh", x), (x, lambda g, y: g * (1 - y * y)))


def logistic(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def sigmoid(x: Array) -> Array:
    return pointwise(logistic(load(x)), (x, lambda g, y: g * y * (1 - y)))


def gelu(x: Array) -> Array:
    """The exact form, x times the normal distribution function."""
    value = load(x)
    below = 0.5 * (1 + apply("erf", value * math.sqrt(0.5)))
    density = apply("exp", value * value * -0.5) / math.sqrt(2 * math.pi)
    return pointwise(value * below, (x, lambda g, y: g * (below + value * density)))


def log_softmax_of(x: Array, axis: int = -1) -> Expr:
    """Emits the two passes that log-softmax needs, and leaves the last step to the caller."""
    (peak,) = reduce("max", [x], axis, keepdims=True)
    (total,) = reduce("sum", [apply("exp", load(x) - peak)], axis, keepdims=True)
    return load(x) - peak - evaluate(apply("log", total))


def softmax(x: Array, axis: int = -1) -> Array:
    output = evaluate(apply("exp", log_softmax_of(x, axis)))

    def backward(gradient: Array) -> Array:
        (overlap,) = reduce("sum", [load(gradient) * output], axis, keepdims=True)
        return evaluate((load(gradient) - overlap) * output)

    return differentiable(output, (x, backward))
