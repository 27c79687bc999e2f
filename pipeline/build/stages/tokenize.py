"""Read one part and store its examples, unpadded."""

from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np

from pipeline.build.recipe import Task
from pipeline.build.stage_info import EXAMPLE_TABLE, REJECTS, TokensInfo, merge_tails
from pipeline.build.stages.reading import open_part
from pipeline.build.workspace import Workspace
from pipeline.fields.examples import ExampleMaker, Examples
from pipeline.fields.tokenized import TokenizedField
from pipeline.files import DigestingWriter, atomic_writer
from pipeline.ragged import renumbered
from pipeline.readers.rows import Rejection, Rows


def tokenize(workspace: Workspace, task: Task) -> None:
    with ExitStack() as files, open_part(workspace, task) as (reader, context):
        maker = ExampleMaker(context)
        tokenized = {name: field for name, field in maker.fields.items() if isinstance(field, TokenizedField)}
        info = TokensInfo(maker.layout, {name: field.vocabulary for name, field in tokenized.items()})
        writer = _PartWriter(workspace.artifacts.path(task.folder), info, files)

        def encode(rows: Rows, dropped: list[Rejection]) -> tuple[Examples, list[Rejection], int]:
            examples = maker(rows)
            reader.refuse(examples.bad)
            return (
                examples,
                sorted(examples.bad + examples.left_out + dropped),
                len(rows) + len(rows.bad) + len(dropped),
            )

        block_bytes = max((field.encoder.spec.block_bytes for field in tokenized.values()), default=0)
        for examples, rejections, rows_read in reader.map(encode, workspace.threads, block_bytes):
            info.rows_read += rows_read
            writer.add(examples, rejections)
            workspace.report(reader.progress)
        info.newlines = reader.newlines
    info.notes = sorted(f"{name}: {note}" for name, field in tokenized.items() for note in field.tally.fallbacks)
    workspace.remarks += [f"Of the text of {name}, {field.tally.shares()}." for name, field in tokenized.items()]
    workspace.remarks += info.notes
    workspace.artifacts.seal(task.folder, [file.described(name) for name, file in writer.files.items()], info)


class _PartWriter:
    def __init__(self, folder: Path, info: TokensInfo, stack: ExitStack) -> None:
        self._info, self._totals = info, dict.fromkeys((spec.key for spec in info.layout.arrays), 0)
        names = [f"{key}.{kind}" for key in self._totals for kind in ("values", "offsets")] + [EXAMPLE_TABLE, REJECTS]
        self.files = {name: DigestingWriter(stack.enter_context(atomic_writer(folder / name))) for name in names}
        self._classes: dict[str, dict[str, int]] = {}
        for key in self._totals:
            self.files[f"{key}.offsets"].write(bytes(8))

    def add(self, examples: Examples, rejections: list[Rejection]) -> None:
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
        self.files[EXAMPLE_TABLE].write(examples.table.tobytes())
        self.files[REJECTS].write(b"".join(map(_reject_line, rejections)))
        info.examples += len(examples.table)
        info.rows_kept += examples.rows_kept
        info.rows_truncated += examples.rows_truncated
        info.present = sorted({*info.present, *examples.present})
        merge_tails(info.tails, examples.tails)
        for name, moments in examples.moments.items():
            info.frames[name] = self._totals[f"{name}_features"] // moments.shape[1]
            info.moments[name] = (moments + np.array(info.moments.get(name, 0))).tolist()

    def _renumbered(self, key: str, values: np.ndarray, names: list[str]) -> np.ndarray:
        """From the block's class numbers to the part's."""
        known = self._classes.setdefault(key, {})
        numbers = [known.setdefault(name, len(known)) for name in names]
        self._info.classes[key] = list(known)
        return renumbered(values, numbers)


def _reject_line(rejection: Rejection) -> bytes:
    cause = rejection.reason.split("\n")[0].encode(errors="backslashreplace").decode()
    return msgspec.json.encode([rejection.source, rejection.column, rejection.line, cause]) + b"\n"
