"""CSV, TSV and their kin, gzipped or not.

Python's `csv` reads any of them. If pyarrow is installed, it takes over for a large file, for as
long as the file is regular; so every oddity is dealt with in one place.
"""

import csv
import gzip
import importlib.util
import io
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from mokosh.engine import InputError

from ..images import looks_like_image
from ..options import ReadOptions
from ..tables.cells import MISSING, is_number
from ..tables.sheet import Chunk, Coded, Column, ReadAgain, Row, TextSheet
from .parquet import from_arrow

DELIMITERS = "\t;|,"  # of equals, the first: a file with semicolons has decimal commas too
MOST_LINE = 2**24  # characters, and so for a cell
LEAST_FOR_ARROW = 2**20  # bytes. Importing it takes as long as Python needs for this much.
BLOCK_BYTES, BLOCK_BYTES_A_COLUMN = 2**22, 2**14
_END = "\x1a"  # as DOS ends a file
GZIP = b"\x1f\x8b"


def claims(path: Path, head: bytes | None) -> bool:
    if head is None:
        return False
    if looks_like_image(head):
        return False
    text = head.decode(json.detect_encoding(head), "replace")
    return not re.search(r"[\x00-\x08\x0e-\x19]", text)


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, gunzipped if need be. A failure to read them names the file."""
    try:
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == GZIP else raw  # type: ignore[misc]
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}. Fetch or write it again.") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error


def open_sheet(path: Path, options: ReadOptions, known: Collection[str]) -> TextSheet:
    text = TextFile(path)
    while True:
        try:
            return _Delimited(text, options, known)
        except ReadAgain:
            continue


class TextFile:
    """UTF-8, UTF-16 or UTF-32, as its first bytes show; or else Windows-1252."""

    def __init__(self, path: Path) -> None:
        with opened(path) as file:
            self.path = path
            self.encoding: str = json.detect_encoding(file.read(4))

    def lines(self) -> Iterator[str]:
        with opened(self.path) as file:
            errors = "replace" if self.encoding == "cp1252" else "strict"
            text = io.TextIOWrapper(file, self.encoding, errors, newline="")
            try:
                for line in iter(lambda: text.readline(MOST_LINE), ""):
                    if len(line) == MOST_LINE:
                        raise InputError(
                            f"{self.path} has a line of over {MOST_LINE:,} characters."
                        )
                    yield line
            except UnicodeError as error:
                if self.encoding != "utf-8":
                    raise InputError(
                        f"{self.path} is damaged: {error}. Save it as UTF-8."
                    ) from error
                self.encoding = "cp1252"
                raise ReadAgain from error


class _Delimited(TextSheet):
    def __init__(self, file: TextFile, options: ReadOptions, known: Collection[str]) -> None:
        self._file, self._regular = file, True
        self._delimiter = _delimiter(list(itertools.islice(file.lines(), 50)))
        usual = "." if self._delimiter == "," else None
        super().__init__(str(file.path), self.rows, options.header, options.decimal, known, usual)

    def rows(self) -> Iterator[Row]:
        csv.field_size_limit(max(MOST_LINE, csv.field_size_limit()))
        lines, line = self._file.lines(), 1
        if self._delimiter == " ":
            lines = (text.strip() + "\n" for text in lines)
        # One more line shows whether the file ends inside quotes, which `csv` would let pass.
        reader = csv.reader(
            itertools.chain(lines, [_END]), delimiter=self._delimiter, skipinitialspace=True
        )
        try:
            for row in reader:
                if row and row[-1].endswith(_END):
                    if row != [_END]:
                        raise csv.Error("a quote opens here, and is never closed")
                elif not (line == 1 and row and row[0].startswith("sep=")):
                    yield line, row
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.source}, line {line}: {error}. Fix its quotes.") from error

    def chunks(self, columns: Sequence[Column], *, with_lines: bool) -> Iterator[Chunk]:
        marks = {column.decimal or "." for column in columns if column.kind == "number"}
        suits = self._regular and len(marks) == 1 and self._delimiter != " " and not with_lines
        large = self._file.path.stat().st_size >= LEAST_FOR_ARROW
        if suits and large and importlib.util.find_spec("pyarrow"):
            return self._by_arrow(columns, marks.pop())
        return super().chunks(columns, with_lines=with_lines)

    def _by_arrow(self, columns: Sequence[Column], decimal: str) -> Iterator[Chunk]:
        import pyarrow as arrow
        from pyarrow import csv as arrow_csv

        names, text = (
            [str(at) for at in range(len(columns))],
            arrow.dictionary(arrow.int32(), arrow.string()),
        )
        kinds = [arrow.float64() if column.kind == "number" else text for column in columns]
        reading = arrow_csv.ReadOptions(
            column_names=names,
            skip_rows=self.first_line - 1,
            skip_rows_after_names=int(self.has_header),
            block_size=max(BLOCK_BYTES, min(2**26, BLOCK_BYTES_A_COLUMN * len(columns))),
            encoding=self._file.encoding.replace("utf-8-sig", "utf8"),
        )
        parsing = arrow_csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True)
        converting = arrow_csv.ConvertOptions(
            column_types=dict(zip(names, kinds, strict=True)),
            null_values=[x for word in MISSING for x in (word, word.upper(), word.title())],
            decimal_point=decimal,
        )
        with opened(self._file.path) as file:
            zipped = isinstance(file, gzip.GzipFile)
        try:
            with arrow.input_stream(str(self._file.path), "gzip" if zipped else None) as stream:
                for batch in arrow_csv.open_csv(stream, reading, parsing, converting):
                    chunk = [from_arrow(column) for column in batch.columns]
                    if _needs_python(chunk):
                        raise ValueError
                    yield None, chunk
        except (ValueError, OSError) as error:
            self._regular = False
            raise ReadAgain from error


def _needs_python(chunk: Sequence[object]) -> bool:
    """Whether some rows may be empty, or hold quotes that only Python's reader would take off."""
    first = next(column for column in chunk if isinstance(column, np.ndarray))
    blank = np.isnan(first)
    for column in chunk:
        if isinstance(column, Coded):
            if any(word.lstrip().startswith('"') for word in column.words if word[:1] == " "):
                return True
            if blank.any():
                blank &= np.array([not word.strip() for word in column.words])[column.codes]
        elif isinstance(column, np.ndarray) and blank.any():
            blank &= np.isnan(column)
    return bool(blank.any())


def _delimiter(lines: Sequence[str]) -> str:
    """The one that cuts the most rows into the same number of cells."""
    if lines and (stated := re.fullmatch(r"sep=(.)\s*", lines[0], re.DOTALL)):
        return stated[1]

    def regularity(delimiter: str) -> tuple[float, int]:
        try:
            rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            return 0, 0
        widths = Counter(len(row) for row in rows if "".join(row).strip(DELIMITERS + " \r\n"))
        width, count = max(
            ((w, n) for w, n in widths.items() if w > 1), key=lambda x: x[::-1], default=(0, 0)
        )
        return (count / widths.total() if 2 * count >= widths.total() > 0 else 0), width

    scores = {delimiter: regularity(delimiter) for delimiter in DELIMITERS}
    best = max(DELIMITERS, key=lambda delimiter: scores[delimiter][0])
    if scores[best][0]:
        return best
    words = lines[-1].split() if lines else []
    return " " if sum(map(is_number, words)) > 1 else ","
