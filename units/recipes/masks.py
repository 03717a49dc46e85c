"""The recipe for images with a label or a target at each pixel: a U-Net."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mokosh.engine import InputError
from mokosh.engine.graph.array import Host
from mokosh.kernels.ops.losses import IGNORED
from mokosh.loaders import Dataset, Pipeline
from mokosh.loaders.datasets.dataset import Stream

from ..layers import BatchNorm, Concat, Conv2d, ConvTranspose2d, MaxPool, ReLU, Reshape
from ..losses import CrossEntropy, Dice
from ..monitors import IoU
from ..training.trainer import Trainer
from .augmentation import image_shift
from .common import Choices, adamw, announce, epochs_for, loaded, log, training_count
from .images import LEAST_SIDE, channels_last, is_image_shape

VOID = 255  # in Pascal VOC and Cityscapes, what is not labelled
MOST_LABELS, MOST_LEVELS = 256, 5
FIRST_FILTERS = 16


def has_masks(dataset: Dataset) -> bool:
    """Whether "x" is images, and "y" has their height and width."""
    shape, of_y = channels_last(dataset)[1], np.shape(dataset[0].get("y", 0))
    return is_image_shape(shape) and len(of_y) <= 3 and shape[:2] in (of_y[:2], of_y[1:])


def mask_pipeline(dataset: Dataset, augment: bool) -> Pipeline:
    """Masks move with their images. There is no flip: a label may well be "left lung"."""
    ops, shape = channels_last(dataset)
    if augment and np.shape(dataset[0]["y"])[:2] == shape[:2]:
        ops.append(image_shift(shape))
    return Pipeline(ops, masks=["y"])


def mask_trainer(dataset: Dataset, choices: Choices) -> Trainer:
    """Labels are scored by their mean IoU, since most pixels are often background."""
    if isinstance(dataset, Stream):
        raise InputError("there is no ready network for a stream of masks. Write a script.")
    size = channels_last(dataset)[1][:2]
    masks = _Masks(dataset, size)
    pipeline = mask_pipeline(masks, choices.augment)
    loader = loaded(masks, choices, 8 if training_count(dataset) < 2000 else 16, pipeline)
    epochs = epochs_for(loader, choices, 2000, 100)
    levels = min(MOST_LEVELS, max(2, (min(size) // LEAST_SIDE).bit_length()))
    layers, solver = _unet(size, FIRST_FILTERS, levels), adamw(choices, 5e-3, epochs)
    announce(f"a U-Net of {levels} levels, with {FIRST_FILTERS} filters in the first", loader)
    if masks.classes is None:
        shape = loader.shapes["y"]
        layers += [Conv2d((*shape, 1)[2], 1), Reshape(shape)]
        return Trainer(loader, layers, solver=solver, epochs=epochs)
    loader.classes = masks.classes  # so that the model predicts the masks' own values
    return Trainer(
        loader,
        [*layers, Conv2d(len(masks.classes), 1)],
        loss=[CrossEntropy(), Dice()],
        solver=solver,
        epochs=epochs,
        monitors=[IoU()],
        best="valid/iou" if len(loader.splits["valid"]) else None,
    )


def _unet(size: tuple[int, ...], filters: int, levels: int) -> list[Any]:
    """An odd side is padded on the way down, and cut again on the way up."""

    def block(to: str | None = None) -> list[Any]:
        return [
            *(Conv2d(filters, 3, padding=1, bias=False), BatchNorm(), ReLU()),
            *(Conv2d(filters, 3, padding=1, bias=False), BatchNorm(), ReLU().on(to=to)),
        ]

    if levels == 1:
        return block()
    skip, odd = f"skip{levels}", [(0, side % 2) for side in size]
    return [
        *block(to=skip),
        MaxPool(2, padding=odd),
        *_unet(tuple((side + 1) // 2 for side in size), 2 * filters, levels - 1),
        ConvTranspose2d(filters, 2, 2, odd),
        Concat().on(..., skip),
        *block(),
    ]


class _Masks(Dataset):
    """Another data set, with the labels in its masks numbered from 0, and any channels last.

    Attributes:
        classes: The values that those numbers stand for; or None, if "y" holds quantities.
    """

    def __init__(self, base: Dataset, size: tuple[int, ...]) -> None:
        self._base, self._size = base, size
        for name in ("notices", "reading", "decodes", "varies", "thread_safe"):
            setattr(self, name, getattr(base, name))
        self.classes = self._labels()
        self.task = "regression" if self.classes is None else "classification"

    def _target(self, sample: Mapping[str, Any]) -> Host:
        y = np.asarray(sample["y"])
        return y if y.shape[:2] == self._size else np.moveaxis(y, 0, -1)

    def _labels(self) -> list[int] | None:
        """Masks hold labels if they have one channel, and few values, all of them whole."""
        task, found = self._base.task, set[Any]()
        if task == "regression":
            return None
        for at in range(len(self)):
            y = self._target(self._base[at])
            found.update(np.unique(y).tolist())
            is_whole = all(isinstance(x, int | float) and float(x).is_integer() for x in found)
            if y.shape[2:] in ((), (1,)) and is_whole and len(found) <= MOST_LABELS:
                continue
            if task == "classification":
                raise InputError(
                    f"the mask of sample {at} holds no labels, which are one whole number for each "
                    f"pixel, of up to {MOST_LABELS} kinds. For quantities, pass --task regression."
                )
            log.info('note: "y" is taken for quantities at each pixel, and not for labels')
            return None
        labels = sorted(int(x) for x in found if x != IGNORED)
        if len(labels) > 2 and labels[-1] == VOID and labels[-2] < VOID // 4:
            log.info("note: %d in a mask is taken to mean that the pixel has no label", VOID)
            labels.pop()
        if len(labels) < 2:
            raise InputError(
                f"the masks have only the labels {labels}, so there is nothing to learn."
            )
        if len(labels) > VOID // 4:
            log.warning(
                "the masks have %d different values, and each is taken for a class. If they are "
                "quantities, pass --task regression. If they are JPEGs, save them as PNG.",
                len(labels),
            )
        return labels

    def __len__(self) -> int:
        return len(self._base)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self._base[index]
        y = self._target(sample)
        if self.classes is None:
            return {"x": sample["x"], "y": y.astype(np.float32)}
        y = y.reshape(self._size)
        numbers = np.searchsorted(self.classes, y)
        numbers[np.take(self.classes, numbers, mode="clip") != y] = IGNORED
        return {"x": sample["x"], "y": numbers.astype(np.int16)}

    def splits(self) -> Mapping[str, ArrayLike]:
        return self._base.splits()

    def as_stored(self, index: int) -> Mapping[str, Any]:
        return self._base.as_stored(index)
