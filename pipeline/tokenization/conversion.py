"""Make a tokenizer.json from older files, with transformers, and check it against `AutoTokenizer`.

python -m pipeline.tokenization.conversion SOURCE TARGET

It runs as a process of its own, since transformers imports torch.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from pipeline.errors import InputError, quoted
from pipeline.tokenization.awkward import awkward_strings
from pipeline.tokenization.pretrained import CONFIG, MODEL

REFUSAL = "refusal.txt"  # written in place of the files; it finishes "there is no tokenizer.json, and ..."
_INSTALL = "Install prepad's 'convert' extra: pip install '.[convert]' in a clone."
_WAY_OUT = f"Name a version of the model that has a {MODEL}."


def _from_ctc(source: Any) -> Tokenizer:
    """wav2vec2's tokenizer, which gives a token for each character, and `|` for a space."""
    vocabulary = source.get_vocab()
    capitals = {}
    if source.do_lower_case:  # Despite its name, this makes capitals. No normalizer does, so each letter is listed.
        pairs = ((letter, letter.upper()) for letter in map(chr, range(0x20000)))
        capitals = {a: b for a, b in pairs if a != b and (a in vocabulary or b in vocabulary or len(b) > 1)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=source.unk_token))
    replacements = capitals | {" ": source.word_delimiter_token}
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(*pair) for pair in replacements.items()])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Sequence([decoders.Replace(source.word_delimiter_token, " "), decoders.Fuse()])
    for token in source.added_tokens_decoder.values():
        flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "special")}
        tokenizer.add_tokens([AddedToken(token.content, normalized=False, **flags)])
    return tokenizer


def convert(source_folder: Path, target: Path) -> None:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InputError(f"making one takes transformers.\n{_INSTALL}") from None
    try:
        source = AutoTokenizer.from_pretrained(source_folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:
        cause = " ".join(str(error).replace(str(source_folder), "its folder").split())[:300]
        lacks_protobuf = any(source_folder.glob("*.model")) and not find_spec("google")
        raise InputError(f"transformers cannot make one: {cause}\n{_INSTALL if lacks_protobuf else _WAY_OUT}") from None
    kind, texts = type(source).__name__, awkward_strings(list(source.get_added_vocab()))
    if hasattr(source, "backend_tokenizer"):
        content = source.backend_tokenizer.to_str()
    elif kind == "Wav2Vec2CTCTokenizer":
        content = _from_ctc(source).to_str()
        # Python takes these four control characters for white space, which a special token swallows.
        texts = [text for text in texts if set(text).isdisjoint("\x1c\x1d\x1e\x1f")]
    else:
        raise InputError(f"its class, {kind}, runs only as Python code.\n{_WAY_OUT}")
    saved = Tokenizer.from_str(content)
    for text in texts:
        if saved.encode(text).ids != source(text)["input_ids"]:
            raise InputError(f"none gives the ids of its class, {kind}, as on {quoted(text)}.\n{_WAY_OUT}")
    (target / MODEL).write_text(content, encoding="utf-8")
    config: dict[str, Any] = source.special_tokens_map | {
        "chat_template": source.chat_template,
        "added_tokens_decoder": {},
    }
    if isinstance(source.chat_template, dict):
        config["chat_template"] = [{"name": name, "template": text} for name, text in source.chat_template.items()]
    (target / CONFIG).write_text(json.dumps(config, default=str), encoding="utf-8")


if __name__ == "__main__":
    try:
        convert(*map(Path, sys.argv[1:]))
    except InputError as refusal:
        (Path(sys.argv[2]) / REFUSAL).write_text(str(refusal), encoding="utf-8")
