"""The task `forecast`: from some steps of history to a later step, and on from there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from pipeline import ConfigError, Loss, Prediction, Schema, Spec, Step, Task, axes, times
from stages import losses
from stages.arguments.options import StepCount
from stages.arguments.variables import check_variables, moving_variables, stepped_axes
from stages.coordinates.areas import cosine_on
from stages.tensors import channels
from stages.tensors import forcings as sky
from stages.tokenize import PATCH, TOKEN
from stages.trained.outputs import Outputs

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Forecast(Task):
    """The model maps `(batch, history, channel, *grid)` to `(batch, channel, *grid)`.

    Channels are the variables and their levels. The grid is `(lat_token, lon_token, lat_patch, lon_patch)`
    for tokens, else the data's own axes. NaN and padding reach the model as 0, and never enter the loss.
    `spec.extras["change"]` is each channel's root mean square change over the lead, or 1 if it has none.

    An ensemble returns `(batch, member, channel, *grid)`. With `inputs`, `known` or `forcings`, the model gets a
    second tensor, `(batch, spec.extras["context"], *grid)`.
    """

    gives: ClassVar[Outputs] = ("members",)
    version: ClassVar[int] = 2

    history: StepCount = 1
    """Steps that the model sees."""
    spacing: StepCount = 1
    """Steps of the data from one of those to the next."""
    lead: StepCount = 1
    """Steps from the last of those to the target."""
    rollout: StepCount = 1
    """Leads in a row, each from the predictions before. The loss is the mean over all of them."""
    stride: StepCount = 1
    """Steps from one initial time to the next."""
    variables: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Those to predict. By default, all that vary with time and are not listed below."""
    inputs: tuple[str, ...] = ()
    """Variables that are seen and not predicted: static ones, or others, which a roll-out holds at their last value."""
    known: tuple[str, ...] = ()
    """Variables that are known in advance, and are seen at the predicted step too."""
    forcings: tuple[sky.Forcing, ...] = ()
    """Computed for the predicted step: `time_of_day`, `season`, `sun`."""
    loss: Loss = losses.SquaredError()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rollout > 1 and self.history > 1 and self.spacing != self.lead:
            raise ConfigError(
                f"a prediction {self.lead} steps ahead cannot continue a history whose steps are {self.spacing} apart",
                hint=f"train with `spacing: {self.lead}`",
                field="rollout",
            )
        names = [*(self.variables or ()), *self.inputs, *self.known, *self.forcings]
        if twice := [name for name in names if names.count(name) > 1]:
            hint = "each is predicted, or an input, or known in advance"
            raise ConfigError(f"'{twice[0]}' is listed twice", hint=hint)
        return self

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        names = [*self._variables(schema), *self.inputs, *self.known, *([axes.TIME] if self.forcings else [])]
        leads = [self.lead * (i + 1) for i in range(self.rollout)]
        return {"variables": names, "window": self.history, "step": self.spacing, "lead": leads, "stride": self.stride}

    def known_ahead(self) -> Sequence[str]:
        return self.known

    def spec(self, schema: Schema) -> Spec:
        names, template = self._variables(schema), schema.template
        spec = channels.describe(schema, names, {"history": self.history}, schema.window_axis)
        grid, area = spec.extras["grid"], cosine_on(template, spec.extras["grid"])
        losses.check(self.loss, area is not None)
        others = self._others(schema, grid)
        width = sum(channels.channels_of(other["layout"], grid) * other["frames"] for other in others.values())
        extras = {
            "targets": names,
            "area": area,
            "others": others,
            "context": width + sky.count(self.forcings),
            "steps": [self.spacing, self.lead],
        }
        extras |= {"forcings": sky.describe(self.forcings, schema, grid)} if self.forcings else {}
        return replace(spec, variables=[*names, *others], extras={**spec.extras, **extras})

    def check_data(self, trained: Spec, given: Spec) -> None:
        def shaping(spec: Spec) -> Any:
            grid = spec.extras["grid"]  # which may have another resolution
            others = [
                (name, own["frames"], list(own["layout"]), channels.channels_of(own["layout"], grid))
                for name, own in spec.extras["others"].items()
            ]
            return spec.targets, others, spec.extras.get("forcings", {}).get("names")

        if shaping(trained) != shaping(given):
            hint = "leave `variables`, `inputs`, `known` and `forcings` as they were, on the same levels"
            raise ConfigError("the model was trained on other inputs", hint=hint, field="task")
        ours, theirs = (spec.extras.get("forcings", {}).get("calendar") for spec in (trained, given))
        if ours != theirs:
            message = f"the forcings were learnt in the calendar '{ours}', and the data has '{theirs}'"
            raise ConfigError(message, hint="convert its times to that calendar", field="data")
        if (steps := trained.extras["steps"]) != [self.spacing, self.lead]:
            message = f"the model was trained with `spacing: {steps[0]}` and `lead: {steps[1]}`"
            raise ConfigError(message, hint="reach further with `rollout`", field="task")

    def calibrate(self, spec: Spec, batches: Iterator[Mapping[str, Tensor]]) -> Spec:
        stacks = (channels.stack(batch, spec) for batch in batches)
        found = channels.usual_changes({"change": own[:, self.history] - own[:, self.history - 1]} for own in stacks)
        return replace(spec, extras={**spec.extras, **found})

    def training_step(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> tuple[Tensor, Any]:
        parts = []
        for predicted, truth in self._roll(model, channels.stack(batch, step.spec), batch, step.spec):
            members = predicted[None] if predicted.ndim == truth.ndim else predicted.movedim(1, 0)
            parts.append(losses.total(self.loss, members, truth, step.spec.extras["area"]))
        return losses.summed(parts)

    def predict(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Iterator[Prediction]:
        initial = (self.history - 1) * self.spacing
        frames = channels.stack(batch, step.spec)
        latest = frames[:, self.history - 1].isfinite()
        for i, (predicted, truth) in enumerate(self._roll(model, frames, batch, step.spec), start=1):
            ensemble = predicted.ndim > truth.ndim
            # No loss has taught the model what to say where nothing is known, as over land.
            meant = latest | truth.isfinite()
            predicted = predicted.where(meant[:, None] if ensemble else meant, math.nan)
            found = channels.unstack(predicted.flatten(0, 1) if ensemble else predicted, step.spec)
            if ensemble:
                found = {name: part.unflatten(0, predicted.shape[:2]) for name, part in found.items()}
            yield Prediction(found, channels.unstack(truth, step.spec), initial + i * self.lead, initial, ensemble)

    def _roll(
        self, model: torch.nn.Module, frames: Tensor, batch: Mapping[str, Tensor], spec: Spec
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The prediction and the truth at each lead. Each member of an ensemble goes on from its own predictions."""
        import torch

        history, members = frames[:, : self.history].nan_to_num(0.0, 0.0, 0.0), 0
        # Land and padding were 0 in every history that the model has seen, whatever it predicts there.
        seen = frames[:, : self.history].isfinite().any(1, keepdim=True) if self.rollout > 1 else frames
        for i in range(self.rollout):
            context = self._context(batch, spec, i) if spec.extras["context"] else None
            if members and context is not None:
                context = context.repeat_interleave(members, 0)
            predicted = _forward(model, history, context)
            if members:
                predicted = predicted.unflatten(0, (-1, members)).diagonal(dim1=1, dim2=2).movedim(-1, 1)
            yield predicted, frames[:, self.history + i]
            if i + 1 < self.rollout:
                if not members and predicted.ndim == history.ndim:
                    members = predicted.shape[1]
                    history = history.repeat_interleave(members, 0)
                latest = (predicted if members else predicted[:, None]).where(seen, 0).flatten(0, 1)
                history = torch.cat([history[:, 1:], latest[:, None].to(history.dtype)], dim=1)

    def _context(self, batch: Mapping[str, Tensor], spec: Spec, done: int) -> Tensor:
        """What the model sees besides the history, after `done` leads: `(batch, channel, *grid)`."""
        import torch

        grid, parts = spec.extras["grid"], []
        for name, other in spec.extras["others"].items():
            values = batch[name].float() if other["moves"] else batch[name].float()[:, None]
            last = self.history + done if name in self.known else self.history - 1 if other["moves"] else 0
            values = values[:, [min(done + i, last) for i in range(other["frames"])]]
            values = channels.fold(values, other["layout"], grid).flatten(1, 2)
            parts.append(values.expand(-1, -1, *spec.shape[2:]).nan_to_num(0.0, 0.0, 0.0))
        if self.forcings:
            seconds = batch[axes.TIME][:, self.history + done : self.history + done + 1]
            parts.append(sky.on_grid(spec.extras["forcings"], seconds)[:, 0])
        return torch.cat(parts, dim=1)

    def _others(self, schema: Schema, grid: Sequence[str]) -> dict[str, dict[str, Any]]:
        """How each of `inputs` and `known` becomes channels on the grid. One that lacks an axis is spread along it."""
        template, found = schema.template, {}
        numeric = {str(n): v for n, v in template.variables.items() if v.dtype.kind in "biuf" and n != axes.TIME}
        levels, along = axes.level_axes(template), schema.window_axis
        for field, name in [*(("inputs", name) for name in self.inputs), *(("known", name) for name in self.known)]:
            check_variables([name], numeric, f"task.{field}")
            moves = along in numeric[name].dims
            layout = channels.layout_of(numeric[name], {schema.axis, along})
            if field == "known" and not moves:
                raise ConfigError(f"'{name}' does not vary with time", hint="list it in `inputs`", field="task.known")
            if stray := [d for d in layout if d not in grid and d not in levels and d.endswith((TOKEN, PATCH))]:
                message = f"'{name}' has the axis '{stray[0]}', which the predicted variables lack"
                raise ConfigError(message, hint="bring it onto their grid", field=f"task.{field}")
            frames = self.history + (field == "known") if moves else 1
            found[name] = {"layout": layout, "moves": moves, "frames": frames}
        return found

    def _variables(self, schema: Schema) -> list[str]:
        template = schema.template
        labels = schema.index.coords.get(schema.axis)
        timed = labels is not None and (labels.dtype.kind == "m" or times.is_time(labels.values))
        if schema.window_axis == schema.axis != schema.time_axis and not timed:
            dims = ", ".join(map(str, template.dims))
            hint = f"name the time axis `time`, or give it the role `window` on fetch; the axes are {dims}"
            raise ConfigError("a forecast needs a time axis, and the data has none", hint=hint, field="task")
        moving = moving_variables(schema, schema.window_axis)
        check_variables(self.variables or (), moving, "task.variables", "that varies with time")
        if not (names := list(self.variables or (n for n in moving if n not in (*self.inputs, *self.known)))):
            along = " and ".join(sorted(stepped_axes(schema, schema.window_axis)))
            raise ConfigError(f"no variable to predict runs along {along}", field="task")
        return names


def _forward(model: torch.nn.Module, history: Tensor, context: Tensor | None) -> Tensor:
    expected = history[:, -1].shape
    try:
        predicted: Tensor = model(history) if context is None else model(history, context)
    except TypeError as error:
        if context is None or "forward() takes" not in str(error):
            raise
        hint = "give its `forward` a second argument, or remove `inputs`, `known` and `forcings`"
        raise ConfigError("the model takes nothing but the history", hint=hint, field="model") from error
    shape = tuple(predicted.shape) if hasattr(predicted, "shape") else ()
    if expected not in (shape, shape[:1] + shape[2:]):
        raise ConfigError(
            f"the model returned {shape or f'a {type(predicted).__name__}'} for an input of {tuple(history.shape)}",
            hint=f"map (batch, history, channel, *grid) to (batch, channel, *grid), here {tuple(expected)}; "
            "an ensemble has its members after the batch",
            field="model",
        )
    return predicted
