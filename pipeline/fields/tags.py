"""`tags`: one class a word, laid over the tokens of a text field."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np

from pipeline.config.settings import Problem, doc
from pipeline.fields.base import Encoded, Example, Shown
from pipeline.fields.label import BLANK, ClassField
from pipeline.fields.text import Text
from pipeline.fields.values import class_name, string_lists
from pipeline.fields.word_pieces import Words
from pipeline.ragged import Ragged, offsets_of, positions_within, renumbered
from pipeline.sources.rows import Rows
from pipeline.storage.layout import IGNORED, ArraySpec, Layout

_PIECES = {"B": "BII", "S": "BIE", "E": "IIE", "U": "BIL", "L": "IIL"}  # in the BIO, BIOES and BILOU schemes


class Tags(ClassField):
    """`f`, padded with -100. The text field gains `_word_starts`, `_word_ends` and `_word_lengths`."""

    class Settings(ClassField.Settings, frozen=True, kw_only=True):
        of: Annotated[str, doc("The text field that holds the words.")]
        align: Annotated[
            Literal["first", "all", "words"], doc("Tag a word's first piece, all its pieces, or serve [B,W].")
        ] = "first"

    settings: Settings
    order = 2

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.words_of = self.settings.of
        self._axis = f"{self.words_of}.words" if self.settings.align == "words" else self.words_of

    def check(self) -> Iterator[Problem]:
        def is_plain_text(other: Any) -> bool:
            return isinstance(other, Text) and len(other.columns) == 1 and not other.settings.template

        yield from super().check()
        yield from self.check_reference(".of", self.settings.of, "a text field with one column", is_plain_text)

    def outputs(self) -> Layout:
        return Layout([ArraySpec(self.name, self.name, "int32", axes=(self._axis,), pad=IGNORED, meaning="class")], [])

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        text = done[self.settings.of]
        words: Words = text.shared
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
                first, middle, last = (renumbered(tags, table) for table in self._piece_tags(encoded))
                result.values[np.repeat(starts, pieces) + positions_within(pieces)] = np.repeat(middle, pieces)
                result.values[starts + pieces - 1], tags = last, np.where(pieces > 1, first, tags)
            result.values[starts] = tags
        encoded.arrays[self.name] = result
        encoded.supervised = result.with_values(result.values != IGNORED).row_sums()
        return encoded

    def _by_word(self, rows: Rows, word_counts: np.ndarray, encoded: Encoded) -> np.ndarray:
        """A class for every word of the block; -100 in rows that have none or are bad."""
        column, settings = self.columns[0], self.settings
        names, groups = string_lists(
            rows.columns[column], column, encoded, settings.optional, str.split, class_name, is_text=False
        )
        codes = self.numbered(rows, names, groups, encoded)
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

    def _piece_tags(self, encoded: Encoded) -> list[list[int]]:
        """For each class, those of the first, a middle and the last piece of a word that has several."""
        assert encoded.classes is not None
        listed, numbers = set(self.listed), {name: number for number, name in enumerate(encoded.classes)}
        tables: list[list[int]] = [[], [], []]
        for number, name in enumerate(encoded.classes):
            letters = _PIECES.get(name[0]) if name[1:2] in ("-", "_") or name == "B" else None
            for table, tag in zip(tables, [letter + name[1:] for letter in letters or name[0] * 3], strict=True):
                table.append(numbers.setdefault(tag if tag in listed or not listed else name, len(numbers)))
                encoded.implied_classes.append((number, table[-1]))
        encoded.classes = list(numbers)
        return tables

    def show(self, example: Example) -> Shown:
        of, arrays = self.settings.of, example.arrays
        if self.settings.align == "words":
            names = self.names_of(example, arrays[self.name][: arrays[f"{of}_word_lengths"]])
            pairs = [name or "-" for name in names]
        else:
            names = self.names_of(example, arrays[self.name][arrays[f"{of}_mask"]])
            tokens = self.context.fields[of].show(example).data["tokens"]
            pairs = [f"{token}/{name or '-'}" for token, name in zip(tokens, names, strict=True)]
        return Shown({"tags": names, "of": self._axis}, [f"{self.name}: {' '.join(pairs)}"])
