"""Any zarr group, version 2 or 3, as named arrays of stored numbers."""

from __future__ import annotations

import base64
import functools
import itertools
import json
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.arrays.boxes import Box, BoxReader, Errand, Fetched
from pipeline.arrays.groups import ArrayGroup, ArrayInfo
from pipeline.arrays.transfers import Transfer
from pipeline.arrays.views import Rearranged
from pipeline.core.tables import Run
from pipeline.errors import DataError, PipelineError
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.direct import RangeReader
from pipeline.storage.entries import Entry
from pipeline.storage.failures import attempt
from pipeline.storage.mirror import range_reader
from pipeline.storage.outages import OutageWarning
from pipeline.storage.quota import DiskCache
from pipeline.zarr.chunked import ChunkedArray
from pipeline.zarr.encoding import Encoding, Unsupported
from pipeline.zarr.marks import (
    AXIS_ATTR,
    FORMAT,
    FORMAT_ATTR,
    SEAL_ATTR,
    damaged,
    is_written,
    seal_holds,
    without_marks,
)
from pipeline.zarr.versions import Listing, Versions, box_of, place_of

if TYPE_CHECKING:
    import zarr


class ZarrGroup(ArrayGroup):
    """The arrays directly in a group. In ours a missing chunk is damage, and in any other it is the fill value."""

    def __init__(self, storage: Storage, url: str, disk_cache: str | DiskCache | None = None) -> None:
        self.url = url
        self._arguments = storage, url, disk_cache
        reader = self.objects(storage.with_disk_cache(disk_cache))
        group, self.ours = _open(reader, url)
        marked: dict[str, Any] = dict(group.attrs)
        self.attrs = without_marks(marked)
        self.sample_axis = marked.get(AXIS_ATTR)
        if marked.get(FORMAT_ATTR, FORMAT) > FORMAT:
            raise DataError(
                f"{urls.redact(url)} has store format {marked[FORMAT_ATTR]}; this release reads up to {FORMAT}",
                hint="upgrade chunkline",
            )
        self._reader = reader
        self._arrays = _Members(url, group)
        self.arrays = _Described(self._arrays, self._describe)
        """Opened as they are asked for: a group may hold hundreds, each a request away."""
        self._readers: dict[str, BoxReader] = {}
        self._versions: dict[str, Versions] = group.store.versions  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens the group for itself."""
        return type(self), self._arguments

    def objects(self, storage: Storage) -> RangeReader:
        """What reads and lists the objects below `url`. A subclass may serve them from elsewhere."""
        return range_reader(storage)

    def metadata(self, name: str) -> dict[str, Any]:
        """An array's zarr metadata, as JSON types."""
        plain: dict[str, Any] = json.loads(json.dumps(self._arrays[name].metadata.to_dict(), default=str))
        return plain

    def object_of(self, name: str, key: str) -> tuple[range, ...] | None:
        """The box that the object at `key` below an array holds; None if it is not a chunk or shard."""
        place = place_of(key, self._arrays[name].ndim)
        return None if place is None else box_of(place, self._object_shape(name))

    @property
    def can_be_listed(self) -> bool:
        return self._reader.can_list(self.url)

    def empty_listing(self, name: str) -> Listing:
        return Listing(self._arrays[name].shape, self._object_shape(name))

    def _object_shape(self, name: str) -> tuple[int, ...]:
        array = self._arrays[name]
        return array.shards or array.chunks

    def objects_of(self, name: str) -> Iterator[tuple[str, Entry]]:
        """Every object below an array, with its key."""
        folder = urls.join(self.url, name)
        return ((urls.below(folder, entry.url), entry) for entry in self._reader.scan(folder))

    def objects_in_keys(self, name: str) -> Iterator[tuple[str, Entry, str]]:
        """As `objects_of`, each with the version that stands for it in a stage's key."""
        folder = urls.join(self.url, name)
        return ((urls.below(folder, entry.url), entry, own) for entry, own in self._reader.scan_for_keys(folder))

    def versions(self, name: str) -> Versions:
        """What holds the objects of another tool's array to the versions that they had when they were first read."""
        if name not in self._versions:
            new = Versions(urls.join(self.url, name), self._arrays[name].shape, self._object_shape(name))
            self._versions.setdefault(name, new)
        return self._versions[name]

    def expect(self, name: str, listing: Listing) -> None:
        """From now on, an object of an array that is not as it was listed is an error."""
        self.versions(name).expect(listing, self._reader.listed_version)

    def has_any(self, name: str, axis: int, step: int) -> bool:
        """Whether any chunk is there that holds one step of an array's axis."""
        reader, errand, array = self.reader(name), Errand(), self._arrays[name]
        runs = [[Run(step, 1, 1, 0, 0) if a == axis else Run(0, n, 1, 0, 0)] for a, n in enumerate(array.shape)]
        reader.ask(Transfer(runs, np.empty(1, reader.dtype)), errand)
        ((provider, transfers),) = errand.transfers.items()
        if isinstance(provider, ChunkedArray):
            return provider.has_any(transfers)
        versions = self.versions(name)
        along = [[step // versions.object_shape[a]] if a == axis else range(n) for a, n in enumerate(versions.counts)]
        keys = map(array.metadata.encode_chunk_key, itertools.product(*along))
        return any(self._reader.listed_version(urls.join(self.url, f"{name}/{key}")) is not None for key in keys)

    def reader(self, name: str) -> BoxReader:
        if name not in self._readers:
            self._readers.setdefault(name, self._open_reader(name))
        return self._readers[name]

    def direct(self, name: str) -> BoxReader | None:
        """The reader of an array, if the core decodes it."""
        return None if isinstance(reader := self.reader(name), Fetched) else reader

    def _open_reader(self, name: str) -> BoxReader:
        info, url = self.arrays[name], urls.join(self.url, name)  # describing an array refuses the pickle codec
        try:
            if "::" in url:
                raise Unsupported("a chained URL")
            versions = None if self.ours else self.versions(name)
            encoding = Encoding.of(self.metadata(name), info.dtype, self._arrays[name].fill_value)
        except Unsupported as unsupported:
            dtype = info.dtype.newbyteorder("=") if info.dtype.kind in "iufc" else info.dtype
            slow = Fetched(functools.partial(self._read_with_zarr, name), dtype, info.chunks)
            slow.is_remote = self._reader.is_remote(url)
            slow.caveat = (
                f"'{name}' in {urls.redact(self.url)} uses {unsupported}, so zarr-python decodes it, in whole chunks "
                "and several times more slowly; a copy made by `fetch` would be read at full speed"
            )
            return slow
        array = ChunkedArray(self._reader, url, encoding, info.shape, versions)
        return array if encoding.order == tuple(sorted(encoding.order)) else Rearranged(array, encoding.order)

    def _read_with_zarr(self, name: str, box: Box) -> Any:
        try:
            return self._arrays[name][box]
        except PipelineError:
            raise
        except Exception as error:  # each codec has its own
            rows = ", ".join(f"{part.start}:{part.stop}" for part in box)
            raise damaged(urls.join(self.url, name), f"within [{rows}], {error}", self.ours) from error

    def _describe(self, name: str, array: zarr.Array[Any]) -> ArrayInfo:
        attrs: dict[str, Any] = dict(array.attrs)
        metadata = self.metadata(name)
        codecs = json.dumps([metadata.get(part) for part in ("codecs", "filters", "compressor")])
        if "pickle" in codecs.lower():
            raise DataError(
                f"'{name}' in {urls.redact(self.url)} uses the pickle codec, which can run any code",
                hint="rewrite the array with a numeric or string type",
            )
        named = attrs.pop("_ARRAY_DIMENSIONS", None) or metadata.get("dimension_names") or [None] * array.ndim
        # Unnamed arrays are taken to share their first axis and no other.
        dims = tuple(dim or (f"{name}_dim_{i}" if i else "dim_0") for i, dim in enumerate(named))
        fill = attrs.get("_FillValue")
        if isinstance(fill, str) and array.dtype.kind == "f" and fill.endswith("="):
            attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(fill))[0]  # xarray's spelling in v3
        if metadata["zarr_format"] == 2 and metadata["fill_value"] is not None and array.dtype.kind in "iuf":
            # In version 2 the fill doubles as the missing-value marker, but zarr's default of 0 is ambiguous.
            marker = "_FillValue" if array.fill_value != 0 else "zero_fill"
            attrs.setdefault(marker, array.fill_value)
        return ArrayInfo(dims, array.shape, np.dtype(array.dtype), attrs, array.chunks)


class _Members(Mapping[str, "zarr.Array[Any]"]):
    def __init__(self, url: str, group: zarr.Group) -> None:
        self._url, self._group = url, group
        self._opened: dict[str, zarr.Array[Any]] = {}
        self._names: list[str] | None = None

    def __getitem__(self, name: str) -> zarr.Array[Any]:
        import zarr

        if name not in self._opened:
            member = self._open(lambda: self._group.get(name)) if name and self._names is None else None
            if not isinstance(member, zarr.Array):
                raise KeyError(name)
            self._opened[name] = member
        return self._opened[name]

    def __iter__(self) -> Iterator[str]:
        if self._names is None:
            self._opened.update(self._open(lambda: list(self._group.arrays())))
            self._names = sorted(self._opened)
        return iter(self._names)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _open(self, request: Callable[[], Any]) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about files in the folder that are not zarr's
            warnings.simplefilter("default", OutageWarning)
            return attempt("read", self._url, request)


class _Described(Mapping[str, ArrayInfo]):
    def __init__(self, members: _Members, describe: Callable[[str, zarr.Array[Any]], ArrayInfo]) -> None:
        self._members, self._describe = members, describe
        self._known: dict[str, ArrayInfo] = {}

    def __getitem__(self, name: str) -> ArrayInfo:
        if name not in self._known:
            self._known[name] = self._describe(name, self._members[name])
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def _is_ours(reader: RangeReader, url: str, group: zarr.Group) -> bool:
    seal = group.attrs.get(SEAL_ATTR)
    return (
        bool(seal)
        and group.metadata.zarr_format == 3
        and seal_holds(str(seal), reader.read(urls.join(url, "zarr.json")))
    )


def _open(reader: RangeReader, url: str) -> tuple[zarr.Group, bool]:
    import zarr

    from pipeline.zarr.store import ReadOnlyStore

    def request() -> tuple[zarr.Group, bool]:
        store = ReadOnlyStore(reader, url)
        group = zarr.open_group(store, mode="r")
        if _is_ours(reader, url, group):
            store.was_written = is_written
            return group, True
        if not reader.can_list(url):
            return group, False
        # Consolidated metadata goes stale when rows are appended; each array's own is the truth.
        return zarr.open_group(store, mode="r", use_consolidated=False), False

    try:
        return attempt("read", url, request)
    except (FileNotFoundError, PipelineError) as error:
        if not any(reader.storage.read_if_present(urls.join(url, name)) for name in ("zarr.json", ".zgroup")):
            raise DataError(
                f"there is no zarr group at {urls.redact(url)}",
                hint="give the folder that holds zarr.json or .zgroup; other formats become one by run(Fetch(url=...))",
            ) from error
        raise
