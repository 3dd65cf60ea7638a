"""A train stage on one rank: its model, its loop with checkpoints, and the files that it leaves."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from pipeline.events import TrainingStarted
from pipeline.graph.chain import Chain
from pipeline.graph.component import overrides
from pipeline.graph.job import JobContext, Outcome
from pipeline.models import pretrained
from pipeline.models.folder import ModelFolder
from pipeline.models.parts import Model
from pipeline.models.task import Spec, Step, Task
from pipeline.ranks.world import World
from pipeline.storage import urls
from pipeline.training import records, tuning
from pipeline.training.feed import Feed, FeedSettings
from pipeline.training.loop import Loop, LoopSettings
from pipeline.training.saving import Saver
from pipeline.training.settings import Checkpointing

Batch = Mapping[str, torch.Tensor]
_CALIBRATION_BATCH = 16


@dataclass(frozen=True)
class FitSettings:
    task: Task
    model: Model
    init_from: object
    init: tuning.Init | None
    freeze: tuple[str, ...] | None
    lora: tuning.LoRA | None
    seed: int
    checkpoint: Checkpointing
    feed: FeedSettings
    loop: LoopSettings


def fit(settings: FitSettings, context: JobContext, world: World) -> Outcome:
    folder = ModelFolder(context.storage, context.folder)

    def write_log(lines: Sequence[Mapping[str, float]]) -> None:
        folder.save_log(lines)
        for name, text in settings.task.log_files(lines).items():
            context.write(name, text.encode())

    feed = Feed(settings.feed, context.data["input"], context.storage, world)
    saver = Saver(settings.checkpoint, context, world, write_log)
    checkpoint = saver.furthest(feed, settings.loop.optimizing.suits_any_length)
    source = settings.init_from if isinstance(settings.init_from, str) else context.folders.get("init_from")
    chain = context.data["input"].chain
    weights, stored = pretrained.read(context.storage, source, settings.model) if source else (None, None)
    # Weights belong with the statistics that they were trained with, so a resumed run does not take those again.
    spec = Spec(**checkpoint["spec"]) if checkpoint else calibrated(settings, stored, feed, chain, world)
    module = fresh_module(settings, spec)
    leftovers = tuning.Leftovers([], [])
    if source and weights is not None:
        leftovers = tuning.load(module, weights, settings.init, urls.redact(source))
        del weights
    if str(leftovers) and world.rank == 0:
        warnings.warn(str(leftovers), stacklevel=1)
    module.to(world.device)
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):  # they get their shapes from a first batch
        feed.try_model(module, spec)

    def splits(split: Literal["training", "validation"]) -> Iterator[Batch]:
        return _batches(settings, spec, map(world.place, feed.whole(split, _CALIBRATION_BATCH)))

    if not checkpoint:
        settings.model.before_training(module, settings.task, spec, splits)
    merge_adapters = tuning.add_adapters(module, settings.lora, leftovers.not_loaded) if settings.lora else None
    tuning.freeze(module, settings.freeze or ())
    # This only refuses a pattern that matches nothing.
    tuning.matching(settings.loop.optimizing.parameter_groups or (), tuning.parameters_of(module), "parameter_groups")
    trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    loop = Loop(settings.loop, module, spec, feed, world, name=context.name, steps=feed.steps, overseer=saver)
    resumed_from = saver.resume(loop, checkpoint)
    del checkpoint  # it holds a copy of every weight
    facts: dict[str, Any] = {"run": saver.run_id}
    if resumed_from is not None:
        facts["resumed_from"] = resumed_from
    if settings.init:
        facts["init"] = asdict(leftovers)
    records.save_surroundings(folder, world, facts)
    world.emit(TrainingStarted(context.name, saver.run_id, loop.steps, resumed_from))
    with saver.stoppable(loop):
        try:
            loop.run()
        finally:
            saver.write_log(loop)
        if merge_adapters:
            merge_adapters()
        adjusted = settings.model.after_training(module, settings.task, spec, splits)
        if world.rank == 0:
            folder.save_model(module.state_dict(), spec, context.recipe)
        saver.finish(loop)
        waiting = max(world.gather(loop.data_wait))
    metrics = {**_figures_of(loop), **adjusted}
    metrics["parameters"] = sum(parameter.numel() for parameter in module.parameters())
    if settings.freeze or settings.lora:
        metrics["trained_parameters"] = trained
    metrics["data_wait"] = waiting
    if loop.state.step < loop.steps:
        facts["stopped_early"] = True
    return Outcome(metrics, facts)


def _figures_of(loop: Loop) -> dict[str, float]:
    """Those of the epoch whose weights a finished loop has left in the model."""
    state = loop.state
    if loop.best_weights is None:
        return {"steps": state.step, **state.figures}
    return {"steps": state.step, **state.best_figures, "best_step": state.best_step or 0}


def calibrated(settings: FitSettings, stored: Spec | None, feed: Feed, chain: Chain, world: World) -> Spec:
    """The spec with statistics of the training data, or with those of the weights that the run starts from."""
    task, model = settings.task, settings.model
    spec = model.describe_data(task.model_spec(feed.schema), feed.schema)
    if world.rank == 0:
        spec = described = task.convert_units(spec, feed.schema, chain)
        reading = {"batch_size": _CALIBRATION_BATCH, **task.calibration(feed.schema)}
        spec = task.calibrate(spec, _batches(settings, spec, feed.sample(**reading)))
        if overrides(model, Model, "calibrate"):
            spec = model.calibrate(spec, _batches(settings, spec, feed.sample(_CALIBRATION_BATCH)))
        if stored and stored.same_input(spec):
            model.check_start(stored, spec)
            if settings.init is None or settings.init.loads_all:  # a new head may be for other classes
                statistics = {name: value for name, value in stored.extras.items() if name not in described.extras}
                spec = replace(spec, extras={**spec.extras, **statistics})
    return world.share(spec)


def _batches(settings: FitSettings, spec: Spec, data: Iterable[Batch]) -> Iterator[Batch]:
    """As a validation would get them."""
    return (settings.task.training_batch(batch, Step(spec, settings.seed)) for batch in data)


def fresh_module(settings: FitSettings, spec: Spec) -> torch.nn.Module:
    torch.manual_seed(settings.seed)
    np.random.seed(settings.seed % 2**32)
    random.seed(settings.seed)
    return settings.model.build(spec)
