"""The fitted `char` and `word` vocabularies, in which a token's id is simply looked up."""

from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.ragged import Ragged
from pipeline.tokenization.characters import code_points
from pipeline.tokenization.cuts import WordCuts
from pipeline.tokenization.engines.base import NO_ROWS, Engine
from pipeline.tokenization.engines.string_table import ABSENT, StringTable
from pipeline.tokenization.engines.word_cache import WordCache
from pipeline.tokenization.examination import steps
from pipeline.tokenization.fitting import counted_tokenizer
from pipeline.tokenization.normalizing import normalized
from pipeline.tokenization.spec import Spec
from pipeline.tokenization.words import words_of


def _lowercases(spec: Spec) -> bool:
    return {"type": "Lowercase"} in spec.normalizers


def _is_counted(spec: Spec, *, characters: bool) -> bool:
    """Whether it is built as prepad builds such a tokenizer."""
    own = counted_tokenizer(characters=characters, lowercase=_lowercases(spec))
    is_alike = (spec.normalizers, spec.splitters) == (steps(own.normalizer), steps(own.pre_tokenizer))
    return spec.model == "WordLevel" and is_alike and not spec.added and "unk" in spec.role_ids


def _vocabulary(spec: Spec) -> dict[str, int]:
    return dict(msgspec.json.decode(Path(spec.path).read_bytes())["model"]["vocab"])


class CharacterTable(Engine):
    name = "the character table"

    @classmethod
    def load(cls, spec: Spec) -> Self | None:
        return cls(spec) if _is_counted(spec, characters=True) else None

    def __init__(self, spec: Spec) -> None:
        ids = {ord(token): number for token, number in _vocabulary(spec).items() if len(token) == 1}
        self._lowercase, self._ids = _lowercases(spec), np.full(0x110000, spec.role_ids["unk"], np.int32)
        self._ids[list(ids)] = list(ids.values())

    def encode(self, texts: pa.Array) -> tuple[Ragged, np.ndarray]:
        points = code_points(normalized(texts, lowercase=self._lowercase))
        return points.with_values(self._ids.take(points.values)), NO_ROWS


class WordTable(WordCache):
    name = "the word table"

    @classmethod
    def load(cls, spec: Spec) -> Self | None:
        return cls(spec, WordCuts()) if _is_counted(spec, characters=False) else None

    def __init__(self, spec: Spec, cuts: WordCuts) -> None:
        super().__init__(spec, cuts)
        vocabulary, self._words = _vocabulary(spec), StringTable()
        self._words.add(pa.array(list(vocabulary), pa.large_string()))
        self._ids = np.fromiter(vocabulary.values(), np.int32, len(vocabulary))

    def encode_new(self, pieces: pa.Array) -> Ragged:
        words, groups = words_of(pieces, lowercase=_lowercases(self._spec))
        places = self._words.find(words)
        return Ragged(np.where(places == ABSENT, np.int32(self._spec.role_ids["unk"]), self._ids[places]), groups)

    def encode_uncached(self, texts: pa.Array) -> tuple[Ragged, np.ndarray]:
        return self.encode_new(texts), NO_ROWS
