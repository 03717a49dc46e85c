"""A storage whose device side another library can write at any time."""

from __future__ import annotations

import copy
from typing import Any

from ..errors import WorkflowError
from .storage import DeviceMemory, Storage


class SharedStorage(Storage):
    """Its buffer never moves, and its host side counts as stale unless it has an edit to send."""

    borrowed = True
    device: Any
    _memory: Any

    @classmethod
    def adopt(cls, storage: Storage) -> None:
        """Turn `storage` into one of these. It is done in place, since views and plans hold it."""
        if not isinstance(storage, cls):
            storage.__class__ = cls
            vars(storage)["_memory"] = storage.buffer

    @property
    def host_stale(self) -> bool:
        return not self.device_stale

    @host_stale.setter
    def host_stale(self, _: bool) -> None:
        pass

    def overlaps(self, other: Storage) -> bool:
        if not isinstance(other, SharedStorage):
            return super().overlaps(other)
        return -self.nbytes < int(self._memory.handle) - int(other._memory.handle) < other.nbytes

    def download(self) -> None:
        if not self.needs_upload():
            self.device.finish_all()
            super().download()

    def place(self, device: DeviceMemory) -> None:
        if device is self.device or device.shares_host_memory:  # which works on the host side
            return
        if getattr(device, "hardware", None) != self.device.hardware:
            raise WorkflowError(
                "an Array that shares a GPU's memory with another library cannot move to another "
                "device. Use a copy there: Array(array.mem)."
            )
        self.device.finish()
        # A new object, by which the tapes of the former device know to ask for it again.
        self.device, self.buffer = device, copy.copy(self._memory)

    def to_device(self, device: DeviceMemory) -> None:
        if not device.shares_host_memory:
            super().to_device(device)
