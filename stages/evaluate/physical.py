"""From a batch in the model's space back to labelled arrays in physical units."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from pipeline import Schema, StoredData, axes


def restore(
    stored: StoredData, batch: Mapping[str, Tensor], frame: int, values: Mapping[str, Tensor]
) -> Iterator[xr.Dataset]:
    """`values`, which lie `frame` steps after each sample's first, with every invertible stage undone.

    Where time lies inside rows, there is one dataset for each step of time, so that a stage whose
    inverse depends on the time is given the right one.
    """
    arrays = {name: tensor.detach().cpu().double().numpy() for name, tensor in values.items()}
    schema, rows = stored.schema, batch["index"].cpu().numpy()
    if "offset" not in batch:
        yield stored.chain.invert(schema.assemble(rows + frame, arrays))
        return
    steps = batch["offset"].cpu().numpy() + frame
    for step in np.unique(steps):
        chosen, template = steps == step, schema.template.isel({axes.TIME: [step]})
        parts = {
            name: np.expand_dims(array[chosen], template[name].get_axis_num(axes.TIME))
            for name, array in arrays.items()
        }
        yield stored.chain.invert(Schema(schema.index, template).assemble(rows[chosen], parts))


def area_weights(array: xr.DataArray) -> NDArray[Any]:
    """cos(latitude) at each of an array's points; 1 without a latitude; 0 in the padding of tokens."""
    weights = xr.Variable((), 1.0)
    for name, coord in array.coords.items():
        if str(name).endswith("_valid") and coord.dtype == bool:
            weights = weights * coord.variable
    if (latitude := _latitude(array)) is not None:
        cosine = np.cos(np.deg2rad(latitude.values.astype(np.float64)))
        weights = weights * xr.Variable(latitude.dims, np.nan_to_num(cosine).clip(min=0))
    return np.asarray(weights.set_dims(dict(array.sizes)).values)


def _latitude(array: xr.DataArray) -> xr.DataArray | None:
    """On a rotated grid, cells' areas follow its own latitude rather than the true one."""
    coords = [coord for coord in array.coords.values() if coord.ndim and coord.dtype.kind in "iuf"]
    rotated = [coord for coord in coords if coord.attrs.get("standard_name") == "grid_latitude"]
    true = [
        coord
        for coord in coords
        if str(coord.name).lower() in ("lat", "latitude")
        or coord.attrs.get("standard_name") == "latitude"
        or str(coord.attrs.get("units", "")).lower().replace("_", "")
        in ("degreesnorth", "degreenorth", "degreesn", "degreen")
    ]
    return next(iter(rotated + true), None)
