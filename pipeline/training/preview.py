"""The first batch of a train stage, as the loader gives it and as the model is called with it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline import pictures
from pipeline.arrays.schema import Index, Rows, Schema
from pipeline.events import Listener
from pipeline.graph.job import Job, JobContext, Outcome
from pipeline.graph.recipe import recipe
from pipeline.graph.stage import Resources, Stage
from pipeline.models.task import Step
from pipeline.ranks.launch import launch
from pipeline.storage.access import Storage
from pipeline.training.settings import settings_from
from pipeline.training.training import Training
from pipeline.units import format_number

if TYPE_CHECKING:
    from pipeline.ranks.world import World

_SAMPLES, _PANELS, _SHORTEST_SIDE, _MOST_POINTS = 2, 6, 3, 2000


class FirstBatch(Job):
    """Nothing is trained."""

    reads_in_place = True

    of: Training

    def inputs(self) -> Mapping[str, Stage]:
        return {"input": self.of.input}

    def identify_sources(self, storage: Storage) -> Any:
        return recipe(self.of)

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        return self.of.rows_used(indexes)

    def check(self, schemas: Mapping[str, Schema]) -> None:
        self.of.check(schemas)

    def run(self, context: JobContext, emit: Listener) -> Outcome:
        return launch(partial(_preview, self.of, context), Resources(device="cpu"), emit)


class _Called(BaseException):
    """Ends a task's step at its first call of the model. A task might catch an `Exception`."""


def _preview(training: Training, context: JobContext, world: World) -> Outcome:
    import torch

    from pipeline.training import fit
    from pipeline.training.feed import Feed

    settings, stored = settings_from(training, fit.FitSettings), context.data["input"]
    feed = Feed(settings.feed, stored, context.storage, world)
    spec = fit.calibrated(settings, None, feed, stored.chain, world)
    module, step = fit.fresh_module(settings, spec), Step(spec, training.seed, training=True)
    batch = training.task.training_batch(next(iter(feed.batches)), step)
    tensors = {f"batch: {name}": tensor.clone() for name, tensor in batch.items()}

    def record(_: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        for name, value in [*enumerate(positional, start=1), *named.items()]:
            parts = value.items() if isinstance(value, Mapping) else [("", value)]
            for key, part in parts:
                if isinstance(part, torch.Tensor):
                    tensors[f"model: argument {name} {key}".strip()] = part.detach()
        raise _Called

    for part in (module, *module.children()):  # a task may call only parts of its model
        part.register_forward_pre_hook(record, with_kwargs=True)
    with contextlib.suppress(_Called):
        training.task.training_step(
            module, batch, replace(step, optimizer=next(iter(training.task.parameters(module))))
        )
    arrays = {name: tensor.double().numpy() for name, tensor in tensors.items() if not tensor.is_complex()}
    types = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
    rows = [[name, str(values.shape), types[name], *_figures(values)] for name, values in arrays.items()]
    columns = ["tensor", "shape", "type", "mean", "std", "min", "max", "missing"]
    drawn = [picture for name, values in arrays.items() for picture in _pictures(name, values)]
    pictures.save(context, [pictures.Table(title="Tensors", columns=columns, rows=list(map(list, rows))), *drawn])
    return Outcome(details={"tables": [{"title": "What the model is given", "columns": columns, "rows": rows}]})


def _figures(values: NDArray[np.float64]) -> list[str]:
    known = values[np.isfinite(values)]
    figures = [known.mean(), known.std(), known.min(), known.max()] if known.size else [None] * 4
    return [*map(format_number, figures), f"{1 - known.size / max(values.size, 1):.1%}"]


def _pictures(name: str, values: NDArray[np.float64]) -> Iterator[pictures.Picture]:
    """Of the first samples. Two axes before the last two are laid out as a mosaic, as tokens lie."""
    section, _, title = name.partition(": ")
    section, values = f"The {section}", values[:_SAMPLES] if values.ndim else values
    if values.ndim < 2 or values[0].size < _SHORTEST_SIDE:
        return
    samples = [f"sample {number}" for number in range(len(values))]
    if values.ndim < 3 or min(values.shape[-2:]) < _SHORTEST_SIDE:
        flat = values.reshape(len(values), -1)[:, :_MOST_POINTS]
        lines = [pictures.Line(name=own, x=np.arange(len(y)), y=y) for own, y in zip(samples, flat, strict=True)]
        yield pictures.Lines(title=title, section=section, lines=lines, x="place in the sample")
        return
    if values.ndim > 4:
        *leading, down, across, height, width = values.shape
        values = values.swapaxes(-3, -2).reshape(*leading, down * height, across * width)
    planes = values.reshape(len(values), -1, *values.shape[-2:])[:, :_PANELS]
    rows = [[pictures.Panel(title=str(i), values=own, label="value") for i, own in enumerate(row)] for row in planes]
    yield pictures.Panels(title=title, section=section, rows=rows, row_titles=samples)
