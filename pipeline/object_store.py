"""S3, through boto3, which takes its endpoint and credentials from the usual AWS settings."""

import re
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pipeline.errors import DatasetError, PrepadError, import_extra

T = TypeVar("T")
ATTEMPTS = 4


def is_remote(path: object) -> bool:
    return str(path).startswith("s3://")


def _bucket_and_key(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _glob_pattern(glob: str) -> re.Pattern[str]:
    """As on disk: `*` stays within a folder, `**/` does not, and a folder stands for all that is in it."""
    wildcards = {"**/": "(.*/)?", "*": "[^/]*", "?": "[^/]"}
    pieces = re.split(r"(\*\*/|\*|\?)", glob.rstrip("/"))
    return re.compile("".join(wildcards.get(piece, re.escape(piece)) for piece in pieces) + "(/.*[^/])?")


class ObjectStore:
    def __init__(self) -> None:
        self._listed: dict[str, tuple[int, str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectStore, ()

    @cached_property
    def _client(self) -> Any:
        return import_extra("boto3", "s3").session.Session().client("s3")

    def _persist(self, url: str, action: Callable[[], T]) -> T:
        """boto3 retries a request, but not a body that breaks off or arrives damaged."""
        attempt = 0
        while True:
            try:
                return action()
            except Exception as error:  # boto3, botocore and urllib3 share no base class.
                if isinstance(error, PrepadError) and not isinstance(error, DatasetError):
                    raise
                attempt += 1
                response = getattr(error, "response", None)
                status = (
                    response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
                )
                if attempt == ATTEMPTS or status in (400, 403, 404) or "Credentials" in type(error).__name__:
                    advice = "Check the address, your AWS credentials and the network, or upload the object again."
                    raise DatasetError(f"{url}: {error}\n{advice}") from None
                time.sleep(0.1 * 2**attempt)

    def list(self, pattern: str) -> list[str]:
        where = _bucket_and_key(re.split(r"[*?]", pattern)[0])

        def objects() -> Any:
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=where["Bucket"], Prefix=where["Key"])
            return [entry for page in pages for entry in page.get("Contents", [])]

        found = {f"s3://{where['Bucket']}/{o['Key']}": (o["Size"], o["ETag"]) for o in self._persist(pattern, objects)}
        self._listed |= found
        return list(filter(_glob_pattern(pattern).fullmatch, found))

    def _entry(self, url: str) -> tuple[int, str]:
        if url not in self._listed:
            head = self._persist(url, lambda: self._client.head_object(**_bucket_and_key(url)))
            self._listed[url] = head["ContentLength"], head["ETag"]
        return self._listed[url]

    def size(self, url: str) -> int:
        return self._entry(url)[0]

    def digest(self, url: str) -> str:
        """The ETag changes with the object's bytes, and costs no download."""
        return self._entry(url)[1].strip('"') + f"-{self.size(url)}"

    def download(self, url: str, path: Path, check: Callable[[], None] = lambda: None) -> None:
        """`check` raises if what arrived is not right, and the download is then tried again."""

        def fetch() -> None:
            with open(path, "wb") as file:
                file.writelines(self._client.get_object(**_bucket_and_key(url))["Body"].iter_chunks(1 << 20))
            check()

        self._persist(url, fetch)

    def upload(self, path: Path, url: str) -> None:
        self._persist(url, lambda: self._client.upload_file(str(path), **_bucket_and_key(url)))
