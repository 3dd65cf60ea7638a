"""`split`: says which rows are for training, validation and testing."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from pipeline import ConfigError, Context, DataStage, Index, Role, Transform, View, Views, axes, blaming, limits, times
from stages.coordinates.images import Area, by_areas, label_of_tiles
from stages.coordinates.indexes import narrowed, row_labels, take_rows
from stages.coordinates.matching import show
from stages.coordinates.periods import Period

Name = Annotated[str, Field(min_length=1)]


class Split(DataStage):
    """Adds the coordinate `split`. It cuts between rows, so a trajectory stays whole.

    Without `fractions`, `ranges`, `areas` or `folds`, it keeps the splits that the files give.

    `fractions` cut at `round(cumulative fraction * rows)`. The end of a range includes the whole period that it
    names, and names go in natural order, 9 before 10. A row in no split has the empty string. Holding out rows that
    an earlier stage was fitted on is refused as a leak.
    """

    cheap = True
    applies_as_read = True
    keeps_values = True

    input: DataStage
    fractions: Annotated[dict[Name, PositiveFloat] | None, Role.PICKS_ROWS] = None
    """Contiguous shares, in order: `{train: 0.8, test: 0.2}`. The cuts move when rows are added."""
    ranges: Annotated[dict[Name, Period | tuple[Period, ...]] | None, Role.PICKS_ROWS] = None
    """By label (or row number, on an axis without labels): `{train: {start: 1979, end: 2017}}`."""
    areas: Annotated[dict[Name, Area | tuple[Area, ...] | Literal["rest"]] | None, Role.PICKS_ROWS] = None
    """For images and their tiles, in their own coordinates: `{test: {x: [500000, 520000]}, train: rest}`.
    A row that lies across a border is in no split."""
    shuffle: Annotated[bool, Role.PICKS_ROWS] = False
    """Deal the rows out at random. For independent samples: neighbouring times would leak."""
    seed: Annotated[NonNegativeInt, Role.PICKS_ROWS] = 0
    stratify: Annotated[str | None, Role.PICKS_ROWS] = None
    """A class label. Each split gets its share of every class, to within a row."""
    within: Annotated[str | None, Role.PICKS_ROWS] = None
    """Divide only this split of the input, and keep its others: validation rows out of the files' `train`."""
    group: Annotated[str | None, Role.PICKS_ROWS] = None
    """A label whose rows stay together: `patient`, `time.year`. The shares are then as near as whole groups allow.
    By default the tiles of each of several images stay together; `group: sample` deals them out one by one."""
    folds: Annotated[Annotated[limits.Width, Field(ge=2)] | None, Role.PICKS_ROWS] = None
    """Cut the rows into so many parts, for cross-validation. Any `fractions` divide what is not held out."""
    fold: Annotated[NonNegativeInt | None, Role.PICKS_ROWS] = None
    """The part that is held out, from 0; sweep it. It is named `test`, or with `within`, `val`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fractions and self.ranges:
            raise ConfigError("a split takes either `fractions` or `ranges`", hint="remove one of them")
        if self.areas and (self.fractions or self.ranges or self.folds or self.group):
            hint = "a second `split` can divide one of its parts, with `within`"
            raise ConfigError("`areas` take no `fractions`, `ranges`, `folds` or `group`", hint=hint, field="areas")
        if list((self.areas or {}).values()).count("rest") > 1:
            raise ConfigError("only one split can take the rest", field="areas")
        has_shares, has_places = self.fractions or self.folds, self.ranges or self.areas
        needs_shares = self.shuffle or self.stratify or ((self.within or self.group) and not has_places)
        if needs_shares and not has_shares:
            hint = "e.g. fractions: {train: 0.8, test: 0.2}"
            raise ConfigError("`shuffle`, `stratify`, `group` and `within` need `fractions` or `folds`", hint=hint)
        if (self.folds is None) != (self.fold is None) or (self.fold or 0) >= (self.folds or 1):
            hint = "e.g. folds: 3, sweep: {fold: [0, 1, 2]}"
            raise ConfigError("`folds` needs a `fold` from 0 to one less than it", hint=hint, field="fold")
        if self.folds and (self.ranges or self._held_out in (self.fractions or ())):
            hint = "`fractions` may divide the other rows, such as {train: 0.9, val: 0.1}"
            raise ConfigError(f"with `folds`, the `fold` alone decides '{self._held_out}'", hint=hint, field="folds")
        if self.seed and not self.shuffle:
            raise ConfigError("`seed` does nothing without `shuffle`", hint="add shuffle: true", field="seed")
        if self.fractions and not math.isclose(total := sum(self.fractions.values()), 1, abs_tol=1e-6):
            raise ConfigError(f"the fractions add up to {total:g}", hint="make them add up to 1", field="fractions")
        return self

    @property
    def is_one_of_many(self) -> bool:
        return bool(self.folds)

    @property
    def _held_out(self) -> str:
        return "val" if self.within else "test"

    def output_index(self, context: Context) -> Index:
        index = context.indexes["input"]
        names = list(self.fractions or self.ranges or self.areas or {})
        if self.folds:
            names = [*(names or [self.within or "train"]), self._held_out]
        if not names:
            if not index.splits:
                hint = "add `fractions: {train: 0.8, test: 0.2}` or `ranges`, or give fetch a `url` for each split"
                raise ConfigError("the data has no splits of its own to keep", hint=hint)
            return index
        index.compact_rows_of(self.within, field="within")  # it refuses a split that is not there
        kept = [name for name in index.splits if name != self.within] if self.within else []
        if taken := set(names) & set(kept):
            message = f"rows of '{self.within}' would be added to the split '{min(taken)}', which the data has already"
            raise ConfigError(message, hint="give the new part another name", field="within")
        rows = slice(None) if self.within is None else np.flatnonzero(index.in_split(self.within))
        part = index if isinstance(rows, slice) else take_rows(index, rows)
        if self.areas:
            numbers = by_areas(part, self.areas)
        elif self.ranges:
            numbers = self._by_ranges(part, names)
        else:
            numbers = self._by_shares(part)
        after = _unassigned(index.size, len(names) + len(kept))
        for number, name in enumerate(kept, start=len(names)):
            after[index.in_split(name)] = number
        after[rows] = numbers
        self._refuse_leak(index, [*names, *kept], after)
        self._refuse_cut_group(part, names, numbers)
        if index.splits and self.within is None and not any(isinstance(s, Split) for s in self.upstream()):
            message = f"split replaces the files' own splits ({', '.join(index.splits)}); `within` divides just one"
            warnings.warn(message, stacklevel=1)
        return index.with_splits([*names, *kept], after)

    def advise(self, context: Context, previous_rows: int) -> str | None:
        index = context.indexes["input"]
        if not self.fractions or index.size <= previous_rows or self.shuffle or self.stratify or self.within:
            return None
        if self._group_of(index) or self.folds:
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

    def _by_shares(self, index: Index) -> NDArray[Any]:
        """The number of each row's split. Without `group`, each row is a group of its own."""
        groups = self._groups(index)
        order = self._dealing_order(index, groups)
        sizes = None if groups is None else np.bincount(groups)
        fractions = self.fractions or {"train": 1.0}
        numbers = _unassigned(len(order), len(fractions) + 1)
        if self.folds:
            shares = {f"fold {number}": 1 / self.folds for number in range(self.folds)}
            is_held_out = self._deal(shares, order, sizes, index, "folds") == self.fold
            numbers[order[is_held_out]] = len(fractions)
            order = order[~is_held_out]
        numbers[order] = self._deal(fractions, order, sizes, index, "fractions")
        return numbers if groups is None else numbers[groups]

    def _deal(
        self, shares: Mapping[str, float], order: NDArray[Any], sizes: NDArray[Any] | None, index: Index, field: str
    ) -> NDArray[Any]:
        """The number of the share of each group, in their order. A cut lies at the boundary that is nearest to it."""
        count = len(order)
        edges = None if sizes is None else np.append(0, np.cumsum(sizes[order]))
        total = count if edges is None else edges[-1]
        wanted = [round(share * total) for share in itertools.accumulate(shares.values())][:-1]
        cuts = [0]
        for number, row in enumerate(wanted):
            if edges is None:
                cuts.append(min(row, count))
            else:  # however unequal the groups are, each share gets one
                cut = int(np.abs(edges - row).argmin())
                earliest, latest = cuts[-1] + 1, count - len(wanted) + number
                cuts.append(min(max(cut, earliest), latest))
        counts = np.diff([*cuts, count])
        for name, own in zip(shares, counts, strict=True):
            if own < 1:
                group = self._group_of(index)
                among = f"groups of '{group}'" if group else f"rows along '{index.axis}'"
                hint = "give it a larger fraction" if field == "fractions" and not group else "make fewer parts"
                if group != self.group:
                    hint += f"; or cut the images apart, by `areas` or with `group: {index.axis}`"
                raise ConfigError(f"'{name}' gets none of the {count} {among}", hint=hint, field=f"{field}.{name}")
        return np.repeat(narrowed(np.arange(len(counts))), counts)

    def _group_of(self, index: Index) -> str | None:
        """Fetch cuts large images unasked, and one patient's tiles must not end up in training and in testing."""
        return self.group or label_of_tiles(index)

    def _groups(self, index: Index) -> NDArray[np.int64] | None:
        """The group of each row. Groups are numbered in the order in which they first appear."""
        if (group := self._group_of(index)) is None:
            return None
        labels = row_labels(index, group, "group")
        if (blank := np.flatnonzero((labels == "") | (labels != labels))).size:
            message = f"{blank.size:,} rows have no '{group}', the first being row {blank[0]}"
            raise ConfigError(message, hint="give each its group, or `select` the others", field="group")
        _, first, groups = np.unique(labels, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[groups]

    def _dealing_order(self, index: Index, groups: NDArray[np.int64] | None) -> NDArray[Any]:
        count = index.size if groups is None else groups.max() + 1
        if self.shuffle:  # numpy keeps a bit generator's stream from release to release, but not a permutation's
            order = narrowed(np.argsort(np.random.PCG64(self.seed).random_raw(count), kind="stable"))
        else:
            order = narrowed(np.arange(count))
        if self.stratify is None:
            return order
        classes = _class_numbers(row_labels(index, self.stratify, "stratify"))
        if groups is not None:  # a group counts as the class that most of its rows have
            pairs, counts = np.unique(np.stack([groups, classes]), axis=1, return_counts=True)
            pairs = pairs[:, np.lexsort((-counts, pairs[0]))]
            classes = pairs[1, np.unique(pairs[0], return_index=True)[1]]
        return order[np.argsort(_evenly_spread(classes[order]), kind="stable")]

    def _refuse_cut_group(self, index: Index, names: list[str], numbers: NDArray[Any]) -> None:
        if not (self.group and self.ranges):
            return
        splits = np.array([*names, ""], object)[numbers]
        seen: dict[Any, str] = {}
        for group, split in zip(row_labels(index, self.group, "group").tolist(), splits.tolist(), strict=True):
            if split and seen.setdefault(group, split) != split:
                message = f"{self.group} {group} has rows in both '{seen[group]}' and '{split}'"
                raise ConfigError(message, hint="move the ends of the ranges, or use `fractions`", field="ranges")

    def _by_ranges(self, index: Index, names: list[str]) -> NDArray[Any]:
        labels, numbers = _labels(index), _unassigned(index.size, len(names))
        if index.axis in index.coords:
            labels = times.within_periods(labels, index.coords[index.axis].attrs)
        for number, (name, given) in enumerate((self.ranges or {}).items()):
            field = f"ranges.{name}"
            periods = [given] if isinstance(given, Period) else given
            with blaming(field):
                inside = np.logical_or.reduce([period.holds(labels) for period in periods])
            if not inside.any():
                hint = f"'{index.axis}' runs from {show(labels[0])} to {show(labels[-1])}"
                raise ConfigError(f"the range of '{name}' holds no rows", hint=hint, field=field)
            if (shared := np.flatnonzero(inside & (numbers >= 0))).size:
                message = f"'{names[numbers[shared[0]]]}' and '{name}' both hold {show(labels[shared[0]])}"
                raise ConfigError(message, hint="an end includes the whole period that it names", field=field)
            numbers[inside] = number
        return numbers

    def _refuse_leak(self, index: Index, names: list[str], after: NDArray[Any]) -> None:
        for stage in self.upstream():
            split = getattr(stage, "split", "train")
            if not isinstance(stage, Transform) or not stage.has_fit or stage.fit_on or split is None:
                continue
            name = stage.definition()[0].__name__
            verb = "normalized" if name == "Normalize" else f"fitted by {name}"
            of_fitted = after[index.in_split(split)] if index.splits else after
            if np.isin(of_fitted, [number for number, own in enumerate(names) if own != split]).any():
                raise ConfigError(
                    f"the data is {verb} before it is split, so held-out rows would shape the statistics",
                    hint="put `split` first; or, if that is meant, give the fitted stage `split: null`",
                    field="input",
                )


def _unassigned(rows: int, splits: int) -> NDArray[Any]:
    """Room for the number of each row's split, in as few bytes as hold it. -1 is none."""
    return np.full(rows, -1, np.min_scalar_type(-splits))


def _class_numbers(labels: NDArray[Any]) -> NDArray[Any]:
    return narrowed(np.searchsorted(np.unique(labels), labels))


def _evenly_spread(classes: NDArray[Any]) -> NDArray[np.float64]:
    """Places from 0 to 1 that spread each class evenly, in order, so that any cut takes its share of it."""
    sizes = np.bincount(classes)
    by_class, places = narrowed(np.argsort(classes, kind="stable")), np.empty(len(classes))
    for members in np.split(by_class, np.cumsum(sizes)[:-1]):
        places[members] = (np.arange(len(members)) + 0.5) / len(members)
    return places


def _labels(index: Index) -> NDArray[Any]:
    return index.coords[index.axis].values if index.axis in index.coords else np.arange(index.size)
