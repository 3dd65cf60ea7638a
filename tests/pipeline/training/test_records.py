"""What a run leaves behind: its records, its trackers' files, a model that loads, and an exported program."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import cli, trajectories, weather, write, write_files
from learners import crash_at, log, table, training

from pipeline import ConfigError, DataError, DataStage, StageError, Transform, events, load_model, run
from stages import Evaluate, Export, Normalize, Split, Supervised, Tokenize, Train

DRIFT = """
    import torch

    class Drift(torch.nn.Module):
        def __init__(self, shift: float = 0.0):
            super().__init__()
            self.shift = torch.nn.Parameter(torch.tensor(shift))

        def forward(self, history):
            return 2 * history[:, -1] - history[:, -2] + self.shift
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A model that extrapolates, and adds half a standard deviation."""
    folder = tmp_path_factory.mktemp("project")
    write_files(folder, 4)
    write(folder / "drift.py", DRIFT)
    catalog = write(
        folder / "c.yaml",
        """
        vars: {shift: 0}
        stages:
          raw: {use: fetch, url: "air_*.nc"}
          parts: {use: split, input: raw, fractions: {train: 0.75, test: 0.25}}
          scaled: {use: normalize, input: parts}
          tokens: {use: tokenize, input: scaled, size: {lat: 2, lon: 4}, edge: pad}
          model:
            use: train
            input: tokens
            task: {use: forecast, history: 2, lead: 2}
            model: {use: "drift.py:Drift", shift: "${shift}"}
            optimizer: {use: Adagrad, lr: 0}
            scheduler: {use: step, step_size: 2, interval: step, warmup_steps: 1}
            steps: 2
          program: {use: export, input: model}
        """,
    )
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q"], ["add", "c.yaml"], ["commit", "-q", "--no-gpg-sign", "-m", "Add a catalog"]):
        subprocess.run([*git, *arguments], check=True)
    return folder, cli("run", catalog, "--json", "--set", "shift=0.5").stages


def drifted(air):
    return 2 * air[1:] - air[:-1] + 0.5 * weather(24).air.values.astype("float64").std()


def test_record_names_the_commit_versions_and_hardware(project):
    folder, stages = project
    record = json.loads(Path(stages["model"]["url"], "run.json").read_text())
    commit = subprocess.check_output(["git", "-C", folder, "rev-parse", "HEAD"], text=True).strip()
    assert record["git"] == {"commit": commit, "dirty": False}
    assert (record["versions"]["torch"], record["run"]) == (torch.__version__, stages["model"]["run"])
    assert record["hardware"]["ranks"][0]["threads"] == torch.get_num_threads()


def test_saved_catalog_names_the_same_model_and_takes_overrides(project):
    folder, stages = project
    arguments = ("plan", Path(stages["model"]["url"], "catalog.yaml"), "--cache", folder / ".pipeline", "--json")
    again = cli(*arguments).stages["model"]
    assert (again["status"], again["key"]) == ("cached", stages["model"]["key"])
    assert cli(*arguments, "--set", "stages.model.model.shift=1").stages["model"]["status"] == "run"


def test_init_from_a_folder_in_a_catalog(project):
    folder, stages = project
    start = f"stages.model.init_from={stages['model']['url']}"
    url = cli("run", folder / "c.yaml", "model", "--json", "--set", start).stages["model"]["url"]
    assert load_model(url).module.shift.item() == 0.5


def test_loaded_model_takes_and_gives_physical_units(project, tmp_path):
    model, new = load_model(shutil.copytree(project[1]["model"]["url"], tmp_path / "moved")), weather(5, start=300)
    found = model(new.transpose("lon", "time", "lat"), batch_size=3).air
    assert (found.dims, found.attrs["units"]) == (("time", "lat", "lon"), "K")
    np.testing.assert_allclose(found, drifted(new.air.values), rtol=1e-6)
    np.testing.assert_array_equal(found.time, weather(4, start=303).time)
    np.testing.assert_array_equal(found.lat, new.lat)
    xr.testing.assert_equal(model(new.rename(time="valid_time")).air, found)
    assert model(weather(9).drop_isel(time=4)).sizes["time"] == 6  # no window crosses the gap
    with pytest.raises(DataError, match="needs 2 successive steps"):
        model(weather(1))


def test_a_model_of_a_later_format_is_refused(project, tmp_path):
    description = shutil.copytree(project[1]["model"]["url"], tmp_path / "later") / "model.json"
    description.write_text(json.dumps({**json.loads(description.read_text()), "format": 1000}))
    with pytest.raises(DataError, match="has format 1000"):
        load_model(description.parent)


UNLIKE = {
    "'lat' is 5 points from 10": lambda data: data.isel(lat=slice(None, None, -1)),
    "'lon' is 6 points from 100": lambda data: data.assign_coords(lon=data.lon + 100),
    "'air' is in degC": lambda data: data.assign(air=(data.air - 273.15).assign_attrs(units="degC")),
    "step of time is 4 times": lambda data: data.isel(time=slice(None, None, 4)),
}


def forecaster(data):
    return Train(input=data, task="forecast", model="token_transformer", steps=1)


@pytest.mark.parametrize("message", UNLIKE)
def test_data_of_another_kind_is_refused(project, cache, message):
    other = UNLIKE[message](weather(20))
    with pytest.raises(ConfigError, match=message):
        load_model(project[1]["model"]["url"])(other)
    with pytest.raises(ConfigError, match=message):
        run(Evaluate(input=forecaster(Normalize(input=weather(20))), data=other), cache=cache)
    assert not list(cache.glob("jobs/*"))


class Squash(Transform):
    def apply(self, data):
        return np.arcsinh(data)

    def invert(self, data):
        return np.sinh(data)


def test_evaluation_neither_drops_a_transform_nor_scores_training_rows(cache):
    source = weather(20)
    model = forecaster(Normalize(input=Split(input=source, fractions={"train": 0.75, "test": 0.25})))
    assert run(Evaluate(input=model, data=source), cache=cache).metrics["samples"] == 4
    with pytest.raises(ConfigError, match="passes through Squash"):
        run(Evaluate(input=model, data=Squash(input=Normalize(input=weather(9)))), cache=cache)
    with pytest.raises(ConfigError, match="no split 'test'"):
        run(Evaluate(input=model, data=weather(9), split="test"), cache=cache)
    short = Split(input=weather(20), fractions={"train": 0.95, "test": 0.05})
    with pytest.raises(ConfigError, match="spans 2 steps, but the longest unbroken stretch of split 'test' has 1"):
        run(Evaluate(input=forecaster(short)), cache=cache)


class Copy(DataStage):
    input: DataStage

    def compute(self, rows, inputs, context):
        return inputs["input"]


def test_scores_say_when_they_are_not_physical_or_not_on_the_same_points(cache):
    data = weather(20).where(lambda d: d.time != d.time[17])
    model = forecaster(Copy(input=Normalize(input=Split(input=data, fractions={"train": 0.75, "test": 0.25}))))
    with pytest.warns(UserWarning, match="persistence has a value at only 60 of the 90 points"):
        assert run(Evaluate(input=model, baselines=["persistence"]), cache=cache).details["space"] == "copy"
    with pytest.raises(ConfigError, match="Normalize cannot be repeated on other data"):
        run(Evaluate(input=model, data=weather(9)), cache=cache)


def test_loaded_model_on_trajectories_months_and_tables(cache):
    frozen = {"task": "forecast", "model": "token_transformer", "optimizer": {"use": "sgd", "lr": 0}, "steps": 1}
    data = trajectories(3, steps=5)
    prepared = Tokenize(input=Normalize(input=data), size={"x": 2})
    found = load_model(run(Train(input=prepared, **frozen), cache=cache).url)(data)
    xr.testing.assert_allclose(found, data.assign_coords(time=data.time + 0.1), atol=1e-6)  # untrained, it persists

    months = xr.date_range("2020-01-01", periods=15, freq="MS")
    monthly = weather(14).assign_coords(time=months[:-1])
    found = load_model(run(Train(input=monthly, **frozen), cache=cache).url)(monthly)
    np.testing.assert_array_equal(found.time, months[1:])

    stage = training(input=Normalize(input=table() * 50 + 9), epochs=2)
    result = run(Evaluate(input=stage, split=None), cache=cache)
    error = load_model(result.stages["train"].url)((table() * 50 + 9)[["x"]]).y - (table().y * 50 + 9)
    assert float((error**2).mean()) ** 0.5 == pytest.approx(result.metrics["y/rmse"], rel=1e-5)


@pytest.mark.parametrize("step", ["28D", "30D", "365D", "ME"])
def test_a_forecast_continues_days_as_days_and_months_as_months(cache, step):
    dates = xr.date_range("2019-03-10", periods=6, freq=step)
    data = weather(5).assign_coords(time=dates[:-1])
    model = run(Train(input=data, task="forecast", model={"use": "unet", "width": 4, "depth": 1}, steps=1), cache=cache)
    np.testing.assert_array_equal(load_model(model.url)(data).time, dates[1:])


def test_class_that_cannot_be_imported_is_asked_for(cache):
    class Local(torch.nn.Linear):
        def __init__(self):
            super().__init__(3, 1)

    url = run(training(model=Local, steps=1), cache=cache).url
    with pytest.raises(ConfigError, match=r"classes=\[Local\]"):
        load_model(url)
    assert isinstance(load_model(url, classes=[Local]).module, Local)


def test_exported_program_runs_in_physical_units_without_this_package(project, tmp_path):
    url, air = project[1]["program"]["url"], weather(6, start=300).air.values
    np.save(tmp_path / "in.npy", np.stack([air[:-1], air[1:]], axis=1))
    script = (
        "import sys; sys.modules.update(pipeline=None, stages=None, xarray=None); import numpy, torch;"
        "program, x = torch.export.load(sys.argv[1]).module(), torch.from_numpy(numpy.load('in.npy'));"
        "numpy.save('out.npy', torch.cat([program(x[:1])['air'], program(x[1:])['air']]))"
    )
    subprocess.run([sys.executable, "-c", script, f"{url}/model.pt2"], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), drifted(air), rtol=1e-6)
    signature = json.loads(Path(url, "signature.json").read_text())["inputs"]["air"]
    assert signature == {
        "axes": ["batch", "window", "lat", "lon"],
        "shape": [None, 2, 5, 6],
        "dtype": "float32",
        "units": "K",
    }


def test_export_refuses_physical_units_that_it_cannot_reproduce(cache):
    stage = training(input=Squash(input=table()), steps=1)
    with pytest.raises(ConfigError, match="do more than move and scale"):
        run(Export(input=stage), cache=cache)
    result, x = run(Export(input=stage, units="prepared"), cache=cache), torch.randn(5, 3)
    program = torch.export.load(f"{result.url}/model.pt2").module()
    torch.testing.assert_close(program(x)["y"], load_model(result.stages["train"].url).module(x))


class Diary:
    def __init__(self, run, path: str, fragile: bool = False):
        self.file, self.fragile = open(path, "a"), fragile  # noqa: SIM115
        print("open", run.resumed_from, run.config["epochs"], file=self.file)

    def __call__(self, event):
        if isinstance(event, events.EpochFinished):
            print("epoch", event.epoch, file=self.file)
            assert not self.fragile

    def close(self):
        print("close", file=self.file)
        self.file.close()


def test_own_tracker_is_closed_however_the_run_ends_and_cannot_end_it(cache, tmp_path):
    def stage(fragile):
        tracker = {"use": Diary, "path": str(tmp_path / "diary"), "fragile": fragile}
        return training(epochs=3, log_every=1, trackers=[tracker])

    with pytest.raises(StageError):
        run(stage(False), cache=cache, listeners=[crash_at(6)])
    with pytest.warns(UserWarning, match="a tracker failed"):
        assert run(stage(True), cache=cache).metrics["steps"] == 12
    lines = (tmp_path / "diary").read_text().splitlines()
    assert lines == ["open None 3", "epoch 1", "close", "open 4 3", "epoch 2", "close"]


def test_tensorboard_shows_one_curve_for_a_resumed_run(cache):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    stage = training(epochs=3, log_every=1, trackers=["tensorboard"])
    with pytest.raises(StageError):
        run(stage, cache=cache, listeners=[crash_at(7)])
    result = run(stage, cache=cache)
    scalars = reader.EventAccumulator(str(cache / "tracking" / result.details["run"])).Reload()
    for name in ("batch/loss", "val/loss"):
        lines = [line for line in log(result) if name in line]
        assert [point.step for point in scalars.Scalars(name)] == [line["step"] for line in lines]
        assert [point.value for point in scalars.Scalars(name)] == pytest.approx([line[name] for line in lines])


class Listing(Supervised):
    def evaluation_step(self, model, batch, step):
        return {**super().evaluation_step(model, batch, step), "seen": {"row": batch["index"]}}


def test_weights_and_biases_offline(cache, tmp_path, monkeypatch):
    settings = {"ERROR_REPORTING": "false", "MODE": "offline", "BASE_URL": "http://127.0.0.1:1", "DISABLE_GIT": "true"}
    settings |= {"X_DISABLE_STATS": "true", "X_DISABLE_META": "true", "X_DISABLE_MACHINE_INFO": "true"}
    for name, value in {**settings, **dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path))}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    for name in ("net.py", "parts/head.py", ".venv/numpy.py", "keys.yaml"):
        write(tmp_path / "code" / name, "")
    tracker = {
        "use": "wandb",
        "project": "tests",
        "name": "{stage}-{job}",
        "id": "old-{run}",
        "code": tmp_path / "code",
    }
    with pytest.raises(ConfigError, match=r"no placeholder \{slurm\}"):
        run(training(epochs=2, trackers=[{**tracker, "name": "{slurm}"}]), cache=cache)
    try:
        result = run(training(epochs=2, task=Listing(inputs=["x"], targets=["y"]), trackers=[tracker]), cache=cache)
    finally:
        wandb.teardown()
    [path] = cache.glob(f"tracking/*/wandb/offline-run-*/run-old-{result.details['run']}.wandb")
    records = [Record.FromString(data) for data in leveldb_records(path.read_bytes())]
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
    assert [(row["step"], row["val/loss"]) for row in rows if row] == [(x["step"], x["val/loss"]) for x in log(result)]
    [start] = [record.run for record in records if record.HasField("run")]
    assert (start.project, {item.key: item.value_json for item in start.config.update}["epochs"]) == ("tests", "2")
    assert start.display_name == "train-4711"
    [code] = [record.artifact for record in records if record.artifact.type == "code"]
    assert sorted(entry.path for entry in code.manifest.contents) == ["net.py", "parts/head.py"]
    table = json.loads(next(path.parent.glob("files/media/table/val/*.json")).read_text())
    assert (table["columns"], len(table["data"])) == (["row"], 4)


def leveldb_records(data):
    """wandb's file is a header of 7 bytes, then LevelDB's log: blocks of 32 kB, of fragments with headers of 7."""
    place, record = 7, b""
    while place + 7 <= len(data):
        if (room := -place % 32768) and room < 7:
            place += room
            continue
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record, place = record + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield record
            record = b""
