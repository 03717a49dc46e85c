"""Runs side by side, and tables for a terminal."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mokosh.engine import get_path
from mokosh.engine.display.formatting import shortened
from mokosh.engine.runs.files import to_json

from ..logs import printable

WIDEST_CELL = 40  # on a terminal
_BOOKKEEPING = {"samples", "seconds", "backend", "fallbacks", "weights_sha256", "epochs"}

Row = dict[str, Any]


class Summary(NamedTuple):
    """A run's model in brief. The dicts are flat.

    Attributes:
        settings: Its configuration and seed.
        setup: Its script, network and solver, as far as they are known.
    """

    name: str
    state: str
    settings: Row
    setup: Row
    figures: Row


def table(summaries: Iterable[Summary], *, brief: bool = False) -> list[Row]:
    """For each run, what the runs differ in, and its figures.

    Args:
        brief: Leave out a network or solver that differs only as one script's settings do.
    """
    runs = list(summaries)
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    columns = {key: [run.settings.get(key) for run in runs] for key in keys}
    columns = {key: x for key, x in columns.items() if len({*map(to_json, x)}) > 1}
    for key in dict.fromkeys(key for run in runs for key in run.setup):
        if brief and _follows_from_settings(key, runs):
            continue
        values = [run.setup.get(key) for run in runs]
        if _differs_in(key, runs) and not any(_repeats(values, x) for x in columns.values()):
            columns[f"setup/{key}" if key in keys else key] = values
    if "script" in columns and len({*columns["script"]}) == len(
        {x.setup.get("code") for x in runs}
    ):
        columns.pop("code", None)  # the names tell the scripts apart already
    taken = {"run", "state", *(key for run in runs for key in run.figures)}
    return [
        {"run": run.name, "state": run.state}
        | {f"config/{key}" if key in taken else key: x[at] for key, x in columns.items()}
        | run.figures
        for at, run in enumerate(runs)
    ]


def _differs_in(key: str, runs: Sequence[Summary]) -> bool:
    """What is not known of a run is no difference; but that its solver lacks an argument is."""
    known = [run.setup for run in runs if key.partition("/")[0] in run.setup]
    return len({to_json(setup.get(key)) for setup in known}) > 1


def _follows_from_settings(key: str, runs: Sequence[Summary]) -> bool:
    codes = {run.setup.get("code") for run in runs}
    if len(codes) > 1 or None in codes:
        return False
    alike = defaultdict[str, list[Summary]](list)
    for run in runs:
        alike[to_json(sorted(run.settings.items()))].append(run)
    return not any(_differs_in(key, group) for group in alike.values())


def _repeats(values: Sequence[Any], others: Sequence[Any]) -> bool:
    return all(x is None or x == other for x, other in zip(values, others, strict=True))


def sorted_rows(rows: Sequence[Row], column: str, *, descending: bool) -> list[Row]:
    """Numbers come before text. Rows that have no value, or NaN, are last either way."""

    def has_value(row: Row) -> bool:
        value = row.get(column)
        return value is not None and not (isinstance(value, float) and math.isnan(value))

    def place(row: Row) -> tuple[bool, float, str]:
        value = row[column]
        return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))

    present = sorted(filter(has_value, rows), key=place, reverse=descending)
    return [*present, *(row for row in rows if not has_value(row))]


def figures_of(results: Mapping[str, Any]) -> Row:
    """The numbers among a run's results, and those of its best epoch or else of its last."""
    epochs, row = results.get("epochs"), {}
    if isinstance(epochs, list):
        best = results.get("best_epoch")
        shown = get_path(epochs, [best - 1 if isinstance(best, int) else -1], {})
        modes = {mode: get_path(shown, [mode], {}) for mode in ("train", "valid")}
        row, results = {"epochs done": len(epochs)}, {"best_epoch": best, **modes, **results}
    return row | {
        path: value
        for path, value in flattened(results).items()
        if isinstance(value, int | float) and path.rpartition("/")[2] not in _BOOKKEEPING
    }


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Row:
    """A list stays one value."""
    flat: Row = {}
    for key, value in tree.items():
        flat |= (
            flattened(value, f"{prefix}{key}/")
            if isinstance(value, dict)
            else {prefix + key: value}
        )
    return flat


def aligned(lines: Sequence[Sequence[str]]) -> str:
    columns = []
    for column in zip(*lines, strict=True):
        cells = shortened([printable(" ".join(x.split())) for x in column], WIDEST_CELL)
        width = max(map(len, cells))
        columns.append([cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
