"""Reductions along any axes. Where outputs are few, groups split the work and a second pass
joins their parts: there are no atomics, so the order of a sum is fixed."""

import math
from collections.abc import Sequence

from mokosh.engine import Array
from mokosh.engine.gpu.source import WARP, Cutting, GpuKernel, GpuTarget, c_type
from mokosh.engine.graph.array import Shape
from mokosh.engine.graph.recording import result
from mokosh.engine.integers import ceil_div, divisors, power_of_two

from ..ir.expr import Formula, core, load, loads
from ..ir.reduction import Reduction, identity
from .pointwise import Lanes, call, evaluate, literal, named, store, sweep, touched
from .space import Space
from .summation import RUN, summing_loop

SMALL_TERMS = 64  # for each thread of one group: so few take less time than a launch
SHORT = 16  # one thread adds up this many terms sooner than a barrier could be passed
MOST_PARTS = 2**22  # elements, unless an operand has more: a broadcast domain may be far larger
LINE = 32  # outputs side by side: a cache line of float32
WHOLE_ROWS = 128  # outputs that one group may have side by side, so that it owns the rows it reads
WORTH_A_PASS = 32  # turns of a thread, which take about as long as another launch

_COMBINE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def reduce_kernels(
    target: GpuTarget, domain: Shape, reduction: Reduction, formula: Formula
) -> list[GpuKernel]:
    """Kernels that run `reduction` over `domain`, and store its results through `formula`."""
    return _Pass(target, domain, reduction, formula).kernels()


def join_parts(
    target: GpuTarget, kind: str, parts: Sequence[Array], formula: Formula
) -> list[GpuKernel]:
    """Reduce arrays of shape (splits, outputs) along their first axis, and apply `formula`."""
    return reduce_kernels(
        target, parts[0].shape, Reduction(kind, [*map(load, parts)], (0,)), formula
    )


class _Pass:
    """In a group, `along` threads share each output, and there are `across` such teams.

    Neighbouring threads, and the lanes of a vector, follow the domain's last axis, whether that
    is reduced (`by_rows`) or kept: so reads are coalesced either way.
    """

    def __init__(
        self, target: GpuTarget, domain: Shape, reduction: Reduction, formula: Formula
    ) -> None:
        self.target, self.reduction, self.formula = target, reduction, formula
        self.name, threads = named(reduction.kind, domain), target.threads
        kept = [at for at in range(len(domain)) if at not in reduction.axes]
        self.outputs = math.prod(domain[at] for at in kept)
        self.length = math.prod(domain) // self.outputs
        last = max((at for at, length in enumerate(domain) if length > 1), default=-1)
        self.by_rows = last in reduction.axes
        self.results = Space.flat(formula[0][0].shape, "element").shared_out("element")
        if self.by_rows:
            self.terms = Space(domain, element=kept, term=reduction.axes)
            self.width, self.depth = 1, self.terms.lanes(loads(reduction.values))
        else:
            self.terms = Space(domain, term=reduction.axes, element=kept)
            lanes = self.terms.lanes(loads(reduction.values)), self.results.lanes(touched(formula))
            self.width, self.depth = min(lanes), 1

        teams, turns = self.outputs // self.width, self.length // self.depth
        self.small = math.prod(domain) * len(reduction.values) <= SMALL_TERMS * threads
        # With one group for all the outputs, the second pass can end the launch of the first.
        rows_first = all(at > max(reduction.axes, default=0) for at in kept if domain[at] > 1)
        whole_rows = rows_first and self.outputs <= WHOLE_ROWS
        beside = 1 if self.by_rows else LINE // self.width
        beside = power_of_two(teams) if self.small or whole_rows else beside
        room = max(1, threads // min(beside, power_of_two(teams)))
        self.along = 1 if self.length <= SHORT else min(room, power_of_two(ceil_div(turns, 4)))
        slot = self.width * sum(value.dtype.itemsize for value in reduction.values)
        if slot * threads > target.local_bytes:
            self.along = 1
        self.across = threads // self.along
        self.blocks = ceil_div(teams, self.across)
        filling = min(4 * target.units // self.blocks, turns // (8 * self.along))
        precise = ceil_div(self.length, RUN * self.along)
        long = not self.small and turns > WORTH_A_PASS * self.along
        spare = max([MOST_PARTS, *(array.size for array in loads(reduction.values))])
        self.splits = max(1, min(precise, spare // self.outputs), filling if long else 1)
        if self.splits > 1 and self.blocks == 1:  # equal runs, if there are about as many
            equal = divisors(turns, self.splits + self.splits // 4)
            self.splits = next((n for n in equal if n >= self.splits), self.splits)
        self.run = ceil_div(turns, self.splits) * self.depth  # the terms of a split
        self.turns = ceil_div(self.run, self.along * self.depth)
        self.terms = self.terms.shared_out("element" if self.splits == 1 else "term")

    def kernels(self) -> list[GpuKernel]:
        target, reach = self.target, self.outputs * self.length
        if self.along == self.splits == 1:
            size = self.outputs, self.width
            with sweep(
                self.name, target, *size, small=self.small, reach=reach, turns=self.turns
            ) as kernel:
                totals = self._start(kernel)
                self._accumulate(kernel, totals, "0", str(self.length))
                store(kernel, self.formula, self.results, self.width, *totals)
            return [kernel]
        if self.splits == 1:
            kernel, teams = self._whole(self.blocks, self.across), self.outputs // self.width
            usual = self._cost(self.blocks)
            kernel.cutting = Cutting(teams, usual, self._cost, lambda n: self._whole(n, teams // n))
            return [kernel]
        shape = (self.splits, self.outputs)
        parts = [result(shape, value.dtype) for value in self.reduction.values]
        kernel = self._split(parts)
        if self.blocks == 1 and self.splits * self.run == self.length:
            usual = (self.turns + 1) * target.waves(self.splits)
            kernel.cutting = Cutting(
                self.splits,
                usual,
                lambda groups: usual if groups == self.splits else math.inf,
                lambda _: self._split(parts),
            )
        return [kernel, *join_parts(target, self.reduction.kind, parts, self.formula)]

    def _cost(self, groups: int) -> float:
        return ceil_div(self.blocks, groups) * (self.turns + 1) * self.target.waves(groups)

    def _begin(self, groups: int) -> GpuKernel:
        small, reach = self.small and groups == 1, self.outputs * self.length
        kernel = GpuKernel(self.name, self.target.threads, groups, small=small, reach=2 * reach)
        kernel.light = True
        member, team = f"lane / {self.across}", f"lane % {self.across}"
        if self.by_rows:
            member, team = f"lane % {self.along}", f"lane / {self.along}"
        kernel.add(f"const idx member = {member}, team = {team};")
        return kernel

    def _whole(self, groups: int, teams: int) -> GpuKernel:
        """Each group has so many `teams`' outputs, with all their terms."""
        kernel = self._begin(groups)
        with kernel.block(f"for (idx done = 0; done < {teams}; done += {self.across})"):
            kernel.add(f"const idx element = (group * {teams} + done + team) * {self.width};")
            present = f"done + team < {teams} && element < {self.outputs}"
            totals = self._totals(kernel, present, "0", str(self.length))
            with kernel.when("member == 0", present):
                store(kernel, self.formula, self.results, self.width, *totals)
            if teams > self.across and kernel.locals:
                kernel.add("LOCAL_BARRIER;")
        return kernel

    def _split(self, parts: Sequence[Array]) -> GpuKernel:
        """Each group has a run of the terms of some outputs, and leaves their totals in `parts`."""
        kernel, run, length = self._begin(self.blocks * self.splits), self.run, self.length
        kernel.add(
            f"const idx split = group / {self.blocks}, begin = split * {run};",
            f"const idx end = begin + {run} < {length} ? begin + {run} : {length};",
            f"const idx element = (group % {self.blocks} * {self.across} + team) * {self.width};",
        )
        totals = self._totals(kernel, f"element < {self.outputs}", "begin", "end")
        with kernel.when("member == 0", f"element < {self.outputs}"):
            keep = [(part, core(part.dtype, number)) for number, part in enumerate(parts)]
            store(kernel, keep, Space(parts[0].shape, split=[0], element=[1]), self.width, *totals)
        return kernel

    def _totals(self, kernel: GpuKernel, present: str, begin: str, end: str) -> list[Lanes]:
        """Those of a team that is `present` are with its first member."""
        totals = self._start(kernel)
        with kernel.when(present):
            self._accumulate(kernel, totals, f"{begin} + member * {self.depth}", end)
        if self.target.shuffles and kernel.threads >= WARP:
            self._by_shuffles(kernel, totals)
        else:
            self._through_local_memory(kernel, totals)
        return totals

    def _start(self, kernel: GpuKernel) -> list[Lanes]:
        totals: list[Lanes] = []
        for number, value in enumerate(self.reduction.values):
            totals.append([f"total{number}_{lane}" for lane in range(self.width)])
            start = literal(identity(self.reduction.kind, value.dtype), value.dtype)
            kernel.add(*(f"{c_type(value.dtype)} {name} = {start};" for name in totals[-1]))
        return totals

    def _combine(self, kernel: GpuKernel, number: int, total: str, term: str) -> None:
        dtype = self.reduction.values[number].dtype
        kernel.add(f"{total} = {call(_COMBINE[self.reduction.kind], dtype, total, term)};")

    def _accumulate(self, kernel: GpuKernel, totals: Sequence[Lanes], start: str, end: str) -> None:
        step, lanes = self.along * self.depth, self.width * self.depth
        loop = f"for (idx term = {start}; term < {end}; term += {step})"
        sums = [
            (name, value.dtype)
            for names, value in zip(totals, self.reduction.values, strict=True)
            for name in names
            if self.reduction.kind == "sum"
        ]
        with summing_loop(kernel, loop, sums, self.turns, self.depth):
            values = evaluate(kernel, self.reduction.values, self.terms, lanes)
            for number, (names, terms) in enumerate(zip(totals, values, strict=True)):
                for lane, term in enumerate(terms):
                    self._combine(kernel, number, names[lane % self.width], term)

    def _by_shuffles(self, kernel: GpuKernel, totals: Sequence[Lanes]) -> None:
        """The members in one warp need no barrier. Only the first of each goes on from there."""
        gap = 1 if self.by_rows else self.across
        together = min(self.along, max(1, WARP // gap))
        named_totals = [(number, total) for number, names in enumerate(totals) for total in names]
        for power in reversed(range(together.bit_length() - 1)):
            for number, total in named_totals:
                kind = c_type(self.reduction.values[number].dtype)
                other = kernel.let(kind, f"__shfl_down_sync(~0u, {total}, {gap << power})")
                self._combine(kernel, number, total, other)
        if (warps := self.along // together) == 1:
            return
        cells = [
            (number, total, kernel.local(self.reduction.values[number].dtype, warps * self.across))
            for number, total in named_totals
        ]
        with kernel.when(f"member % {together} == 0" if together > 1 else ""):
            place = f"member / {together} * {self.across} + team"
            kernel.add(*(f"{cell}[{place}] = {total};" for _, total, cell in cells))
        kernel.add("LOCAL_BARRIER;")
        with kernel.when("member == 0"), kernel.block(f"for (idx n = 1; n < {warps}; n++)"):
            for number, total, cell in cells:
                self._combine(kernel, number, total, f"{cell}[n * {self.across} + team]")

    def _through_local_memory(self, kernel: GpuKernel, totals: Sequence[Lanes]) -> None:
        """It takes a barrier or two."""
        if self.along == 1:
            return
        cells = [
            (number, total, kernel.local(value.dtype, kernel.threads))
            for number, value in enumerate(self.reduction.values)
            for total in totals[number]
        ]
        members, gap = self.along, 1 if self.by_rows else self.across
        while members > 1:
            fewer = max(1, members // SHORT)
            with kernel.when(f"member < {members}" if members < self.along else ""):
                kernel.add(*(f"{cell}[lane] = {total};" for _, total, cell in cells))
            kernel.add("LOCAL_BARRIER;")
            loop = f"for (idx other = {fewer}; other < {members}; other += {fewer})"
            with kernel.when(f"member < {fewer}"), kernel.block(loop):
                for number, total, cell in cells:
                    self._combine(kernel, number, total, f"{cell}[lane + other * {gap}]")
            members = fewer
