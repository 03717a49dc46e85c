"""--folds: cross-validation, whose models are an ensemble."""

from numbers import Real
from typing import Any

import numpy as np

from mokosh.engine import InputError, Workflow
from mokosh.loaders import WindowLoader
from mokosh.loaders.datasets.splits import Fold, holding_out
from mokosh.units import Trainer

from .ensemble import Members
from .slices import Job


class Folds(Members):
    """Each member validates on a fold of its own, and trains on all the others."""

    noun, _option = "fold", "--folds"

    def resume_facts(self) -> dict[str, Any]:
        return super().resume_facts() | {"the number of folds": self._count}

    def end_jobs(self) -> None:
        scores, spread = self._out_of_fold()
        shown = ", ".join(f"{k} {scores[k]:.4g} (sd {x:.2g})" for k, x in spread.items())
        self.log.info("out of fold (%s samples): %s", f"{scores['samples']:,}", shown)
        super().end_jobs()

    def summary(self) -> dict[str, Any]:
        if len(self.finished) < self._count:
            return super().summary()
        scores, spread = self._out_of_fold()
        return {"out_of_fold": scores, "fold_sd": spread} | super().summary()

    def _example(self) -> Workflow:
        return self._build({"number": 1})

    def _build(self, job: Job) -> Workflow:
        fold = Fold(job["number"], self._count, self.seed)
        with holding_out(fold):
            workflow = super()._build(job)
        if isinstance(workflow, Trainer) and workflow.loader.fold != fold:
            raise InputError("--folds needs a loader that is made in build(). Move it there.")
        return workflow

    def _inspect(self, example: Workflow) -> None:
        super()._inspect(example)
        assert isinstance(example, Trainer)
        if isinstance(example.loader, WindowLoader):
            raise InputError(
                "--folds would validate on windows that overlap those in training. Leave it out, "
                "and the end of the series is validated on; or use --ensemble."
            )
        train, valid = (example.loader.splits[split] for split in ("train", "valid"))
        if not len(valid) or np.isin(valid, train).any():
            raise InputError(
                f"--folds cannot hold a fold out of a {type(example.loader).__name__}, which makes "
                "its own split. Use --ensemble."
            )

    def _out_of_fold(self) -> tuple[dict[str, float], dict[str, float]]:
        """Each figure over all the folds' samples, and its standard deviation among the folds."""
        members = super().summary()["members"]
        folds = [x["epochs"][x["best_epoch"] - 1]["valid"] for x in members]
        sizes = [fold["samples"] for fold in folds]
        scores, spread = {"samples": sum(sizes)}, {}
        for name in folds[0]:
            values = [fold.get(name) for fold in folds]
            if name not in ("samples", "seconds") and all(isinstance(x, Real) for x in values):
                power = 2 if name == "rmse" else 1
                scores[name] = float(np.average(np.power(values, power), weights=sizes)) ** (
                    1 / power
                )
                spread[name] = float(np.std(values, ddof=1))
        return scores, spread
