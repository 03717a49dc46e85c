"""mokosh predict"""

import csv
import math
import re
import sys
from argparse import Namespace

from mokosh.units import Model

from ..logs import logging_to_terminal
from .devices import device_from
from .inspect import read_options

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def execute(args: Namespace) -> None:
    with logging_to_terminal(quiet=True):
        model = Model.load(args.run, device=device_from(args), fallback=not args.no_fallback)
        writer = csv.writer(sys.stdout, lineterminator="\n")
        parts = model.outputs_for_file(args.file, **read_options(args))
        for number, (outputs, names) in enumerate(parts):
            predictions, probabilities = model.interpret(outputs)
            width = math.prod(predictions.shape[1:])
            if number == 0:
                writer.writerow(
                    map(_as_text, _header(model, width) + ["file"] * (names is not None))
                )
            if probabilities is None:
                rows = predictions.reshape(-1, width).astype(str).tolist()
            else:
                pairs = zip(predictions, probabilities.tolist(), strict=True)
                rows = [[_as_text(str(label)), *(f"{p:.7g}" for p in row)] for label, row in pairs]
            for row, name in zip(rows, names or (), strict=False):
                row.append(_as_text(name.encode(errors="backslashreplace").decode()))
            writer.writerows(rows)


def _header(model: Model, width: int) -> list[str]:
    names = ["prediction"] if width == 1 else [f"prediction_{at}" for at in range(width)]
    return names + [f"p_{label}" for label in model.classes or ()]


def _as_text(label: str) -> str:
    """An apostrophe keeps a spreadsheet from running a label as a formula."""
    risky = label.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(label)
    return f"'{label}" if risky else label
