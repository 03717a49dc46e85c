"""`Dataset`, and the data sets that its methods make. None of those copies a sample."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mokosh.engine import InputError
from mokosh.engine.errors import suggest
from mokosh.engine.graph.array import Host

from .samples import (
    at_path,
    checked_count,
    checked_indices,
    joined,
    joined_in_place,
    keyed,
    keyed_batches,
    rebatched,
    stack_samples,
    stacked,
)
from .sparse import SparseRows, is_sparse

SPLITS = ("train", "valid", "test")
TASKS = ("classification", "regression")
KEPT_BYTES = 64 * 2**20  # of a stream's first batches, to learn shapes and statistics from

Part = ArrayLike | tuple[ArrayLike, ArrayLike]


class Dataset:
    """A sequence of samples, each a dict. "x" is the input, and "y" any label or target.

    Get one from `open_dataset` or `Dataset.from_arrays`, or subclass it: give `__len__` and
    `__getitem__`, and override `read_batch` or `column` if it can read many samples more quickly.

    Attributes:
        task: "classification", "regression", or None to tell from "y": floats, and several
            numbers a sample, are targets; anything else is a label.
        notices: What was left out, filled in or guessed in reading it, one sentence each.
        thread_safe: Several threads may read it at once.
    """

    task: str | None = None
    _numbered_classes: list[Any] | None = None  # what "y" stands for, if it is numbered already
    notices: Sequence[str] = ()
    thread_safe = False
    in_memory = False  # it is whole arrays already, so streaming would save nothing
    vectorized = False  # `read_batch` indexes arrays, so that most of its cost is by the call
    decodes = False  # reading a sample takes long
    varies = False  # reading a sample twice may give different values
    reading: Mapping[str, Any] | None = None  # for a model: how a new file becomes "x"

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        raise NotImplementedError

    def keys(self) -> list[str]:
        """The names in a sample, such as ["x", "y"]."""
        return list(self[0])

    def splits(self) -> Mapping[str, ArrayLike]:
        """The sample indices of "train", "valid" and "test". One that is absent is empty."""
        return {"train": np.arange(checked_count(len(self)))}

    def column(self, key: str) -> Host:
        """One key of every sample, as an array of shape (samples, ...)."""
        return stacked(key, [self[index][key] for index in range(len(self))])

    def read_batch(self, indices: Host) -> dict[str, Host]:
        """The samples at `indices`, of shape (n,), as an array of shape (n, ...) for each key."""
        return stack_samples([self[index] for index in indices.tolist()], indices)

    def target_column(self) -> Host:
        """The "y" of every sample, of shape (samples, ...)."""
        return self.column("y")

    def for_training(self) -> Dataset:
        """The data set with an "x" and any "y", where its format has other names for them."""
        return self

    def fitted_to(self, train: Host) -> Dataset:
        """The data set with whatever it learns from data, such as how to fill an empty cell,
        learned from the samples `train`."""
        return self

    def decoded_at(self, size: tuple[int, int]) -> Dataset:
        """The data set with its images decoded at `size`, if it is the one that decodes them."""
        return self

    def cropped_to(self, side: int) -> Dataset:
        """As `decoded_at`, for images as `ResizeCrop(side)` leaves them."""
        return self

    def in_table_version(self, version: int) -> Dataset:
        """The data set with its tables read by this version of the rules, if that is an earlier."""
        return self

    def in_detail(self) -> Dataset:
        """The data set with a table's gaps, rare values and free text at the end of each "x"."""
        return self

    def default_normalizer(self) -> Any:
        """A Normalizer that suits "x" better than the loader's own choice, or None."""
        return None

    def as_stored(self, index: int) -> Mapping[str, Any]:
        """A sample for people to look at: a table's "x" is its cells by column, say."""
        return self[index]

    def subset(self, indices: ArrayLike | slice) -> Dataset:
        """The samples at `indices`, a slice or a mask. Each stays in its split."""
        return Subset(self, indices)

    def as_split(self, split: str) -> Dataset:
        """The same samples, all in one split: "train", "valid" or "test"."""
        if split not in SPLITS:
            raise InputError(f'there is no split "{split}". {suggest(split, SPLITS)}')
        return self.for_training().followed_by([], [split])

    def select(self, **keys: str) -> Dataset:
        """Only some keys, under new names: `select(x="image", y="labels_/age")`."""
        return Selection(self, keys)

    def view(self, **indices: ArrayLike) -> Dataset:
        """Pairs or sequences of samples. Row i of each array picks the parts of sample i.

        `view(first=[0, 1], clip=[[0, 1, 2], [1, 2, 3]])` has two samples, with keys such as
        "first/x", and "clip/x", which is three frames stacked.
        """
        return View(self, indices)

    @staticmethod
    def concatenate(datasets: Iterable[Any]) -> Dataset:
        """The samples of all `datasets`, one after another. Each sample stays in its split."""
        parts = [as_dataset(part) for part in datasets]
        if not parts:
            raise InputError("there are no data sets to concatenate.")
        return parts[0].followed_by(parts[1:])

    def followed_by(
        self, others: Sequence[Dataset], splits: Sequence[str] | None = None
    ) -> Dataset:
        """This data set's samples, and then those of `others`.

        `splits` puts each whole data set, this one first, in the split of that name.
        """
        return Concatenation([self, *others], splits)

    @staticmethod
    def from_batches(
        train: Iterable[Any],
        *,
        valid: Iterable[Any] | None = None,
        test: Iterable[Any] | None = None,
        task: str | None = None,
    ) -> Dataset:
        """A stream, such as a PyTorch DataLoader. Each batch is (x, y), or a dict of arrays.

        It is walked once now, and once an epoch, and must give as many samples each time.
        """
        given = zip(SPLITS, (train, valid, test), strict=True)
        return Stream({split: x for split, x in given if x is not None}, checked_task(task))

    @staticmethod
    def from_arrays(
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        valid: Part | None = None,
        test: Part | None = None,
        task: str | None = None,
    ) -> Dataset:
        """A data set of arrays that have one sample in each row.

        Args:
            x: The inputs, (samples, ...). Images are (samples, height, width, channels). It may be
                a sparse matrix; or a DataFrame of numbers, whose names a model then goes by.
            y: Labels, (samples,); or targets, (samples, ...). With task="classification",
                (samples, ...) is a label for each position, and -100 one that is ignored.
            valid: A pair (x, y) to validate on, or just x if there is no `y`.
            test: Likewise, to test on. With neither of the two, nothing is copied.
            task: "classification" or "regression", where the type of `y` would mislead.
        """
        parts: dict[str, Mapping[str, Any]] = {}
        parts["train"] = {"x": x} if y is None else {"x": x, "y": y}
        for split, part in (("valid", valid), ("test", test)):
            if part is None:
                continue
            if y is None:
                parts[split] = {"x": part}
            elif isinstance(part, tuple | list) and len(part) == 2:
                parts[split] = {"x": part[0], "y": part[1]}
            else:
                raise InputError(f"{split} must be a pair (x, y), as the training data is.")
        if is_sparse(x):
            first, *others = (_Sparse(part, checked_task(task)) for part in parts.values())
            return first.followed_by(others, list(parts)) if others else first
        names = _column_names(x)
        for split, arrays in parts.items():
            if names and _column_names(arrays["x"]) not in (None, names):
                parts[split] = {**arrays, "x": _reordered(split, arrays["x"], names)}
        dataset = ArrayDataset(parts, checked_task(task))
        dataset.reading = {"format": "columns", "names": names} if names else None
        return dataset


def _column_names(x: Any) -> list[str] | None:
    """Those of a DataFrame, if they are texts that tell its columns apart."""
    names = list(getattr(x, "column_names", getattr(x, "columns", ())))
    are_names = all(isinstance(name, str) for name in names) and len({*names}) == len(names)
    return names if names and are_names else None


def _reordered(split: str, frame: Any, names: Sequence[str]) -> Host:
    places = {name: at for at, name in enumerate(_column_names(frame) or ())}
    if absent := [name for name in names if name not in places]:
        raise InputError(f'the {split} data lacks the column "{absent[0]}".')
    return np.asarray(frame)[:, [places[name] for name in names]]


class _Sparse(Dataset):
    """Its "x" is a sparse matrix."""

    thread_safe = vectorized = True

    def __init__(self, arrays: Mapping[str, Any], task: str | None) -> None:
        self.task = task
        self._columns: dict[str, Any] = {
            key: SparseRows(x) if is_sparse(x) else stacked(key, x) for key, x in arrays.items()
        }
        if len(self._columns.get("y", self)) != len(self):
            raise InputError(
                f"there are {len(self)} rows of x but {len(self._columns['y'])} of y. Give one of "
                "each for every sample."
            )

    def __len__(self) -> int:
        return len(self._columns["x"])

    def __getitem__(self, index: int) -> dict[str, Any]:
        batch = self.read_batch(np.array([range(len(self))[index]]))
        return {key: values[0] for key, values in batch.items()}

    def keys(self) -> list[str]:
        return list(self._columns)

    def read_batch(self, indices: Host) -> dict[str, Host]:
        return {key: values[indices] for key, values in self._columns.items()}

    def target_column(self) -> Host:
        return np.asarray(self._columns["y"][:])


class ArrayDataset(Dataset):
    """Whole columns in memory, given by split and then by key."""

    in_memory = thread_safe = vectorized = True

    def __init__(self, parts: Mapping[str, Mapping[str, Any]], task: str | None = None) -> None:
        self.task = task
        self._splits: dict[str, ArrayLike] = {}
        self._length = 0
        checked_count(sum(_rows_in(part["x"]) for part in parts.values()))
        columns: dict[str, list[Host]] = {}
        for split, part in parts.items():
            arrays = {key: stacked(f"{split} {key}", values) for key, values in part.items()}
            for key, values in arrays.items():
                if len(values) != len(arrays["x"]):
                    raise InputError(
                        f"the {split} data has {len(arrays['x'])} rows of x but {len(values)} of "
                        f"{key}. Give one of each for every sample."
                    )
                earlier = columns.setdefault(key, [])
                if earlier and earlier[0].shape[1:] != values.shape[1:]:
                    raise InputError(
                        f"{key} has shape {values.shape[1:]} in the {split} data, but "
                        f"{earlier[0].shape[1:]} in the training data."
                    )
                earlier.append(values)
            self._splits[split] = np.arange(len(arrays["x"])) + self._length
            self._length += len(arrays["x"])
        self._columns = {key: joined_in_place(arrays) for key, arrays in columns.items()}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {key: values[index] for key, values in self._columns.items()}

    def keys(self) -> list[str]:
        return list(self._columns)

    def splits(self) -> Mapping[str, ArrayLike]:
        return self._splits

    def column(self, key: str) -> Host:
        return self._columns[key]

    def read_batch(self, indices: Host) -> dict[str, Host]:
        return {key: values[indices] for key, values in self._columns.items()}


class Stream(Dataset):
    """Batches from an iterable for each split, which is walked once now, to count its samples
    and collect its labels, and then once an epoch. Indexing reaches only the first samples."""

    def __init__(self, sources: Mapping[str, Iterable[Any]], task: str | None) -> None:
        self._sources, self.task, self.varies = dict(sources), task, True
        self._splits: dict[str, ArrayLike] = {}
        self._length, labels, first, kept = 0, list[Host](), list[dict[str, Host]](), 0
        seen = set[Any]()
        for split, source in self._sources.items():
            if isinstance(source, Iterator) and not hasattr(source, "reset"):
                raise InputError(
                    f"the {split} batches can be walked only once. Pass something that starts "
                    "again at each epoch, such as a DataLoader or a list."
                )
            start = self._length
            for batch in keyed_batches(source):
                self._length = checked_count(self._length + len(batch["x"]), "the stream")
                if "y" in batch and batch["y"].size == len(batch["x"]):
                    labels.append(batch["y"].copy())
                elif "y" in batch and task == "classification":  # too many to keep them all
                    present = set(np.unique(batch["y"]).tolist())
                    if kept < KEPT_BYTES or not present <= seen:
                        labels.append(batch["y"].copy())
                    seen |= present
                if split == "train" and kept < KEPT_BYTES:
                    first.append({key: values.copy() for key, values in batch.items()})
                    kept += sum(values.nbytes for values in batch.values())
            self._splits[split] = np.arange(start, self._length)
        if not first:
            raise InputError("the stream has no training batches.")
        self.first = {key: np.concatenate([batch[key] for batch in first]) for key in first[0]}
        self._labels = labels

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not 0 <= index < len(self.first["x"]):
            raise InputError("a stream can only be read in order.")
        return {key: values[index] for key, values in self.first.items()}

    def splits(self) -> Mapping[str, ArrayLike]:
        return self._splits

    def target_column(self) -> Host:
        return np.concatenate(self._labels)

    def chunks(self, split: str, sizes: Iterable[int]) -> Iterator[dict[str, Host]]:
        """One pass over a split, cut anew into batches of these sizes."""
        return rebatched(keyed_batches(self._sources[split]), sizes, split)


class Wrapped(Dataset):
    """Anything with `__len__` and `__getitem__`."""

    def __init__(self, items: Any) -> None:
        self._items, self._lock = items, threading.Lock()
        self.thread_safe = True  # by the lock
        # One that augments by itself must be read afresh at each epoch.
        self.varies = any(self._differs(at) for at in range(min(len(self), 8)) for _ in range(2))

    def _differs(self, index: int) -> bool:
        first, second = (stack_samples([self[index]], [index]) for _ in range(2))
        return any(
            x.dtype.kind != "O" and x.tobytes() != second[key].tobytes() for key, x in first.items()
        )

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        with self._lock:
            return keyed(self._items[int(index)])


class _Over(Dataset):
    """Passes on what it knows of the data set beneath it."""

    def __init__(self, base: Dataset) -> None:
        self.base = base
        for name in ("task", "notices", "reading", "decodes", "varies", "thread_safe"):
            setattr(self, name, getattr(base, name))

    def _with_base(self, base: Dataset) -> Self:
        other = copy.copy(self)
        _Over.__init__(other, base)
        return other

    def default_normalizer(self) -> Any:
        return self.base.default_normalizer()

    def decoded_at(self, size: tuple[int, int]) -> Dataset:
        return self._with_base(self.base.decoded_at(size))

    def cropped_to(self, side: int) -> Dataset:
        return self._with_base(self.base.cropped_to(side))

    def in_table_version(self, version: int) -> Dataset:
        base = self.base.in_table_version(version)
        return self if base is self.base else self._with_base(base)


class Subset(_Over):
    def __init__(self, base: Dataset, indices: ArrayLike | slice) -> None:
        super().__init__(base)
        self.vectorized = base.vectorized
        self.indices = checked_indices(indices, len(base)).reshape(-1)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        return self.base[int(self.indices[index])]

    def keys(self) -> list[str]:
        return self.base.keys()

    def splits(self) -> Mapping[str, ArrayLike]:
        pairs = self.base.splits().items()
        return {split: np.flatnonzero(np.isin(self.indices, theirs)) for split, theirs in pairs}

    def read_batch(self, indices: Host) -> dict[str, Host]:
        return self.base.read_batch(self.indices[indices])

    def target_column(self) -> Host:
        return np.asarray(self.base.target_column()[self.indices])

    def fitted_to(self, train: Host) -> Dataset:
        return self._with_base(self.base.fitted_to(self.indices[train]))

    def for_training(self) -> Dataset:
        return self._with_base(self.base.for_training())

    def in_detail(self) -> Dataset:
        return self._with_base(self.base.in_detail())


class Selection(_Over):
    """Other names for some of a data set's keys. A name with slashes reaches into a sample."""

    def __init__(self, base: Dataset, keys: Mapping[str, str]) -> None:
        super().__init__(base)
        self._keys, self.reading = dict(keys), None

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.base[index]
        return {name: at_path(sample, path) for name, path in self._keys.items()}

    def splits(self) -> Mapping[str, ArrayLike]:
        return self.base.splits()


class View(_Over):
    def __init__(self, base: Dataset, views: Mapping[str, ArrayLike]) -> None:
        super().__init__(base)
        self._views = {name: checked_indices(picks, len(base)) for name, picks in views.items()}
        if len({picks.shape[:1] for picks in self._views.values()} | {()}) != 2 or not all(
            picks.ndim for picks in self._views.values()
        ):
            raise InputError("a view needs one or more arrays of indices, all of one length.")
        self.reading = None

    def __len__(self) -> int:
        return len(next(iter(self._views.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = {}
        for name, picks in self._views.items():
            chosen = np.asarray(picks[index])
            for key, values in self.base.read_batch(chosen.reshape(-1)).items():
                sample[f"{name}/{key}"] = values.reshape((*chosen.shape, *values.shape[1:]))[()]
        return sample


class Concatenation(Dataset):
    """`splits` names the split of each part; without it, the parts' own splits stand."""

    def __init__(self, parts: Sequence[Dataset], splits: Sequence[str] | None = None) -> None:
        self.parts, self._names = list(parts), splits
        checked_count(sum(map(len, parts)))
        self._starts = np.cumsum([0, *map(len, parts)])
        tasks = {part.task for part in parts} - {None}
        if len(tasks) > 1 or len({frozenset(part.keys()) for part in parts if len(part)}) > 1:
            raise InputError("data sets must have the same keys and task to be concatenated.")
        self.task, self.reading = next(iter(tasks), None), parts[0].reading
        self.notices = [notice for part in parts for notice in part.notices]
        self.decodes = any(part.decodes for part in parts)
        self.vectorized = all(part.vectorized for part in parts)
        self.varies = any(part.varies for part in parts)
        self.thread_safe = all(part.thread_safe for part in parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        number, place = self.locate(index)
        return self.parts[number][place]

    def as_stored(self, index: int) -> Mapping[str, Any]:
        number, place = self.locate(index)
        return self.parts[number].as_stored(place)

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the part that has a sample, and its index there."""
        index = range(len(self))[index]
        number = int(np.searchsorted(self._starts, index, "right")) - 1
        return number, index - int(self._starts[number])

    def name_of(self, number: int) -> str:
        """What a message calls one of the parts."""
        return f"the {self._names[number]} data" if self._names else f"part {number + 1}"

    def splits(self) -> Mapping[str, ArrayLike]:
        found: dict[str, list[Host]] = {split: [] for split in SPLITS}
        for at, part in enumerate(self.parts):
            own = {self._names[at]: np.arange(len(part))} if self._names else part.splits()
            for split, indices in own.items():
                found.setdefault(split, []).append(np.asarray(indices, np.int64) + self._starts[at])
        return {split: np.concatenate(pieces) for split, pieces in found.items() if pieces}

    def read_batch(self, indices: Host) -> dict[str, Host]:
        homes = np.searchsorted(self._starts, indices, "right") - 1
        pieces: list[dict[str, Host]] = [
            self.parts[at].read_batch(indices[homes == at] - self._starts[at])
            for at in np.unique(homes)
        ]
        if len(pieces) == 1:
            return pieces[0]
        order = np.argsort(np.argsort(homes, kind="stable"))
        return {key: joined(key, [piece[key] for piece in pieces])[order] for key in pieces[0]}

    def target_column(self) -> Host:
        return joined("y", [part.target_column() for part in self.parts if len(part)])

    def decoded_at(self, size: tuple[int, int]) -> Dataset:
        return Concatenation([part.decoded_at(size) for part in self.parts], self._names)

    def cropped_to(self, side: int) -> Dataset:
        return Concatenation([part.cropped_to(side) for part in self.parts], self._names)

    def in_table_version(self, version: int) -> Dataset:
        parts = [part.in_table_version(version) for part in self.parts]
        return self if parts == self.parts else Concatenation(parts, self._names)


def _rows_in(values: Any) -> int:
    """The length of what may become an array, found without converting it; or else 0."""
    with suppress(TypeError):  # an array of no axes
        if isinstance(values, Sized):
            return len(values)
    return 0


def checked_task(task: str | None) -> str | None:
    if task is not None and task not in TASKS:
        raise InputError(f'there is no task "{task}". {suggest(task, TASKS)}')
    return task


def as_dataset(source: Any) -> Dataset:
    """A Dataset for anything that can be indexed, or walked batch by batch."""
    if isinstance(source, Dataset):
        return source
    whole = hasattr(source, "__array__")  # an array or a data frame: it is not clear what is "y"
    if not whole and not isinstance(source, str | bytes | Mapping | tuple | os.PathLike):
        if hasattr(source, "__len__") and hasattr(source, "__getitem__"):
            return Wrapped(source)
        if isinstance(source, Iterable):
            return Dataset.from_batches(source)
    raise InputError(
        f"this needs a Dataset, not {type(source).__name__}. "
        "Use Dataset.from_arrays(x, y) or open_dataset(path)."
    )
