"""`Refinement`: a stage that changes a trained model through the evaluator, as pruning does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import PositiveInt, model_validator

from pipeline import pictures
from pipeline.arrays.schema import Index, Rows, Schema
from pipeline.errors import ConfigError
from pipeline.events import Listener
from pipeline.graph.component import Role
from pipeline.graph.job import JobContext, Outcome
from pipeline.graph.stage import Resources, Stage
from pipeline.hooks.evaluator import Evaluator
from pipeline.models.folder import ModelFolder
from pipeline.models.parts import Optimizer, Scheduler
from pipeline.ranks.launch import launch
from pipeline.training import records, tuning
from pipeline.training.settings import Checkpointing
from pipeline.training.training import Trained, Training

if TYPE_CHECKING:
    import torch

    from pipeline.ranks.world import World


class Refinement(Trained):
    """Define `refine`. The result is a model like any other, for `evaluate`, `export` or `init_from`."""

    reads_in_place = True

    input: Trained
    """Its data, task, optimizer and length are the evaluator's, and its `resources` the default ones."""
    epochs: PositiveInt | None = None
    """The length of a `finetune`, instead of the train stage's. A loaded model has none of its own."""
    steps: PositiveInt | None = None
    """Or that length in steps."""
    optimizer: Optimizer | None = None
    """Instead of the train stage's; for a loaded model, instead of `adamw`."""
    scheduler: Scheduler | None = None
    """Instead of the train stage's; `constant` for none."""
    checkpoint: Annotated[Checkpointing | None, Role.OPERATIONAL] = None
    """When a `finetune` saves its state; by default as the train stage does."""

    @model_validator(mode="after")
    def _check_tuning(self) -> Self:
        if self.epochs and self.steps:
            raise ConfigError("both `epochs` and `steps` are given", hint="keep one of them", field="steps")
        if not self.reads_when_planned:
            self._check_ranks()
        return self

    def check(self, schemas: Mapping[str, Schema]) -> None:
        self._check_ranks()

    def _check_ranks(self) -> None:
        self.training.check_ranks(self.resources.ranks if self.resources else 1)

    @property
    def training(self) -> Training:
        return self.input.training

    @property
    def used_resources(self) -> Resources | None:
        return self.resources or self.training.resources

    def refine(self, model: torch.nn.Module, evaluator: Evaluator, world: World) -> Mapping[str, float] | None:
        """Change `model`, to which the evaluator is bound, and return figures to report. Runs on every rank."""
        raise NotImplementedError(f"{type(self).__name__} must define refine")

    def illustrate(self, model: torch.nn.Module, figures: Mapping[str, float]) -> Iterable[pictures.Picture]:
        """Pictures for `pipeline report`, given the refined model and what `refine` returned."""
        return ()

    def inputs(self) -> Mapping[str, Stage]:
        if not self.has_data:
            raise ConfigError("the model has no data to be refined on", hint="give its load_model stage `data`")
        return {**super().inputs(), "data": self.training.input}

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        return {**super().rows_used(indexes), "data": self.training.rows_used({"input": indexes["data"]})["input"]}

    def before_run(self, context: JobContext) -> None:
        own, data = self.training, context.data["data"]
        split = own.splits(data.schema.index)[0]
        records.save_description(self, own.task, own.model, own.seed, own.held_out_batch, context, data, split)

    def run(self, context: JobContext, emit: Listener) -> Outcome:
        return launch(partial(_refine, self, context), self.used_resources, emit)


def _tuning(stage: Refinement) -> Training:
    """The train stage with the refinement's own settings. A call of the evaluator takes every step that it is told."""
    changes: dict[str, Any] = {"early_stopping": None, "weights": "last"}
    changes |= {name: own for name in ("optimizer", "scheduler", "checkpoint") if (own := getattr(stage, name))}
    if stage.epochs or stage.steps:
        changes |= {"epochs": stage.epochs, "steps": stage.steps}
    return stage.training.model_copy(update=changes)


def _refine(stage: Refinement, context: JobContext, world: World) -> Outcome:
    import torch

    from pipeline.hooks.loop_evaluator import LoopEvaluator

    training = _tuning(stage)
    torch.manual_seed(training.seed)
    module, spec = ModelFolder(context.storage, context.folders["input"]).restore(training.model)
    # LoRA's adapters have been merged, so a pattern that named only those matches nothing now.
    parameters = tuning.parameters_of(module)
    frozen = [pattern for pattern in training.freeze or () if any(tuning.matches(n, pattern) for n in parameters)]
    tuning.freeze(module, frozen)
    folder = ModelFolder(context.storage, context.folder)
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    evaluator = LoopEvaluator(training, spec, context, world)
    evaluator.bind_model(module.to(world.device))
    records.save_surroundings(folder, world, {"run": context.attempt})
    figures = stage.refine(module, evaluator, world) or {}
    metrics = {name: value if type(value) is int else float(value) for name, value in figures.items()}
    weights = evaluator.model.state_dict()
    new_shapes = {name: tensor.shape for name, tensor in weights.items()}
    if changed := [name for name, _ in shapes.items() ^ new_shapes.items()]:
        raise ConfigError(
            f"the refined model could not be loaded again, because '{min(changed)}' is new, gone or reshaped",
            hint="leave the parameters' names and shapes as they were: fold masks into the weights",
        )
    if world.rank == 0:
        folder.save_model(weights, spec, context.recipe)
        if drawn := list(stage.illustrate(evaluator.model, metrics)):
            pictures.save(context, drawn)
    return Outcome(metrics, {} if evaluator.resumed_from is None else {"resumed_from": evaluator.resumed_from})
