"""Solver units: they emit the backward pass and the update. The arithmetic is PyTorch's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mokosh import kernels as ops
from mokosh.engine import Array, InputError, OpUnit, WorkflowError, gradients
from mokosh.engine.array import Host
from mokosh.engine.errors import number
from mokosh.kernels.calculus import update
from mokosh.kernels.expr import Expr, Term, apply, load

from .layers import Layer
from .schedules import Constant, Schedule

TABLE_STEPS = 1024  # Python works out the rates for this many steps at a time


class Solver(OpUnit):
    """Trains the parameters of `layers` to lower `loss`. A subclass gives `rule`.

    The rates of the coming steps lie in a table on the device, so any Python function can be
    the schedule without interrupting a replay. A new `lr` takes effect at the next step.
    """

    state_names = ("lr", "moments")
    moment_names: tuple[str, ...] = ()
    layers: Sequence[Layer]

    def __init__(self, lr: float, schedule: Schedule | None, name: str | None) -> None:
        super().__init__(name=name)
        if schedule is not None and (isinstance(schedule, type) or not callable(schedule)):
            raise InputError(f"schedule must be a schedule such as Cosine(), not {schedule!r}.")
        self.lr, self.schedule = lr, schedule or Constant()
        self.demand("loss", "layers")
        if schedule is None:
            self.steps_per_epoch = self.total_steps = 1
        else:
            self.demand("steps_per_epoch", "total_steps")

    @property
    def lr(self) -> float:
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr, self.wake_at = number("lr", value), self.step

    def coefficients(self, rates: Host, steps: Host) -> list[Host]:
        """The numbers that `rule` needs and that change from step to step."""
        return [rates]

    def rule(
        self, weight: Expr, gradient: Expr, moments: Sequence[Expr], coefficients: Sequence[Array]
    ) -> Sequence[Term]:
        """The new weight, then each new moment."""
        raise NotImplementedError

    def initialize(self) -> None:
        self._parameters = {
            f"{layer.name}.{key}": array
            for layer in self.layers
            for key, array in layer.parameters.items()
        }
        if not self._parameters:
            raise WorkflowError(f"{self.name} has nothing to train: no layer has parameters.")
        self.moments = {
            f"{path}.{kind}": Array.zeros(array.shape, array.dtype)
            for path, array in self._parameters.items()
            for kind in self.moment_names
        }
        count = len(self.coefficients(np.ones(1), np.ones(1)))
        self._tables = [Array.zeros(TABLE_STEPS, self.loss.dtype) for _ in range(count)]
        self._cursor = Array.zeros(1, np.int32)

    def emit(self) -> None:
        coefficients = [ops.take(table, self._cursor) for table in self._tables]
        self._cursor += 1
        found = gradients(self.loss, list(self._parameters.values()))
        for (path, weight), gradient in zip(self._parameters.items(), found, strict=True):
            moments = [self.moments[f"{path}.{kind}"] for kind in self.moment_names]
            scalars = [ops.reshape(coefficient, ()) for coefficient in coefficients]
            values = self.rule(load(weight), load(gradient), list(map(load, moments)), scalars)
            update(*zip([weight, *moments], values, strict=True))

    def wake(self) -> None:
        steps = range(self.step, self.step + TABLE_STEPS)
        per_epoch, total = self.steps_per_epoch, self.total_steps
        # A schedule is never asked about steps past the end of the run.
        last = total - 1 if self.step < total > 1 else steps[-1]
        factors = [self.schedule(min(step, last), per_epoch, total) for step in steps]
        columns = self.coefficients(self._lr * np.array(factors), np.array(steps))
        for table, values in zip(self._tables, columns, strict=True):
            table.mem = values
        self._cursor.mem, self.wake_at = 0, min(last, steps[-1]) + 1

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self.wake_at = self.step  # the tables are scratch


class SGD(Solver):
    """Stochastic gradient descent. `weight_decay` times the weight is added to the gradient."""

    def __init__(
        self,
        lr: float = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        schedule: Schedule | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(lr, schedule, name)
        self.momentum, self.nesterov = number("momentum", momentum, below=1), nesterov
        self.weight_decay = number("weight_decay", weight_decay)
        self.moment_names = ("velocity",) if self.momentum else ()
        if nesterov and not self.momentum:
            raise InputError("nesterov=True needs a momentum above 0, such as 0.9.")

    def rule(
        self, weight: Expr, gradient: Expr, moments: Sequence[Expr], coefficients: Sequence[Array]
    ) -> Sequence[Term]:
        (rate,) = coefficients
        if self.weight_decay:
            gradient = gradient + weight * self.weight_decay
        if not moments:
            return [weight - gradient * rate]
        velocity = moments[0] * self.momentum + gradient
        direction = gradient + velocity * self.momentum if self.nesterov else velocity
        return [weight - direction * rate, velocity]


class AdamW(Solver):
    """Adam, with weight decay applied to the weights themselves."""

    moment_names = ("mean", "square")

    def __init__(
        self,
        lr: float = 0.001,
        betas: Sequence[float] = (0.9, 0.999),
        *,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        schedule: Schedule | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(lr, schedule, name)
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise InputError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}.")
        self.betas = [number("each of betas", beta, below=1) for beta in betas]
        self.epsilon = number("epsilon", epsilon, 1e-30)
        self.weight_decay = number("weight_decay", weight_decay)

    def coefficients(self, rates: Host, steps: Host) -> list[Host]:
        first, second = (1 - beta ** (steps + 1.0) for beta in self.betas)
        return [1 - rates * self.weight_decay, rates / first, second**-0.5]

    def rule(
        self, weight: Expr, gradient: Expr, moments: Sequence[Expr], coefficients: Sequence[Array]
    ) -> Sequence[Term]:
        (shrink, rate, unbias), (first, second) = coefficients, self.betas
        mean = moments[0] * first + gradient * (1 - first)
        square = moments[1] * second + gradient * gradient * (1 - second)
        spread = apply("sqrt", square) * unbias + self.epsilon
        return [weight * shrink - mean * rate / spread, mean, square]
