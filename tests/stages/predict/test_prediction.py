"""`predict`, and the same predictions from a loaded model and an exported program."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import layered, trajectories, weather
from learners import FROZEN, Crash, Persist, frozen, table, training

from pipeline import DataError, Metric, PipelineError, Prediction, Task, events, load_model, run
from stages import Evaluate, Export, Fetch, Normalize, Predict, Split, Tokenize, Train
from stages.predict import writing

SHIFTS = np.array([-0.5, 0.25])
HOURS = np.timedelta64(6, "h")


def drifting():
    scaled = Normalize(input=Split(input=layered(20), fractions={"train": 0.5, "test": 0.5}))
    return frozen(Tokenize(input=scaled, size={"lon": 4}, edge="pad"), SHIFTS, history=2, rollout=2)


def members_from(air, leads):
    step = layered(10).air.astype("float64").std(["time", "lat", "lon"]) * xr.DataArray(SHIFTS, dims="member")
    return (air + step * xr.DataArray(np.arange(1, leads + 1), dims="lead")).transpose("time", "lead", "member", ...)


def test_forecasts_of_new_data_are_cf_and_reach_beyond_its_end(bucket):
    new = layered(60).isel(time=slice(40, None)).drop_isel(time=5)
    stage = Predict(input=drifting(), data=new, task={"use": "forecast", "rollout": 3})
    result = run(stage, cache=bucket.url, storage=bucket.storage)
    found, initial = result.open().load(), new.air.drop_isel(time=[0, 5])  # no history crosses the gap
    assert result.metrics == {"samples": 17}
    assert found.air.dims == ("init_time", "lead", "level", "lat", "lon")
    np.testing.assert_allclose(found.air_members, members_from(initial, 3), rtol=1e-6)  # the hole stays NaN
    np.testing.assert_allclose(found.air, members_from(initial, 3).mean("member"), rtol=1e-6)
    np.testing.assert_array_equal(found.init_time, initial.time)
    np.testing.assert_array_equal(found.lead, HOURS * np.arange(1, 4))
    np.testing.assert_array_equal(found.time, found.init_time + found.lead)
    xr.testing.assert_identical(found.lat, new.lat)
    raw = result.open(decode_cf=False)
    names = {name: raw[name].attrs["standard_name"] for name in ("init_time", "lead", "time", "member")}
    assert list(names.values()) == ["forecast_reference_time", "forecast_period", "time", "realization"]
    assert (raw.lead.attrs["units"], raw.air.attrs["units"], raw.air.attrs["coordinates"]) == ("hours", "K", "time")
    assert raw.attrs["Conventions"].startswith("CF-") and "_FillValue" not in raw.lat.attrs


class ByChannel(Persist):
    def forward(self, history):
        return history[:, -1] + self.shifts.view(-1, 1, 1)


def test_variables_are_matched_by_name_in_whatever_order_they_come(cache):
    air = weather(4).air
    model = {"use": ByChannel, "shifts": [1.0, 2.0]}
    trained = Train(input=xr.Dataset({"z": 2 * air, "a": air}), task="forecast", model=model, **FROZEN)
    new = xr.Dataset({"a": air + 5, "z": 3 * air})
    loaded = load_model(run(trained, cache=cache).url, classes=[ByChannel])(new)
    for found in (loaded, run(Predict(input=trained, data=new), cache=cache).open().squeeze("lead")):
        np.testing.assert_allclose(found.z, new.z + 1)
        np.testing.assert_allclose(found.a, new.a + 2)


def test_the_sources_own_forecast_labels_do_not_contradict_the_predictions(cache):
    data = weather(4)
    data = data.assign_coords(
        step=((), 0, {"standard_name": "forecast_period"}),
        issued=("time", data.time.values, {"standard_name": "forecast_reference_time"}),
        number=((), 0, {"standard_name": "realization"}),
        height=((), 2.0, {"standard_name": "height"}),
    )
    found = run(Predict(input=frozen(data, SHIFTS), split=None), cache=cache).open()
    assert set(found.coords) == {"init_time", "lead", "time", "member", "height", "lat", "lon"}


@pytest.mark.slow
def test_forecast_too_large_to_hold_is_written_lead_by_lead_and_scores_as_its_model(cache, monkeypatch):
    monkeypatch.setattr(writing, "_PARTITION_BYTES", 100)
    result = run(Predict(input=drifting()), cache=cache)
    assert result.open().air.encoding["shards"][:2] == (1, 1)
    expected = members_from(layered(20).air[11:], 2)
    np.testing.assert_allclose(result.open().air_members, expected, rtol=1e-6)
    np.testing.assert_allclose(load_model(result.stages["train"].url)(layered(20)).air_members[10:], expected, 1e-6)
    fields = {"metrics": ["crps"], "baselines": ["persistence"]}
    stored = run(Evaluate(input=Fetch(url=result.url, along="init_time"), data=layered(20), **fields), cache=cache)
    direct = run(Evaluate(input=drifting(), **fields), cache=cache)
    for key in ("air/lead=12h/crps", "persistence/air/lead=12h/crps"):
        assert stored.metrics[key] == pytest.approx(direct.metrics[key], rel=1e-5)


class Counted(Persist):
    samples = 0

    def forward(self, history):
        Counted.samples += len(history)
        return super().forward(history)


@pytest.mark.parametrize("most_bytes", [1 << 28, 100])  # a shard of all leads, or of one
def test_an_interrupted_prediction_keeps_its_sound_partitions(cache, monkeypatch, most_bytes):
    def crash(event):
        if isinstance(event, events.Progress) and (event.unit, event.done) == ("partitions", 4):
            raise Crash

    monkeypatch.setattr(writing, "_PARTITION_BYTES", most_bytes)
    data, model = weather(6), {"use": Counted, "shifts": SHIFTS.tolist()}
    stage = Predict(input=Train(input=data, task={"use": "forecast", "rollout": 2}, model=model, **FROZEN), split=None)
    with pytest.raises((Crash, PipelineError)):
        run(stage, cache=cache, listeners=[crash])
    damaged = next(cache.glob("jobs/*/*/air_members/c/1/0/0/0/0"))
    damaged.write_bytes(bytes([(stored := damaged.read_bytes())[0] ^ 1]) + stored[1:])
    next(cache.glob("jobs/*/*/air/c/2/0/0/0")).unlink()
    Counted.samples = 0
    found = run(stage, cache=cache).open()
    # One sample shows the output's form. Each passes once for the first lead, and for each member for the second.
    assert Counted.samples == 3 * (1 + 4)
    expected = data.air + xr.DataArray([1, 2], dims="lead") * xr.DataArray(SHIFTS, dims="member")
    np.testing.assert_allclose(found.air_members, expected.transpose("time", "lead", "member", ...), rtol=1e-6)
    np.testing.assert_allclose(found.air, found.air_members.mean("member"), rtol=1e-6)
    Counted.samples = 0
    run(stage, cache=cache, force=stage)
    assert Counted.samples == 3 * (1 + 6)


@pytest.mark.slow
def test_trajectories_and_other_calendars(cache):
    data = trajectories(5, steps=6)
    found = run(Predict(input=frozen(Normalize(input=data), history=2, rollout=2, stride=2), split=None), cache=cache)
    assert found.open().u.dims == ("sample", "init_time", "lead", "x", "y")
    np.testing.assert_allclose(found.open().u[:, :, 1], data.u[:, 1::2], atol=1e-6)
    np.testing.assert_allclose(found.open().time, [[0.2, 0.3], [0.4, 0.5], [0.6, 0.7]])

    durations = np.arange(7).astype("m8[h]").astype("m8[ns]")
    found = run(Predict(input=frozen(data.assign_coords(time=durations[:6]), history=2), split=None), cache=cache)
    np.testing.assert_array_equal(found.open().time[:, 0], durations[2:])

    months = xr.date_range("2000-01-01", periods=14, freq="MS", calendar="noleap", use_cftime=True)
    model = frozen(Normalize(input=weather(12).assign_coords(time=months[:12]), per=["month"]), rollout=2)
    found = run(Predict(input=model, data=weather(1).assign_coords(time=months[11:12])), cache=cache).open()
    assert (found.lead.values.tolist(), found.time.values.tolist()) == ([1, 2], [months[12:].tolist()])
    air = weather(12).air.values  # December's anomaly persists, and is taken back with February's statistics
    np.testing.assert_allclose(
        found.air[0, 1], (air[0] - air[11].mean()) / air[11].std() * air[1].std() + air[1].mean(), 1e-5
    )
    with pytest.raises(DataError, match="needs 3 successive steps"):
        run(Predict(input=frozen(weather(9), history=3), data=weather(2)), cache=cache)


def test_table_without_its_target(cache):
    model, new = training(input=Normalize(input=table() * 50 + 9), epochs=1), table(7)[["x"]] * 40
    result = run(Predict(input=model, data=new), cache=cache)
    x, y = (table()[name].values.astype("float64") * 50 + 9 for name in "xy")
    scaled = torch.tensor((new.x.values - x.mean()) / x.std(), dtype=torch.float32)
    expected = load_model(result.stages["train"].url).module(scaled).detach().numpy() * y.std() + y.mean()
    assert result.open().y.dims == ("sample", "out")
    np.testing.assert_allclose(result.open().y, expected, rtol=1e-4)


class Signs(Task):
    """Tells 4 from 9 by the first feature, and gives a quantity of its own."""

    def training_step(self, model, batch, step):
        return model.shifts.sum(), 1

    def scoring(self):
        return {"metrics": [Hits()], "by": ["site"], "save": True}

    def predict(self, model, batch, step):
        chance = batch["x"][:, 0].sigmoid()
        truth = {"digit": (batch["digit"] == 9).long().where(batch["digit"] > 0, -1)}
        return Prediction({"digit": torch.stack([1 - chance, chance], 1)}, truth, classes={"digit": [4, 9]})


class Hits(Metric):
    def sums(self, case):
        return case.mean_of(case.error == 0)


def test_classifier_is_scored_by_group_and_saved_with_its_own_labels(cache):
    data = table(12)[["x"]].assign(digit=("sample", [4, 9, 9, -1] * 3)).assign_coords(site=("sample", list("ab" * 6)))
    result = run(Evaluate(input=Train(input=data, task=Signs, model=Persist, **FROZEN), split=None), cache=cache)
    chosen, known = np.where(data.x[:, 0] > 0, 9, 4), data.digit.values > 0
    hits = chosen == data.digit.values
    expected = {
        "samples": 12,
        "hits": hits[known].mean(),
        "site=a/hits": hits[::2].mean(),
        "site=b/hits": hits[1::4].mean(),
    }
    assert result.metrics == pytest.approx(expected)
    saved = xr.open_zarr(f"{result.url}/predictions.zarr")
    assert (saved.digit.values.tolist(), saved.site.values.tolist()) == (chosen.tolist(), list("ab" * 6))
    np.testing.assert_array_equal(saved.digit_truth, data.digit)
    np.testing.assert_allclose(saved.digit_probability.sel({"class": 9}), 1 / (1 + np.exp(-data.x[:, 0])), rtol=1e-6)


@pytest.mark.slow
def test_exported_roll_out_takes_the_times_of_its_forcings(cache):
    task = {"use": "forecast", "history": 2, "rollout": 2, "forcings": ["sun"]}
    model = {"use": "token_transformer", "width": 4, "heads": 1, "depth": 1, "members": 2}
    stage = Train(input=Normalize(input=weather(8)), task=task, model=model, optimizer={"use": "sgd", "lr": 1}, steps=2)
    result, new = run(Export(input=stage), cache=cache), weather(4, start=701)
    seconds = torch.from_numpy(new.time.values.astype("M8[s]").astype("int64"))
    found = torch.export.load(f"{result.url}/model.pt2").module()(
        torch.from_numpy(new.air.values[None, :2]), seconds[None]
    )
    expected = load_model(result.stages["train"].url)(new.isel(time=[0, 1]))
    for name in ("air", "air_members"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-6)
    signature = json.loads(Path(result.url, "signature.json").read_text())
    assert signature["outputs"]["air_members"]["axes"] == ["batch", "lead", "member", "lat", "lon"]
    assert signature["inputs"]["time"]["units"] == "seconds since 1970-01-01"
