"""A model's folder as a stage: its task, its network and the transforms before it, rebuilt without their catalog."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import xarray as xr
from pydantic import PrivateAttr

from pipeline import secrets
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.schema import Index, Schema
from pipeline.conventions import times
from pipeline.conventions.axes import SPLIT
from pipeline.errors import ConfigError, PipelineError
from pipeline.events import Listener
from pipeline.graph.chain import Chain, replay
from pipeline.graph.component import Role, Url
from pipeline.graph.conformity import Conforming
from pipeline.graph.data import Context, DataStage
from pipeline.graph.description import with_classes
from pipeline.graph.job import Job, JobContext, Outcome
from pipeline.graph.recipe import recipe
from pipeline.graph.saved import Placeholder, SavedFit
from pipeline.graph.stage import Stage, name_of
from pipeline.graph.transform import Transform
from pipeline.models.belongings import Belongings
from pipeline.models.folder import ModelFolder, Parts
from pipeline.models.formats import ModelFormat
from pipeline.models.parts import Model, Optimizer
from pipeline.models.task import Task
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.training.training import Trained, Training


@dataclass(frozen=True, eq=False)
class Rebuilt:
    folder: ModelFolder
    parts: Parts
    task: Task
    model: Model
    chain: Chain


class _PastTraining(Training):
    """The run that made a model, as far as its folder tells of it.

    The folder tells neither its length nor its optimizer. A fine-tuning must give the first, and may give the second.
    """

    def _check_length(self) -> None:
        pass


class SavedFolder(Job):
    """Brings a folder into the cache as it is."""

    url: Url

    def run(self, context: JobContext, emit: Listener) -> Outcome:
        source = self._folder(context.storage).url
        for entry in context.storage.walk(source):
            context.write(entry.url[len(source) + 1 :], context.storage.read(entry.url))
        return Outcome()

    def _folder(self, storage: Storage) -> ModelFolder:
        return ModelFormat.opened(storage, self.url) or ModelFolder(storage, self.url)


class SavedModel(SavedFolder, Trained):
    """The folder is first read when a run is planned, so a catalog may name a model that it has yet to publish."""

    url: Url
    """A folder that `pipeline publish` wrote, the `url` of a train stage, or a `.dp` file of deepmd-kit."""
    trust_code: Annotated[bool, Role.OPERATIONAL] = False
    """Run the Python files that came in the folder. A model that is not built in needs them on another machine."""
    data: DataStage | None = None
    """Data like the model's source, for the stages that use the model and name none."""

    _storage: Storage | None = PrivateAttr(default=None)
    _classes: Mapping[str, Any] = PrivateAttr(default_factory=dict)
    _rebuilt: Rebuilt | None = PrivateAttr(default=None)
    _training: Training | None = PrivateAttr(default=None)

    def inputs(self) -> Mapping[str, Stage]:
        return {}

    def identify_sources(self, storage: Storage) -> Any:
        """The code may come from outside the folder. The version of every file in it is in the key already."""
        self._storage = self._storage or storage
        return [recipe(part)["code"] for part in (self.rebuilt.task, self.rebuilt.model)]

    @property
    def reads_when_planned(self) -> bool:
        return True

    @property
    def has_data(self) -> bool:
        return self.data is not None

    @property
    def training(self) -> Training:
        if self._training is None:
            saved = self.rebuilt
            self._training = _PastTraining(
                input=self._steps() if self.data is None else self.prepare_data(self.data),
                task=saved.task,
                model=saved.model,
                optimizer=Optimizer.named("adamw", {}),
                batch_size=saved.parts.batch_size,
                seed=saved.parts.seed,
            )
        return self._training

    def prepare_data(self, data: DataStage) -> DataStage:
        saved = self.rebuilt
        if saved.chain.start:
            message = f"the model's folder has only the stages after '{saved.chain.start}'"
            warnings.warn(f"{message}, so its data must be like that stage's, scaled alike", stacklevel=1)
        any_resolution, free_axes = saved.model.takes_any_resolution, tuple(saved.task.free_axes())
        prepared = replay(self._steps(), data, any_resolution, free_axes)
        if _source(saved) is not None:
            return prepared
        like = Placeholder.like(saved.parts.template, saved.parts.axis, _labels(saved))
        return Conforming(
            input=prepared, source=prepared, like=like, any_resolution=any_resolution, free_axes=free_axes
        )

    @property
    def rebuilt(self) -> Rebuilt:
        if self._rebuilt is None:
            try:
                self._rebuilt = self._rebuild()
            except PipelineError as error:
                if self._origin:  # it may be asked for by a stage further on, which is not at fault
                    error.stage, error.at = name_of(self), self._origin.locate(error.field)
                raise
        return self._rebuilt

    def _rebuild(self) -> Rebuilt:
        storage = self._storage or Storage(self._origin.settings.storage if self._origin else None)
        folder = self._folder(storage)
        if not folder.holds_model():
            hint = "give a folder that `pipeline publish` wrote, or the `url` that a run reported for a train stage"
            raise ConfigError(f"{urls.redact(folder.url)} holds no trained model", hint=hint, field="url")
        folder.spec()  # it refuses a later format, before anything is made of the other files
        parts = folder.parts()
        belongings = Belongings(storage, self.url, parts.belongings, self.trust_code, self._classes)
        task = Task.model_validate(_fields(parts.task, belongings))
        model = Model.model_validate(_fields(parts.model, belongings))
        chain = self._chain(folder, parts, belongings)
        recipes = [(recipe(task), parts.code["task"]), (recipe(model), parts.code["model"])]
        recipes += [(recipe(step), own["code"]) for (_, step), own in zip(chain.steps, chain.records, strict=True)]
        for name in [now["use"] for now, then in recipes if now["code"] != then]:
            warnings.warn(f"the code of {name} has changed since the model was trained", stacklevel=1)
        return Rebuilt(folder, parts, task, model, chain)

    def _chain(self, folder: ModelFolder, parts: Parts, belongings: Belongings) -> Chain:
        """The transforms before the model, with their fitted state and the copies of the folders that they read."""
        records, start = folder.chain()
        steps, folders = [], {}
        for described, record in zip(parts.steps, records, strict=True):
            places, state = record.get("inputs", {}), record["state"]
            copies = {field: f"{folder.url}/{path}" for field, path in places.items() if path}
            # What a step needs of other data, such as the grid to interpolate to, it keeps as its state.
            remembered = Placeholder.like(state if isinstance(state, xr.Dataset) else xr.Dataset(), parts.axis, {})
            inputs: dict[str, Stage] = dict.fromkeys(["input", *places], remembered)
            inputs |= {field: self._inner(ModelFolder(folder.storage, url)) for field, url in copies.items()}
            step = Transform.model_validate({**_fields(described, belongings), **inputs})
            context = Context(folder.storage, {"input": Index(parts.axis, 0)}, {}, copies, state=state)
            steps.append((record["name"], step.bound(context)))
            folders[record["name"]] = copies
        return Chain(steps, records, start, folders)

    def _inner(self, folder: ModelFolder) -> Job:
        if not folder.holds_model():
            return SavedFolder(url=folder.url)
        inner = SavedModel(url=folder.url, trust_code=self.trust_code)
        inner._storage, inner._classes = folder.storage, self._classes
        return inner

    def _steps(self) -> DataStage:
        """The chain as stages, after a placeholder for its source."""
        saved, axis = self.rebuilt, self.rebuilt.parts.axis
        source = _source(saved)
        stage: DataStage = Placeholder.like(xr.Dataset() if source is None else source, axis, _labels(saved))
        for _, step in saved.chain.steps:
            split = {SPLIT: xr.Variable(axis, [step.split])} if step.split else {}
            fit = SavedFit.like(xr.Dataset(), axis, split, state=step.state) if step.has_fit else None
            stage = step.model_copy(update={"input": stage, "fit_on": fit, "cache": None})
        return stage


def _source(saved: Rebuilt) -> xr.Dataset | None:
    """The first step's input, with no rows. An early folder does not have it, but its steps may lead back there."""
    if saved.parts.source is not None:
        return saved.parts.source
    whole = all(step.invertible for _, step in saved.chain.steps)
    return saved.chain.invert(saved.parts.template) if whole else None


def _labels(saved: Rebuilt) -> dict[str, xr.Variable]:
    """For as many rows as one sample spans, and at least two, which show the step of time."""
    parts = saved.parts
    first = np.zeros(1) if parts.first_label is None else parts.first_label[parts.axis].values
    attrs = {} if parts.first_label is None else parts.first_label[parts.axis].attrs
    schema = Schema(Index(parts.axis, 1, {parts.axis: xr.Variable(parts.axis, first, attrs)}), parts.template)
    if schema.time_axis != parts.axis or not parts.time_step:
        return {"row_number": xr.Variable(parts.axis, np.arange(2))}
    span = Sampling.of(saved.task.inference_sampling(schema)).span
    labels = np.concatenate([first, times.continued(first, 0, parts.time_step, span)])
    return {parts.axis: xr.Variable(parts.axis, labels, attrs)}


def _fields(described: Any, belongings: Belongings) -> Any:
    """A saved component, ready to be validated. Secrets were not saved, and come from the environment again."""
    restored = secrets.restore(described)
    text = repr(restored)
    if repr(secrets.MASK) in text:
        warnings.warn(
            f"a field named like a secret, such as `token`, was not saved and is now '{secrets.MASK}': "
            "if the model depends on it, rename the field and train again",
            stacklevel=1,
        )
    for name in secrets.REFERENCE.findall(text):
        unset = f"a field held the value of {name}, which looks like a secret and was not saved"
        warnings.warn(f"{unset}: if the model depends on it, set that environment variable again", stacklevel=1)
    return with_classes(belongings.unpack(restored), belongings.classes)
