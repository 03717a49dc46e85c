"""What a cell's text means."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime

# Among numbers, and in a column of features. As a label, each of these is a class like any other.
MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-", "--", "."])

_DRESSING = str.maketrans({"\u2212": "-"} | dict.fromkeys("$€£¥"))
_SPACED = re.compile("(?<=\\d)[ \u00a0\u202f'\u2019](?=\\d{3}\\b)")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Ambiguous(ValueError):
    """A number such as 1,234, in a file that does not show which mark is its decimal one."""


def name_key(name: str) -> str:
    """Names that differ only in case, padding or what parts their words are the same name."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold() or name


def number(word: str, decimal: str | None) -> float | None:
    """A cell's value: NaN if it is missing, and None if it is no number."""
    if word.lower() in MISSING:
        return math.nan
    if "_" in word or len(word) > 100:
        return None
    if decimal != "," and (plain := _float(word)) is not None:
        return plain
    text, factor = _SPACED.sub("", word.translate(_DRESSING).strip()), 1.0
    if text.startswith("(") and text.endswith(")"):  # an accountant's minus
        text, factor = text[1:-1].strip(), -1.0
    if text.endswith("%"):
        text, factor = text[:-1].strip(), factor * 100
    marks = [mark for mark in text if mark in ".,"]
    if len(set(marks)) == 2:
        whole, _, fraction = text.rpartition(marks[-1])
        if marks[0] == marks[-1] or not _GROUPED[marks[0]].fullmatch(whole):
            return None
        text = f"{whole.replace(marks[0], '')}.{fraction}"
    elif marks and _GROUPED[marks[0]].fullmatch(text):
        if marks == [","] and decimal is None:
            raise Ambiguous
        text = text.replace(marks[0], "." if marks == [decimal or "."] else "")
    value = _float(text.replace(",", "."))
    return None if value is None else value / factor


def _float(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def is_number(word: str) -> bool:
    """By either convention, and not merely missing."""
    value = number(word, ".")
    return value is not None and value == value


def days(word: str) -> float | None:
    """An ISO date, or date and time, as days since 1970. NaN if it is missing; else None."""
    if word.lower() in MISSING:
        return math.nan
    try:
        moment = datetime.fromisoformat(word.replace("/", "-")) if _DATE.match(word) else None
    except ValueError:
        return None
    if moment is None:
        return None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds() / 86400


def decimal_mark(words: Iterable[str]) -> str | None:
    """The decimal mark that some numbers show beyond doubt, if they agree."""
    seen = set()
    for word in words:
        marks = [mark for mark in word if mark in ".,"]
        if len(marks) == 1 and marks[0] not in seen and is_number(word):
            seen.update(marks * (number(word, ".") == number(word, ",")))
        elif len(marks) > 1 and is_number(word):
            seen.add(marks[-1] if len(set(marks)) == 2 else ",."[marks[0] == ","])
    return seen.pop() if len(seen) == 1 else None
