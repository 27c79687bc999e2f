"""`text`: one text, a pair, columns joined by a template, or words that carry tags."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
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
from pipeline.fields.pairs import Passages, encode_pairs
from pipeline.fields.prefixes import columns_in, filled, with_prefix
from pipeline.fields.tokenized import ProseField
from pipeline.fields.values import BadValue, Lists, string_lists, strings
from pipeline.fields.word_pieces import locate_words, spaced_as_in_sentences, tokenize_words
from pipeline.ragged import Ragged, join_rows, run_offsets, strings_of, utf8_of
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
        stride: Annotated[
            int, Meta(ge=0), doc("Tokens that a window shares with the next. It sets overflow: window.")
        ] = 0
        prefix: Annotated[
            list[str], doc('Special tokens that open the text, such as a language and a task: `["<|{locale}|>"]`.')
        ] = []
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

    @property
    def side_columns(self) -> list[str]:
        return columns_in(self.settings.prefix)

    @property
    def makes_windows(self) -> bool:
        return super().makes_windows or bool(self.settings.stride)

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
        if settings.stride and (
            settings.overflow not in (None, "window") or not (settings.max_length or settings.pad_to)
        ):
            yield ".stride", "this is for windows: give max_length, and no other overflow."
        if self.has_words and (settings.stride or settings.prefix):
            yield "", "words with tags take neither stride nor prefix."
        if settings.prefix and (
            self._is_pair or not all(re.fullmatch(r"([^{}]|\{[\w.]+\})+", t) for t in settings.prefix)
        ):
            yield ".prefix", "this is for a single text. Write each token as it is, with any column in braces."
        if ctc := settings.ctc:
            yield from self.check_reference(".ctc.input", ctc.input, "an audio or array field", lambda f: f.names_files)
            if "window" in (settings.overflow, getattr(fields[ctc.input].settings, "overflow", None)):
                yield ".ctc", "a target cannot be checked against windows. Use overflow: drop."

    def resolved(self) -> Any:
        settings, pack = super().resolved(), self.context.dataset.batching.pack
        settings = replace(settings, overflow="window") if settings.stride else settings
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
        if self.settings.labels != "teacher_forcing" or self._specials.ids[0] or self.settings.prefix:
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
            encoded.shared = encode_pairs(self, first, second, self._specials, encoded, self.settings.stride)
            ids = encoded.arrays[f"{name}_ids"]
        else:
            ids = self._encode_single(rows, encoded)
        encoded.arrays[f"{name}_ids"] = ids
        if encoded.missing:
            self._blank_missing(encoded)
            ids = encoded.arrays[f"{name}_ids"]
        if self.settings.labels:
            encoded.supervised = np.maximum(ids.lengths - (self._start_id is None), 0)
        if (ctc := self.settings.ctc) and self.context.filters and ctc.input in done:  # `verify` leaves the sound out.
            frames, copies = done[ctc.input].axes[ctc.input], done[ctc.input].windows
            fewest = frames if copies is None else np.minimum.reduceat(frames, run_offsets(copies)[:-1])
            self._check_ctc(ids, fewest, encoded)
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
        before, after, reserved = self._around(rows, encoded)
        if not self.has_words:
            content = self.ids_of(*self._texts(rows, encoded))
            cut = self.fit(content, encoded, reserved, stride=self.settings.stride)
            before, after = (each.take(cut.rows) if isinstance(each, Ragged) else each for each in (before, after))
            encoded.shared = Passages(content, cut, np.full(len(cut.rows), len(self._specials.ids[0])))
            return join_rows(before, cut.apply(content), after)
        words, groups = self._words(rows, encoded)
        pieces = tokenize_words(self, words, groups)
        content = pieces.merged(groups)
        cut = self.fit(content, encoded, reserved, pieces.offsets)
        encoded.shared = located = locate_words(pieces, groups, cut, len(before))
        encoded.arrays |= {f"{self.name}_word_starts": located.starts, f"{self.name}_word_ends": located.ends}
        encoded.axes[f"{self.name}.words"] = located.starts.lengths
        return join_rows(before, cut.apply(content), after)

    def _around(self, rows: Rows, encoded: Encoded) -> tuple[Any, Any, int]:
        """The special tokens before and after each row's text, and their number."""
        before, after = self._specials.ids
        if not (prefix := self.settings.prefix):
            return before, after, len(before) + len(after)
        names = columns_in(prefix)
        columns = [strings(rows.columns[name], name, encoded, self.settings.optional).to_pylist() for name in names]
        found = [self._with_prefix(values) for values in (zip(*columns, strict=True) if names else [()] * len(rows))]
        for row, own in enumerate(found):
            if isinstance(own, str) and not names:
                raise ConfigError(f"fields.{self.name}.prefix: {own}")
            if isinstance(own, str) and row not in encoded.missing:
                encoded.reject(row, f"for the prefix of {self.name}, {own}")
        good = next((own for own in found if not isinstance(own, str)), (before, after))
        sides = [
            Ragged.from_lists([(good if isinstance(own, str) else own)[n] for own in found], np.int32) for n in (0, 1)
        ]
        return sides[0], sides[1], sum(map(len, good))

    @cached_property
    def _with_prefix(self) -> Callable[[tuple[str, ...]], tuple[list[int], list[int]] | str]:
        """For the values of the prefix's columns. A string says what is wrong."""
        reference, prefix = self.encoder.spec.reference, self.settings.prefix
        language_last = str(self.encoder.config.get("tokenizer_class")).startswith("MBartTokenizer")

        def around(values: tuple[str, ...]) -> tuple[list[int], list[int]] | str:
            tokens = [filled(token, dict(zip(columns_in(prefix), values, strict=True))) for token in prefix]
            before, after = map(reference.spell, self._specials.ids)
            try:
                return with_prefix(before, after, tokens, language_last=language_last, token_id=reference.token_id)
            except BadValue as problem:
                return str(problem)

        return lru_cache(4096)(around)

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
