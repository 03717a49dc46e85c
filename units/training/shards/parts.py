"""A model's state as a few flat arrays, and the arithmetic that merges any range of them.

A part is named by its kind, type and length, as in "trained <f4 79510". The kinds are:

    fixed               weights that the stage leaves alone
    trained, buffers    those that it changes, with and without a solver
    moments             its solvers'
    velocities, leads   the outer solver's, laid out as the trained weights are
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mokosh.engine import Array
from mokosh.engine.graph.array import Host

from ...layers import Layer
from ...layers.base import is_frozen
from ..best_weights import weights_of
from ..programme import moments_of
from ..stage import Stage

WEIGHTS = ("fixed", "trained", "buffers")
LEARNED = ("trained", "buffers", "moments")  # what a job gives
OUTER = ("velocities", "leads")

Parts = dict[str, Host]
Members = dict[str, dict[str, Array]]
"""For each part, the arrays that lie in it, in order and by name."""


class Merge(NamedTuple):
    """The numbers of one round's merge.

    Attributes:
        shares: Each job's share of the samples.
        ahead: The jobs began so many velocities ahead of the weights.
        rate: That of the outer solver; `momentum` is its momentum.
        carries_on: Whether the round's change is to stay in the velocities.
    """

    shares: Sequence[float]
    ahead: float
    rate: float
    momentum: float
    carries_on: bool


def kind_of(part: str) -> str:
    return part.split()[0]


def dtype_of(part: str) -> np.dtype[np.generic]:
    return np.dtype(part.split()[1])


def length_of(part: str) -> int:
    return int(part.split()[2])


def twin(part: str, kind: str) -> str:
    """The part of another kind that is laid out as this one."""
    return f"{kind} {part.partition(' ')[2]}"


def members_of(layers: Sequence[Layer], stage: Stage) -> Members:
    """All weights of the `layers`, and the moments of a training stage."""
    learners = [x for group in stage.setup.groups for x in group.layers if not is_frozen(x)]
    used = [use.node for use in stage.setup.uses if isinstance(use.node, Layer)]
    parameters = {f"{x.name}/{key}": a for x in learners for key, a in x.parameters.items()}
    trained = {key: array for key, array in parameters.items() if array.dtype.kind == "f"}
    buffers = {f"{x.name}/{key}": array for x in used for key, array in x.buffers.items()}
    changing = {id(array) for array in (*trained.values(), *buffers.values())}
    fixed = {key: array for key, array in weights_of(layers).items() if id(array) not in changing}
    kinds = {"fixed": fixed, "trained": trained, "buffers": buffers}
    groups = defaultdict[str, dict[str, Array]](dict)
    for kind, arrays in (kinds | {"moments": moments_of(stage.setup.solvers)}).items():
        for name in sorted(arrays):
            if arrays[name].size:
                groups[f"{kind} {arrays[name].dtype.str}"][name] = arrays[name]
    return {f"{key} {sum(x.size for x in own.values())}": own for key, own in groups.items()}


def cut_up(flat: Host, arrays: Mapping[str, Array]) -> Iterator[tuple[str, Host]]:
    """A part as views, with the names and shapes of its members."""
    start = 0
    for name, array in arrays.items():
        yield name, flat[start : start + array.size].reshape(array.shape)
        start += array.size


def starting_point(state: Mapping[str, Host], part: str, ahead: float) -> Host:
    """The values from which a job begins: for trained weights, ahead of those in the state.

    The state has the slaves' mean, which is what gets scored and saved: it is the less noisy
    point, and the one that BatchNorm's statistics belong to.
    """
    if kind_of(part) != "trained":
        return state[part]
    lead = state.get(twin(part, "leads"))
    if ahead:
        carried = ahead * state[twin(part, "velocities")]
        lead = carried if lead is None else carried + lead
    return state[part] if lead is None else state[part] + lead


def merged_parts(learned: Sequence[str], merge: Merge) -> list[str]:
    """The parts that `merged` gives, for results that have these."""
    kinds = OUTER if merge.rate != 1 else ("velocities",)
    outer = [twin(part, kind) for part in learned if kind_of(part) == "trained" for kind in kinds]
    return [*learned, *outer]


def merged(state: Mapping[str, Host], results: Sequence[Mapping[str, Host]], merge: Merge) -> Parts:
    """The next state, by Nesterov's method on the jobs' mean change of the trained weights.

    Each element depends on its own place alone, so the bits are the same however the parts are
    cut into shards.
    """
    new = {}
    with np.errstate(all="ignore"):  # the master names a NaN, by the loss or at the pass's end
        for part in results[0]:
            arrays = [result[part] for result in results]
            if kind_of(part) == "buffers":
                new[part] = _buffer_mean(arrays)
            elif kind_of(part) == "moments":
                new[part] = _weighted_mean(arrays, merge.shares)
            else:
                change, velocities = _weighted_mean(arrays, merge.shares), twin(part, "velocities")
                new[part] = starting_point(state, part, merge.ahead) + change
                if merge.carries_on:
                    new[velocities] = change + merge.momentum * state[velocities]
                else:
                    new[velocities] = np.zeros_like(change)
                if merge.rate != 1:
                    new[twin(part, "leads")] = (merge.rate - 1) * change
    return new


def _weighted_mean(arrays: Sequence[Host], shares: Sequence[float]) -> Host:
    """In the order given, so that equal results give equal bits. Whole numbers are not mixed."""
    if arrays[0].dtype.kind != "f" or len(arrays) == 1:
        return arrays[0]
    total: Host = arrays[0] * arrays[0].dtype.type(shares[0])
    for array, share in zip(arrays[1:], shares[1:], strict=True):
        total += array * array.dtype.type(share)
    return total


def _buffer_mean(arrays: Sequence[Host]) -> Host:
    """What no job has changed, such as a mask, must not drift by the mean's rounding."""
    agreed = np.ones(len(arrays[0]), bool)
    for array in arrays[1:]:
        agreed &= array == arrays[0]
    return np.where(agreed, arrays[0], _weighted_mean(arrays, [1 / len(arrays)] * len(arrays)))
