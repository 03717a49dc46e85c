"""A builder for the text of a GPU kernel, and the facts about a GPU that it is written for."""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from ..graph.array import Array
from ..integers import round_up
from ..memory.storage import Storage

MOST_THREADS = 256  # in a group: every vendor's GPUs run this well
LOCAL_ALIGNMENT = 16
WARP = 32
# A turn is what a thread does between two waits for memory: about 300 cycles.
LAUNCH_TURNS = 12
MOST_GROUPS_A_UNIT = 64

Variant = Callable[[], list["GpuKernel"]]


def first(variants: Sequence[Variant]) -> list[GpuKernel]:
    return variants[0]()


@dataclass(frozen=True)
class GpuTarget:
    """
    Attributes:
        threads: The largest group to use, a power of two.
        units: How many compute units (multiprocessors) there are.
        local_bytes: The local (shared) memory that one group may use.
        tensor_cores: Multiply float32 matrices in bfloat16, with float32 sums.
        tf32: Multiply them in TF32 instead.
        pipeline_bytes: The local memory for a group that copies with `cp.async`; 0 if none can.
        wide_launches: Kernels of many groups may share a launch. It needs CUDA's memory model.
        shuffles: Threads can exchange registers within a warp, as CUDA's do.
        persistent: The kernel is for a step of a scan that is one launch.
        choose: Picks one of several ways to do an op, all of which give the same bits. The
            likeliest to be fastest comes first.
    """

    threads: int = MOST_THREADS
    units: int = 64
    local_bytes: int = 32 * 1024
    tensor_cores: bool = False
    choose: Callable[[Sequence[Variant]], list[GpuKernel]] = first
    tf32: bool = False
    wide_launches: bool = False
    pipeline_bytes: int = 0
    shuffles: bool = False
    persistent: bool = False

    def waves(self, groups: int) -> float:
        """How much longer so many groups take than one, if they mostly wait for memory."""
        return max(1, groups / (4 * self.units))


@dataclass(frozen=True)
class Cutting:
    """A kernel's work in another number of groups, each with an equal run of it. Sums keep their
    order.

    Attributes:
        most: The number must divide this.
        usual: About how many turns the work takes in a launch of its own.
        turns: The same in so many groups, or infinity if that cannot be.
        write: Gives the kernel for so many groups.
    """

    most: int
    usual: float
    turns: Callable[[int], float]
    write: Callable[[int], GpuKernel]


def c_type(dtype: DTypeLike, lanes: int = 1) -> str:
    """The prelude's name for a type, or for a vector of two or four. A bool is a byte, 0 or 1."""
    kind = np.dtype(dtype)
    scalar = f"{kind.kind.replace('b', 'u')}{8 * kind.itemsize}"
    return f"{scalar}x{lanes}" if lanes > 1 else scalar


class GpuKernel:
    """The work of `groups` groups of `threads` threads.

    Its lines see `group`, `lane` (the thread's number in its group) and the unsigned type `idx`,
    which is wide enough for any of its arrays, and for `reach`.

    Attributes:
        small: It is one group with little to do, and may share a launch with others like it.
        light: It needs few registers, so it slows no other kernel by sharing its launch.
        dynamic_bytes: Local memory that its launch must ask CUDA for, as it is too much to declare.
        grains: If `cutting` gives it n groups, and n divides the grain of a storage, then group g
            touches only part g of that storage's n equal parts.
        has_stages: It reads what its other threads wrote, after a barrier.
    """

    def __init__(
        self, name: str, threads: int, groups: int, *, small: bool = False, reach: int = 0
    ) -> None:
        self.name, self.threads, self.groups, self.small = name, threads, groups, small
        self.light, self.has_stages, self.dynamic_bytes = False, False, 0
        self.owner: object = None  # the unit that its time is charged to
        self.cutting: Cutting | None = None
        self.grains: dict[Storage, int] = {}
        self.reach = max(reach, groups * threads)
        self.arrays: dict[Storage, Array] = {}
        self.written: set[Storage] = set()
        self.locals: list[tuple[np.dtype[np.generic], int]] = []
        self.lines: list[str] = []
        self._depth = 2

    @property
    def local_bytes(self) -> int:
        return self.dynamic_bytes + sum(dtype.itemsize * count for dtype, count in self.locals)

    def pointer(self, array: Array, *, write: bool = False, grain: int = 1) -> str:
        self.arrays.setdefault(array.storage, array)
        self.grains[array.storage] = math.gcd(grain, self.grains.get(array.storage, 0))
        if write:
            self.written.add(array.storage)
        return f"p{list(self.arrays).index(array.storage)}"

    def local(self, dtype: DTypeLike, count: int) -> str:
        """A new array in local memory, aligned for vectors."""
        self.locals.append((np.dtype(dtype), count))
        return f"s{len(self.locals) - 1}"

    def add(self, *lines: str) -> None:
        self.lines += ["  " * self._depth + line for line in lines]

    def let(self, kind: str, value: str) -> str:
        """A new constant."""
        name = f"v{len(self.lines)}"
        self.add(f"const {kind} {name} = {value};")
        return name

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.add(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    @contextmanager
    def when(self, *conditions: str) -> Iterator[None]:
        """A block that runs if all the conditions hold. Empty ones are left out."""
        joined = " && ".join(filter(None, conditions))
        with self.block(joined and f"if ({joined})"):
            yield

    @contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[None]:
        with self.block(f"UNROLL for (idx {name} = 0; {name} < {count}; {name}++)"):
            yield

    def conflicts(self, other: GpuKernel) -> bool:
        return bool(self.written & other.arrays.keys() or other.written & self.arrays.keys())


class Routine:
    """What one launch runs: a kernel, or small ones in turn with barriers where they need them.

    The first `branches` stages are independent, and each has groups of its own. The group that
    ends last of all those runs the others, which are small. A branch may use only the first
    threads of its groups.
    """

    def __init__(self, *stages: GpuKernel, branches: int = 0) -> None:
        self.stages, self.threads = stages, max(stage.threads for stage in stages)
        self.branches = branches if len(stages) > 1 else 0
        self.groups = sum(stage.groups for stage in stages[: max(1, branches)])
        self.arrays = list({s: a for x in stages for s, a in x.arrays.items()}.values())
        self.dynamic_bytes = max(stage.dynamic_bytes for stage in stages)
        self.label = stages[0].name
        if len(stages) > 1:
            self.label += f"_and_{len(stages) - 1}"

    @functools.cached_property
    def name(self) -> str:
        """The function's name. Equal names mean equal text."""
        return f"{self.label}_{hashlib.sha256(self._rest.encode()).hexdigest()[:16]}"

    @property
    def text(self) -> str:
        return f"KERNEL void THREADS({self.threads}) {self.name}{self._rest}"

    @functools.cached_property
    def _rest(self) -> str:
        written = {storage for stage in self.stages for storage in stage.written}
        numbers = {array.storage: number for number, array in enumerate(self.arrays)}

        def pointer(array: Array) -> str:
            const = "" if array.storage in written else "const "
            return f"GLOBAL {const}{c_type(array.dtype)} *"

        # `restrict` would let a compiler move a load across the barrier between two stages.
        shared = written if len(self.stages) > 1 or self.stages[0].has_stages else ()
        parameters = [
            f"{pointer(array)}{'' if array.storage in shared else 'RESTRICT '}a{number}"
            for number, array in enumerate(self.arrays)
        ]
        head, body, pending = [], [], list[GpuKernel]()
        first = taken = pooled = 0
        for at, stage in enumerate(self.stages):
            group, condition = "GROUP_ID(0)" if stage.groups > 1 else "0", ""
            if at < self.branches:
                group = f"GROUP_ID(0) - {first}"
                narrow = (
                    f" && LOCAL_ID(0) < {stage.threads}" if stage.threads < self.threads else ""
                )
                condition = f"if ({group} < {stage.groups}{narrow}) "  # it wraps if below
                first += stage.groups
            else:
                if self.branches and at == self.branches:
                    body.append(f"  LEAVE_UNLESS_LAST({self.groups});")
                if any(stage.conflicts(earlier) for earlier in pending):
                    body.append("  BARRIER;")
                    pending.clear()
                pending.append(stage)
            reach = max(stage.reach, *(x.all_memory().size for x in stage.arrays.values()))
            body += [
                f"  {condition}{{  // {stage.name}",
                f"    typedef {'u32' if reach < 2**31 else 'u64'} idx;",
                f"    const idx lane = LOCAL_ID(0), group = {group};",
            ]
            for number, array in enumerate(stage.arrays.values()):
                body.append(f"    {pointer(array)}p{number} = a{numbers[array.storage]};")
            if at <= self.branches:
                taken = 0  # a group runs one branch, and then perhaps the rest, after a barrier
            for number, (dtype, count) in enumerate(stage.locals):
                kind, memory = c_type(dtype), f"l{at}_{number}"
                if self.branches:
                    memory = f"(LOCAL {kind} *)(pool + {taken})"
                    taken += round_up(dtype.itemsize * count, LOCAL_ALIGNMENT)
                    pooled = max(pooled, taken)
                else:
                    head.append(f"  SHARED {kind} ALIGNED {memory}[{count}];")
                body.append(f"    LOCAL {kind} *s{number} = {memory};")
            body += [*(_narrowed(stage) if stage.threads < self.threads else stage.lines), "  }"]
        if pooled:
            head.append(f"  SHARED u8 ALIGNED pool[{pooled}];")
        comment = f"// {self.groups} groups of {self.threads}"
        return "\n".join([f"({', '.join(parameters)}) {{  {comment}", *head, *body, "}", ""])


def _narrowed(stage: GpuKernel) -> list[str]:
    """Its lines, with CUDA's barriers for a part of a warp or for whole warps."""
    barrier = f"__barrier_sync_count(1, {stage.threads});"
    if stage.threads <= WARP:
        barrier = f"__syncwarp({2**stage.threads - 1:#x}u);"
    return [re.sub(r"\b(LOCAL_)?BARRIER;", barrier, line) for line in stage.lines]
