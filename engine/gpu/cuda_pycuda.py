"""The CUDA driver through pycuda, which has no graphs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pycuda.driver as cu

from ..array import Host
from ..errors import DeviceError, InputError, NoSuchDevice, OutOfDeviceMemory
from .cuda_driver import Driver, Queued


class PycudaDriver(Driver):
    library = "pycuda"

    def __init__(self, index: int) -> None:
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
                yield
            finally:
                cu.Context.pop()

    def attribute(self, number: int) -> int:
        return int(self._device.get_attribute(cu.device_attribute(number)))

    def allocate(self, nbytes: int) -> Any:
        return cu.mem_alloc(nbytes)

    def allocate_locked(self, nbytes: int) -> Host:
        memory: Host = cu.pagelocked_empty(nbytes, np.uint8)
        return memory

    def copy_in(self, address: int, host: Host, stream: Any) -> None:
        cu.memcpy_htod_async(address, host, stream)

    def copy_out(self, host: Host, address: int, stream: Any) -> None:
        cu.memcpy_dtoh_async(host, address, stream)

    def copy(self, target: int, source: int, nbytes: int, stream: Any) -> None:
        cu.memcpy_dtod_async(target, source, nbytes, stream)

    def stream(self, flags: int = 0) -> Any:
        return cu.Stream(flags)

    def adopt(self, stream: Any) -> Any:
        return stream

    def finish(self, stream: Any) -> None:
        stream.synchronize()

    def event(self, flags: int = 0) -> Any:
        return cu.Event(flags)

    def record(self, event: Any, stream: Any) -> None:
        event.record(stream)

    def wait(self, event: Any, stream: Any = None) -> None:
        event.synchronize() if stream is None else stream.wait_for_event(event)

    def seconds(self, start: Any, end: Any) -> float:
        return float(end.time_since(start)) * 1e-3

    def load(self, image: bytes) -> Any:
        return cu.module_from_buffer(image)

    def function(self, module: Any, name: str) -> tuple[Any, int]:
        function = module.get_function(name)
        return function, function.max_threads_per_block

    def launcher(
        self, function: Any, grid: Sequence[int], block: Sequence[int], args: bytes
    ) -> Queued:
        # What pycuda's prepared calls end in; they would pack the arguments at every launch.
        grid, block = tuple(grid), tuple(block)
        return lambda stream: function._launch_kernel(grid, block, args, 0, stream)


@contextmanager
def _our_errors() -> Iterator[None]:
    try:
        yield
    except cu.MemoryError as error:
        raise OutOfDeviceMemory(f"CUDA is out of memory: {error}.") from error
    except cu.Error as error:
        raise DeviceError(f"CUDA failed: {error}.") from error
