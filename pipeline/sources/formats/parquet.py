"""Parquet. A row's number, from 1, stands in for its line."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from pipeline.config import Read
from pipeline.errors import InputError
from pipeline.sources.formats.streams import BLOCK_BYTES, RawFile
from pipeline.sources.rows import Block, Rows, Wanted, missing_column, named, rows_from_records


def _parse(batch: pa.RecordBatch, first_row: int, wanted: Wanted) -> Rows:
    lines = np.arange(len(batch)) + first_row
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    if not wanted.everything and any("." in name and name not in columns for name in wanted.names):
        return replace(rows_from_records(batch.to_pylist(), lines, wanted), has_filled_keys=True)
    return Rows(named(columns, len(batch), wanted, ""), lines, has_filled_keys=True)


def parquet_blocks(file: RawFile, read: Read, wanted: Wanted) -> Iterator[Block]:
    try:
        with parquet.ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            for name in () if wanted.everything else wanted.required:
                if name not in names and name.split(".")[0] not in names:
                    raise InputError(f"{file.name}: {missing_column(name, names)}")
            columns = [name for name in names if wanted.everything or name in wanted.roots]
            groups = [table.metadata.row_group(number) for number in range(table.num_row_groups)]
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0) + 1
            row = 1
            for batch in table.iter_batches(
                min(BLOCK_BYTES // row_bytes + 1, 8192), columns=columns, use_threads=False
            ):
                batch.validate(full=True)
                yield Block(batch.nbytes, partial(_parse, batch, row, wanted))
                row += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.name}: not a whole Parquet file ({error}).\nDownload or export it again.") from None
