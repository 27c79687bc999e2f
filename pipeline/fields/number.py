"""`number`: a scalar or a vector a row."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal

import numpy as np

from pipeline.config.settings import doc
from pipeline.errors import InputError, quoted
from pipeline.fields.base import Encoded, Field
from pipeline.fields.values import BadValue, each_value, spelled_list, usual_tail
from pipeline.ragged import Ragged
from pipeline.sources.rows import Rows, as_list
from pipeline.storage.layout import ArraySpec, Layout

_SPELLINGS = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{groups} '\u00a0\u202f]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d{{1,4}})?", re.A
    )
    for mark, groups in ((".", ","), (",", "."))
}
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")


def _read(text: str, mark: str) -> Decimal | None:
    text = text.strip().replace("\u2212", "-")
    if not _SPELLINGS[mark].fullmatch(text) or not re.match(r"[^eE]*\d", text):
        return None
    return Decimal(re.sub(rf"[^-+eE\d{mark}]", "", text).replace(",", "."))


def _mark_of(text: str) -> str | None:
    """The decimal mark that a value shows by itself. None for `1,234`."""
    return "." if "," not in text or _read(text, ",") is None else "," if _read(text, ".") is None else None


class Number(Field):
    """`f` [B], or [B,D] for a list."""

    class Settings(Field.Settings, frozen=True, kw_only=True):
        dtype: Annotated[Literal["float32", "float64", "int64"], doc("As served.")] = "float32"
        decimal: Annotated[Literal[".", ","] | None, doc("The decimal mark. Needed for values like `1,234`.")] = None

    settings: Settings

    learns_its_shape = True

    def notes(self, counts: Mapping[str, int]) -> list[str]:
        if len(counts) > 1:
            problem = (
                f"{self.name} has numbers with a decimal comma, and others like 1.250, where the point is ambiguous."
            )
            raise InputError(f"{problem}\nSet decimal to ',' or '.'.")
        return []

    def outputs(self) -> Layout:
        dtype = self.settings.dtype
        return Layout(
            [ArraySpec(self.name, self.name, dtype, dtype, meaning="number" if self.settings.optional else "value")], []
        )

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, column = Encoded(), self.columns[0]
        values = as_list(rows.columns[column])
        commas, points = list[str](), list[str]()
        whole = self.settings.dtype == "int64"
        largest = 2**63 - 1 if whole else float(np.finfo(self.settings.dtype).max)

        def scalar(value: Any) -> int | float:
            number: Any = value
            if isinstance(value, str):
                if (mark := self.settings.decimal or _mark_of(value)) is None:
                    raise BadValue(f"holds {quoted(value)}, where the comma is ambiguous.\nSet decimal to ',' or '.'.")
                if not self.settings.decimal and (mark == "," or _THOUSANDS.fullmatch(value)):
                    (commas if mark == "," else points).append(value)
                number = _read(value, mark)
            if (
                not isinstance(number, int | float | Decimal)
                or not -largest <= number <= largest
                or (whole and number != int(number))
            ):
                raise BadValue(
                    f"holds {quoted(value)}, which is not a {self.settings.dtype} number.\nCorrect the value."
                )
            return int(number) if whole else float(number)

        def convert(value: Any) -> Any:
            if isinstance(value, str):
                value = spelled_list(value.strip())
            return None if value in ("", []) else list(map(scalar, value)) if isinstance(value, list) else scalar(value)

        numbers = each_value(values, column, encoded, self.settings.optional, convert, [])
        kept = next((row for row in range(len(rows)) if row not in encoded.bad), 0)
        encoded.count("commas", kept, len(commas))
        encoded.count("points", kept, len(points))
        shapes = [(len(number),) if isinstance(number, list) else () for number in numbers]
        encoded.tail = usual_tail(self, shapes, encoded)
        lists = [number if isinstance(number, list) else [number] for number in numbers]
        encoded.arrays[self.name] = Ragged.from_lists(lists, self.settings.dtype)
        return encoded
