"""Sums over a pass, kept on the device until someone looks."""

import math

import numpy as np

from mokosh import kernels as ops
from mokosh.engine import Array, OpUnit
from mokosh.loaders import Normalizer

from .losses import Loss


class Metrics(OpUnit):
    """Adds up the batches' losses and hits, each batch weighing by its size.

    It demands `value` (the batch's loss), `outputs`, `batch`, `rows` and `target_normalizer`.
    """

    state_names = ("sums", "first_bad")

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self._loss = loss
        self.sums: dict[str, Array] = {}
        self._excess: dict[str, Array] = {}
        self.first_bad = Array(0, np.int64)  # the first step, from 1, whose loss was not finite
        self.demand("value", "outputs", "batch", "rows", "target_normalizer")

    def emit(self) -> None:
        mass = self._loss.mass(self.batch)
        mass = self.rows if mass is None else mass
        self._wide = np.float64 if self.device.has_float64 else np.float32
        for name, amount in (("steps", 1), ("samples", self.rows)):
            self.sums[name] = Array(0, np.int64)
            self.sums[name] += amount
        self._add("mass", mass)
        self._add("loss", ops.cast(self.value, self._wide) * mass)
        settled = ops.maximum(ops.abs(self.value) < math.inf, self.first_bad > 0)
        ops.assign(self.first_bad, ops.where(settled, self.first_bad, self.sums["steps"]))

        outputs, loss = self.outputs, self._loss
        if loss.classes is not None and outputs.shape[1:] != (1,):
            self._add("accuracy", ops.sum(ops.equal(ops.argmax(outputs), self.batch["y"])))
        elif loss.activation == "sigmoid":
            hits = ops.equal(outputs > 0, loss.targets(outputs, self.batch) > 0.5)
            self._add(
                "accuracy", ops.cast(ops.sum(hits), self._wide) / (hits.size // hits.shape[0])
            )
        elif loss.classes is None and "y" in self.batch and outputs.size == self.batch["y"].size:
            error = ops.reshape(outputs, self.batch["y"].shape) - self.batch["y"]
            raw = _in_original_units(error, self.target_normalizer)
            self._add("rmse", ops.cast(ops.mean(raw**2), self._wide) * self.rows)

    def _add(self, name: str, amount: Array) -> None:
        total = self.sums[name] = Array(0, self._wide)
        if self._wide is np.float64:
            total += amount
            return
        # Kahan's sum: what rounding adds or drops at one step is made good at the next.
        excess = self._excess[name] = Array(0, self._wide)
        term = ops.cast(amount, self._wide) - excess
        new = total + term
        ops.assign(excess, new - total - term)
        ops.assign(total, new)

    def collect(self) -> dict[str, float]:
        """The figures of the pass that has just ended. The sums start again from zero."""
        sums = {name: float(total.mem) for name, total in self.sums.items()}
        for total in (*self.sums.values(), *self._excess.values(), self.first_bad):
            total.map_invalidate()[...] = 0
        figures = {"samples": int(sums["samples"]), "loss": sums["loss"] / (sums["mass"] or 1)}
        if "accuracy" in sums:
            figures["accuracy"] = sums["accuracy"] / sums["samples"]
        if "rmse" in sums:
            figures["rmse"] = math.sqrt(sums["rmse"] / sums["samples"])
        return figures


def _in_original_units(error: Array, normalizer: Normalizer) -> Array:
    if normalizer.matrix is not None:
        flat = ops.reshape(error, (error.shape[0], -1))
        error = ops.reshape(
            flat @ Array(np.linalg.inv(normalizer.matrix), error.dtype), error.shape
        )
    return error / Array(normalizer.scale, error.dtype)
