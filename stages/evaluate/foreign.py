"""Forecasts that were made elsewhere, beside a store of what came true."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import numpy as np
import xarray as xr

from pipeline import DataError, JobContext, Labeller, World, events, mix, times
from stages.evaluate.climatology import Normals
from stages.evaluate.evaluation import CLIMATOLOGY, PERSISTENCE, Evaluation
from stages.evaluate.given import Given
from stages.evaluate.labels import Labelling
from stages.evaluate.pairing import Pairing, as_it_is
from stages.evaluate.tally import MEMBER, MODEL, SAMPLE, Arrays, Frame
from stages.trained.stores import FrameReader, Ints

_BATCH_BYTES = 1 << 26


class ForeignFrames:
    """Forecasts beside their truth. Iterating gives this rank's share, lead by lead."""

    def __init__(
        self, stage: Evaluation, context: JobContext, world: World, pairing: Pairing, normals: Normals | None
    ) -> None:
        self._name, self._world, self._pairing, self._normals = context.name, world, pairing, normals
        self._forecasts = FrameReader(as_it_is(context.data["input"]), context.storage)
        self._truth = FrameReader(as_it_is(context.data["data"]), context.storage)
        self._baselines, self._given = stage.scoring.baseline_names, Given(context, self._truth)
        self._truth_is_averaged = stage.align == "start"
        self._points_without_forecast = 0

        dated = np.flatnonzero(pairing.times != times.MISSING)
        self._order = dated[np.argsort(pairing.times[dated], kind="stable")]
        self._sorted = pairing.times[self._order]
        self._step = times.usual_step(self._sorted)

        index = self._truth.stored.schema.index
        is_scored = np.zeros(index.size, bool)
        for part in index.rows_of(stage.used_split(index)):
            is_scored[part.start : part.stop] = True
        valid = np.array([self._rows(pairing.initial + lead) for lead in pairing.leads])
        self._verified = (valid >= 0) & is_scored[valid] & (pairing.initial != times.MISSING)
        """`(lead, forecast)`: whether the split has its truth."""
        self.rows = np.flatnonzero(self._verified.any(axis=0))
        """The forecasts that have a truth at some lead."""
        if not len(self.rows):
            hint = "check the periods and `split`; if the truth holds means labelled by their start, set `align: start`"
            raise DataError("no forecast is valid at a time that the truth has", hint=hint, field="data")

        self._by_group = bool(stage.confidence and stage.confidence.group)
        self._labels = Labelling(self._truth, stage.scoring.by, stage.confidence, len(self.rows), inside=False)
        self._starts = Labelling(self._forecasts, (), stage.confidence, len(self.rows), inside=False)
        self.in_sequence = self._labels.in_sequence

    def __iter__(self) -> Iterator[tuple[Frame, bool]]:
        """Each frame, and whether it starts with the first forecast of all."""
        world, schema = self._world, self._forecasts.stored.schema
        size = max(_BATCH_BYTES * len(self._pairing.leads) // (2 * schema.row_bytes), 1)
        share = np.array_split(self.rows, world.size)[world.rank]
        for first in range(0, len(share), size):
            batch = share[first : first + size]
            for lead_number, verified in enumerate(self._verified[:, batch]):
                if len(rows := batch[verified]):
                    yield self._frame(rows, lead_number), rows[0] == self.rows[0]
            world.emit(events.Progress(self._name, "forecasts", first + len(batch), len(share)))
        missing = sum(world.gather(self._points_without_forecast))
        if missing and world.rank == 0:
            warnings.warn(f"{missing:,} points have a truth but no forecast, and are not scored", stacklevel=1)

    def _rows(self, ticks: Ints) -> Ints:
        """The truth's row for each time, or -1."""
        before = np.searchsorted(self._sorted, ticks, "right") - 1
        late = ticks - self._sorted[before]
        found = late == 0
        if self._truth_is_averaged:
            # A month may be longer than the usual step; the next label then ends it.
            following = np.append(np.diff(self._sorted), self._step)[before]
            found = late < np.where(following < 1.5 * self._step, following, self._step)
        return np.asarray(np.where((before >= 0) & found, self._order[before], -1))

    def _samples(self, rows: Ints) -> Labeller:
        return Labeller(self._truth.stored.schema, self._truth.stored.chain, rows)

    def _true(self, rows: Ints) -> dict[str, xr.DataArray]:
        """Some rows of the truth, at the forecasts' points."""
        pairing = self._pairing
        found = self._truth.labelled(self._samples(rows), 0, pairing.variables.values())
        return {true: found[true].isel(pairing.points[name]) for name, true in pairing.variables.items()}

    def _predicted(self, name: str, rows: Ints, lead_number: int, truth: xr.DataArray) -> xr.DataArray:
        """Some forecasts of one variable, with their axes in the order of the truth's."""
        pairing, stored_dims = self._pairing, self._forecasts.stored.schema.template[name].dims
        leads = np.full(len(rows), lead_number) if pairing.lead else None
        values = self._forecasts.read(name, rows, leads, pairing.lead).astype(np.float64)
        dims = [MEMBER if dim == pairing.member else dim for dim in stored_dims[1:] if dim != pairing.lead]
        array = xr.DataArray(values, dims=(SAMPLE, *dims))
        if name in pairing.stations:
            array = pairing.stations[name](array)
        return array.transpose(SAMPLE, ..., *truth.dims[1:])

    def _frame(self, rows: Ints, lead_number: int) -> Frame:
        pairing, microseconds = self._pairing, int(self._pairing.leads[lead_number])
        lead = np.timedelta64(microseconds, "us").astype("m8[ns]") if pairing.lead else None
        valid = self._rows(pairing.initial[rows] + microseconds)
        truth, predicted = self._true(valid), {}
        for name, true in pairing.variables.items():
            predicted[true] = self._predicted(name, rows, lead_number, truth[true])
            is_forecast = np.isfinite(predicted[true].values)
            if MEMBER in predicted[true].dims:
                is_forecast = is_forecast.all(axis=1)
            self._points_without_forecast += int(np.count_nonzero(~is_forecast & np.isfinite(truth[true].values)))
            truth[true] = truth[true].copy(deep=False, data=np.where(is_forecast, truth[true].values, np.nan))
        normal = self._normals.like(truth) if self._normals else {}
        forecasts: dict[str, Arrays] = {MODEL: predicted}
        for who in self._baselines:
            if who == CLIMATOLOGY:
                forecasts[who] = normal
            elif who == PERSISTENCE:
                forecasts[who] = self._persisted(rows)
            else:
                initial = self._rows(pairing.initial[rows])
                forecasts[who] = self._given.like(who, truth, self._samples(valid), 0, initial, lead)
        units = self._labels.units(valid) if self._by_group else self._starts.units(rows)
        return Frame(truth, forecasts, mix(rows, lead_number), lead, normal, {}, self._labels.columns(valid), units)

    def _persisted(self, rows: Ints) -> Arrays:
        """The truth at the initial time; of means, the last that was complete by then."""
        initial = self._pairing.initial[rows]
        if self._truth_is_averaged:
            current = self._rows(initial)
            initial = np.where(current >= 0, self._pairing.times[current], initial) - 1
        last = self._rows(initial)
        known = xr.Variable(SAMPLE, last >= 0)
        return {name: array.where(known) for name, array in self._true(last.clip(min=0)).items()}
