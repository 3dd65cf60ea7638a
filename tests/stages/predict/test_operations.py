"""Predictions as data: the stages after them, a new day, random draws, known variables, and files."""

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import cli, weather, write, write_files
from learners import FROZEN, Persist, frozen

from pipeline import ConfigError, DataError, Prediction, Task, Transform, events, load_model, plan, run
from stages import Derive, Evaluate, Normalize, Predict, Train, Write

NOISY = """
    import torch
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = torch.nn.Parameter(torch.zeros(()))

        def forward(self, history):
            return history[:, -1:] + self.shift + torch.randn(len(history), 3, *history.shape[2:])
"""
DAILY = """
    stages:
      raw: {use: fetch, url: "days/air_*.nc", partition_rows: 4}
      parts: {use: split, input: raw, ranges: {train: {end: 2020-01-02}, test: {start: 2020-01-03}}}
      model: {use: train, input: parts, task: forecast, model: "net.py:Noisy", optimizer: {use: sgd, lr: 0}, steps: 1}
      ahead: {use: predict, input: model, task: {use: forecast, rollout: 2}}
      warm: {use: derive, input: ahead, variables: {c: "air - 273.15"}}
      file: {use: write, input: ahead, url: out/latest.nc, replace: true, attrs: {institution: here}}
"""


@pytest.mark.slow
def test_a_new_day_computes_only_that_day_with_noise_of_its_own(tmp_path):
    write_files(tmp_path / "days", 7, rows=4)
    write(tmp_path / "net.py", NOISY)
    catalog = write(tmp_path / "c.yaml", DAILY)
    assert cli("plan", catalog, "--json").statuses["warm"] == "run"
    first = cli("run", catalog, "--json").stages
    write_files(tmp_path / "days", 1, rows=4, first=7)
    assert cli("gc", catalog, "--delete").status == 0
    second = cli("run", catalog, "--json").stages
    assert (second["model"]["status"], second["ahead"]["samples"]) == ("cached", {"computed": 4, "reused": 20})
    fresh = cli("run", catalog, "ahead", "--json", "--cache", tmp_path / "other", "--set", "stages.ahead.batch_size=5")
    found = xr.open_zarr(second["ahead"]["url"]).load()
    xr.testing.assert_equal(found, xr.open_zarr(fresh.stages["ahead"]["url"]))
    noise = (found.air_members[:, 0] - weather(32).air[8:].values[:, None]).values.reshape(24, -1)
    assert np.abs(np.corrcoef(noise) - np.eye(24)).max() < 0.45 and noise.std() == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(xr.open_zarr(second["warm"]["url"]).c, found.air - 273.15, atol=1e-4)

    written = xr.load_dataset(tmp_path / "out/latest.nc", engine="netcdf4")
    xr.testing.assert_equal(written, found)
    assert (written.model_key, written.institution) == (first["model"]["key"], "here")
    assert cli("run", catalog, "--json").statuses["file"] == "cached"
    (tmp_path / "out/latest.nc").unlink()
    assert cli("run", catalog, "--json").statuses["file"] == "ran"
    assert cli("publish", catalog, "ahead", tmp_path / "out/latest.nc").status == 2
    assert cli("publish", catalog, "warm", tmp_path / "out/latest.nc", "--replace").status == 0
    assert "c" in xr.load_dataset(tmp_path / "out/latest.nc")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["latest.nc"]


class Jitter(Task):
    def training_step(self, model, batch, step):
        return model.shifts.sum(), 1

    def predict(self, model, batch, step):
        noise = torch.tensor([random.normal() for random in step.generators(batch)]).view(-1, 1, 1)
        return Prediction({"air": (0 * batch["air"].nan_to_num() + noise).float()}, {"air": batch["air"]})


def test_draws_follow_the_labels_and_points_without_a_truth_are_missing(cache):
    sea = weather(1).lon > 200
    model = Train(input=weather(4).where(~sea), task=Jitter, model=Persist, **FROZEN)
    early, late, other = (
        run(Predict(input=model, data=weather(3, start), seed=seed), cache=cache).open().air
        for start, seed in [(10, None), (12, 0), (12, 1)]
    )
    loaded = load_model(run(model, cache=cache).url, classes=[Jitter])(weather(3, 12)).air
    xr.testing.assert_equal(early[2], late[0])
    np.testing.assert_array_equal(loaded, late)
    assert len({*early.values[:, 0, 0], *late.values[:, 0, 0], *other.values[:, 0, 0]}) == 8
    np.testing.assert_array_equal(late.isnull(), sea.broadcast_like(late))


class Labelled(Task):
    """It adds a label of each row to `air`, and classifies `cover`."""

    def sampling(self, schema):
        return {"variables": ["air", "cover", "depth", "gain"]}

    def training_step(self, model, batch, step):
        return model.shifts.sum(), 1

    def predict(self, model, batch, step):
        air = batch["air"].nan_to_num() + batch["gain"].view(-1, 1, 1)
        cover = torch.stack([0 * air + 0.2, 0 * air + 0.8], dim=1)
        predicted = {"air": air, "cover": cover, "depth": batch["depth"].float()}
        return Prediction(predicted, {name: batch[name] for name in predicted}, classes={"cover": [0, 1]})


def labelled(rows, gain=0.0):
    data = weather(rows).assign_coords(gain=("time", np.full(rows, gain)))
    whole = xr.zeros_like(data.air, "int16")
    return data.assign(cover=whole.where(data.lon < 200, -1), depth=whole - 5)


def test_a_row_is_computed_again_when_a_label_that_the_task_reads_has_changed(cache):
    model = Train(input=labelled(4), task=Labelled, model=Persist, **FROZEN)
    for gain in (1.0, 2.0):
        found = run(Predict(input=model, data=labelled(3, gain)), cache=cache).open()
        np.testing.assert_allclose(found.air, weather(3).air + gain, rtol=1e-6)


def test_only_points_that_no_row_has_a_truth_for_are_missing_classes_too(cache):
    data = labelled(200)
    data["air"][np.arange(200) != 1, 0, 0] = np.nan
    found = run(Predict(input=Train(input=data, task=Labelled, model=Persist, **FROZEN), data=labelled(1)), cache=cache)
    found, sea = found.open().isel(time=0, lat=0), (data.lon > 200).values
    assert found.air.notnull().all() and (found.depth == -5).all()
    np.testing.assert_array_equal(found.cover, np.where(sea, -1, 1))
    np.testing.assert_array_equal(found.cover_probability.isnull().all("class"), sea)


class Doubled(Transform):
    def apply(self, data):
        return data.assign(twice=2 * data.air)


def test_an_unknown_label_is_refused_before_any_training(cache):
    ahead = Predict(input=frozen(weather(9)), split=None)
    with pytest.raises(ConfigError, match="no label 'site'"):
        plan(Evaluate(input=ahead, data=weather(9), by=["site"]), cache=cache)
    seen = []
    with pytest.raises(ConfigError, match="no label 'site'"):  # only its first rows tell what `Doubled` gives
        stage = Evaluate(input=frozen(Doubled(input=weather(9))), split=None, by=["site"])
        run(stage, cache=cache, listeners=[seen.append])
    assert seen and not any(isinstance(event, events.TrainingStarted) for event in seen)


@pytest.mark.parametrize("wrong", ["derive, variables: {c: aire}", "select, variables: [aire]"])
@pytest.mark.slow
def test_a_mistake_after_predict_stops_only_its_dependents(tmp_path, wrong):
    """That of `select` shows as it is planned, and that of `derive` as it runs."""
    write_files(tmp_path / "days", 4, rows=4)
    write(tmp_path / "net.py", NOISY)
    entries = DAILY + f"      bad: {{input: ahead, use: {wrong}}}\n      again: {{use: select, input: bad}}\n"
    reply = cli("run", write(tmp_path / "c.yaml", entries))
    rows = {line.split()[0]: line.split()[1] for line in reply.out.splitlines() if len(line.split()) > 1}
    assert (rows["bad"], rows["again"], rows["file"]) == ("failed", "skipped", "ran")
    assert reply.status == 2 and reply.err.count("did you mean 'air'") == 1


def test_the_variants_of_a_sweep_may_not_write_one_file(tmp_path):
    write_files(tmp_path / "days", 4, rows=4)
    write(tmp_path / "net.py", NOISY)
    reply = cli("plan", write(tmp_path / "c.yaml", DAILY.replace("steps: 1", "steps: 1, sweep: {seed: [0, 1]}")))
    assert reply.status == 2 and "stage 'file[seed=1]': 'file[seed=0]' writes to" in reply.err


def test_predictions_are_scored_and_trained_on(cache):
    ahead = Predict(input=frozen(weather(12), [0.5]), split=None)
    scores = run(Evaluate(input=ahead, data=weather(12), metrics=["bias"], baselines=["persistence"]), cache=cache)
    assert scores.metrics["air/bias"] - scores.metrics["persistence/air/bias"] == pytest.approx(0.5, abs=1e-4)
    both = Derive(input=ahead, variables={"twice": "2 * air"})
    task = {"use": "supervised", "inputs": ["air"], "targets": ["twice"]}
    linear = {"use": torch.nn.Linear, "in_features": 6, "out_features": 6}
    assert run(Train(input=Normalize(input=both), task=task, model=linear, steps=2), cache=cache).metrics["steps"] == 2


class Forced(Persist):
    def forward(self, history, context):
        return history[:, -1] + context[:, -1:] + self.shifts


def test_known_variables_come_from_another_source_beyond_the_end(cache):
    def forced(rows, start=0):
        data = weather(rows, start)
        return data.assign(sun=xr.zeros_like(data.air) + xr.DataArray(np.arange(start, start + rows), dims="time"))

    task = {"use": "forecast", "known": ["sun"], "rollout": 2}
    model = Train(input=Normalize(input=forced(8), variables=["sun"]), task=task, model=Forced, **FROZEN)
    today = forced(2, 20)
    found = run(Predict(input=model, data=today, known=forced(9, 15)[["sun"]]), cache=cache).open()
    sun = (np.array([[21, 22], [22, 23]]) - 3.5) / np.arange(8).std()
    np.testing.assert_allclose(found.air, today.air.values[:, None] + sun.cumsum(1)[..., None, None], rtol=1e-6)
    with pytest.raises(DataError, match=r"1 of 2 initial times, the last at 2020-01-06T06.* lack 'sun'"):
        run(Predict(input=model, data=today, known=forced(8, 15)[["sun"]]), cache=cache)
    with pytest.warns(UserWarning, match="2 of 3 initial times.* left out; give `known`"):
        run(Predict(input=model, data=forced(3, 20)), cache=cache)
    with pytest.raises(ConfigError, match="none of the model's variables"):
        plan(Predict(input=model, data=today, known=weather(3).rename(air="son")), cache=cache)


def test_a_zarr_is_replaced_in_one_step_and_nothing_else_is(tmp_path, cache, bucket):
    url = tmp_path / "out/air.zarr"
    for rows in (3, 5):
        run(Write(input=weather(rows), url=url, replace=True), cache=cache)
        xr.testing.assert_identical(xr.open_zarr(url).load(), weather(rows))
    assert len(list(url.parent.iterdir())) == 2  # the link and its folder
    write(tmp_path / "mine.zarr/notes.txt", "precious")
    with pytest.raises(ConfigError, match="holds something else"):
        run(Write(input=weather(3), url=tmp_path / "mine.zarr", replace=True), cache=cache)
    run(Write(input=weather(3), url=f"{bucket.url}/air.nc"), cache=cache, storage=bucket.storage)
    xr.testing.assert_identical(xr.load_dataset(bucket.fs.open(f"{bucket.url}/air.nc")), weather(3))
