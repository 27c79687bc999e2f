"""Digests of input files, remembered so that an unchanged corpus is not read again."""

import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec
import xxhash

from pipeline.errors import InputError
from pipeline.files import STORE, checksum, write_atomically
from pipeline.object_store import ObjectStore, is_remote
from pipeline.threads import in_order, usable_cores

Signature = tuple[int, int, int, int]  # size, mtime, ctime, inode. No program can set ctime back.
Known = dict[str, tuple[Signature, str]]  # by path
ABSENT = "absent"
PIECE_BYTES = 256 << 20  # A larger file is hashed in pieces, so that threads can share it.
_IN_PIECES = "+"  # ends the digest of such a file
_WORTH_A_THREAD = 1 << 16  # bytes, on average


def _signature(path: str) -> Signature | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _is_outdated(digest: str, size: int) -> bool:
    """Whether this is a large file's digest as format version 1 has it."""
    return size > PIECE_BYTES and not digest.endswith(_IN_PIECES)


class Digests:
    """The digest of each local file, kept beside the size, times and inode that it had when it was read."""

    def __init__(self, root: Path, results: Path, known: Known | None = None) -> None:
        """`known` stands in for the stored digests, of which a job needs few."""
        self._root, self._path, self._changed = str(root), results / STORE / "digests.json", False
        self.store = results / STORE
        self.known: Known = known or {}
        if not known:
            with suppress(OSError, ValueError, msgspec.DecodeError):
                self.known = msgspec.json.decode(self._path.read_bytes(), type=Known)

    def _signature(self, path: str) -> Signature | None:
        return _signature(os.path.join(self._root, path))

    def size(self, path: str) -> int:
        """Of a file that `of` has seen."""
        return self.known[path][0][0] if path in self.known else 0

    def has_seen(self, path: str) -> bool:
        """Whether a build on this machine has read this very file. A copy of the results folder cannot claim that."""
        return path in self.known and self.known[path][0] == self._signature(path)

    def of(self, path: str) -> str:
        return self.of_all([path])[path]

    def of_all(self, paths: list[str]) -> dict[str, str]:
        signatures = {path: signature for path in paths if (signature := self._signature(path))}
        if unknown := {path: own for path, own in signatures.items() if not self._is_known(path, own)}:
            self._take(unknown)
        return {path: self.known[path][1] if path in signatures else ABSENT for path in paths}

    def _is_known(self, path: str, signature: Signature) -> bool:
        seen, digest = self.known.get(path, (None, ""))
        return seen == signature and not _is_outdated(digest, signature[0])

    def _take(self, signatures: dict[str, Signature]) -> None:
        # Another write within the file system's clock tick would leave the signature as it is, so let the tick pass.
        for _, _, changed, _ in signatures.values():
            tick = 0.02 if changed % 10**9 else 2.0
            if 0 < (wait := changed / 1e9 + tick - time.time()) <= tick:
                time.sleep(wait)
        starts = {path: range(0, size or 1, PIECE_BYTES) for path, (size, *_) in signatures.items()}
        jobs = [partial(self._checksum, path, start) for path, own in starts.items() for start in own]
        is_worth_it = len(jobs) > 1 and sum(size for size, *_ in signatures.values()) > _WORTH_A_THREAD * len(jobs)
        checksums = in_order(jobs, usable_cores() if is_worth_it else 1)
        for path, signature in signatures.items():
            pieces = [next(checksums) for _ in starts[path]]
            if self._signature(path) != signature:
                raise InputError(f"{path} is being written to.\nRun the build again when it is complete.")
            digest = xxhash.xxh3_128_hexdigest("".join(pieces).encode()) + _IN_PIECES if pieces[1:] else pieces[0]
            self.known[path], self._changed = (signature, digest), True

    def _checksum(self, path: str, start: int) -> str:
        try:
            return checksum(os.path.join(self._root, path), start, PIECE_BYTES)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}.") from None

    def upgraded(self, stored: Mapping[str, str]) -> dict[str, str]:
        """The digests of a stored graph, with today's for each large file that is as it was then."""
        digests = dict(stored)
        for path, digest in stored.items():
            size = (self._signature(path) or (0,))[0]
            if _is_outdated(digest, size) and checksum(os.path.join(self._root, path)) == digest:
                digests[path] = self.of(path)
        return digests

    def save(self) -> None:
        if self._changed:
            with suppress(OSError):  # It only saves time.
                write_atomically(self._path, msgspec.json.encode(self.known))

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

    @property
    def known(self) -> Known:
        return self._local.known

    def digest_all(self, paths: Iterable[str]) -> None:
        """The same as `digest` for each, but on all cores. A missing file is no error yet."""
        local = [path for path in dict.fromkeys(paths) if path not in self.digests and not is_remote(path)]
        self.digests |= self._local.of_all(local)

    def digest(self, path: str, *, required: bool = True) -> str:
        if path not in self.digests:
            self.digests[path] = self.remote.digest(path) if is_remote(path) else self._local.of(path)
        if required and self.digests[path] == ABSENT:
            raise InputError(f"{path}: no such file, or not a regular one.\nPaths are relative to {os.getcwd()}.")
        return self.digests[path]

    def size(self, path: str, *, required: bool = True) -> int:
        self.digest(path, required=required)
        return self.remote.size(path) if is_remote(path) else self._local.size(path)
