"""What the members are trained to lower, and how their outputs stand for the targets."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from mokosh import kernels as ops
from mokosh.engine import Array
from mokosh.engine.graph.array import Host, Shape
from mokosh.kernels.ops.losses import IGNORED
from mokosh.loaders import Normalizer, StandardNormalizer

from ...layers import MemberMean
from ...layers.tabular.members import is_member
from ...losses import MSE, CrossEntropy, Loss
from ...losses.base import Batch
from ...monitors import Metric, Moment
from ...monitors.metric import Sums

SKEWED, VERY_SKEWED = 1.0, 1.0  # a skewness; and a deviation of the logarithms
TEMPERATURES = 0.25, 16.0
TEMPERATURE_PRIOR = 0.3  # the deviation of its logarithm, before any row is seen

Penalty = Callable[[], Array | float]


class Objective(NamedTuple):
    """`training` scores each member, and `scoring` their joint answer, which `head` gives."""

    head: MemberMean
    training: Loss
    scoring: Loss


def for_labels(shape: Shape, classes: int, penalty: Penalty) -> Objective:
    """`shape` is that of one sample's labels."""
    head = MemberMean((*shape, classes))
    return Objective(head, _MembersCrossEntropy(penalty), CrossEntropy())


def tweedie_power(y: Host) -> float | None:
    """For targets that are never negative and have a long tail, how their variance grows with
    their mean: as this power of it. None for any others."""
    y = y.reshape(len(y), -1).astype(float)
    if y.min() < 0 or not y.std(0).all():
        return None
    if ((((y - y.mean(0)) / y.std(0)) ** 3).mean(0) < SKEWED).any():
        return None
    return 1.5 if np.log(y[y > 0]).std() > VERY_SKEWED else 1.0


def target_normalizer(power: float | None) -> Normalizer:
    """Targets with a long tail are only scaled, so that they keep their sign."""
    return StandardNormalizer() if power is None else _ByMean()


def for_quantities(
    y: Host, normalizer: Normalizer, power: float | None, penalty: Penalty, headroom: float
) -> Objective:
    """`y`, (samples, ...), has the training targets, and `normalizer` has been fitted to them.

    With a `power`, no answer is above `headroom` times the largest of them.
    """
    shape, scaled = y.shape[1:], normalizer.apply(y).reshape(len(y), -1)
    if power is not None:
        most = (np.log(scaled.max(0)) + math.log(headroom)).tolist()
        head = MemberMean(shape, logarithms=True, least=[-30.0] * len(most), most=most)
        return Objective(head, _MembersError(penalty, power), _Deviance(power))
    least = None
    if y.min() >= 0:  # a little above zero, which rounding would otherwise cross
        zero = normalizer.apply(np.zeros_like(y[:1])).reshape(-1)
        least = (zero + 1e-6 * np.abs(zero)).tolist()
    return Objective(MemberMean(shape, least=least), _MembersError(penalty, None), MSE())


class _ByMean(Normalizer):
    def learn(self, data: Host, rows: Host) -> None:
        mean = data[rows].mean(0, dtype=np.float64)
        self.scale = np.asarray(1 / np.where(mean > 0, mean, 1))


class _MembersCrossEntropy(CrossEntropy):
    """Each member's own, on the rows that are not of its fold."""

    def __init__(self, penalty: Penalty) -> None:
        super().__init__(name="MembersLoss")
        self._penalty = penalty

    def measure(self, outputs: Array, batch: Batch) -> Array:
        rows, members = batch["members"].shape[:2]
        logits = ops.reshape(batch["members"], (rows, members, -1, outputs.shape[-1]))
        left_out = is_member(batch["fold"], members)[:, :, None]
        labels = ops.where(left_out, IGNORED, ops.reshape(batch["y"], (rows, 1, -1)))
        return ops.add(ops.cross_entropy(logits, labels), self._penalty())


class _MembersError(Loss):
    """Each member's squared error or deviance, on the rows that are not of its fold."""

    def __init__(self, penalty: Penalty, power: float | None) -> None:
        super().__init__(name="MembersLoss")
        self._penalty, self._power = penalty, power

    def measure(self, outputs: Array, batch: Batch) -> Array:
        guesses = batch["members"]
        y = ops.reshape(batch["y"], (guesses.shape[0], 1, -1))
        each = (guesses - y) ** 2 if self._power is None else _deviance(guesses, y, self._power)
        left_out = is_member(batch["fold"], guesses.shape[1])[:, :, None]
        error = ops.mean(ops.where(left_out, 0, each))
        # As for a likelihood: the less noise there is, the less a column must do to stay.
        return ops.add(error, ops.stop_gradient(error) * self._penalty())


class _Deviance(Loss):
    """Tweedie's. Its minimum is at the mean, as the squared error's is."""

    def __init__(self, power: float) -> None:
        super().__init__(name="Deviance")
        self._power = power

    def measure(self, outputs: Array, batch: Batch) -> Array:
        return ops.mean(_deviance(ops.log(outputs), self.targets(outputs, batch), self._power))


def _deviance(logarithms: Array, y: Array, power: float) -> Array:
    """For a `power` of 1, which is Poisson's, or of 1.5."""
    y = ops.maximum(y, 0)  # a row that is only tested on may be below zero
    if power == 1:
        excess = y * (ops.log(ops.maximum(y, 1e-30)) - logarithms) - y + _exp(logarithms)
        return ops.multiply(2, excess)
    return ops.multiply(4, y * _exp(logarithms * -0.5) + _exp(logarithms * 0.5) - 2 * ops.sqrt(y))


def _exp(x: Array) -> Array:
    """It goes on in a straight line where one wild output would otherwise overflow."""
    bounded = ops.minimum(x, 20)
    return ops.multiply(ops.exp(bounded), 1 + (x - bounded))


class Calibration(Metric):
    """After each validation, gives the head the temperature that would have scored best there."""

    reads, writes, modes = ("output", "y"), ("temperature",), ("valid",)
    _factors = 2 ** np.linspace(-1, 1, 17)

    def __init__(self, head: MemberMean) -> None:
        super().__init__()
        self._sharpness: Callable[[], Array] = lambda: head.buffers["sharpness"]

    def sums(self, batch: Mapping[str, Array]) -> Sums:
        logits, y = batch["output"], batch["y"]
        logits = ops.reshape(logits, (logits.shape[0], -1, logits.shape[-1]))
        y = ops.reshape(y, (y.shape[0], -1, 1))
        logits = logits - ops.max(logits, axis=2, keepdims=True)
        is_true = ops.equal(y, Array(np.arange(logits.shape[2]), y.dtype))
        own = ops.sum(ops.where(is_true, logits, 0), axis=2, keepdims=True)
        factors = Array(self._factors, logits.dtype)
        totals = ops.sum(ops.exp(logits[..., None] * factors), axis=2)
        return {"losses": ops.sum(ops.log(totals) - own * factors, axis=(0, 1))}

    def figures(self, sums: Mapping[str, Host]) -> Mapping[str, float]:
        tried = 1 / (self._factors * float(self._sharpness().map_read()[0]))
        costs = sums["losses"] + (np.log(tried) / TEMPERATURE_PRIOR) ** 2 / 2
        return {"temperature": float(np.clip(tried[np.argmin(costs)], *TEMPERATURES))}

    def after_epoch(self, now: Moment) -> None:
        self._sharpness().map_invalidate()[...] = 1 / now["temperature"]
