"""A run's optimizers, their schedules, and the moving average of its weights."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pipeline.errors import ConfigError, suggest
from pipeline.models.parts import Interval, Optimizer, Scheduler
from pipeline.models.task import Task
from pipeline.training import tuning


@dataclass(frozen=True)
class OptimizerSettings:
    task: Task
    optimizer: Optimizer
    optimizers: Mapping[str, Optimizer]
    parameter_groups: tuning.Groups | None
    scheduler: Scheduler | None
    precision: str
    monitor: str
    maximize: bool

    @property
    def suits_any_length(self) -> bool:
        """Whether a run passes through the same states however long it is, so that a longer one can continue it."""
        return not (self.scheduler and self.scheduler.spans_run)


class Scheduled:
    """One optimizer with its scheduler and warm-up."""

    def __init__(self, optimizer: torch.optim.Optimizer, recipe: Scheduler | None, steps: int, epochs: int) -> None:
        self.optimizer, self._recipe = optimizer, recipe
        self.parameters: list[Tensor] = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.reevaluates = closure is not None and closure.default is closure.empty
        """Whether a step asks for the loss again, as L-BFGS does."""
        self._configured = self._rate()
        self._scheduler: Any = None
        self._intervals = 0
        self._losses = [0.0, 0.0]
        """The sum and the count of this optimizer's loss since the scheduler last stepped."""
        if recipe:
            turns = (epochs if recipe.unit == "epoch" else steps) // recipe.every
            self._scheduler = recipe.build(optimizer, max(turns, 1))
            late = [turn for turn in sorted(getattr(self._scheduler, "milestones", ())) if turn >= turns]
            if recipe.unit != "manual" and (late or (turns < 2 and recipe.unit == "epoch")):
                what = f"its milestones {late} are never passed" if late else "it never changes the rate"
                warnings.warn(f"the scheduler counts {recipe.unit}s and gets {turns}, so {what}", stacklevel=1)

    @property
    def follows_figure(self) -> bool:
        return isinstance(self._scheduler, ReduceLROnPlateau)

    @property
    def wants_more(self) -> bool:
        """Whether the scheduler waits for its figure to rise, rather than to fall."""
        return bool(self._scheduler.mode == "max")

    def rate(self, step: int) -> float:
        """The first group's learning rate in a step."""
        return self._rate() * self._warmth(step)

    def share(self, step: int) -> float:
        return self.rate(step) / self._configured if self._configured else 1.0

    @contextlib.contextmanager
    def warmed(self, step: int) -> Iterator[None]:
        """Scale the rates for one step. They are put back, since many schedulers work from the last rate."""
        warmth = self._warmth(step)
        rates = [(group, group["lr"]) for group in self.optimizer.param_groups] if warmth < 1 else []
        for group, rate in rates:
            group["lr"] = rate * warmth
        yield
        for group, rate in rates:
            group["lr"] = rate

    def record(self, total: float, count: float) -> None:
        self._losses = [self._losses[0] + total, self._losses[1] + count]

    def advance(self, unit: Interval, figure: Callable[[], float] | None = None) -> None:
        """Note that an interval has passed. A plateau is judged by `figure`, else by the losses recorded."""
        if self._recipe and self._recipe.unit == unit:
            self._intervals += 1
            if not self._intervals % self._recipe.every:
                # The order is right, but torch cannot tell after a step that fp16 skipped, or after a resume.
                vars(self.optimizer)["_opt_called"] = True
                total, count = self._losses
                self._losses = [0.0, 0.0]
                if not self.follows_figure:
                    self._scheduler.step()
                elif figure or count:
                    self._scheduler.step(figure() if figure else total / count)

    def state_dict(self) -> dict[str, Any]:
        scheduler = self._scheduler.state_dict() if self._scheduler else None
        progress = {"intervals": self._intervals, "losses": self._losses}
        return {"optimizer": self.optimizer.state_dict(), "scheduler": scheduler, **progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self._intervals, self._losses = state["intervals"], state["losses"]
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler"])

    def _rate(self) -> float:
        return float(self.optimizer.param_groups[0].get("lr") or 0.0)

    def _warmth(self, step: int) -> float:
        return min((step + 1) / (self._recipe.warmup_steps + 1), 1.0) if self._recipe else 1.0


def build_optimizers(
    settings: OptimizerSettings, module: torch.nn.Module, steps: int, epochs: int
) -> dict[str, Scheduled]:
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ConfigError("the model has no parameters to train", field="model")
    groups = settings.task.parameters(module)
    if unknown := sorted(settings.optimizers.keys() - groups.keys()):
        name = unknown[0]
        hint = suggest(name, groups, "task's optimizers")
        raise ConfigError(f"the task has no optimizer '{name}'", hint=hint, field=f"optimizers.{name}")
    scheduled, changes = {}, settings.parameter_groups
    for name, part in groups.items():
        parameters = tuning.grouped(module, list(part), changes) if changes else list(part)
        optimizer = settings.optimizers.get(name, settings.optimizer).build(parameters)
        rates = [group.get("lr") for group in optimizer.param_groups]
        scheduled[name] = Scheduled(optimizer, settings.scheduler, steps, epochs)
        if changes:
            _check_groups(changes, optimizer, rates)
    if settings.precision == "fp16" and any(one.reevaluates for one in scheduled.values()):
        raise ConfigError("this optimizer cannot work with fp16's scaled loss", hint="use bf16", field="precision")
    by_monitor = settings.scheduler is not None and settings.scheduler.unit == "epoch"
    if by_monitor and any(one.follows_figure and one.wants_more != settings.maximize for one in scheduled.values()):
        raise ConfigError(
            f"the scheduler's `mode` and `maximize` disagree on whether more of '{settings.monitor}' is better",
            hint="if it is, give both `maximize: true` and the scheduler's `mode: max`; else neither",
            field="scheduler",
        )
    return scheduled


def _check_groups(groups: tuning.Groups, optimizer: torch.optim.Optimizer, rates: list[Any]) -> None:
    """torch takes any argument in a group, and some of its schedulers replace every group's rate."""
    for pattern, arguments in groups.items():
        if unknown := [name for name in arguments if name not in optimizer.defaults]:
            message = f"{type(optimizer).__name__} has no argument '{unknown[0]}'"
            hint = suggest(unknown[0], optimizer.defaults, "arguments")
            raise ConfigError(message, hint=hint, field=f"parameter_groups.{pattern}")
    scheduled = {group.get("lr") for group in optimizer.param_groups}
    if len(set(rates)) > 1 and len(scheduled) == 1 and scheduled != {0}:
        hint = "use one that scales them, such as `cosine`"
        raise ConfigError("this scheduler gives all `parameter_groups` the same rate", hint=hint, field="scheduler")


class Average:
    """An exponential moving average of the parameters, from those after the first step. Buffers are not averaged."""

    def __init__(self, module: torch.nn.Module, decay: float) -> None:
        self._live, self._decay = [tensor for tensor in module.parameters() if tensor.requires_grad], decay
        self.values: list[Tensor] = []

    @torch.no_grad()
    def update(self) -> None:
        if self.values:
            torch._foreach_lerp_(self.values, list[Tensor](self._live), 1 - self._decay)
        else:
            self.load(list(self._live))

    def load(self, values: list[Tensor]) -> None:
        self.values = [
            value.detach().to(live.device, copy=True) for value, live in zip(values, self._live, strict=True)
        ]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the model has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for value, live in zip(self.values, self._live, strict=False):
            held = live.clone()
            live.copy_(value)
            value.copy_(held)
