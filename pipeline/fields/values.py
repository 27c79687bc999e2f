"""A column's raw values as strings, or lists of strings."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.errors import quoted
from pipeline.fields.base import Encoded, Field
from pipeline.ragged import offsets_of
from pipeline.sources.rows import Column, as_list

Lists = tuple[pa.Array, np.ndarray]  # strings, and the offsets that group them by row
SURROGATE = "holds half of a surrogate pair, such as \\ud83d, left by an emoji cut in two.\nRemove that escape."
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[-+.\d][-+.\deE]*+""")
_WITHOUT_COMMAS = re.compile(rf"\[(?:\s*+(?:{_ITEM.pattern}))++\s*+\]")


class BadValue(Exception):
    """Finishes the sentence "column 'x' ..."."""


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def note_missing(encoded: Encoded, row: int, column: str, optional: bool) -> None:
    if optional:
        encoded.missing.add(int(row))
    else:
        encoded.reject(row, f"column {column!r} has no value.\nFill it in, or set optional: true on the field.")


def each_value(
    column: Column, name: str, encoded: Encoded, optional: bool, convert: Callable[[Any], Any], filler: Any
) -> list[Any]:
    """Convert in Python, for the values that Arrow cannot take as they are. A missing or bad one becomes `filler`."""
    results = []
    for row, value in enumerate(as_list(column)):
        value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value  # from a hook
        try:
            result = None if is_missing(value) else convert(value)
        except BadValue as problem:
            encoded.reject(row, f"column {name!r} {problem}")
            result = filler
        if result is None:
            note_missing(encoded, row, name, optional)
        results.append(filler if result is None else result)
    return results


def scalar_text(value: Any) -> str:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadValue(SURROGATE) from None
        return value
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    raise BadValue(f"should hold text, but holds {quoted(value)}.\nPoint `column` at a string; dotted paths work.")


def spelled_class(value: str | float) -> str:
    """1, 1.0 and "1" are one class, and so are true and "true"."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def class_name(value: Any) -> str:
    return scalar_text(spelled_class(value) if isinstance(value, int | float) else value)


def words_or_text(value: Any) -> str:
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        raise BadValue(f"should hold text, but holds {quoted(value)}.\nFor token ids, use type: tokens.")
    return " ".join(map(scalar_text, value)) if isinstance(value, list) else scalar_text(value)


def _casts_to_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind))


def _as_arrow(column: Column, kind: pa.DataType) -> pa.Array | None:
    """The column as strings or lists of strings, if that is all it holds."""
    nested = pa.types.is_large_list(kind)
    if isinstance(column, list):
        if not set(map(type, column)) <= {list if nested else str}:
            return None
        try:
            column = pa.array(column, kind)
        except (pa.ArrowException, UnicodeError, TypeError, OverflowError):
            return None
    inner = column.flatten() if nested and hasattr(column, "value_lengths") else column
    if (inner is not column) != nested or not _casts_to_text(inner.type) or column.null_count or inner.null_count:
        return None
    return column if column.type == kind else column.cast(kind)


def strings(
    column: Column, name: str, encoded: Encoded, optional: bool, convert: Callable[[Any], str] = words_or_text
) -> pa.Array:
    """Empty where a row is missing or bad."""
    array = _as_arrow(column, pa.large_string())
    if array is None:
        array = pa.array(each_value(column, name, encoded, optional, convert, ""), pa.large_string())
    return array


def string_lists(
    column: Column,
    name: str,
    encoded: Encoded,
    optional: bool,
    split: Callable[[str], list[str]],
    convert: Callable[[Any], str] = scalar_text,
    is_text: bool = True,
) -> Lists:
    """A list is taken as it is, a string that spells a list is parsed, and any other string is `split`.

    Text such as `[ 12 ]` is no list, as Python and JSON spell a list of strings with a quote right after the bracket.
    """

    def items(value: Any) -> list[str] | None:
        if optional and isinstance(value, str) and not value:  # A table has no other way to say null.
            return None
        if isinstance(value, str) and (not is_text or value.startswith(("['", '["', "[]", "[["))):
            value = spelled_list(value)
        return list(map(convert, value)) if isinstance(value, list) else split(convert(value))

    kind = pa.large_list(pa.large_string())
    array = _as_arrow(column, kind)
    if array is None:
        array = pa.array(each_value(column, name, encoded, optional, items, []), kind)
    return array.flatten(), offsets_of(array.value_lengths().to_numpy())


def spelled_list(text: str) -> Any:
    """Tables hold lists as JSON, or as Python or NumPy print them. Any other text comes back as it is."""
    if text.startswith("[") and text.endswith("]"):
        import ast

        # Python would join NumPy's ['a' 'b'] into one string.
        spelled = f"[{','.join(_ITEM.findall(text))}]" if _WITHOUT_COMMAS.fullmatch(text) else text
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(spelled)
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
            if isinstance(value, list):
                return value
    return text


def usual_tail(field: Field, shapes: Sequence[tuple[int, ...]], encoded: Encoded) -> tuple[int, ...] | None:
    """The shape that most rows have. The others are bad."""
    given = {row: shape for row, shape in enumerate(shapes) if row not in encoded.bad and row not in encoded.missing}
    if not given:
        return None
    name, usual = field.name, Counter(given.values()).most_common(1)[0][0] if field.shape is None else field.shape
    for row, shape in given.items():
        if shape != usual:
            encoded.reject(
                row, f"{name} has the shape {list(shape)}, but other rows have {list(usual)}.\nMake them equal."
            )
    return usual
