"""`Transform`: the row-for-row data stage, written as a class or as a plain function."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, PrivateAttr

from pipeline.arrays.schema import Index, Rows
from pipeline.errors import ConfigError, DataError
from pipeline.graph import signatures
from pipeline.graph.component import overrides
from pipeline.graph.data import Context, DataStage
from pipeline.usercode import identity
from pipeline.usercode.owners import is_users_own


class Transform(DataStage):
    """Turns each row of its input into one row of output. Define `apply`, and `invert` if it can be undone.

    For statistics of the data, define `fit` and `merge_fits`: they run over the training split, and
    `apply` finds the result in `self.state`.
    """

    input: DataStage
    fit_on: DataStage | None = None
    """Take the fit from this stage instead of `input`: new data scaled by the old statistics."""
    split: str | None = "train"
    """The rows to fit on, if the stage has a fit; null for all. Data that was never split is used whole."""

    applies_as_read = True
    halo: ClassVar[int] = 0
    """Rows that `apply` needs on either side of those it answers for, as for a rolling mean.

    It stops where the split or the trajectory changes and at gaps in time, as it does at the data's ends.
    """
    lossy: ClassVar[bool] = False
    """Whether `invert` is only approximate, as a decoder is. Scores then take their truth from before this stage."""
    keeps_units: ClassVar[bool] = False
    """Whether physical values stay physical, so that scores after it need no warning, though it is not undone."""

    _state: Any = PrivateAttr(default=None)
    _axis: str = PrivateAttr(default="")

    @classmethod
    def schema_of(cls, target: Any) -> type[BaseModel]:
        return super().schema_of(_transform_class(target) if inspect.isfunction(target) else target)

    @staticmethod
    def from_function(function: Callable[..., xr.Dataset], /, **fields: Any) -> Transform:
        """The stage that calls `function(data, ...)`. `fields` are `input`, its other parameters, and any `halo`."""
        return Transform.named(function, fields)

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        """Transform some rows, halo included. The result must not depend on which rows come together."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(self, data)")

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        """Undo `apply`. `data` may hold only some of the variables."""
        raise NotImplementedError(f"{type(self).__name__} cannot be inverted")

    @property
    def state(self) -> Any:
        """The fitted state, inside `apply` and `invert`."""
        return self._state

    @property
    def sample_axis(self) -> str:
        """The name of the axis that rows lie along, inside `fit`, `apply` and `invert`."""
        return self._axis

    @property
    def invertible(self) -> bool:
        return overrides(self, Transform, "invert")

    @property
    def has_fit(self) -> bool:
        return overrides(self, DataStage, "fit")

    def bound(self, context: Context) -> Self:
        bound = self.model_copy()
        bound._state, bound._axis = context.state, context.indexes["input"].axis
        return bound

    def settled_fields(self) -> Mapping[str, Any]:
        """For a model's resolved catalog: the values that its `state` gives to fields that were left to the fit."""
        return {}

    def halo_stops(self, index: Index) -> NDArray[np.int64]:
        """The rows of the input that the halo of no earlier row reaches."""
        return index.seams

    def rows_needed(self, rows: range, context: Context) -> Mapping[str, Rows]:
        return {"input": self._with_halo(rows, context)}

    def identify_rows(self, rows: range, context: Context) -> Any:
        given = self._with_halo(rows, context)
        cuts = [piece.start - given.start for piece in self._stretches(given, context.indexes["input"])[1:]]
        return [rows.start - given.start, cuts] if cuts else rows.start - given.start

    def fit_rows(self, context: Context) -> tuple[str, Rows] | None:
        if not self.has_fit:
            return None
        if not overrides(self, DataStage, "merge_fits"):  # or it would work only while the data is one partition
            hint = "define merge_fits(self, a, b), which combines what `fit` gave for two sets of rows"
            raise ConfigError(f"{type(self).__name__} has a `fit`, but no `merge_fits`", hint=hint)
        name = "input" if self.fit_on is None else "fit_on"
        index = context.indexes[name]
        return name, index.compact_rows_of(None if self.split == "train" and not index.splits else self.split)

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        index, given = context.indexes["input"], self._with_halo(rows, context)
        # `verify` needs the input as it was, and a user's code may change it in place.
        data = inputs["input"].copy(deep=True) if self._is_checked(rows) else inputs["input"]
        output = _by_stretch(self.bound(context)._checked_apply, data, index.axis, self._stretches(given, index))
        return output.isel({index.axis: slice(rows.start - given.start, rows.stop - given.start)})

    def _replay(self, data: xr.Dataset) -> xr.Dataset:
        """`apply` on rows that no plan has cut, with the halo stopping just where it does in a run."""
        if not self.halo or self.sample_axis not in data.dims:
            return self.apply(data)
        index = Index.of(data, self.sample_axis)
        return _by_stretch(self.apply, data, index.axis, self._stretches(range(index.size), index))

    def _checked_apply(self, data: xr.Dataset) -> xr.Dataset:
        axis, count = self.sample_axis, data.sizes[self.sample_axis]
        output: object = self.apply(data)
        name = self._title
        if not isinstance(output, xr.Dataset):
            hint = "return data.assign(...), or wrap an array with .to_dataset()"
            raise DataError(f"{name} returned {type(output).__name__}, not an xarray.Dataset", hint=hint)
        if output.sizes.get(axis) != count:
            raise DataError(
                f"{name} turned {count} rows of '{axis}' into {output.sizes.get(axis, 'none')}",
                hint="a Transform keeps every row; derive from DataStage to change them",
            )
        return output

    def verify(self, rows: range, inputs: Mapping[str, xr.Dataset], output: xr.Dataset, context: Context) -> None:
        if not self._is_checked(rows) or len(rows) < 2:
            return
        axis, middle = context.indexes["input"].axis, len(rows) // 2
        for half in (rows[:middle], rows[middle:]):
            given = self._with_halo(half, context)
            data = inputs["input"].isel({axis: slice(given.start, given.stop)}).copy(deep=True)
            alone = self.compute(half, {"input": data}, context)
            together = output.isel({axis: slice(half.start, half.stop)})
            for name in {*together.variables, *alone.variables}:
                if (
                    name not in alone.variables
                    or name not in together.variables
                    or not _close(alone.variables[name], together.variables[name])
                ):
                    raise DataError(
                        f"{self._title} gives other values of '{name}' for rows "
                        f"{half.start}:{half.stop} alone than within rows {rows.start}:{rows.stop}, "
                        "so its result would depend on the partition size",
                        hint="put statistics over rows in `fit`, declare a `halo` for neighbouring rows, "
                        "and seed random numbers from each row's label",
                    )

    @property
    def _title(self) -> str:
        target = self.definition()[0]
        return f"{target.__name__}.apply" if isinstance(target, type) else str(target.__name__)

    def _is_checked(self, rows: range) -> bool:
        return rows.start == 0 and is_users_own(self.definition()[0])

    def _with_halo(self, rows: range, context: Context) -> range:
        index = context.indexes["input"]
        wide = range(max(rows.start - self.halo, 0), min(rows.stop + self.halo, index.size))
        touched = [part for part in self._stretches(wide, index) if part.start < rows.stop and rows.start < part.stop]
        return range(touched[0].start, touched[-1].stop) if touched else rows

    def _stretches(self, rows: range, index: Index) -> list[range]:
        """The rows, cut wherever a halo must not reach across."""
        if not self.halo:
            return [rows]
        seams = self.halo_stops(index)
        inside = seams[np.searchsorted(seams, rows.start, "right") : np.searchsorted(seams, rows.stop)].tolist()
        return [range(start, stop) for start, stop in itertools.pairwise([rows.start, *inside, rows.stop])]


class FunctionTransform(Transform):
    """Calls a function with some rows, and with those of its fields that are the function's parameters."""

    function: ClassVar[Callable[..., xr.Dataset]]
    parameters: ClassVar[tuple[str, ...]]

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        return type(self).function(data, **{name: getattr(self, name) for name in self.parameters})

    def definition(self) -> tuple[Any, BaseModel]:
        return type(self).function, self


@functools.lru_cache(maxsize=256)  # one class a function, so that two stages of it can be equal
def _transform_class(function: Callable[..., xr.Dataset]) -> type[FunctionTransform]:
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
        fields[parameter.name] = signatures.field_of(function, parameter)
    made: type[FunctionTransform] = signatures.model_of(
        name,
        __base__=FunctionTransform,
        __module__=__name__,
        __doc__=function.__doc__,
        **{"halo": (NonNegativeInt, 0), **fields},
    )
    made.function, made.parameters = function, tuple(fields)
    identity.snapshot(function)
    return made


def _by_stretch(
    apply: Callable[[xr.Dataset], xr.Dataset], data: xr.Dataset, axis: str, stretches: list[range]
) -> xr.Dataset:
    """Apply a transform to each stretch alone. Together they are the rows of `data`."""
    if len(stretches) == 1:
        return apply(data)
    first = stretches[0].start
    parts = [apply(data.isel({axis: slice(s.start - first, s.stop - first)}).copy(deep=True)) for s in stretches]
    return xr.concat(parts, axis, data_vars="minimal", coords="minimal", compat="equals", join="exact")


def _close(a: xr.Variable, b: xr.Variable) -> bool:
    """Equal but for rounding, which may differ with the length of a sum."""
    if a.shape != b.shape or a.dtype.kind not in "fc" or b.dtype.kind not in "fc":
        return bool(a.equals(b))
    scale = np.abs(b.values).max(where=np.isfinite(b.values), initial=0)
    tolerance = min(32 * np.finfo(np.result_type(b.dtype, np.float32)).eps, 1e-5) + 1e-9
    return bool(np.allclose(a.values, b.values, rtol=0, atol=tolerance * scale, equal_nan=True))
