"""Which variables a stage or a task can choose from, and refusing a name that is not among them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import xarray as xr

from pipeline import ConfigError, Schema, suggest


def row_data(schema: Schema) -> dict[str, xr.Variable]:
    """The variables that have values in every row, but for coordinates."""
    return {name: own for name, own in schema.row_variables.items() if name in schema.template.data_vars}


def check_variables(names: Iterable[str], known: Iterable[Any], field: str = "variables", kind: str = "") -> None:
    """`known` is a dataset, or names. `kind` says what sets those apart from the data's other variables."""
    known = list(map(str, known))
    for name in names:
        if name not in known:
            message = f"there is no variable '{name}' {kind}".rstrip()
            raise ConfigError(message, hint=suggest(name, known, "variables"), field=field)


def moving_variables(schema: Schema, time: str) -> list[str]:
    """Those that have a frame at every row, and at every step of `time` within rows."""
    return [name for name, variable in row_data(schema).items() if stepped_axes(schema, time) <= set(variable.dims)]


def stepped_axes(schema: Schema, time: str) -> set[str]:
    """The axes that lead from one frame to another."""
    return {schema.axis, time} & set(map(str, schema.template.dims))
