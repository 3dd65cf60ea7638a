"""One rank's part of an evaluation."""

from __future__ import annotations

import json
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr

from pipeline import (
    ConfigError,
    DataError,
    Figures,
    JobContext,
    Metric,
    Outcome,
    Prediction,
    ShardedDataset,
    Spec,
    Step,
    StoredData,
    World,
    events,
    restore_model,
)
from stages.evaluate.climatology import Climatology
from stages.evaluate.physical import area_weights, restore
from stages.evaluate.stage import Evaluate

MODEL = "model"


def score(stage: Evaluate, context: JobContext, world: World) -> Outcome:
    training, stored = stage.input.training, context.data["data"]
    module, spec = restore_model(training.model, context.storage, context.folders["input"])
    module.to(world.device)
    _check_fits(spec, training.task.spec(stored.schema))

    def dataset(source: StoredData, split: str | None, **sampling: Any) -> ShardedDataset:
        batch_size = -(-(stage.batch_size or training.batch_size) // world.size) * world.size
        place: dict[str, Any] = {"rank": world.rank, "world_size": world.size, "storage": context.storage}
        try:
            return ShardedDataset(
                source.url,
                split=split,
                batch_size=batch_size,
                shuffle=False,
                buffer=training.buffer,
                **place,
                **sampling,
            )
        except ConfigError as error:
            error.field = "split"
            raise

    def counted(data: ShardedDataset, unit: str) -> Iterator[Mapping[str, torch.Tensor]]:
        for number, batch in enumerate(data, start=1):
            if len(batch["index"]):
                yield batch
            world.emit(events.Progress(context.name, unit, number, len(data)))

    sampling = training.task.sampling(stored.schema)
    data = dataset(stored, stage.scored_split(stored.schema.index), **sampling)
    climatology, windowed = None, bool(sampling.get("window") or sampling.get("lead"))
    if past := context.data.get("training_data"):
        steps = dataset(
            past, training.splits(past.schema.index)[0], variables=spec.targets, window=1 if windowed else None
        )
        parts = (
            part
            for batch in counted(steps, "batches of climatology")
            for part in restore(
                past, batch, 0, {name: batch[name][:, 0] if windowed else batch[name] for name in spec.targets}
            )
        )
        climatology = Climatology(parts, past.schema.axis, world)
    tally = _Tally(stage.metrics, stored.schema.axis)
    task, step = training.task, Step(spec, training.seed)
    own = Figures(task.reducers())
    torch.manual_seed(training.seed + world.rank)
    for batch in counted(data, "batches"):
        tally.samples += len(batch["index"])
        with torch.set_grad_enabled(task.needs_gradients):
            if task.defines("evaluation_step") or not task.defines("predict"):
                own.add(task.evaluation_step(module, world.place(batch), step), len(batch["index"]))
            prediction = task.predict(module, world.place(batch), step) if task.defines("predict") else None
        for truth, forecasts in _forecasts(stage, stored, batch, prediction, climatology) if prediction else ():
            tally.add(truth, forecasts)
    outcome = tally.finish(world, stored.chain.stops_at or "physical")
    if reported := own.take(world):
        shown = {name: value if math.isfinite(value) else None for name, value in reported.items()}
        rows = [*outcome.details["scores"], {"variable": "task", "units": "", "by": MODEL, "figures": shown}]
        outcome = Outcome({**reported, **outcome.metrics}, {**outcome.details, "scores": rows})
    if world.rank == 0:
        figures = {name: value if math.isfinite(value) else None for name, value in outcome.metrics.items()}
        context.write("scores.json", json.dumps({"metrics": figures, **outcome.details}, indent=2).encode())
    return outcome


def _check_fits(trained: Spec, given: Spec) -> None:
    if not trained.same_input(given):
        raise ConfigError(
            f"the model was trained on {list(trained.variables)} as {dict(trained.sizes)}, "
            f"but the data gives {list(given.variables)} as {dict(given.sizes)}",
            hint="fetch the same variables, in the same order and on the same grid",
            field="data",
        )


def _forecasts(
    stage: Evaluate,
    stored: StoredData,
    batch: Mapping[str, torch.Tensor],
    prediction: Prediction,
    climatology: Climatology | None,
) -> Iterator[tuple[xr.Dataset, dict[str, xr.Dataset]]]:
    """The truth in physical units, with the model's and each baseline's forecast of it."""
    streams = {MODEL: restore(stored, batch, prediction.frame, prediction.predicted)}
    if "persistence" in stage.baselines:
        if prediction.latest is None:
            raise ConfigError("this task has no last state to persist", hint="remove `persistence`", field="baselines")
        streams["persistence"] = restore(stored, batch, prediction.latest_frame, prediction.latest)
    for truth in restore(stored, batch, prediction.frame, prediction.truth):
        forecasts = {who: next(stream) for who, stream in streams.items()}
        yield truth, {**forecasts, "climatology": climatology.like(truth)} if climatology else forecasts


class _Tally:
    """Sums by forecaster, variable and metric."""

    def __init__(self, metrics: Sequence[Metric], axis: str) -> None:
        self._metrics, self._axis = metrics, axis
        self._sums: dict[tuple[str, str, int], Any] = {}
        self._units: dict[str, str] = {}
        self._points: Counter[tuple[str, str]] = Counter()
        self.samples = 0

    def add(self, truth: xr.Dataset, forecasts: Mapping[str, xr.Dataset]) -> None:
        for name in [str(name) for name, array in truth.data_vars.items() if self._axis in array.dims]:
            array = truth[name].transpose(self._axis, ...)
            self._units[name] = str(array.attrs.get("units", ""))
            weights = np.where(np.isfinite(array.values), area_weights(array), 0.0)
            for who, forecast in forecasts.items():
                values = forecast[name].transpose(*array.dims).values
                known = (weights > 0) & np.isfinite(values)
                # A baseline has no value where its own input is missing. A model may not skip points.
                if who == MODEL and (skipped := np.count_nonzero(weights) - np.count_nonzero(known)):
                    raise DataError(
                        f"the model predicts NaN or infinity at {skipped:,} points of '{name}' that have a truth"
                    )
                self._points[name, who] += int(np.count_nonzero(known))
                arrays = [np.where(known, part, 0.0).astype(np.float64) for part in (values, array.values, weights)]
                for i, metric in enumerate(self._metrics):
                    self._sums[who, name, i] = self._sums.get((who, name, i), 0) + np.array(
                        metric.sums(*arrays), np.float64
                    )

    def finish(self, world: World, space: str) -> Outcome:
        shares = world.gather((self.samples, self._sums, self._units))
        units = {name: unit for _, _, part in shares for name, unit in part.items()}
        metrics: dict[str, float] = {"samples": sum(samples for samples, _, _ in shares)}
        rows: dict[tuple[str, str], dict[str, Any]] = {}
        for key in dict.fromkeys(key for _, sums, _ in shares for key in sums):
            who, name, metric = key[0], key[1], self._metrics[key[2]]
            value = metric.score(np.sum([sums[key] for _, sums, _ in shares if key in sums], axis=0).tolist())
            metrics[f"{name}/{metric.name}" if who == MODEL else f"{who}/{name}/{metric.name}"] = value
            row = rows.setdefault((name, who), {"variable": name, "units": units[name], "by": who, "figures": {}})
            row["figures"][metric.name] = value if math.isfinite(value) else None
        points = sum(world.gather(self._points), Counter[tuple[str, str]]())
        for (name, who), row in rows.items():
            row["points"] = points[name, who]
            if world.rank == 0 and points[name, who] != points[name, MODEL]:
                counts = f"{points[name, who]:,} of the {points[name, MODEL]:,} points of '{name}'"
                warnings.warn(
                    f"{who} has a value at only {counts}, so its scores are not the model's peers", stacklevel=1
                )
        return Outcome(metrics, {"space": space, "scores": list(rows.values())})
