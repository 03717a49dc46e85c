"""Kernels that follow each other within each group, with a barrier in place of a launch.

That is right if, of every array that one writes and another touches, each group touches only a part
of its own. So it is for the passes of a norm or a softmax, and for a pool and its neighbours. What
a group has just written or read is then still in its cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ...integers import divisors
from ..source import LAUNCH_TURNS, MOST_GROUPS_A_UNIT, GpuKernel, GpuTarget, c_type
from .merging import FURTHEST, MOST_ARRAYS, MOST_WIDE_BYTES

MOST_LINKS = 8
_UNKNOWN_TURNS = 2  # of a kernel that does not say


def chained(kernels: Sequence[GpuKernel], target: GpuTarget) -> list[GpuKernel]:
    """Each joins the last one that it depends on, if it can. No result changes by a bit."""
    chains: list[list[GpuKernel]] = []
    counts: dict[int, int] = {}
    for kernel in kernels:
        reach = range(max(0, len(chains) - FURTHEST), len(chains)) if kernel.cutting else ()
        at = next((at for at in reversed(reach) if any(map(kernel.conflicts, chains[at]))), None)
        if at is not None and (groups := _groups_of_chain([*chains[at], kernel], target)):
            chains[at].append(kernel)
            counts[at] = groups
        else:
            chains.append([kernel])
    return [_joined(x, counts[at]) if at in counts else x[0] for at, x in enumerate(chains)]


def _groups_of_chain(links: Sequence[GpuKernel], target: GpuTarget) -> int | None:
    if links[0].groups == 1 or len(links) > MOST_LINKS:  # one group shares a launch anyway
        return None
    if not fit_together(links, min(target.local_bytes, MOST_WIDE_BYTES)):
        return None
    shared = {x for a in links for b in links if a is not b for x in a.written & b.arrays.keys()}
    grains = [x.grains.get(storage, 1) for x in links for storage in shared & x.arrays.keys()]
    groups, turns = best_groups(links, grains, target)
    # Some would have shared a launch with others, so only half of each is counted as saved.
    saved = LAUNCH_TURNS / 2 * sum(x.groups > 1 for x in links[1:])
    return groups if groups > 1 and turns <= usual_turns(links) + max(saved, 2) else None


def fit_together(kernels: Sequence[GpuKernel], local_bytes: int) -> bool:
    arrays = {storage for kernel in kernels for storage in kernel.arrays}
    return (
        len(arrays) <= MOST_ARRAYS
        and len({kernel.threads for kernel in kernels}) == 1
        and not any(kernel.dynamic_bytes for kernel in kernels)
        and sum(kernel.local_bytes for kernel in kernels) <= local_bytes
    )


def best_groups(
    kernels: Sequence[GpuKernel], grains: Iterable[int], target: GpuTarget
) -> tuple[int, float]:
    """The number of groups that divides `grains` and takes the fewest turns, and those turns.

    They are infinite if there is no such number.
    """
    most = math.gcd(*grains, *(x.cutting.most if x.cutting else 1 for x in kernels))
    options = {
        groups: sum(_turns(kernel, groups) for kernel in kernels)
        for groups in divisors(most, MOST_GROUPS_A_UNIT * target.units)
    }
    return min(options.items(), key=lambda option: option[1])


def _turns(kernel: GpuKernel, groups: int) -> float:
    if kernel.cutting:
        return kernel.cutting.turns(groups)
    return _UNKNOWN_TURNS if kernel.groups == 1 else math.inf


def usual_turns(kernels: Sequence[GpuKernel]) -> float:
    """What they take in launches of their own, without the launches."""
    return sum(x.cutting.usual if x.cutting else _UNKNOWN_TURNS for x in kernels)


def cut(kernel: GpuKernel, groups: int) -> GpuKernel:
    return kernel.cutting.write(groups) if kernel.cutting else kernel


def _joined(links: Sequence[GpuKernel], groups: int) -> GpuKernel:
    chain = GpuKernel("_then_".join(x.name for x in links[:2]), links[0].threads, groups)
    chain.light, chain.owner = all(link.light for link in links), links[0].owner
    for at, link in enumerate(links):
        if at:
            chain.add("BARRIER;")
        stage = cut(link, groups)
        chain.written |= stage.written
        for storage, array in stage.arrays.items():
            chain.arrays.setdefault(storage, array)
        numbers = {storage: number for number, storage in enumerate(chain.arrays)}
        append_stage(chain, stage, [f"p{numbers[storage]}" for storage in stage.arrays])
    return chain


def append_stage(kernel: GpuKernel, stage: GpuKernel, pointers: Sequence[str]) -> None:
    """Add the lines of `stage`, whose arrays are at `pointers`, in terms of those of `kernel`."""
    declared = [
        (f"GLOBAL {'' if storage in stage.written else 'const '}{c_type(array.dtype)} *", f"p{n}")
        for n, (storage, array) in enumerate(stage.arrays.items())
    ]
    declared += [(f"LOCAL {c_type(x)} *", f"s{n}") for n, (x, _) in enumerate(stage.locals)]
    values = [*pointers, *(kernel.local(*local) for local in stage.locals)]
    kernel.reach, kernel.has_stages = max(kernel.reach, stage.reach), True
    with kernel.block():  # two, since the names of the stage hide those of the kernel
        for (kind, name), value in zip(declared, values, strict=True):
            kernel.add(f"{kind}const next_{name} = {value};")
        with kernel.block(f"/* {stage.name} */"):
            kernel.add(*(f"{kind}{name} = next_{name};" for kind, name in declared))
            kernel.add(*(line.removeprefix("    ") for line in stage.lines))
