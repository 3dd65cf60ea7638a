"""The transforms before a model, as its folder keeps them: with their state, and with the models that they use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.arrays import serial
from pipeline.arrays.schema import Index
from pipeline.graph.chain import Chain
from pipeline.graph.data import Context, DataStage
from pipeline.graph.job import Job, JobContext
from pipeline.graph.stage import Stage
from pipeline.graph.transform import Transform
from pipeline.storage.access import Storage
from pipeline.training import folder
from pipeline.training.description import with_classes
from pipeline.training.parts import Model, Optimizer
from pipeline.training.task import Task


def save_chain(context: JobContext, chain: Chain) -> None:
    """Write the steps' records, and copy the folders that they read, so that the model needs no other."""
    records = []
    for number, ((name, step), record) in enumerate(zip(chain.steps, chain.records, strict=True)):
        others = [field for field, value in step if isinstance(value, Stage) and field not in ("input", "fit_on")]
        places: dict[str, str | None] = dict.fromkeys(others)
        for field, source in chain.folders.get(name, {}).items():
            places[field] = place = f"steps/{number}/{field}"
            for entry in context.storage.walk(source):
                context.storage.copy(entry.url, f"{context.folder}/{place}{entry.url[len(source) :]}")
        records.append({**record, "inputs": places} if places else record)
    context.write(folder.CHAIN, serial.dumps({"steps": records, "start": chain.start}))


def load_chain(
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
    from pipeline.training.training import Training

    if (text := storage.read_if_present(f"{url}/{folder.PARTS}")) is None:
        return Job()
    parts = serial.loads(text)
    task, model = (with_classes(parts[key], classes) for key in ("task", "model"))
    task, model = Task.model_validate(task), Model.model_validate(model)
    return Training(input=DataStage(), task=task, model=model, optimizer=Optimizer(), steps=1, seed=parts["seed"])
