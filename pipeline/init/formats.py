"""Guess from a file's contents how it is to be read. Every guess becomes a setting under `read`."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from pipeline.config import Read
from pipeline.errors import InputError
from pipeline.fields.chat.conversation import is_turn
from pipeline.init.splits import split_named
from pipeline.sources.formats.conll import FURTHER, dialect_of
from pipeline.sources.formats.streams import MAX_RECORD_BYTES, RawFile, head_of
from pipeline.sources.formats.table_dialect import find_header, tsv_uses_quoting
from pipeline.sources.rows import Wanted

_SPAN_TAG = re.compile(r"O|[BIESUL]([-_].+)?")
_LABEL_FIRST = re.compile(r"([A-Z]+:[a-z]+|[-+]?\d) \S")  # as in TREC, and in SST's sentence files
_LABEL_LAST = re.compile(r".+@\w+")
_LHOTSE_KEYS = (b'"recording_id"', b'"duration"'), (b'"sources"', b'"sampling_rate"')
_CLASS_LIKE = re.compile(r"-?[\d.,]+")


def _lines(file: RawFile) -> list[str]:
    head = head_of(file)
    try:
        return head.decode().replace("\r", "").split("\n") if b"\0" not in head else [b"\xff".decode()]
    except UnicodeDecodeError as error:
        if error.start > len(head) - 4:  # A long line was cut inside a character.
            return head[: error.start].decode().split("\n")
        raise file.error(
            head.count(b"\n", 0, error.start) + 1, f"{file.undecodable()} Here that is --encoding."
        ) from None


def format_of(file: RawFile, by_ending: str) -> str:
    """An ending such as .txt says little."""
    if by_ending in ("text", "tsv") and not file.compression:
        with open(file.path, "rb") as raw:
            magic = raw.read(6)
        by_ending = "parquet" if magic.startswith(b"PAR1") else "arrow" if magic == b"ARROW1" else by_ending
    if by_ending not in ("text", "tsv"):
        return by_ending
    lines = _lines(file)
    filled = [line for line in lines if line.strip()]
    if filled and re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', "".join(filled[:3])):
        return "json"
    if filled and all("__label__" in line for line in filled[:20]):
        return "fasttext"
    if _is_conll(lines):
        return "conll"
    return "tsv" if by_ending == "tsv" or _delimiter_of(filled) else "text"


def _delimiter_of(lines: list[str]) -> str | None:
    """One that every line has equally often. Prose has commas too, but with a space after them."""
    for delimiter in "\t|;,":
        if delimiter in ";," and sum(f"{delimiter} " in line for line in lines[:1]):
            continue
        rows = csv.reader(lines[:200], delimiter=delimiter, quoting=csv.QUOTE_NONE if delimiter in "\t|" else 0)
        try:
            (width, count), *_ = (widths := Counter(map(len, rows))).most_common() or [(0, 0)]
        except csv.Error:
            continue
        if width > 1 and count >= max(0.95 * widths.total(), 2):
            return delimiter
    return None


def _sentences(lines: list[str]) -> list[list[list[str]]]:
    delimiter = dialect_of("\n".join(lines), Read()).delimiter
    words = (line for line in lines if not line.startswith(("#", "-DOCSTART-")))
    groups = (list(group) for is_blank, group in groupby(words, lambda line: not line.strip()) if not is_blank)
    return [[line.strip().split(delimiter) for line in group] for group in groups]


def _is_conll(lines: list[str]) -> bool:
    """Groups of lines with equally many cells, of which some column holds single words and another few tags."""
    sentences = _sentences(lines)
    even = [each for each in sentences if len(each[0]) > 1 and len(set(map(len, each))) == 1]
    if len(even) < max(0.95 * len(sentences), 2) or sum(map(len, even)) < 1.5 * len(even):
        return False
    columns = list(zip(*(word for each in even for word in each), strict=False))
    has_tags = any(all(map(_SPAN_TAG.fullmatch, own)) or len(set(own)) <= len(own) / 2 for own in columns[1:])
    return has_tags and sum(" " in cell for own in columns for cell in own) < 0.05 * len(columns[0])


def _conll_columns(lines: list[str]) -> list[str] | None:
    if dialect_of("\n".join(lines), Read()).is_universal or not (sentences := _sentences(lines)):
        return None
    widths = Counter(len(each[0]) for each in sentences)
    varies = len(widths) > 1 and widths.most_common(1)[0][1] < 0.95 * len(sentences)
    width = min(widths) if varies else widths.most_common(1)[0][0]
    columns = list(zip(*(word[:width] for each in sentences for word in each if len(word) >= width), strict=True))
    words = max(range(width), key=lambda at: len({cell for cell in columns[at] if not cell.isdecimal()}))
    # A lemma may vary as much as its word, but comes after it.
    words = next(
        at
        for at in range(width)
        if len({c for c in columns[at] if not c.isdecimal()}) > 0.7 * len(set(columns[words])) or at == words
    )
    others = [at for at in range(width) if at != words and not all(map(str.isdecimal, columns[at]))]
    spans = [at for at in others if all(map(_SPAN_TAG.fullmatch, columns[at]))]
    spans = [at for at in spans if "B-NP" not in columns[at] and "I-NP" not in columns[at]] or spans  # not the chunks
    varied = [at for at in others if at > words and len(set(columns[at])) > 1]
    tags = max(spans, key=lambda at: -columns[at].count("O")) if spans else next(iter(varied or others[::-1]), None)
    names = [{words: "words", tags: "tags"}.get(at, f"column{at + 1}") for at in range(width)]
    return [*names, FURTHER] if varies else names


def _table(file: RawFile, read: Read, lines: list[str]) -> Read:
    usual = _delimiter_of(list(filter(str.strip, lines))) or ("\t" if read.format == "tsv" else ",")
    if lines[0].startswith("'") and re.search("'[,;\t|]'", lines[0]):
        read = replace(read, quote="'")
    is_plain = read.quoting is None and usual in "\t|" and read.quote == '"' and not lines[0].startswith('"')
    if is_plain and any('"' in line for line in lines):  # Corpora with these delimiters often take quotes as text.
        read = replace(read, quoting="csv" if tsv_uses_quoting(file, lines[0].count(usual) + 1, usual) else "none")
    if (header := find_header(file, head_of(file), usual, read, Wanted(()))) is None:
        raise InputError(f"{file.name} has no rows.")
    quoting, width = read.quoting or (None if header.delimiter == "\t" else "csv"), len(header.names)
    below = [line.split(header.delimiter) for line in lines[header.lines :][:200]]
    is_data = (
        len(name.split()) > 5
        or len(name) > 60
        or _CLASS_LIKE.fullmatch(name)
        or (len(name.split()) > 1 and name.endswith((".", "!")))
        or (name and sum(row[at : at + 1] == [name] for row in below) > min(2, len(below) // 4))
        for at, name in enumerate(header.names)
    )
    is_index = header.names == [*header.names[:-width], *map(str, range(width))]  # pandas numbers unnamed columns.
    names = [f"column{n}" for n in range(1, width + header.unnamed + 1)] if any(is_data) and not is_index else None
    kind = "tsv" if header.delimiter == "\t" else "csv"
    return replace(read, format=kind, delimiter=header.delimiter, quoting=quoting, columns=names)


def _text(read: Read, lines: list[str]) -> Read:
    filled = [line for line in lines if line.strip()]
    if (
        len(filled) > 2
        and all(map(_LABEL_FIRST.match, filled))
        and len({line.split()[0] for line in filled}) < len(filled)
    ):
        return replace(read, pattern=r"(?P<label>\S+) (?P<text>.*)")
    if (
        len(filled) > 2
        and all(map(_LABEL_LAST.fullmatch, filled))
        and len({e.rsplit("@", 1)[1] for e in filled}) < len(filled)
    ):
        return replace(read, pattern=r"(?P<text>.*)@(?P<label>\w+)")
    return read


def is_lhotse(file: RawFile) -> bool:
    first_line = head_of(file).partition(b"\n")[0]
    return any(all(key in first_line for key in keys) for keys in _LHOTSE_KEYS)


def document_of(file: RawFile) -> Any:
    """None for JSON Lines, for a document that is too large to load, and for a fault that the reader will name."""
    if re.match(rb"\s*\{[^\n]*\}\s*\n\s*\{", head := head_of(file)):
        return None
    try:
        return json.loads(head if len(head) < 1 << 17 else head_of(file, MAX_RECORD_BYTES))
    except (ValueError, RecursionError):
        return None


def split_keys(document: Any) -> list[str]:
    """The keys under which one document has its splits."""
    keys = document if isinstance(document, dict) else ()
    return [key for key in keys if split_named(key) and isinstance(document[key], list | dict)]


def _json(read: Read, document: Any, first_line: str) -> Read:
    if keys := split_keys(document):
        inner = _json(read, document[keys[0]], "")
        return replace(inner, records=".".join(filter(None, ["{split}", inner.records])))
    if isinstance(document, dict) and document:
        values = list(document.values())
        if document.keys() >= {"columns", "data"}:  # pandas' `split` layout
            return replace(read, records="data", columns=list(map(str, document["columns"])))
        are_objects = all(isinstance(value, dict) for value in values)
        if are_objects and all(key.isdecimal() for key in values[0]) and values[0]:
            return replace(read, by_column=True)
        if are_objects and len(values) > 1 and all(value.keys() & values[0].keys() for value in values):
            return replace(read, records="*")
        if all(isinstance(value, list) and len(value) == len(values[0]) > 1 for value in values):  # noqa: SIM102
            if not any(isinstance(value[0], dict) for value in values):
                return replace(read, by_column=True)
    first = document[0] if isinstance(document, list) and document else None
    if document is None and re.fullmatch(r"\[.*\]", first_line):
        first = json.loads(first_line)
    if isinstance(first, list):
        return replace(read, columns=[f"column{number}" for number in range(1, len(first) + 1)])
    top = [record for record in (document if isinstance(document, list) else [document]) if isinstance(record, dict)]
    if not top or any(map(is_conversation, (value for record in top[:100] for value in record.values()))):
        return read
    scores = dict(_levels("", top, 0))
    return read if len(top) > 1 and scores[""] else replace(read, records=max(scores, key=scores.__getitem__) or None)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def _levels(path: str, records: list[dict[str, Any]], depth: int) -> Iterator[tuple[str, int]]:
    """Each level of nested lists, with its number of distinct sentences."""
    values = [value for record in records for value in record.values()]
    texts = {value for value in values if isinstance(value, str) and (len(value.split()) > 3 or not value.isascii())}
    yield path, len(texts) + sum(map(is_conversation, values))
    children: dict[str, list[dict[str, Any]]] = {}
    for record in records if depth < 6 else ():
        for key, value in record.items():
            if isinstance(value, list | dict) and not is_conversation(value) and key != "answers":
                children.setdefault(key, []).extend(
                    item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)
                )
    for key, nested in children.items():
        yield from _levels(f"{path}.{key}".lstrip("."), nested, depth + 1)


def proposed_read(file: RawFile, read: Read) -> Read:
    """`read` has the format."""
    if read.format in ("parquet", "arrow", "fasttext", "lhotse"):
        return read
    lines = _lines(file)
    if read.format in ("csv", "tsv"):
        return _table(file, read, lines)
    if read.format == "conll":
        return replace(read, columns=_conll_columns(lines))
    return _text(read, lines) if read.format == "text" else _json(read, document_of(file), lines[0])
