"""A recipe, and its Trainer, which takes an earlier recipe in a run that began with that."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mokosh.engine import Event, RunFolder
from mokosh.engine.runs.folder import MARKER, edition_of
from mokosh.engine.workflow.composite import is_prepared
from mokosh.loaders import FullBatchLoader

from ..training.trainer import Trainer

FIRST_BY_KIND = 3  # the first edition with a recipe for each kind of data


class Recipe(NamedTuple):
    """A Trainer's arguments, and the first edition that chose them for this data."""

    loader: FullBatchLoader
    layers: Sequence[Any]
    options: Mapping[str, Any]
    since: int = FIRST_BY_KIND


class RecipeTrainer(Trainer):
    """A program makes its Trainer before it names the run that is to be resumed or tested.

    Args:
        recipe: That of a new run.
        recipe_of: Gives that of an earlier edition, for the same data.
    """

    def __init__(self, recipe: Recipe, recipe_of: Callable[[int], Recipe]) -> None:
        self._recipe_of = recipe_of
        self._listeners: list[Callable[[Event], None]] = []
        self._build(recipe, "Trainer")

    def subscribe(self, listener: Callable[[Event], None]) -> None:
        """As a Trainer's. The listener stays if the recipe changes."""
        super().subscribe(listener)
        self._listeners.append(listener)

    def prepare(self, **options: Any) -> None:
        """As a Trainer's, but with the recipe of any run that is resumed."""
        self._follow(self.edition)  # a slave has its master's
        out = options.get("out")
        if options.get("save", True) and out is not None:
            if isinstance(out, RunFolder):
                self._follow(out.edition)
            elif options.get("resume"):
                self._follow(RunFolder(out, resume=True).edition)
        super().prepare(**options)

    def evaluate(self, run: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
        """As a Trainer's, but with the recipe of that run."""
        folder = Path(run) if Path(run).is_dir() else Path(run).parent
        if (folder / MARKER).exists():
            self._follow(edition_of(folder))
        return super().evaluate(run, **options)

    def _follow(self, edition: int) -> None:
        if edition < self._recipe.since and not is_prepared(self):
            own = self.edition
            self._build(self._recipe_of(edition), self.name)
            self.edition = own
            for listener in self._listeners:
                super().subscribe(listener)

    def _build(self, recipe: Recipe, name: str) -> None:
        """Give it a new graph of units. What a program has set on the Trainer itself stays."""
        self._recipe = recipe
        super().__init__(recipe.loader, recipe.layers, **recipe.options, name=name)
