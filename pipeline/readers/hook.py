"""`transform: file.py:function`, the user's own step between reading and tokenizing."""

import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pipeline.errors import ConfigError, InputError, quoted, suggestion
from pipeline.readers.rows import ABSENT, Rejection, Rows, Wanted, as_list, rows_from_records

ROW_KEY = "_row"  # How a returned record is traced to its file and line.


class Hook:
    def __init__(self, path: Path, function: str) -> None:
        self.path, self.name = path, f"{path}:{function}"
        module = sys.modules.setdefault(f"prepad_hook_{id(self)}", ModuleType(f"prepad_hook_{id(self)}"))
        module.__file__ = str(path)
        try:
            # Compiled from source: a cached .pyc is trusted by size and mtime, and may be stale.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            raise self._failure(error) from None
        functions = [name for name, value in vars(module).items() if callable(value)]
        if function not in functions:
            raise ConfigError(f"{path} has no function {function!r}. {suggestion(function, functions, 'Functions')}")
        self._function = getattr(module, function)

    def __call__(self, rows: Rows, wanted: Wanted) -> tuple[Rows, list[Rejection]]:
        """The rows that come back, and those that the hook filtered out."""
        names = [*rows.columns, ROW_KEY]
        values = zip(*map(as_list, rows.columns.values()), range(len(rows)), strict=True)
        records = [{key: value for key, value in zip(names, row, strict=True) if value is not ABSENT} for row in values]
        try:
            result = self._function(records) if records else []
            returned = None if result is None or isinstance(result, dict | str) else list(result)
        except Exception as error:
            raise self._failure(error) from None
        if returned is None or not all(record is None or isinstance(record, dict) for record in returned):
            raise InputError(f"{self.name} must return a list of records, each a dict or None, not {quoted(result)}.")
        kept = dict(sorted(self._traced(returned, len(rows)).items()))
        order = np.array(list(kept), np.int64)
        # Row numbers stand in for lines, to be looked up afterwards.
        picked = rows_from_records(list(kept.values()), order, wanted)
        bad = rows.bad + rows.rejections({bad.line: f"after {self.name}, {bad.reason}" for bad in picked.bad})
        dropped = {row: "the transform filtered it out" for row in range(len(rows)) if row not in kept}
        return Rows(picked.columns, rows.lines[picked.lines], bad, rows.sources[picked.lines]), rows.rejections(dropped)

    def _traced(self, returned: list[Any], count: int) -> dict[int, dict[str, Any]]:
        kept: dict[int, dict[str, Any]] = {}
        for position, record in enumerate(returned):
            if record is None:
                continue
            row = record.get(ROW_KEY, position if len(returned) == count else None)
            if not isinstance(row, int) or not 0 <= row < count or row in kept:
                raise InputError(
                    f"{self.name} returned records that cannot be traced to their lines.\nReturn at most one record "
                    f"for each that came in: keep its {ROW_KEY!r} key, or keep the order, with None for a dropped one."
                )
            kept[row] = record
        return kept

    def _failure(self, error: Exception) -> InputError:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)
        ]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        return InputError(f"{self.path}, line {line}: the transform raised {type(error).__name__}: {error}")
