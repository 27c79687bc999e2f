"""Cut a split's files into parts of a size that is worth a job, whatever the number of cores."""

from itertools import pairwise

from msgspec.structs import replace

from pipeline.config import Read
from pipeline.sources.base import Part, Piece
from pipeline.sources.formats.streams import is_utf8
from pipeline.sources.inputs import Inputs

CUT_FROM = 16 << 20
RANGE_BYTES = 256 << 20
GROUP_BYTES = 64 << 20  # on average
ALONE_FROM = 8 << 20
_COMPRESSION_RATIO = 4  # typical of text


def _can_cut(piece: Piece, read: Read, weight: int, cost: int) -> bool:
    """Whether jobs can take a range of bytes each: the row groups, or the lines, that begin in it."""
    if piece.format == "parquet":  # A small one may be a single row group.
        return weight > RANGE_BYTES and cost == 1
    by_line = piece.format in ("text", "fasttext") and read.unit == "line"
    by_line |= piece.format == "jsonl" and not (read.records or read.by_column)
    return by_line and weight * cost >= CUT_FROM and piece.compressions == [None] and is_utf8(read.encoding)


def partition(pieces: list[Piece], read: Read, inputs: Inputs, cost: int) -> list[Part]:
    parts: list[Part] = []
    group: list[Piece] = []
    grouped = 0
    inputs.digest_all(path for piece in pieces for path in piece.paths)

    def close_group() -> None:
        nonlocal group, grouped
        if group:
            parts.append(Part(group, grouped))
        group, grouped = [], 0

    for piece in pieces:
        files = zip(piece.paths, piece.compressions, strict=True)
        weight = sum(inputs.size(path) * (_COMPRESSION_RATIO if packed else 1) for path, packed in files)
        weight *= 2 if piece.format == "parquet" else 1
        if _can_cut(piece, read, weight, cost):
            close_group()
            size = inputs.size(piece.paths[0])
            ranges = pairwise(even_borders(size, weight * cost / RANGE_BYTES))
            parts += [Part([replace(piece, start=a, stop=b)], (b - a) * weight // size) for a, b in ranges]
            continue
        if cost > 1 and weight >= CUT_FROM:
            # Threads would wait for the GIL. Reading is cheap beside this work, so each job reads up to its own share.
            close_group()
            borders = even_borders(weight, min(weight * cost / RANGE_BYTES, cost))
            ranges = pairwise([*borders[:-1], 2**62])
            parts += [Part([piece], weight // (len(borders) - 1), blocks=own) for own in ranges]
            continue
        alone = weight * cost >= ALONE_FROM
        if alone:
            close_group()
        group.append(piece)
        grouped += weight
        # A file's own bytes decide whether its group ends, so adding or editing one leaves other groups alone.
        lot = int(inputs.digest(piece.paths[0])[:8], 16) / 2**32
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
