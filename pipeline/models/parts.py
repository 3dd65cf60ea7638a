"""The components that a training run is put together from. Describing one does not import torch."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, PrivateAttr

from pipeline.arrays.schema import Schema
from pipeline.errors import ConfigError
from pipeline.graph.adapter import Adaptable, Adapter
from pipeline.models.mesh import MESH, Mesh, with_mesh
from pipeline.models.task import Spec, Task
from pipeline.storage.access import Storage

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Interval = Literal["step", "epoch", "manual"]
Splits = Callable[[Literal["training", "validation"]], Iterator[Mapping[str, "Tensor"]]]
"""Gives all the batches of a split, on the model's device and as a validation gets them. There may be none."""


class Model(Adaptable):
    """A recipe for a torch module. Any `torch.nn.Module` class serves as one: its parameters are its fields."""

    entry_points: ClassVar[str] = "models"
    supplied: ClassVar[tuple[str, ...]] = ("spec",)
    any_resolution: ClassVar[bool] = False
    """Whether its weights serve on a finer or coarser grid too. A module's class may have this attribute."""
    needs_mesh: ClassVar[bool] = False
    """Whether `Mesh.of(spec)` must be at hand. A module's class asks for that with a parameter `mesh`."""

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _ModuleClass

    @classmethod
    def supplied_to(cls, target: Any) -> Collection[str]:
        return (*cls.supplied, MESH) if _asks_for_mesh(target) else cls.supplied

    def describe_data(self, spec: Spec, schema: Schema) -> Spec:
        """Add to the task's spec what else the model needs to know of the data. It is saved with the model."""
        return with_mesh(spec, schema) if self.needs_mesh or _asks_for_mesh(self.definition()[0]) else spec

    def check(self, spec: Spec) -> None:
        """Raise `ConfigError` if the model cannot take such input. Called when the run is planned."""

    def calibrate(self, spec: Spec, batches: Iterator[Mapping[str, Tensor]]) -> Spec:
        """Add statistics that depend on the model's own fields. Called after the task's, with fresh batches."""
        return spec

    def check_start(self, stored: Spec, spec: Spec) -> None:
        """Warn or raise if the weights of `init_from`, trained for `stored`, fit but mean something else here."""

    def read_weights(self, storage: Storage, url: str) -> tuple[Mapping[str, Tensor], Spec | None] | None:
        """For `init_from`: a file in another program's format, as this model's tensors and the spec that goes with
        them. None for any other `url`."""
        return None

    def build(self, spec: Spec) -> torch.nn.Module:
        raise NotImplementedError

    def before_training(self, module: torch.nn.Module, task: Task, spec: Spec, splits: Splits) -> None:
        """Fit whatever has a closed form. Every rank does so alike; a resumed run does not."""

    def after_training(self, module: torch.nn.Module, task: Task, spec: Spec, splits: Splits) -> Mapping[str, float]:
        """Adjust the trained module before it is saved, and return figures to report."""
        return {}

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

        module = self.call(spec=spec, **({MESH: Mesh.of(spec)} if _asks_for_mesh(self.target) else {}))
        if not isinstance(module, torch.nn.Module):
            raise ConfigError(f"{self.target.__name__} does not give a torch.nn.Module", field="model")
        return module


def _asks_for_mesh(target: Any) -> bool:
    """A parameter `mesh` that has a default or another type is an ordinary field."""
    if inspect.isclass(target) and issubclass(target, Model):
        return False
    parameter = inspect.signature(target).parameters.get(MESH)
    if parameter is None or parameter.default is not parameter.empty:
        return False
    return parameter.annotation in (parameter.empty, Mesh, "Mesh", "pipeline.Mesh")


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

    A function serves as one, whose first two arguments are the prediction and the target; so does a module such as
    `torch.nn:HuberLoss`. Either receives `spec` if it has such a parameter.
    """

    entry_points: ClassVar[str] = "losses"
    supplied: ClassVar[tuple[str, ...]] = ("predicted", "input", "target", "reduction", "spec")

    _spec: Spec | None = PrivateAttr(default=None)

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _LossCallable

    @classmethod
    def supplied_to(cls, target: Any) -> Collection[str]:
        first_two = list(inspect.signature(target).parameters)[:2] if inspect.isfunction(target) else []
        return *cls.supplied, *first_two

    def with_spec(self, spec: Spec) -> Self:
        """A copy that knows the spec. A task calls `self.loss.with_spec(step.spec).total(...)`."""
        bound = self.model_copy()
        bound._spec = spec
        return bound

    @property
    def spec(self) -> Spec:
        """That of the model whose predictions it is given."""
        if self._spec is None:
            hint = "in the task, call `self.loss.with_spec(step.spec).total(...)`"
            raise ConfigError("the loss asks for the spec, and the task gives it none", hint=hint, field="task.loss")
        return self._spec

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
        supplied: dict[str, Any] = {"reduction": "none"}
        if "spec" in inspect.signature(self.target).parameters:
            supplied["spec"] = self.spec
        function: Any = self.call(**supplied) if inspect.isclass(self.target) else partial(self.call, **supplied)
        if hasattr(function, "buffers"):  # such as weights that a module has made from the spec
            function = function.to(target.device)
        losses: Tensor = function(predicted, target)
        return losses
