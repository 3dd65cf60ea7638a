"""Tasks: what a sample is, and what a model is asked to do with it. Describing one does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from pipeline import devices
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.schema import Schema
from pipeline.conventions.axes import level_axes
from pipeline.errors import ConfigError, blaming
from pipeline.graph.chain import Chain
from pipeline.graph.component import Component, overrides
from pipeline.loader.order.samples import find_samples
from pipeline.loader.sampler import Sampler
from pipeline.loader.variables import Variables

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    Batch = Mapping[str, Tensor]
    Figure = Tensor | float | tuple[Tensor, Tensor | float] | Mapping[str, Any]
    Losses = tuple[Tensor, Tensor | float] | tuple[Tensor, Tensor | float, Mapping[str, Figure]]

Reducer = Literal["mean", "sum", "min", "max"] | Callable[[NDArray[Any]], float]
Arrays = Mapping[str, NDArray[Any]]
MAIN = "main"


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

    @property
    def targets(self) -> Sequence[str]:
        """The variables that the model predicts: `extras["targets"]`, else those that it sees."""
        return list(self.extras.get("targets", self.variables))

    def same_input(self, other: Spec) -> bool:
        return (list(self.variables), dict(self.sizes)) == (list(other.variables), dict(other.sizes))


@dataclass(frozen=True)
class Step:
    """Where in a run a task is called. It is the same on every rank."""

    spec: Spec
    seed: int = 0
    training: bool = False
    epoch: int = 0
    """Counted from 0."""
    number: int = 0
    """Optimizer steps taken so far."""
    rate: float = 1.0
    """The learning rate as a share of the configured one, for a loss whose weights follow the schedule."""
    optimizer: str = MAIN
    """Whose loss is asked for, among the names that `Task.parameters` gave."""
    identify: Callable[[NDArray[np.int64], NDArray[np.int64] | None], NDArray[np.uint64]] | None = None
    """In predicting: what stands for samples in their draws, given their `index` and any `offset`."""

    def generators(self, batch: Batch, stream: int = 0) -> list[np.random.Generator]:
        """One for each sample, for masks and augmentation. Neither the ranks nor the batch change its draws.

        They differ from epoch to epoch in training, and never in evaluation. Other `stream`s are independent.
        """
        places = {name: devices.on_host(batch[name]).numpy() for name in ("index", "offset", "origin") if name in batch}
        if self.identify:
            numbers = self.identify(places["index"], places.pop("offset", None))
            places["index"] = (numbers >> np.uint64(1)).astype(np.int64)
        columns = list(places.values())
        head = [self.seed, self.epoch + 1 if self.training else 0, stream]
        return [np.random.default_rng([*head, *sample]) for sample in np.column_stack(columns).tolist()]


@dataclass(frozen=True)
class Prediction:
    """What a task makes of one frame of a batch, in the space that the model works in.

    Each tensor holds, for every sample, one row of the data; or one step of time, where windows lie inside rows.
    """

    predicted: Mapping[str, Tensor]
    truth: Mapping[str, Tensor]
    """NaN where a point does not count: padding, a missing label, what the model was shown."""
    frame: int = 0
    """How many steps after a sample's first the truth lies."""
    initial: int | None = None
    """The frame that the lead counts from, and that `persistence` repeats. Without it there are no leads."""
    members: bool = False
    """Whether `predicted` is an ensemble, `(batch, member, ...)`."""
    classes: Mapping[str, Sequence[str] | Sequence[int]] = field(default_factory=dict)
    """The classes of each variable that is predicted as probabilities, `(batch, class, ...)`. Its truth
    counts from 0, and is negative where there is none."""
    baselines: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    """For each of the task's `baseline_names`, tensors like `predicted`, without members."""
    units: Mapping[str, str] = field(default_factory=dict)
    """The units of each quantity that is the task's own and not the data's. No stage is undone for it."""
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The least and the greatest value of some variables, in physical units. They are clipped to these once the
    stages are undone, which would otherwise round some values to just beyond."""
    background: Sequence[int] | None = None
    """Given where those are masks: the classes, if any, that mean that nothing is there."""

    def mapped(self, change: Callable[[str, Tensor], Tensor]) -> Prediction:
        """With `change(name, tensor)` in place of each tensor: the predicted ones, the truth and the baselines."""

        def changed(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: change(name, tensor) for name, tensor in tensors.items()}

        baselines = {who: changed(tensors) for who, tensors in self.baselines.items()}
        return replace(self, predicted=changed(self.predicted), truth=changed(self.truth), baselines=baselines)


class Task(Component):
    """Says what a sample is, and turns a model and a batch into a loss or into predictions.

    The loop owns devices, ranks, precision, the backward pass and the optimizers' steps.
    """

    entry_points: ClassVar[str] = "tasks"
    needs_gradients: ClassVar[bool] = False
    """Whether evaluation differentiates too, as forces do."""
    exportable: ClassVar[bool] = True
    """Whether `predict` can be traced into a program, which shapes that depend on the values rule out."""
    has_fixed_points: ClassVar[bool] = True
    """Whether a point is the same place in every sample. One that never had a truth is then not predicted."""

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        """The arguments of `ShardedDataset` that define a sample: `variables`, `window`, `crop`, ..."""
        return {}

    def class_variables(self) -> Sequence[str]:
        """The variables that it takes for classes. In a catalog, no stage before it then scales or averages them."""
        return ()

    def sampler(self) -> Sampler | None:
        """What draws the training batches, unless the train stage names its own. None is the loader's shuffle."""
        return None

    def spec(self, schema: Schema) -> Spec:
        """Describe the model's input; by default, a row of the first variable. Raise `ConfigError` for unfit data."""
        names = Sampling.of(self.sampling(schema)).variables
        names = names or tuple(name for name in schema.row_variables if name in schema.template.data_vars)
        sizes = {str(dim): size for dim, size in schema.template[names[0]].sizes.items() if dim != schema.axis}
        return Spec(list(names), list(sizes), sizes)

    def training_sampling(self, schema: Schema) -> Mapping[str, Any]:
        """What the loop asks of the loader. This and the next two are where `GridTask` adds its crops."""
        return self.sampling(schema)

    def model_spec(self, schema: Schema) -> Spec:
        """What the model is built for."""
        return self.spec(schema)

    def training_batch(self, batch: Batch, step: Step) -> Batch:
        """What the steps are given of a batch of `training_sampling`."""
        return batch

    def free_axes(self) -> Sequence[str]:
        """The axes along which other data may lie elsewhere, and be longer or shorter."""
        return ()

    def convert_units(self, spec: Spec, schema: Schema, chain: Chain) -> Spec:
        """Add to the spec what the task has in physical units, as the transforms before the model change it."""
        return spec

    def check_training(self, spec: Spec) -> None:
        """Raise `ConfigError` if such data can be predicted but not trained on. Called when a run is planned."""

    def calibration(self, schema: Schema) -> Mapping[str, Any]:
        """The arguments of `ShardedDataset` that differ for `calibrate`, such as one small variable, in order."""
        return {}

    def calibrate(self, spec: Spec, batches: Iterator[Batch]) -> Spec:
        """Add statistics of some training batches to the spec. They are the same on any number of ranks."""
        return spec

    def parameters(self, model: torch.nn.Module) -> Mapping[str, Iterable[Any]]:
        """The parameters (or torch's parameter groups) of each optimizer, in the order that they step."""
        return {MAIN: model.parameters()}

    def training_step(self, model: torch.nn.Module, batch: Batch, step: Step) -> Losses:
        """The loss summed over the batch, the count that makes it a mean, and optionally figures to log.

        It is called once for each optimizer. One whose count is 0 on all ranks sits this step out.
        """
        raise NotImplementedError(f"{type(self).__name__} must define training_step")

    def evaluation_step(self, model: torch.nn.Module, batch: Batch, step: Step) -> Mapping[str, Figure]:
        """Figures of a held-out batch. Each is a tensor of values, the batch's mean, or a sum and a count.

        A dict of columns, with a row for each sample, is not reduced: each epoch's table is saved and sent to trackers.
        """
        total, count, *figures = self.training_step(model, batch, step)
        return {"loss": (total, count), **(figures[0] if figures else {})}

    def reducers(self) -> Mapping[str, Reducer]:
        """How figures of `evaluation_step` are combined, if not by their mean. A function gets all the values."""
        return {}

    def advances_schedule(self, step: Step) -> bool:
        """With `interval: manual`, whether the scheduler steps after this step."""
        return False

    def log_files(self, log: Sequence[Mapping[str, float]]) -> Mapping[str, str]:
        """Further files for the model's folder, by name, made from the lines of `metrics.jsonl` so far."""
        return {}

    def predict(self, model: torch.nn.Module, batch: Batch, step: Step) -> Prediction | Iterable[Prediction]:
        """One prediction, or one for each frame. Those that are yielded are used and let go one by one."""
        raise NotImplementedError(f"{type(self).__name__} must define predict")

    def predictions(self, model: torch.nn.Module, batch: Batch, step: Step) -> Iterator[Prediction]:
        """Whatever `predict` gives, one by one."""
        found = self.predict(model, batch, step)
        yield from [found] if isinstance(found, Prediction) else found

    def inference_sampling(self, schema: Schema) -> Mapping[str, Any]:
        """What a sample is for `predict`, where that differs: a whole grid, say, which the task tiles."""
        return self.sampling(schema)

    def least_batch(self, schema: Schema) -> int:
        """The samples that are scored or predicted at once, even where a batch of training has fewer."""
        return 1

    def known_ahead(self) -> Sequence[str]:
        """Variables that `predict` reads at the leads too. In a true forecast, all others are NaN there."""
        return ()

    def scoring(self) -> Mapping[str, Any]:
        """Defaults for the fields `metrics`, `baselines`, `by` and `save` of `evaluate`."""
        return {}

    def detail_files(self, predicted: Arrays, truth: Arrays, labels: Arrays) -> Mapping[str, str]:
        """For `evaluate` with `detail`: text files by name, from every sample's predictions and its row's labels."""
        raise NotImplementedError(f"{type(self).__name__} must define detail_files")

    def baseline_names(self) -> Sequence[str]:
        """The baselines that its predictions carry."""
        return ()

    def check_data(self, trained: Spec, given: Spec) -> None:
        """Raise `ConfigError` if other data would be misread, although its variables and sizes fit."""

    def serving(self, trained: Spec, schema: Schema, any_resolution: bool) -> Spec:
        """A trained model's spec as this task needs it for other data: with that data's grid, if it may differ.

        The grid is the data's own axes, but for levels. An axis that a task adds, such as a window's, never differs.
        """
        return self._fitted_to(trained, self.spec(schema), schema, any_resolution)

    def _fitted_to(self, trained: Spec, given: Spec, schema: Schema, any_resolution: bool) -> Spec:
        spec = trained
        if not trained.same_input(given):
            grid = set(schema.template.dims) - {schema.axis, *level_axes(schema.template)} if any_resolution else ()
            alike = (list(trained.variables), list(trained.axes)) == (list(given.variables), list(given.axes))
            if not alike or any(trained.sizes[axis] != given.sizes[axis] for axis in given.axes if axis not in grid):
                raise ConfigError(
                    f"the model was trained on {list(trained.variables)} as {dict(trained.sizes)}, "
                    f"but is given {list(given.variables)} as {dict(given.sizes)}",
                    hint="give it the same variables, in the same order and on the same grid, and shape the task alike",
                    field="data",
                )
            spec = replace(given, extras={**trained.extras, **given.extras})
        self.check_data(trained, given)
        return spec

    def with_fields(self, changes: Mapping[str, Any]) -> Self:
        """A task like this one, with some of its fields changed and all of them checked again."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**{**given, **changes})

    def defines(self, method: str) -> bool:
        return overrides(self, Task, method)

    def check_split(
        self, schema: Schema, split: str | None, field: str, sampling: Mapping[str, Any] | None = None
    ) -> None:
        """Refuse a split that has no sample; by default, one of training."""
        parsed = Sampling.of(self.training_sampling(schema) if sampling is None else sampling)
        schema.index.rows_of(split, field=field)
        with blaming(field):
            find_samples(Variables(schema.group(), parsed), split, parsed)
