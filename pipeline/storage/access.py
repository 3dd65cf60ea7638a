"""`Storage`: every read and write of the engine, with the fsspec options that belong to each URL."""

from __future__ import annotations

import contextlib
import glob
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

from pipeline import secrets
from pipeline.errors import ConfigError
from pipeline.storage import local, urls
from pipeline.storage.failures import CONNECT_SECONDS, STALL_SECONDS, attempt

Options = Mapping[str, Mapping[str, Any]]

_SLOWEST_UPLOAD = 100_000  # bytes a second


@dataclass(frozen=True)
class Entry:
    """A file or folder as a listing saw it."""

    url: str
    size: int
    version: str
    """The ETag or modification time: it detects change, and says nothing of content."""
    is_folder: bool = False


class Storage:
    """Reaches URLs with the options of their longest matching prefix.

    It holds only options when pickled, and reconnects in every process, so it may cross a fork.
    Methods raise `FileNotFoundError` for a definite not-found and `StorageError` for any other failure.
    """

    def __init__(self, options: Options | Storage | None = None) -> None:
        given = options._options if isinstance(options, Storage) else options or {}
        self._options: dict[str, dict[str, Any]] = {}
        for prefix, values in given.items():
            if not isinstance(values, Mapping):
                raise ConfigError(
                    f"storage options are grouped by URL prefix, but '{prefix}' holds a single value",
                    hint=f'write {{"s3://bucket": {{"{prefix}": ...}}}}',
                )
            self._options[urls.absolute(prefix)] = dict(values)
            secrets.register(values)
        self._systems: dict[tuple[int, str, str], Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Storage], tuple[Options]]:
        return Storage, (self._options,)

    def __repr__(self) -> str:
        return f"Storage(prefixes={list(self._options)})"  # the values may be secrets

    def filesystem(self, url: str) -> tuple[Any, str]:
        """The fsspec file system for a URL, and the URL's path in it."""
        import fsspec

        prefix = max((p for p in self._options if urls.contains(p, url)), key=len, default="")
        options = self._options.get(prefix, {})
        if "unresolved" in options:  # a catalog's complaint about options that it did not need itself
            raise ConfigError(options["unresolved"], hint=f"the storage options of {urls.redact(prefix)} need it")
        if urls.scheme(url) not in ("s3", "s3a"):
            try:
                if urls.scheme(url) in ("http", "https"):
                    options = _web_options(options)
                return cast("tuple[Any, str]", fsspec.core.url_to_fs(url, **options))
            except (ImportError, ValueError) as error:
                raise ConfigError(f"cannot open {urls.redact(url)}: {error}") from error
        key = (os.getpid(), "s3", prefix)
        if key not in self._systems:
            with self._lock:
                if key not in self._systems:
                    self._systems[key] = _connect_s3(options)
        return self._systems[key], url.partition("://")[2]

    def read(self, url: str, start: int | None = None, stop: int | None = None) -> bytes:
        """An object, or bytes `start:stop` of it. A negative `start` counts from the end."""
        if urls.is_local(url):
            return attempt("read", url, lambda: _read_local(url, start, stop))
        system, path = self.filesystem(url)
        return attempt("read", url, lambda: bytes(system.cat_file(path, start=start, end=stop)))

    def read_if_present(self, url: str) -> bytes | None:
        try:
            return self.read(url)
        except FileNotFoundError:
            return None

    def open(self, url: str, size: int | None = None) -> BinaryIO:
        """A seekable file for libraries that need one. Remote files are read in cached blocks."""
        from pipeline.storage.ranged import RangedFile

        if urls.is_local(url):
            return attempt("read", url, lambda: open(url, "rb"))
        return cast("BinaryIO", RangedFile(self, url, self.stat(url).size if size is None else size))

    def write(self, url: str, data: bytes) -> None:
        """Create or replace an object, atomically."""
        self._put(url, data, exclusive=False)

    def create(self, url: str, data: bytes) -> bool:
        """Create an object, atomically. False if it exists already, and then it is left as it was."""
        return self._put(url, data, exclusive=True)

    def create_from(self, url: str, pieces: Callable[[], Iterable[bytes]]) -> bool:
        """Like `create`. On a disk the object is never whole in memory; `pieces` is called anew for each try."""
        if urls.is_local(url):
            return attempt("write", url, lambda: local.write(url, pieces(), exclusive=True))
        return self.create(url, b"".join(pieces()))

    def copy(self, source: str, url: str) -> bool:
        """Hard-link or copy server-side within one file system. False if `url` exists already."""
        if urls.is_local(url):
            return attempt("write", url, lambda: local.link(source, url))
        if self.exists(url):
            return False
        system, path = self.filesystem(url)
        attempt("write", url, lambda: system.cp_file(self.filesystem(source)[1], path))
        return True

    def delete(self, url: str) -> None:
        """Remove one object, if it is there."""
        system, path = self.filesystem(url)
        with contextlib.suppress(FileNotFoundError):
            attempt("delete", url, lambda: system.rm_file(path))

    def stat(self, url: str) -> Entry:
        if urls.is_local(url):
            return attempt("read", url, lambda: _stat_local(url))
        system, path = self.filesystem(url)
        return _entry(url, attempt("read", url, lambda: system.info(path)))

    def exists(self, url: str) -> bool:
        try:
            self.stat(url)
        except FileNotFoundError:
            return False
        return True

    def walk(self, folder: str, *, literal: bool = False) -> list[Entry]:
        """Every file below a folder, sorted. A folder that is absent holds none.

        With `literal`, no symbolic link is followed, and the drafts that a kill left behind are listed too.
        """
        if urls.is_local(folder):
            found = attempt("list", folder, lambda: _walk_local(folder, literal))
        else:
            system, path = self.filesystem(folder)
            listed = attempt("list", folder, lambda: system.find(path, detail=True))
            found = [_entry(_sibling(folder, path, name), info) for name, info in listed.items()]
        return sorted((entry for entry in found if not entry.is_folder), key=lambda entry: entry.url)

    def glob(self, pattern: str) -> list[Entry]:
        """The files and folders that match, in natural order. A name that exists is not a pattern."""
        plain = not glob.has_magic(urls.redact(pattern))
        if plain or (urls.is_local(pattern) and os.path.exists(pattern)):
            try:
                return [self.stat(pattern)]
            except FileNotFoundError:
                found = []
        elif urls.is_local(pattern):
            found = attempt("list", pattern, lambda: _glob_local(pattern))
        else:
            system, path = self.filesystem(pattern)
            listed = attempt("list", pattern, lambda: system.glob(path, detail=True))
            found = [_entry(_sibling(pattern, path, name), info) for name, info in listed.items()]
        if not found and urls.scheme(pattern) == "s3":
            # A listing hides a missing bucket and bad credentials; a read names them.
            self.read_if_present("/".join([*pattern.split("/")[:3], ".chunkline-probe"]))
        return sorted(found, key=lambda entry: urls.natural_key(entry.url))

    def _put(self, url: str, data: bytes, *, exclusive: bool) -> bool:
        if urls.is_local(url):
            return attempt("write", url, lambda: local.write(url, data, exclusive=exclusive))
        system, path = self.filesystem(url)
        options: dict[str, Any] = {"mode": "create" if exclusive else "overwrite"}
        if urls.scheme(url) in ("s3", "s3a"):  # the read timeout starts only once the body is sent
            options["timeout"] = STALL_SECONDS + len(data) / _SLOWEST_UPLOAD
        try:
            attempt("write", url, lambda: system.pipe_file(path, data, **options))
        except FileExistsError:
            return False
        return True


def _connect_s3(options: Mapping[str, Any]) -> Any:
    import s3fs

    config = {"max_pool_connections": 64, "retries": {"total_max_attempts": 1}, "signature_version": "s3v4"}
    # With more concurrency s3fs sends HEAD before every read: twice the requests, and a reply without an error code.
    settings = {"max_concurrency": 1, **options, "config_kwargs": {**config, **options.get("config_kwargs", {})}}
    system = s3fs.S3FileSystem(**{**settings, "use_listings_cache": False, "skip_instance_cache": True})
    system.retries = 1  # `attempt` owns the retry budget; nested retries multiply
    system.connect_timeout, system.read_timeout = CONNECT_SECONDS, STALL_SECONDS
    system.close_session = _close_s3
    return system


def _close_s3(loop: Any, client: Any) -> None:
    """s3fs closes a collected client on whichever loop is running, and prints a traceback if that is zarr's."""
    import asyncio

    import s3fs

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        s3fs.S3FileSystem.close_session(loop, client)
    else:
        asyncio.run_coroutine_threadsafe(client.__aexit__(None, None, None), loop)


def _web_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """By default aiohttp waits five minutes for a silent server, and allows a healthy download no longer."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=STALL_SECONDS)
    return {**options, "client_kwargs": {"timeout": timeout, **options.get("client_kwargs", {})}}


def _sibling(url: str, path: str, name: str) -> str:
    """The URL of `name`, given that `url` has the path `path` in the same file system."""
    if "://" in name:
        return name
    if "::" in url:
        head, _, rest = url.partition("::")
        return f"{urls.scheme(head)}://{name}::{rest}"
    return url[: len(url) - len(path.lstrip("/"))] + name.lstrip("/")


def _entry(url: str, info: Mapping[str, Any]) -> Entry:
    names = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "CRC", "created")
    version = next((str(info[name]).strip('"') for name in names if info.get(name)), "")
    return Entry(url.rstrip("/"), int(info.get("size") or 0), version, info.get("type") == "directory")


def _read_local(path: str, start: int | None, stop: int | None) -> bytes:
    with open(path, "rb") as file:
        first, last, _ = slice(start, stop).indices(os.fstat(file.fileno()).st_size)
        file.seek(first)
        return file.read(max(last - first, 0))


def _stat_local(path: str) -> Entry:
    status = os.stat(path)
    return Entry(path, status.st_size, str(status.st_mtime_ns), os.path.isdir(path))


def _walk_local(folder: str, literal: bool) -> list[Entry]:
    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    found = []
    for parent, _, names in os.walk(folder, onerror=fail, followlinks=not literal):
        for name in names:
            if literal or not name.endswith(local.PARTIAL):
                with contextlib.suppress(FileNotFoundError):  # deleted since it was listed
                    found.append(_stat_local(os.path.join(parent, name)))
    return found


def _glob_local(pattern: str) -> list[Entry]:
    root = pattern  # the folders that exist are taken literally, brackets and all
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    names = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)
    return [_stat_local(os.path.join(root, name).rstrip("/")) for name in names]
