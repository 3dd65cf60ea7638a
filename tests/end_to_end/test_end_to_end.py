"""The shipped catalogs, from the command line, on real data. Expected figures come from numpy or are cited."""

import json
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from helpers import ROOT, cli, command, shared, write

from pipeline import Catalog, run
from stages import Evaluate, Fetch, Normalize, Split, Tokenize, Train

QUICKSTART = ROOT / "catalogs/quickstart.yaml"
A1B = ROOT / "catalogs/data/A1B_north_america.nc"
ONE_RANK = ("--set", "stages.model.resources.ranks=1")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    cache = tmp_path_factory.mktemp("demo")
    return cache, command("run", QUICKSTART, "--cache", cache, "--json").stages


def test_quickstart_beats_persistence(demo):
    air = xr.open_dataset(A1B).air_temperature.astype("float64")
    error = air.values[196:] - air.values[195:-1]  # the test split starts at row 192, and a window has 4 + 1 rows
    weights = np.broadcast_to(np.cos(np.deg2rad(air.latitude.values.astype("float64")))[:, None], error.shape)
    metrics = demo[1]["scores"]["metrics"]
    assert metrics["samples"] == 44
    assert metrics["persistence/air_temperature/rmse"] == pytest.approx(
        np.average(error**2, weights=weights) ** 0.5, rel=1e-5
    )
    assert metrics["persistence/air_temperature/mae"] == pytest.approx(
        np.average(abs(error), weights=weights), rel=1e-5
    )
    assert metrics["persistence/air_temperature/bias"] == pytest.approx(-np.average(error, weights=weights), abs=1e-5)
    anomaly = air.values[196:] - air.values[:168].mean(axis=0)
    assert metrics["climatology/air_temperature/rmse"] == pytest.approx(
        np.average(anomaly**2, weights=weights) ** 0.5, rel=1e-5
    )
    assert metrics["air_temperature/rmse"] < 0.9 * metrics["persistence/air_temperature/rmse"]


def test_json_follows_the_contract(demo):
    stages = demo[1]
    assert {name: stage["status"] for name, stage in stages.items()} == {
        "raw": "ran", "parts": "fused", "scaled": "fused", "tokens": "ran", "model": "ran", "scores": "ran",
    }  # fmt: skip
    assert stages["raw"]["partitions"] == {"computed": 1, "reused": 0}
    assert "url" not in stages["parts"]
    assert stages["model"]["metrics"]["steps"] == 110
    assert (ROOT / stages["model"]["url"] / "model.safetensors").is_file()
    chain = json.loads((ROOT / stages["model"]["url"] / "chain.json").read_text())
    assert [step["name"] for step in chain["steps"]] == ["scaled", "tokens"]


def test_second_run_computes_nothing_and_never_imports_torch(demo):
    script = (
        "import sys; from pipeline.cli.main import main; main(standalone_mode=False); assert 'torch' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "run", QUICKSTART, "--cache", demo[0], "--json"], capture_output=True, check=True
    )
    again = json.loads(done.stdout)["stages"]
    assert {stage["status"] for stage in again.values()} == {"cached", "fused"}
    assert again["scores"]["metrics"] == demo[1]["scores"]["metrics"]


def test_learning_rate_reruns_only_model_and_scores(demo):
    change = (QUICKSTART, "--cache", demo[0], "--json", "--set", "stages.model.optimizer.lr=2e-3", *ONE_RANK)
    planned = cli("plan", *change).stages
    assert [name for name, stage in planned.items() if stage["status"] == "run"] == ["model", "scores"]
    assert planned["model"]["reason"] == "optimizer.lr: 0.003 -> 0.002"
    done = cli("run", *change).stages
    assert [name for name, stage in done.items() if stage["status"] == "ran"] == ["model", "scores"]
    assert {name: stage["key"] for name, stage in done.items()} == {
        name: stage["key"] for name, stage in planned.items()
    }


def test_python_graph_shares_the_cache(demo):
    parts = Split(
        input=Fetch(url=A1B, variables=["air_temperature"]), fractions={"train": 0.7, "val": 0.1, "test": 0.2}
    )
    model = Train(
        input=Tokenize(input=Normalize(input=parts), size={"longitude": 7, "latitude": 5}, edge="pad"),
        task={"use": "forecast", "history": 4},
        model="token_transformer",
        optimizer={"use": "adamw", "lr": 0.003},
        scheduler={"use": "cosine", "warmup_steps": 10},
        batch_size=16,
        epochs=10,
    )
    scores = Evaluate(input=model, metrics=["rmse", "mae", "bias"], baselines=["persistence", "climatology"])
    for stage in (scores, Catalog.load(QUICKSTART)["scores"]):
        result = run(stage, cache=demo[0])
        assert (result.status, result.url) == ("cached", demo[1]["scores"]["url"])


def test_one_rank_gives_the_scores_of_two(demo, cache):
    alone = cli("run", QUICKSTART, "--cache", cache, "--json", *ONE_RANK).stages
    assert alone["model"]["key"] == demo[1]["model"]["key"]
    assert alone["scores"]["metrics"] == pytest.approx(demo[1]["scores"]["metrics"], abs=1e-3)


def test_stores_open_and_invert_to_the_source(demo):
    source = xr.open_dataset(A1B).air_temperature
    np.testing.assert_array_equal(xr.open_zarr(demo[1]["raw"]["url"]).air_temperature, source)
    tokens = xr.open_zarr(demo[1]["tokens"]["url"])
    assert tokens.air_temperature.dims == (
        "time",
        "latitude_token",
        "longitude_token",
        "latitude_patch",
        "longitude_patch",
    )
    back = run(Catalog.load(QUICKSTART)["tokens"], cache=demo[0]).invert(tokens).air_temperature
    np.testing.assert_allclose(back, source, rtol=2**-23)
    assert back.attrs["units"] == "K"
    for name in source.dims:
        np.testing.assert_array_equal(back[name], source[name])


def test_closing_table(demo):
    reply = cli("run", QUICKSTART, "--cache", demo[0])
    rows = [line.split() for line in reply.out.splitlines()]
    assert ["air_temperature", "(K)", "persistence", "0.76576", "0.56134", "-0.039715"] in rows
    assert any(row[:2] == ["raw", "cached"] and row[3] == "MB" for row in rows)
    assert "\x1b" not in reply.out + reply.err


def test_weather_catalog_from_s3(bucket, cache, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
    data = bucket.upload(shared("data/weather/ncep_air_temperature.zarr"))
    arguments = ("run", ROOT / "catalogs/weather.yaml", "--set", f"data={data}", "--cache", cache, "--json")
    # One rank costs far less, and `test_one_rank_gives_the_scores_of_two` says that nothing else differs.
    stages = cli(*arguments, *ONE_RANK).stages
    # The figures were computed with numpy, in float64, from the source.
    assert stages["scaled"]["metrics"] == pytest.approx({"air/mean": 279.805267, "air/std": 16.891880}, abs=1e-5)
    metrics = stages["scores"]["metrics"]
    assert metrics["samples"] == 580
    assert metrics["persistence/air/rmse"] == pytest.approx(2.196500, abs=1e-5)
    assert metrics["air/rmse"] <= 1.45


def test_differently_packed_files_with_several_variables(tmp_path):
    folder = shared("data/weather/era5_monthly_peru")
    catalog = write(
        tmp_path / "peru.yaml",
        f"""
        stages:
          raw: {{use: fetch, url: "{folder}/*.nc"}}
          parts: {{use: split, input: raw, ranges: {{train: {{end: 2014}}, test: {{start: 2015}}}}}}
          scaled: {{use: normalize, input: parts}}
          tokens: {{use: tokenize, input: scaled, size: {{latitude: 18, longitude: 27}}, edge: pad}}
          model: {{use: train, input: tokens, task: forecast, model: token_transformer, steps: 3}}
          scores: {{use: evaluate, input: model, baselines: [persistence, climatology]}}
        """,
    )
    stages = cli("run", catalog, "--json").stages
    t2m = xr.open_zarr(stages["raw"]["url"]).t2m.values.astype("float64")
    assert (t2m.mean(), t2m.std()) == pytest.approx((294.113, 5.66145), rel=2e-6)
    source = xr.concat([xr.open_dataset(path) for path in sorted(folder.glob("*.nc"))], "time")
    weights = np.cos(np.deg2rad(source.latitude.astype("float64")))
    scored = source.isel(time=slice(289, None))
    normals = source.isel(time=slice(288)).groupby("time.month").mean()
    for name in ("t2m", "tp", "u10"):
        errors = {
            "persistence": scored[name] - source[name].shift(time=1),
            "climatology": scored[name].groupby("time.month") - normals[name],
        }
        for who, error in errors.items():
            expected = float((error**2).weighted(weights).mean()) ** 0.5
            assert stages["scores"]["metrics"][f"{who}/{name}/rmse"] == pytest.approx(expected, rel=1e-4)
