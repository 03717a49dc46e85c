"""Data sets, file formats, splits, normalizers and the loader units."""

from .dataset import Dataset
from .full_batch import FullBatchLoader
from .normalizers import (
    MeanSubtractor,
    Normalizer,
    RangeNormalizer,
    StandardNormalizer,
    WhiteningNormalizer,
)
from .sources import open_dataset

__all__ = [
    "Dataset",
    "FullBatchLoader",
    "MeanSubtractor",
    "Normalizer",
    "RangeNormalizer",
    "StandardNormalizer",
    "WhiteningNormalizer",
    "open_dataset",
]
