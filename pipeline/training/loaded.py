"""`load_model`: a trained model, from its folder alone, that takes and gives physical units."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays import serial, times
from pipeline.arrays.axes import FLOAT64, SPLIT, TIME
from pipeline.arrays.schema import Index, Schema
from pipeline.errors import ConfigError, DataError
from pipeline.graph import conformity
from pipeline.graph.chain import Chain
from pipeline.graph.recipe import recipe
from pipeline.storage import urls
from pipeline.storage.access import Options, Storage
from pipeline.training import folder
from pipeline.training.description import with_classes
from pipeline.training.parts import Model
from pipeline.training.steps import load_chain
from pipeline.training.task import Spec, Step, Task, frames


def load_model(
    url: str | os.PathLike[str],
    *,
    storage: Options | Storage | None = None,
    device: str | torch.device = "cpu",
    classes: Iterable[Any] = (),
) -> LoadedModel:
    """The model in a train stage's folder. It imports the code that the folder names, so load only what you trust.

    Args:
        storage: fsspec options by URL prefix.
        classes: Your own classes and functions, where they were defined in a notebook or their file has moved.
    """
    url, access = urls.absolute(url), Storage(storage)
    try:
        access.stat(f"{url}/{folder.WEIGHTS}")
        parts = serial.loads(access.read(f"{url}/{folder.PARTS}"))
    except FileNotFoundError:
        hint = "give the `url` that a run reported for a train stage"
        raise ConfigError(f"{urls.redact(url)} holds no trained model", hint=hint) from None
    named = {c.__name__: c for c in classes}
    own = with_classes({key: parts[key] for key in ("task", "model")}, named)
    task, model = Task.model_validate(own["task"]), Model.model_validate(own["model"])
    chain = load_chain(access, url, parts["steps"], parts["axis"], named)
    recipes = [(recipe(task), parts["code"]["task"]), (recipe(model), parts["code"]["model"])]
    recipes += [(recipe(step), record["code"]) for (_, step), record in zip(chain.steps, chain.records, strict=True)]
    for name in [now["use"] for now, then in recipes if now["code"] != then]:
        warnings.warn(f"the code of {name} has changed since the model was trained", stacklevel=2)
    with torch.random.fork_rng([]):
        module, spec = folder.restore_model(model, access, url)
    schema = Schema(Index(parts["axis"], 0), parts["template"])
    return LoadedModel(module.to(device), task, spec, chain, schema, parts["time_step"], parts["seed"], device)


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """Call it with data like its source's. `module` is the bare network, which works in the prepared space."""

    module: torch.nn.Module
    task: Task
    spec: Spec
    chain: Chain
    _schema: Schema
    _time_step: float | None
    _seed: int
    _device: str | torch.device

    def __call__(self, data: xr.Dataset, *, batch_size: int = 32) -> xr.Dataset:
        """The prediction from every row, or from every window, labelled with the time that it is for.

        Targets need not be there: the last prediction of a forecast lies beyond the data's end.
        """
        sampling, prepared = self.task.sampling(self._schema), self._prepare(data)
        if sampling.get("crop"):
            raise ConfigError("the model was trained on crops", hint="cut them yourself, and call `module`")
        seen, ahead = frames(sampling)
        axis = self._schema.axis
        along = TIME if TIME in self._schema.template.dims else axis
        if seen and along != axis:  # each trajectory is a series of its own
            rows = [self._predict(prepared, [i], seen, ahead, batch_size) for i in range(prepared.sizes[axis])]
            return xr.concat(rows, axis, data_vars="minimal", coords="minimal", compat="override", join="exact")
        return self._predict(prepared, None, seen, ahead, batch_size)

    def _prepare(self, data: xr.Dataset) -> xr.Dataset:
        template, axis = self._schema.template, self._schema.axis
        if not isinstance(data, xr.Dataset) or axis not in data.dims:
            hint = f"pass an xarray.Dataset with the axis '{axis}'; `module` takes prepared tensors"
            raise ConfigError(f"the model cannot take this {type(data).__name__}", hint=hint)
        source = self.chain.invert(template)
        whole = all(step.invertible for _, step in self.chain.steps)
        if whole:
            conformity.check_units(data, source)
            data = data[[name for name in data.data_vars if name in source.data_vars]]
            if missing := [name for name in self.spec.variables if name in source and name not in data.variables]:
                raise ConfigError(f"the data has no variable '{missing[0]}'", hint=f"give {list(self.spec.variables)}")
            # The order of axes decides that of tokens, and a transform expects the targets too.
            data = data.transpose(*(dim for dim in _dims(source) if dim in data.dims), ...)
            for name in source.data_vars.keys() - data.data_vars.keys():
                shape = [data.sizes.get(dim, size) for dim, size in source[name].sizes.items()]
                data = data.assign({name: (source[name].dims, np.full(shape, np.nan, np.float32))})
        conformity.check_step(conformity.step_of(data), self._time_step)
        prepared = self.chain.apply(data.drop_vars(SPLIT, errors="ignore").compute().copy(deep=True))
        conformity.check_grid(prepared, template, axis)
        return prepared

    def _predict(
        self, data: xr.Dataset, row: list[int] | None, seen: list[int], ahead: list[int], batch_size: int
    ) -> xr.Dataset:
        axis = self._schema.axis
        data, along = (data.isel({axis: row}), TIME) if row else (data, axis)
        starts = _starts(data, along, seen[-1] + 1 if seen else 1)
        names = self.task.sampling(self._schema).get("variables") or list(self._schema.template.data_vars)
        arrays = {name: self._array(data, str(name), along) for name in names}
        found: dict[str, list[NDArray[Any]]] = {}
        for first in range(0, len(starts), batch_size):
            chosen = starts[first : first + batch_size]
            batch = {"index": np.full_like(chosen, row[0]), "offset": chosen} if row else {"index": chosen}
            for name, (values, moves) in arrays.items():
                batch[name] = _samples(values, chosen, seen, ahead) if moves else np.stack([values] * len(chosen))
            tensors = {name: torch.from_numpy(values).to(self._device) for name, values in batch.items()}
            with torch.set_grad_enabled(self.task.needs_gradients):
                prediction = next(self.task.predictions(self.module, tensors, Step(self.spec, self._seed)))
            for name, tensor in prediction.predicted.items():
                found.setdefault(name, []).append(tensor.detach().cpu().numpy())
        output = data.drop_vars([name for name, variable in data.variables.items() if along in variable.dims])
        for name, label in data.coords.items():
            if label.dims == (along,) and (name == along or not prediction.frame):
                values = _extended(label.values, starts + prediction.frame, self._time_step)
                output.coords[name] = (along, values, label.attrs)
        for name, parts in found.items():
            like = self._schema.template[name]
            dims = [along, *(dim for dim in like.dims if dim not in (axis, along))]
            variable = xr.Variable(dims, np.concatenate(parts), like.attrs)
            output[name] = variable.set_dims(like.dims)
        return self.chain.invert(output[[*found]].assign_coords(output.coords))

    def _array(self, data: xr.Dataset, name: str, along: str) -> tuple[NDArray[Any], bool]:
        """A variable as the loader would give it, and whether its first axis is the one that samples run along."""
        template, axis = self._schema.template, self._schema.axis
        if name not in data.variables:
            raise ConfigError(f"the data has no variable '{name}'")
        like, variable = template.variables[name], data.variables[name]
        sizes = [{dim: n for dim, n in v.sizes.items() if dim not in (axis, along)} for v in (variable, like)]
        if sizes[0] != sizes[1]:
            raise ConfigError(f"'{name}' has the shape {sizes[0]}, but the model was trained on {sizes[1]}")
        variable = variable.transpose(*like.dims)
        variable = variable.isel({axis: 0}, missing_dims="ignore") if along != axis else variable
        values = variable.transpose(along, ...).values if along in variable.dims else variable.values
        if values.dtype.kind == "f" or like.dtype.kind == "f":
            values = values.astype(np.float64 if like.attrs.get(FLOAT64) else np.float32)
        return values, along in variable.dims


def _dims(data: xr.Dataset) -> list[Any]:
    widest = sorted(data.data_vars.values(), key=lambda array: -array.ndim)
    return list(dict.fromkeys(dim for array in widest for dim in array.dims))


def _starts(data: xr.Dataset, along: str, span: int) -> NDArray[np.int64]:
    """The first step of each window that crosses no gap in time."""
    starts = np.arange(max(data.sizes[along] - span + 1, 0))
    if span > 1 and len(starts) and along in data.coords:
        gaps = np.concatenate([[0], np.cumsum(times.breaks(data[along].values))])
        starts = starts[gaps[starts] == gaps[starts + span - 1]]
    if not len(starts):
        raise DataError(f"the model needs {span} successive steps of '{along}', and the data has no such stretch")
    return starts


def _samples(values: NDArray[Any], starts: NDArray[np.int64], seen: list[int], ahead: list[int]) -> NDArray[Any]:
    if not seen:
        return np.asarray(values[starts])
    window = values[starts[:, None] + np.array(seen)]
    unknown = np.full((len(starts), len(ahead), *values.shape[1:]), np.nan if values.dtype.kind == "f" else 0)
    return np.concatenate([window, unknown.astype(values.dtype)], axis=1)


def _extended(labels: NDArray[Any], places: NDArray[np.int64], step: float | None) -> NDArray[Any]:
    """The labels at some places, of which the last may lie beyond their end."""
    count = int(places.max()) + 1 - len(labels)
    if count <= 0:
        return np.asarray(labels[places])
    steps: Mapping[str, Any] = {"m": np.timedelta64(round(step or 0), "us"), "f": step or 1.0}
    if times.is_time(labels):
        ticks, calendar = times.to_ticks(labels[-1:])
        more = times.from_ticks(ticks + round(step or 0) * np.arange(1, count + 1), calendar)
        if (months := (step or 0) / 2.63e12) > 0.9 and abs(months / round(months) - 1) < 0.1:
            more = _months_on(labels[-1:], round(months), count)
    else:
        more = labels[-1] + steps.get(labels.dtype.kind, round(step or 1)) * np.arange(1, count + 1)
    return np.asarray(np.concatenate([labels, more.astype(labels.dtype)])[places])


def _months_on(last: NDArray[Any], months: int, count: int) -> NDArray[Any]:
    """Months and years differ in length, so they are counted on the calendar."""
    ticks, calendar = times.to_ticks(last)
    date = times.cftime_from_ticks(ticks, calendar)[0]
    found = []
    for i in range(1, count + 1):
        years, month = divmod(date.month - 1 + i * months, 12)
        first = date.replace(year=date.year + years, month=month + 1, day=1)
        at_end = date.day == date.daysinmonth
        found.append(first.replace(day=first.daysinmonth if at_end else min(date.day, first.daysinmonth)))
    return times.from_ticks(times.to_ticks(np.array(found))[0], calendar)
