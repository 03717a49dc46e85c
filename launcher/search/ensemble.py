"""--ensemble: models that differ in their seeds."""

from typing import Any

import numpy as np

from mokosh.engine import InputError, Workflow
from mokosh.engine.graph.array import Host
from mokosh.engine.runs.folder import MEMBERS
from mokosh.engine.workflow.turns import Turns
from mokosh.units import Trainer
from mokosh.units.models.predictor import in_parts

from ..reports.predictions import probabilities_and_labels
from ..run_spec import RunSpec
from .multirun import MultiRun
from .slices import Job

MOST_TEST_NUMBERS = 2**24  # past this, the ensemble as a whole is not scored
CHUNK = 256


class Members(MultiRun):
    """Trains `count` models, and scores their mean on the test split."""

    state_names = ("finished", "guesses", "truth", "in_waves")
    noun, shelf, _option = "member", MEMBERS, "--ensemble"

    def __init__(self, spec: RunSpec, count: int, sequential: bool) -> None:
        super().__init__(spec, count, sequential)
        self.finished: dict[str, Any] = {}  # each member's results, by its number
        self.guesses: Host | None = None  # the sum of the members', for the test split
        self.truth: Host | None = None

    def _inspect(self, example: Workflow) -> None:
        if not isinstance(example, Trainer):
            raise InputError(f"{self._option} needs a script that builds a Trainer.")

    def _next_job(self) -> Job | None:
        return next((job for job in self._next_wave() if job["number"] not in self._given), None)

    def _next_wave(self) -> list[Job]:
        return [{"number": x} for x in range(1, self._count + 1) if str(x) not in self.finished]

    def _seed_of(self, job: Job) -> int:
        return self.seed + int(job["number"]) - 1

    def _build(self, job: Job) -> Workflow:
        return self._spec.build(self._spec.config, self._seed_of(job))

    def _turns_for(self, job: Job) -> Turns[Any]:
        trainer = self._build(job)
        assert isinstance(trainer, Trainer)
        answer = yield from self._run_one(trainer, job)
        return answer | {"guesses": _test_predictions(trainer)}

    def _merge(self, job: Job, answer: Any) -> None:
        results = self.finished[str(job["number"])] = answer["results"]
        self._store(job, results, answer["model"])
        if answer["guesses"] is not None:
            guesses, self.truth = answer["guesses"]
            self.guesses = guesses if self.guesses is None else self.guesses + guesses
        figures = results.get("test") or results["epochs"][results["best_epoch"] - 1].get(
            "valid", {}
        )
        shown = "".join(
            f", {k} {figures[k]:.4g}" for k in ("loss", "accuracy", "rmse") if k in figures
        )
        where = "; test" if "test" in results else "; validation" if figures else ""
        head = f"{self.noun} {job['number']}/{self._count}"
        self.log.info("%s is trained%s%s", head, where, shown.removeprefix(","))

    def end_jobs(self) -> None:
        for name, value in list(self._test_figures().items())[1:]:
            self.log.info("test (all %d members): %s %.4g", len(self.finished), name, value)

    def summary(self) -> dict[str, Any]:
        members, test = (
            [self.finished[key] for key in sorted(self.finished, key=int)],
            self._test_figures(),
        )
        return {"members": members} | ({"test": test} if test else {})

    def progress(self) -> tuple[int, int]:
        return len(self.finished), max(self._count, len(self.finished))

    def _test_figures(self) -> dict[str, float]:
        if self.guesses is None or self.truth is None:
            return {}
        mean, count = self.guesses / len(self.finished), len(self.truth)
        if mean.shape == self.truth.shape:
            return {"samples": count, "rmse": float(np.mean((mean - self.truth) ** 2) ** 0.5)}
        hits = (mean.argmax(-1) == self.truth)[self.truth >= 0]
        return {"samples": count, "accuracy": float(hits.mean())} if hits.size else {}


def _test_predictions(trainer: Trainer) -> tuple[Host, Host] | None:
    """The probabilities or values that `predict` would give for the test split, and the truth."""
    loader = trainer.loader
    reader, indices = loader.data_source.reader, loader.splits["test"]
    if reader.y is None or loader.is_stream or not len(indices):
        return None
    model = trainer.model()
    plain = list(model.description.shapes) == ["x"] and model.description.target_shape is not None
    if not plain or len(indices) * reader.y[0].size * len(model.classes or [1]) > MOST_TEST_NUMBERS:
        return None
    if model.classes is not None and loader.shapes["y"]:  # a pipeline may have moved the labels
        chances, labels = zip(
            *probabilities_and_labels(trainer, model, "test", indices), strict=True
        )
        return np.concatenate(chances, dtype=np.float64), np.concatenate(labels)
    truth = reader.y[indices]

    def predict(rows: slice) -> Host:
        x = [reader.dataset[at]["x"] for at in indices[rows].tolist()]
        return model.description.values(model.outputs(x)).astype(np.float64)

    guesses = in_parts(len(indices), CHUNK, predict)
    if model.classes is not None:
        return guesses, truth
    return (guesses.reshape(truth.shape), truth) if guesses.size == truth.size else None
