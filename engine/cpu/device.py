"""The CPU as a device."""

from __future__ import annotations

import copy
import functools
import logging
import os
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..device import Device, UserKernel, checked_precision
from ..errors import InputError, OutOfDeviceMemory, WorkflowError, whole_number
from ..graph.array import Array, Host
from ..graph.context import OPERATORS
from ..graph.loop import Loop
from ..graph.recording import Op, result
from ..host import fast_cores, usable_cores
from ..jit import Jitted, numba_missing, with_globals
from ..launch import Launch, Tape
from ..memory.steady import steady_as
from ..memory.storage import Storage, aligned_bytes
from .blas import blas_name, open_blas
from .blocked import Blocked, lower_blocked
from .compiler import compile_waiting, function_of
from .loop import Addresses, lower_loop
from .tape import CpuTape, Native
from .target import host_target, in_mixed_precision
from .user_kernel import FunctionCall, FunctionKernel

MOST_THREADS = 1024


def thread_count(threads: int | None) -> int:
    count = fast_cores() if threads is None else whole_number("threads", threads)
    if count > MOST_THREADS:
        raise InputError(f"threads must be at most {MOST_THREADS}, not {threads}.")
    return count


class NumpyDevice(Device):
    """Runs ops as vector kernels compiled for this processor, on persistent threads.

    Without numba, it warns once and runs the ops' numpy references.

    Args:
        threads: For how many threads the work is cut; by default, one for each usable core.
            Results depend on this number, and not on how many cores there are to run them.
        numba: False runs the numpy references.
        isa: Use the tile shapes of "avx512", "avx2", "sse" or "neon", whatever the processor.
        precision: "mixed" multiplies matrices in bfloat16, where this processor gains by that.
            The attribute of this name says whether it does.
        bfloat16: In mixed precision, "emulated" gives those results slowly on any processor, and
            "native" uses the instructions even where they are slow.
        blas: The library for large matrix products: "accelerate", "numpy" (the one that numpy
            uses), "openblas", "mkl", "blis", the path of one, or "none". "auto" is what MOKOSH_BLAS
            names, or else Accelerate on Apple silicon and none elsewhere.
    """

    backend = "numpy"
    shares_host_memory = True

    def __init__(
        self,
        *,
        index: int = 0,
        threads: int | None = None,
        numba: bool = True,
        isa: str | None = None,
        precision: str = "float32",
        bfloat16: str | None = None,
        blas: str | os.PathLike[str] = "auto",
    ) -> None:
        if index != 0:
            raise InputError(f"the numpy backend has one device, number 0, and no number {index}.")
        self.threads: int = thread_count(threads)
        self.workers = min(self.threads, usable_cores())
        self._slow_because = numba_missing("llvmlite.binding") if numba else "numba is switched off"
        self.target = None if self._slow_because else host_target(self.threads, isa)
        if checked_precision(precision) == "mixed" and self.target is not None:
            self.target = in_mixed_precision(self.target, bfloat16)
            self.precision = "mixed" if self.target.bfloat16 else "float32"
        self._blas_name = blas_name(blas)
        if self.target is not None:
            self.target = replace(self.target, blas=open_blas(self._blas_name, self.threads))
        self._kernels: dict[tuple[object, ...], UserKernel] = {}
        self._lowered: dict[Hashable, tuple[list[Launch], list[Array]]] = {}  # by signature
        self._places: Mapping[Storage, Host] = {}
        if self._slow_because:
            _warn_slow(self._slow_because)

    def describe(self) -> str:
        if self.target is None:
            return f"CPU, plain numpy: {self._slow_because}"
        threads = f"{self.threads} threads" if self.threads > 1 else "1 thread"
        parts = [f"CPU ({self.target.cpu})", f"{self.target.isa} kernels", threads]
        if self.target.bfloat16:
            parts.append(f"mixed precision ({self.target.bfloat16} bfloat16)")
        if self.target.blas:
            parts.append(f"large products by the BLAS {self._blas_name}")
        return ", ".join(parts)

    def allocate(self, nbytes: int) -> Host:
        try:
            return aligned_bytes(nbytes)
        except MemoryError as error:
            raise OutOfDeviceMemory(
                f"cannot allocate {nbytes / 1e6:,.0f} MB. Use a smaller batch or model."
            ) from error

    def slice(self, buffer: Host, offset: int, nbytes: int) -> Host:
        return buffer[offset : offset + nbytes]

    def memory_of(self, array: Array) -> Host:
        """An array's bytes. If its device side is on a GPU, these are its host side."""
        storage = array.storage
        if storage in self._places:
            return self._places[storage]
        if isinstance(array, Addresses):
            return storage.host_bytes()
        ours = storage.buffer is not None and storage.device in (None, self)
        memory: Host = storage.buffer if ours else storage.host_bytes()
        return memory

    def with_memory(self, places: Mapping[Storage, Host]) -> NumpyDevice:
        """This device, for recording a tape whose arrays lie elsewhere than in their buffers."""
        device = copy.copy(self)
        device._places = places
        return device

    def upload(self, host: Host, buffer: Host) -> None:
        buffer[:] = host

    def download(self, buffer: Host, host: Host) -> None:
        host[:] = buffer

    def arrange(self, ops: Sequence[Op], alive: Collection[Storage]) -> Sequence[Op]:
        if self.target is None or "in_blocks" not in OPERATORS:
            return ops
        blocked: Sequence[Op] = OPERATORS["in_blocks"](ops, alive, self.target)
        if type(self).lower is NumpyDevice.lower:  # a subclass's own has to see each op whole
            blocked = OPERATORS["in_segments"](blocked, alive, self.target)
            blocked = OPERATORS["with_gathers"](blocked)
        return blocked

    def lower_all(self, ops: Sequence[Op]) -> list[Launch]:
        launches = super().lower_all(ops)
        compile_waiting()
        for launch in launches:
            if isinstance(launch.code, Native):
                _ = launch.code.address
        return launches

    def lower(self, op: Op) -> list[Launch]:
        if isinstance(op, Blocked) and self.target is not None:
            alone = copy.copy(self)
            alone.target = replace(self.target, threads=1, fetches=True)
            return lower_blocked(op, alone.lower, self.target)
        if not isinstance(op, Loop):
            return self._lower(op)
        parts = [op] if self.target is None else op.for_cpu(self.target)
        return [launch for part in parts for launch in self._lower(part)]

    def _lower(self, op: Op) -> list[Launch]:
        if isinstance(op, Loop):
            with steady_as(None):  # a launch inside the loop would run at every step
                return [lower_loop(op, self)]
        whole = Launch(type(op).__name__, [*op.reads, *op.writes], op, op.owner)
        if self.target is None:
            return [whole]
        if isinstance(op, FunctionCall):
            whole.code = op.native() or op
        key, arrays = op.signature() or (None, ())
        if (self.target, key) in self._lowered:
            return _rebound(*self._lowered[self.target, key], arrays, op.owner)
        kernels = op.cpu(self.target)
        if kernels is None:
            return [whole]
        launches = []
        for kernel in kernels:
            function = function_of(kernel.text(), kernel.name, self.target, self.workers)
            work = kernel.multiply_adds, kernel.traffic, kernel.fetches, kernel.calls_blas
            prepares = (at for at, x in enumerate(kernel.arrays) if x is kernel.prepares)
            place = next(prepares, None)
            code = Native(function, kernel.pieces, kernel.scratch_bytes, None, *work, place)
            launches.append(Launch(kernel.name, kernel.arrays, code, op.owner))
        if key is not None:
            # Blank twins stand in for the op's arrays, so that those can be freed.
            blanks = [Array.zeros(array.shape, array.dtype) for array in arrays]
            self._lowered[self.target, key] = _rebound(launches, arrays, blanks, None), blanks
        return launches

    def record(self, launches: Sequence[Launch]) -> Tape:
        return CpuTape(launches, self)

    def build_kernel(self, source: Any, defines: Mapping[str, Any]) -> UserKernel:
        function = source.function if isinstance(source, Jitted) else source
        if not hasattr(function, "__code__"):
            raise WorkflowError(
                f"a kernel for the NumpyDevice is a function, not {type(source).__name__}. "
                "Source text belongs in ocl_init or cuda_init."
            )
        key = (function, *((name, type(x), x) for name, x in sorted(defines.items())))
        if key not in self._kernels:
            self._kernels[key] = FunctionKernel(Jitted(with_globals(function, defines)))
        return self._kernels[key]


def _rebound(
    launches: Sequence[Launch], old: Sequence[Array], new: Sequence[Array], owner: object
) -> list[Launch]:
    """The same launches on other arrays, and with temporaries of their own."""
    twins = {before.storage: after for before, after in zip(old, new, strict=True)}
    for launch in launches:
        for array in launch.arrays:
            if array.storage not in twins:
                temporary = array.storage.result
                whole = array if array.dense else array.all_memory()
                twins[array.storage] = result(whole.shape, array.dtype) if temporary else array
    return [Launch(x.name, [twins[a.storage] for a in x.arrays], x.code, owner) for x in launches]


@functools.cache
def _warn_slow(reason: str) -> None:
    logging.getLogger("mokosh").warning("%s, so ops run in plain numpy, which is slower.", reason)
