"""The parameters of a plain class or function, as the fields of a model."""

from __future__ import annotations

import inspect
import typing
import warnings
from typing import Any

from pydantic import create_model


def field_of(function: Any, parameter: inspect.Parameter) -> tuple[Any, Any]:
    """A parameter's type and default, as `model_of` takes them."""
    return _annotation(function, parameter), ... if parameter.default is parameter.empty else parameter.default


def model_of(name: str, /, **arguments: Any) -> type[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a parameter may share its name with an attribute of the base class
        model: type[Any] = create_model(name, **arguments)
    return model


def _annotation(function: Any, parameter: inspect.Parameter) -> Any:
    """The declared type; else that of a text or flag default, so that `NO` keeps its meaning; else any."""
    if parameter.annotation is parameter.empty:
        return type(parameter.default) | None if type(parameter.default) in (str, bool) else Any
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    try:
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        hint = typing.get_type_hints(holder, scope, include_extras=True)["value"]
    except NameError:  # imported for type checkers only
        return Any
    return hint | None if parameter.default is None else hint
