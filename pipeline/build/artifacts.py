"""Each task makes one artifact, a folder named by a key of what it depends on.

Its receipt is written last, so a folder with a receipt is complete and valid.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Struct

from pipeline.build.recipe import Recipe, Stage, Task
from pipeline.files import TEMPORARY_SUFFIX, Lock, StoredFile, describe_file, file_fault, write_atomically
from pipeline.shards.manifest import MANIFEST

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

    def receipt(self, folder: str) -> Receipt:
        return msgspec.json.decode((self.results / folder / RECEIPT).read_bytes(), type=Receipt)

    def info(self, folder: str, kind: type[T]) -> T:
        return msgspec.json.decode(self.receipt(folder).info, type=kind)

    def seal(self, folder: str, files: Iterable[str | StoredFile], info: Any = None) -> None:
        described = [describe_file(self.path(folder), file) if isinstance(file, str) else file for file in files]
        receipt = Receipt(described, msgspec.Raw(msgspec.json.encode(info)))
        write_atomically(self.path(folder) / RECEIPT, msgspec.json.encode(receipt))

    def fault(self, folder: str, *, read: bool = False) -> str | None:
        """Why an artifact cannot be used, if it cannot."""
        try:
            files = self.receipt(folder).files
        except FileNotFoundError:
            return f"{self.path(folder)} is missing"
        except (ValueError, msgspec.DecodeError):
            return f"{self.path(folder) / RECEIPT} is damaged"
        # Two manifests can be of one size, and the manifest is the one file with no key in its path.
        faults = (file_fault(self.path(folder), file, read=read or file.path.endswith(MANIFEST)) for file in files)
        return next(filter(None, faults), None)

    def void(self, folder: str) -> None:
        (self.path(folder) / RECEIPT).unlink(missing_ok=True)

    @contextmanager
    def making(self, folder: str) -> Iterator[bool]:
        """Take an artifact's lock. Yields whether it is still to be made, or another process was first."""
        with Lock(self.path(folder) / ".lock"):
            if is_needed := bool(self.fault(folder)):
                self.void(folder)
                for leftover in self.path(folder).glob(f".*{TEMPORARY_SUFFIX}"):
                    leftover.unlink()
            yield is_needed

    def pending(self, recipe: Recipe, goals: Iterable[str]) -> list[Task]:
        """The tasks that must run for these artifacts to exist, in order."""
        pending: dict[str, Task] = {}
        wanted = list(goals)
        checked = set()
        while wanted:
            if (folder := wanted.pop()) not in checked and self.fault(folder):
                pending[folder] = recipe.by_folder[folder]
                wanted += pending[folder].needs
            checked.add(folder)
        return sorted(pending.values(), key=lambda task: (get_args(Stage).index(task.stage), task.split, task.number))
