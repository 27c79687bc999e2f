"""Find the files of a pretrained tokenizer."""

import os
import re
import shutil
from pathlib import Path

from pipeline.config.fields import Pretrained
from pipeline.errors import InputError
from pipeline.files import content_key, replacing, write_atomically

MODEL = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SENTENCEPIECE_NAMES = (SENTENCEPIECE, "spiece.model", "sentencepiece.bpe.model")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def pretrained_files(settings: Pretrained, hub_copies: Path) -> dict[str, str]:
    """The path of each of the tokenizer's files, by its standard name."""
    path = Path(os.path.expanduser(settings.name))
    if path.is_file():
        model = {SENTENCEPIECE if path.suffix.lower() == ".model" else MODEL: str(path)}
        return model | (_companions(path.parent) if path.name in (MODEL, *_SENTENCEPIECE_NAMES) else {})
    if not path.is_dir():
        if not _HUB_NAME.fullmatch(settings.name) or path.suffix in (".json", ".model"):
            raise InputError(
                f"{settings.name}: no such tokenizer file or folder.\nPaths are relative to {os.getcwd()}."
            )
        path = _hub_copy(settings, hub_copies / content_key(settings.name, settings.revision))
    for name in (MODEL, *_SENTENCEPIECE_NAMES):
        if (path / name).is_file():
            return {MODEL if name == MODEL else SENTENCEPIECE: str(path / name)} | _companions(path)
    raise InputError(
        f"{settings.name}: there is no {MODEL} or SentencePiece model here.\n"
        "transformers writes one with AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
    )


def _companions(folder: Path) -> dict[str, str]:
    return {name: str(folder / name) for name in COMPANIONS if (folder / name).is_file()}


def _hub_copy(settings: Pretrained, folder: Path) -> Path:
    """Download once, so that later builds work offline and never change under the user."""
    listing = folder / "sizes"
    if listing.exists() and listing.read_bytes() == _sizes(folder):
        return folder
    if not any(_download(settings, name, folder) for name in (MODEL, *_SENTENCEPIECE_NAMES)):
        return folder
    for name in COMPANIONS:
        _download(settings, name, folder)
    write_atomically(listing, _sizes(folder))
    return folder


def _sizes(folder: Path) -> bytes:
    paths = (folder / name for name in (MODEL, *_SENTENCEPIECE_NAMES, *COMPANIONS))
    return "".join(f"{path.name} {path.stat().st_size}\n" for path in paths if path.exists()).encode()


def _download(settings: Pretrained, name: str, folder: Path) -> bool:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # A path, a marker that the repository has no such file, or None if the hub must be asked.
        cached = try_to_load_from_cache(settings.name, name, revision=settings.revision)
        cached = cached or hf_hub_download(settings.name, name, revision=settings.revision)
    except Exception as error:  # The client raises those of its HTTP library too.
        unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and (not unreachable or name in COMPANIONS[1:]):
            return False
        raise InputError(
            f"{settings.name}: no such file or folder, and {name} could not be had from the Hugging Face hub "
            f"({type(error).__name__}).\nCheck the name, the network and your login, or give a local path."
        ) from None
    if not isinstance(cached, str):
        return False
    with replacing(folder / name) as temporary:
        shutil.copyfile(cached, temporary)
    return True
