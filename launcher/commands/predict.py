"""mokosh predict"""

import csv
import math
import re
import sys
from argparse import Namespace
from pathlib import Path

from mokosh.engine import InputError
from mokosh.loaders.sources import read_samples
from mokosh.units import Model

from ..logs import logging_to_terminal
from .devices import device_from

ROWS_AT_ONCE = 4096

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def execute(args: Namespace) -> None:
    with logging_to_terminal(quiet=True):
        model = Model.load(args.run, device=device_from(args), fallback=not args.no_fallback)
        samples = read_samples(Path(args.file))
        try:
            samples = model.conform(samples)
        except InputError as error:
            raise InputError(f"{args.file}: {error}") from error
        writer = csv.writer(sys.stdout, lineterminator="\n")
        for start in range(0, max(len(samples), 1), ROWS_AT_ONCE):
            outputs = model.outputs(samples[start : start + ROWS_AT_ONCE])
            predictions, probabilities = model.interpret(outputs)
            width = math.prod(predictions.shape[1:])
            if start == 0:
                writer.writerow(_header(model, width))
            if probabilities is None:
                writer.writerows(predictions.reshape(-1, width).astype(str))
            else:
                for label, row in zip(predictions, probabilities.tolist(), strict=True):
                    writer.writerow([_as_text(str(label)), *(f"{p:.7g}" for p in row)])


def _header(model: Model, width: int) -> list[str]:
    names = ["prediction"] if width == 1 else [f"prediction_{at}" for at in range(width)]
    return names + [f"p_{label}" for label in model.classes or ()]


def _as_text(label: str) -> str:
    """An apostrophe keeps a spreadsheet from running a label as a formula."""
    risky = label.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(label)
    return f"'{label}" if risky else label
