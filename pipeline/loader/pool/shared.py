"""Slots that the ranks and workers of one machine share, so that data which fit in the buffer are kept there once.

The first process to ask makes an anonymous file in memory, and leaves a link to it under a name that the others work
out for themselves. The memory goes when its last user does, however that ends. A slot is filled by whichever process
needs it first, under a lock that the kernel releases if that process dies. No process ever waits for another to arrive.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import fcntl
import hashlib
import math
import mmap
import os
import struct
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LINKS = "/dev/shm"
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")
_TRIES = 3
_CLOSE_ON_EXEC = 1
_made: collections.Counter[tuple[str, int]] = collections.Counter()


def shared_name(contents: str, rank: int, world_size: int) -> str:
    """A name for the next dataset with these `contents`, which every rank of this job arrives at, and no other job."""
    job: list[Any] = [os.environ.get(name) for name in _JOB_VARIABLES]
    if world_size == 1:
        job = [os.urandom(16)]  # only a DataLoader's workers will share it
    elif not any(job):
        job = [os.getppid()]
    _made[contents, rank] += 1  # the store may have been rewritten since the last
    identity = repr([os.getuid(), job, contents, _made[contents, rank]])
    return f"chunkline-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"


class SharedSlots:
    """Memory for some slots, with a flag for each that says whether it is filled."""

    def __init__(self, descriptor: int, count: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._memory = mmap.mmap(descriptor, 0)
        self._used = 0
        self._filled = self.allocate((count,), np.dtype(bool))

    @classmethod
    def join(cls, name: str, count: int, slot_bytes: int, arrays: int) -> SharedSlots | None:
        """None where the system has no such memory. Then each process keeps its own."""
        if sys.platform != "linux":
            return None
        link, size = f"{_LINKS}/{name}", count * (slot_bytes + 1) + (arrays + 1) * mmap.PAGESIZE
        with contextlib.suppress(OSError):
            for _ in range(_TRIES):
                if slots := cls._create(name, link, size, count) or cls._open(name, link, count):
                    slots._lock(0, fcntl.F_UNLCK)  # some sandboxes lack these locks
                    return slots
        return None

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """The next array. All processes must ask for the same ones, in the same order."""
        array = np.frombuffer(self._memory, dtype, math.prod(shape), self._used).reshape(shape)
        self._used += -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        return array

    def fill_once(self, slot: int, fill: Callable[[], None]) -> None:
        self._lock(slot, fcntl.F_WRLCK)
        try:
            if not self._filled[slot]:
                fill()
                self._filled[slot] = True
        finally:
            self._lock(slot, fcntl.F_UNLCK)

    def _lock(self, slot: int, kind: int) -> None:
        # Unlike lockf's, these locks belong to the open file, so datasets within one process exclude each other too.
        fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLKW, struct.pack("hhqqi", kind, os.SEEK_SET, slot, 1, 0))

    @classmethod
    def _create(cls, name: str, link: str, size: int, count: int) -> SharedSlots | None:
        """None if another process was first."""
        descriptor = _memory_file(name)
        os.ftruncate(descriptor, size)
        slots, target = cls(descriptor, count), f"/proc/{os.getpid()}/fd/{descriptor}"
        try:
            os.symlink(target, link)
        except FileExistsError:
            return None
        weakref.finalize(slots, _unlink, link, target, os.getpid())
        return slots

    @classmethod
    def _open(cls, name: str, link: str, count: int) -> SharedSlots | None:
        """None if the link leads elsewhere, because its maker has ended. It is then removed."""
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(link)
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(target).startswith(f"/memfd:{name}") and os.stat(target).st_uid == os.getuid():
                    return cls(os.open(target, os.O_RDWR), count)
            os.unlink(link)
        return None


def _memory_file(name: str) -> int:
    """Conda's Pythons are built for an old C library, and so have no `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor: int = create(name.encode(), _CLOSE_ON_EXEC) if create else -1
    if descriptor < 0:
        raise OSError("this system makes no files in memory")
    return descriptor


def _unlink(link: str, target: str, maker: int) -> None:
    with contextlib.suppress(OSError):
        if os.getpid() == maker and os.readlink(link) == target:
            os.unlink(link)
