"""GPT-2-style BPE on gigatoken, which is fast on any script, with or without spaces."""

import threading
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.ragged import Ragged, to_arrow, utf8_of
from pipeline.tokenization.cuts import steps
from pipeline.tokenization.piece_cache import Encode
from pipeline.tokenization.reference import Reference


def is_plain_byte_level(tokenizer: Any) -> bool:
    """The one pipeline on which the tests compare gigatoken with the reference."""
    from tokenizers.pre_tokenizers import ByteLevel

    model, splitters = tokenizer.model, steps(tokenizer.pre_tokenizer)
    return (
        type(model).__name__ == "BPE"
        and not (model.continuing_subword_prefix or model.end_of_word_suffix or model.ignore_merges)
        and not steps(tokenizer.normalizer)
        and [(step["type"], step.get("use_regex"), step.get("add_prefix_space")) for step in splitters]
        == [("ByteLevel", True, False)]
        and all(tokenizer.token_to_id(byte) is not None for byte in ByteLevel.alphabet())
    )


def _rows_with_new_characters(utf8: Ragged) -> np.ndarray:
    """gigatoken knows a newer Unicode, and takes for letters some code points that the reference calls unassigned."""
    from tokenizers import Regex
    from tokenizers.normalizers import Replace

    beyond_ascii = np.flatnonzero(utf8.values >= 0x80)
    encoded = utf8.values[beyond_ascii]
    points = np.frombuffer(encoded.tobytes().decode().encode("utf-32-le"), np.uint32)
    unknown = np.zeros(int(points.max(initial=0)) + 1, bool)
    unassigned = Replace(Regex(r"\P{Cn}+"), "").normalize_str("".join(map(chr, np.flatnonzero(np.bincount(points)))))
    unknown[list(map(ord, unassigned))] = True
    return np.searchsorted(utf8.offsets, beyond_ascii[encoded >= 0xC0][unknown[points]], "right") - 1


class ByteLevelEngine:
    """Takes the rows on which it is known to agree with the reference, and hands `fallback` the others."""

    def __init__(self, reference: Reference, fallback: Encode) -> None:
        self._reference, self._fallback = reference, fallback
        # Added tokens have matching rules of their own. Their first two bytes are enough to find them.
        self._added = {token.encode()[:2] for token in reference.added_tokens()}
        self._local = threading.local()
        self._engine()

    def _engine(self) -> Any:
        import gigatoken

        if not hasattr(self._local, "engine"):
            self._local.engine = gigatoken.Tokenizer.from_json(self._reference.path.read_bytes())
        return self._local.engine

    def __call__(self, texts: pa.Array) -> Ragged:
        import awkward as ak

        utf8 = utf8_of(texts)
        if not len(utf8.values):
            return self._fallback(texts)
        documents = ak.contents.ListOffsetArray(ak.index.Index64(utf8.offsets), ak.contents.NumpyArray(utf8.values))
        encoded = self._engine().encode_batch(ak.Array(documents), parallel=False).layout
        ids = Ragged(encoded.content.data.view(np.int32), np.asarray(encoded.offsets.data, np.int64))
        doubtful = [_rows_with_new_characters(utf8), *(_rows_containing(utf8, start) for start in self._added)]
        rows = np.unique(np.concatenate(doubtful))
        return ids.replaced(rows, self._fallback(texts.take(to_arrow(rows)))) if len(rows) else ids


def _rows_containing(utf8: Ragged, start: bytes) -> np.ndarray:
    places = np.flatnonzero(utf8.values[: len(utf8.values) - len(start) + 1] == start[0])
    places = places[utf8.values[places + len(start) - 1] == start[-1]]
    return np.searchsorted(utf8.offsets, places, "right") - 1
