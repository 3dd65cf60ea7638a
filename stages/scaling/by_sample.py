"""Scaling each sample by its own figures. A sample is a row, or all the tiles of one image."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pipeline import ConfigError, Index, extents
from stages.scaling.formula import Floats, Formula


def is_tiled(index: Index) -> bool:
    """Whether some sample lies in several rows, so that its figures must be found before any of them is scaled."""
    wholes = extents.wholes_of(index.coords)
    if all(len(whole.rows) == 1 for whole in wholes):
        return False
    name, count = Counter(whole.name for whole in wholes).most_common(1)[0]
    if count > 1:
        raise ConfigError(f"{count} images are named '{name}'", hint="normalize before `concat`", field="by_sample")
    return True


@dataclass(frozen=True)
class BySample:
    formula: Formula
    axis: str
    kept: Sequence[str]
    """The axes within a sample that have separate figures, in the variable's order."""

    def summarize(self, data: xr.Dataset) -> dict[str, Floats]:
        """By the name of each image that these rows have a part of."""
        return {whole.name: self._summary(data, whole.rows) for whole in extents.wholes_of(data.coords.variables)}

    def merge(self, a: Mapping[str, Floats], b: Mapping[str, Floats]) -> dict[str, Floats]:
        return {**a, **b, **{name: self.formula.merge(a[name], b[name]) for name in a.keys() & b.keys()}}

    def finish(self, summaries: Mapping[str, Floats], template: xr.Dataset) -> dict[str, list[Floats]]:
        shape = [template.sizes[dim] for dim in self.kept]
        return {name: self.formula.figures(summary, shape) for name, summary in summaries.items()}

    def figures(self, data: xr.Dataset) -> list[Floats]:
        """Those of each row, from these rows alone, shaped to broadcast against the variable."""
        count, shape = data.sizes[self.axis], [data.sizes[dim] for dim in self.kept]
        samples = [whole.rows for whole in extents.wholes_of(data.coords.variables)] or list(np.arange(count)[:, None])
        table = np.empty((count, 2, *shape))
        for rows in samples:
            table[rows] = self.formula.figures(self._summary(data, rows), shape)
        return self._broadcasting(table, data)

    def noted_figures(
        self, noted: Mapping[str, Sequence[Floats]], labels: Mapping[Any, xr.Variable], template: xr.Dataset
    ) -> list[Floats]:
        """The same for the rows that have these labels, from what `finish` gave."""
        names = next(label for label in labels.values() if extents.NAMES_WHOLES in label.attrs).values.tolist()
        return self._broadcasting(np.array([noted[name] for name in names]), template)

    def _summary(self, data: xr.Dataset, rows: Any) -> Floats:
        together = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows  # a slice copies nothing
        return self.formula.summarize(data[[self.formula.name]].isel({self.axis: together}), self.kept)

    def _broadcasting(self, table: Floats, data: xr.Dataset) -> list[Floats]:
        dims = data.variables[self.formula.name].dims
        return [xr.Variable((self.axis, *self.kept), table[:, which]).set_dims(dims).values for which in (0, 1)]
