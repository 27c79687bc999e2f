"""A file as UTF-8 blocks that end where a record ends."""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.errors import InputError
from pipeline.ragged import Ragged, strings_of
from pipeline.sources.rows import Block, Rejection, Rows

BLOCK_BYTES = 4 << 20
MAX_RECORD_BYTES = 64 << 20
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class RawFile:
    name: str  # as the user wrote it
    path: str  # where it lies; another place for a remote file
    compression: str | None = None
    encoding: str = "utf-8"
    start: int = 0
    stop: int | None = None

    def place(self, line: int) -> str:
        """`line` counts from the start of the range."""
        earlier = RawFile(self.name, self.path, stop=self.start)
        line += sum(chunk.count(b"\n") for chunk in _raw_chunks(earlier)) if self.start else 0
        return f"{self.name}, line {line}"

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.place(line)}: {problem}")

    def undecodable(self) -> str:
        return (
            f"this is not {self.encoding} text.\nSet read.encoding to the file's encoding "
            "(often cp1252 or utf-16 for a file from Windows), or save it as UTF-8."
        )

    def oversize(self, line: int) -> InputError:
        limit = f"the record that starts here is over the limit of {MAX_RECORD_BYTES >> 20} MB."
        return self.error(line, f"{limit}\nCut it up, or check read.format and that its quotes and brackets close.")


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def _open(file: RawFile) -> Any:
    if file.compression == "zstd":
        return pa.input_stream(file.path, compression="zstd")
    if file.compression:
        return import_module({"xz": "lzma"}.get(file.compression, file.compression)).open(file.path)
    return open(file.path, "rb")


def _next_line_start(stream: Any, position: int) -> int:
    if position == 0:
        return 0
    stream.seek(position - 1)
    while (piece := stream.readline(BLOCK_BYTES)) and not piece.endswith(b"\n"):
        pass
    return int(stream.tell())


def _raw_chunks(file: RawFile) -> Iterator[bytes]:
    with _open(file) as stream:
        left = float("inf")
        if file.start or file.stop is not None:
            left = left if file.stop is None else _next_line_start(stream, file.stop)
            left -= stream.seek(_next_line_start(stream, file.start))
        while chunk := stream.read(int(min(left, BLOCK_BYTES))):
            left -= len(chunk)
            yield chunk


def _damage(file: RawFile, error: Exception) -> InputError:
    """Read a damaged archive again in small steps, to tell how far it is good."""
    if not file.compression:
        return InputError(f"{file.name}: {getattr(error, 'strerror', error)}.")
    line = 1
    try:
        with _open(file) as stream:
            while piece := stream.read1(1 << 14):
                line += piece.count(b"\n")
    except Exception:  # Each codec has errors of its own.
        pass
    problem = f"the {file.compression} data is cut off or damaged here ({error})."
    return file.error(line, f"{problem}\nDownload or compress the file again; if it is not compressed, rename it.")


def utf8_chunks(file: RawFile) -> Iterator[bytes]:
    """The file's text without a BOM. UTF-8 is passed through unchecked, so that a bad byte costs only its row."""
    decoder = None if is_utf8(file.encoding) else codecs.getincrementaldecoder(file.encoding)()
    raw, line, first, old_mac = _raw_chunks(file), 1, not file.start, False
    while True:
        try:
            read = next(raw, b"")
        except Exception as error:
            raise _damage(file, error) from None
        chunk = read
        if decoder:
            try:
                chunk = decoder.decode(read, final=not read).encode()
            except UnicodeError as error:
                before = read[: getattr(error, "start", 0)].decode(file.encoding, errors="replace")
                raise file.error(line + before.count("\n"), file.undecodable()) from None
            line += chunk.count(b"\n")
        if first:
            # UTF-16 would otherwise pass for UTF-8 with a NUL after each letter, and UTF-8 for any 8-bit encoding.
            head = chunk[:1024]
            mislabelled = decoder and read.startswith(codecs.BOM_UTF8)
            if mislabelled or head.startswith((b"\xff\xfe", b"\xfe\xff")) or head.count(0) > 2 + len(head) // 4:
                raise file.error(1, file.undecodable())
            chunk, first = chunk.removeprefix(codecs.BOM_UTF8), False
            old_mac = b"\n" not in chunk
        if chunk:
            old_mac = old_mac and b"\n" not in chunk
            yield chunk.replace(b"\r", b"\n") if old_mac else chunk
        if not read:
            return


class Text(NamedTuple):
    data: bytes
    first_line: int
    newlines: int

    @classmethod
    def of(cls, data: bytes, first_line: int) -> "Text":
        return cls(data, first_line, int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10)))


def after_last_line(data: bytes) -> int:
    return data.rfind(b"\n") + 1


_UP_TO_LAST_BLANK_LINE = re.compile(rb".*\n[ \t\r]*\n", re.DOTALL)


def after_last_blank_line(data: bytes) -> int:
    match = _UP_TO_LAST_BLANK_LINE.match(data)
    return match.end() if match else 0


def whole_records(file: RawFile, boundary: Callable[[bytes], int] = after_last_line) -> Iterator[Text]:
    """Blocks that end where `boundary` says, each with a last newline."""
    pending, line = b"", 1
    for chunk in utf8_chunks(file):
        pending += chunk
        end = boundary(pending)
        if end:
            text = Text.of(pending[:end], line)
            pending, line = pending[end:], line + text.newlines
            yield text
        if len(pending) > MAX_RECORD_BYTES:
            raise file.oversize(line)
    if pending:
        yield Text.of(pending if pending.endswith(b"\n") else pending + b"\n", line)


def repaired(data: bytes) -> tuple[bytes, list[int]]:
    """Valid UTF-8, and the lines, from 0, that were not."""
    try:
        strings_of(Ragged(np.frombuffer(data, np.uint8), np.array([0, len(data)]))).validate(full=True)
    except pa.ArrowInvalid:
        text = data.decode(errors="surrogateescape")
        broken = [number for number, line in enumerate(text.split("\n")) if _ESCAPED_BYTE.search(line)]
        return text.encode(errors="replace"), broken
    return data, []


def text_block(file: RawFile, text: Text, parse: Callable[[Text], Rows]) -> Block:
    """A block whose rows are `parse(text)`, less those that hold a byte that is not UTF-8."""

    def checked() -> Rows:
        data, broken = repaired(text.data)
        rows = parse(text._replace(data=data))
        if not broken:
            return rows
        starts = np.union1d(rows.lines, [bad.line for bad in rows.bad]).astype(np.int64)
        lines = np.array(broken) + text.first_line
        owners = np.searchsorted(starts, lines, "right") - 1
        found = {
            int(starts[owner]): int(line) for owner, line in zip(owners[::-1], lines[::-1], strict=True) if owner >= 0
        }
        kept = rows.without(np.flatnonzero(np.isin(rows.lines, list(found))))
        kept.bad = [bad for bad in rows.bad if bad.line not in found]
        kept.bad += [Rejection(0, line, file.undecodable()) for line in found.values()]
        return kept

    return Block(len(text.data), checked, text.newlines)
