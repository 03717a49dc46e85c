"""A trained network with all that it needs to predict, and its file."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mokosh.engine import Array, Device, Graph, InputError, Plan, open_device
from mokosh.engine.array import Host
from mokosh.engine.ladder import Ladder
from mokosh.engine.runs import MODEL
from mokosh.engine.storage import load_state, save_state, under
from mokosh.loaders import Normalizer, Pipeline, ReadOptions
from mokosh.loaders.columns import numeric
from mokosh.loaders.inputs import read_inputs
from mokosh.loaders.pipeline.stored import restore_pipeline

from . import layers as built_in
from .layers import Layer

FORMAT_VERSION = 2  # version 1 has no "reading" and no "pipeline"
BATCH_SIZES = (1, 16, 128)  # a plan is compiled for each, when first needed


def describe_layers(layers: Sequence[Layer]) -> list[dict[str, Any]]:
    def kind(cls: type[Layer]) -> str:
        is_ours = getattr(built_in, cls.__name__, None) is cls
        return cls.__name__ if is_ours else f"custom:{cls.__name__}"

    return [{"type": kind(type(x)), "name": x.name, "arguments": x.arguments()} for x in layers]


class Model:
    """Layers, weights, normalizers and class names. Get one from `Model.load` or `Trainer.model`.

    Attributes:
        classes: The labels, in the order of the probabilities; None for regression.
        input_shape: The shape of one sample, after the pipeline.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        custom_layers: Sequence[type[Layer]] = (),
        device: Device | None = None,
        *,
        fallback: bool = True,
        pipeline: Pipeline | None = None,
    ) -> None:
        self._state, self._device, self._fallback = dict(state), device, fallback
        self.classes: list[Any] | None = state["classes"]
        self.input_shape = tuple(state["input_shape"])
        self._pipeline = pipeline or restore_pipeline(state.get("pipeline", ()))
        self._dtype = np.dtype(state["dtype"])
        self._normalizer = Normalizer.from_state(under(state, "normalizer/"))
        self._target_normalizer = Normalizer.from_state(under(state, "target_normalizer/"))
        known = {name: getattr(built_in, name) for name in built_in.__all__}
        known |= {f"custom:{cls.__name__}": cls for cls in custom_layers}
        self._layers: dict[str, Layer] = {}
        self._ladder: Ladder | None = None
        self._plans: dict[int, tuple[Array, Plan, Array]] = {}
        for layer in state["layers"]:
            if layer["type"] not in known:
                name = layer["type"].removeprefix("custom:")
                raise InputError(
                    f"the model has a layer of its author's own, {name}. Load it from Python: "
                    f"Model.load(path, custom_layers=[{name}])."
                )
            self._layers[layer["name"]] = known[layer["type"]](**layer["arguments"])
        self._build()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        custom_layers: Sequence[type[Layer]] = (),
        device: Device | None = None,
        fallback: bool = True,
        pipeline: Pipeline | None = None,
    ) -> Model:
        """Read a run's folder, or a model file. No code is ever imported on a file's word.

        A model that does not fit on its GPU moves to the NumpyDevice, unless `fallback` is False.
        `pipeline` is needed only if the training one had functions or ops of your own.
        """
        file = Path(path) / MODEL if Path(path).is_dir() else Path(path)
        if not file.is_file():
            raise InputError(
                f"there is no model at {file}. Give the folder of a run that finished an epoch."
            )
        state = load_state(file, "model", FORMAT_VERSION)
        try:
            return cls(state, custom_layers, device, fallback=fallback, pipeline=pipeline)
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{file} is damaged: {error!r}.") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        save_model(Path(path), self._state)

    def outputs(self, x: ArrayLike) -> Host:
        """The last layer's outputs. Samples are given as the training data was, not normalised."""
        return self._outputs(self.conform(x))

    def outputs_for_file(
        self, path: str | os.PathLike[str], **options: Any
    ) -> Iterator[tuple[Host, Sequence[str] | None]]:
        """`outputs` for a file or a folder like the training data, a part at a time.

        With each part come the names of its image files, or None. The options are those of
        `ReadOptions`.
        """
        done, reading = 0, self._state.get("reading")
        for x, names in read_inputs(Path(path), reading, self.input_shape, ReadOptions(**options)):
            try:
                samples = self.conform(x, first=done)
            except InputError as error:
                raise InputError(f"{path}: {error}") from error
            done += len(samples)
            yield self._outputs(samples), names

    def _outputs(self, samples: Host) -> Host:
        size = next((size for size in BATCH_SIZES if size >= len(samples)), BATCH_SIZES[-1])
        inputs, plan, outputs = self._plan(size)
        results = np.empty((len(samples), *outputs.shape[1:]), outputs.dtype)
        for start in range(0, len(samples), size):
            batch = samples[start : start + size]
            inputs.map_write()[: len(batch)] = batch.reshape(-1, *self.input_shape)
            plan.run()
            results[start : start + size] = outputs.map_read()[: len(batch)]
        return results

    def predict(self, x: ArrayLike) -> Host:
        """One label for each sample, or its targets in their original units."""
        return self.interpret(self.outputs(x))[0]

    def probabilities(self, x: ArrayLike) -> Host:
        """(samples, classes), in the order of `classes`."""
        probabilities = self.interpret(self.outputs(x))[1]
        if probabilities is None:
            raise InputError("this model has no classes, and so no probabilities. Use predict().")
        return probabilities

    def interpret(self, outputs: Host) -> tuple[Host, Host | None]:
        """The predictions that `outputs` stand for, and the probabilities of any classes."""
        activation = self._state["activation"]
        if activation == "sigmoid":
            outputs = np.exp(-np.logaddexp(0, -outputs))
        elif activation == "softmax":
            outputs = np.exp(outputs - outputs.max(1, keepdims=True))
            outputs /= outputs.sum(1, keepdims=True)
        if self.classes is None:
            shape = tuple(self._state["target_shape"])
            if math.prod(shape) != math.prod(outputs.shape[1:]):
                return outputs, None
            values = self._target_normalizer.invert(outputs.reshape(-1, *shape)).astype(self._dtype)
            return values[:, 0] if shape == (1,) else values, None
        if outputs.shape[1] < len(self.classes):
            outputs = np.hstack([1 - outputs, outputs])
        labels = np.fromiter(self.classes, object)
        if len({type(label) for label in self.classes}) == 1 and np.isscalar(self.classes[0]):
            labels = np.array(self.classes)
        return labels[outputs.argmax(1)], outputs

    def conform(self, x: Any, *, first: int = 0) -> Host:
        """`x` as rows of samples, through any pipeline. `first` numbers them, in an error.

        With no pipeline, it may be flat rows, one bare sample, or lack axes of 1.
        """
        if any(op.key == "x" and "infer" in op.modes for op in self._pipeline.ops):
            x = self._pipeline.inputs(x) if len(x) else np.empty((0, *self.input_shape))
        samples, wanted = np.asarray(x), [n for n in self.input_shape if n != 1]

        def fits(shape: Sequence[int]) -> bool:
            given = [n for n in shape if n != 1]
            return given == wanted or (
                math.prod(given) == math.prod(wanted) and 1 in (len(given), len(wanted))
            )

        if not (samples.ndim and fits(samples.shape[1:])):
            if not fits(samples.shape):
                raise InputError(
                    f"the model takes samples of shape {self.input_shape}, and the input has "
                    f"shape {samples.shape}. Put the samples along the first axis, channels last."
                )
            samples = samples[None]
        return numeric("the input", samples, self._dtype, first + np.arange(len(samples)))

    def _build(self) -> None:
        """Walk one sample through the layers, so that each can be given its weights."""
        with Graph():
            x = Array.zeros((1, *self.input_shape), self._dtype)
            for name, layer in self._layers.items():
                layer.build(x, np.random.default_rng(0))
                for key, array in layer.weights().items():
                    array.mem = self._state[f"weights/{name}/{key}"].reshape(array.shape)
                x = layer.forward(x, training=False)
        if self.classes is not None and (x.size, len(self.classes)) not in [(1, 2), (x.size,) * 2]:
            raise InputError(f"the model has {x.size} outputs for {len(self.classes)} classes.")

    def _plan(self, size: int) -> tuple[Array, Plan, Array]:
        if size not in self._plans:
            self._ladder = self._ladder or Ladder(
                self._device or open_device(), allowed=self._fallback
            )
            inputs = Array.zeros((size, *self.input_shape), self._dtype)
            with Graph() as graph:
                x = self._normalizer.emit(inputs, self._dtype)
                for layer in self._layers.values():
                    x = layer.forward(x, training=False)
            with self._ladder.in_charge():
                self._plans[size] = inputs, Plan(graph, self._ladder.device, keep=[x]), x
        return self._plans[size]


def save_model(path: Path, state: Mapping[str, Any]) -> None:
    save_state(path, state, "model", FORMAT_VERSION)
