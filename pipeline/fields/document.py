"""`document`: sentences of tokens, padded to [B,S,L]."""

import re
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pipeline.config.fields import Document
from pipeline.fields.base import Encoded
from pipeline.fields.lengths import cut_to, judge_lengths, judge_overflow, room_for_content
from pipeline.fields.tokenized import TokenizedField
from pipeline.fields.values import Lists, string_lists, words_or_text
from pipeline.layout import ArraySpec, Axis, Layout
from pipeline.ragged import Ragged, join_rows, offsets_of
from pipeline.readers.rows import Rows

_CLOSERS = "\"'”’)\\]」』"
_ENDS = {
    "sentence": re.compile(
        rf"\n|(?:(?<=[.!?…।؟])|(?<=[.!?…।؟][{_CLOSERS}]))\s+|(?:(?<=[。！？])|(?<=[。！？][{_CLOSERS}]))(?![。！？{_CLOSERS}])"
    ),
    "line": re.compile(r"\n"),
}


class DocumentField(TokenizedField[Document]):
    @cached_property
    def specials(self) -> list[list[int]]:
        return self.special_tokens_for(1, self.settings).ids

    def layout(self) -> Layout:
        name, tokens = self.name, self.ids_layout()
        sentences = Axis(f"{name}.sentences", name, rounded=False)
        lengths = ArraySpec(f"{name}_lengths", name, "int32", axes=(sentences.name,), lengths=f"{name}_counts")
        ids = replace(tokens.arrays[0], axes=(sentences.name, name))
        total = Axis(f"{name}.tokens", name, planned=False)  # Nothing is padded along it; it is for the statistics.
        return Layout([lengths, ids], [sentences, *tokens.axes, total])

    def texts(self, rows: Rows) -> pa.Array:
        return self.fitted_on(self._sentences(rows, Encoded())[0])

    def _sentences(self, rows: Rows, encoded: Encoded) -> Lists:
        column, ends = self.columns[0], _ENDS[self.settings.split]

        def split(text: str) -> list[str]:
            return [sentence for piece in ends.split(text) if (sentence := piece.strip())]

        return string_lists(rows.columns[column], column, encoded, self.settings.optional, split, words_or_text)

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, name, settings = Encoded(), self.name, self.settings
        window, (before, after) = settings.overflow == "window", self.specials
        reserved = len(before) + len(after)
        texts, groups = self._sentences(rows, encoded)
        content = self.ids_of(texts)
        judge_lengths(name, Ragged(content.lengths + reserved, groups).row_maxima(), settings, encoded)

        # A long sentence may become several, and one with no tokens goes.
        cut = cut_to(content.lengths, room_for_content(name, settings, reserved), window=window)
        kept = cut.lengths > 0
        sentences = join_rows(before, content.slices(cut.rows[kept], cut.starts[kept], cut.lengths[kept]), after)
        documents = Ragged(np.arange(len(sentences)), np.searchsorted(cut.rows[kept], groups))
        encoded.empty = documents.lengths == 0

        judge_overflow(
            f"{name} has a sentence count of",
            documents.lengths,
            "max_sentences",
            settings.max_sentences,
            settings,
            encoded,
        )
        cut = cut_to(documents.lengths, settings.max_sentences, window=window)
        encoded.windows = cut.rows if window else None
        sentences = sentences.take(cut.apply(documents).values)
        lengths = Ragged(sentences.lengths, offsets_of(cut.lengths))
        encoded.arrays = {f"{name}_lengths": lengths, f"{name}_ids": sentences.merged(lengths.offsets)}
        encoded.axes = {
            f"{name}.sentences": cut.lengths,
            name: lengths.row_maxima(),
            f"{name}.tokens": lengths.row_sums(),
        }
        return encoded
