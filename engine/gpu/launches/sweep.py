"""The kernel whose threads share out a range of elements."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from ...integers import ceil_div
from ..source import LAUNCH_TURNS, MOST_GROUPS_A_UNIT, Cutting, GpuKernel, GpuTarget


@contextmanager
def sweep(
    name: str,
    target: GpuTarget,
    count: int,
    lanes: int,
    *,
    small: bool | None = None,
    reach: int = 0,
    turns: float | None = None,
) -> Iterator[GpuKernel]:
    """A kernel whose threads share out `count` elements: `element` is the first of `lanes`.

    If it is known how many `turns` each such vector takes, it can be cut into other groups.
    """
    threads, vectors = target.threads, count // lanes
    groups = ceil_div(vectors, threads)
    small = groups <= LAUNCH_TURNS if small is None else small
    groups = 1 if small else min(groups, MOST_GROUPS_A_UNIT * target.units)
    kernel = GpuKernel(name, threads, groups, small=small, reach=reach)
    kernel.light = True
    start, step = f"(group * {threads} + lane) * {lanes}", groups * threads * lanes
    with kernel.block(f"for (idx element = {start}; element < {count}; element += {step})"):
        yield kernel
    if turns is None:
        return
    whole, each = _copy(kernel), turns

    def in_groups(groups: int) -> GpuKernel:
        part, run = _copy(whole), count // groups
        part.groups, part.small, part.reach = groups, False, max(reach, count + threads * lanes)
        start, stop = f"group * {run} + lane * {lanes}", f"(group + 1) * {run}"
        loop = f"for (idx element = {start}; element < {stop}; element += {threads * lanes})"
        part.lines[0] = f"    {loop} {{"
        return part

    def cost(groups: int) -> float:
        return each * ceil_div(vectors, groups * threads) * target.waves(groups)

    kernel.cutting = Cutting(vectors, cost(groups), cost, in_groups)


def _copy(kernel: GpuKernel) -> GpuKernel:
    twin = copy.copy(kernel)
    twin.arrays, twin.grains = dict(kernel.arrays), dict(kernel.grains)
    twin.written, twin.lines = set(kernel.written), list(kernel.lines)
    return twin
