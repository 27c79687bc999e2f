"""Publish a built dataset to an object store."""

import tempfile
from functools import partial
from pathlib import Path

from pipeline.config import LazyStrategy
from pipeline.errors import ConfigError
from pipeline.object_store import ObjectStore, is_on_the_hub, is_remote
from pipeline.storage.manifest import MANIFEST, is_foreign, read_manifest
from pipeline.threads import in_order

_CONNECTIONS = 4


def upload(home: Path, url: str) -> int:
    """The manifest goes last, so a reader sees the old dataset or the new. Returns how many files were sent."""
    manifest, store, url = read_manifest(home), ObjectStore(), url.rstrip("/")
    if not is_remote(url) or is_on_the_hub(url):
        raise ConfigError(f"{url} is no bucket's address.\nWrite it as s3://bucket/prefix or gs://bucket/prefix.")
    if manifest.lazy != LazyStrategy.NONE:
        raise ConfigError(f"{home} has lazy: {manifest.lazy}, and so no shards to send.\nBuild it with lazy: none.")
    # A path holds a content key, so an object of the right size is the right object.
    present = {found: store.size(found) for found in store.list(url)}
    if f"{url}/{MANIFEST}" in present:
        with tempfile.NamedTemporaryFile() as earlier:
            store.download(f"{url}/{MANIFEST}", Path(earlier.name))
            if is_foreign(earlier.read()):
                raise ConfigError(f"{url}/{MANIFEST} is not a file that prepad wrote.\nUpload to another address.")
    missing = [file for file in manifest.files() if present.get(f"{url}/{file.path}") != file.bytes]
    list(in_order((partial(store.upload, home / file.path, f"{url}/{file.path}") for file in missing), _CONNECTIONS))
    store.upload(home / MANIFEST, f"{url}/{MANIFEST}")
    return len(missing) + 1
