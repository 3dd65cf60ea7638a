"""`select`: some variables, rows and part of the grid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import xarray as xr
from pydantic import Field

from pipeline import (
    ConfigError,
    Context,
    DataError,
    DataStage,
    Index,
    Role,
    Rows,
    Surveyor,
    View,
    Views,
    axes,
    extents,
    suggest,
)
from stages.arguments.variables import check_variables
from stages.coordinates import meshes, picks
from stages.coordinates.indexes import classes_of, consecutive, known_names, known_values, known_variables, take_rows


class Select(DataStage):
    """Keeps the steps that `where` names. The same on `fetch`, as `select`, spares reading the rest.

    A range includes both ends, in either order, and counts steps on an axis without labels. On time, latitude and
    longitude, a list of two is a range. A date names its whole period. The axis stays even if one step is left, and
    an empty selection is an error. Rows can also be picked by `split`, or by a source's class label that no stage has
    changed.

    Longitudes run eastwards and take the box's numbering. A falling pair that would go over half way round is taken
    as written backwards. On an unstructured grid, latitude and longitude keep the points in the box; on a curvilinear
    one, the smallest block around them.
    """

    cheap = True
    applies_as_read = True

    input: DataStage
    where: Annotated[dict[str, picks.Pick], Role.PICKS_ROWS] = Field(default_factory=dict)
    """By axis or coordinate: `{time: {start: 2000, end: 2009, every: 4}, lon: [-20, 40], level: [500, 850]}`.
    `{time: {last: 8}}` takes the latest steps, `{lead: 12h}` a lead of predictions, and `{site: [oslo, lima]}` the
    rows of a table by their text."""
    variables: Annotated[tuple[str, ...], Field(min_length=1)] | None = None

    def survey(self, surveyor: Surveyor) -> dict[str, Any]:
        return {}  # a place for the chosen rows, which last as long as the plan

    def output_index(self, context: Context) -> Index:
        return take_rows(context.indexes["input"], self._rows(context))

    def output_template(self, context: Context) -> xr.Dataset:
        return self._cut(context.templates["input"], context)

    def rows_needed(self, rows: range, context: Context) -> Mapping[str, Rows]:
        return {"input": consecutive(self._rows(context)[rows.start : rows.stop : rows.step])}

    def identify_rows(self, rows: range, context: Context) -> Any:
        inner = self._parts(context.indexes["input"])[1]
        return [
            [name, pick.model_dump(exclude=set() if pick.last else {"last"}) if isinstance(pick, picks.Span) else pick]
            for name, pick in sorted(inner.items())
        ]

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        self._check_labels(rows, inputs["input"], context)
        return self._cut(inputs["input"], context)

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        index, given = context.indexes["input"], context.templates["input"]
        if self.where.keys() & known_names(index) & given.data_vars.keys():
            return None  # `compute` checks those labels
        steps = picks.cut(given, self._parts(index)[1], "where", also=[index.axis])[1]
        return inputs["input"](name).take({**steps, index.axis: self._rows(context)})

    def _check_labels(self, rows: range, data: xr.Dataset, context: Context) -> None:
        """Rows are picked while planning, by the source's values, which a stage since then may have replaced."""
        index, chosen = context.indexes["input"], self._rows(context)[rows.start : rows.stop : rows.step]
        known = known_variables(index)
        for name in self.where.keys() & known.keys() & data.data_vars.keys():
            if not np.array_equal(data[name].values, known[name][chosen]):
                raise DataError(
                    f"rows are picked by the source's '{name}', which a stage before this one has changed",
                    hint="put `select` before that stage, and give it the source's values",
                    field=f"where.{name}",
                )

    def _parts(self, index: Index) -> tuple[dict[str, picks.Pick], dict[str, picks.Pick]]:
        """The picks of rows, and the others."""
        along = {index.axis, axes.SPLIT, *known_names(index)}
        outer = {name: pick for name, pick in self.where.items() if name in along}
        return outer, {name: pick for name, pick in self.where.items() if name not in along}

    def _rows(self, context: Context) -> picks.Steps:
        if "rows" not in context.survey:
            index = context.indexes["input"]
            known = {**known_variables(index), **known_values(index, self.where)}
            labels = {**{name: xr.Variable(index.axis, own) for name, own in known.items()}, **index.coords}
            where = {name: _numbered(name, pick, index) for name, pick in self._parts(index)[0].items()}
            context.survey["rows"] = picks.rows(index.axis, index.size, labels, where, "where")
        return np.asarray(context.survey["rows"])

    def _cut(self, data: xr.Dataset, context: Context) -> xr.Dataset:
        index = context.indexes["input"]
        check_variables(self.variables or (), data)
        data, steps = picks.cut(data, self._parts(index)[1], "where", also=[index.axis])
        _check_order(index, steps)
        if not self.variables:
            return data
        mesh = {name: coord for name, coord in data.coords.variables.items() if meshes.is_part(coord)}
        return data[list(self.variables)].assign_coords(mesh)


def _check_order(index: Index, steps: Mapping[str, picks.Steps]) -> None:
    """An axis of images that keeps its length is taken to be as it was read."""
    for label in index.coords.values():
        dim, length = label.attrs.get(extents.EXTENT_OF, ""), label.attrs.get(extents.PADDED_TO)
        if dim in steps and len(steps[dim]) == length and not np.array_equal(steps[dim], np.arange(length)):
            message = f"in another order along '{dim}', images would lose their ends and their places"
            raise ConfigError(message, hint="leave that axis as it is", field=f"where.{dim}")


def _numbered(name: str, pick: picks.Pick, index: Index) -> picks.Pick:
    """A pick of a text column's values, as the numbers that stand for them. Those numbers may be given too."""
    classes = list(classes_of(index).get(name, ()))
    if not classes or isinstance(pick, picks.Span):
        return pick
    listed = [pick] if isinstance(pick, str) else pick
    if unknown := [text for text in listed if text not in classes and not text.removeprefix("-").isdigit()]:
        hint = suggest(unknown[0], classes, "values")
        raise ConfigError(f"no row's '{name}' is '{unknown[0]}'", hint=hint, field=f"where.{name}")
    return tuple(str(classes.index(text)) if text in classes else text for text in listed)
