"""A table as a data set."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from mokosh.engine import InputError
from mokosh.engine.graph.array import Host

from ..datasets.dataset import Concatenation, Dataset
from ..normalizers import Normalizer, StandardNormalizer
from ..options import ReadOptions
from . import times, version1
from .applying import advised, names_in, parse_like
from .cells import name_key, number
from .column import (
    Column,
    find_codes,
    has_compact_dates,
    is_code_name,
    is_date_name,
    present,
    respect_declared,
)
from .columns import Features, find, usual_target
from .encoding import Encoder, Encoding, learn
from .sheet import Sheet
from .table import Table, parse
from .targets import Targets, are_sections, is_plain
from .totals import data_rows

OPTIONS = ("target", "task", "categorical", "numeric", "ignore", "date_order", "table_version")
"""Those of `ReadOptions` that count for every table."""

Opener = Callable[[Collection[str]], Sheet]
"""Opens a sheet, given names that its header may hold."""

Reopener = Callable[[int], Dataset]
"""Opens a data set again, by another version of the rules for tables."""


def open_table(
    opener: Opener, options: ReadOptions, like: TableDataset | None = None
) -> TableDataset:
    """`like` is the training table, if this one holds another split."""
    sheet = opener(names_given(options) if like is None else names_in(like.encoding))
    with advised(sheet):
        return _first(sheet, options) if like is None else _further(sheet, options, like)


def names_given(options: ReadOptions) -> set[str]:
    """The names of columns in the options, which a header is then expected to hold."""
    given = [*options.categorical, *options.numeric, *options.ignore, *options.targets]
    return {name_key(str(name)) for name in given}


def read_targets(
    sheet: Sheet,
    places: Sequence[int],
    options: ReadOptions,
    keep: Collection[int],
    like: Targets | None = None,
) -> tuple[Table, Targets]:
    """A table's targets, for inputs that lie elsewhere; and the cells of the columns `keep`.

    `like` has the training table's, if this one holds another split.
    """
    kinds = {at: "skip" for at in range(len(sheet.columns)) if at not in places}
    if like is not None:
        kinds |= dict.fromkeys(places, "text" if like.labels else "number")
    for names, kind in ((options.numeric, "number"), (options.categorical, "text")):
        given = {find(sheet.columns, name, sheet.source) for name in names}
        kinds |= dict.fromkeys(given & {*places}, kind)
    task = options.task if like is None else like.task

    def read() -> tuple[Table, Targets]:
        table = parse(sheet, kinds, keep=keep)
        if not len(table.values):
            raise InputError(f"{table.source} has a header, but no rows.")
        return table, Targets(table, places, np.arange(len(table.values)), task, like)

    with advised(sheet):
        _judge(sheet, kinds, places, options)
        table, targets = read()
        unplain = [at for at in places if at not in kinds and not _prints_as_written(table, at)]
        if targets.task != "classification" or not unplain:
            return table, targets
        kinds |= dict.fromkeys(unplain, "text")
        return read()


def _first(sheet: Sheet, options: ReadOptions) -> TableDataset:
    def places(names: Sequence[str | int]) -> list[int]:
        return [find(sheet.columns, name, sheet.source) for name in names]

    targets = targets_named(sheet, options)
    kinds = dict.fromkeys(places(options.numeric), "number")
    for at in places(options.categorical):
        kinds[at], sheet.columns[at].is_categorical = "text", True
    ignored = ignored_in(sheet, options)
    if not targets:
        others = [at for at in range(len(sheet.columns)) if at not in ignored] or [0]
        targets = [others[usual_target([sheet.columns[at] for at in others])]]
    kinds |= {at: "skip" for at in ignored if at not in targets}
    if options.table_version == 1:
        table = parse(sheet, version1.kinds_of(sheet, kinds))
    else:
        _judge(sheet, kinds, targets, options)
        table = parse(sheet, kinds, finds_totals=True)
    dataset = TableDataset(table, targets, options.task, options.table_version)
    if options.table_version > 1 and dataset.task == "classification":
        unplain = [at for at in targets if at not in kinds and not _prints_as_written(table, at)]
        if unplain:  # labels such as +1 or 10%
            table = parse(sheet, kinds | dict.fromkeys(unplain, "text"), finds_totals=True)
            dataset = TableDataset(table, targets, options.task, options.table_version)
    if options.target is None:
        name = table.columns[targets[0]].name
        dataset.notices = [f'no target was named, so it is "{name}"', *dataset.notices]
    return dataset


def targets_named(sheet: Sheet, options: ReadOptions) -> list[int]:
    """Their places. A name with commas in it stands for several, unless a column has it."""
    target, names = options.target, options.targets
    if isinstance(target, str) and name_key(target) not in {
        name_key(x.name) for x in sheet.columns
    }:
        names = tuple(target.split(","))
    return list(dict.fromkeys(find(sheet.columns, name, sheet.source) for name in names))


def ignored_in(sheet: Sheet, options: ReadOptions) -> set[int]:
    """The name of a nested object stands for all of its fields."""
    places = set()
    for name in options.ignore:
        fields = [at for at, x in enumerate(sheet.columns) if x.name.startswith(f"{name}.")]
        is_column = any(column.name == name for column in sheet.columns)
        places |= (
            {*fields} if fields and not is_column else {find(sheet.columns, name, sheet.source)}
        )
    return places


def _judge(
    sheet: Sheet, kinds: Collection[int], targets: Sequence[int], options: ReadOptions
) -> None:
    """Give the columns that have no given kind the one that their names and first cells show."""
    free = {at: x for at, x in enumerate(sheet.columns) if at not in kinds and not x.is_fixed}
    asked = {at for at, x in free.items() if x.is_declared or _has_telling_name(x)}
    sheet.take_samples({at for at in asked if not free[at].sample})
    for at, column in free.items():
        is_target = at in targets
        if not is_target and has_compact_dates(column):
            column.kind = "date"
        elif column.is_declared and column.kind == "number":
            if not is_target:
                column.take_as_codes("as the file calls it categorical")
        elif is_target and options.task == "regression":
            if column.is_declared:
                respect_declared(column, codes=False)
        elif column.is_declared:
            respect_declared(column)
        elif column.kind == "number" and is_target and are_sections(column):
            column.take_as_codes("since it tells 1.1 from 1.10")
        elif column.kind == "number":
            find_codes(column, is_target=is_target)
        if column.kind == "date" and options.date_order:
            column.form = options.date_order


def _has_telling_name(column: Column) -> bool:
    return column.kind == "number" and (is_code_name(column.name) or is_date_name(column.name))


def _prints_as_written(table: Table, at: int) -> bool:
    column = table.columns[at]
    if column.kind == "number":
        words = present({*column.sample})
        if table.summary.whole[at]:
            return all(map(is_plain, words))
        return all(repr(number(word, ".")) == word for word in words)
    return column.kind == "text"


def _further(sheet: Sheet, options: ReadOptions, like: TableDataset) -> TableDataset:
    kinds = {}
    for at in like.targets.places:
        column = like.table.columns[at]
        place = find(sheet.columns, column.name if like.table.has_header else at, sheet.source)
        own, kinds[place] = sheet.columns[place], column.kind
        own.decimal, own.unit = own.decimal or column.decimal, column.unit or own.unit
        own.form, own.is_categorical = own.form or column.form, column.is_categorical
    prose = like.prose_names()
    texts = {
        at: "text" for at, column in enumerate(sheet.columns) if name_key(column.name) in prose
    }
    if not sheet.has_header and len(sheet.columns) == len(like.table.columns):
        texts = dict.fromkeys(prose.values(), "text")
    table = parse_like(
        sheet,
        like.encoding,
        texts | kinds,
        date_order=options.date_order,
        finds_totals=like.version > 1,
    )
    return TableDataset(table, list(kinds), like.task, like.version, like)


class TableDataset(Dataset):
    """Its "x" is a row's features, as `encoding` makes them into a vector; "y" is its target."""

    thread_safe = vectorized = True
    reopen: Reopener | None = None

    def __init__(
        self,
        table: Table,
        targets: Sequence[int],
        task: str | None,
        version: int,
        like: TableDataset | None = None,
    ) -> None:
        self.table, self.version = table, version
        if not len(table.values):
            raise InputError(f"{table.source} has a header, but no rows.")
        rows, notices = data_rows(table) if version > 1 else (np.arange(len(table.values)), [])
        self.targets: Targets = Targets(
            table, targets, rows, task, like.targets if like else None, version
        )
        self.task, self._rows, self._y = self.targets.task, self.targets.rows, self.targets.y
        self._features: Features = (
            like._features if like else Features(table, self._rows, targets, version)
        )
        notices += [remark for at in targets if (remark := table.columns[at].remark)]
        self.notices = [*table.notices, *notices, *self.targets.notices]
        if like is None:
            self.notices += self._features.notices
        self._in_detail = not self._features.places  # free text is all that it has
        if not self._features.places and not self._features.prose:
            raise InputError(
                f'{table.source} has no column to learn "{table.columns[targets[0]].name}" from'
                + "".join(f"; {notice}" for notice in self._features.notices)
                + "."
            )
        self._train, self._given = self._rows, like and like.encoding

    @functools.cached_property
    def encoding(self) -> Encoding:
        return self._given or learn(
            self.table,
            self._features,
            self.targets.places,
            self._train,
            self.version,
            in_detail=self._in_detail,
        )

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.encoding, self.table)

    @property
    def reading(self) -> Encoding:  # type: ignore[override]
        return self.encoding

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {key: values[0] for key, values in self.read_batch(np.array([index])).items()}

    def origin_of(self, index: int) -> str:
        return f"{self.table.source}, data row {self._rows[index] + 1}"

    def cells_of(self, index: int) -> Host:
        """A sample's whole row as the table holds it, (columns,)."""
        row: Host = self.table.values[self._rows[[index]]][0]
        return row

    def as_stored(self, index: int) -> dict[str, Any]:
        sample = self[index]
        if self._features.are_pixels:
            side = math.isqrt(sample["x"].size)
            return sample | (
                {"x": sample["x"].reshape(side, side)} if side**2 == sample["x"].size else {}
            )
        row, cells = self.cells_of(index), dict[str, Any]()
        for at in self._encoder.places:
            column, value = self.table.columns[at], float(row[at])
            if column.kind == "text":
                cells[column.name] = column.words[int(value)] if value >= 0 else ""
            elif value != value:
                cells[column.name] = ""
            elif column.kind == "number":
                cells[column.name] = value
            else:
                cells[column.name] = times.shown(value, column.kind)
        return sample | {"x": cells}

    def keys(self) -> list[str]:
        return ["x", "y"]

    def read_batch(self, indices: Host) -> dict[str, Host]:
        x = self._encoder(self._rows[indices])
        as_bytes = self._features.are_pixels and self._given is None and not self._in_detail
        return {"x": x.astype(np.uint8) if as_bytes else x, "y": self._y[indices]}

    def target_column(self) -> Host:
        return self._y

    def shares_target(self, opener: Opener) -> bool:
        """Whether another table has this one's target columns."""
        sheet, columns = opener(()), self.table.columns
        if not self.table.has_header:
            return len(sheet.columns) == len(columns)
        names = {name_key(column.name) for column in sheet.columns}
        return all(name_key(columns[at].name) in names for at in self.targets.places)

    def encoded(self, train: Host | None = None, given: Encoding | None = None) -> TableDataset:
        other = copy.copy(self)
        for name in ("encoding", "_encoder"):
            vars(other).pop(name, None)
        other._train, other._given = self._rows if train is None else self._rows[train], given
        return other

    def fitted_to(self, train: Host) -> TableDataset:
        return self.encoded(train)

    def in_detail(self) -> TableDataset:
        if self.version == 1 or (self._features.are_pixels and not self._features.prose):
            return self
        other = self.encoded()
        other._train, other._in_detail = self._train, True
        return other

    def prose_names(self) -> dict[str, int]:
        """The places of its columns of free text, by their names' keys."""
        return {name_key(self.table.columns[at].name): at for at in self._features.prose}

    def in_table_version(self, version: int) -> Dataset:
        return self.reopen(version) if self.reopen and version < self.version else self

    def default_normalizer(self) -> Normalizer:
        if self._features.are_pixels:
            return StandardNormalizer(per="all")
        return _SparingFlags(self._encoder.is_flag)

    def followed_by(
        self, others: Sequence[Dataset], splits: Sequence[str] | None = None
    ) -> Dataset:
        tables = [other for other in others if isinstance(other, TableDataset)]
        if len(tables) < len(others):
            return super().followed_by(others, splits)
        return Tables(self, tables, splits)


class _SparingFlags(StandardNormalizer):
    """Standardises numbers alone: a rare category's 1 must not be blown up."""

    def __init__(self, is_flag: Sequence[bool]) -> None:
        super().__init__()
        self._is_flag = is_flag

    def learn(self, data: Host, rows: Host) -> None:
        super().learn(data, rows)
        if self.offset.shape == (len(self._is_flag),):
            self.offset = np.where(self._is_flag, 0, self.offset)
            self.scale = np.where(self._is_flag, 1, self.scale)


class Tables(Concatenation):
    """Several tables, all encoded as the first is."""

    reopen: Reopener | None = None

    def __init__(
        self, first: TableDataset, others: Sequence[TableDataset], splits: Sequence[str] | None
    ) -> None:
        self._first, self._others = first, others
        super().__init__([x.encoded(given=first.encoding) for x in (first, *others)], splits)

    def fitted_to(self, train: Host) -> Dataset:
        own = train[train < len(self._first)]
        return Tables(self._first.fitted_to(own), self._others, self._names) if len(own) else self

    def in_detail(self) -> Dataset:
        return Tables(self._first.in_detail(), self._others, self._names)

    def default_normalizer(self) -> Normalizer:
        return self._first.default_normalizer()

    def in_table_version(self, version: int) -> Dataset:
        if self.reopen is not None and version < self._first.version:
            return self.reopen(version)
        first, *others = (x.in_table_version(version) for x in (self._first, *self._others))
        return self if first is self._first else first.followed_by(others, self._names)
