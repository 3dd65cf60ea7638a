"""Plain functions as stages: `def celsius(data, offset=273.15)` is a transform with the field `offset`."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, ClassVar

import xarray as xr
from pydantic import BaseModel, NonNegativeInt, create_model

from pipeline.errors import ConfigError
from pipeline.graph import code
from pipeline.graph.transform import Transform


class FunctionTransform(Transform):
    """Calls a function with some rows, and with those of its fields that are the function's parameters."""

    function: ClassVar[Callable[..., xr.Dataset]]
    parameters: ClassVar[tuple[str, ...]]

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        return type(self).function(data, **{name: getattr(self, name) for name in self.parameters})

    def definition(self) -> tuple[Any, BaseModel]:
        return type(self).function, self


@functools.lru_cache(maxsize=256)  # one class a function, so that two stages of it can be equal
def transform_class(function: Callable[..., xr.Dataset]) -> type[FunctionTransform]:
    name, parameters = function.__name__, list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].kind not in (
        inspect.Parameter.POSITIONAL_ONLY,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
    ):
        raise ConfigError(f"{name} takes no data", hint=f"write `def {name}(data, ...)`, returning an xarray.Dataset")
    fields: dict[str, Any] = {}
    for parameter in parameters[1:]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        taken = (*Transform.model_fields.keys() - {"split"}, "function", "parameters")
        if parameter.name in taken or parameter.name.startswith("_") or parameter.kind is parameter.POSITIONAL_ONLY:
            hint = "rename it; after the data, every parameter is a field that a catalog gives by name"
            raise ConfigError(f"{name} cannot have a parameter '{parameter.name}'", hint=hint)
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[parameter.name] = (_annotation(function, parameter), default)
    made = create_model(
        name,
        __base__=FunctionTransform,
        __module__=__name__,
        __doc__=function.__doc__,
        **{"halo": (NonNegativeInt, 0), **fields},
    )
    made.function, made.parameters = function, tuple(fields)
    code.snapshot(function)
    return made


def _annotation(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """The declared type; else that of a text or flag default, so that `NO` keeps its meaning; else any."""
    try:
        hint = typing.get_type_hints(function, include_extras=True)[parameter.name]
    except (KeyError, NameError):
        return type(parameter.default) if type(parameter.default) in (str, bool) else Any
    return hint | None if parameter.default is None else hint
