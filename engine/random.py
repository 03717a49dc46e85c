"""Random numbers that are a function of a key, so that nothing has to be saved to repeat them."""

import hashlib

import numpy as np


def random_key(*parts: int | str) -> int:
    """A 32-bit key made from a seed and whatever tells this use of it from others."""
    return int.from_bytes(_digest(parts)[:4], "little")


def generator(*parts: int | str) -> np.random.Generator:
    """A counter-based numpy generator, keyed as `random_key` is."""
    return np.random.Generator(np.random.Philox(key=int.from_bytes(_digest(parts)[:16], "little")))


def _digest(parts: tuple[int | str, ...]) -> bytes:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
