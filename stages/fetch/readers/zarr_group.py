"""Zarr groups, version 2 or 3."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from pipeline import ArrayInfo, Entry, ReferencedGroup, References, Storage, ZarrGroup, urls
from stages.fetch.readers import anemoi
from stages.sources.chunked import ChunkedStore
from stages.sources.files import is_zarr, path_of
from stages.sources.reader import POINTERS, Contents, Reader


class Zarr(Reader):
    """A zarr group.

    It may be of version 2 or 3, sharded or not. A rectilinear chunk grid is refused.
    """

    in_place = True

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        group = ZarrGroup(storage, entry.url)
        inherited = _inherited(storage, group)
        arrays = {**group.arrays, **{n: own.arrays[n] for n, own in inherited.items()}} if inherited else group.arrays
        store = ChunkedStore(group, lambda name: inherited.get(name, group).reader(name))
        contents = _contents(store, arrays, lambda: _groups_below(storage, entry.url))
        yield replace(contents, doubts=_doubts(group))


def _groups_below(storage: Storage, url: str) -> list[str]:
    if not urls.can_be_listed(url):
        return []
    groups = storage.glob(urls.join(url, "*/.zgroup"))
    groups += [node for node in storage.glob(urls.join(url, "*/zarr.json")) if b'"group"' in storage.read(node.url)]
    return sorted(path_of(group.url).split("/")[-2] for group in groups)


def referenced(storage: Storage, references: References, path: str) -> Contents:
    """A group whose chunks lie wherever some references say."""
    group = ReferencedGroup(storage, references, path)
    return _contents(ChunkedStore(group, group.reader), group.arrays, lambda: group.groups)


def _contents(store: ChunkedStore, arrays: Mapping[str, ArrayInfo], groups: Callable[[], Sequence[str]]) -> Contents:
    attrs = store.group.attrs
    return Contents(
        arrays, lambda name, box: store.reader(name).read(box), attrs, store.versions, store=store, groups=groups
    )


def _doubts(group: ZarrGroup) -> list[str]:
    if not (names := anemoi.variable_names(group.attrs)) or anemoi.DATA not in group.arrays:
        return []
    return [
        f"it is an Anemoi dataset, whose array 'data' holds {len(names)} variables. `normalize` pools them into one "
        "mean and deviation, unless `per` names their axis; with `format: anemoi`, each is a variable of its own"
    ]


def _inherited(storage: Storage, group: ZarrGroup) -> dict[str, ZarrGroup]:
    """The coordinates that a group within a store takes from its parents, each with the parent that has it."""
    found: dict[str, ZarrGroup] = {}
    caches, path, archive = urls.split_chain(group.url)
    while ".zarr/" in path or (urls.is_local(path) and not group.ours):
        path = path.rpartition("/")[0]
        url = caches + path + archive
        if not path or not is_zarr(storage, url):
            break
        parent = ZarrGroup(storage, url)
        sizes = {dim: n for info in group.arrays.values() for dim, n in zip(info.dims, info.shape, strict=True)}
        named = {n for info in group.arrays.values() for key in POINTERS for n in str(info.attrs.get(key, "")).split()}
        for name in sorted({*sizes, *named}):
            if name in parent.arrays and name not in group.arrays and name not in found:
                info = parent.arrays[name]
                if all(sizes.get(dim) == n for dim, n in zip(info.dims, info.shape, strict=True)):
                    found[name] = parent
                    bounds = info.attrs.get("bounds", "")
                    found |= {bounds: parent} if bounds in parent.arrays and bounds not in group.arrays else {}
    return found
