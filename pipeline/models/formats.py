"""Other programs' files of whole models, which `export` writes and `load_model` reads.

A file is turned into an ordinary model's folder, in memory, so nothing else needs to know of it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import xarray as xr

from pipeline.arrays.schema import Index
from pipeline.errors import ConfigError, PipelineError
from pipeline.graph import registry
from pipeline.graph.chain import Chain
from pipeline.graph.component import Component
from pipeline.graph.data import Context
from pipeline.graph.description import describe
from pipeline.graph.job import JobContext, Outcome
from pipeline.graph.recipe import recipe
from pipeline.graph.transform import Transform
from pipeline.models.folder import ModelFolder, Parts
from pipeline.models.parts import Model
from pipeline.models.task import Spec, Task
from pipeline.storage import urls
from pipeline.storage.access import Storage

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class ForeignModel:
    """What such a file stands for."""

    task: Task
    model: Model
    spec: Spec
    weights: Mapping[str, Tensor]
    source: xr.Dataset
    """The form of the data that it takes, with no rows."""
    axis: str
    """The axis that the rows lie along."""
    steps: Sequence[tuple[str, Transform, Any]] = ()
    """The transforms between that data and the model: each with its name and its fitted state."""


class ModelFormat(Component):
    """Define `write` for `export`; and `suffixes` and `read` for `load_model`."""

    entry_points: ClassVar[str] = "formats"
    suffixes: ClassVar[tuple[str, ...]] = ()
    """How the names of its program's files end, those that `read` can only explain included."""

    def check(self, model: Model) -> None:
        """Raise `ConfigError` if such a model cannot be written. Called when the run is planned."""

    def write(self, source: ModelFolder, context: JobContext) -> Outcome:
        raise NotImplementedError(f"{type(self).__name__} must define write")

    def read(self, name: str, data: bytes) -> ForeignModel:
        raise NotImplementedError(f"{type(self).__name__} must define read")

    @staticmethod
    def opened(storage: Storage, url: str) -> ModelFolder | None:
        """The folder that stands for a file. None if its name is that of no installed format."""
        group = ModelFormat.entry_points
        formats = (registry.resolve(group, name) for name in registry.installed(group))
        if (kind := next((own for own in formats if url.lower().endswith(own.suffixes)), None)) is None:
            return None
        try:
            if storage.stat(url).is_folder:
                return None
            data = storage.read(url)
        except (FileNotFoundError, NotADirectoryError):
            if storage.walk(url):
                return None
            raise ConfigError(f"there is no {urls.redact(url)}", hint="check the path") from None
        name = url.rpartition("/")[2]
        folder = ModelFolder(storage, f"memory://chunkline-models/{hashlib.sha256(name.encode() + data).hexdigest()}")
        if not storage.exists(folder.weights_url):
            try:
                _save(kind().read(name, data), folder)
            except PipelineError as error:
                error.message = f"cannot load {urls.redact(url)}: {error.message}"
                raise
        return folder


def _save(foreign: ForeignModel, folder: ModelFolder) -> None:
    task, model, index = foreign.task, foreign.model, Index(foreign.axis, 0)
    steps = [
        (name, step.bound(Context(folder.storage, {"input": index}, {}, {}, state=state)))
        for name, step, state in foreign.steps
    ]
    chain = Chain(steps, [{"name": name, **recipe(step), "state": step.state} for name, step in steps])
    parts = Parts(
        task=describe(task, to_rebuild=True),
        model=describe(model, to_rebuild=True),
        code={"task": recipe(task)["code"], "model": recipe(model)["code"]},
        steps=[describe(step, to_rebuild=True) for _, step in steps],
        seed=0,
        axis=foreign.axis,
        template=chain.apply(foreign.source),
        time_step=None,
        source=foreign.source,
        batch_size=1,
    )
    folder.save_parts(parts, "stages: {}\n")
    folder.save_chain(chain)
    folder.save_model(foreign.weights, foreign.spec, {})
