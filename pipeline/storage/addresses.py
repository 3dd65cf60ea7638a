"""The web address and the headers with which an object can be had by a plain GET."""

from __future__ import annotations

import math
import os
import re
import threading
from collections.abc import Mapping
from typing import Any

from pipeline.storage import s3, urls
from pipeline.storage.access import Storage
from pipeline.storage.failures import attempt

_SIGNED_SECONDS = 240  # a session of S3 Express lasts five minutes
_TOKEN_SECONDS = 5  # a token is renewed a few minutes before it ends
_REGION = re.compile(rb"<Region>([\w-]+)</Region>")
_PAYER = "x-amz-request-payer"


class Addresses:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._regions: dict[str, str] = {}
        self._signers: dict[str, Any] = {}
        self._lock = threading.Lock()

    def serves(self, url: str) -> bool:
        return urls.scheme(url) in ("s3", "s3a", "gs", "gcs", "http", "https") and "::" not in url

    def needs_fsspec(self, url: str) -> bool:
        """Whether a web server is to be sent more than headers, such as a password, cookies or parameters."""
        if not urls.scheme(url).startswith("http"):
            return False
        options = self._storage.options(url)
        given = {*options, *options.get("client_kwargs", {})} - {"headers", "client_kwargs"}
        return bool(given) or "@" in url.split("/")[2]

    def of(self, url: str) -> tuple[str, Mapping[str, str], float]:
        """Those of an object, and for how many seconds they may be used."""
        if urls.is_s3(url):
            return *self._sign(url), _SIGNED_SECONDS
        if urls.scheme(url).startswith("http"):
            options = self._storage.options(url)
            return url, {**options.get("client_kwargs", {}).get("headers", {}), **options.get("headers", {})}, math.inf
        system, path = self._storage.filesystem(url)
        headers: dict[str, str] = {}
        attempt("read", url, lambda: system.credentials.apply(headers))
        return system.url(path), headers, _TOKEN_SECONDS

    def connection(self, url: str) -> tuple[bool | str, Mapping[str, str]]:
        """Whether to verify certificates, or the file of authorities to do it with; and the proxies, by scheme."""
        if not urls.is_s3(url):
            return True, {}
        from botocore.httpsession import get_cert_path

        options = self._storage.options(url)
        verify = options.get("client_kwargs", {}).get("verify")
        verify = os.environ.get("AWS_CA_BUNDLE", True) if verify is None else verify
        return verify and str(get_cert_path(verify)), options.get("config_kwargs", {}).get("proxies") or {}

    def learn_from_refusal(self, url: str, status: int, named_region: bytes, body: bytes) -> bool:
        """Whether a new signature may help: the bucket lies in another region, or the credentials were renewed."""
        if not urls.is_s3(url) or status not in (301, 307, 400, 403):
            return False
        in_body = _REGION.search(body)
        region = (named_region or (in_body[1] if in_body else b"")).decode("latin-1")
        bucket = url.split("/")[2]
        with self._lock:
            if region and region != self._regions.get(bucket):
                self._regions[bucket] = region
                self._signers.pop(bucket, None)
        return True

    def _sign(self, url: str) -> tuple[str, Mapping[str, str]]:
        bucket = url.split("/")[2]
        with self._lock:
            if bucket not in self._signers:
                # A session of its own would load botocore's description of S3 again, which takes 20 MB.
                options = {**self._storage.options(url), "session": self._storage.filesystem(url)[0].session}
                self._signers[bucket] = s3.signer(options, self._regions.get(bucket))
            signer = self._signers[bucket]
        address = attempt("read", url, lambda: signer.sign(url, expiration=4 * _SIGNED_SECONDS, **signer.req_kw))
        headers = {_PAYER: "requester"} if signer.req_kw and f"{_PAYER}=" not in address else {}
        return address, headers
