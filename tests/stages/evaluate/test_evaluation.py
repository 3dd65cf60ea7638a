"""Roll-outs and their scores. Expected figures come from numpy and xarray on the source, or from `scores`."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import scores
import torch
import xarray as xr
from helpers import cli, layered, shared, trajectories, weather, write
from learners import FROZEN, Persist, frozen, weights

from pipeline import (
    Comparison,
    ConfigError,
    DataError,
    Index,
    Metric,
    Prediction,
    Schema,
    Spec,
    Task,
    Transform,
    events,
    pictures,
    plan,
    run,
)
from stages import Climatology, Evaluate, Forecast, Normalize, Predict, Select, Split, Tokenize, Train
from stages.coordinates import areas
from stages.coordinates.matching import matching_points
from stages.evaluate import climatology
from stages.verification import ACC, CRPS, RankHistogram, Spectrum, SpreadSkill

HALVES = {"train": 0.5, "test": 0.5}
SHIFTS = np.array([-0.25, 0.0, 0.5])
CELSIUS = (weather(6).air - 273.15).assign_attrs(units="degC").to_dataset()


def area(data):
    return np.cos(np.deg2rad(data.lat))


def case(members, truth, lat=None, normal=None):
    truth = xr.DataArray(np.array(truth, float), dims=["sample", "lat", "lon"][: np.ndim(truth)])
    members = xr.DataArray(np.array(members, float), dims=["member", *truth.dims]).transpose("sample", "member", ...)
    weights = xr.ones_like(truth) * (1 if lat is None else np.cos(np.deg2rad(lat))[:, None])
    normal = None if normal is None else xr.zeros_like(truth) + np.array(normal)
    return Comparison(members.mean("member"), truth, weights, np.arange(len(truth)), members, climatology=normal)


def test_metrics_equal_the_reference_values():
    reference = json.loads(shared("reference-values.json").read_text())

    def score(metric, *arguments):
        return metric.score(metric.sums(case(*arguments)))

    drawn, ties = reference["crps_ensemble"], reference["rank_histogram"]["with_ties"]
    assert score(CRPS(), drawn["ensemble"], drawn["obs"]) == pytest.approx(drawn["plain_mean"])
    assert score(CRPS(fair=True), drawn["ensemble"], drawn["obs"]) == pytest.approx(drawn["fair_mean"])
    assert score(CRPS(fair=True), drawn["ensemble"][:1], drawn["obs"]) == pytest.approx(drawn["single_member_first"])
    np.testing.assert_allclose(score(RankHistogram(), ties["ensemble"], ties["obs"]), ties["frequencies"])
    grid, spread = reference["latitude_weighted"], reference["spread_skill"]
    found = score(SpreadSkill(), spread["ensemble"], grid["truth"], grid["lat"])
    assert found == pytest.approx({"spread": spread["spread"], "spread_skill": spread["ratio"]})
    found = score(SpreadSkill(corrected=True), spread["ensemble"], grid["truth"], grid["lat"])
    assert found["spread_skill"] == pytest.approx(spread["ratio_size_corrected"])
    for centred, key in ((False, "acc_uncentred_per_time"), (True, "acc_centred_per_time")):
        arguments = [grid["forecast"]], grid["truth"], grid["lat"], grid["climatology"]
        assert score(ACC(centered=centred, pooled=False), *arguments) == pytest.approx(np.mean(grid[key]))


@pytest.mark.parametrize("points", [12, 13])
def test_spectrum_finds_each_wave_and_adds_up_to_the_mean_square(points):
    angle = 2 * np.pi * np.arange(points) / points
    truth = np.broadcast_to(3 + 2 * np.cos(2 * angle) + np.cos(6 * angle), (1, 2, points))
    found = Spectrum().score(Spectrum(taper=False).sums(case([truth - 3], truth)))
    np.testing.assert_allclose(found["truth_spectrum"][:6], [9, 0, 2, 0, 0, 0], atol=1e-12)
    assert found["truth_spectrum"].sum() == pytest.approx(np.mean(truth**2))
    np.testing.assert_allclose(found["error_spectrum"], [9, 0, 0, 0, 0, 0, 0], atol=1e-12)


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    """Members that drift apart by a known amount each step, over two levels, with a hole in the grid."""
    data = layered(32)
    scaled = Normalize(input=Split(input=data, fractions=HALVES))
    model = frozen(Tokenize(input=scaled, size={"lat": 2, "lon": 4}, edge="pad"), SHIFTS, history=2)
    fields = {
        "input": model,
        "task": {"use": "forecast", "rollout": 3},
        "metrics": [
            "rmse",
            "bias",
            "acc",
            "crps",
            CRPS(fair=True),
            "spread_skill",
            "rank_histogram",
            "spectrum",
            "parity",
        ],
        "baselines": ["persistence", "climatology"],
        "regions": {"coast": {"lat": (60, 20), "lon": (-70, 70)}},
        "by": ["time.hour"],
    }
    cache = tmp_path_factory.mktemp("ensemble")
    air = data.air.astype("float64")
    leads = xr.DataArray([1, 2, 3], dims="lead")
    initial = xr.DataArray(np.arange(17, 29), dims="initial")
    last, truth = air.isel(time=initial).drop_vars("time"), air.isel(time=initial + leads)
    members = last + air[:16].std(["time", "lat", "lon"]) * leads * xr.DataArray(SHIFTS, dims="member")
    normal = air[:16].groupby("time.hour").mean().sel(hour=truth.time.dt.hour).drop_vars("hour")
    return run(Evaluate(**fields), cache=cache), fields, truth, members, last, normal


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Encountered a NaN")
def test_roll_out_is_scored_by_lead_and_level_as_the_scores_library_does(ensemble):
    result, _, truth, members, last, normal = ensemble
    found, kept = result.open().sel(region="all"), {"preserve_dims": ["lead", "level"], "weights": area(truth)}
    np.testing.assert_array_equal(found.lead, np.array([6, 12, 18], "m8[h]"))
    mean = members.mean("member", skipna=False)

    def same(name, expected, who="model"):
        np.testing.assert_allclose(found[name].sel(forecaster=who), expected.transpose("lead", "level"), 1e-4, 1e-5)

    for who, forecast in {"model": mean, "persistence": last, "climatology": normal}.items():
        same("air_rmse", scores.continuous.rmse(forecast, truth, **kept), who)
        same("air_bias", scores.continuous.additive_bias(forecast, truth, **kept), who)
    same("air_crps", scores.probability.crps_for_ensemble(members, truth, "member", method="ecdf", **kept))
    same("air_crps_fair", scores.probability.crps_for_ensemble(members, truth, "member", method="fair", **kept))
    same("air_crps", scores.continuous.mae(last, truth, **kept), "persistence")
    f, o, over = mean - normal, truth - normal, ["initial", "lat", "lon"]
    fo, ff, oo = (part.weighted(area(truth)).sum(over) for part in (f * o, f * f, o * o))
    same("air_acc", fo / np.sqrt(ff * oo))
    spread = np.sqrt(members.var("member", ddof=1).weighted(area(truth)).mean(over))
    same("air_spread_skill", spread / scores.continuous.rmse(mean, truth, **kept))
    ranks = scores.probability.rank_histogram(members, truth, "member", preserve_dims=["lead", "level"])
    np.testing.assert_allclose(found.air_rank_histogram[0], ranks.transpose("lead", "level", ...), atol=1e-9)


def test_flat_figures_pool_what_they_do_not_name(ensemble):
    result, _, truth, members, last, _ = ensemble
    error = members.mean("member", skipna=False) - truth
    parts = {
        "air/rmse": error,
        "air/lead=12h/rmse": error.isel(lead=1),
        "air/level=850/rmse": error.sel(level=850),
        "air/region=coast/rmse": error.sel(lat=[55, 40, 25], lon=[300, 0, 60]),
        "air/hour=6/rmse": error.where(truth.time.dt.hour == 6),
        "persistence/air/lead=18h/rmse": (last - truth).isel(lead=2),
    }
    expected = {key: float((part**2).weighted(area(part)).mean()) ** 0.5 for key, part in parts.items()}
    assert {key: result.metrics[key] for key in parts} == pytest.approx(expected, rel=1e-5)
    assert result.metrics["samples"] == 12
    assert result.details["scores"][0]["by_lead"]["12h"] == result.metrics["air/lead=12h/rmse"]
    record = json.loads(Path(result.url, "scores.json").read_text())
    assert record["metrics"] == result.metrics
    assert record["arrays"]["air_rmse"]["coords"]["lead"] == ["6h", "12h", "18h"]
    np.testing.assert_array_equal(record["arrays"]["air_rmse"]["values"], result.open().air_rmse)


def test_pictures_show_the_scores_and_the_first_sample(ensemble):
    result, _, truth, members, _, _ = ensemble
    shown = {picture.title: picture for picture in pictures.parse(Path(result.url, "pictures.json").read_bytes())}
    model, *baselines = shown["rmse of air, level 500"].lines
    assert (model.x.tolist(), [line.name for line in baselines]) == ([6, 12, 18], ["persistence", "climatology"])
    np.testing.assert_array_equal(model.y, result.open().air_rmse.sel(forecaster="model", level=500, region="all"))
    true, _, error, _ = shown["Truth, prediction and error of air"].rows[-1]
    at = {"initial": 0, "lead": -1, "level": 1}
    np.testing.assert_allclose(true.values, truth.isel(at), rtol=1e-6)
    np.testing.assert_allclose(error.values, (members.mean("member") - truth).isel(at), atol=1e-3)
    [points] = shown["Parity of air"].points
    assert (len(points.x), points.total) == (2000, int(truth.count()))
    assert {"Rank histogram of air", "Power spectrum of air, level 850", "Scores by hour"} <= shown.keys()


@pytest.mark.slow
def test_neither_ranks_nor_batches_change_scores_or_saved_predictions(ensemble, cache):
    result, fields, truth, members, _, _ = ensemble
    other = run(Evaluate(**fields, save=True, batch_size=10, resources={"ranks": 2}), cache=cache)
    assert other.metrics == pytest.approx(result.metrics, rel=1e-9, abs=1e-12)
    xr.testing.assert_allclose(other.open(), result.open())
    drawn = [pictures.parse(Path(own.url, "pictures.json").read_bytes()) for own in (result, other)]
    first, second = ([p.points[0].y for p in own if p.kind == "scatter"] for own in drawn)
    np.testing.assert_array_equal(first, second)
    saved = xr.open_zarr(f"{other.url}/predictions.zarr")
    np.testing.assert_allclose(saved.air_members, members.transpose("initial", "lead", "member", ...), rtol=1e-6)
    np.testing.assert_allclose(saved.air_truth, truth, rtol=1e-6)


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(0.9))

    def forward(self, history):
        return self.gain * history[:, -1]


def test_training_differentiates_through_the_roll_out(cache):
    data = (weather(9) - 280) / 10
    task = {"use": "forecast", "lead": 2, "rollout": 2, "loss": "weighted_mse"}
    stage = Train(input=data, task=task, model=Gain, optimizer={"use": "sgd", "lr": 0.1}, steps=1)

    x = data.air.values.astype("float64")
    slopes = (0.9 * x[:5] - x[2:7]) * x[:5] + (0.81 * x[:5] - x[4:]) * 1.8 * x[:5]
    slope = np.average(slopes.mean((0, 2)), weights=area(data))
    assert weights(run(stage, cache=cache))["gain"] == pytest.approx(0.9 - 0.1 * slope, rel=1e-5)


class Listener(Persist):
    heard = []  # noqa: RUF012

    def forward(self, history, context):
        self.heard.append(context[0, :, 0, 0].tolist())
        return super().forward(history)


def test_roll_out_holds_inputs_and_reads_what_is_known_ahead(cache):
    data = weather(4)
    steps = xr.DataArray(np.arange(4.0), dims="time")
    data = data.assign(sst=0 * data.air + 10 + steps, tide=20 + steps, height=0 * data.lat + 7)
    task = {"use": "forecast", "history": 2, "rollout": 2, "inputs": ["sst", "height"], "known": ["tide"]}
    model = Train(input=data, task={**task, "forcings": ["time_of_day"]}, model=Listener, **FROZEN)
    # At longitude 0 the two leads are noon and 18 h: the sine and cosine of a half and three quarters of a turn.
    expected = [[10, 11, 7, 20, 21, 22, 0, -1], [11, 11, 7, 21, 22, 23, -1, 0]]
    for stage in (model, Evaluate(input=model, split=None), Predict(input=model, split=None)):
        Listener.heard.clear()
        result = run(stage, cache=cache)
        np.testing.assert_allclose(Listener.heard[-2:], expected, atol=1e-6)
    assert result.metrics["samples"] == 1  # no later forecast has its tides
    with pytest.raises(ConfigError, match="takes nothing but the history"):
        run(Train(input=data, task=task, model=Persist, **FROZEN), cache=cache)


class Between(Task):
    """Fills in the middle of three steps on crops. Only the first column of each counts."""

    def sampling(self, schema):
        return {"window": 3, "crop": {"lat": 5, "lon": 4}}

    def training_step(self, model, batch, step):
        return model.shifts.sum(), 1

    def baseline_names(self):
        return ["linear"]

    def scoring(self):
        return {"metrics": ["mae", Places()], "baselines": ["linear"]}

    def predict(self, model, batch, step):
        air = batch["air"]
        truth = air[:, 1].where(torch.arange(4) == 0, torch.nan)
        return Prediction({"air": air[:, 0]}, {"air": truth}, 1, 0, baselines={"linear": {"air": air[:, ::2].mean(1)}})


class Places(Metric):
    """Where the samples lie."""

    def sums(self, case):
        return {"lon": {case.truth.time.values[0]: float(case.truth.lon[0])}}

    def merge(self, a, b):
        return {"lon": a["lon"] | b["lon"]}

    def score(self, sums):
        return xr.DataArray([lon for _, lon in sorted(sums["lon"].items())], dims="crop")


def test_inner_frame_of_crops_beside_the_tasks_own_baseline(cache):
    data = weather(12)
    scaled = Normalize(input=data, per=["point"])
    model = Train(input=scaled, task=Between, model=Persist, **FROZEN)
    result = run(Evaluate(input=model, split=None, baselines=["linear", "persistence", "climatology"]), cache=cache)
    lon = xr.DataArray(result.open().air_places.values[0, 0], dims="time")
    assert len(set(lon.values)) > 1
    air, normal = data.air.astype("float64"), data.air.groupby("time.hour").mean().sel(hour=data.time.dt.hour)
    guesses = {"": air.shift(time=1), "linear/": (air.shift(time=1) + air.shift(time=-1)) / 2, "climatology/": normal}
    for who, guess in {**guesses, "persistence/": guesses[""]}.items():
        expected = abs(guess - air)[1:-1].sel(lon=lon).weighted(area(air)).mean()
        assert result.metrics[f"{who}air/mae"] == pytest.approx(float(expected), rel=1e-4)


class Rounded(Transform):
    lossy = True

    def apply(self, data):
        return xr.Dataset({"code": data.u.round(1)})

    def invert(self, data):
        return xr.Dataset({"u": data.code})


def test_truth_behind_a_lossy_stage_is_the_source(cache):
    data = trajectories(4, steps=6)
    model = frozen(Rounded(input=Split(input=data, fractions=HALVES)), rollout=2)
    metrics = run(Evaluate(input=model, metrics=["mae"], baselines=["persistence", "climatology"]), cache=cache).metrics
    u = data.u.values
    for key, guess in {"": u[2:, :4].round(1), "persistence/": u[2:, :4], "climatology/": u[:2].mean((0, 1))}.items():
        assert metrics[f"{key}u/lead=2/mae"] == pytest.approx(np.abs(guess - u[2:, 2:]).mean(), rel=1e-5)


class AnyGrid(Persist):
    any_resolution = True


def test_another_resolution_is_scored_only_if_the_model_takes_it(cache):
    fine = weather(6, lat=9, lon=12)
    model = Train(input=Normalize(input=weather(6)), task="forecast", model=AnyGrid, **FROZEN)
    expected = float((fine.air.diff("time") ** 2).weighted(area(fine)).mean()) ** 0.5
    assert run(Evaluate(input=model, data=fine), cache=cache).metrics["air/rmse"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ConfigError, match="same extent"):
        run(Evaluate(input=model, data=fine.isel(lat=slice(4))), cache=cache)
    with pytest.raises(ConfigError, match="same points"):
        run(Evaluate(input=frozen(Normalize(input=weather(6))), data=fine), cache=cache)


class Lags(Task):
    count: int = 2

    def spec(self, schema):
        row = super().spec(schema)
        return Spec(row.variables, ["lag", *row.axes], {"lag": self.count, **row.sizes})


def test_a_tasks_own_axis_is_no_part_of_the_resolution():
    coarse, fine = (Schema.like(weather(4, lat=lat), Index("time", 4, {})) for lat in (5, 9))
    trained = Lags().spec(coarse)
    assert Lags().serving(trained, fine, any_resolution=True).shape == (2, 9, 6)
    with pytest.raises(ConfigError, match=r"but is given .*'lag': 3"):
        Lags(count=3).serving(trained, fine, any_resolution=True)


def test_climatology_is_summed_in_bounded_memory_and_shared(cache, monkeypatch):
    monkeypatch.setattr(climatology, "_SUMS_BYTES", 3 * 2 * 8 * 30)  # three periods at a time
    monkeypatch.setattr(climatology, "_READ_BYTES", 40 * 8 * 30)
    data = weather(250)  # the last rows are in March, which the first half never sees
    parts = Split(input=data, fractions={"train": 0.6, "test": 0.4})
    normals, model = Climatology(input=parts), frozen(parts)
    with pytest.warns(UserWarning, match="no data for month 3 at hour 0 and 3 more"):
        result = run(
            Evaluate(input=model, metrics=["bias"], baselines=["climatology"], climatology=normals), cache=cache
        )
    past, air = data.air[:150].astype("float64"), data.air[151:]
    february = past.sel(time="2020-02").groupby("time.hour").mean().sel(hour=air.time.dt.hour)
    expected = (february.where(air.time.dt.month == 2, past.mean("time")) - air).weighted(area(air)).mean()
    assert result.metrics["climatology/air/bias"] == pytest.approx(float(expected), abs=1e-5)
    with pytest.warns(UserWarning, match="flatters the model"):
        again = run(Evaluate(input=model, metrics=["acc"], climatology=normals), cache=cache)
    assert again.stages["climatology"].status == "cached"
    assert again.stages["climatology"].open().month.values.tolist() == [1] * 4 + [2] * 4 + [-1]


def test_points_that_share_a_name_keep_their_places(cache):
    data = weather(4)
    data = xr.concat([data, data + 50], xr.Variable("site", ["oslo", "oslo"])).transpose("time", ...)
    found = run(Evaluate(input=data, data=data, split=None, baselines=["air"]), cache=cache).metrics
    assert found["air/rmse"] == found["air/air/rmse"] == 0


def test_a_climatology_is_matched_by_names_along_an_axis_too(cache):
    data = weather(8)
    data = xr.concat([data, data + 50], xr.Variable("band", ["red", "blue"])).transpose("time", ...)
    fields = {"split": None, "metrics": ["mae"], "baselines": ["climatology"]}
    found = [
        run(Evaluate(input=data, data=data, climatology=Climatology(input=past), **fields), cache=cache).metrics
        for past in (data, data.isel(band=[1, 0]))
    ]
    assert found[1]["climatology/air/mae"] == found[0]["climatology/air/mae"] < 25


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"baselines": ["persistance"]}, "did you mean 'persistence'"),
        ({"metrics": ["spread_skill"]}, "spread_skill applies to nothing"),
        ({"regions": {"south": {"lat": (-60, -30)}}}, "no point lies in the region 'south'(.|\n)*lat from 10 to 70"),
        ({"metrics": ["acc"], "climatology": Climatology(input=CELSIUS)}, "is in degC, and the truth in K"),
        ({"by": ["station"]}, "no label 'station'"),
        ({"task": {"use": "forecast", "lead": 2}}, "trained with `spacing: 1` and `lead: 1`"),
        ({"task": {"use": "forecast", "history": 2}}, "but is given"),
        ({"task": {"use": "forecast", "lead": "6h"}}, "'6h' is a duration, not a number of steps"),
        ({"align": "start"}, "applies only where `input` is stored forecasts"),
    ],
)
def test_mistakes_are_named(tmp_path_factory, fields, message):
    with pytest.raises(ConfigError, match=message):
        cache = tmp_path_factory.getbasetemp() / "mistakes"
        run(Evaluate(input=frozen(weather(6)), split=None, **fields), cache=cache)


class Perturbed(Forecast):
    def predict(self, model, batch, step):
        for shift, own in enumerate(super().predict(model, batch, step), start=1):
            members = {name: torch.stack([mean - shift, mean + shift], 1) for name, mean in own.predicted.items()}
            yield dataclasses.replace(own, predicted=members, members=True)


@pytest.mark.parametrize(
    ("task", "model", "metric", "message"),
    [
        ("forecast", Persist, "auc", "auc needs a classifier's probabilities, which the task Forecast"),
        ("forecast", "token_transformer", "spread_skill", "needs an ensemble, which this TokenTransformer"),
        ("forecast", "unet", "rank_histogram", "needs an ensemble, which this UNet"),
        ("potential", "deep_potential", "spread_skill", "needs an ensemble, which the task Potential"),
    ],
)
def test_a_metric_without_what_it_needs_is_refused_before_training(task, model, metric, message):
    with pytest.raises(ConfigError, match=message):
        Evaluate(input=Train(input=weather(6), task=task, model=model, steps=1), metrics=["rmse", metric])


def test_a_task_of_ones_own_may_make_an_ensemble_of_any_model(cache):
    model = Train(input=weather(4), task=Perturbed(), model={"use": "token_transformer", "width": 8}, **FROZEN)
    found = run(Evaluate(input=model, split=None, metrics=["spread_skill"]), cache=cache).metrics
    assert found["air/spread"] == pytest.approx(2**0.5, rel=1e-4)


def test_a_metric_that_does_not_fit_an_unknown_model_fails_at_the_first_batch(cache):
    stage, heard = Evaluate(input=frozen(weather(9)), split=None, metrics=["rmse", "spread_skill"], batch_size=1), []
    with pytest.raises(ConfigError, match="spread_skill applies to nothing"):
        run(stage, cache=cache, listeners=[heard.append])
    assert not [event for event in heard if isinstance(event, events.Progress) and event.unit == "batches"]


def test_both_spectra_stand_side_by_side_and_the_bands_are_in_the_table(cache):
    result = run(
        Evaluate(input=frozen(weather(3, lat=10, lon=12)), split=None, metrics=["spectrum", "frmse"]), cache=cache
    )
    assert {"air_error_spectrum", "air_frmse_spectrum"} <= set(result.open())
    assert list(result.details["scores"][0]["figures"]) == ["frmse_low", "frmse_middle"]


@pytest.mark.parametrize("box", [(-70, 70), (70, -70), (290, 70), (100, 250)])
def test_a_region_holds_the_longitudes_that_select_does(cache, box):
    air = weather(1).air
    chosen = run(Select(input=weather(1), where={"lon": list(box)}), cache=cache).open().lon
    assert set(air.lon.values[areas.inside(air, {"lon": box})[0, 0]]) == set(chosen.values % 360)


def test_the_latitude_of_a_sample_or_a_station_is_no_weight(cache):
    errors = np.array([[1.0, 2, 3], [4, 5, 6]])
    places = {"lat": ("station", [0.0, 60, 89]), "lon": ("station", [0.0, 10, 20])}
    data = xr.Dataset({"t": (("time", "station"), np.vstack([[0, 0, 0], errors]).cumsum(0))}, places)
    assert run(Evaluate(input=frozen(data), split=None, metrics=["mae"]), cache=cache).metrics["t/mae"] == errors.mean()
    labels = xr.DataArray([0, 1], {"lat": ("sample", [0.0, 80])}, "sample")
    assert areas.area_weights(labels).tolist() == [1, 1]


def test_a_weighted_loss_serves_a_supervised_map(cache):
    data = weather(2).assign(y=lambda own: own.air * own.lat / 100)
    task = {"use": "supervised", "inputs": ["air"], "targets": ["y"], "loss": "weighted_mse"}
    stage = Train(input=data, task=task, model={"use": torch.nn.PReLU}, **FROZEN)  # the identity above 0
    expected = ((data.air - data.y) ** 2).weighted(area(data)).mean()
    assert run(stage, cache=cache).metrics["train/loss"] == pytest.approx(float(expected), rel=1e-5)


def test_a_channel_that_stands_still_while_it_is_measured_is_not_magnified():
    task, data = Forecast(), weather(2).assign(snow=lambda own: 0 * own.air)
    batch = {name: torch.from_numpy(array.values[None]) for name, array in data.items()}
    spec = task.calibrate(task.spec(Schema.like(data, Index("time", 2))), iter([batch]))
    assert spec.extras["change"] == pytest.approx([float((data.air.diff("time") ** 2).mean()) ** 0.5, 1])


def test_stored_forecasts_are_matched_by_time_and_place(cache):
    truth = weather(12)
    leads = xr.DataArray(np.array([0, 12], "m8[h]").astype("m8[ns]"), dims="step")
    true = truth.air.reindex(time=weather(14).time).sel(time=truth.time[4:] + leads).drop_vars("time")
    noise = xr.DataArray(np.random.default_rng(0).normal(size=(3, 8, 2)), dims=["number", "time", "step"])
    made = (true.fillna(280) + noise).assign_coords(time=truth.time[4:], step=leads).assign_attrs(units="K")
    # Theirs runs south to north and from -180°, has fewer points, and lacks one forecast.
    made[0, 0] = np.nan
    theirs = made.isel(lat=[3, 2, 1]).assign_coords(lon=(made.lon + 180) % 360 - 180).sortby("lon").to_dataset(name="t")
    fields = {"data": truth, "variables": {"t": "air"}, "metrics": ["crps"], "baselines": ["persistence"]}
    with pytest.warns(UserWarning, match="18 points have a truth but no forecast"):
        metrics = run(Evaluate(input=theirs.transpose("time", "lon", ...), **fields), cache=cache).metrics
    expected = scores.probability.crps_for_ensemble(
        made[:, :, 1:4], true[:, :, 1:4], "number", preserve_dims=["step"], weights=area(made)[1:4]
    )
    assert [metrics["air/lead=0h/crps"], metrics["air/lead=12h/crps"]] == pytest.approx(expected.values, rel=1e-4)
    assert (metrics["samples"], metrics["persistence/air/lead=0h/crps"]) == (8, 0)
    with pytest.raises(ConfigError, match="auc needs a classifier's probabilities, which the store"):
        plan(Evaluate(input=theirs, **{**fields, "metrics": ["auc"]}), cache=cache)
    spelt = Evaluate(input=theirs.assign(t=theirs.t.assign_attrs(units="kelvin")), **fields)
    assert plan(spelt, cache=cache)
    with pytest.raises(ConfigError, match="is in degC and its truth in K"):
        run(Evaluate(input=theirs.assign(t=theirs.t.assign_attrs(units="degC")), **fields), cache=cache)
    with pytest.raises(DataError, match="no forecast is valid at a time that the truth has"):
        run(Evaluate(input=theirs, **{**fields, "data": weather(4, start=50)}), cache=cache)


@pytest.mark.parametrize(
    ("name", "labels", "wanted", "places"),
    [
        ("station", [7260300, 7260301, 7260305], [7260305, 7260300], [2, 0]),
        ("station", [7260300, 7260301, 7260305], [7260302], None),
        ("y", [5e6, 5e6 + 30, 5e6 + 60], [5e6 + 15], None),
        ("lat", [60.1, 60.0, 59.9], np.float32([59.9, 60.1]), [2, 0]),
        ("lon", [0.0, 179.9, 359.9], np.float32([-0.1, -1e-5, 360, -180.1]), [2, 0, 0, 1]),
        ("lon", [-180, 0, 90], [180, 360], [0, 1]),
        ("cell", np.arange(300_000), np.arange(300_000)[::-1], list(range(300_000))[::-1]),
    ],
)
def test_a_point_is_matched_but_for_rounding_and_never_with_its_neighbour(name, labels, wanted, places):
    found = matching_points(xr.DataArray(labels, name=name), np.asarray(wanted))
    assert (found if found is None else found.tolist()) == places


def test_real_hindcasts_against_their_observations(tmp_path):
    folder = shared("data/weather/ensemble_rmm1")
    catalog = write(
        tmp_path / "mjo.yaml",
        f"""
        stages:
          hindcasts: {{use: fetch, url: "{folder}/GMAO*.nc", gaps: allow}}
          observed: {{use: fetch, url: "{folder}/RMM1.obs*.nc", gaps: allow}}
          scores: {{use: evaluate, input: hindcasts, data: observed, variables: {{RMM1: rmm1}}, align: start,
                   metrics: [rmse, crps], baselines: [persistence]}}
        """,
    )
    assert ["by", "lead", "12h", "156h"] in [line.split()[:4] for line in cli("run", catalog).out.splitlines()]
    found = xr.open_zarr(cli("run", catalog, "--json").stages["scores"]["url"] + "/scores.zarr")
    members = xr.open_dataset(next(folder.glob("GMAO*")), decode_timedelta=False).RMM1
    observed = xr.open_dataset(next(folder.glob("RMM1.obs*"))).rmm1
    observed, day = observed[observed.time.notnull()], np.timedelta64(1, "D")
    truth = observed.sel(time=members.S + (members.L - 0.5).astype(int) * day)
    expected = scores.probability.crps_for_ensemble(members, truth, "M", preserve_dims=["L"])
    np.testing.assert_allclose(found.rmm1_crps.sel(forecaster="model"), expected, rtol=1e-5)
    expected = scores.continuous.rmse(observed.sel(time=members.S - day).drop_vars("time"), truth, preserve_dims=["L"])
    np.testing.assert_allclose(found.rmm1_rmse.sel(forecaster="persistence"), expected, rtol=1e-5)
