"""The task `forecast`: from some steps of history to a later step."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from pipeline import ConfigError, Loss, Prediction, Schema, Spec, Step, Task, axes, suggest, times
from stages import channels
from stages.losses import SquaredError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_CALIBRATION_BATCHES = 4


class Forecast(Task):
    """The model maps `(batch, history, channel, *grid)` to `(batch, channel, *grid)`.

    Channels are the variables and their levels. The grid is `(lat_token, lon_token, lat_patch, lon_patch)`
    for tokens, else the data's own axes. NaN and padding reach the model as 0, and never enter the loss.
    `spec.extras["change"]` is each channel's root mean square change over the lead.
    """

    history: PositiveInt = 1
    """Steps that the model sees."""
    lead: PositiveInt = 1
    """Steps from the last of those to the target."""
    variables: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default, all that vary with time."""
    loss: Loss = SquaredError()

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        return {"variables": self._variables(schema), "window": self.history, "lead": self.lead}

    def spec(self, schema: Schema) -> Spec:
        names, template = self._variables(schema), schema.template
        stepped = [dim for dim in {schema.axis, axes.TIME} if dim in template.dims]
        frames = template[names].drop_vars([n for n in template[names].coords if set(template[n].dims) & set(stepped)])
        # Only the shapes matter, and a template has no row to take them from.
        frames = frames.map(lambda array: array.sum([dim for dim in stepped if dim in array.dims]))
        return channels.describe(frames, names, {"history": self.history})

    def calibrate(self, spec: Spec, batches: Iterator[Mapping[str, Tensor]]) -> Spec:
        squares, counts = np.zeros(spec.sizes[channels.CHANNEL]), np.zeros(spec.sizes[channels.CHANNEL])
        for batch in itertools.islice(batches, _CALIBRATION_BATCHES):
            frames = channels.stack(batch, spec)
            change = (frames[:, -1] - frames[:, -2]).transpose(0, 1).flatten(1).double()
            squares += change.where(change.isfinite(), 0).square().sum(1).numpy()
            counts += change.isfinite().sum(1).numpy()
        return replace(spec, extras={**spec.extras, "change": np.sqrt(squares / np.maximum(counts, 1)).tolist()})

    def training_step(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> tuple[Tensor, Any]:
        frames = channels.stack(batch, step.spec)
        return self.loss.total(_forward(model, frames), frames[:, -1])

    def predict(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Prediction:
        frames = channels.stack(batch, step.spec)
        predicted, truth = (channels.unstack(x, step.spec) for x in (_forward(model, frames), frames[:, -1]))
        return Prediction(predicted, truth, self.history - 1 + self.lead, self.history - 1)

    def _variables(self, schema: Schema) -> list[str]:
        template = schema.template
        labels = schema.index.coords.get(schema.axis)
        timed = labels is not None and (labels.dtype.kind == "m" or times.is_time(labels.values))
        if axes.TIME not in template.dims and not timed:
            hint = f"name the time axis `time`; the axes are {', '.join(map(str, template.dims))}"
            raise ConfigError("a forecast needs a time axis, and the data has none", hint=hint, field="task")
        needed = {schema.axis, axes.TIME} & set(template.dims)
        moving = [str(name) for name, array in template.data_vars.items() if needed <= set(array.dims)]
        for name in self.variables or ():
            if name not in moving:
                hint = suggest(name, moving, "variables that do")
                raise ConfigError(
                    f"there is no variable '{name}' that varies with time", hint=hint, field="task.variables"
                )
        if not moving:
            raise ConfigError(f"no variable runs along {' and '.join(sorted(needed))}", field="task")
        return list(self.variables or moving)


def _forward(model: torch.nn.Module, frames: Tensor) -> Tensor:
    history, expected = frames[:, :-1].nan_to_num(0.0, 0.0, 0.0), frames[:, -1].shape
    predicted: Tensor = model(history)
    if getattr(predicted, "shape", None) != expected:
        found = tuple(predicted.shape) if hasattr(predicted, "shape") else f"a {type(predicted).__name__}"
        raise ConfigError(
            f"the model returned {found} for an input of {tuple(history.shape)}",
            hint=f"map (batch, history, channel, *grid) to (batch, channel, *grid), here {tuple(expected)}",
            field="model",
        )
    return predicted
