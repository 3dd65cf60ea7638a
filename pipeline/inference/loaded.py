"""`load_model`: a trained model, from its folder alone, that takes and gives physical units."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray

from pipeline import devices
from pipeline.arrays.boxes import BoxReader, Fetched
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.schema import Index, Schema
from pipeline.cache.cache import Cache, is_unique_name
from pipeline.cache.contents import folder_of_run
from pipeline.conventions import axes, times
from pipeline.conventions.axes import SPLIT, TIME
from pipeline.errors import ConfigError
from pipeline.execution.api import DEFAULT_CACHE
from pipeline.graph import conformity
from pipeline.graph.chain import Chain
from pipeline.inference.identities import Identities
from pipeline.inference.predictor import Predictor
from pipeline.inference.saved import SavedModel
from pipeline.models.folder import Parts
from pipeline.models.task import Spec, Step, Task
from pipeline.storage import urls
from pipeline.storage.access import Options, Storage


def load_model(
    url: str | os.PathLike[str],
    *,
    storage: Options | Storage | None = None,
    device: str | torch.device = "cpu",
    classes: Iterable[Any] = (),
    trust_code: bool = False,
    cache: str | os.PathLike[str] | None = None,
) -> LoadedModel:
    """The model in a train stage's folder. It imports the code that the folder names, so load only what you trust.

    Args:
        url: That folder, or a `.dp` file. Or the id of the run that trained it, as trackers and the JSON show it.
        cache: Where a run's id is looked for; by default `.pipeline` in the working directory.
        storage: fsspec options by URL prefix.
        classes: Your own classes and functions, where they were defined in a notebook.
        trust_code: Run the Python files that came in the folder, where the originals are gone or have changed.
    """
    if not isinstance(url, str | os.PathLike):
        raise ConfigError(f"load_model takes a path or URL, not a {type(url).__name__}", hint="pass result.url")
    access = Storage(storage)
    if isinstance(url, str) and is_unique_name(url) and (cache or not os.path.exists(url)):
        url = folder_of_run(Cache(os.fspath(cache or DEFAULT_CACHE), access), url)
    stage = SavedModel(url=urls.absolute(url), trust_code=trust_code)
    stage._storage, stage._classes = access, {own.__name__: own for own in classes}
    saved = stage.rebuilt
    with torch.random.fork_rng([]):
        module, spec = saved.folder.restore(saved.model)
    any_resolution = saved.model.takes_any_resolution
    return LoadedModel(module.to(device), saved.task, spec, saved.chain, saved.parts, device, any_resolution)


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """Call it with data like its source's. `module` is the bare network, which works in the prepared space."""

    module: torch.nn.Module
    task: Task
    spec: Spec
    chain: Chain
    _parts: Parts
    _device: str | torch.device
    _any_resolution: bool

    def __call__(self, data: xr.Dataset, *, batch_size: int = 32, **task: Any) -> xr.Dataset:
        """The prediction from every row, or from every window, labelled with the time that it is for.

        Targets need not be there: the last prediction of a forecast lies beyond the data's end. Several leads
        lie along `init_time` and `lead`. `task` changes fields of the task: `rollout=8`.
        """
        prepared, axis = self._prepare(data), self._parts.axis
        for name, like in self._parts.template.variables.items():
            if name in prepared.variables and set(like.dims) == set(prepared.variables[name].dims) and like.ndim > 1:
                prepared[name] = prepared.variables[name].transpose(*like.dims)
        schema = Schema.like(prepared, Index.of(prepared, axis))

        def rows_of(name: str) -> BoxReader:
            values = prepared.variables[name].transpose(axis, ...).values
            return Fetched(values.__getitem__, values.dtype)

        used = self.task.with_fields(task)
        labels = Identities(schema, Sampling.of(used.inference_sampling(schema)))
        step = Step(used.serving(self.spec, schema, self._any_resolution), self._parts.seed, identify=labels.of)
        predictor = Predictor(
            self.module,
            used,
            step,
            schema,
            self.chain,
            schema.group(rows_of),
            self._parts.time_step,
            self._device,
            never_known=self._parts.never_known_in(schema.template),
        )
        rows, steps = predictor.starts(range(schema.index.size))
        blank = predictor.blank(rows, steps, by_lead=False)
        if steps is not None:  # every step of every row
            rows, steps = rows.repeat(len(steps)), np.tile(steps, len(rows))
        batches: dict[str, list[NDArray[Any]]] = {}
        for first in range(0, len(rows), batch_size):
            chosen = slice(first, first + batch_size)
            with devices.precision():
                frames = list(predictor.run(rows[chosen], None if steps is None else steps[chosen]))
            for name in frames[0].arrays:
                batches.setdefault(name, []).append(np.stack([frame.arrays[name].values for frame in frames], axis=1))
        values = {name: np.concatenate(parts).reshape(blank[name].shape) for name, parts in batches.items()}
        return blank.copy(data=values)

    def _prepare(self, data: xr.Dataset) -> xr.Dataset:
        template, axis = self._parts.template, self._parts.axis
        if not isinstance(data, xr.Dataset):
            hint = "pass an xarray.Dataset, such as run(Fetch(url=...)).open(); `module` takes prepared tensors"
            raise ConfigError(f"the model cannot take this {type(data).__name__}", hint=hint)
        dated = [dim for dim in data.indexes if dim in data.dims and times.is_time(data[dim].values)]
        if TIME in template.dims and TIME not in data.variables and TIME not in data.dims and len(dated) == 1:
            data = data.rename({dated[0]: TIME})  # as it was renamed when the training data was read
        if axis not in data.dims:
            message = f"the data has the axes {list(data.dims)}, and the model takes its rows along '{axis}'"
            raise ConfigError(message, hint=f"rename one, or add it with data.expand_dims('{axis}')")
        if all(step.invertible for _, step in self.chain.steps):
            data = self._like_source(data, self.chain.invert(template))
        data = _with_roles(data, self._parts.roles)
        conformity.check_step(conformity.step_of(Schema(Index.of(data, axis), data)), self._parts.time_step)
        prepared = self.chain.apply(data.drop_vars(SPLIT, errors="ignore").compute().copy(deep=True))
        conformity.check_grid(prepared, template, axis, self._any_resolution, self.task.free_axes())
        return conformity.in_order_of(template, prepared)

    def _like_source(self, data: xr.Dataset, source: xr.Dataset) -> xr.Dataset:
        """With just the variables that the model's source had, their axes in its order, and NaN for absent targets."""
        conformity.check_units(data, source)
        data = data[[name for name in data.data_vars if name in source.data_vars]]
        if missing := [name for name in self.spec.variables if name in source and name not in data.variables]:
            raise ConfigError(f"the data has no variable '{missing[0]}'", hint=f"give {list(self.spec.variables)}")
        # The order of axes decides that of tokens, and a transform expects the targets too.
        data = data.transpose(*(dim for dim in _dims(source) if dim in data.dims), ...)
        for name, like in source.data_vars.items():  # no one order may suit all, as for positions and a cell
            if name in data and set(like.dims) == set(data[name].dims):
                data = data.assign({name: data.variables[name].transpose(*like.dims)})
        for name in source.data_vars.keys() - data.data_vars.keys():
            shape = [data.sizes.get(dim, size) for dim, size in source[name].sizes.items()]
            data = data.assign({name: (source[name].dims, np.full(shape, np.nan, np.float32), source[name].attrs)})
        return data


def _with_roles(data: xr.Dataset, roles: Mapping[str, axes.AxisRole]) -> xr.Dataset:
    """The data with the roles that were declared for the model's source, which its own files do not tell."""
    return data.assign_coords({dim: axes.declare(data[dim].variable, roles[dim]) for dim in roles if dim in data.dims})


def _dims(data: xr.Dataset) -> list[Any]:
    widest = sorted(data.data_vars.values(), key=lambda array: -array.ndim)
    return list(dict.fromkeys(dim for array in widest for dim in array.dims))
