"""What is known about a tokenizer. It is found once and cached, so that a job need not load the reference to ask."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from pipeline.errors import InputError
from pipeline.tokenization.pretrained import CONFIG, MODEL, SENTENCEPIECE
from pipeline.tokenization.reference import Reference, open_reference

SPEC = "spec.json"
# For a SentencePiece-style BPE, gigatoken starts each call with an empty word cache, so that large blocks pay.
SENTENCEPIECE_BLOCK_BYTES = 16 << 20
SMALL_DATASET = 500_000  # bytes; for less, loading an engine may take longer than the work
Step = dict[str, Any]  # one normalizer or pre-tokenizer, as a tokenizer.json spells it


class AddedToken(Struct, frozen=True):
    """A token that is looked for in the text before the rest is tokenized."""

    id: int
    content: str
    single_word: bool
    lstrip: bool  # It swallows the white space before it.
    rstrip: bool
    normalized: bool  # It is looked for in the normalized text, not in the raw.


class SpecialTokens(Struct, frozen=True):
    """What goes around one text or two: `ids[0] text ids[1] (text ids[2])`, with the type id of each."""

    ids: list[list[int]]
    types: list[list[int]]
    text_types: list[int]
    swapped: bool = False  # The second text of a pair stands first.

    @classmethod
    def none(cls, texts: int) -> "SpecialTokens":
        return cls([[]] * (texts + 1), [[]] * (texts + 1), list(range(texts)))


class Bpe(Struct, frozen=True):
    """What decides how a BPE model can be run."""

    byte_fallback: bool
    ignore_merges: bool
    has_affixes: bool  # such as the `</w>` that ends a word
    repeats_ids: bool
    repeats_merges: bool
    is_plain_byte_level: bool  # It has every byte, and no token that bytes cannot spell.
    joins_letters_to_spaces: bool  # Some token holds a letter and then a `▁`.
    joins_words: bool  # Some token holds anything else and then a `▁`.


class Spec(Struct, frozen=True, dict=True, kw_only=True):
    model: str  # BPE, Unigram, WordPiece, WordLevel, or SentencePiece for a `.model` file
    size: int  # one more than the largest id
    role_ids: dict[str, int]  # of pad, unk, bos, eos and mask, where there are such
    role_tokens: dict[str, str]
    single: SpecialTokens | None  # None if the tokenizer's template leaves a text out or repeats it
    pair: SpecialTokens | None
    added: list[AddedToken] = []
    special_ids: list[int] = []
    normalizers: list[Step] = []
    splitters: list[Step] = []  # the pre-tokenizers
    bpe: Bpe | None = None
    awkward_strings: list[str] = []
    awkward_ids: list[list[int]] = []  # what the reference makes of those
    path: str = ""  # where the tokenizer's file lies now; not stored

    @cached_property
    def reference(self) -> Reference:
        return open_reference(Path(self.path))

    @cached_property
    def normalize(self) -> Callable[[str], str]:
        from tokenizers import Tokenizer

        empty_model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        saved = {"normalizer": {"type": "Sequence", "normalizers": self.normalizers}, "model": empty_model}
        return Tokenizer.from_buffer(msgspec.json.encode(saved)).normalizer.normalize_str if self.normalizers else str

    @cached_property
    def added_spellings(self) -> list[str]:
        """Each added token, raw and normalized."""
        raw = [token.content for token in self.added]
        return [*raw, *map(self.normalize, raw)]

    @property
    def block_bytes(self) -> int:
        """How much text it is best given at once; 0 if that does not matter."""
        return SENTENCEPIECE_BLOCK_BYTES if self.bpe and self.bpe.byte_fallback else 0

    def located(self, reference: Reference) -> "Spec":
        """For the file of this reference, which may be loaded already."""
        spec = msgspec.structs.replace(self, path=str(reference.path))
        vars(spec)["reference"] = reference
        return spec


def read_spec(folder: Path, files: Mapping[str, Path]) -> Spec:
    return msgspec.json.decode((folder / SPEC).read_bytes(), type=Spec).located(open_reference(model_file(files)))


def model_file(files: Mapping[str, Path]) -> Path:
    return files.get(MODEL) or files[SENTENCEPIECE]


def read_object(path: Path) -> dict[str, Any]:
    """One of the JSON files beside a tokenizer, less its nulls. Python wrote it, so it may hold `Infinity`."""
    try:
        return {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        raise InputError(f"{path}: not a valid JSON object.\nDownload or save the tokenizer again.") from None


def saved_config(files: Mapping[str, Path]) -> dict[str, Any]:
    """The settings that transformers saves beside a tokenizer. It reads the older files only for an older config."""
    config = read_object(files[CONFIG]) if CONFIG in files else {}
    if "added_tokens_decoder" in config:
        return config
    named, numbers = (
        read_object(files[name]) if name in files else {} for name in ("special_tokens_map.json", "added_tokens.json")
    )
    added = {str(number): {"content": token} for token, number in numbers.items()}
    return config | named | ({"added_tokens_decoder": added} if added else {})


def content_of(token: Any) -> str | None:
    """A config names a token by its text, or by an object that holds it."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
