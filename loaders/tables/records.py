"""Rows that arrive as JSON values, for a model that was trained on a table."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mokosh.engine import InputError
from mokosh.engine.errors import suggest
from mokosh.engine.graph.array import Host

from .applying import Findings, Inputs
from .categories import category
from .cells import cleaned, name_key, spelled
from .details.slots import detail_width
from .encoding import Encoding, version_of
from .sheet import Chunk, Column, Sheet

FEW_RECORDS = 32  # with more, going by column is sooner done
_PLAIN_TYPES = {"number": (int, float), "boolean": (bool, int, float)}
MOST_NESTING = 16  # of objects in a record


class _Records(Sheet):
    source, row_word = "the input", "sample"

    def __init__(self, columns: list[Column], rows: Sequence[Sequence[str]], first: int) -> None:
        self.columns, self._rows, self._first = columns, rows, first

    def chunks(self, columns: Sequence[Column], *, with_lines: bool) -> Iterator[Chunk]:
        yield range(self._first, self._first + len(self._rows)), list(zip(*self._rows, strict=True))


def encode_records(
    encoding: Encoding, records: Sequence[Any], first: int = 0, findings: Findings | None = None
) -> Host:
    """Each is a dict by column name, or a list in the columns' order. None is a missing cell.

    `first` is the number by which messages call the first of them. `findings` gets what is odd.
    """
    names = [entry["name"] for entry in encoding["columns"]]
    rows = [_cells(names, record, number) for number, record in enumerate(records, first)]
    findings = findings or Findings()
    if len(rows) <= FEW_RECORDS and (plain := _plainly(encoding, rows)) is not None:
        findings.add_plain(len(rows))
        return plain
    texts = [[*map(spelled, row)] for row in rows]
    sheet = _Records([Column(name, "text", ".") for name in names], texts, first)
    return Inputs(sheet, {**encoding, "header": True}, findings).whole()


def _plainly(encoding: Encoding, rows: Sequence[Sequence[Any]]) -> Host | None:
    """The short way for a small request. None if any cell is missing, unseen or to be parsed."""
    version, vectors = version_of(encoding), []
    for row in rows:
        vector: list[float] = []
        for entry, value in zip(encoding["columns"], row, strict=True):
            kind = entry["kind"]
            if "terms" in entry:
                return None
            if kind == "text":
                key = category(cleaned(spelled(value)), version)
                if not key or key not in entry["categories"]:
                    return None
                vector += map(key.__eq__, entry["categories"])
            elif type(value) in _PLAIN_TYPES.get(kind, ()) and abs(value) < 1e38:
                vector.append(float(value) - entry.get("origin", 0))
            else:
                return None
        vectors.append(vector)
    details = [0.0] * sum(map(detail_width, encoding["columns"]))
    return np.array([x + details for x in vectors], np.float64) if vectors else None


def flattened(record: Mapping[str, Any], depth: int = 0) -> Mapping[str, Any]:
    """The fields of a nested object are called "outer.inner"."""
    if depth == MOST_NESTING or dict not in map(type, record.values()):
        return record
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": x for name, x in flattened(value, depth + 1).items()}
        else:
            flat[key] = value
    return flat


def _cells(names: Sequence[str], record: Any, number: int) -> list[Any]:
    if isinstance(record, Mapping):
        record = (
            [record[x] for x in names]
            if all(map(record.__contains__, names))
            else (_loosely(names, record, number))
        )
    if not isinstance(record, list) or len(record) != len(names):
        raise InputError(f"sample {number} must be a row with the columns {', '.join(names[:50])}.")
    for name, value in zip(names, record, strict=True):
        if isinstance(value, list | dict):
            raise InputError(f'"{name}" of sample {number} must be a number, text or null.')
    return record


def _loosely(names: Sequence[str], record: Mapping[Any, Any], number: int) -> list[Any]:
    flat = {**flattened(record), **record}
    loose = {name_key(str(key)): value for key, value in flat.items()}
    values = []
    for name in names:
        if name in flat or name_key(name) in loose:
            values.append(flat[name] if name in flat else loose[name_key(name)])
        elif "." in name and record.get(name.partition(".")[0], "") is None:
            values.append(None)  # the whole object is null
        else:
            spare = [str(key)[:80] for key in list(record)[:50] if key not in names]
            hint = f"Give null for a gap. The columns are: {', '.join(names[:50])}."
            if difflib.get_close_matches(name, spare):
                hint = suggest(name, spare)
            raise InputError(f'sample {number} lacks the column "{name}". {hint}')
    return values
