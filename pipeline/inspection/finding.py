"""Find an example among the batches, by its row or by where it comes from."""

from pathlib import Path

import numpy as np

from pipeline.errors import ConfigError, listed
from pipeline.loading.folders import LocalFolder
from pipeline.loading.stored_split import StoredSplit


def batches_with_row(stored: StoredSplit, rows: np.ndarray) -> list[int]:
    plan = stored.plan
    members = rows
    if stored.split.layout.packed:
        members = plan.packs.row_of(np.flatnonzero(np.isin(plan.packs.values[:, 0], rows)))
    slots = np.flatnonzero(np.isin(plan.members.values, members))
    return sorted(set(plan.members.row_of(slots).tolist()))


def _rows_at(stored: StoredSplit, file: int, line: int) -> tuple[np.ndarray, int]:
    """The examples of the last record that starts at or before this line, and where it starts."""
    origins = stored.plan.table("origins")
    for rejected in stored.rejects():
        if (rejected.file, rejected.line) == (file, line):
            raise ConfigError(f"{stored.split.sources[file]}, line {line} was left out: {rejected.reason}")
    earlier = np.flatnonzero((origins[:, 0] == file) & (origins[:, 1] <= line))
    start = int(origins[earlier, 1].max(initial=0))
    return earlier[origins[earlier, 1] == start], start


def rows_from(folder: LocalFolder, split: str | None, file: str, line: int) -> tuple[StoredSplit, np.ndarray]:
    found, known = [], []
    for name in [split] if split else folder.manifest().split_names:
        stored = StoredSplit(folder, name)
        known += stored.split.sources
        for number, source in enumerate(stored.split.sources):
            if Path(source).absolute() == Path(file).absolute() or f"/{source}".endswith(f"/{file}"):
                rows, start = _rows_at(stored, number, line)
                found += [(start, source, stored, rows)] if len(rows) else []
    if len({source for _, source, _, _ in found}) != 1:
        problem = "names several files" if found else "is not where any example comes from"
        raise ConfigError(f"{file}:{line} {problem}. The files are: {listed(dict.fromkeys(known), 10)}.")
    # Under `holdout`, several splits draw on one file.
    return max(found, key=lambda match: match[0])[2:]
