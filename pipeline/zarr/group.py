"""Any zarr group, version 2 or 3, as named arrays of stored numbers."""

from __future__ import annotations

import base64
import functools
import json
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.arrays.boxes import Box, BoxReader, Fetched
from pipeline.arrays.groups import ArrayGroup, ArrayInfo
from pipeline.errors import DataError, PipelineError
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.direct import RangeReader
from pipeline.storage.failures import attempt
from pipeline.storage.mirror import Mirror
from pipeline.zarr.marks import AXIS_ATTR, FORMAT, FORMAT_ATTR, REPAIR, SEAL_ATTR, is_written, seal_holds, without_marks
from pipeline.zarr.sharded import ShardedArray
from pipeline.zarr.shards import ShardFormat, is_whole

if TYPE_CHECKING:
    import zarr


class ZarrGroup(ArrayGroup):
    """The arrays directly in a group. Ours take a fast path that treats a missing chunk as damage."""

    def __init__(self, storage: Storage, url: str, disk_cache: str | None = None) -> None:
        self.url = url
        self._arguments = storage, url, disk_cache
        mirrored = disk_cache and not urls.is_local(url)
        reader = Mirror(storage, disk_cache or "", is_whole) if mirrored else RangeReader(storage)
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
        self._direct: dict[str, ShardedArray | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens the group for itself."""
        return ZarrGroup, self._arguments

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

    def reader(self, name: str) -> BoxReader:
        dtype = self.arrays[name].dtype  # describing an array refuses the pickle codec
        return self.direct(name) or Fetched(functools.partial(self._read_with_zarr, name), dtype)

    def direct(self, name: str) -> ShardedArray | None:
        """The fast reader of an array, if it has one."""
        if name not in self._direct:
            form = ShardFormat.parse(self.metadata(name)) if self.ours else None
            self._direct.setdefault(name, ShardedArray(self._reader, f"{self.url}/{name}", form) if form else None)
        return self._direct[name]

    def _read_with_zarr(self, name: str, box: Box) -> Any:
        try:
            return self._arrays[name][box]
        except PipelineError:
            raise
        except Exception as error:  # each codec has its own
            rows = ", ".join(f"{part.start}:{part.stop}" for part in box)
            message = f"{urls.redact(self.url)}/{name} is damaged within [{rows}]: {error}"
            raise DataError(message, hint=REPAIR if self.ours else "copy or write the store again") from error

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


def _is_ours(reader: RangeReader, url: str, group: zarr.Group) -> bool:
    seal = group.attrs.get(SEAL_ATTR)
    return bool(seal) and group.metadata.zarr_format == 3 and seal_holds(str(seal), reader.read(f"{url}/zarr.json"))


def _open(reader: RangeReader, url: str) -> tuple[zarr.Group, bool]:
    import zarr

    from pipeline.zarr.store import ReadOnlyStore

    def request() -> tuple[zarr.Group, bool]:
        store = ReadOnlyStore(reader, url)
        group = zarr.open_group(store, mode="r")
        if _is_ours(reader, url, group):
            store.was_written = is_written
            return group, True
        if urls.scheme(url).startswith("http"):  # it cannot be listed
            return group, False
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
