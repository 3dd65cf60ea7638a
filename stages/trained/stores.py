"""Reading frames from a job's input."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import Labeller, Storage, StoredData
from stages.arguments.variables import row_data

Ints = NDArray[np.int64]


class FrameReader:
    """Any rows of a store, or any steps within rows."""

    def __init__(self, stored: StoredData, storage: Storage) -> None:
        self.stored, self._group = stored, stored.open(storage)

    @property
    def quantities(self) -> list[str]:
        """The variables that have numbers in every row."""
        return [name for name, own in row_data(self.stored.schema).items() if own.dtype.kind in "biuf"]

    def read(self, name: str, rows: Ints, steps: Ints | None = None, along: str | None = None) -> NDArray[Any]:
        """A variable at each of `rows`, or at each pair of a row and a step `along` another axis: the window's."""
        schema = self.stored.schema
        inside = {} if steps is None else {along or schema.window_axis: steps}
        return self._group.take(name, {schema.axis: rows, **inside})

    def labelled(self, samples: Labeller, frame: int, names: Iterable[str]) -> dict[str, xr.DataArray]:
        """A frame of some samples as this store has it, in physical units."""
        schema, arrays = self.stored.schema, {}
        samples = samples.on(schema, self.stored.chain)
        for name in names:
            values = self.read(name, *samples.places(frame)).astype(np.float64)
            dims = [d for d in schema.template[name].dims if samples.steps is None or d != schema.window_axis]
            for dim, points in (samples.box or {}).items():
                values = values.take(points, dims.index(dim)) if dim in dims else values
            arrays[name] = values
        return samples.arrays(frame, arrays)
