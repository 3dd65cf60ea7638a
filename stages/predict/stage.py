"""`predict`: writes a trained model's predictions as zarr."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import NonNegativeInt, model_validator

from pipeline import (
    ConfigError,
    DataStage,
    GivesRows,
    Index,
    JobContext,
    Outcome,
    Rows,
    Schema,
    Stage,
    Trained,
    events,
    launch,
    row_for_row,
)
from stages.predict.known import Completed
from stages.predict.rows import Predictions
from stages.trained.job import Inference

if TYPE_CHECKING:
    from pipeline import World


class Predict(Inference, GivesRows):
    """Its folder is a CF zarr group in physical units: a forecast along `init_time` and `lead`, else by row.

    No truth is needed, so the last forecasts reach beyond the data's end, and targets may be absent. Any stage
    that takes data takes it. Rows that an earlier result of the same model has are not computed again.
    """

    builds_on_earlier: ClassVar[bool] = True

    input: Trained
    """The train stage, or another that leaves a model. Its `resources` are the default ones."""
    members: bool = True
    """Write an ensemble's members beside their mean."""
    seed: NonNegativeInt | None = None
    """With a row's own labels, such as its initial time, it decides that row's random draws. By default the model's."""
    known: DataStage | None = None
    """The task's `known` variables beyond the data's end, named and gridded as in the model's source."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.checked_when_planned and not (task := self.used_task).defines("predict"):
            raise ConfigError(f"{type(task).__name__} makes no predictions", hint="define its `predict`", field="input")
        return self

    def inputs(self) -> Mapping[str, Stage]:
        found: dict[str, Stage] = {"input": self.input, "data": self.prepared}
        if self.known is None:
            return found
        if not self.used_task.known_ahead():
            raise ConfigError("the task has no variables that are known in advance", hint="remove it", field="known")
        completed = Completed(input=self.known, like=row_for_row(self.training.input)[0])
        return {**found, "known": self.input.prepare_data(completed)}

    def as_data_stage(self) -> DataStage:
        return Predictions(job=self, cache=False)

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        return {**super().rows_used(indexes), "data": indexes["data"].rows_of(self.used_split(indexes["data"]))}

    def check(self, schemas: Mapping[str, Schema]) -> None:
        schema = schemas["data"]
        schema.index.rows_of(self.used_split(schema.index))
        if self.data is None:  # other data may lack the targets, which the task would ask for
            self.check_whole(schema, "input")

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        return launch(partial(_predict, self, context), self.used_resources, emit)


def _predict(stage: Predict, context: JobContext, world: World) -> Outcome:
    from stages.predict.writing import write

    counts = write(stage, context, world, "", stage.members, seed=stage.seed)
    return Outcome({"samples": sum(counts.values())}, {"store": ".", "samples": counts})
