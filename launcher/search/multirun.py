"""Many runs of one script or data set, as the jobs of one unit: here or on the slaves."""

import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mokosh.engine import Event, JobUnit, MokoshError, RunFolder, Slave, Unit, Workflow
from mokosh.engine.runs.files import as_json, to_json, write_file
from mokosh.engine.runs.folder import MODEL, RESULT
from mokosh.engine.workflow.composite import hooks_of, set_hooks
from mokosh.engine.workflow.hooks import Hooks
from mokosh.engine.workflow.jobs import JobPolicy, executor_of
from mokosh.engine.workflow.run import run_of
from mokosh.engine.workflow.turns import Stopped, Turns, alone
from mokosh.units import Trainer
from mokosh.units.models.model_file import save_model

from ..run_spec import RunSpec
from .slices import Job, SlicedRun, Slices
from .together import Together, is_plain_trainer, quietly, why_one_by_one


class MultiRun(JobUnit):
    """A unit each of whose `count` jobs is a whole run of the `spec`.

    Args:
        sequential: Train them one after another, even if they could train together.

    Attributes:
        in_waves: True in a snapshot, unless the run began before they could. That one goes on as
            it began.
    """

    noun: str  # for one of the runs
    shelf: str  # the folder of their folders

    def __init__(self, spec: RunSpec, count: int, sequential: bool) -> None:
        super().__init__()
        self._spec, self._count, self._sequential = spec, count, sequential
        self.in_waves, self._may_train_together = False, True
        self._together: Together | None = None
        self._slices: Slices | None = None  # on a master
        self._sliced_run: SlicedRun | None = None  # on a slave
        self._given: set[int] = set()  # the numbers of the jobs that `make_job` has handed out
        self._said_alone = False

    def initialize(self) -> None:
        """One workflow is built now, so that a mistake in all of them shows at once."""
        example = self._example()
        self._facts: dict[str, Any] = {}
        self._obstacle: str | None = "the script builds no Trainer"
        if isinstance(example, Trainer):
            example.loader.load(self.seed)
            facts = example.loader.resume_facts()
            self._facts = {
                key: facts[key] for key in ("the samples", "the data's checksum", "the classes")
            }
            self._obstacle = why_one_by_one(example, self.device)
        self._example_setup = hooks_of(example).setup()
        self._inspect(example)

    def run(self) -> None:
        run, self._given, self._slices = run_of(self), set(), None
        run.request_snapshot()  # without one, resuming would clear away those of the jobs
        run.save_or_stop_if_due()
        if run.snapshots is not None and not executor_of(self).is_local:
            epochs = run.options["snapshot_epochs"]
            self._slices = Slices(self._own_folder, run.snapshots.seconds, epochs)
        obstacle = self._obstacle if self._may_train_together else "this run began so"
        if self._sequential or not executor_of(self).is_local:
            super().run()
        elif obstacle is not None:
            self._say_alone(obstacle)
            super().run()
        else:
            self._run_together()

    def make_job(self, slave: Slave) -> Any:
        return self._slices.make(slave, self._hand_out) if self._slices else self._hand_out()

    def do_job(self, job: Any) -> Any:
        with quietly():
            if "slice" in job:
                return self._do_slice(job)
            with suppress(Stopped):
                return alone(self._turns_for(job))
        run_of(self).save_or_stop_if_due()  # it raises what the signal has asked for

    def merge_job(self, job: Any, answer: Any) -> None:
        if self._slices is not None and "snapshot" in answer:
            self._slices.keep(job, answer)
        else:
            self._merge(job, answer)
            run_of(self).request_snapshot()

    def drop_job(self, job: Any) -> None:
        if self._slices is not None:
            self._slices.drop(job)

    def job_policy(self) -> JobPolicy:
        """A run under way has snapshots of its own, so this unit can be saved meanwhile."""
        return JobPolicy(self.path, saves_in_flight=True)

    def before_snapshot(self) -> None:
        self.in_waves = self._may_train_together

    def after_resume(self) -> None:
        self._may_train_together = self.in_waves

    def resume_facts(self) -> dict[str, Any]:
        return self._facts

    def summary(self) -> dict[str, Any]:
        """What it adds to the result file."""
        raise NotImplementedError

    def progress(self) -> tuple[int, int]:
        """How many of the runs have ended, and how many there are to be."""
        raise NotImplementedError

    def setup(self) -> dict[str, Any]:
        """What all the runs share, for the status."""
        return self._example_setup

    def _example(self) -> Workflow:
        return self._spec.build(self._spec.config, self.seed)

    def _inspect(self, example: Workflow) -> None:
        """Refuse a workflow that does not suit, and note what is needed of one that does."""
        raise NotImplementedError

    def _next_job(self) -> Job | None:
        """One that is not among the `_given`, if any is left. Each job has a "number"."""
        raise NotImplementedError

    def _next_wave(self) -> list[Job]:
        """The jobs that can be done before any of them is merged. None are left if it is empty."""
        raise NotImplementedError

    def _turns_for(self, job: Job) -> Turns[Any]:
        """Does a job through `_run_one`, and returns its answer."""
        raise NotImplementedError

    def _merge(self, job: Job, answer: Any) -> None:
        """Take the answer of a run that has ended."""
        raise NotImplementedError

    def _config_of(self, job: Job) -> Mapping[str, Any]:
        return self._spec.config

    def _seed_of(self, job: Job) -> int:
        return self.seed

    def _hand_out(self) -> Job | None:
        if (job := self._next_job()) is not None:
            self._given.add(job["number"])
        return job

    def _do_slice(self, job: Job) -> Any:
        if self._sliced_run is None or self._sliced_run.token != job["slice"]["token"]:
            self._sliced_run = SlicedRun(self._turns_for(job))
        answer = self._sliced_run.answer(job["slice"])
        if self._sliced_run.token is None:
            self._sliced_run = None
        return answer

    def _run_together(self) -> None:
        self._together = Together(self, self._turns_for, self._say_alone)
        try:
            while wave := self._next_wave():
                self._together.work(wave)
        finally:
            self._together = None
        self.end_jobs()

    def _say_alone(self, reason: str) -> None:
        if self._count > 1 and not self._said_alone:
            self._said_alone = True
            self.log.info("the %ss run one after another, as %s", self.noun, reason)

    def _path_of(self, job: Job) -> Path:
        assert self.root.folder is not None
        return self.root.folder.path / self.shelf / f"{job['number']:04}"

    def _own_folder(self, job: Job) -> RunFolder:
        """For a job's snapshots, from which it goes on if there are any."""
        path, config = self._path_of(job), self._config_of(job)
        begun = bool(RunFolder(path, overwrite=True).snapshots()) and self._fits(path, config)
        folder = RunFolder(path, config=config, resume=begun, overwrite=not begun)
        folder.seed = self._seed_of(job)
        return folder

    def _fits(self, folder: Path, config: Mapping[str, Any]) -> bool:
        """Whether what was begun in a job's folder is the job that has this `config`."""
        return True

    def _run_one(self, workflow: Workflow, job: Job) -> Turns[dict[str, Any]]:
        run = run_of(self)
        options: dict[str, Any] = {"backend": self.device, "seed": self._seed_of(job)}
        if run.snapshots is None:  # as on a slave
            options["save"] = False
        else:
            options |= run.options | {"snapshot_seconds": run.snapshots.seconds}
            options["out"] = self._own_folder(job)
        workflow.subscribe(self._keep_status_fresh)
        if self._together is not None and is_plain_trainer(workflow):
            results = yield from self._together.train(workflow, options)
        elif type(workflow).run not in (Workflow.run, Trainer.run):
            results = workflow.run(**options)  # its own, which may not expect to be stopped
        elif self._sliced_run is not None:
            results = yield from self._sliced_run.run(workflow, options)
        else:
            results = self._run_until_a_signal(workflow, options)
        model = None
        if isinstance(workflow, Trainer):
            model = workflow.best_model_state()
            model = {k: x if hasattr(x, "dtype") else as_json(x) for k, x in model.items()}
        return {"results": as_json(results), "model": model}

    def _run_until_a_signal(self, workflow: Workflow, options: Mapping[str, Any]) -> dict[str, Any]:
        """Signals reach the outer run alone, so this one is stopped, and thereby saved."""
        interrupts = self.root.interrupts

        def stop_if_asked(event: Event) -> None:
            if interrupts.pending:
                workflow.stop()

        workflow.subscribe(stop_if_asked)
        run_of(workflow).provisional = True
        results = workflow.run(**options)
        if interrupts.pending and not workflow.finished:
            raise Stopped
        return results

    def _keep_status_fresh(self, event: Event) -> None:
        self.root.heartbeat()

    def _store(self, job: Job, results: Any, model: Any = None) -> None:
        """As a run's folder of its own, which `mokosh runs` can compare with the others."""
        if self.root.folder is None:
            return
        folder = RunFolder(self._path_of(job), config=self._config_of(job), overwrite=True)
        folder.seed = self._seed_of(job)
        if model is not None:  # first, as the result file says that it is there
            save_model(folder.path / MODEL, model)
        write_file(folder.path / RESULT, f"{to_json(results, indent=2)}\n".encode())
        folder.release()


class MultiRunWorkflow(Workflow):
    """A workflow of that one unit, whose summary is in its results."""

    def __init__(self, runs: MultiRun) -> None:
        super().__init__(name=runs.name)
        self._runs = runs
        self.chain(self.start, runs, self.end)
        set_hooks(self, _MultiRunHooks(runs, self.end))

    def progress(self) -> tuple[int, int]:
        return self._runs.progress()

    def results(self) -> dict[str, Any]:
        return super().results() | self._runs.summary()


class _MultiRunHooks(Hooks):
    def __init__(self, runs: MultiRun, end: Unit) -> None:
        self._runs, self._end, self.progress_unit = runs, end, runs.noun

    def can_save(self) -> bool:
        """Not at the end, so that a finished search or ensemble can go on with a larger count."""
        return not (self._runs.step or self._end.step)

    def setup(self) -> dict[str, Any]:
        return self._runs.setup()


def failure(error: Exception) -> str:
    """The message of an error of ours, or the traceback of any other."""
    return str(error) if isinstance(error, MokoshError) else traceback.format_exc().rstrip()
