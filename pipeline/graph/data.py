"""The general form of a stage that yields rows of labelled arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import xarray as xr

from pipeline.arrays.moments import Moments
from pipeline.arrays.schema import Index, Rows
from pipeline.graph.stage import Stage
from pipeline.storage.access import Storage


@dataclass(frozen=True)
class Context:
    """What a data stage knows of its surroundings. Inputs are named as `Stage.inputs` names them."""

    storage: Storage
    indexes: Mapping[str, Index]
    """The sample axis of each data input."""
    templates: Mapping[str, xr.Dataset]
    """Each data input with no rows. Filled for `output_template`, the fit and `compute`."""
    folders: Mapping[str, str]
    """The folder of each input that is a job, such as a trained model. Filled once it has run."""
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


class DataStage(Stage):
    """A stage whose output is cut into rows, any range of which can be computed alone.

    A subclass implements `compute`, and whichever other methods its defaults do not fit: the defaults
    describe a stage whose rows are those of its first input. All must be free of side effects.
    """

    cheap: ClassVar[bool] = False
    """Whether to fuse it into its consumers by default, rather than store it."""
    keeps_values: ClassVar[bool] = False
    """Whether it only labels the rows of `input`, so that values and their moments pass through."""

    @classmethod
    def coerce(cls, value: Any) -> Any:
        from pipeline.graph.memory import InMemory

        return InMemory(data=value) if isinstance(value, xr.Dataset) else value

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

    def fit_rows(self, context: Context) -> tuple[str, Rows] | None:
        """The input and the rows to fit on; None for a stage without a fit."""
        return None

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
