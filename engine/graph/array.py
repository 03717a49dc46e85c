"""Arrays with a host side and a device side."""

from __future__ import annotations

import logging
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..errors import InputError, NotComputed, WorkflowError, at_users_line
from ..memory.storage import ALIGNMENT as ALIGNMENT
from ..memory.storage import Storage as Storage
from .context import GRAPH, SHARING, TRACER, clock, in_graph, recording, users_tracer
from .context import OPERATORS as OPERATORS
from .layout import Layout
from .layout import Shape as Shape
from .origin import Origin
from .protocols import LikeNdarray

Host = NDArray[Any]
Counts = Mapping[int, "Array"]
"""For each axis that is padded, an int32 scalar with the number of its live places."""

MOST_BYTES = 2**47  # all that a process can address
DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split()))  # noqa: SIM905
NO_COUNTS: Counts = MappingProxyType({})
MOST_IN_A_PREVIEW = 8  # elements


class Derivation(NamedTuple):
    """How an array came about.

    Attributes:
        rules: Each float input, with the function that passes a gradient back to it.
        time: When it was made, on the clock of `Storage.write_times`.
        owner: The unit that the ops of its gradient are charged to.
        place: The ops of the graph that it was made in, and the last of them at that time.
            None if it was computed at once.
        held: Then, the ops and the bytes on the longest way back through its history.
        forgotten: Weak references to what it came from, if that history grew too long to keep.
        origin: That of the ops of its gradient.
    """

    rules: Sequence[tuple[Array, Callable[[Array], Array]]]
    time: int
    owner: object
    place: tuple[object, object] | None
    held: tuple[int, int] = (0, 0)
    forgotten: Sequence[Callable[[], Array | None]] = ()
    origin: Origin | None = None


class Array(LikeNdarray):
    """An array of fixed shape that units and ops share, on the host and on a device.

    Args:
        data: The first contents. Its type is kept, unless `dtype` is given.
        name: Shown in errors. An array that is a unit's attribute is named after it.
        copy: False uses the memory of `data` itself where its layout allows.

    Attributes:
        counts: For each axis of a batch that is padded, an int32 scalar Array with the number of
            live places. Those after them are padding, which sums and losses leave out.
        dense: Whether it is all of its memory, in C order. A view may not be.
        base: For a view, the array that it was cut from.

    numpy's operators, methods and functions work on it. In `OpUnit.emit` or under a `Graph` they
    are recorded; elsewhere they compute at once. `mem` is its values as an ndarray.
    """

    counts: Counts = NO_COUNTS
    dense = True
    _layout: Layout  # unless it is dense
    of_gradient = False  # it is a gradient, or was worked out from one
    part_of: Array | None = None  # the complex array whose real or imaginary part it is
    base: Array | None = None
    derivation: Derivation | None = None
    writeable = True  # False for a copy that numpy would give as a view
    cut_from: Sequence[Array] = ()  # the slices that `narrow` copied, which `assign` writes too
    folded: tuple[Array, int] | None = None  # of a count: it is another, times this number
    # What `versions.py` knows of it, if it or its base is written in place.
    log: Sequence[Any] = ()
    seen_version: Array | None = None
    stands_for: Array | None = None
    latest: Array | None = None

    def __init__(
        self, data: ArrayLike, dtype: DTypeLike | None = None, *, name: str = "", copy: bool = True
    ) -> None:
        values = np.asarray(data, dtype)
        self._describe(values.shape, values.dtype.newbyteorder("="), name)
        if not copy and values.flags.c_contiguous and values.dtype.isnative:
            self.storage.host = values.reshape(-1).view(np.uint8)
            self.storage.borrowed = True
        else:
            self.mem = values
        if (graph := GRAPH.get()) is not None and graph.eager:
            graph.adopt(self)

    def _describe(self, shape: Sequence[int], dtype: DTypeLike, name: str) -> None:
        self.shape: Shape = tuple(map(int, shape))
        self.dtype = np.dtype(dtype)
        if self.dtype not in DTYPES:
            raise InputError(
                f"an Array cannot hold {self.dtype}. Convert to float32, float64, bool or integers."
            )
        if self.nbytes > MOST_BYTES or any(length < 0 for length in self.shape):
            raise InputError(
                f"an Array cannot have the shape {self.shape}: no length may be negative, and "
                f"it may take up to {MOST_BYTES >> 40} TiB."
            )
        self.name = name
        self.storage = Storage(self.nbytes)

    @classmethod
    def zeros(cls, shape: int | Sequence[int], dtype: DTypeLike = "f4", *, name: str = "") -> Array:
        """An array of zeros, which takes no memory until it is used."""
        array = cls.__new__(cls)
        array._describe(shape if isinstance(shape, Sequence) else (shape,), dtype, name)
        if (graph := GRAPH.get()) is not None and graph.eager:
            graph.adopt(array)
        return array

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def layout(self) -> Layout:
        """Its shape, strides and offset within its memory, counted in elements."""
        return Layout.dense(self.shape) if self.dense else self._layout

    @property
    def whole(self) -> bool:
        """Whether it has each element of its memory once, in whatever order."""
        return self.dense or (self.nbytes == self.storage.nbytes and not self._layout.repeats)

    @property
    def rows(self) -> Array | None:
        """For a batch, an int32 scalar Array with the number of live rows."""
        if any(self.counts):
            raise WorkflowError(
                f"{self!r} has a batch's samples along axis {max(self.counts)}, and here they "
                "must lie along the first axis alone. Transpose it back, or reduce that axis."
            )
        return self.counts.get(0)

    @rows.setter
    def rows(self, count: Array | None) -> None:
        self.counts = NO_COUNTS if count is None else {0: count}

    @property
    def mem(self) -> Host:
        """The current values on the host. Assign to it, or call `map_write`, to change them.

        A change to its elements reaches a GPU too; but there an array over 16 MiB is read-only.
        In traced code, it and the `map_` methods give the Array itself.
        """
        if tracer := users_tracer():
            return cast(Host, tracer.map(self))
        values = self.map_read()
        if not self.storage.lend():
            values.flags.writeable = False
        return values

    @mem.setter
    def mem(self, values: ArrayLike) -> None:
        (self if users_tracer() else self.map_write())[...] = values

    def map_read(self) -> Host:
        """Bring the host side up to date, and return it, for reading only."""
        if tracer := users_tracer():
            return cast(Host, tracer.map(self))
        if not self._is_computed():
            raise self._not_computed("its values")
        return self._on_host()

    def _is_computed(self) -> bool:
        storage = self.storage
        if not recording():  # a unit's results hold zeros until its first step
            return not storage.pending or storage.discarded or storage.of_a_unit
        changed = storage.write_times and storage.write_times[-1] > GRAPH.get().started
        return not (storage.pending or changed) or storage.discarded

    def _not_computed(self, what: str) -> NotComputed:
        if not recording():
            return NotComputed(
                f"{self!r} is not computed yet. Run a Plan of its graph first.", self
            )
        return NotComputed(
            at_users_line(
                f"{self!r} is being recorded, so nothing can depend on {what} yet. For a branch, "
                "use np.where; for a loop, scan or while_loop; and use numpy's functions on the "
                "Array itself, in place of Python's or of a plain ndarray."
            ),
            self,
        )

    def _on_host(self) -> Host:
        if self.storage.discarded:
            raise WorkflowError(
                f"{self!r} was fused away, or its memory is reused, because nobody reads it. "
                "To keep it, call keep(NAME) on its unit before the workflow is prepared, or "
                "keep() on the Array where it is made, or link it to a Python unit."
            )
        self.storage.to_host()
        return self.view_of(self.storage.host_bytes())

    def map_write(self) -> Host:
        """As `map_read`, and note that the device side is about to be out of date."""
        if tracer := users_tracer():
            return cast(Host, tracer.map(self))
        host = self._on_host()
        self.storage.before_edit()
        self.storage.edit_time = next(clock)
        return host

    def map_invalidate(self) -> Host:
        """As `map_write` with no copy from the device, for a caller that overwrites everything."""
        if tracer := users_tracer():
            return cast(Host, tracer.map(self))
        if self.whole:
            self.storage.host_stale = False
        return self.map_write()

    def unmap(self) -> None:
        """Bring the device side up to date, if there is one."""
        storage = self.storage

        def send() -> None:
            if storage.device is not None:
                storage.to_device(storage.device)

        send() if storage.ladder is None else storage.ladder.guard(send)

    def keep(self) -> Array:
        """Keep an op's result readable after a step: no plan may fuse it away or reuse it."""
        if self.storage.discarded:
            self._on_host()  # too late, and this says why
        self.storage.kept = True
        return self

    def view_of(self, memory: Host) -> Host:
        """The raw bytes of its storage, seen with this array's layout and type."""
        if self.dense:
            return memory.view(self.dtype).reshape(self.shape)
        size, (shape, strides, offset) = self.dtype.itemsize, self._layout
        return np.ndarray(shape, self.dtype, memory, offset * size, [x * size for x in strides])

    def seen_as(self, layout: Layout) -> Array:
        """A view of the same storage, with no live counts and no gradient."""
        view = Array.__new__(Array)
        view.shape, view.dtype, view.name = layout.shape, self.dtype, self.name
        view.storage = self.storage
        if layout != Layout.dense(layout.shape) or view.nbytes != self.storage.nbytes:
            view.dense, view._layout = False, layout
        return view

    def all_memory(self) -> Array:
        """The whole of its storage, along one axis."""
        return self.seen_as(Layout.dense((self.storage.nbytes // self.dtype.itemsize,)))

    def compact(self) -> Array:
        """Itself if it is dense, and else a copy that is."""
        copy: Array = self if self.dense else OPERATORS["copy"](self)
        return copy

    def alias(self, shape: Sequence[int]) -> Array:
        """The same elements under another shape, with no live counts and no gradient.

        They are copied only if no strides can give them that shape.
        """
        lengths = tuple(map(int, shape))
        if math.prod(lengths) != self.size or any(length < 0 for length in lengths):
            raise WorkflowError(f"{self!r} cannot take the shape {lengths}.")
        layout = Layout.dense(lengths) if self.dense else self._layout.reshaped(lengths)
        return self.compact().alias(lengths) if layout is None else self.seen_as(layout)

    def in_parts(self, largest: int) -> list[Array]:
        """Pinned data as arrays of whole rows, each within `largest` bytes if one row is."""
        rows = max(1, largest // (self.nbytes // self.shape[0]))
        shape = (rows, *self.shape[1:])
        if shape not in self.storage.parts:
            starts = range(0, self.shape[0], rows)
            parts = [Array(self.map_read()[at : at + rows], copy=False) for at in starts]
            for part in parts:
                part.storage.pinned = True
            self.storage.parts[shape] = parts
        return list(self.storage.parts[shape])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Host:
        values = np.array(self.map_read() if copy else self.mem, dtype, copy=copy)
        if recording():
            logging.getLogger("mokosh").warning(
                at_users_line(
                    f"{self!r} becomes a plain ndarray while ops are recorded, so they keep the "
                    "values that it has now. If that is meant, write its `mem`."
                )
            )
        return values

    def __dlpack__(self, **options: Any) -> Any:
        """Lend its memory to another library: the device side on CUDA, and else `mem`."""
        return SHARING["to_dlpack"](self, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return cast(tuple[int, int], SHARING["dlpack_device"](self))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if (view := SHARING["lend"](self)) is None:
            raise AttributeError("only an Array on a CUDA device has a __cuda_array_interface__")
        return dict(view.interface)

    @classmethod
    def from_dlpack(cls, tensor: Any, *, name: str = "") -> Array:
        """An Array on the memory of another library's CPU or CUDA tensor, or a copy if that is
        strided or read-only. An object with only a `__cuda_array_interface__` will do too."""
        try:
            if SHARING["is_on_gpu"](tensor):
                return cast(Array, SHARING["take"](tensor, name))
            values = np.from_dlpack(tensor)
        except (BufferError, RuntimeError, TypeError, AttributeError) as error:
            raise InputError(
                f"cannot take this {type(tensor).__name__} through DLPack: {error}. Give a tensor "
                "on the CPU or CUDA, with no gradient attached."
            ) from error
        return cls(values, name=name, copy=not values.flags.writeable)

    def _known(self, what: str) -> Host:
        if recording():
            raise self._not_computed(what)
        return self.map_read()

    def item(self, *index: Any) -> Any:
        """One element, as a Python number."""
        if not index and (tracer := users_tracer()):
            return tracer.item(self)
        return self._known("its value").item(*index)

    def tolist(self) -> Any:
        """The values, as nested lists."""
        return self._known("its values").tolist()

    def __hash__(self) -> int:
        if not self.shape and users_tracer():  # the number that it stands for would find its equal
            raise self._not_computed("its value")
        return id(self) >> 4

    def __bool__(self) -> bool:
        values = self._known("its truth value")
        if self.size != 1:
            raise WorkflowError(f"{self!r} has no truth value. Use any() or all(), or np.where.")
        return bool(values)

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"{self!r} is not one integer.")
        return operator.index(self.item())

    def _live_values(self) -> Host | None:
        """For showing: None unless it is computed."""
        if self.storage.discarded or not self._is_computed():
            return None
        ends = {at: count._live_values() for at, count in self.counts.items()}
        return self.map_read()[(*(slice(ends.get(at)) for at in range(self.ndim)), ...)]

    def __repr__(self) -> str:
        text = f"{self.name + ': ' if self.name else ''}{self.dtype}{list(self.shape)}"
        at_once = not recording() if in_graph() else self.storage.eager
        if at_once and (values := self._live_values()) is not None:
            preview = np.array2string(values.ravel(), 999, 4, threshold=MOST_IN_A_PREVIEW)
            text += f" = {preview}"
        return f"Array({text})"

    def __str__(self) -> str:
        values = None if recording() else self._live_values()
        return repr(self) if values is None else str(values)

    def __format__(self, specification: str) -> str:
        if not specification or TRACER.get() is not None:
            return str(self)
        return format(self.item(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """In traced code, `copy.copy` and `copy.deepcopy` are an op."""
        if TRACER.get() is None:
            return super().__reduce_ex__(protocol)
        return lambda: self.copy(), ()
