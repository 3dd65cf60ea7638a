"""Telling a source's format from its content."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pipeline import DataError, Entry, Storage, urls
from stages.fetch.netcdf3 import ClassicNetCDF
from stages.fetch.netcdf4 import NetCDF4
from stages.fetch.reader import Reader
from stages.fetch.zarr_store import Zarr

READERS: dict[str, type[Reader]] = {"netcdf3": ClassicNetCDF, "netcdf4": NetCDF4, "zarr": Zarr}


def detect(storage: Storage, entry: Entry) -> str:
    if entry.is_folder:
        if not is_zarr(storage, entry.url):
            raise DataError(
                "it is a folder, but not a zarr group",
                hint=f"for the files in it, write {urls.redact(entry.url)}/*.nc",
            )
        return "zarr"
    head = storage.read(entry.url, 0, min(entry.size, 16)) if entry.size else b""
    for name, reader in READERS.items():
        if reader.recognises(head):
            return name
    cause = f"it is neither netCDF nor zarr (it starts with {head[:8]!r})" if head else "it is empty"
    raise DataError(cause, hint="download it again, or narrow the pattern so that it does not match")


def is_zarr(storage: Storage, url: str) -> bool:
    return any(storage.read_if_present(f"{url}/{name}") for name in ("zarr.json", ".zgroup"))


@contextlib.contextmanager
def naming(entry: Entry) -> Iterator[None]:
    """Put the file's name before any complaint about its data."""
    try:
        yield
    except DataError as error:
        error.message, error.field = f"{urls.redact(entry.url)}: {error.message}", error.field or "url"
        raise
    except FileNotFoundError as error:
        raise DataError(f"{urls.redact(entry.url)} has gone since the run was planned", hint="run again") from error
