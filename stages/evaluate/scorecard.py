"""`scorecard`: several evaluations side by side, on the points that they share, with paired differences."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from pipeline import ConfigError, Job, JobContext, Outcome, Schema, Storage, events, name_of, suggest, swept_values
from stages.evaluate.bootstrap import Confidence
from stages.evaluate.contest import Contest, Entry
from stages.evaluate.ledger import EVERYWHERE, Ledger
from stages.evaluate.linear import LINEAR
from stages.evaluate.presenting import present
from stages.evaluate.stage import Evaluate

_REPEATS = ("seed", "fold")


class Scorecard(Job):
    """Every model and baseline against one of them, by variable, level and lead, with intervals and p-values.

    A model whose training or evaluation has failed is left out, and named.
    """

    of: Annotated[tuple[Evaluate, ...], Field(min_length=1)]
    """The evaluations: `["scores[*]"]` takes all of a sweep. The first one's `confidence` is the scorecard's."""
    against: str | None = None
    """A baseline, or a row of the scorecard. By default `linear`, else the first baseline, else the first model."""
    over: tuple[str, ...] | None = None
    """The swept fields whose variants are one model, with a mean and a spread. By default `seed` and `fold`."""
    region: str = EVERYWHERE
    """One of the evaluations' `regions`."""
    failed: tuple[str, ...] = ()
    """Set when a run finds that some evaluations have failed."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for stage in self.of:
            if stage.confidence is None:
                message = f"'{name_of(stage)}' keeps no score for each initial time, which pairing needs"
                raise ConfigError(message, hint="give it `confidence: true`", field="of")
            if stage.confidence.group != self._confidence.group:
                raise ConfigError("the evaluations draw different groups", hint="give all one `confidence`", field="of")
        swept = {field for stage in self.of for field in swept_values(stage)}
        if unknown := [field for field in self.over or () if field not in swept]:
            hint = suggest(unknown[0], swept, "swept fields")
            raise ConfigError(f"'{unknown[0]}' is not swept", hint=hint, field="over")
        if lacking := [stage for stage in self.of if self.region not in (EVERYWHERE, *stage.regions)]:
            raise ConfigError(f"'{name_of(lacking[0])}' has no region '{self.region}'", field="region")
        return self

    @property
    def _confidence(self) -> Confidence:
        return self.of[0].confidence or Confidence()

    def check(self, schemas: Mapping[str, Schema]) -> None:
        self._reference()

    def identify_sources(self, storage: Storage) -> Any:
        return [self._rows(), self._baselines()]  # names are in no key, but these are in the result

    def without_failed(self, inputs: Collection[str]) -> Scorecard | None:
        left = tuple(stage for number, stage in enumerate(self.of) if f"of.{number}" not in inputs)
        failed = tuple(name_of(stage) for number, stage in enumerate(self.of) if f"of.{number}" in inputs)
        rest = self.model_copy(update={"of": left, "failed": (*self.failed, *failed)})
        return rest if left and self.against in (None, *rest._rows(), *rest._baselines()) else None

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        entries = [
            Entry(row, Ledger.read(context.storage, context.folders[f"of.{number}"]), stage.scoring.metrics)
            for number, (stage, row) in enumerate(zip(self.of, self._rows(), strict=True))
        ]
        contest = Contest(entries, self._reference(), self.region, self._confidence)
        return present(contest, self.failed, context)

    def _rows(self) -> list[str]:
        """For each evaluation, the model that it is a repeat of: its name, less the fields that are averaged over."""
        rows, unnamed = [], 0
        for stage in self.of:
            values = swept_values(stage)
            repeats = [field for field in values if field.rpartition(".")[2] in _REPEATS]
            over = repeats if self.over is None else self.over
            kept = ",".join(f"{field}={label}" for field, label in values.items() if field not in over)
            base = name_of(stage).partition("[")[0]
            if not stage._origin:  # it was made in Python, and has no name
                unnamed += 1
                base = f"model_{unnamed}"
            rows.append(f"{base}[{kept}]" if kept else base)
        return rows

    def _baselines(self) -> list[str]:
        return list(dict.fromkeys(name for stage in self.of for name in stage.scoring.baseline_names))

    def _reference(self) -> str:
        baselines, rows = self._baselines(), self._rows()
        if self.against is None:
            return LINEAR if LINEAR in baselines else [*baselines, *rows][0]
        if self.against not in (*baselines, *rows):
            hint = suggest(self.against, {*baselines, *rows}, "models and baselines")
            raise ConfigError(f"nothing here is called '{self.against}'", hint=hint, field="against")
        return self.against
