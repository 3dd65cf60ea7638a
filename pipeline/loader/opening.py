"""From what `ShardedDataset` is given to the arrays that it reads."""

from __future__ import annotations

import os
from typing import Any

from pipeline.arrays.groups import ArrayGroup
from pipeline.cache import leases
from pipeline.errors import ConfigError
from pipeline.storage import urls
from pipeline.storage.access import Options, Storage
from pipeline.storage.quota import DiskCache
from pipeline.zarr.group import ZarrGroup


def open_group(
    given: Any,
    cache: str | os.PathLike[str] | None,
    storage: Options | Storage | None,
    disk_cache: DiskCache | None,
    reader: object,
) -> ArrayGroup:
    """`gc` spares the stores behind them while `reader` lives. A group that is given has its job's lease."""
    if isinstance(given, str | os.PathLike | ArrayGroup):
        if cache is not None:
            raise ConfigError("`cache` is for a stage, and none is given", hint="for downloads, set `disk_cache`")
        if isinstance(given, ArrayGroup):
            return given
        storage, url = Storage(storage), urls.absolute(given)
        leases.hold_for(reader, storage, [url])
        return ZarrGroup(storage, url, disk_cache)
    # Stages bring xarray, which would cost a program that reads a URL half a second and 50 MB.
    from pipeline.execution.api import open_stage

    return open_stage(given, cache, storage, disk_cache, reader)
