"""CUDA, through NVIDIA's bindings or pycuda."""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..cache import cache_key, compiled
from ..device import checked_precision
from ..errors import DeviceError, InputError, NoSuchDevice, WorkflowError, suggest
from ..extras import install_command
from ..graph.array import Array, Host
from ..host import usable_cores
from ..sizes import size_text
from . import cuda_driver as cuda
from . import prelude
from .calls import Bound, Call, Function
from .cuda_compiler import CompileError, find_compiler, parameter_sizes
from .device import Buffer, GpuDevice
from .launches.dependencies import Footprint, dependencies
from .source import Routine
from .staging import Slot

SHELF = "cuda-v1"
BFLOAT16_SINCE = 80  # as are TF32 and `cp.async`
TIMED_REPEATS = 10
HEAD = prelude.CUDA + prelude.CUDA_BUILT_IN + prelude.UNROLL + prelude.TENSOR_CORES
# Products say `fma` where they mean it. Elsewhere, contraction would make bits depend on tuning.
OPTIONS = ("--fmad=false",)
DRIVERS = {"cuda-bindings": ".cuda_bindings", "pycuda": ".cuda_pycuda"}

_started_in: list[int] = []  # the process in which CUDA was first used


def _require_same_process() -> None:
    if _started_in and _started_in[0] != os.getpid():
        raise DeviceError(
            "CUDA cannot be used in a process that was forked after it had started. Start "
            'processes with multiprocessing.get_context("spawn").'
        )


def _has_system_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _open_driver(library: str | None, index: int) -> cuda.Driver:
    _require_same_process()
    if library is not None and library not in DRIVERS:
        raise InputError(f'there is no CUDA driver "{library}". {suggest(library, DRIVERS)}')
    if not _has_system_driver():
        raise NoSuchDevice(
            "NVIDIA's driver is not installed (there is no libcuda). With an NVIDIA GPU, install "
            f"it, and the `cuda` extra: {install_command('cuda')}"
        )
    failures = []
    for name in DRIVERS if library is None else [library]:
        try:
            module = importlib.import_module(DRIVERS[name], __package__)
        except ImportError as error:
            failures.append(f"{name} cannot be imported ({error})")
            continue
        _started_in[:] = [os.getpid()]
        driver: cuda.Driver = module.open_driver(index)
        return driver
    extra = "pycuda" if library == "pycuda" else "cuda"
    raise NoSuchDevice(
        f"{', and '.join(failures)}. Install Mokosh's `{extra}` extra: {install_command(extra)}",
        hardware_present=True,
    )


class CUDADevice(GpuDevice):
    """An NVIDIA GPU, in its primary context.

    Args:
        index: Its number in `mokosh devices`.
        threads: For the NumpyDevice, if it has to take over.
        memory: The most to allocate: bytes, or text such as "200MB".
        precision: "mixed" multiplies float32 matrices in bfloat16, and "tf32" in TF32, on sm_80
            and later.
        tune: Time a few tile shapes for each new product.
        driver: "cuda-bindings" or "pycuda". By default MOKOSH_CUDA_DRIVER, or else the first of
            them that is installed. Only the first replays graphs; `view` works with either.
    """

    backend = "cuda"
    path = "cuda"
    wide_launches = shuffles = True

    def __init__(
        self,
        *,
        index: int = 0,
        threads: int | None = None,
        memory: int | str | None = None,
        precision: str = "float32",
        tune: bool = True,
        driver: str | None = None,
    ) -> None:
        self.index = index
        self._driver = _open_driver(driver or os.environ.get("MOKOSH_CUDA_DRIVER") or None, index)
        self._compiler, self.count = find_compiler(), self._driver.count
        self._user_scopes: list[ExitStack] = []
        with self.active():
            ask = self._driver.attribute
            self._architecture = 10 * ask(cuda.COMPUTE_CAPABILITY_MAJOR) + ask(
                cuda.COMPUTE_CAPABILITY_MINOR
            )
            if self._architecture < min(self._compiler.architectures):
                raise NoSuchDevice(
                    f"{self._compiler.name} cannot compile for {self._driver.name} "
                    f"(sm_{self._architecture}). Use OpenCL, or install the `cuda12` extra: "
                    f"{install_command('cuda12')}",
                    hardware_present=True,
                )
            if checked_precision(precision) != "float32" and self._architecture >= BFLOAT16_SINCE:
                self.precision = precision
            self._integrated = bool(ask(cuda.INTEGRATED))
            if self._architecture >= BFLOAT16_SINCE:
                self.pipeline_bytes = ask(cuda.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
            # A blocking stream: what a unit queues on the default stream keeps its place in line.
            self._stream = self._driver.stream()
            super().__init__(
                identity=(
                    self._driver.name,
                    self._architecture,
                    self._driver.version,
                    self._compiler.name,
                ),
                index=index,
                size=self._driver.size,
                group_limit=ask(cuda.MAX_THREADS_PER_BLOCK),
                units=ask(cuda.MULTIPROCESSOR_COUNT),
                local_bytes=ask(cuda.MAX_SHARED_MEMORY_PER_BLOCK) - 256,  # alignment takes a little
                threads=threads,
                memory=memory,
                tune=tune,
            )

    def describe(self) -> str:
        text = (
            f"CUDA, {self._driver.name} (sm_{self._architecture}, {self._driver.library}, "
            f"{self._compiler.name}), {size_text(self.capacity)}"
        )
        return text + {"mixed": ", mixed precision", "tf32": ", TF32"}.get(self.precision, "")

    def active(self) -> AbstractContextManager[None]:
        _require_same_process()
        return self._driver.active()

    @contextmanager
    def in_user_code(self) -> Iterator[None]:
        with self.active(), ExitStack() as scope:
            self._user_scopes.append(scope)
            scope.callback(self._user_scopes.pop)
            if "pycuda.driver" in sys.modules:
                self._enter_pycuda()
            yield

    def _enter_pycuda(self) -> None:
        """pycuda keeps its own stack of contexts, so it has to be told about ours."""
        if not self._user_scopes:
            raise WorkflowError(
                "a CUDADevice's `view` and `stream` are for cuda_init and cuda_run."
            )
        self._user_scopes[-1].enter_context(self._pycuda.active())

    @functools.cached_property
    def _pycuda(self) -> cuda.Driver:
        return _open_driver("pycuda", self.index)

    @functools.cached_property
    def _pycuda_stream(self) -> Any:
        """pycuda cannot wrap another library's stream, so this device moves to one of pycuda's."""
        self.finish()
        stream = self._pycuda.stream()
        self._stream = self._driver.adopt(stream)
        return stream.handle

    @property
    def stream(self) -> Any:
        """The `pycuda.driver.Stream` that all of this device's work goes on."""
        self._enter_pycuda()
        return self._pycuda_stream

    def view(self, array: Array) -> Any:
        """A `pycuda.gpuarray.GPUArray` on the array's own memory."""
        self._enter_pycuda()
        from pycuda.gpuarray import GPUArray

        buffer = self.buffer_of(array)
        return GPUArray(array.shape, array.dtype, gpudata=np.uintp(int(buffer.handle)), base=buffer)

    def _allocate(self, nbytes: int) -> Any:
        return self._driver.allocate(nbytes)

    def _free_bytes(self) -> int:
        # Where the memory is the host's, the driver counts the page cache as taken.
        return super()._free_bytes() if self._integrated else self._driver.free_bytes()

    def upload(self, host: Host, buffer: Buffer) -> None:
        if host.nbytes:
            with self.active():
                self._driver.copy_in(int(buffer.handle), host, self._stream)
                self._driver.finish(self._stream)

    def download(self, buffer: Buffer, host: Host) -> None:
        if host.nbytes:
            with self.active():
                self._driver.copy_out(host, int(buffer.handle), self._stream)
                self._driver.finish(self._stream)

    def finish(self) -> None:
        with self.active():
            self._driver.finish(self._stream)

    def finish_all(self) -> None:
        """Wait for the work of every stream, other libraries' too."""
        with self.active():
            self._driver.finish_all()

    def index_of(self, address: int) -> int:
        """The number of the GPU that has this address."""
        with self.active():
            return self._driver.index_of(address) if self.count > 1 else 0

    def _image(self, source: str, options: Sequence[str]) -> bytes:
        key = cache_key(self.identity, options, source)
        return compiled(
            SHELF, key, lambda: self._compiler.compile(source, self._architecture, options)
        )

    def _compile(self, routines: Sequence[Routine]) -> list[Function]:
        with ThreadPoolExecutor(usable_cores()) as pool:
            try:
                images = list(pool.map(lambda x: self._image(HEAD + x.text, OPTIONS), routines))
            except CompileError as log:
                raise DeviceError(f"a CUDA kernel does not compile. The log:\n{log}") from log
        return list(map(self._built_in, routines, images))

    def _built_in(self, routine: Routine, image: bytes) -> Function:
        function = self._finder(image)(routine.name)
        if routine.dynamic_bytes:
            with self.active():
                self._driver.allow_shared(function.handle, routine.dynamic_bytes)
        return replace(function, dynamic_bytes=routine.dynamic_bytes)

    def _compile_users(self, source: str) -> Callable[[str], Function]:
        try:
            return self._finder(self._image(prelude.CUDA + source, ()))
        except CompileError as log:
            raise WorkflowError(f"a CUDA kernel does not compile. The log:\n{log}") from log

    def _finder(self, image: bytes) -> Callable[[str], Function]:
        module = self._collecting(lambda: self._driver.load(image))
        kernels = parameter_sizes(image)

        def find(name: str) -> Function:
            if kernels and name not in kernels:
                raise WorkflowError(f'the kernel {name} must be declared KERNEL, or extern "C".')
            with self.active():
                return Function(name, *self._driver.function(module, name), kernels.get(name))

        return find

    def bind(self, call: Call, buffers: Mapping[Array, Buffer]) -> Bound:
        packed, sizes = b"", call.function.sizes
        if sizes is not None:
            call.require_count(len(sizes))
        for at, arg in enumerate(call.args):
            value = np.uint64(int(buffers[arg].handle)) if isinstance(arg, Array) else arg
            if sizes is not None and sizes[at] != value.itemsize:
                raise call.wrong_argument(at)
            packed += bytes(-len(packed) % value.itemsize) + value.tobytes()
        grid, block = ([*axes, 1, 1][:3] for axes in (call.groups, call.group))
        function = call.function
        launch = self._driver.launcher(function.handle, grid, block, packed, function.dynamic_bytes)
        return _Bound(self, launch, _footprint(call, buffers))

    def graph(self, launches: Sequence[Any]) -> Callable[[], object] | None:
        """Launches that do not depend on each other are free to overlap."""
        nodes, edges = [x.launch for x in launches], dependencies([x.footprint for x in launches])
        graph = self._collecting(lambda: self._driver.graph(nodes, edges))
        return None if graph is None else lambda: graph(self._stream)

    def timed(self, launches: Sequence[Bound]) -> list[float]:
        driver = self._driver
        events = [driver.event() for _ in range(len(launches) + 1)]
        driver.record(events[0], self._stream)
        for launch, event in zip(launches, events[1:], strict=True):
            launch()
            driver.record(event, self._stream)
        driver.wait(events[-1])
        return [driver.seconds(start, end) for start, end in itertools.pairwise(events)]

    def timer(self, launches: Sequence[Bound]) -> Callable[[], float]:
        """Events also count the time in which the stream waits for Python. So the launches are
        repeated, as a graph, and the timed run is queued while another keeps the device busy."""
        repeated = [*launches] * TIMED_REPEATS
        run = self.graph(repeated) or (lambda: [launch() for launch in repeated])
        return lambda: self.timed([run, run])[1] / TIMED_REPEATS

    def slot(self, buffer: Buffer) -> Slot:
        return _Slot(self, buffer)

    @functools.cached_property
    def _copy_stream(self) -> Any:
        return self._driver.stream(cuda.STREAM_NON_BLOCKING)


@dataclass(frozen=True)
class _Bound:
    device: CUDADevice
    launch: cuda.Queued
    footprint: Footprint | None

    def __call__(self) -> None:
        self.launch(self.device._stream)


def _footprint(call: Call, buffers: Mapping[Array, Buffer]) -> Footprint | None:
    """By address: temporaries take turns in a buffer, and two Arrays may share one tensor."""
    if call.written is None:
        return None
    reads, writes = list[range](), list[range]()
    for arg in call.args:
        if isinstance(arg, Array):
            start = int(buffers[arg].handle)
            span = range(start, start + buffers[arg].nbytes)
            (writes if arg.storage in call.written else reads).append(span)
    return Footprint(reads, writes, call.function.name if call.counts_groups else None)


class _Slot(Slot):
    def __init__(self, device: CUDADevice, spare: Buffer) -> None:
        self._device, self._driver, self._spare = device, device._driver, spare
        self.host = self._driver.allocate_locked(spare.nbytes)
        self._arrived, self._placed = (self._driver.event(cuda.EVENT_DISABLE_TIMING) for _ in "ab")

    def wait(self) -> None:
        self._driver.wait(self._arrived)
        self._driver.wait(self._placed)

    def send(self, nbytes: int, pieces: Sequence[tuple[int, int, Buffer]]) -> None:
        driver, spare = self._driver, int(self._spare.handle)
        stream, copy_stream = self._device._stream, self._device._copy_stream
        driver.copy_in(spare, self.host[:nbytes], copy_stream)
        driver.record(self._arrived, copy_stream)
        driver.wait(self._arrived, stream)
        for start, length, target in pieces:
            driver.copy(int(target.handle), spare + start, length, stream)
        driver.record(self._placed, stream)
