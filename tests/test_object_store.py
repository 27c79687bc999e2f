"""S3, against a moto server on loopback."""

import threading
from collections import Counter
from contextlib import suppress

import boto3
import pytest
import yaml
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from pipeline import PrepadError, ShardLoader
from tests.project import as_lists, sentences

URL = "s3://bucket/sets/data"


class Bucket:
    """Moto, with a log of requests, and connections that drop halfway on demand."""

    def __init__(self):
        self.app, self.requests, self.drops = DomainDispatcherApplication(create_backend_app), [], 0
        self.signatures = []

    def __call__(self, environ, start_response):
        self.requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"]))
        self.signatures.append(environ.get("HTTP_AUTHORIZATION", ""))
        body = b"".join(self.app(environ, start_response))
        if self.drops and self.requests[-1][0] == "GET" and environ["PATH_INFO"].endswith(".arrow"):
            self.drops -= 1
            yield body[: len(body) // 2]
            environ["werkzeug.socket"].shutdown(2)
        else:
            yield body

    def shard_downloads(self):
        return Counter(path for method, path in self.requests if method == "GET" and path.endswith(".arrow"))


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    app = Bucket()
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    settings = {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    settings |= {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    for name, value in (settings | {"NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    app.client = boto3.session.Session().client("s3", endpoint_url=endpoint)
    app.client.create_bucket(Bucket="bucket")
    yield app
    for entry in app.client.list_objects_v2(Bucket="bucket").get("Contents", []):
        app.client.delete_object(Bucket="bucket", Key=entry["Key"])
    server.shutdown()


@pytest.fixture
def uploaded(project, bucket):
    project.build(project.write("train.txt", sentences(6000)), shards={"size_mb": 0.01})
    project.cli("upload", "data", URL)
    return project


def test_the_workflow_reads_from_a_bucket_and_publishes_to_it_manifest_last(project, bucket):
    def build_with(first):
        bucket.client.put_object(Bucket="bucket", Key="raw/a.txt", Body=first)
        project.snakemake()
        return [project.tokenizer().decode(ids) for batch in ShardLoader(URL) for ids in batch.text_ids.tolist()]

    bucket.client.put_object(Bucket="bucket", Key="raw/b.txt", Body=b"two\n")
    project.write(
        "config.yaml",
        yaml.safe_dump({"datasets": {"data": project.settings("s3://bucket/raw/*.txt")}, "upload": "s3://bucket/sets"}),
    )
    assert sorted(build_with(b"one\n")) == ["one", "two"]
    assert [path for method, path in bucket.requests if method == "PUT"][-1].endswith("data/manifest.json")
    assert "Nothing to be done" in project.snakemake()
    assert sorted(build_with(b"uno\n")) == ["two", "uno"]


def test_a_remote_dataset_serves_the_local_batches_through_dropped_connections(uploaded, bucket):
    bucket.drops = 2
    assert as_lists(ShardLoader(URL)) == as_lists(uploaded.loader()) and bucket.drops == 0
    bucket.requests.clear()
    list(ShardLoader(URL))
    assert not bucket.shard_downloads()
    assert "Sent 1 files" in uploaded.cli("upload", "data", URL) and "sound" in uploaded.cli("verify", URL)
    path = uploaded.manifest["splits"]["train"]["shards"][0]["path"]
    bucket.client.delete_object(Bucket="bucket", Key=f"sets/data/{path}")
    assert path in uploaded.cli("verify", URL, status=1)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:900] + b"?" + data[901:]])
def test_a_truncated_or_damaged_object_is_refused(uploaded, bucket, damage, monkeypatch):
    monkeypatch.setattr("pipeline.object_store.ATTEMPTS", 2)
    path = uploaded.manifest["splits"]["train"]["shards"][3]["path"]
    bucket.client.put_object(
        Bucket="bucket", Key=f"sets/data/{path}", Body=damage((uploaded.dataset / path).read_bytes())
    )
    with pytest.raises(PrepadError, match=f"{path}: the object is (truncated|damaged)"):
        list(ShardLoader(URL))


def cached_bytes(folder):
    sizes = []
    for path in list(folder.glob("*/[!.]*")):
        with suppress(FileNotFoundError):  # It has just been evicted.
            sizes.append(path.stat().st_size)
    return sum(sizes)


def test_a_small_cache_stays_bounded_and_fetches_each_shard_once_an_epoch(uploaded, bucket):
    shards = uploaded.manifest["splits"]["train"]["shards"]
    limit = sum(shard["bytes"] for shard in shards) * 0.7
    loader, seen = ShardLoader(URL, cache_dir="small", cache_gb=limit / 1e9), []
    for batch in loader:
        seen += batch.row.tolist()
        assert cached_bytes(uploaded.root / "small") <= limit * 1.1
    assert sorted(seen) == list(range(6000)) and list(bucket.shard_downloads().values()) == [1] * len(shards)


def test_build_fetches_a_raw_file_once_keeps_no_copy_and_replaces_no_foreign_manifest(project, bucket):
    bucket.client.put_object(Bucket="bucket", Key="a.txt", Body=b"one two\n")
    bucket.client.put_object(Bucket="bucket", Key="sets/data/manifest.json", Body=b'{"audio": "a.wav"}')
    assert project.build("s3://bucket/a.txt")[0] == "downloads" and project.texts() == ["one two"]
    assert bucket.requests.count(("GET", "/bucket/a.txt")) == 1 and not any(project.root.rglob("object"))
    assert project.build() == [] and "not a file that prepad wrote" in project.cli("upload", "data", URL, status=1)


def test_remote_globs_follow_the_rules_on_disk(project, bucket):
    names = ["raw/1.txt", "raw/2#b.txt", "raw/x.txt", "raw/.ipynb_checkpoints/1.txt", "raw/deep/3.txt", "raw/README"]
    for name in names:
        bucket.client.put_object(Bucket="bucket", Key=name, Body=project.write(name, name).encode())
    for pattern in ("raw", "raw/[0-9]*.txt", "raw/**/*.txt", "raw/*", "raw/2#b.txt", "r?w/[!x].txt"):
        project.build(pattern)
        expected = project.texts()
        project.build(f"s3://bucket/{pattern}")
        assert project.texts() == expected and not any("checkpoints" in text for text in expected), pattern


def test_requests_are_signed_for_the_user_s_region(project, bucket, monkeypatch):
    bucket.client.put_object(Bucket="bucket", Key="a.txt", Body=b"one\n")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-north-1")
    bucket.signatures.clear()
    project.build("s3://bucket/a.txt")
    assert bucket.signatures and all("/eu-north-1/" in each for each in bucket.signatures)
