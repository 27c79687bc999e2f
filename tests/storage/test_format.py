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
