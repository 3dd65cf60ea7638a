"""Masked-token models through the whole pipeline. Expected figures come from xarray and scipy."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import ROOT, cli, weather
from scipy.interpolate import CubicSpline

from pipeline import ConfigError, load_model, plan, run
from stages import Evaluate, Export, Normalize, Predict, Split, Tokenize, Train

pytestmark = pytest.mark.slow

TINY = {"width": 24, "encoder": 1, "decoder": 1, "heads": 2, "members": 3}


def run_catalog(name, data, cache, changes):
    changes = {**{f"model.model.{field}": value for field, value in TINY.items()}, **changes}
    settings = [word for field, value in changes.items() for word in ("--set", f"stages.{field}={value}")]
    return cli("run", ROOT / "catalogs" / name, "--set", f"data={data}", *settings, "--cache", cache, "--json").stages


def rmse(errors, lat="lat"):
    return float(np.sqrt((errors.astype(float) ** 2).weighted(np.cos(np.deg2rad(errors[lat]))).mean()))


def test_the_shipped_catalog_learns_to_interpolate(tmp_path, cache):
    data = weather(100, lat=7, lon=8)
    data["air"] += xr.DataArray(np.resize([3, 0, -3, 0], 100), dims="time")  # a day that four steps cannot resolve
    data.to_netcdf(tmp_path / "air.nc")
    changes = {"model.task.mask": "interpolation", "model.resources.ranks": 1, "model.epochs": 8}
    changes |= {"model.scheduler.warmup_steps": 1, "model.optimizer.lr": 0.01}
    found = run_catalog("weather-masked.yaml", tmp_path / "air.nc", cache, changes)["scores"]["metrics"]
    windows = data.air[80:].rolling(time=5).construct("step")[4:]
    cubic = CubicSpline([0, 1, 3, 4], windows[..., [0, 1, 3, 4]], axis=-1)(2)
    assert found["samples"] == 16
    assert found["cubic/air/rmse"] == pytest.approx(rmse(windows[..., 2] - cubic), rel=1e-4)
    assert found["linear/air/rmse"] == pytest.approx(
        rmse(windows[..., 2] - windows[..., [1, 3]].mean("step")), rel=1e-4
    )
    assert found["air/crps"] < found["air/mae"] < found["air/rmse"] < found["cubic/air/rmse"] / 2


def weatherbench(path):
    """The layout of WeatherBench 2's ERA5 at 0.25 degrees, on a coarser grid and with a few days of each year."""
    starts = np.array(["2016-01", "2017-01", "2019-01", "2020-01"], "M8[ns]")
    coords = {
        "time": (starts[:, None] + np.timedelta64(6, "h") * np.arange(6)).ravel(),
        "level": [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000],
        "latitude": ("latitude", np.linspace(90, -90, 55, dtype="f"), {"units": "degrees_north"}),
        "longitude": ("longitude", np.arange(0, 360, 3, dtype="f"), {"units": "degrees_east"}),
    }
    data, draw = xr.Dataset(coords=coords), np.random.default_rng(0).standard_normal
    for dims, names in {
        ("time", "level"): ["u_component_of_wind", "v_component_of_wind", "temperature"],
        ("time",): ["2m_temperature", "10m_wind_speed"],
        (): ["land_sea_mask", "geopotential_at_surface"],
    }.items():
        for name in names:
            shape = [data.sizes[dim] for dim in (*dims, "latitude", "longitude")]
            data[name] = (*dims, "latitude", "longitude"), 5 * draw(shape, "f")
            data[name].encoding["chunks"] = [1, *shape[1:]] if dims else shape
    data.to_zarr(path, zarr_format=2, consolidated=True)
    return data


def test_the_era5_catalog_trains_on_crops_and_scores_the_globe(tmp_path, cache):
    data = weatherbench(tmp_path / "era5.zarr")
    changes = {"raw.gaps": "allow", "model.steps": 1, "model.batch_size": 2}
    found = run_catalog("era5.yaml", tmp_path / "era5.zarr", cache, changes)["scores"]["metrics"]
    truth = data.temperature.sel(time="2020", level=[500, 700, 850])
    errors = truth[4:] - truth[3]
    assert found["persistence/temperature/level=700/rmse"] == pytest.approx(rmse(errors[:, 1], "latitude"), rel=1e-5)
    assert found["persistence/temperature/lead=12h/rmse"] == pytest.approx(rmse(errors[1], "latitude"), rel=1e-5)
    # Hardly trained, the model is persistence: so every tile has come back to its own place.
    assert found["temperature/rmse"] == pytest.approx(rmse(errors, "latitude"), rel=0.01)
    assert not [name for name in found if "land_sea_mask" in name]


def trained(data, members=3, **task):
    task = {"use": "masked_tokens", "window": 3, "token": {"lat": 2, "lon": 3}, **task}
    parts = Normalize(input=Split(input=data, fractions={"train": 0.75, "test": 0.25}))
    model = {"use": "multi_field_transformer", **TINY, "members": members}
    return Train(input=parts, task=task, model=model, optimizer={"use": "sgd", "lr": 1e-9}, steps=1, batch_size=4)


def test_a_bert_model_is_scored_as_a_forecaster_where_time_lies_inside_rows(cache):
    data = xr.concat([weather(4, lon=12) * (1 + n / 50) for n in range(8)], "sample")
    data.air[..., 1, 2] = np.nan
    model = trained(data, crop={"lat": 4, "lon": 6}, overlap=1)
    future = {"use": "masked_tokens", "mask": {"use": "forecast", "slices": 1}}
    found = run(Evaluate(input=model, task=future), cache=cache).metrics
    assert found["persistence/air/rmse"] == pytest.approx(rmse(data.air[6:, 1:].diff("time")), rel=1e-5)
    assert found["air/rmse"] == pytest.approx(found["persistence/air/rmse"], rel=0.02)
    stages = [Evaluate(input=model, batch_size=n) for n in (4, 1)]
    whole, single = (run(stage, cache=cache, force=stage).metrics for stage in stages)
    assert whole == pytest.approx(single, rel=1e-4)


def test_a_model_of_crops_forecasts_the_whole_grid_beyond_the_datas_end(cache):
    data = weather(20, lon=12)
    model = trained(data, crop={"lat": 4, "lon": 6}, mask={"use": "forecast", "slices": 1}, forcings=["sun"])
    result = run(Predict(input=model), cache=cache)
    store = result.open()
    assert dict(store.air_members.sizes) == {"init_time": 4, "lead": 1, "member": 3, "lat": 5, "lon": 12}
    assert store.time[-1, 0] == data.time[-1] + np.timedelta64(6, "h") and store.air.units == "K"
    np.testing.assert_allclose(store.air[:, 0], data.air[16:], atol=0.7)  # untrained, it is persistence
    with pytest.raises(ConfigError, match="has the id 0123456789ab"):
        load_model("0123456789ab", cache=cache)
    loaded = load_model(run(model, cache=cache).details["run"], cache=cache)
    np.testing.assert_allclose(loaded(data.isel(time=[16, 17])).air_members, store.air_members[1], rtol=1e-6)
    between = loaded(data.isel(time=[3, 4, 5]), mask="interpolation")
    assert between.time == data.time[4]
    np.testing.assert_allclose(between.air[0], data.air[[3, 5]].mean("time"), atol=0.7)
    with pytest.raises(ConfigError, match="cannot be traced"):
        plan(Export(input=model), cache=cache)


def test_one_member_on_some_levels_beside_a_prescribed_static_field(cache):
    air = weather(20).air
    levels = xr.concat([air + 3 * i for i in range(5)], "level").assign_coords(level=[100, 300, 500, 700, 850])
    data = xr.Dataset({"air": levels.transpose("time", ...), "land": air.isel(time=0, drop=True)})
    fields = {"air": {"levels": [700, 850]}, "land": {"role": "prescribed"}}
    model = trained(data, members=1, fields=fields, mask={"use": "forecast", "slices": 1})
    result = run(Evaluate(input=model, regions={"low": {"level": (800, 1000)}}), cache=cache)
    assert "air/spread_skill" not in result.metrics  # a default of the task, which needs an ensemble
    assert result.metrics["air/region=low/rmse"] == result.metrics["air/level=850/rmse"]
    assert "level 850" in Path(result.url, "pictures.json").read_text()
    assert run(Predict(input=model), cache=cache).open().init_time[-1] == data.time[-1]


def test_forecast_takes_a_weighted_loss_and_forcings_on_padded_tokens(cache):
    data = weather(9)
    model = Train(
        input=Tokenize(input=data, size={"lat": 2, "lon": 3}, edge="pad"),
        task={"use": "forecast", "loss": "weighted_mse", "forcings": ["time_of_day", "season", "sun"]},
        model="token_transformer",
        steps=1,
    )
    # The first step's loss is that of the untrained model, which is persistence.
    assert run(model, cache=cache).metrics["train/loss"] == pytest.approx(rmse(data.air.diff("time")) ** 2, rel=1e-4)


def test_tokenized_data_is_refused_when_planning(cache):
    with pytest.raises(ConfigError, match="cuts its own tokens"):
        plan(trained(Tokenize(input=weather(), size={"lon": 3})), cache=cache)
