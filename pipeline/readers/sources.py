"""Which files a split names, and what format their names say they are in."""

import glob
import os
import re
from collections.abc import Callable
from typing import get_args

from msgspec import Struct

from pipeline.config.model import Format, Paths, Read
from pipeline.errors import InputError, quoted
from pipeline.object_store import is_remote

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_FORMATS = {f".{name}": name for name in get_args(Format)} | {
    ".ndjson": "jsonl",
    ".tab": "tsv",
    ".psv": "csv",
    ".conllu": "conll",
    ".iob": "conll",
    ".bio": "conll",
    ".pq": "parquet",
}
_UNREADABLE = {".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".tar", ".tgz", ".7z", ".pkl", ".wav", ".flac", ".mp3"}
_NOT_DATA = re.compile(r"[.].*|~\$.*|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini|(README|LICEN[CS]E)(\.\w+)?")


class Source(Struct, frozen=True, omit_defaults=True):
    """A file, a range of its bytes, or several line-aligned files."""

    paths: list[str]
    format: str  # or `aligned`, with a name in `columns` for each path
    compressions: list[str | None]
    columns: list[str] = []
    start: int = 0  # A range owns the lines that begin inside it.
    stop: int | None = None


def source_for(path: str, read: Read) -> Source:
    stem, suffix = os.path.splitext(path.lower())
    compression = COMPRESSIONS.get(suffix)
    if compression:
        suffix = os.path.splitext(stem)[1]
    if suffix in _UNREADABLE and not read.format:
        raise InputError(
            f"{path}: prepad does not read {suffix} files as tables or text.\nUse CSV, JSON Lines or text."
        )
    return Source([path], read.format or _FORMATS.get(suffix, "text"), [compression])


def find_sources(
    split: Paths | dict[str, Paths], read: Read, list_remote: Callable[[str], list[str]] | None = None
) -> list[Source]:
    """The sources of a split, in order."""
    if not isinstance(split, dict):
        return [source_for(path, read) for path in dict.fromkeys(_expand(split, read, list_remote))]
    files = {column: _expand(paths, read, list_remote) for column, paths in split.items()}
    if len({len(paths) for paths in files.values()}) > 1:
        counts = ", ".join(f"{len(paths)} for {column}" for column, paths in files.items())
        raise InputError(f"Line-aligned columns need the same number of files each, but there are {counts}.")
    return [
        Source(list(paths), "aligned", [source_for(path, read).compressions[0] for path in paths], list(files))
        for paths in dict.fromkeys(zip(*files.values(), strict=True))
    ]


def _expand(patterns: Paths, read: Read, list_remote: Callable[[str], list[str]] | None) -> list[str]:
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        remote = list_remote and is_remote(pattern)
        if list_remote and remote:
            matches = sorted(url for url in list_remote(pattern) if url == pattern or _is_data(os.path.basename(url)))
        else:
            matches = sorted(_local_matches(pattern))
        if not matches:
            raise InputError(
                f"{pattern}: no such file, or nothing matches.\n"
                + ("Check the bucket and key." if remote else f"Paths are relative to {os.getcwd()}.")
            )
        _refuse_strays(pattern, matches, read)
        found += matches
    return found


def _local_matches(pattern: str) -> list[str]:
    pattern = os.path.expanduser(pattern)
    if os.path.lexists(pattern):  # A real name wins, as it may hold brackets.
        matches = [pattern]
    else:
        matches = [path for path in glob.glob(pattern, recursive=True) if _is_data(os.path.basename(path))]
    files = []
    for match in map(os.path.normpath, matches):
        if not os.path.isdir(match):
            files.append(match)
            continue
        for folder, folders, names in os.walk(match, followlinks=True, onerror=_unreadable_folder):
            folders[:] = filter(_is_data, folders)
            files += [os.path.join(folder, name) for name in names if _is_data(name)]
    for path in files:
        if not path.isascii() and path.encode(errors="replace").decode() != path:
            raise InputError(f"{quoted(path, 200)}: the file's name is not valid UTF-8.\nRename it.")
    return files


def _unreadable_folder(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}.")


def _is_data(name: str) -> bool:
    return not _NOT_DATA.fullmatch(name)


def _refuse_strays(pattern: str, paths: list[str], read: Read) -> None:
    """Notes that lie beside tables would be read as examples."""
    examples = {source_for(path, read).format: path for path in paths}
    if "text" in examples and len(examples) > 1:
        text = examples.pop("text")
        raise InputError(
            f"{pattern}: this matches both plain text ({text}) and structured files ({examples.popitem()[1]}).\n"
            "Use a glob such as folder/*.csv, or list the paths."
        )


def can_cut(source: Source, read: Read) -> bool:
    """Whether any newline in the file's bytes ends a record, so that jobs can take a range each."""
    by_line = (source.format, read.records) == ("jsonl", None) or (source.format, read.unit) == ("text", "line")
    return by_line and source.compressions == [None] and is_utf8(read.encoding)


def is_utf8(encoding: str) -> bool:
    import codecs

    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
