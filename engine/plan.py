"""Turns ops into launches on fixed buffers, and launches into a tape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .array import ALIGNMENT, Array, Storage
from .device import Device, Launch
from .fusion import optimize
from .graph import Graph, storages
from .integers import round_up


class Plan:
    """A graph's ops, fused, compiled and given memory, ready to run any number of times.

    Args:
        graph: The ops. A graph belongs to one plan.
        keep: Results to read afterwards. Other results are fused away or share memory.

    Attributes:
        launches: What the device runs, each with a `name` that carries its shapes.
        arena_bytes: The memory that all the results not kept take together.
    """

    def __init__(self, graph: Graph, device: Device, keep: Iterable[Array] = ()) -> None:
        self.device = device
        alive = {array.storage for array in keep}
        made: set[Storage] = set()
        for op in graph.ops:
            for array in op.reads:
                if array.storage.discarded:
                    array.map_read()  # says how to keep it
                if array.storage not in made:
                    alive.add(array.storage)
            made |= storages(op.writes)
        alive |= {storage for storage in made if storage.kept or not storage.result}

        ops = optimize(graph.ops, alive)
        self.launches = [launch for op in ops for launch in device.lower(op)]
        self.outputs = {a.storage for op in ops for a in op.writes} & alive
        self.operands = {a.storage for op in ops for a in (*op.reads, *op.writes)} & alive
        for storage in self.operands:
            storage.to_device(device)
        self.arena_bytes = _place(self.launches, alive, device)
        for storage in made - alive:
            storage.discarded = True
        self._replay: Replay | None = None

    def run(self, times: int = 1) -> None:
        """Run the ops `times` times over, with no Python in between."""
        self._replay = self._replay or Replay([self])
        self._replay.run(times)


class Replay:
    """Plans recorded one after another on one tape, with their arrays kept coherent."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._device = plans[0].device
        self._operands = {storage for plan in plans for storage in plan.operands}
        self._outputs = {storage for plan in plans for storage in plan.outputs}
        self._upload()
        self.tape = self._device.record([launch for plan in plans for launch in plan.launches])

    def _upload(self) -> None:
        for storage in self._operands:
            storage.to_device(self._device)

    def run(self, times: int) -> None:
        if not self._device.shares_host_memory:
            self._upload()
            for storage in self._outputs:
                storage.written_on_device()
        self.tape.run(times)


def _place(launches: Sequence[Launch], alive: set[Storage], device: Device) -> int:
    """Give every temporary a buffer; those whose lifetimes do not overlap share memory."""
    spans: dict[Storage, tuple[int, int]] = {}
    for time, launch in enumerate(launches):
        for array in launch.arrays:
            if array.storage not in alive:
                spans[array.storage] = (spans.get(array.storage, (time,))[0], time)
    if not device.reuses_buffers:
        for storage in spans:
            storage.buffer = device.allocate(storage.nbytes)
        return sum(storage.nbytes for storage in spans)

    # Largest first, each into the lowest gap that is free for the whole of its life.
    places: dict[Storage, tuple[int, int]] = {}
    for storage in sorted(spans, key=lambda s: -s.nbytes):
        first, last = spans[storage]
        size = round_up(storage.nbytes, ALIGNMENT)
        offset = 0
        for start, stop in sorted(
            place for s, place in places.items() if spans[s][0] <= last and first <= spans[s][1]
        ):
            if start - offset >= size:
                break
            offset = max(offset, stop)
        places[storage] = (offset, offset + size)
    total = max((stop for _, stop in places.values()), default=0)
    arena = device.allocate(total) if total else None
    for storage, (offset, _) in places.items():
        storage.buffer = device.slice(arena, offset, storage.nbytes)
    return total
