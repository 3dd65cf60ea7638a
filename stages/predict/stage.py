"""`predict`: writes a trained model's predictions as zarr."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import PositiveInt, model_validator

from pipeline import (
    ConfigError,
    DataStage,
    Index,
    Job,
    JobContext,
    Outcome,
    Role,
    Rows,
    Schema,
    Stage,
    Task,
    Trained,
    events,
    launch,
)
from stages.inference import Inference, amended

if TYPE_CHECKING:
    from pipeline import World


class Predict(Job):
    """Its folder is a CF zarr group in physical units: a forecast along `init_time` and `lead`, else by row.

    No truth is needed, so the last forecasts reach beyond the data's end, and targets may be absent.
    """

    input: Trained
    """The train stage, or another that leaves a model. Its `resources` are the default ones."""
    data: DataStage | None = None
    """By default the train stage's input. Other data is prepared as that was, with the same statistics."""
    split: str | None = "test"
    """The rows to predict from; null for all. Other `data` that was never split is used whole."""
    task: Task | None = None
    """The trained task with some fields changed, such as a longer roll-out: `{use: forecast, rollout: 8}`."""
    members: bool = True
    """Write an ensemble's members beside their mean."""
    batch_size: Annotated[PositiveInt | None, Role.OPERATIONAL] = None
    """By default the train stage's."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        amended(self)
        if not (task := Inference.of(self).task).defines("predict"):
            raise ConfigError(f"{type(task).__name__} makes no predictions", hint="define its `predict`", field="input")
        return self

    def inputs(self) -> Mapping[str, Stage]:
        return {"input": self.input, "data": Inference.of(self).data}

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        return {"data": indexes["data"].rows_of(Inference.of(self).split(indexes["data"]))}

    def check(self, schemas: Mapping[str, Schema]) -> None:
        inference, schema = Inference.of(self), schemas["data"]
        schema.index.rows_of(inference.split(schema.index))
        if self.data is None:  # other data may lack the targets, which the task would ask for
            inference.check_whole(schema, "input")

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        return launch(partial(_predict, self, context), self.resources or Inference.of(self).resources, emit)


def _predict(stage: Predict, context: JobContext, world: World) -> Outcome:
    from stages.predict.writing import write

    return Outcome(write(Inference.of(stage), context, world, context.folder, stage.members), {"store": "."})
