"""`encode`: fields as an autoencoder's latents, and back through its decoder."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import (
    ConfigError,
    Context,
    DataError,
    Index,
    Role,
    Rows,
    Schema,
    Spec,
    Stage,
    Trained,
    borrowed_device,
    devices,
    limits,
    replay,
)
from stages.pde.autoencode import Autoencode, halves, stacked
from stages.pde.models import Autoencoder
from stages.tensors import channels
from stages.trained.transform import ModelTransform

if TYPE_CHECKING:
    import torch
    from torch import Tensor

LATENT = "latent"


class Encode(ModelTransform):
    """Replaces the variables that `model` was trained on by `latent(..., time, channel, *grid)`, frame by frame.

    `input` is taken through whichever of the model's own transforms it has not had. Variables that share
    an axis with the grid are dropped. Scores of a model of the latents go back through the decoder.
    """

    lossy: ClassVar[bool] = True

    model: Trained
    """A stage that trained an autoencoder. New weights give new latents, even from the same recipe."""
    batch_size: Annotated[limits.Samples, Role.OPERATIONAL] = 16
    """Frames that pass through the network at a time."""

    def check_model(self) -> None:
        if not isinstance(task := self.model.training.task, Autoencode):
            message = f"the model was trained for {type(task).__name__}, and is no autoencoder"
            raise ConfigError(message, hint="name a train stage whose task is `autoencode`", field="model")
        if task.frames and not isinstance(self.model.training.model, Autoencoder):
            message = "the model was trained on clips, and may mix their frames; `encode` takes one frame at a time"
            raise ConfigError(message, hint="train it without `frames`", field="model")

    def inputs(self) -> Mapping[str, Stage]:
        self.check_model()
        training = self.model.training
        prepared = replay(training.input, self.input, any_resolution=training.model.takes_any_resolution)
        return {"input": prepared, "model": self.model}

    @property
    def has_fit(self) -> bool:
        return False  # the fit below learns nothing from the values

    def fit_rows(self, context: Context) -> tuple[str, Rows]:
        """The input's axes and coordinates are kept as fitted state, for the way back."""
        return "input", range(1)

    def fit(self, data: xr.Dataset) -> None:
        return None

    def finish_fit(self, summary: None, template: xr.Dataset) -> xr.Dataset:
        return template.drop_vars([name for name in template.coords if self.sample_axis in template[name].dims])

    def output_template(self, context: Context) -> xr.Dataset | None:
        """Only the built-in autoencoder tells the shape of its latents before it is trained."""
        recipe, template = self.model.training.model, context.templates["input"]
        if not isinstance(recipe, Autoencoder):
            return None
        bound = self.bound(replace(context, state=template))
        spec = bound._spec()
        recipe.check(spec)
        return bound._with_latents(template, np.empty((0, *recipe.latent_shape(spec)), np.float32), spec)

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        spec, leading = self._spec(), self._leading(data)
        frames = {}
        for name in spec.variables:
            layout = spec.extras["layouts"][name]
            if (found := channels.layout_of(data[name], leading)) != layout:
                raise DataError(f"'{name}' has frames of {found}, but the latents stand for frames of {layout}")
            frames[name] = data[name].transpose(*leading, *layout).values.reshape(-1, *layout.values())

        def encode(module: torch.nn.Module, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            return {LATENT: halves(module)[0](stacked(batch, spec).nan_to_num(0.0, 0.0, 0.0))}

        return self._with_latents(data, self._run(encode, frames)[LATENT], spec)

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        if LATENT not in data.data_vars:
            return data
        spec, leading = self._spec(), self._leading(data[LATENT])
        inner = [dim for dim in (channels.CHANNEL, *spec.extras["grid"]) if dim in data[LATENT].dims]
        latents = data[LATENT].transpose(*leading, *inner)

        def decode(module: torch.nn.Module, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            fields = halves(module)[1](batch[LATENT])
            if tuple(fields.shape[1:]) != spec.shape:
                message = f"these latents decode to frames of {tuple(fields.shape[1:])}, not {spec.shape}"
                raise DataError(message, hint="give whole frames, with all their channels")
            return channels.unstack(fields, spec)

        found = self._run(decode, {LATENT: latents.values.reshape(-1, *latents.shape[len(leading) :])})
        output = data.drop_dims(inner)
        for name, values in found.items():
            like, dims = self.state[name], [*leading, *spec.extras["layouts"][name]]
            shape = (*latents.shape[: len(leading)], *values.shape[1:])
            field = xr.Variable(dims, values.reshape(shape).astype(latents.dtype), like.attrs)
            output[name] = field.transpose(*like.dims, missing_dims="ignore")
        labels = self.state[list(found)].coords
        return output.assign_coords({name: own for name, own in labels.items() if self._time not in own.dims})

    def _spec(self) -> Spec:
        """Of this stage's own input, which may have another resolution than the model's had."""
        task = self.model.training.task
        assert isinstance(task, Autoencode)
        return task.frame_spec(Schema(Index(self.sample_axis, 0), self.state))

    @property
    def _time(self) -> str:
        return Schema(Index(self.sample_axis, 0), self.state).time_axis

    def _leading(self, data: xr.Dataset | xr.DataArray) -> list[str]:
        return [dim for dim in dict.fromkeys([self.sample_axis, self._time]) if dim in data.dims]

    def _with_latents(self, data: xr.Dataset, latents: NDArray[Any], spec: Spec) -> xr.Dataset:
        """`data` with `latents`, whose first axis runs over its frames, in place of the fields."""
        leading, grid = self._leading(data), spec.extras["grid"]
        if latents.ndim not in (2, 2 + len(grid)):
            hint = f"let `encode` return (batch, channel), or (batch, channel, {', '.join(grid)}) on a coarser grid"
            raise ConfigError(f"a frame's latents have the shape {latents.shape[1:]}", hint=hint, field="model")
        inner = [channels.CHANNEL, *grid][: latents.ndim - 1]
        gone = {*inner, *(dim for name in spec.variables for dim in spec.extras["layouts"][name])}
        output = data.drop_dims(gone & set(data.dims))
        if LATENT in output.variables:
            raise ConfigError(f"the data has a variable '{LATENT}' already", hint="rename it", field="input")
        values = latents.reshape(*(data.sizes[dim] for dim in leading), *latents.shape[1:])
        attrs = {"encodes": list(spec.variables), "compression": math.prod(spec.shape) / math.prod(latents.shape[1:])}
        output[LATENT] = xr.Variable([*leading, *inner], values, attrs)
        for dim, length in zip(inner[1:], latents.shape[2:], strict=True):
            if dim in data.coords and data[dim].dtype.kind in "iuf" and not data.sizes[dim] % length:
                output.coords[dim] = (dim, data[dim].values.reshape(length, -1).mean(axis=1), data[dim].attrs)
        return output

    def _run(
        self,
        function: Callable[[torch.nn.Module, Mapping[str, Tensor]], Mapping[str, Tensor]],
        frames: Mapping[str, NDArray[Any]],
    ) -> dict[str, NDArray[np.float32]]:
        """Pass frames through the network, a batch at a time."""
        import torch

        count = len(next(iter(frames.values())))
        found: dict[str, NDArray[np.float32]] = {}
        # Without frames, a blank one shows the shapes: users' layers need not take an empty batch.
        given = frames if count else {name: np.zeros((1, *own.shape[1:])) for name, own in frames.items()}
        with borrowed_device(self.resources) as device, torch.no_grad():
            module = self._network().to(device)
            for start in range(0, max(count, 1), self.batch_size):
                part = slice(start, start + self.batch_size)
                batch = {name: devices.send(own[part].astype(np.float32), device) for name, own in given.items()}
                for name, output in function(module, batch).items():
                    if name not in found:
                        found[name] = np.empty((count, *output.shape[1:]), np.float32)
                    found[name][part] = output.cpu().numpy()
        return found

    def _network(self) -> torch.nn.Module:
        module, trained = self.loaded(lambda folder: folder.restore(self.model.training.model))
        self._check_fits(trained, self._spec())
        return module

    def _check_fits(self, trained: Spec, given: Spec) -> None:
        free = trained.extras["grid"] if self.model.training.model.takes_any_resolution else ()
        ours, theirs = (
            {name: [dim if dim in free else f"{dim}={n}" for dim, n in own.items()] for name, own in layouts.items()}
            for layouts in (trained.extras["layouts"], given.extras["layouts"])
        )
        if list(ours.items()) != list(theirs.items()):
            hint = "give the same variables and axes, in the same order"
            message = f"the autoencoder was trained on {ours}, but the data gives {theirs}"
            raise ConfigError(message, hint=hint, field="input")
