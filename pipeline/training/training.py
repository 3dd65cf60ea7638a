"""`Training`: the job that fits a model. It describes the run; `loop.py` carries it out."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from pipeline.arrays.schema import Index, Rows, Schema
from pipeline.errors import ConfigError
from pipeline.events import Listener
from pipeline.graph.data import DataStage
from pipeline.graph.job import Job, JobContext, Outcome
from pipeline.training.launch import launch
from pipeline.training.parts import Model, Optimizer, Scheduler, Task
from pipeline.units import check_batch_size, parse_bytes

if TYPE_CHECKING:
    from pipeline.training.world import World


class Training(Job):
    """Trains `model` for `task` on the training split of `input`."""

    input: DataStage
    task: Task
    model: Model
    optimizer: Optimizer
    scheduler: Scheduler | None = None
    """Without one, the learning rate is constant."""
    batch_size: PositiveInt = 32
    """Global, whatever the number of ranks."""
    epochs: PositiveInt | None = None
    steps: PositiveInt | None = None
    """The length of the run, instead of `epochs`."""
    seed: NonNegativeInt = 0
    clip_norm: PositiveFloat | None = None
    """Scale the gradient down where its norm is larger."""
    buffer: Annotated[int, BeforeValidator(parse_bytes)] = 2_000_000_000
    """The loader's mixing pool, for all ranks together. It decides the order of the samples."""
    split: str | None = "train"
    """The rows to train on. Data that was never split is used whole."""
    validation: str | None = "val"
    """The split whose loss is reported after each epoch; the default one need not exist."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epochs and self.steps:
            raise ConfigError("both `epochs` and `steps` are given", hint="keep one of them", field="steps")
        if not (self.epochs or self.steps):
            raise ConfigError("the length of the run is not given", hint="add `epochs: 5` or `steps: 1000`")
        check_batch_size(self.batch_size, self.resources.ranks if self.resources else 1)
        return self

    def splits(self, index: Index) -> tuple[str | None, str | None]:
        """The training split (None for all rows) and the validation split (None for no validation)."""
        training = None if self.split == "train" and not index.splits else self.split
        return training, None if self.validation == "val" and "val" not in index.splits else self.validation

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        index = indexes["input"]
        training, validation = self.splits(index)
        held_out = index.rows_of(validation, field="validation") if validation else []
        return {"input": [*index.rows_of(training), *held_out]}

    def check(self, schemas: Mapping[str, Schema]) -> None:
        self.model.check(self.task.spec(schemas["input"]))

    def run(self, context: JobContext, emit: Listener) -> Outcome:
        return launch(partial(_train, self, context), self.resources, emit)


def _train(training: Training, context: JobContext, world: World) -> Outcome:
    from pipeline.training.loop import Loop

    return Loop(training, context, world).run()
