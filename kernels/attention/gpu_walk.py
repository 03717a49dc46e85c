"""What attention's GPU kernels share: a group owns a tile of rows, queries or keys, and walks
through the tiles of the other kind."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from mokosh.engine import Array
from mokosh.engine.gpu.source import GpuKernel, c_type
from mokosh.engine.integers import ceil_div

from ..gpu.bfloat16 import value_type
from ..gpu.pointwise import evaluate, literal, named
from ..gpu.space import Space
from ..ir.expr import core
from ..ops.random import PLACE_STEP, mix
from .problem import UINT32, Problem


def lengths(problem: Problem, owns_keys: bool) -> tuple[int, int]:
    """How many rows are owned, and how many are walked through."""
    return (problem.keys, problem.queries) if owns_keys else (problem.queries, problem.keys)


class Walk:
    """Begins the kernel `k`, whose lines see `matrix`, `top` and the causal mask's `offset`.

    Args:
        tile: The scores of one step: the rows that the group owns, by those that it takes in.
    """

    def __init__(
        self, name: str, problem: Problem, threads: int, tile: tuple[int, int], *, owns_keys: bool
    ) -> None:
        self.problem, self.owns_keys, (self.height, self.width) = problem, owns_keys, tile
        self.own, self.other = ("key", "query") if owns_keys else ("query", "key")
        self.dtype = value_type(problem.q)
        self.real, self.hidden = c_type(self.dtype), literal(-math.inf, self.dtype)
        tiles = ceil_div(lengths(problem, owns_keys)[0], self.height)
        self.k = GpuKernel(named(name, problem.shape), threads, problem.matrices * tiles)
        self.statistic = f"matrix * {problem.queries} + query"
        offset = "0" if problem.offset is None else f"{self._at(problem.offset)}[0]"
        # Under a causal mask, the last queries have the most to do, so they start first.
        mine = f"group % {tiles}" if owns_keys else f"({tiles - 1} - group % {tiles})"
        self.k.add(
            f"const idx matrix = group / {tiles}, top = {mine} * {self.height};",
            f"const i64 offset = {offset};",
        )

    def _at(self, array: Array) -> str:
        return f"({self.k.pointer(array)} + {array.layout.offset})"

    def origin(self, array: Array) -> str:
        """The offset of this group's matrix."""
        stack, terms = self.problem.stack, [str(array.layout.offset)]
        for at, length in enumerate(stack):
            if stride := array.layout.strides[at]:
                terms.append(f"(i64)(matrix / {math.prod(stack[at + 1 :])} % {length}) * {stride}")
        return f"({' + '.join(terms)})"

    def start(self, array: Array, *, write: bool = False) -> str:
        """The address of this group's matrix."""
        return f"({self.k.pointer(array, write=write)} + {self.origin(array)})"

    def bounds(self) -> None:
        """Declare `first` and `stop`: the other rows that a causal mask does not hide."""
        problem = self.problem
        first, stop = "0", str(lengths(problem, self.owns_keys)[1])
        if problem.causal and self.owns_keys:
            first = _clamped("(i64)top - offset", problem.queries)
        elif problem.causal:
            last = _clamped(f"(i64)top + {self.height}", problem.queries)
            stop = _clamped(f"{self.k.let('i64', last)} + offset", problem.keys)
        self.k.add(f"const idx first = {first}, stop = {stop};")

    @contextmanager
    def walk(self) -> Iterator[None]:
        """The tiles within `bounds`. Each begins at `left`."""
        with self.k.block(f"for (idx left = first; left < stop; left += {self.width})"):
            yield

    def seen(self) -> str:
        """The condition on which `query` and `key` exist, and no causal mask hides the one."""
        problem = self.problem
        inside = f"query < {problem.queries} && key < {problem.keys}"
        return f"{inside} && (i64)key <= (i64)query + offset" if problem.causal else inside

    def scaled(self, dot: str) -> str:
        """The score of `query` and `key`, from their dot product."""
        problem = self.problem
        value = f"{dot} * {literal(problem.scale, self.dtype)}"
        if problem.bias is None:
            return value
        down, across = problem.bias.layout.strides[-2:]
        return f"{value} + {self.start(problem.bias)}[key * {down} + query * {across}]"

    def kept(self) -> str:
        """The factor that dropout gives the weight of `query` and `key`."""
        k, problem = self.k, self.problem
        if problem.seeds is None:
            return "1"
        each = problem.matrices_a_seed
        place = f"(u32)((matrix % {each} * {problem.queries} + query) * {problem.keys} + key)"
        bits = k.let("u32", f"{self._at(problem.seeds)}[matrix / {each}] + {place} * {PLACE_STEP}U")
        ((hashed,),) = evaluate(k, [mix(core(UINT32))], Space.flat((1,), "0"), 1, [[bits]])
        factor = literal(1 / (1 - problem.dropout), self.dtype)
        return k.let(self.real, f"{hashed} >> 8 >= {problem.least_kept}U ? {factor} : 0")

    def store_statistics(self, statistics: Array, peak: str, inverse: str) -> None:
        to, place = self.k.pointer(statistics, write=True), self.statistic
        with self.k.when(f"query < {self.problem.queries}"):
            self.k.add(f"{to}[{place}] = {peak} == {self.hidden} ? 0 : {peak};")
            self.k.add(f"{to}[{place} + {statistics.size // 2}] = {inverse};")


def _clamped(value: str, most: int) -> str:
    return f"({value} < 0 ? 0 : {value} > {most} ? {most} : {value})"
