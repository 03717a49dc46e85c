"""The CUDA driver through NVIDIA's `cuda-bindings`, which comes as a wheel and has graphs."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.bindings import __version__ as bindings_version
from cuda.bindings import driver as cu

from ..errors import DeviceError, InputError, NoSuchDevice, OutOfDeviceMemory
from ..extras import install_command
from ..graph.array import Host
from .cuda_driver import Driver, Owned, Queued

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # CU_LAUNCH_PARAM_*


def _call(function: Callable[..., Any], *args: Any) -> Any:
    status, *values = function(*args)
    if status != cu.CUresult.CUDA_SUCCESS:
        text = f"{function.__name__} gave {status.name}"
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfDeviceMemory(f"CUDA is out of memory: {text}.")
        raise DeviceError(f"CUDA failed: {text}.")
    return values[0] if values else None


def _release(process: int, context: Any, free: Callable[[Any], Any], handle: Any) -> None:
    """A failure here has no one to go to, and the next call will meet it too."""
    if os.getpid() == process and cu.cuCtxPushCurrent(context)[0] == cu.CUresult.CUDA_SUCCESS:
        free(handle)
        cu.cuCtxPopCurrent()


class _Launch:
    def __init__(
        self, function: Owned, grid: Sequence[int], block: Sequence[int], args: bytes, shared: int
    ) -> None:
        self._function, self._geometry, self._shared = function, (*grid, *block), shared
        self._args, self._size = ctypes.create_string_buffer(args), ctypes.c_size_t(len(args))
        pointer, size = map(ctypes.addressof, (self._args, self._size))
        self._extra = (ctypes.c_void_p * 5)(_BUFFER_POINTER, pointer, _BUFFER_SIZE, size, _END)

    def __call__(self, stream: Owned) -> None:
        function, extra = self._function.handle, ctypes.addressof(self._extra)
        _call(cu.cuLaunchKernel, function, *self._geometry, self._shared, stream.handle, 0, extra)

    def node_parameters(self) -> Any:
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.extra = self._function.handle, ctypes.addressof(self._extra)
        node.gridDimX, node.gridDimY, node.gridDimZ = self._geometry[:3]
        node.blockDimX, node.blockDimY, node.blockDimZ = self._geometry[3:]
        node.sharedMemBytes = self._shared
        return node


class BindingsDriver(Driver):
    library = "cuda-bindings"

    def __init__(self, index: int) -> None:
        (status,) = cu.cuInit(0)
        if status != cu.CUresult.CUDA_SUCCESS:
            raise NoSuchDevice(
                f"NVIDIA's driver did not start ({status.name}). See what `nvidia-smi` says, "
                "and that CUDA_VISIBLE_DEVICES hides no GPU.",
                hardware_present=status != cu.CUresult.CUDA_ERROR_NO_DEVICE,
            )
        self.version, self.count = _call(cu.cuDriverGetVersion), _call(cu.cuDeviceGetCount)
        if self.version // 1000 < int(bindings_version.split(".")[0]):
            raise NoSuchDevice(
                f"NVIDIA's driver supports CUDA {self.version // 1000}, and cuda-bindings is "
                f"{bindings_version}. Update the driver, or install the `cuda12` extra: "
                f"{install_command('cuda12')}",
                hardware_present=True,
            )
        if not 0 <= index < self.count:
            raise InputError(f"there is no CUDA device {index}. `mokosh devices` lists them.")
        self._device = _call(cu.cuDeviceGet, index)
        self.name = _call(cu.cuDeviceGetName, 256, self._device).split(b"\0")[0].decode()
        self.size = _call(cu.cuDeviceTotalMem, self._device)
        self._context = _call(cu.cuDevicePrimaryCtxRetain, self._device)

    def _own(self, handle: Any, free: Callable[[Any], Any], keeps: object = None) -> Owned:
        owned = Owned(handle, keeps)
        weakref.finalize(owned, _release, os.getpid(), self._context, free, handle).atexit = False
        return owned

    @contextmanager
    def active(self) -> Iterator[None]:
        _call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def attribute(self, number: int) -> int:
        return int(_call(cu.cuDeviceGetAttribute, cu.CUdevice_attribute(number), self._device))

    def free_bytes(self) -> int:
        return int(_call(cu.cuMemGetInfo))

    def allocate(self, nbytes: int) -> Owned:
        return self._own(_call(cu.cuMemAlloc, nbytes), cu.cuMemFree)

    def allocate_locked(self, nbytes: int) -> Host:
        owned = self._own(_call(cu.cuMemHostAlloc, nbytes, 0), cu.cuMemFreeHost)
        memory = (ctypes.c_uint8 * nbytes).from_address(int(owned))
        memory.owner = owned  # type: ignore[attr-defined]
        return np.asarray(memoryview(memory).cast("B"))

    def copy_in(self, address: int, host: Host, stream: Owned) -> None:
        _call(cu.cuMemcpyHtoDAsync, address, host.ctypes.data, host.nbytes, stream.handle)

    def copy_out(self, host: Host, address: int, stream: Owned) -> None:
        _call(cu.cuMemcpyDtoHAsync, host.ctypes.data, address, host.nbytes, stream.handle)

    def copy(self, target: int, source: int, nbytes: int, stream: Owned) -> None:
        _call(cu.cuMemcpyDtoDAsync, target, source, nbytes, stream.handle)

    def stream(self, flags: int = 0) -> Owned:
        return self._own(_call(cu.cuStreamCreate, flags), cu.cuStreamDestroy)

    def adopt(self, stream: Owned) -> Owned:
        return Owned(cu.CUstream(stream.handle.handle), stream)

    def finish(self, stream: Owned) -> None:
        _call(cu.cuStreamSynchronize, stream.handle)

    def finish_all(self) -> None:
        _call(cu.cuCtxSynchronize)

    def index_of(self, address: int) -> int:
        ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(_call(cu.cuPointerGetAttribute, ordinal, address))

    def event(self, flags: int = 0) -> Owned:
        return self._own(_call(cu.cuEventCreate, flags), cu.cuEventDestroy)

    def record(self, event: Owned, stream: Owned) -> None:
        _call(cu.cuEventRecord, event.handle, stream.handle)

    def wait(self, event: Owned, stream: Owned | None = None) -> None:
        if stream is None:
            _call(cu.cuEventSynchronize, event.handle)
        else:
            _call(cu.cuStreamWaitEvent, stream.handle, event.handle, 0)

    def seconds(self, start: Owned, end: Owned) -> float:
        return float(_call(cu.cuEventElapsedTime, start.handle, end.handle)) * 1e-3

    def load(self, image: bytes) -> Owned:
        return self._own(_call(cu.cuModuleLoadData, image), cu.cuModuleUnload)

    def function(self, module: Owned, name: str) -> tuple[Owned, int]:
        function = _call(cu.cuModuleGetFunction, module.handle, name.encode())
        most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        return Owned(function, module), _call(cu.cuFuncGetAttribute, most, function)

    def allow_shared(self, function: Owned, nbytes: int) -> None:
        most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(cu.cuFuncSetAttribute, function.handle, most, nbytes)

    def launcher(
        self,
        function: Owned,
        grid: Sequence[int],
        block: Sequence[int],
        args: bytes,
        shared: int = 0,
    ) -> Queued:
        return _Launch(function, grid, block, args, shared)

    def graph(self, launches: Sequence[_Launch], edges: Sequence[Sequence[int]]) -> Queued:
        graph = self._own(_call(cu.cuGraphCreate, 0), cu.cuGraphDestroy)
        nodes: list[Any] = []
        for launch, earlier in zip(launches, edges, strict=True):
            after = [nodes[at] for at in earlier]
            add = cu.cuGraphAddKernelNode
            nodes.append(_call(add, graph.handle, after, len(after), launch.node_parameters()))
        ready = self._own(
            _call(cu.cuGraphInstantiate, graph.handle, 0), cu.cuGraphExecDestroy, launches
        )
        return lambda stream: _call(cu.cuGraphLaunch, ready.handle, stream.handle)


open_driver = BindingsDriver
