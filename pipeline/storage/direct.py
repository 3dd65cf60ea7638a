"""Consecutive pieces of an object, read into memory that is used again: the loader's hot path.

s3fs spends more processor time on a request than decoding its bytes takes, all of it on one thread
and under the GIL. So S3 is read through presigned URLs on plain sockets, and whatever goes wrong
there is left to `Storage`, which has the retries, the proxies and the messages.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import http.client
import itertools
import os
import ssl
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Generator, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.storage import descriptors, urls
from pipeline.storage.access import Storage
from pipeline.storage.failures import attempt

Bytes = NDArray[np.uint8]
Groups = Sequence[Sequence[int]]

HEADROOM = 1024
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
        self._files = descriptors.files_of(self)
        self._refusals = 0

    def pieces(self, url: str, start: int, groups: Groups) -> Generator[Bytes, None, None]:
        """Groups of chunks that lie end to end from `start`, given by their chunks' lengths.

        Each group comes after `HEADROOM` bytes that the caller may overwrite, and is valid until the
        next is asked for. Those beyond the end of the object come short.
        """
        if urls.is_local(url):
            return self.from_file(url, start, groups)
        return self._from_remote(url, start, list(map(sum, groups)))

    def read(self, url: str, start: int | None = None, stop: int | None = None) -> bytes:
        """Bytes `start:stop`, or with a negative `start` the object's last."""
        if start is not None and start < 0 and stop is None:
            for piece in self._streamed(url, start, [-start]):
                return piece[HEADROOM:].tobytes()
        return self.storage.read(url, start, stop)

    def from_file(self, path: str, start: int, groups: Groups) -> Generator[Bytes, None, None]:
        file = self._files.get(path) or attempt("read", path, lambda: descriptors.keep_open(self, path))
        for size in map(sum, groups):
            buffer = self._buffer(size)
            try:
                count = os.preadv(file.descriptor, [buffer[HEADROOM:].data], start)
                yield buffer if count == size else buffer[: HEADROOM + count]
            except OSError:
                yield self._copied(self.storage.read(path, start, start + size))
            start += size

    def _from_remote(self, url: str, start: int, sizes: Sequence[int]) -> Generator[Bytes, None, None]:
        done = 0
        for piece in self._streamed(url, start, sizes):
            yield piece
            done += 1
        edges = list(itertools.accumulate(sizes, initial=start))[done:]
        while edges[1:]:
            count = max(bisect.bisect_right(edges, edges[0] + _REQUEST_BYTES) - 1, 1)
            data = memoryview(self.storage.read(url, edges[0], edges[count]))
            for first, last in itertools.pairwise(edges[: count + 1]):
                yield self._copied(data[first - edges[0] : last - edges[0]])
            del edges[:count]

    def _copied(self, data: bytes | memoryview) -> Bytes:
        buffer = self._buffer(len(data))
        buffer[HEADROOM:] = np.frombuffer(data, np.uint8)
        return buffer

    def _streamed(self, url: str, start: int, sizes: Sequence[int]) -> Iterator[Bytes]:
        """As many of the pieces as arrive whole on a plain socket."""
        if urls.scheme(url) in ("s3", "s3a") and self._refusals < _MOST_REFUSALS:
            with contextlib.suppress(OSError, http.client.HTTPException):
                yield from self._from_socket(url, start, sizes)

    def _from_socket(self, url: str, start: int, sizes: Sequence[int]) -> Iterator[Bytes]:
        if (address := self._sign(url)) is None:
            return
        idle, left = self._idle.setdefault(address.netloc, []), sum(sizes)
        wanted = f"{start}-{start + left - 1}" if start >= 0 else start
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
            if response.status != 206 or not _covers(response.getheader("Content-Range", ""), start, left):
                # Throttling passes. Another region, or a bucket that wants more headers, does not.
                self._refusals += response.status in (301, 307, 400, 403)
                self._signed.pop(url, None)  # the credentials may have been renewed
                return
            self._refusals = 0
            for size in sizes:
                buffer = self._buffer(size)
                if response.readinto(buffer[HEADROOM:].data) != size:
                    return
                left -= size
                if not left and not response.will_close:
                    idle.append(connection)
                yield buffer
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
        if buffer is None or len(buffer) < HEADROOM + size:
            buffer = self._local.buffer = np.empty(HEADROOM + size + size // 8, np.uint8)
        return buffer[: HEADROOM + size]

    def __del__(self) -> None:
        for connections in self._idle.values():
            for connection in connections:
                connection.close()


def _covers(content_range: str, start: int, size: int) -> bool:
    """Whether a reply holds just the bytes asked for. A negative `start` counts from the object's end."""
    total = content_range.rpartition("/")[2]
    first = start + int(total) if start < 0 and total.isdecimal() else start
    return f" {first}-{first + size - 1}/" in content_range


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
