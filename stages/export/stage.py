"""`export`: writes a `torch.export` program, or another program's file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import model_validator

from pipeline import (
    ConfigError,
    Index,
    Job,
    JobContext,
    ModelFolder,
    ModelFormat,
    Outcome,
    Rows,
    Schema,
    Stage,
    Trained,
    events,
)
from stages.trained.job import check_predicts


class Export(Job):
    """Writes `model.pt2`, which `torch.export.load` runs without this package, and `signature.json`.

    The program takes a tensor `(batch, ...)` for each variable that the model sees, with a window's steps
    after the batch, and returns a dict of the predicted ones, with several leads after the batch.
    """

    reads_in_place = True

    input: Trained
    units: Literal["physical", "prepared"] = "physical"
    """`physical` builds the transforms before the model, and their inverses, into the program."""
    format: ModelFormat | None = None
    """Write another program's file instead: `deepmd` gives `model.dp`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.format and self.units != "physical":
            raise ConfigError("`units` is for a torch program", hint="remove it, or `format`", field="units")
        return self

    def inputs(self) -> Mapping[str, Stage]:
        if self.format:
            return {"input": self.input}
        return {"input": self.input, "data": self.input.training.input}

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        if self.format:
            return {}
        training = self.input.training
        return {"data": indexes["data"].rows_of(training.splits(indexes["data"])[0])}

    def check(self, schemas: Mapping[str, Schema]) -> None:
        if self.format:
            self.format.check(self.input.training.model)
            return
        task = self.input.training.task
        check_predicts(task)
        if not task.exportable:
            hint = "for a model of atoms, add `format: deepmd`; for any other, use pipeline.load_model"
            raise ConfigError(f"{type(task).__name__} cannot be traced into a program", hint=hint, field="input")

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        if self.format:
            return self.format.write(ModelFolder(context.storage, context.folders["input"]), context)
        from stages.export.program import export

        return export(self.input.training, self.units, context)
