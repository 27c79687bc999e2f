"""What a batch knows about its keys."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from pipeline.storage.layout import Layout, Vocabulary


class Naming(NamedTuple):
    layout: Layout = Layout([], [])
    vocabularies: Mapping[str, Vocabulary] = {}
    rename: Mapping[str, str] = {}
    time_major: bool = False
    masked: str | None = None  # the field whose masked tokens `labels` holds

    def served(self, key: str) -> str:
        """The name under which a batch has one of the layout's keys."""
        return self.rename.get(key, key)


class Tensors(Protocol):
    """A `Batch`, for the modules that it imports."""

    naming: Naming

    def __getitem__(self, key: str) -> Tensor: ...

    def __iter__(self) -> Iterator[str]: ...
