"""What every released format wrote still opens, and still counts as cached. `write_format.py` adds a format's fixture.

A failure here means that an upgrade would cost users their results. Mend the source, never the fixture.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import ROOT, cli

from pipeline import Catalog, ShardedDataset, Storage, ZarrGroup, load_model, run
from pipeline.zarr.marks import FORMAT


class Project:
    def __init__(self, folder):
        self.folder, self.catalog = folder, folder / "catalog.yaml"
        self.source = xr.load_dataset(folder / "air.nc")
        self.predictions = dict(np.load(folder / "predictions.npz"))

    def run(self, stage):
        return cli("run", self.catalog, stage, "--json").stages

    def assert_predicts(self, stage, url):
        np.testing.assert_allclose(load_model(url)(self.source).air, self.predictions[stage], rtol=0, atol=2e-3)


def unpack(name, folder):
    with zipfile.ZipFile(ROOT / "tests" / "data" / name) as archive:
        archive.extractall(folder)
    return Project(folder)


@pytest.fixture(params=range(1, FORMAT + 1))
def project(request, tmp_path):
    return unpack(f"format-{request.param}.zip", tmp_path)


@pytest.fixture(params=range(1, FORMAT + 1))
def crops(request, tmp_path):
    return unpack(f"format-{request.param}-crops.zip", tmp_path)


def test_everything_is_cached_sound_and_kept(project):
    stages = project.run("scores")
    stored = {name: stage["status"] for name, stage in stages.items() if stage["status"] != "fused"}
    assert stored == dict.fromkeys(["raw", "tokens", "model", "scores"], "cached")
    air = project.source.air.astype("float64")
    errors = air[26:].values - air[25:-1].values  # the test split's windows
    weights = np.broadcast_to(np.cos(np.radians(air.lat.values))[:, None], errors.shape)
    rmse = np.sqrt(np.average(errors**2, weights=weights))
    assert stages["scores"]["metrics"]["persistence/air/rmse"] == pytest.approx(rmse, rel=1e-4)
    assert cli("verify", project.catalog).status == 0
    assert cli("gc", project.catalog, "--delete").status == 0
    assert project.run("scores") == stages


def test_stores_open_in_xarray_and_in_the_loader(project):
    url = project.run("raw")["raw"]["url"]
    xr.testing.assert_equal(xr.open_zarr(url), project.source)
    assert ZarrGroup(Storage(), url).ours
    [batch] = ShardedDataset(url, batch_size=32, shuffle=False)
    np.testing.assert_array_equal(batch["air"], project.source.air)


def test_the_fit_and_the_partitions_are_reused(project):
    Path(project.run("tokens")["tokens"]["url"]).with_name("manifest.json").unlink()
    stages = project.run("tokens")
    assert stages["tokens"]["partitions"] == {"computed": 0, "reused": 2}
    assert "reason" not in stages["scaled"]  # which a stage that is fitted again has
    train = project.source.air[:24].astype("float64")
    scaled = xr.open_zarr(project.run("scaled")["scaled"]["url"]).air
    np.testing.assert_allclose(scaled, (project.source.air - train.mean()) / train.std(), atol=1e-5)


def test_the_model_predicts_as_it_did_from_its_folder_alone(project):
    moved = Path(project.run("model")["model"]["url"]).rename(project.folder / "model")
    (project.folder / ".pipeline").rename(project.folder / "gone")
    project.assert_predicts("model", moved)


def test_an_interrupted_run_resumes_and_ends_as_an_unbroken_one_did(project):
    resumed = project.run("interrupted")["interrupted"]
    assert resumed["resumed_from"] == 4
    project.assert_predicts("interrupted", resumed["url"])
    lines = map(json.loads, Path(resumed["url"], "metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if "lr" in line] == list(range(1, 9))


def test_an_interrupted_run_on_crops_resumes_in_the_order_that_it_began_in(crops):
    resumed = crops.run("interrupted")["interrupted"]
    assert resumed["resumed_from"] == 4
    crops.assert_predicts("interrupted", resumed["url"])


def test_predictions_and_a_climatology_are_cached_and_open(crops):
    ahead, normals = (run(Catalog.load(crops.catalog)[name]) for name in ("ahead", "normals"))
    assert (ahead.status, normals.status) == ("cached", "cached")
    np.testing.assert_allclose(ahead.open().air.squeeze(), crops.predictions["model"][24:], rtol=0, atol=2e-3)
    np.testing.assert_allclose(normals.open().air[-1], crops.source.air[:16].astype("float64").mean("time"))
