"""A run in brief: the settings and figures of the model that it gives, or would give by now."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from mokosh.engine import InputError, ResultStore, get_path
from mokosh.engine.runs.folder import MARKER, MEMBERS, METRICS, RESULT, TRIALS
from mokosh.engine.runs.results import Record, run_folders
from mokosh.engine.runs.status import read_status

from ..run_spec import RunSpec
from .comparison import Row, Summary, figures_of, flattened

KEPT_RECORDS = 4000


def origin_of(spec: RunSpec) -> dict[str, str]:
    """For a run's setup: its script's name, and a digest of that and the modules beside it."""
    if spec.script is None:
        return {}
    digest = hashlib.sha256(b"".join(spec.sources().values())).hexdigest()
    return {"script": spec.script.name, "code": digest[:8]}


def record_of(folder: Path) -> Record:
    return _record(folder, tuple(stamp_of(folder / name) for name in (MARKER, METRICS, RESULT)))


@functools.lru_cache(KEPT_RECORDS)
def _record(folder: Path, stamps: object) -> Record:
    return next(iter(ResultStore.load(folder)))


def stamp_of(path: Path) -> tuple[int, int]:
    try:
        found = path.stat()
    except OSError:
        return 0, 0
    return found.st_mtime_ns, found.st_size


def parts_of(folder: Path) -> list[Path]:
    """A search's trials, or an ensemble's members."""
    return [run for part in (TRIALS, MEMBERS) for run in run_folders(folder / part, 1)]


def summary_of(record: Record, folder: Path | None) -> Summary:
    """A search stands for its best trial. An ensemble has the means of its members' figures.

    Args:
        folder: The run's, unless it is known only from a store.
    """
    results, setup = record.results, _setup_in(folder)
    settings = flattened(record.config | {"seed": record.seed})
    if not record.finished and (epochs := results.get("epochs")):
        results = results | {"best_epoch": _best_epoch(epochs, setup.get("best by"))}
    figures = _own_figures(results)
    if record.finished and isinstance(best := results.get("best"), dict) and "objective" in results:
        settings |= flattened({k.replace(".", "/"): x for k, x in best["settings"].items()})
        figures = {"best trial": best["number"], results["objective"][4:]: best["value"]}
        for trial in _ended(folder, f"{TRIALS}/{best['number']:04}"):
            settings, figures = _of_trial(trial)
    elif record.finished and isinstance(members := results.get("members"), list):
        figures = _mean_figures(members) | figures
    elif not record.finished:
        if leader := _best_trial(_ended(folder, TRIALS), setup.get("best by")):
            settings, figures = _of_trial(leader)
        elif members := [member.results for member in _ended(folder, MEMBERS)]:
            figures = _mean_figures(members)
    return Summary(record.name, _state(record), settings, setup, figures)


def full_summary_of(record: Record, folder: Path | None) -> Summary:
    """With every other number of its results too, which programs read and sort by."""
    summary = summary_of(record, folder)
    others = {key: x for key, x in figures_of(record.results).items() if key not in summary.figures}
    return summary._replace(figures=summary.figures | others)


def epochs_of(folder: Path) -> list[Any]:
    """A run's figures by epoch. A search has those of its best trial.

    An ensemble has its members' means, up to the last epoch that all of them reached.
    """
    if members := _ended(folder, MEMBERS):
        return [_mean_epoch(epoch) for epoch in zip(*map(_epochs_in, members), strict=False)]
    record = record_of(folder)
    if isinstance(best := summary_of(record, folder).figures.get("best trial"), int):
        record = next(iter(_ended(folder, f"{TRIALS}/{best:04}")), record)
    return _epochs_in(record)


def _mean_epoch(members: Sequence[Mapping[str, Any]]) -> dict[str, Row]:
    epoch: dict[str, Row] = {}
    for path, mean in _means([figures_of({"epochs": [x]}) for x in members]).items():
        mode, _, name = path.partition("/")
        epoch.setdefault(mode, {})[name] = mean
    return epoch


def _epochs_in(record: Record) -> list[Any]:
    epochs = record.results.get("epochs")
    return epochs if isinstance(epochs, list) else []


def _state(record: Record) -> str:
    if isinstance(trial := record.results.get("trial"), dict):
        return str(trial.get("state"))
    return "finished" if record.finished else "unfinished"


def _setup_in(folder: Path | None) -> Row:
    with suppress(InputError, TypeError, ValueError):
        if folder is not None and (status := read_status(folder)):
            return dict(status.get("setup", {}))
    return {}


def _ended(folder: Path | None, part: str) -> list[Record]:
    """The runs at or under a part of a folder that have ended and can be read."""
    records = []
    for place in run_folders(folder / part, 1) if folder else ():
        with suppress(InputError):
            records.append(record_of(place))
    return [record for record in records if record.finished]


def _best_epoch(epochs: Sequence[Mapping[str, Any]], criterion: str | None) -> int | None:
    """By the Trainer's own rule; or None, if these are not one Trainer's epochs."""
    from mokosh.units.training.best_weights import Ranking

    with suppress(InputError, LookupError, TypeError, AttributeError):
        ranking, best = Ranking(criterion, ()), 0
        for at, figures in enumerate(epochs):
            if ranking.beats(figures, epochs[best]):
                best = at
        return None if "trainer" in epochs[best] else best + 1
    return None


def _best_trial(trials: Sequence[Record], objective: str | None) -> Record | None:
    if objective is None:
        return None
    finished = [trial for trial in trials if _state(trial) == "finished"]
    pick = min if objective.startswith("min:") else max
    return pick(finished, key=lambda trial: get_path(trial.results, "trial/value"), default=None)


def _own_figures(results: Mapping[str, Any]) -> Row:
    """Without a trial's number and settings, which have columns already, or a table's columns."""
    figures = figures_of(results).items()
    return {key: x for key, x in figures if not key.startswith(("trial/", "columns/"))}


def _of_trial(trial: Record) -> tuple[Row, Row]:
    figures = {"best trial": get_path(trial.results, "trial/number", None)}
    return flattened(trial.config | {"seed": trial.seed}), figures | _own_figures(trial.results)


def _mean_figures(members: Sequence[Any]) -> Row:
    each = [figures_of(member) for member in members if isinstance(member, dict)]
    return {"members": len(each)} | _means(each)


def _means(each: Sequence[Row]) -> Row:
    keys = [key for own in each[:1] for key in own if key.startswith(("train/", "valid/"))]
    return {key: fmean(x[key] for x in each if key in x) for key in keys}
