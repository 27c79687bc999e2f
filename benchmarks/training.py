"""A small Transformer on multi30k: time and validation loss with sorted, accumulated and random batches."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, repeat
from multiprocessing import get_context
from statistics import mean

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks import equality, inputs
from benchmarks.processes import fresh
from pipeline import ShardLoader, build, masks

VOCABULARY, SIZE, MAX_FRAMES = 1000, 64, 1536
EPOCHS = int(os.environ.get("PREPAD_BENCHMARK_EPOCHS", "3"))


class Translator(nn.Module):
    def __init__(self, size=SIZE, layers=1):
        super().__init__()
        self.embedding, self.output = nn.Embedding(VOCABULARY, size), nn.Linear(size, VOCABULARY)
        self.core = nn.Transformer(size, 2, layers, layers, 4 * size, dropout=0.0, batch_first=True)

    def embedded(self, ids):
        return self.embedding(ids) + masks.sinusoidal_positions(ids != 0, self.embedding.embedding_dim)

    def forward(self, source, target):
        """The summed loss. Both loaders pad with 0, and both get the same computation."""
        previous, padding = target[:, :-1], source == 0
        future = ~masks.causal_mask(previous.shape[1], source.device)
        options = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding, "tgt_is_causal": True}
        hidden = self.core(self.embedded(source), self.embedded(previous), tgt_mask=future, **options)
        return cross_entropy(
            self.output(hidden).flatten(0, 1), target[:, 1:].flatten(), ignore_index=0, reduction="sum"
        )


def multi30k(folder="prepad", **batching):
    names = {"train": "multi30k/train.{}.gz", "valid": "multi30k/val.{}"}
    splits = {
        split: {"source": inputs.corpus(name.format("en")), "target": inputs.corpus(name.format("de"))}
        for split, name in names.items()
    }
    fields = {
        "source": {"type": "text", "tokenizer": {"kind": "bpe", "vocab_size": VOCABULARY}, "eos": True},
        "target": {"type": "text", "tokenizer": {"kind": "shared", "field": "source"}, "bos": True, "eos": True},
    }
    dataset = {"splits": splits, "fields": fields, "batching": {"max_frames": MAX_FRAMES} | batching}
    return build({"datasets": {"data": dataset}, "results": fresh(folder)}, quiet=True)["data"]


def _padded(pairs):
    return [pad_sequence(list(side), batch_first=True) for side in zip(*pairs, strict=True)]


def random_batches(dataset, **options):
    """Padded on the fly, with as many steps an epoch as prepad takes."""
    sides = [equality.ours(dataset, f"{side}_ids", f"{side}_mask") for side in ("source", "target")]
    pairs = [[torch.tensor(side[row], dtype=torch.int64) for side in sides] for row in range(len(sides[0]))]
    return DataLoader(pairs, round(len(pairs) / len(ShardLoader(dataset))), shuffle=True, collate_fn=_padded, **options)


def as_pair(batch):
    return batch if isinstance(batch, list) else (batch.source_ids, batch.target_ids)


def train(datasets, kind, seed):
    """The CPU seconds on one thread, and the validation loss. Every kind takes the same number of steps."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model, accumulate = Translator(), 4 if kind == "accumulate=4" else 1
    steps = EPOCHS * len(ShardLoader(datasets[1]))
    if kind == "random":
        loader = random_batches(datasets[1])
    else:
        loader = ShardLoader(datasets[accumulate], seed=seed, accumulate=accumulate)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=steps, pct_start=0.1)
    start = time.process_time()
    for batch in chain.from_iterable(repeat(loader)):
        (model(*as_pair(batch)) / MAX_FRAMES).backward()
        if kind == "random" or batch.ends_step:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if schedule.last_epoch == steps:
                break
    seconds = time.process_time() - start
    with torch.no_grad():
        valid = [
            (model(*as_pair(batch)).item(), int((batch.target_lengths - 1).sum()))
            for batch in ShardLoader(datasets[1], "valid")
        ]
    return seconds, sum(loss for loss, _ in valid) / sum(count for _, count in valid)


def on_cpu():
    """A run on each core."""
    whole = multi30k()
    # Small batches are less full, so a quarter of the budget would give more steps than the others take.
    frames = MAX_FRAMES // 4
    while ShardLoader(quarter := multi30k("quarter", max_frames=frames), accumulate=4).steps_an_epoch > len(
        ShardLoader(whole)
    ):
        frames += 2
    kinds = "random", "accumulate=4", "sorted"
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        done = {kind: pool.map(partial(train, {1: whole, 4: quarter}, kind), range(5)) for kind in kinds}
        results = {kind: list(zip(*each, strict=True)) for kind, each in done.items()}
    runs = [{"batches": kind, "s": mean(seconds), "losses": losses} for kind, (seconds, losses) in results.items()]
    return {"unit": "s", "prepad": runs[1]["s"], "peers": {"random fixed-size batches": runs[0]["s"]}, "runs": runs}


def _gpu_epoch(model, loader):
    """The seconds, and the share of them in which no kernel ran."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def epoch():
        start = time.perf_counter()
        for batch in loader:
            optimizer.zero_grad()
            model(*(side.cuda(non_blocking=True) for side in as_pair(batch))).backward()
            optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds = min(epoch(), epoch())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        epoch()
    return seconds, 1 - sum(event.self_device_time_total for event in profile.key_averages()) / 1e6 / seconds


def on_gpu():
    dataset = multi30k(max_frames=16384)
    tokens = sum(each.tokens for each in ShardLoader(dataset).manifest.splits["train"].statistics.values()) / 1e6
    loaders = ShardLoader(dataset, device="cuda"), random_batches(dataset, num_workers=2, pin_memory=True)
    (ours, our_idle), (theirs, their_idle) = (_gpu_epoch(Translator(512, 6).cuda(), loader) for loader in loaders)
    graphs = []
    model = torch.compile(Translator().cuda(), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    for batch in ShardLoader(multi30k(max_frames=16384, max_shapes=4), device="cuda"):
        model(*as_pair(batch))
    details = {"idle": our_idle, "peer_idle": their_idle, "graphs_at_max_shapes_4": len(graphs)}
    return {"unit": "M tokens/s", "prepad": tokens / ours, "peers": {"DataLoader": tokens / theirs}} | details


def measurements():
    return {"train: multi30k": on_cpu} | ({"train: GPU": on_gpu} if torch.cuda.is_available() else {})
