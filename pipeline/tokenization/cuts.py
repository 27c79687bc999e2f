"""Where a text can be cut so that its pieces, tokenized one by one, give the ids of the whole.

Only pipelines made of the components listed here are vouched for. Any other runs on the reference.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from pipeline.ragged import Ragged
from pipeline.tokenization.reference import Reference

_SPACES = " \n\t"
_PUNCTUATION = ',.;:!?")('
# Normalizers whose effect on a character never reaches past an ASCII character.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}
_DROP_SPACES = {"WhitespaceSplit", "Whitespace", "BertPreTokenizer"}
# Llama 3 and GPT-4, and Qwen with single digits.
_SPLIT_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
}
ESCAPE_SPECIALS = r"<(?=(?:pad|bos|eos|blank)>)"  # See `fitting`.


@dataclass(frozen=True)
class Cuts:
    spaces: str = _SPACES  # Cut before these, after a visible character.
    punctuation: str = ""  # Cut before these, after an ASCII letter.
    ideographs: bool = False  # Cut before U+5000 to U+9FFF.
    # Whether a cut after this piece is safe. It is asked unless the piece ends in ASCII other than `doubtful_endings`.
    ends_safely: Callable[[str], bool] = lambda piece: True
    doubtful_endings: str = ""

    def split(self, texts: Ragged) -> tuple[Ragged, np.ndarray]:
        """The pieces of UTF-8 texts, and the offsets that group the pieces by text."""
        data = texts.values
        starts = np.zeros(len(data) + 1, bool)
        before, after = data[:-1], data[1:]
        inner = starts[1:-1]
        np.logical_and(_among(after, self.spaces), before > 32, out=inner)
        if self.punctuation:
            inner |= _among(after, self.punctuation) & ((before | 32) - np.uint8(ord("a")) < 26)
        if self.ideographs:
            inner |= after - np.uint8(0xE5) < 5
        starts[texts.offsets] = True
        offsets = np.flatnonzero(starts)
        return Ragged(data, offsets), np.searchsorted(offsets, texts.offsets)


def _among(data: np.ndarray, characters: str) -> np.ndarray:
    found = data == ord(characters[0])
    for character in characters[1:]:
        found |= data == ord(character)
    return found


def steps(component: Any) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer as a flat list of settings."""
    if component is None:
        return []
    state: dict[str, Any] = component if isinstance(component, dict) else msgspec.json.decode(component.__getstate__())
    if state["type"] != "Sequence":
        return [state]
    return [step for child in state.get("normalizers") or state.get("pretokenizers") or [] for step in steps(child)]


def _splitter_cuts(splitters: list[dict[str, Any]], tokenizer: Any) -> tuple[str, str] | None:
    """The spaces and the punctuation that the pre-tokenizer always cuts before."""
    if not splitters or any(step.get("prepend_scheme") == "first" for step in splitters[1:]):
        return None
    first, kinds = splitters[0], [step["type"] for step in splitters]
    if kinds[0] in _DROP_SPACES:
        return _SPACES, "" if kinds[0] == "WhitespaceSplit" else _PUNCTUATION
    if kinds in (["ByteLevel"], ["Digits", "ByteLevel"]) and splitters[-1]["use_regex"]:
        return (" ", "") if splitters[-1]["add_prefix_space"] else (_SPACES, _PUNCTUATION)
    if kinds == ["Split", "ByteLevel"] and first["pattern"].get("Regex") in _SPLIT_PATTERNS:
        return (" ", _PUNCTUATION) if first["behavior"] == "Isolated" and not first["invert"] else None
    if kinds == ["Metaspace"] and (first["split"] or _merges_stay_in_words(tokenizer, first["replacement"])):
        return " ", ""
    return None


def _merges_stay_in_words(tokenizer: Any, space: str) -> bool:
    """For BPE on unsplit text, as in Llama 2. Not for Unigram: how its scores round depends on the words before."""
    model = tokenizer.model
    if type(model).__name__ != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    return not model.ignore_merges and space in vocabulary and not any(space in t.lstrip(space) for t in vocabulary)


def _keeps_space_cuts(step: dict[str, Any], splitters: list[dict[str, Any]]) -> bool:
    if step["type"] == "Strip":
        return not step["strip_left"]
    if step["type"] == "Replace":
        marks = [each["replacement"] for each in splitters if each["type"] == "Metaspace" and each["split"]]
        folds_spaces = step["pattern"] == {"Regex": " {2,}"} and step["content"] in (" ", *marks)
        return folds_spaces or step["pattern"] == {"Regex": ESCAPE_SPECIALS}
    return step["type"] in _LOCAL_NORMALIZERS or step["type"] == "Precompiled"


def find_cuts(reference: Reference) -> Cuts | None:
    tokenizer, normalize = reference.tokenizer, reference.normalize
    normalizers, splitters = steps(tokenizer.normalizer), steps(tokenizer.pre_tokenizer)
    found = _splitter_cuts(splitters, tokenizer)
    if found is None or not all(_keeps_space_cuts(step, splitters) for step in normalizers):
        return None
    added = list(tokenizer.get_added_tokens_decoder().values())
    spellings = reference.added_spellings()
    if any(token.single_word for token in added) or any(re.search(r"\S\s", text) for text in spellings):
        return None
    spaces = "".join(space for space in found[0] if re.fullmatch(r"a\sa", normalize(f"a{space}a")))
    local = all(step["type"] in _LOCAL_NORMALIZERS for step in normalizers)
    punctuation = "".join(mark for mark in found[1] if local and not any(mark in text for text in spellings))
    ideographs = (
        [step.get("handle_chinese_chars") for step in normalizers] == [True]
        and splitters[0]["type"] in _DROP_SPACES
        and all(text.isascii() for text in spellings)
    )
    swallow_spaces = tuple(token.content for token in added if token.rstrip)
    if any(token.rstrip and token.normalized and normalizers for token in added) or not spaces:
        return None
    marks = {step["replacement"] for step in splitters if step["type"] == "Metaspace"}
    drops_spaces = local and splitters[0]["type"] in _DROP_SPACES

    def ends_safely(piece: str) -> bool:
        """Not if it ends in white space once it is normalized: the run would be split across two pieces."""
        if piece.endswith(swallow_spaces):
            return False
        if drops_spaces:
            return True
        text = normalize(piece + " a")
        return len(text) > 2 and text.endswith(" a") and not text[-3].isspace() and text[-3] not in marks

    doubtful = "".join(text[-1] for text in swallow_spaces) + "".join(marks)
    return Cuts(spaces, punctuation, ideographs, ends_safely, doubtful)
