"""Consecutive pieces of an object, read into memory that is used again: the loader's hot path.

s3fs spends more processor time on a request than decoding its bytes takes, all of it on one thread
and under the GIL. So S3 is read through presigned URLs on plain sockets, and whatever goes wrong
there is left to `Storage`, which has the retries, the proxies and the messages.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import os
import ssl
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Generator, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.failures import attempt

Bytes = NDArray[np.uint8]

_READ_BYTES = 1 << 18  # read at once, so that it is still in the processor's cache when it is decoded
_REQUEST_BYTES = 1 << 22  # held at once by a request that cannot be streamed
_SIGNED_SECONDS = 600
_KEPT_SIGNATURES = 4096
_TIMEOUT_SECONDS = 5.0
_MOST_REFUSALS = 3


class RangeReader:
    """For one process, and any number of its threads."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._local = threading.local()
        self._signed: dict[str, tuple[float, urllib.parse.SplitResult]] = {}
        self._idle: dict[str, list[http.client.HTTPConnection]] = {}
        self._refusals = 0

    def pieces(self, url: str, start: int, lengths: Sequence[int]) -> Generator[Bytes, None, None]:
        """The pieces that lie end to end from `start`. Each is valid until the next is asked for.

        Those beyond the end of the object come short or empty.
        """
        if urls.is_local(url):
            return self.from_file(url, start, lengths)
        return self._from_remote(url, start, lengths)

    def read(self, url: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self.storage.read(url, start, stop)

    def from_file(self, path: str, start: int, lengths: Sequence[int]) -> Generator[Bytes, None, None]:
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            descriptor = attempt("read", path, lambda: os.open(path, os.O_RDONLY))
        try:
            for group, size in _groups(lengths, _READ_BYTES):
                buffer = self._buffer(size)
                try:
                    data = buffer[: os.preadv(descriptor, [buffer.data], start)]
                except OSError:
                    data = np.frombuffer(self.storage.read(path, start, start + size), np.uint8)
                yield from _cut(data, group)
                start += size
        finally:
            os.close(descriptor)

    def _from_remote(self, url: str, start: int, lengths: Sequence[int]) -> Generator[Bytes, None, None]:
        done = 0
        if urls.scheme(url) in ("s3", "s3a") and self._refusals < _MOST_REFUSALS:
            with contextlib.suppress(OSError, http.client.HTTPException):
                for piece in self._from_socket(url, start, lengths):
                    yield piece
                    done += 1
        start += sum(lengths[:done])
        for group, size in _groups(lengths[done:], _REQUEST_BYTES):
            yield from _cut(np.frombuffer(self.storage.read(url, start, start + size), np.uint8), group)
            start += size

    def _from_socket(self, url: str, start: int, lengths: Sequence[int]) -> Iterator[Bytes]:
        """As many of the pieces as arrive whole."""
        if (address := self._sign(url)) is None:
            return
        idle, left = self._idle.setdefault(address.netloc, []), sum(lengths)
        wanted = f"{start}-{start + left - 1}"
        try:
            connection = idle.pop()
        except IndexError:
            connection = _connect(address)
        try:
            try:
                connection.request("GET", f"{address.path}?{address.query}", headers={"Range": f"bytes={wanted}"})
                response = connection.getresponse()
            except ssl.SSLCertVerificationError:  # s3fs may have been told of another authority
                self._refusals += 1
                raise
            if response.status != 206 or f" {wanted}/" not in response.getheader("Content-Range", ""):
                # Throttling passes. Another region, or a bucket that wants more headers, does not.
                self._refusals += response.status in (301, 307, 400, 403)
                self._signed.pop(url, None)  # the credentials may have been renewed
                return
            self._refusals = 0
            for group, size in _groups(lengths, _READ_BYTES):
                buffer = self._buffer(size)
                if response.readinto(buffer.data) != size:
                    return
                left -= size
                if not left and not response.will_close:
                    idle.append(connection)
                yield from _cut(buffer, group)
        finally:
            if left:
                connection.close()

    def _sign(self, url: str) -> urllib.parse.SplitResult | None:
        expiry, address = self._signed.get(url, (0.0, None))
        if time.monotonic() > expiry:
            system, path = self.storage.filesystem(url)
            signed = attempt("read", url, lambda: system.sign(path, expiration=2 * _SIGNED_SECONDS))
            address = urllib.parse.urlsplit(signed)
            if _is_proxied(address.scheme, address.netloc) or system.config_kwargs.get("proxies"):
                self._refusals = _MOST_REFUSALS
                return None
            if len(self._signed) >= _KEPT_SIGNATURES:
                self._signed.clear()
            self._signed[url] = time.monotonic() + _SIGNED_SECONDS, address
        return address

    def _buffer(self, size: int) -> Bytes:
        buffer: Bytes | None = getattr(self._local, "buffer", None)
        if buffer is None or len(buffer) < size:
            buffer = self._local.buffer = np.empty(max(size, _READ_BYTES), np.uint8)
        return buffer[:size]

    def __del__(self) -> None:
        for connections in self._idle.values():
            for connection in connections:
                connection.close()


def _groups(lengths: Sequence[int], limit: int) -> Iterator[tuple[Sequence[int], int]]:
    """Runs of pieces that together fit `limit`, or are one piece, with their size."""
    first = size = 0
    for i, length in enumerate(lengths):
        if size and size + length > limit:
            yield lengths[first:i], size
            first, size = i, 0
        size += length
    if size:
        yield lengths[first:], size


def _cut(data: Bytes, lengths: Sequence[int]) -> Iterator[Bytes]:
    start = 0
    for length in lengths:
        yield data[start : start + length]
        start += length


@functools.cache
def _is_proxied(scheme: str, host: str) -> bool:
    return scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(host)


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE"))


def _connect(address: urllib.parse.SplitResult) -> http.client.HTTPConnection:
    if address.scheme == "https":
        return http.client.HTTPSConnection(address.netloc, timeout=_TIMEOUT_SECONDS, context=_tls())
    return http.client.HTTPConnection(address.netloc, timeout=_TIMEOUT_SECONDS)
