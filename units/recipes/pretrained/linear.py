"""Logistic and ridge regression, solved exactly, with the penalty chosen by cross-validation."""

import math
from collections import deque
from collections.abc import Callable

import numpy as np

from mokosh.engine.graph.array import Host
from mokosh.loaders.datasets.splits import deal_folds

# Of half the squared weights, against the sum of the losses, for features of length 1.
PENALTIES = 10.0 ** np.arange(1, -4.1, -0.5)
FOLDS, ONE_FOLD_FROM = 5, 10_000  # samples
MOST_ITERATIONS, MEMORY, TOLERANCE = 200, 10, 1e-6


def best_penalty(x: Host, y: Host, classes: int | None) -> float:
    """That with the least loss on held-out folds. The search ends once the loss has turned up.

    Args:
        x: (samples, features).
        y: (samples,) of class numbers; or with no `classes`, (samples, targets).
    """
    folds = deal_folds(np.arange(len(x)), FOLDS, 0, y)
    if classes is not None:
        folds[np.bincount(y)[y] == 1] = -1  # a class's only sample is never held out
    held = [folds == fold for fold in range(FOLDS if len(x) < ONE_FOLD_FROM else 1)]
    fits = [(LinearModel(x[~h], y[~h], classes), x[h], y[h]) for h in held if 0 < h.sum() < len(x)]
    if not fits:
        return float(np.median(PENALTIES))
    losses: list[float] = []
    for penalty in PENALTIES:
        total = 0.0
        for linear, own_x, own_y in fits:
            weights, bias = linear.fit(penalty)
            total += _loss(own_x @ weights + bias, own_y, classes)[0]
        losses.append(total)
        if len(losses) - np.argmin(losses) > 2:
            break
    return float(PENALTIES[np.argmin(losses)])


class LinearModel:
    """A linear model of given samples. The arguments are those of `best_penalty`.

    It works along the features' principal axes, where the problem is nearly round, and where few
    samples have few dimensions. Each `fit` starts from the last one's solution.
    """

    def __init__(self, x: Host, y: Host, classes: int | None) -> None:
        self._y, self._classes, self._mean = y, classes, x.mean(0, float)
        centred = x - self._mean
        length = math.sqrt(np.einsum("ij,ij->", centred, centred) / len(x)) or 1.0
        centred /= length
        is_wide = len(x) < x.shape[1]
        squares, axes = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
        squares, axes = squares[squares > 1e-8], axes[:, squares > 1e-8]
        if is_wide:
            axes = centred.T @ axes / np.sqrt(squares)
        self._axes, self._squares = axes / length, np.append(squares, len(x))[:, None]
        self._x = np.column_stack([centred @ axes, np.ones(len(x))])
        self._solution = np.zeros((len(self._squares), classes or y.shape[1]))

    def fit(self, penalty: float) -> tuple[Host, Host]:
        """The weights, (features, outputs), and the bias, (outputs,)."""
        penalties = np.full(self._squares.shape, penalty)
        penalties[-1] = 1e-3  # the bias is all but free; that of an absent class must stay finite
        if self._classes is None:
            self._solution = self._x.T @ self._y / (self._squares + penalties)
        else:
            scale = (self._squares * 0.1 / self._classes + penalties) ** -0.5

            def objective(scaled: Host) -> tuple[float, Host]:
                weights = scaled * scale
                loss, errors = _loss(self._x @ weights, self._y, self._classes)
                pull = penalties * weights
                return loss + np.vdot(pull, weights) / 2, (self._x.T @ errors + pull) * scale

            self._solution = _minimized(objective, self._solution / scale) * scale
        weights = self._axes @ self._solution[:-1]
        return weights, self._solution[-1] - self._mean @ weights


def _loss(outputs: Host, y: Host, classes: int | None) -> tuple[float, Host]:
    """The sum of the cross-entropies or of half the squared errors, and its gradient."""
    if classes is None:
        return float(((outputs - y) ** 2).sum() / 2), outputs - y
    outputs, own = outputs - outputs.max(1, keepdims=True), (np.arange(len(y)), y)
    errors = np.exp(outputs)
    totals = errors.sum(1, keepdims=True)
    errors /= totals
    errors[own] -= 1
    return float(np.log(totals).sum() - outputs[own].sum()), errors


def _minimized(objective: Callable[[Host], tuple[float, Host]], x: Host) -> Host:
    """L-BFGS, for a convex `objective` that gives its value and its gradient."""
    value, gradient = objective(x)
    past: deque[tuple[Host, Host, float]] = deque(maxlen=MEMORY)
    for _ in range(MOST_ITERATIONS):
        step, shares = -gradient, []
        for moved, turned, curvature in reversed(past):
            shares.append(np.vdot(moved, step) / curvature)
            step = step - shares[-1] * turned
        if past:
            step = step * past[-1][2] / np.vdot(past[-1][1], past[-1][1])
        for (moved, turned, curvature), share in zip(past, reversed(shares), strict=True):
            step = step + (share - np.vdot(turned, step) / curvature) * moved
        while -(slope := float(np.vdot(gradient, step))) > TOLERANCE * max(value, 1e-3):
            new_value, new_gradient = objective(x + step)
            if new_value <= value + 1e-4 * slope:
                break
            step = step / 2
        else:
            return x
        if (curvature := float(np.vdot(step, new_gradient - gradient))) > 0:
            past.append((step, new_gradient - gradient, curvature))
        x, value, gradient = x + step, new_value, new_gradient
    return x
