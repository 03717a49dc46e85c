"""Chooses the recipe for a data set: a network, an augmentation and a schedule that suit it."""

import os

from mokosh.engine import InputError
from mokosh.engine.runs.folder import EDITION
from mokosh.loaders import Dataset, Pipeline

from ..training.trainer import Trainer
from .common import Choices
from .editions import FIRST_BY_KIND, Recipe, RecipeTrainer
from .first_edition import first_edition_recipe
from .images import channels_last, image_pipeline, image_recipe, is_image_shape
from .masks import has_masks, mask_pipeline, mask_trainer
from .pretrained.backbone import Backbone
from .pretrained.trainers import pretrained_trainer, require_images
from .series import is_series, series_pipeline, series_recipe
from .tables import TableTrainer, is_tabular, table_recipe
from .time_limit import TimeLimit, deadline_after


def suitable_trainer(
    dataset: Dataset,
    *,
    seed: int = 0,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    validation_ratio: float | None = None,
    augment: bool = True,
    validate_on_end: bool = False,
    pretrained: bool | str | os.PathLike[str] | Backbone = False,
    time_limit: float | None = None,
    edition: int = EDITION,
) -> Trainer:
    """What `mokosh train` runs: the recipe for this kind of data.

    Args:
        dataset: With labels or targets. It is loaded now.
        seed: For the split. Give the run the same.
        epochs: Chosen by the data if None. So are `batch_size` and `validation_ratio`.
        lr: The highest learning rate; by default the recipe's.
        augment: Shift and mirror samples at random, where that suits them.
        validate_on_end: Validate on a table's latest rows: by default a fifth of them.
        pretrained: Start from a published network for images: True, a name on the Hugging Face
            Hub, or a folder. It stays frozen unless `epochs` is given.
        time_limit: The seconds from this call by which the run is to have ended.
        edition: That in a run's run.json, to get the recipe with which it began. The first
            release's is 1.
    """
    deadline, dataset = deadline_after(time_limit), dataset.for_training()
    if "y" not in dataset.keys():  # noqa: SIM118
        raise InputError("the data has no labels or targets. Name them with --target.")
    choices = Choices(seed, epochs, batch_size, lr, validation_ratio, augment, validate_on_end)
    if validate_on_end and (pretrained or edition < FIRST_BY_KIND or not is_tabular(dataset)):
        raise InputError("--validate-on-end is for a new run on a table. Leave it out.")
    if pretrained:
        require_images(dataset)
        if not isinstance(pretrained, Backbone):
            pretrained = Backbone() if pretrained is True else Backbone(pretrained)
        trainer = pretrained_trainer(dataset, choices, pretrained, deadline)
    elif edition >= FIRST_BY_KIND and not is_series(dataset) and has_masks(dataset):
        trainer = mask_trainer(dataset, choices)
    else:
        trainer = _following_editions(dataset, choices, edition)
    if deadline is not None:
        TimeLimit(trainer, deadline)
    return trainer


def _following_editions(dataset: Dataset, choices: Choices, edition: int) -> Trainer:
    recipe = _recipe(dataset, choices, edition)
    if recipe.since < FIRST_BY_KIND:  # there is no earlier one
        return Trainer(recipe.loader, recipe.layers, **recipe.options)
    kind = TableTrainer if is_tabular(dataset) else RecipeTrainer
    return kind(recipe, lambda earlier: _recipe(dataset, choices, earlier))


def _recipe(dataset: Dataset, choices: Choices, edition: int) -> Recipe:
    if edition < FIRST_BY_KIND:
        return first_edition_recipe(dataset, choices)
    if is_series(dataset):
        return series_recipe(dataset, choices)
    if is_image_shape(channels_last(dataset)[1]):
        return image_recipe(dataset, choices)
    if is_tabular(dataset):
        return table_recipe(dataset, choices, edition)
    return first_edition_recipe(dataset, choices)


def suitable_pipeline(dataset: Dataset) -> Pipeline:
    """What `suitable_trainer` does to the samples of this data set."""
    if is_series(dataset):
        return Pipeline(series_pipeline(dataset, augment=True))
    if has_masks(dataset):
        return mask_pipeline(dataset, augment=True)
    if is_image_shape(channels_last(dataset)[1]):
        return Pipeline(image_pipeline(dataset, augment=True))
    return Pipeline()
