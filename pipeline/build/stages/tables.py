"""The small files of the shapes and plan stages."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
import numpy as np

from pipeline.build.stage_info import REJECTS, Rejected
from pipeline.files import atomic_writer
from pipeline.layout import EXAMPLE_COLUMNS

SOURCE, LINE, SUPERVISED, OPENS_ROW = range(len(EXAMPLE_COLUMNS))


def write_tables(folder: Path, tables: Mapping[str, np.ndarray], rejects: Iterable[Rejected]) -> list[str]:
    for name, table in tables.items():
        with atomic_writer(folder / f"{name}.npy") as file:
            np.save(file, np.ascontiguousarray(table), allow_pickle=False)
    with atomic_writer(folder / REJECTS) as file:
        file.writelines(msgspec.json.encode(rejected) + b"\n" for rejected in rejects)
    return [*(f"{name}.npy" for name in tables), REJECTS]


def rejection(origin: np.ndarray, reason: str) -> Rejected:
    return Rejected(int(origin[0]), int(origin[1]), reason)


def whole_rows(reasons: dict[int, str], opens_row: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
    """A row is left out with all its windows. Returns those examples, and the reason at each row's first."""
    if not reasons:
        return np.zeros(0, np.int64), {}
    firsts = np.append(np.flatnonzero(opens_row), len(opens_row))
    rows = {int(np.searchsorted(firsts, example, "right")) - 1: reason for example, reason in sorted(reasons.items())}
    examples = np.concatenate([np.arange(firsts[row], firsts[row + 1]) for row in rows])
    return examples, {int(firsts[row]): reason for row, reason in rows.items()}
