"""`Storage`: every read and write of the engine, with the fsspec options that belong to each URL."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar, cast

from pipeline import secrets
from pipeline.errors import ConfigError, StorageError
from pipeline.storage import listing, local, s3, urls, zips
from pipeline.storage.entries import Entry, from_info, scan_local, sibling_url, spelt_like, stat_local
from pipeline.storage.failures import CONNECT_SECONDS, STALL_SECONDS, attempt
from pipeline.storage.outages import Outages, Server
from pipeline.storage.quota import DiskCache

Options = Mapping[str, Mapping[str, Any]]
T = TypeVar("T")

_GOOGLE = ("gs", "gcs")


class Storage:
    """Reaches URLs with the options of their longest matching prefix.

    It holds no connection when pickled, and reconnects in every process, so it may cross a fork.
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
        self.disk_cache: DiskCache | None = options.disk_cache if isinstance(options, Storage) else None
        """Where the chunks of remote arrays are kept once they are read."""
        self._outages: Outages = options._outages if isinstance(options, Storage) else Outages()
        self._systems: dict[tuple[int, str, bool], Any] = {}
        self._zips = zips.OpenZips()
        self._nested: dict[str, Storage] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._options,), {"disk_cache": self.disk_cache, "_outages": self._outages}

    @property
    def outages(self) -> Outages:
        """How long a server that fails is waited for."""
        return self._outages

    def server(self, url: str) -> Server:
        """What is known of the bucket or the host of a remote URL."""
        remote = urls.redact(url).rpartition("::")[2]
        return self._outages.server("/".join(remote.split("/", 3)[:3]), self._prefix(url))

    def attempt(self, action: str, url: str, request: Callable[[], T]) -> T:
        """Make a request of a URL's file system with the retries and the messages of all the others."""
        return attempt(action, url, request, None if urls.is_local(url) else self.server(url))

    def with_disk_cache(self, cache: str | DiskCache | None) -> Storage:
        if not cache:
            return self
        other = Storage(self)
        other.disk_cache = DiskCache(cache) if isinstance(cache, str) else cache
        return other

    def __repr__(self) -> str:
        return f"Storage(prefixes={list(self._options)})"  # the values may be secrets

    def options(self, url: str) -> Mapping[str, Any]:
        """The fsspec options for a URL."""
        options = self._options.get(prefix := self._prefix(url), {})
        if "unresolved" in options:  # a catalog's complaint about options that it did not need itself
            raise ConfigError(options["unresolved"], hint=f"the storage options of {urls.redact(prefix)} need it")
        return options

    def filesystem(self, url: str) -> tuple[Any, str]:
        """The fsspec file system for a URL, and the URL's path in it."""
        if behind := _behind_caches(url):
            return self._for_behind(url, behind).filesystem(behind)
        if urls.is_s3(url):
            return self._s3(url), url.partition("://")[2]
        if (archive := zips.archive_of(url)) and not self.options(url):  # options of its own are for fsspec to open it
            return self._zips.get(archive, self.stat(archive), self.open), zips.member_of(url)
        return _connect(url, self._chain_options(url))

    def read(self, url: str, start: int | None = None, stop: int | None = None) -> bytes:
        """An object, or bytes `start:stop` of it. A negative `start` counts from the end."""
        if urls.is_local(url):
            return attempt("read", url, lambda: _read_local(url, start, stop))
        system, path = self.filesystem(url)
        return self.attempt("read", url, lambda: bytes(system.cat_file(path, start=start, end=stop)))

    def read_if_present(self, url: str) -> bytes | None:
        try:
            return self.read(url)
        except FileNotFoundError:
            return None

    def open(self, url: str, size: int | None = None) -> BinaryIO:
        """A seekable file for libraries that need one. Remote files are read in cached blocks."""
        from pipeline.storage.ranged import RemoteFile

        if urls.is_local(url):
            return attempt("read", url, lambda: open(url, "rb"))
        size = self.stat(url).size if size is None else size
        return cast("BinaryIO", RemoteFile(functools.partial(self.read, url), urls.redact(url), size))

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

    def copy(self, source: str, url: str, size: int | None = None) -> str | None:
        """Hard-link or copy server-side within one file system. The copy's version; None if `url` exists already."""
        if urls.is_local(url):
            return self.stat(url).version if attempt("write", url, lambda: local.link(source, url)) else None
        system, path = self.filesystem(url)
        if urls.is_s3(url):
            size = self.stat(source).size if size is None else size
            if size <= s3.LARGEST_COPY:
                return s3.copy(self._call_s3, self.options(url), source, url, size)
            system = self._s3(url, for_copies=True)
        if self.exists(url):
            return None
        self.attempt("write", url, lambda: system.cp_file(self.filesystem(source)[1], path))
        return self.stat(url).version

    def delete(self, url: str) -> None:
        """Remove one object, if it is there."""
        system, path = self.filesystem(url)
        with contextlib.suppress(FileNotFoundError):
            self.attempt("delete", url, lambda: system.rm_file(path))

    def delete_all(self, doomed: Sequence[str]) -> None:
        """Remove objects of one bucket or disk; on S3 a thousand with each request."""
        for start in range(0, len(doomed), s3.MOST_DELETED):
            left = doomed[start : start + s3.MOST_DELETED]
            if urls.is_s3(left[0]):
                with contextlib.suppress(StorageError):  # not every server has that request; a real fault recurs below
                    left = s3.delete(self._call_s3, left)
            for url in left:
                self.delete(url)

    def stat(self, url: str) -> Entry:
        if urls.is_local(url):
            return attempt("read", url, lambda: stat_local(url))
        if behind := _behind_caches(url):
            return spelt_like(url, self._for_behind(url, behind).stat(behind))
        system, path = self.filesystem(url)
        return from_info(url, self.attempt("read", url, lambda: system.info(path)))

    def listed_version(self, url: str) -> str | None:
        """An object's version as `scan` gives it; a proxy may word a reply's otherwise. None if it is gone."""
        if urls.is_s3(url) and not s3.is_express(url):
            return s3.listed_etag(self._call_s3, url)
        try:
            return self.stat(url).version
        except FileNotFoundError:
            return None

    def in_keys(self, entries: Iterable[Entry], group: str = "") -> Iterator[Entry]:
        """What stands for each entry in keys. `group` is the folder of many files that are always asked for together.

        While a run is planned, a local file that was moved, copied or touched keeps the `url` and the `version` that
        it had, and one whose content has changed gets a new version. Such an entry is not for reading.
        """
        return (Entry(urls.identity(entry.url), entry.size, entry.version, entry.is_folder) for entry in entries)

    def name_in_keys(self, url: str) -> str:
        """For a URL whose content is in no key. While a run is planned, it outlasts a move of the whole project."""
        return urls.identity(url)

    def url_named(self, name: str) -> str:
        """Where the file of such a name is now."""
        return name

    def exists(self, url: str) -> bool:
        try:
            self.stat(url)
        except FileNotFoundError:
            return False
        return True

    def walk(self, folder: str) -> list[Entry]:
        """Every file below a folder, sorted. A folder that is absent holds none."""
        return sorted(self.scan(folder), key=lambda entry: entry.url)

    def scan(self, folder: str, *, literal: bool = False) -> Iterator[Entry]:
        """As `walk`, but in any order, and on a disk or S3 without holding them all.

        With `literal`, no symbolic link is followed, and the drafts that a kill left behind are listed too.
        """
        if urls.is_local(folder):
            yield from scan_local(folder, literal)
        elif behind := _behind_caches(folder):
            yield from (spelt_like(folder, entry) for entry in self._for_behind(folder, behind).scan(behind))
        elif urls.is_s3(folder):
            bucket = "/".join(folder.split("/")[:3])
            for page in s3.pages(self._call_s3, folder):
                files = (item for item in page.get("Contents", ()) if not item["Key"].endswith("/"))
                yield from (from_info(f"{bucket}/{item['Key']}", {**item, "size": item["Size"]}) for item in files)
        else:
            system, path = self._for_listing(folder, listing.raise_unless_absent)
            listed = self.attempt("list", folder, lambda: system.find(path, detail=True))
            entries = (from_info(sibling_url(folder, path, name), info) for name, info in listed.items())
            yield from (entry for entry in entries if not entry.is_folder)

    def folders(self, folder: str) -> list[str]:
        """The names of the folders directly in a folder, sorted; not of symbolic links."""
        system, path = self.filesystem(folder)
        if urls.is_s3(folder):
            pages = s3.pages(self._call_s3, folder, "/")
            paths = [item["Prefix"] for page in pages for item in page.get("CommonPrefixes", ())]
        else:
            try:
                listed = self.attempt("list", folder, lambda: system.ls(path, detail=True))
            except FileNotFoundError:
                listed = []
            paths = [info["name"] for info in listed if info["type"] == "directory" and not info.get("islink")]
        return sorted(own.rstrip("/").rpartition("/")[2] for own in paths)

    def glob(self, pattern: str) -> list[Entry]:
        """The files and folders that match, in natural order. A name that exists is not a pattern."""
        if behind := _behind_caches(pattern):
            return [spelt_like(pattern, entry) for entry in self._for_behind(pattern, behind).glob(behind)]
        plain = not glob.has_magic(urls.redact(pattern))
        if plain or (urls.is_local(pattern) and os.path.exists(pattern)):
            try:
                return [self.stat(pattern)]
            except FileNotFoundError:
                found = []
        elif urls.is_local(pattern):
            found = attempt("list", pattern, lambda: list(map(stat_local, listing.local_matches(pattern))))
        elif urls.is_s3(pattern) and not glob.has_magic(pattern.split("/")[2]):
            from pipeline.storage.s3_patterns import matches

            found = [from_info(url, info) for url, info in matches(self._call_s3, pattern).items()]
        else:
            try:
                system, path = self._for_listing(pattern, listing.warn_if_forbidden)
            except FileNotFoundError:  # the archive that it would lie in
                return []
            listed = self.attempt("list", pattern, lambda: system.glob(path, detail=True))
            found = [from_info(sibling_url(pattern, path, name), info) for name, info in listed.items()]
        if not found and urls.is_s3(pattern):
            # A listing hides a missing bucket and bad credentials; a read names them.
            self.read_if_present("/".join([*pattern.split("/")[:3], ".chunkline-probe"]))
        return sorted(found, key=lambda entry: urls.natural_key(entry.url))

    def _for_listing(self, url: str, handler: listing.Handler) -> tuple[Any, str]:
        """As `filesystem`, but `handler` is told of each folder that cannot be listed."""
        if urls.is_s3(url) or urls.scheme(url) in _GOOGLE or zips.archive_of(url):
            return self.filesystem(url)  # these list all that lies below a folder at once
        # fsspec shares its instances with the user's code, so the handler goes on a new one.
        system, path = _connect(url, {**self._chain_options(url), "skip_instance_cache": True})
        listing.report_to(handler, system)
        return system, path

    def _for_behind(self, url: str, behind: str) -> Storage:
        """What reaches the place behind a URL's caches. The URL may have options for it, nested as fsspec has them."""
        scheme = urls.scheme(behind)
        if (nested := self.options(url).get(scheme)) is None:
            return self
        return self._nested.setdefault(self._prefix(url), Storage({f"{scheme}://": nested}))

    def _chain_options(self, url: str) -> Mapping[str, Any]:
        """As `options`, and in a chain such as `tar://a.nc::s3://b/all.tar` also those of the last link."""
        options, last = self.options(url), url.rpartition("::")[2]
        if last == url or not (of_last := self.options(last)):
            return options
        scheme = urls.scheme(last)
        return {**options, scheme: {**of_last, **options.get(scheme, {})}}

    def _prefix(self, url: str) -> str:
        return max((prefix for prefix in self._options if urls.contains(prefix, url)), key=len, default="")

    def _s3(self, url: str, *, for_copies: bool = False) -> Any:
        key = (os.getpid(), self._prefix(url), for_copies)
        if key not in self._systems:
            with self._lock:
                if key not in self._systems:
                    self._systems[key] = s3.connect(self.options(url), for_copies=for_copies)
        return self._systems[key]

    def _call_s3(self, action: str, url: str, method: str, **query: Any) -> Any:
        system = self._s3(url, for_copies=method == "copy_object")
        return self.attempt(action, url, lambda: system.call_s3(method, **query))

    def _put(self, url: str, data: bytes, *, exclusive: bool) -> bool:
        if urls.is_local(url):
            return attempt("write", url, lambda: local.write(url, data, exclusive=exclusive))
        system, path = self.filesystem(url)
        mode = "create" if exclusive else "overwrite"
        try:
            if urls.is_s3(url):
                self.attempt("write", url, lambda: s3.put(system, self.options(url), url, data, mode))
            else:
                self.attempt("write", url, lambda: system.pipe_file(path, data, mode=mode))
        except FileExistsError:
            return False
        return True


def _connect(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The file system and the path of a URL that is not on S3."""
    import fsspec

    url = urls.without_caches(url)
    if urls.has_caches(url):
        message = f"the cache in {urls.redact(url)} keeps serving its copy if the file changes"
        warnings.warn(f"{message}; leave it out, unless the server refuses range requests", stacklevel=1)
    try:
        if urls.is_web(url):
            options = _web_options(options)
        elif urls.scheme(url) in _GOOGLE:  # a remembered listing would hide new and changed objects
            options = {**options, "use_listings_cache": False}
        return cast("tuple[Any, str]", fsspec.core.url_to_fs(url, **options))
    except (ImportError, ValueError) as error:
        hint = "pip install 'chunkline[gcs]'" if "gcsfs" in str(error) else None
        raise ConfigError(f"cannot open {urls.redact(url)}: {error}", hint=hint) from error


def _web_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """By default aiohttp waits five minutes for a silent server, and allows a healthy download no longer."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=STALL_SECONDS)
    return {**options, "client_kwargs": {"timeout": timeout, **options.get("client_kwargs", {})}}


def _behind_caches(url: str) -> str | None:
    """The plain URL that stands in for one such as `simplecache::s3://b/a.nc`. An archive's has none."""
    behind = urls.without_caches(url)
    return None if behind == url or "::" in behind else urls.absolute(behind)


def _read_local(path: str, start: int | None, stop: int | None) -> bytes:
    with open(path, "rb") as file:
        first, last, _ = slice(start, stop).indices(os.fstat(file.fileno()).st_size)
        file.seek(first)
        return file.read(max(last - first, 0))
