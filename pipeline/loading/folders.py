"""Where a dataset's files are: in a local folder, or in a bucket with a bounded cache in front."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.errors import DatasetError
from pipeline.files import Lock, StoredFile, file_problem, replacing
from pipeline.object_store import ObjectStore, is_remote
from pipeline.storage.manifest import MANIFEST, REBUILD, Manifest, read_manifest

DEFAULT_CACHE_GB = 20.0


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """For the work that a lazy dataset does on first use."""
    try:
        yield
    except OSError as error:
        raise DatasetError(
            f"This lazy dataset has work to store in {folder}, but cannot: {error.strerror}.\n"
            "Make the folder writable and give it room, or build with lazy: none."
        ) from None


class LocalFolder:
    """A dataset's folder on disk."""

    def __init__(self, path: str | Path) -> None:
        path = Path(path).absolute()  # The training job may change its directory.
        self.home = path.parent if path.name == MANIFEST else path
        self._claim: Lock | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_claim": None}

    def manifest(self) -> Manifest:
        manifest = read_manifest(self.home)
        with suppress(OSError):  # `prune` spares a dataset whose recipe is held.
            self._claim = Lock(self.home / manifest.recipe.path, shared=True).acquire()
        return manifest

    def check(self, files: Iterable[StoredFile]) -> None:
        for file in files:
            if fault := file_problem(self.home, file):
                raise DatasetError(f"{fault}.\n{REBUILD}")

    def path(self, file: StoredFile) -> Path:
        self.check([file])
        return self.home / file.path

    def shards_at_once(self, shards: list[StoredFile]) -> int | None:
        """How many shards an epoch may draw on at a time; None for all."""
        return None


class RemoteFolder(LocalFolder):
    """Files are cached under their checksums, so the ranks of a node, and later runs, share them."""

    def __init__(self, url: str, cache_dir: str | Path | None, cache_gb: float) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prepad"
        super().__init__(Path(cache_dir or default) / "objects")
        self._url, self._limit = url.removesuffix(MANIFEST).rstrip("/"), cache_gb * 1e9
        self._stores: dict[int, ObjectStore] = {}

    @property
    def _store(self) -> ObjectStore:
        return self._stores.setdefault(os.getpid(), ObjectStore())  # A forked worker must not share connections.

    def manifest(self) -> Manifest:
        with tempfile.TemporaryDirectory() as folder:
            self._store.download(f"{self._url}/{MANIFEST}", Path(folder, MANIFEST))
            try:
                return read_manifest(Path(folder))
            except DatasetError as error:
                raise DatasetError(str(error).replace(folder, self._url)) from None

    def check(self, files: Iterable[StoredFile]) -> None:
        """Each is checked when it arrives."""

    def path(self, file: StoredFile) -> Path:
        if not file.checksum.isalnum():
            raise DatasetError(f"{self._url}/{MANIFEST} is damaged.\nUpload the dataset again.")
        path = self.home / (file.checksum + Path(file.path).suffix)
        with Lock(self.home / f".lock-{file.checksum[:2]}"):
            if file_problem(self.home, StoredFile(path.name, file.bytes, file.checksum)):
                self._make_room(file.bytes)
                with replacing(path) as temporary:
                    self._store.download(f"{self._url}/{file.path}", temporary, lambda: _verify(temporary, file))
            path.touch()
        return path

    def _make_room(self, needed: int) -> None:
        entries = []
        for path in self.home.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        excess = sum(size for _, size, _ in entries) + needed - self._limit
        for _, size, path in sorted(entries):
            if excess > 0 and size:
                path.unlink(missing_ok=True)
                excess -= size

    def shards_at_once(self, shards: list[StoredFile]) -> int | None:
        if sum(shard.bytes for shard in shards) <= 0.9 * self._limit:
            return None
        # A third each for the shards in use, those being fetched, and those that a slower rank still reads.
        count = int(self._limit / 3 / max(shard.bytes for shard in shards))
        if count < 1:
            raise DatasetError(f"cache_gb must hold three shards of {self._url}. Raise it, or lower shards.size_mb.")
        return count


def _verify(path: Path, expected: StoredFile) -> None:
    if fault := file_problem(path.parent, StoredFile(path.name, expected.bytes, expected.checksum), read=True):
        raise DatasetError(fault.replace(str(path), "the object") + ".")


def open_folder(
    path: str | Path, cache_dir: str | Path | None = None, cache_gb: float = DEFAULT_CACHE_GB
) -> LocalFolder:
    return RemoteFolder(str(path), cache_dir, cache_gb) if is_remote(path) else LocalFolder(path)
