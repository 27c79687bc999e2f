"""Which tokenizer.json files gigatoken is given, and what is changed in them first."""

import re
from pathlib import Path
from string import digits
from typing import Any

import msgspec

from pipeline.tokenization.cuts import IDLE_SPLIT, LEADING_MARK, SPACE_TO_MARK, split_patterns
from pipeline.tokenization.engines.base import Unsupported
from pipeline.tokenization.examination import read_bpe
from pipeline.tokenization.spec import AddedToken, Bpe, Spec

_PLACEHOLDER = re.compile(r".*?(unused|reserved)(?=.*\d)", re.IGNORECASE)
SINGLE_DIGITS = {"type": "Digits", "individual_digits": True}
_NFC = {"type": "NFC"}


def check_family(spec: Spec, bpe: Bpe) -> None:
    """gigatoken passes over settings that it does not know, so it is given only files that have none."""
    if bpe.has_affixes or bpe.repeats_ids:
        raise Unsupported("its model marks the parts of words, or gives two tokens one id")
    if not (_is_sentencepiece_style(spec, bpe) if bpe.byte_fallback else _is_byte_level(spec)):
        steps = ", ".join(step["type"] for step in spec.normalizers + spec.splitters) or "none"
        raise Unsupported(f"its normalizers and pre-tokenizers ({steps}) are not those of a known BPE family")


def _is_byte_level(spec: Spec) -> bool:
    """GPT-2's own pattern, alone or after single digits, or Splits. gigatoken refuses patterns that it lacks."""
    splitters = [(step["type"], step.get("use_regex"), step.get("add_prefix_space")) for step in spec.splitters]
    return spec.normalizers in ([], [_NFC]) and (
        splitters in ([("ByteLevel", True, False)], [("ByteLevel", True, True)])
        or (spec.splitters[:1] == [SINGLE_DIGITS] and splitters[1:] == [("ByteLevel", True, False)])
        or split_patterns(spec.splitters) is not None
    )


def _is_sentencepiece_style(spec: Spec, bpe: Bpe) -> bool:
    """Spaces become `▁` in the pre-tokenizer, as for Mistral, or in the normalizer, as for Llama 2 and Gemma."""
    if bpe.ignore_merges:
        return False
    if not spec.normalizers:
        return [(step["type"], step.get("replacement")) for step in spec.splitters] == [("Metaspace", "▁")]
    return spec.normalizers in ([SPACE_TO_MARK], [LEADING_MARK, SPACE_TO_MARK]) and spec.splitters in ([], [IDLE_SPLIT])


def takes_only_normalized_text(spec: Spec) -> bool:
    """gigatoken would look for added tokens before it normalizes, where the reference looks for some afterwards."""
    return spec.normalizers == [_NFC] and any(token.normalized for token in spec.added)


def _searched_tokens(spec: Spec) -> list[AddedToken]:
    """The added tokens for gigatoken to look for.

    Many tokens with several first letters halve its speed. Placeholders such as ModernBERT's `[unused7]` then give way
    to their common beginning, which sends a row on like a `single_word` token.
    """
    if len({token.content[:1] for token in spec.added}) <= 3:
        return spec.added
    contents, searched = {token.content for token in spec.added}, dict[str, AddedToken]()
    for token in spec.added:
        beginning = None if token.lstrip or token.rstrip else _PLACEHOLDER.match(token.content)
        if beginning and beginning[0] not in contents:
            token = msgspec.structs.replace(token, content=beginning[0], single_word=True)
        searched[token.content] = token
    return list(searched.values())


def has_space_at_an_end(token: AddedToken, spec: Spec) -> bool:
    return any(text != text.strip() for text in (token.content, spec.normalize(token.content)))


def doubtful_ids(spec: Spec) -> list[int]:
    """Added tokens that gigatoken may find where the reference does not."""
    raw = [token.content for token in spec.added if not token.normalized]
    beginnings = {text[:end] for text in raw for end in range(1, len(text))}
    has_spaces = any(has_space_at_an_end(token, spec) for token in spec.added)

    def may_hide_a_raw_token(text: str) -> bool:
        """The reference looks for the raw tokens first, and gigatoken for all at once."""
        return any(text[start:] in beginnings for start in range(len(text))) or any(other in text for other in raw)

    return [
        token.id
        for token in _searched_tokens(spec)
        if token.single_word
        or (token.rstrip and has_spaces)
        or (token.normalized and may_hide_a_raw_token(token.content))
    ]


def adapted(spec: Spec, bpe: Bpe) -> bytes:
    """The tokenizer's file, changed where gigatoken would refuse or misread it."""
    content, changes = Path(spec.path).read_bytes(), dict[str, Any]()
    splits_digits = SINGLE_DIGITS in spec.splitters
    if splits_digits or bpe.repeats_merges or not (bpe.byte_fallback or bpe.is_plain_byte_level):
        changes["model"] = model = _adapted_model(spec, bpe)
    added = _searched_tokens(spec)
    if splits_digits:
        # An added token parts the text around it, just as the Digits pre-tokenizer does.
        added = [*added, *(AddedToken(model["vocab"][digit], digit, False, False, False, True) for digit in digits)]
        changes["pre_tokenizer"] = spec.splitters[-1]
    if added != spec.added:
        changes["added_tokens"] = added
    if takes_only_normalized_text(spec):
        changes["normalizer"] = None
    if not changes:
        return content
    return msgspec.json.encode(msgspec.json.decode(content, type=dict[str, msgspec.Raw]) | changes)


def _adapted_model(spec: Spec, bpe: Bpe) -> dict[str, Any]:
    from tokenizers.pre_tokenizers import ByteLevel

    saved, alphabet = read_bpe(spec.path), set(ByteLevel.alphabet())
    vocabulary = saved.vocab
    if not bpe.byte_fallback:
        # The reference never gives a token that is spelled outside the alphabet. gigatoken would take it for raw bytes.
        vocabulary = {token: number for token, number in vocabulary.items() if alphabet.issuperset(token)}
        # Bytes that the vocabulary lacks get ids past its end, by which their rows are found and declined.
        vocabulary |= {byte: number for number, byte in enumerate(sorted(alphabet.difference(vocabulary)), spec.size)}
    merges = list(dict.fromkeys(reversed(saved.merges)))[::-1]  # Of a repeated merge, the reference keeps the last.
    flags = {"byte_fallback": bpe.byte_fallback, "ignore_merges": bpe.ignore_merges}
    return {"type": "BPE", "vocab": vocabulary, "merges": merges} | flags
