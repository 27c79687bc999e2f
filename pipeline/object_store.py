"""Remote files, through fsspec. Each kind of store takes its endpoint and credentials from its usual settings."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pipeline.errors import DatasetError, PrepadError, import_extra
from pipeline.files import content_key, write_atomically

T = TypeVar("T")
Listing = dict[str, tuple[int, str]]  # each file's size, and a tag that changes with its bytes
ATTEMPTS = 4
_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gs")}
_HUB = re.compile(r"hf://datasets/(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/\w+/\w+|[^/]+))?(?P<path>/.*)?")


def is_remote(path: object) -> bool:
    return str(path).startswith(("s3://", "gs://", "hf://"))


def is_on_the_hub(url: str) -> bool:
    return url.startswith("hf://")


class ObjectStore:
    """`notes` is a folder in which to remember what the hub has said, for builds that cannot reach it."""

    def __init__(self, notes: Path | None = None) -> None:
        self._notes, self._listed, self._systems = notes, Listing(), dict[str, Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectStore, (self._notes,)

    def _system(self, url: str) -> Any:
        if (protocol := url.partition("://")[0]) not in self._systems:
            import fsspec

            if protocol in _EXTRAS:
                import_extra(*_EXTRAS[protocol])
            options = {"use_listings_cache": False} if protocol in _EXTRAS else {}
            self._systems[protocol] = fsspec.filesystem(protocol, skip_instance_cache=True, **options)
        return self._systems[protocol]

    def _persist(self, url: str, action: Callable[[], T], attempts: int | None = None) -> T:
        """The clients retry a request, but not a body that arrives damaged."""
        attempt = 0
        while True:
            try:
                return action()
            except Exception as error:  # The clients share no base class.
                if isinstance(error, PrepadError) and not isinstance(error, DatasetError):
                    raise
                attempt += 1
                is_final = isinstance(error, FileNotFoundError | PermissionError) or "Credentials" in repr(error)
                if attempt == (attempts or ATTEMPTS) or is_final:
                    problem = "there is no such file" if isinstance(error, FileNotFoundError) else error
                    advice = "Check the address, your credentials and the network, or upload the file again."
                    raise DatasetError(f"{url}: {problem}\n{advice}") from None
                time.sleep(0.1 * 2**attempt)

    def _note(self, subject: str) -> Path | None:
        return self._notes and self._notes / f"{content_key(subject)}.json"

    def _recalled(self, subject: str) -> Any:
        with suppress(OSError, ValueError):
            return (note := self._note(subject)) and json.loads(note.read_bytes())
        return None

    def _remembered(self, subject: str, value: T) -> T:
        if note := self._note(subject):
            with suppress(OSError):
                write_atomically(note, json.dumps(value).encode())
        return value

    def pinned(self, url: str) -> str:
        """A hub address with the commit that its revision stands for, or last stood for if the hub is out of reach."""
        if not is_on_the_hub(url):
            return url
        if not (parts := _HUB.fullmatch(url)):
            raise DatasetError(f"{url} is not a dataset's address.\nWrite it as hf://datasets/owner/name/path.")
        repository, revision = parts["repository"], parts["revision"] or "main"
        if not re.fullmatch("[0-9a-f]{40}", revision):
            from huggingface_hub import dataset_info

            subject = f"{repository}@{revision}"
            try:
                info = self._persist(url, lambda: dataset_info(repository, revision=revision, timeout=10), attempts=1)
                revision = self._remembered(subject, str(info.sha))
            except DatasetError:
                if not (revision := self._recalled(subject)):
                    raise
        return f"hf://datasets/{repository}@{revision}{parts['path'] or ''}"

    def list(self, url: str) -> list[str]:
        """The files in and below a folder, or the one file of this name."""

        def found() -> Listing:
            protocol, listing = url.partition("://")[0], Listing()
            with suppress(FileNotFoundError):
                for name, info in self._system(url).find(url, detail=True).items():
                    listing |= {} if name.endswith("/") else {f"{protocol}://{name}": _entry(info)}
            return listing

        if not is_on_the_hub(url):
            listing = self._persist(url, found)
        else:  # A commit never changes.
            listing = self._recalled(url) or self._remembered(url, self._persist(url, found))
        self._listed |= listing
        return list(listing)

    def _known(self, url: str) -> tuple[int, str]:
        if url not in self._listed:
            self._listed[url] = _entry(self._persist(url, lambda: self._system(url).info(url)))
        return self._listed[url]

    def size(self, url: str) -> int:
        return self._known(url)[0]

    def digest(self, url: str) -> str:
        """It changes with the file's bytes, and costs no download."""
        return content_key(list(self._known(url)))

    def download(self, url: str, path: Path, check: Callable[[], None] = lambda: None) -> None:
        """`check` raises if what arrived is not right, and the download is then tried again."""

        def fetch() -> None:
            self._system(url).get_file(url, str(path))
            check()

        self._persist(url, fetch)

    def upload(self, path: Path, url: str) -> None:
        self._persist(url, lambda: self._system(url).put_file(str(path), url))


def _entry(info: dict[str, Any]) -> tuple[int, str]:
    return int(info["size"]), str(info.get("ETag") or info.get("blob_id") or info["etag"])
