"""What runs inside a Dask worker. Its functions take and give plain values, and never raise."""

import functools
import logging
import os
import random
import tempfile
import time
import traceback
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mokosh.engine import InputError, JobUnit, Workflow
from mokosh.engine.runs.files import to_json
from mokosh.engine.runs.packing import from_blobs
from mokosh.engine.workflow.capture import differences, facts_of
from mokosh.engine.workflow.jobs import packed
from mokosh.engine.workflow.run import run_of
from mokosh.units.training.distributed import DistributedPass

from ..arguments import device_from
from ..cli.parser import parse
from ..logs import entry_of
from ..run_spec import spec_for
from ..search.multirun import failure
from ..search.planning import workflow_for
from .dask_setup import get_worker
from .messages import close_stores, listen, open_store

Wire = list[bytes]
MOST_LOG_ENTRIES = 10_000  # with one answer; the earliest give way


@dataclass
class _Replica:
    """A master's workflow, as this process has built it."""

    workflow: Workflow
    death_probability: float
    folder: tempfile.TemporaryDirectory[str] | None


class Process:
    """What this process knows, as a slave of its own or as a worker of a user's cluster."""

    args: Namespace | None = None
    on_refusal: Callable[[str], None] | None = None
    # By the master's id and the worker's address: a user's process may have several of each.
    replicas: dict[tuple[str, str], _Replica] = {}  # noqa: RUF012


@functools.cache
def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "mokosh")


class Call:
    """A task. Dask would look inside plain arguments, for other tasks and for futures.

    All run on one thread, since a device belongs to the thread that opened it. The function is
    given Dask's worker, before its own arguments.
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __call__(self) -> Any:
        return _thread().submit(self.function, get_worker(), *self.args).result()


class _LogCopy(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.entries: deque[dict[str, Any]] = deque(maxlen=MOST_LOG_ENTRIES)

    def emit(self, record: logging.LogRecord) -> None:
        self.entries.append(entry_of(record))


def with_log(worker: Any, function: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    """The function's answer, and under "log" what it has logged."""
    log, copy = logging.getLogger("mokosh"), _LogCopy()
    log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
    log.addHandler(copy)
    try:
        return function(worker, *args) | {"log": list(copy.entries)}
    finally:
        log.removeHandler(copy)


def to_wire(blobs: list[Any]) -> Wire:
    return [blob.tobytes() for blob in blobs]


def from_wire(wire: Wire) -> Any:
    return from_blobs([np.frombuffer(bytearray(part), np.uint8) for part in wire])


def set_up(worker: Any, setup: Mapping[str, Any]) -> dict[str, str]:
    """Build the master's workflow. Gives the "device", or why it cannot serve as a "refusal"."""
    try:
        replica = Process.replicas[setup["id"], worker.address] = _build_replica(setup)
        for _, unit in replica.workflow.walk():
            if isinstance(unit, DistributedPass):
                unit.store = open_store(worker, setup["id"], unit.path, setup["patience"])
        listen(worker)
    except Exception as error:
        if Process.on_refusal is not None:
            Process.on_refusal(failure(error))
        return {"refusal": failure(error)}
    logging.getLogger("mokosh").info("serving the master")
    return {"device": replica.workflow.device.describe()}


def do_job(worker: Any, master: str, path: str, job: Wire) -> dict[str, Any]:
    """The "answer" of the unit at `path`, and the "seconds" that it took; or a "traceback"."""
    replica, started = Process.replicas[master, worker.address], time.perf_counter()
    try:
        unit = dict(replica.workflow.walk())[path]
        assert isinstance(unit, JobUnit)
        with run_of(replica.workflow).ladder.in_charge():
            answer = to_wire(packed(unit, "answer", unit.do_job(from_wire(job))))
    except Exception:
        return {"traceback": traceback.format_exc().rstrip()}
    if random.SystemRandom().random() < replica.death_probability:
        os._exit(1)
    return {"answer": answer, "seconds": time.perf_counter() - started}


def forget(master: str) -> None:
    """Drop that master's workflow."""
    for key in [key for key in list(Process.replicas) if key[0] == master]:
        Process.replicas.pop(key, None)
    close_stores(master)


def _build_replica(setup: Mapping[str, Any]) -> _Replica:
    args, folder = Process.args, None
    if args is None:  # it has no script of its own
        folder, words = tempfile.TemporaryDirectory(), list(setup["words"])
        for name, text in setup["sources"].items():
            Path(folder.name, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder.name, name).write_bytes(text)
        if setup["sources"]:
            words[1] = str(Path(folder.name, Path(words[1]).name))
        args = parse([*words, *setup["device_options"]])
    spec = spec_for(Namespace(**vars(args), edition=setup["edition"]), setup["config"])
    _require_same(setup["code"], spec.code_facts(), only_shared=True)
    _require_same(*(_fixed_settings(x) for x in (setup["config"], spec.config)))
    device = device_from(Namespace(**vars(args) | {"threads": setup["threads"] or args.threads}))
    workflow = workflow_for(spec, Namespace(**setup["plan"]), setup["seed"])
    workflow.edition = setup["edition"]
    workflow.prepare(backend=device, seed=setup["seed"], save=False, fallback=not args.no_fallback)
    _require_same(setup["code"], spec.code_facts())
    _require_same(setup["facts"], facts_of(workflow))
    return _Replica(workflow, max(setup["death_probability"], args.slave_death_probability), folder)


def _fixed_settings(config: Mapping[str, Any]) -> dict[str, str]:
    """Text may be a path, which differs by machine. What it leads to is compared instead."""
    texts = {f"the setting {key}": to_json(value) for key, value in config.items()}
    return {
        key: text for key, text in texts.items() if not text.startswith('"') and "0x" not in text
    }


def _require_same(
    master: Mapping[str, Any], own: Mapping[str, Any], *, only_shared: bool = False
) -> None:
    if only_shared:  # build() may import more
        master, own = ({key: x[key] for key in master.keys() & own.keys()} for x in (master, own))
    if lines := differences(master, own, "on the master", "on the slave"):
        raise InputError(f"these differ:\n{lines}")
