"""`evaluate`: scores a trained model on held-out data, or a store of forecasts against one of the truth."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from pipeline import (
    ConfigError,
    DataStage,
    Index,
    JobContext,
    Metric,
    Outcome,
    Rows,
    Schema,
    Stage,
    Trained,
    events,
    launch,
    suggest,
)
from stages.arguments.options import Options
from stages.evaluate.climatology import Climatology
from stages.evaluate.foreign import Pairing
from stages.evaluate.tally import EVERYWHERE
from stages.metrics import RMSE
from stages.trained import outputs
from stages.trained.job import Inference, before_loss

if TYPE_CHECKING:
    from pipeline import World

PERSISTENCE, CLIMATOLOGY = "persistence", "climatology"


class Plan(Options):
    """The fields for which a task may have defaults."""

    metrics: tuple[Metric, ...] = (RMSE(),)
    baselines: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    save: bool = False

    @property
    def needs_climatology(self) -> bool:
        return CLIMATOLOGY in self.baselines or any(metric.needs_climatology for metric in self.metrics)


class Evaluate(Inference):
    """Scores in physical units, by variable, lead, level and region, weighted by cos(latitude) where there is one.

    Each sample counts once, on any number of ranks. Points where the truth is missing do not count.
    """

    version: ClassVar[int] = 2

    input: Trained | DataStage
    """The train stage, or another that leaves a model, whose `resources` are the default ones. Or a data stage
    of forecasts that were made elsewhere, whose rows are initial times."""
    data: DataStage | None = None
    """By default the train stage's input. Other data is prepared as that was, with the same statistics.
    For stored forecasts, the truth."""
    metrics: Annotated[tuple[Metric, ...], Field(min_length=1)] | None = None
    """By default the task's, else `rmse`."""
    baselines: tuple[str, ...] | None = None
    """`persistence`, `climatology`, and any that the task supplies."""
    regions: dict[str, dict[str, tuple[FiniteFloat, FiniteFloat]]] = Field(default_factory=dict)
    """Parts of the grid to score as well: `{tropics: {lat: [-20, 20]}}`."""
    by: tuple[str, ...] | None = None
    """Labels of the samples whose values are scored apart as well: `system`, `time.season`."""
    climatology: Climatology | None = None
    """By default the training split's is computed here."""
    save: bool | None = None
    """Also write every sample's prediction and truth, as `predict` does."""
    variables: dict[str, str] | None = None
    """For stored forecasts: the variable of the truth that each is scored on. By default, those named alike."""
    align: Literal["exact", "start"] = "exact"
    """For stored forecasts: `start` if the truth holds means that are labelled by the start of their period."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        stored = isinstance(self.input, DataStage)
        for field in ("task", "save", "batch_size") if stored else ("variables", "align"):
            if getattr(self, field) != type(self).model_fields[field].default:
                kind = "a trained model" if stored else "stored forecasts"
                raise ConfigError(f"`{field}` applies only where `input` is {kind}", hint="remove it", field=field)
        if stored and self.data is None:
            hint = "give a train stage as `input`; or, to score stored forecasts, their truth as `data`"
            raise ConfigError("`input` is a data stage, not a model", hint=hint, field="input")
        if EVERYWHERE in self.regions:
            hint = "choose another name; the whole grid is always scored"
            raise ConfigError(f"'{EVERYWHERE}' cannot name a region", hint=hint, field="regions")
        plan, known = self.plan, [PERSISTENCE, CLIMATOLOGY, *(() if stored else self.used_task.baseline_names())]
        for name in set(plan.baselines) - set(known):
            hint = suggest(name, known, "baselines")
            raise ConfigError(f"there is no baseline '{name}' for this task", hint=hint, field="baselines")
        for field, names in (
            ("metrics", [m.name for m in plan.metrics]),
            ("baselines", plan.baselines),
            ("by", plan.by),
        ):
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ConfigError(f"'{repeated[0]}' is listed twice", hint="remove one", field=field)
        if not stored:
            outputs.check_training(self.metrics or (), self.used_task, self.training.model)
        if self.climatology and not plan.needs_climatology:
            hint = "add the baseline `climatology` or the metric `acc`"
            raise ConfigError("nothing here uses a climatology", hint=hint, field="climatology")
        return self

    @property
    def plan(self) -> Plan:
        given = {name: value for name in Plan.model_fields if (value := getattr(self, name)) is not None}
        return Plan.model_validate({**(self.used_task.scoring() if isinstance(self.input, Trained) else {}), **given})

    def inputs(self) -> Mapping[str, Stage]:
        found: dict[str, Stage] = {"input": self.input, **({CLIMATOLOGY: self.climatology} if self.climatology else {})}
        if isinstance(self.input, DataStage) and self.data:
            return {**found, "data": self.data}
        found["data"] = data = self.prepared
        if truth := before_loss(data):
            found["truth"] = truth
        if self.plan.needs_climatology and not self.climatology:
            found["past"] = before_loss(self.training.input) or self.training.input
        return found

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        if isinstance(self.input, DataStage):
            return super().rows_used(indexes)
        used = {"data": indexes["data"].rows_of(self.used_split(indexes["data"]))}
        if "truth" in indexes:
            used["truth"] = used["data"]
        if index := indexes.get("past"):
            used["past"] = index.rows_of(self.training.splits(index)[0])
        return used

    def check(self, schemas: Mapping[str, Schema]) -> None:
        if isinstance(self.input, DataStage):
            pairing = Pairing(schemas["input"], schemas["data"], self.variables)
            schemas["data"].index.rows_of(self.used_split(schemas["data"].index))
            outputs.check_needs(self.plan.metrics, ("members",) if pairing.member else (), "the store of forecasts")
            if PERSISTENCE in self.plan.baselines and not pairing.lead:
                hint = "remove `persistence`, or name their axis of leads `lead`"
                raise ConfigError("the forecasts have no leads", hint=hint, field="baselines")
            return
        task, schema = self.used_task, schemas["data"]
        task.check_split(schema, self.used_split(schema.index), "split", task.inference_sampling(schema))
        if self.plan.save:
            self.check_whole(schema, "save")
        asked = [name for name in (*Plan.model_fields, "regions") if getattr(self, name)]
        if asked and not task.defines("predict"):
            hint = f"define `predict` on the task, or remove `{asked[0]}` to get the figures of its evaluation step"
            raise ConfigError(f"{type(task).__name__} makes no predictions to score", hint=hint, field=asked[0])

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        return launch(partial(_score, self, context), self.used_resources, emit)


def _score(stage: Evaluate, context: JobContext, world: World) -> Outcome:
    from stages.evaluate.scoring import score, score_store

    return (score if isinstance(stage.input, Trained) else score_store)(stage, context, world)
