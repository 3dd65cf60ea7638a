"""netCDF-4, through h5netcdf."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, Entry, Storage, urls
from stages.fetch.reader import Reader

_lock = threading.RLock()


@contextlib.contextmanager
def _hdf5() -> Iterator[None]:
    """Call HDF5, which serves one thread at a time, with the garbage collector paused.

    HDF5 holds its lock while it waits for fsspec's I/O thread. Were that thread to collect an h5py
    object, it would wait for the lock, for ever.
    """
    with _lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        except OSError as error:
            raise DataError(f"it is truncated or damaged: {error}", hint="download or write the file again") from error
        finally:
            if collecting:
                gc.enable()


class NetCDF4(Reader):
    def __init__(self, storage: Storage, entry: Entry) -> None:
        import h5netcdf

        with _hdf5():
            source = entry.url if urls.is_local(entry.url) else storage.open(entry.url, entry.size)
            self._file = h5netcdf.File(source, "r", decode_vlen_strings=True, phony_dims="sort")
            try:
                self.attrs = dict(self._file.attrs)
                self.arrays = {name: _describe(name, variable) for name, variable in self._file.variables.items()}
                if not self.arrays and self._file.groups:
                    raise DataError(
                        f"its variables lie in groups ({', '.join(list(self._file.groups)[:5])}), not at its root"
                    )
            except BaseException:
                self._file.close()
                raise

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return head.startswith(b"\x89HDF\r\n\x1a\n")

    def read(self, name: str, box: tuple[slice, ...]) -> NDArray[Any]:
        with _hdf5():
            return np.asarray(self._file.variables[name][box or ...])

    def close(self) -> None:
        with _hdf5():
            self._file.close()


def _describe(name: str, variable: Any) -> ArrayInfo:
    dims = tuple(variable.dimensions)
    if any(dim.startswith("phony_dim") for dim in dims):
        raise DataError(
            f"'{name}' has no names for its axes: this is plain HDF5, not netCDF",
            hint="write it with named dimensions",
        )
    attrs = {
        key: value.decode(errors="replace") if isinstance(value, bytes) else value
        for key, value in variable.attrs.items()
    }
    dtype = np.dtype(object if variable.dtype is str else variable.dtype)
    return ArrayInfo(dims, tuple(variable.shape), dtype, attrs, variable.chunks)
