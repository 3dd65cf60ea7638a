"""The evaluator over our own loop."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pipeline.errors import ConfigError
from pipeline.events import TrainingStarted
from pipeline.graph.job import JobContext
from pipeline.hooks.evaluator import Evaluator
from pipeline.models.folder import ModelFolder
from pipeline.models.task import Spec
from pipeline.ranks import signals
from pipeline.ranks.world import World
from pipeline.training.feed import Feed, FeedSettings
from pipeline.training.loop import Loop, LoopSettings
from pipeline.training.saving import Saver
from pipeline.training.settings import settings_from
from pipeline.training.training import Training

Line = dict[str, float]


class LoopEvaluator(Evaluator):
    """Trains as `training` does, on all ranks. The task picks each optimizer's parameters, so none needs a name.

    A tool that is run again makes the same calls. `train` then takes its steps again, since tools measure with it,
    and `finetune` continues from its checkpoints.
    """

    def __init__(self, training: Training, spec: Spec, context: JobContext, world: World) -> None:
        super().__init__()
        self._training, self._spec, self._context, self._world = training, spec, context, world
        self._feed = self._feed_of(training)
        self._calls = self._tuned = 0
        self._log: list[Line] = []
        self.resumed_from: int | None = None
        """How many steps of fine-tuning came from checkpoints."""

    @property
    def can_evaluate(self) -> bool:
        return self._feed.held_out is not None

    def get_dummy_input(self) -> Any:
        """What the task passes to the model, for two samples."""
        seen: list[Any] = []
        model, was_training = self.model, self.model.training
        with model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs)):
            hooks = self.get_all_hooks()
            lengths = [len(hook.buffer) for hook in hooks]
            self._feed.try_model(model, self._spec)
            for hook, length in zip(hooks, lengths, strict=True):
                del hook.buffer[length:]
        model.train(was_training)
        if not seen:
            raise ConfigError("the task never calls the model as a whole, so it has no one input")
        return seen[0][0] if len(seen[0]) == 1 else seen[0]

    def _train(self, model: torch.nn.Module, max_steps: int | None, max_epochs: int | None) -> None:
        # A seed for each call, or a tool that makes many short ones would see the same few samples in all of them.
        training = self._training.model_copy(update={"seed": self._training.seed + self._calls})
        self._calls += 1
        settings, feed = settings_from(training, LoopSettings), self._feed_of(training)
        patch = self._patched if self._patches else None
        model.to(self._world.device)
        make_loop = partial(Loop, settings, model, self._spec, feed, self._world, name=self._context.name)
        limits = [limit for limit in (max_steps, max_epochs and max_epochs * len(feed.batches)) if limit]
        if not limits:
            if not (training.epochs or training.steps):
                message = "the length of the fine-tuning is not given, and a loaded model has none of its own"
                raise ConfigError(message, hint="add `epochs: 1` or `steps: 1000`")
            saver = self._saver_of(model)
            self._finetune(make_loop(steps=feed.steps, patch_loss=patch, overseer=saver), saver)
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the scheduler counts")  # a tool means to run only part of the schedule
            loop = make_loop(steps=min(limits), patch_loss=patch)
        self._run(loop)

    def _saver_of(self, model: torch.nn.Module) -> Saver:
        """For one call of `finetune`, whose lines of the log follow those of earlier calls."""
        earlier = self._log
        before = {"step": self._tuned, "epoch": max((line.get("epoch", 0) for line in earlier), default=0)}

        def write_log(lines: Sequence[Mapping[str, float]]) -> None:
            self._log = [*earlier, *({k: v + before.get(k, 0) for k, v in line.items()} for line in lines)]
            ModelFolder(self._context.storage, self._context.folder).save_log(self._log)

        def may_save() -> bool:
            """Not once hooks have filled their buffers, which no checkpoint could fill again."""
            return not any(self._world.gather(any(hook.buffer for hook in self._hooks)))

        return Saver(self._training.checkpoint, self._context_of(model), self._world, write_log, may_save)

    def _finetune(self, loop: Loop, saver: Saver) -> None:
        resumed_from = saver.resume(loop, saver.furthest(loop.feed, loop.settings.optimizing.suits_any_length))
        if resumed_from is not None:
            self.resumed_from = self._tuned + resumed_from
        self._world.emit(TrainingStarted(self._context.name, saver.run_id, loop.steps, resumed_from))
        try:
            with saver.stoppable(loop):
                self._run(loop)
                saver.finish(loop)
        except signals.Stopped as error:
            if any(hook.buffer for hook in self._hooks):
                error.message = "stopped by a signal, without a checkpoint: hooks have filled their buffers"
                error.hint = "the same command starts this fine-tuning again"
            raise
        self._tuned += loop.steps

    def _run(self, loop: Loop) -> None:
        # As in the other flavours, a call takes steps and nothing else: a validation would fire forward hooks.
        if not any(scheduled.follows_figure for scheduled in loop.optimizers.values()):
            loop.feed = loop.feed.without_validation()
        with self._around(loop.first_optimizer.optimizer):
            loop.run()

    def _evaluate(self, model: torch.nn.Module) -> Any:
        if not self.can_evaluate:
            raise ConfigError("there is no validation split to evaluate on", hint="add a split named `val`")
        settings = settings_from(self._training.model_copy(update={"scheduler": None}), LoopSettings)
        model.to(self._world.device)
        loop = Loop(settings, model, self._spec, self._feed, self._world, name=self._context.name, steps=1)
        found = loop.validate()
        return {"default": found.get(self._training.monitor.removeprefix("val/"), next(iter(found.values()))), **found}

    def _feed_of(self, training: Training) -> Feed:
        stored, storage = self._context.data["data"], self._context.storage
        return Feed(settings_from(training, FeedSettings), stored, storage, self._world)

    def _context_of(self, model: torch.nn.Module) -> JobContext:
        """Checkpoints are filed under the call and its first weights, so none is taken up after other decisions."""
        hasher = hashlib.sha256(str(self._calls).encode())
        if self._world.rank == 0:
            for tensor in model.state_dict().values():
                hasher.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        series = self._world.share(hasher.hexdigest()[:12])
        return replace(self._context, checkpoints=f"{self._context.checkpoints}/{series}")
