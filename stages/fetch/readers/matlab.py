"""MATLAB files. Arrays keep the shape that MATLAB shows; a structure's fields are named `structure/field`."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, ConfigError, Entry, PipelineError, Storage, limits
from stages.sources.hdf5 import SIGNATURE, calling_hdf5, opened
from stages.sources.reader import UNNAMED, Box, Contents, Reader, damaged
from stages.sources.sizes import MOST_DEFLATED

_NUMERIC = {"double", "single", "logical", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


class Matlab(Reader):
    """Version 7.3, which is HDF5, streams. Older versions, whose arrays are below 2 GB, are loaded whole.

    It needs `dims`, and for older versions `chunkline[matlab]`. Cell arrays, sparse matrices, objects and arrays of
    structures are left out, with a warning. scipy, which reads the older versions, can crash on a damaged file that
    was saved without compression.
    """

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return head.startswith(b"MATLAB")

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        if entry.size < 520 or storage.read(entry.url, 512, 520) != SIGNATURE:
            loaded, others = _load(storage, entry)
            yield replace(Contents.of(loaded), doubts=_left_out(others))
            return
        with opened(storage, entry) as file:
            items: dict[str, Any] = {}
            with calling_hdf5():
                file.visititems(lambda name, item: items.update({name: item} if _is_array(name, item) else {}))
                unread: list[str] = []
                file.visititems(lambda name, item: unread.append(name) if _is_unread(name, item) else None)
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

            yield Contents(arrays, read, doubts=_left_out(unread))


def _class(item: Any) -> str:
    kind = item.attrs.get("MATLAB_class", b"")
    return kind.decode() if isinstance(kind, bytes) else str(kind)


def _is_array(name: str, item: Any) -> bool:
    plain = hasattr(item, "shape") and not name.startswith("#") and "MATLAB_empty" not in item.attrs
    return plain and _class(item) in _NUMERIC


def _is_unread(name: str, item: Any) -> bool:
    """A cell array, a sparse matrix, an object, or a field of an array of structures, which has no class."""
    if name.startswith("#") or "MATLAB_empty" in item.attrs or "MATLAB_sparse" in item.parent.attrs:
        return False
    return "MATLAB_sparse" in item.attrs or _class(item) not in {*_NUMERIC, "char", "struct"}


def _left_out(names: Sequence[str]) -> list[str]:
    listed = ", ".join(f"'{name}'" for name in names[:5]) + (", ..." if names[5:] else "")
    what = "cell arrays, sparse matrices, objects and arrays of structures are not read; save them as plain arrays"
    return [f"{listed} {'are' if names[1:] else 'is'} left out: {what}"] if names else []


def _dtype(item: Any) -> np.dtype[Any]:
    if item.dtype.names:
        return np.result_type(item.dtype["real"], np.complex64)
    return np.dtype(bool if _class(item) == "logical" else item.dtype)


@functools.lru_cache(maxsize=1)
def _load(storage: Storage, entry: Entry) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """The arrays, and the names of what else may hold data."""
    try:
        import scipy.io
    except ImportError as error:
        hint = "pip install 'chunkline[matlab]'"
        raise ConfigError("MATLAB files before version 7.3 need scipy", hint=hint) from error
    try:
        with storage.open(entry.url, entry.size) as file:
            with contextlib.suppress(TypeError):  # scipy cannot list a file with a string or a table, but loads it
                _check_claims(scipy.io.whosmat(file), entry.size)
            file.seek(0)
            found = dict(_flatten(scipy.io.loadmat(file)))
            # MATLAB saves a double array of whole numbers in the narrowest type that holds them. scipy restores
            # the type only at the price of imaginary parts, so just the variables that need it are read again.
            narrow = [name for name, array in found.items() if array is not None and array.dtype.kind in "iu"]
            if narrow:
                file.seek(0)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
                    tops = {name.partition("/")[0] for name in narrow}
                    typed = dict(_flatten(scipy.io.loadmat(file, mat_dtype=True, variable_names=tops)))
                found |= {name: typed[name] for name in narrow}
    except (PipelineError, FileNotFoundError):
        raise
    except Exception as error:  # scipy fails in whatever way the damage leads it to
        raise damaged(f"it is truncated or damaged: {error}") from error
    arrays = {name: array for name, array in found.items() if array is not None}
    return arrays, [name for name in found if name not in arrays]


def _check_claims(variables: Sequence[tuple[str, tuple[int, ...], str]], size: int) -> None:
    """scipy makes room for a variable before it reads it. Outside a sparse matrix, each value takes a byte."""
    total = 0
    for name, shape, kind in variables:
        if kind in ("sparse", "logical"):  # a sparse matrix of flags is called logical too
            continue
        if math.prod(shape) > MOST_DEFLATED * size:
            raise damaged(f"it is truncated or damaged: '{name}' claims the shape {shape} in {size:,} bytes")
        total += math.prod(shape) * (np.dtype(kind).itemsize if kind in _NUMERIC else 1)
    limits.check_bytes(total, "loading it whole", "save it in MATLAB with -v7.3, which is read in parts")


def _flatten(items: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, NDArray[Any] | None]]:
    """None stands for what is no plain array. Text and empty arrays are passed over."""
    for name, value in items.items():
        plain = type(value) is np.ndarray  # objects are of a subclass, and their fields are MATLAB's own business
        if name.startswith("__") or value is None or (plain and (not value.size or value.dtype.kind in "SU")):
            continue
        if plain and value.dtype.names and value.size == 1:
            yield from _flatten({field: value[field].item() for field in value.dtype.names}, f"{prefix}{name}/")
        else:
            yield prefix + name, value if plain and value.dtype.kind in "biufc" else None
