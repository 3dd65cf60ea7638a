"""One optimizer step on a global batch: the same gradient however ranks and parts share it."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import operator
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from pipeline import devices
from pipeline.errors import ConfigError, DataError, PipelineError
from pipeline.loader.dataset import Batch
from pipeline.models.task import Step
from pipeline.ranks.world import World
from pipeline.training.figures import Figures, mean
from pipeline.training.objective import Scalar, floats, scalar
from pipeline.training.optimization import Scheduled
from pipeline.training.recomputing import recomputed
from pipeline.training.replicas import Replicas

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_NAMED_SAMPLES = 32


@dataclass(frozen=True)
class StepSettings:
    accumulate: int
    clip_norm: float | None
    precision: str
    deterministic: bool
    compile: bool | str
    activation_checkpointing: bool | tuple[str, ...]


class Stepper:
    def __init__(
        self, settings: StepSettings, replicas: Replicas, optimizers: Mapping[str, Scheduled], batch_size: int
    ) -> None:
        self._settings, self._replicas, self._optimizers = settings, replicas, optimizers
        self._module, self._world = replicas.objective.model, replicas.world
        self._parts = min(settings.accumulate, -(-batch_size // self._world.size))
        self.scaler = torch.amp.GradScaler(self._world.device.type, enabled=settings.precision == "fp16")
        self._unscaled = False
        self.figures = Figures()
        """What the task's steps have reported besides the loss."""
        self.counts: dict[str, list[float]] = {}
        """Each optimizer's last two counts. Where they are equal, ranks expect another and do not wait to learn it."""

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """Set torch and the model up for steps, and put them back afterwards."""
        settings = self._settings
        with contextlib.ExitStack() as stack:
            stack.enter_context(devices.precision(tf32=settings.precision != "fp32"))
            if settings.deterministic:
                stack.enter_context(_deterministic_kernels())
            stack.enter_context(self._replicas.joined())
            if settings.activation_checkpointing:
                stack.enter_context(recomputed(self._module, settings.activation_checkpointing))
            if settings.compile:
                backend = "inductor" if settings.compile is True else settings.compile
                if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
                    hint = f"use true, or one of: {', '.join(known)}"
                    raise ConfigError(f"torch.compile has no backend '{backend}'", hint=hint, field="compile")
                self._module.compile(backend=backend)
                stack.callback(setattr, self._module, "_compiled_call_impl", None)
            yield

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        half = _HALF_TYPES.get(self._settings.precision)
        return torch.autocast(self._world.device.type, half) if half else contextlib.nullcontext()

    def step(self, batch: Batch, step: Step, votes: Sequence[float]) -> tuple[list[list[float]], list[float]]:
        """Returns each optimizer's loss sum and count, and the sums over all ranks of `votes`.

        They all travel with the gradient, so that ranks agree on them without a collective of their own.
        """
        seed_everything(self._world, step.seed, step.number)
        parts = self._cut(self._world.place(batch))
        self._unscaled = False
        losses = []
        for name, scheduled in self._optimizers.items():
            asked = replace(step, optimizer=name, rate=scheduled.share(step.number))
            with self._only(scheduled), scheduled.warmed(step.number):
                (total, count, *tally), is_finite = self._gradient(parts, asked, scheduled, votes)
                if count and scheduled.reevaluates:
                    scheduled.optimizer.step(self._closure(mean(total, count), parts, asked, scheduled))
                elif count and is_finite:
                    scheduled.optimizer.step()
            losses.append([total, count])
        if self._unscaled:
            self.scaler.update()
        return losses, tally

    def check_weights(self, steps: int) -> None:
        for name, parameter in self._module.named_parameters():
            if parameter.isnan().any():
                hint = "set `clip_norm`, which names the step and the samples of a gradient that is not finite"
                raise PipelineError(f"the parameter '{name}' holds NaN after step {steps}", hint=hint)

    def _cut(self, batch: Batch) -> list[Batch]:
        if self._parts == 1:
            return [batch]
        shares = torch.arange(len(batch["index"])).tensor_split(self._parts)
        edges = itertools.accumulate(map(len, shares), initial=0)
        cuts = [operator.itemgetter(slice(*ends)) for ends in itertools.pairwise(edges)]
        parts = [{name: devices.alike(cut, tensor) for name, tensor in batch.items()} for cut in cuts]
        if self._world.size > 1:  # all ranks take as many passes, also of parts without samples
            return parts
        return [part for part in parts if len(part["index"])]

    def _gradient(
        self, parts: list[Batch], step: Step, scheduled: Scheduled, votes: Sequence[float]
    ) -> tuple[list[float], bool]:
        """Leave the gradient of the global batch's mean loss.

        Returns the loss's sum, its count and the votes' sums; and False if the gradient overflowed in fp16.
        """
        before_last, last = self.counts.get(step.optimizer, [0.0, 0.0])
        is_steady = self._world.size > 1 and before_last == last != 0
        sums, correction = self._backward(parts, step, votes, last if is_steady else None)
        norm = self._finish(scheduled, correction)
        total, count, *tally, norm = floats([*sums, norm])  # the step's one wait for a GPU
        if not math.isfinite(total):
            self._blame(parts, step, f"the loss is {total}")
        if count and not math.isfinite(norm) and not self.scaler.is_enabled():  # fp16 skips such a step instead
            self._blame(parts, step, f"the gradient's norm is {norm}")
        self.counts[step.optimizer] = [last, count]
        return [total, count, *tally], math.isfinite(norm)

    def _backward(
        self, parts: list[Batch], step: Step, votes: Sequence[float], expected_count: Scalar | None
    ) -> tuple[list[Scalar], Scalar]:
        """Returns the sums over all ranks, and the factor that the gradient still lacks. On a GPU they stay there."""
        replicas, ranks = self._replicas, self._world.size
        replicas.clear_gradients()
        total = count = 0.0
        for part in parts:
            samples, is_last = len(part["index"]), part is parts[-1]
            with contextlib.nullcontext() if is_last else replicas.accumulating():
                with self.autocast():
                    loss, part_count, figures = replicas.forward(part, step)
                if samples:
                    total += scalar(loss)
                    count += scalar(part_count)
                    self.figures.add(figures, samples)
                if expected_count is None:
                    # The whole count is known only after the last part. An estimate keeps fp16's gradients in range.
                    first_count = replicas.total(count)
                    is_empty = first_count == 0  # on a GPU a tensor, which an `if` would wait for
                    expected_count = first_count * len(parts) + is_empty
                # The ranks' gradients are averaged. This makes that the mean over samples, however they are shared.
                weight = (ranks if samples else 0) / expected_count
                scaled: Any = self.scaler.scale(loss * weight)
                if is_last:
                    sums = replicas.backward(scaled, [total, count, *votes])
                else:
                    scaled.backward()
        if ranks == 1 and len(parts) == 1:
            return sums, 1.0
        whole_count = sums[1]
        return sums, expected_count / (whole_count + (whole_count == 0) * expected_count)

    def _finish(self, scheduled: Scheduled, correction: Scalar) -> Scalar:
        """Unscale, correct and clip the gradient. Returns a norm of it, or 0 where nothing asks for one."""
        gradients = [parameter.grad for parameter in scheduled.parameters if parameter.grad is not None]
        if not gradients:
            return 0.0
        if self.scaler.is_enabled():
            self.scaler.unscale_(scheduled.optimizer)
            self._unscaled = True
        if isinstance(correction, Tensor):
            torch._foreach_mul_(gradients, correction.to(self._replicas.objective.float_type))
        elif correction != 1:
            torch._foreach_mul_(gradients, correction)
        if self._settings.clip_norm:
            return scalar(torch.nn.utils.clip_grad_norm_(scheduled.parameters, self._settings.clip_norm))
        if self.scaler.is_enabled():  # the scaler's own `step` would wait for the device once more
            values = [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]
            return scalar(torch.nn.utils.get_total_norm([own for own in values if own.numel()], math.inf))
        return 0.0

    def _closure(self, first: float, parts: list[Batch], step: Step, scheduled: Scheduled) -> Callable[[], float]:
        known = [first]

        def evaluate() -> float:
            if known:
                return known.pop()
            seed_everything(self._world, step.seed, step.number)  # a line search needs one function
            return mean(*self._gradient(parts, step, scheduled, ())[0])

        return evaluate

    @contextlib.contextmanager
    def _only(self, scheduled: Scheduled) -> Iterator[None]:
        """Spare the gradients of the other optimizers' parameters."""
        others = [p for other in self._optimizers.values() if other is not scheduled for p in other.parameters]
        own = {id(parameter) for parameter in scheduled.parameters} if others else set()
        frozen = [parameter for parameter in others if parameter.requires_grad and id(parameter) not in own]
        for parameter in frozen:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)

    def _blame(self, parts: list[Batch], step: Step, what: str) -> NoReturn:
        """Stop the run, naming the samples whose own loss is not finite; or, if there are none, the whole batch."""
        self.check_weights(step.number)  # then an earlier step is at fault, and these samples are not
        self._module.eval()  # so that a sample can be taken alone, and no rank waits for another
        names, guilty = [], []
        for part in parts:
            for i in range(len(part["index"])):
                one = {name: tensor[i : i + 1] for name, tensor in part.items()}
                places = "".join(f" ({key} {one[key][0].tolist()})" for key in ("offset", "origin") if key in one)
                names.append((int(one["index"]), places))
                if self._spoils(one, step):
                    guilty.append(names[-1])
        all_guilty = sorted(itertools.chain(*self._world.gather(guilty)))
        named = all_guilty or sorted(itertools.chain(*self._world.gather(names)))
        listed = [f"{row}{places}" for row, places in named[:_MOST_NAMED_SAMPLES]]
        if len(named) > len(listed):
            listed.append(f"and {len(named) - len(listed)} more")
        raise PipelineError(
            f"{what} at step {step.number + 1}, on the samples that start at rows [{', '.join(listed)}]",
            hint="check those rows for extreme values, lower the learning rate, or set `clip_norm`",
        )

    def _spoils(self, sample: Batch, step: Step) -> bool:
        try:
            with self.autocast():
                return not self._replicas.objective.forward(sample, step)[0].isfinite()
        except DataError:  # a check that training on a GPU leaves out
            raise
        except Exception:  # a task may be unable to take one sample
            return False


def seed_everything(world: World, seed: int, step: int) -> None:
    """Seed torch, numpy and Python anew for each step, so that a checkpoint needs no random state."""
    number = int.from_bytes(hashlib.blake2b(f"{seed} {step} {world.rank}".encode(), digest_size=8).digest())
    torch.default_generator.manual_seed(number)  # torch.manual_seed visits every backend, and is far slower
    if world.device.type == "cuda":
        torch.cuda.manual_seed(number)
    np.random.seed(number % 2**32)
    random.seed(number)


@contextlib.contextmanager
def _deterministic_kernels() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark, cudnn.deterministic = False, True
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before[:2]
        torch.use_deterministic_algorithms(before[2])
