"""A fitted tokenizer as one field uses it: the tokenizer.json that gives the field's stored ids from raw text."""

from typing import Any

import msgspec
from tokenizers import Regex, Tokenizer, decoders, models, processors

from pipeline.storage.layout import BOS, EOS
from pipeline.tokenization.examination import steps
from pipeline.tokenization.normalizing import Form, normalizers_for
from pipeline.tokenization.settings import Bpe, Char, Fitted


def tokenizer_of_field(
    fitted: bytes, settings: Fitted, *, lowercase: bool, form: Form | None, bos: bool, eos: bool, limit: int | None
) -> bytes:
    saved: dict[str, Any] = msgspec.json.decode(fitted, type=dict[str, msgspec.Raw])
    own = [step for each in normalizers_for(lowercase=lowercase, form=form) for step in steps(each)]
    normalizers = own + steps(msgspec.json.decode(saved["normalizer"]))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    reserved = settings.reserved_tokens()
    saved |= _around_the_text(bos, eos, limit) | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "added_tokens": [{"id": reserved.index(token), "content": token} | flags for token in settings.special_tokens],
        "decoder": _decoder(msgspec.json.decode(saved["decoder"]), settings),
    }
    return msgspec.json.encode(saved)


def _around_the_text(bos: bool, eos: bool, limit: int | None) -> dict[str, Any]:
    tokenizer = Tokenizer(models.WordLevel({}, unk_token="<unk>"))
    if bos or eos:
        single = ["<bos>"] * bos + ["$A"] + ["<eos>"] * eos
        pair = single + ["$B:1"] + ["<eos>:1"] * eos
        tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("<bos>", BOS), ("<eos>", EOS)])
    if limit:
        tokenizer.enable_truncation(limit)
    saved = msgspec.json.decode(tokenizer.to_str())
    return {key: saved[key] for key in ("post_processor", "truncation")}


def _decoder(own: dict[str, Any] | None, settings: Fitted) -> dict[str, Any]:
    """It drops pad, bos, eos and blank. `tokenizers` would skip only added tokens, which a text could then spell."""

    def replace(pattern: str, content: str) -> Any:
        return steps(decoders.Replace(Regex(pattern), content))[0]

    chain = [replace(r"\A<(pad|bos|eos|blank)>\z", "")]
    chain += [own or replace(r"\A(?=.)", " "), {"type": "Fuse"}]  # Words have no decoder, and are joined by spaces.
    if not isinstance(settings, Bpe | Char):  # These alone keep a text's own spaces.
        chain.append(replace(r"\A +| +\z", ""))
    return {"type": "Sequence", "decoders": chain}
