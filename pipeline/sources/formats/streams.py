"""A file as UTF-8 blocks that end where a record ends."""

import codecs
import lzma
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from isal import igzip, isal_zlib

from pipeline.errors import InputError
from pipeline.ragged import Ragged, strings_of
from pipeline.sources.rows import Block, Rejection, Rows

BLOCK_BYTES = 4 << 20
MAX_RECORD_BYTES = 64 << 20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_LONE_CR = re.compile(rb"\r(?!\r{0,2}\n)")


@dataclass(frozen=True)
class RawFile:
    name: str  # as the user wrote it
    path: str  # where it lies; another place for a remote file
    compression: str | None = None
    encoding: str = "utf-8"
    start: int = 0
    stop: int | None = None
    ends_lines_at_cr: bool = True

    def place(self, line: int) -> str:
        """`line` counts from the start of the range."""
        earlier = RawFile(self.name, self.path, stop=self.start)
        line += sum(chunk.count(b"\n") for chunk in utf8_chunks(earlier)) if self.start else 0
        return f"{self.name}, line {line}"

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.place(line)}: {problem}")

    def undecodable(self) -> str:
        return (
            f"this is not {self.encoding} text. Set read.encoding to the file's encoding "
            "(often cp1252 or utf-16 for a file from Windows), or save it as UTF-8."
        )

    def oversize(self, line: int) -> InputError:
        limit = f"the record that starts here is over the limit of {MAX_RECORD_BYTES >> 20} MB."
        return self.error(line, f"{limit}\nCut it up, or check read.format and that its quotes and brackets close.")


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def _next_line_start(stream: Any, position: int) -> int:
    if position == 0:
        return 0
    stream.seek(position - 1)
    while (piece := stream.readline(BLOCK_BYTES)) and not piece.endswith(b"\n"):
        pass
    return int(stream.tell())


def _xz_chunks(stream: Any) -> Iterator[bytes]:
    """`lzma.open` would end in silence at padding between two streams, or at damage in a later one."""
    decompressor, data = lzma.LZMADecompressor(), b""
    while True:
        if decompressor.eof:
            data = decompressor.unused_data.lstrip(b"\0")
            while not data and (more := stream.read(1 << 16)):
                data = more.lstrip(b"\0")
            if not data:
                return
            decompressor = lzma.LZMADecompressor()
        elif decompressor.needs_input and not (data := stream.read(1 << 20)):
            raise EOFError("it ends too early")
        yield decompressor.decompress(data, BLOCK_BYTES)
        data = b""


def _raw_chunks(file: RawFile) -> Iterator[bytes]:
    with open(file.path, "rb") as raw:
        if file.compression == "xz":
            yield from _xz_chunks(raw)
            return
        stream: Any = raw
        if file.compression == "gzip":
            stream = igzip.GzipFile(fileobj=raw)  # It is three times as fast as zlib.
        elif file.compression:
            stream = pa.input_stream(raw, compression=file.compression)
        left = float("inf")
        if file.start or file.stop is not None:
            left = left if file.stop is None else _next_line_start(raw, file.stop)
            left -= raw.seek(_next_line_start(raw, file.start))
        while chunk := stream.read(int(min(left, BLOCK_BYTES))):
            left -= len(chunk)
            yield chunk


def _decoded_chunks(file: RawFile) -> Iterator[bytes]:
    """UTF-8 is passed through unchecked, so that a bad byte costs only its row."""
    try:
        if is_utf8(file.encoding):
            yield from _raw_chunks(file)
        else:
            yield from map(str.encode, codecs.iterdecode(_raw_chunks(file), file.encoding))
    except UnicodeError as error:
        raise InputError(f"{file.name}: {file.undecodable()} {error}.") from None
    except (OSError, EOFError, lzma.LZMAError, isal_zlib.error, pa.ArrowException) as error:  # type: ignore[misc]
        if not file.compression:
            raise InputError(f"{file.name}: {getattr(error, 'strerror', error)}.") from None
        if "too much memory" in str(error):
            problem = "it was packed with zstd --long, and needs more memory than is allowed here.\nUnpack it first."
        else:
            advice = "Download or compress it again; if it is not compressed, rename it."
            problem = f"the {file.compression} data is cut off or damaged ({error}).\n{advice}"
        raise InputError(f"{file.name}: {problem}") from None


def utf8_chunks(file: RawFile) -> Iterator[bytes]:
    """The file's text without a BOM, and with a newline for each carriage return that ends a line by itself."""
    held, is_first = b"", not file.start
    for chunk in filter(None, _decoded_chunks(file)):
        chunk, held, is_first = held + (chunk.removeprefix(codecs.BOM_UTF8) if is_first else chunk), b"", False
        if file.ends_lines_at_cr and b"\r" in chunk:
            whole = chunk.rstrip(b"\r") or chunk  # A newline may open the next chunk.
            chunk, held = _LONE_CR.sub(b"\n", whole), chunk[len(whole) :]
        if chunk:
            yield chunk
    if held:
        yield b"\n"


def head_of(file: RawFile, size: int = 1 << 18) -> bytes:
    """The whole lines at its start, from which a reader learns the file's dialect."""
    head = b""
    for chunk in utf8_chunks(file):
        if len(head := head + chunk) > size:
            return head[: head.rfind(b"\n", 0, size) + 1 or size]
    return head


class Text(NamedTuple):
    data: bytes
    first_line: int
    ends: np.ndarray  # the place of each newline

    @classmethod
    def of(cls, data: bytes, first_line: int) -> "Text":
        return cls(data, first_line, np.flatnonzero(np.frombuffer(data, np.uint8) == 10))

    @property
    def newlines(self) -> int:
        return len(self.ends)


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
    """Valid UTF-8, and the lines, from 0, that were not text. A NUL is none, and UTF-16 is full of them."""
    try:
        strings_of(Ragged(np.frombuffer(data, np.uint8), np.array([0, len(data)]))).validate(full=True)
        if b"\0" not in data:
            return data, []
    except pa.ArrowInvalid:
        pass
    text = data.decode(errors="surrogateescape")
    broken = [number for number, line in enumerate(text.split("\n")) if _NOT_TEXT.search(line)]
    return text.encode(errors="replace"), broken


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
