"""`split`: says which rows are for training, validation and testing."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from pipeline import ConfigError, Context, DataStage, Index, Role, Transform, View, Views, axes, suggest, times
from stages.coordinates.indexes import known_values, take_rows
from stages.coordinates.matching import show
from stages.coordinates.periods import Period

Name = Annotated[str, Field(min_length=1)]


class Split(DataStage):
    """Adds the coordinate `split`. It cuts between rows, so a trajectory stays whole.

    With neither `fractions` nor `ranges`, it keeps the splits that the files give.
    """

    cheap = True
    applies_as_read = True
    keeps_values = True

    input: DataStage
    fractions: Annotated[dict[Name, PositiveFloat] | None, Role.PICKS_ROWS] = None
    """Contiguous shares, in order: `{train: 0.8, test: 0.2}`. The cuts move when rows are added."""
    ranges: Annotated[dict[Name, Period | tuple[Period, ...]] | None, Role.PICKS_ROWS] = None
    """By label (or row number, on an axis without labels): `{train: {start: 1979, end: 2017}}`."""
    shuffle: Annotated[bool, Role.PICKS_ROWS] = False
    """Deal the rows out at random. For independent samples: neighbouring times would leak."""
    seed: Annotated[NonNegativeInt, Role.PICKS_ROWS] = 0
    stratify: Annotated[str | None, Role.PICKS_ROWS] = None
    """A class label. Each split gets its share of every class, to within a row."""
    within: Annotated[str | None, Role.PICKS_ROWS] = None
    """Divide only this split of the input, and keep its others: validation rows out of the files' `train`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fractions and self.ranges:
            raise ConfigError("a split takes either `fractions` or `ranges`", hint="remove one of them")
        if not self.fractions and (self.shuffle or self.stratify or (self.within and not self.ranges)):
            hint = "e.g. fractions: {train: 0.8, test: 0.2}"
            raise ConfigError("`shuffle`, `stratify` and `within` need `fractions`", hint=hint)
        if self.seed and not self.shuffle:
            raise ConfigError("`seed` does nothing without `shuffle`", hint="add shuffle: true", field="seed")
        if self.fractions and not math.isclose(total := sum(self.fractions.values()), 1, abs_tol=1e-6):
            raise ConfigError(f"the fractions add up to {total:g}", hint="make them add up to 1", field="fractions")
        return self

    def output_index(self, context: Context) -> Index:
        index = context.indexes["input"]
        names = list(self.fractions or self.ranges or {})
        if not names:
            if not index.splits:
                hint = "add `fractions: {train: 0.8, test: 0.2}` or `ranges`, or give fetch a `url` for each split"
                raise ConfigError("the data has no splits of its own to keep", hint=hint)
            return index
        before = index.coords[axes.SPLIT].values if index.splits else np.full(index.size, "")
        index.rows_of(self.within, field="within")
        for name in sorted(set(names) & set(index.splits) - {self.within}) if self.within else ():
            message = f"rows of '{self.within}' would be added to the split '{name}', which the data has already"
            raise ConfigError(message, hint="give the new part another name", field="within")
        rows = np.arange(index.size) if self.within is None else np.flatnonzero(before == self.within)
        part = index if self.within is None else take_rows(index, rows)
        numbers = self._by_fractions(part) if self.fractions else self._by_ranges(part, names)
        after = before.astype(object)
        after[rows] = np.array([*names, ""], object)[numbers]
        self._refuse_leak(before, after)
        if index.splits and self.within is None and not any(isinstance(s, Split) for s in self.upstream()):
            message = f"split replaces the files' own splits ({', '.join(index.splits)}); `within` divides just one"
            warnings.warn(message, stacklevel=1)
        return index.with_coords(**{axes.SPLIT: xr.Variable(index.axis, after.astype(str))})

    def advise(self, context: Context, previous_rows: int) -> str | None:
        index = context.indexes["input"]
        if not self.fractions or index.size <= previous_rows or self.shuffle or self.stratify or self.within:
            return None
        labels, cuts = _labels(index), self._cuts(previous_rows)
        ranges = []
        for name, (start, stop) in zip(self.fractions, itertools.pairwise(cuts), strict=True):
            ends = [f"start: {show(labels[start])}"] if start else []
            ends += [f"end: {show(labels[stop - 1])}"] if stop < previous_rows else []
            ranges.append(f"{name}: {{{', '.join(ends)}}}")
        return (
            "`fractions` move the training rows whenever rows are added, so all that is fitted or trained on them "
            f"runs again; to keep it, use ranges: {{{', '.join(ranges)}}}"
        )

    def output_template(self, context: Context) -> xr.Dataset:
        return context.templates["input"]

    def identify_rows(self, rows: range, context: Context) -> Any:
        return None  # the labels are in every fingerprint already

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        return inputs["input"].drop_vars(axes.SPLIT, errors="ignore")  # the engine adds the index's labels

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        return inputs["input"](name)

    def _cuts(self, size: int) -> list[int]:
        shares = list(itertools.accumulate((self.fractions or {}).values()))
        return [0, *(round(share * size) for share in shares[:-1]), size]

    def _by_fractions(self, index: Index) -> NDArray[np.int64]:
        fractions, counts = self.fractions or {}, np.diff(self._cuts(index.size))
        for name, count in zip(fractions, counts, strict=True):
            if count < 1:
                message = f"'{name}' gets none of the {index.size} rows along '{index.axis}'"
                raise ConfigError(message, hint="give it a larger fraction", field=f"fractions.{name}")
        numbers = np.empty(index.size, np.int64)
        numbers[self._dealing_order(index)] = np.repeat(np.arange(len(counts)), counts)
        return numbers

    def _dealing_order(self, index: Index) -> NDArray[np.int64]:
        order = np.arange(index.size)
        if self.shuffle:  # numpy keeps a bit generator's stream from release to release, but not a permutation's
            order = np.argsort(np.random.PCG64(self.seed).random_raw(index.size), kind="stable")
        if self.stratify is None:
            return order
        known = known_values(index)
        if self.stratify not in known:
            hint = (
                suggest(self.stratify, known, "labels") + "; a label has one whole number or text a row, in the source"
            )
            raise ConfigError(f"there is no label '{self.stratify}'", hint=hint, field="stratify")
        _, classes, sizes = np.unique(known[self.stratify][order], return_inverse=True, return_counts=True)
        # Each class is spread evenly along the order, so that any cut takes its share of it.
        ranks = np.argsort(np.argsort(classes, kind="stable")) - (np.cumsum(sizes) - sizes)[classes]
        return order[np.argsort((ranks + 0.5) / sizes[classes], kind="stable")]

    def _by_ranges(self, index: Index, names: list[str]) -> NDArray[np.int64]:
        labels, numbers = _labels(index), np.full(index.size, -1)
        if index.axis in index.coords:
            labels = times.within_periods(labels, index.coords[index.axis].attrs)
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
                hint = f"'{index.axis}' runs from {show(labels[0])} to {show(labels[-1])}"
                raise ConfigError(f"the range of '{name}' holds no rows", hint=hint, field=field)
            if (shared := np.flatnonzero(inside & (numbers >= 0))).size:
                message = f"'{names[numbers[shared[0]]]}' and '{name}' both hold {show(labels[shared[0]])}"
                raise ConfigError(message, hint="an end includes the whole period that it names", field=field)
            numbers[inside] = number
        return numbers

    def _refuse_leak(self, before: NDArray[Any], after: NDArray[Any]) -> None:
        for stage in self.upstream():
            split = getattr(stage, "split", "train")
            if not isinstance(stage, Transform) or not stage.has_fit or stage.fit_on or split is None:
                continue
            name = stage.definition()[0].__name__
            verb = "normalized" if name == "Normalize" else f"fitted by {name}"
            fitted = before == split if (before != "").any() else np.ones(len(before), bool)
            if (fitted & (after != split) & (after != "")).any():
                raise ConfigError(
                    f"the data is {verb} before it is split, so held-out rows would shape the statistics",
                    hint="put `split` first; or, if that is meant, give the fitted stage `split: null`",
                    field="input",
                )


def _labels(index: Index) -> NDArray[Any]:
    return index.coords[index.axis].values if index.axis in index.coords else np.arange(index.size)
