"""`document`: sentences of tokens, padded to [B,S,L]."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pipeline.config.settings import Positive, doc
from pipeline.fields.base import Encoded, Example, Shown
from pipeline.fields.sequence import cut_to
from pipeline.fields.tokenized import ProseField
from pipeline.fields.values import Lists, string_lists, words_or_text
from pipeline.ragged import Ragged, join_rows, offsets_of
from pipeline.sources.rows import Rows
from pipeline.storage.layout import ArraySpec, Axis, Layout

_CLOSERS = "\"'”’)\\]」』"
_ENDS = {
    "sentence": re.compile(
        rf"\n|(?:(?<=[.!?…।؟])|(?<=[.!?…।؟][{_CLOSERS}]))\s+|(?:(?<=[。！？])|(?<=[。！？][{_CLOSERS}]))(?![。！？{_CLOSERS}])"
    ),
    "line": re.compile(r"\n"),
}


class NestedField(ProseField):
    """A field with several sequences in each example."""

    def outputs(self) -> Layout:
        name, tokens = self.name, super().outputs()
        sentences = Axis(f"{name}.sentences", name, rounded=False)
        lengths = ArraySpec(f"{name}_lengths", name, "int32", axes=(sentences.name,), lengths=f"{name}_counts")
        ids = replace(tokens.arrays[0], axes=(sentences.name, name))
        total = Axis(f"{name}.tokens", name, planned=False)  # Nothing is padded along it; it is for the statistics.
        return Layout([lengths, ids], [sentences, *tokens.axes, total])

    def store(self, sentences: Ragged, groups: np.ndarray, encoded: Encoded) -> None:
        """`groups` are the offsets that group the sequences by example."""
        name = self.name
        lengths = Ragged(sentences.lengths, groups)
        encoded.arrays = {f"{name}_lengths": lengths, f"{name}_ids": sentences.merged(lengths.offsets)}
        encoded.axes = {
            f"{name}.sentences": lengths.lengths,
            name: lengths.row_maxima(),
            f"{name}.tokens": lengths.row_sums(),
        }

    def show(self, example: Example) -> Shown:
        mask, data, heading = self.shown_mask(example)
        rows = zip(example.arrays[f"{self.name}_ids"], mask, strict=True)
        sentences = [self.spelled(example, ids[kept]) for ids, kept in rows if kept.any()]
        lines = [f"  {number}: {' '.join(each['tokens'])}" for number, each in enumerate(sentences)]
        return Shown(data | {"sentences": sentences}, [heading, *lines])


class Document(NestedField):
    """`f_ids` [B,S,L], `f_mask`, `f_lengths` [B,S], `f_counts`. `max_length` limits L."""

    class Settings(NestedField.Settings, frozen=True, kw_only=True):
        max_sentences: Annotated[Positive | None, doc("Limit on S; follows `overflow`.")] = None
        split: Annotated[Literal["sentence", "line"], doc("How a string is cut. A list is taken as it is.")] = (
            "sentence"
        )

    settings: Settings

    @cached_property
    def specials(self) -> list[list[int]]:
        return self.special_tokens_for(1).ids

    def texts(self, rows: Rows) -> pa.Array:
        return self.fitted_on(self._sentences(rows, Encoded())[0])

    def _sentences(self, rows: Rows, encoded: Encoded) -> Lists:
        column, ends = self.columns[0], _ENDS[self.settings.split]

        def split(text: str) -> list[str]:
            return [sentence for piece in ends.split(text) if (sentence := piece.strip())]

        return string_lists(rows.columns[column], column, encoded, self.settings.optional, split, words_or_text)

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, settings = Encoded(), self.settings
        window, (before, after) = settings.overflow == "window", self.specials
        reserved = len(before) + len(after)
        texts, groups = self._sentences(rows, encoded)
        content = self.ids_of(texts)
        self.judge_lengths(Ragged(content.lengths + reserved, groups).row_maxima(), encoded)

        # A long sentence may become several, and one with no tokens goes.
        cut = cut_to(content.lengths, self.room_for_content(reserved), window=window)
        kept = cut.lengths > 0
        sentences = join_rows(before, content.slices(cut.rows[kept], cut.starts[kept], cut.lengths[kept]), after)
        documents = Ragged(np.arange(len(sentences)), np.searchsorted(cut.rows[kept], groups))
        encoded.empty = documents.lengths == 0

        self.judge_overflow("a sentence count of", documents.lengths, "max_sentences", encoded)
        cut = cut_to(documents.lengths, self.limit("max_sentences"), window=window)
        encoded.windows = cut.rows if window else None
        sentences = sentences.take(cut.apply(documents).values)
        self.store(sentences, offsets_of(cut.lengths), encoded)
        return encoded
