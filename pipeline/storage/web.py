"""Range requests through the core and libcurl: to S3 by presigned URLs, to Google Cloud Storage and to any web server.

fsspec spends more processor time on a request than decoding its bytes takes, all of it on one thread and under the GIL.
So the loader asks here first. What fails here is left to `Storage`, which has the retries and the messages.

After three failures in a row, a warning gives the cause, and fsspec serves for 30 s before libcurl is tried again.
"""

from __future__ import annotations

import functools
import os
import queue
import ssl
import threading
import time
import urllib.parse
import urllib.request
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from pipeline import core
from pipeline.core import tables
from pipeline.core.tables import Job, Reply, Request
from pipeline.errors import StorageError
from pipeline.storage import descriptors, urls
from pipeline.storage.addresses import Addresses
from pipeline.storage.failures import BUSY_STATUS, CONNECT_SECONDS

if TYPE_CHECKING:
    from pipeline.storage.access import Storage
    from pipeline.storage.outages import Server

PAUSE_SECONDS = 30.0
"""How long requests are left to `Storage` after several have failed in a row."""
_MOST_FAILURES = 3
_FEWEST_DESCRIPTORS = 5  # of a call: libcurl's own, and two connections
_KEPT_ROUTES = 4096
_SKIPPED_BYTES = 1 << 20
_RECEIVED_BYTES = 1 << 18  # at a time
_SLOWER = "go through fsspec, which takes several times the processor time"
_UNQUOTED = "%/:=&?~#+!$,;'@()*[]"

Options = tuple[tuple[int, int | bytes | None], ...]


class _Route(NamedTuple):
    """How to ask for one object, until its signature or its token must be renewed."""

    expiry: float
    options: Options
    headers: tuple[bytes, ...]
    server: Server


class _Turns:
    """Each call of the core holds a few descriptors, so a process makes only so many at once.

    Calls that must wait before they write have turns of their own, so that they never hold up what they wait for.
    """

    def __init__(self) -> None:
        self.descriptors = descriptors.budget()
        self.early: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.prompt: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(max(self.descriptors // _FEWEST_DESCRIPTORS // 2, 1)):
            self.early.put(None)
            self.prompt.put(None)


_turns = functools.cache(_Turns)
os.register_at_fork(after_in_child=_turns.cache_clear)


def download(wanted: tuple[Request | Job, ...], wait: Callable[[], object] | None = None) -> list[Reply]:
    """Make some requests side by side, as `Request` describes."""
    if not wanted:
        return []
    turns = _turns()
    kind = turns.prompt
    if wait:
        try:
            turns.early.get_nowait()
            kind = turns.early
        except queue.Empty:
            wait()
    if kind is turns.prompt:
        kind.get()
        wait = None
    try:
        return list(map(Reply._make, core.engine().download(wanted, wait, CONNECT_SECONDS, turns.descriptors)))
    finally:
        kind.put(None)


def version_of(reply: Reply) -> str:
    return reply.version.decode("latin-1").strip('"')


@functools.cache
def _lack_of_libcurl() -> str | None:
    """Hands libcurl to the core. Returns why that cannot be done."""
    if not hasattr(core.engine(), "download"):
        return "the compiled core is missing"
    try:
        from pycurl import _pycurl

        core.engine().use_libcurl(os.fsencode(_pycurl.__file__))
    except ImportError as error:
        return f"pycurl cannot be used ({error})"
    return None


class Client:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._addresses = storage, Addresses(storage)
        self._warned: set[str] = set()
        self._routes: dict[str, _Route] = {}
        self._options: dict[str, Options] = {}
        """By bucket or host."""
        self._failures = 0
        self._paused_until = 0.0
        self._lock = threading.Lock()

    def serves(self, url: str) -> bool:
        """Whether the objects at or below a URL can be requested here. If they should be and cannot, it says so."""
        if not self._addresses.serves(url):
            return False
        obstacle = "it has options other than `headers`" if self._addresses.needs_fsspec(url) else _lack_of_libcurl()
        if obstacle:
            self._warn("obstacle", f"reads of {urls.redact(url)} {_SLOWER}, since {obstacle}")
        return not obstacle

    def get(self, url: str, start: int, stop: int | None) -> Reply | None:
        """Bytes `start:stop`, or with a negative `start` the object's last. None if `Storage` must be asked instead."""
        for is_last_try in (False, True):
            if not (request := self.request(url, start, stop)):
                break
            (reply,) = download((request,))
            if self.accepts(url, reply):
                return reply
            if is_last_try or not self._addresses.learn_from_refusal(url, reply.status, reply.region, reply.body):
                self._note_failure(url, reply)
                break
            self._routes.clear()
        return None

    def request(self, url: str, start: int, stop: int | None) -> Request | None:
        """None if `Storage` must be asked instead."""
        route, now = self._routes.get(url), time.monotonic()
        if now < self._paused_until:
            return None
        if route is None or now >= route.expiry:
            route = self._route(url)
        if route is None or route.server.is_down:
            return None
        return Request(route.options, route.headers, start, -1 if stop is None else stop)

    def accepts(self, url: str, reply: Reply) -> bool:
        """Whether all that was asked for has arrived. Raises FileNotFoundError if there is no such object."""
        if reply.outcome == tables.COMPLETE:
            self._failures = 0
            (route.server if (route := self._routes.get(url)) else self._storage.server(url)).note_answer()
            if reply.skipped > _SKIPPED_BYTES:
                self._warn("ranges", f"the server of {urls.redact(url)} ignores ranges, so each read starts at byte 0")
            return True
        if reply.status == 404 and b"NoSuchBucket" not in reply.body:
            # A web server may say that to a stranger, and fsspec may have credentials, as from .netrc.
            is_hidden = urls.is_web(url) and self._storage.exists(url)
            if not is_hidden:
                raise FileNotFoundError(url)
        return False

    def _route(self, url: str) -> _Route | None:
        if not self.serves(url) or (server := self._storage.server(url)).is_down:
            return None
        import pycurl

        try:
            address, headers, seconds = self._addresses.of(url)
        except StorageError:  # renewing the credentials is a request too, and may meet the same outage
            return None
        root = "/".join(url.split("/", 3)[:3])
        if root not in self._options:
            self._options[root] = self._options_for(url, address)
            weakref.finalize(self, core.engine().hang_up).atexit = False
        options = ((pycurl.URL, urllib.parse.quote(address, _UNQUOTED).encode()), *self._options[root])
        lines = tuple(f"{name}: {value}".encode() for name, value in headers.items())
        if len(self._routes) >= _KEPT_ROUTES:
            self._routes.clear()
        route = self._routes[url] = _Route(time.monotonic() + seconds, options, lines, server)
        return route

    def _options_for(self, url: str, address: str) -> Options:
        import pycurl

        parts = urllib.parse.urlsplit(address)
        verify, proxies = self._addresses.connection(url)
        if not proxies and not urllib.request.proxy_bypass(parts.netloc):
            proxies = urllib.request.getproxies()
        file, folder, *_ = ssl.get_default_verify_paths()
        if isinstance(verify, str):
            file, folder = ("", verify) if os.path.isdir(verify) else (verify, "")
        options: dict[int, int | bytes | None] = {
            pycurl.SSL_VERIFYPEER: 1 if verify else 0,
            pycurl.SSL_VERIFYHOST: 2 if verify else 0,
            pycurl.CAINFO: os.fsencode(file) if file else None,
            pycurl.CAPATH: os.fsencode(folder) if folder else None,
            pycurl.PROXY: proxies.get(parts.scheme, "").encode(),
            pycurl.NOPROXY: b"",  # or libcurl would read the environment too, by rules of its own
            pycurl.FOLLOWLOCATION: not urls.is_s3(url),  # a signature holds for one address
            pycurl.MAXREDIRS: 5,
            pycurl.REDIR_PROTOCOLS: pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS,
            pycurl.PATH_AS_IS: urls.is_s3(url),  # a key may hold ".."
            pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,  # a connection for each request carries more
            pycurl.USERAGENT: b"chunkline",
            pycurl.BUFFERSIZE: _RECEIVED_BYTES,
            pycurl.NOSIGNAL: 1,
        }
        return tuple(options.items())

    def _note_failure(self, url: str, reply: Reply) -> None:
        """An outage is no fault of the direct way, so what may be one is reported only if it outlasts the pause."""
        if reply.status == 416:  # the object is too short, which is no fault of the request
            return
        self._failures += 1
        if self._failures < _MOST_FAILURES:
            return
        now = time.monotonic()
        has_outlasted_pause = self._failures > _MOST_FAILURES and now >= self._paused_until
        self._paused_until = now + PAUSE_SECONDS
        cause, may_be_outage = _cause_of(reply)
        if has_outlasted_pause or not may_be_outage:
            again = f"the direct way is tried again every {PAUSE_SECONDS:.0f} s"
            self._warn("failures", f"direct reads of {urls.redact(url)} fail ({cause}), so they {_SLOWER}; {again}")

    def _warn(self, subject: str, message: str) -> None:
        """Once for each subject."""
        with self._lock:
            is_news = subject not in self._warned
            self._warned.add(subject)
        if is_news:
            warnings.warn(message, stacklevel=1)


def _cause_of(reply: Reply) -> tuple[str, bool]:
    """Why a request failed, and whether that may be an outage."""
    import pycurl

    if reply.outcome == tables.BROKEN_OFF:
        return "its replies break off", True
    if reply.outcome == tables.OTHER_BYTES:
        return "the server sends other bytes than those that were asked for", False
    if reply.outcome == tables.REFUSED:
        return f"the server answers {reply.status}", reply.status in BUSY_STATUS
    is_distrusted = reply.error in (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE)
    return reply.error_text.decode(), not is_distrusted
