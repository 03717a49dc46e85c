"""The CUDA driver through pycuda, which has no graphs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pycuda.driver as cu

from ..errors import DeviceError, InputError, NoSuchDevice, OutOfDeviceMemory
from ..graph.array import Host
from .cuda_driver import Driver, Owned, Queued


class PycudaDriver(Driver):
    library = "pycuda"

    def __init__(self, index: int) -> None:
        self._unused: list[object] = []
        try:
            cu.init()
        except cu.Error as error:
            raise NoSuchDevice(
                f"NVIDIA's driver did not start ({error}). See what `nvidia-smi` says, and that "
                "CUDA_VISIBLE_DEVICES hides no GPU.",
                hardware_present="no CUDA-capable device" not in str(error),
            ) from error
        with _our_errors():
            self.version, self.count = cu.get_driver_version(), cu.Device.count()
            if not 0 <= index < self.count:
                raise InputError(f"there is no CUDA device {index}. `mokosh devices` lists them.")
            self._device = cu.Device(index)
            self.name, self.size = self._device.name(), self._device.total_memory()
            self._context = self._device.retain_primary_context()

    @contextmanager
    def active(self) -> Iterator[None]:
        # Never left pushed: pycuda aborts the process if a thread ends with a context current.
        with _our_errors():
            self._context.push()
            try:
                self._unused.clear()
                yield
            finally:
                cu.Context.pop()

    def attribute(self, number: int) -> int:
        return int(self._device.get_attribute(cu.device_attribute(number)))

    def _own(self, handle: Any, keeps: object = None) -> Owned:
        """pycuda leaks what is freed on another thread, as the collector may do: `active` frees."""
        owned = Owned(handle, keeps)
        weakref.finalize(owned, self._unused.append, handle).atexit = False
        return owned

    def free_bytes(self) -> int:
        return int(cu.mem_get_info()[0])

    def allocate(self, nbytes: int) -> Owned:
        return self._own(cu.mem_alloc(nbytes))

    def allocate_locked(self, nbytes: int) -> Host:
        memory = cu.pagelocked_empty(nbytes, np.uint8)
        view: Host = memory[:]
        weakref.finalize(view, self._unused.append, memory).atexit = False
        return view

    def copy_in(self, address: int, host: Host, stream: Owned) -> None:
        cu.memcpy_htod_async(address, host, stream.handle)

    def copy_out(self, host: Host, address: int, stream: Owned) -> None:
        cu.memcpy_dtoh_async(host, address, stream.handle)

    def copy(self, target: int, source: int, nbytes: int, stream: Owned) -> None:
        cu.memcpy_dtod_async(target, source, nbytes, stream.handle)

    def stream(self, flags: int = 0) -> Owned:
        return self._own(cu.Stream(flags))

    def adopt(self, stream: Owned) -> Owned:
        return stream

    def finish(self, stream: Owned) -> None:
        stream.handle.synchronize()

    def finish_all(self) -> None:
        cu.Context.synchronize()

    def index_of(self, address: int) -> int:
        raise InputError("pycuda cannot tell which GPU has a tensor. Give one that has DLPack.")

    def event(self, flags: int = 0) -> Owned:
        return self._own(cu.Event(flags))

    def record(self, event: Owned, stream: Owned) -> None:
        event.handle.record(stream.handle)

    def wait(self, event: Owned, stream: Owned | None = None) -> None:
        if stream is None:
            event.handle.synchronize()
        else:
            stream.handle.wait_for_event(event.handle)

    def seconds(self, start: Owned, end: Owned) -> float:
        return float(end.handle.time_since(start.handle)) * 1e-3

    def load(self, image: bytes) -> Owned:
        return self._own(cu.module_from_buffer(image))

    def function(self, module: Owned, name: str) -> tuple[Owned, int]:
        function = module.handle.get_function(name)
        return self._own(function, module), function.max_threads_per_block

    def allow_shared(self, function: Owned, nbytes: int) -> None:
        function.handle.set_attribute(cu.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)

    def launcher(
        self,
        function: Owned,
        grid: Sequence[int],
        block: Sequence[int],
        args: bytes,
        shared: int = 0,
    ) -> Queued:
        # What pycuda's prepared calls end in; they would pack the arguments at every launch.
        grid, block = tuple(grid), tuple(block)
        return lambda on: function.handle._launch_kernel(grid, block, args, shared, on.handle)


# Kept for good: as one of pycuda's context objects dies, it leaves its context current.
open_driver = functools.cache(PycudaDriver)


@contextmanager
def _our_errors() -> Iterator[None]:
    try:
        yield
    except cu.MemoryError as error:
        raise OutOfDeviceMemory(f"CUDA is out of memory: {error}.") from error
    except cu.Error as error:
        raise DeviceError(f"CUDA failed: {error}.") from error
