"""A small file as it is, with no sample axis: for figures that a stage is given, as opposed to data."""

from __future__ import annotations

import math

import xarray as xr

from pipeline import DataError, Storage, packing, serial
from stages.fetch import formats
from stages.fetch.decoded import without_range
from stages.sources.files import match, naming

_LARGEST_BYTES = 2 * 10**9


def read_whole(storage: Storage, url: str, with_ranges: bool) -> xr.Dataset:
    """The values are decoded as `fetch` does it. A valid range counts only if `with_ranges` is true."""
    entry, *others = match(storage, url)
    with naming(entry):
        if others:
            raise DataError(f"it is one of {len(others) + 1} files that match", hint="name one")
        reader = formats.reader_named(formats.detect(storage, entry))
        with reader.open(storage, reader.pinned(storage, entry)) as contents:
            arrays = {name: info for name, info in contents.arrays.items() if info.dtype.kind in "iuf"}
            if sum(math.prod(info.shape) * info.dtype.itemsize for info in arrays.values()) > _LARGEST_BYTES:
                raise DataError("it holds over 2 GB, which is too much to read whole")
            variables = {}
            for name, info in arrays.items():
                attrs = info.attrs if with_ranges and name not in info.dims else without_range(info.attrs)
                values = packing.Packing.of(info.dtype, attrs).decode(contents.read(name, info.whole).copy())
                left = {key: value for key, value in attrs.items() if key not in packing.ATTRIBUTES}
                variables[name] = (info.dims, values, serial.plain_attrs(left))
    return xr.decode_cf(xr.Dataset(variables), decode_times=False, decode_timedelta=False).load()
