"""From a path, a glob or a folder to the files that it means, by the same rules on disk and in a store."""

import glob
import json
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from pipeline.errors import InputError, listed, quoted
from pipeline.object_store import ObjectStore, is_remote

_NOT_DATA = re.compile(r"[.].*|~\$.*|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini|(README|LICEN[CS]E)(\.\w+)?")
_WILDCARD = re.compile(r"(\*\*/|\*+|\?|\[[^]/]+\])")
_BUILT = re.compile(r"(|.*/)(?:manifest\.json|\w+/[0-9a-f]{20}(?:\.json|(?:-\d+)?/.*))")
_ABOUT_A_DATASET = ("state.json", "dataset_info.json", "dataset_infos.json")


def _is_data(name: str) -> bool:
    return not _NOT_DATA.fullmatch(name)


def matches(pattern: str, store: ObjectStore | None = None) -> list[str]:
    """Sorted, and each real file once."""
    found = sorted(_remote(pattern, store) if store and is_remote(pattern) else _local(os.path.expanduser(pattern)))
    for path in found:
        if not path.isascii() and path.encode(errors="replace").decode() != path:
            raise InputError(f"{quoted(path, 200)}: the file's name is not valid UTF-8.\nRename it.")
    return distinct(found)


def identity(path: str) -> str:
    """The same for all names of one file."""
    return path if is_remote(path) else os.path.realpath(path)


def distinct(paths: list[str]) -> list[str]:
    first: dict[str, str] = {}
    real_folder = cache(identity)  # A corpus may have a million files.
    for path in paths:
        folder, name = os.path.split(path)
        first.setdefault(identity(path) if os.path.islink(path) else f"{real_folder(folder)}/{name}", path)
    return list(first.values())


def _local(pattern: str) -> Iterator[str]:
    is_name = os.path.lexists(pattern)  # A real name wins, as it may hold brackets.
    found = [pattern] if is_name else (p for p in glob.iglob(pattern, recursive=True) if _is_below(pattern, p))
    for match in found:
        if identity(normal := os.path.normpath(match)) == identity(match):  # `link/..` is not the folder of the link.
            match = normal
        if os.path.isdir(match):
            yield from (path for path in _walked(match) if not _is_built(path))
        elif is_name or not _is_built(match):
            yield match


def _is_below(pattern: str, path: str) -> bool:
    """Whether all is data that a pattern has found below the folders that it names."""
    named = set(pattern.split("/"))
    return all(_is_data(name) or name in named for name in path.split("/"))


def _is_built(path: str) -> bool:
    """Whether prepad wrote it."""
    match = _BUILT.fullmatch(path)
    return match is not None and os.path.isdir(f"{match[1]}recipes") and os.path.isdir(f"{match[1]}../.prepad")


def _walked(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}.")

    seen: set[str] = set()
    for folder, folders, names in os.walk(top, followlinks=True, onerror=refuse):
        is_new = identity(folder) not in seen
        seen.add(identity(folder))
        folders[:] = sorted(filter(_is_data, folders), key=lambda name: os.path.islink(f"{folder}/{name}")) * is_new
        if "dataset_dict.json" in names:
            raise InputError(
                f"{folder} holds the splits {listed(sorted(folders))}.\nName the folder of one for each split."
            )
        if "state.json" in names and "dataset_info.json" in names:
            yield from _saved_dataset(folder)
        elif is_new:
            yield from (
                os.path.join(folder, name) for name in names if _is_data(name) and name not in _ABOUT_A_DATASET[1:]
            )


def _saved_dataset(folder: str) -> list[str]:
    """The files that `save_to_disk` wrote, without those that `map` has cached beside them."""
    try:
        state = json.loads(Path(folder, "state.json").read_bytes())
        return [os.path.join(folder, each["filename"]) for each in state["_data_files"]]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder}/state.json cannot be read ({error!r}).\nSave the dataset again.") from None


def _regex(pattern: str) -> re.Pattern[str]:
    """With a group for each wildcard, and a last one for the path inside a folder."""

    def translated(wildcard: str) -> str:
        if wildcard.startswith("["):
            return "[" + re.sub("^!", "^", wildcard[1:-1].replace("\\", "\\\\").replace("^", "\\^")) + "]"
        return {"**/": "(?:.*/)?", "**": ".*", "?": "[^/]"}.get(wildcard, "[^/]*")

    pieces = _WILDCARD.split(pattern.rstrip("/"))
    joined = "".join(f"({translated(piece)})" if n % 2 else re.escape(piece) for n, piece in enumerate(pieces))
    return re.compile(joined + "((?:/.+)?)", re.DOTALL)


def _remote(pattern: str, store: ObjectStore) -> list[str]:
    pattern = store.pinned(pattern.rstrip("/"))
    fixed = _WILDCARD.split(pattern)[0]
    urls = store.list(pattern if fixed == pattern else fixed.rpartition("/")[0])
    if pattern in urls:
        return [pattern]
    if url := next((url for url in urls if url.endswith("/dataset_dict.json") and _regex(pattern).match(url)), None):
        raise InputError(f"{url.rpartition('/')[0]} holds several splits.\nName the folder of one for each split.")
    found = filter(_regex(pattern).fullmatch, urls)
    return [url for url in found if _is_below(pattern, url) and url.rpartition("/")[2] not in _ABOUT_A_DATASET]


def varying_part(pattern: str, path: str) -> tuple[str, ...]:
    """What a pattern leaves open of a path, by which the files of aligned columns are paired."""
    if is_remote(pattern):  # A revision may have been pinned since.
        pattern, path = (re.sub(r"^(hf://datasets/[^/]+/[^/@]+)@[^/]+", r"\1", each) for each in (pattern, path))
    else:
        pattern, path = (os.path.normpath(os.path.expanduser(each)) for each in (pattern, path))
    *wildcards, inside = match.groups() if (match := _regex(pattern).fullmatch(path)) else ("",)
    return *filter(None, wildcards), re.sub(r"(\.\w+)?(\.(gz|bz2|xz|zst))?$", "", inside, count=1)
