"""`derive`: new variables, by arithmetic on the others."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Self

import numpy as np
import xarray as xr
from numpy.typing import DTypeLike
from pydantic import Field, model_validator

from pipeline import ConfigError, Context, Role, Transform, axes, blaming, extents, grids, quantities, suggest, times
from stages.arguments import expressions
from stages.arguments.variables import check_variables
from stages.coordinates.periods import stamp_of


class Derive(Transform):
    """Adds or replaces variables. Each expression may use coordinates, and the results before it.

    An expression may hold numbers, `pi`, `nan`, `+ - * / ** % //`, comparisons, `and`, `or`, `not`, and the functions
    abs, sqrt, exp, expm1, log, log1p, log2, log10, sin, cos, tan, arcsin, arccos, arctan, arctan2, sinh, cosh, tanh,
    sign, floor, ceil, radians, degrees, isnan, hypot, minimum, maximum, clip and where. Quote a name that is not one
    word. It is computed in float64 and stored as float32, unless a variable is declared float64.
    """

    cheap = True
    keeps_units = True

    variables: Annotated[dict[str, str], Field(min_length=1)]
    """Expressions by name: `{speed: "sqrt(u10**2 + v10**2)"}`. `area_weight` sets the weights of scores and losses."""
    units: Annotated[dict[str, str], Role.UNORDERED] = Field(default_factory=dict)
    """Of the results, which otherwise have none."""
    kinds: Annotated[dict[str, quantities.Kind], Role.UNORDERED] = Field(default_factory=dict)
    """Of the results that are no measurements, as on `fetch`: `{land: class}`."""
    drop: Annotated[tuple[str, ...], Role.UNORDERED] = ()
    """Variables to leave out afterwards."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, text in self.variables.items():
            with blaming(f"variables.{name}"):
                expressions.parse(text)
        for field, names in (("units", self.units), ("kinds", self.kinds)):
            if unknown := sorted(names.keys() - self.variables.keys()):
                hint = suggest(unknown[0], self.variables, "derived variables")
                raise ConfigError(f"'{unknown[0]}' is not derived here", hint=hint, field=f"{field}.{unknown[0]}")
        return self

    def output_template(self, context: Context) -> xr.Dataset:
        return self.bound(context).apply(context.templates["input"])

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        known = {str(name): variable.to_base_variable() for name, variable in data.variables.items()}
        is_wide = any(variable.attrs.get(axes.FLOAT64) for variable in known.values())
        widest_first = sorted(known.values(), key=lambda variable: -variable.ndim)
        layout = list(dict.fromkeys(dim for variable in widest_first for dim in variable.dims))
        derived = {}
        for name, text in self.variables.items():
            with blaming(f"variables.{name}"), np.errstate(all="ignore"):
                if (name in data.coords or name in data.dims) and name != grids.AREA:
                    raise ConfigError(f"'{name}' is a coordinate", hint="give the result another name")
                result = expressions.evaluate(expressions.parse(text), known).transpose(*layout, missing_dims="ignore")
                derived[name] = self._stored(name, result, known, is_wide)
            known[name] = xr.Variable(result.dims, result.data, derived[name].attrs)  # later results take it unrounded
        if (weights := derived.pop(grids.AREA, None)) is not None:
            if self.sample_axis in weights.dims:
                message = f"`{grids.AREA}` must not vary along '{self.sample_axis}'"
                hint = "declare its variables `static` on fetch"
                raise ConfigError(message, hint=hint, field=f"variables.{grids.AREA}")
            data = grids.with_own_weights(data, weights, "`derive`")
        data = data.assign(derived)
        check_variables(self.drop, data, "drop")
        return data.drop_vars(self.drop)

    def _stored(self, name: str, result: xr.Variable, known: Mapping[str, xr.Variable], is_wide: bool) -> xr.Variable:
        """An expression's result in the type that it is stored in, with its attributes."""
        is_flag, kind = result.dtype == bool, self.kinds.get(name)
        dtype: DTypeLike = np.bool_ if is_flag else np.float64 if is_wide else np.float32
        image_axes = {variable.attrs.get(extents.EXTENT_OF) for variable in known.values()}
        if is_flag and image_axes & set(result.dims):  # an image's padding is NaN, which a flag cannot be
            dtype, kind = np.float32, kind or "class"
        text = self.variables[name]
        used = [variable for key, variable in known.items() if re.search(rf"(?<!\w){re.escape(key)}(?!\w)", text)]
        attrs = {
            "units": self.units.get(name),
            axes.FLOAT64: int(is_wide and not is_flag),
            quantities.KIND: kind,
            times.STAMP: "end" if stamp_of(used).get(times.STAMP) == "end" else None,
        }
        return xr.Variable(result.dims, result.values.astype(dtype), {key: own for key, own in attrs.items() if own})
