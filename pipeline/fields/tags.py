"""`tags`: one class a word, laid over the tokens of a text field."""

from collections.abc import Mapping

import numpy as np

from pipeline.config.fields import Tags
from pipeline.fields.base import Encoded, Field
from pipeline.fields.label import BLANK, number_classes
from pipeline.fields.values import class_name, string_lists
from pipeline.fields.word_pieces import Words
from pipeline.layout import IGNORED, ArraySpec, Layout
from pipeline.ragged import Ragged, offsets_of, positions_within, renumbered
from pipeline.readers.rows import Rows


class TagsField(Field[Tags]):
    order = 2

    def layout(self) -> Layout:
        axis = self.settings.of + ".words" * (self.settings.align == "words")
        return Layout([ArraySpec(self.name, self.name, "int32", axes=(axis,), pad=IGNORED, meaning="class")], [])

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        text = done[self.settings.of]
        words: Words = text.words
        encoded = Encoded(windows=text.windows)
        tags = self._by_word(rows, words.counts, encoded)[words.numbers]
        if self.settings.align == "words":
            result = words.starts.with_values(tags)
        else:
            offsets = offsets_of(text.axes[self.settings.of])
            result = Ragged(np.full(offsets[-1], IGNORED, np.int32), offsets)
            starts = np.repeat(offsets[:-1], words.starts.lengths) + words.starts.values
            if self.settings.align == "all":
                pieces = words.ends.values - words.starts.values
                encoded.implied_classes = self._inside_tags(encoded)
                inside = renumbered(tags, encoded.implied_classes)
                result.values[np.repeat(starts, pieces) + positions_within(pieces)] = np.repeat(inside, pieces)
            result.values[starts] = tags
        encoded.arrays[self.name] = result
        encoded.supervised = result.with_values(result.values != IGNORED).row_sums()
        return encoded

    def _by_word(self, rows: Rows, word_counts: np.ndarray, encoded: Encoded) -> np.ndarray:
        """A class for every word of the block; -100 in rows that have none or are bad."""
        column, settings = self.columns[0], self.settings
        names, groups = string_lists(rows.columns[column], column, encoded, settings.optional, str.split, class_name)
        codes = number_classes(names, groups, self.name, settings, encoded)
        fits = codes.lengths == word_counts
        for row in np.flatnonzero(~fits).tolist():
            if settings.optional and not codes.lengths[row]:
                encoded.missing.add(row)
            else:
                counts = f"{codes.lengths[row]} tags for {word_counts[row]} words"
                encoded.reject(row, f"{self.name} has {counts}.\nGive each word exactly one tag.")
        for row in np.flatnonzero(codes.with_values(codes.values == BLANK).row_sums()).tolist():
            encoded.reject(row, f"{self.name} has an empty tag.\nGive each word a tag; -100 marks one to ignore.")
        tags = np.full(word_counts.sum(), IGNORED, np.int32)
        tags[np.repeat(fits, word_counts)] = codes.values[np.repeat(fits, codes.lengths)]
        return tags

    def _inside_tags(self, encoded: Encoded) -> list[int]:
        """For each class, the one that a word's later pieces get: I-LOC for B-LOC, and any other its own."""
        assert encoded.classes is not None
        listed = self.settings.classes
        numbers = []
        for name in list(encoded.classes):
            inside = "I" + name[1:] if name[:2] in ("B-", "B_") or name == "B" else name
            if listed is not None and inside not in listed:
                inside = name
            if inside not in encoded.classes:
                encoded.classes.append(inside)
            numbers.append(encoded.classes.index(inside))
        return numbers
