"""Cut a split's files into parts of a size that is worth a job, whatever the number of cores."""

from collections.abc import Callable
from itertools import pairwise

from msgspec.structs import replace

from pipeline.build.recipe import Part
from pipeline.config import Dataset
from pipeline.config.fields import Chat, Features, Jieba
from pipeline.readers.sources import Source, can_cut

CUT_FROM = 16 << 20
RANGE_BYTES = 256 << 20
GROUP_BYTES = 64 << 20  # on average
ALONE_FROM = 8 << 20
_COMPRESSION_RATIO = 4  # typical of text
_PYTHON_COST = 8  # A hook, a chat template or jieba takes about this many times as long, on one thread.


def holds_the_gil(dataset: Dataset) -> bool:
    """Whether most of the work on its rows is Python's, which threads cannot share."""
    return bool(dataset.transform) or any(
        isinstance(field, Chat) or isinstance(getattr(field, "tokenizer", None), Jieba)
        for field in dataset.fields.values()
    )


def partition(
    sources: list[Source], dataset: Dataset, digest: Callable[[str], str], size: Callable[[str], int]
) -> list[Part]:
    fields = dataset.fields.values()
    slow = holds_the_gil(dataset)
    cost = _PYTHON_COST if slow else 1
    parts: list[Part] = []
    group: list[Source] = []
    grouped = 0

    def close_group() -> None:
        nonlocal group, grouped
        if group:
            parts.append(Part(group, grouped))
        group, grouped = [], 0

    for source in sources:
        files = zip(source.paths, source.compressions, strict=True)
        weight = sum(size(path) * (_COMPRESSION_RATIO if packed else 1) for path, packed in files)
        weight *= 2 if source.format == "parquet" else 1
        if weight * cost >= CUT_FROM and can_cut(source, dataset.read):
            close_group()
            ranges = pairwise(even_borders(weight, weight * cost / RANGE_BYTES))
            parts += [Part([replace(source, start=start, stop=stop)], stop - start) for start, stop in ranges]
            continue
        if slow and weight >= CUT_FROM and not any(isinstance(field, Features) for field in fields):
            # Threads would wait for the GIL. Reading is cheap beside this work, so each job reads up to its own share.
            close_group()
            borders = even_borders(weight, min(weight * cost / RANGE_BYTES, _PYTHON_COST))
            ranges = pairwise([*borders[:-1], 2**62])
            parts += [Part([source], weight // (len(borders) - 1), blocks=own) for own in ranges]
            continue
        alone = weight * cost >= ALONE_FROM
        if alone:
            close_group()
        group.append(source)
        grouped += weight
        # A file's own bytes decide whether its group ends, so adding or editing one leaves other groups alone.
        lot = int(digest(source.paths[0])[:8], 16) / 2**32
        if alone or lot < weight * cost / GROUP_BYTES or grouped * cost > 8 * GROUP_BYTES:
            close_group()
    close_group()
    return parts


def even_borders(size: int, least: float) -> list[int]:
    """Cut 0..size into at least `least` pieces. A power of two divides evenly among the usual numbers of cores."""
    count = 2 if least else 1
    while count < least:
        count *= 2
    return [0, *sorted({size * number // count for number in range(1, count)} - {0}), size]
