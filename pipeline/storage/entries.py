"""`Entry`, and how one is made from what a disk or a file system of fsspec says."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.storage import local, urls
from pipeline.storage.failures import attempt


@dataclass(frozen=True)
class Entry:
    """A file or folder as a listing saw it."""

    url: str
    size: int
    version: str
    """The ETag or modification time: it detects change, and says nothing of content."""
    is_folder: bool = False


def _version_in(info: Mapping[str, Any]) -> str:
    """An object's version, from what a listing or a reply's headers say of it."""
    if isinstance(info.get("created"), float):  # a listing may give as seconds what `info` gives as a date
        info = {**info, "created": datetime.datetime.fromtimestamp(info["created"], datetime.UTC)}
    names = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "CRC", "created")
    return next((str(info[name]).strip('"') for name in names if info.get(name)), "")


def from_info(url: str, info: Mapping[str, Any]) -> Entry:
    """An entry from what fsspec or S3 says of an object."""
    return Entry(url.rstrip("/"), int(info.get("size") or 0), _version_in(info), info.get("type") == "directory")


def stat_local(path: str) -> Entry:
    status = os.stat(path)
    return Entry(path, status.st_size, str(status.st_mtime_ns), stat.S_ISDIR(status.st_mode))


def scan_local(root: str, literal: bool) -> Iterator[Entry]:
    pending = [root]

    def look(folder: str) -> list[Entry]:
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(folder) as items:
            for item in items:
                with contextlib.suppress(FileNotFoundError):  # deleted since it was listed
                    if item.is_dir():
                        pending.extend([] if literal and item.is_symlink() else [item.path])
                    elif literal or not item.name.endswith(local.PARTIAL):
                        found.append(stat_local(item.path))
        return found

    while pending:
        folder = pending.pop()
        yield from attempt("list", folder, functools.partial(look, folder))


def spelt_like(url: str, entry: Entry) -> Entry:
    """An entry from behind the caches of a URL, with those before it again."""
    return replace(entry, url=urls.split_chain(url)[0] + entry.url)


def sibling_url(url: str, path: str, name: str) -> str:
    """The URL of `name`, given that `url` has the path `path` in the same file system."""
    if "://" in name:
        return name
    caches, inner, archive = urls.split_chain(url)
    if archive:
        return urls.join(f"{caches}{urls.scheme(inner)}://{archive}", name)
    return url[: len(url) - len(path.lstrip("/"))] + name.lstrip("/")
