"""The connectivity of a mesh: coordinates whose numbers count the steps of another axis, as in UGRID."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import xarray as xr
from numpy.typing import NDArray

COUNTS = "counts_along"
"""The attribute that names the axis whose steps a connectivity's numbers count, from its `start_index`."""
NONE = -1
"""In place of a corner that a face lacks, or of a neighbour that is not there."""

Steps = NDArray[np.int64]


def is_part(coord: xr.Variable) -> bool:
    """Whether a coordinate describes a mesh. Then it stays, though no variable lies along its axes."""
    return COUNTS in coord.attrs or coord.attrs.get("cf_role") == "mesh_topology"


def renumbered(data: xr.Dataset, steps: Mapping[str, Steps]) -> tuple[xr.Dataset, dict[str, Steps]]:
    """A mesh whose numbers hold once these steps are taken, and the steps without the faces that lose a node."""
    tables = {str(name): own for name, own in data.coords.variables.items() if COUNTS in own.attrs}
    steps = dict(steps)
    for of_nodes in (True, False):  # the nodes decide which faces are left, and those are then numbered
        for name, table in tables.items():
            counted, first = table.attrs[COUNTS], int(table.attrs.get("start_index", 0))
            if counted not in steps or str(table.attrs.get("cf_role")).endswith("_node_connectivity") != of_nodes:
                continue
            numbers = np.full(data.sizes[counted], NONE)
            numbers[steps[counted]] = first + np.arange(len(steps[counted]))
            values = np.where(table.values == NONE, NONE, numbers[(table.values - first).clip(min=0)])
            data = data.assign_coords({name: table.copy(data=values)})
            if of_nodes:
                dim = str(table.dims[0])
                whole = np.flatnonzero(((values == NONE) == (table.values == NONE)).all(axis=1))
                steps[dim] = steps[dim][np.isin(steps[dim], whole)] if dim in steps else whole
    return data, steps
