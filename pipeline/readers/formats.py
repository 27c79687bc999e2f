"""The reader of each format."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module

from pipeline.config import Read
from pipeline.readers.rows import Block, Wanted
from pipeline.readers.sources import Source
from pipeline.readers.streams import RawFile
from pipeline.readers.text import aligned_blocks

# Format: module, function, options. Named rather than imported, as Arrow's Parquet and CSV code is slow to load.
_READERS: dict[str, tuple[str, str, dict[str, object]]] = {
    "jsonl": ("json_document", "json_blocks", {"named_lines": True}),
    "json": ("json_document", "json_blocks", {}),
    "csv": ("table", "table_blocks", {"delimiter": ","}),
    "tsv": ("table", "table_blocks", {"delimiter": "\t"}),
    "text": ("text", "text_blocks", {}),
    "conll": ("conll", "conll_blocks", {}),
    "parquet": ("parquet", "parquet_blocks", {}),
}


def raw_files(source: Source, read: Read, local_path: Callable[[str], str] = str) -> list[RawFile]:
    return [
        RawFile(path, local_path(path), compression, read.encoding, source.start, source.stop)
        for path, compression in zip(source.paths, source.compressions, strict=True)
    ]


def read_blocks(source: Source, files: Sequence[RawFile], read: Read, wanted: Wanted) -> Iterator[Block]:
    if source.format == "aligned":
        return aligned_blocks(files, source.columns, wanted)
    module, function, options = _READERS[source.format]
    reader = partial(getattr(import_module(f"pipeline.readers.{module}"), function), **options)
    return reader(files[0], read, wanted)
