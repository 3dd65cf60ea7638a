"""Any zarr group, version 2 or 3, as named arrays of stored numbers."""

from __future__ import annotations

import base64
import json
import struct
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.sharded import Box, ShardedArray
from pipeline.arrays.shards import ShardFormat
from pipeline.errors import DataError, PipelineError
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.failures import attempt

if TYPE_CHECKING:
    import zarr

FORMAT_ATTR = "chunkline_format"
"""The group attribute that marks one of our stores, and gives its format version."""
AXIS_ATTR = "chunkline_sample_axis"
FORMAT = 1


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

    def __init__(self, storage: Storage, url: str) -> None:
        self.url = url
        group = _open(storage, url)
        self.attrs: dict[str, Any] = dict(group.attrs)
        self.ours = FORMAT_ATTR in self.attrs
        if self.attrs.get(FORMAT_ATTR, FORMAT) > FORMAT:
            raise DataError(
                f"{urls.redact(url)} has store format {self.attrs[FORMAT_ATTR]}; this release reads up to {FORMAT}",
                hint="upgrade chunkline",
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about files in the folder that are not zarr's
            self._arrays = dict(sorted(attempt("read", url, lambda: list(group.arrays()))))
        self.arrays = {name: self._describe(name, array) for name, array in self._arrays.items()}
        self._direct: dict[str, ShardedArray] = {}
        for name in self._arrays if self.ours else ():
            if form := ShardFormat.parse(self.metadata(name)):
                self._direct[name] = ShardedArray(storage, f"{url}/{name}", form)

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
        if name in self._direct:
            out = np.empty([part.stop - part.start for part in box], self.arrays[name].dtype)
            self._direct[name].read_into(box, out)
            return out
        array = self._arrays[name]
        return np.asarray(attempt("read", f"{self.url}/{name}", lambda: array[box]))

    def direct(self, name: str) -> ShardedArray | None:
        """The fast reader of an array, if it has one."""
        return self._direct.get(name)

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


def open_store(storage: Storage, url: str) -> Any:
    """A read-only zarr store at a URL, for zarr or xarray to open."""
    from zarr.storage import FsspecStore, LocalStore

    if urls.is_local(url):
        return LocalStore(url, read_only=True)
    system, path = storage.filesystem(url)
    if not system.async_impl:
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

        system = AsyncFileSystemWrapper(system, asynchronous=True)
    else:  # zarr runs its own event loop, so it needs its own connection
        options = {**system.storage_options, "asynchronous": True, "skip_instance_cache": True}
        system = type(system)(*system.storage_args, **options)
    return FsspecStore(system, read_only=True, path=path)


def _open(storage: Storage, url: str) -> zarr.Group:
    import zarr

    def request() -> zarr.Group:
        store = open_store(storage, url)
        group = zarr.open_group(store, mode="r")
        if FORMAT_ATTR in group.attrs or not store.supports_listing or urls.scheme(url).startswith("http"):
            return group
        # Consolidated metadata goes stale when rows are appended; each array's own is the truth.
        return zarr.open_group(store, mode="r", use_consolidated=False)

    try:
        return attempt("read", url, request)
    except (FileNotFoundError, PipelineError) as error:
        if not any(storage.read_if_present(f"{url}/{name}") for name in ("zarr.json", ".zgroup")):
            raise DataError(
                f"there is no zarr group at {urls.redact(url)}",
                hint="give the folder that holds zarr.json or .zgroup",
            ) from error
        raise
