"""MATLAB files. Arrays keep the shape that MATLAB shows; a structure's fields are named `structure/field`."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, ConfigError, Entry, Storage
from stages.fetch.reader import UNNAMED, Box, Contents, Reader, damaged
from stages.fetch.readers.hdf5 import SIGNATURE, calling_hdf5, opened

_NUMERIC = {"double", "single", "logical", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


class Matlab(Reader):
    """Version 7.3, which is HDF5, streams. Older versions, whose arrays are below 2 GB, are loaded whole."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return head.startswith(b"MATLAB")

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        if entry.size < 520 or storage.read(entry.url, 512, 520) != SIGNATURE:
            yield Contents.of(_load(storage, entry))
            return
        import h5py

        with opened(storage, entry, h5py) as file:
            items: dict[str, Any] = {}
            with calling_hdf5():
                file.visititems(lambda name, item: items.update({name: item} if _is_array(name, item) else {}))
                # MATLAB stores columns first, so HDF5 sees every array transposed.
                arrays = {
                    name: ArrayInfo((UNNAMED,) * v.ndim, v.shape[::-1], _dtype(v), {}, v.chunks and v.chunks[::-1])
                    for name, v in items.items()
                }

            def read(name: str, box: Box) -> NDArray[Any]:
                with calling_hdf5():
                    values = np.asarray(items[name][box[::-1] or ...]).T
                values = values["real"] + 1j * values["imag"] if values.dtype.names else values
                return values.astype(arrays[name].dtype, copy=False)

            yield Contents(arrays, read)


def _class(item: Any) -> str:
    kind = item.attrs.get("MATLAB_class", b"")
    return kind.decode() if isinstance(kind, bytes) else str(kind)


def _is_array(name: str, item: Any) -> bool:
    plain = hasattr(item, "shape") and not name.startswith("#") and "MATLAB_empty" not in item.attrs
    return plain and _class(item) in _NUMERIC


def _dtype(item: Any) -> np.dtype[Any]:
    if item.dtype.names:
        return np.result_type(item.dtype["real"], np.complex64)
    return np.dtype(bool if _class(item) == "logical" else item.dtype)


@functools.lru_cache(maxsize=1)
def _load(storage: Storage, entry: Entry) -> dict[str, NDArray[Any]]:
    try:
        import scipy.io
    except ImportError as error:
        hint = "pip install 'chunkline[matlab]'"
        raise ConfigError("MATLAB files before version 7.3 need scipy", hint=hint) from error
    try:
        with storage.open(entry.url, entry.size) as file:
            classes = {name: kind for name, _, kind in scipy.io.whosmat(file)}
            file.seek(0)
            loaded = scipy.io.loadmat(file)
    except (OSError, ValueError, TypeError, zlib.error, scipy.io.matlab.MatReadError) as error:
        raise damaged(f"it is truncated or damaged: {error}") from error
    arrays = dict(_flatten(loaded))
    # MATLAB saves a double array of whole numbers in the narrowest type that holds them.
    types = {"double": np.float64, "single": np.float32, "logical": np.bool_}
    return {
        name: array.astype(types[classes[name]]) if classes.get(name) in types and array.dtype.kind in "iu" else array
        for name, array in arrays.items()
    }


def _flatten(items: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, NDArray[Any]]]:
    for name, value in items.items():
        if name.startswith("__") or not isinstance(value, np.ndarray):
            continue
        if value.dtype.names and value.size == 1:
            yield from _flatten({field: value[field].item() for field in value.dtype.names}, f"{prefix}{name}/")
        elif value.dtype.kind in "biufc" and value.size:
            yield prefix + name, value
