"""A Unigram model's best paths, for many words at once.

Scores are added in the reference's order and precision, and a tie goes to the longer last token as it does there.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.ragged import Ragged, narrowed, offsets_of, positions_within, to_arrow

END = 0x110000  # No character. It closes each word, so that no token reaches into the next.
_UNKNOWN_PENALTY = 10.0
_NONE = -1


class _Level(NamedTuple):
    """The trie's nodes at one depth. Each array has a spare last place, for a text that has left the trie."""

    keys: pa.Array
    tokens: np.ndarray
    has_children: np.ndarray


def _keys(parents: np.ndarray, characters: np.ndarray) -> pa.Array:
    return to_arrow(parents.astype(np.int64) << 21 | characters)


class Lattice:
    def __init__(self, spellings: Ragged, scores: np.ndarray, unknown_id: int) -> None:
        """`spellings` holds the code points of each token."""
        self._scores = np.append(scores, scores.min() - _UNKNOWN_PENALTY)
        self._unknown_id, self._levels = unknown_id, list[_Level]()
        ids = np.flatnonzero(spellings.lengths)
        nodes = np.zeros_like(ids)
        while len(ids):
            depth = len(self._levels)
            coded = _keys(nodes, spellings.values[spellings.offsets[ids] + depth]).dictionary_encode()
            nodes, ends, size = coded.indices.to_numpy(), spellings.lengths[ids] == depth + 1, len(coded.dictionary) + 1
            tokens = np.full(size, _NONE, np.int32)
            np.maximum.at(tokens, nodes[ends], ids[ends])  # Of two tokens with one spelling, the last counts.
            ids, nodes = ids[~ends], nodes[~ends]
            self._levels.append(_Level(coded.dictionary, tokens, np.bincount(nodes, minlength=size) > 0))

    def _matches(self, characters: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The start, end and id of every token in the text, shortest first. An unknown character has id -1."""
        starts = np.flatnonzero(characters != END)
        nodes, found = np.zeros_like(starts), []
        for depth, level in enumerate(self._levels):
            if depth and not len(starts):
                break
            keys = _keys(nodes, characters[depth:].take(starts))
            nodes = pc.index_in(keys, value_set=level.keys).fill_null(_NONE).to_numpy()
            tokens = level.tokens.take(nodes)
            whole = np.flatnonzero(tokens != _NONE) if depth else slice(None)
            found.append((starts[whole], starts[whole] + (depth + 1), tokens[whole]))
            going_on = np.flatnonzero(level.has_children.take(nodes))
            starts, nodes = starts[going_on], nodes[going_on]
        starts, ends, tokens = map(np.concatenate, zip(*found, strict=True))
        return starts, ends, tokens

    def best_paths(self, words: Ragged) -> Ragged:
        """The ids of words that each hold at least one character, and then END."""
        starts, ends, tokens = self._matches(words.values)
        places = narrowed(positions_within(words.lengths)).take(starts)
        order = np.argsort(places, kind="stable")
        sources, targets, scores = starts.take(order), ends.take(order), self._scores.take(tokens.take(order))
        best = np.full(len(words.values), -np.inf)
        best[words.offsets[:-1]] = 0
        for first, last in pairwise(offsets_of(np.bincount(places)).tolist()):  # one place of every word at a time
            scores[first:last] += best.take(sources[first:last])
            np.maximum.at(best, targets[first:last], scores[first:last])
        winners = np.flatnonzero(scores == best.take(targets))
        last_match = np.full(len(best), _NONE)
        np.maximum.at(last_match, targets[winners], order[winners])

        on_path, at = np.zeros(len(best), bool), words.offsets[1:] - 1
        while len(at):
            on_path[at] = True
            at = starts[last_match[at]]
            at = at[last_match[at] != _NONE]
        path = np.flatnonzero(on_path)
        ids, offsets = tokens[last_match[path]], np.searchsorted(path, words.offsets)
        # Unknown characters in a row are one token.
        repeats = np.concatenate([[False], (ids[1:] == _NONE) & (ids[:-1] == _NONE), [False]])
        repeats[offsets] = False
        kept = np.flatnonzero(~repeats[: len(ids)])
        return Ragged(np.where(ids == _NONE, np.int32(self._unknown_id), ids)[kept], np.searchsorted(kept, offsets))
