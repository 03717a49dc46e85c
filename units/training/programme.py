"""What a Trainer does in each epoch, where its parts change by epoch."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mokosh.engine import Array, InputError, Unit
from mokosh.engine.graph.array import Host
from mokosh.engine.integers import ceil_div
from mokosh.engine.workflow.unit import name_uniquely, require_unprepared
from mokosh.loaders import FullBatchLoader, Normalizer
from mokosh.loaders.batching.feed import samples_in_epoch
from mokosh.loaders.datasets.dataset import SPLITS
from mokosh.loaders.varying import Calendar, all_items, by_mode, items_at, value_at

from ..exchange.pytorch.layer import TorchLayer
from ..layers import Layer
from ..layers.members import replaced
from ..layers.sequences.recurrent import stateful_among
from ..losses import DefaultLoss, Loss
from ..monitors import Metric, Monitor
from ..monitors.base import STEP_HOOKS, has_hook
from ..monitors.order import in_order, tidy
from ..scaling import for_whole_samples, predictions_in
from ..solvers import SGD, Solver
from ..solvers.base import chosen_parts
from ..uses import Use
from ..wiring import Wiring, as_use, layers_in, require

LEAST_BATCH = 64  # for evaluation: smaller batches leave the kernels' tiles half empty


class SolverGroup(NamedTuple):
    """What one solver trains, and which losses it lowers."""

    solver: Solver
    layers: tuple[Layer, ...]
    losses: tuple[Loss, ...]


@dataclass(frozen=True)
class Setup:
    """All that decides the units of a step. Epochs with equal ones share their compiled code."""

    mode: str
    uses: tuple[Use, ...]
    losses: tuple[Loss, ...]
    groups: tuple[SolverGroup, ...]  # empty, unless the mode is "train"
    monitors: tuple[Monitor, ...]  # those that look at steps
    batch_size: int | None
    ops_off: frozenset[int]

    @property
    def solvers(self) -> list[Solver]:
        return [group.solver for group in self.groups]


class Programme:
    """The arguments are the Trainer's. `layers`, `losses` and the like list those of all epochs."""

    def __init__(
        self,
        loader: FullBatchLoader,
        layers: Any,
        loss: Any,
        solver: Any,
        monitors: Any,
        steps: Any,
    ) -> None:
        self.loader = require(loader, FullBatchLoader)
        self._layers = list(layers) if isinstance(layers, Iterable) else [layers]
        self._monitors = monitors
        self._solver = SGD(0.01, momentum=0.9) if solver is None else solver
        self._steps = {} if steps is None else by_mode("steps_per_epoch", steps, SPLITS)
        self.solvers: list[Solver] = [require(x, Solver) for x in all_items(self._solver)]
        chosen = [chosen_parts(solver) for solver in self.solvers]
        loss = replaced(loss, TorchLayer, TorchLayer.as_loss)
        self._loss = DefaultLoss() if not all_items([loss, [x[1] for x in chosen]]) else loss
        self.layers = layers_in(all_items(self._layers))
        if not self.layers:
            raise InputError("the Trainer needs at least one layer.")
        self._is_stateful = bool(stateful_among(self.layers))  # a row must keep its place
        known = set(self.layers)
        for layer in layers_in(all_items([x[0] for x in chosen])):
            if layer not in known:
                raise InputError(f"a solver trains {layer.name}, which is not among the layers.")
        listed = [require(x, Loss) for x in all_items([self._loss, [x[1] for x in chosen]])]
        placed = [x for x in all_items(self._layers) if isinstance(x, Loss)]
        self.losses: list[Loss] = list(dict.fromkeys([*listed, *placed]))
        self.monitors: list[Monitor] = [require(x, Monitor) for x in all_items(monitors)]
        parts: list[Unit] = [loader, *self.layers, *self.losses, *self.solvers, *self.monitors]
        for part in parts:
            require_unprepared(part, "links")
        name_uniquely(parts)
        for monitor in self.monitors:
            tidy(monitor)
        varying = [self._layers, self._loss, self._solver, chosen, monitors, self._steps]
        self.calendar = Calendar([*varying, loader.varying_parts()])
        self._members = functools.cache(loader.members_at)
        self._setup, self._ordered = functools.cache(self._new_setup), functools.cache(self._order)

    def setup(self, mode: str, epoch: int) -> Setup:
        return self._setup(mode, self.calendar.like(epoch))

    def monitors_at(self, epoch: int) -> list[Monitor]:
        return self._ordered(self.calendar.like(epoch))

    def datasets(self, mode: str, epoch: int) -> Mapping[str, Host]:
        return self._members(mode, self.calendar.like(epoch))

    def batch_size(self, mode: str, epoch: int) -> int:
        usual = self.loader.batch_size
        if mode != "train" and usual < LEAST_BATCH and not self._is_stateful:
            usual = LEAST_BATCH
        return min(self.setup(mode, epoch).batch_size or usual, len(self.loader.splits[mode]))

    def step_limit(self, mode: str, epoch: int) -> int | None:
        """The steps that each data set is to have, if that was given."""
        steps: int | None = value_at(self._steps.get(mode), epoch)
        return steps

    def training_steps(self, epoch: int) -> int:
        size, limit = self.batch_size("train", epoch), self.step_limit("train", epoch)
        counts = map(len, self.datasets("train", epoch).values())
        drop_last = self.loader.drop_last
        return sum(ceil_div(samples_in_epoch(n, size, drop_last, limit), size) for n in counts)

    def training_wirings(self) -> list[Wiring]:
        """The network as it is trained, for each kind of epoch."""
        setups = dict.fromkeys(self.setup("train", epoch) for epoch in self.calendar.counts())
        return [Wiring(setup.uses, "train") for setup in setups]

    @functools.cached_property
    def predictions(self) -> dict[Use | Layer, str]:
        """What is trained to match "x" or "y", in any epoch."""
        return predictions_in(self.training_wirings())

    def normalizers(self, epoch: int) -> dict[str, Normalizer]:
        """Of "x" and "y", for whole samples. Data with no "y" has its input as the target."""
        loader, shapes = self.loader, self.loader.shapes_at(epoch)
        x = for_whole_samples(loader.normalizer, shapes["x"])
        y = for_whole_samples(loader.target_normalizer, shapes["y"]) if "y" in shapes else x
        return {"x": x, "y": y}

    def _order(self, epoch: int) -> list[Monitor]:
        return in_order(items_at(self._monitors, epoch))

    def _new_setup(self, mode: str, epoch: int) -> Setup:
        solvers: list[Solver] = list(dict.fromkeys(items_at(self._solver, epoch)))
        every = items_at([self._loss, [chosen_parts(solver)[1] for solver in solvers]], epoch)
        losses = tuple(x for x in dict.fromkeys(every) if mode in as_use(x).modes)
        placed = items_at(self._layers, epoch)
        among_layers = {item for item in placed if isinstance(item, Loss)}
        uses = [as_use(item) for item in [*placed, *(x for x in losses if x not in among_layers)]]
        uses = [use for use in uses if mode in use.modes]
        if mode == "train" and not (losses and solvers):
            raise InputError(
                f"epoch {epoch} has no {'solver' if losses else 'loss'} to train with."
            )
        if mode != "infer" and not losses:
            raise InputError(f'epoch {epoch} has no loss for the mode "{mode}".')
        layers = layers_in(uses)
        groups = [_group(x, layers, losses, epoch) for x in solvers if mode == "train"]
        monitors = [
            x
            for x in self.monitors_at(epoch)
            if mode in x.modes
            and (isinstance(x, Metric) or any(has_hook(x, hook) for hook in STEP_HOOKS))
        ]
        size = self.loader.batch_size_at(mode, epoch)
        off = self.loader.pipeline.mode(mode, epoch).off
        return Setup(mode, tuple(uses), losses, tuple(groups), tuple(monitors), size, off)


def moments_of(solvers: Iterable[Solver]) -> dict[str, Array]:
    """The arrays that they keep, by "solver/layer.parameter.kind"."""
    return {f"{x.name}/{key}": array for x in solvers for key, array in x.moments.items()}


def _group(
    solver: Solver, layers: list[Layer], losses: tuple[Loss, ...], epoch: int
) -> SolverGroup:
    own_layers, own_losses = chosen_parts(solver)
    if own_layers is not None:
        trained = set(layers_in(items_at(own_layers, epoch)))
        layers = [layer for layer in layers if layer in trained]
    if own_losses is not None:
        lowered = set(items_at(own_losses, epoch))
        losses = tuple(loss for loss in losses if loss in lowered)
    if not losses:
        raise InputError(f"{solver.name} has no loss to lower in epoch {epoch}.")
    return SolverGroup(solver, tuple(layers), losses)
