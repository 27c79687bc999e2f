"""Settings of a dataset. The descriptions are the config reference."""

import re
from collections.abc import Collection
from enum import StrEnum
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from pipeline.config.settings import Positive, Settings, doc

Paths = str | Annotated[list[str], Meta(min_length=1)]
Format = Literal["jsonl", "json", "csv", "tsv", "text", "fasttext", "conll", "parquet", "arrow", "lhotse"]
_FOR_EVALUATION = re.compile(
    r"^(?!.*train)(.*[\W_])?(test[ab]?|dev|val|valid|validation|eval)([\W\d_]|$)", re.IGNORECASE
)


class LazyStrategy(StrEnum):
    """Which work waits for the training job."""

    NONE = "none"
    PROCESS = "process"
    ALL = "all"


class CacheStrategy(StrEnum):
    """What is kept once it is computed."""

    NONE = "none"
    LOADED = "loaded"
    PROCESSED = "processed"


class Read(Settings, frozen=True, kw_only=True):
    format: Annotated[Format | None, doc("Default: from each file's name.")] = None
    encoding: Annotated[str, doc("Any codec that Python knows.")] = "utf-8"
    delimiter: Annotated[str | None, doc("One character. Default: found from the header.")] = None
    quoting: Annotated[
        Literal["csv", "none"] | None,
        doc("`none` takes quotes as text. Default: `csv`; in a TSV, found from the data."),
    ] = None
    quote: Annotated[Literal['"', "'"], doc("The character that quotes a cell.")] = '"'
    columns: Annotated[
        Annotated[list[str], Meta(min_length=1)] | None,
        doc("Names for the columns of a table with no header, of CoNLL, or of JSON records that are lists."),
    ] = None
    unit: Annotated[Literal["line", "paragraph", "file"], doc("A text file's example, in column `text`.")] = "line"
    pattern: Annotated[str | None, doc("A regular expression whose named groups cut a text line into columns.")] = None
    records: Annotated[
        str | None, doc("Dotted path to the records in a JSON document. `*` is every key, `{split}` the split's name.")
    ] = None
    by_column: Annotated[bool, doc("A JSON document holds a list or an object for each column.")] = False
    split_column: Annotated[str | None, doc("A column that names each row's split, where splits share a file.")] = None


class Pack(Settings, frozen=True, kw_only=True):
    length: Annotated[Positive, doc("Tokens in a packed row.")]
    mode: Annotated[
        Literal["best_fit", "concat"], doc("Keep examples whole, or join them with eos in source order and cut.")
    ] = "best_fit"


class Batching(Settings, frozen=True, kw_only=True):
    max_frames: Annotated[Positive | None, doc("Inclusive bound on rows x padded length, for every field.")] = None
    batch_size: Annotated[Positive | None, doc("A fixed number of rows instead.")] = None
    sort: Annotated[bool, doc("Group rows of similar shape. If false, keep source order.")] = True
    max_batch_size: Annotated[Positive | None, doc("A cap on rows.")] = None
    max_joint: Annotated[
        Annotated[int, Meta(ge=1)] | None, doc("Bound on B x T x (U+1), over the first two sequence fields.")
    ] = None
    pad_to_multiple: Annotated[Positive, doc("Round widths up.")] = 1
    max_shapes: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None, doc("At most this many distinct batch shapes in a split.")
    ] = None
    oversize: Annotated[Literal["error", "alone", "drop"], doc("For an example that alone breaks a bound.")] = "error"
    seed: Annotated[int, Meta(ge=0), doc("Breaks ties between rows of one shape.")] = 0
    distinct: Annotated[list[str], doc("Fields whose values never repeat within a batch.")] = []
    pack: Annotated[Pack | None, doc("Put several examples into each row.")] = None


class Shards(Settings, frozen=True, kw_only=True):
    format: Annotated[Literal["arrow", "pt"], doc("File format.")] = "arrow"
    size_mb: Annotated[float, Meta(gt=0, le=1024), doc("Size to aim for.")] = 32.0


class Dataset(Settings, frozen=True, kw_only=True):
    splits: Annotated[
        dict[str, Paths | dict[str, Any]],
        Meta(min_length=1),
        doc("For each split a path, glob or folder, a list of them, line-aligned files by column, or your own source."),
    ]
    fields: Annotated[dict[str, dict[str, Any]], doc("What a batch holds. Required, unless `like` gives them.")] = {}
    batching: Annotated[Batching, doc("How rows are grouped. Required, unless `like` gives it.")] = Batching()
    like: Annotated[
        str | None, doc("A dataset of this config, or a built folder, whose vocabularies and classes are used.")
    ] = None
    read: Annotated[Read, doc("For files that need more than their name to be read.")] = Read()
    transform: Annotated[str | None, doc("`file.py:function`, a hook that cleans or filters records.")] = None
    transform_files: Annotated[list[str], doc("Data files that the hook opens: paths, globs or folders.")] = []
    on_bad_row: Annotated[Literal["error", "skip"], doc("Stop, or leave the row out and record it.")] = "error"
    holdout: Annotated[
        dict[str, Annotated[float, Meta(gt=0, lt=1)]], doc("Shares of `train` to split off: `{valid: 0.05}`.")
    ] = {}
    holdout_seed: Annotated[int, Meta(ge=0, lt=2**62), doc("Seeds the content hash behind `holdout`.")] = 0
    holdout_by: Annotated[
        str | list[str], doc("Columns, such as a speaker, whose rows stay on one side. Default: the inputs.")
    ] = []
    filter_splits: Annotated[
        list[str], doc("Further splits in which settings may leave rows out, as they do in `train`.")
    ] = []
    rename: Annotated[dict[str, str], doc("Batch keys to serve under another name.")] = {}
    shards: Annotated[Shards, doc("How batches are stored.")] = Shards()
    lazy: Annotated[LazyStrategy, doc("Which work waits for the training job.")] = LazyStrategy.NONE
    cache: Annotated[CacheStrategy, doc("What is kept once it is computed.")] = CacheStrategy.PROCESSED
    extensions: Annotated[list[str], doc("`module:Class` for each stage or tokenizer engine of your own.")] = []

    @property
    def training_split(self) -> str:
        return training_split(self.splits)

    def is_training(self, split: str) -> bool:
        return is_training(split, self.splits)

    def read_as(self, split: str) -> str:
        """A holdout's rows are read as those of the training split."""
        return self.training_split if split in self.holdout else split

    def reading_of(self, split: str) -> Read:
        records = self.read.records
        return replace(self.read, records=records and records.replace("{split}", self.read_as(split)))

    def filters(self, split: str | None) -> bool:
        """Whether settings may leave rows of this split out. An evaluation split stays whole."""
        return split is not None and (self.is_training(split) or split in self.holdout or split in self.filter_splits)

    def batching_of(self, split: str) -> Batching:
        """In a split that stays whole, a long row that would have been left out makes a batch of its own."""
        drops = self.batching.oversize == "drop" or any(own.get("overflow") == "drop" for own in self.fields.values())
        return replace(self.batching, oversize="alone") if drops and not self.filters(split) else self.batching

    @property
    def keeps_tokens(self) -> bool:
        return self.cache != CacheStrategy.NONE or self.lazy == LazyStrategy.PROCESS


def training_split(names: Collection[str]) -> str:
    """The split that vocabularies and classes come from."""
    return "train" if "train" in names else min(names, key=lambda name: bool(_FOR_EVALUATION.search(name)))


def is_training(split: str, names: Collection[str]) -> bool:
    """A dataset that holds only a test set has no split to shuffle and filter."""
    return split == training_split(names) and not _FOR_EVALUATION.search(split)


class Config(Settings, frozen=True, kw_only=True):
    datasets: Annotated[dict[str, Dataset], Meta(min_length=1), doc("Each is built into `<results>/<name>/`.")]
    results: Annotated[str, Meta(min_length=1), doc("The folder for datasets and cached artifacts.")] = "results"
    upload: Annotated[str | None, doc("`s3://bucket/prefix` or `gs://...`: also publish each dataset there.")] = None
