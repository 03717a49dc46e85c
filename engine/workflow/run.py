"""The lifetime of a run: its device, folder, snapshots, signals and status."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, cast

from ..errors import WorkflowError
from ..memory.ladder import Ladder
from ..runs.files import to_json, write_file
from ..runs.folder import RESULT, RunFolder
from ..runs.snapshots import Snapshots
from ..runs.status import Status
from ..shell import join_command
from .capture import Capture
from .composite import Composite, hooks_of, is_prepared, scheduler_of, workflows_in
from .control import Recorded
from .hooks import Hooks
from .interrupts import Interrupts, Terminated
from .overview import graph_of
from .turns import Turns, alone
from .unit import Parent, Unit


class Reporter(Protocol):
    """What a run asks of the executor of its jobs."""

    def results(self) -> dict[str, Any]: ...

    def roster(self) -> list[dict[str, Any]]: ...


class Background(NamedTuple):
    """The thread that runs a workflow in the background, and how to reach that run."""

    thread: threading.Thread
    give_way: Callable[[], bool]
    stop: Callable[[], None]
    result: Callable[[], dict[str, Any]]


class Run:
    """All that a workflow has because it is run. That of the outermost workflow counts.

    Attributes:
        seed: Every random choice follows from it.
        options: Those of `prepare` that the engine only carries, for units to read.
        executor: Who does the jobs of JobUnits; None for this process alone.
        background: Set while the workflow runs on a thread of its own.
        status: Takes the facts for status.json and the notebook.
        provisional: Its caller stores the outcome, so its own files serve only to resume it.
    """

    def __init__(self, workflow: Composite) -> None:
        self._graph, self._workflow = workflow, cast(Parent, workflow)
        self.seed = 0
        self.options: dict[str, Any] = {}
        self.executor: Reporter | None = None
        self.background: Background | None = None
        self.status = Status(_Subject(self, workflow), stops=(KeyboardInterrupt, Terminated))
        self.provisional = False
        self._ladder: Ladder | None = None
        self._recorded = Recorded({}, ())
        self._hooks: list[Hooks] = []  # of every workflow inside, too
        self._snapshots: Snapshots | None = None
        self._resumed_at_end = False
        self._aside = False  # in `run_between`, which is no place to stop or to go on from

    @property
    def ladder(self) -> Ladder:
        """The memory ladder, which has the device."""
        if self._ladder is None:
            raise WorkflowError(f"{self._graph.name} has no device before prepare() or run().")
        return self._ladder

    @property
    def interrupts(self) -> Interrupts:
        return self._workflow.interrupts

    @property
    def replays(self) -> bool:
        """Whether loops may be handed to the device."""
        return self._workflow.replay

    @property
    def saves_snapshots(self) -> bool:
        return self._snapshots is not None

    @property
    def snapshots(self) -> Snapshots | None:
        return self._snapshots

    def prepare(self, ladder: Ladder, compile: Callable[[], Recorded]) -> None:
        """Take a device, and `compile` on it."""
        self._ladder = ladder
        with ladder.in_charge():
            self._recorded = compile()
        self._hooks = [hooks_of(workflow) for workflow in workflows_in(self._graph).values()]

    def capture(self) -> Capture:
        """What takes and restores snapshots. Ask for it just after `prepare`."""
        return Capture(self._graph, self._recorded)

    def can_save(self) -> bool:
        """Whether the run could go on from a snapshot that is taken now."""
        return not self._aside and all(hooks.can_save() for hooks in self._hooks)

    def start_snapshots(self, folder: RunFolder, seconds: float, *, resume: bool) -> None:
        """Save in `folder` at least every so many `seconds`; with `resume`, first load from it."""
        self._snapshots = Snapshots(self.capture(), folder, seconds)
        if resume:
            try:
                self._snapshots.resume()
            except BaseException:
                folder.release()
                raise
            self._resumed_at_end = scheduler_of(self._graph).at_end

    def go(self) -> dict[str, Any]:
        """Run the workflow until it ends or is stopped, and return its results."""
        return alone(self.turns(hands_over=False))

    def turns(self, *, hands_over: bool) -> Turns[dict[str, Any]]:
        """`go`. If it `hands_over` its tapes, it yields each for the caller to run."""
        workflow = self._workflow
        self.interrupts.saving = self.saves_snapshots and workflow.folder is not None
        if self.background is None and not self.provisional:
            self.show_in_notebook()
        with (
            self._holding_folder(),
            self.status.running(),
            self.interrupts.deferred(),
            self.ladder.in_charge(),
        ):
            at_end, self._resumed_at_end = self._resumed_at_end, False
            finished = at_end or (yield from scheduler_of(self._graph).turns(hands_over=hands_over))
            self.wait_for_device()
            workflow.finished = finished
            if self.provisional and finished:
                return workflow.results()
            if workflow.folder is not None and workflow.folder.made:
                self._save_if_possible()
            results = workflow.results()
            if finished and workflow.folder is not None and workflow.folder.made:
                text = f"{to_json(results, indent=2)}\n"
                write_file(workflow.folder.path / RESULT, text.encode())
        return results

    def dry_run(self, part: Composite) -> None:
        """Call the `dry_run` hooks in `part` of the workflow, write no file, and put all back."""
        workflow = self._workflow
        with self.capture().undoing():
            folder, workflow.folder = workflow.folder, None
            snapshots, self._snapshots = self._snapshots, None
            try:
                with self.ladder.in_charge():
                    for inner in workflows_in(part).values():
                        hooks_of(inner).dry_run()
            finally:
                workflow.folder, self._snapshots = folder, snapshots

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Inside, units fire out of the run's own course: it is neither saved nor stopped."""
        before, self._aside = self._aside, True
        try:
            with self.ladder.in_charge():
                yield
        finally:
            self._aside = before

    def wait_for_device(self) -> None:
        self.ladder.guard(lambda: self._graph.device.finish())

    def heartbeat(self) -> bool:
        """See `Workflow.heartbeat`."""
        return self._workflow.heartbeat()

    def stops_here(self) -> bool:
        """Asked at the head of each of the outermost workflow's loops."""
        return self._workflow.stopping and not self._aside and hooks_of(self._graph).can_stop()

    def request_snapshot(self) -> None:
        """Save at the next place that a run could go on from, if this run saves at all."""
        if self._snapshots is not None:
            self._snapshots.ask()

    def snapshot_is_cheap(self) -> bool:
        """Whether one more snapshot would keep their cost under a hundredth of the time."""
        return self._snapshots is not None and self._snapshots.cheap

    def must_save_or_stop(self) -> bool:
        """Whether a signal or a snapshot is waiting for `save_or_stop_if_due`."""
        return bool(self._workflow.interrupts.pending or (self._snapshots and self._snapshots.due))

    def save_or_stop_if_due(self) -> None:
        """Call this wherever a run could go on from. It raises what a signal has asked for."""
        if self.must_save_or_stop():
            if self._save_if_possible() and self.interrupts.pending:
                words = ["--resume", "--out", str(self._workflow.folder)]
                self._graph.log.info("saved. To go on: %s", join_command(words))
            self.interrupts.raise_pending()

    def require_own_thread(self) -> None:
        if self.background and self.background.thread is not threading.current_thread():
            raise WorkflowError(
                f"{self._graph.name} is running in the background. Stop that run first."
            )

    def show_in_notebook(self) -> None:
        """In Jupyter, open an output that follows the status."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if hasattr(shell, "kernel"):
            from ..display.notebook import live_output

            self.status.watchers[:] = [live_output(self._graph.name, hooks_of(self._graph).charts)]

    def html(self) -> str:
        """The workflow's graph, and its status once it is prepared."""
        from ..display.notebook import notebook_html

        if not is_prepared(cast(Composite, self._graph.root)):
            return notebook_html(graph_of(self._graph))
        with run_of(self._graph).ladder.turn():
            status = self.status.facts()
        return notebook_html(status["graph"], status, hooks_of(self._graph).charts(status))

    @contextmanager
    def _holding_folder(self) -> Iterator[None]:
        folder = self._workflow.folder
        if folder is None:
            yield
            return
        folder.hold()
        if self._snapshots is not None:
            self._snapshots.start_clock()
        try:
            yield
        finally:
            folder.release()

    def _save_if_possible(self) -> bool:
        if self._snapshots is None or self._workflow.folder is None:
            return False
        return self.can_save() and self._snapshots.save()


class _Subject:
    """A run as its status sees it."""

    def __init__(self, run: Run, workflow: Composite) -> None:
        self._run, self._graph, self._workflow = run, workflow, cast(Parent, workflow)

    def folder(self) -> RunFolder | None:
        return self._workflow.folder

    def finished(self) -> bool:
        return self._workflow.finished

    def in_background(self) -> bool:
        return self._run.background is not None

    def progress(self) -> tuple[int, int] | None:
        return self._workflow.progress()

    def progress_unit(self) -> str:
        return hooks_of(self._graph).progress_unit

    def setup(self) -> dict[str, Any]:
        return hooks_of(self._graph).setup()

    def curve_point(self) -> float | None:
        return hooks_of(self._graph).curve_point()

    def details(self) -> dict[str, Any]:
        ladder, executor = run_of(self._graph).ladder, self._run.executor
        memory = {}
        if (used := getattr(ladder.device, "used", None)) is not None:
            memory = {"device": used, "device_capacity": getattr(ladder.device, "capacity", 0)}
        return {
            "name": self._graph.name,
            "device": ladder.device.describe(),
            "memory": memory,
            "fallbacks": list(ladder.fallbacks),
            "graph": graph_of(self._graph, ladder.units),
            "slaves": executor.roster() if executor else [],
        }


def run_of(unit: Unit) -> Run:
    """The run that a unit or a workflow is part of."""
    run: Run = vars(unit.root)["_workflow_run"]
    return run


def run_between(workflow: Composite, first: Unit, last: Unit) -> None:
    """Fire a prepared workflow's units from `first`, until `last` would fire.

    That is when control arrives there and no `gate_block` holds it. The workflow's own place of
    control stays where it is, so this may be called in the middle of a run. No snapshot is taken
    meanwhile, and `stop()` waits.
    """
    with run_of(workflow).aside():
        scheduler_of(workflow).run_between(first, last)
