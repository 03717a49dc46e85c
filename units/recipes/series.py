"""The recipe for series, and for sounds, which are series of spectra: convolutions over time."""

import math
from typing import Any

import numpy as np

from mokosh.engine.graph.array import Shape
from mokosh.loaders import Dataset, LogMel, Pipeline, Shift, Transform, Transpose

from ..layers import (
    AvgPool1d,
    BatchNorm,
    Concat,
    Conv1d,
    Dropout,
    GlobalMaxPool1d,
    MaxPool1d,
    ReLU,
    Reshape,
)
from ..losses import CrossEntropy
from ..wiring import as_use
from .augmentation import has_labels, suitable_time_shift
from .common import (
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
from .images import LEAST_SIDE

LEAST_STEPS = 16  # of a plain array that is taken for a series, and of one that is pooled
MOST_STEPS = 256  # a longer series is first halved down to this
SPANS = 4  # of time, which are pooled apart, since it may matter when something happens
FEW_SERIES = 1000
MOST_FRAMES = 400  # of a spectrogram
FEW_TO_VALIDATE = 50  # of fewer samples, the best epoch would be the luckiest


def is_series(dataset: Dataset) -> bool:
    """Whether it is series or sounds; or arrays with a long side, and one too short for images."""
    kind, shape = (dataset.reading or {}).get("format"), np.shape(dataset[0]["x"])
    if kind in ("series", "sound"):
        return True
    return len(shape) == 2 and min(shape) < LEAST_SIDE and max(shape) >= LEAST_STEPS


def spectrogram(sounds: Dataset) -> LogMel:
    """The frames of a long sound lie further apart, and are wider, so that they still overlap."""
    assert sounds.reading is not None
    rate, steps = sounds.reading["sample_rate"], len(sounds[0]["x"])
    hop = max(1, rate // 100, math.ceil(steps / MOST_FRAMES))
    return LogMel(rate, n_fft=max(rate // 40, 2 * hop), hop_length=hop)


def series_pipeline(dataset: Dataset, augment: bool) -> list[Transform]:
    """The ops that give (steps, channels), and for labels a shift in time."""
    kind, shape = (dataset.reading or {}).get("format"), np.shape(dataset[0]["x"])
    pipeline: list[Transform] = []
    if kind == "sound":
        pipeline.append(spectrogram(dataset))
        frames = len(Pipeline(pipeline).transform(dataset[0])["x"])
        if augment and has_labels(dataset):
            pipeline.append(Shift((frames // 10, 0), fill="edge"))
        return pipeline
    if kind != "series" and shape[0] < shape[1]:
        pipeline.append(Transpose())
    return [*pipeline, *suitable_time_shift(dataset, pipeline)] if augment else pipeline


def series_recipe(dataset: Dataset, choices: Choices) -> Recipe:
    """A 1-D convolutional network."""
    count, pipeline = training_count(dataset), series_pipeline(dataset, choices.augment)
    size = 16 if count < FEW_SERIES else 32 if count < 10_000 else 64
    # A last batch of a sample or two would upset the BatchNorms' running statistics.
    loader = loaded(dataset, choices, size, pipeline, drop_last=True)
    epochs = epochs_for(loader, choices, 1000 if count < FEW_SERIES else 2500, 300)
    layers = [*_network(loader.shapes["x"], count), *dense_head(loader)]
    options = {
        "loss": CrossEntropy(smoothing=0.1) if loader.classes else None,
        "solver": adamw(choices, 5e-3, epochs, warm_up=max(1, epochs / 20)),
        "epochs": epochs,
        "best": _deciding_figure(len(loader.splits["valid"]), bool(loader.classes)),
    }
    announce(described([as_use(layer).node for layer in layers]), loader)
    return Recipe(loader, layers, options)


def _deciding_figure(validated: int, has_classes: bool) -> str | None:
    return "train/loss" if has_classes and 0 < validated < FEW_TO_VALIDATE else None


def _network(shape: Shape, count: int) -> list[Any]:
    """It ends with each filter's maximum, and its mean in each of a few spans of time."""
    steps, layers = shape[0], list[Any]()
    size, widths = (7, (32, 48, 64)) if count < FEW_SERIES else (5, (48, 64, 96))
    if len(shape) == 3:  # the spectra of a stereo sound's two channels, side by side
        layers.append(Reshape((steps, -1)))

    def convolution(filters: int, to: str | None = None) -> list[Any]:
        return [Conv1d(filters, size, padding=size // 2, bias=False), BatchNorm(), ReLU().on(to=to)]

    while steps > MOST_STEPS:
        layers += [*convolution(32), MaxPool1d(2)]
        steps //= 2
    for filters in widths:
        layers += convolution(filters)
        if steps >= LEAST_STEPS:
            layers.append(MaxPool1d(2))
            steps //= 2
    span = math.ceil(steps / SPANS)
    return [
        *layers,
        *convolution(widths[-1], to="steps"),
        AvgPool1d(span, padding=[(0, -steps % span)]),
        Reshape(-1).on(to="means"),
        GlobalMaxPool1d().on("steps"),
        Concat().on(..., "means"),
        Dropout(0.1),
    ]
