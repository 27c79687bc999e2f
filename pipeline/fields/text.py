"""`text`: one text, a pair, columns joined by a template, or words that carry tags."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from string import Formatter
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from msgspec import Meta
from msgspec.structs import replace

from pipeline.config import settings as config
from pipeline.config.settings import Positive, Problem, doc
from pipeline.errors import ConfigError
from pipeline.fields.base import Encoded
from pipeline.fields.sequence import cut_to
from pipeline.fields.tokenized import ProseField
from pipeline.fields.values import Lists, string_lists, strings
from pipeline.fields.word_pieces import locate_words, spaced_as_in_sentences, tokenize_words
from pipeline.ragged import Ragged, join_rows, strings_of, utf8_of
from pipeline.sources.rows import Rows
from pipeline.storage.layout import ArraySpec, Axis, Layout, Targets
from pipeline.tokenization.spec import SpecialTokens


class Ctc(config.Settings, frozen=True, kw_only=True):
    """Leaves out rows whose target cannot fit into `(frames - trim) // subsampling` steps."""

    input: Annotated[str, doc("The audio or array field.")]
    subsampling: Annotated[Positive, doc("Input frames to one output step.")] = 1
    trim: Annotated[int, Meta(ge=0), doc("Frames lost to unpadded convolutions.")] = 0


class Text(ProseField):
    """`f_ids`, `f_mask`, `f_lengths`; for a pair also `f_type_ids`."""

    class Settings(ProseField.Settings, frozen=True, kw_only=True):
        template: Annotated[str | None, doc('Joins columns: `"{question}\\n{answer}"`.')] = None
        labels: Annotated[
            Literal["causal", "teacher_forcing"] | None,
            doc("Also serve `labels`; with `teacher_forcing`, `decoder_input_ids` and `decoder_mask` too."),
        ] = None
        decoder_start: Annotated[
            str | Annotated[int, Meta(ge=0)] | None,
            doc("The token or id that opens `decoder_input_ids`, before all the ids."),
        ] = None
        ctc: Annotated[Ctc | None, doc("Check that this target fits its input.")] = None

    settings: Settings

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_pair = isinstance(self.settings.column, list)
        self.can_be_packed = not self._is_pair

    @property
    def has_words(self) -> bool:  # type: ignore[override]
        return any(other.words_of == self.name for other in self.context.fields.values())

    @property
    def is_target(self) -> bool:  # type: ignore[override]
        return bool(self.settings.labels) or any(other.names_files for other in self.context.fields.values())

    @cached_property
    def _template(self) -> list[tuple[str, str | None, str | None, str | None]]:
        """Literal text, each with the column that follows it, and that column's format and conversion."""
        try:
            return list(Formatter().parse(self.settings.template or ""))
        except ValueError:
            return []

    @property
    def columns(self) -> list[str]:
        if self.settings.template is None:
            return super().columns
        return [column for _, column, _, _ in self._template if column is not None]

    def check(self) -> Iterator[Problem]:
        settings, fields = self.settings, self.context.fields
        yield from (each for each in super().check() if each[0] != ".column" or len(settings.column or ()) != 2)
        if settings.template is not None and (settings.column or not self.columns or not all(self.columns)):
            yield ".template", 'name columns in braces, as in "{a} {b}", and leave `column` out. {{ is a plain brace.'
        if any(spec or conversion for _, _, spec, conversion in self._template):
            yield ".template", "columns go in as they are. Remove what follows ':' or '!' inside the braces."
        if settings.labels == "teacher_forcing" and self.context.dataset.batching.pack:
            yield ".labels", "packed rows are causal. Leave this out."
        if settings.decoder_start is not None and settings.labels != "teacher_forcing":
            yield ".decoder_start", "this needs labels: teacher_forcing."
        if ctc := settings.ctc:
            yield from self.check_reference(".ctc.input", ctc.input, "an audio or array field", lambda f: f.names_files)
            if "window" in (settings.overflow, getattr(fields[ctc.input].settings, "overflow", None)):
                yield ".ctc", "a target cannot be checked against windows. Use overflow: drop."

    def resolved(self) -> Any:
        settings, pack = super().resolved(), self.context.dataset.batching.pack
        return replace(settings, labels="causal", eos=settings.eos is not False) if pack else settings

    @cached_property
    def _specials(self) -> SpecialTokens:
        return self.special_tokens_for(1 + self._is_pair)

    @cached_property
    def _start_id(self) -> int | None:
        """What a decoder's input starts with, unless the ids start with a special token. T5 starts from pad."""
        if (start := self.settings.decoder_start) is not None:
            number = self.encoder.spec.reference.token_id(start) if isinstance(start, str) else start
            if number is None or number >= self.vocabulary.size:
                raise ConfigError(f"fields.{self.name}.decoder_start: the tokenizer has no token {start!r}.")
            return number
        if self.settings.labels != "teacher_forcing" or self._specials.ids[0]:
            return None
        return self.vocabulary.pad_id if self.vocabulary.bos_id is None else self.vocabulary.bos_id

    def outputs(self) -> Layout:
        name, layout = self.name, super().outputs()
        if self._is_pair:
            layout.arrays.append(ArraySpec(f"{name}_type_ids", name, "uint8", axes=(name,)))
        if self.has_words:
            layout.axes.append(Axis(f"{name}.words", name, planned=False))
            bounds = ArraySpec("", name, "int32", axes=(f"{name}.words",), meaning="position")
            layout.arrays.append(replace(bounds, key=f"{name}_word_starts", lengths=f"{name}_word_lengths"))
            layout.arrays.append(replace(bounds, key=f"{name}_word_ends"))
        return replace(layout, targets=Targets(name, self.settings.labels)) if self.settings.labels else layout

    def prepared_outputs(self) -> Layout:
        layout = super().prepared_outputs()
        return replace(layout, targets=[replace(each, start_id=self._start_id) for each in layout.all_targets])

    def texts(self, rows: Rows) -> pa.Array:
        if self.has_words:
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
        for literal, column, _, _ in self._template:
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
        if self.settings.labels:
            encoded.supervised = np.maximum(ids.lengths - (self._start_id is None), 0)
        if (
            self.settings.ctc and self.context.filters and self.settings.ctc.input in done
        ):  # `verify` leaves the sound out.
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
        if not self.has_words:
            content = self.ids_of(*self._texts(rows, encoded))
            return join_rows(before, self.fit(content, encoded, reserved).apply(content), after)
        words, groups = self._words(rows, encoded)
        pieces = tokenize_words(self, words, groups)
        content = pieces.merged(groups)
        cut = self.fit(content, encoded, reserved, pieces.offsets)
        encoded.shared = located = locate_words(pieces, groups, cut, len(before))
        encoded.arrays |= {f"{self.name}_word_starts": located.starts, f"{self.name}_word_ends": located.ends}
        encoded.axes[f"{self.name}.words"] = located.starts.lengths
        return join_rows(before, cut.apply(content), after)

    def _encode_pair(self, first: Ragged, second: Ragged, encoded: Encoded) -> Ragged:
        specials, window = self._specials.ids, self.settings.overflow == "window"
        reserved = sum(map(len, specials))
        a, b = first.lengths, second.lengths
        self.judge_lengths(a + b + reserved, encoded)
        encoded.empty = a + b == 0
        if (room := self.room_for_content(reserved)) is not None:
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
