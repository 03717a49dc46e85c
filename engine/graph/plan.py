"""Turns a graph of ops into launches on fixed buffers."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from weakref import WeakSet

from ..device import Device
from ..errors import WorkflowError
from ..launch import Launch
from ..memory.arena import place_temporaries
from ..memory.ladder import ladder_for
from ..memory.steady import Preparation, current_steady
from ..memory.storage import Counting, Storage
from .alarms import AlarmStorage
from .array import Array
from .fusion import optimize
from .partition import partition
from .recording import Graph, Op, storages
from .replay import Replay
from .templates import Lowered, Outline, current_templates

SLICE_SECONDS = 0.1  # between two returns to Python, where Ctrl-C can take effect


class Plan:
    """A graph's ops, fused, compiled and given memory, ready to run any number of times.

    Args:
        graph: The ops. A graph belongs to one plan.
        keep: Results to read afterwards. Other results are fused away or share memory.
    """

    def __init__(self, graph: Graph, device: Device, keep: Iterable[Array] = ()) -> None:
        self.device, self.ops = device, list(graph.ops)
        self.parts: list[Part] = []
        self.replays: WeakSet[Replay] = WeakSet()
        self._keep = storages(list(keep))
        self._replay: Replay | None = None
        self._slice = 1
        _require_no_aliases(self.ops)
        own = {storage for op in self.ops for storage in op.creates}
        for op in self.ops:
            for array in (*op.reads, *op.writes):
                array.storage.planned = True
                if array.storage.result and array.storage not in own:
                    array.keep()  # it is another plan's, whether that is built before or after
            for array in op.writes:
                array.storage.has_writer = True
                array.storage.disturb()
            for array in op.reads:
                if array.storage.discarded:
                    array.map_read()  # says how to keep it
        self.ladder = ladder_for(device)
        if self.ladder is None:
            self.build(device)
        else:
            self.ladder.add(self)

    @property
    def launches(self) -> list[Launch]:
        """What runs, each with a `name` that carries its shapes."""
        return [launch for part in self.parts for launch in part.launches]

    @property
    def arena_bytes(self) -> int:
        """The memory that all the results not kept take together."""
        return sum(part.arena_bytes for part in self.parts)

    @property
    def built(self) -> bool:
        return bool(self.parts)

    def run(self, times: int = 1) -> None:
        """Run the ops `times` times over, with no Python in between but for a look ten times a
        second. So Ctrl-C ends a long run, after a whole pass through the ops."""
        replay = self._replay = self._replay or Replay([self])
        while times > self._slice:
            started = time.perf_counter()
            replay.run(self._slice, wait=True)
            times -= self._slice
            pace = max(time.perf_counter() - started, 1e-9) / self._slice
            self._slice = max(1, min(int(SLICE_SECONDS / pace), 16 * self._slice))
        replay.run(times)

    def build(self, device: Device, *, streaming: bool = False) -> None:
        """Compile and allocate. With `streaming`, pinned data stays on the host."""
        alive, made = set(self._keep), set[Storage]()
        for op in self.ops:
            alive |= storages(op.reads) - made
            made |= storages(op.writes)
        alive |= {storage for storage in made if storage.kept or not storage.result}

        self.device = device
        runs = partition(self.ops, alive, device, streaming)
        users = Counter(
            storage
            for _, ops in runs
            for storage in {a.storage for op in ops for a in (*op.reads, *op.writes)}
        )
        lasting = alive | {storage for storage, count in users.items() if count > 1}
        self.parts = [Part(ops, lasting, place) for place, ops in runs]
        for part in self.parts:
            if part.device is device:
                for storage in part.operands:
                    storage.place(device)
        for part in self.parts:
            part.allocate()
        # Only now, when all is known to fit, is anything copied.
        for storage in {s for part in self.parts if part.device is device for s in part.operands}:
            storage.to_device(device)
        self.operands = {storage for part in self.parts for storage in part.operands} & alive
        self.outputs = {storage for part in self.parts for storage in part.outputs} & alive
        for storage in made - alive:
            storage.discarded = True

    def release(self) -> set[Storage]:
        """Let go of all launches and temporaries. Returns the arrays that the ops touch."""
        for replay in self.replays:
            replay.release()
        for part in self.parts:
            for storage in part.temporaries:
                storage.buffer = None
        used = {storage for part in self.parts for storage in part.operands}
        self.parts = []
        return used


def share_arena(plans: Sequence[Plan], device: Device) -> None:
    """Give one memory to the temporaries of plans that have not run yet, and never run at once.

    On a GPU they keep their own, which the ladder may have to take away plan by plan.
    """
    parts = [part for plan in plans for part in plan.parts if part.arena_bytes]
    if parts[1:] and device.shares_host_memory and device.reuses_buffers:
        arena = device.allocate(max(part.arena_bytes for part in parts))
        for part in parts:
            place_temporaries(part.launches, part.operands, device, arena)


def _require_no_aliases(ops: Sequence[Op]) -> None:
    """Ops are fused and reordered by their storages, and a tensor that is taken twice has two."""
    written = storages([array for op in ops for array in op.writes])
    touched = written | storages([array for op in ops for array in op.reads])
    for storage in (x for x in touched if x.borrowed):
        others = touched if storage in written else written
        if any(other is not storage and storage.overlaps(other) for other in others):
            raise WorkflowError(
                "two Arrays of one step lie on the same memory, and one of them is written. "
                "Take the tensor once, and use views of that Array."
            )


def _side_by_side(ops: Sequence[Op]) -> list[Op]:
    """`ops`, with independent neighbours made into one where they ask for it."""
    joined: list[Op] = []
    for op in ops:
        both = op.beside(joined[-1]) if joined and _independent(op, joined[-1]) else None
        if both is None:
            joined.append(op)
        else:
            joined[-1] = both
    return joined


def _independent(first: Op, second: Op) -> bool:
    return not any(
        storages(one.writes) & storages([*other.reads, *other.writes])
        for one, other in ((first, second), (second, first))
    )


class Part:
    """A run of a plan's ops on one device.

    Attributes:
        operands: All that it touches and that outlives it; `outputs` are those that it writes.
        preparation: What has to be renewed before `launches` run, if it reads steady arrays.
    """

    def __init__(self, ops: Sequence[Op], alive: Collection[Storage], device: Device) -> None:
        self.device, self.arena_bytes = device, 0
        if (templates := current_templates()) is None:
            lowered = _lower(ops, alive, device)
        else:
            outline = Outline(ops, alive, device)
            found = templates.find(outline)
            lowered = found or _lower(ops, alive, device)
            if found is None:
                templates.keep(outline, lowered)
        self.launches, self.operands, self.outputs = lowered
        self.preparation: Preparation | None = None
        if (steady := current_steady()) is not None and device.shares_host_memory:
            preparation, launches = steady.split(self.launches, device)
            if preparation.launches:
                self.preparation, self.launches = preparation, launches
                self.operands = self.operands | storages(preparation.results)
        launched = {array.storage for launch in self.launches for array in launch.arrays}
        self.temporaries = launched - self.operands

    def allocate(self) -> None:
        self.arena_bytes = place_temporaries(self.launches, self.operands, self.device)


def _lower(ops: Sequence[Op], alive: Collection[Storage], device: Device) -> Lowered:
    whole = {array.storage for op in ops for array in op.reads}
    fused = device.arrange(_side_by_side(optimize(ops, alive)), alive)
    ops = [op.within(device.largest_buffer) for op in fused]
    pieces = {a.storage for op in ops for a in op.reads if a.storage.pinned} - whole
    launches = device.lower_all(ops)
    used = {array.storage for op in ops for array in (*op.reads, *op.writes)}
    operands = {storage for storage in used if storage in alive} | pieces
    outputs = {array.storage for op in ops for array in op.writes} & operands
    outputs |= {storage for storage in operands if isinstance(storage, AlarmStorage)}
    # No op lists these among its reads, but another package's kernel may load them.
    launched = {array.storage for launch in launches for array in launch.arrays}
    operands |= {storage for storage in launched if isinstance(storage, Counting)}
    return Lowered(launches, operands, outputs)
