"""The array operations that everything stands on, against plain Python."""

import random

import numpy as np
import pyarrow as pa
import pytest

from pipeline.ragged import Ragged, copy_spans, gather_spans
from pipeline.tokenization.engines.string_table import ABSENT, StringTable


@pytest.mark.parametrize("longest", [1, 3, 40, 3000])
@pytest.mark.parametrize("tail", [(), (3,)])
def test_spans_of_any_size_are_gathered_and_never_read_past_the_values(longest, tail):
    rng = np.random.default_rng(longest)
    values = rng.integers(9999, size=(5000, *tail), dtype=np.int32)
    starts, lengths = rng.integers(2000, size=8000), rng.integers(longest + 1, size=8000)
    expected = np.concatenate([values[start : start + length] for start, length in zip(starts, lengths, strict=True)])
    assert np.array_equal(gather_spans(values, starts, lengths), expected)
    for outside in (-1, 5001):
        with pytest.raises(IndexError):
            gather_spans(values, np.append(starts, outside), np.append(lengths, 1))


def test_concatenated_blocks_keep_their_rows():
    blocks = [[[1, 2], []], [], [[]], [[3], [4, 5]]]
    joined = Ragged.concat([Ragged.from_lists(rows, np.int32) for rows in blocks])
    assert [joined[row].tolist() for row in range(len(joined))] == [[1, 2], [], [], [3], [4, 5]]


@pytest.mark.parametrize("seed", range(3))
def test_a_string_table_finds_what_a_dict_finds(seed):
    """Strings differ in one byte at any place, in their length alone, or past what a key holds."""
    rng, table, known = random.Random(seed), StringTable(), {}
    for size in (0, 1, 5, 300, 5000, 5000):
        drawn = ["".join(rng.choices("\0aé", [8, 1, 1], k=rng.randrange(20))) for _ in range(size)]
        found = table.find(pa.array(["skipped", *drawn], pa.large_string())[1:])
        assert found.tolist() == [known.get(text, ABSENT) for text in drawn]
        new = [text for text in dict.fromkeys(drawn) if text not in known]
        table.add(pa.array(new, pa.large_string()))
        known |= {text: number for number, text in enumerate(new, len(known))}
    assert len(table) == len(known)


@pytest.mark.parametrize("seed", range(12))
def test_copying_spans_equals_a_loop(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, (2, 9, 400)[seed % 3], (0, 10, 3000, 40_000)[seed % 4])
    source, starts = rng.integers(0, 60_000, 5000).astype(np.int32), rng.integers(0, 5001 - lengths)
    places = np.cumsum(lengths + 1) - lengths
    target, expected = np.zeros((2, lengths.sum() + len(lengths)), (np.int32, np.uint16)[seed % 2])
    copy_spans(source, starts, lengths, target, places)
    for start, length, place in zip(starts, lengths, places, strict=True):
        expected[place : place + length] = source[start : start + length]
    assert np.array_equal(target, expected)
