"""mokosh runs"""

import csv
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mokosh.engine import InputError, ResultStore
from mokosh.engine.display.formatting import as_text
from mokosh.engine.errors import suggest
from mokosh.engine.runs.files import to_json
from mokosh.engine.runs.results import run_folders

from ...logs import logging_to_terminal
from ...reports.comparison import Row, aligned, sorted_rows, table
from ...reports.summaries import full_summary_of, summary_of


def execute(args: Namespace) -> None:
    with logging_to_terminal(quiet=True):
        store, folders = gather(args.paths or ["runs"])
        if args.save:
            earlier = ResultStore.load(args.save) if os.path.exists(args.save) else ResultStore()
            earlier.merge(store).save(args.save)
    rows = table(full_summary_of(record, folders.get(record.id)) for record in store)
    columns = _columns_of(rows)
    if args.sort:
        if args.sort not in columns:
            raise InputError(f'there is no column "{args.sort}". {suggest(args.sort, columns)}')
        rows = sorted_rows(rows, args.sort, descending=args.descending)
    if args.json:
        print(to_json(rows, indent=2))
    elif args.csv:
        cells = ([_cell(row.get(key), "") for key in columns] for row in rows)
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows(map(as_text, line) for line in (columns, *cells))
    else:
        summaries = (summary_of(record, folders.get(record.id)) for record in store)
        brief = _columns_of(table(summaries, brief=True))
        columns = [key for key in columns if key in brief or key == args.sort]
        print(
            aligned([columns, *([_cell(row.get(key), ".4g") for key in columns] for row in rows)])
        )


def gather(paths: Iterable[str]) -> tuple[ResultStore, dict[str, Path]]:
    """Also the runs' folders, by their ids. A damaged run among others is named, and left out."""
    store, folders = ResultStore(), dict[str, Path]()
    for path in map(Path, paths):
        found = run_folders(path) if os.path.isdir(path) else [path]
        if not found:
            raise InputError(f"there are no runs in {path}.")
        for place in found:
            try:
                store.merge(loaded := ResultStore.load(place))
                folders |= {record.id: place for record in loaded if place.is_dir()}
            except InputError as error:
                if place == path:
                    raise
                logging.getLogger("mokosh").warning("%s", error)
    return store, folders


def _columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _cell(value: Any, precision: str) -> str:
    if isinstance(value, float):
        return format(value, precision)
    return "" if value is None else value if isinstance(value, str) else to_json(value)
