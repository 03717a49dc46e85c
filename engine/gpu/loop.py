"""A Loop as launches on a GPU. The position is on the device, so every step has the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..graph.array import Array
from ..graph.loop import Loop, Window
from ..graph.recording import Op, result
from ..launch import Launch
from ..memory.storage import Storage
from .launches.sweep import sweep
from .source import GpuKernel, GpuTarget

VECTOR = 4  # elements: kernels take every storage to be aligned for vectors of up to this many


@dataclass(frozen=True)
class Repetition:
    """The code of a loop's launch: `start` once, then `step` for `length` times, or for as long
    as the first byte of `condition` is set."""

    start: Sequence[Launch]
    step: Sequence[Launch]
    length: int
    condition: Array | None


@dataclass(frozen=True)
class Place:
    """Where a window lies, and the position of its loop."""

    window: Window
    position: Array


Places = Mapping[Storage, Place]


def moved_by(window: Window, position: str) -> str:
    """How many elements into its outer array a window of several rows starts."""
    row = f"(({position} + {window.lead}) & 1)" if window.carries else position
    return f"{row} * {window.stride // window.outer.itemsize}"


def relocate(kernel: GpuKernel, places: Places) -> GpuKernel:
    """Point a kernel's windows into the arrays that they lie in, through any depth of loops.

    Its keys stay those of the windows, by which its conflicts with others are found.
    """
    if places and (cutting := kernel.cutting):
        kernel.cutting = replace(cutting, write=lambda n: relocate(cutting.write(n), places))
    moves = []
    for number, (storage, array) in enumerate(list(kernel.arrays.items())):
        while (place := places.get(array.storage)) is not None:
            window = place.window
            if window.rows > 1:
                position = f"*{kernel.pointer(place.position)}"
                moves.append(f"    p{number} += {moved_by(window, position)};")
            array = window.outer
        kernel.arrays[storage] = array
        if storage in kernel.written:
            kernel.written.add(array.storage)
    kernel.lines[:0] = moves
    return kernel


class Steps:
    """What a loop comes to on a GPU.

    Attributes:
        start: The ops that run once, and `step` those that are repeated.
        body: `step`, without the counting and the testing.
        places: Those of its windows.
        condition: The loop's, in an array that is no window of a loop around it.
    """

    def __init__(self, loop: Loop) -> None:
        self.start: list[Op] = []
        self.step = list(loop.body)
        self.places: dict[Storage, Place] = {}
        self.condition = None
        self._position = result((), np.int64)
        for window in loop.windows:
            self._place(window, filled=loop.fills(window))
        self.body = list(self.step)
        if any(window.rows > 1 for window in loop.windows):
            first, stride = (loop.length - 1, -1) if loop.reverse else (0, 1)
            self.start.append(_Count(self._position, f"= {first}"))
            self.step.append(_Count(self._position, f"+= {stride}"))
        if loop.condition is not None:
            self.condition = result((), bool)
            self.start.append(_Copy(loop.condition, self.condition))
            self.step.append(_Copy(loop.condition, self.condition))

    def _place(self, window: Window, *, filled: bool) -> None:
        inner = window.inner.all_memory()
        if not (window.carries or inner.size % VECTOR == 0 or inner.size <= 2):
            # The rows of a carry are padded, but these cannot be, and go through a copy.
            moving, aligned = result(inner.shape, inner.dtype), result((1, inner.size), inner.dtype)
            self.places[inner.storage] = Place(Window(inner, aligned), self._position)
            if not window.fresh:
                self.step.insert(0, _Copy(moving, inner))
            if filled:
                self.step.append(_Copy(inner, moving))
            window = Window(moving, window.outer)
        self.places[window.inner.storage] = Place(window, self._position)


class _Count(Op):
    def __init__(self, position: Array, change: str) -> None:
        self.reads = self.writes = [position]
        self._change = change

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        kernel = GpuKernel("loop_position", target.threads, 1, small=True)
        kernel.add(f"if (lane == 0) *{kernel.pointer(self.writes[0], write=True)} {self._change};")
        return [kernel]


class _Copy(Op):
    """One element at a time, so that it needs no alignment."""

    def __init__(self, source: Array, target: Array) -> None:
        self.reads, self.writes = [source], [target]

    def gpu(self, target: GpuTarget) -> list[GpuKernel]:
        size = self.reads[0].size
        with sweep(f"loop_copy_{size}", target, size, 1, turns=1) as kernel:
            source = kernel.pointer(self.reads[0], grain=_grain(self.reads[0]))
            to = kernel.pointer(self.writes[0], write=True, grain=_grain(self.writes[0]))
            kernel.add(f"{to}[element] = {source}[element];")
        return [kernel]


def _grain(array: Array) -> int:
    return array.size if array.nbytes == array.storage.nbytes else 1
