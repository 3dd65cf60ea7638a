"""The components that a training run is put together from. Describing one does not import torch."""

from __future__ import annotations

import inspect
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from pipeline.errors import ConfigError
from pipeline.events import Listener
from pipeline.graph.adapter import Adaptable, Adapter
from pipeline.training.task import Spec

if TYPE_CHECKING:
    import torch
    import xarray as xr
    from torch import Tensor

    from pipeline.report.pictures import Picture
    from pipeline.training.comparison import Comparison

    Score = float | xr.DataArray

Interval = Literal["step", "epoch", "manual"]


class Model(Adaptable):
    """A recipe for a torch module. Any `torch.nn.Module` class serves as one: its parameters are its fields."""

    entry_points: ClassVar[str] = "models"
    supplied: ClassVar[tuple[str, ...]] = ("spec",)
    any_resolution: ClassVar[bool] = False
    """Whether its weights serve on a finer or coarser grid too. A module's class may have this attribute."""

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _ModuleClass

    def check(self, spec: Spec) -> None:
        """Raise `ConfigError` if the model cannot take such input. Called when the run is planned."""

    def calibrate(self, spec: Spec, batches: Iterator[Mapping[str, Tensor]]) -> Spec:
        """Add statistics that depend on the model's own fields. Called after the task's, with fresh batches."""
        return spec

    def check_start(self, stored: Spec, spec: Spec) -> None:
        """Warn or raise if the weights of `init_from`, trained for `stored`, fit but mean something else here."""

    def build(self, spec: Spec) -> torch.nn.Module:
        raise NotImplementedError

    @property
    def takes_any_resolution(self) -> bool:
        return bool(getattr(self.definition()[0], "any_resolution", False))


class _ModuleClass(Model, Adapter):
    def check(self, spec: Spec) -> None:
        torch = sys.modules.get("torch")  # a module's class has imported it
        if inspect.isclass(self.target) and not (torch and issubclass(self.target, torch.nn.Module)):
            raise ConfigError(f"{self.target.__name__} is not a torch.nn.Module", field="model")

    def build(self, spec: Spec) -> torch.nn.Module:
        import torch

        module = self.call(spec=spec)
        if not isinstance(module, torch.nn.Module):
            raise ConfigError(f"{self.target.__name__} does not give a torch.nn.Module", field="model")
        return module


class Optimizer(Adaptable):
    """A recipe for a torch optimizer. Any optimizer class serves as one, and torch's by name: `use: rmsprop`."""

    entry_points: ClassVar[str] = "optimizers"
    supplied: ClassVar[tuple[str, ...]] = ("params",)

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _OptimizerClass

    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        raise NotImplementedError


class _OptimizerClass(Optimizer, Adapter):
    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self.target(parameters, **self.arguments)
        return optimizer


class Scheduler(Adaptable):
    """A schedule for the learning rate. Any of torch's serves as one, by name: `use: multi_step`."""

    entry_points: ClassVar[str] = "schedulers"
    supplied: ClassVar[tuple[str, ...]] = ("optimizer", "total_steps")

    warmup_steps: NonNegativeInt = 0
    """Optimizer steps over which the scheduled rate is scaled up linearly."""
    interval: Interval | None = None
    """What it steps after. By default each epoch for torch's, but for the cyclic ones; else each step."""
    every: PositiveInt = 1
    """Intervals between its steps."""

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _SchedulerClass

    @property
    def unit(self) -> Interval:
        return self.interval or "step"

    @property
    def spans_run(self) -> bool:
        """Whether it depends on the run's length, so that a longer run cannot continue a finished one."""
        return True

    def build(self, optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
        """`steps` is how often it will step in the whole run."""
        raise NotImplementedError


class _SchedulerClass(Scheduler, Adapter):
    @property
    def unit(self) -> Interval:
        by_epoch = self.target.__module__.startswith("torch.") and "Cycl" not in self.target.__name__
        return self.interval or ("epoch" if by_epoch else "step")

    @property
    def spans_run(self) -> bool:
        return "total_steps" in inspect.signature(self.target).parameters

    def build(self, optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
        scheduler: torch.optim.lr_scheduler.LRScheduler = self.call(optimizer=optimizer, total_steps=steps)
        return scheduler


class Loss(Adaptable):
    """A loss at each point. The task leaves out the points that have no target, and sums the rest.

    A function of `(predicted, target)` serves as one, and so does a module such as `torch.nn:HuberLoss`.
    """

    entry_points: ClassVar[str] = "losses"
    supplied: ClassVar[tuple[str, ...]] = ("predicted", "input", "target", "reduction")

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _LossCallable

    def pointwise(self, predicted: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def total(self, predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor | float]:
        """The sum over the points whose target is finite, and their count."""
        predicted = predicted.to(target.dtype)
        # Masks cost several times the loss on a CPU. On a GPU, asking whether they are needed would stall it.
        if target.is_cpu and math.isfinite(target.sum().item()):
            return self.checked(self.pointwise(predicted, target), target).sum(), target.numel()
        known = target.isfinite()
        # Masked before the loss as well as after it, since 0 * NaN in a gradient is NaN.
        losses = self.checked(self.pointwise(predicted.where(known, 0), target.where(known, 0)), target)
        return losses.where(known, 0).sum(), known.sum()

    @staticmethod
    def checked(losses: Tensor, target: Tensor) -> Tensor:
        """The losses, if there is one at each point. Any other shape would broadcast without a word."""
        if losses.shape != target.shape:
            raise ConfigError(
                f"the loss has the shape {tuple(losses.shape)}, and its target {tuple(target.shape)}",
                hint="return the loss at each point, without a mean or a sum",
                field="task.loss",
            )
        return losses


class _LossCallable(Loss, Adapter):
    def pointwise(self, predicted: Tensor, target: Tensor) -> Tensor:
        function = self.call(reduction="none") if inspect.isclass(self.target) else partial(self.call, reduction="none")
        losses: Tensor = function(predicted, target)
        return losses


class Metric(Adaptable):
    """A score that is built from sums, so that it depends on neither the batch size nor the ranks.

    A function of the arrays `(predicted, truth)` serves as one: it gives a value at each point, to be averaged.
    """

    entry_points: ClassVar[str] = "metrics"
    supplied: ClassVar[tuple[str, ...]] = ("predicted", "truth")
    needs_climatology: ClassVar[bool] = False
    averaged: ClassVar[bool] = False
    """Whether its figure for several leads or levels is the mean of theirs, and not that of their merged sums."""

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _MetricFunction

    @property
    def name(self) -> str:
        """Its key among the scores: `max_error` for a class `MaxError`."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.definition()[0].__name__).lower()

    def sums(self, case: Comparison) -> Mapping[str, Any] | None:
        """Numbers or arrays that sum up some samples. None where it does not apply, as spread without members."""
        raise NotImplementedError

    def merge(self, a: Mapping[str, Any], b: Mapping[str, Any]) -> Mapping[str, Any]:
        """The sums of two sets of samples together, in whichever order. By default they are added."""
        return {name: a[name] + b[name] for name in a}

    def score(self, sums: Mapping[str, Any]) -> Score | Mapping[str, Score]:
        """A number, a labelled array, or several of them by name. By default `total` over `weight`."""
        return float(sums["total"] / sums["weight"]) if sums["weight"] else math.nan

    def pictures(self, scores: xr.Dataset, sums: Mapping[str, Any]) -> Iterable[Picture]:
        """What to show of one variable in the report, besides its numbers by lead.

        `scores` has this metric's results along `forecaster`, and any of `lead`, levels and `region`, and the
        attributes `variable` and `units`. `sums` are the model's, over everything.
        """
        return ()


class _MetricFunction(Metric, Adapter):
    def sums(self, case: Comparison) -> Mapping[str, Any]:
        with np.errstate(invalid="ignore", divide="ignore"):  # missing points hold zeros
            values = np.asarray(self.call(case.predicted.values.copy(), case.truth.values.copy()), np.float64)
        if values.shape != case.truth.shape:
            raise ConfigError(
                f"{self.name} returned the shape {values.shape} for arrays of {case.truth.shape}",
                hint="return a value at each point, or derive a class from pipeline.Metric",
                field="metrics",
            )
        return case.mean_of(np.where(case.weights.values > 0, values, 0))


@dataclass(frozen=True)
class Run:
    """What a tracker is told of a training run."""

    id: str
    """It stays the same when the run is resumed or continued."""
    stage: str
    resumed_from: int | None
    config: dict[str, Any]
    """The train stage's fields."""
    folder: str
    """A local folder for this run's files."""


class Tracker(Adaptable):
    """A recipe for a listener to one training run. Any class with `__call__(event)` serves as one.

    Its constructor receives `run` if it asks for it, and its `close()` is called however the run ends.
    """

    entry_points: ClassVar[str] = "trackers"
    supplied: ClassVar[tuple[str, ...]] = ("run",)

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _ListenerClass

    def check(self) -> None:
        """Raise `ConfigError` if it cannot work here. Called when the run is planned."""

    def open(self, run: Run) -> Listener:
        raise NotImplementedError


class _ListenerClass(Tracker, Adapter):
    def open(self, run: Run) -> Listener:
        listener: Listener = self.call(run=run)
        return listener
