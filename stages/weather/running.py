"""What `masked_tokens` does with a model and a batch: its loss on a crop, and its predictions on the whole grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pipeline import ConfigError, Loss, Mosaic, Prediction, Spec, Step, Tiling, devices
from stages import losses
from stages.tensors import channels
from stages.tensors.tokens import from_tokens, to_tokens
from stages.weather.fields import FieldOptions, Grid, layouts
from stages.weather.masks import Draw, Mask
from stages.weather.samples import Samples, Tokens, restored

Batch = Mapping[str, Tensor]


class Masking(Protocol):
    """The part of the task `MaskedTokens` that these functions use. The task explains each member."""

    @property
    def loss(self) -> Loss: ...
    @property
    def overlap(self) -> int: ...
    @property
    def masks(self) -> tuple[Mask, ...]: ...
    @property
    def common_token(self) -> list[int]: ...
    @property
    def slices(self) -> int: ...
    @property
    def hidden_steps(self) -> list[int]: ...
    def shown_around(self, frame: int) -> tuple[list[int], list[int]]: ...
    def options(self, name: str) -> FieldOptions: ...
    def baseline_names(self) -> Sequence[str]: ...


def calibrate(spec: Spec, batches: Iterator[Batch]) -> Spec:
    samples = (Samples.of(batch, spec).fields for batch in batches)
    changes = channels.usual_changes({name: values.diff(dim=2) for name, values in own.items()} for own in samples)
    return replace(spec, extras={**spec.extras, "change": changes})


def loss(task: Masking, model: torch.nn.Module, batch: Batch, step: Step) -> tuple[Tensor, Any, dict[str, Any]]:
    spec, fields = step.spec, layouts(step.spec)
    samples = Samples.of(batch, spec).padded(*spec.shape[1:])
    given, found = _forward(model, samples, _draws(task, task.masks, batch, step), step)
    total: Any = 0
    count: Any = 0
    figures = {}
    for name, members in found.items():
        layout, wanted = fields[name], given[name].wanted
        target = devices.chosen(to_tokens(samples.fields[name], layout.token), wanted)
        area = samples.area(layout)
        usual_area = area.mean(tuple(range(1, area.ndim)), keepdim=True).expand_as(area)
        area, usual_area = devices.chosen(area, wanted), devices.chosen(usual_area, wanted)
        own = losses.total(task.loss.with_spec(spec), members, target, area, usual_area=usual_area)
        figures[f"{name}/loss"] = own
        # A field counts by its weight, not by its levels or its rate. Dividing by what it selects on average,
        # rather than in this part of the batch, keeps the sums the same however the ranks share that.
        share = sum(mask.share(name, task.slices) for mask in task.masks) / len(task.masks)
        if usual := share * len(layout.levels) * math.prod(spec.shape):
            weight = task.options(name).weight / usual
            total, count = total + weight * own[0], count + weight * own[1]
    return total, count, figures if len(figures) > 1 else {}


def predictions(task: Masking, model: torch.nn.Module, batch: Batch, step: Step) -> Iterator[Prediction]:
    fields, grid, samples = layouts(step.spec), Grid(**step.spec.extras["grid"]), Samples.of(batch, step.spec)
    members, wanted = _on_tiles(task, model, samples, batch, step)
    # Where a field never has a value, as the sea's temperature on land, there is nothing to predict.
    exists = {name: samples.fields[name].isfinite().any(2) for name in members}

    def stored(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: restored(own, fields[name], grid) for name, own in values.items()}

    for place, frame in enumerate(task.hidden_steps):
        counts = {name: wanted[name][:, :, place] & exists[name] for name in members}
        truth = {name: samples.fields[name][:, :, frame].where(counts[name], math.nan) for name in members}
        predicted = {name: own[:, :, :, place].where(counts[name], math.nan) for name, own in members.items()}
        several = any(len(own) > 1 for own in predicted.values())
        before, after = task.shown_around(frame)
        baselines = {
            which: stored({name: _through(samples.fields[name], before[-n:] + after[:n], frame) for name in members})
            for n, which in enumerate(task.baseline_names(), start=1)
        }
        yield Prediction(
            stored({name: own.transpose(0, 1) if several else own[0] for name, own in predicted.items()}),
            stored(truth),
            frame=frame,
            initial=before[-1] if before else None,
            members=several,
            baselines=baselines,
        )


def _on_tiles(
    task: Masking, model: torch.nn.Module, samples: Samples, batch: Batch, step: Step
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each target's `(member, batch, level, hidden step, lat, lon)`, and without `member` where it was masked."""
    grid, size, device = Grid(**step.spec.extras["grid"]), step.spec.shape[1:], samples.lat.device
    steps = devices.send(task.hidden_steps, device)
    overlap = [task.overlap * points for points in task.common_token[1:]]
    rows = Tiling(size[0], overlap[0]).stretches(grid.shape[0])
    columns = Tiling(size[1], overlap[1], wraps=grid.wraps).stretches(grid.shape[1])
    lengths = {"lat": grid.shape[0], "lon": grid.shape[1]}
    members, masked = Mosaic(lengths), Mosaic(lengths)
    for row, column in itertools.product(rows, columns):
        origin = torch.tensor([row.points[0], column.points[0]]).expand(len(samples.lat), 2)
        part = samples.cut(row.points, column.points).padded(*size)
        draws = _draws(task, task.masks[:1], {**batch, "origin": origin}, step)
        given, found = _forward(model, part, draws, step)
        for name, predicted in found.items():
            spread = predicted.new_zeros(len(predicted), *given[name].values.shape)
            spread[:, given[name].wanted] = predicted
            # BERT selects some tokens and leaves them as they are. Copying those out is no prediction.
            spoiled = devices.send(np.stack([draw.spoiled for draw in draws[name]]), device)
            for mosaic, tokens in ((members, spread), (masked, spoiled[..., None, None, None].expand_as(spread[0]))):
                hidden = from_tokens(tokens, 3).index_select(-3, steps)
                # Members are never blended: each point comes from one tile.
                mosaic.add(name, hidden, list(lengths), {"lat": row, "lon": column}, blended=False)
    names = step.spec.targets
    return {name: members.wholes[name] for name in names}, {name: masked.wholes[name] for name in names}


def _draws(task: Masking, masks: Sequence[Mask], batch: Batch, step: Step) -> dict[str, list[Draw]]:
    """For each field that is masked, by one of the masks for each sample."""
    chosen = [(masks[int(own.integers(len(masks)))], int(own.integers(2**63))) for own in step.generators(batch)]
    return {
        name: [mask.draw(name, layout, task.slices, (seed, number)) for mask, seed in chosen]
        for number, (name, layout) in enumerate(layouts(step.spec).items(), start=1)
        if layout.role != "prescribed"
    }


def _forward(
    model: torch.nn.Module, samples: Samples, draws: Mapping[str, Sequence[Draw]], step: Step
) -> tuple[dict[str, Tokens], dict[str, Tensor]]:
    """What the model is given, and what it makes of each target."""
    given = samples.tokens(step.spec, draws)
    output, found = model(given), dict[str, Tensor]()
    for name in step.spec.targets:
        own = output.get(name) if isinstance(output, Mapping) else None
        shape = (int(devices.on_host(given[name].wanted).sum()), *given[name].values.shape[-3:])
        # Anything else could broadcast against its target, and train on nonsense without a word.
        if not isinstance(own, Tensor) or own.shape[1:] != shape or any(len(own) != len(x) for x in found.values()):
            got = tuple(own.shape) if isinstance(own, Tensor) else "no tensor"
            raise ConfigError(
                f"the model returned {got} for '{name}'",
                hint=f"return a dict with (member, wanted token, *size) for each target, here (members, *{shape})",
                field="model",
            )
        found[name] = own.float()
    return given, found


def _through(values: Tensor, steps: list[int], frame: int) -> Tensor:
    """The polynomial in time through some steps of `(batch, level, time, lat, lon)`, at `frame`."""
    first, *others = (
        values[:, :, step] * math.prod((frame - other) / (step - other) for other in steps if other != step)
        for step in steps
    )
    return sum(others, first)
