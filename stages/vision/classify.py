"""The task `classify`: feature arrays in, one class a sample out."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from pipeline import ConfigError, DataError, GridTask, Prediction, Role, Schema, Spec, Step, devices, suggest
from stages.arguments.options import ShareBelowOne, check_distinct
from stages.arguments.variables import check_variables, row_data
from stages.tensors.channels import check_unpadded
from stages.tensors.ports import check_returned
from stages.trained.outputs import Outputs
from stages.vision import labels, layout
from stages.vision.metrics import AUC, Accuracy, Confusion, Mistakes, Precision, Recall

if TYPE_CHECKING:
    import torch
    from torch import Tensor

MAJORITY = "majority"


class Classify(GridTask):
    """The model maps `(batch, channel, height, width)` to logits `(batch, class)`. The loss is the cross-entropy.

    `spec.extras["classes"]` lists the classes in the order of the logits. NaN in an input reaches the model
    as 0, and a sample without a label enters no loss and no score. Pictures of unequal shape must be resized on
    fetch, or cropped.
    """

    gives: ClassVar[Outputs] = ("probabilities",)
    augments_itself: ClassVar[bool] = True  # its inputs become images first, which may differ in size

    inputs: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The feature arrays, which become channels in this order. By default all with two axes or more, by name."""
    label: str = "label"
    classes: Annotated[tuple[int, ...], Field(min_length=2)] | None = None
    """For labels that are numbers; by default those that occur in the training split."""
    unlabeled: int | None = None
    """The number that stands for no label, besides a blank."""
    class_weights: Annotated[Literal["balanced"] | dict[str | int, NonNegativeFloat] | None, Role.UNORDERED] = None
    """By class, where it is not 1. `balanced` makes the classes of the training split weigh the same."""
    label_smoothing: ShareBelowOne = 0.0
    grid: tuple[str, str] | None = None
    """The axes that are height and width, where their names do not tell. All others become channels."""
    stack: bool = True
    """False passes each input as an argument of its own, so that they may differ in size, or be vectors."""
    log_predictions: bool = False
    """Save each epoch's validation labels and predictions as CSV, and send them to trackers."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for field in ("inputs", "classes", "grid"):
            check_distinct(getattr(self, field) or (), field)
        if self.label in (self.inputs or ()):
            raise ConfigError(f"the label '{self.label}' is among the inputs", hint="remove it", field="inputs")
        if self.unlabeled in (self.classes or ()):
            raise ConfigError(f"{self.unlabeled} is a class too", hint="remove one", field="unlabeled")
        return self

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        names = self._inputs(schema)
        check_unpadded(schema, {dim for name in names for dim in schema.template[name].dims}, self.crop)
        return {"variables": [*names, self.label]}

    def class_variables(self) -> Sequence[str]:
        return [self.label]

    def spec(self, schema: Schema) -> Spec:
        names = labels.names_of(schema, self.label)
        if names and (given := [field for field in ("classes", "unlabeled") if getattr(self, field) is not None]):
            message = f"`{given[0]}` is for numbers, and '{self.label}' has the names {labels.shown(names)}"
            raise ConfigError(message, hint="remove it; a blank label is no label", field=f"task.{given[0]}")
        if unknown := [dim for dim in self.grid or () if dim not in schema.template.dims]:
            hint = suggest(unknown[0], map(str, schema.template.dims), "axes")
            raise ConfigError(f"there is no axis '{unknown[0]}'", hint=hint, field="task.grid")
        spec = layout.describe(schema, self._inputs(schema), self.grid, self.stack)
        # `counts` is listed so that a run that starts from another's weights counts its own labels.
        extras = {**spec.extras, "targets": [self.label], "counts": None}
        extras["whole_labels"] = schema.template[self.label].dtype.kind != "f"
        if classes := names or self.classes:
            self._check_classes(classes)
            extras["classes"] = list(classes)
        return replace(spec, extras=extras)

    def grid_axes(self, schema: Schema, spec: Spec) -> Sequence[str]:
        return list(dict.fromkeys(axis for grid in spec.extras["grids"].values() for axis in grid))

    def model_spec(self, schema: Schema) -> Spec:
        spec = super().model_spec(schema)
        for shape in spec.extras["shapes"].values():
            if self.augment and len(shape) == 3:
                self.augment.check_grid(dict(zip(self.grid_axes(schema, spec), shape[1:], strict=False)))
        return spec

    def calibration(self, schema: Schema) -> Mapping[str, Any]:
        return {"variables": [self.label], "batch_size": 1 << 14, "shuffle": False, "buffer": "64MB", "crop": None}

    def calibrate(self, spec: Spec, batches: Iterator[Mapping[str, Tensor]]) -> Spec:
        found = labels.count(batches, self.label)
        classes = spec.extras.get("classes") or sorted(found.keys() - {self.unlabeled})
        if "classes" not in spec.extras and labels.NONE in classes:
            raise DataError(
                f"'{self.label}' is -1 in {found[-1]:,} training rows, which may be a class or mean no label",
                hint=f"on the task, add `unlabeled: -1`, or `classes: {labels.shown(classes)}`",
            )
        self._check_classes(classes)
        counts = {str(own): found[i if isinstance(own, str) else own] for i, own in enumerate(classes)}
        if sum(map(bool, counts.values())) < 2:
            hint = "if the rows are sorted by class, give `split` the field `stratify` or `shuffle`"
            held = [name for name, count in counts.items() if count]
            raise DataError(f"the training split holds only the classes {labels.shown(held)}", hint=hint)
        if absent := [name for name, count in counts.items() if not count]:
            warnings.warn(f"the training split has no sample of the classes {labels.shown(absent)}", stacklevel=1)
        return replace(spec, extras={**spec.extras, "classes": classes, "counts": counts})

    def check_data(self, trained: Spec, given: Spec) -> None:
        ours, theirs = trained.extras["classes"], given.extras.get("classes")
        layout.check_alike(trained, given)
        # Where new data has no labels, floats stand in for them.
        if theirs != ours and (theirs or (isinstance(ours[0], str) and given.extras["whole_labels"])):
            raise ConfigError(
                f"the model was trained on the classes {labels.shown(ours)}, "
                f"but '{self.label}' has {labels.shown(theirs) if theirs else 'numbers'} in the data given",
                hint="names are numbered in sorted order: to score it, fetch it with the training data, as a split; "
                "to predict, leave its labels out",
                field="data",
            )

    def training_step(
        self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step
    ) -> tuple[Tensor, Tensor, Mapping[str, Any]]:
        import torch

        truth, logits = self._truth(batch, step), self._logits(model, batch, step)
        weights, known = devices.send(self._weights(step.spec), logits.device, logits.dtype), truth != labels.NONE
        total = torch.nn.functional.cross_entropy(
            logits, truth, weights, ignore_index=labels.NONE, reduction="sum", label_smoothing=self.label_smoothing
        )
        figures: dict[str, Any] = {"accuracy": ((logits.argmax(dim=1) == truth).sum(), known.sum())}
        if self.log_predictions and not step.training:
            figures["predictions"] = _table(batch["index"], truth, logits, step.spec.extras["classes"])
        return total, (weights[truth] * known).sum(), figures

    def predict(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Prediction:
        probabilities, counts = self._logits(model, batch, step).softmax(dim=1), self._counts(step.spec)
        shares = probabilities.new_tensor(counts) / sum(counts)
        return Prediction(
            {self.label: probabilities},
            {self.label: self._truth(batch, step)},
            classes={self.label: step.spec.extras["classes"]},
            baselines={MAJORITY: {self.label: shares.expand_as(probabilities)}},
        )

    def scoring(self) -> Mapping[str, Any]:
        metrics = (Accuracy(), AUC(), Precision(), Recall(), Confusion(), Mistakes())
        return {"metrics": metrics, "baselines": (MAJORITY,), "save": True}

    def baseline_names(self) -> Sequence[str]:
        return (MAJORITY,)

    def _inputs(self, schema: Schema) -> list[str]:
        moving = row_data(schema)
        check_variables(self.inputs or (), moving, "task.inputs", "with a value in every row")
        if names := list(self.inputs or sorted(n for n, own in moving.items() if own.ndim > 2 and n != self.label)):
            return names
        hint = "give flat rows a shape on fetch (`shapes` of csv); or list `inputs`, with `stack: false` for vectors"
        raise ConfigError("the data has no image: no variable has two axes in a sample", hint=hint, field="task.inputs")

    def _check_classes(self, classes: Sequence[Any]) -> None:
        if isinstance(self.class_weights, dict):
            labels.check_among(self.class_weights, classes, "task.class_weights")

    def _truth(self, batch: Mapping[str, Tensor], step: Step) -> Tensor:
        return labels.numbers(batch, self.label, step.spec, self.unlabeled)

    def _logits(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Tensor:
        inputs = layout.arrange(batch, step.spec)
        if self.augment and step.training:
            axes = next((grid for grid in step.spec.extras["grids"].values() if grid), ())
            inputs = self.augment.apply(inputs, step.generators(batch), axes)
        try:
            logits = model(*inputs)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                "a batch has one sample on this rank, and batch norm cannot train on it once it has shrunk to a pixel",
                hint="set `drop_last: true`, or choose a `batch_size` that leaves two samples for each rank",
                field="batch_size",
            ) from error
        wanted = inputs[0].shape[0], len(step.spec.extras["classes"])
        check_returned(logits, wanted, "return logits `(batch, class)`; `spec.extras['classes']` lists the classes")
        widened: Tensor = logits.float()
        return widened

    def _counts(self, spec: Spec) -> list[int]:
        return [spec.extras["counts"].get(str(name), 0) for name in spec.extras["classes"]]

    def _weights(self, spec: Spec) -> list[float]:
        if self.class_weights == "balanced":
            counts = self._counts(spec)
            share = sum(counts) / sum(map(bool, counts))
            return [share / count if count else 1.0 for count in counts]
        given = {str(name): weight for name, weight in (self.class_weights or {}).items()}
        return [given.get(str(name), 1.0) for name in spec.extras["classes"]]


def _table(rows: Tensor, truth: Tensor, logits: Tensor, classes: Sequence[Any]) -> dict[str, Any]:
    """Each sample's row in the data, its label (None if it has none), its prediction, and how sure that is."""
    probability, predicted = logits.softmax(dim=1).max(dim=1)
    return {
        "row": rows,
        "label": [None if number == labels.NONE else classes[number] for number in truth.tolist()],
        "predicted": [classes[number] for number in predicted.tolist()],
        "probability": probability,
    }
