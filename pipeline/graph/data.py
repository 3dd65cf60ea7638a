"""The general form of a stage that yields rows of labelled arrays, and the one that holds a dataset in memory."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import xarray as xr

from pipeline.arrays import serial
from pipeline.arrays.moments import Moments
from pipeline.arrays.named import View
from pipeline.arrays.schema import Index, Rows, Schema
from pipeline.conventions import grids
from pipeline.conventions.axes import sample_axis
from pipeline.errors import ConfigError
from pipeline.graph.component import Role
from pipeline.graph.stage import Stage
from pipeline.storage.access import Storage

_BLOCK_BYTES = 1 << 22

Views = Mapping[str, Callable[[str], View]]
"""For each data input, what gives a view of one of its variables along the sample axis."""


@dataclass(frozen=True)
class Context:
    """What a data stage knows of its surroundings. Inputs are named as `Stage.inputs` names them."""

    storage: Storage
    indexes: Mapping[str, Index]
    """The sample axis of each data input."""
    templates: Mapping[str, xr.Dataset]
    """Each data input with no rows. Filled for `output_template` and `compute`."""
    folders: Mapping[str, str]
    """The folder of each input that is a job, such as a trained model. Filled once it has run, but not for the fit."""
    survey: Any = None
    """What `survey` returned."""
    state: Any = None
    """What the fit gave; None until it has run."""


@dataclass(frozen=True)
class Surveyor:
    """What a source may use to look at the outside world while a run is planned."""

    storage: Storage
    notes: str
    """The URL of an object in the cache for this stage's own use, to spare reading headers twice."""
    forced: bool = False
    """Whether the stage is forced, so that its notes must not be trusted."""


class GivesRows(Stage):
    """A job that leaves a store, and so may be named wherever a data stage is expected."""

    def as_data_stage(self) -> DataStage:
        """The stage that reads that store. It has this one as its only input."""
        raise NotImplementedError


class DataStage(Stage):
    """A stage whose output is cut into rows, any range of which can be computed alone.

    A subclass implements `compute`, and whichever other methods its defaults do not fit: the defaults
    describe a stage whose rows are those of its first input. All must be free of side effects.
    """

    cheap: ClassVar[bool] = False
    """Whether to fuse it into its consumers by default, rather than store it."""
    keeps_values: ClassVar[bool] = False
    """Whether it only labels the rows of `input`, so that values and their moments pass through."""
    applies_as_read: ClassVar[bool] = False
    """Whether each row rests on about one row of its inputs, so that the loader can apply it to data in place."""
    cheaper_fit: ClassVar[str] = ""
    """How to make its fit read less, for a plan to show where that reads much."""
    planned_after_jobs: ClassVar[bool] = False
    """Whether only the files of its input jobs tell its rows. It and all after it are then planned once those have run.

    Its context has their folders from `output_index` on, and `identify_rows` alone stands for what it reads there.
    """

    @classmethod
    def coerce(cls, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            raise ConfigError("an input is a stage or a dataset, not a name", hint="read files with Fetch(url=...)")
        if isinstance(value, GivesRows):
            return value.as_data_stage()
        return InMemory(data=value) if isinstance(value, xr.Dataset) else value

    @property
    def is_one_of_many(self) -> bool:
        """Whether other variants of it have the same values, as folds do. A job then reads it without a store."""
        return False

    def bound(self, context: Context) -> Self:
        """The stage to call the fit on, for a subclass whose methods take the context from `self`."""
        return self

    def survey(self, surveyor: Surveyor) -> Any:
        """Look at the outside world, once a run. The result reaches the other methods in their context."""
        return None

    def output_index(self, context: Context) -> Index:
        """How many rows there are, and their labels."""
        if not context.indexes:
            raise NotImplementedError(f"{type(self).__name__} has no input, so it must define output_index")
        return next(iter(context.indexes.values()))

    def output_template(self, context: Context) -> xr.Dataset | None:
        """The output with no rows, so that mistakes show before any data moves.

        It is asked again after the fit. With None, the engine learns it by computing the first two rows.
        """
        return None

    def rows_needed(self, rows: range, context: Context) -> Mapping[str, Rows]:
        """The rows of each data input that these output rows are computed from."""
        return dict.fromkeys(context.indexes, rows)

    def identify_rows(self, rows: range, context: Context) -> Any:
        """Whatever decides these rows' values besides the fields, the code and the input rows."""
        return [rows.start, rows.stop]

    def source_versions(self, context: Context) -> Mapping[str, str]:
        """The outside objects that the stage reads, and a version of each; it explains what changed."""
        return {}

    def advise(self, context: Context, previous_rows: int) -> str | None:
        """How to spare work next time, for a plan to show. The stage had `previous_rows` when it last ran."""
        return None

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        """These output rows, from the input rows that `rows_needed` asked for."""
        raise NotImplementedError(f"{type(self).__name__} must define compute")

    def rows_in_place(self, context: Context) -> int:
        """For a source that is read where it lies, the rows in one of its chunks. For any other stage 0."""
        return 0

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        """What `compute` gives for a variable of `template`, as a view, which is faster to read. None if it has none.

        A subclass does not inherit it, since it may compute otherwise.
        """
        return None

    def fit_rows(self, context: Context) -> tuple[str, Rows] | None:
        """The input and the rows to fit on; None for a stage without a fit."""
        return None

    def fit_reads_rows(self, template: xr.Dataset) -> bool:
        """False if the fit needs only its input's template. `fit` is then given that, and nothing is read."""
        return True

    def fit(self, data: xr.Dataset) -> Any:
        """Summarise some of the fit's rows, as numbers, text, lists, dicts, arrays or xarray objects."""
        raise NotImplementedError(f"{type(self).__name__} must define fit")

    def fit_from_moments(self, moments: Mapping[str, Moments], template: xr.Dataset) -> Any:
        """What `fit` would give for a stored partition that has these moments; None to have it read."""
        return None

    def merge_fits(self, a: Any, b: Any) -> Any:
        """Combine the summaries of earlier rows `a` and later rows `b`."""
        raise NotImplementedError(f"{type(self).__name__} has a fit, so it must define merge_fits")

    def finish_fit(self, summary: Any, template: xr.Dataset) -> Any:
        """The fitted state, from the summary of all the fit's rows and their input's template."""
        return summary

    def fit_metrics(self, state: Any) -> Mapping[str, float]:
        """Figures to report from the fitted state."""
        return {}

    def verify(self, rows: range, inputs: Mapping[str, xr.Dataset], output: xr.Dataset, context: Context) -> None:
        """Raise if the output for the stage's first rows shows that the stage breaks its form."""


@dataclass
class _Survey:
    data: xr.Dataset
    schema: Schema
    template_digest: str
    digests: dict[tuple[int, int], str] = field(default_factory=dict)


class InMemory(DataStage):
    """Rows of a dataset that the caller holds. They are identified by their values, so planning reads them."""

    cheap = True

    data: Annotated[xr.Dataset, Role.OPERATIONAL]
    """Kept out of the recipe, because `identify_rows` stands for it."""
    along: str | None = None
    """The sample axis, where the usual rule would pick another."""

    def survey(self, surveyor: Surveyor) -> _Survey:
        stacked = [dim for dim in self.data.dims if dim in self.data.indexes and self.data.indexes[dim].nlevels > 1]
        data = xr.decode_cf(self.data.reset_index(stacked), decode_timedelta=False).drop_encoding()
        axis = sample_axis((array.dims for array in data.data_vars.values()), self.along)
        data = grids.with_geometry(grids.with_measures(data, axis), axis)
        schema = Schema.like(data, Index.of(data, axis))
        return _Survey(data.transpose(axis, ...), schema, serial.digest(schema.empty()))

    def output_index(self, context: Context) -> Index:
        found: _Survey = context.survey
        return found.schema.index

    def output_template(self, context: Context) -> xr.Dataset:
        found: _Survey = context.survey
        return found.schema.template

    def identify_rows(self, rows: range, context: Context) -> Any:
        found: _Survey = context.survey
        step = max(_BLOCK_BYTES // max(found.schema.row_bytes, 1), 1)
        starts = range(rows.start - rows.start % step, rows.stop, step)
        blocks = [(max(start, rows.start), min(start + step, rows.stop)) for start in starts]
        for start, stop in blocks:
            if (start, stop) not in found.digests:
                hasher = hashlib.sha256()
                for name in found.schema.row_variables:
                    values = np.asarray(found.data.variables[name][start:stop].values)
                    # The bytes of an array of objects are their addresses.
                    hasher.update(repr(values.tolist()).encode() if values.dtype.kind == "O" else values.tobytes())
                found.digests[start, stop] = hasher.hexdigest()[:32]
        return [found.template_digest, [found.digests[block] for block in blocks]]

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        found: _Survey = context.survey
        part = found.data.isel({found.schema.axis: slice(rows.start, rows.stop)})
        return part.compute(scheduler="synchronous").copy(deep=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InMemory) and self.data is other.data and self.along == other.along

    __hash__ = DataStage.__hash__
