"""numpy's .npy files."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from mokosh.engine import InputError
from mokosh.engine.array import Host

MAGIC = np.lib.format.MAGIC_PREFIX


def read_npy(path: Path) -> Host:
    """Memory-mapped, so a file of any size will do. Pickled objects are refused."""
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (OSError, ValueError, EOFError, OverflowError, TokenError) as error:
        raise InputError(
            f"{path} is damaged, or holds no plain array ({error}). "
            "Save an array of numbers with numpy.save."
        ) from error
