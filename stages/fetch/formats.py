"""From patterns to files, and from a file's content to its reader."""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib.metadata
import itertools
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline import ConfigError, DataError, Entry, Storage, urls
from stages.fetch.ranges import GZIP
from stages.fetch.reader import Reader
from stages.fetch.readers.grib import Grib
from stages.fetch.readers.hdf5 import NetCDF4
from stages.fetch.readers.idx import Idx
from stages.fetch.readers.matlab import Matlab
from stages.fetch.readers.netcdf3 import NetCDF3
from stages.fetch.readers.npy import Npy, Npz
from stages.fetch.readers.pytorch import Torch
from stages.fetch.readers.tables import Csv, Json
from stages.fetch.readers.zarr_group import MARKERS, Zarr, is_zarr

_BINARY: dict[str, type[Reader]] = {"netcdf3": NetCDF3, "matlab": Matlab, "netcdf4": NetCDF4, "npy": Npy, "npz": Npz}
_BINARY |= {"torch": Torch, "idx": Idx, "grib": Grib}
_TEXT: dict[str, type[Reader]] = {"json": Json, "csv": Csv}
_UNPACKS = (Npy, Idx, Json, Csv)
_HEAD = 4096
_NOT_DATA = re.compile(
    r"(^|/)(\.|__MACOSX|readme|licen[cs]e)|\.(md|rst|pdf|html|py|ipynb|sh|log|md5|sha\d*)$|grib.*\.idx$", re.I
)
_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
_SPLITS |= {"test": "test", "testing": "test", "t10k": "test"}


def match(storage: Storage, pattern: str) -> list[Entry]:
    web = urls.scheme(pattern) in ("http", "https")
    if web and not glob.has_magic(pattern) and pattern.endswith(".zarr") and is_zarr(storage, pattern):
        return [Entry(pattern, 0, "", is_folder=True)]  # a web server need not admit to having folders
    if entries := storage.glob(pattern):
        return entries
    hint = "check the path; in a catalog a relative one starts at its folder, in --set at the working directory"
    raise ConfigError(f"nothing matches {urls.redact(pattern)}", hint=hint, field="url")


def expand(storage: Storage, found: Sequence[Entry]) -> list[Entry]:
    """A folder stands for the files and zarr groups below it, but for hidden files and documents."""
    entries = []
    for entry in found:
        if not entry.is_folder or is_zarr(storage, entry.url):
            entries.append(entry)
            continue
        below = storage.walk(entry.url)
        groups = sorted({e.url.rpartition("/")[0] for e in below if e.url.endswith(MARKERS)}, key=len)
        tops = tuple(f"{g}/" for i, g in enumerate(groups) if not g.startswith(tuple(f"{h}/" for h in groups[:i])))
        inside = [e for e in below if not e.url.startswith(tops) and not _NOT_DATA.search(e.url[len(entry.url) :])]
        inside += [Entry(top[:-1], 0, "", is_folder=True) for top in tops]
        if not inside:
            raise DataError(f"the folder {urls.redact(entry.url)} holds no data", field="url")
        entries += sorted(inside, key=lambda e: urls.natural_key(e.url))
    names = {entry.url for entry in entries}
    # Downloaders leave an archive beside what they unpacked from it.
    return [entry for entry in entries if not (entry.url.endswith(".gz") and entry.url[:-3] in names)]


def detect(storage: Storage, entry: Entry) -> str:
    """The name of the reader for a file."""
    if entry.is_folder:
        return "zarr"
    head = storage.read(entry.url, 0, min(entry.size, _HEAD)) if entry.size else b""
    if len(head) > _HEAD:
        raise DataError("its server does not honour range requests", hint="download the file, and fetch the copy")
    name, zipped = file_name(entry.url), head.startswith(GZIP)
    if zipped:
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD)
    # Text is the least certain, so other packages' readers are asked before it.
    for readers in (lambda: _BINARY, _plugins, lambda: _TEXT):
        for form, reader in readers().items() if head else ():
            if reader.recognises(head, name):
                if zipped and form in _BINARY and reader not in _UNPACKS:
                    raise DataError(f"it is gzipped {form}, which cannot be read in parts", hint="gunzip it")
                return form
    cause = "it is empty" if not head else f"its format is not known (it starts with {head[:12]!r})"
    if head.lstrip()[:5].lower() in (b"<html", b"<!doc", b"<?xml"):
        cause = "it is a web page, such as a login or an error, and not data"
    elif head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05":
        raise DataError("it is a pickle, which can run any code", hint="where you trust it, save it with np.savez")
    elif head.startswith(b"PK\x03\x04"):
        raise DataError("it is a zip file", hint=f"unpack it, or write zip://*::{urls.redact(entry.url)}")
    raise DataError(cause, hint="download it again, narrow `url` to leave it out, or name its reader with `format`")


def reader_named(form: str) -> Reader:
    built_in: dict[str, type[Reader]] = {**_BINARY, **_TEXT, "zarr": Zarr}
    reader: Reader = (built_in.get(form) or _plugins()[form])()
    return reader


@functools.cache
def _plugins() -> dict[str, Any]:
    found = {}
    for point in importlib.metadata.entry_points(group=f"chunkline.{Reader.entry_points}"):
        try:
            found.update({} if point.value.startswith("stages.fetch.") else {point.name: point.load()})
        except ImportError as error:
            warnings.warn(f"the reader '{point.name}' cannot be loaded: {error}", stacklevel=1)
    return found


def file_name(url: str) -> str:
    return urls.redact(url).partition("::")[0].rpartition("/")[2]


def stem(name: str) -> str:
    """A file's name without its folder and extensions."""
    return re.sub(r"(\.[A-Za-z][A-Za-z0-9]{0,4})?(\.gz)?$", "", name.replace("\\", "/").rpartition("/")[2])


def split_in(name: str) -> tuple[str | None, str]:
    """The split that a name mentions, if just one, and the name without it."""
    words = re.split(r"[-_./ ]", name)
    found = {_SPLITS[word.lower()] for word in words if word.lower() in _SPLITS}
    return found.pop() if len(found) == 1 else None, "_".join(word for word in words if word.lower() not in _SPLITS)


def splits_by_name(files: Sequence[str]) -> list[str]:
    """The split of each file, if every name or folder gives one and they are not all the same."""
    names = [urls.redact(url).partition("::")[0] for url in files]
    pairs = zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    found = [split_in(name.split("/", shared)[-1])[0] or "" for name in names]
    return found if all(found) and len(set(found)) > 1 else [""] * len(files)


def variable_of(url: str, whole_file_is_a_row: bool) -> str:
    """The name for a file's only array: the file's, without numbers and splits, or else its folder's."""
    parts = urls.redact(url).partition("::")[0].split("/")
    for part in [*([] if whole_file_is_a_row else [stem(parts[-1])]), *reversed(parts[:-1])]:
        if name := "_".join(word for word in split_in(part)[1].split("_") if word and not word.isdigit()):
            return name
    return "data"


@contextlib.contextmanager
def naming(entry: Entry) -> Iterator[None]:
    """Put the file's name before any complaint about it."""
    try:
        yield
    except (DataError, ConfigError) as error:
        name, error.field = urls.redact(entry.url), error.field or "url"
        error.message = error.message if name in error.message else f"{name}: {error.message}"
        raise
    except FileNotFoundError as error:
        raise DataError(f"{urls.redact(entry.url)} has gone since the run was planned", hint="run again") from error
