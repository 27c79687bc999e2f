"""Tokenize source rows again on the reference alone, and compare the ids with those that the dataset serves.

Each example is reduced to one 64-bit fingerprint of its file, its line and its ids, so that order plays no part.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from pipeline.batching.ordering import fingerprints, mixed
from pipeline.config import Dataset
from pipeline.fields.collection import Fields, has_own_types
from pipeline.fields.examples import examples_of
from pipeline.loading.encoding import reference_encoders
from pipeline.loading.folders import LocalFolder
from pipeline.loading.stored_split import StoredSplit
from pipeline.ragged import Ragged
from pipeline.sources.base import Part
from pipeline.sources.formats.streams import BLOCK_BYTES
from pipeline.sources.inputs import Digests
from pipeline.sources.reading import PartReader, open_source, own_source
from pipeline.stages.task import TaskGraph, read_graph
from pipeline.storage.layout import ArraySpec
from pipeline.storage.padding import mask_of

_SAMPLED_FILES = 16
_SAMPLED_BLOCKS = 8
_SAMPLED_BYTES = 1 << 20


class Comparison(NamedTuple):
    is_fault: bool
    text: str


def compare_with_reference(folder: LocalFolder, stored: StoredSplit, *, all_rows: bool) -> Comparison | None:
    """None for a split without tokens."""
    fields = stored.manifest.fields
    specs = [spec for spec in stored.split.layout.sequences if fields[spec.field].vocabulary]
    if not specs:
        return None
    recipe = read_graph(folder.path(stored.manifest.recipe))
    root, part = recipe.project_root(folder.home), _whole_files(recipe.parts[stored.name], all_rows)
    if obstacle := _obstacle(recipe, stored.name, root, part, all_rows):
        return Comparison(False, f"no row was tokenized again, as {obstacle}.")
    blocks = list(_fresh_fingerprints(stored, recipe.dataset, root, part, specs, all_rows))
    origins, fresh = (np.concatenate(each) for each in zip(*blocks, strict=True)) if blocks else (np.zeros(0),) * 2
    left_out = np.array([rejected.file << 32 | rejected.line for rejected in stored.rejects()], np.int64)
    is_kept = ~np.isin(origins, left_out)
    wrong = origins[is_kept & ~np.isin(fresh, _stored_fingerprints(stored, specs, origins))]
    if not len(wrong):
        return Comparison(False, f"{is_kept.sum():,} examples were tokenized again, and have the reference's ids.")
    file, line = divmod(int(wrong[0]), 1 << 32)
    return Comparison(
        True,
        f"{len(wrong):,} of {is_kept.sum():,} examples lack the reference's ids; the first: "
        f"{stored.split.sources[file]}:{line}. Build the dataset again, in an empty results folder.",
    )


def _whole_files(parts: list[Part], all_rows: bool) -> Part:
    """One part in which lines count from the start of each file. A user's own source keeps its ranges."""
    pieces = (replace(piece, start=0, stop=None) if piece.format else piece for part in parts for piece in part.pieces)
    distinct = list({msgspec.json.encode(piece): piece for piece in pieces}.values())
    return Part(distinct[:: 1 if all_rows else -(-len(distinct) // _SAMPLED_FILES)], 0, parts[0].share)


def _obstacle(recipe: TaskGraph, split: str, root: Path, part: Part, all_rows: bool) -> str | None:
    dataset, digests = recipe.dataset, Digests(root, root / recipe.results)
    if (dataset.transform or own_source(dataset, split) or has_own_types(dataset)) and not all_rows:
        return "that would run the code that its config names, which only --all-rows does"
    tokenizers = {path for files in recipe.tokenizers.values() for path in files.values()}  # The dataset has copies.
    expected = digests.upgraded({path: recipe.digests.get(path, "") for path in (*part.paths, *recipe.settings_files)})
    for path, digest in expected.items():
        if path not in tokenizers and digests.of(path) != digest:
            return f"{path} is not at hand as it was"
    return None


def _fresh_fingerprints(
    stored: StoredSplit, dataset: Dataset, root: Path, part: Part, specs: list[ArraySpec], all_rows: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each block, where its examples come from, and their fingerprints."""
    whole, source = Fields(dataset, root), open_source(dataset, stored.name, root)
    fields = Fields(whole.for_ids_alone(), root, reference_encoders(stored), split=stored.name)
    reader = PartReader(source, part, dataset, stored.name, root, whole.wanted_in(stored.name), whole.sides)
    files = np.array([stored.split.sources.index(piece.paths[0]) for piece in part.pieces])
    size = sum((root / path).stat().st_size for path in part.paths)
    blocks = min(size // BLOCK_BYTES + 1, _SAMPLED_BLOCKS)
    # Of each sampled block, this many rows give one.
    stride = 1 if all_rows else max(1, min(size, blocks * BLOCK_BYTES) // _SAMPLED_BYTES)
    for rows in reader.every(1 if all_rows else max(1, size // BLOCK_BYTES // blocks)):
        if len(rows):
            examples = examples_of(fields, rows.take(np.arange(0, len(rows), stride)))
            origins = files[examples.pieces] << 32 | examples.lines
            sums = sum(_sums(examples.arrays[spec.key], field) for field, spec in enumerate(specs))
            yield origins, sums + mixed(origins.astype(np.uint64))


def _sums(ids: Ragged, field: int, starts: np.ndarray | None = None) -> np.ndarray:
    return fingerprints(ids.with_values(ids.values.astype(np.int64) + (field << 32)), starts)


def _stored_fingerprints(stored: StoredSplit, specs: list[ArraySpec], wanted: np.ndarray) -> np.ndarray:
    """Of the examples that come from these places."""
    table, plan, is_packed = stored.plan.table("origins"), stored.plan, stored.split.layout.packed
    origins = table[:, 0].astype(np.int64) << 32 | table[:, 1]
    is_wanted, sums = np.isin(origins, wanted), np.zeros(len(origins), np.uint64)
    for batch in range(len(stored)):
        members = plan.members[batch].astype(np.int64)
        examples, starts, lengths = plan.packs.take(members).values.T if is_packed else (members, None, None)
        if not is_wanted[examples].any():
            continue
        arrays = stored.batch(batch)
        for field, spec in enumerate(specs):
            own = arrays[spec.key][: len(members)]
            mask = mask_of(arrays[str(spec.lengths)][: len(members)], own.shape[-1], left=spec.left)
            ids = Ragged.from_lengths(own[mask], mask.reshape(len(own), -1).sum(1) if lengths is None else lengths)
            np.add.at(sums, examples, _sums(ids, field, starts))
    return np.asarray(sums[is_wanted] + mixed(origins[is_wanted].astype(np.uint64)))
