"""`normalize`: z-scores, by the statistics of the training split."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ConfigError, Context, DataError, Rows, Transform, axes, moments, suggest

Summary = dict[str, NDArray[np.float64]]
_MOST_REPORTED_LEVELS = 64


class Normalize(Transform):
    """`(x - mean) / std` for each variable and level, with the population standard deviation.

    NaN is skipped and stays NaN; a constant field becomes 0. The state maps each variable to its `mean`
    and `std`, which the stored variable also carries in its attributes.
    """

    cheap = True

    variables: tuple[str, ...] | None = None
    """By default all but flags, and whole numbers with one value a row, which are taken for labels."""
    split: str | None = "train"
    """The rows to take statistics from; null for all. Data that was never split is used whole."""

    def fit_rows(self, context: Context) -> tuple[str, Rows]:
        name = "input" if self.fit_on is None else "fit_on"
        index = context.indexes[name]
        return name, index.rows_of(None if self.split == "train" and not index.splits else self.split)

    def fit(self, data: xr.Dataset) -> Summary:
        return moments.summarize_rows(data[self._chosen(data)], self.sample_axis)

    def fit_from_moments(self, moments: Mapping[str, NDArray[np.float64]], template: xr.Dataset) -> Summary:
        return {name: moments[name] for name in self._chosen(template) if name in moments}

    def merge_fits(self, a: Summary, b: Summary) -> Summary:
        return {name: moments.merge(a[name], b[name]) for name in a}

    def finish_fit(self, summary: Summary, template: xr.Dataset) -> dict[str, xr.Dataset]:
        levels, state = axes.level_axes(template) - {self.sample_axis}, {}
        for name in self._chosen(template):
            found = summary[name] if name in summary else moments.summarize(template[name].variable, levels)
            if not found[0].any():
                hint = "leave it out of `variables`, here or on fetch"
                raise DataError(f"'{name}' has no finite value in the rows that it is fitted on", hint=hint)
            dims = [dim for dim in template[name].dims if dim in levels]
            spread = moments.deviation(found)
            mean = np.where(found[3] == found[4], found[3], found[1])
            statistics = {"mean": (dims, mean), "std": (dims, np.where(spread > 0, spread, 1.0))}
            coords = {dim: template[dim].values for dim in dims if dim in template.coords}
            state[name] = xr.Dataset(statistics, coords, {"units": template[name].attrs.get("units", "")})
        return state

    def fit_metrics(self, state: Mapping[str, xr.Dataset]) -> dict[str, float]:
        figures: dict[str, float] = {}
        for name, fitted in state.items():
            for place in np.ndindex(fitted["mean"].shape) if fitted["mean"].size <= _MOST_REPORTED_LEVELS else ():
                levels = [f"{dim}={fitted[dim].values[i]}" for dim, i in zip(fitted["mean"].dims, place, strict=True)]
                figures |= {"/".join([name, *levels, key]): float(fitted[key].values[place]) for key in ("mean", "std")}
        return figures

    def output_template(self, context: Context) -> xr.Dataset:
        template = context.templates["input"]
        if context.state is not None:
            return self.bound(context).apply(template)
        return template.assign({name: template[name].astype(_dtype(template[name])) for name in self._chosen(template)})

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        changed = {}
        for name in self._chosen(data):
            array, (mean, std) = data[name], self._statistics(data, name)
            attrs = {**array.attrs, "units": "1", "physical_units": self.state[name].attrs["units"]}
            attrs |= {f"normalize_{key}": self.state[name][key].values.tolist() for key in ("mean", "std")}
            changed[name] = xr.Variable(array.dims, _standardize(array.values, mean, std, _dtype(array)), attrs)
        return data.assign(changed)

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        changed = {}
        for name in [name for name in self.state if name in data.data_vars]:
            array, (mean, std) = data[name], self._statistics(data, name)
            attrs = {
                k: v
                for k, v in array.attrs.items()
                if k not in ("units", "physical_units", "normalize_mean", "normalize_std")
            }
            attrs |= {"units": units} if (units := self.state[name].attrs["units"]) else {}
            changed[name] = xr.Variable(array.dims, (array.data * std + mean).astype(array.dtype), attrs)
        return data.assign(changed)

    def _chosen(self, data: xr.Dataset) -> list[str]:
        numeric = {str(name): array for name, array in data.data_vars.items() if array.dtype.kind in "biuf"}
        for name in self.variables or ():
            if name not in numeric:
                raise ConfigError(
                    f"there is no variable '{name}'",
                    hint=suggest(name, numeric, "variables"),
                    field="variables",
                )
        usual = [
            n for n, array in numeric.items() if array.dtype.kind == "f" or (array.dtype.kind != "b" and array.ndim > 1)
        ]
        return list(usual if self.variables is None else self.variables)

    def _statistics(self, data: xr.Dataset, name: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """A variable's mean and deviation, shaped to broadcast against it."""
        if name not in self.state:
            raise DataError(
                f"'{name}' is not in the data that the statistics were fitted on",
                hint="list the `variables` to scale",
            )
        fitted, array = self.state[name], data[name]
        for dim in fitted.dims:
            if dim in fitted.coords and dim in array.coords and not np.array_equal(fitted[dim], array[dim]):
                if not np.isin(array[dim], fitted[dim]).all():
                    raise DataError(f"'{name}' has {dim} {array[dim].values}, but was fitted on {fitted[dim].values}")
                fitted = fitted.sel({dim: array[dim].values})
            if fitted.sizes[dim] != array.sizes.get(dim):
                raise DataError(
                    f"'{name}' was fitted on {fitted.sizes[dim]} steps of '{dim}', but has {array.sizes.get(dim, 0)}"
                )
        mean, std = (fitted[key].variable.set_dims(array.dims).values for key in ("mean", "std"))
        return mean, std


def _dtype(array: xr.DataArray) -> np.dtype[Any]:
    return np.dtype(np.float64 if array.attrs.get(axes.FLOAT64) else np.float32)


def _standardize(
    values: NDArray[Any], mean: NDArray[np.float64], std: NDArray[np.float64], dtype: np.dtype[Any]
) -> NDArray[Any]:
    # float32 input stays float32, for speed. The mean is taken off in two parts, so that its rounding is not lost.
    work = np.result_type(values.dtype, dtype)
    coarse = mean.astype(work)
    out = np.asarray(np.subtract(values, coarse, dtype=work))
    out -= (mean - coarse).astype(work)
    out /= std.astype(work)
    return out.astype(dtype, copy=False)
