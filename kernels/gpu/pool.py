"""Pooling and its gradient. A thread has a few channels of one pixel, and gathers all it needs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mokosh.engine import Array
from mokosh.engine.gpu.source import GpuKernel, GpuTarget, c_type
from mokosh.engine.integers import ceil_div

from ..ir.expr import Formula
from ..ir.window import Window
from .bfloat16 import value_type
from .places import digits, flat, off_padding, seen_from, under
from .pointwise import fetch, literal, named, store, sweep, touched
from .space import Space
from .summation import Sums, summing_loop


def declared(kernel: GpuKernel, name: str, values: Sequence[str]) -> list[str]:
    """Give a name to the index along each axis."""
    names = [f"{name}{axis}" for axis in range(len(values))]
    kernel.add(*(f"const idx {a} = {b};" for a, b in zip(names, values, strict=True)))
    return names


def _here(window: Window) -> list[str]:
    return [f"here{axis + 1}" for axis in range(window.rank)]


def covering(window: Window) -> int:
    """At most how many windows lie on one input, without dilation."""
    return math.prod(map(ceil_div, window.size, window.stride))


def _grain(images: Array, window: Window) -> int:
    """Of inputs or outputs. Each sample stands apart, and so does each row of windows that tile."""
    steps, stride = window.steps[0], window.stride[0]
    tiles = (window.size[0] - 1) * window.dilation[0] < stride and not window.padding[0]
    bands = window.images[0] * (steps if tiles and steps * stride == window.sides[0] else 1)
    return bands if images.nbytes == images.storage.nbytes else 1


@contextmanager
def pixels(
    kind: str, target: GpuTarget, formula: Formula, taps: float
) -> Iterator[tuple[GpuKernel, Space, int]]:
    """Its threads see their sample `here0`, their place from `here1` on, and a first `column`.

    Each reads about so many `taps`.
    """
    shape = formula[0][0].shape
    space = Space.matrix(shape).shared_out("row", "column")
    lanes = space.lanes(touched(formula))
    with sweep(named(kind, shape), target, math.prod(shape), lanes, turns=taps) as kernel:
        kernel.add(f"const idx row = element / {shape[-1]}, column = element % {shape[-1]};")
        declared(kernel, "here", digits("row", shape[:-1]))
        yield kernel, space, lanes


@contextmanager
def covered_inputs(kernel: GpuKernel, window: Window, sums: Sums) -> Iterator[str]:
    """Loops over each `tap` of this output's window but the padding, giving the input's place.

    `sums` take a term at each.
    """
    taps = math.prod(window.size)
    with summing_loop(kernel, f"for (idx tap = 0; tap < {taps}; tap++)", sums, taps):
        place = declared(kernel, "seen", under(window, _here(window), digits("tap", window.size)))
        with kernel.when(*off_padding(window, place)):
            yield flat(["here0", *place, "column"], window.images)


@contextmanager
def covering_outputs(kernel: GpuKernel, window: Window, sums: Sums) -> Iterator[tuple[str, str]]:
    """Loops over the windows that cover this input, giving each one's place and the tap.

    `sums` take a term from each.
    """
    # With no dilation, only every stride-th tap can fall on it.
    axes = zip(window.stride, window.dilation, strict=True)
    skips = [stride if gap == 1 else 1 for stride, gap in axes]
    counts = list(map(ceil_div, window.size, skips))
    turns = math.prod(counts)
    with summing_loop(kernel, f"for (idx n = 0; n < {turns}; n++)", sums, turns):
        each = zip(_here(window), window.padding, skips, digits("n", counts), strict=True)
        taps = [f"({at} + {before}) % {skip} + {n} * {skip}" for at, before, skip, n in each]
        tap = declared(kernel, "tap", taps)
        step, inside = seen_from(window, _here(window), tap)
        with kernel.when(*inside, *(f"{a} < {b}" for a, b in zip(tap, window.size, strict=True))):
            place = flat(["here0", *step, "column"], window.output(window.channels))
            yield place, flat(tap, window.size)


def forward(
    target: GpuTarget, window: Window, operands: Sequence[Array], formula: Formula, *, largest: bool
) -> GpuKernel:
    """Each window's `largest` value, and the number of the tap that has it.

    Or else its sum: of all the taps, or of the one that a second operand names.
    """
    x, *given = operands
    dtype = value_type(x)
    with pixels("pool", target, formula, math.prod(window.size)) as (kernel, space, lanes):
        best, chosen = ([f"{name}{at}" for at in range(lanes)] for name in ("best", "chosen"))
        start = literal(-math.inf if largest else 0, dtype)
        first = "0"
        if largest and any(window.padding):  # if all are -inf, the first that is no padding
            # Signed, or it becomes a saturating subtraction, which Oclgrind cannot run.
            gaps = [
                kernel.let("i64", f"{pad} - (i64)({at} * {step})")
                for at, step, pad in zip(_here(window), window.stride, window.padding, strict=True)
            ]
            first = flat([f"(i32)({gap} > 0 ? {gap} : 0)" for gap in gaps], window.size)
        for value, tap in zip(best, chosen, strict=True):
            line = f"{c_type(dtype)} {value} = {start};"
            kernel.add(f"{line} i32 {tap} = {first};" if largest else line)
        tests = [""] * lanes
        if given:
            taps = fetch(kernel, given[0], "element", lanes, _grain(given[0], window))
            tests = [f"if ((idx){tap} == tap) " for tap in taps]
        sums = [] if largest else [(value, dtype) for value in best]
        with covered_inputs(kernel, window, sums) as place:
            values = fetch(kernel, x, place, lanes, _grain(x, window))
            for new, old, tap, test in zip(values, best, chosen, tests, strict=True):
                wins = f"{new} > {old} || ({new} != {new} && {old} == {old})"
                keep = f"if ({wins}) {{ {old} = {new}; {tap} = tap; }}"
                kernel.add(keep if largest else f"{test}{old} += {new};")
        store(kernel, formula, space, lanes, best, chosen)
    return kernel


def backward(
    target: GpuTarget, window: Window, operands: Sequence[Array], formula: Formula
) -> GpuKernel:
    """The gradient by the input, from that by the output and, for a maximum, the chosen taps."""
    gradient, *chosen = operands
    with pixels("unpool", target, formula, covering(window)) as (kernel, space, lanes):
        totals = [f"total{at}" for at in range(lanes)]
        kernel.add(*(f"{c_type(value_type(gradient))} {total} = 0;" for total in totals))
        sums = [(total, value_type(gradient)) for total in totals]
        with covering_outputs(kernel, window, sums) as (place, tap):
            values, *taps = (fetch(kernel, x, place, lanes, _grain(x, window)) for x in operands)
            for at, total in enumerate(totals):
                test = f"if ((idx){taps[0][at]} == {tap}) " if chosen else ""
                kernel.add(f"{test}{total} += {values[at]};")
        store(kernel, formula, space, lanes, totals)
    return kernel
