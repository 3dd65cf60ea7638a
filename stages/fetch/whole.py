"""A small file as it is, with no sample axis: for figures that a stage is given, as opposed to data."""

from __future__ import annotations

import math

import xarray as xr

from pipeline import DataError, Storage, serial
from stages.fetch import formats
from stages.sources.files import match, naming

_LARGEST_BYTES = 2 * 10**9


def read_whole(storage: Storage, url: str) -> xr.Dataset:
    entry, *others = match(storage, url)
    with naming(entry):
        if others:
            raise DataError(f"it is one of {len(others) + 1} files that match", hint="name one")
        reader = formats.reader_named(formats.detect(storage, entry))
        with reader.open(storage, reader.pinned(storage, entry)) as contents:
            arrays = {name: info for name, info in contents.arrays.items() if info.dtype.kind in "iuf"}
            if sum(math.prod(info.shape) * info.dtype.itemsize for info in arrays.values()) > _LARGEST_BYTES:
                raise DataError("it holds over 2 GB, which is too much to read whole")
            variables = {
                name: (info.dims, contents.read(name, info.whole), serial.plain_attrs(info.attrs))
                for name, info in arrays.items()
            }
    return xr.decode_cf(xr.Dataset(variables), decode_times=False, decode_timedelta=False).load()
