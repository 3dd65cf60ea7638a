"""Statistics that `normalize` is given: in the catalog, or in files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np
import xarray as xr
import yaml
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from pipeline import ConfigError, Storage, urls
from stages.arguments.options import Options
from stages.coordinates.matching import matching_points, show

Figures = FiniteFloat | tuple[FiniteFloat, ...]
FigureName = Literal["mean", "std", "min", "max"]

FILE = "statistics_file"
_LARGEST_TEXT = 10**7
_FORMS = "give JSON or YAML such as {air: {mean: 281, std: 16}}; or netCDF files, as {mean: a.nc, std: b.nc}"


class Statistics(Options):
    """One number each, or one a level. For `log` and `signed_log`, they are of the logarithms."""

    mean: Figures | None = None
    std: Figures | None = None
    min: Figures | None = None
    max: Figures | None = None

    def check(self, name: str, method: str, keys: tuple[str, str], field: str) -> None:
        """Raise unless these two figures can scale the variable `name`."""
        if None in (getattr(self, key) for key in keys):
            message = f"for '{name}', `{method}` takes `{keys[0]}` and `{keys[1]}`"
            raise ConfigError(message, hint="give those two", field=field)
        first, second = (np.array(getattr(self, key)) for key in keys)
        differ_in_length = first.ndim and second.ndim and first.shape != second.shape
        if differ_in_length or not np.all(second > (first if "min" in keys else 0)):
            hint = "`std` must be positive, `max` above `min`, and two lists equally long"
            raise ConfigError(f"the statistics of '{name}' cannot scale it", hint=hint, field=field)


Given = Statistics | Mapping[str, xr.DataArray]
"""Those of one variable: plain numbers, or an array with labelled axes for each figure."""


def read_text(storage: Storage, url: str) -> dict[str, Given]:
    """A JSON or YAML file, with what `statistics` would hold."""
    name = urls.redact(url)
    try:
        entry = storage.stat(url)
        if entry.is_folder or entry.size > _LARGEST_TEXT:
            raise ConfigError(f"{name} is not a text file of at most 10 MB", hint=_FORMS, field=FILE)
        # YAML takes neither the tabs that indent some JSON, nor 1e-3 for a number. So pydantic reads the numbers.
        document = yaml.load(storage.read(url).decode("utf-8-sig").expandtabs(2), yaml.BaseLoader)
        return dict(TypeAdapter(dict[str, Statistics]).validate_python(document))
    except FileNotFoundError as error:
        raise ConfigError(f"there is no file {name}", field=FILE) from error
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise ConfigError(f"{name} is neither JSON nor YAML: {error}", hint=_FORMS, field=FILE) from error
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"][:2])) or "its top"
        raise ConfigError(f"in {name}, at {place}: {problem['msg']}", hint=_FORMS, field=FILE) from error


def pick(array: xr.DataArray, like: xr.DataArray, title: str) -> xr.DataArray:
    """The figures for the steps that a variable has, matched by their labels."""
    for dim in map(str, array.dims):
        if dim not in array.coords or dim not in like.coords:
            if array.sizes[dim] != like.sizes[dim]:
                message = f"{title} has {array.sizes[dim]} steps of '{dim}', but the data has {like.sizes[dim]}"
                raise ConfigError(message, hint="give that axis a coordinate, in the file and in the data", field=FILE)
            continue
        wanted = like[dim].values
        if (places := matching_points(array[dim], wanted)) is None:
            absent = next(label for label in wanted if matching_points(array[dim], np.array([label])) is None)
            raise ConfigError(f"{title} has no figure for {dim} {show(absent)}", field=FILE)
        array = array.isel({dim: places})
    if not np.isfinite(array.values).all():
        hint = "a figure is missing if it equals its file's fill value, or lies outside its valid range"
        raise ConfigError(f"{title} is not finite everywhere", hint=hint, field=FILE)
    return array
