"""GPT-2-style BPE on gigatoken, which is fast on any script, with or without spaces."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.ragged import Ragged, gather_spans, join_rows, to_arrow, utf8_of
from pipeline.tokenization.cuts import steps
from pipeline.tokenization.piece_cache import Encode
from pipeline.tokenization.reference import Reference

_SEPARATOR = "\uffff"  # Never assigned, so a row that holds it goes to the fallback.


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
    """Takes the rows on which it is known to agree with the reference, and hands `fallback` the others.

    A block goes in as one text with a token between its rows. The library's own batches come back as awkward arrays,
    and importing that takes as long as encoding 50 MB.
    """

    def __init__(self, reference: Reference, fallback: Encode) -> None:
        import gigatoken

        self._fallback, self._separator_id = fallback, reference.size
        # Added tokens have matching rules of their own. Their first two bytes are enough to find them.
        self._added = {token.encode()[:2] for token in reference.added_tokens()}
        saved: dict[str, Any] = msgspec.json.decode(reference.path.read_bytes(), type=dict[str, msgspec.Raw])
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        saved["added_tokens"] = [{"id": self._separator_id, "content": _SEPARATOR, "special": True} | flags]
        self._source = gigatoken.BytesSource
        self._engine = gigatoken.Tokenizer.from_json(msgspec.json.encode(saved | {"post_processor": None}))

    def __call__(self, texts: pa.Array) -> Ragged:
        utf8 = utf8_of(texts)
        doubtful = [_rows_with_new_characters(utf8), *(_rows_containing(utf8, start) for start in self._added)]
        rows = np.unique(np.concatenate(doubtful))
        lengths = utf8.lengths.copy()
        lengths[rows] = 0
        own = utf8.slices(np.arange(len(utf8)), 0, lengths) if len(rows) else utf8
        joined = join_rows(own, list(_SEPARATOR.encode())).values.tobytes()
        stream = self._engine.encode_batch_padded(self._source(joined), 0, parallel=False)[0][0].view(np.int32)
        ends = np.flatnonzero(stream == self._separator_id)
        counts = np.diff(ends, prepend=-1) - 1
        ids = Ragged.from_lengths(gather_spans(stream, ends - counts, counts), counts)
        return ids.replaced(rows, self._fallback(texts.take(to_arrow(rows)))) if len(rows) else ids


def _rows_containing(utf8: Ragged, start: bytes) -> np.ndarray:
    places = np.flatnonzero(utf8.values[: len(utf8.values) - len(start) + 1] == start[0])
    places = places[utf8.values[places + len(start) - 1] == start[-1]]
    return np.searchsorted(utf8.offsets, places, "right") - 1
