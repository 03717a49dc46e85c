"""Ops that take a batch one block of samples at a time, while the block stays in the cache."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ..graph.array import Array
from ..graph.loop import distinct
from ..graph.recording import Op, storages
from ..launch import Launch
from ..memory.lifetimes import lifetimes, shared_offsets
from ..memory.storage import ALIGNMENT, Storage
from .compiler import function_of
from .fetching import FetchQueue
from .ir import BYTE, INDEX, Kernel, Pointer, Value
from .loop import Addresses
from .tape import Native
from .target import Target


class Moving(NamedTuple):
    """A block's array lies in `outer`, and one length further on after each `stay` blocks."""

    outer: Array
    stay: int


class Blocked(Op):
    """It is made when a plan is lowered for the CPU, and has no other form.

    Attributes:
        body: The ops of one block. Each runs on one thread.
        blocks: How many there are. They are shared out among `pieces`.
        moving: Where those of the body's arrays lie that are a part of a whole batch.
        totals: The body's sums over all samples. A piece adds to its own row of each, from zero.
        private: The body's arrays that nothing else needs. They lie in the thread's scratch.
    """

    takes_views = True

    def __init__(
        self,
        body: Sequence[Op],
        blocks: int,
        pieces: int,
        moving: Mapping[Storage, Moving],
        totals: Mapping[Storage, Array],
        private: Collection[Storage],
    ) -> None:
        self.body, self.blocks, self.pieces = body, blocks, pieces
        self.moving, self.totals, self.private = moving, totals, private

        def outside(arrays: Sequence[Array]) -> list[Array]:
            own = [x for x in arrays if x.storage not in private]
            return [
                moving[x.storage].outer if x.storage in moving else totals.get(x.storage, x)
                for x in own
            ]

        self.reads = outside([x for op in body for x in op.reads if x.storage not in totals])
        self.writes = outside([x for op in body for x in op.writes])


def lower_blocked(op: Blocked, lower: Callable[[Op], list[Launch]], target: Target) -> list[Launch]:
    """What is the same for all blocks, such as the packing of weights; and then one kernel that
    calls the others. `lower` gives an op's launches for one thread."""
    varying, fixed = {*op.moving, *op.totals, *op.private}, storages(op.reads)
    once, each = list[Launch](), list[Launch]()
    for launch in (x for part in op.body for x in lower(part)):
        touched = storages(launch.arrays)
        if touched & varying:
            each.append(launch)
            varying |= {storage for storage in touched - fixed if storage.result}
        else:
            once.append(launch)
            fixed |= touched
    codes: list[Native] = [launch.code for launch in each]
    main = max(each, key=lambda x: (x.code.multiply_adds, x.code.traffic))
    k = _Driver(f"blocks_of_{main.name}", op, each, target)
    k.write(varying - {*op.moving, *op.totals})
    code = Native(
        function=function_of(k.text(), k.name, target),
        pieces=op.pieces,
        scratch_bytes=k.scratch_bytes,
        multiply_adds=op.blocks * sum(code.multiply_adds for code in codes),
        traffic=sum(array.nbytes for array in distinct([*op.reads, *op.writes])),
        calls_blas=any(code.calls_blas for code in codes),
    )
    return [*once, Launch(k.name, k.arrays, code, main.owner)]


class _Driver(Kernel):
    """The kernels' addresses are data, so that its text is the same in every process."""

    def __init__(self, name: str, op: Blocked, launches: Sequence[Launch], target: Target) -> None:
        super().__init__(name, [op.blocks], target, op.pieces)
        self._op, self._launches = op, launches

    def write(self, local: Collection[Storage]) -> None:
        op, launches = self._op, self._launches
        functions = self.pointer(Addresses.of([launch.code for launch in launches]))
        offsets, size = shared_offsets(lifetimes(launches, local.__contains__))
        memory = self.scratch(size, BYTE)
        places = {storage: memory + offset for storage, offset in offsets.items()}
        for storage, rows in op.totals.items():
            places[storage] = self._bytes(rows) + self.piece * storage.nbytes
            for at, count in self.tiles(storage.nbytes, ALIGNMENT):
                places[storage].store(at, self.constant(0, BYTE, count))
        queue = FetchQueue(self, len(op.moving))
        scratch = self.scratch(max(launch.code.scratch_bytes for launch in launches), BYTE)
        text = f"alloca ptr, i64 {max(len(launch.arrays) for launch in launches)}"
        table, ahead = Pointer(self, self.assign(text, at_entry=True), INDEX), self._ahead()
        for block in self.loop(*self.share(op.blocks)):
            for storage, (outer, stay) in op.moving.items():
                places[storage] = self._bytes(outer) + block // stay * storage.nbytes
            queue.fill([(places[x] + later * x.nbytes, x.nbytes) for x, later in ahead])
            for number, launch in enumerate(launches):
                for at, array in enumerate(launch.arrays):
                    place = places.get(array.storage) or self._bytes(array)
                    self.line(f"store ptr {place.name}, ptr {(table + at).name}")
                self._call(number, functions.load(number), table, scratch)

    def _bytes(self, array: Array) -> Pointer:
        return Pointer(self, self.pointer(array.all_memory()).name, BYTE)

    def _call(self, number: int, address: Value, table: Pointer, scratch: Pointer) -> None:
        function = self.assign(f"inttoptr {address} to ptr")
        for piece in self.loop(0, self._launches[number].code.pieces):
            self.line(
                f"call void {function}(ptr {table.name}, {self.index(piece)}, ptr {scratch.name})"
            )

    def _ahead(self) -> list[tuple[Storage, int]]:
        """What to fetch during a block, in the order in which it is needed. With 0 it is this
        block's part of an array, and with 1 the next one's."""
        launches, moving = self._launches, self._op.moving
        start = next((at for at, launch in enumerate(launches) if launch.code.fetches), None)
        if start is None:
            return []
        later: dict[Storage, int] = {}
        for at, launch in enumerate(launches):
            for array in launch.arrays:
                if array.storage in moving and array.nbytes > ALIGNMENT:
                    later.setdefault(array.storage, int(at <= start))
        return sorted(later.items(), key=lambda item: item[1])
