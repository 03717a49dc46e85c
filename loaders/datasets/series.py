"""Series that are read from text, and a data set of them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mokosh.engine import InputError
from mokosh.engine.graph.array import Host

from ..options import ReadOptions
from ..tables.cells import MISSING, number
from .dataset import Dataset
from .labels import typed_targets
from .mapped import Mapped, Spool
from .samples import checked_count

MOST_VALUES = 2**27  # of one series
_CUT, _FILLED = "cut after {:,} steps", "filled with their last values to {:,} steps"


class Record(NamedTuple):
    """One line of a file: for each channel float32 (steps,), with NaN for what is missing."""

    line: int
    channels: Sequence[Host]
    label: str | None


def numbers(cells: Sequence[str], place: str) -> Host:
    """float32 (cells,). `place` names the file and the line."""
    with np.errstate(over="ignore"):
        try:
            values = np.array(cells, np.float32)
        except ValueError:
            values = np.array([_number(cell, place) for cell in cells], np.float32)
    if np.isinf(values).any():
        raise InputError(
            f'{place}: "{cells[int(np.isinf(values).argmax())][:40]}" is no finite float32.'
        )
    return values


def _number(cell: str, place: str) -> float:
    with suppress(ValueError):
        return float(cell)
    text = cell.strip().strip("\"'")
    value = math.nan if text.lower() in MISSING else number(text, ".")
    if value is None:
        raise InputError(
            f'{place}: "{text[:40]}" is not a number. Fix it, or write ? for a missing value.'
        )
    return value


def filled(channels: Sequence[Host]) -> tuple[Host, int]:
    """float32 (steps, channels), and how many values were missing; or no steps, if a channel has
    no values.

    NaN at the end of every channel is padding, and is dropped. Any other is interpolated.
    """
    known = [np.flatnonzero(values == values) for values in channels]
    steps = 1 + max(int(x[-1]) for x in known) if known and all(map(len, known)) else 0
    whole = np.empty((steps, len(channels)), np.float32)
    for at, (values, places) in enumerate(zip(channels, known, strict=True) if steps else ()):
        is_whole = len(places) == steps
        whole[:, at] = (
            values[:steps] if is_whole else np.interp(np.arange(steps), places, values[places])
        )
    return whole, whole.size - sum(map(len, known))


def at_length(values: Host, steps: int) -> Host:
    """(steps, channels): cut at the end, or with the last step repeated."""
    if len(values) >= steps:
        return values[:steps]
    return np.concatenate([values, values[-1:].repeat(steps - len(values), 0)])


def series_like(given: Sequence[Any], reading: Mapping[str, Any]) -> tuple[Host, list[str]]:
    """(series, steps, channels) of lists of any length, with None for what is missing; and notices
    of what that changes."""
    steps, channels = reading["steps"], reading["channels"]
    if len(given) * steps * channels > MOST_VALUES:
        raise InputError(f"they may have {MOST_VALUES:,} values in all. Give fewer at a time.")
    whole = np.empty((len(given), steps, channels), np.float32)
    changes = Counter[str]()
    for at, one in enumerate(given):
        values = np.array(one, np.float32)
        values = values[:, None] if values.ndim == 1 else values
        values, missing = filled(list(values.T) if values.shape[1:] == (channels,) else [])
        if not len(values):
            raise InputError(f"series {at} must be a list of steps, each of {channels} numbers.")
        whole[at] = at_length(values, steps)
        changes["with missing values, which are interpolated"] += missing > 0
        changes[_CUT.format(steps)] += len(values) > steps
        changes[_FILLED.format(steps)] += len(values) < steps
    return whole, [f"{what}: {count:,} series" for what, count in changes.items() if count]


@dataclass
class Series:
    """All the series of a file, end to end in `values`, which is (steps of all, channels).

    Attributes:
        starts: Where each begins, and where the last ends.
        labels: As they are written; or None, if the file has none.
        task: What the file declares, if anything.
    """

    source: str
    values: Host | Mapped
    starts: Host
    lines: Host
    labels: list[str] | None
    task: str | None
    notices: list[str]

    @classmethod
    def of(
        cls, source: str, records: Iterable[Record], task: str | None, notices: Sequence[str]
    ) -> Series:
        """`notices` may grow while the `records` are read."""
        spool, lengths, lines = Spool((), np.float32), [0], list[int]()
        labels, gaps, width = list[str | None](), list[tuple[int, int]](), 0
        for line, channels, label in records:
            place, width = f"{source}, line {line}", width or len(channels)
            if len(channels) != width:
                raise InputError(
                    f"{place}: it has {len(channels)} channels, and the first series has {width}."
                )
            if width * max(map(len, channels), default=0) > MOST_VALUES:
                raise InputError(f"{place}: a series may have {MOST_VALUES:,} values.")
            values, missing = filled(channels)
            if not len(values):
                raise InputError(f"{place}: a channel has no values. Fill it, or remove the line.")
            spool.add(values.reshape(-1))
            lengths.append(len(values))
            lines.append(line)
            labels.append(label)
            if missing:
                gaps.append((line, missing))
        if not checked_count(len(lines), source):
            raise InputError(f"{source} holds no series.")
        said = list(notices)
        if gaps:
            said.append(
                f"{sum(count for _, count in gaps):,} missing values in {source} are interpolated "
                f"from their neighbours, first in line {gaps[0][0]}"
            )
        known = None if labels[0] is None else [label or "" for label in labels]
        starts = np.cumsum(lengths)
        whole = spool.finish((int(starts[-1]), width))
        return cls(source, whole, starts, np.array(lines), known, task, said)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def lengths(self) -> Host:
        return np.diff(self.starts)

    def read(self, rows: Iterable[int], steps: int) -> Host:
        """float32 (rows, steps, channels)."""
        some = (self.values[self.starts[at] : self.starts[at + 1]] for at in rows)
        return np.stack([at_length(values, steps) for values in some])

    def changes_for(self, steps: int, channels: int) -> list[str]:
        """Notices of what `read` does to make series of this shape."""
        if self.values.shape[1] != channels:
            raise InputError(
                f"{self.source} has {self.values.shape[1]} channels, and the training data has "
                f"{channels}."
            )
        changes = {
            _CUT.format(steps): int((self.lengths > steps).sum()),
            _FILLED.format(steps): int((self.lengths < steps).sum()),
        }
        return [f"{what}: {n:,} series in {self.source}" for what, n in changes.items() if n]


class SeriesSet(Dataset):
    """The series of one file, as "x" of (steps, channels), with their labels or targets.

    Args:
        is_ragged: Whether samples have "x_length", the steps that are their own.
    """

    thread_safe = True

    def __init__(
        self, series: Series, rows: Host, y: Host | None, steps: int, is_ragged: bool
    ) -> None:
        self._series, self._rows, self._steps = series, rows, steps
        self._others = {} if y is None else {"y": y}
        if is_ragged:
            self._others["x_length"] = np.minimum(series.lengths[rows], steps).astype(np.int32)
        self.reading = {"format": "series", "steps": steps, "channels": series.values.shape[1]}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {key: values[0] for key, values in self.read_batch(np.array([index])).items()}

    def origin_of(self, index: int) -> str:
        return f"{self._series.source}, line {self._series.lines[self._rows[index]]}"

    def splits(self) -> Mapping[str, ArrayLike]:
        return {"train": np.arange(len(self))}

    def read_batch(self, indices: Host) -> dict[str, Host]:
        x = self._series.read(self._rows[indices].tolist(), self._steps)
        return {"x": x} | {key: values[indices] for key, values in self._others.items()}

    def target_column(self) -> Host:
        return self._others["y"]


def series_dataset(by_split: Mapping[str, Series], options: ReadOptions) -> Dataset:
    """`by_split` begins with "train", whose longest series gives the length."""
    train, notices = by_split["train"], list[str]()
    parts = {}
    for split, series in by_split.items():
        if train.labels is not None and series.labels is None:
            notices.append(f"{series.source} is left out, since it has no labels")
        else:
            parts[split] = series
    longest, usual = int(train.lengths.max()), int(np.quantile(train.lengths, 0.9, method="higher"))
    steps = options.steps or min(longest, 4 * usual)  # one must not make all the others vast
    if steps * train.values.shape[1] > MOST_VALUES:
        raise InputError(f"a series may have {MOST_VALUES:,} values. Lower --steps.")
    rows = {split: _labelled(x, notices) for split, x in parts.items()}
    task = None
    ys: Sequence[Host | None] = [None] * len(parts)
    if train.labels is not None:
        texts = [(x.labels or [])[at] for split, x in parts.items() for at in rows[split].tolist()]
        y, task = typed_targets(texts, options.task or train.task, train.source)
        ys = np.split(y, np.cumsum([len(x) for x in rows.values()])[:-1])
    is_ragged = any((series.lengths < steps).any() for series in parts.values())
    datasets = []
    for (split, series), own in zip(parts.items(), ys, strict=True):
        notices += [*series.notices, *series.changes_for(steps, train.values.shape[1])]
        datasets.append(SeriesSet(series, rows[split], own, steps, is_ragged))
    whole = datasets[0].followed_by(datasets[1:], list(parts))
    whole.task, whole.notices = task, notices
    return whole


def _labelled(series: Series, notices: list[str]) -> Host:
    if series.labels is None:
        return np.arange(len(series))
    known = np.array([label.lower() not in ("?", "", "nan") for label in series.labels])
    if not known.any():
        raise InputError(f"no series in {series.source} has a label.")
    if not known.all():
        notices.append(
            f"left out, with no label: {(~known).sum():,} series in {series.source}, first in "
            f"line {series.lines[known.argmin()]}"
        )
    return np.flatnonzero(known)
