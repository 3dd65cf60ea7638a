"""`derive`: new variables, by arithmetic on the others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Annotated, Self

import numpy as np
import xarray as xr
from pydantic import Field, model_validator

from pipeline import ConfigError, Context, Role, Transform, axes, suggest
from stages.arguments import expressions
from stages.arguments.variables import check_variables


class Derive(Transform):
    """Adds or replaces variables. Each expression may use coordinates, and the results before it."""

    cheap = True
    keeps_units = True

    variables: Annotated[dict[str, str], Field(min_length=1)]
    """Expressions by name: `{speed: "sqrt(u10**2 + v10**2)"}`."""
    units: Annotated[dict[str, str], Role.UNORDERED] = Field(default_factory=dict)
    """Of the results, which otherwise have none."""
    drop: Annotated[tuple[str, ...], Role.UNORDERED] = ()
    """Variables to leave out afterwards."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, text in self.variables.items():
            with _blaming(name):
                expressions.parse(text)
        for name in self.units.keys() - self.variables.keys():
            hint = suggest(name, self.variables, "derived variables")
            raise ConfigError(f"'{name}' is not derived here", hint=hint, field=f"units.{name}")
        return self

    def output_template(self, context: Context) -> xr.Dataset:
        return self.apply(context.templates["input"])

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        known = {str(name): variable.to_base_variable() for name, variable in data.variables.items()}
        wide = any(variable.attrs.get(axes.FLOAT64) for variable in known.values())
        layout = list(dict.fromkeys(d for v in sorted(known.values(), key=lambda v: -v.ndim) for d in v.dims))
        derived = {}
        for name, text in self.variables.items():
            with _blaming(name), np.errstate(all="ignore"):
                if name in data.coords or name in data.dims:
                    raise ConfigError(f"'{name}' is a coordinate", hint="give the result another name")
                known[name] = result = expressions.evaluate(expressions.parse(text), known)
                result = result.transpose(*layout, missing_dims="ignore")
                dtype = np.bool_ if result.dtype == bool else np.float64 if wide else np.float32
                attrs = {"units": self.units.get(name), axes.FLOAT64: int(wide and result.dtype != bool)}
                derived[name] = (result.dims, result.values.astype(dtype), {k: v for k, v in attrs.items() if v})
        data = data.assign(derived)
        check_variables(self.drop, data, "drop")
        return data.drop_vars(self.drop)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        error.field = f"variables.{name}"
        raise
