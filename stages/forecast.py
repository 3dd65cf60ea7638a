"""The task `forecast`: from some steps of history to a later step, and on from there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from pipeline import (
    Chain,
    ConfigError,
    Geometry,
    GridTask,
    Loss,
    Prediction,
    Role,
    Schema,
    Spec,
    Step,
    Task,
    axes,
    devices,
    times,
)
from stages import losses
from stages.arguments.options import FrameCount, Options, StepCount, check_distinct
from stages.arguments.variables import check_variables, moving_variables, stepped_axes
from stages.coordinates.areas import cosine_on
from stages.tensors import bounds as bounding
from stages.tensors import channels
from stages.tensors import forcings as sky
from stages.tensors import weights as weighting
from stages.tensors.ports import shape_of
from stages.tokenize import PATCH, TOKEN
from stages.trained.outputs import Outputs

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    Batch = Mapping[str, Tensor]

_OUTSIDE = 1e-6
"""How far beyond its limit a value that is held there is given out, so that it is clipped to exactly its bound."""


class RolloutSchedule(Options):
    """Training starts with a short roll-out, which grows by one lead at a time. Validation takes all leads."""

    start: PositiveInt = 1
    every: PositiveInt = 1
    """Epochs or steps from one lengthening to the next."""
    after: NonNegativeInt | None = None
    """Those before the first; by default `every`."""
    unit: Literal["epoch", "step"] = "epoch"

    def leads(self, step: Step) -> int:
        passed = step.epoch if self.unit == "epoch" else step.number
        first = self.every if self.after is None else self.after
        return self.start + max((passed - first) // self.every + 1, 0)


class Forecast(GridTask):
    """The model maps `(batch, history, channel, *grid)` to `(batch, channel, *grid)`.

    Channels are the variables and their levels. The grid is `(lat_token, lon_token, lat_patch, lon_patch)`
    for tokens, else the data's own axes. NaN and padding reach the model as 0, and never enter the loss.
    `spec.extras["change"]` is each channel's root mean square change over the lead, or 1 if it has none.

    An ensemble returns `(batch, member, channel, *grid)`. With `inputs`, `known` or `forcings`, the model gets a
    second tensor, `(batch, spec.extras["context"], *grid)`. With `diagnostic` variables it returns their channels
    after the others, `spec.extras["output_channels"]` in all.
    """

    gives: ClassVar[Outputs] = ("members",)
    version: ClassVar[int] = 2
    whole_grid: ClassVar[tuple[str, ...]] = ("area", "valid", "forcings")

    history: FrameCount = 1
    """Steps that the model sees."""
    spacing: StepCount = 1
    """Steps of the data from one of those to the next."""
    lead: StepCount = 1
    """Steps from the last of those to the target."""
    rollout: FrameCount = 1
    """Leads in a row, each from the predictions before. The loss is the mean over all of them."""
    rollout_schedule: RolloutSchedule | None = None
    """Reach `rollout` in stages: `{start: 1, after: 20, every: 2}` adds a lead every two epochs after twenty."""
    stride: StepCount = 1
    """Steps from one initial time to the next."""
    variables: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Those to predict. By default, all that vary with time and are not listed below."""
    diagnostic: tuple[str, ...] | None = None
    """Variables that are predicted and never seen, such as precipitation. New data need not have them."""
    inputs: tuple[str, ...] = ()
    """Variables that are seen and not predicted: static ones, or others, which a roll-out holds at their last value."""
    known: tuple[str, ...] = ()
    """Variables that are known in advance, and are seen at the predicted step too."""
    forcings: tuple[sky.Forcing, ...] = ()
    """Computed for the predicted step: `time_of_day`, `season`, `sun`."""
    loss: Loss = losses.SquaredError()
    weights: Annotated[dict[str, weighting.Weight] | None, Role.UNORDERED] = None
    """In the loss, where they are not 1: `{t2m: 2, z: {500: 3}, level: proportional}`. An axis of levels stands for
    every variable that has it, and the weights that apply are multiplied."""
    scale_by_change: bool | None = None
    """Take the loss in units of each channel's usual change, so that slow variables count as much as fast ones."""
    bounds: Annotated[dict[str, tuple[FiniteFloat | None, FiniteFloat | None]] | None, Role.UNORDERED] = None
    """The least and the greatest value in physical units: `{tp: [0, null]}`. They hold at each step of a roll-out."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.rollout > 1 and self.history > 1 and self.spacing != self.lead:
            raise ConfigError(
                f"a prediction {self.lead} steps ahead cannot continue a history whose steps are {self.spacing} apart",
                hint=f"train with `spacing: {self.lead}`",
                field="rollout",
            )
        names = [*(self.variables or ()), *self._diagnostic, *self.inputs, *self.known, *self.forcings]
        check_distinct(names, None, hint="each is predicted, or diagnostic, or an input, or known in advance")
        for name, (low, high) in (self.bounds or {}).items():
            if low is not None and high is not None and low >= high:
                message = f"the bounds of '{name}' leave it no room"
                raise ConfigError(message, hint="give the least value first", field=f"bounds.{name}")
        return self

    @property
    def _diagnostic(self) -> tuple[str, ...]:
        return self.diagnostic or ()

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        names = [*self._variables(schema), *self._diagnostic, *self.inputs, *self.known]
        # Behind `normalize` by month, the limits depend on the date.
        if self.forcings or (self.bounds and sky.has_dates(schema)):
            names.append(axes.TIME)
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
        if self.forcings:
            extras["forcings"] = sky.describe(self.forcings, schema, grid)
        layouts = spec.extras["layouts"]
        if self.diagnostic:
            outputs = channels.describe(schema, [*names, *self.diagnostic], {}, schema.window_axis)
            layouts = outputs.extras["layouts"]
            extras |= {"targets": list(layouts), "output_layouts": layouts, "output_channels": outputs.shape[0]}
        if self.weights:
            extras["weights"] = weighting.of_channels(self.weights, template, layouts, grid)
        if self.bounds:
            check_variables(self.bounds, layouts, "task.bounds", "among those predicted")
            extras["bounds"] = {name: list(bounding.representable(*own)) for name, own in self.bounds.items()}
        return replace(spec, variables=[*names, *others], extras={**spec.extras, **extras})

    def convert_units(self, spec: Spec, schema: Schema, chain: Chain) -> Spec:
        if not self.bounds:
            return spec
        whole, grid = _of_outputs(self.spec(schema)).extras["layouts"], spec.extras["grid"]
        limits = {
            name: bounding.limits(name, own, whole[name], grid, schema, chain)
            for name, own in spec.extras["bounds"].items()
        }
        monthly = any(len(own["table"]) > 1 for own in limits.values())
        calendar = sky.calendar_of(schema, "task.bounds") if monthly else None
        unread = [] if monthly or self.forcings else [axes.TIME]
        return replace(spec, extras={**spec.extras, "limits": limits, "calendar": calendar, "unread": unread})

    def check_data(self, trained: Spec, given: Spec) -> None:
        def shaping(spec: Spec) -> Any:
            grid = spec.extras["grid"]  # which may have another resolution
            others = [
                (name, own["frames"], list(own["layout"]), channels.channels_of(own["layout"], grid))
                for name, own in spec.extras["others"].items()
            ]
            return spec.targets, others, spec.extras.get("forcings", {}).get("names")

        if shaping(trained) != shaping(given):
            hint = "leave `variables`, `diagnostic`, `inputs`, `known` and `forcings` as they were, on the same levels"
            raise ConfigError("the model was trained on other inputs", hint=hint, field="task")
        ours, theirs = (spec.extras.get("forcings", {}).get("calendar") for spec in (trained, given))
        if ours != theirs:
            message = f"the forcings were learnt in the calendar '{ours}', and the data has '{theirs}'"
            raise ConfigError(message, hint="convert its times to that calendar", field="data")
        if (steps := trained.extras["steps"]) != [self.spacing, self.lead]:
            message = f"the model was trained with `spacing: {steps[0]}` and `lead: {steps[1]}`"
            raise ConfigError(message, hint="reach further with `rollout`", field="task")
        if trained.extras.get("bounds") != given.extras.get("bounds"):
            hint = "train with these, from its weights: `init_from`"
            raise ConfigError("the model was trained with other `bounds`", hint=hint, field="task")

    def calibrate(self, spec: Spec, batches: Iterator[Batch]) -> Spec:
        def changes(batch: Batch) -> dict[str, Tensor]:
            frames = self._frames(batch, spec)
            self._check_bounds(frames[:, self.history], batch, spec)
            return {"change": (frames[:, self.history] - frames[:, self.history - 1])[:, : spec.shape[1]]}

        return replace(spec, extras={**spec.extras, **channels.usual_changes(map(changes, batches))})

    def training_step(self, model: torch.nn.Module, batch: Batch, step: Step) -> tuple[Any, ...]:
        spec, parts = step.spec, []
        loss, frames = self.loss.with_spec(spec), self._frames(batch, spec)
        area = self._on_grid(spec.extras["area"], batch, spec) if losses.needs_area(loss) else None
        schedule = self.rollout_schedule if step.training else None
        leads = min(schedule.leads(step), self.rollout) if schedule else self.rollout
        for predicted, truth in self._roll(model, frames, batch, spec, leads):
            members = predicted[None] if predicted.ndim == truth.ndim else predicted.movedim(1, 0)
            if self.scale_by_change:  # a diagnostic variable is not predicted as a change, and keeps its own scale
                scales = [*spec.extras["change"], *[1.0] * (truth.shape[1] - spec.shape[1])]
                scale = devices.send(scales, truth.device, truth.dtype).view(-1, *[1] * (truth.ndim - 2))
                members, truth = members / scale, truth / scale
            parts.append(losses.total(loss, members, truth, area, channels=spec.extras.get("weights")))
        total, count = losses.summed(parts)
        return (total, count, {"rollout": leads}) if schedule else (total, count)

    def tiled_predictions(
        self, model: torch.nn.Module, batch: Batch, step: Step, geometry: Geometry
    ) -> Iterator[Prediction]:
        """Each lead is put together before the next is made from it."""
        return Task.predictions(self, self.tiled_model(model, geometry), batch, step)

    def predict(self, model: torch.nn.Module, batch: Batch, step: Step) -> Iterator[Prediction]:
        spec, outputs = step.spec, _of_outputs(step.spec)
        initial, frames = (self.history - 1) * self.spacing, self._frames(batch, spec)
        latest = frames[:, self.history - 1].isfinite()
        if self.diagnostic:  # they are predicted wherever anything is seen
            seen = latest[:, : spec.shape[1]]
            latest[:, spec.shape[1] :] = seen.any(1, keepdim=True)
        limits = spec.extras.get("limits", {})
        bounds = {own["physical_name"]: tuple(spec.extras["bounds"][name]) for name, own in limits.items()}
        for done, (predicted, truth) in enumerate(self._roll(model, frames, batch, spec, self.rollout)):
            ensemble = predicted.ndim > truth.ndim
            if limits:
                low, high = (own[:, None] if ensemble else own for own in self._limits(batch, spec, done))
                held = (predicted >= high).float() - (predicted <= low).float()
                predicted = predicted + held * _OUTSIDE * (1 + predicted.abs())
            # No loss has taught the model what to say where nothing is known, as over land.
            meant = latest | truth.isfinite()
            predicted = predicted.where(meant[:, None] if ensemble else meant, math.nan)
            found = channels.unstack(predicted.flatten(0, 1) if ensemble else predicted, outputs)
            if ensemble:
                found = {name: part.unflatten(0, predicted.shape[:2]) for name, part in found.items()}
            frame = initial + (done + 1) * self.lead
            yield Prediction(found, channels.unstack(truth, outputs), frame, initial, ensemble, bounds=bounds)

    def first_lead(self, batch: Batch, spec: Spec) -> tuple[Tensor, Tensor | None, Tensor]:
        """The history and the context that the model is given for the first lead, and the truth there."""
        frames = self._frames(batch, spec)
        history = frames[:, : self.history, : spec.shape[1]].nan_to_num(0.0, 0.0, 0.0)
        return history, self._context(batch, spec, 0, frames.shape[3:]), frames[:, self.history]

    def _frames(self, batch: Batch, spec: Spec) -> Tensor:
        """`(batch, frame, channel, *grid)`, with the diagnostic channels last."""
        valid = None if spec.extras["valid"] is None else self._on_grid(spec.extras["valid"], batch, spec)[:, None]
        return channels.stack(batch, _of_outputs(spec), valid)

    def _on_grid(self, table: Any, batch: Batch, spec: Spec) -> Tensor:
        """A table of the whole grid where the samples lie, to be broadcast against `(batch, channel, *grid)`."""
        return self.at_points(table, spec.extras["grid"], batch, spec)[:, None]

    def _roll(
        self, model: torch.nn.Module, frames: Tensor, batch: Batch, spec: Spec, leads: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The prediction and the truth at each lead. Each member of an ensemble goes on from its own predictions."""
        import torch

        shown = frames[:, : self.history, : spec.shape[1]]
        history, members = shown.nan_to_num(0.0, 0.0, 0.0), 0
        # Land and padding were 0 in every history that the model has seen, whatever it predicts there.
        seen = shown.isfinite().any(1, keepdim=True) if leads > 1 else shown
        for i in range(leads):
            context = self._context(batch, spec, i, frames.shape[3:])
            if members and context is not None:
                context = context.repeat_interleave(members, 0)
            predicted = _forward(model, history, context, frames.shape[2])
            if members:  # each member's history has given a whole ensemble, of which only that member goes on
                predicted = predicted.unflatten(0, (-1, members)).diagonal(dim1=1, dim2=2).movedim(-1, 1)
            ensemble = predicted.ndim == history.ndim
            if "limits" in spec.extras:
                limits = (own[:, None] if ensemble else own for own in self._limits(batch, spec, i))
                predicted = bounding.clamped(predicted, *limits)
            yield predicted, frames[:, self.history + i]
            if i + 1 < leads:
                if ensemble and not members:
                    members = predicted.shape[1]
                    history = history.repeat_interleave(members, 0)
                latest = (predicted if ensemble else predicted[:, None])[:, :, : spec.shape[1]]
                latest = latest.where(seen, 0).flatten(0, 1)
                history = torch.cat([history[:, 1:], latest[:, None].to(history.dtype)], dim=1)

    def _limits(self, batch: Batch, spec: Spec, done: int) -> tuple[Tensor, Tensor]:
        """The least and the greatest values after `done` leads, to be broadcast against `(batch, channel, *grid)`."""
        import torch

        grid, device, parts = spec.extras["grid"], batch["index"].device, []
        unlimited = devices.send([-math.inf, math.inf], device).view(1, 2, 1, *[1] * len(grid))
        for name, layout in _of_outputs(spec).extras["layouts"].items():
            own = unlimited
            if name in spec.extras["limits"]:
                table = spec.extras["limits"][name]["table"]
                by_month = self.at_points(table, ["month", "side", "", *grid], batch, spec)
                own = by_month[:, 0]
                if by_month.shape[1] > 1:
                    seconds = devices.on_host(batch[axes.TIME])[:, self.history + done]
                    months = devices.send(bounding.months_of(seconds, spec.extras["calendar"]), device)
                    each = torch.arange(len(months), device=device)
                    own = by_month.expand(len(months), *by_month.shape[1:])[each, months]
            parts.append(own.expand(-1, -1, channels.channels_of(layout, grid), *own.shape[3:]))
        samples, _, _, *sides = torch.broadcast_shapes(*(own[:, :, :1].shape for own in parts))
        low, high = torch.cat([own.expand(samples, -1, -1, *sides) for own in parts], dim=2).unbind(1)
        return low, high

    def _check_bounds(self, truth: Tensor, batch: Batch, spec: Spec) -> None:
        """Bounds in the wrong units would train without a word."""
        if "limits" not in spec.extras:
            return
        low, high = self._limits(batch, spec, 0)
        excess = (truth - truth.clamp(low, high)).abs()
        for name, own in channels.unstack(excess, _of_outputs(spec)).items():
            if (own > 0.01).sum() > own.isfinite().sum() / 2:
                message = f"most of the training data's '{name}' lie outside its bounds"
                raise ConfigError(message, hint="give them in the data's own units", field=f"task.bounds.{name}")

    def _context(self, batch: Batch, spec: Spec, done: int, sides: Sequence[int]) -> Tensor | None:
        """Whatever the model sees besides the history, after `done` leads: `(batch, channel, *grid)`."""
        import torch

        if not spec.extras["context"]:
            return None
        grid, parts = spec.extras["grid"], []
        for name, other in spec.extras["others"].items():
            values = batch[name].float()
            if not other["moves"]:
                values, last = values[:, None], 0
            elif name in self.known:
                last = self.history + done
            else:  # an input is held at the last step that was seen
                last = self.history - 1
            values = torch.stack([values[:, min(done + i, last)] for i in range(other["frames"])], dim=1)
            values = channels.fold(values, other["layout"], grid).flatten(1, 2)
            parts.append(values.expand(-1, -1, *sides).nan_to_num(0.0, 0.0, 0.0))
        if self.forcings:
            described = spec.extras["forcings"]
            seconds = batch[axes.TIME][:, self.history + done].view(-1, *[1] * len(grid))
            lat, lon = (self.at_points(described[name], grid, batch, spec) for name in ("lat", "lon"))
            found = sky.compute(described["names"], described["calendar"], seconds, lat, lon)
            parts.append(found.movedim(0, 1).expand(-1, -1, *sides))
        return torch.cat(parts, dim=1)

    def _others(self, schema: Schema, grid: Sequence[str]) -> dict[str, dict[str, Any]]:
        """How each of `inputs` and `known` becomes channels on the grid. One that lacks an axis is spread along it."""
        template, found = schema.template, {}
        numeric = {str(n): v for n, v in template.variables.items() if v.dtype.kind in "biuf" and n != axes.TIME}
        levels, along = axes.level_axes(template), schema.window_axis
        for name in (*self.inputs, *self.known):
            field = "known" if name in self.known else "inputs"
            check_variables([name], numeric, f"task.{field}")
            moves = along in numeric[name].dims
            layout = channels.layout_of(numeric[name], {schema.axis, along})
            if field == "known" and not moves:
                raise ConfigError(f"'{name}' does not vary with time", hint="list it in `inputs`", field="task.known")
            if stray := [d for d in layout if d not in grid and d not in levels and d.endswith((TOKEN, PATCH))]:
                message = f"'{name}' has the axis '{stray[0]}', which the predicted variables lack"
                raise ConfigError(message, hint="bring it onto their grid", field=f"task.{field}")
            steps_seen = self.history + 1 if field == "known" else self.history
            found[name] = {"layout": layout, "moves": moves, "frames": steps_seen if moves else 1}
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
        check_variables(self._diagnostic, moving, "task.diagnostic", "that varies with time")
        listed = (*self._diagnostic, *self.inputs, *self.known)
        if not (names := list(self.variables or (name for name in moving if name not in listed))):
            along = " and ".join(sorted(stepped_axes(schema, schema.window_axis)))
            raise ConfigError(f"no variable to predict runs along {along}", field="task")
        return names


def _of_outputs(spec: Spec) -> Spec:
    """The spec whose channels are those that the model gives."""
    return replace(spec, extras={**spec.extras, "layouts": spec.extras.get("output_layouts", spec.extras["layouts"])})


def _forward(model: torch.nn.Module, history: Tensor, context: Tensor | None, outputs: int) -> Tensor:
    expected = (history.shape[0], outputs, *history.shape[3:])
    try:
        predicted: Tensor = model(history) if context is None else model(history, context)
    except TypeError as error:
        if context is None or "forward() takes" not in str(error):
            raise
        hint = "give its `forward` a second argument, or remove `inputs`, `known` and `forcings`"
        raise ConfigError("the model takes nothing but the history", hint=hint, field="model") from error
    shape = shape_of(predicted)
    if isinstance(shape, str) or expected not in (shape, shape[:1] + shape[2:]):  # the second is an ensemble's
        raise ConfigError(
            f"the model returned {shape} for an input of {tuple(history.shape)}",
            hint=f"map (batch, history, channel, *grid) to (batch, channel, *grid), here {tuple(expected)}; "
            "diagnostic channels come last, and an ensemble has its members after the batch",
            field="model",
        )
    return predicted
