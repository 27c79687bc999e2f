"""From a tokenizer's files to a complete tokenizer.json and its spec, both in one folder.

python -m pipeline.tokenization.preparation FOLDER FILES_AS_JSON
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from pipeline.errors import InputError
from pipeline.files import write_atomically
from pipeline.tokenization.examination import examine, examine_word_list
from pipeline.tokenization.pretrained import CONFIG, MODEL, TO_CONVERT
from pipeline.tokenization.reference import Reference
from pipeline.tokenization.spec import SPEC, Spec, content_of, read_spec, saved_config

Files = Mapping[str, Path]
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SLOW_TO_LOAD = 8 << 20  # bytes of a BPE file. Each library then takes over 0.3 s.


def made_files(folder: Path) -> dict[str, Path]:
    """Those that stand in for the user's own."""
    return {name: folder / name for name in (MODEL, CONFIG) if (folder / name).exists()}


def prepare(files: Files, folder: Path) -> Spec:
    if any(name.startswith(TO_CONVERT) for name in files):
        _convert(files, folder)
    elif MODEL in files and len(files) > 1:
        _complete(files, folder)
    return _saved(examine({**files, **made_files(folder)}), folder)


def prepare_word_list(files: Files, folder: Path) -> Spec:
    return _saved(examine_word_list(files[MODEL]), folder)


def _saved(spec: Spec, folder: Path) -> Spec:
    write_atomically(folder / SPEC, msgspec.json.encode(msgspec.structs.replace(spec, path="")))
    return spec


def prepare_for_speed(files: Files, folder: Path) -> Spec:
    """The same, but a large file's reference loads in another process while this one loads gigatoken.

    Both hold the GIL for about a second, and this process is then spared the reference's memory.
    """
    if MODEL not in files or files[MODEL].stat().st_size < _SLOW_TO_LOAD or not _is_bpe(files[MODEL]):
        return prepare(files, folder)
    command = _module("preparation", folder, msgspec.json.encode(files, enc_hook=str).decode())
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child, suppress(Exception):
        from pipeline.tokenization.engines.bpe import preload

        preload(files[MODEL])  # If it fails, so will the real load, which reports it.
    # A failure is repeated here, for its message.
    return prepare(files, folder) if child.returncode else read_spec(folder, {**files, **made_files(folder)})


def _is_bpe(path: Path) -> bool:
    return b'"merges"' in path.read_bytes()


def _module(name: str, *arguments: Path | str) -> list[str]:
    # -P: a user's own pipeline.py in the working directory must not be imported.
    return [sys.executable, "-P", "-m", f"pipeline.tokenization.{name}", *map(str, arguments)]


def _convert(files: Files, folder: Path) -> None:
    """transformers sees copies of the files that are in the cache key, and no others."""
    from pipeline.tokenization.conversion import REFUSAL

    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "source"), Path(scratch)
        source.mkdir()
        for name, path in files.items():
            shutil.copyfile(path, source / name.removeprefix(TO_CONVERT))
        done = subprocess.run(_module("conversion", source, target), capture_output=True, text=True, errors="replace")
        if done.returncode or (target / REFUSAL).exists():
            failure = f"making one failed: {done.stderr.strip().rpartition(chr(10))[2]}"
            cause = failure if done.returncode else (target / REFUSAL).read_text(encoding="utf-8")
            raise InputError(f"{next(iter(files.values()))}: this tokenizer has no {MODEL}, and {cause}")
        for name, path in made_files(target).items():
            write_atomically(folder / name, path.read_bytes())


class _AddedTokens(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = []


def _complete(files: Files, folder: Path) -> None:
    """Add the tokens that only the config names, as transformers does. The others stay as the file has them."""
    from tokenizers import AddedToken

    try:
        listed = msgspec.json.decode(files[MODEL].read_bytes(), type=_AddedTokens).added_tokens
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return  # The reference will say what is wrong with it.
    known, missing = {token.get("content") for token in listed}, []
    for content, flags in _configured_tokens(saved_config(files)):
        if content not in known:
            known.add(content)
            missing.append(AddedToken(content, **flags))
    if missing:
        tokenizer = Reference(files[MODEL]).tokenizer
        tokenizer.add_tokens(missing)
        write_atomically(folder / MODEL, tokenizer.to_str().encode())


def _configured_tokens(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, bool]]]:
    """The text and flags of each, in the order that transformers numbers them."""

    def each_of(tokens: Any) -> list[Any]:
        return list(tokens.values()) if isinstance(tokens, dict) else tokens if isinstance(tokens, list) else []

    numbered = config.get("added_tokens_decoder")
    numbered = numbered if isinstance(numbered, dict) else {}
    named = [config.get(key) for key in (*_ROLES, *config) if key.endswith("_token")]
    named += each_of(config.get("extra_special_tokens") or config.get("additional_special_tokens"))
    specials = set(map(content_of, named))
    by_id = sorted(numbered, key=lambda number: str(number).zfill(12))
    for token in [*map(numbered.get, by_id), *named]:
        if content := content_of(token):
            flags = {flag: bool(token[flag]) for flag in _FLAGS if flag in token} if isinstance(token, dict) else {}
            yield content, flags | ({"special": True} if content in specials else {})


if __name__ == "__main__":
    prepare({name: Path(path) for name, path in msgspec.json.decode(sys.argv[2]).items()}, Path(sys.argv[1]))
