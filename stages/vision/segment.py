"""The task `segment`: an image or a volume in, a class at each of its points out."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from pipeline import ConfigError, DataError, GridTask, Prediction, Role, Schema, Spec, Step, axes, devices, quantities
from stages.arguments.options import Share, check_distinct
from stages.arguments.variables import check_variables, row_data
from stages.tensors.channels import CHANNEL, channels_of, fold, layout_of
from stages.tensors.ports import check_returned
from stages.trained.outputs import Outputs
from stages.vision import labels
from stages.vision.overlap import Dice, IoU
from stages.vision.overlays import Overlays

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    Batch = Mapping[str, Tensor]

_USUAL_LABELS = ("label", "labels", "mask", "masks")
_USUAL_GRID = ("z", "y", "x")
_LONGEST_USUAL_CROP = {1: 256, 2: 256, 3: 64}  # by the number of axes in a row
_MOST_CLASSES = 1000
_POINTS_COUNTED_AT_ONCE = 1 << 22
_SPACING_SLACK = 1.1
_SMOOTHING = 1.0  # points; with it, a class that is rightly absent from a crop has the Dice score 1


def _weighted(losses: Any) -> Any:
    names = [losses] if isinstance(losses, str) else losses
    return dict.fromkeys(names, 1.0) if isinstance(names, list | tuple) else losses


_Losses = Annotated[
    dict[Literal["cross_entropy", "dice"], PositiveFloat], Field(min_length=1), BeforeValidator(_weighted)
]


class Segment(GridTask):
    """The model maps `(batch, channel, *grid)` to logits `(batch, class, *grid)`, on a grid of two or three axes.

    `spec.extras["classes"]` lists the classes in the order of the logits. A point enters no loss and no score if its
    label is missing or ignored, or if all of its inputs are missing, as in padding. NaN reaches the model as 0.
    """

    gives: ClassVar[Outputs] = ("probabilities", "masks")
    has_fixed_points: ClassVar[bool] = False

    inputs: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The variables that become channels, in this order. By default all on the label's grid, but for classes."""
    label: str | None = None
    """By default the variable called `label`, `labels`, `mask` or `masks`, or else the only one that holds classes."""
    classes: Annotated[tuple[int, ...], Field(min_length=2)] | None = None
    """By default those of the training split, whose labels are read once to find them."""
    ignore: int | None = None
    """The label of the points that nobody has labelled, such as 255."""
    background: int | None = 0
    """The class that the Dice loss and the mean scores leave out, and that crops do not seek."""
    foreground: Share = 0.33
    """The share of the training crops that are placed on a point of another class than the background."""
    loss: Annotated[_Losses, Role.UNORDERED] = Field(default_factory=lambda: _weighted(["cross_entropy", "dice"]))
    """`cross_entropy`, `dice`, or the weight of each in their sum. By default both have the weight 1."""
    class_weights: Annotated[dict[int, NonNegativeFloat], Role.UNORDERED] = Field(default_factory=dict)
    """In the cross-entropy, by class, where it is not 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_distinct(self.inputs or (), "inputs")
        check_distinct(self.classes or (), "classes")
        if self.ignore in (self.classes or ()):
            raise ConfigError(f"{self.ignore} is a class too", hint="remove one", field="ignore")
        if self.class_weights and "cross_entropy" not in self.loss:
            raise ConfigError("only the cross-entropy weighs classes", hint="add it to `loss`", field="class_weights")
        return self

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        return {"variables": [*self._inputs(schema), self._label(schema)]}

    def training_sampling(self, schema: Schema) -> Mapping[str, Any]:
        arguments = super().training_sampling(schema)
        if not self.foreground or "window" in arguments:  # crops along the sample axis are not the loader's to place
            return arguments
        passed_over = [label for label in (self.background, self.ignore) if label is not None]
        favour = {"variable": self._label(schema), "share": self.foreground, "ignore": passed_over}
        return {**arguments, "favour": favour}

    def class_variables(self) -> Sequence[str]:
        return [self.label] if self.label else _USUAL_LABELS

    def label_variables(self, schema: Schema) -> Sequence[str]:
        return [*super().label_variables(schema), self._label(schema)]

    def usual_crop(self, schema: Schema) -> Mapping[str, int]:
        """As large as the middling sample, up to a limit."""
        sides = layout_of(schema.template[self._label(schema)], {schema.axis})
        rows = np.concatenate(schema.index.rows_of("train" if "train" in schema.index.splits else None))
        sides |= {axis: int(np.median(lengths[rows])) for axis, lengths in schema.extents.items() if axis in sides}
        return {axis: min(side, _LONGEST_USUAL_CROP.get(len(sides), side)) for axis, side in sides.items()}

    def free_axes(self) -> Sequence[str]:
        return list(dict.fromkeys([*super().free_axes(), *_USUAL_GRID]))

    def spec(self, schema: Schema) -> Spec:
        label, names = self._label(schema), self._inputs(schema)
        sides = layout_of(schema.template[label], {schema.axis})
        layouts = {name: layout_of(schema.template[name], {schema.axis}) for name in names}
        for name, layout in layouts.items():
            if not sides.keys() <= layout.keys():
                message = f"the input '{name}' lies on {list(layout)}, and the label on {list(sides)}"
                hint = "give their axes of space the same names, with `dims` on fetch"
                raise ConfigError(message, hint=hint, field="task.inputs")
        channels = sum(channels_of(layout, list(sides)) for layout in layouts.values())
        # `counts` is listed so that a run that starts from another's weights counts its own labels.
        extras = {"targets": [label], "grid": list(sides), "input_layouts": layouts, "counts": None}
        spec = Spec(names, [CHANNEL, *sides], {CHANNEL: channels, **sides}, extras)
        return self._with_classes(spec, self.classes) if self.classes else spec

    def model_spec(self, schema: Schema) -> Spec:
        spec = super().model_spec(schema)
        grid, levels = spec.extras["grid"], axes.level_axes(schema.template)
        if level := next((axis for axis in grid if axis in levels), None):
            hint = f"if it is one of space, add `roles: {{{level}: spatial}}` on fetch; else `select` one step of it"
            raise ConfigError(f"the label has the axis '{level}', of levels or channels", hint=hint, field="task.label")
        if len(grid) not in (2, 3):
            hint = "it needs 2 or 3 axes of space: `select` one step of any other; for one label a sample, classify"
            raise ConfigError(f"the label lies on the axes {grid}", hint=hint, field="task.label")
        return replace(spec, extras={**spec.extras, "spacing": _spacings(schema, grid)})

    def serving(self, trained: Spec, schema: Schema, any_resolution: bool) -> Spec:
        if lacking := [name for name in trained.variables if name not in schema.template]:
            hint = f'name it so on fetch, as with `patterns: {{{lacking[0]}: "{{name}}"}}`'
            raise ConfigError(f"the model takes '{lacking[0]}', which the data does not have", hint=hint, field="data")
        spec = super().serving(trained, schema, any_resolution)
        for axis, found in _spacings(schema, spec.extras["grid"]).items():
            least, most = trained.extras["spacing"].get(axis, found)
            if odd := [own for own in found if not least / _SPACING_SLACK <= own <= most * _SPACING_SLACK]:
                usual = f"{least:g}" if np.isclose(least, most) else f"{least:g} to {most:g}"
                message = f"the data has cells of {odd[0]:g} along '{axis}', and the model was trained on {usual}"
                warnings.warn(f"{message}, so it sees things at the wrong size; resample the files", stacklevel=1)
                break
        return spec

    def check_data(self, trained: Spec, given: Spec) -> None:
        if self.classes and list(self.classes) != trained.extras["classes"]:
            message = f"the model was trained on the classes {labels.shown(trained.extras['classes'])}"
            raise ConfigError(message, hint="leave `classes` as it was in training", field="task.classes")

    def calibration(self, schema: Schema) -> Mapping[str, Any]:
        label = self._label(schema)
        rows = max(_POINTS_COUNTED_AT_ONCE // int(np.prod(schema.template[label].shape[1:])), 1)
        whole_rows = {"crop": None, "favour": None, "window": None, "stride": 1}
        return {"variables": [label], "batch_size": rows, "shuffle": False, "buffer": "64MB", **whole_rows}

    def training_batch(self, batch: Batch, step: Step) -> Batch:
        is_calibrating = step.spec.variables[0] not in batch
        return batch if is_calibrating else super().training_batch(batch, step)

    def calibrate(self, spec: Spec, batches: Iterator[Batch]) -> Spec:
        if self.classes:
            return spec
        (label,), counts = spec.targets, Counter[int]()
        for batch in batches:
            counts += labels.count([batch], label)
            if len(counts) > _MOST_CLASSES:
                hint = "give every object of one kind the same number; or, if they are classes, list them in `classes`"
                raise DataError(f"'{label}' has more than {_MOST_CLASSES:,} different values", hint=hint)
        classes = sorted(number for number in counts if number != self.ignore)
        if len(classes) < 2:
            hint = (
                f"check '{label}', the split, and `ignore`; if its files mark the background as no data, "
                f"add `attrs: {{{label}: {{_FillValue: null}}}}` on fetch"
            )
            raise DataError(f"the training split holds only the classes {labels.shown(classes)}", hint=hint)
        if classes[2:] and (marker := next((own for own in (-1, 255) if own in classes), None)):
            raise DataError(
                f"'{label}' is {marker} at {counts[marker]:,} training points, which may be a class or mean no label",
                hint=f"on the task, add `ignore: {marker}`, or `classes: {labels.shown(classes)}`",
            )
        spec = replace(spec, extras={**spec.extras, "counts": {str(own): counts[own] for own in classes}})
        return self._with_classes(spec, classes)

    def training_step(
        self, model: torch.nn.Module, batch: Batch, step: Step
    ) -> tuple[Tensor, Tensor, Mapping[str, Any]]:
        """Each sample's loss depends on that sample alone, and counts as often as it has labelled points.

        So the gradient is the same however a batch is shared among ranks.
        """
        import torch

        classes = step.spec.extras["classes"]
        logits, blank = self._logits(model, batch, step)
        truth, stray = self._truth(batch, step, blank, checked=logits.is_cpu or not step.training)
        truth, logs = truth.flatten(2).float(), logits.flatten(2).log_softmax(dim=1)
        known, true = truth.sum(dim=1, keepdim=True), truth.sum(dim=2)
        points = true.sum(dim=1)
        in_front = devices.send([float(own != self.background) for own in classes], logits.device)

        # Asking a GPU for a stray label would stall it. A loss of NaN stops the run too, and names the samples.
        total = logits.new_zeros(()).masked_fill(stray.any(), torch.nan)
        if "cross_entropy" in self.loss:
            weights = devices.send([self.class_weights.get(own, 1.0) for own in classes], logits.device)
            total = total - self.loss["cross_entropy"] * ((truth * logs).sum(dim=2) * weights).sum()
        if "dice" in self.loss:
            probabilities = logs.exp()
            shared, taken = (probabilities * truth).sum(dim=2), (probabilities * known).sum(dim=2)
            scores = (2 * shared + _SMOOTHING) / (taken + true + _SMOOTHING)
            of_samples = ((1 - scores) * in_front).sum(dim=1) / in_front.sum()
            total = total + self.loss["dice"] * (of_samples * points).sum()

        with torch.no_grad():
            chosen = (logs == logs.amax(dim=1, keepdim=True)) * known
            right, sizes = (chosen * truth).sum(dim=2), chosen.sum(dim=2) + true
        return total, points.sum(), {"dice": (2 * (right * in_front).sum(), (sizes * in_front).sum())}

    def predictions(self, model: torch.nn.Module, batch: Batch, step: Step) -> Iterator[Prediction]:
        """As floats, so that what a tile has beyond a small image is missing rather than 0."""
        floats = {name: batch[name].float() for name in (*step.spec.variables, *step.spec.targets)}
        return super().predictions(model, {**batch, **floats}, step)

    def predict(self, model: torch.nn.Module, batch: Batch, step: Step) -> Prediction:
        import torch

        label = step.spec.targets[0]
        logits, blank = self._logits(model, batch, step)
        is_scored = step.identify is None and not torch.compiler.is_compiling()
        truth = {}
        if is_scored:
            is_known, numbers = self._truth(batch, step, blank, checked=True)[0].max(dim=1)
            truth[label] = numbers.where(is_known, labels.NONE)
        return Prediction(
            {label: logits.softmax(dim=1).masked_fill(blank[:, None], torch.nan)},
            truth,
            classes={label: step.spec.extras["classes"]},
            background=[] if self.background is None else [self.background],
        )

    def scoring(self) -> Mapping[str, Any]:
        return {"metrics": (Dice(), IoU(), Overlays())}

    def _label(self, schema: Schema) -> str:
        variables = row_data(schema)
        named = [self.label] if self.label else [name for name in _USUAL_LABELS if name in variables]
        found = named or [name for name, own in variables.items() if quantities.is_code(own.attrs)]
        if len(found) != 1:
            hint = f"name it in `label`; the variables are {', '.join(variables)}"
            raise ConfigError("it is not clear which variable is the label", hint=hint, field="task.label")
        check_variables(found, variables, "task.label")
        labels.check_unscaled(found[0], variables[found[0]])
        return found[0]

    def _inputs(self, schema: Schema) -> list[str]:
        label, variables = self._label(schema), row_data(schema)
        if label in (self.inputs or ()):
            raise ConfigError(f"the label '{label}' is among the inputs", hint="remove it", field="task.inputs")
        check_variables(self.inputs or (), variables, "task.inputs", "with a value in every row")
        on_grid = [name for name, own in variables.items() if set(variables[label].dims) <= set(own.dims)]
        usual = [name for name in on_grid if name != label and not quantities.is_code(variables[name].attrs)]
        if names := list(self.inputs or sorted(usual)):
            return names
        hint = "give the images' axes of space the same names, with `dims` on fetch"
        message = f"no image lies on the axes of '{label}', {list(variables[label].dims[1:])}"
        raise ConfigError(message, hint=hint, field="task.inputs")

    def _with_classes(self, spec: Spec, classes: Sequence[int]) -> Spec:
        labels.check_among(self.class_weights, classes, "task.class_weights")
        if self.background:  # many maps have no class 0
            labels.check_among([self.background], classes, "task.background")
        outputs = {"class": len(classes), **{axis: spec.sizes[axis] for axis in spec.extras["grid"]}}
        return replace(spec, extras={**spec.extras, "classes": list(classes), "outputs": outputs})

    def _logits(self, model: torch.nn.Module, batch: Batch, step: Step) -> tuple[Tensor, Tensor]:
        """The logits, and the points `(batch, *grid)` at which no input has a value."""
        import torch

        extras = step.spec.extras
        parts = [
            fold(batch[name].float(), extras["input_layouts"][name], extras["grid"]) for name in step.spec.variables
        ]
        images = torch.cat(parts, dim=1) if parts[1:] else parts[0]
        logits = model(images.nan_to_num(0.0, 0.0, 0.0))
        wanted = (images.shape[0], len(extras["classes"]), *images.shape[2:])
        hint = "return logits `(batch, class, *grid)`; `spec.extras['classes']` lists the classes"
        check_returned(logits, wanted, hint)
        return logits.float(), images.isnan().all(dim=1)

    def _truth(self, batch: Batch, step: Step, blank: Tensor, checked: bool) -> tuple[Tensor, Tensor]:
        """Whether each point has each class, `(batch, class, *grid)`; and whether its label is none of them."""
        (label,), classes = step.spec.targets, step.spec.extras["classes"]
        values = batch[label].float().masked_fill(blank, float("nan"))
        if self.ignore is not None:
            values = values.masked_fill(values == self.ignore, float("nan"))
        truth = values[:, None] == devices.send(classes, values.device).view(-1, *[1] * (values.ndim - 1))
        stray = ~(truth.any(dim=1) | values.isnan())
        if checked and stray.any():
            place = tuple(stray.nonzero()[0].tolist())
            raise labels.no_class(label, float(values[place]), int(batch["index"][place[0]]), classes, "ignore")
        return truth, stray


def _spacings(schema: Schema, grid: Sequence[str]) -> dict[str, list[float]]:
    """The least and the greatest size of a cell along each axis, where the rows tell."""
    found = {axis: schema.index.coords.get(f"spacing_{axis}") for axis in grid}
    return {axis: [float(own.min()), float(own.max())] for axis, own in found.items() if own is not None}
