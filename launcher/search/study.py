"""--optimize: a search of build()'s Ranges and Choices, with Optuna."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mokosh.engine import Event, InputError, MokoshError, Workflow, get_path
from mokosh.engine.extras import require
from mokosh.engine.random import random_key
from mokosh.engine.runs.files import as_json, to_json
from mokosh.engine.runs.folder import MARKER, MODEL, TRIALS, read_marker
from mokosh.engine.workflow.run import run_of
from mokosh.engine.workflow.turns import Turns
from mokosh.units import Trainer
from mokosh.units.criterion import Criterion
from mokosh.units.models.model_file import save_model

from ..run_spec import RunSpec
from .multirun import MultiRun, failure
from .searchables import Choice
from .slices import Job

SAMPLERS = {"tpe": "TPESampler", "genetic": "NSGAIISampler", "random": "RandomSampler"}
STATES = {"finished": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL", None: "RUNNING"}
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

# Trials that train together are drawn together, so none of them can learn from another.
UNPRUNED = 4  # the first trials, by which the next are pruned
TPE_START = 10  # so many it draws at random in any case
WAVES = {"tpe": 4, "random": 16}  # and a generation, for "genetic"


class _Pruned(Exception):
    pass


class Search(MultiRun):
    """Optuna's study is made anew for each draw, so resuming changes none. It always maximises.

    Attributes:
        trials: Those that have ended.
        under_way: Those that are drawn and have not ended, each with its `number`, its `params`,
            the sampler's `marks` on it, and the numbers of the `rivals` by which it is pruned.
    """

    state_names = ("trials", "under_way", "in_waves")
    noun, shelf = "trial", TRIALS

    def __init__(
        self,
        spec: RunSpec,
        count: int,
        sequential: bool,
        sampler: str,
        objective: str | None,
        prune: bool,
    ) -> None:
        super().__init__(spec, count, sequential)
        if not spec.space:
            raise InputError(
                "--optimize has nothing to search. Give build() a default such as "
                "lr=Range(0.01, 0.001, 0.1), and do not set it."
            )
        self._optuna = require("optuna", "search", "--optimize")
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        self._sampler, self._objective, self._prune = sampler, objective, prune
        self._names = {".".join(map(str, path)): path for path in spec.space}
        probe = self._optuna.create_study().ask()
        for name, path in self._names.items():
            spec.space[path].suggest(probe, name)
        self._distributions = probe.distributions
        self.trials: list[dict[str, Any]] = []
        self.under_way: list[dict[str, Any]] = []

    def _inspect(self, example: Workflow) -> None:
        self._trains = isinstance(example, Trainer)
        if self._objective is not None:
            self._criterion = Criterion(self._objective, of_epochs=self._trains)
        elif not isinstance(example, Trainer):
            raise InputError("say which of the results to search by, as --objective min:error.")
        elif example.best_criterion() is None and not len(example.loader.splits["valid"]):
            raise InputError("--optimize needs a validation split, or --objective train/loss.")
        else:
            classifies = example.loader.classes and example.loss.estimates_targets
            usual = "valid/accuracy" if classifies else "valid/loss"
            self._criterion = example.best_criterion() or Criterion(usual)

    def resume_facts(self) -> dict[str, Any]:
        space = {
            f"the range of {name}": vars(self._spec.space[x]) for name, x in self._names.items()
        }
        return super().resume_facts() | space | {"the objective": str(self._criterion)}

    def _next_job(self) -> Job | None:
        if waiting := [x for x in self._open_trials() if x["number"] not in self._given]:
            return self._job_for(waiting[0])
        if (number := self._first_undrawn()) is None:
            return None
        study = self._new_study(self.trials, number - 1)
        for trial in self.under_way:
            study.add_trial(self._frozen(trial))
        run_of(self).request_snapshot()  # beside others, a draw depends on which have ended
        return self._job_for(self._draw(study, number, self.trials))

    def _next_wave(self) -> list[Job]:
        """It depends only on the trials before it, so it is the same after resuming."""
        if not self._open_trials() and (first := self._first_undrawn()) is not None:
            wave, done = self._wave_of(first), {trial["number"] for trial in self.trials}
            earlier = [trial for trial in self.trials if trial["number"] < wave.start]
            study = self._new_study(earlier, len(earlier), in_waves=True)
            for number in range(wave.start, min(wave.stop, self._count + 1)):
                self._draw(study, number, earlier)
            self.under_way = [x for x in self.under_way if x["number"] not in done]
        return [self._job_for(trial) for trial in self._open_trials()]

    def _open_trials(self) -> list[dict[str, Any]]:
        """The count may be lower than when they were drawn."""
        return [trial for trial in self.under_way if trial["number"] <= self._count]

    def _first_undrawn(self) -> int | None:
        drawn = {trial["number"] for trial in (*self.trials, *self.under_way)}
        return min(set(range(1, self._count + 1)) - drawn, default=None)

    def _job_for(self, trial: Mapping[str, Any]) -> Job:
        rivals = set(trial["rivals"])
        curves = [x["curve"] for x in self.trials if x["number"] in rivals]
        return {"number": trial["number"], "params": trial["params"], "curves": curves}

    def _wave_of(self, number: int) -> range:
        """The numbers of the trials that are drawn with this one."""
        size = WAVES.get(self._sampler, self._population)
        first = TPE_START if self._sampler == "tpe" else size
        ends = {0, *range(first, max(first, number) + size, size)}
        if self._prune:
            ends.add(UNPRUNED)
        return range(
            max(x for x in ends if x < number) + 1, min(x for x in ends if x >= number) + 1
        )

    @property
    def _population(self) -> int:
        return max(4, min(50, self._count // 5))

    def _draw(self, study: Any, number: int, known: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Add a trial to those under way."""
        if number == 1:
            space = {name: self._spec.space[path] for name, path in self._names.items()}
            study.enqueue_trial(
                {k: 0 if isinstance(x, Choice) else x.default for k, x in space.items()}
            )
        trial = study.ask()
        for name, path in self._names.items():
            self._spec.space[path].suggest(trial, name)
        drawn = {
            "number": number,
            "params": dict(trial.params),
            "marks": as_json(study.get_trials(deepcopy=False)[trial.number].system_attrs),
            "rivals": [x["number"] for x in known if x["state"] == "finished" and self._prune],
        }
        self.under_way.append(drawn)
        return drawn

    def _fits(self, folder: Path, config: Mapping[str, Any]) -> bool:
        begun = read_marker(folder)["config"] if (folder / MARKER).exists() else None
        # An object is stored as its repr, whose address differs each time.
        return ADDRESS.sub("", to_json(begun)) == ADDRESS.sub("", to_json(config))

    def _turns_for(self, job: Job) -> Turns[Any]:
        curve, trial = list[float](), self._pruning_trial(job["curves"])

        def follow(history: Sequence[Mapping[str, Any]]) -> None:
            for figures in history[len(curve) :]:  # several, if it has been resumed
                curve.append(self._criterion.score(get_path(figures, self._criterion.path)))
                if trial is not None:
                    trial.report(curve[-1], len(curve))

        def on_event(event: Event) -> None:
            if event.kind == "epoch" and event.unit is workflow:
                follow(event.unit.history)
                if trial is not None and not event.unit.complete and trial.should_prune():
                    raise _Pruned

        try:
            workflow = self._spec.build(self._config_of(job), self.seed)
            if self._trains:
                workflow.subscribe(on_event)
            answer = yield from self._run_one(workflow, job)
            results, path = answer["results"], self._criterion.path
            follow(results["epochs"] if self._trains else [])
            figures = results["epochs"][results["best_epoch"] - 1] if self._trains else results
            if (score := self._criterion.score(get_path(figures, path))) == -math.inf:
                raise MokoshError(f"{path} is {get_path(figures, path)}.")
        except _Pruned:
            return {"state": "pruned", "score": max(curve), "curve": curve}
        except Exception as error:  # one trial's trouble, such as a rate that is too high
            return {"state": "failed", "score": None, "curve": curve, "error": failure(error)}
        return answer | {"state": "finished", "score": score, "curve": curve}

    def _merge(self, job: Job, answer: Any) -> None:
        number, best, finished = job["number"], self._best(), answer["state"] == "finished"
        drawn = next(trial for trial in self.under_way if trial["number"] == number)
        self.under_way.remove(drawn)
        record = {key: answer.get(key) for key in ("state", "score", "curve", "error")}
        self.trials.append(record | {key: drawn[key] for key in ("number", "params", "marks")})
        shown = self._shown(self.trials[-1])
        results = {
            self._criterion.path: shown["value"],
            **answer.get("results", {}),
            "trial": shown,
        }
        self._store(job, results)
        is_best = finished and (best is None or answer["score"] > best["score"])
        if is_best and answer["model"] is not None and self.root.folder is not None:
            save_model(self.root.folder.path / MODEL, answer["model"])
        head = f"trial {number}/{self._count}   {_settings(shown)}"
        if answer["state"] == "failed":
            self.log.warning("%s   failed: %s", head, answer["error"])
        else:
            end = "" if finished else f", pruned after epoch {len(answer['curve'])}"
            self.log.info("%s   %s %.4g%s", head, self._criterion.path, shown["value"], end)

    def end_jobs(self) -> None:
        if (best := self._best()) is None:
            raise MokoshError("no trial has finished. The warnings above say why.")
        self.log.info("best: trial %d   %s", best["number"], _settings(self._shown(best)))

    def summary(self) -> dict[str, Any]:
        trials, best = sorted(self.trials, key=lambda x: x["number"]), self._best()
        shown = {"best": best and self._shown(best), "trials": [*map(self._shown, trials)]}
        return {"objective": str(self._criterion), **shown}

    def progress(self) -> tuple[int, int]:
        return len(self.trials), max(self._count, len(self.trials))

    def setup(self) -> dict[str, Any]:
        """Not the example's network or solver, which the trials may vary."""
        return {"best by": str(self._criterion)}

    def _best(self) -> dict[str, Any] | None:
        finished = [trial for trial in self.trials if trial["state"] == "finished"]
        return max(finished, key=lambda trial: trial["score"], default=None)

    def _values(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Optuna knows a Choice by its number."""
        space = {name: self._spec.space[self._names[name]] for name in params}
        return {
            k: space[k].options[x] if isinstance(space[k], Choice) else x for k, x in params.items()
        }

    def _config_of(self, job: Job) -> dict[str, Any]:
        values = self._values(job["params"])
        return self._spec.configure({self._names[name]: x for name, x in values.items()})

    def _shown(self, trial: Mapping[str, Any]) -> dict[str, Any]:
        value = None if trial["score"] is None else self._criterion.score(trial["score"])
        shown = {"number": trial["number"], "state": trial["state"], "value": value}
        error = {"error": trial["error"]} if trial["error"] else {}
        return shown | {"settings": self._values(trial["params"]), **error}

    def _new_study(
        self, known: Sequence[Mapping[str, Any]], drawn: int, *, in_waves: bool = False
    ) -> Any:
        """Its seed follows from how many have been `drawn`, or it would draw those again."""
        optuna = self._optuna
        options = {"seed": random_key(self.seed, "search", drawn)}
        if self._sampler == "genetic":
            options["population_size"] = self._population
        if self._sampler == "tpe" and in_waves:
            options["constant_liar"] = True  # or a wave's trials would all go to one place
        study = optuna.create_study(
            direction="maximize",
            sampler=getattr(optuna.samplers, SAMPLERS[self._sampler])(**options),
        )
        study.add_trials(map(self._frozen, known))
        return study

    def _frozen(self, trial: Mapping[str, Any]) -> Any:
        """As Optuna keeps a trial that has ended, or is under way."""
        return self._optuna.trial.create_trial(
            state=self._optuna.trial.TrialState[STATES[trial.get("state")]],
            value=trial.get("score"),
            params=trial["params"],
            distributions=self._distributions,
            system_attrs=trial["marks"],
            intermediate_values=dict(enumerate(trial.get("curve", ()), 1)),
        )

    def _pruning_trial(self, curves: Sequence[Sequence[float]]) -> Any:
        """A trial beside the finished ones, so that a slave can prune by itself; or None."""
        if not curves:
            return None
        optuna = self._optuna
        study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(3))
        for curve in filter(None, curves):
            steps = dict(enumerate(curve, 1))
            study.add_trial(optuna.trial.create_trial(value=max(curve), intermediate_values=steps))
        return study.ask()


def _settings(shown: Mapping[str, Any]) -> str:
    pairs = shown["settings"].items()
    return " ".join(f"{k}={f'{x:.4g}' if isinstance(x, float) else to_json(x)}" for k, x in pairs)
