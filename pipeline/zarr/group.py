"""Any zarr group, version 2 or 3, as named arrays of stored numbers."""

from __future__ import annotations

import base64
import itertools
import json
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import DataError, PipelineError
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.direct import RangeReader
from pipeline.storage.failures import attempt
from pipeline.storage.mirror import Mirror
from pipeline.zarr.marks import AXIS_ATTR, FORMAT, FORMAT_ATTR, SEAL_ATTR, seal_holds, without_marks
from pipeline.zarr.sharded import REPAIR, Box, ShardedArray
from pipeline.zarr.shards import ShardFormat, is_whole
from pipeline.zarr.tiles import bounds_of, touched

if TYPE_CHECKING:
    import zarr


@dataclass(frozen=True)
class ArrayInfo:
    """A variable as a file holds it, before any decoding."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: Mapping[str, Any]
    chunks: tuple[int, ...] | None = None
    """The smallest box that can be decoded alone."""

    @property
    def whole(self) -> Box:
        return tuple(slice(0, length) for length in self.shape)


def coordinate_names(arrays: Mapping[str, ArrayInfo], attrs: Mapping[str, Any]) -> set[str]:
    """The arrays that label others, by the CF conventions."""
    listed = [attrs, *(array.attrs for array in arrays.values())]
    names = {name for holder in listed for name in str(holder.get("coordinates", "")).split()}
    return {name for name, array in arrays.items() if name in names or array.dims == (name,)}


class ZarrGroup:
    """The arrays directly in a group. Ours take a fast path that treats a missing chunk as damage."""

    def __init__(self, storage: Storage, url: str, disk_cache: str | None = None) -> None:
        self.url = url
        mirrored = disk_cache and not urls.is_local(url)
        reader = Mirror(storage, disk_cache or "", is_whole) if mirrored else RangeReader(storage)
        group, self.ours = _open(reader, url)
        marked: dict[str, Any] = dict(group.attrs)
        self.attrs = without_marks(marked)
        self.sample_axis: str | None = marked.get(AXIS_ATTR)
        """That of the stage which wrote it, or wrote what it is a copy of."""
        if marked.get(FORMAT_ATTR, FORMAT) > FORMAT:
            raise DataError(
                f"{urls.redact(url)} has store format {marked[FORMAT_ATTR]}; this release reads up to {FORMAT}",
                hint="upgrade chunkline",
            )
        self._reader = reader
        self._arrays = _Members(url, group)
        self.arrays: Mapping[str, ArrayInfo] = _Described(self._arrays, self._describe)
        """Opened as they are asked for: a group may hold hundreds, each a request away."""
        self._direct: dict[str, ShardedArray | None] = {}

    def metadata(self, name: str) -> dict[str, Any]:
        """An array's zarr metadata, as JSON types."""
        plain: dict[str, Any] = json.loads(json.dumps(self._arrays[name].metadata.to_dict(), default=str))
        return plain

    def object_of(self, name: str, key: str) -> tuple[range, ...] | None:
        """The box that the object at `key` below an array holds; None if it is not a chunk or shard."""
        array = self._arrays[name]
        numbers = key.removeprefix("c").lstrip("./").replace(".", "/").split("/")
        if len(numbers) != array.ndim or not all(number.isdigit() for number in numbers):
            return None
        steps = array.shards or array.chunks
        return tuple(range(int(i) * step, (int(i) + 1) * step) for i, step in zip(numbers, steps, strict=True))

    def read(self, name: str, box: Box) -> NDArray[Any]:
        if direct := self.direct(name):
            out = np.empty([part.stop - part.start for part in box], self.arrays[name].dtype)
            direct.read_into(box, out)
            return out
        array, _ = self._arrays[name], self.arrays[name]  # describing it refuses the pickle codec
        if self.ours and self._lacks_chunk(name, box):
            raise DataError(f"{urls.redact(self.url)}/{name} is damaged: a chunk of it is missing", hint=REPAIR)
        try:
            return np.asarray(array[box])
        except PipelineError:
            raise
        except Exception as error:  # each codec has its own
            rows = ", ".join(f"{part.start}:{part.stop}" for part in box)
            message = f"{urls.redact(self.url)}/{name} is damaged within [{rows}]: {error}"
            raise DataError(message, hint=REPAIR if self.ours else "copy or write the store again") from error

    def direct(self, name: str) -> ShardedArray | None:
        """The fast reader of an array, if it has one."""
        if name not in self._direct:
            form = ShardFormat.parse(self.metadata(name)) if self.ours else None
            self._direct.setdefault(name, ShardedArray(self._reader, f"{self.url}/{name}", form) if form else None)
        return self._direct[name]

    def _lacks_chunk(self, name: str, box: Box) -> bool:
        """For our coordinates and static variables, which zarr would fill in silently."""
        array = self._arrays[name]
        chunks = touched(bounds_of(box), array.shards or array.chunks)
        places = itertools.product(*(range(part.start, part.stop) for part in chunks))
        keys = (array.metadata.encode_chunk_key(place) for place in places)
        return not all(self._reader.storage.exists(f"{self.url}/{name}/{key}") for key in keys)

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


def open_store(storage: Storage | RangeReader, url: str) -> Any:
    """A read-only zarr store at a URL, for zarr or xarray to open."""
    from zarr.storage import LocalStore

    from pipeline.zarr.store import RemoteStore

    if urls.is_local(url):
        return LocalStore(url, read_only=True)
    return RemoteStore(RangeReader(storage) if isinstance(storage, Storage) else storage, url)


def _is_ours(reader: RangeReader, url: str, group: zarr.Group) -> bool:
    seal = group.attrs.get(SEAL_ATTR)
    return bool(seal) and group.metadata.zarr_format == 3 and seal_holds(str(seal), reader.read(f"{url}/zarr.json"))


def _open(reader: RangeReader, url: str) -> tuple[zarr.Group, bool]:
    import zarr

    def request() -> tuple[zarr.Group, bool]:
        store = open_store(reader, url)
        group = zarr.open_group(store, mode="r")
        if (ours := _is_ours(reader, url, group)) or urls.scheme(url).startswith("http"):
            return group, ours
        # Consolidated metadata goes stale when rows are appended; each array's own is the truth.
        return zarr.open_group(store, mode="r", use_consolidated=False), False

    try:
        return attempt("read", url, request)
    except (FileNotFoundError, PipelineError) as error:
        if not any(reader.storage.read_if_present(f"{url}/{name}") for name in ("zarr.json", ".zgroup")):
            raise DataError(
                f"there is no zarr group at {urls.redact(url)}",
                hint="give the folder that holds zarr.json or .zgroup; other formats become one by run(Fetch(url=...))",
            ) from error
        raise
