"""`transform: file.py:function`, the user's own step between reading and tokenizing."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import InputError, quoted
from pipeline.ragged import positions_within
from pipeline.sources.rows import ABSENT, Rejection, Rows, Wanted, as_list, rows_from_records
from pipeline.user_code import UserCode, failure_in

ROW_KEY = "_row"  # How a returned record is traced to its file and line.


class Hook:
    """A function with a parameter named `split` is told that."""

    def __init__(
        self, function: Callable[..., Any], name: str, split: str, files: Sequence[str] = (), root: Path = Path()
    ) -> None:
        """`files` hold its code, for the line of an error."""
        self.name, self._files, self._root = name, files, root
        self._function = (
            partial(function, split=split) if "split" in inspect.signature(function).parameters else function
        )

    @classmethod
    def named(cls, reference: str, split: str, root: Path) -> "Hook":
        code = UserCode(reference, root)
        return cls(code.load(), reference, split, code.files(), root)

    def __call__(self, rows: Rows, wanted: Wanted) -> tuple[Rows, list[Rejection]]:
        """The rows that come back, and those that the hook filtered out."""
        names = [*rows.columns, ROW_KEY]
        values = zip(*map(as_list, rows.columns.values()), range(len(rows)), strict=True)
        records = [{key: value for key, value in zip(names, row, strict=True) if value is not ABSENT} for row in values]
        try:
            result = self._function(records) if records else []
            returned = None if result is None or isinstance(result, dict | str) else list(result)
        except Exception as error:
            raise failure_in(self._files, self._root, error) or InputError(f"{self.name}: {error}") from None
        if returned is None or not all(record is None or isinstance(record, dict) for record in returned):
            raise InputError(f"{self.name} must return a list of records, each a dict or None, not {quoted(result)}.")
        traced = sorted(self._traced(returned, len(rows)), key=lambda pair: pair[0])
        origins, counts = np.array([row for row, _ in traced], np.int64), Counter(row for row, _ in traced)
        # The records of one row get places of their own, in the order in which they came back.
        scale = max(counts.values(), default=1)
        rows = replace(rows, places=rows.places * scale, bad=[b._replace(place=b.place * scale) for b in rows.bad])
        places = rows.places[origins] + positions_within(np.array(list(counts.values()), np.int64))
        made = Rows({}, rows.lines[origins], [], rows.sources[origins], places, rows.has_filled_keys)
        picked = rows_from_records([record for _, record in traced], np.arange(len(traced)), wanted)
        bad = rows.bad + made.rejections({bad.line: f"after {self.name}, {bad.reason}" for bad in picked.bad})
        dropped = {row: "the transform filtered it out" for row in range(len(rows)) if row not in counts}
        return replace(made.take(picked.lines), columns=picked.columns, bad=bad), rows.rejections(dropped)

    def _traced(self, returned: list[Any], count: int) -> Iterator[tuple[int, dict[str, Any]]]:
        for position, record in enumerate(returned):
            if record is None:
                continue
            row = record.get(ROW_KEY, position if len(returned) == count else None)
            if not isinstance(row, int) or not 0 <= row < count:
                raise InputError(
                    f"{self.name} returned records that cannot be traced to their lines.\nGive each the {ROW_KEY!r} "
                    "key of the record that it comes from. Or return one for each, with None for a dropped one."
                )
            yield row, record
