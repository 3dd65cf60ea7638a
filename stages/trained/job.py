"""What `evaluate` and `predict` share: a trained model, the task that it is used for, and the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import model_validator

from pipeline import (
    ConfigError,
    DataStage,
    Index,
    Job,
    JobContext,
    Labeller,
    ModelFolder,
    Prediction,
    Resources,
    Role,
    Sampling,
    SavedModel,
    Schema,
    Spec,
    Task,
    Trained,
    Training,
    Transform,
    limits,
)
from stages.trained.stores import FrameReader

if TYPE_CHECKING:
    import torch
    import xarray as xr


class Inference(Job):
    """A job that runs a trained model over some data."""

    reads_in_place = True

    input: Trained | DataStage
    data: DataStage | None = None
    """By default the train stage's input. Other data is prepared as that was, with the same statistics."""
    split: str | None = "test"
    """The rows to use; null for all. Other `data` that was never split is used whole."""
    task: Task | None = None
    """The trained task with some fields changed, such as a longer roll-out: `{use: forecast, rollout: 8}`."""
    batch_size: Annotated[limits.Samples | None, Role.OPERATIONAL] = None
    """By default the train stage's."""

    @model_validator(mode="after")
    def _complete_task(self) -> Self:
        """With the trained one's fields, so that the key names the task that is run."""
        if isinstance(self.input, Trained) and self.task and not self.checked_when_planned:
            self.__dict__["task"] = self.used_task
        return self

    @property
    def checked_when_planned(self) -> bool:
        """Whether the model's task is yet to be read from its folder."""
        return isinstance(self.input, Trained) and self.input.reads_when_planned

    @property
    def training(self) -> Training:
        assert isinstance(self.input, Trained)
        return self.input.training

    def input_labels(self, own: frozenset[Any]) -> list[Any]:
        """Other data goes through the stages that the model's did, so its labels must be known as those were."""
        return [label for stage in self.upstream(fields_only=True) for label in stage._labels]

    @property
    def used_task(self) -> Task:
        trained = self.training.task
        if self.task is None or type(self.task) is not type(trained):
            return self.task or trained
        return trained.with_fields({name: getattr(self.task, name) for name in self.task.model_fields_set})

    @property
    def used_resources(self) -> Resources | None:
        if self.resources or not isinstance(self.input, Trained):
            return self.resources
        return self.input.resources or self.training.resources

    @property
    def prepared(self) -> DataStage:
        """The data as the model takes it."""
        assert isinstance(self.input, Trained)
        if self.data is not None:
            return self.input.prepare_data(self.data)
        if not self.input.has_data:
            hint = "give `data` here or on its load_model stage: a stage like the source that it was trained on"
            raise ConfigError("a loaded model brings no data of its own", hint=hint, field="input")
        return self.training.input

    @property
    def past(self) -> DataStage:
        """The data whose training split the baselines learn from."""
        assert isinstance(self.input, Trained)
        return self.training.input if self.input.has_data else self.prepared

    def used_split(self, index: Index) -> str | None:
        is_other_data = self.data is not None or isinstance(self.input, SavedModel)
        if is_other_data and not index.splits and "split" not in self.model_fields_set:
            return None
        return self.split

    def used_sampling(self, schema: Schema) -> Sampling:
        return Sampling.of(self.used_task.inference_sampling(schema))

    def used_batch_size(self, schema: Schema) -> int:
        """By default as many points as a batch of training has, which may be of crops."""
        if self.batch_size:
            return self.batch_size
        trained, used = Sampling.of(self.training.task.training_sampling(schema)), self.used_sampling(schema)
        crop = {} if used.crop else trained.crop
        share = math.prod(size / schema.template.sizes[dim] for dim, size in crop.items())
        share *= 1 if used.frames else trained.stride  # a crop along the sample axis has about so many rows
        return max(int(self.training.held_out_batch * share), self.used_task.least_batch(schema))

    def check_whole(self, schema: Schema, field: str) -> None:
        """Refuse to store predictions that would cover only random parts of the grid."""
        if self.used_sampling(schema).crop:
            hint = "derive it from `GridTask` and give it a `crop`, which tiles the grid"
            raise ConfigError(f"{type(self.used_task).__name__} predicts only crops", hint=hint, field=field)

    def model_folder(self, context: JobContext) -> ModelFolder:
        return ModelFolder(context.storage, context.folders["input"])

    def restore(self, context: JobContext, device: torch.device, schema: Schema) -> tuple[torch.nn.Module, Spec]:
        """The trained module, and the spec for its task to work with on such data."""
        module, trained = self.model_folder(context).restore(self.training.model)
        return module.to(device), self.used_task.serving(trained, schema, self.training.model.takes_any_resolution)


class Truth:
    """What a prediction is compared with. Behind a lossy stage that is not the task's own, but the job's `truth`."""

    def __init__(self, context: JobContext) -> None:
        self.lossy = "truth" in context.data
        self.reader = FrameReader(context.data["truth" if self.lossy else "data"], context.storage)

    def __call__(self, samples: Labeller, prediction: Prediction, predicted: Sequence[str]) -> dict[str, xr.DataArray]:
        if self.lossy:
            found = self.reader.labelled(samples, prediction.frame, self.stored_names(prediction, predicted))
            found = {name: array for name, array in found.items() if name in predicted}
        else:
            found = samples.tensors(prediction, prediction.truth)
        if not found or found.keys() - set(predicted):
            message = f"the task predicts {list(predicted)}, and the truth is {list(found)}"
            raise ConfigError(message, hint="give both for the same variables", field="task")
        return found

    def stored_names(self, prediction: Prediction, predicted: Sequence[str]) -> list[str]:
        """The variables of the reader's store that the truth comes from."""
        if not self.lossy:
            return [name for name in prediction.truth if name not in {**prediction.units, **prediction.classes}]
        return list(predicted) if set(predicted) <= set(self.reader.quantities) else self.reader.quantities


def check_predicts(task: Task) -> None:
    if not task.defines("predict"):
        raise ConfigError(f"{type(task).__name__} makes no predictions", hint="define its `predict`", field="input")


def before_loss(data: DataStage) -> DataStage | None:
    """The input of the earliest lossy stage that predictions are taken back through."""
    found = None
    while (isinstance(data, Transform) and data.invertible) or data.keeps_values:
        source = data.inputs()["input"]
        assert isinstance(source, DataStage)
        if isinstance(data, Transform) and data.lossy:
            found = source
        data = source
    return found
