"""Leases: how a run and `gc` keep out of each other's way. Runs never wait for one another.

Each side writes its own lease before it reads the other's, so at least one of them sees the other. `gc` then spares
what the run needs; a run waits for `gc` to end. A loader has a lease too, for the stores that it reads.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pipeline.errors import StorageError
from pipeline.storage import urls
from pipeline.storage.access import Storage

if TYPE_CHECKING:  # it brings xarray, which a loader that reads a URL does without
    from pipeline.cache.cache import Cache, Record

LIFETIME = 600.0
"""Seconds after its last renewal until a lease counts as abandoned. It allows for clocks that differ."""
_RENEWAL = 30.0
_RELEASE_SECONDS = 3.0
_IN_A_CACHE = re.compile(r"(?P<cache>.+)/(?P<folder>(stores|jobs)/[0-9a-f]{32}(-[0-9a-f]{12})?)/")


def holding(cache: Cache, record: Record) -> contextlib.AbstractContextManager[None]:
    """Keep a lease alive for the length of the block."""
    return _holding(cache.storage, cache.url, record)


def hold_for(reader: object, storage: Storage, stores: Sequence[str]) -> None:
    """Keep `gc` from some stores of one cache for as long as `reader` lives. URLs outside a cache need nothing."""
    real = (os.path.realpath(url) if urls.is_local(url) else url for url in stores)
    found = [match for url in real if (match := _IN_A_CACHE.match(url))]
    if not found or urls.scheme(stores[0]) in ("http", "https") or "::" in stores[0]:
        return
    record = {"keys": [], "families": [], "reading": [match["folder"] for match in found]}
    # A cache that may only be read is read without a lease. Some such servers answer a write with 404.
    with contextlib.suppress(StorageError, FileNotFoundError):
        if storage.exists(f"{found[0]['cache']}/chunkline.json"):
            lease = contextlib.ExitStack()
            lease.enter_context(_holding(storage, found[0]["cache"], record))
            weakref.finalize(reader, lease.close)


@contextlib.contextmanager
def _holding(storage: Storage, cache: str, record: Record) -> Iterator[None]:
    url, ended = f"{cache}/runs/{uuid.uuid4().hex[:12]}.json", threading.Event()
    record = {**record, "machine": _machine(), "pid": os.getpid()}

    def renew() -> None:
        storage.write(url, json.dumps({**record, "expires": time.time() + LIFETIME}).encode())

    def keep() -> None:
        while not ended.wait(_RENEWAL):
            with contextlib.suppress(StorageError):  # the work itself will report an outage that lasts
                renew()
        with contextlib.suppress(StorageError):
            storage.delete(url)

    renew()
    keeper = threading.Thread(target=keep, name="chunkline-lease", daemon=True)
    keeper.start()
    try:
        yield
    finally:
        ended.set()
        if threading.current_thread() is not keeper:  # a reader may be collected on any thread
            keeper.join(_RELEASE_SECONDS)  # a dead endpoint must not cost a second retry budget


def live(cache: Cache) -> dict[str, Record]:
    """The leases of processes that may still be at work, by name."""
    records = {name: cache.get(name) for name in cache.names("runs")}
    return {name: lease for name, lease in records.items() if lease and _is_alive(lease)}


def running(cache: Cache) -> dict[str, str | None]:
    """The keys of the stages of the runs in progress, each with its name."""
    return {key: lease.get("names", {}).get(key) for lease in live(cache).values() for key in lease.get("keys", ())}


def wait_for_collection(cache: Cache) -> None:
    warned = False
    while any(lease.get("collecting") for lease in live(cache).values()):
        if not warned:
            warnings.warn("waiting for `pipeline gc` to finish with this cache", stacklevel=1)
        warned = True
        time.sleep(1)


def _is_alive(lease: Record) -> bool:
    if lease["machine"] == _machine():
        try:
            os.kill(lease["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:  # another user's
            pass
    return bool(lease["expires"] > time.time())


def _machine() -> str:
    """Equal only where process numbers mean the same: containers may share a host name."""
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
            return f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()
