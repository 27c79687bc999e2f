"""Tokens a second from stored datasets, with every batch summed by the consumer. Files are in the page cache."""

import time
from functools import cache
from statistics import median

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks import builds, equality, inputs, models
from benchmarks.processes import cold_build, fresh, run_peer
from pipeline import ShardLoader, plan_batches

BLOCK = 512


def rate(epoch, count):
    """Millions a second, at the median epoch of at least three and two seconds. `epoch` opens the dataset too."""
    times = []
    while len(times) < 3 or sum(times) < 2:
        start = time.perf_counter()
        for tensor in epoch():
            tensor.sum()
        times.append(time.perf_counter() - start)
    return count / median(times) / 1e6


@cache
def prose_dataset(lazy="none", shard_format="arrow"):
    settings = {"lazy": lazy, "cache": "loaded", "shards": {"format": shard_format}}
    return cold_build(builds.text_dataset(inputs.prose(), **settings), f"load-{lazy}-{shard_format}")[1]


def packed_dataset():
    batching = {"pack": {"length": 2048}, "max_frames": 16384}
    return cold_build(builds.text_dataset(inputs.prose(), batching=batching), "load-packed")[1]


@cache
def peer_rates():
    """Both get the tokens that prepad stored, in batches of 16,384, at the better of no workers and two."""
    import datasets
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    ids = equality.ours(prose_dataset(), "text_ids", "text_mask")
    count, folder = len(ids.values), fresh("litdata")
    writer = Cache(str(folder), chunk_size=BLOCK * 16384, item_loader=TokensLoader(BLOCK))
    for number, start in enumerate(range(0, count, BLOCK * 1024)):
        writer[number] = torch.from_numpy(ids.values[start : start + BLOCK * 1024].astype(np.uint16))
    writer.done()
    writer.merge()

    def litdata(workers):
        dataset = StreamingDataset(str(folder), item_loader=TokensLoader(BLOCK), shuffle=True)
        return (batch.long() for batch in StreamingDataLoader(dataset, batch_size=16384 // BLOCK, num_workers=workers))

    assert sum(batch.numel() for batch in litdata(0)) == count // BLOCK * BLOCK
    saved = run_peer("gigatoken", inputs.prose(), models.tokenizer("GPT-2"))[1]
    table = datasets.load_from_disk(saved / "dataset").with_format("numpy")
    plan = [rows.tolist() for rows in plan_batches(ids.lengths, 16384)]  # It is given prepad's batches for free.

    def padded(rows):
        return pad_sequence([torch.from_numpy(row) for row in rows["input_ids"]], batch_first=True)

    def with_datasets(workers):
        order = [plan[number] for number in np.random.permutation(len(plan))]
        return DataLoader(table, batch_size=None, sampler=order, collate_fn=padded, num_workers=workers)

    epochs = {"LitData TokensLoader": litdata, "datasets + pad_sequence": with_datasets}
    return count, {name: max(rate(lambda e=epoch, w=w: e(w), count) for w in (0, 2)) for name, epoch in epochs.items()}


def text(dataset, **options):
    count, peers = peer_rates()
    start = time.perf_counter()
    next(iter(ShardLoader(dataset, **options)))
    first = time.perf_counter() - start
    ours = rate(lambda: (batch.text_ids for batch in ShardLoader(dataset, **options)), count)
    return {"unit": "M tokens/s", "prepad": ours, "peers": peers, "first_batch_ms": 1000 * first}


def speech():
    from lhotse import CutSet
    from lhotse.dataset import DynamicBucketingSampler, PrecomputedFeatures

    settings, _ = builds.cases()["log-mel features, 5 hours"]
    dataset = cold_build(settings())[1]
    cuts = CutSet.from_file(run_peer("lhotse", inputs.speech() / "manifest.jsonl", "-")[1] / "cuts.jsonl").to_eager()
    count = ShardLoader(dataset).manifest.splits["train"].statistics["audio"].tokens

    class Features(torch.utils.data.Dataset):
        def __getitem__(self, cuts):
            return PrecomputedFeatures()(cuts)[0]

    def lhotse(workers):
        sampler = DynamicBucketingSampler(cuts, max_duration=200, num_buckets=30, shuffle=True)
        return DataLoader(Features(), sampler=sampler, batch_size=None, num_workers=workers)

    theirs = max(rate(lambda w=w: lhotse(w), count) for w in (0, 2))
    ours = rate(lambda: (batch.audio_features for batch in ShardLoader(dataset)), count)
    return {"unit": "M frames/s", "prepad": ours, "peers": {"Lhotse": theirs}}


def measurements():
    return {
        "load: arrow": lambda: text(prose_dataset()),
        "load: pt": lambda: text(prose_dataset(shard_format="pt")),
        "load: regroup": lambda: text(prose_dataset(), regroup=True),
        "load: lazy process": lambda: text(prose_dataset("process")),
        "load: packed": lambda: text(packed_dataset()),
        "load: speech": speech,
    }
