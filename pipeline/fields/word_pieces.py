"""Tokenize text that is split into words already, and keep track of where each word lies."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from pipeline.fields.sequence import Cut
from pipeline.fields.tokenized import ProseField
from pipeline.ragged import Ragged, join_rows, positions_within, strings_of, utf8_of
from pipeline.tokenization.normalizing import normalized
from pipeline.tokenization.settings import Char


@dataclass(frozen=True)
class Words:
    counts: np.ndarray  # by row
    numbers: np.ndarray  # for each word of each example, its place among all the block's words
    starts: Ragged  # by example: token positions
    ends: Ragged


def spaced_as_in_sentences(words: pa.Array, groups: np.ndarray) -> pa.Array:
    """A space before each word but a sentence's first."""
    spaced = positions_within(np.diff(groups)) > 0
    spaces = Ragged.from_lengths(np.full(int(spaced.sum()), ord(" "), np.uint8), spaced)
    return strings_of(join_rows(spaces, utf8_of(words)))


def tokenize_words(field: ProseField, words: pa.Array, groups: np.ndarray) -> Ragged:
    """The ids of each word, as they are in the sentence joined by spaces. A word with no token gets unk."""
    if isinstance(field.tokenizer, Char) or field.encoder.spec.model == "SentencePiece":
        pieces = field.ids_of(words)  # These have no use for the space, or add it themselves.
    elif field.encoder.word_cuts:
        pieces = field.ids_of(spaced_as_in_sentences(words, groups))
    else:
        cleaned = normalized(words, lowercase=field.settings.lowercase, form=field.settings.normalize)
        pieces = _by_offsets(field, cleaned.to_pylist(), groups)
    empty, vocabulary = pieces.lengths == 0, field.vocabulary
    if not empty.any():
        return pieces
    stand_in = vocabulary.pad_id if vocabulary.unk_id is None else vocabulary.unk_id
    return join_rows(pieces, Ragged.from_lengths(np.full(int(empty.sum()), stand_in, np.int32), empty))


def _by_offsets(field: ProseField, words: list[str], groups: np.ndarray) -> Ragged:
    """For tokenizers that may look across words: a token belongs to the word that it ends in."""
    sentences, encoder = [words[start:stop] for start, stop in pairwise(groups)], field.encoder
    texts = [" ".join(sentence) for sentence in sentences]
    counts = [np.zeros(0, np.int64)]
    for sentence, text in zip(sentences, texts, strict=True):
        word_ends = np.cumsum([len(word) + 1 for word in sentence]) - 1
        owners = np.searchsorted(word_ends, [end for _, end in encoder.spec.reference.character_spans(text)])
        counts.append(np.bincount(owners, minlength=len(sentence)))
    ids = encoder.encode(pa.array(texts, pa.large_string()), field.tally)
    return Ragged.from_lengths(ids.values, np.concatenate(counts))


def locate_words(pieces: Ragged, groups: np.ndarray, cut: Cut, specials_before: int) -> Words:
    """A word belongs to the example that holds its first token."""
    begin = pieces.offsets[groups[cut.rows]] + cut.starts
    end = begin + cut.lengths
    first = np.searchsorted(pieces.offsets[:-1], begin)
    counts = np.searchsorted(pieces.offsets[:-1], end) - first
    numbers = np.repeat(first, counts) + positions_within(counts)
    shift = np.repeat(specials_before - begin, counts)
    starts = Ragged.from_lengths(pieces.offsets[numbers] + shift, counts)
    ends = starts.with_values(np.minimum(pieces.offsets[numbers + 1], np.repeat(end, counts)) + shift)
    return Words(np.diff(groups), numbers, starts, ends)
