"""The S3 requests that s3fs does not make as a store of millions of objects needs them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from pipeline.storage.failures import CONNECT_SECONDS, STALL_SECONDS, attempt

LARGEST_COPY = 5 * 10**9
"""The most bytes that one request copies."""
MOST_DELETED = 1000
"""The most objects that one request deletes."""


def connect(options: Mapping[str, Any]) -> Any:
    import s3fs

    config = {"max_pool_connections": 64, "retries": {"total_max_attempts": 1}, "signature_version": "s3v4"}
    # With more concurrency s3fs sends HEAD before every read: twice the requests, and a reply without an error code.
    settings = {"max_concurrency": 1, **options, "config_kwargs": {**config, **options.get("config_kwargs", {})}}
    system = s3fs.S3FileSystem(**{**settings, "use_listings_cache": False, "skip_instance_cache": True})
    system.retries = 1  # `attempt` owns the retry budget; nested retries multiply
    system.connect_timeout, system.read_timeout = CONNECT_SECONDS, STALL_SECONDS
    system.close_session = _close
    return system


def signer(options: Mapping[str, Any], region: str | None) -> Any:
    """A file system whose presigned URLs work. Unlike its own requests, they follow no redirect to another region."""
    client, config = dict(options.get("client_kwargs") or {}), dict(options.get("config_kwargs", {}))
    if region:
        client["region_name"] = region
    system = connect({**options, "client_kwargs": client})
    if system.s3.meta.endpoint_url.endswith((".amazonaws.com", ".amazonaws.com.cn")):
        # Otherwise they name the global host, which refuses the buckets of newer regions.
        config["s3"] = {"addressing_style": "virtual", **config.get("s3", {})}
        system = connect({**options, "client_kwargs": client, "config_kwargs": config})
    return system


def _close(loop: Any, client: Any) -> None:
    """s3fs closes a collected client on whichever loop is running, and prints a traceback if that is zarr's."""
    import asyncio

    import s3fs

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        s3fs.S3FileSystem.close_session(loop, client)
    else:
        asyncio.run_coroutine_threadsafe(client.__aexit__(None, None, None), loop)


def pages(system: Any, folder: str, delimiter: str = "") -> Iterator[Mapping[str, Any]]:
    """A folder's listing. Each page is retried by itself: of thousands, some will fail."""
    bucket, key = _split(folder)
    query = {"Bucket": bucket, "Prefix": key and f"{key.rstrip('/')}/", "Delimiter": delimiter}
    while True:
        yield (page := attempt("list", folder, partial(system.call_s3, "list_objects_v2", **query)))
        if not page.get("IsTruncated"):
            return
        query["ContinuationToken"] = page["NextContinuationToken"]


def listed_etag(system: Any, url: str) -> str | None:
    bucket, key = _split(url)
    page = attempt("list", url, partial(system.call_s3, "list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1))
    return next((str(item["ETag"]).strip('"') for item in page.get("Contents", ()) if item["Key"] == key), None)


def copy(system: Any, source: str, url: str) -> str | None:
    """The copy's ETag; None if `url` exists already. It takes two requests, where s3fs would take four."""
    place = dict(zip(("Bucket", "Key"), _split(url), strict=True))
    try:
        attempt("read", url, partial(system.call_s3, "head_object", **place))
    except FileNotFoundError:
        origin = dict(zip(("Bucket", "Key"), _split(source), strict=True))
        reply = attempt("write", url, partial(system.call_s3, "copy_object", CopySource=origin, **place))
        return str(reply["CopyObjectResult"]["ETag"]).strip('"')
    return None


def delete(system: Any, urls: Sequence[str]) -> list[str]:
    """Delete objects of one bucket in one request. Returns those that the server has left."""
    keys = {_split(url)[1]: url for url in urls}
    doomed = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
    request = partial(system.call_s3, "delete_objects", Bucket=_split(urls[0])[0], Delete=doomed)
    return [keys[error["Key"]] for error in attempt("delete", urls[0], request).get("Errors", ())]


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key
