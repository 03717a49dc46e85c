"""A linear head on a published network: alone, or as the start of fine-tuning the whole."""

import dataclasses
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from mokosh.engine import InputError
from mokosh.engine.graph.array import Host
from mokosh.engine.runs.files import State
from mokosh.loaders import Crop, Dataset, FullBatchLoader, Resize, ResizeCrop, ToRGB, Transform
from mokosh.loaders.datasets.dataset import Stream
from mokosh.loaders.datasets.splits import evenly_spread
from mokosh.loaders.images.deep import WHITE
from mokosh.loaders.pipeline.stored import describe_pipeline

from ...exchange.stored.saving import with_graphs
from ...layers import Dense
from ...layers.base import Pretrained
from ...models.model import Model
from ...monitors import Moment, Monitor
from ...solvers import SGD
from ...training.best_weights import assign
from ...training.trainer import Trainer
from ..augmentation import has_labels, suitable_flip
from ..common import Choices, adamw, announce, described, loaded, log, output_count
from ..images import channels_last, is_image_shape
from ..masks import has_masks
from ..series import is_series
from .backbone import Backbone
from .features import BATCH, Features
from .linear import LinearModel, best_penalty

HEAD = "head"
LOOKED_AT = 200  # arrays, to tell what white is in them


def pretrained_trainer(
    dataset: Dataset, choices: Choices, backbone: Backbone, deadline: float | None
) -> Trainer:
    """The network stays frozen unless `choices` has `epochs`."""
    if choices.epochs is not None:
        return FineTuner(dataset, choices, backbone, deadline)
    for name in ("lr", "batch_size"):
        if getattr(choices, name) is not None:
            log.warning(
                "--%s has no effect on a frozen network. Add --epochs.", name.replace("_", "-")
            )
    return LinearProbe(dataset, choices, backbone, deadline)


def require_images(dataset: Dataset) -> None:
    """Refuse what a published network for images cannot learn, before any is downloaded."""
    shape = channels_last(dataset)[1]
    if is_series(dataset) or not is_image_shape(shape) or shape[2:] not in ((), (1,), (3,)):
        raise InputError(
            f"--pretrained is for grey or colour images, and these samples have the shape {shape}. "
            "Leave it out."
        )
    if has_masks(dataset) or isinstance(dataset, Stream):
        raise InputError("--pretrained is neither for masks nor for streams. Leave it out.")


def _image_loader(
    dataset: Dataset, choices: Choices, backbone: Backbone, **options: Any
) -> FullBatchLoader:
    """With the published preparation; and with `choices.augment`, random crops and flips."""
    preparation, layout = backbone.preparation, channels_last(dataset)[0]
    augments = choices.augment and has_labels(dataset)
    pipeline: list[Transform] = [*layout, Resize(preparation.side), ToRGB()]
    if preparation.resized is not None:
        crop = Crop(preparation.side, random=augments)
        pipeline = [*layout, ResizeCrop(preparation.resized), ToRGB(), crop]
    if augments:
        pipeline += suitable_flip(dataset, layout)
    normalizer = preparation.normalizer(_white(dataset))
    return loaded(dataset, choices, BATCH, pipeline, normalizer=normalizer, **options)


def _white(dataset: Dataset) -> float:
    reading = dataset.reading or {}
    if reading.get("format") == "image":
        return WHITE[reading.get("bits", 8)]
    if np.asarray(dataset[0]["x"]).dtype == np.uint8:
        return 255
    picks = evenly_spread(len(dataset), LOOKED_AT)
    some = [np.asarray(dataset[at]["x"]) for at in picks]
    least, most = min(x.min() for x in some), max(x.max() for x in some)
    white = next((x for x in (1, 255, 65535) if most <= 1.5 * x), None)
    if white is None or least < -0.1 * white:
        raise InputError(
            f"--pretrained needs pixels from 0 to 1, 255 or 65535, and these run from {least:.3g} "
            f"to {most:.3g}. Give the images as they were before any normalisation."
        )
    log.info("note: the pixels are taken to run from 0 to %d", white)
    return white


def _whole_model(images: FullBatchLoader, backbone: Backbone, trainer: Trainer) -> Model:
    """The published network on the trainer's device, with a head that is yet to be fitted."""
    layers = [*backbone.layers(), Dense(output_count(images), name=HEAD)]
    shape, normalizer = images.shapes["x"], images.normalizer
    return Model.from_layers(layers, shape, normalizer=normalizer, device=trainer.device)


class _Head:
    """Fits the head to some of the features. The penalty is chosen on the training split alone."""

    def __init__(self, features: Features, loader: FullBatchLoader) -> None:
        self._x, self._classes = features.x, len(loader.classes) if loader.classes else None
        y = loader.data_source.reader.y
        if self._classes is None:
            y = loader.target_normalizer.apply(features.column("y").reshape(len(features), -1))
        assert y is not None
        self._y, train = y, np.asarray(features.splits()["train"])
        self._penalty = best_penalty(self._x[train], y[train], self._classes)
        self.of_training = self.fitted_to(train)

    def fitted_to(self, rows: Host) -> dict[str, Host]:
        weights, bias = LinearModel(self._x[rows], self._y[rows], self._classes).fit(self._penalty)
        return {"weights": weights.astype(np.float32), "bias": bias.astype(np.float32)}


class _Refit(Monitor):
    """Once the head has been validated, fits it to the validation samples too."""

    modes = ("valid",)

    def after_epoch(self, now: Moment) -> None:
        now.trainer.refit()


class LinearProbe(Trainer):
    """Fits a linear head to a frozen network's features. Its model is the two together.

    The head is solved exactly when the run is prepared, so the one epoch only scores it.
    """

    def __init__(
        self, dataset: Dataset, choices: Choices, backbone: Backbone, deadline: float | None
    ) -> None:
        plain = dataclasses.replace(choices, augment=False, batch_size=None)
        self._images = images = _image_loader(dataset, plain, backbone, streaming=True)
        self._data, self._choices = dataset, plain
        self._backbone, self._deadline = backbone, deadline
        # A validation split that came with the data, or a fold, stays out of the model.
        is_given = np.size(dataset.splits().get("valid", ())) or images.fold
        refits = images.validation_ratio and not is_given
        super().__init__(
            FullBatchLoader(batch_size=256, normalizer="none"),
            [Dense(output_count(images), name=HEAD)],
            solver=SGD(0),
            epochs=1,
            monitors=[_Refit()] if refits else [],
            name="Trainer",
        )
        log.info(
            "network: %s, frozen, with a linear head; --epochs N trains all of it", backbone.source
        )
        log.info("pipeline: %s", described(images.pipeline.ops))

    def initialize(self) -> None:
        whole = _whole_model(self._images, self._backbone, self)
        device = self.device.describe()
        features = Features(self._images, whole, self._backbone, device, deadline=self._deadline)
        self._whole = with_graphs(whole._state, whole.layers) | whole.predictor.weights()
        self.loader.dataset = features
        self.loader.load(self.seed)
        self._head = _Head(features, self.loader)
        self.layers[0]._weights_to_come = Pretrained(HEAD, self._head.of_training, False)
        super().initialize()

    def refit(self) -> None:
        """Make the head that of the training and the validation samples together."""
        rows = np.concatenate([self.loader.splits[split] for split in ("train", "valid")])
        assign(self.layers[0].weights(), self._head.fitted_to(rows))
        log.info("the saved head is fitted to the validation images too, now that it is scored")

    def validated_model(self) -> Model:
        """The head as it was validated, which takes the loader's features."""
        weights = {f"{HEAD}/{key}": x for key, x in self._head.of_training.items()}
        return self._model_states.model(weights, 1, self.device)

    def _joined(self, head: Mapping[str, Any]) -> State:
        """The state of the whole network, from that of the head's own model."""
        taken = ("weights/", "target_", "classes", "activation", "epoch")
        return {
            **self._whole,
            **{key: value for key, value in head.items() if key.startswith(taken)},
            "reading": self._images.reading,
            "pipeline": describe_pipeline(self._images.pipeline),
            "batch_size": BATCH,
        }

    def best_model_state(self) -> State:
        return self._joined(super().best_model_state())

    def model(self) -> Model:
        return Model(self._joined(super().model()._state), device=self.device)

    def current_model(self) -> Model:
        return Model(self._joined(super().current_model()._state), device=self.device)

    def evaluate(self, run: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
        choices = dataclasses.replace(self._choices, epochs=1)
        return FineTuner(self._data, choices, self._backbone, None).evaluate(run, **options)


class FineTuner(Trainer):
    """Trains a whole published network at a low rate, from the best head for its frozen features.

    A random head would spoil the features before it had learnt to use them.
    """

    def __init__(
        self, dataset: Dataset, choices: Choices, backbone: Backbone, deadline: float | None
    ) -> None:
        assert choices.epochs is not None
        images = _image_loader(dataset, choices, backbone)
        self._backbone, self._deadline = backbone, deadline
        super().__init__(
            images,
            [*backbone.layers(), Dense(output_count(images), name=HEAD)],
            solver=adamw(choices, backbone.lr, choices.epochs),
            epochs=choices.epochs,
            name="Trainer",
        )
        announce(f"{backbone.source}, with a new head", images)

    def initialize(self) -> None:
        if self._saved_run is None:
            whole, device = _whole_model(self.loader, self._backbone, self), self.device.describe()
            halfway = self._deadline and (time.monotonic() + self._deadline) / 2
            features = Features(self.loader, whole, self._backbone, device, ("train",), halfway)
            head = _Head(features, self.loader).of_training
            self.layers[-1]._weights_to_come = Pretrained(HEAD, head, False)
        super().initialize()
