"""The source that reads files. A file's name says which format it is in."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any, get_args

from pipeline.config.model import Format, Paths, Read
from pipeline.errors import InputError, quoted
from pipeline.object_store import is_remote
from pipeline.sources.base import Part, Piece, Source
from pipeline.sources.formats.streams import RawFile
from pipeline.sources.inputs import Inputs
from pipeline.sources.partition import partition
from pipeline.sources.rows import Block, Wanted

# Format: module, function, options. Named rather than imported, as Arrow's Parquet and CSV code is slow to load.
_READERS: dict[str, tuple[str, str, dict[str, object]]] = {
    "jsonl": ("json_document", "json_blocks", {"named_lines": True}),
    "json": ("json_document", "json_blocks", {}),
    "csv": ("table", "table_blocks", {"delimiter": ","}),
    "tsv": ("table", "table_blocks", {"delimiter": "\t"}),
    "text": ("text", "text_blocks", {}),
    "aligned": ("text", "aligned_blocks", {}),
    "conll": ("conll", "conll_blocks", {}),
    "parquet": ("parquet", "parquet_blocks", {}),
}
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


class Files(Source):
    """Paths, globs and folders, or a mapping of columns to line-aligned files."""

    def pieces(self, list_remote: Callable[[str], list[str]] | None = None) -> list[Piece]:
        """The whole files, in order."""
        split, read = self.settings, self.read_settings
        if not isinstance(split, dict):
            return [piece_for(path, read) for path in dict.fromkeys(_data_files(split, read, list_remote))]
        files = {column: _data_files(paths, read, list_remote) for column, paths in split.items()}
        if len({len(paths) for paths in files.values()}) > 1:
            counts = ", ".join(f"{len(paths)} for {column}" for column, paths in files.items())
            raise InputError(f"Line-aligned columns need the same number of files each, but there are {counts}.")
        return [
            Piece(list(paths), "aligned", [piece_for(path, read).compressions[0] for path in paths], list(files))
            for paths in dict.fromkeys(zip(*files.values(), strict=True))
        ]

    def parts(self, inputs: Inputs, cost: int) -> list[Part]:
        return partition(self.pieces(inputs.remote.list), self.read_settings, inputs, cost)

    def fingerprint(self, part: Part, digests: Mapping[str, str]) -> Any:
        """The files' bytes, but not their names."""
        return super().fingerprint(part, digests)[1]

    def read(self, piece: Piece, wanted: Wanted) -> Iterator[Block]:
        files = self.raw_files(piece)
        module, function, options = _READERS[piece.format]
        reader = getattr(import_module(f"pipeline.sources.formats.{module}"), function)
        arguments = (files, piece.columns) if piece.format == "aligned" else (files[0], self.read_settings)
        yield from reader(*arguments, wanted, **options)

    def locate(self, piece: Piece, line: int, column: int = 0) -> str:
        return self.raw_files(piece)[column].place(line) if piece.start else super().locate(piece, line, column)

    def raw_files(self, piece: Piece) -> list[RawFile]:
        return [
            RawFile(path, self.local_path(path), compression, self.read_settings.encoding, piece.start, piece.stop)
            for path, compression in zip(piece.paths, piece.compressions, strict=True)
        ]


def piece_for(path: str, read: Read) -> Piece:
    stem, suffix = os.path.splitext(path.lower())
    compression = COMPRESSIONS.get(suffix)
    if compression:
        suffix = os.path.splitext(stem)[1]
    if suffix in _UNREADABLE and not read.format:
        raise InputError(
            f"{path}: prepad does not read {suffix} files as tables or text.\nUse CSV, JSON Lines or text."
        )
    return Piece([path], read.format or _FORMATS.get(suffix, "text"), [compression])


def _data_files(patterns: Paths, read: Read, list_remote: Callable[[str], list[str]] | None) -> list[str]:
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        remote = list_remote and is_remote(pattern)
        if list_remote and remote:
            matches = sorted(url for url in list_remote(pattern) if url == pattern or _is_data(os.path.basename(url)))
        else:
            matches = sorted(local_matches(pattern))
        if not matches:
            raise InputError(
                f"{pattern}: no such file, or nothing matches.\n"
                + ("Check the bucket and key." if remote else f"Paths are relative to {os.getcwd()}.")
            )
        _refuse_strays(pattern, matches, read)
        found += matches
    return found


def local_matches(pattern: str) -> list[str]:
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
    examples = {piece_for(path, read).format: path for path in paths}
    if "text" in examples and len(examples) > 1:
        text = examples.pop("text")
        raise InputError(
            f"{pattern}: this matches both plain text ({text}) and structured files ({examples.popitem()[1]}).\n"
            "Use a glob such as folder/*.csv, or list the paths."
        )
