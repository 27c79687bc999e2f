import gzip
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch

from pipeline import PrepadError, pad_batch, plan_batches
from pipeline.batching.packing import best_fit, concatenate


def padding(shapes, batches):
    """The wasted share of each column, and of B x T x (U+1)."""
    heights, widths = np.array(list(map(len, batches))), np.array([shapes[rows].max(0) for rows in batches])
    joint = 1 - (shapes[:, 0] * (shapes[:, 1] + 1)).sum() / (heights * widths[:, 0] * (widths[:, 1] + 1)).sum()
    return 1 - shapes.sum(0) / (heights @ widths), joint


def naive_batches(shapes, order, max_frames):
    batches, widest = [[]], 0
    for row in order:
        if batches[-1] and (len(batches[-1]) + 1) * max(widest, shapes[row].max()) > max_frames:
            batches.append([])
            widest = 0
        batches[-1].append(row)
        widest = max(widest, shapes[row].max())
    return batches


def test_the_bound_is_inclusive_and_counts_padding():
    assert [len(rows) for rows in plan_batches([100] + [10] * 10, max_frames=200)] == [2, 9]


def test_pairs_stay_together():
    plan = plan_batches([(9, 1), (2, 7)], max_frames=9)
    assert ([rows.tolist() for rows in plan], plan.widths.tolist()) == ([[0], [1]], [[9, 1], [2, 7]])


def test_fixed_size_batches_keep_the_last_one():
    assert len(plan_batches([3] * 4, batch_size=2)) == 2
    assert [rows.tolist() for rows in plan_batches([1, 5, 2, 4, 3], batch_size=2, sort=False)] == [[0, 1], [2, 3], [4]]


def test_rows_of_one_length_are_mixed_by_the_seed():
    first, again, other = (list(map(list, plan_batches([5] * 100, max_frames=100, seed=seed))) for seed in (0, 0, 1))
    assert first == again != other
    assert all(min(rows) < 50 <= max(rows) for rows in first)


def test_an_oversize_row_is_an_error_or_alone_or_dropped():
    with pytest.raises(PrepadError, match="row 1 has"):
        plan_batches([3, 50, 3], max_frames=10)
    assert sorted(map(sorted, plan_batches([3, 50, 3], max_frames=10, oversize="alone"))) == [[0, 2], [1]]
    assert plan_batches([3, 50, 3], max_frames=10, oversize="drop").dropped.tolist() == [1]


@pytest.mark.parametrize("arguments", [([1.5], 9), ([-1], 9), ([[[1]]], 9), ([1], 0), ([1], None)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(PrepadError):
        plan_batches(*arguments)


@pytest.mark.parametrize("seed", range(60))
def test_every_row_comes_once_and_every_bound_holds(seed):
    rng = np.random.default_rng(seed)
    columns = 1 + seed % 3
    shapes = rng.integers(0, rng.choice([3, 40, 300]), (rng.choice([0, 1, 7, 900]), columns))
    choices = {"max_batch_size": 7, "pad_to_multiple": 8, "max_shapes": 6} | (
        {"max_joint": 200_000} if columns > 1 else {}
    )
    options = {key: value for key, value in choices.items() if rng.random() < 0.4}
    plan = plan_batches(shapes, 1000, **options)
    assert sorted(row for rows in plan for row in rows) == list(range(len(shapes)))
    assert plan.distinct_shapes() <= options.get("max_shapes", np.inf)
    for rows, height, widths in zip(plan, plan.heights, plan.widths, strict=True):
        assert 0 < len(rows) <= height <= options.get("max_batch_size", np.inf)
        assert (shapes[rows] <= widths).all() and not (widths % options.get("pad_to_multiple", 1)).any()
        assert height * widths.max() <= 1000
        assert height * widths[0] * (widths[-1 if columns == 1 else 1] + 1) <= options.get("max_joint", np.inf)


@pytest.mark.parametrize("sort", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_batches_are_as_full_as_a_naive_loop_makes_them(seed, sort):
    shapes = np.random.default_rng(seed).integers(1, 10 * 3**seed // 4 + 2, (4000, 1 + seed % 2))
    plan = plan_batches(shapes, 400, sort=sort, oversize="alone")
    order = np.concatenate(list(plan))
    assert [rows.tolist() for rows in plan] == naive_batches(shapes, order, 400)
    if sort and shapes.shape[1] == 1:
        assert (np.diff(shapes[order, 0]) <= 0).all()


@pytest.mark.parametrize("seed", range(5))
def test_max_shapes_finds_the_cheapest_ranges_of_one_axis(seed):
    lengths = np.random.default_rng(seed).integers(1, 15, 200)

    def cost(tops):
        counts = [((low < lengths) & (lengths <= top)).sum() for low, top in pairwise([0, *tops])]
        batches = [-(-count // (64 // top)) for count, top in zip(counts, tops, strict=True)]
        return sum(n * -(-count // n) * top for n, count, top in zip(batches, counts, tops, strict=True))

    plan, distinct = plan_batches(lengths, 64, max_shapes=3), np.unique(lengths)
    assert plan.heights @ plan.widths[:, 0] == min(
        cost([*cuts, distinct[-1]]) for n in range(3) for cuts in combinations(distinct[:-1], n)
    )


def test_librispeech_has_little_joint_padding(corpora):
    shapes = torch.load(corpora / "librispeech_shapes" / "shape_info.pt", weights_only=True)
    plan = plan_batches(shapes, max_frames=10_000)
    assert len(plan) <= 2800 and (plan.heights * plan.widths[:, 0]).max() <= 10_000
    assert padding(shapes.numpy().astype(np.int64), list(plan))[1] <= 0.016


@pytest.mark.parametrize("max_frames", [1024, 4096, 16384])
def test_multi30k_pads_less_than_a_sort_by_both_lengths(corpora, max_frames):
    files = (gzip.decompress((corpora / "multi30k" / f"train.{side}.gz").read_bytes()) for side in ("en", "de"))
    shapes = np.array([[len(line.split()) for line in file.splitlines()] for file in files]).T
    ours, our_joint = padding(shapes, list(plan_batches(shapes, max_frames)))
    theirs, their_joint = padding(shapes, naive_batches(shapes, np.lexsort(shapes.T[::-1])[::-1], max_frames))
    assert ours.sum() < theirs.sum() and our_joint < their_joint


@pytest.mark.parametrize("seed", range(10))
def test_packing_loses_no_token_and_best_fit_matches_a_naive_one(seed):
    lengths = np.random.default_rng(seed).integers(0, 20 + 10 * seed, 300)
    for packs in (best_fit(lengths, 64), concatenate(lengths, 64)):
        tokens = [(example, start + at) for example, start, length in packs.segments.tolist() for at in range(length)]
        assert sorted(tokens) == [(example, at) for example, length in enumerate(lengths) for at in range(length)]
        assert np.add.reduceat(packs.segments[:, 2], packs.offsets[:-1]).max() <= 64
    assert tokens == sorted(tokens) and len(packs) == -(-lengths.sum() // 64)
    whole, rooms = np.minimum(lengths, 64), []
    for size in sorted(whole[whole > 0], reverse=True):
        room = min((room for room in rooms if room >= size), default=64)
        if room < 64:
            rooms.remove(room)
        rooms.append(room - size)
    assert len(best_fit(whole, 64)) == len(rooms)
    assert len(best_fit(whole, 64).segments) == np.count_nonzero(whole)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("tail", [(), (3,)])
def test_pad_batch_equals_torch(side, tail):
    rows = [torch.randn(length, *tail) for length in (3, 0, 7, 1)]
    values, mask, lengths = pad_batch(rows, -1, pad_side=side)
    assert torch.equal(values, torch.nn.utils.rnn.pad_sequence(rows, True, -1, side))
    assert torch.equal(values[mask], torch.cat(rows)) and lengths.tolist() == [3, 0, 7, 1]


def test_pad_batch_masks_by_length_and_never_truncates():
    padded = pad_batch([[7, 2], []], pad_value=2, pad_to_multiple=4)
    assert padded.values.tolist() == [[7, 2, 2, 2], [2] * 4] and padded.values.dtype == torch.int64
    assert padded.mask.tolist() == [[True, True, False, False], [False] * 4]
    with pytest.raises(PrepadError, match="over pad_to"):
        pad_batch([[1, 2, 3]], pad_to=2)
