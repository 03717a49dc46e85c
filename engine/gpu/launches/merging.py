"""Puts kernels together in one launch. On a GPU a launch costs more than small ones do.

Small kernels run in turn, in one group. Where the target allows, kernels that are independent also
run side by side, and the group that ends last goes on with the small ones that wait for them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..source import WARP, GpuKernel, GpuTarget, Routine

MOST_ARRAYS = 96  # OpenCL promises room for 128 pointers
MOST_STAGES = 32  # compile time grows faster than the text
FURTHEST = 128  # launches that a kernel may move past, so that the search takes linear time
# A launch of many groups has, in each, the registers and local memory of its hungriest stage.
MOST_WIDE_STAGES, MOST_WIDE_BYTES = 8, 32 * 1024
MOST_COUNTED = 16  # groups for each compute unit: each pays for a fence and an atomic
RESIDENT_THREADS, RESIDENT_BYTES = 512, 96 * 1024  # that a unit holds at once, even of a product
LONGEST_WAIT = 8  # launches by which one may be put off, while it keeps its operands in memory


@dataclass
class _Run:
    """`branches` are independent of each other. The small kernels of `tail` follow them all."""

    branches: list[GpuKernel] = field(default_factory=list)
    tail: list[GpuKernel] = field(default_factory=list)

    @property
    def kernels(self) -> list[GpuKernel]:
        return [*self.branches, *self.tail]

    @property
    def is_one_light_group(self) -> bool:
        return all(kernel.light and kernel.groups == 1 for kernel in self.kernels)

    def __add__(self, other: _Run) -> _Run:
        return _Run([*self.branches, *other.branches], [*self.tail, *other.tail])

    def conflicts(self, other: _Run) -> bool:
        return any(ours.conflicts(theirs) for ours in self.kernels for theirs in other.kernels)

    def fits(self, target: GpuTarget) -> bool:
        kernels, stages, local_bytes = self.kernels, MOST_STAGES, target.local_bytes
        if self.branches:
            if all(kernel.light for kernel in kernels):
                local_bytes = min(local_bytes, MOST_WIDE_BYTES)
            elif not self._suits_heavy_kernels(target):
                return False
            if self.tail and sum(x.groups for x in self.branches) > MOST_COUNTED * target.units:
                return False
            stages = MOST_WIDE_STAGES
        return (
            len(kernels) <= stages
            and len({storage for kernel in kernels for storage in kernel.arrays}) <= MOST_ARRAYS
            and sum(kernel.local_bytes for kernel in self.tail) <= local_bytes
            and all(kernel.local_bytes <= local_bytes for kernel in self.branches)
        )

    def _suits_heavy_kernels(self, target: GpuTarget) -> bool:
        """Every group gets the threads, registers and local memory of the hungriest. That costs
        nothing if they are alike, or so few that the GPU holds them all at once."""
        threads, sizes = {x.threads for x in self.kernels}, [x.local_bytes for x in self.kernels]
        if any(x.dynamic_bytes or (x.threads > WARP and x.threads % WARP) for x in self.kernels):
            return False
        if any(kernel.threads < max(threads) for kernel in self.tail):
            return False
        all_heavy = not any(kernel.light for kernel in self.kernels)
        if all_heavy and len(threads) == 1 and 2 * min(sizes) >= max(sizes):
            return True
        groups = sum(kernel.groups for kernel in self.branches)
        resident = min(RESIDENT_THREADS / max(WARP, *threads), RESIDENT_BYTES / max(1, *sizes))
        return groups <= int(resident) * target.units


def merge(kernels: Sequence[GpuKernel], target: GpuTarget) -> list[Routine]:
    runs = [_Run(tail=[kernel]) if kernel.small else _Run([kernel]) for kernel in kernels]
    runs = _moved_up(runs, target, wide=False)
    if target.wide_launches:
        # One group can follow others in their launch, even if it has too much to do to be small.
        runs = [_Run(tail=run.kernels) if run.is_one_light_group else run for run in runs]
        runs = _put_off(_moved_up(runs, target, wide=True), target)
    return [Routine(*run.kernels, branches=len(run.branches)) for run in runs]


def _moved_up(runs: Sequence[_Run], target: GpuTarget, *, wide: bool) -> list[_Run]:
    """Each joins the latest one that it can be moved up to. Unless `wide`, only small ones do."""
    merged: list[_Run] = []
    for run in runs:
        reach = FURTHEST if wide or not run.branches else 0
        for at in reversed(range(max(0, len(merged) - reach), len(merged))):
            earlier, depends = merged[at], run.conflicts(merged[at])
            allowed = (wide or not earlier.branches) and not (depends and run.branches)
            if allowed and (earlier + run).fits(target):
                merged[at] += run
                break
            if depends:
                merged.append(run)
                break
        else:
            merged.append(run)
    return merged


def _put_off(runs: Sequence[_Run], target: GpuTarget) -> list[_Run]:
    """One whose results are not needed yet, such as a bias's gradient, joins a later one."""
    merged: list[_Run] = []  # the last comes first
    for run in reversed(runs):
        for at in reversed(range(max(0, len(merged) - LONGEST_WAIT), len(merged))):
            if run.conflicts(merged[at]):
                merged.append(run)
                break
            if (merged[at] + run).fits(target):
                merged[at] += run
                break
        else:
            merged.append(run)
    return merged[::-1]
