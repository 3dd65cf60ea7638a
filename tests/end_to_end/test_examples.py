"""The examples of the forecasting recipe, of a mesh, of a user's own task and of another package's model."""

import runpy

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import ROOT, shared, weather

from pipeline import Catalog, Mesh, load_model, run
from stages import Evaluate, Split, Train


def test_rain_over_peru_is_forecast_for_ten_years_and_keeps_its_bound(cache):
    """Hardly trained, the model gives about each point's mean. Over the dry sea, that is below this raised bound."""
    least = 2.0**-9  # metres a day
    settings = {"data": str(shared("data/weather/era5_monthly_peru") / "era5_199[1-6].nc")}
    settings |= {"stages.raw.select": {"latitude": [-12, -11], "longitude": [-78, -74]}}
    settings |= {"stages.model.task.bounds.tp": [least, None]}
    settings |= {"stages.scaled.per": ["point"], "stages.model.epochs": 1, "stages.model.model.width": 2}
    tp = run(Catalog.load(ROOT / "catalogs/rain.yaml", set=settings)["decade"], cache=cache).open().tp.load()
    assert tp.sizes["lead"] == 120
    assert tp.min(skipna=False) == least


def test_the_graph_network_takes_the_triangles_of_a_real_bay(cache):
    path = shared("data/mesh/ADH_SanDiego.nc")
    settings = {"data": str(path), "stages.model.steps": 1, "stages.model.model.width": 2}
    result = run(Catalog.load(ROOT / "catalogs/mesh.yaml", set=settings)["scores"], cache=cache)
    depth = xr.open_dataset(path).depth.values
    changes = np.diff(depth[-result.metrics["samples"] - 1 :], axis=0)
    assert result.metrics["persistence/depth/rmse"] == pytest.approx(np.sqrt(np.mean(changes**2)), rel=1e-4)
    assert Mesh.of(load_model(result.stages["model"].url).spec).connectivity.shape == (16869, 3)


def test_flow_matching_finds_the_mean_and_the_spread_of_a_known_process(cache):
    """Each point is 0.6 of its last value plus noise of 0.8, so no forecast can do better than a spread of 0.8."""
    shocks = np.random.default_rng(0).normal(size=(200, 24))
    values = shocks.copy()
    for step in range(1, len(values)):
        values[step] = 0.6 * values[step - 1] + 0.8 * shocks[step]
    data = xr.Dataset({"u": (("time", "x"), values.astype("float32"))}, {"time": weather(200).time})
    task = {"use": f"{ROOT}/examples/flow_matching.py:FlowMatching", "variable": "u", "history": 1, "solver_steps": 3}
    trained = Train(
        input=Split(input=data, fractions={"train": 0.8, "test": 0.2}),
        task={**task, "members": 16},
        model={"use": "fno", "width": 16, "depth": 1, "modes": 1, "periodic": True},
        optimizer={"use": "adam", "lr": 0.02},
        scheduler="cosine",
        batch_size=40,
        steps=200,
    )
    scores = run(Evaluate(input=trained), cache=cache).metrics
    assert scores["u/rmse"] == pytest.approx(0.8 * np.sqrt(1 + 1 / 16), rel=0.07)
    # That of a normal forecast for its own draws is its spread over the root of pi, and more for so few members.
    assert scores["u/crps"] == pytest.approx(0.8 / np.sqrt(np.pi) * (1 + 1 / 16), rel=0.07)
    assert scores["u/spread_skill"] == pytest.approx(1, abs=0.15)


def test_aurora_trains_from_a_store_and_its_scores_are_those_of_its_own_call(tmp_path, cache):
    """The store has longitude first and latitudes rising, as WeatherBench 2's coarser ones do."""
    aurora = pytest.importorskip("aurora")
    names = runpy.run_path(str(ROOT / "examples/aurora_task.py"))
    random, levels = np.random.default_rng(0), [500, 850]
    coords = {"time": weather(15).time, "level": levels, "longitude": np.arange(32) * 11.25}
    data = xr.Dataset(coords={**coords, "latitude": np.linspace(-90, 90, 17)})
    for kind, dims in (("SURFACE", ["time"]), ("ALOFT", ["time", "level"]), ("STATIC", [])):
        for own, name in names[kind].items():
            key, dims_of = f"{own}_500" if kind == "ALOFT" else own, [*dims, "longitude", "latitude"]
            values = random.normal(
                aurora.normalisation.locations[key],
                aurora.normalisation.scales[key] / 9,
                [data.sizes[dim] for dim in dims_of],
            )
            data[name] = dims_of, values.astype("float32")
    data.to_zarr(tmp_path / "era5.zarr", consolidated=False)
    settings = {"data": str(tmp_path / "era5.zarr"), "pretrained": False, "stages.model.steps": 2}
    catalog = Catalog.load(ROOT / "examples/aurora.yaml", set=settings)
    result = run(catalog["scores"], cache=cache)
    assert not list(cache.glob("stores/*/data.zarr"))

    usual = data.isel(time=[12, 13], latitude=slice(None, None, -1)).transpose(..., "latitude", "longitude")
    surface, static, aloft = (
        {own: torch.tensor(usual[name].values.copy()) for own, name in names[kind].items()}
        for kind in ("SURFACE", "STATIC", "ALOFT")
    )
    lat, lon = (torch.tensor(usual[name].values.copy()).float() for name in ("latitude", "longitude"))
    metadata = aurora.Metadata(lat, lon, (usual.time.values[1].astype("M8[s]").item(),), tuple(levels))
    batch = aurora.Batch(
        {n: v[None] for n, v in surface.items()}, static, {n: v[None] for n, v in aloft.items()}, metadata
    )
    with torch.no_grad():
        predicted = load_model(result.stages["model"].url).module(batch).surf_vars["2t"][0, 0].numpy()
    errors = data["2m_temperature"][14].T[:0:-1] - predicted
    expected = np.sqrt((errors**2).weighted(np.cos(np.deg2rad(errors.latitude))).mean())
    assert result.metrics["2m_temperature/rmse"] == pytest.approx(float(expected), rel=1e-4)
