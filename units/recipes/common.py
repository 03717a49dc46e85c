"""What the recipes share: the user's choices, the loader, the head and the solver.

The first edition's recipes use these too, so a new default needs a new argument.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mokosh.engine import InputError
from mokosh.loaders import Dataset, FullBatchLoader, Pipeline, Transform

from ..layers import Dense, Layer, Reshape
from ..schedules import Cosine, WarmUp
from ..solvers import AdamW

STEPS = 4000  # about as many as a small data set needs, however few its samples are
MOST_CLASSES = 50_000

log = logging.getLogger("mokosh")


@dataclass(frozen=True)
class Choices:
    """`suitable_trainer`'s arguments of these names. None leaves the choice to the recipe."""

    seed: int = 0
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    validation_ratio: float | None = None
    augment: bool = True
    validate_on_end: bool = False


def training_count(dataset: Dataset) -> int:
    """The samples of its training split, before any are held out."""
    return _count(dataset, "train")


def _count(dataset: Dataset, split: str) -> int:
    return len(dataset.splits().get(split, ()))  # type: ignore[arg-type]


def loaded(
    dataset: Dataset,
    choices: Choices,
    batch_size: int,
    pipeline: Pipeline | Sequence[Transform],
    **options: Any,
) -> FullBatchLoader:
    """A loader with its data read and split. `batch_size` stands unless the user gave one."""
    ratio, count = choices.validation_ratio, training_count(dataset)
    if ratio is None and not _count(dataset, "valid"):
        ratio = 0 if count < 5 else 0.2 if count < 5000 else min(0.1, 10_000 / count)
    size = batch_size if choices.batch_size is None else choices.batch_size
    loader = FullBatchLoader(dataset, size, validation_ratio=ratio, pipeline=pipeline, **options)
    loader.trains_on_rare_classes = True
    loader.load(choices.seed)
    return loader


def output_count(loader: FullBatchLoader) -> int:
    """The classes, or the targets of a sample; or an error, if no dense layer can give them."""
    is_table = loader.reading is not None and loader.reading["format"] == "table"
    if len(loader.shapes["y"]) > int(loader.classes is None or is_table):
        raise InputError(
            f"there is no ready network for targets of shape {loader.shapes['y']}. Write a script."
        )
    outputs = len(loader.classes) if loader.classes else loader.shapes["y"][0]
    if outputs > MOST_CLASSES:
        raise InputError(
            f"there are {outputs:,} classes. Choose another --target, or pass --task regression."
        )
    return outputs


def dense_head(loader: FullBatchLoader) -> list[Layer]:
    """The last layers, from any features to the loader's classes or targets."""
    outputs = output_count(loader)
    if loader.classes and (targets := loader.shapes["y"]):  # a label for each of several columns
        return [Dense(math.prod(targets) * outputs), Reshape((*targets, outputs))]
    return [Dense(outputs)]


def epochs_for(loader: FullBatchLoader, choices: Choices, steps: int, most: int) -> int:
    """The user's; or else those that take about so many `steps`, up to `most`."""
    if choices.epochs is not None:
        return choices.epochs
    count = len(loader.splits["train"])
    return min(most, max(3 if count > 10**6 else 8, steps * loader.batch_size // count))


def adamw(choices: Choices, lr: float, epochs: int, warm_up: float = 1) -> AdamW:
    """Its rate rises for `warm_up` epochs, or a tenth of the run, and falls along a cosine."""
    schedule = WarmUp(min(warm_up, epochs / 10), Cosine())
    return AdamW(lr if choices.lr is None else choices.lr, weight_decay=0.05, schedule=schedule)


def announce(network: str, loader: FullBatchLoader) -> None:
    """Log the network, which is given in words, and the loader's pipeline."""
    log.info("network: %s", network)
    if ops := loader.pipeline.ops:
        log.info("pipeline: %s", described(ops))


def described(parts: Sequence[Layer | Transform]) -> str:
    """Each with its first argument, as in "Dense(64) ReLU()"."""

    def first(part: Layer | Transform) -> object:
        return next((x for key, x in part.arguments().items() if key != "modes"), "")

    return " ".join(f"{type(part).__name__}({first(part)})" for part in parts)
