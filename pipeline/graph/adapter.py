"""Components that stand for any class or function, whose signature gives their fields."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from pipeline.errors import ConfigError
from pipeline.graph import signatures
from pipeline.graph.component import Component


class Adaptable(Component):
    """A kind of component for which a plain class will do as well: a torch module, a torch optimizer."""

    supplied: ClassVar[tuple[str, ...]] = ()
    """Parameters that the engine passes, where the class declares them."""

    @classmethod
    def supplied_to(cls, target: Any) -> Collection[str]:
        """Those of a plain class's or function's parameters that are no fields."""
        return cls.supplied

    @classmethod
    def adapter(cls) -> type[Adapter]:
        """The subclass of this kind that wraps a plain class."""
        raise NotImplementedError

    @classmethod
    def schema_of(cls, target: Any) -> type[BaseModel]:
        if isinstance(target, type) and issubclass(target, Component):
            return super().schema_of(target)
        if not (inspect.isclass(target) or inspect.isfunction(target)):
            raise ConfigError(
                f"a {type(target).__name__} object cannot be part of a key",
                hint=f'give its class and arguments: {{"use": {type(target).__name__}, ...}}',
            )
        return _signature_model(target, cls)

    @classmethod
    def create(cls, target: Any, fields: BaseModel) -> Self:
        if isinstance(fields, cls):
            return fields
        given = {name: value for name, value in fields if name in fields.model_fields_set}
        own = {name: given.pop(name) for name in _kind_fields(target, cls) if name in given}
        return typing.cast("Self", cls.adapter()(target=target, arguments=given, **own))


class Adapter(Adaptable):
    """A plain class or function, and the arguments to call it with."""

    target: Any
    arguments: Mapping[str, Any]

    def call(self, *positional: Any, **supplied: Any) -> Any:
        declared = inspect.signature(self.target).parameters
        wanted = {name: value for name, value in supplied.items() if name in declared}
        return self.target(*positional, **{**wanted, **self.arguments})

    def definition(self) -> tuple[Any, BaseModel]:
        own = {name: getattr(self, name) for name in _kind_fields(self.target, type(self)) & self.model_fields_set}
        return self.target, self.schema_of(self.target).model_construct(**self.arguments, **own)


def _kind_fields(target: Any, kind: type[Adaptable]) -> set[str]:
    """The fields that every component of a kind has, such as a scheduler's warm-up, unless `target` has its own."""
    names = kind.model_fields.keys() - Adapter.model_fields.keys()
    return names - inspect.signature(target).parameters.keys() if names else names


def _signature_model(target: Any, kind: type[Adaptable]) -> type[BaseModel]:
    function = target.__init__ if inspect.isclass(target) else target
    # A torch module without a constructor inherits (*args, **kwargs) but accepts nothing.
    bare = inspect.isclass(target) and function.__qualname__ in ("Module.__init__", "object.__init__")
    fields: dict[str, Any] = {}
    extra: typing.Literal["allow", "forbid"] = "forbid"
    parameters = [] if bare else list(inspect.signature(target).parameters.items())
    for name, parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            extra = "allow"
        elif name not in kind.supplied_to(target) and parameter.kind is not parameter.VAR_POSITIONAL:
            fields[name] = signatures.field_of(function, parameter)
    for name in sorted(_kind_fields(target, kind)):
        fields[name] = (kind.model_fields[name].annotation, kind.model_fields[name])
    config = ConfigDict(extra=extra, arbitrary_types_allowed=True, protected_namespaces=())
    return signatures.model_of(target.__name__, __config__=config, **fields)
