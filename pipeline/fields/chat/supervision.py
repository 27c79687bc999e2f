"""From the characters that a model has to generate to its tokens."""

from pathlib import Path
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from pipeline.fields.chat.sandbox import Span
from pipeline.fields.chat.template import Rendered
from pipeline.ragged import Ragged
from pipeline.tokenization.encoder import Encoder
from pipeline.tokenization.spec import Spec


class _Vocabulary(msgspec.Struct):
    class Model(msgspec.Struct):
        vocab: dict[str, int]

    model: Model


_lengths: WeakKeyDictionary[Encoder, np.ndarray | None] = WeakKeyDictionary()


def _token_bytes(spec: Spec) -> np.ndarray | None:
    """The length of each token, for a tokenizer whose tokens spell out the text's bytes."""
    spells_bytes = any(step["type"] == "ByteLevel" and not step["add_prefix_space"] for step in spec.splitters)
    if not (spec.bpe and spells_bytes):
        return None
    vocabulary = msgspec.json.decode(Path(spec.path).read_bytes(), type=_Vocabulary).model.vocab
    lengths = np.zeros(spec.size, np.int32)
    lengths[list(vocabulary.values())] = list(map(len, vocabulary))
    for token in spec.added:
        lengths[token.id] = len(token.content.encode())
    return lengths


def supervised_tokens(encoder: Encoder, rendered: list[Rendered], text_bytes: np.ndarray, ids: Ragged) -> Ragged:
    """1 for each token that overlaps a span."""
    if encoder not in _lengths:
        _lengths[encoder] = _token_bytes(encoder.spec)
    ends = np.zeros(len(ids.values) + 1, np.int64)
    spelled_out = np.zeros(len(ids), bool)
    if (lengths := _lengths[encoder]) is not None:
        np.cumsum(lengths[ids.values], out=ends[1:])
        spelled_out = np.diff(ends[ids.offsets]) == text_bytes
    byte_spans: list[Span] = []
    token_spans: list[Span] = []
    rows = zip(rendered, spelled_out.tolist(), ends[ids.offsets].tolist(), ids.offsets.tolist(), strict=False)
    for (text, spans, _), is_spelled_out, base, first in rows:
        if is_spelled_out:
            for start, stop in spans:
                if not text.isascii():
                    start, stop = len(text[:start].encode()), len(text[:stop].encode())
                byte_spans.append((base + start, base + stop))
        elif spans:
            tokens = np.array(encoder.spec.reference.character_spans(text), np.int64).reshape(-1, 2)
            for start, stop in spans:
                token_spans.append((first + (tokens[:, 1] <= start).sum(), first + (tokens[:, 0] < stop).sum()))
    starts, stops = np.array(byte_spans, np.int64).reshape(-1, 2).T
    located = np.stack([np.searchsorted(ends, starts, "right") - 1, np.searchsorted(ends, stops)], 1)
    located = np.concatenate([located[starts < stops], np.array(token_spans, np.int64).reshape(-1, 2)])
    changes = np.zeros(len(ends), np.int8)
    np.add.at(changes, located[:, 0], 1)
    np.add.at(changes, located[:, 1], -1)
    return ids.with_values((np.cumsum(changes[:-1], dtype=np.int8) > 0).view(np.uint8))
