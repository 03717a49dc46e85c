"""The network, the schedule and the validation that a table gets."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mokosh.engine import Array
from mokosh.engine.errors import whole_number
from mokosh.engine.graph.array import Host
from mokosh.engine.random import generator
from mokosh.loaders import Dataset, FullBatchLoader
from mokosh.loaders.batching.reader import targets_of
from mokosh.loaders.datasets.dataset import Stream

from ...layers import ColumnEmbedding, MemberMLP
from ...models.model import Model
from ...monitors import EarlyStopping, Monitor
from ...schedules import Cosine, WarmUp
from ...solvers import AdamW
from ..common import Choices, announce, log, output_count
from ..editions import FIRST_BY_KIND, Recipe, RecipeTrainer
from . import objectives
from .columns import embedding_for
from .explaining import Explanation, held_out_outputs
from .folds import Folded, in_folds, with_splits
from .time_order import cut_at_end, ordering_column

MEMBERS, WIDTHS = 8, (128, 128)
BETAS, AVERAGE = (0.9, 0.95), 0.97
STEPS, STEPS_AN_EPOCH = 2400, 24  # what a small table is given
LARGE = 65_536  # rows, from which the epochs get fewer
LEAST_GAIN = 2e-4  # in log loss, that is worth going on for
EVALUATION_BATCH = 256
FITTED_ROWS, FITTED_NUMBERS = 20_000, 2**22  # from which scales and quantiles are found
END_RATIO = 0.2
MOST_ELEMENTS, LEAST_PIXELS = 8192, 256


class Settings(NamedTuple):
    """What depends on the kind of target, and on the edition with which a run began."""

    rate: float
    decay: float
    penalty: float  # on each scale, against the loss of all the rows together
    headroom: float  # the largest answer for a long tail, over the largest target
    since: int


FIRST = Settings(rate=0.02, decay=0.15, penalty=10, headroom=4, since=FIRST_BY_KIND)
FOR_QUANTITIES = Settings(rate=0.01, decay=0.4, penalty=5, headroom=1.25, since=4)


class TableTrainer(RecipeTrainer):
    """Its results have the columns that mattered most."""

    def results(self) -> dict[str, Any]:
        """A Trainer's, with "columns" and any "leaks"."""
        results = super().results()
        for monitor in self._programme.monitors:
            if isinstance(monitor, Explanation):
                results |= monitor.results()
        return results

    def held_out_outputs(self, model: Model, batch: Mapping[str, Host]) -> Host:
        """The outputs of its `model` for a batch of its loader, by no member that learnt it."""
        return held_out_outputs(model, batch) if "fold" in batch else model.predictor.outputs(batch)


def is_tabular(dataset: Dataset) -> bool:
    """Whether its samples are a table's rows or plain vectors, but not pixels, nor very wide."""
    kind = (dataset.reading or {}).get("format")
    if isinstance(dataset, Stream) or kind not in (None, "table", "columns"):
        return False
    x = np.asarray(dataset[0]["x"])
    return x.ndim == 1 and 0 < x.size < (LEAST_PIXELS if x.dtype == np.uint8 else MOST_ELEMENTS)


def table_recipe(dataset: Dataset, choices: Choices, edition: int) -> Recipe:
    """For a data set with a "y" and a vector as each "x". It is loaded now."""
    dataset = dataset.for_training().in_detail()
    y, classes = targets_of(dataset)
    y = dataset.target_column() if y is None else y
    folded = _divided(dataset, y, choices)
    ratio = None if choices.validate_on_end else choices.validation_ratio
    train = np.asarray(folded.splits().get("train", ()), np.int64)
    power = None if classes or not len(train) else objectives.tweedie_power(y[train])
    size = choices.batch_size
    if size is None:
        size = int(np.clip(2 ** round(math.log2(max(1, len(train)) / STEPS_AN_EPOCH)), 32, 256))
    loader = FullBatchLoader(
        folded,
        {"train": size, "valid": EVALUATION_BATCH, "test": EVALUATION_BATCH},
        validation_ratio=ratio,
        normalizer="none",
        target_normalizer=objectives.target_normalizer(power),
    )
    loader.trains_on_rare_classes = True
    loader.load(choices.seed)
    outputs, train = output_count(loader), loader.splits["train"]
    settings = FIRST if loader.classes or edition < FOR_QUANTITIES.since else FOR_QUANTITIES
    embedding = _embedding(loader, outputs, choices.seed)

    def penalty() -> Array | float:
        return embedding.penalty() * (settings.penalty / len(train) / math.prod(loader.shapes["y"]))

    if loader.classes:
        objective = objectives.for_labels(loader.shapes["y"], outputs, penalty)
    else:
        targets = y[train].reshape(len(train), -1)
        objective = objectives.for_quantities(
            targets, loader.target_normalizer, power, penalty, settings.headroom
        )
    head, judges = objective.head, ["fold"] if folded.has_folds else []
    widths = [*WIDTHS, math.prod(head.shape)]
    layers = [
        embedding,
        MemberMLP(widths).on(..., to="members"),
        head.on("members", to="output", modes=("train", "test", "infer")),
        head.on("members", *judges, to="output", modes="valid"),
    ]
    epochs = _epochs(loader) if choices.epochs is None else whole_number("epochs", choices.epochs)
    solver = AdamW(
        settings.rate if choices.lr is None else choices.lr,
        BETAS,
        weight_decay=settings.decay,
        no_decay=["biases"],
        schedule=WarmUp(epochs / 25, Cosine()),
        average=AVERAGE,
    )
    monitors: list[Monitor] = [Explanation()]
    if len(loader.splits["valid"]):
        if loader.classes:
            monitors.append(objectives.Calibration(head))
        if choices.epochs is None:
            gain = LEAST_GAIN if loader.classes else 0
            monitors.append(EarlyStopping("valid/loss", max(4, epochs // 4), min_delta=gain))
    losses = [objective.training.on(modes="train"), objective.scoring.on(modes=("valid", "test"))]
    best = "valid/loss" if len(loader.splits["valid"]) else None
    dense = " ReLU() ".join(f"Dense({width})" for width in widths)
    announce(f"{dense} on embedded columns, in each of {MEMBERS} members", loader)
    if power is not None:
        log.info("the target has a long tail, so the network learns its logarithm")
    options = {"loss": losses, "solver": solver, "epochs": epochs, "monitors": monitors}
    return Recipe(loader, layers, options | {"best": best}, settings.since)


def _divided(dataset: Dataset, y: Host, choices: Choices) -> Folded:
    splits = {split: np.asarray(x, np.int64) for split, x in dataset.splits().items()}
    train, valid = (splits.get(split, np.arange(0)) for split in ("train", "valid"))
    ratio = choices.validation_ratio
    if choices.validate_on_end:
        rows = np.concatenate([train, valid])
        train, valid, how = cut_at_end(dataset, rows, END_RATIO if ratio is None else ratio)
        log.info("validation: on the last %s rows %s", f"{len(valid):,}", how)
        return with_splits(dataset, splits | {"train": train, "valid": valid})
    is_random = not len(valid) if ratio is None else ratio > 0
    if is_random and len(train) and (name := ordering_column(dataset, train)):
        log.info(
            'note: the rows are in the order of "%s". A random split flatters a model that is to '
            "predict later rows; --validate-on-end validates on the latest",
            name,
        )
    if ratio is not None or len(valid) or len(train) < MEMBERS:
        return with_splits(dataset, splits)
    log.info("validation: out of fold, each row by the one member that does not learn from it")
    return in_folds(dataset, y, MEMBERS, choices.seed)


def _embedding(loader: FullBatchLoader, outputs: int, seed: int) -> ColumnEmbedding:
    count = max(64, min(FITTED_ROWS, FITTED_NUMBERS // loader.shapes["x"][0]))
    rows = np.sort(generator(seed, "statistics").permutation(loader.splits["train"])[:count])
    return embedding_for(
        loader.reading, loader.data_source.reader.read(rows)["x"], MEMBERS, outputs
    )


def _epochs(loader: FullBatchLoader) -> int:
    count = len(loader.splits["train"])
    least = int(np.clip(16 * math.sqrt(LARGE / count), 3, 16))
    return int(np.clip(STEPS // math.ceil(count / loader.batch_size), least, 100))
