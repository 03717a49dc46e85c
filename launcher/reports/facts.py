"""All that is known of runs, from their folders alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mokosh.engine import InputError
from mokosh.engine.runs.folder import LOG, MARKER
from mokosh.engine.runs.results import Record
from mokosh.engine.runs.status import read_status

from .comparison import Row, Summary, table
from .review import read_review
from .summaries import parts_of, record_of, stamp_of, summary_of

LOG_LINES, LOG_BYTES = 200, 2**16
MOST_RUNS = 500  # in one table: the latest

Facts = dict[str, Any]


@contextmanager
def trusting(place: object) -> Iterator[None]:
    """Surrounds the use of a run's files, which may be JSON and yet not what Mokosh wrote."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"a file in {place} is damaged: {error!r}.") from error


def name_of(folder: Path, root: Path) -> str:
    return folder.relative_to(root).as_posix()


def run_facts(folder: Path, root: Path) -> Facts:
    """A part that is damaged is left out, and named under "problems"."""
    record, problems = record_of(folder), list[str]()

    def optional(read: Callable[[Path], Facts | None]) -> Facts | None:
        try:
            return read(folder)
        except InputError as error:
            problems.append(str(error))
            return None

    status, epochs = optional(read_status), record.results.get("epochs")
    summary = summary_of(record, folder)
    return {
        "name": name_of(folder, root),
        "title": name_of(folder, root) if folder != root else folder.resolve().name,
        "state": _state(record, summary, status),
        "model": {"settings": summary.settings, "setup": summary.setup, "figures": summary.figures},
        "seed": record.seed,
        "config": record.config,
        "epochs": epochs if isinstance(epochs, list) else [],
        "results": {key: x for key, x in record.results.items() if key != "epochs"},
        "status": status,
        "review": optional(read_review),
        "parts": compared(parts_of(folder), root),
        "log": _last_lines(folder / LOG),
        "problems": problems,
    }


def compared(folders: list[Path], root: Path, *, brief: bool = False) -> list[Row]:
    """The rows of `mokosh runs`, with what each run is doing."""
    if len(folders) > MOST_RUNS:
        folders = sorted(sorted(folders, key=lambda x: stamp_of(x / MARKER))[-MOST_RUNS:])
    summaries, damaged = list[Summary](), list[Row]()
    for folder in folders:
        name = name_of(folder, root)
        try:
            with trusting(folder):
                record = record_of(folder)
                summary = summary_of(record, folder)
                state = _state(record, summary, None if record.finished else read_status(folder))
            summaries.append(summary._replace(name=name, state=state))
        except InputError:
            damaged.append({"run": name, "state": "damaged"})
    return table(summaries, brief=brief) + damaged


def _state(record: Record, summary: Summary, status: Facts | None) -> str:
    return str(status["state"]) if status and not record.finished else summary.state


def _last_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, os.fstat(file.fileno()).st_size - LOG_BYTES))
            lines = file.read(LOG_BYTES).decode(errors="replace").splitlines()
    except OSError:
        return []
    whole = lines[1:] if start > 0 else lines
    return whole[-LOG_LINES:]
