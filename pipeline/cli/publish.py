"""`pipeline publish`."""

from __future__ import annotations

from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, COMMON, STAGE, Request
from pipeline.errors import ConfigError
from pipeline.storage import urls
from pipeline.units import format_bytes

_REPLACE = click.Option(["--replace"], is_flag=True, help="Put a .nc or .zarr in place of the one there, in one step.")
_FILE_SUFFIXES = (".h5", ".hdf5", ".csv", ".npy", ".npz", ".pt", ".pt2", ".safetensors", ".zip")


@click.command(params=[CATALOG, STAGE, click.Argument(["url"]), _REPLACE, *COMMON])
def publish(url: str, replace: bool, **options: Any) -> None:
    """Copy a store or a model to a URL that gc never touches. A name that ends in .nc gets netCDF.

    STAGE@ID or STAGE@TAG names a past result.
    """
    from pipeline.cache.publish import publish as copy_out
    from pipeline.zarr import files

    request = Request(**options)
    with replying(request.as_json, request.debug) as report:
        destination = urls.absolute(url)
        if destination.lower().endswith(_FILE_SUFFIXES):
            hint = "name a folder, such as out.zarr; or for netCDF, a file that ends in .nc"
            raise ConfigError(f"{urls.redact(url)} names a file, but a result is a folder", hint=hint)
        past = request.result()
        storage = past.cache.storage
        if replace or destination.lower().endswith(files.NETCDF):
            files.write_dataset(past.result.open(), destination, storage, replace)
            is_file = destination.lower().endswith(files.NETCDF)
            size = sum(entry.size for entry in ([storage.stat(destination)] if is_file else storage.walk(destination)))
        else:
            size = copy_out(past.cache, past.folder, past.manifest, destination)
        report |= {"stage": past.name, "key": past.result.key, "url": urls.redact(destination), "bytes": size}
    if not request.as_json:
        print(f"Published '{past.name}' ({format_bytes(size)}) to {report['url']}")
