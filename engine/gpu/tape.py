"""A GPU's tape: launches bound once, and queued with no wait between them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..device import Launch, Tape

if TYPE_CHECKING:
    from .device import GpuDevice

LONG_GRAPH = 256  # launches. Short trips go several to a graph, which costs more to start.
WARM_TRIPS = 2  # the first trip loads the kernels, and a tape that stops there needs no graph
TIMING_SECONDS = 2.0  # one trip in this long is timed, launch by launch


class GpuTape(Tape):
    def __init__(self, launches: Sequence[Launch], device: GpuDevice) -> None:
        super().__init__(launches)
        self._device = device
        self._buffers = {a: a.storage.buffer for launch in launches for a in launch.arrays}
        with device.active():
            self._bound = [device.bind(launch.code, self._buffers) for launch in launches]
        self._graphs: dict[int, Callable[[], object] | None] = {}
        self._trips = 0
        self._sample = [0.0] * len(launches)
        self._sampled_at = time.monotonic()

    def run(self, times: int) -> None:
        if not self._bound:
            return
        with self._device.active():
            # A tape that is made for a single launch must not wait for it.
            if times and not self._trips:
                self._queue()
                self._trips, times = 1, times - 1
            due = self._trips < WARM_TRIPS or time.monotonic() > self._sampled_at + TIMING_SECONDS
            if times and due:
                self._sample, self._sampled_at = self._device.timed(self._bound), time.monotonic()
                self._trips, times = self._trips + 1, times - 1
            self._trips += times
            for trips in (max(1, LONG_GRAPH // len(self._bound)), 1):
                if times >= trips and (graph := self._graph(trips)):
                    for _ in range(times // trips):
                        graph()
                    times %= trips
            for _ in range(times):
                self._queue()

    def _queue(self) -> None:
        for launch in self._bound:
            launch()

    def _graph(self, trips: int) -> Callable[[], object] | None:
        if trips not in self._graphs:
            self._graphs[trips] = self._device.graph(self._bound * trips)
        return self._graphs[trips]

    def seconds(self) -> list[float]:
        """An estimate, from the latest trip that was timed."""
        return [seconds * self._trips for seconds in self._sample]
