"""The Trainer: a workflow of a loader, layers, a loss and a solver."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mokosh.engine import Flag, InputError, MokoshError, Unit, Workflow
from mokosh.engine.array import Host
from mokosh.engine.errors import whole_number
from mokosh.engine.runs import MODEL
from mokosh.engine.storage import State, require_finite, under
from mokosh.loaders import FullBatchLoader, Normalizer
from mokosh.loaders.pipeline.stored import describe_pipeline

from .evaluation import Evaluation
from .layers import Layer
from .losses import DefaultLoss, Loss
from .metrics import Metrics
from .model import Model, describe_layers, save_model
from .solvers import SGD, Solver


class Call(Unit):
    """Runs a function, to its end."""

    interruptible = False

    def __init__(self, function: Callable[[], None], name: str) -> None:
        super().__init__(name=name)
        self._function = function

    def run(self) -> None:
        self._function()


class Trainer(Workflow):
    """Trains a chain of layers, validates after each epoch, keeps the best model and tests it.

    Args:
        loss: By default CrossEntropy for labels, and MSE for targets.
        solver: By default SGD(0.01, momentum=0.9).

    Attributes:
        history: For each finished epoch, its figures under "train" and "valid".
        metrics: The last unit of a training step. `insert` a unit of your own after it.
    """

    state_names = ("history", "complete", "best_epoch", "test_figures", "seconds", "finished")

    def __init__(
        self,
        loader: FullBatchLoader,
        layers: Sequence[Layer],
        *,
        loss: Loss | None = None,
        solver: Solver | None = None,
        epochs: int = 10,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.loader, self.layers, self.epochs = loader, list(layers), whole_number("epochs", epochs)
        self.solver = SGD(0.01, momentum=0.9) if solver is None else solver
        self.loss = DefaultLoss() if loss is None else loss
        self._check_parts()
        self.history: list[dict[str, dict[str, float]]] = []
        self.complete = Flag()
        self.best_epoch = 0
        self.test_figures: dict[str, float] | None = None
        self.seconds = 0.0  # of this epoch's training, up to `_resumed`
        self._resumed = 0.0
        self._best: dict[str, Host] = {}
        self._link()

    def _check_parts(self) -> None:
        parts = [(self.loader, FullBatchLoader), (self.loss, Loss), (self.solver, Solver)]
        for part, kind in [*parts, *((layer, Layer) for layer in self.layers)]:
            if not isinstance(part, kind):
                hint = f" Call it: {part.__name__}()." if isinstance(part, type) else ""
                raise InputError(f"the Trainer needs a {kind.__name__}, not {part!r}.{hint}")
        if not self.layers:
            raise InputError("the Trainer needs at least one layer.")
        if len(set(self.layers)) < len(self.layers):
            raise InputError("the same layer object is in the list twice. Make one for each place.")

    def _link(self) -> None:
        loader, loss, solver = self.loader, self.loss, self.solver
        source: tuple[Unit, str] = (loader, "x")
        for layer in self.layers:
            layer.link_attrs(source[0], ("input", source[1])).link_attrs(loader, "keys")
            source = (layer, "output")
        loss.link_attrs(self.layers[-1], ("input", "output")).link_attrs(loader, "batch")
        solver.layers = self.layers
        solver.link_attrs(loss, ("loss", "value"))
        solver.link_attrs(loader, "steps_per_epoch").link_attrs(self, "total_steps")
        self.metrics = Metrics(loss).link_attrs(loss, "value", ("outputs", "input"))
        self.metrics.link_attrs(loader, "batch", "rows", "target_normalizer")

        self._valid = Evaluation(loader, "valid", self.layers, loss)
        self._test = Evaluation(loader, "test", self.layers, loss)
        epoch_end = [Call(self._end_training, "epoch"), self._valid, Call(self._decide, "decision")]
        for unit in epoch_end:
            unit.gate_skip = ~loader.epoch_ended
        step = [loader, *self.layers, loss, solver, self.metrics]
        trained = self.loop(*step, *epoch_end, until=self.complete)
        best, score = Call(self._swap_best, "best"), Call(self._score, "score")
        self.chain(trained, best, self._test, score, self.end)

    def initialize(self) -> None:
        loader = self.loader
        loader.load(self.seed)
        if isinstance(self.loss, DefaultLoss) and "y" not in loader.shapes:
            raise InputError(
                "the data has no labels or targets. Give it some; or, to train an autoencoder "
                "that reproduces its input, pass loss=MSE()."
            )
        self.loss.classes = loader.classes
        if loader.classes is not None and len(loader.classes) < 2:
            raise InputError(f"every sample has the label {loader.classes[0]!r}: nothing to learn.")
        if self.loss.activation == "sigmoid" and self._target_normalizer().offset.any():
            raise InputError(f"{self.loss.name} needs targets in [0, 1], with no normalizer.")
        sizes = ", ".join(f"{len(x):,} {split}" for split, x in loader.splits.items() if len(x))
        kind = f"{len(loader.classes)} classes" if loader.classes else "regression"
        self.log.info("data: %s; shape %s; %s", sizes, loader.shapes["x"], kind)

    def run(self, **options: Any) -> dict[str, Any]:
        if options or self._scheduler is None:
            self.prepare(**options)
        if self.finished and self.workflow is None:
            return self.results()
        self._resumed = time.perf_counter()
        try:
            return super().run()
        finally:
            self.seconds += time.perf_counter() - self._resumed

    @property
    def total_steps(self) -> int:
        return self.epochs * self.loader.steps_per_epoch

    def progress(self) -> tuple[int, int]:
        return self.loader.step, self.total_steps

    def weights(self) -> dict[str, Host]:
        """A copy of every layer's parameters and buffers as they are now, by "layer/name"."""
        return {
            f"{layer.name}/{key}": array.map_read().copy()
            for layer in self.layers
            for key, array in layer.weights().items()
        }

    def model(self) -> Model:
        """The best model on validation so far, or with no validation the last epoch's."""
        if not self._best:
            raise MokoshError("there is no model before the first epoch has ended. Call run().")
        layers = [type(layer) for layer in self.layers]
        return Model(self._model_state(), layers, self.device, pipeline=self.loader.pipeline)

    def results(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for values in self.weights().values():
            digest.update(values.astype(values.dtype.newbyteorder("<")).tobytes())
        results = super().results() | {"weights_sha256": digest.hexdigest(), "epochs": self.history}
        results["best_epoch"] = self.best_epoch
        return results | ({"test": self.test_figures} if self.test_figures else {})

    def state(self) -> State:
        return super().state() | {f"best:{k}": v.copy() for k, v in self._best.items()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self._best = {key: np.array(values) for key, values in under(state, "best:").items()}

    def _end_training(self) -> None:
        figures = self._collect(self.metrics, "training")  # waits for the device
        seconds = self.seconds + time.perf_counter() - self._resumed
        require_finite(self.weights(), f"go on after epoch {len(self.history) + 1}")
        self._figures = {"train": {**figures, "seconds": seconds}}
        self.seconds, self._resumed = 0.0, time.perf_counter()

    def _decide(self) -> None:
        figures = self._figures
        if self._valid.metrics is not None:
            figures["valid"] = self._collect(self._valid.metrics, "validation")
            figures["valid"]["seconds"] = time.perf_counter() - self._resumed
        self.history.append(figures)
        epoch = len(self.history)
        if "valid" not in figures or epoch == 1 or self._rank(epoch) > self._rank(self.best_epoch):
            self.best_epoch, self._best = epoch, self.weights()
        if (folder := self.root.folder) is not None:
            place = "" if self.workflow is None else self.path  # nested Trainers share a run
            if self.best_epoch == epoch:
                save_model(folder.path / place / MODEL, self._model_state())
            folder.add_metrics({"epoch": epoch, **figures} | ({"trainer": place} if place else {}))
        shown = "   ".join(f"{split}: {_line(values)}" for split, values in figures.items())
        self.log.info(
            "epoch %d/%d   %s   %.2f s", epoch, self.epochs, shown, figures["train"]["seconds"]
        )
        self.complete.set(epoch >= self.epochs)
        self.publish("epoch", epoch=epoch, **figures)
        self.seconds, self._resumed = 0.0, time.perf_counter()

    def _rank(self, epoch: int) -> tuple[float, float]:
        valid = self.history[epoch - 1]["valid"]
        return valid.get("accuracy", 0), -valid["loss"]

    def _collect(self, metrics: Metrics, activity: str) -> dict[str, float]:
        if step := int(metrics.first_bad.mem):
            epoch = min(len(self.history) + 1, self.epochs)
            kept = f" The model of epoch {self.best_epoch} is kept." if self._best else ""
            raise MokoshError(
                f"the {activity} loss became NaN or infinite at step {step} of epoch {epoch}. "
                f"Try a lower learning rate.{kept}"
            )
        return metrics.collect()

    def _swap_best(self) -> None:
        self._last = self.weights()
        self._assign(self._best)

    def _score(self) -> None:
        self._assign(self._last)
        self._last = {}
        if self._test.metrics is not None:
            self.test_figures = self._collect(self._test.metrics, "test")
            self.log.info("test (model of epoch %d): %s", self.best_epoch, _line(self.test_figures))

    def _assign(self, weights: Mapping[str, Host]) -> None:
        for layer in self.layers:
            for key, array in layer.weights().items():
                array.map_invalidate()[...] = weights[f"{layer.name}/{key}"]

    def _target_normalizer(self) -> Normalizer:
        """Data without "y" is its own target."""
        return (
            self.loader.target_normalizer if "y" in self.loader.shapes else self.loader.normalizer
        )

    def _model_state(self) -> State:
        loader = self.loader
        return {
            "layers": describe_layers(self.layers),
            "input_shape": loader.shapes["x"],
            "target_shape": loader.batch.get("y", loader.x).shape[1:],
            "dtype": loader.dtype.name,
            "classes": loader.classes,
            "activation": self.loss.activation,
            "epoch": self.best_epoch,
            "reading": loader.reading,
            "pipeline": describe_pipeline(loader.pipeline),
            **{f"weights/{key}": values for key, values in self._best.items()},
            **{f"normalizer/{k}": v for k, v in loader.normalizer.state().items()},
            **{f"target_normalizer/{k}": v for k, v in self._target_normalizer().state().items()},
        }


def _line(figures: Mapping[str, float]) -> str:
    formats = {"loss": ".4g", "accuracy": ".2%", "rmse": ".4g"}
    return ", ".join(f"{k} {figures[k]:{spec}}" for k, spec in formats.items() if k in figures)
