"""A train stage on one rank: its model, its loop with checkpoints, and the files that it leaves."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline.events import TrainingStarted
from pipeline.graph.job import JobContext, Outcome
from pipeline.models import folder, weights
from pipeline.models.parts import Model
from pipeline.models.task import Spec, Step
from pipeline.ranks.world import World
from pipeline.training import records
from pipeline.training.durable import DurableLoop
from pipeline.training.feed import Feed

if TYPE_CHECKING:
    from pipeline.training.training import Training

_CALIBRATION_BATCH = 16


def fit(training: Training, context: JobContext, world: World) -> Outcome:
    feed = Feed(training, context.data["input"], context.storage, world)
    module, spec = _initial_model(training, context, feed, world)
    loop = DurableLoop(training, module, spec, feed, world, context)
    resumed_from = loop.resume()
    facts = {"run": loop.run_id, **({} if resumed_from is None else {"resumed_from": resumed_from})}
    records.save_surroundings(context, world, facts)
    world.emit(TrainingStarted(context.name, loop.run_id, loop.steps, resumed_from))
    with loop.stoppable():
        try:
            loop.run()
        finally:
            loop.write_log()
        if world.rank == 0:
            folder.save_model(context, module.state_dict(), spec)
        waiting = max(world.gather(loop.data_wait))
    state, best = loop.state, loop.best_weights is not None
    metrics = {
        "steps": state.step,
        **(state.best_figures if best else state.figures),
        **({"best_step": state.best_step or 0} if best else {}),
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "data_wait": waiting,
    }
    return Outcome(metrics, {**facts, **({"stopped_early": True} if state.step < loop.steps else {})})


def _initial_model(training: Training, context: JobContext, feed: Feed, world: World) -> tuple[torch.nn.Module, Spec]:
    source = training.init_from if isinstance(training.init_from, str) else context.folders.get("init_from")
    spec = training.task.spec(context.data["input"].schema)
    if world.rank == 0:
        stored, described = weights.read_spec(context.storage, source) if source else None, spec.extras
        reading = {"batch_size": _CALIBRATION_BATCH, **training.task.calibration(context.data["input"].schema)}
        spec = training.task.calibrate(spec, iter(feed.sample(**reading)))
        if type(training.model).calibrate is not Model.calibrate:
            spec = training.model.calibrate(spec, iter(feed.sample(_CALIBRATION_BATCH)))
        if stored and stored.same_input(spec):  # weights belong with the statistics that they were trained with
            training.model.check_start(stored, spec)
            statistics = {name: value for name, value in stored.extras.items() if name not in described}
            spec = replace(spec, extras={**spec.extras, **statistics})
    spec = world.share(spec)
    torch.manual_seed(training.seed)
    np.random.seed(training.seed % 2**32)
    random.seed(training.seed)
    module = training.model.build(spec)
    if source:
        weights.load_weights(module, context.storage, source, "init_from")
    module.to(world.device)
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):  # they get their shapes from a first batch
        training.task.training_step(module.eval(), feed.filler, Step(spec, training.seed))
    return module, spec
