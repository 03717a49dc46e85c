"""The bytes behind an array, on the host and on a device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[Any]

ALIGNMENT = 64  # a cache line, and the widest vector
SMALL_BYTES = 16 * 2**20  # a spare copy of this much costs next to nothing


def aligned_bytes(count: int) -> Bytes:
    """Zeroed host memory that starts on a cache line."""
    raw = np.zeros(count + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + count]


def _views_of(memory: Bytes) -> int:
    """A constant more than the number of ndarrays on the allocation that `memory` is cut from."""
    return sys.getrefcount(memory.base)


_NO_OTHER_VIEW = _views_of(aligned_bytes(0))


class Watch:
    """Notes that the host's side of some storages was handed out or edited."""

    disturbed = True


class DeviceMemory(Protocol):
    """What a Storage needs of a Device."""

    @property
    def shares_host_memory(self) -> bool: ...

    def allocate(self, nbytes: int) -> Any: ...

    def upload(self, host: Bytes, buffer: Any) -> None: ...

    def download(self, buffer: Any, host: Bytes) -> None: ...


class Recovery(Protocol):
    """What a Storage needs of the memory ladder."""

    turn: Callable[[], AbstractContextManager[None]]

    def look(self, storage: Storage) -> None: ...

    def before_edit(self, storage: Storage) -> None: ...

    def guard(self, action: Callable[[], None]) -> None: ...


class Storage:
    """The bytes behind an array and its views, and which copy of them is current."""

    watches: tuple[Watch, ...] = ()
    has_writer = False  # a plan may write it, at any time from now on
    borrowed = False  # its memory is another library's too, and so may be another storage's
    _owns_host = False

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.host: Bytes | None = None
        self.device: DeviceMemory | None = None
        self.buffer: Any = None
        self.host_stale = False
        self.device_stale = False
        self.result = False  # made by an op, so a plan may fuse it away or reuse its memory
        self.pending = False  # the op that makes it is recorded, and has not run
        self.of_a_unit = False  # that op is a unit's
        self.eager = False  # made by an op that ran at once
        self.viewed = False  # a user holds a view of it
        self.planned = False  # a plan or a workflow works on it
        self.plain_use: tuple[str, int] | None = None  # the last numpy function given it, and when
        self.edit_time = -1  # when Python last said that it would write it
        self.kept = False
        self.discarded = False  # a plan did so
        self.weak = False  # float64 made of integers and numbers alone, which widens no float32
        self.write_times: list[int] = []  # when each op that writes it was emitted
        self.pinned = False  # a data set: it is only read, and may stay on the host or be cut up
        self.parts: dict[object, Any] = {}  # pinned data as smaller arrays, by their shape
        self.complex_parts: Any = None  # the real arrays that were last stored in it
        self.ladder: Recovery | None = None  # it can restore the bytes if the device loses them
        self.edited = False  # by Python, since the ladder's journal last asked
        self.before_use: Callable[[], None] | None = None  # fetches bytes that others have changed
        self._lent: Bytes | None = None  # the bytes as they were when `mem` gave them out

    @property
    def has_two_sides(self) -> bool:
        return self.device is not None and not self.device.shares_host_memory

    def host_bytes(self) -> Bytes:
        if self.host is None:
            self.host, self._owns_host = aligned_bytes(self.nbytes), True
        self.disturb()
        return self.host

    def disturb(self) -> None:
        for watch in self.watches:
            watch.disturbed = True

    def may_change_unseen(self) -> bool:
        """Whether anything could write the host's bytes without disturbing the watches."""
        if self.has_writer or self.has_two_sides or self.host is None:
            return True
        return not self._owns_host or _views_of(self.host) > _NO_OTHER_VIEW

    def overlaps(self, other: Storage) -> bool:
        if self.host is None or other.host is None:
            return False
        return bool(np.may_share_memory(self.host, other.host))

    def to_host(self) -> None:
        if self.before_use is not None:
            self.before_use()
        if self.ladder is None:
            self.download()
            return
        with self.ladder.turn():
            if self.host_stale:
                self.ladder.look(self)

    def download(self) -> None:
        if self.host_stale and self.device is not None:
            self.device.download(self.buffer, self.host_bytes())
            self.host_stale = False

    def copy(self) -> Bytes:
        self.download()
        return self.host_bytes().copy()

    def overwrite(self, values: Bytes) -> None:
        self.host_bytes()[:] = values
        self.host_stale, self.device_stale, self.edited, self._lent = False, True, False, None

    def place(self, device: DeviceMemory) -> None:
        """Give it a buffer on `device`, with nothing in it yet."""
        if self.device is not device:
            self.to_host()
            shared = device.shares_host_memory
            self.buffer = self.host_bytes() if shared else device.allocate(self.nbytes)
            self.device, self.device_stale = device, True

    def leave_device(self) -> None:
        """Forget the device side, without reading it."""
        self.device, self.buffer, self.host_stale = None, None, False

    def to_device(self, device: DeviceMemory) -> None:
        if self.before_use is not None:
            self.before_use()
        self.place(device)
        if self.needs_upload() and not device.shares_host_memory:
            device.upload(self.host_bytes(), self.buffer)
        self.device_stale = False

    def written_on_device(self) -> None:
        self.host_stale, self.edited, self.pending = self.has_two_sides, False, False

    def before_edit(self) -> None:
        self.disturb()
        if self.ladder is not None:
            self.ladder.before_edit(self)
        self.device_stale, self.edited, self._lent = True, True, None

    def lend(self) -> bool:
        """Watch the host's bytes for a change that nobody announces, if they are few enough."""
        watched = self.has_two_sides or self.ladder is not None
        if watched and self._lent is None and not (self.edited and self.device_stale):
            if self.nbytes > SMALL_BYTES:
                return False
            self._lent = self.host_bytes().copy()
        return True

    def needs_upload(self) -> bool:
        if self._lent is not None:
            if not np.array_equal(self._lent, self.host_bytes()):
                self.before_edit()
            self._lent = None
        return self.device_stale

    def take_edit(self) -> bool:
        self.needs_upload()
        edited, self.edited = self.edited, False
        return edited


class Counting(Storage):
    """The int32 numbers from 0 up. Formulas work them out, so it takes memory only for others."""

    def host_bytes(self) -> Bytes:
        if self.host is None:
            super().host_bytes().view(np.int32)[:] = np.arange(self.nbytes // 4, dtype=np.int32)
        return super().host_bytes()
