"""`predict`: writes a trained model's predictions as zarr, and those for images as files like their sources too."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import numpy as np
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
from stages.coordinates.images import Image, images_of, placed
from stages.predict.image_files import check_files, write_files
from stages.predict.image_formats import FormatName
from stages.predict.known import Completed
from stages.predict.rows import Predictions
from stages.trained.job import Inference, check_predicts

if TYPE_CHECKING:
    from pipeline import World


class Predict(Inference, GivesRows):
    """Its folder is a CF zarr group in physical units: a forecast along `init_time` and `lead`, else by row.

    No truth is needed, so the last forecasts reach beyond the data's end, and targets may be absent. Any stage
    that takes data takes it. Rows that an earlier result of the same model has are not computed again.
    Predictions for images are also in `files/<variable>/`, a file for each image, which lies on top of its source.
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
    probabilities: bool | None = None
    """Write each class's probability beside the likeliest class. By default not for masks, where they are large."""
    format: FormatName | Literal["none"] | None = None
    """That of the files for images. By default each image's own, and PNG for JPEG."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.checked_when_planned:
            check_predicts(self.used_task)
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
        check_predicts(self.used_task)
        schema = schemas["data"]
        schema.index.rows_of(self.used_split(schema.index))
        if self.format != "none":
            check_files(self.images(schema), self.format)
        if self.data is None:  # other data may lack the targets, which the task would ask for
            self.check_whole(schema, "input")

    def images(self, schema: Schema) -> list[Image]:
        """Those that get a file, with their rows as the predictions number them."""
        if not self.format and self.used_task.class_variables() and not self.gives_masks:
            return []  # a classifier has only one class for each
        rows = np.concatenate(schema.index.rows_of(self.used_split(schema.index)))
        index = Index(schema.axis, len(rows), schema.index.labels(rows))
        if not (self.format or self.gives_masks):
            return placed(index)  # whether the predictions lie on their grid shows only once they are made
        try:
            return images_of(Schema(index, schema.template))
        except ConfigError as error:
            hint = f"{error.hint}; or add `format: none`, to write only the zarr"
            raise ConfigError(error.message, hint=hint, field="format") from error

    @property
    def gives_masks(self) -> bool:
        return "masks" in getattr(self.used_task, "gives", ())

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        return launch(partial(_predict, self, context), self.used_resources, emit)


def _predict(stage: Predict, context: JobContext, world: World) -> Outcome:
    from stages.predict.writing import write

    probabilities = not stage.gives_masks if stage.probabilities is None else stage.probabilities
    counts = write(stage, context, world, "", stage.members, seed=stage.seed, probabilities=probabilities)
    figures = {"samples": sum(counts.values())}
    if stage.format != "none" and (images := stage.images(context.data["data"].schema)):
        world.share(None)  # the first rank has finished the store by then
        figures["files"] = write_files(images, stage.format, context, world)
    return Outcome(figures, {"store": ".", "samples": counts})
