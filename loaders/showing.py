"""A data set's samples as people know them: where each comes from, and what it looked like."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .datasets.dataset import ArrayDataset, Concatenation, Dataset, Subset, View, Wrapped
from .datasets.series import SeriesSet
from .media.media_set import MediaSet
from .sequences.tokenizer import Tokenizer
from .tables.table_set import TableDataset

LEAST_WHITE = 15  # a table whose greatest value is lower holds answers or counts, and no pixels
_PIXEL_NAME = re.compile(r"(pixel|pix|px|p|column)?[\d\W_x]*", re.IGNORECASE)


def origin_of(dataset: Dataset, index: int) -> str | None:
    """A sample's file, or its row in a file or in a split's arrays; None if that is not known."""
    home, at, part = _located(dataset, index)
    if isinstance(home, MediaSet | TableDataset | SeriesSet):
        return home.origin_of(at)
    if part is None and isinstance(home, ArrayDataset):
        for split, members in home.splits().items():
            if len(found := np.flatnonzero(np.asarray(members) == at)):
                return f"index {found[0]} of the {split} data"
    return part and f"index {at} of {part}"


def sample_to_show(
    dataset: Dataset, index: int, tokenizer: Tokenizer | None = None
) -> dict[str, Any]:
    """`as_stored`, with no padding, ids as their text, and a table's cells and targets exact."""
    sample, (home, at, _) = dict(dataset.as_stored(index)), _located(dataset, index)
    if isinstance(home, TableDataset) and home.reading == dataset.reading:
        return _row_to_show(home, at)
    if (reading := dataset.reading) and reading["format"] == "columns":
        sample["x"] = dict(zip(reading["names"], np.ravel(sample["x"]), strict=False))
    if "x_length" in sample:
        sample["x"] = sample["x"][: int(sample.pop("x_length"))]
    if tokenizer is not None and np.ndim(sample["x"]) == 1:
        real = np.asarray(sample.pop("mask", np.ones(len(sample["x"]))), bool)
        sample["x"] = tokenizer.decode(sample["x"][real])
        if np.shape(sample.get("y", 0)) == real.shape:
            is_text = getattr(dataset, "id_count", None) is not None
            labels = sample["y"][real]
            sample["y"] = tokenizer.decode(labels) if is_text else " ".join(map(str, labels))
    return sample


def _located(dataset: Dataset, index: int) -> tuple[Dataset, int, str | None]:
    """The innermost data set that has a sample, its index there, and what that part is called."""
    part = None
    while True:
        if isinstance(dataset, Subset):
            index, dataset = int(dataset.indices[index]), dataset.base
        elif isinstance(dataset, Concatenation):
            number, index = dataset.locate(index)
            part, dataset = dataset.name_of(number), dataset.parts[number]
        elif (base := _wrapped_by(dataset)) is not None:
            dataset = base
        else:
            return dataset, index, part


def _wrapped_by(dataset: Dataset) -> Dataset | None:
    """The one whose samples it passes on in their order. A user's wrapper might reorder them."""
    if isinstance(dataset, View | Wrapped) or not type(dataset).__module__.startswith("mokosh."):
        return None
    held = [x for x in vars(dataset).values() if isinstance(x, Dataset)]
    return held[0] if len(held) == 1 and len(held[0]) == len(dataset) else None


def _row_to_show(dataset: TableDataset, index: int) -> dict[str, Any]:
    sample, table = dataset.as_stored(index), dataset.table
    if not isinstance(sample["x"], dict):
        names = [
            entry["name"] or f"column {entry['place']}" for entry in dataset.reading["columns"]
        ]
        is_named_so = not table.has_header or all(map(_PIXEL_NAME.fullmatch, names))
        brightest = max(table.summary.most[x["place"]] for x in dataset.reading["columns"])
        if not (sample["x"].ndim == 2 and is_named_so and brightest >= LEAST_WHITE):
            sample["x"] = dict(zip(names, sample["x"].ravel(), strict=False))
    places = dataset.targets.places
    if dataset.task == "regression" and all(table.columns[at].kind == "number" for at in places):
        row = dataset.cells_of(index)
        sample["y"] = {table.columns[at].name or f"column {at}": row[at] for at in places}
    return sample
