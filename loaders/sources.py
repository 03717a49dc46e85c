"""From what a user names to a data set, or to an array of samples."""

import os
from pathlib import Path

from mokosh.engine import InputError
from mokosh.engine.array import Host

from . import catalog
from .dataset import Dataset
from .formats import idx, npy


def open_dataset(source: str | os.PathLike[str]) -> Dataset:
    """A folder of IDX files, or one of the names "fashion-mnist" and "mnist".

    A name is looked up in the cache and in /usr/share/datasets, and else downloaded.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a data set is given by a path or a name, not by {source!r}.")
    path = Path(source).expanduser()
    if source in catalog.CATALOG and not (path.is_dir() and idx.find_files(path)):
        path = catalog.locate(str(source))
    if not path.is_dir():
        raise InputError(
            f"{source} {'is not a folder' if path.exists() else 'does not exist'}. Give a folder "
            f"of IDX files, or one of the names {' and '.join(catalog.CATALOG)}."
        )
    return idx.open_folder(path)


def read_samples(path: Path) -> Host:
    """The array in an npy or IDX file, told apart by content."""
    try:
        with path.open("rb") as file:
            start = file.read(len(npy.MAGIC))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    if start == npy.MAGIC:
        return npy.read_npy(path)
    if start[:2] in (b"\0\0", b"\x1f\x8b"):
        return idx.read_idx(path)
    raise InputError(f"{path} is neither an npy nor an IDX file. Save the samples with numpy.save.")
