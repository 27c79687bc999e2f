"""Files that are whole or absent: checksums, atomic writes, and locks that die with their holder."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import xxhash

from pipeline.record import Record

STORE = ".prepad"  # in the results folder: what the datasets share
_TEMPORARY = ".*." + "[0-9a-f]" * 8 + ".partial"


class StoredFile(Record, msgspec.Struct, frozen=True):
    path: str
    bytes: int
    checksum: str

    def under(self, folder: str) -> "StoredFile":
        return StoredFile(f"{folder}/{self.path}", self.bytes, self.checksum)


def checksum(path: str | Path, start: int = 0, size: int = 2**62) -> str:
    """The XXH3-128 digest of a file or of a piece of it, in hex."""
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        while chunk := file.read(min(size, 1 << 19)):
            size -= len(chunk)
            digest.update(chunk)
    return digest.hexdigest()


def content_key(*ingredients: Any) -> str:
    """A name for whatever is made from these JSON-like values.

    A setting that has its default is left out, so that a release which adds one changes no key.
    """
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(_without_defaults(ingredients)))[:20]


def _without_defaults(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        defaults = _defaults(type(value))
        chosen = {name: own for name, own in msgspec.structs.asdict(value).items() if own != defaults[name]}
        return value.__struct_config__.tag, _without_defaults(dict(sorted(chosen.items())))
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items()}
    return list(map(_without_defaults, value)) if isinstance(value, list | tuple) else value


@cache
def _defaults(kind: type[msgspec.Struct]) -> dict[str, Any]:
    fields = msgspec.structs.fields(kind)
    return {each.name: each.default_factory() if callable(each.default_factory) else each.default for each in fields}


def describe_file(folder: Path, path: str) -> StoredFile:
    return StoredFile(path, (folder / path).stat().st_size, checksum(folder / path))


def file_problem(folder: Path, file: StoredFile, *, read: bool = False) -> str | None:
    """Say what is wrong with a stored file, if anything. Without `read`, only its size is looked at."""
    path = folder / file.path
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        return f"{path} is missing"
    if size != file.bytes:
        return f"{path} is truncated or overwritten: it has {size:,} bytes, not {file.bytes:,}"
    if read and checksum(path) != file.checksum:
        return f"{path} is damaged: its checksum does not match"
    return None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` if the block succeeds. Readers of the old file keep it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path, subfolders: str = "") -> None:
    """Remove the temporary files that a killed process has left."""
    for leftover in folder.glob(subfolders + _TEMPORARY):
        leftover.unlink(missing_ok=True)


@contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    with replacing(path) as temporary, open(temporary, "wb") as file:
        yield file


class DigestingWriter:
    """Takes a file's checksum as it is written, which spares reading it again."""

    closed = False  # Arrow asks.

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._digest, self._size = file, xxhash.xxh3_128(), 0
        self.flush = file.flush

    def write(self, data: Any) -> int:
        self._digest.update(data)
        self._size += (written := self._file.write(data))
        return written

    def described(self, path: str) -> StoredFile:
        return StoredFile(path, self._size, self._digest.hexdigest())


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(content)


class Lock:
    """An `flock` on a file or folder. The kernel releases it when its holder exits or is killed."""

    def __init__(self, path: Path, *, shared: bool = False) -> None:
        self._descriptor: int | None = None
        self._mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        if not shared:
            path.parent.mkdir(parents=True, exist_ok=True)
        # NFS grants an exclusive lock only on a file that is open for writing.
        self._descriptor = os.open(path, os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT, 0o666)

    def try_acquire(self) -> bool:
        assert self._descriptor is not None
        try:
            fcntl.flock(self._descriptor, self._mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def acquire(self, on_wait: Callable[[], object] = lambda: None) -> "Lock":
        assert self._descriptor is not None
        if not self.try_acquire():
            on_wait()
            fcntl.flock(self._descriptor, self._mode)
        return self

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    __del__ = close

    def __enter__(self) -> "Lock":
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        # A child forked meanwhile shares the descriptor, so closing alone would not release the lock.
        assert self._descriptor is not None
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self.close()
