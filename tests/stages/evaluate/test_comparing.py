"""Intervals, scorecards, given baselines, crossed groups, events and stations."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
import scores
import scores.spatial
import xarray as xr
from helpers import cli, shared, weather, write
from learners import frozen

from benchmarks.intervals import coverage
from pipeline import Comparison, ConfigError, plan, run
from stages import Derive, Evaluate, Fetch, Predict, Regrid, Resample, Scorecard, Select, Split
from stages.evaluate.bootstrap import Bootstrap, Confidence
from stages.thresholds import ETS, FSS, Brier


@pytest.mark.parametrize(("memory", "length"), [(0.0, 20), (0.5, 200), (0.9, 400)])
def test_intervals_cover_the_true_mean_of_a_correlated_series(memory, length):
    assert 0.915 < coverage(memory, length, series=800) < 0.975  # so many have a standard error of 0.008


def test_independent_units_get_students_interval_and_p_value():
    values = np.random.default_rng(0).normal(0.5, size=12)
    bootstrap, expected = Bootstrap(12, Confidence(resamples=20_000)), scipy.stats.ttest_1samp(values, 0)
    resampled = bootstrap.counts @ values / 12
    assert bootstrap.interval(values.mean(), resampled) == pytest.approx(
        tuple(expected.confidence_interval()), abs=0.01
    )
    assert bootstrap.p_value(values.mean(), resampled) == pytest.approx(expected.pvalue, rel=0.1)


def test_a_baseline_whose_errors_last_longer_than_the_models_gets_a_wider_interval(cache):
    data, offsets = weather(200), np.array([2.0, -1, 0, 3, -2])
    data["air"] = data.air.copy(data=np.random.default_rng(0).normal(280, size=data.air.shape).astype("float32"))
    drifting = data.copy(data={"air": data.air.values + offsets.repeat(40)[:, None, None]})
    fields = {"metrics": ["bias"], "baselines": [Select(input=drifting)], "confidence": True}
    found = run(Evaluate(input=frozen(data), split=None, **fields), cache=cache).metrics
    # Its errors are five independent values, however many initial times there are.
    assert found["select/air/bias_high"] - found["select/air/bias"] > 1.5 * scipy.stats.sem(offsets)


def weighted_rmse(error):
    return float(np.sqrt((error**2).weighted(np.cos(np.deg2rad(error.lat))).mean()))


@pytest.mark.slow
def test_a_scorecard_pairs_models_on_the_initial_times_that_they_share(cache):
    data, fields = weather(30), {"split": None, "confidence": True, "baselines": ["persistence"]}
    elsewhere = frozen(weather(30, start=100), [0.1], rollout=2)
    models = [frozen(data, [3.0], rollout=2), frozen(data, [0.01], history=3, rollout=2), elsewhere]
    stages = [Evaluate(input=model, **fields) for model in models]
    result = run(Scorecard(of=stages, against="model_2"), cache=cache)
    card = pd.read_csv(f"{result.url}/scorecard.csv").set_index(["forecaster", "lead"])
    change = data.air[2:28].astype("float64") - data.air[4:].values  # from the third step on, which both start from
    ours, theirs = weighted_rmse(change + 6), weighted_rmse(change + 0.02)
    row = card.loc["model_1", "12h"]
    assert (row.value, row.difference) == pytest.approx((ours, ours - theirs), rel=1e-4)
    assert (row.units, row.verdict) == (26, "worse") and 0 < row.difference_low < row.difference < row.difference_high
    apart = card.loc["model_3", "12h"]
    assert not apart.same_points and np.isnan(apart.difference)
    alone = result.stages["evaluate"]
    assert alone.metrics["air/rmse_low"] < alone.metrics["air/rmse"] < alone.metrics["air/rmse_high"]
    assert alone.open().air_rmse_high.dims == ("forecaster", "lead")


def test_a_baseline_is_listed_once_though_the_models_differ_in_history_and_metrics(cache):
    data, fields = weather(30), {"split": None, "confidence": True, "baselines": ["persistence"]}
    first = Evaluate(input=frozen(data, [3.0]), metrics=["rmse"], **fields)
    second = Evaluate(input=frozen(data, [1.0], history=3), metrics=["mae", "rmse"], **fields)
    card = pd.read_csv(f"{run(Scorecard(of=[first, second]), cache=cache).url}/scorecard.csv")
    card, change = card.set_index(["score", "forecaster"]), data.air[2:29].astype("float64") - data.air[3:].values
    assert list(card.loc["rmse"].index) == ["model_1", "model_2", "persistence"]
    ours, theirs = (abs(change + shift).weighted(np.cos(np.deg2rad(data.lat))).mean() for shift in (1, 0))
    assert card.loc["mae", "model_2"].difference == pytest.approx(float(ours - theirs), rel=1e-3)


PATIENTS = """
    stages:
      raw: {use: fetch, url: visits.csv}
      some: {use: select, input: raw, where: {site: [oslo, lima]}}
      parts: {use: split, input: some, group: patient, folds: 3, sweep: {fold: [0, 1, 2]}}
      model:
        use: train
        input: parts
        task: {use: supervised, inputs: [x], targets: [y]}
        model: "line.py:Line"
        optimizer: {use: sgd, lr: 0}
        steps: 1
        sweep: {model.slope: [1.0, 2.0, .nan]}
      scores: {use: evaluate, input: model, by: [site], baselines: [x], confidence: {group: patient, resamples: 100}}
      card: {use: scorecard, of: ["scores[*]"]}
"""
LINE = """
    import torch
    class Line(torch.nn.Module):
        def __init__(self, slope: float):
            super().__init__()
            self.slope = torch.nn.Parameter(torch.tensor(slope))

        def forward(self, x):
            return self.slope * x
"""


@pytest.mark.slow
def test_folds_of_a_table_end_in_a_scorecard_though_one_variant_fails(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"patient": [f"p{i // 3:02}" for i in range(54)], "site": ["oslo", "lima", "pune"] * 18})
    table["x"] = random.normal(size=54).round(3)
    table["y"] = (2 * table.x + random.normal(scale=0.1, size=54)).round(3)
    table.to_csv(tmp_path / "visits.csv", index=False)
    write(tmp_path / "line.py", LINE)
    catalog = write(tmp_path / "c.yaml", PATIENTS.replace('"line.py:Line"', '{use: "line.py:Line"}'))
    for wrong in ("scores.by=[sight]", "parts.group=patent", "some.where.site=olso"):
        refused = cli("plan", catalog, "--set", f"stages.{wrong}")
        assert refused.status == 2 and "did you mean" in refused.err
    reply = cli("run", catalog)
    assert reply.status == 1 and "Failed, and left out" in reply.out and "taken on different points" in reply.out
    assert len(list(tmp_path.glob(".pipeline/stores/*"))) == 1  # the source, whatever the number of folds
    metrics = json.loads(cli("show", catalog, "card", "--json").out)["metrics"]
    kept = table[table.site != "pune"]
    folds = [np.sqrt(((2 * part.x - part.y) ** 2).mean()) for part in (kept[:12], kept[12:24], kept[24:])]
    best = "scores[model.slope=2.0]/y/rmse"
    assert (metrics[best], metrics[f"{best}_spread"]) == pytest.approx((np.mean(folds), np.std(folds, ddof=1)), 1e-4)
    assert metrics[f"{best}_p"] < 0.001 and metrics["scores[model.slope=1.0]/y/rmse_difference"] == 0
    first = json.loads(cli("show", catalog, "scores[fold=0,model.slope=2.0]", "--json").out)["metrics"]
    lima = kept[:12][kept[:12].site == "lima"]
    assert first["x/y/site=lima/rmse"] == pytest.approx(np.sqrt(((lima.x - lima.y) ** 2).mean()), rel=1e-4)


def test_a_stage_is_a_baseline_and_regions_cross_with_seasons(cache):
    fine = weather(8, lat=5).assign_coords(time=pd.date_range("2020-01-01", periods=8, freq="MS"))
    smooth = Regrid(input=fine.isel(lat=[0, 2, 4]), like=fine)
    fields = {"regions": {"north": {"lat": [50, 90]}}, "by": [["region", "time.season"]]}
    found = run(Evaluate(input=frozen(fine), split=None, baselines=[smooth], **fields), cache=cache)
    error = (fine.air.isel(lat=[0, 2, 4]).interp(lat=fine.lat) - fine.air)[1:]
    spring = error.sel(lat=slice(90, 50), time=error.time.dt.season == "MAM")
    assert found.metrics["regrid/air/rmse"] == pytest.approx(weighted_rmse(error), rel=1e-4)
    crossed = found.open().air_rmse_by_region_season.sel(forecaster="regrid", region="north", season="MAM")
    assert float(crossed.squeeze()) == pytest.approx(weighted_rmse(spring), rel=1e-4)


def test_stored_forecasts_are_a_baseline_at_each_lead(cache):
    other = Predict(input=frozen(weather(9), [1.0], rollout=2), split=None)
    stage = Evaluate(input=frozen(weather(9), rollout=2), split=None, metrics=["bias"], baselines=[other])
    found = run(stage, cache=cache).metrics
    assert found["predict/air/lead=12h/bias"] - found["air/lead=12h/bias"] == pytest.approx(2, abs=1e-4)


def test_scores_of_events_equal_those_of_the_scores_library():
    random, dims = np.random.default_rng(0), ("sample", "y", "x")
    truth = xr.DataArray(random.gamma(1, size=(4, 9, 11)).round(1), dims=dims, name="rain")
    members = truth + xr.DataArray(random.normal(size=(4, 5, 9, 11)), dims=("sample", "member", "y", "x"))
    members = members.transpose("sample", "member", ...)
    mean = members.mean("member")

    def score(metric):
        sums = metric.sums(Comparison(mean, truth, xr.ones_like(truth), np.arange(4), members))
        return next(iter(metric.score(sums).values()))

    events = scores.categorical.ThresholdEventOperator(default_event_threshold=1.0)
    assert score(ETS(thresholds=[1])) == pytest.approx(
        events.make_contingency_manager(mean, truth).gilberts_skill_score()
    )
    fss = scores.spatial.fss_2d(
        mean, truth, event_threshold=1, window_size=(3, 3), spatial_dims=("y", "x"), threshold_operator=np.greater_equal
    )
    assert score(FSS(thresholds=[1])) == pytest.approx(float(fss))
    for fair in (False, True):
        brier = scores.probability.brier_score_for_ensemble(members, truth, "member", 1.0, fair_correction=fair)
        assert score(Brier(thresholds=[1], fair=fair)) == pytest.approx(brier.item())


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_a_grid_is_scored_at_stations(cache, method):
    grid, places = weather(4), {"lat": ("station", [23.0, 61.0, -40.0]), "lon": ("station", [-20.0, 100.0, 0.0])}
    seen = xr.Dataset({"air": (("time", "station"), np.full((4, 3), 280.0))}, {"time": grid.time, **places})
    with pytest.warns(UserWarning, match="1 of 3 stations lie outside"):
        found = run(Evaluate(input=grid, data=seen, metrics=["bias"], interpolation=method), cache=cache).metrics
    around = xr.concat([grid.air, grid.air.isel(lon=[0]).assign_coords(lon=[360.0])], "lon")
    at = {"lat": seen.lat[:2], "lon": seen.lon[:2] % 360}
    expected = around.interp(at, method="linear" if method == "bilinear" else method).mean() - 280
    assert found["air/bias"] == pytest.approx(float(expected), abs=1e-4)


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_a_station_in_a_hole_of_the_grid_is_not_scored(cache, method):
    lon, time = np.r_[0:101:10, 260:351:10].astype(float), weather(2).time
    values = np.broadcast_to((lon + 180) % 360 - 180, (2, 2, len(lon)))
    grid = xr.Dataset({"air": (("time", "lat", "lon"), values)}, {"time": time, "lat": [0.0, 10], "lon": lon})
    places = {"lat": ("station", [0.0] * 4), "lon": ("station", [100.0, 210.0, 260.0, -4.0])}
    seen = xr.Dataset({"air": (("time", "station"), np.zeros((2, 4)))}, {"time": time, **places})
    with pytest.warns(UserWarning, match="1 of 4 stations lie outside"):
        found = run(Evaluate(input=grid, data=seen, metrics=["bias"], interpolation=method), cache=cache).metrics
    assert found["air/bias"] == pytest.approx(-4 / 3 if method == "bilinear" else 0, abs=1e-4)


def test_radar_against_gauges(cache):
    folder = shared("data/stations/openmrg")
    radar = Resample(input=Fetch(url=folder / "openmrg_rad_8d.nc", select={"time": "2015-07-26"}), every="1h")
    gauges = Resample(input=Fetch(url=folder / "openmrg_municp_gauge_8d.nc", select={"time": "2015-07-26"}), every="1h")
    rate = Derive(input=gauges, variables={"R": "60 * rainfall_amount"}, drop=["rainfall_amount"])
    found = run(Evaluate(input=radar, data=rate, metrics=["rmse"]), cache=cache).metrics
    grid, seen = run(radar, cache=cache).open().load(), run(rate, cache=cache).open().load()
    distances = (grid.lat - seen.lat) ** 2 + ((grid.lon - seen.lon) * np.cos(np.deg2rad(seen.lat))) ** 2
    nearest = grid.R.isel(distances.argmin(["y", "x"]))
    expected = scores.continuous.rmse(nearest.reset_coords(drop=True), seen.R.reset_coords(drop=True))
    assert found["R/rmse"] == pytest.approx(float(expected), rel=1e-5) and expected > 0.1


def test_groups_stay_whole_and_the_latest_steps_are_selected(cache):
    data = weather(40).assign_coords(time=pd.date_range("2001-03-01", periods=40, freq="2MS"))
    shares = {"train": 0.6, "val": 0.2, "test": 0.2}
    parts = run(Split(input=data, fractions=shares, group="time.year", shuffle=True), cache=cache).open()
    by_year = parts.split.to_series().groupby(parts.time.dt.year.values).unique()
    assert by_year.map(len).max() == 1 and sorted(by_year.str[0].value_counts()) == [1, 2, 4]
    with pytest.raises(ConfigError, match="2003 has rows in both 'train' and 'test'"):
        ranges = {"train": {"end": "2003-06"}, "test": {"start": "2003-07"}}
        plan(Split(input=data, ranges=ranges, group="time.year"), cache=cache)
    latest = run(Select(input=data, where={"time": {"last": 3}}), cache=cache).open()
    xr.testing.assert_equal(latest, data.isel(time=slice(-3, None)))
