"""What a failed storage request means: absent, worth another try, or a fault to report."""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from pipeline.errors import PipelineError, StorageError
from pipeline.storage import urls

T = TypeVar("T")

RETRY_SECONDS = 10.0
"""No new try of a request starts later than this after its first, which counts for `STALL_SECONDS` at most.

The libraries' own retries are off.
"""
CONNECT_SECONDS = 5.0
STALL_SECONDS = 8.0
"""How long a server may stay silent. With `RETRY_SECONDS`, it bounds the time until any failure is reported."""

_BUSY_CODES = {"SlowDown", "RequestTimeout", "InternalError", "ServiceUnavailable", "OperationAborted"}
_BUSY_STATUS = {408, 429, 500, 502, 503, 504}
_CREDENTIAL_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_DENIED_CODES = {"AccessDenied", "403"}
# Matched by name, so that neither botocore nor aiohttp is imported for a local run.
_UNREACHABLE = {"EndpointConnectionError", "ConnectTimeoutError", "ClientConnectorError"}
_INTERRUPTED = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteRead",
    "IncompleteReadError",
    "ResponseParserError",
    "TimeoutError",
}


def attempt(action: str, url: str, request: Callable[[], T]) -> T:
    """Run a request, retrying what may pass.

    Raises `FileNotFoundError` only when the object is definitely absent, `FileExistsError` when an
    exclusive create lost, and `StorageError` for everything else.
    """
    started = time.monotonic()
    deadline = None
    pause = 0.05
    while True:
        try:
            return request()
        except PipelineError:
            raise
        except Exception as error:
            if deadline is None:  # a long transfer that breaks near its end must not have used up its retries
                deadline = max(started, time.monotonic() - STALL_SECONDS) + RETRY_SECONDS
            if not _may_pass(error) or time.monotonic() + pause > deadline:
                explained = explain(action, url, error)
                if explained is error:
                    raise
                raise explained from error
        time.sleep(pause * random.uniform(0.5, 1.0))
        pause = min(2 * pause, 3.0)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__


def _kinds(error: Exception) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _reply(error: Exception) -> tuple[str, int]:
    """The server's error code and HTTP status, where it answered."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return str(response.get("Error", {}).get("Code", "")), int(status)
        if isinstance(status := getattr(cause, "status", None), int):
            return "", status
    return "", 0


def _may_pass(error: Exception) -> bool:
    code, status = _reply(error)
    if code in _BUSY_CODES or code == "ConditionalRequestConflict" or status in _BUSY_STATUS:
        return True
    return bool(_kinds(error) & (_INTERRUPTED | _UNREACHABLE))


def explain(action: str, url: str, error: Exception) -> Exception:
    """The error to raise for a request that has failed for good."""
    code, status = _reply(error)
    kinds = _kinds(error)

    def fault(cause: str, hint: str | None = None) -> StorageError:
        return StorageError(f"cannot {action} {urls.redact(url)}: {cause}", hint=hint)

    if code == "NoSuchBucket":
        return fault("the bucket does not exist", "check its name and the endpoint_url under `storage`")
    if "NoCredentialsError" in kinds:
        return fault(
            "no credentials were found",
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE; "
            "for a public bucket, set `anon: true` under `storage`",
        )
    if code in _CREDENTIAL_CODES:
        return fault(
            f"access was denied, because the credentials are wrong or have expired ({code})",
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, the profile, or `key` and `secret` under `storage`",
        )
    if code in _DENIED_CODES or status in (401, 403):
        return fault(f"access was denied ({code or status})", "check the credentials, and what they are allowed to do")
    if kinds & _UNREACHABLE:
        return fault("the endpoint does not answer", "check the endpoint_url under `storage`, and the network")
    if kinds & {"TimeoutError", "ReadTimeoutError"}:
        return fault("the endpoint has stopped answering", "check the network, and run again: finished work is kept")
    if _may_pass(error):
        cause = code or type(error).__name__
        return fault(f"still failing after {RETRY_SECONDS:.0f} s ({cause})", "run again: finished work is kept")
    if status == 412 or isinstance(error, FileExistsError):
        return FileExistsError(url)
    if isinstance(error, FileNotFoundError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return fault("the disk is full", "free some space and run again: finished work is kept")
    detail = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return fault(detail.replace(url, urls.redact(url)))
