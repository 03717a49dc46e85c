"""The Trainer: a workflow of a loader, layers, losses, solvers and monitors."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mokosh.engine import Flag, MokoshError, Repeater, Workflow
from mokosh.engine.errors import whole_number
from mokosh.engine.graph.array import Host
from mokosh.engine.runs.files import State
from mokosh.engine.workflow.composite import is_prepared, set_hooks
from mokosh.engine.workflow.run import run_of
from mokosh.engine.workflow.turns import Turns
from mokosh.loaders import FullBatchLoader
from mokosh.loaders.datasets.dataset import SPLITS
from mokosh.loaders.varying import Varying

from ..criterion import Criterion
from ..layers.base import set_float_type
from ..models.model import Model
from ..models.network import describe_layer
from ..models.saved_run import SavedRun
from ..models.summary import Row, summarize
from ..monitors import Monitor
from ..solvers import Solver
from ..trials.padding import check_padding
from ..wiring import as_use
from .best_weights import BestWeights, Ranking, copied, weights_of
from .checks import check_data, load_for_network
from .distributed import DistributedPass
from .engine_hooks import TrainerHooks
from .epoch_loop import EpochLoop, Phase, folder_of
from .lookback import Lookback
from .model_state import ModelStates
from .passes import LocalPass, Stopwatch, Switch, When, link_stage, step_loop
from .programme import Programme
from .stage import Stage, Stages


class Trainer(Workflow):
    """Trains a network, validates after each epoch, keeps the best model and tests it.

    A `ByEpoch` or a `Cycle` may stand for any layer, loss, solver or monitor, or a list of them.

    Args:
        loader: The data, its splits and its batch sizes.
        layers: In order. Each takes the output of the one before, unless `on` gives it keys.
        loss: One, or a list, which is summed. By default CrossEntropy for labels, else MSE.
        solver: One, or a list. By default SGD(0.01, momentum=0.9).
        epochs: How many to train for.
        monitors: They add figures, log them, and steer by them.
        steps_per_epoch: For each training set, or a dict by mode. By default, all its samples.
        best: The figure that picks the best model, such as "valid/f1". By default the validation
            accuracy, and then its loss.
        predicts: The key that the model predicts; by default, the last layer's output.

    Attributes:
        layers: Each once. `loss` and `solver` are the first epoch's first.
        metrics: The last unit of the first epoch's step. `insert` a unit of your own after it.
    """

    state_names = ("history", "complete", "best_epoch", "test_figures", "finished")

    def __init__(
        self,
        loader: FullBatchLoader,
        layers: Sequence[Any],
        *,
        loss: Any = None,
        solver: Any = None,
        epochs: int = 10,
        monitors: Any = (),
        steps_per_epoch: int | Varying | Mapping[str, int | Varying] | None = None,
        best: str | None = None,
        predicts: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.epochs = whole_number("epochs", epochs)
        programme = Programme(loader, layers, loss, solver, monitors, steps_per_epoch)
        self.loader, self.layers = loader, programme.layers
        self._programme = programme
        self._stages = stages = Stages(programme)
        self._epoch_ranking = ranking = Ranking(best, programme.monitors)
        self._weights_unit = weights = BestWeights(self.layers)
        self._model_states = models = ModelStates(programme, stages, predicts)
        self._saved_run: SavedRun | None = None
        self._pass_stopwatch = stopwatch = Stopwatch()
        self._local_pass = local = LocalPass(self)
        distributed = DistributedPass(self, stages, local, stopwatch)
        lookback = Lookback(self, programme, local)
        self._epoch_loop = loop = EpochLoop(
            self, programme, stages, weights, ranking, (local, distributed), stopwatch, lookback
        )
        self._engine_hooks = hooks = TrainerHooks(
            self, programme, stages, loop, local, models, lookback
        )
        set_hooks(self, hooks)

        # Control goes from the EpochLoop round one loop of steps or rounds, and back; or leaves.
        self._next_pass = head = Repeater(name="passes")
        leave = Switch(name="leave")
        leave.gate_block = When(lambda: loop.phase is not Phase.DONE)
        self.chain(self.start, weights, *programme.monitors, head, loop, leave, self.end)
        first = self._add_stage("train", 1)
        self.loss, self.solver = first.setup.losses[0], first.setup.solvers[0]
        self.metrics = first.metrics
        chosen, ended = When(lambda: loop.runner is distributed), When(lambda: distributed.ended)
        rounds = step_loop("share", loop, distributed.link_from, chosen, ended, loop.close_pass)
        head.link_from(rounds.close)
        hooks.add_roles({loop: "progress", weights: "weights", distributed: "distributed pass"})
        hooks.add_roles({head: "next pass", rounds.head: "next round"})

    @property
    def history(self) -> list[dict[str, dict[str, Any]]]:
        """For each finished epoch, its figures under "train" and "valid"."""
        return self._epoch_loop.history

    @history.setter
    def history(self, value: list[dict[str, dict[str, Any]]]) -> None:
        self._epoch_loop.history = value

    @property
    def best_epoch(self) -> int:
        """That of the best model, from 1; or 0 before any has ended."""
        return self._epoch_loop.best_epoch

    @best_epoch.setter
    def best_epoch(self, value: int) -> None:
        self._epoch_loop.best_epoch = value

    @property
    def test_figures(self) -> dict[str, Any] | None:
        """The best model's figures on the test split, once it has been tested."""
        return self._epoch_loop.test_figures

    @test_figures.setter
    def test_figures(self, value: dict[str, Any] | None) -> None:
        self._epoch_loop.test_figures = value

    @property
    def complete(self) -> Flag:
        """Set once the last epoch has ended. A listener may set it at an "epoch" event."""
        return self._epoch_loop.complete

    @complete.setter
    def complete(self, value: Flag) -> None:
        self._epoch_loop.complete = value

    @property
    def total_steps(self) -> int:
        """The training steps of all `epochs`. The data must be loaded."""
        counts = self._programme.calendar.counts(self.epochs).items()
        return sum(self._programme.training_steps(epoch) * count for epoch, count in counts)

    def initialize(self) -> None:
        """Load and check the data, and add a stage for each kind of step that it calls for."""
        loader, programme = self.loader, self._programme
        loader.read_tables_as(getattr(self.root, "edition", self.edition))
        load_for_network(programme, self.seed)
        if self._saved_run is not None:
            self._saved_run.fit_loader(loader)
        check_data(programme)
        check_padding(loader, programme.training_wirings())
        for layer in self.layers:
            set_float_type(layer, loader.dtype)
        for loss in programme.losses:
            loss.classes = loader.classes if as_use(loss).target == "y" else None
        for mode in SPLITS:
            for epoch in programme.calendar.counts():
                if programme.datasets(mode, epoch):
                    feed = self._add_stage(mode, epoch).feed
                    if mode == "train":
                        feed.reserve(programme.step_limit(mode, epoch) or 0)
        steps = programme.training_steps(1)
        for solver in programme.solvers:
            solver.follow_schedule(steps, steps * self.epochs)
        sizes = ", ".join(f"{len(x):,} {split}" for split, x in loader.splits.items() if len(x))
        kind = f"{len(loader.classes)} classes" if loader.classes else "regression"
        kind = kind if "y" in loader.shapes else "no targets"
        self.log.info("data: %s; shape %s; %s", sizes, loader.shapes["x"], kind)

    def run(self, **options: Any) -> dict[str, Any]:
        """Train and test, and return `results()`. The first call takes the options of `prepare`."""
        if options or not is_prepared(self):
            self.prepare(**options)
        if self.finished and self.workflow is None:
            return self.results()
        self._pass_stopwatch.start()
        try:
            return super().run()
        finally:
            self._pass_stopwatch.stop()

    def evaluate(self, run: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
        """Test the model in a run's folder, or a model file, on this Trainer's test split.

        It takes the place of `run()`, with the same options, and writes nothing.
        """
        saved = self._saved_run = SavedRun(Path(run))
        self.prepare(**{**options, "save": False})
        layers = self._model_states.state({}, saved.epoch)["layers"]
        self._weights_unit.best = saved.weights_for(weights_of(self.layers), layers)
        self._epoch_loop.skip_to_test(saved.epoch)
        results = self.run()
        return {key: results[key] for key in results if key not in ("epochs", "weights_sha256")}

    def finish_early(self) -> None:
        """Make this epoch the last. The test follows as usual."""
        self._epoch_loop.request_stop()

    def progress(self) -> tuple[int, int]:
        """The training steps done, and those in all."""
        return self._stages.training_steps(), self.total_steps

    def solvers_at(self, epoch: int) -> list[Solver]:
        """The solvers that train in an epoch, which counts from 1."""
        return list(self._programme.setup("train", epoch).solvers)

    def all_solvers(self) -> list[Solver]:
        """The solvers of all epochs, each once."""
        return list(self._programme.solvers)

    def active_monitors(self) -> list[Monitor]:
        """The monitors of the pass under way, in their order. Between two passes, none."""
        current = self._epoch_loop.current
        return [] if current is None else self._programme.monitors_at(current.epoch)

    def best_criterion(self) -> Criterion | None:
        """The figure that picks the best model, unless that is the default one."""
        return self._epoch_ranking.criterion

    def run_folder(self) -> Path | None:
        """Where this Trainer's files go, if anything is saved. Nested Trainers share a run."""
        return folder_of(self)

    def weights(self) -> dict[str, Host]:
        """A copy of every layer's parameters and buffers as they are now, by "layer/name"."""
        return copied(weights_of(self.layers))

    def model(self) -> Model:
        """The best model on validation so far, or with no validation the last epoch's."""
        if not self._weights_unit.best:
            raise MokoshError("there is no model before the first epoch has ended. Call run().")
        return self._model_states.model(self._weights_unit.best, self.best_epoch, self.device)

    def best_model_state(self) -> State:
        """What the file of `model()` holds: JSON values and ndarrays, by name."""
        return self._model_states.stored(self._weights_unit.best, self.best_epoch)

    def current_model(self) -> Model:
        """A model with the weights as they are now. The Trainer must be prepared."""
        return self._model_states.model(self.weights(), max(1, self._epoch_loop.epoch), self.device)

    def summary(self) -> str:
        """A table of the first epoch's layers, as they are trained. It must be prepared."""
        self.device  # noqa: B018  (says what to call first)
        stage = self._stages.at("train", 1)
        steps, output = enumerate(stage.wiring.steps), stage.places.output
        return summarize([Row(x.use.node, x.sources, output(at).shape[1:]) for at, x in steps])

    def results(self) -> dict[str, Any]:
        """What goes into the result file: the figures, the best epoch and the weights' hash."""
        digest = hashlib.sha256()
        for array in weights_of(self.layers).values():
            little = array.dtype.newbyteorder("<")
            digest.update(array.map_read().astype(little, order="C", copy=False).data)
        results = super().results() | {"weights_sha256": digest.hexdigest(), "epochs": self.history}
        results["best_epoch"] = self.best_epoch
        return results | ({"test": self.test_figures} if self.test_figures else {})

    def resume_facts(self) -> dict[str, Any]:
        """The layers, their wiring and the passes' sizes, which a snapshot must share."""
        facts: dict[str, Any] = {f"layer {x.name}": describe_layer(x) for x in self.layers}
        for stage in self._stages:
            flow = [f"{step.use.node.name}{step.sources}" for step in stage.wiring.steps]
            facts[f"the wiring in {stage.name}"] = " ".join(flow)
            if stage.setup.mode == "train":
                facts[f"the steps in {stage.name}"] = self._programme.training_steps(stage.epoch)
            facts[f"the batch size in {stage.name}"] = stage.feed.batch_size
            facts[f"the sums in {stage.name}"] = sorted(stage.metrics.sums)
        return facts

    def _add_stage(self, mode: str, epoch: int) -> Stage:
        """The stage for this mode and epoch. A new one gets its loop in the graph."""
        loop, local = self._epoch_loop, self._local_pass
        if (stage := self._stages.add(mode, epoch)) is None:
            return self._stages.at(mode, epoch)
        for branch in stage.branches:
            branch.metrics.alarm = loop.look_at_loss
        for hooks in stage.hooks:
            hooks.call = loop.call_step_hook
        chosen = When(lambda: loop.runner is local and loop.queue[0].stage is stage)
        link = functools.partial(link_stage, stage)
        local.loops[stage] = step_loop(
            stage.name, loop, link, chosen, stage.feed.epoch_ended, loop.close_pass
        )
        self._next_pass.link_from(local.loops[stage].close)
        self._engine_hooks.add_stage(stage)
        return stage


def turns_of(trainer: Trainer) -> Turns[dict[str, Any]]:
    """A prepared Trainer's `run`, for a caller that runs its tapes beside those of others."""
    trainer.stopping = trainer.finished = False
    trainer._pass_stopwatch.start()
    try:
        return (yield from run_of(trainer).turns(hands_over=True))
    except MokoshError:
        trainer._epoch_loop.save_best()  # the error may say that it is kept
        trainer._epoch_loop.write_metrics()
        raise
    finally:
        trainer._pass_stopwatch.stop()
