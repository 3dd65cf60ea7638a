"""The weight of each channel in a loss, from weights by variable and by level."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import NonNegativeFloat

from pipeline import ConfigError, suggest
from stages.tensors.channels import Layout

Weight = NonNegativeFloat | Literal["proportional"] | dict[str | int | float, NonNegativeFloat]
"""One number; or one for each level that is named; or each level's label over their mean, as for pressures."""


def of_channels(
    weights: Mapping[str, Weight], template: xr.Dataset, layouts: Mapping[str, Layout], grid: Sequence[str]
) -> list[float]:
    """A name is a variable's, or that of an axis of levels, which stands for all variables that have it."""
    levels = {name: [dim for dim in layout if dim not in grid] for name, layout in layouts.items()}
    known = [*layouts, *dict.fromkeys(dim for dims in levels.values() for dim in dims)]
    if unknown := [name for name in weights if name not in known]:
        message = f"'{unknown[0]}' is neither a predicted variable nor an axis of their levels"
        raise ConfigError(message, hint=suggest(unknown[0], known), field=f"task.weights.{unknown[0]}")
    found: list[float] = []
    for name, dims in levels.items():
        own = xr.Variable(dims, np.ones([layouts[name][dim] for dim in dims]))
        for key in [key for key in (name, *dims) if key in weights]:
            along, weight = dims if key == name else [key], weights[key]
            if isinstance(weight, float | int):
                own = own * weight
            elif len(along) == 1:
                own = own * xr.Variable(along, _by_level(weight, template[along[0]].values, f"task.weights.{key}"))
            else:
                hint = "give it one number" + (", and weigh each axis under its own name" if along else "")
                message = f"'{name}' has {'several axes of' if along else 'no'} levels"
                raise ConfigError(message, hint=hint, field=f"task.weights.{key}")
        found += own.values.ravel().tolist()
    if not any(found):
        raise ConfigError("every weight is 0", hint="leave something to learn", field="task.weights")
    return found


def _by_level(weight: Weight, labels: NDArray[Any], field: str) -> NDArray[np.float64]:
    is_numeric = labels.dtype.kind in "iuf"
    if not isinstance(weight, dict):
        if not is_numeric or labels.min() <= 0:
            message = f"weights cannot be proportional to the levels {labels.tolist()}"
            raise ConfigError(message, hint="give a weight for each level", field=field)
        return np.asarray(labels / labels.mean(), np.float64)
    found = np.ones(len(labels))
    for level, value in weight.items():
        try:
            named = np.isclose(labels, float(level), rtol=1e-6, atol=0) if is_numeric else labels.astype(str) == level
        except ValueError:
            named = np.zeros(len(labels), bool)
        if not named.any():
            hint = suggest(str(level), map(str, labels), "levels")
            raise ConfigError(f"there is no level '{level}'", hint=hint, field=field)
        found[named] = value
    return found
