"""`lowercase` and `normalize`. The normalizers of `tokenizers` define them, so that a saved tokenizer agrees.

Python's own functions are many times faster, and take the rows on which the two are the same.
"""

import unicodedata
from functools import cache, partial
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Regex, normalizers

from pipeline.tokenization.characters import DoubtfulCharacters, is_in, rewritten, rows_beyond_ascii

Form = Literal["NFC", "NFKC", "NFD", "NFKD"]
FINAL_SIGMA = r"(?<=\p{L}|\p{M})Σ(?!\p{L})"


def normalizers_for(*, lowercase: bool, form: Form | None = None) -> list[Any]:
    chosen = [getattr(normalizers, form)()] if form else []
    if lowercase:
        chosen += [normalizers.Replace(Regex(FINAL_SIGMA), "ς"), normalizers.Lowercase()]
    return chosen


def depends_on_unicode_version(character: str, form: Form) -> bool:
    """Whether a library with newer tables than those of `tokenizers` may normalize this character in another way."""
    # All the compositions that those tables lack lie in plane 1.
    may_be_new = ord(character) >> 16 == 1 or unicodedata.category(character) == "Cn"
    if may_be_new and is_in(character, r"\p{L}\p{M}\p{Cn}"):
        return True
    between_marks = f"a\u0345{character}\u0334"  # of the highest and the lowest combining class
    return bool(getattr(normalizers, form)().normalize_str(between_marks) != unicodedata.normalize(form, between_marks))


def _lowercases_differently(character: str) -> bool:
    return bool(character == "Σ" or normalizers.Lowercase().normalize_str(character) != character.lower())


@cache
def _doubts(form: Form | None) -> DoubtfulCharacters:
    return DoubtfulCharacters(partial(depends_on_unicode_version, form=form) if form else _lowercases_differently)


def normalized(texts: pa.Array, *, lowercase: bool, form: Form | None = None) -> pa.Array:
    if form:
        quick = rewritten(texts, rows_beyond_ascii(texts), partial(unicodedata.normalize, form))
        texts = rewritten(quick, _doubts(form).rows(texts), getattr(normalizers, form)().normalize_str, texts)
    if lowercase:
        quick = rewritten(pc.ascii_lower(texts), rows_beyond_ascii(texts), str.lower)
        exact = normalizers.Sequence(normalizers_for(lowercase=True)).normalize_str
        texts = rewritten(quick, _doubts(None).rows(texts), exact, texts)
    return texts
