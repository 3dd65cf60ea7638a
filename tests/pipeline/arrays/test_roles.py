"""What an axis means is said once, on `fetch`, and every later stage goes by it."""

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import layered
from learners import frozen

from pipeline import ConfigError, Index, Schema, ShardedDataset, load_model, plan, run
from stages import Evaluate, Fetch, Normalize, Rename, Select, Split

ROLES = {"iteration": "window", "band": "level", "x": "periodic"}


@pytest.fixture
def source(tmp_path):
    values = np.random.default_rng(0).normal(size=(8, 6, 2, 8)) * np.array([1, 100])[:, None]
    data = xr.Dataset({"u": (("sample", "iteration", "band", "x"), values.astype("float32"))})
    data.to_netcdf(tmp_path / "runs.nc")
    return data, tmp_path / "runs.nc"


def test_roles_are_guessed_from_names_and_coordinates():
    schema = Schema.like(data := layered(4), Index.of(data, "time"))
    assert schema.roles == {"time": "window", "level": "level", "lat": "spatial", "lon": "periodic"}


def test_a_role_that_equals_the_guess_is_in_no_key(tmp_path, cache):
    layered(4).to_netcdf(url := tmp_path / "air.nc")
    guessed = {"time": "window", "level": "level", "lat": "spatial", "lon": "periodic"}
    keys = [plan(Fetch(url=url, roles=roles), cache=cache)["fetch"].key for roles in ({}, guessed, {"lon": "spatial"})]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.slow
def test_declared_roles_reach_statistics_windows_crops_scores_and_a_loaded_model(source, cache):
    data, url = source
    parts = Split(input=Fetch(url=url, roles=ROLES), fractions={"train": 0.5, "test": 0.5})
    scaled = run(Normalize(input=parts), cache=cache).open().u[:4]
    np.testing.assert_allclose(scaled.std(["sample", "iteration", "x"]), 1, rtol=1e-5)

    renamed = run(Rename(input=parts, names={"iteration": "n", "x": "y"}), cache=cache).url
    batch = next(iter(ShardedDataset(renamed, window=2, crop={"y": 4}, batch_size=80)))
    assert set(batch["origin"][:, 0].tolist()) == set(range(8))
    for crop, row, step, (x,) in zip(
        batch["u"], batch["index"], batch["offset"], batch["origin"].tolist(), strict=True
    ):
        np.testing.assert_array_equal(crop, np.roll(data.u.values[row, step : step + 2], -x, axis=-1)[..., :4])

    model = frozen(Normalize(input=parts))
    scores = run(Evaluate(input=model), cache=cache).metrics
    expected = np.sqrt((data.u[4:].diff("iteration") ** 2).mean(["sample", "iteration", "x"]))
    np.testing.assert_allclose([scores["u/band=0/rmse"], scores["u/band=1/rmse"]], expected, rtol=1e-4)
    short = data.isel(iteration=slice(3))
    np.testing.assert_allclose(load_model(run(model, cache=cache).url)(short).u, short.u, rtol=1e-4, atol=1e-4)


def test_a_part_of_a_periodic_axis_does_not_wrap(source, cache):
    part = Select(input=Fetch(url=source[1], roles=ROLES), where={"x": [0, 1, 2, 3, 4]})
    data = ShardedDataset(run(part, cache=cache).url, window=1, crop={"x": 4}, batch_size=48)
    assert set(torch.cat([batch["origin"] for batch in data]).ravel().tolist()) == {0, 1}


def test_windows_may_run_along_rows_whose_name_says_otherwise(source, cache):
    url = run(Fetch(url=source[1], roles={"sample": "window"}), cache=cache).url
    assert ShardedDataset(url, window=3).samples == 6


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"bands": "level"}, "there is no axis 'bands'"),
        ({"sample": "level"}, "rows lie along 'sample'"),
        ({"band": "window", "x": "window"}, "only one axis"),
    ],
)
def test_roles_that_cannot_be_are_refused(source, cache, roles, message):
    with pytest.raises(ConfigError, match=message):
        plan(Fetch(url=source[1], roles=roles), cache=cache)
