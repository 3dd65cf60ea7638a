"""The components that a training run is put together from. Describing one does not import torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.schema import Schema
from pipeline.errors import ConfigError
from pipeline.graph.adapter import Adaptable, Adapter
from pipeline.graph.component import Component

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    Batch = Mapping[str, Tensor]


@dataclass(frozen=True)
class Spec:
    """What a model is built for. A model receives it if its constructor has a parameter `spec`."""

    variables: Sequence[str]
    """The variables that the model sees, in the order of its channels."""
    axes: Sequence[str]
    """The axes of one sample of the model's input."""
    sizes: Mapping[str, int]
    """The length of each of those axes."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the task documents, such as statistics of the training data. Stored with the model."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in self.axes)


@dataclass(frozen=True)
class Prediction:
    """What a task makes of a batch when it is scored, in the space that the model works in.

    Each array holds, for every sample, one row of the data; or one step of time, where time lies inside rows.
    """

    predicted: Mapping[str, Tensor]
    truth: Mapping[str, Tensor]
    frame: int = 0
    """How many steps after a sample's first the truth lies."""
    latest: Mapping[str, Tensor] | None = None
    """The last state that the model saw, where that makes a persistence forecast."""
    latest_frame: int = 0


class Task(Component):
    """Says what a sample is, and turns a model and a batch into a loss or into predictions."""

    entry_points: ClassVar[str] = "tasks"

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        """The arguments of `ShardedDataset` that define a sample: `variables`, `window`, `crop`, ..."""
        return {}

    def spec(self, schema: Schema) -> Spec:
        """Describe the model's input. Raise `ConfigError` if the task cannot work on such data."""
        raise NotImplementedError(f"{type(self).__name__} must define spec")

    def calibrate(self, spec: Spec, batches: Iterator[Batch]) -> Spec:
        """Add statistics of some training batches to the spec. They are the same on any number of ranks."""
        return spec

    def training_step(self, model: torch.nn.Module, batch: Batch, spec: Spec) -> tuple[Tensor, Tensor | float]:
        """The loss summed over the batch, and the count that makes it a mean."""
        raise NotImplementedError(f"{type(self).__name__} must define training_step")

    def predict(self, model: torch.nn.Module, batch: Batch, spec: Spec) -> Prediction:
        raise NotImplementedError(f"{type(self).__name__} must define predict to be evaluated")


class Model(Adaptable):
    """A recipe for a torch module. Any `torch.nn.Module` class serves as one: its parameters are its fields."""

    entry_points: ClassVar[str] = "models"
    supplied: ClassVar[tuple[str, ...]] = ("spec",)

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _ModuleClass

    def check(self, spec: Spec) -> None:
        """Raise `ConfigError` if the model cannot take such input. Called when the run is planned."""

    def build(self, spec: Spec) -> torch.nn.Module:
        raise NotImplementedError


class _ModuleClass(Model, Adapter):
    def build(self, spec: Spec) -> torch.nn.Module:
        import torch

        module = self.call(spec=spec)
        if not isinstance(module, torch.nn.Module):
            raise ConfigError(f"{self.target.__name__} is not a torch.nn.Module", field="model")
        return module


class Optimizer(Adaptable):
    """A recipe for a torch optimizer. Any optimizer class serves as one: `use: torch.optim:RMSprop`."""

    entry_points: ClassVar[str] = "optimizers"
    supplied: ClassVar[tuple[str, ...]] = ("params",)

    @classmethod
    def adapter(cls) -> type[Adapter]:
        return _OptimizerClass

    def build(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        raise NotImplementedError


class _OptimizerClass(Optimizer, Adapter):
    def build(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self.target(parameters, **self.arguments)
        return optimizer


class Scheduler(Component):
    """A schedule for the learning rate, stepped after every optimizer step."""

    entry_points: ClassVar[str] = "schedulers"

    def build(self, optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
        """`steps` is the length of the whole run."""
        raise NotImplementedError


class Loss(Component):
    """A loss at each point. The task leaves out the points that have no target, and sums the rest."""

    entry_points: ClassVar[str] = "losses"

    def pointwise(self, predicted: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError


class Metric(Component):
    """A score that is built from sums, so that it depends on neither the batch size nor the ranks."""

    entry_points: ClassVar[str] = "metrics"

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def sums(
        self, predicted: NDArray[np.float64], truth: NDArray[np.float64], weights: NDArray[np.float64]
    ) -> Sequence[float]:
        """Sums over a batch. The arrays have one shape, samples first; a missing point has weight 0 and value 0."""
        raise NotImplementedError

    def score(self, sums: Sequence[float]) -> float:
        """The score, from the sums over all batches."""
        raise NotImplementedError
