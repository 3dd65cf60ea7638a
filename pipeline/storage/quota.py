"""The limit on a disk cache's size, which all the processes that share its folder keep to together."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import threading
import time
from dataclasses import dataclass

from pipeline.errors import ConfigError
from pipeline.storage import urls
from pipeline.units import parse_bytes

_COPIES = "[0-9a-f]" * 2 + "/" + "[0-9a-f]" * 30 + "*"
_COUNTER = "used"
_DISK_BLOCK = 4096
_CLOCK_SLACK = 0.1  # seconds; a file's time comes from a coarser clock


@dataclass(frozen=True)
class DiskCache:
    folder: str
    size: int | None = None
    """The most bytes of disk that it may take."""

    @classmethod
    def of(cls, folder: str | os.PathLike[str] | None, size: int | str | None) -> DiskCache | None:
        """From the arguments `disk_cache` and `disk_cache_size`."""
        if folder is None and size is not None:
            raise ConfigError("there is no `disk_cache` to limit", hint="name its folder", field="disk_cache_size")
        return None if folder is None else cls(urls.absolute(folder), None if size is None else parse_bytes(size))


class Quota:
    """A full cache drops what this run has not used, the oldest first. After that it takes nothing more.

    Each epoch reads everything once, so dropping the run's own copies to make room would spare no download.
    """

    def __init__(self, cache: DiskCache) -> None:
        self._folder, self._limit = cache.folder, cache.size
        self._started = time.time() - _CLOCK_SLACK
        self._is_counted = self._is_full = False
        self._lock = threading.Lock()

    def touch(self, path: str) -> None:
        """Note that this run uses a copy."""
        if self._limit is not None:
            with contextlib.suppress(OSError):
                os.utime(path)

    def take(self, size: int, pieces: int = 1) -> bool:
        """Whether there is room for more bytes. If so, they are counted."""
        if self._limit is None:
            return True
        if self._is_full:
            return False
        size += 2 * _DISK_BLOCK * pieces
        os.makedirs(self._folder, exist_ok=True)
        with self._lock, open(os.path.join(self._folder, _COUNTER), "a+b", buffering=0) as counter:
            fcntl.flock(counter, fcntl.LOCK_EX)
            used = int.from_bytes(os.pread(counter.fileno(), 8, 0), "little")
            if not self._is_counted or used + size > self._limit:
                used = self._recount(used, self._limit * 9 // 10 - size)
            self._is_counted = True
            self._is_full = used + size > self._limit
            if not self._is_full:
                used += size
            counter.truncate(0)
            counter.write(used.to_bytes(8, "little"))
            return not self._is_full

    def _recount(self, counted: int, wanted: int) -> int:
        """The bytes in use, after deleting old copies until there are only `wanted`."""
        copies = []
        for name in glob.iglob(_COPIES, root_dir=self._folder):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(path := os.path.join(self._folder, name))
                copies.append((status.st_mtime, status.st_blocks * 512, path))
        # The counter also has what other threads are about to write.
        used = max(sum(size for _, size, _ in copies), counted if self._is_counted else 0)
        for used_at, size, path in sorted(copies):
            if used <= wanted or used_at >= self._started:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            used -= size
        return used
