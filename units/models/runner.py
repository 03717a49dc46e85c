"""Runs ops on host arrays of any number of samples, by plans for a few batch sizes."""

from __future__ import annotations

import functools
import threading
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mokosh.engine import Array, Graph, InputError, Plan
from mokosh.engine.cpu.tape import CpuTape
from mokosh.engine.graph.alarms import Alarms
from mokosh.engine.graph.array import Host, Shape
from mokosh.kernels.tracing.regions import address_of

MOST_PLANS = 40  # of exact sizes; the one made longest ago gives way
LEAST_LENT_BYTES = 2**14  # a smaller input is quicker to copy than to point the kernels at

Emitter = Callable[[Mapping[str, Array], Array], list[Array]]


class Runner:
    """The results of a call depend on its own samples alone.

    A short batch is padded as in training: its arrays have a live row count, and the padding
    repeats the first sample. Where some op refuses such arrays, nothing is padded, and each
    number of samples gets a plan of its own.

    Args:
        inputs: The shape of one sample and its type, by key.
        emit: Given the inputs and a random key for each sample, it emits the ops and returns
            the results, each (batch, ...).
        plan: Compiles a graph, keeping the given results.
        sizes: The batch sizes to plan for, in rising order. More samples are run in parts.
        per_sample: No op looks from one sample to another, so the padding may hold anything.
        own_tails: Behind up to so many full batches, the rest gets a plan that fits it.
    """

    def __init__(
        self,
        inputs: Mapping[str, tuple[Shape, np.dtype[Any]]],
        emit: Emitter,
        plan: Callable[[Graph, list[Array]], Plan],
        sizes: Sequence[int],
        *,
        per_sample: bool,
        own_tails: int = 0,
    ) -> None:
        self._inputs, self._emit, self._plan, self._sizes = inputs, emit, plan, sizes
        self._per_sample, self._can_pad = per_sample, True
        self._own_tails = own_tails
        self._batches: dict[tuple[int, bool], _Batch] = {}  # by size, and whether padded
        self._lock = threading.Lock()

    def __call__(self, samples: Mapping[str, Host], count: int, first: int = 0) -> list[Host]:
        """The results for `count` samples, of which each is (count, ...).

        Args:
            first: If they are a later part of many, how many came before. With parts of whole
                batches, the bits are those of one call for all.
        """
        batch = self._batch_for(count, first)
        if 0 < count <= batch.size:
            with batch.lock:
                return [values[:count].copy() for values in batch.run(samples, first, count)]
        results, size = [np.empty((count, *x.shape[1:]), x.dtype) for x in batch.wanted], batch.size
        for start in range(0, count, size):
            live = min(size, count - start)
            part = {key: values[start : start + live] for key, values in samples.items()}
            batch = self._batch_for(live, first + start)
            with batch.lock:
                for whole, values in zip(
                    results, batch.run(part, first + start, live), strict=True
                ):
                    whole[start : start + live] = values[:live]
        return results

    def _batch_for(self, count: int, first: int = 0) -> _Batch:
        sizes, padded = self._sizes, self._can_pad
        if padded:
            wanted = count if first <= self._own_tails * sizes[-1] else first + count
            size = sizes[bisect_left(sizes, wanted, 0, len(sizes) - 1)]
        else:
            size = min(max(count, 1), sizes[-1])
        if (batch := self._batches.get((size, padded))) is None:
            with self._lock:
                batch = self._batches.get((size, padded)) or self._compile(size, padded)
        return batch or self._batch_for(count)

    def _compile(self, size: int, padded: bool) -> _Batch | None:
        """None if the ops refuse a live row count."""
        rows = Array(size, np.int32) if padded and size > 1 and not self._per_sample else None
        inputs = {
            key: Array.zeros((size, *shape), dtype, name=key)
            for key, (shape, dtype) in self._inputs.items()
        }
        keys = Array.zeros(size, np.uint32)
        for array in (*inputs.values(), keys):
            array.rows = rows
        try:
            with Graph() as graph:
                wanted = self._emit(inputs, keys)
        except InputError:
            if rows is None:
                raise
            self._can_pad = False  # any other fault shows again without the count
            return None
        if len(self._batches) >= MOST_PLANS:
            del self._batches[next(iter(self._batches))]
        batch = self._batches[size, padded] = _Batch(
            self._plan(graph, wanted), inputs, keys, wanted
        )
        return batch


class _Batch:
    """One plan with its arrays. What `run` returns holds until the next run, so take the `lock`."""

    def __init__(
        self, plan: Plan, inputs: Mapping[str, Array], keys: Array, wanted: Sequence[Array]
    ) -> None:
        self._plan, self._inputs, self.wanted = plan, inputs, wanted
        self.size, self.lock = keys.size, threading.Lock()
        self._rows, self._fill = keys.rows, _fill if keys.rows is None else _fill_and_pad
        self._keys = keys if keys.storage in plan.operands else None
        self.run = self._through_arrays
        if plan.device.shares_host_memory and self._keys is None:
            # With one side to each array, nothing need be tracked: that is most of a small call.
            tape = plan.device.record(plan.launches)
            self._step = functools.partial(tape.run, 1)
            changed = plan.outputs | {array.storage for array in wanted}
            self._sources = []
            for key, array in inputs.items():
                move = None
                lendable = array.nbytes >= LEAST_LENT_BYTES and array.storage not in changed
                if lendable and isinstance(tape, CpuTape):
                    move = tape.mover(array.storage)
                self._sources.append((key, array.map_write(), move))
            self._count = None if self._rows is None else self._rows.map_write()
            self._results = [array.view_of(array.storage.host_bytes()) for array in wanted]
            self._preparations = [part.preparation for part in plan.parts if part.preparation]
            self._alarms = Alarms(plan.operands)
            self.run = self._directly

    def _directly(self, samples: Mapping[str, Host], first: int, live: int) -> list[Host]:
        for key, memory, move in self._sources:
            values = samples[key]
            if move and _can_stand_for(values, memory):
                move(address_of(values))
                continue
            self._fill(memory, values, live)
            if move:
                move(address_of(memory))
        if self._count is not None:
            self._count[...] = live
        for preparation in self._preparations:
            preparation.renew()
        self._step()
        if self._alarms:
            self._alarms.check()
        return self._results

    def _through_arrays(self, samples: Mapping[str, Host], first: int, live: int) -> list[Host]:
        for key, array in self._inputs.items():
            self._fill(array.map_write(), samples[key], live)
        if self._rows is not None:
            self._rows.mem = live
        if self._keys is not None:
            self._keys.mem = np.arange(first, first + self.size)
        self._plan.run()
        return [array.map_read() for array in self.wanted]


def _can_stand_for(values: Host, memory: Host) -> bool:
    """Whether the kernels can read the caller's array where it lies."""
    same = values.size == memory.size and values.dtype == memory.dtype
    return same and values.flags.c_contiguous and values.flags.aligned


def _fill(memory: Host, values: Host, live: int) -> None:
    rows = memory[:live]
    rows[...] = values.reshape(rows.shape)


def _fill_and_pad(memory: Host, values: Host, live: int) -> None:
    _fill(memory, values, live)
    memory[live:] = memory[0]
