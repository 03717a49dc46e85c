"""A data set of images, sounds or videos, whatever lists them. They are decoded, and cached."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mokosh.engine import InputError
from mokosh.engine.graph.array import Host
from mokosh.engine.host import usable_cores

from ..datasets.dataset import Dataset
from ..datasets.samples import checked_count
from ..images.decoding import read_mask
from ..images.image_decoder import ImageDecoder
from ..normalizers import Normalizer, StandardNormalizer
from ..options import ReadOptions
from ..workers import ahead
from .decoder import Decoder
from .kinds import KINDS
from .sample_cache import SampleCache
from .sound import SoundDecoder
from .sources import BadFile, Source, stamp_of


class MediaSet(Dataset):
    """Files of one kind, all decoded to one shape.

    Args:
        origin: The folder or file that lists them, which names the cache.
        y: A label or target for each, if there are any.
        masks: Or else, the source of each image's mask.

    Attributes:
        unused_options: Those of `ReadOptions` that are for other kinds of file.
    """

    decodes = True
    reopen: Callable[[int], Dataset] | None = None  # by another version of the rules

    def __init__(
        self,
        origin: Path,
        sources: Sequence[Source],
        options: ReadOptions,
        kind: type[Decoder] = ImageDecoder,
        *,
        y: Host | None = None,
        masks: Sequence[Source] | None = None,
        splits: Mapping[str, Host] | None = None,
    ) -> None:
        self._origin, self.sources, self._options = origin, sources, options
        self._y, self._masks = y, masks
        self._kept: Host = np.arange(checked_count(len(sources), str(origin)))
        self._splits = dict(splits or {"train": self._kept})
        decoder, notices = kind.fitted(sources, options)
        self.notices: list[str] = notices
        self.unused_options = {x for other in KINDS for x in other.options} - {*kind.options}
        self._use(decoder)
        if options.skip_bad:
            self._leave_out_damaged()

    def _use(self, decoder: Decoder) -> None:
        self.decoder, self.reading = decoder, decoder.reading
        self.thread_safe = decoder.suits_threads
        self._cache: SampleCache | None = None

    def _leave_out_damaged(self) -> None:
        def faults(start: int) -> list[tuple[int, str]]:
            found = []
            for at in range(start, min(start + 64, len(self.sources))):
                try:
                    self._sample(at)
                except BadFile as error:
                    found.append((at, str(error)))
            return found

        self._open_cache()
        starts, noun = range(0, len(self.sources), 64), self.decoder.noun
        bad = dict(x for some in ahead(faults, starts, usable_cores()) for x in some)
        self._kept = np.setdiff1d(self._kept, list(bad))
        if not len(self._kept):
            raise InputError(f"every {noun} is damaged: {bad[0]}")
        if bad:
            self.notices.append(
                f"{len(bad):,} damaged {noun if len(bad) == 1 else f'{noun}s'} skipped: "
                + " ".join([*bad.values()][:5])
            )

    def _open_cache(self) -> None:
        decoder = self.decoder
        if self._cache is None and self._options.cache and decoder.is_slow:
            identity = os.path.abspath(self._origin), decoder.version
            self._cache = SampleCache(
                identity, len(self.sources), decoder.shape, dtype=decoder.dtype
            )

    def __len__(self) -> int:
        return len(self._kept)

    def origin_of(self, index: int) -> str:
        return str(self.sources[int(self._kept[index])])

    def __getitem__(self, index: int) -> dict[str, Any]:
        self._open_cache()
        try:
            return self._sample(int(self._kept[index]))
        except BadFile as error:
            listed = f" It is listed in {self._origin}." if self._origin.is_file() else ""
            raise BadFile(f"{error}{listed} Replace or remove it, or pass --skip-bad.") from error

    def _sample(self, at: int) -> dict[str, Any]:
        source = self.sources[at]

        def decode() -> Host:
            return self.decoder.decode(source)

        x = self._cache.get(at, lambda: stamp_of(source), decode) if self._cache else decode()
        if self._masks is not None:
            return {"x": x, "y": read_mask(self._masks[at], (x.shape[0], x.shape[1]))}
        return {"x": x} if self._y is None else {"x": x, "y": self._y[at]}

    def keys(self) -> list[str]:
        return ["x"] if self._y is None and self._masks is None else ["x", "y"]

    def splits(self) -> Mapping[str, ArrayLike]:
        return {split: np.flatnonzero(np.isin(self._kept, x)) for split, x in self._splits.items()}

    def target_column(self) -> Host:
        return super().target_column() if self._y is None else self._y[self._kept]

    def default_normalizer(self) -> Normalizer | None:
        """A moment that is silent in nearly every sound must not be blown up."""
        return StandardNormalizer(per="all") if isinstance(self.decoder, SoundDecoder) else None

    def in_table_version(self, version: int) -> Dataset:
        return (
            self.reopen(version) if self.reopen and version < self._options.table_version else self
        )

    def decoded_at(self, size: tuple[int, int]) -> Dataset:
        decoder = self.decoder.at_size(size)
        return self if decoder.shape == self.decoder.shape else self._with(decoder)

    def cropped_to(self, side: int) -> Dataset:
        """Masks are stretched to their images' size, so images that have one are not cropped."""
        return self if self._masks is not None else self._with(self.decoder.cropping_to(side))

    def _with(self, decoder: Decoder) -> Dataset:
        other = copy.copy(self)
        other._use(decoder)
        return other
