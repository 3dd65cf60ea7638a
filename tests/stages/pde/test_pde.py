"""The PDE catalogs and stages, from a simulated file on S3 to scores in physical space."""

import json
import shutil
import uuid

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
import yaml
from helpers import ROOT, Bucket, cli, shared

from pipeline import Catalog, ConfigError, ModelFolder, load_model, plan, run
from stages import Evaluate, Normalize, Regrid, Split, Tokenize, Train
from stages.pde import Encode, Simulate, WritePDEBench

SMALL = {"cells": 16, "frames": 11, "duration": 1, "partition_rows": 4}
AUTOENCODER = {"use": "autoencoder", "width": 2, "blocks": 1, "latent_channels": 4, "shortcut": True}
PDEBENCH = ["sample_rmse", "nrmse", "crmse", "brmse", "max_error", "frmse"]


def nrmse(predicted, truth, space=("x", "y")):
    return float(np.sqrt(((predicted - truth) ** 2).mean(space) / (truth**2).mean(space)).mean())


@pytest.fixture(scope="module")
def on_s3(s3_endpoint):
    """The shipped catalog, run on a simulated file, with its cache beside that."""
    bucket = Bucket(s3_endpoint, f"pde-{uuid.uuid4().hex[:12]}")
    places = {"cache": f"{bucket.url}/cache", "storage": bucket.storage}
    written = run(WritePDEBench(input=Simulate(samples=10, **SMALL)), **places)
    settings = {
        "data": written.details["file"],
        "stages.model.model.width": "2",
        "stages.model.batch_size": "40",
        "stages.model.log_every": "1",
        "stages.dynamics.model.width": "4",
        "stages.dynamics.epochs": "1",
    }
    catalog = Catalog.load(ROOT / "catalogs/pde-autoencoder.yaml", set=settings)
    stages = {**run(catalog["scores"], **places).stages, **run(catalog["rollout"], **places).stages}
    return bucket, written, stages


def test_the_written_file_has_the_published_layout(on_s3):
    bucket, written, stages = on_s3
    with bucket.fs.open(written.details["file"]) as remote, h5py.File(remote) as file:
        assert list(file) == [f"000{i}" for i in range(10)]
        sample = file["0007"]
        assert (sample["data"].shape, sample["data"].dtype, sample["data"].compression) == (
            (11, 16, 16, 2),
            "f4",
            "lzf",
        )
        assert sample["grid/x"][[0, -1]].tolist() == sample["grid/y"][[0, -1]].tolist() == [-0.9375, 0.9375]
        np.testing.assert_allclose(sample["grid/t"], 0.1 * np.arange(11), rtol=1e-6)
        assert yaml.safe_load(sample.attrs["config"])["seed"] == 7
    simulated, fetched = written.stages["simulate"].open(), stages["raw"].open()
    np.testing.assert_array_equal(fetched.data, simulated.data[:, 1:])
    assert fetched.data.dims == simulated.data.dims


def test_the_catalog_decays_its_rate_and_keeps_checkpoints_on_s3(on_s3):
    bucket, _, stages = on_s3
    model = stages["model"]
    assert model.metrics["val/compression"] == 8
    assert stages["scaled"].open().split.values.tolist() == ["train"] * 8 + ["val", "test"]
    saved = " ".join(bucket.fs.find(f"{bucket.url}/cache/checkpoints"))
    assert all(f"{step:09d}" in saved for step in (8, 12)), saved  # the last two of every other epoch
    log = [json.loads(line) for line in bucket.fs.cat(f"{model.url}/metrics.jsonl").splitlines()]
    assert len([line for line in log if "val/mse" in line]) == 6
    assert [line["lr"] for line in log if "batch/loss" in line] == pytest.approx([2e-3] * 8 + [2e-4] * 2 + [2e-5] * 2)


def test_latents_decode_to_what_the_autoencoder_is_scored_on(on_s3):
    _, _, stages = on_s3
    latents, truth = stages["latents"].open(), stages["raw"].open().data[9:]
    assert dict(latents.latent.sizes) == {"sample": 10, "time": 10, "channel": 4, "x": 4, "y": 4}
    assert latents.x.values.tolist() == [-0.75, -0.25, 0.25, 0.75]
    decoded = stages["latents"].invert(latents.isel(sample=[9])).data
    assert decoded.dims == truth.dims
    xr.testing.assert_equal(decoded.x, truth.x)
    scores = stages["scores"].metrics
    assert scores["samples"] == 10
    assert scores["data/nrmse"] == pytest.approx(nrmse(decoded, truth), rel=1e-4)


def test_the_baselines_keep_at_least_as_many_numbers_as_the_latents(on_s3):
    from scipy.fft import dctn, idctn

    _, _, stages = on_s3
    truth, scores = stages["raw"].open().data[9:].compute(), stages["scores"].metrics
    kept = dctn(truth.values, axes=(2, 3), norm="ortho")[:, :, :6, :6]  # 16 / sqrt(8), rounded up
    ideal = idctn(kept, s=(16, 16), axes=(2, 3), norm="ortho")
    assert scores["band_limited/data/nrmse"] == pytest.approx(nrmse(truth.copy(data=ideal), truth), rel=1e-4)
    images = torch.tensor(truth.values[0]).permute(0, 3, 1, 2)
    for side in (6, 16):
        images = torch.nn.functional.interpolate(images, side, mode="bicubic", antialias=True)
    cubic = truth.copy(data=images.permute(0, 2, 3, 1)[None].numpy())
    assert scores["resampled/data/nrmse"] == pytest.approx(nrmse(cubic, truth), rel=1e-4)


def test_latent_dynamics_are_scored_against_the_fields_and_load_from_their_folder_alone(on_s3, tmp_path):
    bucket, _, stages = on_s3
    truth, scores = stages["raw"].open().isel(sample=[9]).compute(), stages["rollout"].metrics
    first, second = truth.data.isel(time=0, drop=True), truth.data.isel(time=1, drop=True)
    assert stages["rollout"].details["space"] == "physical"
    assert scores["persistence/data/lead=1/nrmse"] == pytest.approx(nrmse(first, second), rel=1e-4)
    bucket.fs.get(stages["dynamics"].url, str(tmp_path / "moved"), recursive=True)
    model = load_model(tmp_path / "moved")  # with no storage options, S3 is out of reach
    forecast = model(truth.isel(time=[0])).data
    assert scores["data/lead=1/nrmse"] == pytest.approx(nrmse(forecast.squeeze("time", drop=True), second), rel=1e-3)


def test_a_roll_out_is_drawn_in_space_and_time(on_s3):
    bucket, _, stages = on_s3
    truth, url = stages["raw"].open().data[9, 1:9, :, 8], stages["rollout"].url
    drawn = json.loads(bucket.fs.cat(f"{url}/pictures.json"))
    titles = {picture["title"] for picture in drawn}
    assert {"Roll-out of data in space and time", "Spectrum of the error of data"} <= titles
    scores = xr.open_zarr(f"{url}/scores.zarr", storage_options=bucket.options, consolidated=False)
    kept = scores.data_first_truth.sel(forecaster="model").transpose("lead", "x", "channel")
    np.testing.assert_allclose(kept, truth, atol=1e-6)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    parts = Split(input=Simulate(samples=8, **SMALL), fractions={"train": 0.375, "test": 0.625})
    model = Train(input=Normalize(input=parts), task="autoencode", model=AUTOENCODER, steps=2, batch_size=4)
    return model, tmp_path_factory.mktemp("pde")


def test_latents_are_keyed_on_the_weights(local, tmp_path):
    model, _ = local
    stage = Encode(input=model.input, model=model)
    first = run(stage, cache=tmp_path)
    assert run(stage, cache=tmp_path).status == "cached"
    run(model, cache=tmp_path, force=[model])
    again = run(stage, cache=tmp_path)
    assert (again.status, again.key, again.partitions) == ("ran", first.key, {"computed": 2, "reused": 0})
    assert again.url != first.url


def test_encode_loads_its_model_once_for_all_partitions(local, monkeypatch):
    model, cache = local
    loads, restore = [], ModelFolder.restore
    monkeypatch.setattr(ModelFolder, "restore", lambda *given: loads.append(1) or restore(*given))
    result = run(Encode(input=Simulate(samples=12, seed=9, **SMALL), model=model), cache=cache)
    assert result.partitions["computed"] == 3
    assert len(loads) == 1


def test_encode_repeats_the_models_own_transforms_on_other_data(local):
    model, cache = local
    usual = run(Encode(input=model.input, model=model), cache=cache).open().latent
    unscaled = Simulate(samples=2, seed=6, **SMALL)
    np.testing.assert_allclose(
        run(Encode(input=unscaled, model=model), cache=cache).open().latent, usual[6:], atol=1e-6
    )


class Bottleneck(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        size = int(np.prod(spec.shape))
        self.encode = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(size, 3))
        self.decode = torch.nn.Sequential(torch.nn.Linear(3, size), torch.nn.Unflatten(1, spec.shape))

    def forward(self, fields):
        return self.decode(self.encode(fields))


def test_a_users_autoencoder_of_several_variables_without_time(cache):
    values = np.random.default_rng(0).normal(size=(2, 6, 8)).astype("f4")
    fields = {"a": (("sample", "x"), values[0], {"units": "m"}), "b": (("sample", "x"), values[1])}
    data = xr.Dataset({**fields, "viscosity": ("sample", np.arange(6.0))}, {"x": np.arange(8) / 8})
    model = Train(input=data, task="autoencode", model=Bottleneck, steps=1)
    result = run(Encode(input=model.input, model=model), cache=cache)
    latents = result.open()
    assert {name: array.dims for name, array in latents.items()} == {
        "latent": ("sample", "channel"),
        "viscosity": ("sample",),
    }
    module = load_model(result.stages["train"].url, classes=[Bottleneck]).module
    expected, decoded = module(torch.tensor(values).transpose(0, 1)).detach(), result.invert(latents)
    np.testing.assert_allclose(np.stack([decoded.a, decoded.b], 1), expected, atol=1e-6)
    assert (decoded.a.units, decoded.x.values.tolist()) == ("m", data.x.values.tolist())
    xr.testing.assert_equal(run(Encode(input=data[["b", "a"]], model=model), cache=cache).open().latent, latents.latent)
    with pytest.raises(ConfigError, match="give the same variables"):
        run(Encode(input=data.rename(a="c"), model=model), cache=cache)


@pytest.mark.slow
def test_pdebenchs_metrics_depend_on_neither_the_batch_size_nor_the_ranks(local, tmp_path):
    model, cache = local
    run(model, cache=cache)
    found = []
    for number, options in enumerate([{"batch_size": 55}, {"batch_size": 6, "resources": {"ranks": 2}}]):
        copy = shutil.copytree(cache, tmp_path / str(number))  # neither option is in the key
        result = run(Evaluate(input=model, metrics=PDEBENCH, baselines=[], **options), cache=copy)
        assert result.status == "ran"
        found.append(result.metrics)
    assert found[0]["samples"] == 55
    assert found[1] == pytest.approx(found[0], rel=1e-5, nan_ok=True)
    # The largest error of each step and channel, and then their mean.
    latents = run(Encode(input=model.input, model=model), cache=cache)
    error = (latents.invert(latents.open()).data - latents.stages["simulate"].open().data)[3:]
    assert found[1]["data/max_error"] == pytest.approx(float(abs(error).max(["sample", "x", "y"]).mean()), rel=1e-4)


def waves(points, samples=12):
    """Periodic waves that travel at a speed of their own."""
    random = np.random.default_rng(0)
    phase, speed = random.uniform(0, 6, (samples, 1, 1)), random.uniform(0.2, 0.4, samples)
    x = np.arange(points) / points
    u = np.sin(2 * np.pi * x + phase - speed[:, None, None] * np.arange(5)[:, None])
    return xr.Dataset({"u": (("sample", "time", "x"), u.astype("f4")), "speed": ("sample", speed)}, {"x": x})


@pytest.mark.parametrize("model", [{"use": "fno", "modes": 3, "depth": 1}, {"use": "unet", "depth": 1}])
def test_a_roll_out_is_scored_at_a_finer_resolution(model, cache):
    recipe = {**model, "width": 8, "periodic": True}
    options = {"optimizer": {"use": "adam", "lr": 1e-2}, "steps": 40, "batch_size": 48}
    trained = Train(input=waves(16), task={"use": "forecast", "inputs": ["speed"]}, model=recipe, **options)
    scoring = {"task": {"use": "forecast", "rollout": 2}, "metrics": ["nrmse"], "baselines": ["persistence"]}
    finer = run(Evaluate(input=trained, data=waves(32), **scoring), cache=cache).metrics
    assert finer["u/lead=2/nrmse"] < 0.5 * finer["persistence/u/lead=2/nrmse"]


@pytest.mark.parametrize("model", [{"use": "fno", "modes": [2, 3], "depth": 1}, {"use": "unet", "depth": 1}])
def test_a_steady_map_takes_variables_in_any_layout_and_at_another_resolution(model, cache):
    def fields(nx, ny):
        a = np.random.default_rng(0).normal(size=(4, ny, nx)).astype("f4")
        flow = np.stack([a, -a], -1).transpose(0, 2, 1, 3)
        variables = {"a": (("sample", "y", "x"), a), "flow": (("sample", "x", "y", "channel"), flow)}
        return xr.Dataset({**variables, "beta": ("sample", np.ones(4, "f4"))})

    task = {"use": "supervised", "inputs": ["beta", "a"], "targets": ["flow", "a"], "loss": "relative_l2"}
    trained = Train(input=fields(4, 6), task=task, model={**model, "width": 4}, steps=1)
    result = run(Evaluate(input=trained, data=fields(8, 12), metrics=["relative_l2"]), cache=cache)
    module, finer = load_model(result.stages["train"].url).module, fields(8, 12)
    flow, _ = module(torch.ones(4), torch.tensor(finer.a.values))
    expected = nrmse(finer.flow.copy(data=flow.detach().numpy()), finer.flow)
    assert result.metrics["flow/relative_l2"] == pytest.approx(expected, rel=1e-4)


def test_a_model_behind_regrid_like_loads(cache):
    def grid(step):
        lat, lon = np.arange(0, 41.0, step), np.arange(0, 41.0, step)
        values = np.broadcast_to(lat[:, None] + lon, (4, len(lat), len(lon))).astype("f4")
        return xr.Dataset({"t": (("sample", "lat", "lon"), values)}, {"lat": lat, "lon": lon})

    task = {"use": "supervised", "inputs": ["t"], "targets": ["t"]}
    trained = Train(input=Regrid(input=grid(5), like=grid(10)), task=task, model={"use": "fno", "width": 2}, steps=1)
    assert load_model(run(trained, cache=cache).url)(grid(5)).t.shape == (4, 5, 5)


@pytest.mark.parametrize(
    ("name", "data", "figure"),
    [
        ("darcy", "darcy", "climatology/y/relative_l2"),
        ("burgers", "burgers_lowres.pt", "persistence/output/lead=16/nrmse"),
    ],
)
def test_the_catalogs_run_on_the_real_files(name, data, figure, cache):
    path = shared(f"data/pde/{data}")
    small = ["model.width=2", "model.depth=1", "epochs=1", "batch_size=2048"]
    settings = [part for item in small for part in ("--set", f"stages.model.{item}")]
    reply = cli("run", ROOT / f"catalogs/{name}.yaml", "--set", f"data={path}", *settings, "--cache", cache, "--json")
    if name == "darcy":
        truth = torch.load(path / "darcy_test_16.pt")["y"]
        guess = torch.load(path / "darcy_train_16.pt")["y"][:950].mean(0)
    else:
        guess, truth = torch.load(path)["output"][1080:, [0, 16]].unbind(1)
    error = ((guess - truth).flatten(1).norm(dim=1) / truth.flatten(1).norm(dim=1)).mean()
    assert list(reply.stages)[-1] == "scores"
    assert reply.stages["scores"]["metrics"][figure] == pytest.approx(float(error), rel=1e-4)


SOURCE = Simulate(samples=2, cells=12, frames=3)
APART = xr.Dataset({"a": (("sample", "i", "j"), np.ones((2, 4, 4))), "b": (("sample", "x", "y"), np.ones((2, 4, 4)))})


@pytest.mark.parametrize(
    ("data", "task", "model", "complaint"),
    [
        (SOURCE, "autoencode", {"use": "autoencoder", "depth": 3}, "12 cells of 'x' cannot be halved 3 times"),
        (SOURCE, "forecast", {"use": "unet", "depth": 4}, "cannot be halved 4 times"),
        (SOURCE, "forecast", {"use": "fno", "modes": [4, 4, 4]}, "3 numbers for the axes"),
        (SOURCE, "forecast", "autoencoder", "serves the task `autoencode`"),
        (SOURCE, {"use": "autoencode", "variables": ["u"]}, "autoencoder", "no variable 'u' with a grid"),
        (Tokenize(input=SOURCE, size={"x": 4, "y": 4}), "forecast", "fno", "not tokens"),
        (APART, {"use": "supervised", "inputs": ["a"], "targets": ["b"]}, "fno", "the input 'a' lies on"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_in_the_plan(data, task, model, complaint, cache):
    with pytest.raises(ConfigError, match=complaint):
        plan(Train(input=data, task=task, model=model, steps=1), cache=cache)


def test_a_network_of_fields_serves_as_an_autoencoder(cache):
    result = run(Train(input=SOURCE, task="autoencode", model={"use": "fno", "width": 4}, steps=1), cache=cache)
    assert 0 < result.metrics["train/loss"] < np.inf


def test_mistakes_around_encode_show_before_anything_is_trained(cache):
    model = Train(input=SOURCE, task="autoencode", model=AUTOENCODER, steps=1)
    dynamics = Train(input=Encode(input=SOURCE, model=model), task="forecast", model="unet", steps=1)
    with pytest.raises(ConfigError, match="3 cells of 'x' cannot be halved"):
        plan(dynamics, cache=cache)
    with pytest.raises(ConfigError, match="is no autoencoder"):
        Encode(input=SOURCE, model=dynamics)
    with pytest.raises(ConfigError, match="10 cells of 'x' cannot be halved"):
        plan(Encode(input=Simulate(samples=1, cells=10, frames=3), model=model), cache=cache)
    with pytest.raises(ConfigError, match="there is no such variable"):
        plan(WritePDEBench(input=APART), cache=cache)


def two_fields():
    values = np.random.default_rng(0).normal(size=(2, 4, 7, 4, 4)).astype("f4")
    dims, spread = ("sample", "time", "x", "y"), np.arange(1, 17, dtype="f4").reshape(4, 4)
    data = xr.Dataset({"p": (dims, 1e3 + 50 * spread * values[0]), "u": (dims, values[1])}, {"time": np.arange(7.0)})
    return Split(input=data, fractions={"train": 0.5, "val": 0.5}), data


class Halving(torch.nn.Module):
    """Gives back half of each clip's first frame, for all its frames."""

    def __init__(self, spec):
        super().__init__()
        self.shape, self.gain = spec.shape, torch.nn.Parameter(torch.tensor(0.5))

    def encode(self, clips):
        assert clips.shape[1:] == self.shape == (2, 3, 4, 4)
        return clips[:, :, :1] * self.gain

    def decode(self, latents):
        return latents.expand(-1, -1, 3, -1, -1)

    def forward(self, clips):
        return self.decode(self.encode(clips))


@pytest.mark.parametrize("per", [(), ("x", "y")])
def test_clips_and_a_loss_in_physical_units(cache, per):
    parts, data = two_fields()
    task = {"use": "autoencode", "frames": 3, "loss_units": "physical", "mirror": True}
    fields = {"optimizer": {"use": "sgd", "lr": 0}, "batch_size": 4, "epochs": 1}
    model = Train(input=Normalize(input=parts, per=per), task=task, model=Halving, **fields)
    fields = data.to_dataarray().values.astype(float)
    mean = fields[:, :2].mean((1, 2) if per else (1, 2, 3, 4), keepdims=True)
    errors = (mean + (fields[:, :, [0, 0, 0, 3, 3, 3]] - mean) / 2 - fields[:, :, :6]) ** 2
    found = run(model, cache=cache).metrics
    assert [found["train/loss"], found["val/mse"]] == pytest.approx([errors[:, :2].mean(), errors[:, 2:].mean()], 1e-5)
    assert found["val/compression"] == 3
    scores = run(Evaluate(input=model, split="val", metrics=["rmse"], baselines=[]), cache=cache).metrics
    assert scores["p/rmse"] == pytest.approx(errors[0, 2:].mean() ** 0.5, rel=1e-5)
    with pytest.raises(ConfigError, match="trained on clips"):
        Encode(input=parts, model=model)


def test_the_built_in_autoencoder_takes_a_clip_frame_by_frame(cache):
    parts, _ = two_fields()
    model = Train(
        input=parts,
        task={"use": "autoencode", "frames": 3, "loss": {"use": "pyramid", "scales": [1, 0.5]}},
        model=AUTOENCODER,
        steps=1,
    )
    latents = run(Encode(input=parts, model=model), cache=cache)
    module = load_model(latents.stages["train"].url).module
    clips = torch.tensor(latents.stages["split"].open()[["p", "u"]].to_dataarray().values).transpose(0, 1)
    with torch.no_grad():
        np.testing.assert_allclose(module.encode(clips).transpose(1, 2), latents.open().latent, rtol=1e-4, atol=1e-3)
        torch.testing.assert_close(module(clips)[:, :, 5], module(clips[:, :, 5]), rtol=1e-4, atol=1e-3)
