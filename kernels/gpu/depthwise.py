"""Convolution with one filter for each channel. A thread has a few channels, and gathers."""

import math
from collections.abc import Sequence

from mokosh.engine import Array
from mokosh.engine.gpu.source import GpuKernel, GpuTarget, c_type
from mokosh.engine.graph.recording import result
from mokosh.engine.integers import ceil_div

from ..ir.expr import Formula, load
from ..ir.reduction import Reduction
from ..ir.window import Window
from .bfloat16 import value_type
from .places import digits, flat, off_padding, under
from .pointwise import Lanes, fetch, named, put, store, sweep
from .pool import covered_inputs, covering, covering_outputs, declared, pixels
from .reduce import reduce_kernels
from .space import WIDEST
from .summation import Sums, summing_loop

PART_OF_A_SERIES = 64  # steps, which a thread sums as it does an image's row


def _totals(kernel: GpuKernel, like: Array, lanes: int) -> tuple[Lanes, Sums]:
    totals = [f"total{at}" for at in range(lanes)]
    kernel.add(*(f"{c_type(value_type(like))} {total} = 0;" for total in totals))
    return totals, [(total, value_type(like)) for total in totals]


def _add_products(kernel: GpuKernel, totals: Lanes, *factors: tuple[Array, str]) -> None:
    left, right = (fetch(kernel, array, place, len(totals)) for array, place in factors)
    kernel.add(*(f"{t} += {a} * {b};" for t, a, b in zip(totals, left, right, strict=True)))


def forward(
    target: GpuTarget, window: Window, operands: Sequence[Array], formula: Formula
) -> GpuKernel:
    """The output, from the images and the weights."""
    x, weights = operands
    with pixels("depthwise", target, formula, math.prod(window.size)) as (kernel, space, lanes):
        totals, sums = _totals(kernel, x, lanes)
        with covered_inputs(kernel, window, sums) as place:
            _add_products(kernel, totals, (x, place), (weights, f"tap * {x.shape[-1]} + column"))
        store(kernel, formula, space, lanes, totals)
    return kernel


def by_input(
    target: GpuTarget, window: Window, operands: Sequence[Array], formula: Formula
) -> GpuKernel:
    """The gradient by the images, from the weights and the gradient by the output."""
    weights, gradient = operands
    taps = covering(window)
    with pixels("depthwise_by_input", target, formula, taps) as (kernel, space, lanes):
        totals, sums = _totals(kernel, gradient, lanes)
        with covering_outputs(kernel, window, sums) as (place, tap):
            factor = (weights, f"({tap}) * {gradient.shape[-1]} + column")
            _add_products(kernel, totals, (gradient, place), factor)
        store(kernel, formula, space, lanes, totals)
    return kernel


def by_weights(
    target: GpuTarget, window: Window, operands: Sequence[Array], formula: Formula
) -> list[GpuKernel]:
    """A thread sums one tap over one row of outputs, and a second pass adds up the rows."""
    (x, gradient), shape = operands, formula[0][0].shape
    *rows, columns, channels = gradient.shape
    length = columns if window.rank > 1 else min(columns, PART_OF_A_SERIES)
    lines = (*rows, ceil_div(columns, length))
    partials, lanes = result((math.prod(lines), *shape), value_type(x)), math.gcd(WIDEST, channels)
    name = named("depthwise_by_weights", partials.shape)
    with sweep(name, target, partials.size, lanes, small=False) as kernel:
        own = declared(kernel, "own", digits("element", (*lines, *window.size, channels)))
        (image, *row, part), (*tap, column) = own[: len(lines)], own[len(lines) :]
        totals, sums = _totals(kernel, x, lanes)
        with summing_loop(kernel, f"for (idx x = 0; x < {length}; x++)", sums, length):
            step = [*row, f"({part} * {length} + x)"]
            place = declared(kernel, "seen", under(window, step, tap))
            within = f"{step[-1]} < {columns}" if columns % length else ""
            with kernel.when(within, *off_padding(window, place)):
                seen = flat([image, *place, column], window.images)
                value = flat([image, *step, column], gradient.shape)
                _add_products(kernel, totals, (x, seen), (gradient, value))
        put(kernel, partials, "element", totals)
    total = Reduction("sum", [load(partials)], (0,))
    return [kernel, *reduce_kernels(target, partials.shape, total, formula)]
