"""`text`: one text, a pair, columns joined by a template, or words that carry tags."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pipeline.config.fields import Text
from pipeline.fields.base import Encoded
from pipeline.fields.lengths import cut_to, fit_sequence, judge_lengths, room_for_content
from pipeline.fields.tokenized import TokenizedField
from pipeline.fields.values import Lists, string_lists, strings
from pipeline.fields.word_pieces import locate_words, spaced_as_in_sentences, tokenize_words
from pipeline.layout import ArraySpec, Axis, Layout, Targets
from pipeline.ragged import Ragged, join_rows, strings_of, utf8_of
from pipeline.readers.rows import Rows
from pipeline.tokenization.spec import SpecialTokens


class TextField(TokenizedField[Text]):
    @cached_property
    def _is_pair(self) -> bool:
        return isinstance(self.settings.column, list)

    @cached_property
    def _is_tagged(self) -> bool:
        return self.context.dataset.is_tagged(self.name)

    @cached_property
    def _specials(self) -> SpecialTokens:
        return self.special_tokens_for(1 + self._is_pair, self.settings)

    def layout(self) -> Layout:
        name, layout = self.name, self.ids_layout()
        if self._is_pair:
            layout.arrays.append(ArraySpec(f"{name}_type_ids", name, "uint8", axes=(name,)))
        if self._is_tagged:
            layout.axes.append(Axis(f"{name}.words", name, planned=False))
            bounds = ArraySpec("", name, "int32", axes=(f"{name}.words",), meaning="position")
            layout.arrays.append(replace(bounds, key=f"{name}_word_starts", lengths=f"{name}_word_lengths"))
            layout.arrays.append(replace(bounds, key=f"{name}_word_ends"))
        if self.settings.labels is None:
            return layout
        start_id, vocabulary = None, self.vocabulary
        if self.settings.labels == "teacher_forcing" and not self._specials.ids[0]:
            start_id = vocabulary.pad_id if vocabulary.bos_id is None else vocabulary.bos_id  # T5 starts from pad.
        return replace(layout, targets=Targets(name, self.settings.labels, start_id=start_id))

    def texts(self, rows: Rows) -> pa.Array:
        if self._is_tagged:
            words, groups = self._words(rows, Encoded())
            return self.fitted_on(strings_of(utf8_of(spaced_as_in_sentences(words, groups)).merged(groups)))
        return self.fitted_on(pa.concat_arrays(self._texts(rows, Encoded())))

    def _words(self, rows: Rows, encoded: Encoded) -> Lists:
        column = self.columns[0]
        return string_lists(rows.columns[column], column, encoded, self.settings.optional, str.split)

    def _texts(self, rows: Rows, encoded: Encoded) -> list[pa.Array]:
        texts = {name: strings(rows.columns[name], name, encoded, self.settings.optional) for name in self.columns}
        if self.settings.optional:  # An empty cell is a table's only way to say null.
            encoded.missing.update(np.flatnonzero(sum(utf8_of(each).lengths for each in texts.values()) == 0).tolist())
        if self.settings.template is None:
            return [texts[name] for name in self.columns]
        pieces: list[Ragged | bytes] = []
        for literal, column in self.settings.template_pieces():
            pieces += [literal.encode()] if column is None else [literal.encode(), utf8_of(texts[column])]
        joined = join_rows(*(piece if isinstance(piece, Ragged) else list(piece) for piece in pieces))
        return [strings_of(joined)]

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, name = Encoded(), self.name
        if self._is_pair:
            first, second = map(self.ids_of, self._texts(rows, encoded))
            ids = self._encode_pair(first, second, encoded)
        else:
            ids = self._encode_single(rows, encoded)
        encoded.arrays[f"{name}_ids"] = ids
        if encoded.missing:
            self._blank_missing(encoded)
            ids = encoded.arrays[f"{name}_ids"]
        if targets := self.layout().targets:
            encoded.supervised = np.maximum(ids.lengths - (targets.start_id is None), 0)
        if self.settings.ctc:
            self._check_ctc(ids, done[self.settings.ctc.input].axes[self.settings.ctc.input], encoded)
        return encoded

    def _blank_missing(self, encoded: Encoded) -> None:
        """Special tokens, or a template's own words, would make a target out of nothing."""
        assert encoded.empty is not None
        blank = np.isin(np.arange(len(encoded.empty)), list(encoded.missing))
        blank &= encoded.empty | (self.settings.template is not None)
        kept = ~blank if encoded.windows is None else ~blank[encoded.windows]
        encoded.axes[self.name] = encoded.axes[self.name] * kept
        for key, ragged in encoded.arrays.items():
            encoded.arrays[key] = ragged.slices(np.arange(len(ragged)), 0, ragged.lengths * kept)

    def _encode_single(self, rows: Rows, encoded: Encoded) -> Ragged:
        before, after = self._specials.ids
        reserved = len(before) + len(after)
        if not self._is_tagged:
            content = self.ids_of(*self._texts(rows, encoded))
            return join_rows(
                before, fit_sequence(self.name, content, self.settings, encoded, reserved).apply(content), after
            )
        words, groups = self._words(rows, encoded)
        pieces = tokenize_words(self, words, groups)
        content = pieces.merged(groups)
        cut = fit_sequence(self.name, content, self.settings, encoded, reserved, pieces.offsets)
        encoded.words = located = locate_words(pieces, groups, cut, len(before))
        encoded.arrays |= {f"{self.name}_word_starts": located.starts, f"{self.name}_word_ends": located.ends}
        encoded.axes[f"{self.name}.words"] = located.starts.lengths
        return join_rows(before, cut.apply(content), after)

    def _encode_pair(self, first: Ragged, second: Ragged, encoded: Encoded) -> Ragged:
        specials, window = self._specials.ids, self.settings.overflow == "window"
        reserved = sum(map(len, specials))
        a, b = first.lengths, second.lengths
        judge_lengths(self.name, a + b + reserved, self.settings, encoded)
        encoded.empty = a + b == 0
        if (room := room_for_content(self.name, self.settings, reserved)) is not None:
            # Longest first: the shorter text keeps up to half the room, and an odd place goes to the longer.
            share = np.where(a <= b, room // 2, room - room // 2) if not window else room // 2
            kept = np.minimum(a, np.maximum(share, room - b))
            # Windows run over the second text, each with the first before it, as in question answering.
            cut = cut_to(b, np.maximum(room - kept, window), window=window)
            if window:
                encoded.windows, encoded.truncated = cut.rows, kept < a
            first, second = first.slices(cut.rows, 0, kept[cut.rows]), cut.apply(second)
        if self._specials.swapped:
            first, second = second, first
        types = [
            text.with_values(np.full(len(text.values), type_id, np.uint8))
            for text, type_id in zip((first, second), self._specials.text_types, strict=True)
        ]
        around = self._specials.types
        encoded.arrays[f"{self.name}_type_ids"] = join_rows(around[0], types[0], around[1], types[1], around[2])
        encoded.axes[self.name] = first.lengths + second.lengths + reserved
        return join_rows(specials[0], first, specials[1], second, specials[2])

    def _check_ctc(self, ids: Ragged, frames: np.ndarray, encoded: Encoded) -> None:
        """CTC needs a step for each token, and a blank between two equal ones."""
        assert self.settings.ctc is not None
        repeats = np.concatenate([[False], ids.values[1:] == ids.values[:-1], [False]])
        repeats[ids.offsets] = False
        needed = ids.lengths + ids.with_values(repeats[: len(ids.values)]).row_sums()
        steps = np.maximum(frames - self.settings.ctc.trim, 0) // self.settings.ctc.subsampling
        encoded.leave_out(
            needed > steps,
            lambda row: f"{self.name} needs {needed[row]} CTC steps, but its input has {steps[row]} after subsampling",
        )
