"""Large corpora, tried small: the sizes at which work is cut up are turned down."""

import json
import os
import random
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgspec
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from pipeline import PrepadError
from pipeline.config import Read
from pipeline.files import checksum
from pipeline.graph.build import Build, load_config
from pipeline.graph.jobs import Job
from pipeline.graph.planning import stages_of
from pipeline.sources.files import Files
from pipeline.sources.inputs import Digests
from pipeline.sources.rows import Wanted
from tests.project import REPOSITORY, pretrained, sentences

FIELDS = {
    "text": {"type": "text", "max_length": 12, "overflow": "window"},
    "label": {"type": "label"},
    "id": {"type": "string"},
}


def shrink(monkeypatch, pool_bytes=20_000, pool_examples=10**6):
    monkeypatch.setattr("pipeline.sources.partition.CUT_FROM", 1000)
    monkeypatch.setattr("pipeline.sources.partition.RANGE_BYTES", 10_000)
    monkeypatch.setattr("pipeline.stages.splits.POOL_BYTES", pool_bytes)
    monkeypatch.setattr("pipeline.stages.plans._STRETCHES_A_POOL", 3)
    for module in ("plans", "buckets", "overlaps"):
        monkeypatch.setattr(f"pipeline.stages.{module}.POOL_EXAMPLES", pool_examples)
    for module in ("splits", "overlaps"):
        monkeypatch.setattr(f"pipeline.stages.{module}.EXAMPLES_AT_ONCE", 50)


def records(count, seed=0, classes="abc"):
    rng = random.Random(seed)
    texts = sentences(count, seed)
    return [{"text": t * (n % 97 > 0), "label": rng.choice(classes), "id": f"é{n}"} for n, t in enumerate(texts)]


def examples(loader):
    """By row: the ids, the other fields and the origin."""
    found = {}
    for batch in loader:
        for at, (row, origin) in enumerate(zip(batch.row.tolist(), loader.origins(batch.row), strict=True)):
            assert row not in found
            if row >= 0:
                found[row] = (
                    batch.text_ids[at][batch.text_mask[at]].tolist(),
                    int(batch.label[at]),
                    batch.id[at],
                    origin,
                )
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lazy": "process", "cache": "loaded"},
        {"lazy": "all", "cache": "processed"},
        {"batching": {"max_frames": 64, "max_shapes": 3}, "shards": {"format": "pt", "size_mb": 0.004}},
        {"batching": {"batch_size": 7, "sort": False}},
        {"batching": {"max_frames": 11, "oversize": "drop"}},
    ],
)
@pytest.mark.parametrize(("pool_bytes", "pool_examples"), [(20_000, 10**6), (10**9, 700)])
def test_pools_change_no_example_and_no_count(project, monkeypatch, settings, pool_bytes, pool_examples):
    train = records(1500)
    splits = {
        "train": project.write("train.jsonl", train),
        "test": project.write("test.jsonl", records(600, 1, "abcabcabcd") + train[700:710]),
    }

    def outcome():
        project.build(fields=FIELDS, splits=splits, on_bad_row="skip", **{"shards": {"size_mb": 0.004}} | settings)
        verdict = project.cli("verify", "data", "--json")
        assert verdict["ok"]
        found = [sorted(project.rejects()), verdict["warnings"]]
        for loader in map(project.loader, splits):
            split, rows = loader.manifest.splits[loader.split], [batch.row for batch in loader]
            found += [examples(loader), loader.in_source_order(rows, [each.tolist() for each in rows]), split.notes]
            found += [split.rows_read, split.rows_kept, split.examples, split.statistics["text"].tokens]
            assert split.shapes <= settings.get("batching", {}).get("max_shapes", 1000)
        assert examples(project.loader(regroup=True)) == found[2]
        return found

    expected = outcome()
    shutil.rmtree("results")
    shrink(monkeypatch, pool_bytes, pool_examples)
    assert outcome() == expected and len(project.loader().manifest.splits["train"].pool_batches) > 3
    if settings.get("batching", {}).get("sort") is False:
        rows = torch.cat([batch.row for batch in project.loader(shuffle=False)]).tolist()
        assert rows == list(range(len(rows)))
    if not settings:
        assert "token for token" in project.summary and "train.jsonl:900" in project.cli(
            "show", "data", "--at", "train.jsonl:900"
        )
        assert project.cli("plan", "data", "--json") and project.cli("report", "data")


@pytest.mark.parametrize("mode", ["best_fit", "concat"])
@pytest.mark.parametrize("max_shapes", [None, 1])
def test_packed_pools_hold_every_token_once(project, monkeypatch, mode, max_shapes):
    shrink(monkeypatch)
    texts, batching = (
        sentences(2000),
        {"max_frames": 256, "pack": {"length": 64, "mode": mode}, "max_shapes": max_shapes},
    )
    project.build(project.write("train.txt", texts), batching=batching, shards={"size_mb": 0.01})
    assert (
        project.cli("verify", "data", "--json")["ok"] and len(project.manifest["splits"]["train"]["pool_batches"]) > 3
    )
    tokenizer, served = project.tokenizer(), [[] for _ in texts]
    for batch in project.loader(regroup=True):
        pieces = batch.text_ids[batch.text_mask].split(batch.cu_seqlens.diff().tolist())
        for row, piece in zip(batch.row[batch.row >= 0].tolist(), pieces, strict=True):
            served[row] += tokenizer.decode(piece.tolist()).split()
    assert list(map(sorted, served)) == [sorted(text.split()) for text in texts]
    shapes = {(batch.text_ids.shape, batch.row.shape) for batch in project.loader()}
    assert len(shapes) == 1 or not max_shapes


def test_pools_of_pairs_share_their_few_shapes(project, monkeypatch):
    shrink(monkeypatch)
    rows = [{"a": a, "b": b} for a, b in zip(sentences(1500), sentences(1500, 1), strict=True)]
    fields = {"b": {"type": "text"}, "a": {"type": "text"}}
    project.build(project.write("train.jsonl", rows), fields, batching={"max_frames": 256, "max_shapes": 5})
    assert len({(batch.a_ids.shape, batch.b_ids.shape) for batch in project.loader()}) == 5
    assert project.texts("a") == [row["a"] for row in rows] and project.texts("b") == [row["b"] for row in rows]


def test_a_corpus_that_is_sorted_by_class_still_gives_mixed_batches(project, monkeypatch):
    shrink(monkeypatch)
    rows = [{"text": "a b c d e f", "label": n // 1000} for n in range(3000)]
    project.build(project.write("train.jsonl", rows), {"text": {"type": "text"}, "label": {"type": "label"}})
    assert len(project.manifest["splits"]["train"]["pool_batches"]) > 3
    assert all(len(batch.label.unique()) > 1 for batch in project.loader() if len(batch) > 15)


def test_sound_files_are_pooled_by_their_number_and_not_by_their_bytes(project, monkeypatch):
    monkeypatch.setattr("pipeline.stages.splits.POOL_BYTES", 1000)
    monkeypatch.setattr("pipeline.stages.listings.LINKED_BYTES", 10_000)
    shutil.copytree(REPOSITORY / "data/tones", "tones")
    stages = project.build("tones/manifest.jsonl", {"audio": {"type": "audio", "column": "audio_filepath"}})
    assert stages.count("tokens") > 2 and stages.count("plans") == 1


def test_the_graph_is_linear_in_the_parts_and_a_job_s_share_does_not_grow(project, monkeypatch):
    shrink(monkeypatch, pool_bytes=10_000)
    sizes = []
    for count in (4000, 32_000):
        project.configure(project.write("train.txt", sentences(count)), holdout={"test": 0.1})
        (build := Build(load_config("config.yaml"))).plan(["data"])
        workspace = build.workspaces["data"]
        stages, tasks = stages_of(workspace), workspace.graph.tasks
        jobs = [Job.of(stages[t.stage], t, 1) for t in tasks if t.stage in ("tokens", "shapes", "plans", "shards")]
        edges = sum(len(task.needs) for task in tasks if task.stage != "overlaps")
        sizes.append((edges, max(len(msgspec.json.encode(job)) for job in jobs if job.task.split == "train")))
    assert sizes[1][0] < 10 * sizes[0][0] and sizes[1][1] < 1.2 * sizes[0][1]


def test_starting_an_epoch_takes_no_memory_by_the_row(project, monkeypatch):
    monkeypatch.setattr("pipeline.stages.plans.POOL_EXAMPLES", 50_000)
    fields = {"text": {"type": "text"}, "id": {"type": "string", "column": "text"}}
    project.build(project.write("train.txt", ["a", "a b"] * 200_000), fields, batching={"max_frames": 1024})
    tracemalloc.start()
    batch = next(iter(loader := project.loader()))
    assert loader.origins(batch.row)[0] == ("train.txt", batch.row[0] + 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000  # a byte a row


def test_a_large_file_is_hashed_in_pieces_and_its_older_digest_still_counts(project, monkeypatch):
    monkeypatch.setattr("pipeline.sources.inputs.PIECE_BYTES", 100_000)
    content, seen = bytearray(random.Random(0).randbytes(350_000)), set()
    for place in (0, 99_999, 100_000, 349_999):
        content[place] ^= 1
        seen.add(digest := Digests(Path(), Path("results")).of(project.write("file", bytes(content))))
    digests = Digests(Path(), Path("results"))
    assert len(seen) == 4 and digests.upgraded({"file": checksum("file")}) == {"file": digest}
    assert digests.upgraded({"file": "0" * 32}) == {"file": "0" * 32}


def test_a_large_parquet_file_is_shared_among_jobs_by_row_groups(project, monkeypatch):
    shrink(monkeypatch)
    parquet.write_table(pa.table({"text": (texts := sentences(2000))}), "train.parquet", row_group_size=150)
    project.build("train.parquet")
    counts = [json.loads(path.read_text())["info"]["examples"] for path in Path().glob("*/*/tokens/*/receipt.json")]
    assert sum(map(bool, counts)) > 3 and project.texts() == texts
    assert project.loader().origins([0, 1999]) == [("train.parquet", 1), ("train.parquet", 2000)]
    parquet.write_table(pa.table({"text": [*texts, None]}), "train.parquet", row_group_size=150)
    with pytest.raises(PrepadError, match=r"train.parquet, line 2001:"):
        project.build()


@pytest.mark.parametrize(("name", "threads"), [("train.csv", [6]), ("train.txt.gz", [6]), ("train.txt", [4] * 4)])
def test_a_file_that_cannot_be_cut_gets_the_threads_that_several_jobs_would_share(project, name, threads):
    os.truncate(project.write(name, ""), 600 << 20)
    project.configure(name)
    (build := Build(load_config("config.yaml"))).plan(["data"])
    stage = stages_of(build.workspaces["data"])["tokens"]
    assert [stage.threads(task, cores=8) for task in stage.graph.find_all("tokens")] == threads


@pytest.mark.parametrize("name", ["rows.parquet", "rows.json"])
def test_blocks_are_sized_as_their_rows_expand(project, name):
    text, count = "word " * 6000, 4000
    parquet.write_table(pa.table({"text": [text] * count}), "rows.parquet")
    project.write("rows.json", json.dumps({"data": [{"text": text, "rows": [{}] * 100}] * (count // 100)}))
    source = Files(name, Read(records="data.rows" if name == "rows.json" else None))
    before, sizes = pa.total_allocated_bytes(), []
    for block in source.read(source.pieces()[0], Wanted(("text",))):
        sizes.append(len(block.parse()))
        assert pa.total_allocated_bytes() - before < 30e6
    assert sum(sizes) == count and max(sizes) * len(text) < 5e6


@pytest.mark.parametrize("shard_format", ["arrow", "pt"])
def test_many_multilabel_classes_are_stored_as_lists(project, shard_format):
    rng = random.Random(0)
    labels = [[n, *rng.sample(range(2000), n % 3)] for n in range(2000)] + [[]]
    rows = [{"text": "a", "tags": own} for own in labels]
    splits = {
        "train": project.write("train.jsonl", rows),
        "test": project.write("test.jsonl", [rows[5], {"text": "a", "tags": None}]),
    }
    fields = {"text": {"type": "text"}, "tags": {"type": "multilabel", "optional": True}}
    project.build(
        fields=fields, splits=splits, shards={"format": shard_format}, batching={"batch_size": 64, "max_shapes": 1}
    )
    split = project.manifest["splits"]["train"]
    assert sum(shard["bytes"] for shard in split["shards"]) < 60_000
    expected = torch.zeros(len(labels), 2000)
    for row, own in enumerate(labels):
        expected[row, own] = 1
    assert project.column("tags") == expected.tolist() and project.cli("verify", "data", "--json")["ok"]
    known, missing = torch.tensor(project.column("tags", "test"))
    assert known.equal(expected[5]) and missing.isnan().all()
    assert project.loader().encode([rows[5]]).tags.equal(expected[5:6])
    assert str(labels[5][1]) in project.cli("show", "data", "--row", "5") and project.cli("report", "data")


@pytest.mark.skipif(not os.environ.get("PREPAD_SLURM_TESTS"), reason="PREPAD_SLURM_TESTS is not set")
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_slurm_build_survives_a_queue_a_kill_and_a_requeue_and_has_the_bytes_of_a_local_one(project, jobs):
    project.build(project.write("train.txt", text := "\n".join(sentences(170_000)) + "\n"))
    project.tokenizer().save("tokenizer.json")
    shutil.rmtree("results")
    paths = [project.write(f"raw/{number}.txt", f"w{number}\n{text}") for number in range(40)]
    field = {"type": "text", "tokenizer": pretrained("tokenizer.json")}
    assert project.build(paths, {"text": field}, batching={"max_frames": 16384}).count("tokens") == 40
    expected = project.stored_bytes()
    shutil.rmtree("results")
    command = [REPOSITORY / "tests" / "with_slurm.sh", sys.executable, "--jobs", str(jobs)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("has been submitted with SLURM jobid") > 45 and "Trying to restart job" in done.stderr
    assert "killed" in done.stdout and "requeued" in done.stdout
    assert project.stored_bytes() == expected
