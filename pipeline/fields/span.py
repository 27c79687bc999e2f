"""`span`: where an answer lies in a passage, as token positions in each window."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np

from pipeline.config.settings import Problem, doc
from pipeline.errors import ConfigError, quoted
from pipeline.fields.base import Encoded, Example, Field, Shown
from pipeline.fields.pairs import Passages
from pipeline.fields.text import Text
from pipeline.fields.values import BadValue, is_missing, scalar_text, spelled_list, strings
from pipeline.ragged import Ragged, to_strings, utf8_of
from pipeline.sources.rows import Rows, as_list
from pipeline.storage.layout import IGNORED, ArraySpec, Layout
from pipeline.tokenization.settings import Pretrained

_KEYS = "start", "end", "passage_start", "passage_end", "skipped"


def _characters(start: Any, text: Any, passage: str) -> tuple[int, int] | None:
    """Of the first answer, or None for a question that has none."""
    if isinstance(start, str) and start.startswith("["):
        start, text = spelled_list(start), spelled_list(text) if isinstance(text, str) else text
    start, text = (next(iter(each), None) if isinstance(each, list) else each for each in (start, text))
    if is_missing(text) or text == "":
        return None
    try:
        first, text = int(float(start)), scalar_text(text)
    except (TypeError, ValueError, OverflowError):
        raise BadValue(f"has the start {quoted(start)}.\nGive the answer's offset in characters.") from None
    if first < 0 or passage[first : first + len(text)] != text:
        found = f"its passage has {quoted(passage[max(first, 0) : first + len(text)])} at {first}"
        raise BadValue(f"has the answer {quoted(text)}, but {found}.\nCorrect the offset, which counts characters.")
    return first, first + len(text)


def _tokens(offsets: list[tuple[int, int]], start: int, end: int) -> tuple[int, int]:
    """The last token that starts by `start`, and the first that reaches `end`."""
    first = max(sum(own <= start for own, _ in offsets) - 1, 0)
    return first, max(first, min(sum(own < end for _, own in offsets), len(offsets) - 1))


class Span(Field):
    """`f_start` and `f_end` [B], inclusive, and 0 where the window lacks the answer. `f` is the passage's text."""

    class Settings(Field.Settings, frozen=True, kw_only=True):
        of: Annotated[str, doc("The text field. Its only or second text is the passage.")]
        start: Annotated[str, doc("The column with the answer's offset in characters. Of a list, the first counts.")]
        text: Annotated[str, doc("The column with the answer. It is empty where there is none.")]

    settings: Settings
    order = 2

    @property
    def _text(self) -> Text:
        return self.context.fields[self.settings.of]  # type: ignore[return-value]

    @property
    def columns(self) -> list[str]:
        return [self.settings.start, self.settings.text]

    def check(self) -> Iterator[Problem]:
        def is_plain(other: Any) -> bool:
            if not isinstance(other, Text) or other.has_words or not isinstance(other.tokenizer, Pretrained):
                return False
            own = other.settings
            return not (own.template or own.lowercase or own.normalize or own.prefix or own.pad_side == "left")

        what = "a text field with a pretrained tokenizer, and no template, lowercase, normalize, prefix or left padding"
        yield from self.check_reference(".of", self.settings.of, what, is_plain)

    def outputs(self) -> Layout:
        specs = [ArraySpec(f"{self.name}_{key}", self.name, "int32") for key in _KEYS[2:]]
        labels = [ArraySpec(f"{self.name}_{key}", self.name, "int32", pad=IGNORED, filler=IGNORED) for key in _KEYS[:2]]
        return Layout([*labels, *specs], [], strings=[self.name])

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        if self._text.encoder.spec.model == "SentencePiece":
            raise ConfigError(f"fields.{self.name}: a span needs a tokenizer.json, as a .model file gives no offsets.")
        column, passages = self._text.columns[-1], done[self.settings.of].shared
        texts, encoded = (
            strings(rows.columns[column], column, Encoded(), True),
            Encoded(windows=done[self.settings.of].windows),
        )
        answers, plain = {}, texts.to_pylist()
        for row, (start, text) in enumerate(zip(*(as_list(rows.columns[name]) for name in self.columns), strict=True)):
            try:
                if passages.ids.lengths[row] and (found := _characters(start, text, plain[row])):
                    answers[row] = found
            except BadValue as problem:
                encoded.reject(row, f"{self.name} {problem}")
        cut, tokens = passages.cut, np.full((len(rows), 2), -1)
        tokens[list(answers)] = np.array(list(self._located(answers, plain, passages)), np.int64).reshape(-1, 2)
        first, last = (tokens[cut.rows] - cut.starts[:, None]).T
        is_inside, at = (first >= 0) & (last < cut.lengths), passages.positions
        values = (first + at) * is_inside, (last + at) * is_inside, at, at + cut.lengths - 1, cut.starts
        encoded.arrays = {f"{self.name}_{key}": Ragged.one_each(own) for key, own in zip(_KEYS, values, strict=True)}
        encoded.arrays[self.name], encoded.supervised = utf8_of(texts).take(cut.rows), np.ones(len(cut.rows), np.int64)
        return encoded

    def _located(
        self, answers: dict[int, tuple[int, int]], texts: list[str], passages: Passages
    ) -> Iterator[tuple[int, int]]:
        """Offsets are slow to get. So only those of the answer's words are taken, if they give the same tokens."""
        encoder, reference = self._text.encoder, self._text.encoder.spec.reference
        cuts = [
            max(texts[row].rfind(" ", 0, start), 0) if encoder.word_cuts else 0 for row, (start, _) in answers.items()
        ]
        before = self._text.ids_of(to_strings([texts[row][:at] for row, at in zip(answers, cuts, strict=True)])).lengths
        for (row, (start, end)), at, skipped in zip(answers.items(), cuts, before.tolist(), strict=True):
            stop = texts[row].find(" ", end) % (len(texts[row]) + 1)
            words = reference.tokenizer.encode(texts[row][at:stop], add_special_tokens=False)
            if len(words) and words.ids == passages.ids[row][skipped : skipped + len(words)].tolist():
                first, last = _tokens(words.offsets, start - at, end - at)
                yield skipped + first, skipped + last
            else:
                yield _tokens(reference.character_spans(texts[row]), start, end)

    def show(self, example: Example) -> Shown:
        start, end = (int(example.arrays[f"{self.name}_{key}"]) for key in _KEYS[:2])
        ids = example.arrays[f"{self.settings.of}_ids"][start : end + 1].tolist()
        text = example.reference_for(self.settings.of).decode(ids) if end > 0 else None
        line = f"tokens {start} to {end}: {text}" if text else "not in this window"
        return Shown({"start": start, "end": end, "text": text}, [f"{self.name}: {line}"])
