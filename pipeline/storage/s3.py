"""The S3 requests that s3fs does not make as a store of millions of objects needs them."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pipeline.storage import descriptors
from pipeline.storage.failures import CONNECT_SECONDS, STALL_SECONDS, is_silence

Call = Callable[..., Any]
"""Makes a request with retries. It takes the action and the URL for messages, and botocore's method and arguments."""

LARGEST_COPY = 5 * 10**9
"""The most bytes that one request copies."""
MOST_DELETED = 1000
"""The most objects that one request deletes."""
_SLOWEST_UPLOAD = 100_000  # bytes a second
_SLOWEST_COPY = 5_000_000
_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn")


def connect(options: Mapping[str, Any], *, for_copies: bool = False) -> Any:
    """A server may be silent while it copies, so a connection `for_copies` leaves the time limit to each request."""
    import s3fs

    # Each dataset has a pool, whose idle connections stay open for a while. Several must fit the process's limit.
    connections = min(max(descriptors.budget() // 8, 1), 64)
    config = {"max_pool_connections": connections, "retries": {"total_max_attempts": 1}, "signature_version": "s3v4"}
    if _is_other_server(options) and "AWS_REQUEST_CHECKSUM_CALCULATION" not in os.environ:
        # Over HTTPS botocore would send a checksum after the body, which several servers take for a wrong signature.
        config["request_checksum_calculation"] = "when_required"
    config |= options.get("config_kwargs", {})
    if for_copies:
        config["read_timeout"] = _silence_allowed(options) + LARGEST_COPY / _SLOWEST_COPY
    # With more concurrency s3fs sends HEAD before every read: twice the requests, and a reply without an error code.
    settings = {"max_concurrency": 1, **options, "config_kwargs": config}
    system = s3fs.S3FileSystem(**{**settings, "use_listings_cache": False, "skip_instance_cache": True})
    system.retries = 1  # `attempt` owns the retry budget; nested retries multiply
    system.connect_timeout, system.read_timeout = CONNECT_SECONDS, STALL_SECONDS
    system.close_session = _close
    return system


def _is_other_server(options: Mapping[str, Any]) -> bool:
    """Whether an endpoint is given that is not AWS's."""
    given = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get("endpoint_url")
    endpoint = given or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return bool(endpoint) and not str(endpoint).rstrip("/").endswith(_AWS_DOMAINS)


def _silence_allowed(options: Mapping[str, Any]) -> float:
    return float(options.get("config_kwargs", {}).get("read_timeout") or STALL_SECONDS)


def is_express(url: str) -> bool:
    """Whether it lies in a bucket of S3 Express, which lists only by prefixes that end in a slash."""
    return _split(url)[0].endswith("--x-s3")


def signer(options: Mapping[str, Any], region: str | None) -> Any:
    """A file system whose presigned URLs work. Unlike its own requests, they follow no redirect to another region."""
    client, config = dict(options.get("client_kwargs") or {}), dict(options.get("config_kwargs", {}))
    if region:
        client["region_name"] = region
    system = connect({**options, "client_kwargs": client})
    if system.s3.meta.endpoint_url.endswith(_AWS_DOMAINS):
        # Otherwise they name the global host, which refuses the buckets of newer regions.
        config["s3"] = {"addressing_style": "virtual", **config.get("s3", {})}
        system = connect({**options, "client_kwargs": client, "config_kwargs": config})
    return system


def _close(loop: Any, client: Any) -> None:
    """s3fs closes a collected client on whichever loop is running, and prints a traceback if that is zarr's."""
    import s3fs

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        s3fs.S3FileSystem.close_session(loop, client)
    else:
        asyncio.run_coroutine_threadsafe(client.__aexit__(None, None, None), loop)


def put(system: Any, options: Mapping[str, Any], url: str, data: bytes, mode: str) -> None:
    """One try at an upload. No time-out runs while a body is sent, so a long one asks whether the server lives."""
    bucket, key = _split(url)
    silence = _silence_allowed(options)
    request = system._pipe_file(f"{bucket}/{key}", data, mode=mode)
    upload = asyncio.run_coroutine_threadsafe(
        asyncio.wait_for(request, silence + len(data) / _SLOWEST_UPLOAD), system.loop
    )
    try:
        while not concurrent.futures.wait([upload], silence).done:
            try:
                system.call_s3("head_object", Bucket=bucket, Key=key)
            except Exception as error:  # any answer will do, even a refusal
                if is_silence(error) and not upload.done():
                    raise
        upload.result()
    finally:
        upload.cancel()


def pages(call: Call, folder: str, delimiter: str = "", start: str = "") -> Iterator[Mapping[str, Any]]:
    """A folder's listing, of the names that begin with `start`. Each page is retried by itself."""
    bucket, key = _split(folder)
    query = {"Bucket": bucket, "Prefix": (key and f"{key.rstrip('/')}/") + start, "Delimiter": delimiter}
    while True:
        yield (page := call("list", folder, "list_objects_v2", **query))
        if not page.get("IsTruncated"):
            return
        query["ContinuationToken"] = page["NextContinuationToken"]


def listed_etag(call: Call, url: str) -> str | None:
    bucket, key = _split(url)
    page = call("list", url, "list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
    return next((str(item["ETag"]).strip('"') for item in page.get("Contents", ()) if item["Key"] == key), None)


def copy(call: Call, options: Mapping[str, Any], source: str, url: str, size: int) -> str | None:
    """The copy's ETag; None if `url` exists already. It takes two requests, where s3fs would take four."""
    place = dict(zip(("Bucket", "Key"), _split(url), strict=True))
    try:
        call("read", url, "head_object", **place)
    except FileNotFoundError:
        origin = dict(zip(("Bucket", "Key"), _split(source), strict=True))
        timeout = _silence_allowed(options) + size / _SLOWEST_COPY
        reply = call("write", url, "copy_object", CopySource=origin, **place, timeout=timeout)
        return str(reply["CopyObjectResult"]["ETag"]).strip('"')
    return None


def delete(call: Call, urls: Sequence[str]) -> list[str]:
    """Delete objects of one bucket in one request. Returns those that the server has left."""
    keys = {_split(url)[1]: url for url in urls}
    doomed = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
    reply = call("delete", urls[0], "delete_objects", Bucket=_split(urls[0])[0], Delete=doomed)
    return [keys[error["Key"]] for error in reply.get("Errors", ())]


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key
