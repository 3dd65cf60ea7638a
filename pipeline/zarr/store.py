"""A read-only zarr store over `Storage`, so that zarr's requests share its options, retries and messages."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from pipeline.errors import DataError
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.direct import RangeReader
from pipeline.zarr.marks import damaged, is_written, without_marks
from pipeline.zarr.versions import Versions

if TYPE_CHECKING:
    import xarray as xr


class ReadOnlyStore(Store):
    """`was_written` tells the keys whose absence is damage. For any other, zarr goes on with its fill value."""

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, reader: RangeReader, url: str, was_written: Callable[[str], bool] | None = None) -> None:
        super().__init__(read_only=True)
        self._reader, self._url, self.was_written = reader, url, was_written
        self.versions: dict[str, Versions] = {}
        """By name, those of the arrays that must not change while they are read."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReadOnlyStore) and other._url == self._url

    def __repr__(self) -> str:
        return urls.redact(self._url)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._reader.storage, self._url, self.was_written)

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        start = stop = None
        if isinstance(byte_range, RangeByteRequest):
            start, stop = byte_range.start, byte_range.end
        elif byte_range is not None:
            start = byte_range.offset if isinstance(byte_range, OffsetByteRequest) else -byte_range.suffix
        url = urls.join(self._url, key)
        in_thread = asyncio.to_thread if urls.is_local(url) else _blocking
        versions = self.versions.get(key.partition("/")[0])
        try:
            if not versions:
                data = await in_thread(self._reader.read, url, start, stop)
                if key.endswith("zarr.json"):
                    _refuse_uneven_chunks(url, data)
                return prototype.buffer.from_bytes(data)
            part = await in_thread(self._reader.part, url, start or 0, stop)
            await in_thread(versions.check, url, part.version)
            return prototype.buffer.from_bytes(bytes(part.data))
        except FileNotFoundError:
            if versions:
                await in_thread(versions.found_absent, url)
            if self.was_written and self.was_written(key):
                raise damaged(url, "it is missing") from None
            return None

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, byte_range) for key, byte_range in key_ranges))

    async def exists(self, key: str) -> bool:
        return bool(await _blocking(self._reader.storage.exists, urls.join(self._url, key)))

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for entry in await _blocking(self._reader.storage.walk, urls.join(self._url, prefix.rstrip("/"))):
            yield urls.below(self._url, entry.url)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await _blocking(self._reader.names, urls.join(self._url, prefix.rstrip("/"))):
            yield name


def _refuse_uneven_chunks(url: str, metadata: bytes) -> None:
    """It looks before zarr-python does, which would advise switching them on, or not know them."""
    if b'"rectilinear"' not in metadata:
        return
    node = json.loads(metadata)
    members = (node.get("consolidated_metadata") or {}).get("metadata", {})
    for name, array in {"": node, **members}.items():
        if array.get("chunk_grid", {}).get("name") == "rectilinear":
            place = urls.redact(url.replace("zarr.json", name)).rstrip("/")
            raise DataError(
                f"{place} has chunks of differing sizes (a rectilinear grid), which cannot be read",
                hint="write it again with chunks of one size, as with xarray's `data.chunk(time=100).to_zarr(...)`",
            )


def _reopen(storage: Any, url: str, was_written: Callable[[str], bool] | None) -> ReadOnlyStore:
    return ReadOnlyStore(RangeReader(storage), url, was_written)


async def _blocking(function: Any, *arguments: Any) -> Any:
    # A thread for each request: asyncio's own pool has only a few, and zarr bounds how many are in flight.
    pool = ThreadPoolExecutor(1, "chunkline-worker")  # by that name, Ctrl-C does not wait for it
    try:
        return await asyncio.wrap_future(pool.submit(function, *arguments))
    finally:
        pool.shutdown(wait=False)


def open_store(
    storage: Storage, url: str, was_written: Callable[[str], bool] = is_written, **options: Any
) -> xr.Dataset:
    """One of our groups, lazily. `options` go to `xarray.open_zarr`. Reading an object that is lost is an error."""
    import xarray as xr  # the loader uses this module too, and needs no xarray

    data: xr.Dataset = xr.open_zarr(ReadOnlyStore(RangeReader(storage), url, was_written), **options)
    data.attrs = without_marks(data.attrs)
    return data
