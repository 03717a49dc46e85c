"""Runs plans from tapes, and keeps the two sides of their arrays coherent."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..device import Device
from ..launch import Launch, Tape
from .alarms import Alarms

if TYPE_CHECKING:
    from .plan import Part, Plan


class Replay:
    """Plans recorded one after another: on one tape, unless some of their ops run on the host."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plans, self._ladder = plans, plans[0].ladder
        self.operands = {storage for plan in plans for storage in plan.operands}
        self.outputs = {storage for plan in plans for storage in plan.outputs}
        self._alarms = Alarms(self.operands)
        self._stretches: list[_Stretch] | None = None
        self._earlier_seconds = defaultdict[object, float](float)
        for plan in plans:
            plan.replays.add(self)

    def run(self, times: int, *, wait: bool = False) -> None:
        """A GPU may still be at work when this returns, unless `wait` is set or an op has an
        `Alarm`. The error of one that was set is raised after all the steps."""
        if self._ladder is None:
            self.execute(times)
        else:
            self._ladder.run(self, times)
        if wait:
            self._finish() if self._ladder is None else self._ladder.guard(self._finish)
        if self._alarms:
            self._alarms.check()

    def only_tape(self) -> Tape | None:
        """The tape that it has run from, if that alone does all its work in the host's memory.

        Whoever runs that instead calls `check_alarms` afterwards.
        """
        if self._stretches is None or len(self._stretches) != 1:
            return None
        return self._stretches[0].tape if self._plans[0].device.shares_host_memory else None

    def check_alarms(self) -> None:
        self._alarms.check()

    def execute(self, times: int) -> None:
        """`run`, with no record kept and no way back from a failure."""
        if self._stretches is None:
            parts = [part for plan in self._plans for part in plan.parts]
            runs = itertools.groupby(parts, lambda part: part.device)
            self._stretches = [_Stretch(device, list(run)) for device, run in runs]
        if len(self._stretches) == 1:
            self._stretches[0].run(times)
        else:
            for _ in range(times):
                for stretch in self._stretches:
                    stretch.run(1)

    def seconds(self) -> defaultdict[object, float]:
        """The time so far, by the owner of each launch."""
        total = self._earlier_seconds.copy()
        for launch, _, spent in self.measurements():
            total[launch.owner] += spent
        return total

    def measurements(self) -> Iterator[tuple[Launch, int, float]]:
        """Each launch, with its calls and its seconds on the present tapes."""
        for stretch in self._stretches or ():
            for launch, spent in zip(stretch.launches, stretch.tape.seconds(), strict=True):
                yield launch, stretch.steps, spent

    def release(self) -> None:
        self._earlier_seconds, self._stretches = self.seconds(), None

    def _finish(self) -> None:
        self._plans[0].device.finish()


class _Stretch:
    def __init__(self, device: Device, parts: Sequence[Part]) -> None:
        self._device = device
        self._operands = {storage for part in parts for storage in part.operands}
        self._outputs = {storage for part in parts for storage in part.outputs}
        self.launches = [launch for part in parts for launch in part.launches]
        self._preparations = [part.preparation for part in parts if part.preparation]
        self._record()

    def _record(self) -> None:
        if not self._device.shares_host_memory:
            for storage in self._operands:
                storage.place(self._device)
        self._buffers = {storage: storage.buffer for storage in self._operands}
        self.tape, self.steps = self._device.record(self.launches), 0

    def run(self, times: int) -> None:
        if self._device.shares_host_memory:
            self._on_host()
        else:
            self._on_device()
        self.tape.run(times)
        self.steps += times

    def _on_host(self) -> None:
        for storage in self._operands:
            if storage.host_stale:
                storage.to_host()
        for storage in self._outputs:
            storage.device_stale, storage.pending = True, False
        for preparation in self._preparations:
            preparation.renew()

    def _on_device(self) -> None:
        if any(storage.buffer is not buffer for storage, buffer in self._buffers.items()):
            self._record()  # a plan on another device has had one of the arrays
        if stale := [storage for storage in self._operands if storage.needs_upload()]:
            self._device.upload_all([(storage.host_bytes(), storage.buffer) for storage in stale])
            for storage in stale:
                storage.device_stale = False
        for storage in self._outputs:
            storage.written_on_device()
