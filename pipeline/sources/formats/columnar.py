"""Parquet and Arrow files, as Hugging Face datasets are kept. A row's number, from 1, stands in for its line."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.config import Read
from pipeline.errors import InputError
from pipeline.ragged import offsets_of
from pipeline.sources.formats.streams import BLOCK_BYTES, RawFile
from pipeline.sources.rows import Block, Rows, Wanted, missing_column, named, rows_from_records

_FIRST_ROWS, _MOST_ROWS = 8, 8192  # in a batch of a Parquet file


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """What `datasets` notes about a column of class numbers, or of lists of them."""

    def names_in(feature: Any) -> Any:
        if isinstance(feature, list):
            return names_in(feature[0]) if feature else None
        return feature.get("names") if feature.get("_type") == "ClassLabel" else names_in(feature.get("feature", []))

    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {column: list(map(str, names)) for column, own in features.items() if (names := names_in(own))}
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        return {}


def _usable(column: pa.Array) -> pa.Array:
    """In a type that Arrow can take rows of, and that Python has values for."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _usable(column.dictionary_decode())
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return column.cast(pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary())
    if getattr(kind, "unit", None) == "ns":
        coarser = pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else None
        return column.cast(coarser or (pa.time64 if pa.types.is_time(kind) else pa.duration)("us"), safe=False)
    return column


def _parse(file: RawFile, batch: pa.RecordBatch, first_row: int, wanted: Wanted, classes: dict[str, list[str]]) -> Rows:
    try:
        batch.validate(full=True)
    except pa.ArrowException as error:
        raise file.error(first_row, f"the rows from here on are damaged ({error}).\nExport the file again.") from None
    lines = np.arange(len(batch)) + first_row
    columns = dict(zip(batch.schema.names, map(_usable, batch.columns), strict=True))
    if not wanted.everything and any("." in name and name not in columns for name in wanted.names):
        rows = rows_from_records(pa.record_batch(columns).to_pylist(), lines, wanted)
    else:
        rows = Rows(named(columns, len(batch), wanted, ""), lines)
    return replace(rows, has_filled_keys=True, class_names=classes)


def _columns(file: RawFile, schema: pa.Schema, wanted: Wanted) -> list[str]:
    for name in () if wanted.everything else wanted.required:
        if name not in schema.names and name.split(".")[0] not in schema.names:
            raise InputError(f"{file.name}: {missing_column(name, schema.names)}")
    return [name for name in schema.names if wanted.everything or name in wanted.roots]


def _blocks(
    file: RawFile, batches: Iterable[pa.RecordBatch], schema: pa.Schema, wanted: Wanted, row: int = 1
) -> Iterator[Block]:
    classes = _class_names(schema)
    for batch in batches:
        step = len(batch) * BLOCK_BYTES // (batch.nbytes + 1) + 1
        for some in (batch.slice(at, step) for at in range(0, len(batch), step)):
            yield Block(some.nbytes, partial(_parse, file, some, row, wanted, classes))
            row += len(some)


def _sized_batches(table: Any, groups: list[int], columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Only reading tells how large rows are: a value that many of them repeat is stored once."""
    for batch in table.iter_batches(_FIRST_ROWS, groups, columns, use_threads=False):
        yield batch
        table.reader.set_batch_size(min(len(batch) * BLOCK_BYTES // (batch.nbytes + 1) + 1, 4 * len(batch), _MOST_ROWS))


def parquet_blocks(file: RawFile, read: Read, wanted: Wanted) -> Iterator[Block]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            columns = _columns(file, table.schema_arrow, wanted)
            groups = [table.metadata.row_group(number) for number in range(table.num_row_groups)]
            sizes = [sum(g.column(at).total_compressed_size for at in range(g.num_columns)) for g in groups]
            starts = offsets_of(np.array(sizes, np.int64))[:-1]
            first, stop = starts.searchsorted([file.start, file.stop or 2**62]).tolist()
            batches = _sized_batches(table, list(range(first, stop)), columns) if first < stop else ()
            yield from _blocks(file, batches, table.schema_arrow, wanted, 1 + sum(g.num_rows for g in groups[:first]))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.name}: not a whole Parquet file ({error}).\nDownload or export it again.") from None


def arrow_blocks(file: RawFile, read: Read, wanted: Wanted) -> Iterator[Block]:
    """Both of Arrow's layouts: the file, and the stream that `datasets` writes."""
    try:
        with pa.OSFile(file.path) as source:
            if source.read_at(6, 0) == b"ARROW1":
                source.seek(0)
                reader = pa.ipc.open_file(source)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                if source.read_at(4, max(source.size() - 4, 0)) != bytes(4):  # Else a cut between batches would pass.
                    raise OSError("it lacks the mark that ends a stream")
                source.seek(0)
                batches = reader = pa.ipc.open_stream(source)
            columns = _columns(file, reader.schema, wanted)
            yield from _blocks(file, (batch.select(columns) for batch in batches), reader.schema, wanted)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.name}: not a whole Arrow file ({error}).\nDownload or save it again.") from None
