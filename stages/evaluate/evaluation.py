"""What is to be scored, on which data and against what."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from pipeline import ConfigError, DataStage, Index, Metric, Rows, Schema, Stage, Trained, name_of, suggest
from stages.arguments.options import Options, check_distinct
from stages.arguments.variables import row_data
from stages.evaluate.bootstrap import Confidence
from stages.evaluate.climatology import Climatology
from stages.evaluate.given import PREFIX
from stages.evaluate.labels import REGION, Grouping, check_labels, names_in
from stages.evaluate.ledger import EVERYWHERE
from stages.evaluate.linear import LINEAR, Design
from stages.evaluate.pairing import Pairing
from stages.evaluate.stations import Interpolation
from stages.evaluate.tally import MODEL
from stages.metrics import RMSE
from stages.predict.rows import Predictions
from stages.trained import outputs
from stages.trained.job import Inference, before_loss

PERSISTENCE, CLIMATOLOGY = "persistence", "climatology"
Baseline = Literal["persistence", "climatology", "linear"] | str | DataStage
"""In a catalog, those three words keep their meaning even where a stage has such a name."""
_ONLY_FOR_MODELS = ("task", "save", "detail", "batch_size")
_ONLY_FOR_STORES = ("variables", "align", "interpolation")


class Scoring(Options):
    """The fields for which a task may have defaults."""

    metrics: tuple[Metric, ...] = (RMSE(),)
    baselines: tuple[Baseline, ...] = ()
    by: tuple[Grouping, ...] = ()
    save: bool = False

    @property
    def baseline_names(self) -> list[str]:
        return [own if isinstance(own, str) else _title(own) for own in self.baselines]

    @property
    def needs_climatology(self) -> bool:
        return CLIMATOLOGY in self.baselines or any(metric.needs_climatology for metric in self.metrics)


def _title(stage: Stage) -> str:
    """Predictions go by the name of their job."""
    return name_of(stage.job if isinstance(stage, Predictions) else stage)


def _confidence(value: Any) -> Any:
    if str(value).lower() in ("true", "false"):
        return {} if str(value).lower() == "true" else None
    return {"level": value} if isinstance(value, str | float) else value


class Evaluation(Inference):
    """The fields of `evaluate`, and all that it works out before it runs."""

    input: Trained | DataStage
    """The train stage, or another that leaves a model, whose `resources` are the default ones. Or a data stage
    of forecasts that were made elsewhere, whose rows are initial times."""
    data: DataStage | None = None
    """By default the train stage's input. Other data is prepared as that was, with the same statistics.
    For stored forecasts, the truth."""
    metrics: Annotated[tuple[Metric, ...], Field(min_length=1)] | None = None
    """By default the task's, else `rmse`."""
    baselines: tuple[Baseline, ...] | None = None
    """`persistence`, `climatology`, `linear`, any that the task supplies, a variable of the data, or a data stage."""
    regions: dict[str, dict[str, tuple[FiniteFloat, FiniteFloat]]] = Field(default_factory=dict)
    """Parts of the grid to score as well: `{tropics: {lat: [-20, 20]}}`."""
    by: tuple[Grouping, ...] | None = None
    """Labels of the samples whose values are scored apart as well: `system`, `time.season`. A list among them
    crosses its labels, and may hold `region`: `[[region, time.season]]`."""
    confidence: Annotated[Confidence | None, BeforeValidator(_confidence)] = None
    """Give each score an interval, by a block bootstrap. `true`, a level such as 0.9, or all the settings."""
    climatology: Climatology | None = None
    """By default the training split's is computed here."""
    save: bool | None = None
    """Also write every sample's prediction and truth, as `predict` does."""
    detail: bool = False
    """Also write them as text, in files that the task has for it: for atoms, those of `dp test --detail-file`."""
    variables: dict[str, str] | None = None
    """For stored forecasts: the variable of the truth that each is scored on. By default, those named alike."""
    align: Literal["exact", "start"] = "exact"
    """For stored forecasts: `start` if the truth holds means that are labelled by the start of their period."""
    interpolation: Interpolation = "nearest"
    """For stored forecasts whose truth is at stations: how the grid's value there is found."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        stored = isinstance(self.input, DataStage)
        for field in _ONLY_FOR_MODELS if stored else _ONLY_FOR_STORES:
            if getattr(self, field) != type(self).model_fields[field].default:
                kind = "a trained model" if stored else "stored forecasts"
                raise ConfigError(f"`{field}` applies only where `input` is {kind}", hint="remove it", field=field)
        if stored and self.data is None:
            hint = "give a train stage as `input`; or, to score stored forecasts, their truth as `data`"
            raise ConfigError("`input` is a data stage, not a model", hint=hint, field="input")
        if EVERYWHERE in self.regions:
            hint = "choose another name; the whole grid is always scored"
            raise ConfigError(f"'{EVERYWHERE}' cannot name a region", hint=hint, field="regions")
        if not self.checked_when_planned:
            self._check_scoring()
        return self

    def _check_scoring(self) -> None:
        scoring, stored = self.scoring, isinstance(self.input, DataStage)
        if not self.regions and any(not isinstance(own, str) and REGION in own for own in scoring.by):
            raise ConfigError("there are no regions to cross", hint="add `regions`", field="by")
        if MODEL in scoring.baseline_names:
            raise ConfigError(f"a baseline cannot be called '{MODEL}'", hint="rename it", field="baselines")
        check_distinct([metric.name for metric in scoring.metrics], "metrics")
        check_distinct(scoring.baseline_names, "baselines")
        check_distinct(scoring.by, "by")
        if not stored:
            outputs.check_training(self.metrics or (), self.used_task, self.training.model)
        if self.climatology and not scoring.needs_climatology:
            hint = "add the baseline `climatology` or the metric `acc`"
            raise ConfigError("nothing here uses a climatology", hint=hint, field="climatology")

    @property
    def scoring(self) -> Scoring:
        given = {name: value for name in Scoring.model_fields if (value := getattr(self, name)) is not None}
        defaults = self.used_task.scoring() if isinstance(self.input, Trained) else {}
        return Scoring.model_validate({**defaults, **given})

    @property
    def fits_linear(self) -> bool:
        """A task's own baseline of that name comes first."""
        return LINEAR in self.scoring.baselines and LINEAR not in self.used_task.baseline_names()

    def inputs(self) -> Mapping[str, Stage]:
        found: dict[str, Stage] = {"input": self.input}
        if self.climatology:
            found[CLIMATOLOGY] = self.climatology
        found |= {PREFIX + _title(own): own for own in self.baselines or () if not isinstance(own, str)}
        if isinstance(self.input, DataStage) and self.data:
            return {**found, "data": self.data}
        if self.checked_when_planned:
            self._check_scoring()
        found["data"] = data = self.prepared
        if truth := before_loss(data):
            found["truth"] = truth
        if self.scoring.needs_climatology and not self.climatology:
            found["past"] = before_loss(self.past) or self.past
        if self.fits_linear:
            found["fit"] = self.past
        return found

    def rows_used(self, indexes: Mapping[str, Index]) -> Mapping[str, Rows]:
        if isinstance(self.input, DataStage):
            return super().rows_used(indexes)
        used: dict[str, Rows] = {"data": indexes["data"].rows_of(self.used_split(indexes["data"]))}
        used |= {name: range(index.size) for name, index in indexes.items() if name.startswith(PREFIX)}
        if "truth" in indexes:
            used["truth"] = used["data"]
        if not self.input.has_data and {"past", "fit"} & indexes.keys() and "train" not in indexes["data"].splits:
            hint = "give `data` a split named `train`, or the load_model stage the `data` that it was trained on"
            raise ConfigError("climatology and `linear` have no past to learn from", hint=hint, field="data")
        if index := indexes.get("past"):
            used["past"] = index.rows_of(self.training.splits(index)[0])
        if index := indexes.get("fit"):
            used["fit"] = self.training.rows_used({"input": index})["input"]
        return used

    def _check_names(self, schema: Schema) -> None:
        scoring = self.scoring
        of_model = (LINEAR, *self.used_task.baseline_names()) if isinstance(self.input, Trained) else ()
        known = [PERSISTENCE, CLIMATOLOGY, *of_model, *row_data(schema)]
        if unknown := [own for own in scoring.baselines if isinstance(own, str) and own not in known]:
            hint = suggest(unknown[0], known, "baselines") + "; or name a data stage"
            raise ConfigError(f"there is no baseline '{unknown[0]}' for this task", hint=hint, field="baselines")
        check_labels(names_in(scoring.by), schema, "by")
        if self.confidence and self.confidence.group:
            check_labels([self.confidence.group], schema, "confidence.group", of_rows=True)

    def check_early(self, schemas: Mapping[str, Schema]) -> None:
        if "data" in schemas:
            self._check_names(schemas["data"])

    def check(self, schemas: Mapping[str, Schema]) -> None:
        self._check_names(schemas["data"])
        if isinstance(self.input, DataStage):
            pairing = Pairing(schemas["input"], schemas["data"], self.variables, self.interpolation)
            schemas["data"].index.rows_of(self.used_split(schemas["data"].index))
            outputs.check_needs(self.scoring.metrics, ("members",) if pairing.member else (), "the store of forecasts")
            if PERSISTENCE in self.scoring.baselines and not pairing.lead:
                hint = "remove `persistence`, or name their axis of leads `lead`"
                raise ConfigError("the forecasts have no leads", hint=hint, field="baselines")
            return
        task, schema = self.used_task, schemas["data"]
        task.check_split(schema, self.used_split(schema.index), "split", task.inference_sampling(schema))
        if self.fits_linear:
            Design(task, task.spec(schemas["fit"]), schemas["fit"])
        if self.detail and not task.defines("detail_files"):
            hint = "`save: true` keeps every prediction beside its truth"
            raise ConfigError(f"{type(task).__name__} has no files of details", hint=hint, field="detail")
        if self.scoring.save:
            self.check_whole(schema, "save")
        asked = [name for name in (*Scoring.model_fields, "regions", "confidence") if getattr(self, name)]
        if asked and not task.defines("predict"):
            hint = f"define `predict` on the task, or remove `{asked[0]}` to get the figures of its evaluation step"
            raise ConfigError(f"{type(task).__name__} makes no predictions to score", hint=hint, field=asked[0])
