"""A published model in another catalog, after all that it was made from is gone."""

import json
import shutil

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import cli, weather, write
from learners import frozen

from pipeline import Catalog, ConfigError, load_model, plan, run
from stages import Derive, Evaluate, LoadModel, Merge, Normalize, Predict, Prune, Regrid, Split, Train

NET = """
    from pathlib import Path
    import torch
    from offsets import read

    class Net(torch.nn.Module):
        def __init__(self, table: Path):
            super().__init__()
            self.shift = torch.nn.Parameter(torch.zeros(()))
            self.offset = read(table)

        def forward(self, history):
            return history[:, -1] + self.shift + self.offset
"""
TRAINING = """
    stages:
      raw: {use: fetch, url: ../air.nc}
      parts: {use: split, input: raw, fractions: {train: 0.5, test: 0.5}}
      scaled: {use: normalize, input: parts}
      model:
        use: train
        input: scaled
        task: {use: forecast, forcings: []}
        model: {use: "net.py:Net", table: offset.txt}
        optimizer: {use: sgd, lr: 0}
        steps: 1
"""
USING = """
    stages:
      raw: {use: fetch, url: ../new.nc}
      old: {use: load_model, url: ../published}
      scores: {use: evaluate, input: old, data: raw, metrics: [bias], baselines: [persistence]}
      ahead: {use: predict, input: old, data: raw, task: {use: forecast, rollout: 2}}
      program: {use: export, input: old}
"""


def test_a_published_model_carries_its_code_files_and_statistics(tmp_path, bucket, monkeypatch):
    weather(12).to_netcdf(tmp_path / "air.nc")
    new = (3 * weather(5, start=50)).assign_attrs()
    new.air.attrs["units"] = "K"
    new.to_netcdf(tmp_path / "new.nc")
    write(tmp_path / "home/net.py", NET)
    write(tmp_path / "home/offsets.py", "def read(path):\n    return float(path.read_text())\n")
    write(tmp_path / "home/offset.txt", "0.5")
    home, away = write(tmp_path / "home/c.yaml", TRAINING), write(tmp_path / "away/c.yaml", USING)
    assert cli("run", away, "raw").status == 0  # the model need not exist yet
    assert cli("run", home).status == cli("publish", home, "model", tmp_path / "published").status == 0
    shutil.rmtree(home.parent)

    refused = cli("run", away)
    assert refused.status == 2 and "stage 'old'" in refused.err and "trust_code: true" in refused.err
    with pytest.raises(ConfigError, match="came with the model"):
        load_model(tmp_path / "published")
    stages = cli("run", away, "--set", "stages.old.trust_code=true", "--json").stages
    shift, metrics = 0.5 * float(weather(6).air.astype("float64").std()), stages["scores"]["metrics"]
    assert metrics["air/bias"] - metrics["persistence/air/bias"] == pytest.approx(shift, rel=1e-4)
    np.testing.assert_allclose(xr.open_zarr(stages["ahead"]["url"]).air[:, 1], new.air + 2 * shift, rtol=1e-5)
    program = torch.export.load(f"{stages['program']['url']}/model.pt2").module()
    np.testing.assert_allclose(program(torch.tensor(new.air.values[:, None]))["air"], new.air + shift, rtol=1e-5)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "downloads"))
    remote = load_model(bucket.upload(tmp_path / "published"), storage=bucket.storage, trust_code=True)
    np.testing.assert_allclose(remote(new).air, new.air + shift, rtol=1e-5)

    record = json.loads((tmp_path / "published/parts.json").read_text())
    text = json.dumps(record).replace(str(home.parent), str(tmp_path / "published/code"))
    (tmp_path / "published/parts.json").write_text(text)  # a folder that names its own files is no way round
    with pytest.raises(ConfigError, match="came with the model"):
        load_model(tmp_path / "published")


def test_each_loaded_model_has_its_own_statistics_and_refuses_unlike_data(cache):
    def published(factor):
        coarse = Regrid(input=factor * weather(8), like=weather(1).isel(lon=[0, 2]))
        return LoadModel(url=run(frozen(Normalize(input=coarse), [1.0]), cache=cache).url)

    models, new = [published(1), published(2)], weather(3, start=9)
    shift = float(weather(8).air.isel(lon=[0, 2]).astype("float64").std())
    for factor, model in enumerate(models, start=1):
        found = run(Predict(input=model, data=new), cache=cache).open().air.squeeze("lead")
        np.testing.assert_allclose(found, new.air.isel(lon=[0, 2]) + factor * shift, rtol=1e-5)
    with pytest.raises(ConfigError, match="step of time is 2 times"):
        plan(Evaluate(input=models[0], data=weather(8).isel(time=slice(None, None, 2))), cache=cache)
    with pytest.raises(ConfigError, match="no data of its own"):
        plan(Evaluate(input=models[0]), cache=cache)
    with pytest.raises(ConfigError, match="no past to learn from"):
        plan(Evaluate(input=models[0], data=new, baselines=["climatology"]), cache=cache)


def test_a_merge_of_physical_data_is_physical(cache):
    double = Derive(input=weather(8), variables={"twice": "2 * air"}, drop=["air"])
    for second, space in [(double, "physical"), (Normalize(input=double, split=None), "merge")]:
        parts = Split(input=Merge(of=[weather(8), second]), fractions={"train": 0.5, "test": 0.5})
        assert run(Evaluate(input=frozen(Normalize(input=parts))), cache=cache).details["space"] == space


def test_a_loaded_model_is_read_only_when_planned_and_fine_tuned_only_for_a_given_length(tmp_path, cache):
    loaded = LoadModel(url=tmp_path / "published", data=weather(8))
    pruning = {"input": loaded, "sparsity": 0.5}
    Evaluate(input=Prune(**pruning))  # the folder need not exist yet
    task = {"use": "forecast", "forcings": []}
    model = Train(input=weather(8), task=task, model={"use": "unet", "width": 4, "depth": 1}, batch_size=2, steps=3)
    shutil.copytree(run(model, cache=cache).url, tmp_path / "published")
    with pytest.raises(ConfigError, match="length of the fine-tuning is not given"):
        run(Prune(**pruning), cache=cache)
    assert run(Prune(**pruning, steps=2), cache=cache).metrics["sparsity"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("use", ["encode", "dipole_charge"])
def test_a_catalog_may_apply_a_model_that_is_yet_to_be_published(tmp_path, use):
    more = ", model_charge_map: [-8], sys_charge_map: [6, 1]" if use == "dipole_charge" else ""
    text = f"""
        stages:
          raw: {{use: fetch, url: air.nc}}
          old: {{use: load_model, url: published}}
          applied: {{use: {use}, input: raw, model: old{more}}}
          model: {{use: train, input: applied, task: forecast, model: unet, steps: 1}}
          scores: {{use: evaluate, input: model}}
    """
    catalog = Catalog.load(write(tmp_path / "c.yaml", text))
    weather(4).to_netcdf(tmp_path / "air.nc")
    with pytest.raises(ConfigError, match="holds no trained model"):
        plan(catalog["applied"])
