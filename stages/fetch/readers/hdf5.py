"""HDF5: netCDF-4, whose axes have names, and plain files, whose axes must be declared."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, Entry, Storage, suggest, urls
from stages.sources.hdf5 import SIGNATURE, calling_hdf5, opened
from stages.sources.reader import UNNAMED, Box, Contents, Reader, meaning

_GROUP = "group"
_PAGE, _ALIGNED_BYTES = 4096, 1 << 20


class HDF5(Reader):
    """Plain HDF5. Groups that hold alike datasets are samples, as in PDEBench; other groups are folders."""

    group: str | None = None
    """Read this group instead of the root."""

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with opened(storage, entry) as file:
            with calling_hdf5():
                contents = _plain(self._root(file, lambda group: [k for k in group if _is_group(group, k)]))
            yield contents

    def _root(self, group: Any, subgroups: Any) -> Any:
        for name in filter(None, (self.group or "").split("/")):
            if name not in subgroups(group):
                raise DataError(f"it has no group '{name}'", hint=suggest(name, subgroups(group), "groups"))
            group = group[name]
        return group


class NetCDF4(HDF5):
    """netCDF-4. A file whose datasets have no dimension scales is read as plain HDF5."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return any(head[start : start + 8] == SIGNATURE for start in (0, 512, 1024, 2048))

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        import h5netcdf

        with opened(storage, entry) as file:
            with calling_hdf5():
                root = self._root(file, lambda group: [key for key in group if _is_group(group, key)])
                named = "_NCProperties" in file.attrs or any(
                    "DIMENSION_LIST" in root[key].attrs for key in root if not _is_group(root, key)
                )
                if named:
                    view = h5netcdf.File(file, "r", decode_vlen_strings=True, phony_dims="sort")
                    contents = _named(self._root(view, lambda group: list(group.groups)), root)
                else:
                    contents = _plain(root)
            yield contents


def _named(group: Any, datasets: Any) -> Contents:
    """One group, as h5netcdf and as h5py present it."""
    variables = {name: group.variables[name] for name in group.variables}
    if not any(variable.ndim for variable in variables.values()) and group.groups:
        raise DataError(
            f"its variables lie in groups ({', '.join(list(group.groups)[:5])}), not at its root",
            hint=f"on fetch, add `format: {{use: netcdf4, group: {next(iter(group.groups))}}}`",
        )
    arrays = {name: _describe(item, item.dimensions) for name, item in variables.items()}

    def read(name: str, box: Box) -> NDArray[Any]:
        with calling_hdf5():
            # netCDF pads a variable that is shorter than its unlimited axis, and may rename one named after an axis.
            if arrays[name].dtype.kind in "iuf" and name not in group.dimensions:
                dataset = datasets.get(name)
                if getattr(dataset, "shape", None) == arrays[name].shape:
                    return _values(dataset, box)
            return np.asarray(variables[name][box or ...])

    return Contents(arrays, read, _attrs(group))


def _values(dataset: Any, box: Box) -> NDArray[Any]:
    """Many numbers are read into memory that starts on a page.

    numpy's starts 16 bytes into one, and from a file's aligned data to there AMD's processors copy five times slower.
    """
    shape = [len(range(*part.indices(length))) for part, length in zip(box, dataset.shape, strict=False)]
    size = math.prod(shape) * dataset.dtype.itemsize
    if dataset.dtype.kind not in "iuf" or size < _ALIGNED_BYTES:
        return np.asarray(dataset[box or ...])
    memory = np.empty(size + _PAGE, np.uint8)
    out: NDArray[Any] = memory[-memory.ctypes.data % _PAGE :][:size].view(dataset.dtype).reshape(shape)
    dataset.read_direct(out, box)
    return out


def _plain(root: Any) -> Contents:
    keys = sorted(root, key=urls.natural_key)
    samples = [key for key in keys if _is_group(root, key)]
    # Numbered groups, as 0000, 0001 or run_1, run_2. A group that differs from the first fails as it is read.
    if not samples or len({key.rstrip("0123456789") for key in samples}) > 1 or not samples[0][-1].isdigit():
        samples = []
    others = set(keys) - set(samples)
    fixed = {path: item for key in keys if key in others for path, item in _walk(root, key)}
    first = root[samples[0]] if samples else {}
    stacked = {path: item for key in first for path, item in _walk(first, key)}
    taken = {*stacked, _GROUP} if samples else set()
    fixed = {f"root/{name}" if name in taken else name: item for name, item in fixed.items()}
    arrays = {name: _describe(item, [UNNAMED] * item.ndim) for name, item in fixed.items()}
    for name, item in stacked.items():
        info = _describe(item, [UNNAMED] * (item.ndim + 1))
        chunks = (1, *(info.chunks or info.shape))
        arrays[name] = ArrayInfo(info.dims, (len(samples), *info.shape), info.dtype, info.attrs, chunks)
    if samples:
        arrays[_GROUP] = ArrayInfo((UNNAMED,), (len(samples),), np.dtype(object), {})

    def read(name: str, box: Box) -> NDArray[Any]:
        if samples and name == _GROUP:
            return np.array(samples[box[0]])
        with calling_hdf5():
            if name not in stacked:
                return _values(fixed[name], box)
            out = np.empty([part.stop - part.start for part in box], arrays[name].dtype)
            model = _kind(stacked[name])
            for row, key in enumerate(samples[box[0]]):
                item = root[key].get(name)
                if _kind(item) != model:
                    raise DataError(
                        f"'{name}' is {model} in group {samples[0]}, but {_kind(item)} in group {key}",
                        hint=f"on fetch, read one group with `format: {{use: hdf5, group: '{key}'}}`",
                    )
                out[row] = item[box[1:] or ...]
            return out

    return Contents(arrays, read, {**_attrs(root), **({"coordinates": _GROUP} if samples else {})})


def _kind(item: Any) -> str:
    return "absent" if item is None else f"{item.dtype} {item.shape} {meaning(_attrs(item))}".strip()


def _is_group(parent: Any, key: str) -> bool:
    import h5py

    return parent.get(key, getclass=True) is h5py.Group


def _walk(parent: Any, key: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The datasets at or below a key. The depth is bounded, as hard links may form a cycle."""
    item = parent.get(key)
    if _is_group(parent, key) and depth < 8:
        for inner in item:
            yield from ((f"{key}/{path}", dataset) for path, dataset in _walk(item, inner, depth + 1))
    elif getattr(item, "shape", None) is not None:
        yield key, item


def _attrs(item: Any) -> Mapping[str, Any]:
    return {k: v.decode(errors="backslashreplace") if isinstance(v, bytes) else v for k, v in item.attrs.items()}


def _describe(item: Any, dims: Any) -> ArrayInfo:
    names = tuple(UNNAMED if dim.startswith("phony_dim") else dim for dim in dims)
    dtype = np.dtype(object if item.dtype is str else item.dtype)
    return ArrayInfo(names, tuple(item.shape), dtype, _attrs(item), item.chunks)
