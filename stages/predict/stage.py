"""`predict`: writes a trained model's predictions as zarr."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from pipeline import (
    ConfigError,
    Index,
    JobContext,
    Outcome,
    Rows,
    Schema,
    Stage,
    Trained,
    events,
    launch,
)
from stages.trained.job import Inference

if TYPE_CHECKING:
    from pipeline import World


class Predict(Inference):
    """Its folder is a CF zarr group in physical units: a forecast along `init_time` and `lead`, else by row.

    No truth is needed, so the last forecasts reach beyond the data's end, and targets may be absent.
    """

    input: Trained
    """The train stage, or another that leaves a model. Its `resources` are the default ones."""
    members: bool = True
    """Write an ensemble's members beside their mean."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.checked_when_planned and not (task := self.used_task).defines("predict"):
            raise ConfigError(f"{type(task).__name__} makes no predictions", hint="define its `predict`", field="input")
        return self

    def inputs(self) -> Mapping[str, Stage]:
        return {"input": self.input, "data": self.prepared}

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        return {"data": indexes["data"].rows_of(self.used_split(indexes["data"]))}

    def check(self, schemas: Mapping[str, Schema]) -> None:
        schema = schemas["data"]
        schema.index.rows_of(self.used_split(schema.index))
        if self.data is None:  # other data may lack the targets, which the task would ask for
            self.check_whole(schema, "input")

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        return launch(partial(_predict, self, context), self.used_resources, emit)


def _predict(stage: Predict, context: JobContext, world: World) -> Outcome:
    from stages.predict.writing import write

    return Outcome({"samples": write(stage, context, world, "", stage.members)}, {"store": "."})
