"""The recipes of the first release. Runs that began with them go on with them, bit for bit."""

import numpy as np

from mokosh.engine.graph.array import Shape
from mokosh.loaders import Dataset, Flip, Pipeline, Shift, Transform

from ..layers import Dense, Dropout, Layer, ReLU
from .common import (
    STEPS,
    Choices,
    adamw,
    announce,
    dense_head,
    described,
    epochs_for,
    loaded,
    training_count,
)
from .editions import Recipe
from .images import channels_last, convolutional, is_image_shape
from .series import spectrogram


def first_edition_recipe(dataset: Dataset, choices: Choices) -> Recipe:
    """A convolutional network for images and sounds, and an MLP for anything else."""
    pipeline, shape = _pipeline(dataset, choices.augment)
    is_image = is_image_shape(shape)
    size = 32 if training_count(dataset) < 5000 else 64 if is_image else 128
    loader = loaded(dataset, choices, size, pipeline)
    head, count = dense_head(loader), len(loader.splits["train"])
    layers = convolutional(shape) if is_image else _perceptron(count, loader.classes is None)
    epochs = epochs_for(loader, choices, STEPS, 60 if is_image else 100)
    solver, layers = adamw(choices, 3e-3, epochs), [*layers, *head]
    announce(described(layers), loader)
    return Recipe(loader, layers, {"solver": solver, "epochs": epochs}, since=1)


def _pipeline(dataset: Dataset, augment: bool) -> tuple[list[Transform], Shape]:
    """The ops, and the shape of a sample after them."""
    reading = dataset.reading or {}
    if reading.get("format") == "sound":
        pipeline: list[Transform] = [spectrogram(dataset)]
        return pipeline, Pipeline(pipeline).transform(dataset[0])["x"].shape
    if reading.get("format") == "series":
        return [], (np.size(dataset[0]["x"]),)  # many channels do not make an image of it
    pipeline, shape = channels_last(dataset)
    if is_image_shape(shape) and augment and dataset.task != "regression":
        pipeline.append(Shift([max(1, side // 16) for side in shape[:2]]))
        if shape[2:] == (3,):
            pipeline.append(Flip())
    return pipeline, shape


def _perceptron(count: int, regression: bool) -> list[Layer]:
    layers: list[Layer] = []
    for width in (64, 64) if count < 1000 else (256, 128):
        layers += [Dense(width), ReLU()]
        if not regression:
            layers.append(Dropout(0.1 if count >= 20_000 else 0.2))
    return layers
