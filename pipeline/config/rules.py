"""Rules that span several keys, and the settings that follow from others."""

import re
from collections import Counter
from collections.abc import Iterator
from string import Formatter

from msgspec.structs import replace

from pipeline.config import fields as f
from pipeline.config.model import Batching, Dataset, Read
from pipeline.errors import ConfigError, suggestion

Problem = tuple[str, str]  # a key's path, and what is wrong with it
_NAME = re.compile(r"\w[\w.-]{0,99}")  # Names become parts of file names.


def resolve_dataset(name: str, dataset: Dataset) -> Dataset:
    """Check a dataset and spell out what its settings imply. The result resolves to itself."""
    if dataset.read.delimiter in ("tab", "\\t"):
        dataset = replace(dataset, read=replace(dataset.read, delimiter="\t"))
    for path, problem in _problems(name, dataset):
        raise ConfigError(f"datasets.{name}{path}: {problem}")
    return replace(dataset, fields={key: _resolve_field(field, dataset) for key, field in dataset.fields.items()})


def _resolve_field(field: f.Field, dataset: Dataset) -> f.Field:
    if isinstance(field, f.SequenceSettings) and field.max_length is None:
        field = replace(field, max_length=field.pad_to)
    pack = dataset.batching.pack
    if pack and isinstance(field, f.Text):
        field = replace(field, labels="causal", eos=field.eos or pack.mode == "concat")
    if pack and pack.mode == "best_fit" and isinstance(field, f.Tokenized) and field.overflow:
        field = replace(field, max_length=field.max_length or pack.length)
    return field


def batch_keys(name: str, dataset: Dataset) -> list[str]:
    """The keys that one field adds to a batch."""
    field = dataset.fields[name]
    if not isinstance(field, f.SequenceSettings):
        return [name]
    suffixes = ["features" if isinstance(field, f.Features) else "ids", "mask", "lengths"]
    if isinstance(field, f.Document):
        suffixes.append("counts")
    if isinstance(field.column, list):
        suffixes.append("type_ids")
    if dataset.is_tagged(name):
        suffixes += ["word_starts", "word_ends", "word_lengths"]
    keys = [f"{name}_{suffix}" for suffix in suffixes]
    if dataset.batching.pack:
        return [*keys, "labels", "position_ids", "segment_ids", "segment_lengths", "cu_seqlens"]
    if isinstance(field, f.Text) and field.labels == "teacher_forcing":
        return [*keys, "labels", "decoder_input_ids", "decoder_mask"]
    return [*keys, "labels"] if isinstance(field, f.Chat) or (isinstance(field, f.Text) and field.labels) else keys


def _problems(name: str, dataset: Dataset) -> Iterator[Problem]:
    names = {"": [name], ".splits": dataset.splits, ".holdout": dataset.holdout, ".fields": dataset.fields}
    for path, group in names.items():
        for item in group:
            if not _NAME.fullmatch(item):
                yield path, f"the name {item!r} may hold only letters, digits, '_', '-' and '.', 100 at most."
    yield from read_problems(dataset.read)
    yield from _split_problems(dataset)
    for key, field in dataset.fields.items():
        for path, problem in _field_problems(key, field, dataset):
            yield f".fields.{key}{path}", problem
    sequences = [field for field in dataset.fields.values() if isinstance(field, f.SequenceSettings)]
    if all(field.optional for field in sequences):
        yield ".fields", "give at least one text, document, chat, audio or array field that is not optional."
    if sum(field.overflow == "window" for field in sequences) > 1:
        yield ".fields", "only one field may have overflow: window."
    for path, problem in batching_problems(dataset.batching, len(sequences)):
        yield f".batching{path}", problem
    yield from _pack_problems(dataset)
    yield from _key_problems(dataset)
    if dataset.transform is not None and not re.fullmatch(r".+:\w+", dataset.transform):
        yield ".transform", "write it as file.py:function."


def read_problems(read: Read) -> Iterator[Problem]:
    try:
        "".encode(read.encoding)
    except (LookupError, ValueError):
        yield ".read.encoding", f"{read.encoding!r} is not a text encoding. Common ones: utf-8, utf-16, cp1252, gbk."
    if read.delimiter is not None and (len(read.delimiter.encode()) != 1 or read.delimiter in '"\r\n'):
        yield ".read.delimiter", 'give one ASCII character, such as ";" or "\\t".'


def _split_problems(dataset: Dataset) -> Iterator[Problem]:
    for split, files in dataset.splits.items():
        if not files:
            yield f".splits.{split}", "name at least one file."
    for split in dataset.holdout.keys() & dataset.splits.keys():
        yield f".holdout.{split}", "a split of this name is listed under `splits` already."
    if sum(dataset.holdout.values()) >= 1:
        yield ".holdout", "the shares must add up to less than 1."
    learns = dataset.holdout or any(
        (isinstance(field, f.Classified) and field.classes is None)
        or (isinstance(field, f.Tokenized) and isinstance(field.tokenizer, f.Counted | f.Trained))
        for field in dataset.fields.values()
    )
    if learns and len(dataset.splits) > 1 and "train" not in dataset.splits:
        yield ".splits", "vocabularies, classes and holdouts come from the split named `train`. Give one that name."


def _reference_problems(path: str, target: str, valid: list[str], what: str) -> Iterator[Problem]:
    if target not in valid:
        yield path, f"{target!r} is not {what}. {suggestion(target, valid, 'Such fields')}"


def _field_problems(name: str, field: f.Field, dataset: Dataset) -> Iterator[Problem]:
    fields = dataset.fields
    if isinstance(field.column, list) and not (isinstance(field, f.Text) and len(field.column) == 2):
        yield ".column", "give one name. Only a text field takes a list, of exactly two columns."
    if isinstance(field, f.SequenceSettings):
        yield from _length_problems(field)
    if isinstance(field, f.Tokenized) and isinstance(field.tokenizer, f.Shared):
        owners = [k for k, v in fields.items() if isinstance(v, f.Tokenized) and not isinstance(v.tokenizer, f.Shared)]
        yield from _reference_problems(".tokenizer.field", field.tokenizer.field, owners, "a field with a tokenizer")
    if isinstance(field, f.Tokenized) and isinstance(field.tokenizer, f.Fitted):
        for token in field.tokenizer.special_tokens:
            if token.split() != [token] or token == "<pad>":
                yield ".tokenizer.special_tokens", f"{token!r} cannot be one. Leave out white space, and <pad>."
    if (
        isinstance(field, f.Classified)
        and field.classes
        and len(set(map(f.spelled_class, field.classes))) < len(field.classes)
    ):
        yield ".classes", "a class is listed twice."
    if isinstance(field, f.Tags):
        texts = [k for k, v in fields.items() if isinstance(v, f.Text) and len(v.columns(k)) == 1 and not v.template]
        yield from _reference_problems(".of", field.of, texts, "a text field with one column")
    if isinstance(field, f.Text):
        yield from _text_problems(name, field, dataset)
    if isinstance(field, f.Chat):
        if bool(field.prompt) != bool(field.completion) or (field.prompt and field.column):
            yield "", "give either `column`, or both `prompt` and `completion`."
        owner = fields[dataset.vocabulary_owner(name)]
        if not (isinstance(owner, f.Tokenized) and isinstance(owner.tokenizer, f.Pretrained)):
            yield ".tokenizer", "a chat field needs its model's tokenizer: {kind: pretrained, name: ...}."


def _length_problems(field: f.SequenceSettings) -> Iterator[Problem]:
    limit = field.max_length or field.pad_to
    if field.pad_to and field.max_length and field.max_length > field.pad_to:
        yield ".max_length", f"{field.max_length} does not fit into pad_to: {field.pad_to}."
    if not abs(field.pad_value or 0) < (65504 if getattr(field, "dtype", "") == "float16" else 2**31):
        yield ".pad_value", "this must be a finite number that the field's type can hold."
    if limit and field.min_length > limit:
        yield ".min_length", f"{field.min_length} is over the longest allowed length, {limit}."
    if isinstance(field, f.Tokenized) and not isinstance(field.pad_value or 0, int):
        yield ".pad_value", "token ids are padded with an integer."


def _text_problems(name: str, field: f.Text, dataset: Dataset) -> Iterator[Problem]:
    if field.template is not None:
        try:
            columns = field.columns(name)
        except ValueError:
            columns = []
        if field.column or not columns or not all(columns):
            yield ".template", 'name columns in braces, as in "{a} {b}", and leave `column` out. {{ is a plain brace.'
        elif any(spec or conversion for _, _, spec, conversion in Formatter().parse(field.template)):
            yield ".template", "columns go in as they are. Remove what follows ':' or '!' inside the braces."
    if field.ctc:
        inputs = [key for key, other in dataset.fields.items() if isinstance(other, f.Features)]
        yield from _reference_problems(".ctc.input", field.ctc.input, inputs, "an audio or array field")
        if any(getattr(dataset.fields[key], "overflow", None) == "window" for key in (name, field.ctc.input)):
            yield ".ctc", "a target cannot be checked against windows. Use overflow: drop."


def batching_problems(batching: Batching, sequence_count: int) -> Iterator[Problem]:
    if batching.max_frames and batching.batch_size:
        yield "", "give max_frames or batch_size, not both. To cap the rows under max_frames, use max_batch_size."
    if not (batching.max_frames or batching.batch_size or batching.max_joint or batching.pack):
        yield "", "give max_frames (a budget of padded tokens or frames) or batch_size."
    if batching.max_joint and sequence_count < 2:
        yield ".max_joint", "this bound needs two sequence fields."
    if batching.max_shapes and not batching.sort:
        yield ".max_shapes", "choosing shapes needs sort: true."
    if batching.pack and batching.pack.length % batching.pad_to_multiple:
        yield ".pack.length", "this must be a multiple of pad_to_multiple."
    if batching.pack and batching.max_frames and batching.max_frames < batching.pack.length:
        yield ".max_frames", f"{batching.max_frames} is less than one packed row of {batching.pack.length}."


def _pack_problems(dataset: Dataset) -> Iterator[Problem]:
    pack = dataset.batching.pack
    if pack is None:
        return
    (name, field), *others = dataset.fields.items()
    if others or not isinstance(field, f.Text | f.Chat) or isinstance(field.column, list):
        yield ".batching.pack", "packing needs exactly one field: chat, or text that is not a pair."
    assert isinstance(field, f.Tokenized)
    if field.pad_side == "left" or field.pad_to or getattr(field, "labels", None) == "teacher_forcing":
        yield f".fields.{name}", "packed rows are causal and padded on the right: drop pad_side, pad_to and labels."
    if pack.mode == "best_fit" and (field.max_length or 0) > pack.length:
        yield f".fields.{name}.max_length", f"best_fit keeps examples whole, so this must be {pack.length} at most."


def _key_problems(dataset: Dataset) -> Iterator[Problem]:
    keys = ["row", *(key for name in dataset.fields for key in batch_keys(name, dataset))]
    for key in dataset.rename:
        if key not in keys:
            yield f".rename.{key}", f"no batch has this key. {suggestion(key, keys, 'Batch keys')}"
    for path, served in ((".fields", keys), (".rename", [dataset.rename.get(key, key) for key in keys])):
        for key, count in Counter(served).items():
            if count > 1:
                yield path, f"two things would be served as {key!r}. Give one of them another name."
