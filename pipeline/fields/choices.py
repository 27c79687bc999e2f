"""`choices`: a context paired with each item of a list, padded to [B,C,T]."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pipeline.config.settings import Problem, doc
from pipeline.fields.base import Encoded
from pipeline.fields.document import NestedField
from pipeline.fields.pairs import encode_pairs
from pipeline.fields.values import Lists, string_lists, strings
from pipeline.ragged import Ragged, to_arrow
from pipeline.sources.rows import Rows
from pipeline.storage.layout import Layout
from pipeline.tokenization.spec import SpecialTokens


class Choices(NestedField):
    """`f_ids` and `f_type_ids` [B,C,T], `f_mask`, `f_lengths` [B,C], `f_counts`."""

    class Settings(NestedField.Settings, frozen=True, kw_only=True):
        context: Annotated[str, doc("The column with the text that each choice follows.")]

    settings: Settings

    @property
    def columns(self) -> list[str]:
        return [self.settings.context, *super().columns]

    def check(self) -> Iterator[Problem]:
        yield from (each for each in super().check() if each[0] != ".column" or not self.settings.column)
        if self.settings.overflow == "window":
            yield ".overflow", "choices are truncated, or dropped, but have no windows."

    @cached_property
    def _specials(self) -> SpecialTokens:
        return self.special_tokens_for(2)

    def outputs(self) -> Layout:
        layout = super().outputs()
        types = replace(layout.arrays[-1], key=f"{self.name}_type_ids", dtype="uint8", mask=None)
        return replace(layout, arrays=[*layout.arrays, types])

    def _texts(self, rows: Rows, encoded: Encoded) -> tuple[pa.Array, Lists]:
        def text(name: str) -> Any:
            return strings(rows.columns[name], name, encoded, self.settings.optional)

        context, *names = self.columns
        if len(names) == 1:
            lists = string_lists(
                rows.columns[names[0]], names[0], encoded, self.settings.optional, lambda one: [one], is_text=False
            )
            return text(context), lists
        by_row = np.arange(len(names) * len(rows)).reshape(len(names), -1).T.ravel()
        return text(context), (
            pa.concat_arrays(list(map(text, names))).take(to_arrow(by_row)),
            np.arange(len(rows) + 1) * len(names),
        )

    def texts(self, rows: Rows) -> pa.Array:
        contexts, (choices, _) = self._texts(rows, Encoded())
        return self.fitted_on(pa.concat_arrays([contexts, choices]))

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, pairs = Encoded(), Encoded()
        contexts, (choices, groups) = self._texts(rows, encoded)
        owners = np.repeat(np.arange(len(rows)), counts := np.diff(groups))
        for row in set(np.flatnonzero(counts < 2).tolist()) - encoded.missing:
            encoded.reject(row, f"{self.name} has fewer than two choices.\nGive a list, or a column for each choice.")
        encode_pairs(self, self.ids_of(contexts).take(owners), self.ids_of(choices), self._specials, pairs)
        encoded.take_over(pairs, owners, len(rows), has_windows=False)
        types: Ragged = pairs.arrays[f"{self.name}_type_ids"]
        self.store(pairs.arrays[f"{self.name}_ids"], groups, encoded)
        encoded.arrays[f"{self.name}_type_ids"] = types.merged(groups)
        return encoded
