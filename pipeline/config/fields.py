"""Settings of fields and their tokenizers. The descriptions are the config reference."""

import math
from string import Formatter
from typing import Annotated, Literal

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1, lt=2**31)]


def doc(text: str) -> Meta:
    return Meta(description=text)


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class TokenizerSettings(Settings, frozen=True, kw_only=True, tag_field="kind"):
    blank: Annotated[bool, doc("Reserve a CTC or transducer blank: id 4 if fitted, else one past the last id.")] = False


class Fitted(TokenizerSettings, frozen=True, kw_only=True):
    lowercase: Annotated[bool, doc("Lowercase before counting and tokenizing.")] = False
    special_tokens: Annotated[
        list[str], doc("Tokens such as `<2de>` or `<mask>`, kept whole wherever a text spells them.")
    ] = []

    def reserved_tokens(self) -> list[str]:
        """The tokens that open the vocabulary, in id order."""
        own = ["<pad>", "<unk>", "<bos>", "<eos>", *(["<blank>"] if self.blank else [])]
        return list(dict.fromkeys([*own, *self.special_tokens]))


class Counted(Fitted, frozen=True, kw_only=True):
    min_count: Annotated[Positive, doc("Rarer tokens become unk.")] = 1
    vocab_size: Annotated[Positive | None, doc("Keep the most frequent, special tokens included.")] = None


class Word(Counted, frozen=True, tag="word"):
    """Split on white space."""


class Char(Counted, frozen=True, tag="char"):
    """One token a code point, spaces included."""


class Jieba(Counted, frozen=True, tag="jieba"):
    """As `word`, after Chinese segmentation."""


class Trained(Fitted, frozen=True, kw_only=True):
    vocab_size: Annotated[Positive, doc("Upper bound, special tokens included.")] = 8000


class Bpe(Trained, frozen=True, tag="bpe"):
    """Byte-level BPE. From `vocab_size` 1,000 on, it holds all 256 bytes and never gives unk."""


class Unigram(Trained, frozen=True, tag="unigram"):
    """SentencePiece's unigram model."""


class WordPiece(Trained, frozen=True, tag="wordpiece"):
    """BERT's WordPiece."""


class Pretrained(TokenizerSettings, frozen=True, kw_only=True, tag="pretrained"):
    """Adds the special tokens that `tokenizers` adds by default."""

    name: Annotated[str, doc("A hub name, a folder, a `tokenizer.json` or a SentencePiece `.model`.")]
    revision: Annotated[str, doc("Branch, tag or commit on the hub.")] = "main"


class Shared(Settings, frozen=True, kw_only=True, tag_field="kind", tag="shared"):
    """Another field's vocabulary, fitted on both fields."""

    field: Annotated[str, doc("The field that defines the tokenizer.")]


Tokenizer = Word | Char | Jieba | Bpe | Unigram | WordPiece | Pretrained | Shared


class FieldSettings(Settings, frozen=True, kw_only=True, tag_field="type"):
    column: Annotated[
        str | list[str] | None, doc("A name or dotted path; for a `text` pair, two. Default: the field's name.")
    ] = None
    optional: Annotated[bool, doc("Rows, or a whole split, may lack the column.")] = False

    def columns(self, name: str) -> list[str]:
        """The columns that the field is made from."""
        return self.column if isinstance(self.column, list) else [self.column or name]

    def side_columns(self) -> list[str]:
        """Columns that it uses where a row has them."""
        return []


class SequenceSettings(FieldSettings, frozen=True, kw_only=True):
    max_length: Annotated[Positive | None, doc("In tokens, special ones included, or in frames.")] = None
    min_length: Annotated[int, Meta(ge=0), doc("Shorter rows are left out.")] = 0
    overflow: Annotated[
        Literal["truncate", "drop", "window", "error"] | None,
        doc("What happens past `max_length`. Unset, rows are truncated."),
    ] = None
    pad_to: Annotated[Positive | None, doc("One width for every batch; also the default `max_length`.")] = None
    pad_value: Annotated[int | float | None, doc("Default: the tokenizer's pad id, or 0 for features.")] = None
    pad_side: Annotated[Literal["right", "left"], doc("Where the padding goes.")] = "right"


class Tokenized(SequenceSettings, frozen=True, kw_only=True):
    tokenizer: Annotated[Tokenizer, doc("See the tokenizer kinds.")] = Word()


class Prose(Tokenized, frozen=True, kw_only=True):
    bos: Annotated[bool, doc("Start with the bos token, unless the tokenizer adds it itself.")] = False
    eos: Annotated[bool, doc("End with the eos token, unless the tokenizer adds it itself.")] = False
    lowercase: Annotated[bool, doc("Lowercase before tokenizing.")] = False
    normalize: Annotated[Literal["NFC", "NFKC", "NFD", "NFKD"] | None, doc("Unicode normal form.")] = None


class Ctc(Settings, frozen=True, kw_only=True):
    """Leaves out rows whose target cannot fit into `(frames - trim) // subsampling` steps."""

    input: Annotated[str, doc("The audio or array field.")]
    subsampling: Annotated[Positive, doc("Input frames to one output step.")] = 1
    trim: Annotated[int, Meta(ge=0), doc("Frames lost to unpadded convolutions.")] = 0


class Text(Prose, frozen=True, kw_only=True, tag="text"):
    """`f_ids`, `f_mask`, `f_lengths`; for a pair also `f_type_ids`."""

    template: Annotated[str | None, doc('Joins columns: `"{question}\\n{answer}"`.')] = None
    labels: Annotated[
        Literal["causal", "teacher_forcing"] | None,
        doc("Also serve `labels`; with `teacher_forcing`, `decoder_input_ids` and `decoder_mask` too."),
    ] = None
    ctc: Annotated[Ctc | None, doc("Check that this target fits its input.")] = None

    def template_pieces(self) -> list[tuple[str, str | None]]:
        """Literal text, each with the column that follows it."""
        return [(literal, column) for literal, column, _, _ in Formatter().parse(self.template or "")]

    def columns(self, name: str) -> list[str]:
        if self.template is not None:
            return [column for _, column in self.template_pieces() if column is not None]
        return super().columns(name)


class Document(Prose, frozen=True, kw_only=True, tag="document"):
    """`f_ids` [B,S,L], `f_mask`, `f_lengths` [B,S], `f_counts`. `max_length` limits L."""

    max_sentences: Annotated[Positive | None, doc("Limit on S; follows `overflow`.")] = None
    split: Annotated[Literal["sentence", "line"], doc("How a string is cut. A list is taken as it is.")] = "sentence"


class Chat(Tokenized, frozen=True, kw_only=True, tag="chat"):
    """`f_ids`, `f_mask`, `f_lengths`, and `labels` on the assistant's tokens."""

    prompt: Annotated[str | list[str] | None, doc("Instead of `column`: the user's turn, in one or more columns.")] = (
        None
    )
    completion: Annotated[str | None, doc("The column of the reply to `prompt`.")] = None
    system: Annotated[str | None, doc("A column with the system prompt; rows may lack it.")] = None
    tools: Annotated[str | None, doc("A column with tool definitions; rows may lack it.")] = None
    template: Annotated[str | None, doc("A Jinja file. Default: the tokenizer's own chat template.")] = None

    def prompt_columns(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt or []

    def columns(self, name: str) -> list[str]:
        return [*self.prompt_columns()[:1], self.completion] if self.completion else super().columns(name)

    def side_columns(self) -> list[str]:
        return [column for column in (*self.prompt_columns()[1:], self.system, self.tools) if column]


def spelled_class(value: str | float) -> str:
    """1, 1.0 and "1" are one class, and so are true and "true"."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def sorted_classes(names: set[str]) -> list[str]:
    """By value if all are numbers, so that 10 comes after 9."""
    try:
        if all(math.isfinite(float(name)) for name in names):
            return sorted(names, key=lambda name: (float(name), name))
    except ValueError:
        pass
    return sorted(names)


class Classified(FieldSettings, frozen=True, kw_only=True):
    classes: Annotated[
        Annotated[list[str | int | bool], Meta(min_length=1)] | None,
        doc("Class names in id order. Default: those of `train`, sorted."),
    ] = None
    unlabelled: Annotated[str | int | None, doc("A value that is no class, such as GLUE's -1. It acts as -100.")] = None


class Label(Classified, frozen=True, tag="label"):
    """`f` [B]."""


class Multilabel(Classified, frozen=True, kw_only=True, tag="multilabel"):
    """`f` [B,C], as floats."""

    separator: Annotated[str, Meta(min_length=1), doc("Between the labels in one cell.")] = ","


class Tags(Classified, frozen=True, kw_only=True, tag="tags"):
    """`f`, padded with -100. The text field gains `_word_starts`, `_word_ends` and `_word_lengths`."""

    of: Annotated[str, doc("The text field that holds the words.")]
    align: Annotated[
        Literal["first", "all", "words"], doc("Tag a word's first piece, all its pieces, or serve [B,W].")
    ] = "first"


class Number(FieldSettings, frozen=True, kw_only=True, tag="number"):
    """`f` [B], or [B,D] for a list."""

    dtype: Annotated[Literal["float32", "float64", "int64"], doc("As served.")] = "float32"
    decimal: Annotated[Literal[".", ","] | None, doc("The decimal mark. Needed only for values like `1,234`.")] = None


class Features(SequenceSettings, frozen=True, kw_only=True):
    dtype: Annotated[Literal["float32", "float16"], doc("As stored and served.")] = "float32"


class Array(Features, frozen=True, tag="array"):
    """`f_features` [B,T,D], `f_mask`, `f_lengths`, from `.npy` files named relative to the manifest."""


class Audio(Features, frozen=True, kw_only=True, tag="audio"):
    """`f_features` [B,T,D], `f_mask`, `f_lengths`, from sound files named relative to the manifest."""

    features: Annotated[Literal["fbank", "waveform"], doc("Kaldi's log-mel energies, or samples with D = 1.")] = "fbank"
    sample_rate: Annotated[int, Meta(ge=1000, le=384_000), doc("Other rates are resampled.")] = 16000
    mel_bins: Annotated[int, Meta(ge=3, le=1024), doc("D of `fbank`.")] = 80
    frame_length_ms: Annotated[float, Meta(ge=2, le=1000), doc("Window of `fbank`.")] = 25.0
    frame_shift_ms: Annotated[float, Meta(ge=1, le=1000), doc("Step of `fbank`.")] = 10.0
    channel: Annotated[Annotated[int, Meta(ge=0)] | None, doc("One channel. Default: the mean of all.")] = None
    offset: Annotated[str, doc("The column with a segment's start, in seconds. Rows may lack it.")] = "offset"
    duration: Annotated[str, doc("The column with its length. Used only in rows that have an offset.")] = "duration"

    def side_columns(self) -> list[str]:
        return [self.offset, self.duration]


Field = Text | Label | Multilabel | Number | Tags | Document | Audio | Array | Chat


def tag_of(settings: Struct | type[Struct]) -> str:
    """The `type` or `kind` that selects these settings."""
    return str(settings.__struct_config__.tag)
