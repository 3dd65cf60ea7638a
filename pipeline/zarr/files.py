"""A dataset as netCDF or zarr at a path of the user's. A reader of that path sees all of it or none."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pipeline.arrays import serial
from pipeline.errors import ConfigError, DataError
from pipeline.storage import urls
from pipeline.storage.access import Storage

NETCDF = (".nc", ".nc4")
RESERVED_NAMES = (".", "..", "zarr.json")
"""An array is a folder in its group, and these names lead elsewhere."""
_LONGEST_NAME = 255


def check_names(names: Iterable[object]) -> None:
    """Refuse the names of arrays that would not each be a folder of their own within a zarr group."""
    for name in map(str, names):
        leads_elsewhere = any(part in ("", *RESERVED_NAMES) for part in re.split(r"[/\\]", name))
        if leads_elsewhere or "\0" in name or len(name.encode(errors="replace")) > _LONGEST_NAME:
            raise DataError(
                f"a variable cannot be stored under the name {name!r}, as it cannot be a folder's",
                hint="give it another name in the stage that makes it",
            )


def check_destination(url: str, replace: bool) -> None:
    if not url.lower().endswith((*NETCDF, ".zarr")):
        raise ConfigError(f"{urls.redact(url)} names no format", hint="end it in .nc or .zarr", field="url")
    if replace and not urls.is_local(url) and not url.lower().endswith(NETCDF):
        hint = "write netCDF, which is one object; or give each zarr a new name"
        raise ConfigError("an object store cannot replace a zarr's many objects at once", hint=hint, field="replace")


def write_dataset(data: xr.Dataset, url: str, storage: Storage, replace: bool = False) -> None:
    """It is made under another name, and then moved. A zarr that may be replaced is a symbolic link to its folder."""
    check_destination(url, replace)
    is_file = url.lower().endswith(NETCDF)
    is_there = storage.exists(url) if urls.is_local(url) or is_file else bool(storage.walk(url))
    if is_there and not replace:
        hint = "name another place, or allow it to be replaced: `replace: true`, or --replace"
        raise ConfigError(f"{urls.redact(url)} exists already", hint=hint, field="url")
    target = Path(url)
    if is_there and urls.is_local(url) and not (target.is_file() if is_file else (target / "zarr.json").is_file()):
        raise ConfigError(f"{url} holds something else, and is left as it is", hint="name another place", field="url")
    if urls.is_local(url):
        target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".chunkline-", dir=target.parent if urls.is_local(url) else None) as work:
        draft = Path(work, "draft")
        _encode(data, draft, is_file)
        if not urls.is_local(url):
            upload(draft, url, storage)
        elif is_file or not replace:
            draft.replace(target)
        else:
            _swap_folder(draft, target)


def _encode(data: xr.Dataset, path: Path, as_netcdf: bool) -> None:
    if not as_netcdf:
        check_names(data.variables)
    data = data.drop_encoding()
    data.attrs = _attributes(data.attrs)
    for name, variable in data.variables.items():
        variable.attrs = _attributes(variable.attrs)
        if name in data.dims:
            variable.encoding["_FillValue"] = None  # CF allows a coordinate no missing values
    if as_netcdf:
        data.to_netcdf(path, engine="h5netcdf")
        with path.open("rb") as file:
            os.fsync(file.fileno())
        return
    data.attrs = strict_attrs(data.attrs)
    for variable in data.variables.values():
        variable.attrs = strict_attrs(variable.attrs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*Zarr (format 3|V3) specification")
        data.to_zarr(path, zarr_format=3, write_empty_chunks=True)


def strict_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Attributes for a `zarr.json`. JSON has no NaN or infinity, so they become text, spelt as zarr spells a fill."""
    plain = serial.plain_attrs(attrs)
    for name in ("_FillValue", "missing_value"):  # xarray would choke on the text, and NaN needs no marking
        if isinstance(plain.get(name), float) and math.isnan(plain[name]):
            del plain[name]
    return dict(json.loads(json.dumps(plain), parse_constant=str))


def _attributes(attrs: dict[Any, Any]) -> dict[Any, Any]:
    """netCDF has only text, numbers and flat lists of those."""

    def fits(value: Any) -> bool:
        items = value if isinstance(value, list) and value else [value]
        return {type(item) for item in items} <= {int, float} or all(isinstance(item, str) for item in items)

    plain = serial.plain_attrs({name: value for name, value in attrs.items() if name != "coordinates"})
    own = {name: value for name, value in attrs.items() if isinstance(value, np.number)}
    return {name: own.get(name, value) if fits(value) else json.dumps(value) for name, value in plain.items()}


def upload(draft: Path, url: str, storage: Storage) -> None:
    """Put a local file or zarr at a URL, without holding it in memory. It may be moved there."""
    if urls.is_local(url):
        Path(url).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft, url)
        return
    if draft.is_file():
        filesystem, path = storage.filesystem(url)
        storage.attempt("write", url, lambda: filesystem.put_file(str(draft), path))
        return
    names = [file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()]
    for name in sorted(names, key=lambda name: name == "zarr.json"):  # without that, the group does not open
        storage.write(f"{url}/{name}", (draft / name).read_bytes())


def _swap_folder(draft: Path, target: Path) -> None:
    """One folder cannot be renamed over another, but one link can."""
    folder = draft.rename(target.with_name(f".{target.name}{draft.parent.name}"))
    previous = target.resolve() if target.is_symlink() else None
    link = draft.with_name("link")
    link.symlink_to(folder.name)
    if target.is_dir() and not target.is_symlink():
        target.rename(draft.with_name("previous"))
    link.replace(target)
    if previous and previous.name.startswith(f".{target.name}.chunkline-"):
        shutil.rmtree(previous, ignore_errors=True)
