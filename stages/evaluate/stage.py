"""`evaluate`: scores a trained model on held-out data."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveInt

from pipeline import (
    ConfigError,
    DataStage,
    Index,
    Job,
    JobContext,
    Metric,
    Outcome,
    Role,
    Rows,
    Schema,
    Stage,
    Trained,
    events,
    launch,
    replay,
)
from stages.metrics import RMSE

if TYPE_CHECKING:
    from pipeline import World


class Evaluate(Job):
    """Scores in physical units, pooled over all samples and weighted by cos(latitude) where there is one.

    Each sample counts once, on any number of ranks. Points where the truth is missing do not count.
    """

    input: Trained
    """The train stage, or another that leaves a model. Its `resources` are the default ones."""
    data: DataStage | None = None
    """By default the train stage's input. Other data is prepared as that was, with the same statistics."""
    split: str | None = "test"
    """The rows to score; null for all. Other `data` that was never split is scored whole."""
    metrics: Annotated[tuple[Metric, ...], Field(min_length=1)] = (RMSE(),)
    baselines: tuple[Literal["persistence", "climatology"], ...] = ()
    """`persistence` repeats the last step seen; `climatology` is the training mean by month and hour."""
    batch_size: Annotated[PositiveInt | None, Role.OPERATIONAL] = None
    """By default the train stage's."""

    def inputs(self) -> Mapping[str, Stage]:
        trained_on = self.input.training.input
        found = {
            "input": self.input,
            "data": trained_on if self.data is None else replay(trained_on, self.data),
        }
        return {**found, "training_data": trained_on} if "climatology" in self.baselines else found

    def scored_split(self, index: Index) -> str | None:
        whole = self.data is not None and "split" not in self.model_fields_set and not index.splits
        return None if whole else self.split

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        used = {"data": indexes["data"].rows_of(self.scored_split(indexes["data"]))}
        if index := indexes.get("training_data"):
            used["training_data"] = index.rows_of(self.input.training.splits(index)[0])
        return used

    def check(self, schemas: Mapping[str, Schema]) -> None:
        task, schema = self.input.training.task, schemas["data"]
        task.check_split(schema, self.scored_split(schema.index), "split")
        if not task.defines("predict") and (asked := sorted({"metrics", "baselines"} & self.model_fields_set)):
            hint = f"define `predict` on the task, or remove `{asked[0]}` to get the figures of its evaluation step"
            raise ConfigError(f"{type(task).__name__} makes no predictions to score", hint=hint, field=asked[0])
        names = [metric.name for metric in self.metrics]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"the metric '{repeated[0]}' is listed twice", hint="remove one", field="metrics")

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        return launch(
            partial(_score, self, context),
            self.resources or self.input.resources or self.input.training.resources,
            emit,
        )


def _score(stage: Evaluate, context: JobContext, world: World) -> Outcome:
    from stages.evaluate.scoring import score

    return score(stage, context, world)
