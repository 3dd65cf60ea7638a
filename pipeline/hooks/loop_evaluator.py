"""The evaluator over our own loop."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from pipeline.errors import ConfigError
from pipeline.events import TrainingStarted
from pipeline.graph.job import JobContext
from pipeline.hooks.evaluator import Evaluator
from pipeline.models import folder
from pipeline.models.task import Spec, Step
from pipeline.ranks import signals
from pipeline.ranks.world import World
from pipeline.training.durable import DurableLoop
from pipeline.training.feed import Feed
from pipeline.training.loop import Loop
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
            self._training.task.training_step(model.eval(), self._feed.filler, Step(self._spec, self._training.seed))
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
        feed, patch = self._feed_of(training), self._patched if self._patches else None
        model.to(self._world.device)
        limits = [limit for limit in (max_steps, max_epochs and max_epochs * len(feed.batches)) if limit]
        if not limits:
            self._finetune(_Tuning(training, model, self._spec, feed, self._world, self._context_of(model), patch))
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the scheduler counts")  # a tool means to run only part of the schedule
            name, steps = self._context.name, min(limits)
            loop = Loop(training, model, self._spec, feed, self._world, name=name, steps=steps, patch_loss=patch)
        self._run(loop)

    def _finetune(self, loop: _Tuning) -> None:
        world, start, earlier = self._world, self._tuned, self._log
        epochs = max((line.get("epoch", 0) for line in earlier), default=0)

        def write(lines: list[Line]) -> None:
            before = {"step": start, "epoch": epochs}
            self._log = [*earlier, *({k: v + before.get(k, 0) for k, v in line.items()} for line in lines)]
            folder.save_log(self._context, self._log)

        loop.write, loop.is_watched = write, lambda: any(world.gather(any(hook.buffer for hook in self._hooks)))
        if (resumed_from := loop.resume()) is not None:
            self.resumed_from = start + resumed_from
        world.emit(TrainingStarted(self._context.name, loop.run_id, loop.steps, resumed_from))
        try:
            with loop.stoppable():
                self._run(loop)
                loop.write_log()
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
        with self._around(next(iter(loop.optimizers.values())).optimizer):
            loop.run()

    def _evaluate(self, model: torch.nn.Module) -> Any:
        if not self.can_evaluate:
            raise ConfigError("there is no validation split to evaluate on", hint="add a split named `val`")
        training, world = self._training.model_copy(update={"scheduler": None}), self._world
        loop = Loop(training, model.to(world.device), self._spec, self._feed, world, name=self._context.name, steps=1)
        found = loop.validate()
        return {"default": found.get(self._training.monitor.removeprefix("val/"), next(iter(found.values()))), **found}

    def _feed_of(self, training: Training) -> Feed:
        return Feed(training, self._context.data["data"], self._context.storage, self._world)

    def _context_of(self, model: torch.nn.Module) -> JobContext:
        """Checkpoints are filed under the call and its first weights, so none is taken up after other decisions."""
        hasher = hashlib.sha256(str(self._calls).encode())
        for tensor in model.state_dict().values() if self._world.rank == 0 else ():
            hasher.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        series = self._world.share(hasher.hexdigest()[:12])
        return replace(self._context, checkpoints=f"{self._context.checkpoints}/{series}")


class _Tuning(DurableLoop):
    """One call of `finetune`."""

    write: Callable[[list[Line]], None]
    """Saves its lines after those of earlier calls. Only rank 0 calls it."""
    is_watched: Callable[[], bool]
    """Whether hooks have filled their buffers, which no checkpoint could fill again. All ranks ask together."""

    def _write_files(self) -> None:
        self.write(self.state.log)

    def _save(self) -> None:
        if self.is_watched():
            self._saved = (self.state.step, self.state.closed)  # so that it is passed over
        super()._save()
