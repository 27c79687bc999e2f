"""Count the units that a vocabulary is fitted on: words, characters, or the pieces that a subword trainer reads."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline.files import atomic_writer
from pipeline.ragged import strings_of, to_arrow, utf8_of
from pipeline.tokenization.characters import code_points
from pipeline.tokenization.cuts import WordCuts
from pipeline.tokenization.normalizing import normalized
from pipeline.tokenization.settings import Char, Counted, Trained
from pipeline.tokenization.words import words_of

SCHEMA = pa.schema([("token", pa.large_string()), ("count", pa.int64())])
_BUCKETS = 64  # Counts are stored by hash bucket, so that they can be merged a share at a time.
_MERGE_ROWS = 3_000_000


def count_units(texts: pa.Array, settings: Counted | Trained) -> pa.Table:
    """Characters, or the pieces between spaces. `CountWriter` makes words of those, once for all the blocks."""
    if isinstance(settings, Char):
        counts = np.bincount(code_points(normalized(texts, lowercase=settings.lowercase)).values)
        seen = np.flatnonzero(counts)
        return pa.table([pa.array(map(chr, seen), pa.large_string()), counts[seen]], schema=SCHEMA)
    pieces, _ = WordCuts().split(utf8_of(texts))
    return pa.table(strings_of(pieces).value_counts().flatten(), schema=SCHEMA)


def _as_words(pieces: pa.Table, *, lowercase: bool) -> pa.Table:
    tokens, groups = words_of(pieces["token"].combine_chunks(), lowercase=lowercase)
    return pa.table([tokens, np.repeat(pieces["count"].to_numpy(), np.diff(groups))], schema=SCHEMA)


def summed(tables: Sequence[pa.Table]) -> pa.Table:
    table = pa.concat_tables([SCHEMA.empty_table(), *tables])
    coded = table["token"].combine_chunks().dictionary_encode()
    counts = np.bincount(coded.indices.to_numpy(), table["count"].to_numpy(), len(coded.dictionary))
    return pa.table([coded.dictionary, counts.astype(np.int64)], schema=SCHEMA)


class CountWriter:
    """Adds up counts in memory, and starts a new file whenever there are too many."""

    def __init__(self, folder: Path, settings: Counted | Trained) -> None:
        self._settings = settings
        self._folder, self._tables, self.files = folder, list[pa.Table](), list[str]()

    def add(self, counts: pa.Table) -> None:
        self._tables.append(counts)
        if self._is_over(1):
            self._tables = [summed(self._tables)]
            if self._is_over(0.5):
                self.flush()

    def _is_over(self, share: float) -> bool:
        return sum(len(table) + table.nbytes // 16 for table in self._tables) > share * _MERGE_ROWS

    def flush(self) -> None:
        table, self._tables = summed(self._tables), []
        if isinstance(self._settings, Counted) and not isinstance(self._settings, Char):
            table = _as_words(table, lowercase=self._settings.lowercase)  # A word may now come twice.
        utf8 = utf8_of(table["token"].combine_chunks())
        buckets = np.add.reduceat(utf8.values, utf8.offsets[:-1], dtype=np.uint8) % _BUCKETS
        order = np.argsort(buckets, kind="stable")
        batch = pa.record_batch([column.combine_chunks() for column in table.take(to_arrow(order))], schema=SCHEMA)
        bounds = np.searchsorted(buckets[order], np.arange(_BUCKETS + 1))
        self.files.append(f"counts-{len(self.files)}.arrow")
        with atomic_writer(self._folder / self.files[-1]) as file, pa.ipc.new_file(file, SCHEMA) as writer:
            for start, stop in pairwise(bounds):
                writer.write_batch(batch[start:stop])


def merged_counts(paths: Sequence[Path]) -> Iterator[pa.Table]:
    """Total counts, in shares that have no token in common."""
    for bucket in range(_BUCKETS):
        tables: list[pa.Table] = []
        for path in paths:
            with pa.OSFile(str(path)) as file:
                tables.append(pa.table(pa.ipc.open_file(file).get_batch(bucket)))
            if sum(map(len, tables[1:])) > _MERGE_ROWS:
                tables = [summed(tables)]
        yield summed(tables)


def most_frequent(paths: Sequence[Path], limit: int | None, min_count: int = 1) -> pa.Table:
    """By falling count, ties by spelling."""
    kept: list[pa.Table] = []

    def ranked() -> pa.Table:
        return pa.concat_tables(kept).sort_by([("count", "descending"), ("token", "ascending")]).slice(0, limit)

    for table in merged_counts(paths):
        kept.append(table.filter(to_arrow(table["count"].to_numpy() >= min_count)))
        if limit is not None and sum(map(len, kept)) > limit + _MERGE_ROWS // 2:
            kept = [ranked()]
    return ranked()
