"""BPE on gigatoken, which is fast on any script, with or without spaces."""

import os
import re
import threading
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from pipeline.ragged import Ragged, strings_of, to_numpy, to_strings, utf8_of
from pipeline.tokenization.characters import DoubtfulCharacters, code_points, is_in
from pipeline.tokenization.cuts import find_word_cuts
from pipeline.tokenization.engines.base import Engine, first_difference, slices_of
from pipeline.tokenization.engines.bpe_files import (
    SINGLE_DIGITS,
    adapted,
    check_family,
    doubtful_ids,
    has_space_at_an_end,
    takes_only_normalized_text,
)
from pipeline.tokenization.engines.dense_text import SEPARATOR, PhraseSplitter, is_dense, is_spaced, split_at_spaces
from pipeline.tokenization.normalizing import depends_on_unicode_version
from pipeline.tokenization.spec import SENTENCEPIECE_BLOCK_BYTES, Bpe, Spec

# Up to this size, a call stays on the calling thread, with a word cache that no other thread is using.
_CALL_BYTES = 2 << 20
_MOST_CACHED_BYTES = 48 << 20  # of new words, which then take about 300 MB
_COMPOSING = r"\p{M}\x{1160}-\x{11FF}\x{16D67}"  # NFC may join these to the character before.
_IMPORTED_BY = os.getpid()
Encode = Callable[[pa.Array], tuple[Ragged, np.ndarray]]


@lru_cache(1)
def _parsed(content: bytes) -> Any:
    import awkward  # noqa: F401 (gigatoken's batches need it, and threads must not import it at once)
    import gigatoken

    return gigatoken.Tokenizer.from_json(content)


def preload(path: Path) -> None:
    """Parse a file before its spec is known. `Gigatoken.load` uses the result unless the file must be adapted."""
    _parsed(path.read_bytes())


def _batch(tokenizer: Any, utf8: Ragged, *, parallel: bool) -> Ragged:
    import awkward
    from awkward.contents import ListOffsetArray, NumpyArray

    data = NumpyArray(utf8.values, parameters={"__array__": "byte"})
    rows = ListOffsetArray(awkward.index.Index64(utf8.offsets), data, parameters={"__array__": "bytestring"})
    found = tokenizer.encode_batch(awkward.Array(rows), parallel=parallel).layout
    return Ragged(np.asarray(found.content.data).view(np.int32), np.asarray(found.offsets.data))


class Gigatoken(Engine):
    name = "gigatoken"
    loads_slowly = True

    @classmethod
    def load(cls, spec: Spec) -> Self | None:
        if spec.bpe is None:
            return None
        check_family(spec, spec.bpe)
        return cls(spec, spec.bpe)

    def __init__(self, spec: Spec, bpe: Bpe) -> None:
        self._spec, self._bpe, self._is_byte_level = spec, bpe, not bpe.byte_fallback
        self.slice_bytes = Engine.slice_bytes if self._is_byte_level else 2 * SENTENCEPIECE_BLOCK_BYTES
        self._lacks_bytes = self._is_byte_level and not bpe.is_plain_byte_level
        self._characters = DoubtfulCharacters(self._is_doubtful)
        self._space_ids = [token.id for token in spec.added if has_space_at_an_end(token, spec)]
        self._left_stripping_ids = [token.id for token in spec.added if token.lstrip and self._space_ids]
        self._doubtful_ids = doubtful_ids(spec)
        self._lock = threading.RLock()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._tokenizer: Any = None  # The old one goes first.
        try:
            self._tokenizer, self._cached_bytes = _parsed(adapted(self._spec, self._bpe)), 0
        finally:
            _parsed.cache_clear()

    def encode(self, texts: pa.Array) -> tuple[Ragged, np.ndarray]:
        utf8 = utf8_of(texts)
        if not self._is_byte_level:
            ids = _batch(self._tokenizer, utf8, parallel=False)
            return ids, self._doubtful_rows(ids)
        if not is_dense(utf8):
            return self._encode_as_it_is(texts)
        with self._lock:
            way = self._by_words if is_spaced(utf8) else self._by_phrases
        return (way or self._encode_as_it_is)(texts)

    def _ids(self, utf8: Ragged) -> Ragged:
        with self._lock:
            # gigatoken keeps every word that it has met, and a script without spaces has many new ones.
            self._cached_bytes += len(utf8.values) // (4 if is_dense(utf8) and not is_spaced(utf8) else 32)
            if self._cached_bytes > _MOST_CACHED_BYTES:
                self._start_afresh()
            tokenizer = self._tokenizer
        # Without `parallel`, threads wait for one cache. With it, a forked child would wait for its parent's threads.
        parallel, calls = os.getpid() == _IMPORTED_BY, slices_of(strings_of(utf8), _CALL_BYTES)
        return Ragged.concat([_batch(tokenizer, utf8_of(some), parallel=parallel) for some in calls])

    def _encode_as_it_is(self, texts: pa.Array) -> tuple[Ragged, np.ndarray]:
        ids = self._ids(utf8_of(texts))
        return ids, np.union1d(self._doubtful_rows(ids), self._characters.rows(texts))

    def _if_exact(self, way: Encode) -> Encode | None:
        """A way with dense text, if the tokenizer's components allow cuts and the awkward strings come out right."""
        spec, cuts = self._spec, find_word_cuts(self._spec)
        is_in_the_way = re.compile("[^\x02-\x7f｜▁]|[｜▁]$").search  # DeepSeek's added tokens hold these two.
        if not (cuts and cuts.punctuation) or any(map(is_in_the_way, spec.added_spellings)):
            return None
        return way if first_difference(spec, *way(to_strings(spec.awkward_strings))) is None else None

    @cached_property
    def _by_words(self) -> Encode | None:
        """Each distinct word is normalized and encoded once."""

        def encode(texts: pa.Array) -> tuple[Ragged, np.ndarray]:
            words, groups = split_at_spaces(utf8_of(texts))
            coded = strings_of(words).dictionary_encode()
            if not len(coded):
                return self._encode_as_it_is(texts)
            (ids, declined), codes = self._encode_as_it_is(coded.dictionary), to_numpy(coded.indices)
            rows = Ragged(codes, groups).row_of(np.flatnonzero(np.isin(codes, declined)))
            return ids.take(codes).merged(groups), np.unique(rows)

        return self._if_exact(encode)

    @cached_property
    def _by_phrases(self) -> Encode | None:
        """See `dense_text`."""
        vocabulary: dict[int, bytes] = self._tokenizer.vocab
        holders = [number for number, token in vocabulary.items() if SEPARATOR in token]
        if len(holders) != 1 or holders[0] >= self._spec.size:
            return None
        splitter = PhraseSplitter(vocabulary.values(), self._only_whole_words(vocabulary))

        def encode(texts: pa.Array) -> tuple[Ragged, np.ndarray]:
            utf8, characters = utf8_of(texts), code_points(texts)
            ids = self._ids(splitter.with_separators(utf8, characters))
            is_separator = ids.values == holders[0]
            offsets = ids.offsets - np.searchsorted(np.flatnonzero(is_separator), ids.offsets)
            ids = Ragged(ids.values.compress(~is_separator), offsets)
            spelled = utf8.row_of(np.flatnonzero(utf8.values == ord(SEPARATOR)))
            declined = [spelled, self._doubtful_rows(ids), self._characters.rows_among(characters)]
            return ids, np.unique(np.concatenate(declined))

        return self._if_exact(encode)

    def _only_whole_words(self, vocabulary: dict[int, bytes]) -> list[bytes]:
        """Under `ignore_merges`, a word may be a token that no merges lead to. These are the Chinese ones."""
        if not self._bpe.ignore_merges:
            return []
        spelled = {
            number: token.decode(errors="replace") for number, token in vocabulary.items() if not token.isascii()
        }
        chinese = {
            number: text for number, text in spelled.items() if re.fullmatch("[^\ufffd]*[一-\u9fff][^\ufffd]*", text)
        }
        # One more rare ideograph makes a word that the vocabulary lacks, and so one that is merged.
        merged = self._ids(utf8_of(to_strings([text + "龥" for text in chinese.values()] or ["龥"])))
        return [vocabulary[number] for row, number in enumerate(chinese) if merged[row][0] != number]

    def _doubtful_rows(self, rows: Ragged) -> np.ndarray:
        ids, places = rows.values, [np.zeros(0, np.int64)]
        if self._lacks_bytes and ids.max(initial=0) >= self._spec.size:
            places.append(np.flatnonzero(ids >= self._spec.size))
        if self._doubtful_ids:
            places.append(np.flatnonzero(np.isin(ids, self._doubtful_ids, kind="sort")))
        if self._left_stripping_ids:  # Such a token may have swallowed the added white space before it.
            stripping = np.flatnonzero(np.isin(ids, self._left_stripping_ids, kind="sort"))
            places.append(stripping[np.isin(ids[stripping - 1], self._space_ids)])
        return np.unique(rows.row_of(np.concatenate(places)))

    def _is_doubtful(self, character: str) -> bool:
        spec = self._spec
        # gigatoken knows a newer Unicode, and takes for letters some code points that the reference calls unassigned.
        if is_in(character, r"\p{Cn}") or (SINGLE_DIGITS in spec.splitters and is_in(character, r"\p{N}")):
            return True
        if not spec.normalizers:
            return False
        if takes_only_normalized_text(spec):
            return is_in(character, _COMPOSING) or spec.normalize(character) != character
        return depends_on_unicode_version(character, "NFC")
