"""What the OpenCL and CUDA devices share: counting memory, and turning ops into launches."""

from __future__ import annotations

import gc
import itertools
import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from ..cpu.device import thread_count
from ..device import Device, UserKernel
from ..errors import DeviceError, OutOfDeviceMemory, WorkflowError
from ..graph.array import OPERATORS, Array, Host
from ..graph.loop import Loop, distinct
from ..graph.recording import Op
from ..launch import Launch, Tape
from ..memory.storage import Storage
from ..sizes import parse_size, size_text
from .calls import Bound, Call, Function
from .launches.chains import chained
from .launches.merging import merge
from .launches.persistent import persistent_kernel
from .loop import Places, Repetition, Steps, relocate
from .source import MOST_THREADS, GpuKernel, GpuTarget, Routine
from .staging import Slot, Staging
from .tape import GpuTape
from .tuning import Tuner
from .user_kernel import KernelCall, SourceKernel, with_defines

T = TypeVar("T")

_in_use: Counter[object] = Counter()  # bytes on each piece of hardware, by all its GpuDevices


class Buffer:
    """Device memory, counted for as long as anything refers to it. `handle` is the driver's."""

    def __init__(self, handle: Any, nbytes: int) -> None:
        self.handle, self.nbytes = handle, nbytes


class GpuDevice(Device):
    """A device that compiles source. A subclass makes the driver's calls, inside `active`.

    Attributes:
        capacity: The most that may be allocated. It is enforced here, since some runtimes never
            refuse; `used` is what is allocated now.
        hardware: The backend and the index. Devices that are equal in it share one memory.
        identity: All that a compiled binary or a tuning depends on, besides its source.
    """

    slices_buffers = False  # OpenCL's sub-buffers are unreliable, and one arena may be too large
    wide_launches = shuffles = False
    pipeline_bytes = 0

    def __init__(
        self,
        *,
        identity: Sequence[object],
        index: int,
        size: int,
        group_limit: int,
        units: int,
        local_bytes: int,
        threads: int | None,
        memory: int | str | None,
        tune: bool,
    ) -> None:
        self.identity, self.threads, self.group_limit = identity, thread_count(threads), group_limit
        self.capacity = size if memory is None else min(size, parse_size("memory", memory))
        self.used, self._size, self.hardware = 0, size, (self.backend, index)
        group = min(MOST_THREADS, 1 << group_limit.bit_length() - 1)
        self.target = GpuTarget(
            group,
            units,
            local_bytes,
            tensor_cores=self.precision != "float32",
            tf32=self.precision == "tf32",
            wide_launches=self.wide_launches,
            pipeline_bytes=self.pipeline_bytes,
            shuffles=self.shuffles,
        )
        if tune:
            self.target = replace(self.target, choose=Tuner(self).choose)
        self._functions: dict[str, Function] = {}
        self._user_kernels: dict[str, UserKernel] = {}
        self._staging = Staging(self)

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """Makes the driver ready to be called, and turns its errors into ours."""

    @abstractmethod
    def _allocate(self, nbytes: int) -> Any:
        """A handle, which frees its memory when nothing refers to it."""

    @abstractmethod
    def _compile(self, routines: Sequence[Routine]) -> list[Function]: ...

    @abstractmethod
    def _compile_users(self, source: str) -> Callable[[str], Function]:
        """Compile a unit's own source. The result finds its kernels by name."""

    @abstractmethod
    def bind(self, call: Call, buffers: Mapping[Array, Buffer]) -> Bound:
        """A function that queues one launch, and does not wait for it."""

    @abstractmethod
    def timed(self, launches: Sequence[Bound]) -> list[float]:
        """Run each once, and return its seconds by the device's clock."""

    @abstractmethod
    def slot(self, buffer: Buffer) -> Slot:
        """Page-locked host memory to go with `buffer`."""

    def graph(self, launches: Sequence[Bound]) -> Callable[[], object] | None:
        """One call that queues all of `launches`, if the driver has such a thing."""
        return None

    def flush(self) -> None:
        """See that the queued work starts, where the driver might hold it back."""

    def timer(self, launches: Sequence[Bound]) -> Callable[[], float]:
        """A function that gives the seconds of `launches`, without the time to queue them."""
        return lambda: sum(self.timed(launches))

    def in_user_code(self) -> AbstractContextManager[None]:
        return self.active()

    def allocate(self, nbytes: int) -> Buffer:
        def attempt() -> Buffer:
            if self.used + nbytes > self.capacity:
                raise OutOfDeviceMemory()
            if nbytes > (free := self._free_bytes()):
                raise OutOfDeviceMemory(f"others leave {size_text(free)} free")
            return Buffer(self._allocate(max(nbytes, 1)), nbytes)

        try:
            buffer = self._collecting(attempt)
        except OutOfDeviceMemory as error:
            reason = f" ({str(error).rstrip('.')})" if str(error) else ""
            raise OutOfDeviceMemory(
                f"the {self.backend} device has no room for {size_text(nbytes)} more, with "
                f"{size_text(self.used)} of {size_text(self.capacity)} in use{reason}."
            ) from error.__cause__
        self._count(nbytes)
        weakref.finalize(buffer, self._count, -nbytes).atexit = False
        return buffer

    def _collecting(self, action: Callable[[], T]) -> T:
        """Do what takes memory. If there is none, collect garbage and try once more: finished
        workflows hold their buffers in reference cycles."""
        with suppress(OutOfDeviceMemory), self.active():
            return action()
        gc.collect()
        with self.active():
            return action()

    def _free_bytes(self) -> int:
        """Some drivers page to the host rather than refuse, and then are very slow."""
        return self._size - _in_use[self.hardware]

    def _count(self, nbytes: int) -> None:
        self.used += nbytes
        _in_use[self.hardware] += nbytes

    def slice(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        raise DeviceError(f"the {self.backend} device does not slice its buffers.")

    def upload_all(self, copies: Sequence[tuple[Host, Buffer]]) -> None:
        if not self._staging.send(copies):
            super().upload_all(copies)

    def runs(self, op: Op) -> bool:
        if op.weak_float64 and not self.has_float64:
            return False
        if isinstance(op, Loop):
            return all(map(self.runs, op.body))
        return isinstance(op, KernelCall) or type(op).gpu is not Op.gpu

    def arrange(self, ops: Sequence[Op], alive: Collection[Storage]) -> Sequence[Op]:
        if self.precision == "mixed" and "in_bfloat16" in OPERATORS:
            ops = OPERATORS["in_bfloat16"](ops, alive)
        return ops

    def lower(self, op: Op) -> list[Launch]:
        return self.lower_all([op])

    def lower_all(self, ops: Sequence[Op]) -> list[Launch]:
        return self._lower(ops, {})

    def _lower(self, ops: Sequence[Op], places: Places) -> list[Launch]:
        """`places` has the windows of the loops that `ops` are in."""
        launches = []
        whole: dict[Op, GpuKernel | None] = {
            op: persistent_kernel(op, self.target) for op in ops if isinstance(op, Loop)
        }

        def is_apart(op: Op) -> bool:
            return isinstance(op, KernelCall | Loop) and whole.get(op) is None

        for apart, run in itertools.groupby(ops, is_apart):
            if not apart:
                launches += self._lower_built_in(list(run), places, whole)
                continue
            for op in run:
                if isinstance(op, Loop):
                    launches.append(self._lower_loop(op, places))
                elif isinstance(op, KernelCall):
                    launches.append(op.launch())
        return launches

    def _lower_loop(self, loop: Loop, around: Places) -> Launch:
        steps = Steps(loop)
        places = {**around, **steps.places}
        start, step = self._lower(steps.start, places), self._lower(steps.step, places)
        arrays = distinct(array for launch in (*start, *step) for array in launch.arrays)
        code = Repetition(start, step, loop.length, steps.condition)
        return Launch(loop.name + f"_{loop.length}" * bool(loop.length), arrays, code, loop.owner)

    def _lower_built_in(
        self, ops: Sequence[Op], places: Places, whole: Mapping[Op, GpuKernel | None]
    ) -> list[Launch]:
        """`whole` has the kernel of each loop among `ops`."""
        kernels = []
        for op in ops:
            for kernel in [found] if (found := whole.get(op)) else op.gpu(self.target):
                kernel.owner = op.owner
                kernels.append(relocate(kernel, places))
        routines = merge(chained(kernels, self.target), self.target)
        calls = self.calls(routines)
        if all(call.group[0] <= call.function.most_threads for call in calls):
            return [
                Launch(routine.label, routine.arrays, call, routine.stages[0].owner)
                for routine, call in zip(routines, calls, strict=True)
            ]
        # A kernel that needs many registers may allow a smaller group than the device does.
        if self.target.threads == 1:
            raise DeviceError(f"{self.describe()} allows no group size for a kernel.")
        self.target = replace(self.target, threads=self.target.threads // 2)
        return self._lower(ops, places)

    def calls(self, routines: Sequence[Routine]) -> list[Call]:
        """Compile those of `routines` that are new, together."""
        new = {x.name: x for x in routines if x.name not in self._functions}
        for routine in new.values():
            self._require_types(routine.stages)
        if new:
            self._functions.update(zip(new, self._compile(list(new.values())), strict=True))
        return [_call(self._functions[x.name], x) for x in routines]

    def _require_types(self, kernels: Sequence[GpuKernel]) -> None:
        for kernel in () if self.has_float64 else kernels:
            if any(array.dtype == "f8" for array in kernel.arrays.values()) or any(
                "f64" in line for line in kernel.lines
            ):
                raise WorkflowError(
                    f"{kernel.name} needs float64, which this device lacks: {self.describe()}. "
                    "Use float32 arrays, or --backend numpy."
                )

    def record(self, launches: Sequence[Launch]) -> Tape:
        return GpuTape(launches, self)

    def build_kernel(self, source: Any, defines: Mapping[str, Any]) -> UserKernel:
        if not isinstance(source, str):
            return self.host.build_kernel(source, defines)
        text = with_defines(source, defines)
        if text not in self._user_kernels:
            self._user_kernels[text] = SourceKernel(
                self._compile_users(text), text, self.group_limit
            )
        return self._user_kernels[text]

    def buffer_of(self, array: Array) -> Buffer:
        """For a unit that calls the driver itself: an array's device side, up to date."""
        array.storage.to_device(self)
        buffer: Buffer = array.storage.buffer
        return buffer


def _call(function: Function, routine: Routine) -> Call:
    written = {storage for stage in routine.stages for storage in stage.written}
    has_tail = 0 < routine.branches < len(routine.stages)
    return Call(function, (routine.groups,), (routine.threads,), routine.arrays, written, has_tail)
