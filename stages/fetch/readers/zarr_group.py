"""Zarr groups, version 2 or 3."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from pipeline import ArrayInfo, Entry, ReferencedGroup, References, Storage, ZarrGroup, urls
from stages.fetch.readers import anemoi
from stages.sources.chunked import ChunkedStore
from stages.sources.files import is_zarr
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
    if urls.is_web(url):  # it cannot be listed
        return []
    markers = [entry.url for name in (".zgroup", "zarr.json") for entry in storage.glob(f"{url}/*/{name}")]
    groups = [own for own in markers if own.endswith(".zgroup") or b'"group"' in storage.read(own)]
    return sorted(own.split("/")[-2] for own in groups)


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
        "mean and deviation, unless `per` names their axis; without `format: zarr` and `variables: [data]`, each "
        "is a variable of its own"
    ]


def _inherited(storage: Storage, group: ZarrGroup) -> dict[str, ZarrGroup]:
    """The coordinates that a group within a store takes from its parents, each with the parent that has it."""
    found: dict[str, ZarrGroup] = {}
    url = group.url
    while ".zarr/" in url or (urls.is_local(url) and not group.ours):
        url = url.rpartition("/")[0]
        if not url or not is_zarr(storage, url):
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
