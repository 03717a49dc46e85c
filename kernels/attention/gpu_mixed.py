"""Attention and its gradients on CUDA's tensor cores, by the method of FlashAttention-2.

Each warp owns 16 rows. Its scores stay in registers, where the sums of one product already lie as
the left operand of the next. Operands are bfloat16; scores, the softmax and all sums are float32.
The next tile is copied to local memory while this one is multiplied.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from mokosh.engine import Array
from mokosh.engine.gpu.source import GpuKernel, GpuTarget
from mokosh.engine.integers import ceil_div, round_up

from ..gpu.bfloat16 import is_bfloat16, value_type
from ..gpu.operands import most_lanes
from ..gpu.pointwise import fetch, literal, put, write_rounded
from ..gpu.product import THINNEST
from ..gpu.space import WIDEST
from ..gpu.warps import Matrix, local_pool, multiply_blocks, row_pieces, start_copy
from ..ir.promotion import FLOAT32
from .gpu_walk import Walk, lengths
from .problem import Gradients, Problem

MOST_WARPS = 4
WIDEST_HEAD = 128  # a wider one's sums would not fit in the registers
MOST_SUMS = 128  # that a thread keeps, with its scores, before it takes in half as many rows
PAD = 8  # elements after each line in local memory, to spread the lines over the banks
KNOWN_BYTES = 12  # for each query, in the backward pass
BITS = np.dtype(np.uint16)


def suits(problem: Problem) -> bool:
    widths = problem.width, problem.value_width
    thick = min(problem.queries, problem.keys, *widths) >= THINNEST
    return value_type(problem.q) == FLOAT32 and thick and max(widths) <= WIDEST_HEAD


def forward_kernel(
    target: GpuTarget, problem: Problem, output: Array, statistics: Array | None
) -> GpuKernel:
    tiles = _Tiles("attention", target, problem, [problem.q], [problem.k, problem.v], [output])
    k, hidden = tiles.k, tiles.hidden
    k.add(f"f32 total[2] = {{}}, peak[2] = {{{hidden}, {hidden}}};")
    with tiles.steps():
        tiles.scores()
        with tiles.rows():
            k.add("f32 most = peak[r];")
            with tiles.columns():
                k.add(f"most = fmax(most, score{_HERE});")
            k.add(*(f"most = fmax(most, __shfl_xor_sync(~0U, most, {n}));" for n in (1, 2)))
            k.add(
                f"const f32 taken = most == {hidden} ? 0 : most;",
                "const f32 shrink = fast_exp(peak[r] - taken);",
                "peak[r] = most; total[r] *= shrink;",
            )
            tiles.scale_row(0, "shrink")
            with tiles.columns():
                k.add(f"const f32 weight = fast_exp(score{_HERE} - taken);", "total[r] += weight;")
                k.add(f"score{_HERE} = weight * {tiles.kept()};")
        tiles.add_weighted(0, "score", 1)
    with tiles.rows():
        k.add(*(f"total[r] += __shfl_xor_sync(~0U, total[r], {n});" for n in (1, 2)))
        k.add("const f32 inverse = total[r] == 0 ? 0 : 1 / total[r];")
        tiles.scale_row(0, "inverse")
        if statistics is not None:
            with k.when("lane % 4 == 0"):
                tiles.store_statistics(statistics, "peak[r]", "inverse")
    tiles.store()
    return k


def backward_kernels(target: GpuTarget, problem: Problem, gradients: Gradients) -> list[GpuKernel]:
    return [_backward(target, problem, gradients, owns_keys) for owns_keys in (False, True)]


def _backward(
    target: GpuTarget, problem: Problem, gradients: Gradients, owns_keys: bool
) -> GpuKernel:
    own, others = [problem.q, gradients.by_output], [problem.k, problem.v]
    name, results = "attention_by_queries", [gradients.by_q]
    if owns_keys:
        own, others = others, own
        name, results = "attention_by_keys", [gradients.by_k, gradients.by_v]
    tiles = _Tiles(name, target, problem, own, others, results, gradients, owns_keys=owns_keys)
    k = tiles.k
    with tiles.steps():
        tiles.scores()
        tiles.dots("slope", 1)
        with tiles.rows(), tiles.columns():
            peak, inverse, dot = tiles.known_of_query()
            kept = tiles.kept()
            k.add(
                f"const f32 weight = fast_exp(score{_HERE} - {peak}) * {inverse};",
                f"slope{_HERE} = weight * (slope{_HERE} * {kept} - {dot});",
                f"score{_HERE} = weight * {kept};",
            )
        tiles.add_weighted(0, "slope", 0)
        if owns_keys:
            tiles.add_weighted(1, "score", 1)
    with tiles.rows():
        tiles.scale_row(0, literal(problem.scale, FLOAT32))
    tiles.store()
    return k


_HERE = "[c / 2][2 * r + c % 2]"  # a thread's element in its row r and its column c


class _Tiles(Walk):
    """Local memory has the group's rows of `own`, and two stages of those of `others`. The first
    of each give the scores. Each of `results` has its sums in registers: "sums0", "sums1".

    With `gradients`, it also has three floats for each query: its two statistics, and its dot.
    """

    def __init__(
        self,
        name: str,
        target: GpuTarget,
        problem: Problem,
        own: Sequence[Array],
        others: Sequence[Array],
        results: Sequence[Array],
        gradients: Gradients | None = None,
        *,
        owns_keys: bool = False,
    ) -> None:
        owned, walked = lengths(problem, owns_keys)
        warps = min(MOST_WARPS, target.threads // 32, ceil_div(owned, 16))
        sums = 8 * sum(map(_blocks, results)) + 32 * len(own)
        room = 64 * (_line_bytes(own) + 2 * _line_bytes(others) + 2 * KNOWN_BYTES)
        step = 64 if sums <= MOST_SUMS and room <= target.pipeline_bytes else 32
        tile = 16 * warps, min(step, round_up(walked, 16))
        super().__init__(name, problem, 32 * warps, tile, owns_keys=owns_keys)
        self._own, self._others, self._results, self._gradients = own, others, results, gradients
        self._queries = self.width if owns_keys else self.height
        known = 0 if gradients is None else KNOWN_BYTES * self._queries
        self._fixed = self.height * _line_bytes(own) + (0 if owns_keys else known)
        self._stage = self.width * _line_bytes(others) + (known if owns_keys else 0)
        stages = 2 if walked > self.width else 1
        self._pool = local_pool(self.k, self._fixed + stages * self._stage, target.local_bytes)
        self.k.add("const idx mine = lane / 32 * 16;")
        for number, array in enumerate(results):
            self.k.add(f"f32 sums{number}[{2 * _blocks(array)}][4] = {{}};")

    def _address(self, number: int, turn: str | None) -> str:
        """Of an array's tile: one of `own` if `turn` is None. The floats follow the last one."""
        if turn is None:
            return f"{self._pool} + {self.height * _line_bytes(self._own[:number])}"
        start = self._fixed + self.width * _line_bytes(self._others[:number])
        return f"{self._pool} + ({start} + {turn} * {self._stage})"

    def _tile(self, number: int, turn: str | None) -> Matrix:
        array = (self._own if turn is None else self._others)[number]
        return Matrix(self._address(number, turn), BITS, _pitch(array), along_depth=True)

    def _copy(self, turn: str | None, first: str, stop: str) -> None:
        """Begin to fill the tiles, from the row `first`, with zeros past the ends."""
        k, rows = self.k, self.height if turn is None else self.width
        for number, array in enumerate(self._own if turn is None else self._others):
            lanes = _lanes(array, most_lanes(array.itemsize))
            across = 16 * _blocks(array) // lanes
            with self._shared_out(rows * across):
                k.add(f"const idx line = at / {across}, column = at % {across} * {lanes};")
                to = self._tile(number, turn).cell("line", "column")
                offset = self._offset(array, f"({first} + line)")
                present = f"{first} + line < {stop} && column < {array.shape[-1]}"
                if is_bfloat16(array):
                    start_copy(k, to, k.pointer(array), offset, 2 * lanes, present)
                    continue
                values = [f"values[{lane}]" for lane in range(lanes)]
                k.add(f"f32 values[{lanes}] = {{}};")
                with k.when(present):
                    fetched = zip(values, fetch(k, array, offset, lanes), strict=True)
                    k.add(*(f"{value} = {x};" for value, x in fetched))
                write_rounded(k, to, values)
        if self._gradients is not None and self.owns_keys == (turn is not None):
            self._copy_known(self._gradients, turn, first)

    def _copy_known(self, gradients: Gradients, turn: str | None, first: str) -> None:
        k, statistics, dots = self.k, gradients.statistics, gradients.dots
        sources = [
            (statistics, self.statistic),
            (statistics, f"{self.statistic} + {statistics.size // 2}"),
            (dots, f"{self.origin(dots)} + query"),
        ]
        with self._shared_out(self._queries):
            k.add(f"const idx query = {first} + at;")
            for number, (array, offset) in enumerate(sources):
                to = f"(f32 *)({self._address(2, turn)}) + ({number * self._queries} + at)"
                with k.block():
                    start_copy(
                        k, to, k.pointer(array), offset, 4, f"query < {self.problem.queries}"
                    )

    def known_of_query(self) -> list[str]:
        """Its largest score, one over its sum of exponentials, and its dot."""
        turn, first = ("turn", "left") if self.owns_keys else (None, "top")
        floats = f"((f32 *)({self._address(2, turn)}) + (query - {first}))"
        return [f"{floats}[{number * self._queries}]" for number in range(3)]

    @contextmanager
    def _shared_out(self, count: int) -> Iterator[None]:
        k = self.k
        with k.unrolled("n", ceil_div(count, k.threads)):
            k.add(f"const idx at = n * {k.threads} + lane;")
            with k.when(f"at < {count}" if count % k.threads else ""):
                yield

    def _offset(self, array: Array, row: str) -> str:
        return f"({self.origin(array)} + (i64){row} * {array.layout.strides[-2]} + column)"

    @contextmanager
    def steps(self) -> Iterator[None]:
        k = self.k
        self.bounds()
        with k.when("first < stop"):
            self._copy(None, "top", str(self._own[0].shape[-2]))
            self._copy("0", "first", "stop")
        k.add("commit_copies();", "idx turn = 0;")
        with self.walk():
            # After the barrier this step's tiles are whole, and the last step's are free.
            k.add("wait_for_copies<0>();", "LOCAL_BARRIER;")
            if self._others[0].shape[-2] > self.width:
                with k.when(f"left + {self.width} < stop"):
                    self._copy("(turn ^ 1)", f"left + {self.width}", "stop")
                k.add("commit_copies();")
            yield
            k.add("turn ^= 1;")

    @contextmanager
    def rows(self) -> Iterator[None]:
        with self.k.unrolled("r", 2):
            self.k.add(f"const idx {self.own} = top + mine + r * 8 + lane % 32 / 4;")
            yield

    @contextmanager
    def columns(self) -> Iterator[None]:
        with self.k.unrolled("c", self.width // 4):
            self.k.add(f"const idx {self.other} = left + c / 2 * 8 + lane % 4 * 2 + c % 2;")
            yield

    def dots(self, name: str, number: int) -> None:
        """Declare the dot products of the rows of one of `own` with those of one of `others`."""
        k = self.k
        k.add(f"f32 {name}[{self.width // 8}][4] = {{}};")
        with k.unrolled("i", _blocks(self._own[number])):
            k.add("u32 ours[4], theirs[4];")
            self._tile(number, None).load(k, "ours", "mine", "i * 16")
            with k.unrolled("j", self.width // 16):
                self._tile(number, "turn").load(k, "theirs", "j * 16", "i * 16", right=True)
                multiply_blocks(k, f"{name} + 2 * j", "ours", "theirs")

    def scores(self) -> None:
        """Declare "score", which is minus infinity where it is hidden or past an end."""
        k, problem, score = self.k, self.problem, f"score{_HERE}"
        self.dots("score", 0)
        last_query, last_key = "top + mine + 15", f"left + {self.width - 1}"
        if self.owns_keys:
            last_query, last_key = last_key, last_query
        whole = f"{last_query} < {problem.queries} && {last_key} < {problem.keys}"
        if problem.causal:
            first_query = "left" if self.owns_keys else "top + mine"
            whole += f" && (i64)({last_key}) <= (i64)({first_query}) + offset"
        with k.when(whole), self.rows(), self.columns():
            k.add(f"{score} = {self.scaled(score)};")
        with k.block("else"), self.rows(), self.columns():
            k.add(f"{score} = {self.seen()} ? {self.scaled(score)} : {self.hidden};")

    def add_weighted(self, number: int, weights: str, other: int) -> None:
        """Add the rows of one of `others`, times a tile of weights, to some sums."""
        k, turned = self.k, replace(self._tile(other, "turn"), along_depth=False)
        with k.unrolled("i", self.width // 16):
            pairs = [
                f"pack_bf16({weights}[2 * i + {half}][{at}], {weights}[2 * i + {half}][{at + 1}])"
                for half in (0, 1)
                for at in (0, 2)
            ]
            k.add(f"u32 ours[4] = {{{', '.join(pairs)}}}, theirs[4];")
            with k.unrolled("j", _blocks(self._others[other])):
                turned.load(k, "theirs", "j * 16", "i * 16", right=True)
                multiply_blocks(k, f"sums{number} + 2 * j", "ours", "theirs")

    def scale_row(self, number: int, factor: str) -> None:
        with self.k.unrolled("c", 4 * _blocks(self._results[number])):
            self.k.add(f"sums{number}{_HERE} *= {factor};")

    def store(self) -> None:
        k = self.k
        for number, array in enumerate(self._results):
            pieces = row_pieces(k, f"sums{number} + 2 * j", _lanes(array, WIDEST))
            with k.unrolled("j", _blocks(array)), pieces as (row, column, sums):
                k.add(f"const idx row = top + mine + {row}, column = j * 16 + {column};")
                with k.when(f"row < {array.shape[-2]}", f"column < {array.shape[-1]}"):
                    put(k, array, self._offset(array, "row"), sums)


def _blocks(array: Array) -> int:
    return ceil_div(array.shape[-1], 16)


def _pitch(array: Array) -> int:
    return 16 * _blocks(array) + PAD


def _line_bytes(arrays: Sequence[Array]) -> int:
    return BITS.itemsize * sum(map(_pitch, arrays))


def _lanes(array: Array, most: int) -> int:
    """The widest vector that is aligned in all its rows."""
    return math.gcd(most, array.shape[-1], array.layout.offset, *array.layout.strides[:-1])
