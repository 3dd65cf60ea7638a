"""What `evaluate` and `predict` share: a trained model, the task that it is used for, and the data."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeline import (
    ConfigError,
    DataStage,
    Index,
    JobContext,
    Resources,
    Schema,
    Spec,
    Task,
    Trained,
    Training,
    Transform,
    axes,
    replay,
    restore_model,
)

if TYPE_CHECKING:
    import torch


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

    def restore(self, context: JobContext, device: torch.device) -> tuple[torch.nn.Module, Spec]:
        """The trained module, and the spec for its task to work with on the job's `data`."""
        module, trained = restore_model(self.training.model, context.storage, context.folders["input"])
        given = self.task.spec(context.data["data"].schema)
        resized = self.training.model.takes_any_resolution and _same_but_for_grid(trained, given)
        if not (trained.same_input(given) or resized):
            raise ConfigError(
                f"the model was trained on {list(trained.variables)} as {dict(trained.sizes)}, "
                f"but is given {list(given.variables)} as {dict(given.sizes)}",
                hint="leave the fields that shape its input as they were trained"
                if self.other_task
                else "fetch the same variables, in the same order and on the same grid",
                field="task" if self.other_task else "data",
            )
        self.task.check_data(trained, given)
        spec = trained if trained.same_input(given) else replace(given, extras={**trained.extras, **given.extras})
        return module.to(device), spec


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


def _same_but_for_grid(trained: Spec, given: Spec) -> bool:
    fixed = [axis for axis in trained.axes if axes.is_level(axis, {}) or axis == "history"]
    alike = (list(trained.variables), list(trained.axes)) == (list(given.variables), list(given.axes))
    return alike and all(trained.sizes[axis] == given.sizes[axis] for axis in fixed)
