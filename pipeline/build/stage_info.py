"""What each stage tells later ones, in its receipt."""

from msgspec import Struct

from pipeline.errors import InputError
from pipeline.layout import Layout, Vocabulary
from pipeline.shards.manifest import FieldInfo, TokenPart

EXAMPLE_TABLE = "examples.table"
REJECTS = "rejects.jsonl"


class Rejected(Struct):
    file: int
    line: int
    reason: str


class TokensInfo(Struct):
    layout: Layout
    vocabularies: dict[str, Vocabulary]
    examples: int = 0
    rows_read: int = 0
    rows_kept: int = 0
    rows_truncated: int = 0
    newlines: int = 0
    present: list[str] = []
    classes: dict[str, list[str]] = {}
    tails: dict[str, tuple[int, ...]] = {}
    ranges: dict[str, tuple[int, int]] = {}  # of each integer array
    frames: dict[str, int] = {}
    moments: dict[str, list[list[float]]] = {}
    notes: list[str] = []


class ShapesInfo(Struct):
    layout: Layout
    fields: dict[str, FieldInfo]
    parts: list[TokenPart]
    ranges: dict[str, tuple[int, int]]
    rows_read: int
    rows_kept: int
    rows_truncated: int
    notes: list[str] = []


def merge_tails(known: dict[str, tuple[int, ...]], more: dict[str, tuple[int, ...]]) -> None:
    for name, tail in more.items():
        if known.setdefault(name, tail) != tail:
            raise InputError(
                f"{name} has the shape {list(known[name])} in some rows, {list(tail)} in others.\nMake them equal."
            )
