"""Optional libraries, loaded when a file needs one."""

import functools
import importlib
from typing import Any

from mokosh.engine import InputError


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs Mokosh's `{extra}` extra ({error}). "
            f"In a clone: pip install '.[{extra}]'"
        ) from error


@functools.cache
def pillow() -> Any:
    return require("PIL.Image", "images", "working with images")
