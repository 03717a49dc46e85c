"""The recipe for images with a label or targets each, from random weights."""

import math

import numpy as np

from mokosh.engine.graph.array import Shape
from mokosh.loaders import ChannelsLast, Dataset, Transform

from ..layers import BatchNorm, Conv2d, Dense, Dropout, GlobalAvgPool, Layer, MaxPool, ReLU
from .augmentation import suitable_augmentation
from .common import (
    STEPS,
    Choices,
    adamw,
    announce,
    dense_head,
    described,
    epochs_for,
    loaded,
    log,
    training_count,
)
from .editions import Recipe

LEAST_SIDE = 8  # of an image; anything smaller is taken as a vector
LAST_SIDE = 7  # pooling stops here
FEW_PHOTOS, LEAST_PHOTO_SIDE = 20_000, 24


def is_image_shape(shape: Shape) -> bool:
    """Whether a sample of this shape, with any channels last, is large enough to convolve."""
    return len(shape) in (2, 3) and min(shape[:2]) >= LEAST_SIDE


def channels_last(dataset: Dataset) -> tuple[list[Transform], Shape]:
    """The op that arrays in PyTorch's layout need, if any, and a sample's shape after it."""
    shape, kind = np.shape(dataset[0]["x"]), (dataset.reading or {}).get("format")
    if len(shape) == 3 and shape[0] <= 4 < shape[2] and kind != "image":
        return [ChannelsLast()], (*shape[1:], shape[0])
    return [], shape


def image_pipeline(dataset: Dataset, augment: bool) -> list[Transform]:
    """The layout, and the augmentation that suits the labels."""
    pipeline = channels_last(dataset)[0]
    return [*pipeline, *suitable_augmentation(dataset, pipeline)] if augment else pipeline


def image_recipe(dataset: Dataset, choices: Choices) -> Recipe:
    """A small convolutional network."""
    count, pipeline = training_count(dataset), image_pipeline(dataset, choices.augment)
    loader = loaded(dataset, choices, 32 if count < 5000 else 64, pipeline)
    shape, epochs = loader.shapes["x"], epochs_for(loader, choices, STEPS, 60)
    layers = [*convolutional(shape), *dense_head(loader)]
    announce(described(layers), loader)
    may_be_photos = shape[2:] == (3,) or (dataset.reading or {}).get("format") == "image"
    if may_be_photos and count < FEW_PHOTOS and min(shape[:2]) >= LEAST_PHOTO_SIDE:
        log.info(
            "note: %s images are few to learn from nothing. If they are photos, --pretrained "
            "usually does much better",
            f"{count:,}",
        )
    return Recipe(loader, layers, {"solver": adamw(choices, 3e-3, epochs), "epochs": epochs})


def convolutional(shape: Shape) -> list[Layer]:
    """Each block halves the image and doubles the filters, so all take about as long."""
    height, width = shape[:2]
    layers: list[Layer] = []
    filters = 16

    def convolution(stride: int = 1) -> list[Layer]:
        return [Conv2d(filters, 3, stride, padding=1, bias=False), BatchNorm(), ReLU()]

    while min(height, width) > 48:
        layers += convolution(stride=2)
        height, width, filters = math.ceil(height / 2), math.ceil(width / 2), min(2 * filters, 32)
    while min(height, width) > LAST_SIDE:
        layers += [*convolution(), MaxPool(2)]
        height, width, filters = height // 2, width // 2, min(2 * filters, 128)
    layers += convolution()
    if height * width > 128:
        return [*layers, GlobalAvgPool()]
    return [*layers, Dropout(0.2), Dense(128), ReLU()]
