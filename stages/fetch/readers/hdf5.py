"""HDF5: netCDF-4, whose axes have names, and plain files, whose axes must be declared."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, Entry, Storage, suggest, urls
from stages.fetch.readers.hdf5_links import Links
from stages.sources.hdf5 import SIGNATURE, calling_hdf5, opened
from stages.sources.reader import POINTERS, UNNAMED, Box, Contents, Reader, meaning

_GROUP = "group"
_DEEPEST = 8


class HDF5(Reader):
    """Plain HDF5. Groups that hold alike datasets are samples, as in PDEBench; other groups are folders.

    It needs `dims`. A dataset beside the samples' groups that shares a name with theirs is `root/NAME`. The files
    behind virtual datasets, links and external storage are checked, and a change of them is noticed.
    """

    group: str | None = None
    """Read this group instead of the root."""

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with opened(storage, entry) as file, contextlib.ExitStack() as stack:
            links = Links(storage, entry, stack)
            with calling_hdf5():
                contents = self._contents(file, self._root(file, links), links)
            yield contents

    def _contents(self, file: Any, root: Any, links: Links) -> Contents:
        return _plain(root, links)

    def _root(self, group: Any, links: Links) -> Any:
        for name in filter(None, (self.group or "").split("/")):
            subgroups = [key for key in group if links.is_group(group, key)]
            if name not in subgroups:
                raise DataError(f"it has no group '{name}'", hint=suggest(name, subgroups, "groups"))
            group = links.get(group, name)
        return group


class NetCDF4(HDF5):
    """netCDF-4. A file whose datasets have no dimension scales is read as plain HDF5.

    A group sees the coordinates of its parents.
    """

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return any(head[start : start + 8] == SIGNATURE for start in (0, 512, 1024, 2048))

    def _contents(self, file: Any, root: Any, links: Links) -> Contents:
        import h5netcdf

        items = (links.get(root, key) for key in root if not links.is_group(root, key))
        if "_NCProperties" not in file.attrs and not any(i is not None and "DIMENSION_LIST" in i.attrs for i in items):
            return _plain(root, links)
        group = view = h5netcdf.File(file, "r", decode_vlen_strings=True, phony_dims="sort")
        links.keep(view)  # its groups refer to it only weakly
        for name in filter(None, (self.group or "").split("/")):
            group = group.groups[name]
        return _named(group, root, links)


def _named(group: Any, datasets: Any, links: Links) -> Contents:
    """One group, as h5netcdf and as h5py present it."""
    variables = {name: group.variables[name] for name in group.variables}
    if not any(variable.ndim for variable in variables.values()) and group.groups:
        raise DataError(
            f"its variables lie in groups ({', '.join(list(group.groups)[:5])}), not at its root",
            hint=f"on fetch, add `format: {{use: netcdf4, group: {next(_groups_below(group), '...')}}}`",
        )
    described = _described(links.entry, _changed_at(links.entry), group.name) if links.entry.version else {}
    if not described:
        described |= {"attrs": _attrs(group), "arrays": {n: _describe(v, v.dimensions) for n, v in variables.items()}}
    arrays: dict[str, ArrayInfo] = dict(described["arrays"])
    own, axes = set(arrays), group.dimensions
    if group.parent is not None or group.groups:
        _inherit(group, variables, arrays)

    def read(name: str, box: Box) -> NDArray[Any]:
        with calling_hdf5():
            # netCDF pads a variable that is shorter than its unlimited axis, and may rename one named after an axis.
            if arrays[name].dtype.kind in "iuf" and name in own and (arrays[name].dims == (name,) or name not in axes):
                dataset = links.get(datasets, name)
                if getattr(dataset, "shape", None) == arrays[name].shape:
                    return links.read(dataset, box)
            return np.asarray(variables[name][box or ...])

    def sources(names: Sequence[str]) -> Mapping[str, Entry]:
        with calling_hdf5():
            return links.sources([links.get(datasets, name) for name in names if name in own])

    remarks = [f"'{name}' comes from another group" for name in arrays if name not in own]
    attrs, below = described["attrs"], list(_groups_below(group))
    return Contents(arrays, read, attrs, doubts=links.doubts, remarks=remarks, groups=below.copy, sources=sources)


@functools.lru_cache(maxsize=1024)
def _described(entry: Entry, changed_at: int, group: str) -> dict[str, Any]:
    """A place for a group's attributes, which take most of the time of opening a file, for each of its partitions."""
    return {}


def _changed_at(entry: Entry) -> int:
    """It tells a local file from an earlier one of the same size and time."""
    return os.stat(entry.url).st_ctime_ns if os.path.isfile(entry.url) else 0


def _groups_below(group: Any, depth: int = 0) -> Iterator[str]:
    """The paths of those that hold variables."""
    if depth == _DEEPEST:
        return
    for inner in group.groups.values():
        if inner.variables:
            yield inner.name.strip("/")
        yield from _groups_below(inner, depth + 1)


def _inherit(group: Any, variables: dict[str, Any], arrays: dict[str, ArrayInfo]) -> None:
    """Add what the variables refer to in other groups: by a path, or by a name that one of the group's parents has."""
    sizes = {dim: n for info in arrays.values() for dim, n in zip(info.dims, info.shape, strict=True)}
    waiting = list(arrays)
    while waiting:
        info = arrays[name := waiting.pop()]
        pointers = {key: str(info.attrs[key]) for key in POINTERS if key in info.attrs}
        for path in [*filter(None, info.dims), *" ".join(pointers.values()).replace(":", " ").split()]:
            bare = path.rpartition("/")[2]
            if bare not in arrays and (item := _find(group, path)) is not None:
                found = _describe(item, item.dimensions)
                if all(sizes.get(dim, n) == n for dim, n in zip(found.dims, found.shape, strict=True)):
                    variables[bare], arrays[bare] = item, found
                    waiting.append(bare)
        bare_pointers = {key: re.sub(r"\S*/", "", text) for key, text in pointers.items()}
        arrays[name] = replace(info, attrs={**info.attrs, **bare_pointers})


def _find(group: Any, path: str) -> Any:
    *folders, name = path.split("/")
    if not folders:  # the search ends at the group that defines an axis of that name
        while name not in group.variables and name not in group.dimensions and group.parent is not None:
            group = group.parent
        return group.variables.get(name)
    while not folders[0] and group.parent is not None:
        group = group.parent
    for folder in [folder for folder in folders if folder not in ("", ".")]:
        if (group := group.parent if folder == ".." else group.groups.get(folder)) is None:
            return None
    return group.variables.get(name)


def _plain(root: Any, links: Links) -> Contents:
    keys = sorted(root, key=urls.natural_key)
    samples = [key for key in keys if links.is_group(root, key)]
    # Numbered groups, as 0000, 0001 or run_1, run_2. A group that differs from the first fails as it is read.
    if not samples or len({key.rstrip("0123456789") for key in samples}) > 1 or not samples[0][-1].isdigit():
        samples = []
    others = set(keys) - set(samples)
    fixed = {path: item for key in keys if key in others for path, item in _walk(root, key, links)}
    first = links.get(root, samples[0]) if samples else {}
    stacked = {path: item for key in first for path, item in _walk(first, key, links)}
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
                return links.read(fixed[name], box)
            out = np.empty([part.stop - part.start for part in box], arrays[name].dtype)
            model = _kind(stacked[name])
            for row, key in enumerate(samples[box[0]]):
                item = links.get(root, f"{key}/{name}")
                if _kind(item) != model:
                    raise DataError(
                        f"'{name}' is {model} in group {samples[0]}, but {_kind(item)} in group {key}",
                        hint=f"on fetch, read one group with `format: {{use: hdf5, group: '{key}'}}`",
                    )
                out[row] = links.read(item, box[1:])
            return out

    def sources(names: Sequence[str]) -> Mapping[str, Entry]:
        with calling_hdf5():
            rows = (links.get(root, f"{key}/{name}") for name in names if name in stacked for key in samples)
            return links.sources(itertools.chain((fixed[name] for name in names if name in fixed), rows))

    attrs = {**_attrs(root), **({"coordinates": _GROUP} if samples else {})}
    return Contents(arrays, read, attrs, doubts=links.doubts, sources=sources)


def _kind(item: Any) -> str:
    return "absent" if item is None else f"{item.dtype} {item.shape} {meaning(_attrs(item))}".strip()


def _walk(parent: Any, key: str, links: Links, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The datasets at or below a key. The depth is bounded, as hard links may form a cycle."""
    item = links.get(parent, key)
    if links.is_group(parent, key) and depth < _DEEPEST:
        for inner in item:
            yield from ((f"{key}/{path}", dataset) for path, dataset in _walk(item, inner, links, depth + 1))
    elif getattr(item, "shape", None) is not None:
        yield key, item


def _attrs(item: Any) -> Mapping[str, Any]:
    return {k: v.decode(errors="backslashreplace") if isinstance(v, bytes) else v for k, v in item.attrs.items()}


def _describe(item: Any, dims: Any) -> ArrayInfo:
    names = tuple(UNNAMED if dim.startswith("phony_dim") else dim for dim in dims)
    dtype = np.dtype(object if item.dtype is str else item.dtype)
    return ArrayInfo(names, tuple(item.shape), dtype, _attrs(item), item.chunks)
