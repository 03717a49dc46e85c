"""Lets plans pack weights once, and again only after something may have changed them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from weakref import WeakValueDictionary

from ..device import Device
from ..graph.array import Array
from ..host import available_memory
from ..launch import Launch, Tape
from .storage import Storage, Watch

MEMORY_SHARE = 0.25  # of what is free, that one plan's prepared weights may take


class Steady:
    """Arrays that seldom change, such as the weights of a model that predicts.

    A plan for the CPU that is built under `steady_as` runs the kernels that prepare from them only
    when needed. Plans with the same such kernel share its result.
    """

    def __init__(self, arrays: Iterable[Array]) -> None:
        self.storages = list({array.storage: None for array in arrays})
        self._known = frozenset(self.storages)
        self._watch, self._lock = Watch(), threading.Lock()
        self._editions = itertools.count()
        self._edition = next(self._editions)
        self._prepared = WeakValueDictionary[Hashable, Array]()
        for storage in self.storages:
            storage.watches += (self._watch,)

    def __contains__(self, storage: Storage) -> bool:
        return storage in self._known

    def edition(self) -> int:
        """A number that differs from the last one if any of the arrays may have changed since.

        While Python holds a view of one, or a plan writes one, that is so at every call.
        """
        if self._watch.disturbed:
            with self._lock:
                self._edition, self._watch.disturbed = next(self._editions), False
                if any(storage.may_change_unseen() for storage in self.storages):
                    self._watch.disturbed = True
                return self._edition
        return self._edition

    def split(self, launches: Sequence[Launch], device: Device) -> tuple[Preparation, list[Launch]]:
        """The launches that prepare from these arrays alone, and all the others."""
        room, twins = MEMORY_SHARE * available_memory(), dict[Storage, Array]()
        once, each, fixed = dict[Hashable, Launch](), list[Launch](), set(self._known)
        for launch in launches:
            arrays = [twins.get(array.storage, array) for array in launch.arrays]
            at = getattr(launch.code, "prepares", None)
            sources = tuple(x.storage for place, x in enumerate(arrays) if place != at)
            if at is None or not fixed.issuperset(sources) or arrays[at].storage.nbytes > room:
                each.append(replace(launch, arrays=arrays))
                continue
            key, own = (launch.code.function, sources), arrays[at]
            arrays[at] = self._prepared.setdefault(key, Array.zeros(own.shape, own.dtype))
            twins[own.storage], once[key] = arrays[at], replace(launch, arrays=arrays)
            fixed.add(arrays[at].storage)
            room -= own.storage.nbytes
        return Preparation(self, list(once.values()), list(twins.values()), device), each


class Preparation:
    """The launches that a plan has to run only when steady arrays may have changed.

    Attributes:
        results: What they write.
    """

    def __init__(
        self, steady: Steady, launches: Sequence[Launch], results: Sequence[Array], device: Device
    ) -> None:
        self._steady, self._device = steady, device
        self.launches, self.results = launches, results
        self._tape: Tape | None = None
        self._edition: int | None = None

    def renew(self) -> None:
        """Bring the results up to date."""
        if self._tape is None:
            self._tape = self._device.record(self.launches)
        if (edition := self._steady.edition()) != self._edition:
            self._tape.run(1)
            self._edition = edition


_current: ContextVar[Steady | None] = ContextVar("steady", default=None)


@contextmanager
def steady_as(steady: Steady | None) -> Iterator[None]:
    token = _current.set(steady)
    try:
        yield
    finally:
        _current.reset(token)


def current_steady() -> Steady | None:
    return _current.get()


def is_steady(array: Array) -> bool:
    """Whether what a kernel prepares from it alone is kept from one run to the next."""
    steady = _current.get()
    return steady is not None and array.storage in steady
