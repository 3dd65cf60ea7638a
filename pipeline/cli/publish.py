"""`pipeline publish`."""

from __future__ import annotations

from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, COMMON, STAGE, Request, only_target, require_stored
from pipeline.errors import ConfigError
from pipeline.storage import urls
from pipeline.units import format_bytes

_FILE_SUFFIXES = (".nc", ".nc4", ".h5", ".hdf5", ".csv", ".npy", ".npz", ".pt", ".pt2", ".safetensors", ".zip")


@click.command(params=[CATALOG, STAGE, click.Argument(["url"]), *COMMON])
def publish(url: str, **options: Any) -> None:
    """Copy a store or a model to a URL that gc never touches."""
    from pipeline.cache.publish import publish as copy_out

    request = Request(**options)
    with replying(request.as_json, request.debug) as report:
        plan = request.plan()
        node = only_target(plan)
        destination = urls.absolute(url)
        if destination.lower().endswith(_FILE_SUFFIXES):
            hint = "name a folder, such as out.zarr; for netCDF, then call xarray.open_zarr(folder).to_netcdf(file)"
            raise ConfigError(f"{urls.redact(url)} names a file, but a result is a folder", hint=hint)
        size = copy_out(plan.cache, node.folder, require_stored(node, plan), destination)
        report |= {"stage": node.name, "key": node.key, "url": urls.redact(destination), "bytes": size}
    if not request.as_json:
        print(f"Published '{node.name}' ({format_bytes(size)}) to {report['url']}")
