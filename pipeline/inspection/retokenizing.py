"""Tokenize source rows again on the reference alone, and compare the ids with those that the dataset serves.

Each example is reduced to one 64-bit fingerprint of its file, its line and its ids, so that order plays no part.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pipeline.batching.ordering import mixed
from pipeline.build.digests import Digests
from pipeline.build.recipe import Part, Recipe, project_root, read_recipe
from pipeline.config import Dataset
from pipeline.config.fields import Tags, Text, Tokenized
from pipeline.layout import ArraySpec
from pipeline.loading.folders import LocalFolder
from pipeline.loading.stored_split import StoredSplit
from pipeline.ragged import Ragged, positions_within
from pipeline.shards.padding import mask_of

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
    recipe = read_recipe(folder.path(stored.manifest.recipe))
    root, part = project_root(folder.home, recipe), _whole_files(recipe.parts[stored.name], all_rows)
    if obstacle := _obstacle(recipe, root, part, all_rows):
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
    """One part in which lines count from the start of each file."""
    whole = {tuple(source.paths): replace(source, start=0, stop=None) for part in parts for source in part.sources}
    step = 1 if all_rows else -(-len(whole) // _SAMPLED_FILES)
    return Part(list(whole.values())[::step], 0, parts[0].share)


def _obstacle(recipe: Recipe, root: Path, part: Part, all_rows: bool) -> str | None:
    dataset, digests = recipe.dataset, Digests(root, root / recipe.results)
    if dataset.hook and not all_rows:
        return "that would run its transform, which only --all-rows does"
    for path in (*part.paths, *dataset.template_files, *(dataset.hook or ())[:1]):
        if digests.of(path) != recipe.digests[path]:
            return f"{path} is not at hand as it was"
    return None


def _fresh_fingerprints(
    stored: StoredSplit, dataset: Dataset, root: Path, part: Part, specs: list[ArraySpec], all_rows: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each block, where its examples come from, and their fingerprints."""
    from pipeline.build.part_rows import PartReader
    from pipeline.fields.base import Context
    from pipeline.fields.examples import ExampleMaker
    from pipeline.readers.streams import BLOCK_BYTES
    from pipeline.tokenization.encoder import Encoder
    from pipeline.tokenization.examination import examine

    @cache
    def encoder_for(name: str) -> Encoder:
        vocabulary = stored.manifest.fields[name].vocabulary
        assert vocabulary is not None
        files = {Path(file.path).name: stored.folder.path(file) for file in vocabulary.files}
        files[Path(vocabulary.files[0].path).name] = stored.folder.path(vocabulary.bare_file)
        return Encoder(examine(files), files, kinds=[])

    # Sound files would be slow to read, and have no bearing on the ids.
    fields = {
        name: replace(field, ctc=None) if isinstance(field, Text) else field
        for name, field in dataset.fields.items()
        if isinstance(field, Tokenized | Tags)
    }
    maker = ExampleMaker(Context(replace(dataset, fields=fields), root, [], encoder_for))
    files = np.array([stored.split.sources.index(source.paths[0]) for source in part.sources])
    size = sum((root / path).stat().st_size for path in part.paths)
    blocks = min(size // BLOCK_BYTES + 1, _SAMPLED_BLOCKS)
    # Of each sampled block, this many rows give one.
    stride = 1 if all_rows else max(1, min(size, blocks * BLOCK_BYTES) // _SAMPLED_BYTES)
    for rows in PartReader(part, dataset, root).every(1 if all_rows else max(1, size // BLOCK_BYTES // blocks)):
        if len(rows):
            examples = maker(rows.take(np.arange(0, len(rows), stride)))
            origins = files[examples.table[:, 0]] << 32 | examples.table[:, 1]
            sums = sum(_sums(examples.arrays[spec.key], field) for field, spec in enumerate(specs))
            yield origins, sums + mixed(origins.astype(np.uint64))


def _sums(ids: Ragged, field: int, starts: np.ndarray | None = None) -> np.ndarray:
    """A hash of each row's ids and their positions. Those of an example's segments add up to that of the whole."""
    positions = positions_within(ids.lengths) + (0 if starts is None else np.repeat(starts, ids.lengths))
    placed = mixed((ids.values.astype(np.int64) + (positions << 24) + (field << 56)).view(np.uint64))
    return ids.with_values(placed.view(np.int64)).row_sums().view(np.uint64)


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
