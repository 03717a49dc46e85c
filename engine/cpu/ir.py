"""Writes LLVM IR as text, through Python operators and `for` loops.

Python ints stay ints, so arithmetic on shapes folds away as the kernel is written. No fast-math
flag is ever set: NaN propagates, and sums keep the order in which they are written.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ..graph.array import Array
from ..integers import round_up
from ..memory.storage import ALIGNMENT, Storage
from .target import Target

BOOL, BYTE, INDEX = np.dtype(bool), np.dtype(np.uint8), np.dtype(np.int64)
Index: TypeAlias = "Value | int"


@functools.cache
def element_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


@functools.cache
def _type(dtype: np.dtype[Any], lanes: int) -> str:
    return f"<{lanes} x {element_type(dtype)}>" if lanes else element_type(dtype)


def _type_of(operand: str) -> str:
    """The type that an operand's text begins with. That of a vector has spaces in it."""
    return operand[: operand.index(">") + 1] if operand[0] == "<" else operand.partition(" ")[0]


class Value:
    """A vector of `lanes` elements in registers, or a scalar if `lanes` is 0."""

    def __init__(self, kernel: Kernel, name: str, dtype: np.dtype[Any], lanes: int) -> None:
        self.kernel, self.name, self.dtype, self.lanes = kernel, name, dtype, lanes
        self.type = _type(dtype, lanes)
        self.number: float | None = None  # of a constant

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Value | float) -> Value:
        """`other`, as a constant of this type if it is a number."""
        if isinstance(other, Value):
            return other
        return self.kernel.constant(other, self.dtype, self.lanes)

    def _new(self, text: str, dtype: np.dtype[Any] | None = None) -> Value:
        return self.kernel.value(text, self.dtype if dtype is None else dtype, self.lanes)

    def _by_kind(self, floating: str, signed: str, unsigned: str) -> str:
        return {"f": floating, "i": signed}.get(self.dtype.kind, unsigned)

    def _binary(self, instruction: str, other: Value | float) -> Value:
        return self._new(f"{instruction} {self}, {self.like(other).name}")

    def _compare(self, predicate: str, other: Value | float) -> Value:
        return self._new(f"{predicate} {self}, {self.like(other).name}", BOOL)

    def __add__(self, other: Value | float) -> Value:
        if self.dtype.kind != "f" and other == 0:
            return self
        return self._binary(self._by_kind("fadd", "add", "add"), other)

    def __mul__(self, other: Value | float) -> Value:
        if other == 1:
            return self
        return self._binary(self._by_kind("fmul", "mul", "mul"), other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Value | float) -> Value:
        return self._binary(self._by_kind("fsub", "sub", "sub"), other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __neg__(self) -> Value:
        return self._new(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __truediv__(self, other: Value | float) -> Value:
        return self._binary("fdiv", other)

    def __floordiv__(self, other: Index) -> Value:
        """For indices, which are never negative."""
        return self if other == 1 else self._binary("udiv", other)

    def __mod__(self, other: Index) -> Value:
        return self._binary("urem", other)

    def __and__(self, other: Index) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Index) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Index) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, other: Index) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Index) -> Value:
        return self._binary(self._by_kind("", "ashr", "lshr"), other)

    def __lt__(self, other: Value | float) -> Value:
        return self._compare(self._by_kind("fcmp olt", "icmp slt", "icmp ult"), other)

    def __le__(self, other: Value | float) -> Value:
        return self._compare(self._by_kind("fcmp ole", "icmp sle", "icmp ule"), other)

    def __gt__(self, other: Value | float) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Value | float) -> Value:
        return self.like(other) <= self

    def equals(self, other: Value | float) -> Value:
        return self._compare(self._by_kind("fcmp oeq", "icmp eq", "icmp eq"), other)

    def differs(self, other: Value | float) -> Value:
        return self._compare(self._by_kind("fcmp une", "icmp ne", "icmp ne"), other)

    def choose(self, yes: Value | float, no: Value | float) -> Value:
        """`yes` where this is true, else `no`. Two plain numbers are taken as indices."""
        model = yes if isinstance(yes, Value) else no
        model = model if isinstance(model, Value) else self.kernel.constant(0, INDEX, self.lanes)
        return model._new(f"select {self}, {model.like(yes)}, {model.like(no)}")

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """Call llvm.<name>, whose arguments and result all have this type."""
        args = [str(x) for x in (self, *map(self.like, others))]
        return self._new(self.kernel.call(self.type, f"llvm.{name}.{self._suffix()}", args))

    def _suffix(self) -> str:
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def multiply_add(self, factor: Value | float, addend: Value | float) -> Value:
        return self.intrinsic("fmuladd", factor, addend)

    def fused_multiply_add(self, factor: Value | float, addend: Value | float) -> Value:
        """Rounded once, even on a processor where that takes a call to the C library."""
        return self.intrinsic("fma", factor, addend)

    def divided(self, other: Value) -> Value:
        """The quotient of integers, towards zero. It traps on zero, and on overflow."""
        return self._binary(self._by_kind("", "sdiv", "udiv"), other)

    def bit_length(self) -> Value:
        zeros = self.kernel.call(self.type, f"llvm.ctlz.{self._suffix()}", [str(self), "i1 0"])
        return 8 * self.dtype.itemsize - self._new(zeros)

    def any(self) -> Value:
        """Whether any lane of bools is true, as a scalar; of integers, the bits that any has."""
        if not self.lanes:
            return self
        element = element_type(self.dtype)
        name = f"llvm.vector.reduce.or.v{self.lanes}{element}"
        return self.kernel.value(self.kernel.call(element, name, [str(self)]), self.dtype)

    def lane(self, index: Index) -> Value:
        if not self.lanes:
            return self
        return self.kernel.value(f"extractelement {self}, {self.kernel.index(index)}", self.dtype)

    def with_lane(self, index: Index, value: Value) -> Value:
        if not self.lanes:
            return value
        return self._new(f"insertelement {self}, {value}, {self.kernel.index(index)}")

    def cast(self, dtype: DTypeLike) -> Value:
        """Convert as numpy does. A float that an integer type cannot hold gives some integer."""
        new, old = np.dtype(dtype), self.dtype
        if new == old:
            return self
        if new == BOOL:
            return self.differs(0)
        if old.kind == "f" and new.kind == "f":
            how = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif old.kind == "f":
            how = "fptosi" if new.kind == "i" else "fptoui"
            raw = self._new(f"{how} {self} to {_type(new, self.lanes)}", new)
            return raw._new(f"freeze {raw}")
        elif new.kind == "f":
            how = "sitofp" if old.kind == "i" else "uitofp"
        elif old == BOOL or new.itemsize > old.itemsize:
            how = "sext" if old.kind == "i" else "zext"
        else:
            how = "trunc" if new.itemsize < old.itemsize else "bitcast"
        return self._new(f"{how} {self} to {_type(new, self.lanes)}", new)

    def bits_as(self, dtype: DTypeLike) -> Value:
        return self._new(f"bitcast {self} to {_type(np.dtype(dtype), self.lanes)}", np.dtype(dtype))

    def shuffle(self, order: Sequence[int], other: Value | float = 0) -> Value:
        """Pick lanes from this vector, and from `other` by numbers past this one's."""
        mask = ", ".join(f"i32 {lane}" for lane in order)
        text = f"shufflevector {self}, {self.like(other)}, <{len(order)} x i32> <{mask}>"
        return self.kernel.value(text, self.dtype, len(order))

    def resize(self, lanes: int, fill: float = 0) -> Value:
        """Drop the last lanes, or add some."""
        if lanes == self.lanes:
            return self
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], fill)

    def splat(self, lanes: int) -> Value:
        """This scalar in every lane."""
        text = f"insertelement {_type(self.dtype, 1)} poison, {self}, i32 0"
        return self.kernel.value(text, self.dtype, 1).shuffle([0] * lanes)


class Pointer:
    """An address of elements of one type. Offsets count elements."""

    def __init__(self, kernel: Kernel, name: str, dtype: np.dtype[Any]) -> None:
        self.kernel, self.name, self.dtype = kernel, name, dtype
        self._stored = BYTE if dtype == BOOL else dtype

    def __add__(self, offset: Index) -> Pointer:
        if offset == 0:
            return self
        index = offset.name if isinstance(offset, Value) else offset
        text = f"getelementptr {element_type(self._stored)}, ptr {self.name}, i64 {index}"
        return Pointer(self.kernel, self.kernel.assign(text), self.dtype)

    def load(self, offset: Index = 0, lanes: int = 0, *, afresh: bool = False) -> Value:
        """Read exactly `lanes` elements: nothing past a buffer is ever touched.

        With `afresh`, LLVM does not keep them in a register for a later load of the same.
        """
        address, load = (self + offset).name, "load volatile" if afresh else "load"
        text = f"{load} {_type(self._stored, lanes)}, ptr {address}, align {self.dtype.itemsize}"
        return self.kernel.value(text, self._stored, lanes).cast(self.dtype)

    def store(self, offset: Index, value: Value) -> None:
        value, address = value.cast(self._stored), (self + offset).name
        self.kernel.line(f"store {value}, ptr {address}, align {self.dtype.itemsize}")

    def or_else(self, condition: Value, other: Pointer) -> Pointer:
        """This address if the condition holds, and else the other."""
        text = f"select {condition}, ptr {self.name}, ptr {other.name}"
        return Pointer(self.kernel, self.kernel.assign(text), self.dtype)

    def prefetch(self, offset: Index = 0, *, far: bool = False) -> None:
        """Ask for a cache line, at any address. A `far` one is wanted in the second level only."""
        args = [f"ptr {(self + offset).name}", "i32 0", f"i32 {2 if far else 3}", "i32 1"]
        self.kernel.line(self.kernel.call("void", "llvm.prefetch.p0", args))


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._kernel, self._like = first.kernel, first
        self._slot = first.kernel.assign(f"alloca {first.type}", at_entry=True)
        self.set(first)

    def get(self) -> Value:
        return self._like._new(f"load {self._like.type}, ptr {self._slot}")

    def set(self, value: Value) -> None:
        self._kernel.line(f"store {value}, ptr {self._slot}")


class Kernel:
    """A function `(arrays, piece, scratch)`, called once for each of its `pieces`.

    Pieces may run on any thread in any order, so each must write only its own part.

    Attributes:
        arrays: Those whose addresses the function expects, in order.
        scratch_bytes: How much it uses of the memory that each thread has to itself.
        multiply_adds: Those of its products, where one in float64 counts as two, and one in
            bfloat16 as a half.
        fetches: Whether it takes from its caller's `FetchQueue`.
        calls_blas: Whether it calls the target's BLAS.
        prepares: Its only output, if that is a temporary which no other kernel writes, such as
            packed weights. Each element must be stored once.
    """

    def __init__(self, name: str, shape: Sequence[int], target: Target, pieces: int = 1) -> None:
        self.name = re.sub(r"\W", "_", f"{name}_{'x'.join(map(str, shape)) or 1}")
        self.target, self.pieces = target, pieces
        self.piece: Index = Value(self, "%piece", INDEX, 0) if pieces > 1 else 0
        self.arrays: list[Array] = []
        self.scratch_bytes = self.multiply_adds = 0
        self.fetches = self.calls_blas = False
        self.prepares: Array | None = None
        self._addresses: dict[Storage, str] = {}
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, None] = {}
        self._count = 0

    @property
    def traffic(self) -> int:
        """The least bytes that it moves. Of pinned data, it gathers only a few rows."""
        return sum(array.nbytes for array in self.arrays if not array.storage.pinned)

    def line(self, text: str) -> None:
        self._body.append(text)

    def assign(self, text: str, *, at_entry: bool = False) -> str:
        self._count += 1
        name = f"%v{self._count}"
        (self._entry if at_entry else self._body).append(f"{name} = {text}")
        return name

    def value(self, text: str, dtype: np.dtype[Any], lanes: int = 0) -> Value:
        return Value(self, self.assign(text), dtype, lanes)

    def call(self, returns: str, function: str, args: Sequence[str]) -> str:
        """The text of a call, with the callee declared. Each argument is a type and a value."""
        types = ", ".join(map(_type_of, args))
        self._declarations[f"declare {returns} @{function}({types})"] = None
        return f"call {returns} @{function}({', '.join(args)})"

    def define(self, function: str) -> None:
        """Add the whole text of a function that the kernel calls."""
        self._declarations[function] = None

    def constant(self, number: float, dtype: np.dtype[Any] = INDEX, lanes: int = 0) -> Value:
        if dtype.kind == "f":
            text = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
        else:
            text = str(int(number))
        if lanes:
            text = f"splat ({element_type(dtype)} {text})"
        value = Value(self, text, dtype, lanes)
        value.number = number
        return value

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant(index)

    def least(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.index(a).intrinsic("smin", b)

    def pointer(self, array: Array) -> Pointer:
        if array.storage not in self._addresses:
            slot = f"getelementptr ptr, ptr %arrays, i64 {len(self.arrays)}"
            slot = self.assign(slot, at_entry=True)
            self._addresses[array.storage] = self.assign(f"load ptr, ptr {slot}", at_entry=True)
            self.arrays.append(array)
        start = Pointer(self, self._addresses[array.storage], array.dtype)
        return start if array.dense else start + array.layout.offset

    def scratch(self, count: int, dtype: np.dtype[Any]) -> Pointer:
        """Memory for the running thread alone. It holds anything at the start of a piece."""
        text = f"getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}"
        self.scratch_bytes += round_up(count * dtype.itemsize, ALIGNMENT)
        return Pointer(self, self.assign(text, at_entry=True), dtype)

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    @contextmanager
    def when(self, condition: Value, *, rare: bool = False) -> Iterator[None]:
        """A block that runs if a scalar is true. A `rare` one takes no registers from the rest."""
        inside, after = self._label(), self._label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 100000}' if rare else ""
        self.line(f"br {condition}, label %{inside}, label %{after}{weights}\n{inside}:")
        yield
        self.line(f"br label %{after}\n{after}:")

    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """A loop in the kernel, written as `for i in kernel.loop(...)`: the body runs once here."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        counter = Variable(self.index(start))
        head, after = self._label(), self._label()
        self.line(f"br {self.index(start) < stop}, label %{head}, label %{after}\n{head}:")
        index = counter.get()
        yield index
        following = self.value(f"add nsw {index}, {step}", INDEX)
        counter.set(following)
        self.line(f"br {following < stop}, label %{head}, label %{after}\n{after}:")

    def tiles(
        self, total: int, size: int, span: tuple[Index, Index] | None = None
    ) -> Iterator[tuple[Index, int]]:
        """Cut range(total) into tiles, giving each one's start and its size as a plain int.

        The body is written once for the whole tiles, and once for a short last one. `span`
        limits it to those tiles, by number.
        """
        whole, rest = divmod(total, size)
        first, last = span or (0, whole + 1)
        if whole:
            for tile in self.loop(first, self.least(last, whole)):
                yield tile * size, size
        if rest and isinstance(last, Value):
            with self.when((last > whole) & (self.index(first) <= whole)):
                yield whole * size, rest
        elif rest and isinstance(last, int) and last > whole:
            yield whole * size, rest

    def share(
        self, count: int, piece: Index | None = None, pieces: int | None = None
    ) -> tuple[Index, Index]:
        """The part of range(count) that falls to a piece; by default to the running one."""
        piece, pieces = self.piece if piece is None else piece, pieces or self.pieces
        if pieces == 1:
            return 0, count
        return piece * count // pieces, (piece + 1) * count // pieces

    def text(self) -> str:
        # Without the attributes, LLVM cuts 512-bit vectors in two on most Intel cores.
        head = (
            f"define void @{self.name}(ptr noalias %arrays, i64 %piece, ptr %scratch) nounwind "
            '"min-legal-vector-width"="512" "prefer-vector-width"="512" {'
        )
        return "\n".join([*self._declarations, head, *self._entry, *self._body, "ret void\n}\n"])
