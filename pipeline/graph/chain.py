"""The transforms between a source and a model, with their fitted state: replayable both ways."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from pipeline.errors import ConfigError
from pipeline.graph.conformity import Conforming
from pipeline.graph.data import DataStage
from pipeline.graph.recipe import recipe
from pipeline.graph.stage import Stage
from pipeline.graph.transform import Transform


@dataclass(frozen=True)
class Chain:
    """Transforms in the order that they were applied, each with its state and its stage's name."""

    steps: Sequence[tuple[str, Transform]]
    records: Sequence[Mapping[str, Any]]
    """The same as plain data, which a model's folder keeps."""
    start: str | None = None
    """The stage that made the rows, if a transform before it has already changed their values."""
    folders: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By step and field, the folders of the jobs that steps consume, such as an encoder's model."""
    source: xr.Dataset | None = None
    """The first step's input, with no rows, where that is known."""

    @property
    def stops_at(self) -> str | None:
        """The last stage without `invert`, whose output `invert` returns; None if it reaches the source."""
        return next((name for name, step in reversed(self.steps) if not step.invertible), self.start)

    @property
    def space(self) -> str:
        """`physical`, or else the stage in whose units `invert` leaves the values."""
        kept = itertools.dropwhile(lambda step: step.invertible, (step for _, step in reversed(self.steps)))
        is_physical = self.start is None and all(step.keeps_units for step in kept)
        return "physical" if is_physical else str(self.stops_at)

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        """Take data like the source's through every step, without refitting."""
        for _, step in self.steps:
            data = step._replay(data)
        return data

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        """Undo the steps from the last, as far as they can be undone."""
        if not isinstance(data, xr.Dataset):
            hint = "give it labels first: result.open().isel(...).copy(data={name: values})"
            raise ConfigError(f"a {type(data).__name__} cannot be inverted, only xarray objects", hint=hint)
        for _, step in reversed(self.steps):
            if not step.invertible:
                break
            data = step.invert(data)
        return data


def keeps_rows(stage: DataStage) -> bool:
    """Whether each of its rows is made from the same row of its `input`, so that it can be part of a chain."""
    return isinstance(stage, Transform) or stage.keeps_values


def row_for_row(stage: DataStage) -> list[DataStage]:
    """A stage and those before it that keep rows as they are, from the stage that made the rows."""
    stages = [stage]
    while keeps_rows(stages[-1]):
        source = stages[-1].inputs()["input"]
        assert isinstance(source, DataStage)
        stages.append(source)
    return stages[::-1]


def replay(
    prepared: DataStage, data: DataStage, any_resolution: bool = False, free_axes: Sequence[str] = ()
) -> DataStage:
    """`data`, taken through the transforms that led to `prepared`, with their state and never refitted.

    Transforms that `data` has had already are not repeated. Where it has its own version of one, such
    as a `normalize` fitted on itself, it is taken from just before that.
    """
    steps = row_for_row(prepared)
    if data in steps:
        return prepared
    missing = [step for step in steps[1:] if isinstance(step, Transform)]
    given = row_for_row(data)
    _check_repeatable(steps[0], given[0])
    kept, source = _already_done(given, missing)
    start = given[kept - 1]
    for stage in given[kept:]:
        if stage.keeps_values:  # its own splits
            start = _rewired(stage, input=start)
        elif not any(recipe(stage) == recipe(step) for step in missing):
            raise ConfigError(
                f"the data passes through {_name(stage)}, which the model's own input did not, at that place",
                hint="put it before the stages that the model repeats, and leave those out: they are added for you",
                field="data",
            )
    if row_for_row(source)[0] != steps[0]:
        start = Conforming(
            input=start, source=source, like=steps[0], any_resolution=any_resolution, free_axes=tuple(free_axes)
        )
    for step in missing:
        start = _rewired(step, input=start, fit_on=(step.fit_on or step.input) if step.has_fit else None)
    return start


def _check_repeatable(ours: DataStage, theirs: DataStage) -> None:
    """A fitted transform before the stage that made the rows cannot be replayed, so the data must have had it."""
    twins = [stage for stage in theirs.upstream() if isinstance(stage, Transform)]
    for step in ours.upstream():
        if isinstance(step, Transform) and step.has_fit and not any(_same_step(step, twin) for twin in twins):
            raise ConfigError(
                f"{_name(step)} cannot be repeated on other data, because {_name(ours)} comes after it",
                hint=f"prepare the data with the same stages, and give its own {_name(step)} a `fit_on`",
                field="data",
            )


def _already_done(given: list[DataStage], missing: list[Transform]) -> tuple[int, DataStage]:
    """How many of the `given` stages to keep, and the last before any that the model had too. Those leave `missing`.

    the model's   fetch                 normalize  tokenize
    given         fetch  rename  split  normalize (the same fit)    keeps 4; the source is split; tokenize is missing
    given         fetch  rename  split  normalize (its own fit)     keeps 3; the source is split; both are missing
    """
    source, any_shared = given[0], False
    for number, stage in enumerate(given[1:], start=1):
        twin = next((step for step in missing if type(step) is type(stage)), None)
        if twin is not None and isinstance(stage, Transform):
            if twin is not missing[0] or not _same_step(twin, stage):
                return number, source
            missing.pop(0)
            any_shared = True
        if not any_shared:
            source = stage
    return len(given), source


def _name(stage: Stage) -> str:
    return f"'{stage._origin.name}'" if stage._origin else str(stage.definition()[0].__name__)


def _same_step(a: Transform, b: Transform) -> bool:
    return recipe(a) == recipe(b) and (not a.has_fit or (a.fit_on or a.input) == (b.fit_on or b.input))


def _rewired(stage: DataStage, **inputs: DataStage | None) -> DataStage:
    copy = stage.model_copy(update={**inputs, "cache": None})
    copy._origin = None  # it is not the stage that the catalog named
    return copy
