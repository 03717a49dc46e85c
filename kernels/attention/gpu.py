"""Attention and its gradients for OpenCL and CUDA.

A group owns a tile of rows, queries or keys, and walks through the tiles of the other kind. Its
threads form a square, in which each has a few rows by a few columns in registers. The gradients
take two kernels, one that owns queries and one that owns keys, so no sum needs an atomic.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mokosh.engine import Array
from mokosh.engine.gpu.source import GpuKernel, GpuTarget
from mokosh.engine.integers import ceil_div

from ..gpu.pointwise import literal
from .gpu_walk import Walk, lengths
from .problem import Gradients, Problem

MOST_SIDE = 16  # threads
MOST_SUMS = 64  # that a thread keeps, unless it has only one row


def forward_kernel(
    target: GpuTarget, problem: Problem, output: Array, statistics: Array | None
) -> GpuKernel:
    tiles = _Tiles("attention", target, problem, [output], owns_keys=False)
    k, real = tiles.k, tiles.real
    tiles.declare("total")
    tiles.declare("peak", first=tiles.hidden)
    with tiles.walk():
        tiles.scores()
        with tiles.rows():
            k.add(f"{real} most = peak[r];")
            with tiles.columns():
                k.add("most = fmax(most, score[r][c]);")
            k.add(f"{tiles.shared_by_row('x')} = most;")
        k.add("LOCAL_BARRIER;")
        with tiles.rows():
            k.add(f"{real} most = peak[r];")
            with k.unrolled("n", tiles.side):
                k.add(f"most = fmax(most, {tiles.shared_by_row('n')});")
            k.add(
                f"const {real} taken = most == {tiles.hidden} ? 0 : most;",
                f"const {real} shrink = exp(peak[r] - taken);",
                "peak[r] = most; total[r] *= shrink;",
            )
            with k.unrolled("c", tiles.chunks(output)):
                k.add("sums0[r][c] *= shrink;")
            with tiles.columns():
                k.add(f"const {real} weight = exp(score[r][c] - taken);", "total[r] += weight;")
                k.add(f"{tiles.weight} = weight * {tiles.kept()};")
        tiles.add_weighted(0, problem.v)
    with tiles.rows():
        k.add(f"{tiles.shared_by_row('x')} = total[r];")
    k.add("LOCAL_BARRIER;")
    with tiles.rows():
        k.add(f"{real} sum = 0;")
        with k.unrolled("n", tiles.side):
            k.add(f"sum += {tiles.shared_by_row('n')};")
        k.add(f"const {real} inverse = sum == 0 ? 0 : 1 / sum;")
        tiles.store_row(0, output, "inverse")
        if statistics is not None:
            with k.when("x == 0"):
                tiles.store_statistics(statistics, "peak[r]", "inverse")
    return k


def backward_kernels(target: GpuTarget, problem: Problem, gradients: Gradients) -> list[GpuKernel]:
    return [_backward(target, problem, gradients, owns_keys) for owns_keys in (False, True)]


def _backward(
    target: GpuTarget, problem: Problem, gradients: Gradients, owns_keys: bool
) -> GpuKernel:
    results = [gradients.by_k, gradients.by_v] if owns_keys else [gradients.by_q]
    name = "attention_by_keys" if owns_keys else "attention_by_queries"
    tiles = _Tiles(name, target, problem, results, owns_keys=owns_keys)
    k, real, statistics = tiles.k, tiles.real, gradients.statistics
    with tiles.walk():
        tiles.scores()
        tiles.dots("slope", gradients.by_output, problem.v)
        with tiles.rows(), tiles.columns():
            k.add(f"{real} weight = 0, dot = 0;")
            with k.when(f"query < {problem.queries}"):
                known = f"{k.pointer(statistics)}[{tiles.statistic}"
                k.add(f"weight = exp(score[r][c] - {known}]) * {known} + {statistics.size // 2}];")
                k.add(f"dot = {tiles.start(gradients.dots)}[query];")
            kept = tiles.kept()
            k.add(f"{tiles.weight} = weight * (slope[r][c] * {kept} - dot);")
            k.add(f"score[r][c] = weight * {kept};")
        tiles.add_weighted(0, problem.q if owns_keys else problem.k)
        if owns_keys:
            with tiles.rows(), tiles.columns():
                k.add(f"{tiles.weight} = score[r][c];")
            tiles.add_weighted(1, gradients.by_output)
    with tiles.rows():
        for number, array in enumerate(results):
            tiles.store_row(number, array, "1" if number else literal(problem.scale, array.dtype))
    return k


class _Tiles(Walk):
    """Thread (y, x) has the rows y + r * side of a tile, and the columns x + c * side.

    Each of `results` has its sums in registers: "sums0", "sums1". A step that uses local memory
    ends with a barrier.
    """

    def __init__(
        self,
        name: str,
        target: GpuTarget,
        problem: Problem,
        results: Sequence[Array],
        *,
        owns_keys: bool,
    ) -> None:
        self.side = side = min(MOST_SIDE, 1 << (target.threads.bit_length() - 1) // 2)
        dtype = problem.q.dtype

        def fits(each: int) -> bool:
            size = each * side
            room = (size * (size + 1) + 2 * size * (side + 1)) * dtype.itemsize
            return room <= target.local_bytes and each * sum(map(self.chunks, results)) <= MOST_SUMS

        most = next((each for each in (4, 2) if fits(each)), 1)
        self.down, self.across = (min(most, ceil_div(n, side)) for n in lengths(problem, owns_keys))
        tile = self.down * side, self.across * side
        super().__init__(name, problem, side * side, tile, owns_keys=owns_keys)
        k = self.k
        self._own = k.local(dtype, self.height * (side + 1))
        self._other = k.local(dtype, self.width * (side + 1))
        self._weights = k.local(dtype, self.height * (self.width + 1))
        self.weight = f"{self._weights}[(y + r * {side}) * {self.width + 1} + x + c * {side}]"
        k.add(f"const idx y = lane / {side}, x = lane % {side};")
        self.bounds()
        for number, array in enumerate(results):
            self.declare(f"sums{number}", self.chunks(array))

    def chunks(self, array: Array) -> int:
        return ceil_div(array.shape[-1], self.side)

    def declare(self, name: str, columns: int = 0, first: str = "0") -> None:
        """An array in registers, with one value or `columns` of them for each row."""
        k, index = self.k, "[c]" if columns else ""
        k.add(f"{self.real} {name}[{self.down}]{index.replace('c', str(columns))};")
        with k.unrolled("r", self.down), k.unrolled("c", columns or 1):
            k.add(f"{name}[r]{index} = {first};")

    def shared_by_row(self, place: str) -> str:
        """A place in local memory for each of the threads that share row r."""
        return f"{self._own}[(y + r * {self.side}) * {self.side + 1} + {place}]"

    @contextmanager
    def rows(self) -> Iterator[None]:
        with self.k.unrolled("r", self.down):
            self.k.add(f"const idx {self.own} = top + y + r * {self.side};")
            yield

    @contextmanager
    def columns(self) -> Iterator[None]:
        with self.k.unrolled("c", self.across):
            self.k.add(f"const idx {self.other} = left + x + c * {self.side};")
            yield

    def _load(self, array: Array, column: str, *, own: bool) -> None:
        """Bring `side` columns of a tile's rows into local memory, with zeros past the ends."""
        k, side, pitch = self.k, self.side, array.layout.strides[-2]
        with k.unrolled("n", self.down if own else self.across):
            k.add(f"const idx row = {'top' if own else 'left'} + y + n * {side};")
            inside = f"row < {array.shape[-2] if own else 'stop'} && {column} < {array.shape[-1]}"
            place = f"{self._own if own else self._other}[(y + n * {side}) * {side + 1} + x]"
            k.add(f"{place} = {inside} ? {self.start(array)}[(i64)row * {pitch} + {column}] : 0;")

    def dots(self, name: str, of_queries: Array, of_keys: Array) -> None:
        """Declare a tile of the dot products of two arrays' rows."""
        k, side = self.k, self.side
        self.declare(name, self.across)
        with k.block(f"for (idx at = 0; at < {of_keys.shape[-1]}; at += {side})"):
            self._load(of_queries, "at + x", own=not self.owns_keys)
            self._load(of_keys, "at + x", own=self.owns_keys)
            k.add("LOCAL_BARRIER;")
            with k.unrolled("n", side), k.unrolled("r", self.down), k.unrolled("c", self.across):
                other = f"{self._other}[(x + c * {side}) * {side + 1} + n]"
                k.add(f"{name}[r][c] = fma({self.shared_by_row('n')}, {other}, {name}[r][c]);")
            k.add("LOCAL_BARRIER;")

    def scores(self) -> None:
        """Declare "score", which is minus infinity where it is hidden or past an end."""
        self.dots("score", self.problem.q, self.problem.k)
        value = self.scaled("score[r][c]")
        with self.rows(), self.columns():
            self.k.add(f"score[r][c] = {self.seen()} ? {value} : {self.hidden};")

    def add_weighted(self, number: int, array: Array) -> None:
        """Add the other tile's rows of `array`, times the weights in local memory, to some sums."""
        k, side = self.k, self.side
        for chunk in range(self.chunks(array)):
            self._load(array, f"{chunk * side} + x", own=False)
            k.add("LOCAL_BARRIER;")
            with k.block():
                self.declare("part")
                with k.block(f"for (idx n = 0; n < {self.width}; n++)"), k.unrolled("r", self.down):
                    weight = f"{self._weights}[(y + r * {side}) * {self.width + 1} + n]"
                    k.add(f"part[r] = fma({weight}, {self._other}[n * {side + 1} + x], part[r]);")
                with k.unrolled("r", self.down):
                    k.add(f"sums{number}[r][{chunk}] += part[r];")
            k.add("LOCAL_BARRIER;")

    def store_row(self, number: int, array: Array, factor: str) -> None:
        k, row = self.k, self.own
        with k.unrolled("c", self.chunks(array)):
            k.add(f"const idx column = x + c * {self.side};")
            with k.when(f"{row} < {array.shape[-2]}", f"column < {array.shape[-1]}"):
                place = f"(i64){row} * {array.layout.strides[-2]} + column"
                k.add(f"{self.start(array, write=True)}[{place}] = sums{number}[r][c] * {factor};")
