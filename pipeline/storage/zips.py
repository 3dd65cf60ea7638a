"""Zip files that stay open. Opening one reads its whole index, and a zarr group has a member for every chunk."""

from __future__ import annotations

import glob
import os
import threading
import zipfile
from collections.abc import Callable, Hashable
from typing import Any, BinaryIO

from pipeline.errors import DataError
from pipeline.storage import urls

_MOST_OPEN = 16


def archive_of(url: str) -> str | None:
    """The zip file that a URL such as `zip://a.nc::s3://b/all.zip` lies in; None for any other URL.

    It is also None for a member such as `./a.nc`, which is left to fsspec to find by that very spelling.
    """
    _, path, rest = urls.split_chain(url)
    archive = rest.removeprefix("::")
    if urls.scheme(path) != "zip" or not archive or glob.has_magic(urls.redact(archive)):
        return None
    if member_of(url) != urls.unpacked_name(member_of(url)):
        return None
    return urls.absolute(archive)


def member_of(url: str) -> str:
    """Its path within the zip file."""
    return urls.split_chain(url)[1].removeprefix("zip://").strip("/")


class OpenZips:
    """The latest few, as fsspec file systems that threads may share."""

    def __init__(self) -> None:
        self._systems: dict[Hashable, Any] = {}
        self._lock = threading.RLock()  # a zip file may lie in another

    def get(self, url: str, version: Hashable, open_file: Callable[[str], BinaryIO]) -> Any:
        key = (os.getpid(), url, version)  # a forked process would share the position in the file
        with self._lock:
            if key not in self._systems:
                self._systems[key] = _opened(url, lambda: open_file(url))
            if len(self._systems) > _MOST_OPEN:
                del self._systems[next(iter(self._systems))]
            return self._systems[key]


def _opened(url: str, open_file: Callable[[], BinaryIO]) -> Any:
    from pipeline.storage.shared_zip import SharedZip  # fsspec is slow to import

    try:
        return SharedZip(open_file)
    except zipfile.BadZipFile as error:
        raise DataError(f"{urls.redact(url)} is not a whole zip file: {error}", hint="download it again") from error
