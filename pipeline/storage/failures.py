"""What a failed storage request means: absent, worth another try, or a fault to report."""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar
from urllib.parse import urlsplit

from pipeline.errors import PipelineError, StorageError
from pipeline.storage import urls
from pipeline.storage.outages import OUTAGE_SECONDS, Server

T = TypeVar("T")

RETRY_SECONDS = 10.0
"""How long a request is tried again where the server is not known to exist. The libraries' own retries are off.

The first try counts for `STALL_SECONDS` at most.
"""
CONNECT_SECONDS = 5.0
STALL_SECONDS = 8.0
"""How long a server may stay silent. With `RETRY_SECONDS`, it bounds the time until a wrong address is reported."""
NEEDS_CONDITIONAL_WRITES = (
    "a cache needs a server that honours `If-None-Match: *` on writes; upgrade it, or keep the cache on a disk; "
    "reach Google Cloud Storage by gs://"
)

BUSY_STATUS = {408, 429, 500, 502, 503, 504}
_BUSY_CODES = {
    "ConditionalRequestConflict",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "ServiceUnavailable",
}
# botocore's list, less the codes of other services. Some of them come with the status 400.
_THROTTLING_CODES = {
    "BandwidthLimitExceeded",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
}
_SHARED_BY_A_GROUP = (
    "if a Unix group shares this cache, the owners of its files run `chgrp -R GROUP . && chmod -R g+rwX . && "
    "find . -type d -exec chmod g+s {} +` in it once, and all work with `umask 002`; or give another --cache"
)
_UNREADABLE = "ask its owner to run `chmod -R g+rX` on it; where a group shares a cache, all work with `umask 002`"
_CREDENTIAL_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_DENIED_CODES = {"AccessDenied", "403"}
# Matched by name, so that neither botocore nor aiohttp is imported for a local run.
_UNREACHABLE = {"EndpointConnectionError", "ConnectTimeoutError", "ClientConnectorError"}
_STALLED = {"TimeoutError", "ReadTimeoutError"}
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


def attempt(action: str, url: str, request: Callable[[], T], server: Server | None = None) -> T:
    """Run a request, retrying what may pass. Given its `server`, wait for the end of an outage.

    Raises `FileNotFoundError` only when the object is definitely absent, `FileExistsError` when an
    exclusive create lost, and `StorageError` for everything else.
    """
    started = time.monotonic()
    failing_since = None
    pause = 0.05
    while True:
        try:
            result = request()
        except PipelineError:
            raise
        except Exception as error:
            if not _may_pass(error):
                explained = explain(action, url, error)
                if server and isinstance(explained, FileNotFoundError | FileExistsError):
                    server.note_answer()
                if explained is error:
                    raise
                raise explained from error
            now = time.monotonic()
            if failing_since is None:  # a long transfer that breaks near its end must not have used up its retries
                failing_since = max(started, now - STALL_SECONDS)
            if server and (server.is_known or _is_throttling(error)):
                failing_since = min(failing_since, server.note_failure(failing_since, now))
                if now + pause > failing_since + server.patience:
                    raise _outlasted(action, url, error) from error
                server.announce(now - failing_since)
            elif now + pause > failing_since + RETRY_SECONDS:
                raise explain(action, url, error) from error
        else:
            if server:
                server.note_answer()
            return result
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
        for name in ("status", "code"):  # aiohttp's, and gcsfs's
            if isinstance(status := getattr(cause, name, None), int):
                return "", status
        if type(cause) is OSError and str(cause).startswith("Forbidden: "):  # gcsfs gives no more of a 403
            return "", 403
    return "", 0


def _endpoint(error: Exception) -> str:
    """The server that botocore tried, which shows when the user's `endpoint_url` was not applied."""
    tried = urlsplit(getattr(error, "kwargs", {}).get("endpoint_url", ""))
    return f"the endpoint {tried.scheme}://{tried.netloc.rpartition('@')[2]}" if tried.netloc else "the endpoint"


def _may_pass(error: Exception) -> bool:
    code, status = _reply(error)
    if code in _BUSY_CODES or code in _THROTTLING_CODES or status in BUSY_STATUS:
        return True
    return bool(_kinds(error) & (_INTERRUPTED | _UNREACHABLE))


def _is_throttling(error: Exception) -> bool:
    code, status = _reply(error)
    return code in _THROTTLING_CODES or status == 429


def is_silence(error: Exception) -> bool:
    """Whether the server gave no sign of life."""
    return bool(_kinds(error) & (_UNREACHABLE | _STALLED))


def _outlasted(action: str, url: str, error: Exception) -> StorageError:
    """The error for a server that is known to exist, and that has not come back in time."""
    code, status = _reply(error)
    cause = (
        "has stopped answering" if is_silence(error) else f"keeps failing ({code or status or type(error).__name__})"
    )
    return StorageError(
        f"cannot {action} {urls.redact(url)}: the server {cause}",
        hint=f"run again once it is back: finished work is kept. {OUTAGE_SECONDS} says how long it is waited for",
    )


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
    if code == "RequestTimeTooSkewed":
        return fault(f"this machine's clock is too far from the server's ({code})", "set the clock, as by NTP")
    if code == "InvalidObjectState":
        hint = "restore it first, as with `aws s3api restore-object`, which may take hours"
        return fault(f"the object is archived, as in Glacier ({code})", hint)
    if code in _DENIED_CODES or status in (401, 403):
        hint = "check the credentials, and what they are allowed to do"
        if urls.is_s3(url) and action in ("read", "list"):
            hint += "; they need s3:GetObject and s3:ListBucket, without which S3 also denies a key that is only absent"
        return fault(f"access was denied ({code or status})", hint)
    if status == 501 and action == "write":
        return fault(f"the server does not implement the request ({code or status})", NEEDS_CONDITIONAL_WRITES)
    if str(error).startswith("Invalid endpoint"):
        return fault("the endpoint is not a URL", "write the endpoint_url as http://HOST:PORT or https://HOST:PORT")
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        variable = "AWS_CA_BUNDLE" if urls.is_s3(url) else "SSL_CERT_FILE"
        hint = f"if your own authority has signed it, set {variable} to that authority's certificate file"
        return fault(f"{_endpoint(error)} has a certificate that cannot be verified", hint)
    if "SSLError" in kinds:
        return fault(f"{_endpoint(error)} makes no secure connection", "if it has no TLS, write http:// for https://")
    if kinds & _UNREACHABLE:
        return fault(f"{_endpoint(error)} does not answer", "check the endpoint_url under `storage`, and the network")
    if kinds & _STALLED:
        return fault("the endpoint has stopped answering", "check the network, and run again: finished work is kept")
    if _may_pass(error):
        cause = code or status or type(error).__name__
        return fault(f"still failing after {RETRY_SECONDS:.0f} s ({cause})", "run again: finished work is kept")
    if status == 412 or isinstance(error, FileExistsError):
        return FileExistsError(url)
    if isinstance(error, FileNotFoundError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return fault("the disk is full", "free some space and run again: finished work is kept")
    detail = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    if isinstance(error, OSError) and error.errno == errno.EROFS:
        return fault(detail, "a read-only cache serves only what it has; for new results, give another --cache")
    if isinstance(error, PermissionError) and urls.is_local(url):
        return fault(detail, _SHARED_BY_A_GROUP if action in ("write", "delete") else _UNREADABLE)
    return fault(detail.replace(url, urls.redact(url)))
