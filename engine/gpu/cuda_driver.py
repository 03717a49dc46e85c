"""The few calls of CUDA's driver that a CUDADevice makes. Two libraries provide them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from ..graph.array import Host

# Numbers from cuda.h.
MAX_THREADS_PER_BLOCK, MAX_SHARED_MEMORY_PER_BLOCK, MULTIPROCESSOR_COUNT = 1, 8, 16
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76
INTEGRATED, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 18, 97
STREAM_NON_BLOCKING, EVENT_DISABLE_TIMING = 1, 2

Queued = Callable[["Owned"], object]
"""Puts work on the stream that it is given."""


class Owned:
    """A library's object. `keeps` is whatever must live as long."""

    def __init__(self, handle: Any, keeps: object = None) -> None:
        self.handle, self._keeps = handle, keeps

    def __int__(self) -> int:
        return int(self.handle)


class Driver(ABC):
    """Works in a device's primary context, which other libraries in the process share.

    Memory, modules, streams and events are freed when nothing refers to them. `int(memory)` is
    its address. Calls that take a stream do not wait.

    Attributes:
        version: The newest CUDA that the driver supports, as 1000 * major + 10 * minor.
    """

    library: ClassVar[str]
    count: int
    version: int
    name: str
    size: int

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """Makes the context current. Failures inside are `OutOfDeviceMemory` or `DeviceError`."""

    @abstractmethod
    def attribute(self, number: int) -> int: ...

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Owned: ...

    @abstractmethod
    def allocate_locked(self, nbytes: int) -> Host: ...

    @abstractmethod
    def copy_in(self, address: int, host: Host, stream: Owned) -> None: ...

    @abstractmethod
    def copy_out(self, host: Host, address: int, stream: Owned) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: Owned) -> None: ...

    @abstractmethod
    def stream(self, flags: int = 0) -> Owned: ...

    @abstractmethod
    def adopt(self, stream: Owned) -> Owned:
        """A stream of the pycuda driver's, as one of this driver's."""

    @abstractmethod
    def finish(self, stream: Owned) -> None: ...

    @abstractmethod
    def finish_all(self) -> None: ...

    @abstractmethod
    def index_of(self, address: int) -> int: ...

    @abstractmethod
    def event(self, flags: int = 0) -> Owned: ...

    @abstractmethod
    def record(self, event: Owned, stream: Owned) -> None: ...

    @abstractmethod
    def wait(self, event: Owned, stream: Owned | None = None) -> None:
        """Make `stream` wait for the event; with none, wait for it here."""

    @abstractmethod
    def seconds(self, start: Owned, end: Owned) -> float: ...

    @abstractmethod
    def load(self, image: bytes) -> Owned: ...

    @abstractmethod
    def function(self, module: Owned, name: str) -> tuple[Owned, int]:
        """A kernel, which keeps its module alive, and the largest block that it can run in."""

    @abstractmethod
    def allow_shared(self, function: Owned, nbytes: int) -> None:
        """Let a kernel's launches ask for more shared memory than the usual 48 KiB."""

    @abstractmethod
    def launcher(
        self,
        function: Owned,
        grid: Sequence[int],
        block: Sequence[int],
        args: bytes,
        shared: int = 0,
    ) -> Queued: ...

    def graph(self, launches: Sequence[Any], edges: Sequence[Sequence[int]]) -> Queued | None:
        """Of what `launcher` gave. Each launch waits only for the earlier ones in its `edges`."""
        return None
