"""The task `autoencode`: a frame in, the same frame out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from pipeline import ConfigError, GridTask, Loss, Prediction, Schema, Spec, Step
from stages import losses
from stages.arguments.variables import check_variables, moving_variables, stepped_axes
from stages.pde.metrics import PDEBENCH
from stages.tensors import channels
from stages.trained.outputs import Outputs

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor


class Autoencode(GridTask):
    """A sample is one step of time, or a row of data without time. The model maps `(batch, channel, *grid)` to itself.

    It also has the two halves, `encode` and `decode`. NaN reaches it as 0, and never enters the loss. The baselines
    keep as many numbers as its latents have: `resampled` a coarser grid, down and up by cubic
    interpolation, and `band_limited` the longest cosine waves.
    """

    gives: ClassVar[Outputs] = ()

    variables: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default, all that have a grid and change from sample to sample, by name."""
    loss: Loss = losses.SquaredError()
    mirror: bool = False
    """Flip each training frame at random, and swap its axes if all are equally long. Not for vectors' components."""

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        window = {"window": 1} if schema.time_axis in schema.template.dims else {}
        return {"variables": self._variables(schema), **window}

    def spec(self, schema: Schema) -> Spec:
        names = self._variables(schema)
        spec = channels.describe(schema, names, {}, schema.time_axis)
        losses.check(self.loss, has_latitude=False)
        if not spec.extras["grid"]:
            raise ConfigError(f"'{names[0]}' has no axis of space to compress", field="task.variables")
        return spec

    def training_step(
        self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step
    ) -> tuple[Tensor, Tensor | float]:
        frames = stacked(batch, step.spec)
        if self.mirror and step.training:
            frames = _mirrored(frames, step.generators(batch))
        return self.loss.with_spec(step.spec).total(_like(frames, model(frames.nan_to_num(0.0, 0.0, 0.0))), frames)

    def evaluation_step(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Mapping[str, Any]:
        frames = stacked(batch, step.spec)
        restored, compression = _round_trip(model, frames)
        mse = losses.SquaredError().total(restored, frames)
        return {"loss": self.loss.with_spec(step.spec).total(restored, frames), "mse": mse, "compression": compression}

    def predict(self, model: torch.nn.Module, batch: Mapping[str, Tensor], step: Step) -> Prediction:
        from stages.pde.networks.layers import long_waves, resize

        frames = stacked(batch, step.spec)
        restored, compression = _round_trip(model, frames)
        known, grid = frames.nan_to_num(0.0, 0.0, 0.0), tuple(frames.shape[2:])
        # Rounded up, so that a baseline never has fewer numbers than the model.
        coarse = tuple(min(math.ceil(n / compression ** (1 / len(grid)) - 1e-9), n) for n in grid)
        baselines = {"resampled": resize(resize(known, coarse), grid), "band_limited": long_waves(known, coarse)}
        return Prediction(
            channels.unstack(restored, step.spec),
            channels.unstack(frames, step.spec),
            baselines={name: channels.unstack(values, step.spec) for name, values in baselines.items()},
        )

    def baseline_names(self) -> Sequence[str]:
        return "resampled", "band_limited"

    def scoring(self) -> Mapping[str, Any]:
        return {"metrics": PDEBENCH, "baselines": self.baseline_names()}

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


def _mirrored(frames: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    output, space = frames.clone(), list(range(1, frames.ndim - 1))
    for i, generator in enumerate(generators):
        order = generator.permutation(space).tolist() if len(set(frames.shape[2:])) == 1 else space
        output[i] = frames[i].flip([axis for axis in space if generator.random() < 0.5]).permute(0, *order)
    return output


def _round_trip(model: torch.nn.Module, frames: Tensor) -> tuple[Tensor, float]:
    """The frames as they come back, and how many of their numbers there are to one of the latents."""
    encode, decode = halves(model)
    latents = encode(frames.nan_to_num(0.0, 0.0, 0.0))
    return _like(frames, decode(latents)), math.prod(frames.shape[1:]) / math.prod(latents.shape[1:])


def _like(frames: Tensor, restored: Tensor) -> Tensor:
    if getattr(restored, "shape", None) != frames.shape:
        found = tuple(restored.shape) if hasattr(restored, "shape") else f"a {type(restored).__name__}"
        message = f"the model returned {found} for an input of {tuple(frames.shape)}"
        raise ConfigError(message, hint="return the input's shape, (batch, channel, *grid)", field="model")
    return restored
