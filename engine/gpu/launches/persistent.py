"""A whole scan as one kernel. Each group takes its own rows through all the steps.

It is the chain of the step's kernels, in a loop. A step whose rows are not independent is done by
one group, if it is small enough. No group ever waits for another.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...graph.array import Array
from ...graph.loop import Loop
from ...memory.storage import Storage
from ..loop import Places, Steps, moved_by
from ..source import LAUNCH_TURNS, GpuKernel, GpuTarget, first
from ..user_kernel import KernelCall
from .chains import append_stage, best_groups, cut, fit_together, usual_turns
from .merging import MOST_STAGES

MOST_TURNS = 2**22  # under a second: a GPU that drives a display ends a kernel after two


def persistent_kernel(loop: Loop, target: GpuTarget) -> GpuKernel | None:
    """None if the loop cannot be one kernel, or is likely to be faster as launches."""
    if loop.condition is not None or any(isinstance(x, Loop | KernelCall) for x in loop.body):
        return None
    steps, within = Steps(loop), replace(target, persistent=True, choose=first)
    stages = [kernel for op in steps.body for kernel in op.gpu(within)]
    if not 0 < len(stages) <= MOST_STAGES or not fit_together(stages, target.local_bytes):
        return None
    groups, turns = best_groups(stages, _grains(stages, steps.places), target)
    # The position is counted in a launch too, which small kernels share.
    launches = 1 + sum(not stage.small for stage in stages)
    if turns > usual_turns(stages) + launches * LAUNCH_TURNS or turns * loop.length > MOST_TURNS:
        return None
    kernel = _repeated([cut(stage, groups) for stage in stages], loop, steps.places)
    return kernel if kernel.local_bytes <= target.local_bytes else None


def _home(array: Array, places: Places) -> tuple[Array, str]:
    """The array outside the loop in which `array` lies, and where it starts at `position`."""
    if (place := places.get(array.storage)) is None:
        return array, ""
    window = place.window
    return window.outer, f" + {moved_by(window, 'position')}" if window.rows > 1 else ""


def _grains(stages: Sequence[GpuKernel], places: Places) -> list[int]:
    """Groups are at different steps, so they must have their own parts of all that is written."""
    written = {_home(x.arrays[storage], places)[0].storage for x in stages for storage in x.written}
    grains, cuts = [], defaultdict[Storage, set[tuple[int, int]]](set)
    for stage in stages:
        for storage, array in stage.arrays.items():
            if (home := _home(array, places)[0].storage) in written:
                grains.append(stage.grains[storage])
                stride = places[storage].window.stride if storage in places else 0
                cuts[home].add((storage.nbytes, stride))
    return grains if all(len(ways) == 1 for ways in cuts.values()) else [1]


def _repeated(stages: Sequence[GpuKernel], loop: Loop, places: Places) -> GpuKernel:
    name, length = f"{loop.name}_{loop.length}", loop.length
    kernel = GpuKernel(name, stages[0].threads, stages[0].groups, reach=length)
    with kernel.block(f"for (idx step = 0; step < {length}; step++)"):
        kernel.add(f"const idx position = {f'{length - 1} - step' if loop.reverse else 'step'};")
        for stage in stages:
            pointers = []
            for storage, array in stage.arrays.items():
                home, offset = _home(array, places)
                pointers.append(kernel.pointer(home, write=storage in stage.written) + offset)
            append_stage(kernel, stage, pointers)
            kernel.add("BARRIER;")
    return kernel
