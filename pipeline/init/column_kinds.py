"""Guess what one column holds."""

import re
from statistics import mean
from typing import Any

from pipeline.fields.values import is_missing, spelled_class
from pipeline.init.sampling import Columns
from pipeline.sources.rows import FILE, FOLDER

TARGET = re.compile(
    r"label|class|categor|target|intent|sentiment|tag|topic|emotion|polarity|rating|stars|score|quality|decision"
    rf"|^(answer|is_duplicate|{FILE}|{FOLDER})$",
    re.IGNORECASE,
)
WORD_COLUMNS = "words", "tokens"
_AUDIO = re.compile(r".*\.(wav|flac|ogg|opus|mp3|m4a|aiff?|sph)", re.IGNORECASE)
_IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?(id|idx|index|key|uuid|url|date|time|timestamp)|q?id\d|unnamed.*)|.*[a-z]I[Dd]|"
)
_DATE = re.compile(r"\d\d:\d\d:\d\d|\d{4}-\d\d-\d\d")
_NUMBER = re.compile(r"[-+]?(\d*[.,]?\d+([eE][-+]?\d+)?)")


def given(values: list[Any]) -> list[Any]:
    return [value for value in values if not is_missing(value) and value != ""]


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name))


def is_unspaced(values: list[Any]) -> bool:
    """Chinese, Japanese and Thai."""
    text = "".join(map(str, values[:200]))
    return len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", text)) > len(text) / 3


def words_for(name: str, columns: Columns) -> str | None:
    """The column of words that this one has an item for each word of."""

    def count(value: Any) -> int | None:
        return len(value.split()) if isinstance(value, str) else len(value) if isinstance(value, list) else None

    for other in (other for other in WORD_COLUMNS if other in columns and name not in WORD_COLUMNS):
        if all(
            count(a) is not None and count(a) == count(b) for a, b in zip(columns[name], columns[other], strict=True)
        ):
            return other
    return None


def _kind_of_lists(name: str, values: list[Any], columns: Columns) -> str | None:
    items = [item for value in values for item in value]
    if not items or not all(isinstance(item, str | int | float) for item in items):
        return None
    are_integers, is_even = all(type(item) is int for item in items), len(set(map(len, values))) == 1
    if are_integers and (name.endswith("ids") or name in WORD_COLUMNS):
        return "tokens"
    if name in WORD_COLUMNS:
        return "text"
    if words_for(name, columns):
        return "tags"
    if any(isinstance(item, float) for item in items) or (is_even and len(values[0]) > 1 and set(items) <= {0, 1}):
        return "number" if is_even else None
    return "document" if mean(len(str(item)) for item in items) > 25 or is_unspaced(items) else "multilabel"


def kind_of(name: str, columns: Columns) -> str | None:
    """A field type, or None for a column that is of no use."""
    values, is_target = given(columns[name]), bool(TARGET.search(name))
    if not values or (is_identifier(name) and not is_target):
        return None
    if all(isinstance(value, list) for value in values):
        return _kind_of_lists(name, values, columns)
    if not all(isinstance(value, str | int | float) for value in values):
        return None
    texts = list(map(spelled_class, values))
    distinct = len(set(texts))
    if all(map(_AUDIO.fullmatch, texts)):
        return "audio"
    if all(text.lower().endswith(".npy") for text in texts):
        return "array"
    if all(len(text) < 40 and _DATE.search(text) for text in texts):
        return None
    if name == "tags" and words_for(name, columns):
        return "tags"
    if distinct == 1 and len(texts) > 20 and not is_target:
        return None
    few = distinct <= max(2, len(texts) // 4) and distinct <= 2000
    parts = {part.strip() for text in texts for part in text.split(",")}
    if all(re.fullmatch(r"\d+(,\d+)*", text) for text in texts) and len(parts) < distinct / 2:
        return "multilabel"
    if is_target and len(parts) < distinct and not any(map(str.isdecimal, parts)):
        return "multilabel"
    if all(map(_NUMBER.fullmatch, texts)):
        whole = all(re.fullmatch(r"[-+]?\d+(\.0)?" if few and is_target else r"[-+]?\d+", text) for text in texts)
        is_small = whole and all(len(text) < 3 for text in texts) and distinct < len(texts)
        return "number" if not whole else "label" if few or is_target or is_small else None
    numbers = list(filter(_NUMBER.fullmatch, texts))
    if len(numbers) >= 0.8 * len(texts) and sum("." in text for text in set(numbers)) > 2 and not few:
        return "number"  # The build then names the line of each "n/a", where classes would hide it.
    words = mean(len(text.split()) for text in texts)
    if is_target and words < 3 and "source" not in columns and not is_unspaced([t for t in texts if len(t) > 9]):
        return "label"
    is_named = name in ("text", "source", "target", *WORD_COLUMNS)
    if words >= 4 or len(columns) == 1 or is_named or (not few and (words >= 2 or is_unspaced(texts))):
        return None if few and len(texts) > 20 and distinct < 3 and not is_named and len(columns) > 1 else "text"
    return "label" if distinct > 1 and (few or distinct <= len(texts) / 2) else None
