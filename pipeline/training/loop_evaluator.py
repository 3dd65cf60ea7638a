"""The evaluator over our own loop."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from pipeline.errors import ConfigError
from pipeline.training.feed import Feed
from pipeline.training.hooks import Evaluator
from pipeline.training.loop import Loop
from pipeline.training.task import Spec, Step
from pipeline.training.training import Training
from pipeline.training.world import World


class LoopEvaluator(Evaluator):
    """Trains as `training` does, on all ranks. The task picks each optimizer's parameters, so none needs a name."""

    def __init__(self, training: Training, spec: Spec, feed: Feed, world: World, name: str) -> None:
        super().__init__()
        self._training, self._spec, self._feed, self._world, self._name = training, spec, feed, world, name

    def get_dummy_input(self) -> Any:
        """What the task passes to the model, for two samples."""
        seen: list[Any] = []
        model, was_training = self.model, self.model.training
        with model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs)):
            hooks = self.get_all_hooks()
            lengths = [len(hook.buffer) for hook in hooks]
            self._training.task.training_step(model.eval(), self._feed.filler, Step(self._spec, self._training.seed))
            for hook, length in zip(hooks, lengths, strict=True):
                del hook.buffer[length:]
        model.train(was_training)
        if not seen:
            raise ConfigError("the task never calls the model as a whole, so it has no one input")
        return seen[0][0] if len(seen[0]) == 1 else seen[0]

    def _train(self, model: torch.nn.Module, max_steps: int | None, max_epochs: int | None) -> None:
        limits = [limit for limit in (max_steps, max_epochs and max_epochs * len(self._feed.batches)) if limit]
        # As in the other flavours, a call takes steps and nothing else: a validation would fire forward hooks.
        training = self._training.model_copy(update={"early_stopping": None, "weights": "last"})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the scheduler counts")  # a tool means to run only part of the schedule
            loop = self._loop(training, model, self._feed.without_validation(), min(limits, default=self._feed.steps))
        if any(scheduled.follows_figure for scheduled in loop.optimizers.values()):
            loop.feed = self._feed
        with self._around(next(iter(loop.optimizers.values())).optimizer):
            loop.run()

    def _evaluate(self, model: torch.nn.Module) -> Any:
        if self._feed.held_out is None:
            raise ConfigError("there is no validation split to evaluate on", hint="add a split named `val`")
        loop = self._loop(self._training.model_copy(update={"scheduler": None}), model, self._feed, self._feed.steps)
        found = loop.validate()
        return {"default": found.get(self._training.monitor.removeprefix("val/"), next(iter(found.values()))), **found}

    def _loop(self, training: Training, model: torch.nn.Module, feed: Feed, steps: int) -> Loop:
        patch = self._patched if self._patches else None
        model.to(self._world.device)
        return Loop(training, model, self._spec, feed, self._world, name=self._name, steps=steps, patch_loss=patch)
