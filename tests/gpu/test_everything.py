"""Every built-in part gives on the device what it gives on a CPU, and a step waits for the device once at most."""

import importlib.metadata
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import yaml
from helpers import ROOT, layered
from learners import weights
from systems import write_system

from pipeline import Catalog, DataError, load_model, run
from pipeline.training.stepper import Stepper
from stages import Evaluate, Predict

FILE = Path(__file__).with_name("everything.yaml")
STAGES = yaml.safe_load(FILE.read_text())["stages"]
TRAINED = [name for name, stage in STAGES.items() if stage["use"] == "train"]
AFTERWARDS = list(STAGES)[list(STAGES).index("usual") :]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("everything"), np.random.default_rng(0)
    data = layered(60).isel(lat=[0, 1, 2, 3]).isel(lon=slice(0, 6))
    data = data.assign_coords(time=data.time - np.timedelta64(5, "D"))  # the training rows span two months
    data["air"] = data.air + random.normal(size=data.air.shape).astype("float32")
    data["rain"] = ("time", "lat", "lon"), random.gamma(1, size=(60, 4, 6)).astype("float32")
    data["land"] = ("lat", "lon"), random.random((4, 6), "float32")
    data.to_netcdf(folder / "weather.nc", engine="h5netcdf")
    np.savez(folder / "images.npz", image=random.random((32, 36, 36), "float32"), label=np.arange(32) % 3)
    corners = 1.6 * np.indices((2, 2, 2)).reshape(3, -1).T
    for name, count in {"large": 8, "small": 6, "held": 8, "other": 6}.items():
        coord = (corners[:count] + random.normal(0, 0.08, (4, count, 3))).reshape(4, -1)
        labels = {"virial": (4, 9), "fparam": (4, 1), "atomic_dipole": (4, 3 * count)}
        labels = {label: random.normal(size=shape) for label, shape in labels.items()}
        write_system(folder / name, ["O", "H"], [0, 1, 1, 0, 1, 0, 0, 1][:count], [4], 5.0, coord=coord, **labels)
    np.savez(
        folder / "scenes.npz", image=random.random((16, 10, 12), "float32"), mask=random.integers(0, 4, (16, 10, 12))
    )
    shutil.copy(FILE, folder)
    return folder


@pytest.fixture(scope="module")
def catalog(folder):
    return Catalog.load(folder / FILE.name)


@pytest.fixture(scope="module")
def both(folder, device, on_cpu):
    """Runs a stage on the device and on the CPU."""

    def results(stage):
        with on_cpu():
            expected = run(stage, cache=folder / "cpu")
        return run(stage, cache=folder / "device"), expected

    return results


@pytest.fixture
def step_waits(monkeypatch, waits):
    """The waits of each step on the device but the first, which may set things up."""
    counted, take_step = [], Stepper.step

    def step(self, batch, step, votes):
        if batch["index"].is_cpu or not step.number:
            return take_step(self, batch, step, votes)
        with waits() as lines:
            counted.append(lines)
            return take_step(self, batch, step, votes)

    monkeypatch.setattr(Stepper, "step", step)
    return counted


def assert_same_figures(found, expected):
    figures = {name: value for name, value in expected.metrics.items() if name != "data_wait"}
    assert {name: found.metrics[name] for name in figures} == pytest.approx(figures, rel=2e-3, abs=1e-4, nan_ok=True)


def test_the_catalog_has_every_part():
    words = set(re.findall(r"\w+", FILE.read_text())) | {"mse", "predict", "load_model"}  # a default, and tests below
    for kind in ("tasks", "models", "losses", "descriptors", "masks", "stages"):
        for entry in importlib.metadata.entry_points(group=f"chunkline.{kind}"):
            source = (ROOT / f"{entry.module.replace('.', '/')}.py").read_text()
            assert entry.name in words or (kind == "stages" and "torch" not in source), entry


@pytest.mark.parametrize("name", TRAINED)
def test_training_waits_once_a_step_and_learns_as_on_a_cpu(catalog, both, step_waits, tmp_path, name):
    run(catalog[name], cache=tmp_path)
    assert [lines.total() for lines in step_waits] == [1, 1], step_waits
    found, expected = both(catalog[name])
    assert_same_figures(found, expected)
    for tensor, values in weights(expected).items():
        np.testing.assert_allclose(weights(found)[tensor], values, rtol=2e-3, atol=1e-4, err_msg=tensor)
    for tensor, values in weights(run(catalog[name], cache=tmp_path)).items():  # it is `deterministic`
        np.testing.assert_array_equal(weights(found)[tensor], values, err_msg=tensor)


@pytest.mark.parametrize("name", TRAINED)
def test_scores_and_predictions_are_those_of_a_cpu(catalog, both, name):
    assert_same_figures(*both(Evaluate(input=catalog[name], split="test")))
    found, expected = both(Predict(input=catalog[name], split="test"))
    xr.testing.assert_allclose(found.open(), expected.open(), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", AFTERWARDS)
def test_later_stages_give_what_they_give_on_a_cpu(catalog, both, name):
    found, expected = both(catalog[name])
    assert_same_figures(found, expected)
    if name in ("latents", "charged"):
        xr.testing.assert_allclose(found.open(), expected.open(), rtol=2e-3, atol=2e-3)
    assert {path.name for path in Path(found.url).iterdir()} == {path.name for path in Path(expected.url).iterdir()}


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["in_parts", "cropped", "ensemble", "graph", "masked", "coder", "cnn", "attending"])
def test_lower_precision_waits_once_and_gives_about_the_same_loss(folder, both, step_waits, device, name, precision):
    if device.type != "cuda" and (name, precision) != ("in_parts", "fp16"):
        pytest.skip("on the pretend device, only fp16's scaled loss differs")
    stages = [Catalog.load(folder / FILE.name, {f"stages.{name}.precision": own})[name] for own in (precision, "fp32")]
    found = run(stages[0], cache=folder / "device")
    assert [lines.total() for lines in step_waits] == [1, 1], step_waits
    assert found.metrics["train/loss"] == pytest.approx(both(stages[1])[1].metrics["train/loss"], rel=0.05)


@pytest.mark.parametrize("name", ["rolled", "ensemble", "masked", "cnn"])
def test_compiled_models_learn_as_on_a_cpu(folder, catalog, both, cuda, tmp_path, name):
    compiled = Catalog.load(folder / FILE.name, {f"stages.{name}.compile": True})[name]
    assert_same_figures(run(compiled, cache=tmp_path), both(catalog[name])[1])


def test_a_loaded_model_runs_on_the_device(catalog, both, folder, device):
    url, data = both(catalog["cropped"])[0].url, xr.load_dataset(folder / "weather.nc", engine="h5netcdf")
    model = load_model(url, device=device)
    assert next(model.module.parameters()).device == device
    xr.testing.assert_allclose(model(data), load_model(url)(data), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"smooth": "fparam"}, "some frames have none"), ({"framed": "coord"}, "lacks one of the neighbours")],
)
def test_checks_that_a_step_leaves_out_still_name_the_cause(folder, device, tmp_path, change, message):
    ((name, array),) = change.items()
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("cpu", "device"))
    values = np.load(copy / f"small/set.000/{array}.npy")
    values[3] = np.nan if array == "fparam" else 2.2 * values[3]
    np.save(copy / f"small/set.000/{array}.npy", values)
    if array == "coord":
        np.save(copy / "small/set.000/box.npy", np.tile(20 * np.eye(3).ravel(), (4, 1)))
    changes = {f"stages.{name}.steps": 40, f"stages.{name}.model.stat_frames": 1, f"stages.{name}.validation": None}
    with pytest.raises(DataError, match=message):
        run(Catalog.load(copy / FILE.name, changes)[name], cache=tmp_path / "cache")
