"""Tracing a model, with its task and its transforms, into one program."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from pipeline import (
    ConfigError,
    Geometry,
    GridTask,
    JobContext,
    Outcome,
    Prediction,
    Sampling,
    Schema,
    ShardedDataset,
    Spec,
    Step,
    StoredData,
    Task,
    Training,
    axes,
    forecasts,
    restore_model,
    times,
)
from stages.export.affine import Affine
from stages.trained.transform import building

_CHECKED_ROWS = 7
_MOST_TILES = 64  # the model is traced once for each


def export(training: Training, units: str, context: JobContext) -> Outcome:
    stored = context.data["data"]
    with building():
        module, spec = restore_model(training.model, context.storage, context.folders["input"])
    task, schema = training.task, stored.schema
    arguments, split = task.inference_sampling(schema), training.splits(schema.index)[0]
    data = ShardedDataset(stored.open(context.storage), split=split, batch_size=1, buffer=1, **arguments)
    sample, step = next(iter(data)), Step(spec, training.seed)
    _check_tiles(task, spec)
    sampling = Sampling.of(arguments)
    window = len(sampling.seen)
    space = _Space(stored, windowed=bool(window), physical=units == "physical", cropped=bool(sampling.crop))
    names = [name for name in spec.variables if name in schema.row_variables]
    labels = [name for name in sample if name in schema.index.coords or name in (axes.TIME, schema.window_axis)]
    labels = [name for name in labels if name not in spec.extras.get("unread", ())]
    whole = {*task.known_ahead(), *labels}  # the caller gives these for the leads too
    known = {
        name: sample[name][:, :window] if window and name not in whole else sample[name] for name in [*names, *labels]
    }
    with torch.set_grad_enabled(task.needs_gradients):
        examples = list(task.predictions(module, sample, step))
    program = _Program(module.requires_grad_(False), task, step, sample, list(known), schema, window)
    if space.physical:
        for name in names:
            program.before[_key(name)] = space.into_model(name)
            known[name] = space.out_of_model(name)(known[name])
        for name in spec.targets:
            if name not in examples[0].classes:
                program.after[_key(name)] = space.out_of_model(name)
    leads = ["lead"] if len(examples) > 1 else []

    def describe_output(name: str, tensor: Tensor) -> dict[str, Any]:
        base, _, kind = (name, "", "") if name in spec.targets else name.rpartition("_")
        return space.describe(
            base, tensor, [*leads, *({"members": ["member"], "probability": ["class"]}.get(kind, []))]
        )

    def batch(size: int) -> tuple[Tensor, ...]:
        return tuple(torch.cat([tensor] * size) for tensor in known.values())

    traced = torch.export.export(
        program.eval(), batch(2), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},) * len(known),)
    )
    file = io.BytesIO()
    torch.export.save(traced, file)
    expected = program(*batch(3))
    torch.testing.assert_close(traced.module()(*batch(3)), expected, equal_nan=True, rtol=1e-4, atol=1e-5)
    signature = {
        "inputs": {name: space.describe(name, tensor, ["window"] if window else []) for name, tensor in known.items()},
        "outputs": {name: describe_output(name, tensor) for name, tensor in expected.items()},
        "torch": torch.__version__,
    }
    context.write("model.pt2", file.getvalue())
    context.write("signature.json", json.dumps(signature, indent=2).encode())
    return Outcome(details={"units": units})


def _check_tiles(task: Task, spec: Spec) -> None:
    geometry, hint = Geometry.of(spec), "use pipeline.load_model, or its `module`"
    if geometry is None or not isinstance(task, GridTask):
        return
    if geometry.along:
        raise ConfigError(f"a model of crops along '{geometry.along}', the sample axis, cannot be exported", hint=hint)
    count = math.prod(len(tiling.stretches(geometry.grid[axis])) for axis, tiling in task.tilings(geometry).items())
    if count > _MOST_TILES:
        raise ConfigError(f"the grid takes {count} tiles, and a program holds at most {_MOST_TILES}", hint=hint)


class _Program(torch.nn.Module):
    def __init__(
        self,
        model: torch.nn.Module,
        task: Task,
        step: Step,
        sample: Mapping[str, Tensor],
        names: list[str],
        schema: Schema,
        window: int,
    ) -> None:
        super().__init__()
        self.model, self._task, self._step, self._names, self._window = model, task, step, names, window
        self.before, self.after = torch.nn.ModuleDict(), torch.nn.ModuleDict()
        # What the caller does not give: static fields, and blanks for the targets, which must not be shipped.
        self._rest = {}
        for name, part in sample.items():
            if name in schema.template.variables and name not in schema.row_variables:
                self._rest[name] = part.clone()
            elif part.is_floating_point() or name in step.spec.targets:
                self._rest[name] = torch.full_like(part if part.is_floating_point() else part.float(), torch.nan)
            else:
                self._rest[name] = torch.zeros_like(part)

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        batch = {name: part.expand(inputs[0].shape[0], *part.shape[1:]) for name, part in self._rest.items()}
        for name, given in zip(self._names, inputs, strict=True):
            given = self.before[_key(name)](given) if _key(name) in self.before else given
            short = given.ndim > 1 and self._window == given.shape[1] < batch[name].shape[1]
            batch[name] = torch.cat([given, batch[name][:, self._window :]], dim=1) if short else given
        frames = [self._outputs(prediction) for prediction in self._task.predictions(self.model, batch, self._step)]
        return {name: torch.stack([own[name] for own in frames], 1) for name in frames[0]} if frames[1:] else frames[0]

    def _outputs(self, prediction: Prediction) -> dict[str, Tensor]:
        """Named as `predict` names them."""
        found: dict[str, Tensor] = {}
        for name in [name for name in self._step.spec.targets if name in prediction.predicted]:
            values = prediction.predicted[name]
            if _key(name) in self.after:
                values = self.after[_key(name)](values)
                values = values.clamp(*prediction.bounds[name]) if name in prediction.bounds else values
            if name in prediction.classes:
                numbers = [i if isinstance(own, str) else own for i, own in enumerate(prediction.classes[name])]
                found |= {name: torch.tensor(numbers)[values.argmax(1)], name + forecasts.PROBABILITY_SUFFIX: values}
            elif prediction.members:
                found |= {name: values.mean(1), name + forecasts.MEMBERS_SUFFIX: values}
            else:
                found[name] = values
        return found


class _Space:
    """The maps between one frame of a variable as its source has it, and as the model sees it."""

    def __init__(self, stored: StoredData, windowed: bool, physical: bool, cropped: bool) -> None:
        self._chain, schema, self.physical = stored.chain, stored.schema, physical
        if physical and (cropped or stored.chain.stops_at):
            raise _refusal("the model works on crops" if cropped else f"'{stored.chain.stops_at}' cannot be inverted")
        along = schema.window_axis
        inside = windowed and along != schema.axis
        self._stepped = [schema.axis, along] if inside else [schema.axis]
        # Frames from all over the data, to notice a transform that depends on the date.
        self._frames = []
        for share in np.linspace(0, 1, _CHECKED_ROWS) ** 1.3:
            template = schema.template
            if inside:
                template = template.isel({along: [round(share * (template.sizes[along] - 1))]})
            one = Schema(schema.index, template)
            zeros = {name: np.zeros((1, *v.shape[1:]), v.dtype) for name, v in one.row_variables.items()}
            self._frames.append(one.assemble(np.array([round(share * (schema.index.size - 1))]), zeros))
        self._sources = [self._chain.invert(frame) for frame in self._frames] if physical else self._frames

    def into_model(self, name: str) -> Affine:
        return self._affine(name, self._sources, self._chain.apply)

    def out_of_model(self, name: str) -> Affine:
        return self._affine(name, self._frames, self._chain.invert)

    def describe(self, name: str, tensor: Tensor, leading: list[str]) -> dict[str, Any]:
        array = self._sources[0][name]
        dims = ["batch", *leading, *(dim for dim in array.dims if dim not in self._stepped)]
        dated = times.is_time(array.values)
        units = "seconds since 1970-01-01" if dated else "1" if "class" in leading else array.attrs.get("units")
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"axes": dims, "shape": [None, *tensor.shape[1:]], "dtype": dtype, "units": units}

    def _affine(self, name: str, frames: list[xr.Dataset], convert: Callable[[xr.Dataset], xr.Dataset]) -> Affine:
        if name not in frames[0]:
            raise _refusal(f"'{name}' is made by a transform")
        first = dict.fromkeys(self._stepped, 0)
        shape, random = frames[0][name].isel(first, missing_dims="ignore").shape, np.random.default_rng(0)

        def function(values: NDArray[Any], frame: xr.Dataset = frames[0]) -> NDArray[Any]:
            array = frame[name].copy(data=values.reshape(frame[name].shape))
            return np.asarray(convert(frame.assign({name: array}))[name].isel(first, missing_dims="ignore").values)

        found = Affine(function, shape)
        for i, frame in enumerate(frames):
            # The other variables move too, so that one which leaks into this one shows.
            others = {key: array + 1 for key, array in frame.data_vars.items() if i and array.dtype.kind == "f"}
            values = random.normal(size=shape) * 10.0 ** (i - 2)
            real = function(values, frame.assign({k: a.assign_attrs(frame[k].attrs) for k, a in others.items()}))
            tolerance = 1e-5 * float(np.abs(real).max(where=np.isfinite(real), initial=0))
            if not np.allclose(found(torch.as_tensor(values)).numpy(), real, rtol=0, atol=tolerance, equal_nan=True):
                raise _refusal(f"the transforms of '{name}' do more than move and scale each value, at all times alike")
        return found


def _refusal(reason: str) -> ConfigError:
    hint = "set `units: prepared`, or use pipeline.load_model, which runs the transforms themselves"
    return ConfigError(f"the program cannot work in physical units: {reason}", hint=hint, field="units")


def _key(name: str) -> str:
    """A module's name may have no dot, and may not hide one of torch's methods."""
    return name.encode().hex()
