"""A tokenizer, ready to run on Arrow strings by the fastest way that gives the reference's ids."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.config.fields import Char, Counted, Jieba, Pretrained, TokenizerSettings
from pipeline.errors import InputError
from pipeline.layout import Vocabulary
from pipeline.ragged import Ragged
from pipeline.tokenization.byte_level import ByteLevelEngine, is_plain_byte_level
from pipeline.tokenization.counting import words_of
from pipeline.tokenization.cuts import Cuts, find_cuts
from pipeline.tokenization.piece_cache import Encode, PieceCache
from pipeline.tokenization.pretrained import MODEL, SENTENCEPIECE
from pipeline.tokenization.reference import Frame, SentencePieceReference, open_reference
from pipeline.tokenization.string_table import ABSENT, StringTable
from pipeline.tokenization.unigram import UnigramEngine, is_plain_unigram
from pipeline.tokenization.words import code_points, lowercased, segmented

PAD, UNK, BOS, EOS, BLANK = range(5)
_WORTH_AN_ENGINE = 200_000  # bytes in all; for less, loading one takes longer than the work
_WORTH_A_CALL = 10_000


def special_tokens(settings: TokenizerSettings) -> list[str]:
    return ["<pad>", "<unk>", "<bos>", "<eos>", *["<blank>"] * settings.blank]


class _OnceWorthIt:
    """An engine that takes over from `slower` when there is enough text."""

    def __init__(self, load: Callable[[], Encode], slower: Encode) -> None:
        self._load, self._slower, self._bytes = load, slower, 0

    @cached_property
    def engine(self) -> Encode:
        try:
            return self._load()
        except Exception:  # It refuses some valid files, and gigatoken has no error type of its own.
            return self._slower

    def __call__(self, texts: pa.Array) -> Ragged:
        self._bytes += texts.nbytes
        is_worth_it = self._bytes > _WORTH_AN_ENGINE and texts.nbytes > _WORTH_A_CALL
        return self.engine(texts) if is_worth_it else self._slower(texts)


class Encoder:
    """`encode` gives the ids of texts without special tokens; `frame` says which go around them."""

    def __init__(self, settings: TokenizerSettings, files: Mapping[str, Path]) -> None:
        self.settings, self.files = settings, files
        self.reference = open_reference(files.get(MODEL) or files[SENTENCEPIECE])
        self.cuts: Cuts | None = None
        self._encode: Encode = self.reference.encode
        if isinstance(settings, Counted):
            self.cuts = Cuts()
            self._encode = self._characters if isinstance(settings, Char) else PieceCache(self.cuts, self._words)
        elif not isinstance(self.reference, SentencePieceReference):
            tokenizer = self.reference.tokenizer
            if is_plain_unigram(tokenizer):
                self._encode = _OnceWorthIt(partial(UnigramEngine, self.reference), self._encode)
            if cuts := find_cuts(self.reference):
                self.cuts, self._encode = cuts, PieceCache(cuts, self._encode)
            if is_plain_byte_level(tokenizer):
                self._encode = _OnceWorthIt(partial(ByteLevelEngine, self.reference, self._encode), self._encode)

    def encode(self, texts: pa.Array) -> Ragged:
        return self._encode(segmented(texts) if isinstance(self.settings, Jieba) else texts)

    def encode_words(self, words: pa.Array) -> Ragged:
        """For text that has been split into words already, and so must not be segmented again."""
        return self._encode(words)

    @cached_property
    def _tokens(self) -> pa.Array:
        """A counted vocabulary, in id order."""
        return pa.array(list(msgspec.json.decode(self.files[MODEL].read_bytes())["model"]["vocab"]), pa.large_string())

    @cached_property
    def _word_ids(self) -> StringTable:
        table = StringTable()
        table.add(self._tokens)
        return table

    def _words(self, pieces: pa.Array) -> Ragged:
        assert isinstance(self.settings, Counted)
        words, groups = words_of(pieces, self.settings)
        ids = self._word_ids.find(words)
        return Ragged(np.where(ids == ABSENT, UNK, ids).astype(np.int32), groups)

    @cached_property
    def _character_ids(self) -> np.ndarray:
        first = len(special_tokens(self.settings))
        table = np.full(0x110000, UNK, np.int32)
        table[code_points(self._tokens[first:]).values] = np.arange(first, len(self._tokens))
        return table

    def _characters(self, texts: pa.Array) -> Ragged:
        assert isinstance(self.settings, Counted)
        points = code_points(lowercased(texts) if self.settings.lowercase else texts)
        return points.with_values(self._character_ids.take(points.values))

    def frame(self, texts: int) -> Frame:
        if isinstance(self.settings, Pretrained):
            return self.reference.frame(texts)
        return Frame([[]] * (texts + 1), [[]] * (texts + 1), list(range(texts)))

    @cached_property
    def config(self) -> dict[str, Any]:
        """What transformers saves beside a tokenizer."""
        merged: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if name in self.files:
                import json

                try:
                    merged |= {k: v for k, v in json.loads(self.files[name].read_bytes()).items() if v is not None}
                except (ValueError, AttributeError):
                    raise InputError(f"{self.files[name]}: not a valid JSON object.") from None
        return merged

    def special_token(self, role: str) -> str | None:
        token = self.config.get(f"{role}_token")
        return token.get("content") if isinstance(token, dict) else token

    def _special_id(self, role: str) -> int | None:
        token = self.special_token(role)
        found = self.reference.token_id(token) if token else None
        return self.reference.usual_id(role) if found is None else found

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if not isinstance(self.settings, Pretrained):
            size = len(self._tokens) if isinstance(self.settings, Counted) else self.reference.size
            return Vocabulary(size, PAD, UNK, BOS, EOS, BLANK if self.settings.blank else None)
        pad, unk, bos, eos = map(self._special_id, ("pad", "unk", "bos", "eos"))
        size, blank = self.reference.size, self.settings.blank
        return Vocabulary(size + blank, (eos or 0) if pad is None else pad, unk, bos, eos, size if blank else None)
