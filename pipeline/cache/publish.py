"""Copying a finished result out of the cache, to a place that outlives it."""

from __future__ import annotations

import os

from pipeline.cache import contents, leases
from pipeline.cache.cache import Cache, Record
from pipeline.cache.verify import Item, items
from pipeline.errors import ConfigError, DataError
from pipeline.storage import urls

_OPENERS = ("zarr.json", "model.json")  # written last, so that a copy that was cut short does not open


def publish(cache: Cache, folder: str, manifest: Record, url: str) -> int:
    """Copy a result, checking each object on the way; returns its bytes. Repeating it finishes or confirms a copy.

    Nothing is linked, since linked files share their damage, and nothing at `url` is ever replaced.
    """
    if urls.contains(_real(cache.url), _real(url)):
        raise ConfigError(f"{urls.redact(url)} lies inside the cache", hint="give a place outside it, which gc spares")
    storage = cache.storage
    with leases.holding(cache, {"keys": [manifest["key"]], "families": []}):
        leases.wait_for_collection(cache)
        work = {item.name.partition("/")[2]: item for item in items(cache, folder, manifest)}
        if storage.exists(url) and not storage.stat(url).is_folder:
            raise _occupied(url, url.rpartition("/")[2])
        present = {entry.url[len(url) + 1 :] for entry in storage.walk(url)}

        def compare(name: str) -> None:
            if name not in work or work[name].fault(storage.read_if_present(f"{url}/{name}")):
                raise _occupied(url, name)

        def copy(name: str) -> None:
            if not storage.create(f"{url}/{name}", _read(cache, folder, work[name])):
                compare(name)

        contents.for_each(cache, compare, sorted(present))
        absent = [name for name in work if name not in present]
        contents.for_each(cache, copy, [name for name in absent if name not in _OPENERS])
        contents.for_each(cache, copy, [name for name in absent if name in _OPENERS])
    return sum(item.size for item in work.values())


def _read(cache: Cache, folder: str, item: Item) -> bytes:
    source = f"{cache.url}/{folder}/{item.name}"
    data = cache.storage.read_if_present(source)
    if (problem := item.fault(data)) or data is None:
        hint = "run `pipeline verify CATALOG --repair` and `pipeline run`, then publish again"
        raise DataError(f"{urls.redact(source)} {problem}", hint=hint)
    return data


def _occupied(url: str, name: str) -> ConfigError:
    return ConfigError(f"{urls.redact(url)} holds something else ({name})", hint="give a new or empty folder")


def _real(url: str) -> str:
    return os.path.realpath(url) if urls.is_local(url) else url
