"""GPT-2-style BPE on gigatoken, which is fast on any script, with or without spaces."""

from string import digits
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.ragged import Ragged, to_arrow, utf8_of
from pipeline.tokenization.cuts import steps
from pipeline.tokenization.piece_cache import Encode
from pipeline.tokenization.reference import Reference
from pipeline.tokenization.words import rows_that_may_hold

_SEPARATOR = "\uffff"  # Never assigned, so a row that holds it goes to the fallback.
# gigatoken knows a newer Unicode, and takes for letters some code points that the reference calls unassigned.
_UNASSIGNED = r"\p{Cn}"
_COMPOSING = r"\p{M}\x{1160}-\x{11FF}\x{16D67}"  # NFC may join these to the character before.


def is_plain_byte_level(tokenizer: Any) -> bool:
    """The pipelines on which the tests compare gigatoken with the reference."""
    model, splitters = tokenizer.model, steps(tokenizer.pre_tokenizer)
    if splitters[:1] == [{"type": "Digits", "individual_digits": True}]:
        splitters = splitters[1:]
    return (
        type(model).__name__ == "BPE"
        and not (model.continuing_subword_prefix or model.end_of_word_suffix or model.ignore_merges)
        and steps(tokenizer.normalizer) in ([], [{"type": "NFC"}])
        and [(step["type"], step.get("use_regex"), step.get("add_prefix_space")) for step in splitters]
        == [("ByteLevel", True, False)]
    )


class _Bpe(msgspec.Struct):
    vocab: dict[str, int]
    merges: list[str | tuple[str, str]]


def _model_for_gigatoken(saved: msgspec.Raw, free_id: int) -> dict[str, Any]:
    """Bytes that the vocabulary lacks get the ids from `free_id` on."""
    from tokenizers.pre_tokenizers import ByteLevel

    model, alphabet = msgspec.json.decode(saved, type=_Bpe), set(ByteLevel.alphabet())
    if len(set(model.merges)) < len(model.merges) or len(set(model.vocab.values())) < len(model.vocab):
        raise ValueError("the two libraries rank a repeated merge or id differently")
    # The reference never gives a token that is spelled outside the alphabet. gigatoken would take it for raw bytes.
    vocabulary = {token: number for token, number in model.vocab.items() if alphabet.issuperset(token)}
    vocabulary |= {byte: number for number, byte in enumerate(alphabet.difference(vocabulary), free_id)}
    return {"type": "BPE", "vocab": vocabulary, "merges": model.merges}


def _for_gigatoken(reference: Reference, *, splits_digits: bool) -> bytes:
    """A tokenizer.json of the model alone, in which the separator takes the first free id."""
    saved: dict[str, Any] = msgspec.json.decode(reference.path.read_bytes(), type=dict[str, msgspec.Raw])
    saved["model"] = _model_for_gigatoken(saved["model"], reference.size + 1)
    # An added token parts the text around it, just as the Digits pre-tokenizer does.
    added = {digit: reference.token_id(digit) for digit in digits if splits_digits} | {_SEPARATOR: reference.size}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    saved["added_tokens"] = [{"id": added[text], "content": text, "special": True} | flags for text in added]
    saved |= {"normalizer": None, "pre_tokenizer": steps(reference.tokenizer.pre_tokenizer)[-1], "post_processor": None}
    return msgspec.json.encode(saved)


class ByteLevelEngine:
    """Takes the rows on which it is known to agree with the reference, and hands `fallback` the others.

    A block goes in as one text with a token between its rows. The library's own batches come back as awkward arrays,
    and importing that takes as long as encoding 50 MB.
    """

    def __init__(self, reference: Reference, fallback: Encode) -> None:
        import gigatoken
        from tokenizers import Regex
        from tokenizers.normalizers import Replace

        self._fallback, self._separator_id = fallback, reference.size
        self._added = reference.added_spellings()  # They have matching rules of their own.
        splits_digits = len(steps(reference.tokenizer.pre_tokenizer)) > 1
        self._normalize = reference.normalize if steps(reference.tokenizer.normalizer) else None
        doubtful = _UNASSIGNED + r"\p{N}" * splits_digits + _COMPOSING * bool(self._normalize)
        self._only_doubtful = Replace(Regex(f"[^{doubtful}]+"), "").normalize_str
        self._source = gigatoken.BytesSource
        self._engine = gigatoken.Tokenizer.from_json(_for_gigatoken(reference, splits_digits=splits_digits))

    def __call__(self, texts: pa.Array) -> Ragged:
        utf8 = utf8_of(texts)
        is_own = np.ones(len(texts), bool)
        is_own[self._rows_with_doubtful_characters(utf8)] = is_own[rows_that_may_hold(utf8, self._added)] = False
        nothing, separator = (pa.scalar(text, texts.type) for text in ("", _SEPARATOR))
        own = texts if is_own.all() else pc.if_else(to_arrow(is_own), texts, nothing)
        joined = pc.binary_join(pa.LargeListArray.from_arrays(to_arrow(np.array([0, len(own)])), own), separator)
        source = self._source(utf8_of(joined).values.tobytes())
        stream = self._engine.encode_batch_padded(source, 0, parallel=False)[0].ravel().view(np.int32)
        is_separator = stream == self._separator_id
        borders = np.concatenate([[-1], np.flatnonzero(is_separator), [len(stream)]])
        ids = Ragged.from_lengths(stream[~is_separator], np.diff(borders) - 1)
        if stream.max(initial=0) > self._separator_id:
            is_own &= ids.row_maxima() < self._separator_id
        rows = np.flatnonzero(~is_own)
        return ids.replaced(rows, self._fallback(texts.take(to_arrow(rows)))) if len(rows) else ids

    def _rows_with_doubtful_characters(self, utf8: Ragged) -> np.ndarray:
        beyond_ascii = np.flatnonzero(utf8.values >= 0x80)
        encoded = utf8.values[beyond_ascii]
        points = np.frombuffer(encoded.tobytes().decode().encode("utf-32-le"), np.uint32)
        present = "".join(map(chr, np.flatnonzero(np.bincount(points))))
        changed = [each for each in present if self._normalize(each) != each] if self._normalize else []
        is_doubtful = np.zeros(int(points.max(initial=0)) + 1, bool)
        is_doubtful[list(map(ord, [*self._only_doubtful(present), *changed]))] = True
        return np.searchsorted(utf8.offsets, beyond_ascii[encoded >= 0xC0][is_doubtful[points]], "right") - 1
