"""`load_model`: a trained model, from its folder alone, that takes and gives physical units."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays import serial
from pipeline.arrays.schema import Index, Schema
from pipeline.conventions import times
from pipeline.conventions.axes import SPLIT, TIME
from pipeline.errors import ConfigError
from pipeline.graph import conformity
from pipeline.graph.chain import Chain
from pipeline.graph.data import Context, DataStage
from pipeline.graph.description import with_classes
from pipeline.graph.job import Job
from pipeline.graph.recipe import recipe
from pipeline.graph.transform import Transform
from pipeline.inference.predictor import Predictor
from pipeline.inference.windows import Ints
from pipeline.models import folder
from pipeline.models.parts import Model, Optimizer
from pipeline.models.task import Spec, Step, Task
from pipeline.models.weights import read_spec, restore_model
from pipeline.secrets import MASK
from pipeline.storage import urls
from pipeline.storage.access import Options, Storage
from pipeline.training.training import Training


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
    if not isinstance(url, str | os.PathLike):
        raise ConfigError(f"load_model takes a path or URL, not a {type(url).__name__}", hint="pass result.url")
    url, access = urls.absolute(url), Storage(storage)
    try:
        access.stat(f"{url}/{folder.WEIGHTS}")
        read_spec(access, url)  # it refuses a later format, before anything is made of the other files
        parts = serial.loads(text := access.read(f"{url}/{folder.PARTS}"))
    except FileNotFoundError:
        hint = "give the `url` that a run reported for a train stage"
        raise ConfigError(f"{urls.redact(url)} holds no trained model", hint=hint) from None
    if f'"{MASK}"'.encode() in text:
        warnings.warn(
            f"a field named like a secret, such as `token`, was not saved and is now '{MASK}': "
            "if the model depends on it, rename the field and train again",
            stacklevel=2,
        )
    named = {c.__name__: c for c in classes}
    own = with_classes({key: parts[key] for key in ("task", "model")}, named)
    task, model = Task.model_validate(own["task"]), Model.model_validate(own["model"])
    chain = _load_chain(access, url, parts["steps"], parts["axis"], named)
    recipes = [(recipe(task), parts["code"]["task"]), (recipe(model), parts["code"]["model"])]
    recipes += [(recipe(step), record["code"]) for (_, step), record in zip(chain.steps, chain.records, strict=True)]
    for name in [now["use"] for now, then in recipes if now["code"] != then]:
        warnings.warn(f"the code of {name} has changed since the model was trained", stacklevel=2)
    with torch.random.fork_rng([]):
        module, spec = restore_model(model, access, url)
    schema = Schema(Index(parts["axis"], 0), parts["template"])
    return LoadedModel(
        module.to(device),
        task,
        spec,
        chain,
        schema,
        parts["time_step"],
        parts["seed"],
        device,
        model.takes_any_resolution,
    )


def _load_chain(
    storage: Storage, url: str, described: Sequence[Mapping[str, Any]], axis: str, classes: Mapping[str, Any]
) -> Chain:
    """The chain of the model at `url`, given its steps' descriptions. Their data inputs are mere stand-ins."""
    saved, steps, folders = serial.loads(storage.read(f"{url}/{folder.CHAIN}")), [], {}
    for fields, record in zip(with_classes(described, classes), saved["steps"], strict=True):
        places = record.get("inputs", {})
        own = folders[record["name"]] = {field: f"{url}/{place}" for field, place in places.items() if place}
        inputs = {field: _job(storage, own[field], classes) if field in own else DataStage() for field in places}
        step = Transform.model_validate({**fields, "input": DataStage(), **inputs})
        context = Context(storage, {"input": Index(axis, 0)}, {}, own, state=record["state"])
        steps.append((record["name"], step.bound(context)))
    return Chain(steps, saved["steps"], saved["start"], folders)


def _job(storage: Storage, url: str, classes: Mapping[str, Any]) -> Job:
    """Stands for the job that left a folder. For a model, it has the task and the recipe that it was trained with."""
    if (text := storage.read_if_present(f"{url}/{folder.PARTS}")) is None:
        return Job()
    parts = serial.loads(text)
    task, model = (with_classes(parts[key], classes) for key in ("task", "model"))
    task, model = Task.model_validate(task), Model.model_validate(model)
    return Training(input=DataStage(), task=task, model=model, optimizer=Optimizer(), steps=1, seed=parts["seed"])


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
    _any_resolution: bool

    def __call__(self, data: xr.Dataset, *, batch_size: int = 32, **task: Any) -> xr.Dataset:
        """The prediction from every row, or from every window, labelled with the time that it is for.

        Targets need not be there: the last prediction of a forecast lies beyond the data's end. Several leads
        lie along `init_time` and `lead`. `task` changes fields of the task: `rollout=8`.
        """
        prepared, axis = self._prepare(data), self._schema.axis
        for name, like in self._schema.template.variables.items():
            if name in prepared.variables and set(like.dims) == set(prepared.variables[name].dims) and like.ndim > 1:
                prepared[name] = prepared.variables[name].transpose(*like.dims)
        labels = {str(name): label for name, label in prepared.coords.variables.items() if label.dims == (axis,)}
        schema = Schema.like(prepared, Index(axis, prepared.sizes[axis], labels))

        def read(name: str, rows: Ints, steps: Ints | None) -> NDArray[Any]:
            variable, at = prepared.variables[name], {axis: rows} if steps is None else {axis: rows, TIME: steps}
            points = {dim: xr.Variable("__samples__", places) for dim, places in at.items() if dim in variable.dims}
            return np.asarray(variable.isel(points).transpose("__samples__", ...).values)

        used = type(self.task)(**{**{name: getattr(self.task, name) for name in self.task.model_fields_set}, **task})
        step = Step(used.serving(self.spec, schema, self._any_resolution), self._seed)
        predictor = Predictor(self.module, used, step, schema, self.chain, read, self._time_step, self._device)
        rows, steps = predictor.starts(range(schema.index.size))
        blank = predictor.blank(rows, steps, by_lead=False)
        pairs = (rows, None) if steps is None else (rows.repeat(len(steps)), np.tile(steps, len(rows)))
        found: dict[str, list[NDArray[Any]]] = {}
        for first in range(0, len(pairs[0]), batch_size):
            chosen = slice(first, first + batch_size)
            frames = list(predictor.run(pairs[0][chosen], None if pairs[1] is None else pairs[1][chosen]))
            for name in frames[0].arrays:
                found.setdefault(name, []).append(np.stack([frame.arrays[name].values for frame in frames], axis=1))
        return blank.copy(
            data={name: np.concatenate(parts).reshape(blank[name].shape) for name, parts in found.items()}
        )

    def _prepare(self, data: xr.Dataset) -> xr.Dataset:
        template, axis = self._schema.template, self._schema.axis
        if not isinstance(data, xr.Dataset):
            hint = "pass an xarray.Dataset, such as run(Fetch(url=...)).open(); `module` takes prepared tensors"
            raise ConfigError(f"the model cannot take this {type(data).__name__}", hint=hint)
        dated = [dim for dim in data.indexes if dim in data.dims and times.is_time(data[dim].values)]
        if TIME in template.dims and TIME not in data.variables and TIME not in data.dims and len(dated) == 1:
            data = data.rename({dated[0]: TIME})  # as it was renamed when the training data was read
        if axis not in data.dims:
            message = f"the data has the axes {list(data.dims)}, and the model takes its rows along '{axis}'"
            raise ConfigError(message, hint=f"rename one, or add it with data.expand_dims('{axis}')")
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
        conformity.check_grid(prepared, template, axis, self._any_resolution)
        return conformity.in_order_of(template, prepared)


def _dims(data: xr.Dataset) -> list[Any]:
    widest = sorted(data.data_vars.values(), key=lambda array: -array.ndim)
    return list(dict.fromkeys(dim for array in widest for dim in array.dims))
