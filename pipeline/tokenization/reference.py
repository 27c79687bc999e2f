"""The libraries that define a tokenizer's ids: `tokenizers` and `sentencepiece`."""

from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.errors import InputError


class Reference:
    """A `tokenizer.json`, run by `tokenizers`. The file is loaded on first use."""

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

    def ids(self, texts: list[str]) -> list[list[int]]:
        tokenizer = self.tokenizer
        try:
            return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # A panic in Rust is no Exception.
            raise InputError(f"{self.path}: the tokenizer fails on this data ({error}).") from None

    def character_spans(self, text: str) -> list[tuple[int, int]]:
        """Where each token starts and ends."""
        return list(self.tokenizer.encode(text, add_special_tokens=False).offsets)

    def token_id(self, token: str) -> int | None:
        return self.tokenizer.token_to_id(token)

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

    def ids(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer.encode(texts, num_threads=1))

    def token_id(self, token: str) -> int | None:
        found = self.tokenizer.piece_to_id(token)
        return found if self.tokenizer.id_to_piece(found) == token else None

    def spell(self, ids: list[int]) -> list[str]:
        return [self.tokenizer.id_to_piece(token) if token < len(self.tokenizer) else f"<{token}>" for token in ids]

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode([token for token in ids if token < len(self.tokenizer)]))


def open_reference(path: Path) -> Reference:
    return SentencePieceReference(path) if path.suffix.lower() == ".model" else Reference(path)
