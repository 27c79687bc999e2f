"""The libraries that define a tokenizer's ids, and what they say about its special tokens."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.errors import InputError
from pipeline.ragged import Ragged, utf8_of

_BATCH_BYTES = 1 << 14  # The library keeps some hundred bytes a token, which is fastest while it fits the CPU's cache.
_USUAL_SPELLINGS = {
    "pad": ("<pad>", "[PAD]", "<|pad|>"),
    "unk": ("<unk>", "[UNK]"),
    "bos": ("<s>", "<bos>", "[CLS]", "<|begin_of_text|>", "<|endoftext|>"),
    "eos": ("</s>", "<eos>", "[SEP]", "<|end_of_text|>", "<|endoftext|>"),
}


class Frame(msgspec.Struct, frozen=True):
    """The special tokens around one text or two: `specials[0] A specials[1] (B specials[2])`."""

    specials: list[list[int]]
    special_types: list[list[int]]
    text_types: list[int]


def slices_of(texts: pa.Array, size: int) -> Iterator[pa.Array]:
    """Runs of whole texts, of about `size` bytes."""
    offsets = utf8_of(texts).offsets + 4 * np.arange(len(texts) + 1)
    cuts = np.unique(np.append(np.searchsorted(offsets, np.arange(0, offsets[-1], size)), len(texts)))
    return (texts[start:stop] for start, stop in pairwise(cuts))


class Reference:
    """A `tokenizer.json`, run by `tokenizers`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(self.path))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{self.path}: not a tokenizer.json that `tokenizers` can load ({error}).") from None
        # The file may carry settings from the run that saved it.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        return tokenizer

    @cached_property
    def size(self) -> int:
        # Its ids have no gaps, and its vocabulary is slow to list.
        if type(self.tokenizer.model).__name__ == "Unigram":
            last_added = max(self.tokenizer.get_added_tokens_decoder(), default=0)
            return int(max(self.tokenizer.get_vocab_size(with_added_tokens=False), last_added + 1))
        return int(max(self.tokenizer.get_vocab().values())) + 1

    def encode(self, texts: pa.Array) -> Ragged:
        blocks = [Ragged.from_lists([], np.int32)]
        blocks += [Ragged.from_lists(self._ids(some.to_pylist()), np.int32) for some in slices_of(texts, _BATCH_BYTES)]
        return Ragged.concat(blocks)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        try:
            return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:
            raise InputError(f"{self.path}: the tokenizer fails on this data ({error}).") from None

    def character_spans(self, text: str) -> np.ndarray:
        """[tokens, 2]: where each token starts and ends."""
        return np.array(self.tokenizer.encode(text, add_special_tokens=False).offsets, np.int64).reshape(-1, 2)

    def token_id(self, token: str) -> int | None:
        return self.tokenizer.token_to_id(token)

    def usual_id(self, role: str) -> int | None:
        return next((found for token in _USUAL_SPELLINGS[role] if (found := self.token_id(token)) is not None), None)

    def added_tokens(self) -> list[str]:
        return [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]

    def added_spellings(self) -> list[str]:
        """Some added tokens are looked for in the raw text, and some in the normalized."""
        return [*self.added_tokens(), *map(self.normalize, self.added_tokens())]

    @cached_property
    def normalize(self) -> Callable[[str], str]:
        return self.tokenizer.normalizer.normalize_str if self.tokenizer.normalizer else str

    def frame(self, texts: int) -> Frame:
        """Watch the post-processor at work, whichever kind it is."""
        probe = "a 1 " + self.tokenizer.decode(list(range(min(self.size, 300))))
        encoding = self.tokenizer.encode(*[probe] * texts)
        length = len(self.tokenizer.encode(probe, add_special_tokens=False))
        frame = Frame([[] for _ in range(texts + 1)], [[] for _ in range(texts + 1)], [0] * texts)
        seen = 0
        for token, type_id, added in zip(encoding.ids, encoding.type_ids, encoding.special_tokens_mask, strict=True):
            if added:
                frame.specials[seen // length].append(token)
                frame.special_types[seen // length].append(type_id)
            else:
                frame.text_types[seen // length] = type_id
                seen += 1
        return frame

    def spell(self, ids: list[int]) -> list[str]:
        return [self.tokenizer.id_to_token(token) or f"<{token}>" for token in ids]

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))


class SentencePieceReference(Reference):
    """A `.model` file, run by `sentencepiece` itself: converting it would change some ids."""

    @cached_property
    def tokenizer(self) -> Any:
        from sentencepiece import SentencePieceProcessor

        try:
            return SentencePieceProcessor(model_proto=self.path.read_bytes())
        except RuntimeError:
            raise InputError(f"{self.path}: not a SentencePiece model.") from None

    @cached_property
    def size(self) -> int:
        return len(self.tokenizer)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer.encode(texts, num_threads=1))

    def token_id(self, token: str) -> int | None:
        found = self.tokenizer.piece_to_id(token)
        return found if self.tokenizer.id_to_piece(found) == token else None

    def usual_id(self, role: str) -> int | None:
        found = getattr(self.tokenizer, f"{role}_id")()
        return found if found >= 0 else None

    def frame(self, texts: int) -> Frame:
        return Frame([[]] * (texts + 1), [[]] * (texts + 1), list(range(texts)))

    def spell(self, ids: list[int]) -> list[str]:
        return [self.tokenizer.id_to_piece(token) if token < self.size else f"<{token}>" for token in ids]

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode([token for token in ids if token < self.size]))


def open_reference(path: Path) -> Reference:
    return SentencePieceReference(path) if path.suffix.lower() == ".model" else Reference(path)
