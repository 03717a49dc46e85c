"""Amounts of memory, as people write them."""

import re

from .errors import InputError

_PREFIXES = "kMGT"


def parse_size(name: str, value: object) -> int:
    """A number of bytes, or text such as "200MB" or "1.5GiB"."""
    found = re.fullmatch(
        r"(\d{1,20}(?:\.\d{0,9})?) ?(?:([KMGT])(I?))?B?", str(value).upper().strip()
    )
    size = 0
    if found:
        power = _PREFIXES.upper().index(found[2]) + 1 if found[2] else 0
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
    if size < 1:
        raise InputError(f"{name} must be a size such as 200MB or 1.5GiB, not {value!r}.")
    return size


def size_text(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, len(_PREFIXES))
    if not power:
        return f"{nbytes} bytes"
    return f"{nbytes / 1000**power:.1f}".removesuffix(".0") + f" {_PREFIXES[power - 1]}B"
