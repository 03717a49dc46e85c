"""How a Trainer's steps are shared among slaves, and how what they learn is merged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..solvers.base import Solver
from ..solvers.muon import Muon
from ..solvers.rules import SGD, Adam, RMSprop

MOST_MOMENTUM = 0.85  # more would need hundreds of rounds to settle
MOST_LR_FACTOR = 2.0


@dataclass(frozen=True)
class Sharing:
    """The options of an executor that make a Trainer's passes distributed.

    Where one is None, it is chosen by time, or by the number of slaves.

    Attributes:
        deterministic: Cut each round into `shards` equal jobs, whoever is there to do them.
        sync_steps: The training steps in a job.
        outer_lr: The rate of Nesterov's method on the rounds' changes;
            `outer_momentum` is its momentum.
        inner_lr_factor: On the solvers' rates within a job.
    """

    deterministic: bool = False
    shards: int = 4
    sync_steps: int | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None
    inner_lr_factor: float | None = None


def lr_factor(sharing: Sharing, jobs: int) -> float:
    """The mean of several deltas is less noisy than one, so each can afford a higher rate. The
    rate at which a job diverges stays where it was, hence the small power."""
    return sharing.inner_lr_factor or min(MOST_LR_FACTOR, jobs**0.25)


def kept_momentum(solvers: Sequence[Solver], steps: float) -> float:
    """The largest share of a solver's own momentum that outlasts a job of so many steps."""
    each = [0.0]
    for solver in solvers:
        if isinstance(solver, SGD | RMSprop | Muon):
            each.append(solver.momentum)
        elif isinstance(solver, Adam):
            each.append(solver.betas[0])
    return math.pow(max(each), steps)


def outer_settings(sharing: Sharing, shares: Sequence[float], kept: float) -> tuple[float, float]:
    """The rate and the momentum.

    The mean of n slaves' deltas goes an n-th as far as one process would on their samples. A
    momentum of 1 - 1/n makes that good wherever the rounds agree, and is none for one slave.

    The share `kept` of the solvers' own momentum carries on into the next round too. The two
    together overshoot, so short jobs get less.
    """
    momentum = min(MOST_MOMENTUM * (1 - kept), 1 - sum(share**2 for share in shares))
    return (
        1.0 if sharing.outer_lr is None else sharing.outer_lr,
        momentum if sharing.outer_momentum is None else sharing.outer_momentum,
    )
