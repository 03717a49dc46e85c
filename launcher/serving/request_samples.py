"""From what a request's body holds to a model's samples."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mokosh.engine import InputError
from mokosh.loaders.datasets.series import series_like
from mokosh.loaders.media.kinds import decoder_for, kind_by_content
from mokosh.loaders.media.sources import Inline
from mokosh.loaders.tables.applying import Findings
from mokosh.loaders.tables.records import encode_records
from mokosh.units import Model
from mokosh.units.models.conforming import Samples, count_of, sliced

from .bodies import Body, require_few
from .refusal import Refusal

MISFITS = (InputError, ValueError, TypeError, LookupError, OverflowError, RecursionError)
PARSED_BYTES = 12  # about what a byte of JSON takes as Python's lists and numbers


class RequestSamples:
    """One request's samples, for a model or for each member of an ensemble.

    Decoding images, encoding rows and a pipeline can each make a sample far larger than it came.
    Those are left until a part is asked for, and so come after the check of the count.

    Attributes:
        count: How many there are.
    """

    def __init__(self, members: Sequence[Model], body: Body) -> None:
        self._members, self._description = members, members[0].description
        reading = self._description.reading
        self._is_table = reading is not None and reading["format"] == "table"
        self._findings, self._examined = Findings() if self._is_table else None, 0
        self._body_bytes, self._notices = body.nbytes, list[str]()
        self._whole: list[Samples] | None = None
        try:
            self._given = self._checked(body)
            if self._may_grow():
                self.count = len(self._given)
            else:
                self._whole, self._given = self._conformed(self._given, 0), None
                self.count = count_of(self._whole[0])
        except MISFITS as error:
            raise self._refusal(error) from None
        require_few(self.count)

    @property
    def nbytes(self) -> int:
        """About how much memory they hold."""
        if self._whole is None:
            return PARSED_BYTES * self._body_bytes
        return sum(values.nbytes for values in self._whole[0].values())

    @property
    def warnings(self) -> list[str]:
        """What the model cannot use in a table's rows, of those that `part` has given."""
        return self._notices if self._findings is None else self._findings.sentences()

    def part(self, first: int, size: int) -> list[Samples]:
        """For each member, up to `size` samples: checked, and through its pipeline."""
        rows = slice(first, first + size)
        if self._whole is not None:
            is_all = first == 0 and size >= self.count
            return self._whole if is_all else [sliced(samples, rows) for samples in self._whole]
        try:
            return self._conformed(self._given[rows], first)
        except MISFITS as error:
            raise self._refusal(error) from None

    def _checked(self, body: Body) -> Any:
        given, keys = body.samples, list(self._description.shapes)
        if isinstance(given, list) and not given:
            raise InputError("there are no samples.")
        first = given[0] if isinstance(given, list) else None
        if isinstance(first, list | dict | Inline):  # and not the numbers of one bare sample
            require_few(len(given))
        if isinstance(first, Inline):
            if self._is_table and kind_by_content(first.data[:64]) is None:
                raise InputError(
                    'this model takes rows as JSON: {"input": [{"COLUMN": value, ...}]}. '
                    "For a table in a file, use mokosh predict."
                )
            return given
        if len(keys) > 1:
            return self._by_key(body, keys)
        if (self._description.reading or {}).get("format") == "series" and self._are_series(given):
            series, self._notices = series_like(given, self._description.reading or {})
            return series
        if self._is_table:
            return given if isinstance(given, list) else np.atleast_2d(given)
        if isinstance(first, dict):
            shape = self._description.input_shape
            raise InputError(f"this model has no columns. It takes lists of shape {shape}.")
        return _as_numbers(given) if body.texts and not self._is_label(keys[0]) else given

    def _are_series(self, given: Any) -> bool:
        """Whether they are lists of steps, and neither flat rows nor the steps of one series."""
        if not isinstance(given, list) or not isinstance(given[0], list) or not given[0]:
            return False
        is_one_channel = (self._description.reading or {})["channels"] == 1
        return isinstance(given[0][0], list) or (is_one_channel and len(given[0]) > 1)

    def _by_key(self, body: Body, keys: Sequence[str]) -> list[dict[str, Any]]:
        given = body.samples
        if not isinstance(given, list) or not all(
            isinstance(x, dict) and x.keys() >= {*keys} for x in given
        ):
            raise InputError(f"each sample must have the keys {', '.join(keys)}.")
        if body.texts == sum(map(len, given)):  # the keys are all the text that there is
            return given
        return [
            {key: x[key] if self._is_label(key) else _as_numbers(x[key]) for key in keys}
            for x in given
        ]

    def _is_label(self, key: str) -> bool:
        return key == "y" and self._description.labels is not None

    def _may_grow(self) -> bool:
        if self._is_table or isinstance(self._given[0], Inline):
            return True
        return self._members[0].conformer.has_pipeline and not self._is_one_bare_sample()

    def _is_one_bare_sample(self) -> bool:
        """Whether they are its rows, which a pipeline that leaves shapes alone lets through."""
        given, size = self._given, math.prod(self._description.input_shape)
        if len(given) == 1 or size % len(given) or np.size(given[0]) * len(given) != size:
            return False
        try:
            self._conformed(given[:1], 0)
        except MISFITS:
            return True
        return False

    def _conformed(self, given: Any, first: int) -> list[Samples]:
        members, keys = self._members, list(self._description.shapes)
        if isinstance(given[0], Inline):
            return self._decoded(given, first)
        if len(keys) > 1:
            given = {key: [sample[key] for sample in given] for key in keys}
        elif self._is_table:  # each member has its own categories, and its own fills for gaps
            rows = given.tolist() if isinstance(given, np.ndarray) else given
            findings = self._findings if first >= self._examined else None
            self._examined = max(self._examined, first + len(rows))
            tables = (
                encode_records(x.description.reading or {}, rows, first, None if at else findings)
                for at, x in enumerate(members)
            )
            return [
                member.conformer.samples(x, first, encoded=True)
                for member, x in zip(members, tables, strict=True)
            ]
        elif not members[0].conformer.has_pipeline and not self._is_label(keys[0]):
            dtype = self._description.dtype
            if isinstance(given, list) and self._description.dtypes[keys[0]] == dtype:
                # Naming the type is quicker. A misfit is read again, to be quoted as it came.
                with suppress(*MISFITS):
                    array = np.asarray(given, dtype)
                    return [member.conformer.samples(array, first) for member in members]
            given = np.asarray(given)  # once, for all the members
        return [member.conformer.samples(given, first) for member in members]

    def _decoded(self, files: Sequence[Inline], first: int) -> list[Samples]:
        """One at a time, since a sound is far larger before its pipeline than after."""
        reading, shape = self._description.reading, self._description.input_shape
        decoder = decoder_for(reading, shape, files[0], kind_by_content(files[0].data[:64]))
        if first == 0:
            self._notices = decoder.notices_for(self._given)
        rows = []
        for at, file in enumerate(files, first):
            x = decoder.decode(file)[None]
            rows.append([member.conformer.samples(x, at)["x"] for member in self._members])
        return [{"x": np.concatenate(own)} for own in zip(*rows, strict=True)]

    def _refusal(self, error: Exception) -> Refusal:
        if isinstance(error, InputError):
            return Refusal(422, str(error))
        shape = self._description.input_shape
        return Refusal(422, f"the samples must be numbers of shape {shape}: {error}")


def _as_numbers(x: Any) -> Any:
    """Text among numbers is read now: numpy would give each number the longest text's room."""
    if isinstance(x, list):
        return [_as_numbers(item) for item in x]
    return float(x) if isinstance(x, str) else x
