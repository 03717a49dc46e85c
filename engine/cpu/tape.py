"""The NumpyDevice's tape: runs of native kernels, with numpy references between them if need be."""

from __future__ import annotations

import ctypes
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..graph.array import Array, Host
from ..integers import ceil_div
from ..launch import Launch, Tape
from ..memory.storage import ALIGNMENT, Storage, aligned_bytes
from . import team
from .target import Target, runtime_target
from .thread_tuner import ThreadTuner
from .work_queue import Task

FEW_PLACES = 8  # up to so many words are written quicker one by one than by numpy


class HostMemory(Protocol):
    """What a tape needs of the NumpyDevice."""

    target: Target | None
    workers: int

    def allocate(self, nbytes: int) -> Host: ...

    def memory_of(self, array: Array) -> Host: ...


class Code(Protocol):
    """Machine code, which may have yet to be compiled when its address is asked for."""

    @property
    def address(self) -> int: ...


@dataclass(frozen=True)
class Native:
    """A launch's machine code. `check` raises if a run of it failed."""

    function: Code
    pieces: int = 1
    scratch_bytes: int = 0
    check: Callable[[], None] | None = None
    multiply_adds: int = 0
    traffic: int = 0  # bytes
    fetches: bool = False
    calls_blas: bool = False
    prepares: int | None = None  # the place of `Kernel.prepares` among the launch's arrays

    @property
    def address(self) -> int:
        return self.function.address

    @property
    def fits_any_arrays(self) -> bool:
        """Whether it knows its arrays only through the launch, so that another may have it."""
        return self.check is None


def bytes_at(address: int, count: int) -> Host:
    """Memory that someone else owns, and keeps alive for as long as this is used."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * count).from_address(address)), np.uint8)


class CpuTape(Tape):
    def __init__(self, launches: Sequence[Launch], device: HostMemory) -> None:
        super().__init__(launches)
        self._parts = [
            _NativeRun(list(run), device) if native else _ReferenceRun(list(run), device)
            for native, run in itertools.groupby(launches, lambda x: isinstance(x.code, Native))
        ]

    def run(self, times: int) -> None:
        if len(self._parts) == 1 and times > 0:
            self._parts[0].run(times)
            return
        for _ in range(times if self._parts else 0):
            for part in self._parts:
                part.run(1)

    def task(self) -> Task | None:
        """The tape for a `WorkQueue`, unless a part of it needs Python or the caller's thread."""
        whole = self._parts[0] if len(self._parts) == 1 else None
        return whole.task if isinstance(whole, _NativeRun) else None

    def mover(self, storage: Storage) -> Callable[[int], None]:
        """A function that tells the launches at which address `storage` lies from now on."""
        moves = [move for part in self._parts if (move := part.mover(storage))]
        if len(moves) == 1:
            return moves[0]

        def move_all(address: int) -> None:
            for move in moves:
                move(address)

        return move_all

    def seconds(self) -> list[float]:
        return [seconds for part in self._parts for seconds in part.seconds()]


class _NativeRun:
    def __init__(self, launches: Sequence[Launch], device: HostMemory) -> None:
        assert device.target is not None
        codes: list[Native] = [launch.code for launch in launches]
        self._target = runtime_target(device.target)
        self._blas = device.target.blas if any(code.calls_blas for code in codes) else None
        threads = device.workers
        while threads > 1 and ceil_div(threads, 2) >= max(code.pieces for code in codes):
            threads = ceil_div(threads, 2)  # by halves, so that tapes share a few teams
        self._checks = [code.check for code in codes if code.check]
        self._buffers = [[device.memory_of(a) for a in launch.arrays] for launch in launches]
        self._table = np.array([b.ctypes.data for x in self._buffers for b in x], np.int64)
        tables = np.split(self._table, np.cumsum([len(x) for x in self._buffers[:-1]], dtype=int))
        self._places = defaultdict[Storage, list[int]](list)  # in the table
        for place, array in enumerate(a for launch in launches for a in launch.arrays):
            self._places[array.storage].append(place)
        self._entries = aligned_bytes(8 * team.ENTRY_WORDS * len(codes)).view(np.int64)
        self._entries = self._entries.reshape(len(codes), -1)
        for entry, code, following, addresses in zip(
            self._entries, codes, [*codes[1:], codes[0]], tables, strict=True
        ):
            entry[team.FUNCTION], entry[team.ARRAYS] = code.address, addresses.ctypes.data
            entry[team.PIECES] = code.pieces
            # Kernels of one piece all run on the first thread, and need no barrier between them.
            entry[team.BARRIER] = threads > 1 and max(code.pieces, following.pieces) > 1
        stride = max(code.scratch_bytes for code in codes) + ALIGNMENT
        self._scratch = device.allocate(stride * threads)
        self._job = (self._entries.ctypes.data, len(codes))
        self._memory = (self._scratch.ctypes.data, stride)
        self._tuner = ThreadTuner(threads, int(self._entries[:, team.BARRIER].sum()))
        self._seconds, self._ended = 0.0, time.perf_counter()
        self._alone, self._threads = None, threads
        if threads == 1:
            self._alone = team.Team(1, self._target).bind(*self._job, *self._memory)

    @functools.cached_property
    def task(self) -> Task | None:
        if self._checks or self._blas:  # others' code, which may keep state by thread
            return None
        alone = team.Team(1, self._target)
        alone.bind(*self._job, *self._memory)
        return Task(
            alone, self._threads, (self._buffers, self._table, self._entries, self._scratch)
        )

    def run(self, times: int) -> None:
        if self._blas is None:
            self._run(times)
            return
        with self._blas.borrowed():
            self._run(times)

    def _run(self, times: int) -> None:
        if self._alone is None:
            self._run_in_team(times)
        elif times > 0:
            started = time.perf_counter()
            self._alone(times)
            self._seconds += time.perf_counter() - started
        for check in self._checks:
            check()

    def mover(self, storage: Storage) -> Callable[[int], None] | None:
        places, words = self._places.get(storage), self._table.data
        if not places:
            return None
        if len(places) == 1:
            return functools.partial(words.__setitem__, places[0])
        if len(places) > FEW_PLACES:
            return functools.partial(self._table.__setitem__, np.array(places))

        def move(address: int) -> None:
            for place in places:
                words[place] = address

        return move

    def _run_in_team(self, times: int) -> None:
        self._tuner.pause(time.perf_counter() - self._ended)
        while times:
            steps = self._tuner.portion(times)
            threads = team.shared_team(self._tuner.threads, self._target)
            started, used = time.perf_counter(), time.process_time()
            threads.run(*self._job, steps, *self._memory)
            wall = time.perf_counter() - started
            self._tuner.report(steps, wall, time.process_time() - used)
            self._seconds += wall
            times -= steps
        self._ended = time.perf_counter()

    def seconds(self) -> list[float]:
        ticks = self._entries[:, team.TICKS].astype(float)
        return [float(share) for share in ticks * self._seconds / max(ticks.sum(), 1)]


class _ReferenceRun:
    def __init__(self, launches: Sequence[Launch], device: HostMemory) -> None:
        self._ops = [launch.code for launch in launches]
        self._views: dict[Array, Host] = {
            array: array.view_of(device.memory_of(array))
            for launch in launches
            for array in launch.arrays
        }
        self._seconds = [0.0] * len(launches)

    def mover(self, storage: Storage) -> Callable[[int], None] | None:
        arrays = [array for array in self._views if array.storage is storage]
        latest = 0

        def move(address: int) -> None:
            nonlocal latest
            if address != latest:
                memory = bytes_at(address, storage.nbytes)
                self._views.update((array, array.view_of(memory)) for array in arrays)
                latest = address

        return move if arrays else None

    def run(self, times: int) -> None:
        memory = self._views.__getitem__
        with np.errstate(all="ignore"):  # NaN and infinity are values here, as in any kernel
            for _ in range(times):
                for index, op in enumerate(self._ops):
                    started = time.perf_counter()
                    op.reference(memory)
                    self._seconds[index] += time.perf_counter() - started

    def seconds(self) -> list[float]:
        return self._seconds
