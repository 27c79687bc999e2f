"""Each task makes one artifact, a folder named by a key of what it depends on.

Its receipt is written last, so a folder with a receipt is complete and valid.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from pipeline.files import Lock, StoredFile, describe_file, file_problem, remove_leftovers, write_atomically
from pipeline.storage.manifest import MANIFEST

RECEIPT = "receipt.json"
T = TypeVar("T")


class Receipt(Struct):
    files: list[StoredFile]
    info: msgspec.Raw  # what the stage has to tell later ones


@dataclass(frozen=True)
class Artifacts:
    """The artifacts in one results folder."""

    results: Path

    def path(self, folder: str) -> Path:
        return self.results / folder

    def receipt_path(self, folder: str) -> Path:
        return self.results / folder / RECEIPT

    def receipt(self, folder: str) -> Receipt:
        return msgspec.json.decode(self.receipt_path(folder).read_bytes(), type=Receipt)

    def info(self, folder: str, kind: type[T]) -> T:
        return msgspec.json.decode(self.receipt(folder).info, type=kind)

    def seal(self, folder: str, files: Iterable[str | StoredFile], info: Any = None) -> None:
        described = [describe_file(self.path(folder), file) if isinstance(file, str) else file for file in files]
        receipt = Receipt(described, msgspec.Raw(msgspec.json.encode(info)))
        write_atomically(self.receipt_path(folder), msgspec.json.encode(receipt))

    def problem(self, folder: str, *, read: bool = False) -> str | None:
        """Why an artifact cannot be used, if it cannot."""
        try:
            files = self.receipt(folder).files
        except FileNotFoundError:
            return f"{self.path(folder)} is missing"
        except (ValueError, msgspec.DecodeError):
            return f"{self.receipt_path(folder)} is damaged"
        # Two manifests can be of one size, and the manifest is the one file with no key in its path.
        problems = (file_problem(self.path(folder), file, read=read or file.path.endswith(MANIFEST)) for file in files)
        return next(filter(None, problems), None)

    def invalidate(self, folder: str) -> None:
        self.receipt_path(folder).unlink(missing_ok=True)

    @contextmanager
    def making(self, folder: str) -> Iterator[bool]:
        """Take an artifact's lock. Yields whether it is still to be made, or another process was first."""
        with Lock(self.path(folder) / ".lock"):
            if is_needed := bool(self.problem(folder)):
                self.invalidate(folder)
                remove_leftovers(self.path(folder))
            yield is_needed
