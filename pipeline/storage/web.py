"""Range requests through urllib3, to S3 by presigned URLs, to Google Cloud Storage and to any web server.

fsspec spends more processor time on a request than decoding its bytes takes, all of it on one thread and under the GIL.
So the loader asks here first. What fails here is left to `Storage`, which has the retries and the messages.

After three failures in a row, a warning gives the cause, and fsspec serves for 30 s before urllib3 is tried again.
"""

from __future__ import annotations

import contextlib
import re
import threading
import time
import urllib.parse
import urllib.request
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pipeline.errors import StorageError
from pipeline.storage import urls
from pipeline.storage.access import Storage, version_in
from pipeline.storage.addresses import Addresses
from pipeline.storage.failures import BUSY_STATUS, CONNECT_SECONDS

if TYPE_CHECKING:
    import urllib3

PAUSE_SECONDS = 30.0
"""How long requests are left to `Storage` after several have failed in a row."""
_MOST_FAILURES = 3
_CONNECTIONS = 64
_SKIPPED_BYTES = 1 << 20
_SLOWER = "go through fsspec, which takes several times the processor time"
_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class Reply:
    """A body that is still arriving. It holds bytes `start:stop` of an object of `size` bytes."""

    def __init__(self, response: urllib3.BaseHTTPResponse, start: int, stop: int | None) -> None:
        """Raises ValueError if the response holds other bytes than those that were asked for."""
        self._response = response
        if found := _RANGE.fullmatch(response.headers.get("Content-Range", "")):
            self._at, end, self.size = int(found[1]), int(found[2]) + 1, int(found[3])
        else:  # a server that knows no ranges sends everything
            self._at, end = 0, int(response.headers.get("Content-Length", "") if response.status == 200 else "")
            self.size = end
        self.start, self.stop, _ = slice(start, stop).indices(self.size)
        if (
            self._at > self.start
            or end < self.stop
            or response.headers.get("Content-Encoding", "identity") != "identity"
        ):
            raise ValueError
        self.version = version_in(response.headers)
        self.is_wasteful = self.start - self._at > _SKIPPED_BYTES
        self.is_broken = False
        self._end = end

    def take(self, start: int, stop: int) -> memoryview | None:
        """Bytes that lie after any that were taken before. None if they do not arrive."""
        import urllib3

        while start - self._at > _SKIPPED_BYTES:
            if self.take(self._at, self._at + _SKIPPED_BYTES) is None or self._at >= self.stop:
                return None
        count = max(min(stop, self.stop) - self._at, 0)
        try:
            data = self._response.read(count, decode_content=False) if count else b""
        except (OSError, urllib3.exceptions.HTTPError):
            data = b""
        skipped, self._at = start - self._at, self._at + len(data)
        self.is_broken = len(data) != count
        return None if self.is_broken else memoryview(data)[skipped:]

    def close(self) -> None:
        if self._at < self._end:
            self._response.close()
        self._response.release_conn()


class Client:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._addresses = storage, Addresses(storage)
        self._warned: set[str] = set()
        self._pools: dict[str, urllib3.PoolManager] = {}
        self._hosts: dict[tuple[urllib3.PoolManager, str, str], urllib3.HTTPConnectionPool] = {}
        self._failures = 0
        self._paused_until = 0.0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def get(self, url: str, start: int, stop: int | None) -> Iterator[Reply | None]:
        """None if `Storage` must be asked instead. A negative `start` asks for the object's last bytes."""
        reply = None
        if self._addresses.needs_fsspec(url):
            self._warn("options", f"{urls.redact(url)} has options other than `headers`, so its reads {_SLOWER}")
        elif time.monotonic() >= self._paused_until and self._addresses.serves(url):
            server = self._storage.server(url)
            reply = None if server.is_down else self._request(url, start, stop, may_repeat=True)
            if reply:
                server.note_answer()
        if reply and reply.is_wasteful:
            self._warn("ranges", f"the server of {urls.redact(url)} ignores ranges, so each read starts at byte 0")
        try:
            yield reply
        finally:
            if reply:
                reply.close()
                self._note(url, "its replies break off" if reply.is_broken else None, may_be_outage=True)

    def _request(self, url: str, start: int, stop: int | None, may_repeat: bool) -> Reply | None:
        import urllib3

        try:
            address, headers = self._addresses.of(url)
        except StorageError:  # renewing the credentials is a request too, and may meet the same outage
            return None
        wanted = f"bytes={start}" if start < 0 else f"bytes={start}-{'' if stop is None else stop - 1}"
        try:
            response = self._send(url, address, {**headers, "Range": wanted})
            if response.status in (200, 206):
                with contextlib.suppress(ValueError):
                    return Reply(response, start, stop)
            body = response.read(4096)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            reason = getattr(error, "reason", None) or error  # it is only named, since its text has the signature
            self._note(url, type(reason).__name__, may_be_outage=not isinstance(reason, urllib3.exceptions.SSLError))
            return None
        if response.length_remaining != 0:
            response.close()
        response.release_conn()
        if response.status == 404 and b"NoSuchBucket" not in body:
            # A web server may say that to a stranger, and fsspec may have credentials, as from .netrc.
            is_hidden = urls.scheme(url).startswith("http") and self._storage.exists(url)
            if not is_hidden:
                raise FileNotFoundError(url)
        if may_repeat and self._addresses.learn_from_refusal(url, response.status, response.headers, body):
            return self._request(url, start, stop, may_repeat=False)
        if response.status != 416:  # the object is too short, which is no fault of the request
            self._note(url, f"the server answers {response.status}", may_be_outage=response.status in BUSY_STATUS)
        return None

    def _send(self, url: str, address: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        manager = self._pool(url, address)
        if not urls.is_s3(url) or manager.proxy:
            return manager.urlopen("GET", address, not urls.is_s3(url), headers=headers, preload_content=False)
        # With no redirect to follow, the manager would only parse the long address again, a quarter of the work.
        scheme, _, host, target = address.split("/", 3)
        if (pool := self._hosts.get((manager, scheme, host))) is None:
            pool = self._hosts[manager, scheme, host] = manager.connection_from_url(address)
        options: dict[str, Any] = {"redirect": False, "assert_same_host": False, "preload_content": False}
        return pool.urlopen("GET", f"/{target}", headers=headers, **options)

    def _note(self, url: str, failure: str | None, may_be_outage: bool) -> None:
        """An outage is no fault of the direct way, so what may be one is reported only if it outlasts the pause."""
        self._failures = self._failures + 1 if failure else 0
        if self._failures < _MOST_FAILURES:
            return
        now = time.monotonic()
        has_outlasted_pause = self._failures > _MOST_FAILURES and now >= self._paused_until
        self._paused_until = now + PAUSE_SECONDS
        if may_be_outage and not has_outlasted_pause:
            return
        again = f"the direct way is tried again every {PAUSE_SECONDS:.0f} s"
        self._warn("failures", f"direct reads of {urls.redact(url)} fail ({failure}), so they {_SLOWER}; {again}")

    def _warn(self, subject: str, message: str) -> None:
        """Once for each subject."""
        with self._lock:
            is_news = subject not in self._warned
            self._warned.add(subject)
        if is_news:
            warnings.warn(message, stacklevel=1)

    def _pool(self, url: str, address: str) -> urllib3.PoolManager:
        import urllib3

        if (root := "/".join(url.split("/", 3)[:3])) not in self._pools:
            parts = urllib.parse.urlsplit(address)
            verify, proxies = self._addresses.connection(url)
            if not proxies and not urllib.request.proxy_bypass(parts.netloc):
                proxies = urllib.request.getproxies()
            # One more try, since a server may have closed a connection that lay idle.
            retries = urllib3.Retry(connect=0, read=1, other=0, redirect=5, respect_retry_after_header=False)
            settings: dict[str, Any] = {"maxsize": _CONNECTIONS, "timeout": CONNECT_SECONDS, "retries": retries}
            if parts.scheme == "https" and verify is not True:
                settings |= {"ca_certs": verify} if verify else {"cert_reqs": "CERT_NONE"}
            proxy = proxies.get(parts.scheme)
            self._pools.setdefault(
                root, urllib3.ProxyManager(proxy, **settings) if proxy else urllib3.PoolManager(**settings)
            )
        return self._pools[root]
