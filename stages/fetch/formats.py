"""From a file's content to its reader."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import warnings
import zlib
from typing import Any

from pipeline import DataError, Entry, Storage, urls
from stages.fetch.readers.grib import Grib
from stages.fetch.readers.hdf5 import NetCDF4
from stages.fetch.readers.idx import Idx
from stages.fetch.readers.matlab import Matlab
from stages.fetch.readers.netcdf3 import NetCDF3
from stages.fetch.readers.npy import Npy, Npz
from stages.fetch.readers.pytorch import Torch
from stages.fetch.readers.tables import Csv, Json
from stages.fetch.readers.zarr_group import Zarr
from stages.sources.files import file_name
from stages.sources.ranges import GZIP
from stages.sources.reader import Reader

_BINARY: dict[str, type[Reader]] = {"netcdf3": NetCDF3, "matlab": Matlab, "netcdf4": NetCDF4, "npy": Npy, "npz": Npz}
_BINARY |= {"torch": Torch, "idx": Idx, "grib": Grib}
_TEXT: dict[str, type[Reader]] = {"json": Json, "csv": Csv}
_UNPACKS = (Npy, Idx, Json, Csv)
_HEAD = 4096
_UNKNOWN_HINT = "download it again, narrow `url` to leave it out, or name its reader with `format`"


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
    if not head:
        raise DataError("it is empty", hint=_UNKNOWN_HINT)
    # Text is the least certain, so other packages' readers are asked before it.
    for readers in (lambda: _BINARY, _plugins, lambda: _TEXT):
        for form, reader in readers().items():
            if reader.recognises(head, name):
                if zipped and form in _BINARY and reader not in _UNPACKS:
                    raise DataError(f"it is gzipped {form}, which cannot be read in parts", hint="gunzip it")
                return form
    cause = f"its format is not known (it starts with {head[:12]!r})"
    if head.lstrip()[:5].lower() in (b"<html", b"<!doc", b"<?xml"):
        cause = "it is a web page, such as a login or an error, and not data"
    elif head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05":
        raise DataError("it is a pickle, which can run any code", hint="where you trust it, save it with np.savez")
    elif head.startswith(b"PK\x03\x04"):
        raise DataError("it is a zip file", hint=f"unpack it, or write zip://*::{urls.redact(entry.url)}")
    raise DataError(cause, hint=_UNKNOWN_HINT)


def reader_named(form: str) -> Reader:
    built_in: dict[str, type[Reader]] = {**_BINARY, **_TEXT, "zarr": Zarr}
    reader: Reader = (built_in.get(form) or _plugins()[form])()
    return reader


@functools.cache
def _plugins() -> dict[str, Any]:
    """The readers of other packages and of the fields, by name."""
    readers = {}
    for point in importlib.metadata.entry_points(group=f"chunkline.{Reader.entry_points}"):
        if point.value.startswith("stages.fetch."):
            continue
        try:
            readers[point.name] = point.load()
        except ImportError as error:
            warnings.warn(f"the reader '{point.name}' cannot be loaded: {error}", stacklevel=1)
    return readers
