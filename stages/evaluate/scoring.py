"""One rank's part of an evaluation."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from pipeline import (
    ConfigError,
    Figures,
    Geometry,
    JobContext,
    Labeller,
    Model,
    Outcome,
    Prediction,
    Predictor,
    Sampling,
    ShardedDataset,
    Spec,
    Step,
    Task,
    World,
    events,
    mix,
    pictures,
)
from stages.coordinates import images
from stages.evaluate import results
from stages.evaluate.climatology import Normals, average
from stages.evaluate.details import Details
from stages.evaluate.drawing import Examples, draw
from stages.evaluate.evaluation import CLIMATOLOGY, PERSISTENCE, Evaluation
from stages.evaluate.foreign import ForeignFrames
from stages.evaluate.given import Given
from stages.evaluate.labels import Labelling
from stages.evaluate.linear import LINEAR, Design, Linear
from stages.evaluate.pairing import Pairing, as_it_is
from stages.evaluate.tally import MODEL, SAMPLE, Arrays, Frame, Sums, Tally
from stages.predict.writing import write
from stages.tensors.ports import Forecaster
from stages.trained.job import Truth
from stages.trained.stores import FrameReader

Batch = Mapping[str, torch.Tensor]


def score(stage: Evaluation, context: JobContext, world: World) -> Outcome:
    """Score a trained model. A task's own evaluation step gives figures too, unless it says how to be scored."""
    scoring, stored = stage.scoring, context.data["data"]
    module, spec = stage.restore(context, world.device, stored.schema)
    task, step = stage.used_task, Step(spec, stage.training.seed)
    sampling = stage.used_sampling(stored.schema)
    data = _dataset(stage, context, world, task.inference_sampling(stored.schema))
    if "past" in context.data:
        _average_past(stage, context, world, spec.targets, sampling)
    normals = _normals(stage, context)
    geometry = Geometry.of(spec)
    frames = _Frames(stage, context, sampling, normals, is_one_image=bool(geometry and geometry.along))
    tally, examples = Tally(scoring.metrics, stage.regions, scoring.by, bool(sampling.crop)), Examples()
    tally.sums.ledger.in_sequence = frames.labels.in_sequence
    linear = _linear(stage, context, spec) if stage.fits_linear else None
    figures, predicts = Figures(task.reducers()), task.defines("predict")
    has_figures = not predicts or (task.defines("evaluation_step") and not task.defines("scoring"))
    cropped = bool(geometry and geometry.crop)
    predict = _predicting(module, task, step, stage.used_split(stored.schema.index), context, world)
    details = Details() if stage.detail else None
    torch.manual_seed(stage.training.seed + world.rank)

    def take_figures(batch: Batch) -> None:
        given = task.training_batch(world.place(batch), step) if cropped else world.place(batch)
        figures.add(task.evaluation_step(module, given, step), len(batch["index"]))

    def take_scores(batch: Batch, is_first: bool) -> None:
        for prediction in predict(batch):
            if details:
                details.add(batch["index"], prediction)
            if linear:
                baselines = {**prediction.baselines, LINEAR: linear.predict(batch, prediction)}
                prediction = replace(prediction, baselines=baselines)
            for part, frame in enumerate(frames.of(batch, prediction)):
                tally.add(frame)
                if is_first and part == 0:
                    examples.add(frame)

    if has_figures and cropped:  # the task's step takes crops, as in a validation
        with torch.set_grad_enabled(task.needs_gradients):
            for batch in _dataset(stage, context, world, task.training_sampling(stored.schema)):
                if len(batch["index"]):
                    take_figures(batch)
    for number, batch in enumerate(data, start=1):
        count = len(batch["index"])  # the last batch may leave a rank none
        tally.sums.samples += count
        with torch.set_grad_enabled(task.needs_gradients):
            if count and has_figures and not cropped:
                take_figures(batch)
            if count and predicts:
                take_scores(batch, is_first=world.rank == 0 and number == 1)
        if stage.metrics:
            tally.check_metrics()
        world.emit(events.Progress(context.name, "batches", number, len(data)))
    if normals:
        normals.warn_of_unseen(world)
    if details:
        details.write(task, context, world)
    if scoring.save:
        write(stage, context, world, "/predictions.zarr", truth=Truth(context))
    outcome = _conclude(stage, context, world, tally, examples, stored.chain.space, figures.take(world), predicts)
    if linear:
        _advise_linear(stage.training.model, spec, outcome.metrics)
    return outcome


def score_store(stage: Evaluation, context: JobContext, world: World) -> Outcome:
    """Score forecasts that were made elsewhere."""
    scoring, truth = stage.scoring, context.data["data"]
    pairing = Pairing(context.data["input"].schema, truth.schema, stage.variables, stage.interpolation)
    if scoring.needs_climatology and not stage.climatology:
        index, reader = truth.schema.index, FrameReader(as_it_is(truth), context.storage)
        rows = index.rows_of("train" if "train" in index.splits else None)
        average(reader, rows, list(pairing.variables.values()), False, context, world)
    normals = _normals(stage, context)
    frames = ForeignFrames(stage, context, world, pairing, normals)
    tally, examples = Tally(scoring.metrics, stage.regions, scoring.by), Examples()
    tally.sums.ledger.in_sequence = frames.in_sequence
    tally.sums.samples = 0 if world.rank else len(frames.rows)
    for number, (frame, is_first) in enumerate(frames, start=1):
        tally.add(frame)
        if stage.metrics and number >= len(pairing.leads):
            tally.check_metrics()
        if is_first:
            examples.add(frame)
    if normals:
        normals.warn_of_unseen(world)
    return _conclude(stage, context, world, tally, examples, "physical", {})


def _conclude(
    stage: Evaluation,
    context: JobContext,
    world: World,
    tally: Tally,
    examples: Examples,
    space: str,
    figures: Mapping[str, float],
    predicts: bool = True,
) -> Outcome:
    """Bring the ranks' sums together; the first writes the files."""
    shares = world.gather(tally.sums)
    if world.rank:
        return Outcome()
    metrics = stage.scoring.metrics
    sums = Sums.merged(shares, metrics)
    scored = results.scored(sums, metrics, stage.metrics is not None, stage.confidence) if predicts else []
    outcome = results.publish(context, sums, scored, space, figures)
    pictures.save(context, draw(scored, examples))
    return outcome


def _predicting(
    module: torch.nn.Module, task: Task, step: Step, split: str | None, context: JobContext, world: World
) -> Callable[[Batch], Iterator[Prediction]]:
    stored = context.data["data"]
    if not Predictor.looks_beyond_rows(task, step, stored.schema):
        return lambda batch: task.predictions(module, world.place(batch), step)
    group, rows = stored.open(context.storage), stored.schema.index.rows_of(split)
    predictor = Predictor(module, task, step, stored.schema, stored.chain, group, None, world.device, among=rows)
    return lambda batch: predictor.predictions(batch["index"].numpy(), None)


def _dataset(stage: Evaluation, context: JobContext, world: World, sampling: Mapping[str, Any]) -> ShardedDataset:
    stored = context.data["data"]
    try:
        return ShardedDataset(
            stored.open(context.storage),
            split=stage.used_split(stored.schema.index),
            batch_size=-(-stage.used_batch_size(stored.schema) // world.size) * world.size,
            shuffle=False,
            buffer=stage.training.buffer,
            rank=world.rank,
            world_size=world.size,
            **sampling,
        )
    except ConfigError as error:
        error.field = "split"
        raise


def _linear(stage: Evaluation, context: JobContext, spec: Spec) -> Linear:
    """Every rank fits the same one, which spares them waiting for each other."""
    past = context.data["fit"]
    design = Design(stage.used_task, spec, past.schema)
    return Linear(design, past.open(context.storage), *stage.training.splits(past.schema.index))


def _advise_linear(model: Model, spec: Spec, scores: Mapping[str, float]) -> None:
    """A built-in forecaster that loses to the regression can take it in."""
    if not isinstance(model, Forecaster) or model.linear or model.obstacle_to_linear(spec):
        return
    for name in spec.targets:
        if scores.get(f"{name}/rmse", 0) > scores.get(f"{LINEAR}/{name}/rmse", np.inf):
            advice = "give the model `linear: true`, and it starts from that regression"
            warnings.warn(f"the model loses to the baseline `linear` in '{name}': {advice}", stacklevel=1)
            return


def _average_past(
    stage: Evaluation, context: JobContext, world: World, targets: Sequence[str], sampling: Sampling
) -> None:
    """Write the training split's climatology into the job's folder."""
    reader = FrameReader(context.data["past"], context.storage)
    index = reader.stored.schema.index
    names = [name for name in reader.quantities if name in targets and "truth" not in context.data]
    rows = index.rows_of(stage.training.splits(index)[0])
    average(reader, rows, names or reader.quantities, bool(sampling.frames), context, world)


def _normals(stage: Evaluation, context: JobContext) -> Normals | None:
    """The climatology that the stage is given, or else the one that it has written, if it needs any."""
    if not stage.scoring.needs_climatology:
        return None
    return Normals(context.storage, context.folders.get(CLIMATOLOGY, context.folder))


class _Frames:
    """Puts predictions beside their truth and the baselines, in physical units."""

    def __init__(
        self, stage: Evaluation, context: JobContext, sampling: Sampling, normals: Normals | None, is_one_image: bool
    ) -> None:
        """The data `is_one_image` if crops run along its rows."""
        self._is_one_image = is_one_image
        self._masks_suffice = all(getattr(metric, "needs", None) == "masks" for metric in stage.scoring.metrics)
        self._stored, self._baselines, self._normals = context.data["data"], stage.scoring.baseline_names, normals
        reader, schema = FrameReader(self._stored, context.storage), self._stored.schema
        rows = sum(map(len, schema.index.rows_of(stage.used_split(schema.index))))
        self.labels = Labelling(reader, stage.scoring.by, stage.confidence, rows, schema.window_axis != schema.axis)
        self._given = Given(context, reader)
        self._truth = Truth(context)
        self._crop = sampling.crop
        self._unit = Labeller.lead_unit(self._stored.schema)
        self._persisted: tuple[Any, Arrays] = (None, {})
        if self._truth.lossy and self._crop:
            raise ConfigError("crops of an encoded grid cannot be compared with the truth", field="input")

    def of(self, batch: Batch, prediction: Prediction) -> Iterator[Frame]:
        """One frame; with crops, one for each sample, since each lies elsewhere."""
        if not self._crop:
            yield self._frame(batch, prediction, None)
            return
        sizes = self._stored.schema.template.sizes
        for i, origin in enumerate(batch["origin"].tolist()):
            box = {d: (at + np.arange(n)) % sizes[d] for (d, n), at in zip(self._crop.items(), origin, strict=True)}
            alone = replace(
                prediction,
                predicted=_one(prediction.predicted, i),
                truth=_one(prediction.truth, i),
                baselines={who: _one(tensors, i) for who, tensors in prediction.baselines.items()},
            )
            yield self._frame(_one(batch, i), alone, box)

    def _frame(self, batch: Batch, prediction: Prediction, box: Mapping[str, Any] | None) -> Frame:
        steps = batch["offset"].numpy().copy() if "offset" in batch else None
        samples = Labeller(self._stored.schema, self._stored.chain, batch["index"].numpy().copy(), steps, box)
        places = [samples.rows, *([] if steps is None else [steps]), *(points[0] for points in (box or {}).values())]
        probabilities = prediction.background is None or not self._masks_suffice
        forecasts: dict[str, Arrays] = {MODEL: samples.predicted(prediction, probabilities)}
        truth = self._truth(samples, prediction, list(forecasts[MODEL]))
        if self._is_one_image:  # a score by sample is then not of each line of pixels
            name = xr.Variable(SAMPLE, np.full(len(samples.rows), "all"))
            truth = {variable: array.assign_coords({images.NAME: name}) for variable, array in truth.items()}
        normal = self._normals.like(truth) if self._normals else {}
        lead = None if prediction.initial is None else (prediction.frame - prediction.initial) * self._unit
        initial = samples.places(prediction.frame if prediction.initial is None else prediction.initial)[0]
        for who in self._baselines:
            if who in prediction.baselines:
                as_predicted = replace(prediction, predicted=prediction.baselines[who], members=False)
                forecasts[who] = samples.predicted(as_predicted)
            elif who == CLIMATOLOGY:
                forecasts[who] = {name: array for name, array in normal.items() if name not in prediction.classes}
            elif who == PERSISTENCE and prediction.initial is not None:
                names = self._truth.stored_names(prediction, list(truth))
                key = mix(*places, prediction.initial).tobytes(), names
                if self._persisted[0] != key:  # all leads of a batch persist the same
                    self._persisted = key, self._truth.reader.labelled(samples, prediction.initial, names)
                forecasts[who] = self._persisted[1]
            elif self._given.has(who):
                forecasts[who] = self._given.like(who, truth, samples, prediction.frame, initial, lead)
            else:
                cause = "last state to persist" if who == PERSISTENCE else f"baseline '{who}' in its predictions"
                raise ConfigError(f"this task has no {cause}", hint=f"remove `{who}`", field="baselines")
            if not forecasts[who]:
                raise ConfigError(f"{who} has nothing to say of {list(truth)}", hint="remove it", field="baselines")
        columns, units = self.labels.columns(samples.places(prediction.frame)[0]), self.labels.units(initial)
        return Frame(truth, forecasts, mix(*places, prediction.frame), lead, normal, batch, columns, units)


def _one(tensors: Batch, sample: int) -> Batch:
    return {name: tensor[sample : sample + 1] for name, tensor in tensors.items()}
