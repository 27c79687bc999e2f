"""What every tokenizer engine implements."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from pipeline.ragged import Ragged, utf8_of
from pipeline.tokenization.spec import Spec

NO_ROWS = np.zeros(0, np.int64)
_REFERENCE_BYTES = 1 << 14  # It keeps some hundred bytes a token, which is fastest while they fit the CPU's cache.


class Unsupported(Exception):
    """An engine is made for this kind of tokenizer, but cannot take this one. The message says why."""


class Engine:
    """One way to get the reference's ids. Several threads may call `encode` at once."""

    name: ClassVar[str]  # in logs and summaries
    loads_slowly: ClassVar[bool] = False  # Then it is passed over for a small dataset.

    slice_bytes = 6 << 20  # It is given no more at once, but for a longer row.

    @classmethod
    def load(cls, spec: Spec) -> Self | None:
        """None for a kind of tokenizer that it is not made for."""
        raise NotImplementedError

    def encode(self, texts: pa.Array) -> tuple[Ragged, np.ndarray]:
        """The int32 ids of each text, and the rows that it declines, ascending. Their ids may be anything."""
        raise NotImplementedError


def slices_of(texts: pa.Array, size: int) -> Iterator[pa.Array]:
    """Runs of whole texts, of about `size` bytes."""
    offsets = utf8_of(texts).offsets + 4 * np.arange(len(texts) + 1)
    cuts = np.unique(np.append(np.searchsorted(offsets, np.arange(0, offsets[-1], size)), len(texts)))
    return (texts[start:stop] for start, stop in pairwise(cuts))


def first_difference(spec: Spec, ids: Ragged, declined: np.ndarray = NO_ROWS) -> str | None:
    """The shortest of the awkward strings for which these are not the reference's ids, if there is one."""
    taken = np.setdiff1d(np.arange(len(ids)), declined).tolist()
    wrong = (spec.awkward_strings[row] for row in taken if ids[row].tolist() != spec.awkward_ids[row])
    return min(wrong, key=len, default=None)


def reference_ids(spec: Spec, texts: pa.Array) -> Ragged:
    lists = (spec.reference.ids(some.to_pylist()) for some in slices_of(texts, _REFERENCE_BYTES))
    return Ragged.concat([Ragged.from_lists(ids, np.int32) for ids in chain([[]], lists)])
