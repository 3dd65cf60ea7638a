"""The points at which a model never had a truth to learn from, such as the sea. What it says there means nothing."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import xarray as xr

from pipeline.arrays.groups import ArrayGroup
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.schema import Rows, Schema, row_numbers
from pipeline.models.task import Task

_FIRST_LOOK = 64
_READ_BYTES = 1 << 26
_ALWAYS_READ_BYTES = 1 << 32


def never_known(task: Task, schema: Schema, group: ArrayGroup, rows: Rows) -> dict[str, xr.Variable]:
    """For each target that has such points, where they lie in a frame.

    Rows from all over the data are read first, and mostly show that there are none. If they all lack the very same
    points and the data is too large to read for this alone, the others are taken to lack them too. Among whole numbers,
    the points are those that are always negative, which is how a class label is missing.
    """
    if not task.has_fixed_points:
        return {}
    everything = row_numbers(rows)
    spread = np.unique(everything[np.linspace(0, len(everything) - 1, _FIRST_LOOK).astype(int)])
    windowed = bool(Sampling.of(task.inference_sampling(schema)).frames)
    stepped = {schema.axis, *([schema.window_axis] if windowed else [])}
    is_large = len(everything) * schema.row_bytes > _ALWAYS_READ_BYTES
    found = {}
    for name in task.spec(schema).targets:
        like = schema.row_variables.get(name)
        if like is None or like.dtype.kind not in "fi" or set(like.dims) <= stepped:
            continue
        at_once = max(_READ_BYTES // schema.row_bytes, 1)
        pieces = [spread[:1], *np.array_split(spread, -(-len(spread) // at_once))]
        first_look = len(pieces)
        pieces += np.array_split(everything, -(-len(everything) // at_once))
        always, ever = xr.Variable((), True), xr.Variable((), False)
        for number, piece in enumerate(pieces, start=1):
            values = group.take(name, {schema.axis: piece})
            missing = xr.Variable(like.dims, ~np.isfinite(values) if like.dtype.kind == "f" else values < 0)
            along = [dim for dim in like.dims if dim in stepped]
            always, ever = always & missing.all(along), ever | missing.any(along)
            if not always.any() or (is_large and number == first_look and always.equals(ever)):
                break
        if always.any():
            found[name] = always
    return found


def on_grid(points: Mapping[str, xr.Variable], trained: xr.Dataset, given: xr.Dataset) -> dict[str, xr.Variable]:
    """Those that hold for other data: it must have the same points, and not another region or resolution."""

    def is_same(dim: object, size: int) -> bool:
        if given.sizes.get(dim) != size:
            return False
        labelled = all(dim in data.coords and data[dim].dtype.kind in "iuf" for data in (trained, given))
        return not labelled or bool(np.allclose(trained[dim], given[dim], atol=1e-5, equal_nan=True))

    return {name: mask for name, mask in points.items() if all(is_same(*pair) for pair in mask.sizes.items())}
