"""The loader itself: which records, in which order."""

import itertools
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from mokosh.engine import InputError
from mokosh.engine.array import Host
from mokosh.engine.config_files import read_file
from mokosh.engine.errors import suggest
from mokosh.engine.host import usable_cores
from mokosh.engine.integers import ceil_div
from mokosh.engine.random import generator, random_key

from ..formats.manifest import read_manifest
from ..workers import MOST_WORKERS, ahead
from .augment import Augmentation
from .providers import PROVIDERS, Provider
from .settings import REQUIRED, Settings

ITERATION_MODES = ("ONCE", "INFINITE", "COUNT")

Batch = tuple[tuple[str, Host], ...]


class AeonLoader:
    """Batches from a manifest, as aeon's DataLoader gives them: pairs of a name and an array.

    Every batch is full: the last of a pass is filled up from the next.

    Args:
        config: aeon's configuration: a dict, JSON text, or the path of a JSON file.

    Attributes:
        ndata: How many records this loader has.
        axes_info: For each array, its name and a sample's axes, as pairs of a name and a length.
    """

    def __init__(self, config: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        self.config = _parsed(config)
        settings = Settings(self.config, "the configuration")
        path = Path(settings.get("manifest_filename", REQUIRED, str | os.PathLike))
        self.batch_size, etl = (
            settings.whole("batch_size"),
            settings.get("etl", REQUIRED, list | tuple),
        )
        self._seed = settings.whole("random_seed", 0, least=0) or secrets.randbits(32)
        self._shuffles, self._batch_major = (
            settings.flag("shuffle_enable"),
            settings.flag("batch_major", True),
        )
        self._workers = settings.whole("decode_thread_count", 0, 0, MOST_WORKERS) or usable_cores()
        self._mode = settings.get("iteration_mode", "ONCE", str).upper()
        if self._mode not in ITERATION_MODES:
            raise InputError(
                f'the iteration_mode "{self._mode}" is unsupported. '
                + suggest(self._mode, ITERATION_MODES)
            )
        self._count = settings.whole(
            "iteration_mode_count", REQUIRED if self._mode == "COUNT" else 0, 0
        )
        entries = [Settings(entry, f"etl[{at}]") for at, entry in enumerate(etl)]
        for kind in (str(x.get("type")) for x in entries if str(x.get("type")) not in PROVIDERS):
            raise InputError(
                f'the etl type "{kind}" is unsupported. Choose from: {", ".join(PROVIDERS)}.'
            )

        manifest = read_manifest(
            path, settings.get("manifest_root", "", str | os.PathLike) or path.parent
        )
        if len(entries) != len(manifest.types):
            raise InputError(
                f'"etl" has {len(entries)} entries, but {path} has {len(manifest.types)} columns.'
            )
        self._records = self._chosen(settings, len(manifest.records))
        self.ndata, augmentation = len(self._records), _augmentation(settings)
        self._providers: list[Provider] = [
            PROVIDERS[entry.get("type")](entry, manifest, at, augmentation)
            for at, entry in enumerate(entries)
        ]
        cache = settings.get("cache_directory", "", str | os.PathLike)
        settings.finish("block_size", "pinned", "single_thread")
        for provider in self._providers:
            provider.connect(self._providers, Path(cache) if cache else None)
        self.axes_info = tuple((provider.name, provider.axes) for provider in self._providers)
        self._passes = itertools.count()
        self._batches: Iterator[Batch] | None = None

    def _chosen(self, settings: Settings, count: int) -> Host:
        """The subset and the nodes' shares depend on no seed, so that all nodes agree on them."""
        fraction = settings.get("subset_fraction", 1.0, int | float)
        nodes = max(1, settings.whole("node_count", 0, least=0))
        node = settings.whole("node_id", 0, least=0, most=nodes - 1)
        if not 0 < fraction <= 1:
            raise InputError(f'"subset_fraction" must be in (0, 1], not {fraction}.')
        subset = generator("aeon subset").permutation(count)[: max(1, int(count * fraction))]
        records = np.sort(subset)[node::nodes]
        if not len(records):
            raise InputError(
                f"node {node} gets none of the {len(subset)} records. Lower node_count."
            )
        shuffled = settings.flag("shuffle_manifest")
        return generator(self._seed, "manifest").permutation(records) if shuffled else records

    def __len__(self) -> int:
        """The batches until it stops; or, if it never does, those of one pass."""
        return self._count if self._mode == "COUNT" else ceil_div(self.ndata, self.batch_size)

    def reset(self) -> None:
        """Start again, with a new order and new augmentations."""
        self._batches = None

    def __iter__(self) -> Self:
        self.reset()
        return self

    def __next__(self) -> Batch:
        if self._batches is None:
            draws = self._draws(next(self._passes))
            rounds = itertools.count() if self._mode == "INFINITE" else range(len(self))
            chunks = (list(itertools.islice(draws, self.batch_size)) for _ in rounds)
            self._batches = ahead(self._batch, chunks, self._workers)
        return next(self._batches)

    def _draws(self, start: int) -> Iterator[tuple[int, int]]:
        """Records without end, each with its random key."""
        for lap in itertools.count():
            order, salt = self._records, random_key(self._seed, start, lap)
            order = (
                generator(self._seed, "shuffle", start, lap).permutation(order)
                if self._shuffles
                else order
            )
            yield from ((record, record + salt) for record in order.tolist())

    def _batch(self, draws: list[tuple[int, int]]) -> Batch:
        axis = 0 if self._batch_major else -1
        return tuple(
            (
                x.name,
                np.stack([x.provide(*draw) for draw in draws], axis).astype(x.dtype, order="C"),
            )
            for x in self._providers
        )


def _parsed(config: Mapping[str, Any] | str | os.PathLike[str]) -> Any:
    if isinstance(config, str) and config.lstrip().startswith("{"):
        try:
            return json.loads(config)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the configuration is no JSON: {error}.") from error
    return read_file(Path(config)) if isinstance(config, str | os.PathLike) else config


def _augmentation(settings: Settings) -> Augmentation:
    given = settings.get("augmentation", None) or settings.get("augment", None) or []
    listed = given if isinstance(given, list | tuple) else [given]
    if len(listed) > 1:
        raise InputError('"augmentation" can have one entry, of the type "image".')
    return Augmentation(Settings(listed[0], '"augmentation"') if listed else None)
