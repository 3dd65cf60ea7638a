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
from torch.nn.parallel import DistributedDataParallel

from pipeline import devices
from pipeline.errors import ConfigError, DataError, PipelineError
from pipeline.loader.dataset import Batch
from pipeline.models.task import Step, Task
from pipeline.ranks.world import World
from pipeline.training.batchnorm import SharedStatistics
from pipeline.training.feed import Feed
from pipeline.training.figures import Figures, mean
from pipeline.training.optimization import Scheduled
from pipeline.training.recomputing import recomputed

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_NAMED_SAMPLES = 32
_MOST_SUMS = 8  # the loss, its count, and the votes


@dataclass(frozen=True)
class StepSettings:
    task: Task
    accumulate: int
    clip_norm: float | None
    precision: str
    deterministic: bool
    sync_batch_norm: bool
    compile: bool | str
    activation_checkpointing: bool | tuple[str, ...]


class Stepper:
    def __init__(
        self,
        settings: StepSettings,
        module: torch.nn.Module,
        optimizers: Mapping[str, Scheduled],
        feed: Feed,
        world: World,
        patch_loss: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._settings, self._module, self._optimizers = settings, module, optimizers
        self._feed, self._world = feed, world
        self._objective = _Objective(module, settings.task, patch_loss)
        self._forward: Any = self._objective
        self._statistics = SharedStatistics()
        self._parts = min(settings.accumulate, -(-feed.batches.batch_size // world.size))
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=settings.precision == "fp16")
        self._unscaled = False
        self.figures = Figures()
        """What the task's steps have reported besides the loss."""
        self.counts: dict[str, list[float]] = {}
        """Each optimizer's last two counts. Where they are equal, ranks expect another and do not wait to learn it."""

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """Set torch and the model up for steps, and put them back afterwards."""
        settings, world = self._settings, self._world
        with contextlib.ExitStack() as stack:
            stack.enter_context(devices.precision(tf32=settings.precision != "fp32"))
            if settings.deterministic:
                stack.enter_context(_deterministic_kernels())
            if world.size > 1 and settings.sync_batch_norm:
                stack.enter_context(self._statistics.applied(self._module, world))
            if settings.activation_checkpointing:
                stack.enter_context(recomputed(self._module, settings.activation_checkpointing))
            if world.size > 1:
                # Looking for unused parameters also keeps DDP from regrouping them after its first step,
                # which would change the order of sums, and so the bits, of a resumed run.
                self._forward = DistributedDataParallel(self._objective.to(world.device), find_unused_parameters=True)
                stack.callback(setattr, self, "_forward", self._objective)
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
        parts, losses, self._unscaled = self._cut(self._world.place(batch)), [], False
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
        return parts if self._world.size > 1 else [part for part in parts if len(part["index"])]

    def _gradient(
        self, parts: list[Batch], step: Step, scheduled: Scheduled, votes: Sequence[float]
    ) -> tuple[list[float], bool]:
        """Leave the gradient of the global batch's mean loss.

        Returns the loss's sum, its count and the votes' sums; and False if the gradient overflowed in fp16.
        """
        recent = self.counts.get(step.optimizer, [0.0, 0.0])
        is_steady = self._world.size > 1 and recent[0] == recent[1] and recent[1]
        sums, correction = self._backward(parts, step, votes, recent[1] if is_steady else None)
        norm = self._finish(scheduled, correction)
        *found, norm = _read([*sums, norm])  # the step's one wait for a GPU
        if not math.isfinite(found[0]):
            self._blame(parts, step, f"the loss is {found[0]}")
        if found[1] and not math.isfinite(norm) and not self.scaler.is_enabled():  # fp16 skips such a step instead
            self._blame(parts, step, f"the gradient's norm is {norm}")
        self.counts[step.optimizer] = [recent[1], found[1]]
        return found, math.isfinite(norm)

    def _backward(
        self, parts: list[Batch], step: Step, votes: Sequence[float], expected_count: Any
    ) -> tuple[list[Any], Any]:
        """Returns the sums over all ranks, and the factor that the gradient still lacks. On a GPU they stay there."""
        world, tally = self._world, self._objective.tally
        self._objective.zero_grad(set_to_none=True)
        sums: list[Any] = [0.0, 0.0, *votes]
        for number, part in enumerate(parts):
            real = self._statistics.counts = len(part["index"]) > 0
            last = number == len(parts) - 1
            with self._forward.no_sync() if world.size > 1 and not last else contextlib.nullcontext():
                with self.autocast():
                    loss, count, figures, carrier = self._forward(part if real else self._stand_in(), step)
                if real:
                    sums[0] += _number(loss)
                    sums[1] += _number(count)
                    self.figures.add(figures, len(part["index"]))
                if expected_count is None:
                    # The whole count is known only after the last part. An estimate keeps fp16's gradients in range.
                    first_count = _number(world.sum(self._vector(sums[1:2]))[0]) if world.size > 1 else sums[1]
                    is_empty = first_count == 0  # on a GPU a tensor, which an `if` would wait for
                    expected_count = first_count * len(parts) + is_empty
                # DDP averages over ranks; this makes it the mean over samples, however they are shared.
                scaled = self.scaler.scale(loss * (real * world.size / expected_count))
                if world.size > 1 and last:
                    shares = self._vector([value * world.size for value in sums] + [0.0] * (len(tally) - len(sums)))
                    torch.autograd.backward([scaled, carrier], [None, shares.to(tally.dtype)])
                else:
                    scaled.backward()
        if world.size == 1 and len(parts) == 1:
            return sums, 1.0
        if tally.grad is not None:
            sums = (tally.grad.tolist() if tally.is_cpu else list(tally.grad.double()))[: len(sums)]
        return sums, expected_count / (sums[1] + (sums[1] == 0) * expected_count)

    def _vector(self, values: list[Any]) -> Tensor:
        """On a GPU some are tensors, and neither reading those nor copying the others there may stall it."""
        device = self._world.device
        if device.type == "cpu":
            return torch.tensor(values, dtype=torch.float64)
        return torch.stack([torch.zeros((), dtype=torch.float64, device=device) + value for value in values])

    def _stand_in(self) -> Batch | None:
        """For a rank without samples. Running the model marks its parameters as used, so only batch norm may ask it."""
        return self._feed.filler if self._settings.sync_batch_norm else None

    def _finish(self, scheduled: Scheduled, correction: Any) -> Any:
        """Unscale, correct and clip the gradient. Returns a norm of it, or 0 where nothing asks for one."""
        gradients = [parameter.grad for parameter in scheduled.parameters if parameter.grad is not None]
        if not gradients:
            return 0.0
        if self.scaler.is_enabled():
            self.scaler.unscale_(scheduled.optimizer)
            self._unscaled = True
        if isinstance(correction, Tensor):
            torch._foreach_mul_(gradients, correction.to(self._objective.tally.dtype))
        elif correction != 1:
            torch._foreach_mul_(gradients, correction)
        if self._settings.clip_norm:
            return _number(torch.nn.utils.clip_grad_norm_(scheduled.parameters, self._settings.clip_norm))
        if self.scaler.is_enabled():  # the scaler's own `step` would wait for the device once more
            values = [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]
            return _number(torch.nn.utils.get_total_norm([own for own in values if own.numel()], math.inf))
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
        frozen = [
            parameter.requires_grad_(False)
            for parameter in others
            if parameter.requires_grad and id(parameter) not in own
        ]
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
        shares = self._world.gather((guilty, names))
        named = sorted(
            [name for share in shares for name in share[0]] or [name for share in shares for name in share[1]]
        )
        listed = [f"{row}{places}" for row, places in named[:_MOST_NAMED_SAMPLES]]
        listed += [f"and {len(named) - len(listed)} more"] if named[len(listed) :] else []
        raise PipelineError(
            f"{what} at step {step.number + 1}, on the samples that start at rows [{', '.join(listed)}]",
            hint="check those rows for extreme values, lower the learning rate, or set `clip_norm`",
        )

    def _spoils(self, sample: Batch, step: Step) -> bool:
        try:
            with self.autocast():
                return not self._objective(sample, step)[0].isfinite()
        except DataError:  # a check that training on a GPU leaves out
            raise
        except Exception:  # a task may be unable to take one sample
            return False


class _Objective(torch.nn.Module):
    """A task's whole step as one forward pass, so that under DDP it may call the model and its parts as it likes."""

    def __init__(self, model: torch.nn.Module, task: Task, patch: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.model, self._task, self._patch = model, task, patch
        # Gives a constant loss a backward pass. Being otherwise unused, it also keeps DDP from advising
        # against the search for unused parameters.
        self.anchor = torch.nn.Parameter(torch.zeros(()))
        # A step's sums are given to DDP as the gradient of this. Of the model's type, it shares a bucket with it.
        double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
        self.tally = torch.nn.Parameter(torch.zeros(_MOST_SUMS, dtype=torch.float64 if double else torch.float32))

    def forward(self, batch: Batch | None, step: Step) -> tuple[Tensor, Any, Mapping[str, Any], Tensor]:
        """The loss's sum, its count, the figures, and the tally, which DDP must find among the outputs."""
        return *self._loss(batch, step), self.tally.clone()

    def _loss(self, batch: Batch | None, step: Step) -> tuple[Tensor, Any, Mapping[str, Any]]:
        if batch is None:
            return 0 * self.anchor, 0, {}
        found: Any = self._task.training_step(self.model, self._task.training_batch(batch, step), step)
        if not (isinstance(found, tuple) and len(found) in (2, 3) and getattr(found[0], "ndim", None) == 0):
            raise ConfigError(
                f"{type(self._task).__name__}.training_step must return the loss's sum and its count",
                hint="return losses.sum(), losses.numel()",
                field="task",
            )
        loss, count = found[0], found[1].detach() if isinstance(found[1], Tensor) else found[1]
        if self._patch and count:
            loss = self._patch(loss / count) * count
        if not loss.requires_grad:
            if count and torch.is_grad_enabled():
                hint = "compute it from the model's output, without detach() or item()"
                raise ConfigError(f"the loss does not depend on the parameters of '{step.optimizer}'", hint=hint)
            loss = loss + 0 * self.anchor
        return loss.to(torch.promote_types(loss.dtype, torch.float32)), count, found[2] if found[2:] else {}


def _number(value: Any) -> Any:
    """A float, where that means no wait for a device: Python's arithmetic is far faster than a tensor's."""
    if not isinstance(value, Tensor):
        return float(value)
    return value.item() if value.is_cpu else value.detach().double()


def _read(numbers: list[Any]) -> list[float]:
    """Floats, for which all those that are on a device come back together."""
    tensors = [number for number in numbers if isinstance(number, Tensor)]
    values = iter(torch.stack(tensors).tolist() if tensors else ())
    return [float(next(values) if isinstance(number, Tensor) else number) for number in numbers]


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
