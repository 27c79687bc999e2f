"""Publish a built dataset to S3."""

from functools import partial
from pathlib import Path

from pipeline.build.threads import in_order
from pipeline.config import LazyStrategy
from pipeline.errors import ConfigError
from pipeline.object_store import ObjectStore, is_remote
from pipeline.shards.manifest import MANIFEST, read_manifest

_CONNECTIONS = 4


def upload(home: Path, url: str) -> int:
    """The manifest goes last, so a reader sees the old dataset or the new. Returns how many files were sent."""
    manifest, store, url = read_manifest(home), ObjectStore(), url.rstrip("/")
    if not is_remote(url):
        raise ConfigError(f"{url} is no S3 address.\nWrite it as s3://bucket/prefix.")
    if manifest.lazy != LazyStrategy.NONE:
        raise ConfigError(f"{home} has lazy: {manifest.lazy}, and so no shards to send.\nBuild it with lazy: none.")
    # A path holds a content key, so an object of the right size is the right object.
    present = {found: store.size(found) for found in store.list(url + "/")}
    missing = [file for file in manifest.files() if present.get(f"{url}/{file.path}") != file.bytes]
    list(in_order((partial(store.upload, home / file.path, f"{url}/{file.path}") for file in missing), _CONNECTIONS))
    store.upload(home / MANIFEST, f"{url}/{MANIFEST}")
    return len(missing) + 1
