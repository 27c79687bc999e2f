"""The strings on which an engine must give the reference's ids before it is used."""

import random
from collections.abc import Sequence

_SPACES = [*"\t\n\r\x0b\x0c\x1c\x1f\x85\xa0\u1680\u2003\u2028\u202f\u3000", "  ", "    ", "\r\n", "\n\n", " \n "]
_INVISIBLE = [*"\x00\x7f\xad\u180e\u200b\u200d\ufeff\ufffd\u0600\u0d4e\U000e0100"]
_WORDS = ["Hello", "the", "a", "I", "x", "camelCase", "HTTPServer", "don't", "'s", "'re", "'LL", "’t", "'ſ", "a" * 120]
_NUMBERS = ["12", "3.5", "1234567", "²", "٣", "Ⅷ"]
_PUNCTUATION = [*',.;:!?"()[]<>-_#/\\$▁—“，。', "...", "/\n", "=" * 33]
_CHANGED_BY_NORMALIZERS = [*"\u0301\u0308\u0338\u037e\u212aé¨İßǅﬁＡ", "e\u0301", "\u1112\u1161", "ΑΣ", "\u095c"]
_SCRIPTS = ["中", "文字", "一", "龥", "の", "カナ", "한", "हिन्दी", "ไทย", "мир", "\u088f", "😀", "👩‍👩‍👧", "🇩🇪"]
_LIKE_TOKENS = ["<s>", "</s>", "<pad>", "<unk>", "<eos>", "<mask>", "[MASK]", "<0x41>", "<|endoftext|>"]
PIECES = [
    *[" "] * 14,
    *_SPACES,
    *_INVISIBLE,
    *_WORDS,
    *_NUMBERS,
    *_PUNCTUATION,
    *_CHANGED_BY_NORMALIZERS,
    *_SCRIPTS,
    *_LIKE_TOKENS,
]


def glued(count: int, seed: int, tokens: Sequence[str] = ()) -> list[str]:
    """Random strings of awkward pieces. About a sixth of the pieces are drawn from `tokens`."""
    rng = random.Random(seed)
    pieces = [*PIECES, *rng.choices(tokens, k=len(PIECES) // 5)] if tokens else PIECES
    return ["".join(rng.choices(pieces, k=rng.randint(0, 10))) for _ in range(count)]


def awkward_strings(added_tokens: Sequence[str]) -> list[str]:
    """The fixed set for a tokenizer: each piece and each added token in a few contexts, and then mixtures."""
    in_context = [f"{piece}|a{piece} b {piece}  1{piece}, c {piece}" for piece in dict.fromkeys(PIECES)]
    tokens = [f"{token}a{token} b {token}" for token in added_tokens]
    every_byte = ["".join(map(chr, range(start, start + 16))) for start in range(0, 256, 16)]
    return [*in_context, *tokens, *every_byte, *glued(800, 0, added_tokens)]
