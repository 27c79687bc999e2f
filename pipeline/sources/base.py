"""What every source implements."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pipeline.config import Read, settings
from pipeline.files import STORE
from pipeline.sources.inputs import Inputs
from pipeline.sources.rows import Block, Wanted

ALL_ROWS = 0, 2**40  # the range of a part whose rows hold their sounds, and name no files
TABLES = "tables"  # in the store: tables that were in memory


def is_saved_table(path: str) -> bool:
    return os.path.dirname(path).endswith(f"{STORE}/{TABLES}")


class Piece(Struct, frozen=True, omit_defaults=True):
    """A file, a range of it, or several line-aligned files. Its first path is where its rows are said to be from."""

    paths: list[str]
    format: str = ""  # or `aligned`, with a name in `columns` for each path
    compressions: list[str | None] = []
    columns: list[str] = []
    start: int = 0  # A range of bytes owns the lines, or the row groups, that begin inside it.
    stop: int | None = None

    @property
    def folder(self) -> str:
        """What the paths in its rows are relative to."""
        return (
            ""
            if is_saved_table(self.paths[0]) or self.format in ("kaldi", "lhotse")
            else os.path.dirname(self.paths[0])
        )


class Part(Struct, frozen=True, omit_defaults=True, rename={"pieces": "sources"}):
    """The rows that one task reads."""

    pieces: list[Piece]
    bytes: int
    share: tuple[float, float] | None = None  # under `holdout`: the range of the content hash to keep
    blocks: tuple[int, int] | None = None  # of a file that cannot be cut: those that start in this byte range
    rows: tuple[int, int] | None = None  # a range of the rows of a manifest, whose rows name further files
    linked: list[str] = []  # the files that those rows name

    @property
    def paths(self) -> list[str]:
        return [path for piece in self.pieces for path in piece.paths]


class Source:
    """The rows of one split. A subclass implements `parts` and `read`."""

    class Settings(settings.Settings, frozen=True, kw_only=True):
        pass

    def __init__(self, settings: Any, read: Read, local_path: Callable[[str], str] = str) -> None:
        """`local_path` tells where a path of the config can be opened."""
        self.settings, self.read_settings, self.local_path = settings, read, local_path

    def parts(self, inputs: Inputs, cost: int) -> list[Part]:
        """Cut the split into parts that are worth a job each. The number of cores must play no part in that.

        `cost` is how many times longer than plain text these rows take. Each file that `inputs` is asked about is
        watched for changes.
        """
        raise NotImplementedError

    def fingerprint(self, part: Part, digests: Mapping[str, str]) -> Any:
        """JSON-like values that change whenever the part's rows do. `digests` has those that `inputs` took."""
        return self.settings, [replace(piece, paths=[digests[path] for path in piece.paths]) for piece in part.pieces]

    def read(self, piece: Piece, wanted: Wanted) -> Iterator[Block]:
        raise NotImplementedError

    def locate(self, piece: Piece, line: int, column: int = 0) -> str:
        """A row's place, for a message. `column` is which of several aligned files is meant."""
        return f"{piece.paths[column]}, line {line}"
