"""Other data must be like that which the model was trained on."""

import numpy as np
import pytest
import xarray as xr
from helpers import cli, weather, write
from learners import frozen

from pipeline import ConfigError, Transform, plan, run
from pipeline.graph.conformity import check_grid
from stages import Evaluate, Train


class Turned(Transform):
    def apply(self, data):
        return data.transpose("sample", "x", "y")


def test_transposed_data_is_refused_until_it_is_turned(cache):
    values = np.random.default_rng(0).normal(size=(2, 4, 4, 4)).astype("f4")
    data = xr.Dataset({name: (("sample", "x", "y"), own) for name, own in zip("ab", values, strict=True)})
    task = {"use": "supervised", "inputs": ["a"], "targets": ["b"]}
    model = Train(input=data, task=task, model={"use": "fno", "width": 2, "depth": 1}, steps=1)
    transposed = data.transpose("sample", "y", "x")
    with pytest.raises(ConfigError, match=r"'a' has the axes \['sample', 'y', 'x'\], but the model was trained on"):
        plan(Evaluate(input=model, data=transposed), cache=cache)
    usual, turned = (run(Evaluate(input=model, data=own), cache=cache) for own in (data, Turned(input=transposed)))
    assert turned.metrics == usual.metrics


def test_a_map_that_lies_a_few_cells_away_is_refused_and_one_that_is_rounded_is_not():
    northings = 5_300_000.3 + 10 * np.arange(50)
    trained_on = xr.Dataset(coords={"y": northings})
    check_grid(xr.Dataset(coords={"y": northings.astype("f4")}), trained_on, "sample")
    with pytest.raises(ConfigError, match="'y' is 50 points from 5300040"):
        check_grid(xr.Dataset(coords={"y": northings + 40}), trained_on, "sample")


def test_data_that_was_stored_for_one_model_is_checked_for_the_next(cache):
    kelvin, other = weather(6), weather(6, start=6)
    celsius = kelvin.assign(air=(kelvin.air - 273.15).assign_attrs(units="degC"))
    run(Evaluate(input=frozen(kelvin), data=other), cache=cache)
    with pytest.raises(ConfigError, match="'air' is in K, but the model was trained on degC"):
        run(Evaluate(input=frozen(celsius), data=other), cache=cache)


def test_tables_list_only_those_added_stages_that_have_work(tmp_path):
    weather(6).to_netcdf(tmp_path / "a.nc")
    catalog = """
        stages:
          raw: {use: fetch, url: a.nc}
          other: {use: fetch, url: a.nc, partition_rows: 2}
          scaled: {use: normalize, input: raw}
          model: {use: train, input: scaled, task: forecast, model: token_transformer, steps: 1}
          scores: {use: evaluate, input: model, data: other}
    """
    path = write(tmp_path / "c.yaml", catalog)
    assert cli("plan", path, "--json").statuses["scores.data"] == "fused"
    table = cli("plan", path).out
    assert "scores.normalize" in table and "scores.data" not in table
