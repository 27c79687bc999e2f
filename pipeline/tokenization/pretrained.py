"""Find the files of a pretrained tokenizer."""

import os
import re
import shutil
from pathlib import Path

from pipeline.errors import InputError
from pipeline.files import content_key, replacing, write_atomically
from pipeline.tokenization.settings import Pretrained

MODEL = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
CONFIG = "tokenizer_config.json"
TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
COMPANIONS = (CONFIG, "special_tokens_map.json", TEMPLATE, TOOL_TEMPLATE, "added_tokens.json")
TO_CONVERT = "to convert: "  # before the name of each file from which transformers is to make a tokenizer.json
_PLAIN_SENTENCEPIECE = (SENTENCEPIECE, "spiece.model")
# Models use these with ids or rules of their own, which only their class in transformers knows.
_OTHER_VOCABULARIES = (
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spm.model",
    "vocab.txt",
    "vocab.json",
    "tekken.json",
    "tiktoken.model",
)
_VOCABULARIES = (*_PLAIN_SENTENCEPIECE, *_OTHER_VOCABULARIES)
_CONVERTED_FROM = (*_VOCABULARIES, "merges.txt", "config.json")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def pretrained_files(settings: Pretrained, hub_copies: Path) -> dict[str, str]:
    """The path of each of the tokenizer's files, by its standard name."""
    path = Path(os.path.expanduser(settings.name))
    if path.is_file() and path.name not in _OTHER_VOCABULARIES:
        model = {SENTENCEPIECE if path.suffix.lower() == ".model" else MODEL: str(path)}
        return model | (_present(path.parent, COMPANIONS) if path.name in (MODEL, *_PLAIN_SENTENCEPIECE) else {})
    if path.exists():
        return _files_in(path if path.is_dir() else path.parent, settings.name)
    if not _HUB_NAME.fullmatch(settings.name) or path.suffix in (".json", ".model", ".txt"):
        raise InputError(f"{settings.name}: no such tokenizer file or folder.\nPaths are relative to {os.getcwd()}.")
    return _files_in(_hub_copy(settings, hub_copies / content_key(settings.name, settings.revision)), settings.name)


def _present(folder: Path, names: tuple[str, ...]) -> dict[str, str]:
    return {name: str(folder / name) for name in names if (folder / name).is_file()}


def _files_in(folder: Path, name: str) -> dict[str, str]:
    companions, vocabularies = _present(folder, COMPANIONS), _present(folder, _VOCABULARIES)
    if (folder / MODEL).is_file():
        return {MODEL: str(folder / MODEL)} | companions
    if not vocabularies:
        raise InputError(
            f"{name}: there is no {MODEL} here, nor a vocabulary that one can be made from.\n"
            "Name a model's folder or hub repository, with the files that its tokenizer was saved in."
        )
    names_class = CONFIG in companions and b'"tokenizer_class"' in Path(companions[CONFIG]).read_bytes()
    if names_class or (folder / "config.json").is_file():
        return {TO_CONVERT + file: path for file, path in _present(folder, _CONVERTED_FROM).items()} | companions
    first, path = next(iter(vocabularies.items()))
    if first in _PLAIN_SENTENCEPIECE:
        return {SENTENCEPIECE: path} | companions
    raise InputError(
        f"{path}: this file does not tell how its model uses it, and so which ids are right.\n"
        f"Put the model's config.json or {CONFIG} beside it."
        + (" For SentencePiece's own ids, give the file another name." if first.endswith(".model") else "")
    )


def _hub_copy(settings: Pretrained, folder: Path) -> Path:
    """Download once, so that later builds work offline and never change under the user."""
    listing = folder / "sizes"
    if listing.exists() and listing.read_bytes() == _sizes(folder):
        return folder
    try:
        files = _downloaded(settings)
    except Exception as error:  # The client raises those of its HTTP library too.
        raise InputError(
            f"{settings.name}: no such file or folder, and it could not be had from the Hugging Face hub "
            f"({type(error).__name__}).\nCheck the name, the network and your login, or give a local path."
        ) from None
    for name, path in files.items():
        with replacing(folder / name) as temporary:
            shutil.copyfile(path, temporary)
    write_atomically(listing, _sizes(folder))
    return folder


def _sizes(folder: Path) -> bytes:
    paths = (folder / name for name in (MODEL, *_CONVERTED_FROM, *COMPANIONS))
    return "".join(f"{path.name} {path.stat().st_size}\n" for path in paths if path.exists()).encode()


def _downloaded(settings: Pretrained) -> dict[str, str]:
    """The tokenizer's files in the hub client's cache, which is all there is to go by if the hub is out of reach."""
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

    def wanted(has_model: bool) -> tuple[str, ...]:
        return (MODEL, *COMPANIONS) if has_model else (*_CONVERTED_FROM, *COMPANIONS)

    repository, revision = settings.name, settings.revision
    try:
        listed = list_repo_files(repository, revision=revision)
    except Exception:
        # A path, a marker that the repository has no such file, or None where the cache cannot tell.
        cached = {name: try_to_load_from_cache(repository, name, revision=revision) for name in wanted(False)}
        cached[MODEL] = try_to_load_from_cache(repository, MODEL, revision=revision)
        if cached[MODEL] is None or cached[CONFIG] is None:
            raise
        paths = {name: path for name, path in cached.items() if isinstance(path, str)}
        return {name: paths[name] for name in wanted(MODEL in paths) if name in paths}
    names = [name for name in wanted(MODEL in listed) if name in listed]
    return {name: hf_hub_download(repository, name, revision=revision) for name in names}
