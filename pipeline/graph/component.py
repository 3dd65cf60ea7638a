"""Components: the things that `use` names. A component's fields are its constructor, schema and key."""

from __future__ import annotations

import enum
import inspect
import os
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, cast

import numpy as np
import xarray as xr
from pydantic import BaseModel, BeforeValidator, ConfigDict, ModelWrapValidatorHandler, ValidationError, model_validator

from pipeline.errors import ConfigError, suggest
from pipeline.graph import registry
from pipeline.storage import urls
from pipeline.usercode import identity


class Role(enum.Enum):
    """How a field takes part in keys: `log_every: Annotated[int, Role.OPERATIONAL] = 50`."""

    OPERATIONAL = enum.auto()
    """It cannot change a result, and is in no key."""
    PICKS_ROWS = enum.auto()
    """It only decides which rows there are and how they are labelled. The rows themselves are in the
    key instead, so that changing it keeps the partitions that it does not touch."""
    UNORDERED = enum.auto()
    """A mapping or list whose order means nothing."""
    URL = enum.auto()
    """A path or URL. In a catalog, a relative one starts at the catalog's folder."""


def _absolute(value: Any) -> Any:
    return urls.absolute(value) if isinstance(value, str | os.PathLike) else value


Url = Annotated[str, BeforeValidator(_absolute), Role.URL]
"""The type of a field that holds a path or URL."""


def _is_method(member: Any) -> bool:
    return callable(member) or isinstance(member, property | classmethod)


# `halo: int = 2` on a user's transform is meant; a field that hides a method is refused below instead.
warnings.filterwarnings("ignore", message='Field name "(halo|lossy|version)" in .* shadows an attribute')


class Component(BaseModel):
    """A frozen, validated recipe. Wherever a field expects one, `{"use": name, **fields}` will do."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, protected_namespaces=(), defer_build=True
    )

    entry_points: ClassVar[str] = "components"
    """Names of this kind of component are the entry points in the group `chunkline.<entry_points>`."""
    version: ClassVar[int] = 1
    """Stands for the code of an installed component in keys. Raise it when its results change."""

    if not TYPE_CHECKING:  # type checkers keep the signature that the fields give

        def __init__(self, /, *unnamed, **fields):
            if unnamed:
                name, first = type(self).__name__, next(iter(_required(type(self))), "field")
                raise ConfigError(f"{name} takes its fields by name", hint=f"write {name}({first}=..., ...)")
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise _mistake(type(self), error) from error

        __init__.__pydantic_base_init__ = True  # validation need not call it, and keeps its own errors

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        engine = [base for base in cls.__mro__[1:] if base.__module__.startswith("pipeline.")]
        for name in cls.__dict__.get("__pydantic_fields__", ()):
            if name in ("use", "sweep") or any(_is_method(vars(base).get(name)) for base in engine):
                raise ConfigError(f"{cls.__name__} cannot have a field '{name}'", hint="the name is taken; rename it")
        identity.snapshot(cls)

    @model_validator(mode="wrap")
    @classmethod
    def _accept_references(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        for base in cls.__mro__:
            # pydantic keeps the locals around a class until it is built. They would be pickled for workers with it.
            if vars(base).get("__pydantic_parent_namespace__"):
                base.__pydantic_parent_namespace__ = None  # type: ignore[attr-defined]
        value = cls.coerce(value)
        if isinstance(value, cls) or (isinstance(value, Mapping) and "use" not in value):
            return handler(value)
        if isinstance(value, Mapping):
            return cls.named(value["use"], {name: item for name, item in value.items() if name != "use"})
        if isinstance(value, str) or callable(value):
            return cls.named(value, {})
        return handler(value)

    @classmethod
    def named(cls, use: Any, fields: Mapping[str, Any]) -> Self:
        """The component of this kind that `use` names or is, with these fields."""
        target = registry.resolve(cls.entry_points, use) if isinstance(use, str) else use
        return cls.create(target, cls.schema_of(target).model_validate(dict(fields)))

    @classmethod
    def schema_of(cls, target: Any) -> type[BaseModel]:
        """The model that validates the fields of `target`, which must be of this kind."""
        if isinstance(target, type) and issubclass(target, cls):
            return target
        name = getattr(target, "__name__", type(target).__name__)
        hint = f"derive it from pipeline.{cls.__name__} or one of its subclasses"
        if inspect.isfunction(target) and cls.entry_points == "stages":
            hint = f"write Transform.from_function({name}, input=...)"
        raise ConfigError(f"{name} is not a {cls.__name__}", hint=hint)

    @classmethod
    def create(cls, target: Any, fields: BaseModel) -> Self:
        """The component for `target`, given fields that `schema_of` has validated."""
        assert isinstance(fields, cls)
        return fields

    @classmethod
    def coerce(cls, value: Any) -> Any:
        """Turn some other object into a component of this kind, where that has one meaning."""
        return value

    def definition(self) -> tuple[Any, BaseModel]:
        """The class or function that does the work, and its fields."""
        return type(self), self

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except ValidationError:
            hint = f"declare it in the class, as in `{name}: int = 2`, and give its value to the constructor"
            raise ConfigError(f"{type(self).__name__} cannot change, so '{name}' cannot be set", hint=hint) from None

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        return ((name, value) for name, value in super().__repr_args__() if name in self.model_fields_set)

    def __eq__(self, other: object) -> bool:
        # Where a component was written down is private, and does not make it another one.
        return type(self) is type(other) and _equal(self.__dict__, other.__dict__)

    def __hash__(self) -> int:
        return hash(type(self))


def overrides(component: object, base: type, method: str) -> bool:
    """Whether a component has its own version of a method that `base` gives a default for."""
    return getattr(type(component), method) is not getattr(base, method)


def _required(kind: type[BaseModel]) -> list[str]:
    return [name for name, info in kind.model_fields.items() if info.is_required()]


def _equal(a: Any, b: Any) -> bool:
    """Unlike `==`, it minds the order of mappings, takes arrays, and follows a chain of stages of any length."""
    pending, compared = deque([(a, b)]), set[tuple[int, int]]()
    while pending:
        a, b = pending.popleft()
        if a is b:
            continue
        if type(a) is type(b) and not overrides(a, Component, "__eq__"):
            if (id(a), id(b)) not in compared:
                compared.add((id(a), id(b)))
                pending.append((a.__dict__, b.__dict__))
        elif isinstance(a, Mapping) and isinstance(b, Mapping) and not isinstance(a, xr.Dataset):
            pending.append(([*a, *a.values()], [*b, *b.values()]))
        elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
            if len(a) != len(b):
                return False
            pending.extend(zip(a, b, strict=True))
        elif not _equal_values(a, b):
            return False
    return True


def _equal_values(a: Any, b: Any) -> bool:
    if isinstance(a, xr.Dataset | xr.DataArray):
        return type(a) is type(b) and a.identical(cast("Any", b))
    if hasattr(a, "shape") or hasattr(b, "shape"):
        return type(a) is type(b) and a.dtype == b.dtype and np.array_equal(a, b)
    return bool(a == b)


def _mistake(kind: type[BaseModel], error: ValidationError) -> ConfigError:
    """The first thing wrong with a constructor's arguments."""
    detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    name, cause = str(detail["loc"][0]) if detail["loc"] else "", detail.get("ctx", {}).get("error")
    title = f"{kind.__name__}'s '{name}'" if name else kind.__name__
    if isinstance(cause, ConfigError):
        return ConfigError(f"{title}: {cause.message}", hint=cause.hint, field=name or cause.field)
    if detail["type"] == "extra_forbidden" and len(detail["loc"]) == 1:
        return ConfigError(f"{kind.__name__} has no field '{name}'", hint=suggest(name, kind.model_fields, "fields"))
    given, path = detail["input"], ".".join(map(str, detail["loc"]))
    if detail["type"] in ("missing", "extra_forbidden"):
        return ConfigError(f"{kind.__name__} {'needs the' if detail['type'] == 'missing' else 'has no'} field '{path}'")
    shown = repr(given) if isinstance(given, str | int | float | None) else f"this {type(given).__name__}"
    hints = {"DataArray": "give a Dataset: array.to_dataset()", "Result": "give the stage itself, not its result"}
    return ConfigError(f"{title} cannot be {shown}", hint=hints.get(type(given).__name__, detail["msg"]), field=name)
