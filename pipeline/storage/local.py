"""Durable writes to a local or shared disk: a file appears whole or not at all, and is never rewritten."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

PARTIAL = ".partial"
"""Suffix of files still being written. A kill can leave them behind; listings ignore them."""

_BUFFER_BYTES = 1 << 20  # few system calls, yet within the processor's cache
_WRITE_BACK_BYTES = 1 << 23
_NO_HARD_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)


def write(path: str, data: bytes | Iterable[bytes], *, exclusive: bool) -> bool:
    """Publish `data` at `path`. With `exclusive`, an existing file stays and the answer is False."""
    with _draft(path) as draft:
        with open(draft, "wb", buffering=_BUFFER_BYTES) as file:
            if isinstance(data, bytes | bytearray | memoryview):
                file.write(data)
            else:
                _stream(file, data)
            file.flush()
            os.fsync(file.fileno())
        return _publish(draft, path, exclusive)


def _stream(file: BinaryIO, pieces: Iterable[bytes]) -> None:
    """Sync what is there while the rest is being made, so that the last sync has little to wait for."""
    with ThreadPoolExecutor(1) as background:
        syncing: Future[None] | None = None
        unsynced = 0
        for piece in pieces:
            unsynced += file.write(piece)
            if unsynced >= _WRITE_BACK_BYTES and (syncing is None or (syncing.done() and not syncing.exception())):
                syncing, unsynced = background.submit(os.fsync, file.fileno()), 0
        if syncing is not None:
            syncing.result()  # the kernel reports a failed write only once


def link(source: str, path: str) -> bool:
    """Give `source` a second name, or copy it where the disk has no hard links. Never overwrites."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        os.link(source, path)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        with _draft(path) as draft:
            shutil.copyfile(source, draft)
            _sync(draft)
            return _publish(draft, path, exclusive=True)
    _sync(os.path.dirname(path))
    return True


@contextlib.contextmanager
def _draft(path: str) -> Iterator[str]:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{uuid.uuid4().hex[:12]}{PARTIAL}"
    try:
        yield draft
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _publish(draft: str, path: str, exclusive: bool) -> bool:
    if not exclusive:
        os.replace(draft, path)
    else:
        try:
            os.link(draft, path)
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            # Without hard links there is no atomic exclusive create; the file still appears whole.
            if os.path.exists(path):
                return False
            os.replace(draft, path)
    _sync(os.path.dirname(path))
    return True


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network disks cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def prune(folder: str) -> None:
    """Remove a folder and those below it, where they hold no file."""
    for parent, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(parent)
