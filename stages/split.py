"""`split`: says which rows are for training, validation and testing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, model_validator

from pipeline import ConfigError, Context, DataStage, Index, Role, axes
from stages.normalize import Normalize
from stages.periods import Period

Name = Annotated[str, Field(min_length=1)]


class Split(DataStage):
    """Adds the coordinate `split`. It cuts between rows, so a trajectory stays whole."""

    cheap = True
    keeps_values = True

    input: DataStage
    fractions: Annotated[dict[Name, PositiveFloat] | None, Role.PICKS_ROWS] = None
    """Contiguous shares, in order: `{train: 0.8, test: 0.2}`. The cuts move when rows are added."""
    ranges: Annotated[dict[Name, Period | tuple[Period, ...]] | None, Role.PICKS_ROWS] = None
    """By label (or row number, on an axis without labels): `{train: {start: 1979, end: 2017}}`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.fractions) == bool(self.ranges):
            raise ConfigError(
                "a split takes either `fractions` or `ranges`", hint="e.g. fractions: {train: 0.8, test: 0.2}"
            )
        if self.fractions and not math.isclose(total := sum(self.fractions.values()), 1, abs_tol=1e-6):
            raise ConfigError(f"the fractions add up to {total:g}", hint="make them add up to 1", field="fractions")
        return self

    def output_index(self, context: Context) -> Index:
        index = context.indexes["input"]
        if not index.splits:
            self._refuse_leak()
        names = list(self.fractions or self.ranges or {})
        numbers = self._by_fractions(index) if self.fractions else self._by_ranges(index, names)
        return index.with_coords(**{axes.SPLIT: xr.Variable(index.axis, np.array([*names, ""])[numbers])})

    def output_template(self, context: Context) -> xr.Dataset:
        return context.templates["input"]

    def identify_rows(self, rows: range, context: Context) -> Any:
        return None  # the labels are in every fingerprint already

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        return inputs["input"].drop_vars(axes.SPLIT, errors="ignore")  # the engine adds the index's labels

    def _by_fractions(self, index: Index) -> NDArray[np.int64]:
        fractions = self.fractions or {}
        cuts = [0, *(round(share * index.size) for share in itertools.accumulate(fractions.values()))]
        counts = np.diff([*cuts[:-1], index.size])
        for name, count in zip(fractions, counts, strict=True):
            if count < 1:
                message = f"'{name}' gets none of the {index.size} rows along '{index.axis}'"
                raise ConfigError(message, hint="give it a larger fraction", field=f"fractions.{name}")
        return np.repeat(np.arange(len(counts)), counts)

    def _by_ranges(self, index: Index, names: list[str]) -> NDArray[np.int64]:
        labels = index.coords[index.axis].values if index.axis in index.coords else np.arange(index.size)
        numbers = np.full(index.size, -1)
        for number, (name, given) in enumerate((self.ranges or {}).items()):
            field = f"ranges.{name}"
            try:
                inside = np.logical_or.reduce(
                    [period.holds(labels) for period in ([given] if isinstance(given, Period) else given)]
                )
            except ConfigError as error:
                error.field = field
                raise
            if not inside.any():
                hint = f"'{index.axis}' runs from {_show(labels[0])} to {_show(labels[-1])}"
                raise ConfigError(f"the range of '{name}' holds no rows", hint=hint, field=field)
            if (shared := np.flatnonzero(inside & (numbers >= 0))).size:
                message = f"'{names[numbers[shared[0]]]}' and '{name}' both hold {_show(labels[shared[0]])}"
                raise ConfigError(message, hint="an end includes the whole period that it names", field=field)
            numbers[inside] = number
        return numbers

    def _refuse_leak(self) -> None:
        for stage in self.upstream():
            fitted_on_all = isinstance(stage, Normalize) and stage.split is not None and stage.fit_on is None
            if fitted_on_all and not any(isinstance(earlier, Split) for earlier in stage.upstream()):
                raise ConfigError(
                    "the data is normalized before it is split, so held-out rows would shape the statistics",
                    hint="put `split` before `normalize`; or, if that is meant, give normalize `split: null`",
                    field="input",
                )


def _show(label: Any) -> str:
    return str(np.datetime_as_string(label, "s")) if isinstance(label, np.datetime64) else str(label)
