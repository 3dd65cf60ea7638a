"""`Refinement`: a stage that changes a trained model through the evaluator, as pruning does."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from pipeline.arrays.schema import Index, Rows
from pipeline.errors import ConfigError
from pipeline.events import Listener
from pipeline.graph.job import JobContext, Outcome
from pipeline.graph.stage import Stage
from pipeline.training import folder, records
from pipeline.training.hooks import Evaluator
from pipeline.training.launch import launch
from pipeline.training.training import Trained, Training

if TYPE_CHECKING:
    import torch

    from pipeline.training.world import World


class Refinement(Trained):
    """Define `refine`. The result is a model like any other, for `evaluate`, `export` or `init_from`."""

    input: Trained
    """Its data, task, optimizer and length are the evaluator's, and its `resources` the default ones."""

    @property
    def training(self) -> Training:
        return self.input.training

    def refine(self, model: torch.nn.Module, evaluator: Evaluator, world: World) -> Mapping[str, float] | None:
        """Change `model`, to which the evaluator is bound, and return figures to report. Runs on every rank."""
        raise NotImplementedError(f"{type(self).__name__} must define refine")

    def inputs(self) -> Mapping[str, Stage]:
        return {**super().inputs(), "data": self.training.input}

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        return {**super().rows_used(indexes), "data": self.training.rows_used({"input": indexes["data"]})["input"]}

    def run(self, context: JobContext, emit: Listener) -> Outcome:
        records.save_description(self, context, context.data["data"])
        return launch(partial(_refine, self, context), self.resources or self.training.resources, emit)


def _refine(stage: Refinement, context: JobContext, world: World) -> Outcome:
    import torch

    from pipeline.training.feed import Feed
    from pipeline.training.loop_evaluator import LoopEvaluator

    training = stage.training
    torch.manual_seed(training.seed)
    module, spec = folder.restore_model(training.model, context.storage, context.folders["input"])
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    feed = Feed(training, context.data["data"], context.storage, world)
    evaluator = LoopEvaluator(training, spec, feed, world, context.name)
    evaluator.bind_model(module.to(world.device))
    records.save_surroundings(context, world, {"run": context.attempt})
    metrics = stage.refine(module, evaluator, world) or {}
    weights = evaluator.model.state_dict()
    if changed := sorted({name for name, _ in shapes.items() ^ {(n, t.shape) for n, t in weights.items()}}):
        raise ConfigError(
            f"the refined model could not be loaded again, because '{changed[0]}' is new, gone or reshaped",
            hint="leave the parameters' names and shapes as they were: fold masks into the weights",
        )
    if world.rank == 0:
        folder.save_model(context, weights, spec)
    return Outcome({name: float(value) for name, value in metrics.items()})
