"""A slave does a run in time slices, and answers each with a snapshot, which the master keeps.

So neither a slave's death nor the master's costs more than a slice, and no folder need be shared.
"""

import logging
import time
import uuid
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from mokosh.engine import Event, InputError, RunFolder, Slave, Workflow
from mokosh.engine.errors import NewerFormat
from mokosh.engine.runs.files import State
from mokosh.engine.runs.folder import EDITION, SNAPSHOTS
from mokosh.engine.runs.packing import Unpackable, to_blobs
from mokosh.engine.runs.saved import from_contents, to_contents
from mokosh.engine.runs.snapshots import KEPT, read_snapshot, write_snapshot
from mokosh.engine.workflow.composite import scheduler_of
from mokosh.engine.workflow.run import run_of
from mokosh.units import Trainer

LEAST_SECONDS = 0.5
SETUP_FACTOR = 10  # a slice lasts so many times as long as building its run took, if it had to

Job = dict[str, Any]


class _Paused(NamedTuple):
    job: Job
    holder: str | None  # the slave that still has the run in its memory
    token: str  # by which that slave knows it


class Slices:
    """The master's side: which slice comes next, and the snapshots between them.

    Args:
        folder_of: A job's own folder.
        seconds, epochs: A slice ends after that long, and after every so many epochs.
    """

    def __init__(
        self, folder_of: Callable[[Job], RunFolder], seconds: float, epochs: int | None
    ) -> None:
        self._folder_of, self._limits = folder_of, {"seconds": seconds, "epochs": epochs}
        self._paused: dict[int, _Paused] = {}  # by the job's number, as is the next
        self._holders: dict[int, str] = {}

    def make(self, slave: Slave, new_job: Callable[[], Job | None]) -> Job | None:
        """A run stays with its slave, unless another would have nothing to do."""
        paused = list(self._paused.values())
        chosen = [x for x in paused if x.holder == slave.name]
        chosen += [x for x in paused if x.holder is None]
        if not chosen and (job := new_job()) is not None:
            chosen = [_Paused(job, None, "")]
        if not (chosen or paused):
            return None
        job, _, token = (chosen or paused)[0]
        self._paused.pop(job["number"], None)
        self._holders[job["number"]] = slave.name
        snapshot = _last_snapshot(self._folder_of(job))
        return job | {"slice": self._limits | {"token": token, "snapshot": snapshot}}

    def drop(self, job: Job) -> None:
        """Its slave is dead or late."""
        self._holders.pop(job["number"], None)

    def keep(self, job: Job, answer: Mapping[str, Any]) -> None:
        """Take the answer to a slice that has not ended its run."""
        job = {key: value for key, value in job.items() if key != "slice"}
        _add_snapshot(self._folder_of(job), answer["snapshot"])
        holder = self._holders.pop(job["number"], None)
        self._paused[job["number"]] = _Paused(job, holder, answer["token"])


def _last_snapshot(folder: RunFolder) -> State | None:
    """The latest that is whole. A slave begins anew what began under earlier rules."""
    if not folder.resume or folder.edition != EDITION:
        return None
    for path in reversed(folder.snapshots()):
        try:
            return read_snapshot(path)
        except NewerFormat:
            raise
        except InputError as error:
            logging.getLogger("mokosh").warning("%s It is passed over.", error)
    return None


def _add_snapshot(folder: RunFolder, contents: State) -> None:
    try:
        shelf, earlier = folder.path / SNAPSHOTS, folder.snapshots()
        number = int(earlier[-1].stem) + 1 if earlier else 1
        write_snapshot(shelf / f"{number:06}.safetensors", contents)
        for old in folder.snapshots()[:-KEPT]:
            with suppress(OSError):
                old.unlink()
    finally:
        folder.release()


class SlicedRun:
    """A slave's side: one run, which waits in memory between its slices.

    Args:
        job: A generator, which calls `run` and returns the job's answer.
    """

    def __init__(self, job: Generator[Any, None, Any]) -> None:
        self.token: str | None = None  # of the snapshot at which it waits
        self._job = job
        self._slice: Mapping[str, Any] = {}
        self._asked_at = self._ends_at = 0.0
        self._pausing = False

    def answer(self, slice: Mapping[str, Any]) -> Any:
        """The job's answer if it ends in this slice, or else a "snapshot" and its "token"."""
        self._slice, self._asked_at, self.token = slice, time.monotonic(), None
        try:
            snapshot = next(self._job)
        except StopIteration as end:
            return end.value
        self.token = uuid.uuid4().hex
        return {"snapshot": snapshot, "token": self.token}

    def run(
        self, workflow: Workflow, options: Mapping[str, Any]
    ) -> Generator[Any, None, dict[str, Any]]:
        """`workflow.run(**options)` from the master's snapshot. It yields one after each slice."""
        workflow.prepare(**options)
        run = run_of(workflow)
        capture = run.capture()
        if self._slice["snapshot"] is not None:
            capture.restore(*from_contents(self._slice["snapshot"]), "the master's snapshot")
            capture.after_resume()
            if scheduler_of(workflow).at_end:
                workflow.finished = True
                return workflow.results()
        workflow.subscribe(lambda event: self._pause_if_due(workflow, event))
        while True:
            now = time.monotonic()
            least = max(LEAST_SECONDS, SETUP_FACTOR * (now - self._asked_at))
            self._ends_at, self._pausing = now + max(self._slice["seconds"], least), False
            results = workflow.run()
            if workflow.finished or not self._pausing:
                return results
            self._asked_at = time.monotonic()
            if run.can_save():
                capture.before_snapshot()
                contents = to_contents(capture.take()) | {"metrics": 0}
                if _is_packable(contents):
                    yield contents

    def _pause_if_due(self, workflow: Workflow, event: Event) -> None:
        every, due = self._slice["epochs"], time.monotonic() >= self._ends_at
        if every and event.kind == "epoch" and isinstance(event.unit, Trainer):
            due = due or event.facts["epoch"] % every == 0
        if due and not workflow.stopping:  # the script's own stop() ends the run
            self._pausing = True
            workflow.stop()


def _is_packable(contents: State) -> bool:
    try:
        to_blobs(contents)
    except Unpackable:
        return False
    return True
