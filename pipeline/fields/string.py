"""`string`: an id, a reference or an answer, which travels with its example as it is."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.fields.base import Encoded, Example, Field, Shown
from pipeline.fields.values import scalar_text, strings
from pipeline.ragged import utf8_of
from pipeline.sources.rows import Rows
from pipeline.storage.layout import Layout


def _spelled(value: Any) -> str:
    if isinstance(value, list | dict):
        return scalar_text(json.dumps(value, ensure_ascii=False, default=str))
    return scalar_text(value if isinstance(value, str | bool | int | float) else str(value))


class String(Field):
    """`f`, a list of strings. A list or an object is served as JSON."""

    can_be_packed = True

    def outputs(self) -> Layout:
        return Layout([], [], strings=[self.name])

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, column = Encoded(), self.columns[0]
        texts = strings(rows.columns[column], column, encoded, self.settings.optional, _spelled)
        encoded.arrays[self.name] = utf8_of(texts)
        return encoded

    def show(self, example: Example) -> Shown:
        return Shown({"value": example.strings[self.name]}, [f"{self.name}: {example.strings[self.name]}"])
