"""One pass over a split's batches, which checks and counts what they hold."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np

from pipeline.batching.bounds import Bounds
from pipeline.batching.ordering import fingerprints, mixed
from pipeline.batching.splits import field_columns
from pipeline.config import Batching, Dataset
from pipeline.loading.stored_split import StoredSplit
from pipeline.ragged import Ragged
from pipeline.storage.layout import IGNORED, ArraySpec
from pipeline.storage.padding import mask_of
from pipeline.storage.shard import Arrays, read_shard
from pipeline.storage.stored_plan import pieces_of


@dataclass
class SplitAudit:
    """What a pass over every batch of a split has counted."""

    faults: list[str] = field(default_factory=list)
    unknown: dict[str, int] = field(default_factory=dict)
    class_counts: dict[str, np.ndarray] = field(default_factory=dict)
    rows: list[np.ndarray] = field(default_factory=list)
    fingerprints: list[np.ndarray] = field(default_factory=list)  # of the inputs of those rows


def audit_split(stored: StoredSplit, *, fingerprint: bool = False, shards: range | None = None) -> SplitAudit:
    split, audit = stored.split, SplitAudit()
    batching = msgspec.convert(stored.manifest.config, Dataset).batching_of(stored.name)
    # Pieces of documents that were cut anywhere would match by chance.
    fingerprint = fingerprint and not (batching.pack and batching.pack.mode == "concat")
    for number in shards or range(len(split.shard_batches)):
        start, stop = stored.shard_starts[number : number + 2].tolist()
        where = stored.shard_path(number) if split.shards else f"{stored.name}, batches {start} to {stop - 1}"
        shard = read_shard(stored.shard_path(number), masks=True) if split.shards else stored.assembled(number)
        for batch in range(start, stop):
            try:
                arrays = {key: column[batch - start] for key, column in shard.items()}
                problem = next(_problems(stored, batch, arrays), None)
            except (KeyError, IndexError, ValueError):
                problem = "its arrays are not those that the manifest describes"
            if problem:
                audit.faults.append(f"{where}: batch {batch}: {problem}")
                break
            _count(stored, arrays, audit, fingerprint)
    if shards is None and not audit.faults:
        audit.faults += [
            f"{stored.folder.path(pieces_of(split.tables, 'index')[0])}: {problem}"
            for problem in _plan_problems(stored, audit, batching)
        ]
    return audit


def _problems(stored: StoredSplit, batch: int, arrays: Arrays) -> Iterator[str]:
    layout, index = stored.split.layout, stored.plan.index
    for spec in layout.arrays:
        values, info = arrays[spec.key], stored.manifest.fields.get(spec.field)
        if values.shape != (index.heights[batch], *index.widths[batch, layout.axis_numbers(spec)], *spec.tail):
            yield f"{spec.key} has the shape {list(values.shape)}, which is not the planned one"
        if spec.mask:
            mask = arrays[spec.mask]
            if not np.array_equal(mask, mask_of(arrays[str(spec.lengths)], mask.shape[-1], left=spec.left)):
                yield f"{spec.mask} disagrees with {spec.lengths}"
            padding = values[~mask]
            if not np.array_equal(padding, np.full_like(padding, spec.pad), equal_nan=True):
                yield f"{spec.key} holds data where its mask says padding"
            if info and info.vocabulary:
                ids = values[mask]
                if ids.min(initial=0) < 0 or ids.max(initial=0) >= info.vocabulary.size:
                    yield f"{spec.key} holds an id outside the vocabulary of {info.vocabulary.size}"
            elif not np.isfinite(values[mask]).all():
                yield f"{spec.key} holds NaN or infinity"
        if spec.meaning == "class" and info and not np.isin(values, [IGNORED, *range(len(info.classes or ()))]).all():
            yield f"{spec.key} holds a number that is no class"


def _count(stored: StoredSplit, arrays: Arrays, audit: SplitAudit, fingerprint: bool) -> None:
    layout, real = stored.split.layout, arrays["row"] >= 0
    audit.rows.append(arrays["row"][real])
    for spec in layout.arrays:
        values, info = arrays[spec.key], stored.manifest.fields.get(spec.field)
        if spec.mask and info and info.vocabulary and info.vocabulary.unk_id not in (None, info.vocabulary.eos_id):
            count = np.count_nonzero((values == info.vocabulary.unk_id) & arrays[spec.mask])
            audit.unknown[spec.field] = audit.unknown.get(spec.field, 0) + int(count)
        elif info and info.classes:
            counts = (
                (values > 0).sum(0)
                if spec.meaning == "multi_hot"
                else np.bincount(values[values >= 0], minlength=len(info.classes))
            )
            audit.class_counts[spec.field] = audit.class_counts.get(spec.field, 0) + counts
    if fingerprint:
        prints = np.zeros(len(audit.rows[-1]), np.uint64)
        for spec in layout.sequences:
            prints = mixed(prints + _fingerprints(spec, arrays, real, layout.packed))
        audit.fingerprints.append(prints)


def _fingerprints(spec: ArraySpec, arrays: Arrays, real: np.ndarray, packed: bool) -> np.ndarray:
    mask = arrays[str(spec.mask)]
    lengths = (arrays["segment_lengths"] if packed else mask.reshape(len(mask), -1).sum(1))[real].astype(np.int64)
    values = arrays[spec.key][mask]
    if spec.tail:
        values = values.view(f"u{values.itemsize}").reshape(len(values), np.prod(spec.tail)).sum(1)
    return fingerprints(Ragged.from_lengths(values, lengths))


def _plan_problems(stored: StoredSplit, audit: SplitAudit, batching: Batching) -> Iterator[str]:
    split, index = stored.split, stored.plan.index
    counts = np.bincount(np.concatenate(audit.rows))
    if np.count_nonzero(counts) != split.examples or (counts.max() > 1 and not split.layout.packed):
        yield f"the batches do not hold each of the {split.examples:,} examples once"
    if split.layout.packed:
        served = np.bincount(stored.plan.packs.values[:, 0], stored.plan.packs.values[:, 2])
        if not np.array_equal(served[served > 0], stored.plan.table("shape_info")[: len(served), 0][served > 0]):
            yield "the packed rows do not hold each token once"
    if split.rows_read != split.rows_kept + sum(1 for _ in stored.rejects()):
        yield "the rows read are not the rows kept plus the rows left out"
    widths = index.widths[:, [axis.planned for axis in split.layout.axes]]
    capacity = Bounds(batching, list(field_columns(split.layout).values())).capacity(widths)
    if len(over := np.flatnonzero(index.heights > np.maximum(capacity, batching.oversize == "alone"))):
        yield f"batch {over[0]} is over the batching bounds"
    if batching.max_shapes and len(np.unique(np.column_stack([index.heights, widths]), axis=0)) > batching.max_shapes:
        yield "there are more batch shapes than max_shapes"
