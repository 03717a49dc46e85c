"""From `--pretrained`, `--time-limit` and `--optimize` to the arguments of `suitable_trainer`."""

import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mokosh.engine import InputError

from .search.searchables import Choice, Range

STARTING_SECONDS = 1  # for Python to start before the clock does, and to end


def _several_runs(args: Namespace) -> str | None:
    return next((x for x in ("optimize", "ensemble", "folds") if getattr(args, x, None)), None)


def time_budget(args: Namespace) -> Callable[[], float | None]:
    """Gives the seconds that a run has, when it is built. The command's clock starts now."""
    limit, started = getattr(args, "time_limit", None), time.monotonic()
    if limit is None:
        return lambda: None
    if several := _several_runs(args):
        raise InputError(f"--time-limit is for one run, and --{several} makes several.")
    return lambda: max(0.0, limit - STARTING_SECONDS - (time.monotonic() - started))


def search_space(
    choices: Mapping[str, Any], edition: int, build: Callable[[], Any]
) -> dict[tuple[Any, ...], Any]:
    """The rate and the batch size, unless `choices` fixes them, around the recipe's own.

    Args:
        build: Gives the recipe's Trainer, whose settings are the first trial's.
    """
    from mokosh.units.recipes.editions import FIRST_BY_KIND

    from .search.together import quietly

    space = {"lr": Range(3e-3, 1e-4, 3e-2), "batch_size": Choice(64, 16, 32, 128, 256)}
    if edition >= FIRST_BY_KIND:
        with quietly():
            trainer = build()
        lr, size = trainer.solver.lr, trainer.loader.batch_size
        space = {"lr": Range(lr, lr / 10, lr * 10, log=True)}
        if choices["batch_size"] is None and not choices["pretrained"]:
            space["batch_size"] = Choice(size, size // 4, size // 2, size * 2, size * 4)
    return {(name,): x for name, x in space.items() if choices[name] is None}


def pretrained_choices(
    dataset: Any, chosen: Mapping[str, Any], reading: Mapping[str, Any], args: Namespace
) -> dict[str, Any]:
    """What is to replace some of the `chosen` arguments. `reading` has --size and --no-cache."""
    if not (name := chosen["pretrained"]):
        return {}
    from mokosh.units.recipes.pretrained.backbone import DEFAULT, Backbone
    from mokosh.units.recipes.pretrained.trainers import require_images

    require_images(dataset)
    if chosen["epochs"] is None and (several := _several_runs(args)):
        raise InputError(
            f"a frozen network's head is solved exactly, so --{several} has nothing to vary. "
            "Add --epochs N to fine-tune it."
        )
    sides = set(np.ravel(reading.get("size", [])).tolist())
    if len(sides) > 1:
        raise InputError("a published network takes squares. Give --size one number.")
    source = DEFAULT if name is True else name
    changed = {"pretrained": Backbone(source, next(iter(sides), None), reading.get("cache", True))}
    # A test takes the images through the whole saved network, as fine-tuning does.
    return {**changed, "epochs": chosen["epochs"] or 1} if args.test else changed
