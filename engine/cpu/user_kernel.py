"""Puts a user's Python function on the tape, compiled by numba."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..device import UserKernel
from ..errors import MokoshError
from ..graph.array import Array
from ..graph.recording import Memory, Op
from ..jit import Jitted, compile_errors
from .tape import Code, Native


class FunctionKernel(UserKernel):
    def __init__(self, function: Jitted) -> None:
        self.function = function
        self._entries: dict[tuple[object, ...], Any] = {}

    def bind(self, args: Sequence[Array | float], writes: Sequence[Array]) -> Op:
        return FunctionCall(self, args, writes)

    def entry_point(self, arrays: Sequence[Array], numbers: Sequence[bool]) -> Code | None:
        """A tape entry that calls the function, or None if it cannot compile."""
        key = (*((array.shape, array.dtype) for array in arrays), *numbers)
        if key not in self._entries and self.function.compiles:
            try:
                self._entries[key] = _compile_entry(self.function.dispatcher, arrays, numbers)
            except compile_errors() as error:
                self.function.refuse(error)
        return self._entries.get(key)


class FunctionCall(Op):
    """Numbers travel as arrays of no dimensions, so that a new value needs no new code."""

    def __init__(
        self, kernel: FunctionKernel, args: Sequence[Array | float], writes: Sequence[Array]
    ) -> None:
        self._kernel = kernel
        self._numbers = [not isinstance(arg, Array) for arg in args]
        self._args = [arg if isinstance(arg, Array) else Array(arg) for arg in args]
        self._failed = Array.zeros((), np.int64)
        self.reads, self.writes = [*self._args, self._failed], writes

    def reference(self, memory: Memory) -> None:
        values = zip(map(memory, self._args), self._numbers, strict=True)
        self._kernel.function.function(*(x[()] if number else x for x, number in values))

    def native(self) -> Native | None:
        entry = self._kernel.entry_point(self._args, self._numbers)
        return None if entry is None else Native(entry, check=self._check)

    def _check(self) -> None:
        if self._failed.mem:
            self._failed.mem = 0
            raise MokoshError(
                f"the kernel {self._kernel.function.function.__qualname__} raised an exception. "
                "Run with --no-numba to see it."
            )


def _compile_entry(dispatcher: Any, arrays: Sequence[Array], numbers: Sequence[bool]) -> Any:
    import numba
    from numba import types
    from numba.extending import intrinsic
    from numba.np.arrayobj import populate_array

    kinds = [
        numba.from_dtype(a.dtype) if number else types.Array(numba.from_dtype(a.dtype), a.ndim, "C")
        for a, number in zip(arrays, numbers, strict=True)
    ]
    dispatcher.compile(tuple(kinds))
    bundle, count = types.Tuple(kinds), len(kinds)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def size(value: int) -> Any:
            return context.get_constant(types.intp, value)

        values = []
        for index, (array, kind, number) in enumerate(zip(arrays, kinds, numbers, strict=True)):
            element = kind if number else kind.dtype
            address = builder.load(builder.gep(args[0], [size(index)]))
            data = builder.inttoptr(address, context.get_data_type(element).as_pointer())
            if number:
                values.append(context.unpack_value(builder, element, data))
                continue
            view = context.make_array(kind)(context, builder)
            strides = [
                size(array.dtype.itemsize * math.prod(array.shape[axis + 1 :]))
                for axis in range(array.ndim)
            ]
            shape = [size(length) for length in array.shape]
            populate_array(view, data, shape, strides, size(array.dtype.itemsize), meminfo=None)
            values.append(view._getvalue())
        return context.make_tuple(builder, bundle, values)

    unpack = intrinsic(lambda context, addresses: (bundle(addresses), generate))
    to_pointer = intrinsic(
        lambda context, address: (
            types.CPointer(types.int64)(address),
            lambda c, builder, signature, args: builder.inttoptr(
                args[0], c.get_value_type(signature.return_type)
            ),
        )
    )

    def entry(addresses: Any, piece: int, scratch: int) -> None:
        try:
            dispatcher(*unpack(addresses))
        except Exception:
            to_pointer(addresses[count])[0] = 1

    return numba.cfunc(types.void(types.CPointer(types.int64), types.int64, types.int64))(entry)
