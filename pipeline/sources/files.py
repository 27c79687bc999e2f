"""The source that reads files. A file's name says which format it is in."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any, get_args

from pipeline.config.model import Format, Paths, Read
from pipeline.errors import InputError, listed
from pipeline.object_store import ObjectStore, is_remote
from pipeline.sources.base import Part, Piece, Source, is_saved_table
from pipeline.sources.formats.streams import RawFile
from pipeline.sources.inputs import Inputs
from pipeline.sources.matching import distinct, matches, varying_part
from pipeline.sources.partition import partition
from pipeline.sources.rows import FILE, FOLDER, Block, Rows, Wanted

_SPEECH = "kaldi", "lhotse", "librispeech"
_KALDI_FILES = "text", "segments", "wav.scp", "utt2spk"
# Format: module, function, options. Named rather than imported, as Arrow's Parquet and CSV code is slow to load.
_READERS: dict[str, tuple[str, str, dict[str, object]]] = {
    "jsonl": ("json_document", "json_blocks", {"named_lines": True}),
    "json": ("json_document", "json_blocks", {}),
    "csv": ("table", "table_blocks", {"delimiter": ","}),
    "tsv": ("table", "table_blocks", {"delimiter": "\t"}),
    "text": ("text", "text_blocks", {}),
    "aligned": ("text", "aligned_blocks", {}),
    "conll": ("conll", "conll_blocks", {}),
    "parquet": ("columnar", "parquet_blocks", {}),
    "arrow": ("columnar", "arrow_blocks", {}),
    **{name: ("speech", f"{name}_blocks", {}) for name in _SPEECH},
    "fasttext": ("text", "text_blocks", {"fasttext": True}),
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
    ".feather": "arrow",
}
UNREADABLE = {
    ".xlsx",
    ".xls",
    ".ods",
    ".docx",
    ".pdf",
    ".zip",
    ".tar",
    ".tgz",
    ".7z",
    ".pkl",
    ".wav",
    ".flac",
    ".mp3",
    ".ogg",
    ".opus",
    ".m4a",
    ".sph",
    ".npy",
}


class Files(Source):
    """Paths, globs and folders, or a mapping of columns to line-aligned files."""

    def pieces(self, store: ObjectStore | None = None) -> list[Piece]:
        """The whole files, in order."""
        split, read = self.settings, self.read_settings
        if not isinstance(split, dict):
            paths = distinct([path for path, _ in _data_files(split, read, store)])
            return speech_pieces(paths, read) or [piece_for(path, read) for path in paths]
        files = {column: _data_files(paths, read, store, by_name=True) for column, paths in split.items()}
        if len({len(paths) for paths in files.values()}) > 1:
            counts = ", ".join(f"{len(paths)} for {column}" for column, paths in files.items())
            raise InputError(f"Line-aligned columns need the same number of files each, but there are {counts}.")
        pieces = []
        for group in dict.fromkeys(zip(*files.values(), strict=True)):
            paths, names = (list(each) for each in zip(*group, strict=True))
            if len(set(names) - {None}) > 1:
                problem = f"{listed(paths)} would be read side by side, but their names do not match."
                raise InputError(f"{problem}\nList the files of each column, in the same order.")
            pieces.append(
                Piece(paths, "aligned", [piece_for(path, read).compressions[0] for path in paths], list(files))
            )
        return pieces

    def parts(self, inputs: Inputs, cost: int) -> list[Part]:
        return partition(self.pieces(inputs.remote), self.read_settings, inputs, cost)

    def fingerprint(self, part: Part, digests: Mapping[str, str]) -> Any:
        """The files' bytes, but not their names."""
        return super().fingerprint(part, digests)[1]

    def read(self, piece: Piece, wanted: Wanted) -> Iterator[Block]:
        files = self.raw_files(piece)
        module, function, options = _READERS[piece.format]
        reader = getattr(import_module(f"pipeline.sources.formats.{module}"), function)
        arguments: Any = (files, piece.columns) if piece.format == "aligned" else (files[0], self.read_settings)
        arguments = [files] if piece.format in _SPEECH else arguments
        own = wanted._replace(required=tuple(name for name in wanted.required if name not in (FILE, FOLDER)))
        for block in reader(*arguments, own, **options):
            yield block._replace(parse=partial(_with_names, block.parse, piece.paths[0], wanted))

    def locate(self, piece: Piece, line: int, column: int = 0) -> str:
        counts_from_start = piece.start and piece.format != "parquet"
        return self.raw_files(piece)[column].place(line) if counts_from_start else super().locate(piece, line, column)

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
    if suffix in UNREADABLE and not read.format:
        raise InputError(
            f"{path}: prepad does not read {suffix} files as tables or text.\nUse CSV, JSON Lines or text."
        )
    return Piece([path], (not is_saved_table(path) and read.format) or _FORMATS.get(suffix, "text"), [compression])


def speech_pieces(paths: list[str], read: Read) -> list[Piece]:
    """Those of Kaldi, LibriSpeech or Lhotse. Other files beside them hold no rows."""

    def piece(kind: str, *own: str) -> Piece:
        return Piece(list(own), kind, [COMPRESSIONS.get(os.path.splitext(path)[1]) for path in own])

    if read.format == "lhotse":
        recordings = [path for path in paths if "recordings" in os.path.basename(path)]
        return [piece("lhotse", path, *recordings) for path in paths if path not in recordings]
    if read.format:
        return []
    folders = [os.path.dirname(path) for path in paths if os.path.basename(path) == "wav.scp"]
    # Kaldi keeps copies of a folder's parts inside it.
    folders = [own for own in folders if not any(own.startswith(f"{other}/") for other in folders)]
    present = set(paths)
    kaldi = ([path for name in _KALDI_FILES if (path := os.path.join(folder, name)) in present] for folder in folders)
    transcripts = (piece("librispeech", path) for path in paths if path.endswith(".trans.txt"))
    return [piece("kaldi", *own) for own in kaldi] or list(transcripts)


def _data_files(
    patterns: Paths, read: Read, store: ObjectStore | None, *, by_name: bool = False
) -> list[tuple[str, tuple[str, ...] | None]]:
    """Each file and, `by_name`, what tells it from the others that its pattern matches."""
    found: list[tuple[str, tuple[str, ...] | None]] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (paths := matches(pattern, store)):
            advice = "Check the address." if is_remote(pattern) else f"Paths are relative to {os.getcwd()}."
            raise InputError(f"{pattern}: no such file, or nothing matches.\n{advice}")
        if not speech_pieces(paths, read):
            _refuse_strays(pattern, paths, read)
        if by_name and len(paths) > 1:
            found += sorted(((path, varying_part(pattern, path)) for path in paths), key=lambda pair: pair[1])
        else:
            found += [(path, None) for path in paths]
    return found


def _with_names(parse: Callable[[], Rows], path: str, wanted: Wanted) -> Rows:
    rows, names = parse(), {FILE: os.path.basename(path), FOLDER: os.path.basename(os.path.dirname(path))}
    for column, name in names.items():
        if column in wanted.names:
            rows.columns[column] = [name] * len(rows)
    return rows


def _refuse_strays(pattern: str, paths: list[str], read: Read) -> None:
    """Notes that lie beside tables would be read as examples."""
    examples = {piece_for(path, read).format: path for path in paths}
    if "text" in examples and len(examples) > 1:
        text = examples.pop("text")
        raise InputError(
            f"{pattern}: this matches both plain text ({text}) and structured files ({examples.popitem()[1]}).\n"
            "Use a glob such as folder/*.csv, or list the paths."
        )
