"""Load a tokenizer's reference and write down its `Spec`."""

import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from pipeline.errors import InputError
from pipeline.tokenization.awkward import awkward_strings
from pipeline.tokenization.pretrained import MODEL
from pipeline.tokenization.reference import Reference, SentencePieceReference, open_reference
from pipeline.tokenization.spec import AddedToken, Bpe, Spec, SpecialTokens, Step, content_of, model_file, saved_config

_USUAL_SPELLINGS = {
    "pad": ("<pad>", "[PAD]", "<|pad|>"),
    "unk": ("<unk>", "[UNK]"),
    "bos": ("<s>", "<bos>", "[CLS]", "<|begin_of_text|>", "<|endoftext|>"),
    "eos": ("</s>", "<eos>", "[SEP]", "<|end_of_text|>", "<|endoftext|>"),
    "mask": ("<mask>", "[MASK]"),
}


class Merge(msgspec.Struct, array_like=True, frozen=True, gc=False):  # Tuples would keep the garbage collector busy.
    left: str
    right: str


class BpeFile(msgspec.Struct):
    """The parts of a tokenizer.json that are slow to get from the loaded reference."""

    class Model(msgspec.Struct):
        vocab: dict[str, int]
        merges: list[str | Merge]

    model: Model


def read_bpe(path: str | Path) -> BpeFile.Model:
    return msgspec.json.decode(Path(path).read_bytes(), type=BpeFile).model


def examine(files: Mapping[str, Path]) -> Spec:
    reference = open_reference(model_file(files))
    tokenizer, role_ids = reference.tokenizer, _role_ids(reference, saved_config(files))
    role_tokens = dict(zip(role_ids, reference.spell(list(role_ids.values())), strict=True))
    if isinstance(reference, SentencePieceReference):
        return Spec(
            model="SentencePiece",
            size=len(tokenizer),
            role_ids=role_ids,
            role_tokens=role_tokens,
            single=SpecialTokens.none(1),
            pair=SpecialTokens.none(2),
        ).located(reference)
    added = [
        AddedToken(number, token.content, token.single_word, token.lstrip, token.rstrip, token.normalized)
        for number, token in sorted(tokenizer.get_added_tokens_decoder().items())
    ]
    model, bpe = type(tokenizer.model).__name__, None
    if model == "BPE":
        saved = read_bpe(reference.path)
        bpe, last_id = _describe_bpe(tokenizer.model, saved, added), max(saved.vocab.values(), default=0)
    else:
        last_id = _last_id(tokenizer)
    answers = _answers(reference, awkward_strings([token.content for token in added]))
    return Spec(
        model=model,
        size=max([last_id, *(token.id for token in added)]) + 1,
        role_ids=role_ids,
        role_tokens=role_tokens,
        single=_special_tokens(tokenizer.post_processor, 1),
        pair=_special_tokens(tokenizer.post_processor, 2),
        added=added,
        special_ids=sorted(number for number, token in tokenizer.get_added_tokens_decoder().items() if token.special),
        normalizers=steps(tokenizer.normalizer),
        splitters=steps(tokenizer.pre_tokenizer),
        bpe=bpe,
        awkward_strings=list(answers),
        awkward_ids=list(answers.values()),
    ).located(reference)


def examine_word_list(path: Path) -> Spec:
    """The same for a fitted `word` vocabulary, which may be slow to load. Its model only looks words up, so the
    reference gives the same answers if it has just the words that the awkward strings hold."""
    from tokenizers import Tokenizer

    saved = msgspec.json.decode(path.read_bytes())
    vocabulary = saved["model"]["vocab"]
    saved["model"]["vocab"] = few = dict(islice(vocabulary.items(), 4))  # pad, unk, bos and eos
    tokenizer = Tokenizer.from_buffer(msgspec.json.encode(saved))
    for text in awkward_strings([]):
        words = tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(text))
        few |= {word: vocabulary[word] for word, _ in words if word in vocabulary}
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(msgspec.json.encode(saved))
        spec = examine({MODEL: Path(file.name)})
    return msgspec.structs.replace(spec, size=len(vocabulary)).located(Reference(path))


def steps(component: Any) -> list[Step]:
    """A normalizer or pre-tokenizer as a flat list of settings."""
    if component is None:
        return []
    state: Step = component if isinstance(component, dict) else msgspec.json.decode(component.__getstate__())
    if state["type"] != "Sequence":
        return [state]
    return [step for child in state.get("normalizers") or state.get("pretokenizers") or [] for step in steps(child)]


def _last_id(tokenizer: Any) -> int:
    count = tokenizer.get_vocab_size(with_added_tokens=False)
    # Listing a vocabulary is slow, and is needed only where its ids have gaps.
    has_gaps = None in map(tokenizer.model.id_to_token, range(count))
    return int(max(tokenizer.get_vocab(with_added_tokens=False).values()) if has_gaps else count - 1)


def _role_ids(reference: Reference, config: dict[str, Any]) -> dict[str, int]:
    """The config names these tokens. Where it does not, the model's own or the usual spellings count."""
    found = {}
    for role, usual in _USUAL_SPELLINGS.items():
        named = content_of(config.get(f"{role}_token"))
        candidates = [reference.token_id(named)] if named else []
        if isinstance(reference, SentencePieceReference):
            candidates.append(getattr(reference.tokenizer, f"{role}_id", lambda: None)())
        else:
            candidates += map(reference.token_id, usual)
        if known := [number for number in candidates if number is not None and number >= 0]:
            found[role] = known[0]
    return found


def _special_tokens(post_processor: Any, texts: int) -> SpecialTokens | None:
    """Watch the post-processor at work, whichever kind it is, on texts of one token each."""
    from tokenizers import Tokenizer, models

    stand_in = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    stand_in.post_processor = post_processor
    encoding = stand_in.encode("a", "b" if texts == 2 else None)
    ids: list[list[int]] = [[]]
    types: list[list[int]] = [[]]
    order, text_types = [], []
    for token, type_id, is_special in zip(encoding.ids, encoding.type_ids, encoding.special_tokens_mask, strict=True):
        if is_special:
            ids[-1].append(token)
            types[-1].append(type_id)
        else:
            order.append(token)
            text_types.append(type_id)
            ids.append([])
            types.append([])
    return SpecialTokens(ids, types, text_types, order == [1, 0]) if sorted(order) == [0, 1][:texts] else None


def _describe_bpe(model: Any, saved: BpeFile.Model, added: list[AddedToken]) -> Bpe:
    from tokenizers.pre_tokenizers import ByteLevel

    alphabet, spelled = set(ByteLevel.alphabet()), "".join(saved.vocab)
    strays = set(spelled) - alphabet
    always_matched = {token.content for token in added if not token.single_word}
    # A byte token such as <0x0A> may stand for part of a letter.
    before_spaces = {
        found for token in saved.vocab if "▁" in token[1:] for found in re.findall("(?s)(<0x..>|[^▁])▁", token)
    }
    return Bpe(
        byte_fallback=model.byte_fallback,
        ignore_merges=model.ignore_merges,
        has_affixes=bool(model.continuing_subword_prefix or model.end_of_word_suffix),
        repeats_ids=len(set(saved.vocab.values())) < len(saved.vocab),
        repeats_merges=len(set(saved.merges)) < len(saved.merges),
        is_plain_byte_level=alphabet <= saved.vocab.keys()
        and (not strays or all(strays.isdisjoint(token) or token in always_matched for token in saved.vocab)),
        joins_letters_to_spaces="▁" not in saved.vocab or any(each.isalpha() or each[1:] for each in before_spaces),
        joins_words="▁" not in saved.vocab or bool(before_spaces),
    )


def _answers(reference: Reference, texts: list[str]) -> dict[str, list[int]]:
    """The ids of those texts that have any: a tokenizer without an unk token fails on what it does not know."""
    answers = {}
    for text in texts:
        with suppress(InputError):
            answers[text] = reference.ids([text])[0]
    return answers
