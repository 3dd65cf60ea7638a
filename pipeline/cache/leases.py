"""Leases: how a run and `gc` keep out of each other's way. Runs never wait for one another.

Each side writes its own lease before it reads the other's, so at least one of them sees the other. `gc` then spares
what the run needs; a run waits for `gc` to end.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
import warnings
from collections.abc import Iterator

from pipeline.cache.cache import Cache, Record, unique_name
from pipeline.errors import StorageError

LIFETIME = 600.0
"""Seconds after its last renewal until a lease counts as abandoned. It allows for clocks that differ."""
_RENEWAL = 30.0
_RELEASE_SECONDS = 3.0


@contextlib.contextmanager
def holding(cache: Cache, record: Record) -> Iterator[None]:
    """Keep a lease alive for the length of the block."""
    name, ended = f"runs/{unique_name()}.json", threading.Event()
    record = {**record, "machine": _machine(), "pid": os.getpid()}

    def renew() -> None:
        cache.put(name, {**record, "expires": time.time() + LIFETIME})

    def keep() -> None:
        while not ended.wait(_RENEWAL):
            with contextlib.suppress(StorageError):  # the work itself will report an outage that lasts
                renew()
        with contextlib.suppress(StorageError):
            cache.delete(name)

    renew()
    keeper = threading.Thread(target=keep, name="chunkline-lease", daemon=True)
    keeper.start()
    try:
        yield
    finally:
        ended.set()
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
