"""Learning-rate schedules. Any function with the arguments of `Constant.__call__` is one."""

import math
from collections.abc import Callable

from mokosh.engine.errors import number

Schedule = Callable[[int, int, int], float]


class Constant:
    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        """The factor on the solver's `lr` at `step`, which counts from 0."""
        return 1.0


class Step:
    """Multiplies the rate by `factor` after every `every` epochs."""

    def __init__(self, every: float, factor: float = 0.1) -> None:
        self.every, self.factor = number("every", every, 1e-9), number("factor", factor)

    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        return self.factor ** int(step // (self.every * steps_per_epoch))


class Cosine:
    """Falls along half a cosine, a little at each step, to `final` times the rate at the end."""

    def __init__(self, final: float = 0.0) -> None:
        self.final = number("final", final)

    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        wave = (1 + math.cos(math.pi * min(step / max(total_steps, 1), 1))) / 2
        return self.final + (1 - self.final) * wave


class WarmUp:
    """Rises in a straight line for `epochs`, which may be a fraction; `then` has the rest."""

    def __init__(self, epochs: float = 1.0, then: Schedule | None = None) -> None:
        self.epochs, self.then = number("epochs", epochs), then or Constant()

    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        rise = round(self.epochs * steps_per_epoch)
        if step < rise:
            return (step + 1) / rise
        return self.then(step - rise, steps_per_epoch, total_steps - rise)
