"""The master's own copy of the state: the layers' and solvers' arrays, and the outer solver's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from tempfile import SpooledTemporaryFile

import numpy as np

from mokosh.engine import Array
from mokosh.engine.graph.array import Host
from mokosh.engine.runs.packing import checksum

from ..best_weights import assign
from .parts import OUTER, Members, cut_up, dtype_of, kind_of, twin


class MasterCopy:
    """Reads and writes it as parts, and tells when anyone else is about to use it.

    Attributes:
        members: How the parts are laid out, for the training stage in hand.
        outer: For "velocities" and "leads", arrays by "layer/name". Those that it lacks are
            zero. They are replaced, and never changed.
    """

    def __init__(self) -> None:
        self.members: Members = {}
        self.outer: dict[str, dict[str, Host]] = {kind: {} for kind in OUTER}
        self._own_use = False

    def parts(self) -> list[str]:
        kinds = OUTER if self.outer["leads"] else ("velocities",)
        trained = [part for part in self.members if kind_of(part) == "trained"]
        return [*self.members, *(twin(part, kind) for part in trained for kind in kinds)]

    def watch(self, on_use: Callable[[], None] | None) -> None:
        """From now on, call this before anyone else reads or writes one of the arrays."""

        def before_use() -> None:
            if on_use is not None and not self._own_use:
                on_use()

        for arrays in self.members.values():
            for array in arrays.values():
                array.storage.before_use = None if on_use is None else before_use

    def read(self, part: str, start: int = 0, stop: int | None = None) -> Host:
        """A copy of a range of a part."""
        pieces, at = [np.empty(0, dtype_of(part))], 0
        for name, array in self._arrays(part).items():
            if start < at + array.size and (stop is None or at < stop):
                span = slice(max(0, start - at), None if stop is None else stop - at)
                pieces.append(self._values(part, name, array)[span])
            at += array.size
        return np.concatenate(pieces)

    def checksum(self, part: str) -> int:
        return checksum([self._values(part, *member) for member in self._arrays(part).items()])

    def write(self, parts: Iterable[str], source: "BytesIO | SpooledTemporaryFile[bytes]") -> None:
        """Take all that a merge gives: the bytes of these parts, one after the other."""
        self.outer = {kind: {} for kind in OUTER}
        for part in parts:
            for name, array in self._arrays(part).items():
                if (kind := kind_of(part)) in OUTER:
                    values = self.outer[kind][name] = np.empty(array.shape, array.dtype)
                else:
                    with self._using():
                        values = array.map_invalidate()
                flat = values.ravel()  # a copy, if the array is strided
                source.readinto(flat.view(np.uint8).data)
                if not values.flags.c_contiguous:
                    values[...] = flat.reshape(values.shape)
                if kind in OUTER:
                    values.flags.writeable = False  # so a snapshot needs no copy

    def restore(self, parts: Mapping[str, Host]) -> None:
        """Put back what `read` gave, after jobs that were done on the master's own arrays."""
        for part in parts.keys() & self.members.keys():
            assign(self.members[part], dict(cut_up(parts[part], self.members[part])))

    def _arrays(self, part: str) -> dict[str, Array]:
        return self.members[twin(part, "trained") if kind_of(part) in OUTER else part]

    def _values(self, part: str, name: str, array: Array) -> Host:
        if (kind := kind_of(part)) not in OUTER:
            with self._using():
                return array.map_read().ravel()
        held = self.outer[kind].get(name)
        return np.zeros(array.size, array.dtype) if held is None else held.ravel()

    @contextmanager
    def _using(self) -> Iterator[None]:
        self._own_use = True
        try:
            yield
        finally:
            self._own_use = False
