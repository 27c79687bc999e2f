"""Where a text can be cut so that its pieces, tokenized one by one, give the ids of the whole.

`WordCuts` cuts at every word, for the word cache. `RowCuts` cuts a long row into a few stretches, so that a slow
engine gets only the stretch that a fast one doubts. Both know only the components that are listed here.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.ragged import Ragged, offsets_of, to_strings, utf8_of
from pipeline.tokenization.normalizing import FINAL_SIGMA
from pipeline.tokenization.spec import Spec, Step
from pipeline.tokenization.words import ESCAPE_SPECIALS

STRETCH_CHARACTERS = 1000
_LONGEST_TOKEN = 100  # characters; more than any added token has
_SPACES = " \n\t"
_PUNCTUATION = ',.;:!?")('
# Normalizers whose effect on a character never reaches past an ASCII character.
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}
_DROP_SPACES = {"WhitespaceSplit", "Whitespace", "BertPreTokenizer"}

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# For each family, the patterns of its Split pre-tokenizers in order.
PATTERNS = {
    "Llama 3": [rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"],
    "Qwen": [rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"],
    "Qwen 3.5": [rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"],
    "o200k": [
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
    ],
    "Tekken": [
        rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
    ],
    "DeepSeek": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        # Its file has the line ends themselves, where the others have their escapes.
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}".replace(r"\r\n", "\r\n"),
    ],
}
SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
LEADING_MARK = {"type": "Prepend", "prepend": "▁"}
# Gemma has this after SPACE_TO_MARK, where it finds no space to split at.
IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


@dataclass(frozen=True)
class WordCuts:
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


@dataclass(frozen=True)
class RowCuts:
    place: re.Pattern[str]  # A stretch ends where this matches, and the next begins after the match.
    ends_safely: Callable[[str], bool]

    def split(self, texts: pa.Array, length: int = STRETCH_CHARACTERS) -> tuple[pa.Array, np.ndarray]:
        """Stretches of `length` characters or a little more, and the offsets that group them by text."""
        if utf8_of(texts).lengths.max(initial=0) <= 2 * length:
            return texts, np.arange(len(texts) + 1)
        rows = [list(self._stretches(text, length)) for text in texts.to_pylist()]
        stretches = to_strings([stretch for row in rows for stretch in row])
        return stretches, offsets_of(np.array(list(map(len, rows))))

    def _stretches(self, text: str, length: int) -> Iterator[str]:
        start, search_from = 0, length
        while cut := self.place.search(text, search_from):
            if self.ends_safely(text[max(start, cut.start() - _LONGEST_TOKEN) : cut.start()]):
                yield text[start : cut.start()]
                start = cut.end()
            search_from = cut.end() + length
        yield text[start:]


def _among(data: np.ndarray, characters: str) -> np.ndarray:
    found = data == ord(characters[0])
    for character in characters[1:]:
        found |= data == ord(character)
    return found


def split_patterns(splitters: list[Step]) -> list[str] | None:
    """The patterns of Splits that lose no text and are followed by a plain ByteLevel; otherwise None."""
    *splits, last = splitters or [{}]
    # Keeping only the matches is the same, since one pattern of these families matches all text.
    behaviours = [("Isolated", False), ("Removed", True)] if len(splits) == 1 else [("Isolated", False)]
    if not splits or (last["type"], last.get("use_regex"), last.get("add_prefix_space")) != ("ByteLevel", False, False):
        return None
    if all(step["type"] == "Split" and (step["behavior"], step["invert"]) in behaviours for step in splits):
        return [step["pattern"].get("Regex", "") for step in splits]
    return None


def _runs_on_unsplit_text(spec: Spec) -> bool:
    """Whether BPE sees a text as one word, and would merge its parts alike. Unigram would round scores otherwise."""
    return spec.bpe is not None and not (spec.bpe.has_affixes or spec.bpe.ignore_merges)


def _splitter_cuts(spec: Spec) -> tuple[str, str] | None:
    """The spaces and the punctuation that the pre-tokenizer always cuts before."""
    splitters, kinds = spec.splitters, [step["type"] for step in spec.splitters]
    if not splitters or any(step.get("prepend_scheme") == "first" for step in splitters[1:]):
        return None
    if kinds[0] in _DROP_SPACES:
        return _SPACES, "" if kinds[0] == "WhitespaceSplit" else _PUNCTUATION
    if kinds in (["ByteLevel"], ["Digits", "ByteLevel"]) and splitters[-1]["use_regex"]:
        return (" ", "") if splitters[-1]["add_prefix_space"] else (_SPACES, _PUNCTUATION)
    if split_patterns(splitters) in PATTERNS.values():
        return " ", _PUNCTUATION
    if kinds == ["Metaspace"]:
        keeps_words_apart = spec.bpe and not spec.bpe.joins_words and splitters[0]["replacement"] == "▁"
        return (" ", "") if splitters[0]["split"] or (_runs_on_unsplit_text(spec) and keeps_words_apart) else None
    return None


def _is_local(step: Step) -> bool:
    return step["type"] in _LOCAL_NORMALIZERS or step.get("pattern") == {"Regex": FINAL_SIGMA}


def _keeps_space_cuts(step: Step, splitters: list[Step]) -> bool:
    if step["type"] == "Strip":
        return not step["strip_left"]
    if step.get("pattern") == {"Regex": " {2,}"}:
        marks = [each["replacement"] for each in splitters if each["type"] == "Metaspace" and each["split"]]
        return step["content"] in (" ", *marks)
    return _is_local(step) or step["type"] == "Precompiled" or step.get("pattern") == {"Regex": ESCAPE_SPECIALS}


def find_word_cuts(spec: Spec) -> WordCuts | None:
    normalizers, splitters, normalize = spec.normalizers, spec.splitters, spec.normalize
    found, spellings = _splitter_cuts(spec), spec.added_spellings
    if found is None or not all(_keeps_space_cuts(step, splitters) for step in normalizers):
        return None
    if any(token.single_word for token in spec.added) or any(re.search(r"\S\s", text) for text in spellings):
        return None
    spaces = "".join(space for space in found[0] if re.fullmatch(r"a\sa", normalize(f"a{space}a")))
    if not spaces or (normalizers and any(token.rstrip and token.normalized for token in spec.added)):
        return None
    local = all(map(_is_local, normalizers))
    marks = {step["replacement"] for step in splitters if step["type"] == "Metaspace"}
    # An added token may be made of white space, which then counts although the pre-tokenizer would drop it.
    spaces_count = not local or splitters[0]["type"] not in _DROP_SPACES or any(re.search(r"\s", s) for s in spellings)
    swallow_spaces = tuple(token.content for token in spec.added if token.rstrip)

    def ends_safely(piece: str) -> bool:
        """Not if it ends in white space once it is normalized: the run would be split across two pieces."""
        if piece.endswith(swallow_spaces):
            return False
        if not spaces_count:
            return True
        own = normalize(piece + "0")[:-1]  # The digit keeps white space from being stripped or folded.
        return bool(own) and not own[-1].isspace() and own[-1] not in marks and normalize(piece + " 0") == own + " 0"

    return WordCuts(
        spaces=spaces,
        punctuation="".join(mark for mark in found[1] if local and not any(mark in text for text in spellings)),
        ideographs=[step.get("handle_chinese_chars") for step in normalizers] == [True]
        and not spaces_count
        and all(text.isascii() for text in spellings),
        ends_safely=ends_safely,
        doubtful_endings="".join(text[-1] for text in swallow_spaces) + "".join(marks),
    )


def find_row_cuts(spec: Spec, word_cuts: WordCuts | None) -> RowCuts | None:
    """Only between two letters with a space or, in Chinese and Japanese, before a comma or full stop."""
    letter, spellings = r"[^\W\d_]", spec.added_spellings
    if word_cuts and " " in word_cuts.spaces:
        in_chinese = "," in word_cuts.punctuation and not any(re.search("[，。]", text) for text in spellings)
        place = rf"(?<={letter})(?= {letter})" + ("|(?<=[ぁ-ん一-龥])(?=[，。])" if in_chinese else "")
        return RowCuts(re.compile(place), word_cuts.ends_safely)
    # The layouts of Llama 2 and Gemma, whose normalizer marks the spaces.
    if (
        spec.normalizers in ([SPACE_TO_MARK], [LEADING_MARK, SPACE_TO_MARK])
        and spec.splitters in ([], [IDLE_SPLIT])
        and _runs_on_unsplit_text(spec)
        and not (spec.bpe and spec.bpe.joins_letters_to_spaces)
        and not any(re.search(rf"^[ ▁]?{letter}|{letter}([ ▁]|$)", token.content) for token in spec.added)
        and not any(token.single_word for token in spec.added)
    ):
        # Llama 2's normalizer puts a mark before each stretch, which stands for the space that is taken out here.
        space = rf" (?={letter})" if LEADING_MARK in spec.normalizers else rf"(?= {letter})"
        return RowCuts(re.compile(rf"(?<={letter}){space}"), lambda stretch: stretch[-1].isalpha())
    return None
