"""Tables in memory. Each is saved under a key of its content, and is then a file like any other."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from pipeline.errors import ConfigError
from pipeline.files import STORE, DigestingWriter, checksum, replacing
from pipeline.sources.base import TABLES

_ROWS_AT_ONCE = 4096


def _package_of(value: Any) -> set[str]:
    return {f"{kind.__module__.split('.')[0]}.{kind.__name__}" for kind in type(value).__mro__}


def is_table(value: Any) -> bool:
    is_records = isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)
    return is_records or bool(_package_of(value) & {"pyarrow.Table", "pandas.DataFrame", "datasets.Dataset"})


def _as_arrow(table: Any) -> Iterator[pa.Table] | None:
    """None for rows that only Python can hold."""
    if "datasets.Dataset" in _package_of(table):
        if table.format["type"] == "custom":
            return None
        shown, metadata = table.format["columns"], table.features.arrow_schema.metadata
        slices = table.with_format("arrow", None if table.format["output_all_columns"] else shown).iter(_ROWS_AT_ONCE)
        return (each.replace_schema_metadata(metadata) for each in slices)
    if "pandas.DataFrame" in _package_of(table):
        try:
            table = pa.Table.from_pandas(table, preserve_index=any(table.index.names)).replace_schema_metadata()
        except (pa.ArrowException, ValueError, TypeError):  # A column holds values of several types.
            return None
    if not isinstance(table, pa.Table):
        return None
    return (table.slice(at, _ROWS_AT_ONCE) for at in range(0, len(table), _ROWS_AT_ONCE))


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.tolist() if hasattr(value, "tolist") else dict(value) if isinstance(value, Mapping) else str(value)


def _write_records(records: Iterable[Any], file: DigestingWriter, where: str) -> None:
    encode = msgspec.json.Encoder(enc_hook=_plain).encode
    for number, record in enumerate(records, 1):
        try:
            file.write(encode(record) + b"\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"{where}: row {number} cannot be stored ({error}).\nCorrect or remove it.") from None


def saved(table: Any, results: Path, where: str) -> str:
    """The path of the file that holds it."""
    if not len(table):
        raise ConfigError(f"{where}: this table has no rows.")
    folder, slices = results / STORE / TABLES, _as_arrow(table)
    with replacing(new := folder / f".new-{os.urandom(8).hex()}") as temporary, open(temporary, "wb") as raw:
        file = DigestingWriter(raw)
        if slices is None:
            _write_records(table.to_dict("records") if "pandas.DataFrame" in _package_of(table) else table, file, where)
        else:
            first = next(slices)
            with pa.ipc.new_stream(file, first.schema) as writer:
                writer.write_table(first.combine_chunks())
                for each in slices:
                    writer.write_table(each.combine_chunks())
    digest = file.described("").checksum
    path = folder / f"{digest[:20]}.{'jsonl' if slices is None else 'arrow'}"
    if path.exists() and checksum(path) == digest:  # A loader may have it open.
        new.unlink()
    else:
        new.replace(path)
    return str(path)
