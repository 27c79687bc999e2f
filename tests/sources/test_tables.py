"""Hugging Face datasets on disk and on a hub, and tables in memory."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from pipeline import PrepadError, build
from tests.project import sentences

TEXTS, NAMES = sentences(40), ["pos", "neg", "mixed"]
RECORDS = [{"text": text, "label": row % 2} for row, text in enumerate(TEXTS)]
FIELDS = {"text": {"type": "text"}, "label": {"type": "label"}}


def dataset(records=RECORDS):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=NAMES)})
    return datasets.Dataset.from_list(records, features)


def from_memory(project, table, fields=FIELDS):
    """Returns whether anything was tokenized."""
    for log in project.root.glob("results/.prepad/logs/*"):
        log.unlink()
    build(
        {"datasets": {"data": {"splits": {"train": table}, "fields": fields, "batching": {"batch_size": 8}}}},
        quiet=True,
    )
    return any(project.root.glob("results/.prepad/logs/tokens-*"))


def test_a_saved_dataset_gives_its_rows_and_its_class_names(project):
    unlabelled = dataset([{"text": "w1", "label": -1}])
    datasets.DatasetDict(train=dataset(), test=unlabelled).save_to_disk("saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk("saved")["train"].map(lambda row: {"text": "cached beside it"})
    project.build(fields=FIELDS, splits={"train": "saved/train", "test": "saved/test"})
    assert (
        project.texts() == TEXTS
        and project.column("label") == [0, 1] * 20
        and project.column("label", "test") == [-100]
    )
    assert project.manifest["fields"]["label"]["classes"] == NAMES
    assert project.loader().encode([{"text": "a", "label": label} for label in (1, "mixed")]).label.tolist() == [1, 2]
    with pytest.raises(PrepadError, match="saved holds the splits test, train"):
        project.build("saved", FIELDS)
    path = next(project.root.glob("saved/test/data*.arrow"))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(PrepadError, match="not a whole Arrow file"):
        project.build("saved/test", FIELDS)


def test_each_kind_of_table_gives_the_same_rows_and_is_keyed_by_its_content(project):
    feather.write_feather(table := pa.Table.from_pylist(RECORDS), "a.feather")
    mixed = pd.DataFrame(RECORDS).assign(junk=[1, "a"] * 20)
    for each in ("a.feather", RECORDS, table, pd.DataFrame(RECORDS), mixed, dataset()):
        from_memory(project, each)
        assert project.texts() == TEXTS and project.column("label") == [0, 1] * 20
    assert not from_memory(project, pa.concat_tables([table[:7], table[7:]])) and not from_memory(
        project, list(RECORDS)
    )
    assert from_memory(project, RECORDS[1:]) and project.cli("verify", "data", "--json")["ok"]
    project.cli("prune")
    assert len(list(project.root.glob("results/.prepad/tables/*"))) == 1
    with pytest.raises(PrepadError, match="line 2: column 'text' has no value"):
        from_memory(project, pd.DataFrame({"text": ["a", None], "label": [0, 1]}))


def test_a_dataset_gives_the_rows_that_it_shows(project):
    def shout(rows):
        return {"text": [text.upper() for text in rows["text"]], "label": rows["label"]}

    for view in (dataset().shuffle(0).filter(lambda row: row["label"]), dataset().with_transform(shout)):
        from_memory(project, view)
        assert project.texts() == [row["text"] for row in view]


def test_unusual_arrow_types_are_read(project):
    times = pa.array(range(1, 41), pa.timestamp("ns"))
    parquet.write_table(pa.table({"text": pa.array(TEXTS, pa.string_view()), "at": times}), "a.parquet")
    project.write("hook.py", "def same(records):\n    return records")
    for settings in ({"holdout": {"valid": 0.3}}, {"transform": "hook.py:same"}):
        project.build("a.parquet", **settings)
        assert sum(split["rows_kept"] for split in project.manifest["splits"].values()) == 40


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as listing and downloading take. `server.commits` has the files of each, the newest last."""

    def log_message(self, *_):
        pass

    def entries(self, files):
        folders = [
            {"type": "directory", "path": f, "oid": "0"} for f in {os.path.dirname(path) for path in files} - {""}
        ]
        digests = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        return folders + [{"type": "file", "path": p, "size": len(files[p]), "oid": digests[p]} for p in files]

    def do_GET(self):
        url, commits = urlparse(self.path), self.server.commits
        parts = re.fullmatch(r"(?:/api)?/datasets/owner/name(?:/([\w-]+)/(\w+)/?(.*))?", unquote(url.path))
        kind, revision, path = parts.groups() if parts else ("", "", "")
        commit = revision if revision in commits else list(commits)[-1]
        entries, body = self.entries(commits[commit]), None
        if kind in (None, "revision"):
            body = {"id": "owner/name", "sha": commit}
        elif kind == "tree":
            inside = [each for each in entries if each["path"].startswith(f"{path}/" if path else "")]
            is_deep = "recursive=true" in url.query.lower()
            body = [each for each in inside if is_deep or os.path.dirname(each["path"]) == path] or None
        elif kind == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            body = [each for each in entries if re.search(rf'[="]{re.escape(each["path"])}(&|"|$)', asked)]
        content = (
            commits[commit].get(path) if kind == "resolve" else None if body is None else json.dumps(body).encode()
        )
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content or b"")

    do_POST = do_HEAD = do_GET


def test_a_repository_is_pinned_to_a_commit_and_builds_again_offline(project):
    def files(records):
        dataset(records).to_parquet("a.parquet")
        return {"README.md": b"notes", "data/train-00000.parquet": (project.root / "a.parquet").read_bytes()}

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits = {"1" * 40: files(RECORDS)}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": "home", "NO_PROXY": "127.0.0.1"}
    options = {"env": os.environ | own}
    project.prepad("init", "hf://datasets/owner/name", "--name", "data", **options)
    assert "train: hf://datasets/owner/name@111" in (project.root / "config.yaml").read_text().replace("'", "")
    project.configure("hf://datasets/owner/name/data/train-*", FIELDS).prepad("build", **options)
    assert project.texts() == TEXTS and project.manifest["fields"]["label"]["classes"] == NAMES
    server.commits["2" * 40] = files(RECORDS[:9])
    project.prepad("build", **options)
    assert project.texts() == TEXTS[:9]
    server.shutdown()
    server.server_close()
    project.configure("hf://datasets/owner/name/data/train-*", FIELDS | {"text": {"type": "text", "eos": True}})
    project.prepad("build", **options)
    assert [ids[-1] for ids in project.column("text_ids")] == [3] * 9
