"""`space_time`: how one roll-out unfolds, as a picture."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pipeline import Comparison, Metric, axes, pictures

_MOST_CHANNELS = 4


class SpaceTime(Metric):
    """The first sample's truth and prediction along the grid's first axis, at every lead, for the report to draw.

    Other axes are cut through their middle.
    """

    def sums(self, case: Comparison) -> Mapping[str, Any] | None:
        if case.truth.ndim < 2 or "index" not in case.batch:  # stored forecasts have no batch to tell the first
            return None
        places = np.column_stack([np.asarray(case.batch[name]) for name in ("index", "offset") if name in case.batch])
        place, first = min((own, i) for i, own in enumerate(places.tolist()))
        line: Any = (first, slice(None), *(n // 2 for n in case.truth.shape[2:]))
        values = np.where(case.weights.values[line] > 0, [case.truth.values[line], case.predicted.values[line]], np.nan)
        along = case.truth.dims[1]
        return {"place": place, "values": values, "along": along, "points": case.truth[along].values}

    def merge(self, a: Mapping[str, Any], b: Mapping[str, Any]) -> Mapping[str, Any]:
        return min(a, b, key=lambda sums: sums["place"])

    def score(self, sums: Mapping[str, Any]) -> Mapping[str, xr.DataArray]:
        truth, predicted = (xr.DataArray(values, {sums["along"]: sums["points"]}) for values in sums["values"])
        return {"first_truth": truth, "first_prediction": predicted}

    def pictures(self, scores: xr.Dataset, sums: Mapping[str, Any]) -> Iterable[pictures.Picture]:
        if scores.sizes.get("lead", 1) < 2:
            return
        along, name, rows, titles = sums["along"], scores.attrs["variable"], [], []
        levels = sorted(axes.level_axes(scores))
        scores = scores.sel(forecaster="model").isel(region=0, missing_dims="ignore").transpose(..., "lead", along)
        leads, unit = scores["lead"].values, "steps"
        if leads.dtype.kind == "m":
            leads, unit = leads / np.timedelta64(1, "s"), "s"
        axis = {"x": sums["points"], "y": leads}
        for place in itertools.islice(np.ndindex(*(scores.sizes[dim] for dim in levels)), _MOST_CHANNELS):
            own = scores.isel(dict(zip(levels, place, strict=True)))
            truth, predicted = own["first_truth"].values, own["first_prediction"].values
            titles.append(", ".join(f"{dim} {own[dim].values}" for dim in levels))
            rows.append(
                [
                    pictures.Panel(title="truth", values=truth, label=name, **axis),
                    pictures.Panel(title="prediction", values=predicted, label=name, **axis),
                    pictures.Panel(title="error", values=predicted - truth, label="error", colours="diverging", **axis),
                ]
            )
        title = f"Roll-out of {name} in space and time"
        yield pictures.Panels(
            title=title, section="The first sample", rows=rows, row_titles=titles, x=str(along), y=f"lead ({unit})"
        )
