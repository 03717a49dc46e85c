"""Elementwise ops, with their derivatives. Operands broadcast as in numpy, and may be numbers."""

import math
from collections.abc import Callable

from numpy.typing import DTypeLike

from mokosh.engine import Array, WorkflowError, differentiable

from .expr import Expr, apply, load, select, term
from .formula import evaluate, update
from .reduce import sum_to

Operand = Array | float
Derivative = Callable[[Expr, Expr], Expr]


def pointwise(value: Expr, *rules: tuple[Operand, Derivative]) -> Array:
    """Emit `value`. Each rule gives an operand's gradient from the output's and the output."""
    output = evaluate(value)

    def rule(x: Array, derivative: Derivative) -> Callable[[Array], Array]:
        def backward(gradient: Array) -> Array:
            given = load(gradient)
            passed = derivative(given, load(output))
            return sum_to(gradient if passed is given else evaluate(passed), x)

        return backward

    return differentiable(output, *((x, rule(x, d)) for x, d in rules if isinstance(x, Array)))


def assign(target: Array, value: Operand) -> Array:
    """Overwrite `target`, converting and broadcasting. This is how a step changes state."""
    update((target, value))
    return target


def cast(x: Array, dtype: DTypeLike) -> Array:
    return x if x.dtype == dtype else pointwise(term(x, dtype), (x, lambda g, y: g))


def add(a: Operand, b: Operand) -> Array:
    return pointwise(apply("add", a, b), (a, lambda g, y: g), (b, lambda g, y: g))


def subtract(a: Operand, b: Operand) -> Array:
    return pointwise(apply("subtract", a, b), (a, lambda g, y: g), (b, lambda g, y: -g))


def multiply(a: Operand, b: Operand) -> Array:
    return pointwise(apply("multiply", a, b), (a, lambda g, y: g * b), (b, lambda g, y: g * a))


def divide(a: Operand, b: Operand) -> Array:
    return pointwise(apply("divide", a, b), (a, lambda g, y: g / b), (b, lambda g, y: -g * y / b))


def negative(x: Array) -> Array:
    return pointwise(-load(x), (x, lambda g, y: -g))


def power(x: Array, exponent: Operand) -> Array:
    """`x` to a power. Exponents 2 and 3 are multiplied out; others are slower."""
    if not isinstance(exponent, Array) and exponent in (2, 3):
        lower = load(x) if exponent == 2 else load(x) * x
        return pointwise(lower * x, (x, lambda g, y: g * exponent * lower))
    lowered = load(exponent) - 1 if isinstance(exponent, Array) else exponent - 1
    return pointwise(
        apply("power", x, exponent),
        (x, lambda g, y: g * exponent * apply("power", x, lowered)),
        (exponent, lambda g, y: g * y * apply("log", x)),
    )


def sqrt(x: Array) -> Array:
    return pointwise(apply("sqrt", x), (x, lambda g, y: g * 0.5 / y))


def exp(x: Array) -> Array:
    return pointwise(apply("exp", x), (x, lambda g, y: g * y))


def log(x: Array) -> Array:
    return pointwise(apply("log", x), (x, lambda g, y: g / x))


def sin(x: Array) -> Array:
    return pointwise(apply("sin", x), (x, lambda g, y: g * apply("cos", x)))


def cos(x: Array) -> Array:
    return pointwise(apply("cos", x), (x, lambda g, y: -g * apply("sin", x)))


def erf(x: Array) -> Array:
    slope = apply("exp", -load(x) * x) * (2 / math.sqrt(math.pi))
    return pointwise(apply("erf", x), (x, lambda g, y: g * slope))


def abs(x: Array) -> Array:
    value = load(x)
    return pointwise(
        apply("abs", x), (x, lambda g, y: select(value < 0, -g, select(value > 0, g, 0)))
    )


def maximum(a: Operand, b: Operand) -> Array:
    """The larger, or NaN if either is. At a tie the gradient goes to `a`."""
    return _either(apply("maximum", a, b), apply("less_equal", b, a), a, b)


def minimum(a: Operand, b: Operand) -> Array:
    """The smaller, or NaN if either is. At a tie the gradient goes to `a`."""
    return _either(apply("minimum", a, b), apply("less_equal", a, b), a, b)


def where(condition: Array, a: Operand, b: Operand) -> Array:
    """`a` where `condition` is not zero, else `b`."""
    if not isinstance(condition, Array):
        raise WorkflowError("where needs an Array as its condition. For a == b, use equal(a, b).")
    return _either(select(condition, a, b), load(condition), a, b)


def _either(value: Expr, first: Expr, a: Operand, b: Operand) -> Array:
    return pointwise(
        value, (a, lambda g, y: select(first, g, 0)), (b, lambda g, y: select(first, 0, g))
    )


def less(a: Operand, b: Operand) -> Array:
    return evaluate(apply("less", a, b))


def less_equal(a: Operand, b: Operand) -> Array:
    return evaluate(apply("less_equal", a, b))


def equal(a: Operand, b: Operand) -> Array:
    return evaluate(apply("equal", a, b))


def not_equal(a: Operand, b: Operand) -> Array:
    return evaluate(apply("not_equal", a, b))
