"""Digests of input files, remembered so that an unchanged corpus is not read again."""

import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from pipeline.errors import InputError
from pipeline.files import STORE, checksum, write_atomically
from pipeline.object_store import ObjectStore, is_remote

Signature = tuple[int, int, int, int]  # size, mtime, ctime, inode. No program can set ctime back.
ABSENT = "absent"


def _signature(path: str) -> Signature | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class Digests:
    """The digest of each local file, kept beside the size, times and inode that it had when it was read."""

    def __init__(self, root: Path, results: Path) -> None:
        self._root, self._path, self._changed = str(root), results / STORE / "digests.json", False
        self.store = results / STORE
        self._known: dict[str, tuple[Signature, str]] = {}
        with suppress(OSError, ValueError, msgspec.DecodeError):
            self._known = msgspec.json.decode(self._path.read_bytes(), type=dict[str, tuple[Signature, str]])

    def _signature(self, path: str) -> Signature | None:
        return _signature(os.path.join(self._root, path))

    def size(self, path: str) -> int:
        """Of a file that `of` has seen."""
        return self._known[path][0][0] if path in self._known else 0

    def has_seen(self, path: str) -> bool:
        """Whether a build on this machine has read this very file. A copy of the results folder cannot claim that."""
        return path in self._known and self._known[path][0] == self._signature(path)

    def of(self, path: str) -> str:
        signature = self._signature(path)
        if signature is None:
            return ABSENT
        if path in self._known and self._known[path][0] == signature:
            return self._known[path][1]
        # Another write within the file system's clock tick would leave the signature as it is, so let the tick pass.
        tick = 0.02 if signature[2] % 10**9 else 2.0
        if 0 < (wait := signature[2] / 1e9 + tick - time.time()) <= tick:
            time.sleep(wait)
        try:
            digest = checksum(os.path.join(self._root, path))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}.") from None
        if self._signature(path) != signature:
            raise InputError(f"{path} is being written to.\nRun the build again when it is complete.")
        self._known[path], self._changed = (signature, digest), True
        return digest

    def save(self) -> None:
        if self._changed:
            with suppress(OSError):  # It only saves time.
                write_atomically(self._path, msgspec.json.encode(self._known))

    def require(self, paths: Iterable[str], expected: Mapping[str, str], since: str) -> None:
        for path in paths:
            if path in expected and not is_remote(path) and (digest := self.of(path)) != expected[path]:
                change = "has gone" if digest == ABSENT else "has changed"
                raise InputError(
                    f"{os.path.normpath(os.path.join(self._root, path))} {change} since {since}.\nRun the build again."
                )

    @contextmanager
    def unchanged(self, paths: list[str], expected: Mapping[str, str]) -> Iterator[None]:
        """What is made inside this block comes from the bytes that its key names."""
        before = list(map(self._signature, paths))
        self.require(paths, expected, "the build began")
        try:
            yield
        finally:
            for path, signature in zip(paths, before, strict=True):
                if self._signature(path) != signature:
                    raise InputError(f"{path} changed while it was being read.\nRun the build again.") from None


class Inputs:
    """Takes the digest of each file that one dataset is made from, local or remote."""

    def __init__(self, local: Digests) -> None:
        self._local, self.remote = local, ObjectStore(local.store / "hub")
        self.digests: dict[str, str] = {}

    def digest(self, path: str, *, required: bool = True) -> str:
        if path not in self.digests:
            self.digests[path] = self.remote.digest(path) if is_remote(path) else self._local.of(path)
        if required and self.digests[path] == ABSENT:
            raise InputError(f"{path}: no such file, or not a regular one.\nPaths are relative to {os.getcwd()}.")
        return self.digests[path]

    def size(self, path: str, *, required: bool = True) -> int:
        self.digest(path, required=required)
        return self.remote.size(path) if is_remote(path) else self._local.size(path)
