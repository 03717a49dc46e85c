"""A Loop on the CPU: one kernel that calls the kernels of its body, and moves their pointers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..graph.array import Array, Host
from ..graph.loop import Loop, Window, bytes_of, distinct
from ..graph.recording import Memory, Op
from ..launch import Launch, Tape
from ..memory.storage import Storage, aligned_bytes
from .compiler import function_of
from .ir import BOOL, INDEX, Index, Kernel, Pointer, Value, Variable
from .signals import interruption, raise_if_interrupted
from .tape import Code, Native
from .target import Target
from .team import TEAM_ARGUMENTS

BYTES_BETWEEN_LOOKS = 2**29  # of traffic, between two looks for Ctrl-C: some hundredths of a second
BYTES_A_CALL = 128  # what the call of a kernel is worth in traffic
GUESSED_STEPS = 64  # of a loop on a condition


class CpuDevice(Protocol):
    """What a loop needs of the NumpyDevice."""

    target: Target | None
    workers: int

    def lower_all(self, ops: Sequence[Op]) -> list[Launch]: ...

    def record(self, launches: Sequence[Launch]) -> Tape: ...

    def with_memory(self, places: Mapping[Storage, Host]) -> CpuDevice: ...


class Addresses(Array):
    """Words that are good in this process alone. Kernels read them from the host's memory."""

    @classmethod
    def of(cls, codes: Sequence[Code], more: Sequence[int] = ()) -> Addresses:
        """Those of `codes`, which are asked for only when they are read, and then `more`."""
        table = cls.zeros(len(codes) + len(more), INDEX)
        assert isinstance(table, cls)
        table.storage = _Words(table.nbytes, lambda: [*(x.address for x in codes), *more])
        return table


class _Words(Storage):
    def __init__(self, nbytes: int, words: Callable[[], Sequence[int]]) -> None:
        super().__init__(nbytes)
        self._words = words

    def host_bytes(self) -> Host:
        if self.host is None:
            self.host = np.array(self._words(), INDEX).view(np.uint8)
        return self.host


def lower_loop(loop: Loop, device: CpuDevice) -> Launch:
    body = device.lower_all(loop.body)
    windows = {window.inner.storage for window in loop.windows}
    used = [x for launch in body for x in launch.arrays if x.storage not in windows]
    tables = [x for x in used if isinstance(x, Addresses)]
    others = [x for x in used if not isinstance(x, Addresses)]
    arrays = [*tables, *distinct([*loop.reads, *loop.writes, *others])]
    if device.target is None or not all(isinstance(launch.code, Native) for launch in body):
        return Launch(loop.name, arrays, _PythonLoop(loop, body, arrays, device), loop.owner)

    codes: list[Native] = [launch.code for launch in body]
    checks = {code.check: None for code in codes if code.check}
    words: list[int] = []
    if loop.condition is not None:
        words += interruption(device.target)
        checks[raise_if_interrupted] = None
    # With a piece for each worker, every thread of any team gets one to begin with.
    pieces = device.workers if any(code.pieces > 1 for code in codes) else 1
    kernel = _LoopKernel(loop, body, device.target, pieces)
    kernel.write(Addresses.of(codes, words), arrays)
    steps = loop.length or GUESSED_STEPS
    code = Native(
        function=function_of(kernel.text(), kernel.name, device.target),
        pieces=pieces,
        scratch_bytes=max((code.scratch_bytes for code in codes), default=0),
        check=_in_turn(list(checks)) if checks else None,
        multiply_adds=steps * sum(code.multiply_adds for code in codes),
        traffic=steps * sum(code.traffic for code in codes),
        calls_blas=any(code.calls_blas for code in codes),
    )
    return Launch(kernel.name, kernel.given, code, loop.owner)


def _in_turn(checks: Sequence[Callable[[], None]]) -> Callable[[], None]:
    def check_all() -> None:
        for check in checks:
            check()

    return check_all


class _LoopKernel(Kernel):
    """If the body has work to share, all the team's threads run the loop, and meet within it.

    Each kernel of the body has its table of addresses on the stack. The kernels' own addresses
    are data, so that the text is the same in every process, and its code can be cached.
    """

    def __init__(self, loop: Loop, body: Sequence[Launch], target: Target, pieces: int) -> None:
        super().__init__(loop.name, [loop.length] if loop.length else [], target, pieces)
        self._loop, self._launches = loop, body
        self._threads: Index = Value(self, "%threads", INDEX, 0) if pieces > 1 else 1

    def text(self) -> str:
        return super().text().replace("ptr %scratch)", f"ptr %scratch, {TEAM_ARGUMENTS})", 1)

    def write(self, table: Addresses, arrays: Sequence[Array]) -> None:
        self.given = [table, *arrays]
        given = Pointer(self, "%arrays", INDEX)
        self._starts = {x.storage: given.load(at) for at, x in enumerate(self.given)}
        self._words = self._at(self._starts[table.storage])
        self._functions = [self._words.load(at) for at in range(len(self._launches))]
        self._moving: list[tuple[Pointer, Value, Window]] = []
        self._tables = [self._table(launch) for launch in self._launches]
        if self.pieces == 1:
            self._repeat()
        else:
            with self.when(self.index(self.piece) < self._threads):
                self._repeat()

    def _at(self, address: Value, dtype: np.dtype[Any] = INDEX) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {address} to ptr"), dtype)

    def _table(self, launch: Launch) -> Pointer:
        windows = {window.inner.storage: window for window in self._loop.windows}
        text = f"alloca i64, i64 {len(launch.arrays)}"
        table = Pointer(self, self.assign(text, at_entry=True), INDEX)
        for at, array in enumerate(launch.arrays):
            window = windows.get(array.storage)
            start = self._starts[(array if window is None else window.outer).storage]
            table.store(at, start)
            if window is not None and window.rows > 1:
                self._moving.append((table + at, start, window))
        return table

    def _repeat(self) -> None:
        loop = self._loop
        if loop.condition is not None:
            self._repeat_while(self._at(self._starts[loop.condition.storage], BOOL))
            return
        for step in self.loop(0, loop.length):
            self._step(loop.length - 1 - step if loop.reverse else step)
            if self._launches[-1:] and self._shared(-1, 0):
                self._meet()

    def _repeat_while(self, condition: Pointer) -> None:
        codes: list[Native] = [launch.code for launch in self._launches]
        work = sum(BYTES_A_CALL + code.traffic + code.multiply_adds // 4 for code in codes)
        period = max(1, BYTES_BETWEEN_LOOKS // max(work, BYTES_A_CALL))
        look, words = (self._at(self._words.load(len(codes) + at)) for at in range(2))
        position, left = Variable(self.constant(0)), Variable(self.constant(period))
        self.line("br label %test\ntest:")
        holds = condition.load(afresh=True)
        self._meet()  # all have read it before any writes it
        self.line(f"br {holds}, label %step, label %done\nstep:")
        self._step(position.get())
        position.set(position.get() + 1)
        self._meet()
        with self.when(self.index(self.piece).equals(0)):
            left.set(left.get() - 1)
            with self.when((left.get() <= 0) | words.load(afresh=True).differs(0)):
                left.set(self.constant(period))
                with self.when(self.value(f"call i1 {look.name}(ptr {words.name})", BOOL)):
                    condition.store(0, self.constant(0, BOOL))
        self._meet()
        self.line("br label %test\ndone:")

    def _step(self, position: Index) -> None:
        for slot, start, window in self._moving:
            row = (position + window.lead) % window.rows if window.carries else position
            slot.store(0, start + row * window.stride)
        for at, launch in enumerate(self._launches):
            if at and self._shared(at - 1, at):
                self._meet()
            if self.pieces == 1:
                for piece in self.loop(0, launch.code.pieces):
                    self._call(at, piece)
                continue
            # A thread has the same pieces at every step, so their weights stay in its cache.
            piece = self.index(self.piece)
            turns = (launch.code.pieces - 1 + self._threads - piece) // self._threads
            for turn in self.loop(0, turns):
                self._call(at, piece + turn * self._threads)

    def _call(self, at: int, piece: Index) -> None:
        function, table = self._at(self._functions[at]), self._tables[at]
        arguments = f"ptr {table.name}, {self.index(piece)}, ptr %scratch"
        if self.pieces > 1:
            arguments += f", {TEAM_ARGUMENTS}"
        self.line(f"call void {function.name}({arguments})")

    def _shared(self, *numbers: int) -> bool:
        """Kernels of one piece all run on the first thread, and need no barrier between them."""
        return any(self._launches[at].code.pieces > 1 for at in numbers)

    def _meet(self) -> None:
        if self.pieces > 1:
            with self.when(self.index(self._threads) > 1):
                self.line("call void %barrier(ptr %team, i64 %piece, i64 %threads)")


class _PythonLoop(Op):
    """For a body with numpy references among its kernels. A tape has fixed addresses, so the
    windows that move are copied in and out."""

    def __init__(
        self, loop: Loop, body: Sequence[Launch], arrays: Sequence[Array], device: CpuDevice
    ) -> None:
        self._loop, self._body, self._arrays, self._device = loop, body, arrays, device
        moving = [window for window in loop.windows if window.rows > 1]
        self._inputs = [window for window in moving if not window.fresh]
        self._outputs = [window for window in moving if loop.fills(window)]
        self._copies = {x.inner.storage: aligned_bytes(x.inner.storage.nbytes) for x in moving}
        self._recorded: tuple[list[int], Tape] | None = None

    def reference(self, memory: Memory) -> None:
        places = {array.storage: bytes_of(memory, array) for array in self._arrays}
        tape, copies = self._tape(places), self._copies
        for position in self._loop.positions(places):
            for window in self._inputs:
                copies[window.inner.storage][:] = window.at(places[window.outer.storage], position)
            tape.run(1)
            for window in self._outputs:
                window.at(places[window.outer.storage], position)[:] = copies[window.inner.storage]

    def _tape(self, places: dict[Storage, Host]) -> Tape:
        addresses = [place.ctypes.data for place in places.values()]
        if self._recorded is None or self._recorded[0] != addresses:
            fixed = {x.inner.storage: x.at(places[x.outer.storage], 0) for x in self._loop.windows}
            device = self._device.with_memory(places | fixed | self._copies)
            self._recorded = addresses, device.record(self._body)
        return self._recorded[1]
