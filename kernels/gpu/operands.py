"""Matrix products and convolutions, each as a product of two matrices that are never built."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mokosh.engine import Array
from mokosh.engine.graph.array import Shape

from ..ir.window import Window
from ..products.geometry import pitch, stack_strides
from .places import corner, digits, flat, from_corner, off_padding, seen_from, under
from .space import WIDEST
from .space import offset as offset_of

Address = tuple[str, Sequence[str]]
"""An element's offset, and the conditions without which it is zero."""


def most_lanes(itemsize: int) -> int:
    """The elements in the widest load. Eight of bfloat16 are as wide as four floats."""
    return 2 * WIDEST if itemsize == 2 else WIDEST


@dataclass(frozen=True)
class Operand:
    """A matrix of `outer` (the product's rows, or its columns) by `depth` (the summed axis).

    Attributes:
        along_depth: Whether neighbours in memory are neighbours in depth.
        run: They are so in aligned runs of this length.
        address: Takes the names of an outer index and of a depth index.
        arithmetic: Roughly how many instructions an address takes.
    """

    array: Array
    outer: int
    depth: int
    along_depth: bool
    run: int
    address: Callable[[str, str], Address]
    arithmetic: int = 2

    @property
    def lanes(self) -> int:
        """The elements in one load."""
        return math.gcd(most_lanes(self.array.itemsize), self.run)

    def transposed(self) -> "Operand":
        """The same memory, with outer and depth exchanged."""

        def address(outer: str, depth: str) -> Address:
            return self.address(depth, outer)

        shape = self.depth, self.outer, not self.along_depth
        return Operand(self.array, *shape, self.run, address, self.arithmetic)


def matrix(array: Array, *, transposed: bool = False) -> Operand:
    """All axes but the last are outer."""
    width = array.shape[-1]
    plain = Operand(
        array, array.size // width, width, True, width, lambda i, k: (f"{i} * {width} + {k}", ())
    )
    return plain.transposed() if transposed else plain


def strided(matrices: Array, stack: Shape, *, transposed: bool = False) -> Operand:
    """One matrix of a view with contiguous rows: the kernel's `matrix` is flat over `stack`."""
    (height, width), offset = matrices.shape[-2:], matrices.layout.offset
    step, strides = pitch(matrices), stack_strides(matrices)
    run, start = math.gcd(width, step, offset, *strides), offset_of("matrix", stack, strides)
    first = "".join(f"{part} + " for part in (str(offset), start) if part != "0")
    plain = Operand(
        matrices, height, width, True, run, lambda i, k: (f"{first}{i} * {step} + {k}", ())
    )
    return plain.transposed() if transposed else plain


def patches(window: Window, x: Array) -> Operand:
    """For each output pixel, the inputs under the window."""
    channels, outputs = window.channels, window.output(1)[:-1]

    def address(pixel: str, k: str) -> Address:
        (image, *step), (*tap, channel) = (
            digits(pixel, outputs),
            digits(k, (*window.size, channels)),
        )
        # The pixel's part stands apart, so that the compiler takes it out of the loop.
        start = flat([image, *corner(window, step)], window.images[:-1])
        within = flat([*from_corner(window, tap), channel], window.images[1:])
        return f"{start} * {channels} + {within}", off_padding(window, under(window, step, tap))

    depth = math.prod(window.size) * channels
    return Operand(x, math.prod(outputs), depth, True, channels, address, 4 + 4 * window.rank)


def spread(window: Window, gradient: Array) -> Operand:
    """For each input pixel, the gradients of the outputs that saw it at each tap of the window."""
    filters, inputs = gradient.shape[-1], window.images[:-1]

    def address(pixel: str, k: str) -> Address:
        (image, *place), (*tap, column) = digits(pixel, inputs), digits(k, (*window.size, filters))
        step, inside = seen_from(window, place, tap)
        return flat([image, *step, column], gradient.shape), inside

    depth = math.prod(window.size) * filters
    return Operand(gradient, math.prod(inputs), depth, True, filters, address, 4 + 5 * window.rank)


def by_channel(weights: Array) -> Operand:
    """For each input channel, its weights at every tap and filter."""
    channels, filters = weights.shape[-2:]

    def address(channel: str, k: str) -> Address:
        return f"({k} / {filters} * {channels} + {channel}) * {filters} + {k} % {filters}", ()

    return Operand(weights, channels, weights.size // channels, True, filters, address, 5)
