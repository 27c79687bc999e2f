"""Cutting a prompt, which must keep its end: the question and the generation prompt are there."""

from collections.abc import Sequence

import numpy as np

from pipeline.ragged import Ragged, join_rows


def without_start(rows: Ragged, kept: np.ndarray, removed: np.ndarray) -> Ragged:
    """Each row loses `removed` items after its first `kept`."""
    if not removed.any():
        return rows
    numbers, rest = np.arange(len(rows)), kept + removed
    return join_rows(rows.slices(numbers, 0, kept), rows.slices(numbers, rest, rows.lengths - rest))


def opening_tokens(ids: Ragged, bos_id: int | None) -> np.ndarray:
    """1 for a row that starts with bos, which no cut may take away."""
    firsts = ids.slices(np.arange(len(ids)), 0, np.minimum(ids.lengths, 1))
    return firsts.with_values(firsts.values == bos_id).row_sums()


def prompt_excess(supervised: Sequence[Ragged], limit: int) -> np.ndarray:
    """How much must go of the prompt that several replies share, for the longest to fit. It keeps half the room."""
    prompts = np.min([_before_first(flags) for flags in supervised], 0)
    longest = np.max([flags.lengths for flags in supervised], 0)
    return np.asarray(np.maximum(np.minimum(longest - limit, prompts - max(limit // 2, 1)), 0))


def _before_first(flags: Ragged) -> np.ndarray:
    places = np.append(np.flatnonzero(flags.values), len(flags.values))
    return np.asarray(
        np.minimum(places[places.searchsorted(flags.offsets[:-1])], flags.offsets[1:]) - flags.offsets[:-1]
    )
