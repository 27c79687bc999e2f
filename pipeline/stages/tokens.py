"""`tokens`: read one part of a split, and store its examples unpadded."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pipeline.errors import InputError
from pipeline.fields.examples import Examples, examples_of
from pipeline.files import DigestingWriter, atomic_writer
from pipeline.ragged import renumbered
from pipeline.sources.rows import Rejection, Rows
from pipeline.stages.reading import ReadingStage
from pipeline.stages.task import Task
from pipeline.storage.layout import Layout, Vocabulary

# int32, a row for each example: its piece, line, supervised tokens, whether it opens its row, and its lengths
EXAMPLE_TABLE = "examples.table"
PIECE, LINE, SUPERVISED, OPENS_ROW, LENGTHS = range(5)
REJECTS = "rejects.jsonl"
_ROWS_THAT_SET_A_SHAPE = 25


class TokensInfo(msgspec.Struct):
    """What this stage tells later ones, in its receipt."""

    layout: Layout
    vocabularies: dict[str, Vocabulary]
    largest: list[int]  # in each column of EXAMPLE_TABLE
    examples: int = 0
    rows_read: int = 0
    rows_kept: int = 0
    rows_truncated: int = 0
    newlines: int = 0
    present: list[str] = []
    classes: dict[str, list[str]] = {}
    declared: dict[str, list[str]] = {}  # the classes that the files themselves list
    tails: dict[str, tuple[int, ...]] = {}
    ranges: dict[str, tuple[int, int]] = {}  # of each integer array
    most_values: dict[str, int] = {}  # in one example, of each list of classes
    inexact: list[str] = []  # the scaled arrays that 16-bit integers cannot hold
    sums: dict[str, Any] = {}
    notes: list[str] = []
    counts: dict[str, int] = {}  # by a field's name and what the summary says of them


def merge_tails(known: dict[str, tuple[int, ...]], more: dict[str, tuple[int, ...]]) -> None:
    for name, tail in more.items():
        if known.setdefault(name, tail) != tail:
            problem = f"{name} has the shape {list(known[name])} in some rows, {list(tail)} in others."
            raise InputError(f"{problem}\nMake them equal.")


class Tokens(ReadingStage):
    name, version = "tokens", 9

    def tasks(self) -> Iterator[Task]:
        fields, digests_of = self.workspace.fields, self.workspace.digests_of
        vocabularies = {owner: self.graph.folders("vocabularies", field=owner)[0] for owner in fields.tokenizer_users}
        settings = [
            (name, type(field).__name__, field.encoding_settings(), digests_of(fields.input_files(name)))
            for name, field in fields.items()
        ]
        key = settings, vocabularies, [digests_of(code.files()) for code in self.workspace.engines]
        # They decide where a row is cut that may not be dropped.
        widths = [field.fixed_width for field in fields.sequences.values() if field.settings.overflow == "drop"]
        for split in self.graph.parts:
            yield from self.part_tasks(
                split,
                (key, self.dataset.filters(split) or widths, self.dataset.is_training(split)),
                list(vocabularies.values()),
                kept=self.dataset.keeps_tokens,
            )

    def run(self, task: Task) -> None:
        workspace = self.workspace
        with ExitStack() as files, self.open_part(task) as (reader, fields):
            if any(field.learns_its_shape for field in fields.values()):
                fields.settle_shapes(reader.opening_rows(_ROWS_THAT_SET_A_SHAPE))
            tokenized = fields.tokenized.items()
            vocabularies = {name: field.vocabulary for name, field in tokenized}
            info = TokensInfo(fields.layout, vocabularies, largest=[0] * (LENGTHS + len(fields.layout.axes)))
            writer = _PartWriter(self.artifacts.path(task.folder), info, files)

            def encode(rows: Rows, dropped: list[Rejection]) -> tuple[Examples, list[tuple[int, Rejection]], int]:
                examples = examples_of(fields, rows)
                reader.refuse(examples.bad)
                rejections = sorted(examples.bad + examples.left_out + dropped)
                placed = list(zip(rows.count_before(rejections, examples.kept), rejections, strict=True))
                return examples, placed, len(rows) + len(rows.bad) + len(dropped)

            block_bytes = max((field.encoder.spec.block_bytes for _, field in tokenized), default=0)
            for examples, rejections, rows_read in reader.map(encode, workspace.threads, block_bytes):
                info.rows_read += rows_read
                writer.add(examples, rejections)
                workspace.report(reader.progress)
            info.newlines = reader.newlines
        info.notes = sorted(f"{name}: {note}" for name, field in tokenized for note in field.tally.fallbacks)
        workspace.remarks += [f"Of the text of {name}, {field.tally.shares()}." for name, field in tokenized]
        workspace.remarks += info.notes
        self.artifacts.seal(task.folder, [file.described(name) for name, file in writer.files.items()], info)


class _PartWriter:
    def __init__(self, folder: Path, info: TokensInfo, stack: ExitStack) -> None:
        self._info, self._totals = info, dict.fromkeys(info.layout.unpadded_types, 0)
        names = [f"{key}.{kind}" for key in self._totals for kind in ("values", "offsets")] + [EXAMPLE_TABLE, REJECTS]
        self.files = {name: DigestingWriter(stack.enter_context(atomic_writer(folder / name))) for name in names}
        self._classes: dict[str, dict[str, int]] = {}
        for key in self._totals:
            self.files[f"{key}.offsets"].write(bytes(8))

    def add(self, examples: Examples, rejections: list[tuple[int, Rejection]]) -> None:
        """Each rejection comes with the number of the block's kept rows before it."""
        info = self._info
        for key, ragged in examples.arrays.items():
            values = (
                self._renumbered(key, ragged.values, examples.classes[key])
                if key in examples.classes
                else ragged.values
            )
            self.files[f"{key}.values"].write(np.ascontiguousarray(values).data)
            self.files[f"{key}.offsets"].write((ragged.offsets[1:] + self._totals[key]).data)
            self._totals[key] += len(values)
            if values.dtype.kind in "iu":
                low, high = info.ranges.get(key, (0, 0))
                info.ranges[key] = int(values.min(initial=low)), int(values.max(initial=high))
        for key in (spec.key for spec in info.layout.arrays if spec.scale and spec.key not in info.inexact):
            values = examples.arrays[key].values
            info.inexact += [] if np.array_equal(values, values.clip(-(2**15), 2**15 - 1).astype(np.int16)) else [key]
        columns = [examples.pieces, examples.lines, examples.supervised, examples.opens_row, *examples.lengths]
        self.files[EXAMPLE_TABLE].write(np.stack(columns, 1, dtype=np.int32).tobytes())
        info.largest = [max(int(own.max(initial=0)), known) for own, known in zip(columns, info.largest, strict=True)]
        for key in (spec.key for spec in info.layout.arrays if spec.meaning == "multi_hot"):
            info.most_values[key] = int(examples.arrays[key].lengths.max(initial=info.most_values.get(key, 0)))
        self.files[REJECTS].write(b"".join(_reject_line(each, info.rows_kept + at) for at, each in rejections))
        info.examples += len(examples.lines)
        info.rows_kept += int(examples.kept.sum())
        info.rows_truncated += examples.rows_truncated
        info.present = sorted({*info.present, *examples.present})
        merge_tails(info.tails, examples.tails)
        for name, classes in examples.declared.items():
            info.declared[name] = list(dict.fromkeys([*info.declared.get(name, ()), *classes]))
        info.counts = dict(examples.counts + Counter(info.counts))
        for name, sums in examples.sums.items():
            info.sums[name] = (sums + np.array(info.sums.get(name, 0))).tolist()

    def _renumbered(self, key: str, values: np.ndarray, names: list[str]) -> np.ndarray:
        """From the block's class numbers to the part's."""
        known = self._classes.setdefault(key, {})
        numbers = [known.setdefault(name, len(known)) for name in names]
        self._info.classes[key] = list(known)
        return renumbered(values, numbers)


def _reject_line(rejection: Rejection, after: int) -> bytes:
    cause = rejection.reason.split("\n")[0].encode(errors="backslashreplace").decode()
    return msgspec.json.encode([rejection.source, rejection.column, rejection.line, cause, after]) + b"\n"
