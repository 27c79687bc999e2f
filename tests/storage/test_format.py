"""The stored format. tests/stored/ holds datasets that every later release must open: never rebuild them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import xxhash

from pipeline import PrepadError, ShardLoader
from tests.project import as_lists, sentences

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("name", ["arrow", "pt", "lazy"])
def test_format_version_1_opens_whole(project, name):
    path = shutil.copytree(STORED / "v1" / name, name)
    common = {"label": [1, 0], "row": [1, 0], "text_lengths": [3, 2]}
    assert as_lists(ShardLoader(path, shuffle=False)) == [
        common | {"text_ids": [[5, 4, 4], [4, 5, 0]], "text_mask": [[True] * 3, [True, True, False]]},
        {"label": [0], "row": [2], "text_lengths": [1], "text_ids": [[6]], "text_mask": [[True]]},
    ]
    assert project.cli("verify", path, "--json")["ok"] and "b a a" in project.cli("show", path)
    assert project.cli("rejects", path) == "train.csv:4: text has no tokens (train)\n"


VERSION_2 = {
    "span": {
        "text_ids": [[2, 4, 3, 5, 6, 7, 3]],
        "answer_start": [4],
        "answer_end": [5],
        "answer_passage_start": [3],
        "answer": ["b c d"],
    },
    "choices": {"text_ids": [[[2, 4, 3, 5, 3, 0], [2, 4, 3, 6, 7, 3]]], "text_lengths": [[5, 6]], "text_counts": [2]},
    "pairs": {
        "chosen_ids": [[8, 4, 3, 9, 5, 3]],
        "chosen_labels": [[-100] * 4 + [5, 3]],
        "rejected_labels": [[-100] * 4 + [6, 7, 3]],
    },
    "sound": {"audio_features": [[[0], [0.25], [-0.5], [0.5]] * 100]},
    "pools": {
        "ids_ids": [[1], [3, 3, 3], [2, 2, 0]],
        "id": ["é0", "é2", "é1"],
        "tags": np.eye(256)[[0, 200, 100]].tolist(),
    },
    "packed": {"ids_ids": [[1, 0, 0, 0], [2, 2, 0, 0], [3, 3, 3, 0]], "row": [[0], [1], [2]]},
}


@pytest.mark.parametrize("name", VERSION_2)
def test_format_version_2_opens_whole(project, name):
    loader = ShardLoader(path := shutil.copytree(STORED / "v2" / name, name), shuffle=False)
    for key, expected in VERSION_2[name].items():
        assert [row for batch in loader for row in np.asarray(batch[key]).tolist()] == expected
    assert project.cli("verify", path, "--json")["ok"] and project.cli("show", path)
    if name in ("pools", "packed"):
        assert loader.origins([0, 2]) == [("rows.jsonl", 1), ("rows.jsonl", 3)]
        assert project.cli("rejects", path).startswith("rows.jsonl:4:")


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_lazy_project_of_release_0_2_opens_and_its_cached_ids_are_not_trusted(project, rebuilt):
    shutil.copytree(STORED / "v1" / "project", ".", dirs_exist_ok=True)
    for path in Path("built").rglob("*_ids.values"):
        path.write_bytes(bytes(path.stat().st_size))
    if rebuilt:
        project.build()
    project.dataset = Path("built/data")
    assert project.column("text_ids") == [[4, 5], [5, 4, 4], [6]] and project.column("label") == [0, 1, 0]
    assert project.column("again_ids") == [[4, 3], [3, 4, 4], [2]]
    assert "Freed" in project.cli("prune", "built") and project.cli("verify", "built/data", "--json")["ok"]


@pytest.mark.parametrize("shard_format", ["arrow", "pt"])
def test_a_reader_written_from_the_docs_gets_the_loader_s_batches(project, shard_format):
    project.build(project.write("train.txt", sentences(300)), shards={"format": shard_format, "size_mb": 0.002})
    batches = []
    for entry in project.manifest["splits"]["train"]["shards"]:
        path = project.dataset / entry["path"]
        assert xxhash.xxh3_128_hexdigest(path.read_bytes()) == entry["checksum"]
        keys = ("text_ids", "text_mask", "text_lengths", "row")
        if shard_format == "arrow":
            table = pa.ipc.open_file(path).read_all()
            table.validate(full=True)
            batches += [{key: np.reshape(row[key], row[f"{key}.shape"]) for key in keys} for row in table.to_pylist()]
        else:
            flat = torch.load(path, weights_only=True)
            for number in range(len(flat["row.shape"])):
                spans = {key: slice(*flat[f"{key}.offsets"][number : number + 2]) for key in keys}
                batches.append({key: flat[key][spans[key]].view(*flat[f"{key}.shape"][number]) for key in keys})
    assert as_lists(batches) == as_lists(project.loader(shuffle=False))
    shape_info = np.load(project.dataset / project.manifest["splits"]["train"]["tables"]["shape_info"]["path"])
    assert shape_info.tolist() == [[len(text.split())] for text in sentences(300)]


def test_a_truncated_shard_and_a_newer_format_are_refused(project):
    project.build(project.write("train.txt", sentences(30)))
    os.truncate(next(project.dataset.glob("shards/*/*.arrow")), 100)
    with pytest.raises(PrepadError, match=r"train-00000\.arrow is truncated"):
        project.loader()
    project.write("results/data/manifest.json", json.dumps({"format_version": 3}))
    with pytest.raises(PrepadError, match=r"format version 3.*\nUpgrade prepad"):
        project.loader()
