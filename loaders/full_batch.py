"""The loader that holds a whole data set, and gathers batches from it on the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mokosh import kernels as ops
from mokosh.engine import Array, InputError
from mokosh.engine.array import Host
from mokosh.engine.errors import number, suggest, whole_number
from mokosh.engine.random import generator

from . import normalizers
from .columns import holds_labels, number_labels, numeric
from .dataset import SPLITS, Dataset
from .feed import Feed
from .normalizers import Normalizer
from .splits import hold_out

MOST_SAMPLES = 2**31 - 1  # indices are int32


class FullBatchLoader(Feed):
    """Pins a data set on the device in its stored type, and feeds its training split.

    One kernel gathers, converts and normalises each batch. `feed` gives the other splits.

    Args:
        dataset: Leave it out in a subclass that overrides `load_data`.
        validation_ratio: The share of the training and validation data to validate on, drawn
            afresh and stratified. None keeps the data set's own split; 0 trains on both.
        normalizer: For "x": a Normalizer, or "auto", "none", "range", "feature_range",
            "standard" or "whiten". "auto" standardises each feature, or each channel of images.
        target_normalizer: For regression targets. "auto" standardises them unless they all lie
            in [0, 1]. Losses are in normalised units; predictions are mapped back.
        drop_last: Leave out an epoch's short last batch.
        on_device: False leaves the data on the host, as it is (memory-mapped, say), and copies
            each batch from there.
        dtype: float32 or float64: the type of the batches, and so of the network.

    Attributes:
        splits: Sample indices by split.
        classes: The labels, in the order of their numbers in "y"; None unless "y" holds labels.
        columns: The data by key, not normalised.
    """

    def __init__(
        self,
        dataset: Dataset | None = None,
        batch_size: int = 64,
        *,
        validation_ratio: float | None = None,
        normalizer: Normalizer | str | None = "auto",
        target_normalizer: Normalizer | str | None = "auto",
        shuffle: bool = True,
        drop_last: bool = False,
        on_device: bool = True,
        dtype: DTypeLike = "float32",
        name: str | None = None,
    ) -> None:
        size = whole_number("batch_size", batch_size)
        super().__init__(self, "train", size, shuffle=shuffle, drop_last=drop_last, name=name)
        if validation_ratio is not None:
            validation_ratio = number("validation_ratio", validation_ratio, below=1)
        if dtype not in ("float32", "float64", np.float32, np.float64):
            raise InputError(f"dtype must be float32 or float64, not {dtype!r}.")
        self.dataset, self.validation_ratio = dataset, validation_ratio
        self.on_device, self.dtype = on_device, np.dtype(dtype)
        self._choices = normalizers.named(normalizer), normalizers.named(target_normalizer)
        self.classes: list[Any] | None = None
        self.columns: dict[str, Host] = {}
        self._pinned: dict[str, Array] = {}

    def load_data(self) -> Dataset:
        """The data set. A subclass may build it here, with `Dataset.from_arrays` for instance."""
        if self.dataset is None:
            raise InputError(f"{self.name} has no data. Pass a Dataset, or override load_data().")
        return self.dataset

    def gather(self, indices: Host) -> Mapping[str, ArrayLike]:
        """The given samples by key, in numpy, before normalisation.

        This runs at every step if `on_device` is False or a subclass overrides it.
        """
        return {key: column[indices] for key, column in self.columns.items()}

    def emit_gather(self, indices: Array) -> Mapping[str, Array]:
        """`gather` as ops. A subclass that overrides this one keeps the step on the device."""
        if not self._pinned:
            self._pinned = {
                k: Array(self._storable(v), copy=False) for k, v in self.columns.items()
            }
            for column in self._pinned.values():
                column.storage.pinned = True
        return {key: ops.take(column, indices) for key, column in self._pinned.items()}

    def feed(self, split: str, batch_size: int | None = None) -> Feed:
        """A unit that gives one split of the same data, in order."""
        if split not in SPLITS:
            raise InputError(f'there is no split "{split}". {suggest(split, SPLITS)}')
        size = self.batch_size if batch_size is None else whole_number("batch_size", batch_size)
        return Feed(self, split, size)

    def load(self, seed: int = 0) -> None:
        """Read, check and split the data, and fit the normalizers. Later calls do nothing."""
        if self.columns:
            return
        dataset = self.load_data()
        if not isinstance(dataset, Dataset):
            raise InputError(
                f"{self.name} needs a Dataset, not {type(dataset).__name__}. "
                "Use Dataset.from_arrays(x, y) or open_dataset(path)."
            )
        self.size = len(dataset)
        if not 0 < self.size <= MOST_SAMPLES:
            raise InputError(f"a data set must have 1 to {MOST_SAMPLES} samples, not {self.size}.")
        columns = self._read(dataset)
        self.splits = self._divide(dataset, columns, seed)
        train = self.splits["train"]
        self.normalizer = self._choices[0] or normalizers.for_inputs(columns["x"])
        self.normalizer.fit(columns["x"], train)
        self.target_normalizer = Normalizer()
        if "y" in columns and self.classes is None:
            self.target_normalizer = self._choices[1] or normalizers.for_targets(
                columns["y"], train
            )
            self.target_normalizer.fit(columns["y"], train)
        self.columns = columns

    @property
    def gathers_on_host(self) -> bool:
        return not self.on_device or type(self).gather is not FullBatchLoader.gather

    def host_batch(self, indices: Host) -> dict[str, Host]:
        batch = {key: self._storable(np.asarray(x)) for key, x in self.gather(indices).items()}
        if "x" not in batch or any(x.shape[:1] != indices.shape for x in batch.values()):
            raise InputError(
                f'gather() of {self.name} must return a dict with "x", and in each of its arrays '
                "one row for each index."
            )
        return batch

    def normalized(self, raw: Mapping[str, Array]) -> dict[str, Array]:
        batch = {**raw, "x": self.normalizer.emit(raw["x"], self.dtype)}
        if "y" in raw and self.classes is None:
            batch["y"] = self.target_normalizer.emit(raw["y"], self.dtype)
        return batch

    def _storable(self, values: Host) -> Host:
        """Bytes stay bytes; floats take the network's type."""
        return values.astype(self.dtype, copy=False) if values.dtype.kind == "f" else values

    def _read(self, dataset: Dataset) -> dict[str, Host]:
        keys = dataset.keys()
        if "x" not in keys:
            raise InputError(f'samples need the key "x" for their input, and have {keys}.')
        columns = {key: dataset.column(key) for key in keys}
        if (y := columns.get("y")) is not None and (
            dataset.task == "classification" or (dataset.task is None and holds_labels(y))
        ):
            self.classes, columns["y"] = number_labels(y)
        for key, values in columns.items():
            if values.ndim == 1 and (key == "x" or (key == "y" and self.classes is None)):
                columns[key] = values[:, None]
        return {
            key: numeric(key, values, self.dtype)
            for key, values in columns.items()
            if key in ("x", "y") or values.dtype.kind in "biuf"  # names and paths stay behind
        }

    def _divide(self, dataset: Dataset, columns: Mapping[str, Host], seed: int) -> dict[str, Host]:
        given = dataset.splits()
        for split in given.keys() - SPLITS:
            raise InputError(f'there is no split "{split}". {suggest(split, SPLITS)}')
        splits = {split: np.asarray(given.get(split, ()), np.int64) for split in SPLITS}
        for split, indices in splits.items():
            if ((indices < 0) | (indices >= self.size)).any():
                raise InputError(f"the {split} split has indices outside [0, {self.size}).")
        if not len(splits["train"]):
            raise InputError("the data set has no train samples.")
        if self.validation_ratio is not None:
            splits["train"], splits["valid"] = hold_out(
                np.concatenate([splits["train"], splits["valid"]]),
                self.validation_ratio,
                generator(seed, "split"),
                columns["y"] if self.classes else None,
                self.classes or (),
            )
        return splits
