"""The task `autoencode`: a frame or a clip in, the same out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from pipeline import Chain, ConfigError, GridTask, Loss, Prediction, Schema, Spec, Step
from stages import losses
from stages.arguments.options import FrameCount
from stages.arguments.variables import check_variables, moving_variables, stepped_axes
from stages.pde.metrics import PDEBENCH
from stages.tensors import bounds, channels
from stages.tensors.ports import check_returned
from stages.trained.outputs import Outputs

if TYPE_CHECKING:
    import torch
    from torch import Tensor

FRAMES = "frames"
_RESCALING = "rescaling"


class Autoencode(GridTask):
    """A sample is one step of time, or a row of data without time. The model maps `(batch, channel, *grid)` to itself.

    With `frames`, a sample is a clip, `(batch, channel, frames, *grid)`.
    It also has the two halves, `encode` and `decode`. NaN reaches it as 0, and never enters the loss. The baselines
    keep as many numbers as its latents have: `resampled` a coarser grid, down and up by cubic
    interpolation, and `band_limited` the longest cosine waves.
    """

    gives: ClassVar[Outputs] = ()
    whole_grid: ClassVar[tuple[str, ...]] = (_RESCALING,)

    variables: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default, all that have a grid and change from sample to sample, by name."""
    loss: Loss = losses.SquaredError()
    mirror: bool = False
    """Flip each training frame at random, and swap its axes if all are equally long. Not for vectors' components."""
    frames: FrameCount | None = None
    """Take clips of this many steps, one after another. Steps that do not fill a clip are left out."""
    loss_units: Literal["prepared", "physical"] = "prepared"
    """`physical` undoes `normalize` on the output and the target before the loss and `val/mse` are taken."""

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        has_time = schema.time_axis in schema.template.dims
        if self.frames and not has_time:
            raise ConfigError("the data has no steps of time to make clips of", hint="remove it", field="task.frames")
        steps = self.frames or 1
        return {"variables": self._variables(schema), **({"window": steps, "stride": steps} if has_time else {})}

    def spec(self, schema: Schema) -> Spec:
        spec = self.frame_spec(schema)
        if not self.frames:
            return spec
        channel, *grid = spec.axes
        return replace(spec, axes=[channel, FRAMES, *grid], sizes={**spec.sizes, FRAMES: self.frames})

    def frame_spec(self, schema: Schema) -> Spec:
        names = self._variables(schema)
        spec = channels.describe(schema, names, {}, schema.time_axis)
        losses.check(self.loss, has_latitude=False)
        if not spec.extras["grid"]:
            raise ConfigError(f"'{names[0]}' has no axis of space to compress", field="task.variables")
        return spec

    def convert_units(self, spec: Spec, schema: Schema, chain: Chain) -> Spec:
        if self.loss_units == "prepared":
            return spec
        layouts, grid = self.frame_spec(schema).extras["layouts"], spec.extras["grid"]
        tables = [bounds.rescaling(name, own, grid, schema, chain, _no_units) for name, own in layouts.items()]
        sides = np.broadcast_shapes(*(table.shape[2:] for table in tables))
        joined = np.concatenate([np.broadcast_to(table, (*table.shape[:2], *sides)) for table in tables], axis=1)
        return replace(spec, extras={**spec.extras, _RESCALING: joined})

    def training_step(
        self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step
    ) -> tuple[Tensor, Tensor | float]:
        given, rescaling = self._input(batch, step.spec), self._rescaling(batch, step.spec)
        if self.mirror and step.training:
            dimensions = len(step.spec.extras["grid"])
            # Each gets the same draws, since a sample's generator starts afresh.
            rescaling = [_mirrored(own.expand_as(given), dimensions, step.generators(batch)) for own in rescaling]
            given = _mirrored(given, dimensions, step.generators(batch))
        restored = _like(given, model(given.nan_to_num(0.0, 0.0, 0.0)))
        return self.loss.with_spec(step.spec).total(*(self._compared(own, rescaling) for own in (restored, given)))

    def evaluation_step(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Mapping[str, Any]:
        given, rescaling = self._input(batch, step.spec), self._rescaling(batch, step.spec)
        restored, compression = _round_trip(model, given)
        pair = [self._compared(own, rescaling) for own in (restored, given)]
        loss, mse = self.loss.with_spec(step.spec).total(*pair), losses.SquaredError().total(*pair)
        return {"loss": loss, "mse": mse, "compression": compression}

    def predict(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Prediction | list[Prediction]:
        given = self._input(batch, step.spec)
        restored, compression = _round_trip(model, given)
        if not self.frames:
            return _prediction(restored, given, compression, step.spec, 0)
        return [_prediction(restored[:, :, i], given[:, :, i], compression, step.spec, i) for i in range(self.frames)]

    def baseline_names(self) -> Sequence[str]:
        return "resampled", "band_limited"

    def scoring(self) -> Mapping[str, Any]:
        return {"metrics": PDEBENCH, "baselines": self.baseline_names()}

    def _input(self, batch: Mapping[str, Tensor], spec: Spec) -> Tensor:
        return channels.stack(batch, spec).transpose(1, 2) if self.frames else stacked(batch, spec)

    def _rescaling(self, batch: Mapping[str, Tensor], spec: Spec) -> list[Tensor]:
        """The scale and the shift that give the input physical units; nothing if the loss is taken without."""
        if _RESCALING not in spec.extras:
            return []
        along = [channels.CHANNEL, *spec.extras["grid"]]
        tables = [self.at_points(table, along, batch, spec) for table in spec.extras[_RESCALING]]
        return [table.unsqueeze(2) if self.frames else table for table in tables]

    def _compared(self, fields: Tensor, rescaling: Sequence[Tensor]) -> Tensor:
        """As the loss takes them: in its units, and with a clip's frames as samples of their own."""
        if rescaling:
            fields = fields.float() * rescaling[0] + rescaling[1]
        return fields.transpose(1, 2).flatten(0, 1) if self.frames else fields

    def _variables(self, schema: Schema) -> list[str]:
        stepped = stepped_axes(schema, schema.time_axis)
        fields = [n for n in moving_variables(schema, schema.time_axis) if schema.template[n].ndim > len(stepped)]
        kind = f"with a grid at each {' and '.join(sorted(stepped))}"
        check_variables(self.variables or (), fields, "task.variables", kind)
        if not fields:
            raise ConfigError(f"there is no variable {kind}", field="task")
        return list(self.variables or sorted(fields))


def stacked(batch: Mapping[str, Tensor], spec: Spec) -> Tensor:
    """`(batch, channel, *grid)`, from variables with or without a window of one step."""
    shapes = {name: tuple(spec.extras["layouts"][name].values()) for name in spec.variables}
    windows = {name: batch[name].reshape(batch[name].shape[0], 1, *shape) for name, shape in shapes.items()}
    return channels.stack(windows, spec)[:, 0]


def halves(model: torch.nn.Module) -> tuple[Any, Any]:
    """An autoencoder's `encode` and `decode`."""
    for name in ("encode", "decode"):
        if not callable(getattr(model, name, None)):
            hint = "give it `encode(fields)` and `decode(latents)`, and let `forward` call both"
            raise ConfigError(f"{type(model).__name__} has no method `{name}`", hint=hint, field="model")
    return model.encode, model.decode


def _no_units(name: str, reason: str) -> ConfigError:
    hint = "leave `loss_units` out; or let the last stage be a `normalize` that does not change with time"
    message = f"the loss of '{name}' cannot be taken in physical units: {reason}"
    return ConfigError(message, hint=hint, field="task.loss_units")


def _mirrored(samples: Tensor, dimensions: int, generators: Sequence[np.random.Generator]) -> Tensor:
    """Each sample, flipped and transposed at random along its last `dimensions` axes."""
    first = samples.ndim - 1 - dimensions
    output, space = samples.clone(), list(range(first, first + dimensions))
    for i, generator in enumerate(generators):
        order = generator.permutation(space).tolist() if len(set(samples.shape[-dimensions:])) == 1 else space
        flipped = samples[i].flip([axis for axis in space if generator.random() < 0.5])
        output[i] = flipped.permute(*range(first), *order)
    return output


def _prediction(restored: Tensor, frames: Tensor, compression: float, spec: Spec, frame: int) -> Prediction:
    from stages.pde.networks.layers import long_waves, resize

    known, grid = frames.nan_to_num(0.0, 0.0, 0.0), tuple(frames.shape[2:])
    # Rounded up, so that a baseline never has fewer numbers than the model.
    coarse = tuple(min(math.ceil(n / compression ** (1 / len(grid)) - 1e-9), n) for n in grid)
    baselines = {"resampled": resize(resize(known, coarse), grid), "band_limited": long_waves(known, coarse)}
    return Prediction(
        channels.unstack(restored, spec),
        channels.unstack(frames, spec),
        frame=frame,
        baselines={name: channels.unstack(values, spec) for name, values in baselines.items()},
    )


def _round_trip(model: torch.nn.Module, frames: Tensor) -> tuple[Tensor, float]:
    """The frames as they come back, and how many of their numbers there are to one of the latents."""
    encode, decode = halves(model)
    latents = encode(frames.nan_to_num(0.0, 0.0, 0.0))
    return _like(frames, decode(latents)), math.prod(frames.shape[1:]) / math.prod(latents.shape[1:])


def _like(frames: Tensor, restored: Tensor) -> Tensor:
    check_returned(restored, frames.shape, "return the input's shape")
    return restored
