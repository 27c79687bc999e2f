"""`manifest.json`: everything that a reader needs to know, with paths relative to it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from pipeline.config.model import training_split
from pipeline.errors import DatasetError, listed
from pipeline.files import StoredFile
from pipeline.record import Record
from pipeline.storage.layout import Layout, Vocabulary

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
REBUILD = "Run the build again; after a damaged byte, run `prepad verify --repair`."


class FieldInfo(Record, Struct, omit_defaults=True):
    type: str
    vocabulary: Vocabulary | None = None
    classes: list[str] | None = None
    mean: list[float] | None = None  # of each feature dimension, over the training split
    variance: list[float] | None = None
    learned: Any = None  # whatever a user's own field type has learned from the training split


class Rejected(Struct, omit_defaults=True):
    """A row that was left out: one line of a rejects file."""

    file: int
    line: int
    reason: str
    after: int | None = None  # how many rows that got a number come before it, unless it got one itself


class SequenceStatistics(Record, Struct):
    tokens: int  # or frames
    padded: int  # places in the padded batches, data included
    padding: float  # the share of those that hold no data
    longest: int
    largest_batch: int

    @classmethod
    def joined(cls, pools: list["SequenceStatistics"]) -> "SequenceStatistics":
        tokens, padded = sum(pool.tokens for pool in pools), sum(pool.padded for pool in pools)
        longest, largest = max(pool.longest for pool in pools), max(pool.largest_batch for pool in pools)
        return cls(tokens, padded, 1 - tokens / padded if padded else 0.0, longest, largest)


class TokenPart(Record, Struct):
    """Unpadded examples: for each array, `<key>.values` and `<key>.offsets` in `folder`."""

    folder: str
    examples: int
    dtypes: dict[str, str]
    class_ids: dict[str, list[int]]  # for each field, from the part's own class numbers to the dataset's
    files: list[StoredFile] = []


class Split(Record, Struct, kw_only=True):
    rows_read: int
    rows_kept: int
    rows_left_out: int
    rows_truncated: int
    rows_cut: int = 0  # by best_fit packing, for being longer than a packed row
    examples: int  # more than `rows_kept` where rows were cut into windows
    supervised: int | None = None  # the tokens that carry loss, where fields have labels
    batches: int
    shapes: int  # distinct ones
    statistics: dict[str, SequenceStatistics]
    layout: Layout
    identity: str = ""  # the same for the same batches; a loader state holds it
    notes: list[str] = []  # what the build has to say, such as that a tokenizer took a slow path
    sources: list[str] = []  # the raw files, which `origins` and the rejects refer to by number
    tables: dict[str, StoredFile] = {}
    stretch_examples: list[int] = []  # the number of examples in each stretch; version 1 has one stretch
    pool_batches: list[int] = []  # the number of batches in each pool; version 1 has one pool
    shard_batches: list[int]  # the number of batches in each shard
    shards: list[StoredFile] = []  # empty under `lazy: process`, which has `parts` instead
    parts: list[TokenPart] = []
    first_use: str | None = None  # where shards are kept that are written on first use

    @property
    def supervised_share(self) -> float:
        """Of the tokens of the fields that have labels."""
        return (self.supervised or 0) / max(
            sum(self.statistics[each.field].tokens for each in self.layout.all_targets), 1
        )


class Manifest(Record, Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    name: str
    key: str  # changes with anything that the dataset is made from
    format: str
    lazy: str
    cache: str
    rename: dict[str, str]
    config: dict[str, Any]
    recipe: StoredFile
    fields: dict[str, FieldInfo] = {}
    splits: dict[str, Split] = {}  # empty under `lazy: all`

    @property
    def split_names(self) -> list[str]:
        return [*self.config["splits"], *self.config["holdout"]]

    @property
    def training_split(self) -> str:
        return training_split(self.config["splits"])

    @property
    def classes(self) -> dict[str, list[str]]:
        return {name: info.classes or [] for name, info in self.fields.items()}

    def files(self) -> Iterator[StoredFile]:
        yield self.recipe
        yield from dict.fromkeys(
            file for info in self.fields.values() if info.vocabulary for file in info.vocabulary.files
        )
        for split in self.splits.values():
            yield from split.tables.values()
            yield from split.shards
            yield from (file for part in split.parts for file in part.files)


def is_foreign(content: bytes) -> bool:
    """Whether a manifest.json is someone else's. One of prepad's own may be cut short or damaged."""
    return not b'{\n "format_version": '.startswith(content[:21]) and b'"path": "recipes/' not in content


class _Version(Struct):
    format_version: int


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=_Version).format_version
        if version > FORMAT_VERSION:
            raise DatasetError(
                f"{path} has format version {version}, but this prepad reads up to {FORMAT_VERSION}.\nUpgrade prepad."
            )
        return msgspec.json.decode(content, type=Manifest)
    except (FileNotFoundError, NotADirectoryError):
        nearby = [
            found.parent
            for parent in (folder, folder.parent, Path("results"))
            for found in parent.glob(f"*/{MANIFEST}")
        ]
        hint = f" Datasets nearby: {listed(sorted(set(nearby)))}." if nearby else ""
        raise DatasetError(
            f"{folder} is not a built dataset: it has no {MANIFEST}.\nRun the build first.{hint}"
        ) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DatasetError(f"{path} is damaged ({error}).\nRun the build again.") from None
