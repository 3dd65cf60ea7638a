"""What `evaluate` and `predict` share: a trained model, the task that it is used for, and the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline import (
    ConfigError,
    DataStage,
    Index,
    JobContext,
    Labeller,
    Prediction,
    Resources,
    Schema,
    Spec,
    Task,
    Trained,
    Training,
    Transform,
    replay,
    restore_model,
    serial,
)
from stages.stores import FrameReader

if TYPE_CHECKING:
    import torch
    import xarray as xr


@dataclass(frozen=True)
class Inference:
    """The fields of either stage that say what is run on what."""

    model: Trained
    other_data: DataStage | None
    other_task: Task | None
    named_split: str | None
    split_is_default: bool
    given_batch_size: int | None

    @classmethod
    def of(cls, stage: Any) -> Inference:
        default = "split" not in stage.model_fields_set
        return cls(stage.input, stage.data, stage.task, stage.split, default, stage.batch_size)

    @property
    def training(self) -> Training:
        return self.model.training

    @property
    def task(self) -> Task:
        return self.other_task or self.training.task

    @property
    def resources(self) -> Resources | None:
        return self.model.resources or self.training.resources

    @property
    def data(self) -> DataStage:
        """As the model takes it."""
        if self.other_data is None:
            return self.training.input
        return replay(self.training.input, self.other_data, self.training.model.takes_any_resolution)

    def split(self, index: Index) -> str | None:
        whole = self.other_data is not None and self.split_is_default and not index.splits
        return None if whole else self.named_split

    def batch_size(self, schema: Schema) -> int:
        """By default as many points as a batch of training has, which may be of crops."""
        if self.given_batch_size:
            return self.given_batch_size
        trained, used = self.training.task.sampling(schema), self.task.inference_sampling(schema)
        crop = {} if used.get("crop") else trained.get("crop") or {}
        share = math.prod(size / schema.template.sizes[dim] for dim, size in crop.items())
        return max(int(self.training.held_out_batch * share), 1)

    def check_whole(self, schema: Schema, field: str) -> None:
        """Refuse to store predictions that would cover only random parts of the grid."""
        if self.task.inference_sampling(schema).get("crop"):
            hint = "define its `inference_sampling` without `crop`, and tile the grid in its `predict`"
            raise ConfigError(f"{type(self.task).__name__} predicts only crops", hint=hint, field=field)

    def trained_spec(self, context: JobContext) -> Spec:
        return Spec(**serial.loads(context.storage.read(f"{context.folders['input']}/model.json"))["spec"])

    def restore(self, context: JobContext, device: torch.device, schema: Schema) -> tuple[torch.nn.Module, Spec]:
        """The trained module, and the spec for its task to work with on such data."""
        module, trained = restore_model(self.training.model, context.storage, context.folders["input"])
        return module.to(device), self.task.serving(trained, schema, self.training.model.takes_any_resolution)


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


def amended(stage: Any) -> None:
    """Complete a stage's `task` with the trained one's fields, so that its key names the task that is run."""
    if stage.task is None or not isinstance(stage.input, Trained):
        return
    trained = stage.input.training.task
    if type(stage.task) is type(trained):
        fields = {name: getattr(task, name) for task in (trained, stage.task) for name in task.model_fields_set}
        stage.__dict__["task"] = type(trained)(**fields)


def before_loss(data: DataStage) -> DataStage | None:
    """The input of the earliest lossy stage that predictions are taken back through."""
    found = None
    while (isinstance(data, Transform) and data.invertible) or data.keeps_values:
        source = data.inputs()["input"]
        assert isinstance(source, DataStage)
        found, data = source if isinstance(data, Transform) and data.lossy else found, source
    return found
