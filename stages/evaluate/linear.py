"""The baseline `linear`: ridge regression from all that a model is given to all that it predicts.

A sample's inputs are one long vector: every variable at every frame that the model sees, at every point. Each target
at each lead is regressed on that vector directly, as its change from the last frame seen. So a large penalty leads
to persistence, and to the mean for a target that is never seen. Each target and lead gets the penalty that is best on
the validation split.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from pipeline import ArrayGroup, ConfigError, Prediction, Sampling, Schema, Spec, Task, axes
from stages.tensors import forcings, ridge
from stages.tensors.ridge import Floats

if TYPE_CHECKING:
    from torch import Tensor

LINEAR = "linear"
_FEWEST_SAMPLES = 128
_STAND_IN_SHARE = 0.2
_BATCH = 16

Batch = Mapping[str, "Tensor"]
Target = tuple[str, int]
"""A variable and a frame."""


class Design:
    """Which parts of a batch are the inputs, and which the targets."""

    def __init__(self, task: Task, spec: Spec, schema: Schema) -> None:
        self.arguments = task.inference_sampling(schema)
        self._sampling = sampling = Sampling.of(self.arguments)
        self._spec, self._known = spec, task.known_ahead()
        variables = schema.row_variables
        self._inputs = [name for name in spec.variables if name in variables]
        self._framed = {name for name in variables if sampling.frames and schema.window_axis in variables[name].dims}
        self.targets: list[Target] = list(itertools.product(spec.targets, sampling.ahead or (0,)))
        for name in spec.targets:
            if name not in variables or variables[name].dtype.kind != "f":
                raise _refusal(f"it predicts measured numbers, and '{name}' is a label or not in the data")
            if not sampling.ahead and (sampling.frames or name in self._inputs):
                raise _refusal(f"the task has no lead, so '{name}' would be among its own inputs")

        def size(name: str) -> int:
            framing = (schema.axis, schema.window_axis) if name in self._framed else (schema.axis,)
            return math.prod(n for dim, n in variables[name].sizes.items() if dim not in framing)

        width = sum(size(name) * (self._frames_of(name) if name in self._framed else 1) for name in self._inputs)
        if sky := spec.extras.get("forcings"):
            width += forcings.count(sky["names"]) * math.prod(sky["shape"])
        targets = sum(size(name) for name, _ in self.targets)
        self.most_samples = ridge.most_samples(width, targets)
        if self.most_samples < _FEWEST_SAMPLES:
            limit = ridge.MOST_VALUES // _FEWEST_SAMPLES
            raise _refusal(f"a sample has {width + targets:,} values with its leads, and it takes at most {limit:,}")

    def inputs(self, batch: Batch) -> list[Floats]:
        """`(sample, value)` for each variable."""
        parts = [batch[n][:, : self._frames_of(n)] if n in self._framed else batch[n] for n in self._inputs]
        if sky := self._spec.extras.get("forcings"):
            first_lead = len(self._sampling.seen)
            parts.append(forcings.on_grid(sky, batch[axes.TIME][:, first_lead : first_lead + 1]))
        return [_flat(part) for part in parts]

    def last_seen(self, batch: Batch, name: str) -> Floats | float:
        if name not in self._inputs or name not in self._framed:
            return 0.0
        return _flat(batch[name][:, len(self._sampling.seen) - 1])

    def change(self, batch: Batch, target: Target) -> Floats:
        name, frame = target
        values = batch[name][:, self._sampling.frames.index(frame)] if name in self._framed else batch[name]
        return np.asarray(_flat(values) - self.last_seen(batch, name))

    def _frames_of(self, name: str) -> int:
        return len(self._sampling.frames if name in self._known else self._sampling.seen)


class Linear:
    """The fitted regression. Without a validation split, the last fifth of the training samples stands in for one."""

    def __init__(self, design: Design, group: ArrayGroup, training: str | None, validation: str | None) -> None:
        self._design = design
        inputs, changes = _read(design, group, training)
        if validation:
            held_inputs, held_changes = _read(design, group, validation)
        else:
            cut = min(round(len(inputs[0]) * (1 - _STAND_IN_SHARE)), len(inputs[0]) - 1)
            held_inputs, held_changes = ([part[cut:] for part in parts] for parts in (inputs, changes))
            inputs, changes = ([part[:cut] for part in parts] for parts in (inputs, changes))
        if len(inputs[0]) < 2:
            raise _refusal("there are too few training samples to fit it on")
        self._means = [ridge.column_means(part) for part in inputs]
        self._scales = [ridge.spread(part - mean) for part, mean in zip(inputs, self._means, strict=True)]
        features = self._features(inputs)
        del inputs
        self._ridge = ridge.Ridge(features)
        held = self._ridge.scores(self._features(held_inputs))
        self._fits = {
            target: self._ridge.fit(change, held, held_change)
            for target, change, held_change in zip(design.targets, changes, held_changes, strict=True)
        }
        self._latest: tuple[Batch | None, Floats] = None, held

    def predict(self, batch: Batch, prediction: Prediction) -> dict[str, Tensor]:
        """For the variables and the frame of a task's prediction, in the model's space."""
        import torch

        if self._latest[0] is not batch:  # all leads of a batch share these
            self._latest = batch, self._ridge.scores(self._features(self._design.inputs(batch)))
        found = {}
        for name, truth in prediction.truth.items():
            if (name, prediction.frame) in self._fits and name not in prediction.classes:
                mean, weights = self._fits[name, prediction.frame]
                last = np.nan_to_num(self._design.last_seen(batch, name))
                found[name] = torch.from_numpy(last + mean + self._latest[1] @ weights).reshape(truth.shape)
        return found

    def _features(self, inputs: list[Floats]) -> Floats:
        """Centred at each point, and scaled by variable, so that units do not decide which input matters."""
        if [part.shape[1] for part in inputs] != [len(mean) for mean in self._means]:
            raise _refusal("the data has another grid than the one that it is fitted on")
        parts = zip(inputs, self._means, self._scales, strict=True)
        return np.concatenate([np.nan_to_num((part - mean) / scale, copy=False) for part, mean, scale in parts], axis=1)


def _read(design: Design, group: ArrayGroup, split: str | None) -> tuple[list[Floats], list[Floats]]:
    """The inputs and the changes of a split's samples; of evenly spaced ones, if there are too many to hold."""
    from pipeline import ShardedDataset

    data = ShardedDataset(
        group, split=split, batch_size=_BATCH, shuffle=False, buffer="256MB", rank=0, world_size=1, **design.arguments
    )
    every = math.ceil(len(data) * _BATCH / design.most_samples)
    if every > 1:
        message = f"the baseline `linear` takes one in {every} samples of '{split or 'the data'}', to fit in its memory"
        warnings.warn(message, stacklevel=1)
    inputs, changes = [], []
    for number, whole in enumerate(data):
        batch = {name: values[-number * _BATCH % every :: every] for name, values in whole.items()}
        if len(batch["index"]):
            inputs.append(design.inputs(batch))
            changes.append([design.change(batch, target) for target in design.targets])
    return _joined(inputs), _joined(changes)


def _joined(batches: Iterable[list[Floats]]) -> list[Floats]:
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def _flat(values: Tensor) -> Floats:
    """A copy, since the loader uses its batches again. Whatever is not finite is NaN."""
    array = values.detach().cpu().float().numpy().reshape(len(values), -1)
    return np.where(np.isfinite(array), array, np.float32(np.nan))


def _refusal(cause: str) -> ConfigError:
    return ConfigError(f"the baseline `linear` does not apply: {cause}", hint="remove it", field="baselines")
