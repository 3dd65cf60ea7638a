"""The manual is true: its examples work, its commands and extras exist, and its links lead somewhere.

manual.py says how an example is followed. Here is what the pages take for granted: files, and names in Python.
"""

import functools
import json
import re
import shutil
import struct
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import manual
import numpy as np
import pytest
import xarray as xr
from helpers import ROOT, anemoi, cli, layered, weather, write, write_files
from images import nifti
from systems import write_system

import pipeline
import stages
from pipeline.cli.main import main

EACH_PAGE = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)

CATALOG = """
vars:
  data: ncep
stages:
  raw:    {use: fetch, url: "${data}/air_*.nc"}
  parts:  {use: split, input: raw, fractions: {train: 0.7, val: 0.1, test: 0.2}}
  scaled: {use: normalize, input: parts}
  tokens: {use: tokenize, input: scaled, size: {lat: 5, lon: 6}}
  model:  {use: train, input: tokens, task: {use: forecast, history: 2}, model: token_transformer, steps: 2}
  scores: {use: evaluate, input: model}
"""


def ncep(path):
    write_files(path, 2, rows=40)


def catalog(path):
    ncep(Path("ncep"))
    write(path, CATALOG)


def analyses(path):
    path.mkdir(parents=True)
    weather(64).assign_coords(time=xr.date_range("2020", periods=64, freq="30D")).to_netcdf(path / "air.nc")


def systems(path):
    for number in range(4):
        write_system(path / f"data_{number}", ["O", "H"], [0, 1, 1], sets=(2,), side=7.0, seed=number)


def deepmd_input(path):
    training = {"training_data": {"systems": ["data/data_0", "data/data_1"]}, "numb_steps": 100}
    model = {"type_map": ["O", "H"], "descriptor": {"type": "se_e2_a", "sel": [8, 16], "rcut": 4.0}}
    path.write_text(json.dumps({"model": {**model, "fitting_net": {"neuron": [4]}}, "training": training}))


def stage_for_lammps(_):
    """The guide has its reader add its first fragment to the imported catalog."""
    stage = next(example for example in manual.examples(ROOT / "docs/lammps.md") if example.language == "yaml")
    with Path("catalog.yaml").open("a") as file:
        file.write(f"  {stage.text}")


def digits(path):
    path.mkdir()
    for split, count in (("train", 40), ("t10k", 10)):
        images = np.random.default_rng(count).integers(0, 256, (count, 28, 28), "u1")
        for kind, array in (("images-idx3", images), ("labels-idx1", np.arange(count, dtype="u1") % 10)):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (path / f"{split}-{kind}-ubyte").write_bytes(header + array.tobytes())


def scans(path):
    for number in range(10):
        mask = np.random.default_rng(number).integers(0, 3, (32, 48, 32), "u1")
        nifti(path / f"images/{number}.nii", mask.astype("f4"))
        nifti(path / f"labels/{number}.nii", mask)


def shipped(path):
    shutil.copytree(ROOT / path.name, path, ignore=shutil.ignore_patterns(".pipeline"))


def small_simulation(path):
    shipped(path)
    file = path / "diffusion-reaction.yaml"
    file.write_text(file.read_text().replace("samples: 20, cells: 64", "samples: 10, cells: 16, frames: 10"))


def simulated(path):
    from stages.pde import Simulate, WritePDEBench

    written = pipeline.run(WritePDEBench(input=Simulate(samples=10, cells=16, frames=10), name="made.h5"))
    shutil.copy(f"{written.url}/made.h5", path)


FILES = {
    "catalogs": shipped,
    "examples": small_simulation,
    "catalog.yaml": catalog,
    "ncep": ncep,
    "era5": ncep,
    "remote/weather/ncep": ncep,
    "remote/lab/ncep": ncep,
    "remote/bucket/data.zarr": lambda path: weather().rename(air="t2m").to_zarr(path, consolidated=False),
    "remote/lab/levels.zarr": lambda path: layered(40).to_zarr(path, consolidated=False),
    "remote/lab/analyses": analyses,
    "remote/lab/aifs-o96.zarr": lambda path: anemoi(path, rows=30),
    "air_temperature.zarr": lambda path: weather(80, lat=10, lon=12).to_zarr(path, consolidated=False),
    "today.nc": lambda path: weather(4, start=100).to_netcdf(path),
    "FILE": simulated,
    "mnist": digits,
    "hippocampus": scans,
    "deepmd-kit/examples/water/data": systems,
    "data_0": lambda path: systems(path.parent),
    "water": systems,
    "input.json": deepmd_input,
    "for-lammps": stage_for_lammps,
}
"""What a reader is taken to have. Each is made when an example first names it."""


def provide(text):
    for name, make in FILES.items():
        written_there = name == "catalog.yaml" and re.search(r"pipeline (init|import)", text)
        if re.search(rf"\b{re.escape(name)}\b", text) and not Path(name).exists() and not written_there:
            make(Path(name))


SETTINGS = {}


def setting(page):
    """Marks what surrounds a page's Python: a generator that yields the names that it uses without defining them.

    It is then sent the page's own names, to put the classes that the page only defines to work.
    """
    return functools.partial(SETTINGS.setdefault, page)


def usual_names():
    import torch

    exported = {name: getattr(pipeline, name) for name in pipeline.__all__}
    return {**exported, "pipeline": pipeline, "stages": stages, "np": np, "xr": xr, "torch": torch}


def parts(data):
    return stages.Split(input=data, fractions={"train": 0.6, "val": 0.2, "test": 0.2})


@setting("python.md")
def python():
    page = yield {}
    assert page.scores.metrics["air_temperature/rmse"] < page.scores.metrics["persistence/air_temperature/rmse"]
    raw = xr.open_dataset("data/A1B_north_america.nc").air_temperature
    np.testing.assert_allclose(page.kelvin.air_temperature, raw, atol=1e-3)


@setting("from-a-dataloader.md")
def from_a_dataloader():
    import torch

    torch.manual_seed(0)
    page = yield {}
    truth = xr.open_dataset("data/A1B_north_america.nc").air_temperature[195:]
    assert list(page.forecasts.time.values) == list(truth.time.values)
    assert abs(page.forecasts.air_temperature.values - truth.values).mean() < 1


@setting("writing-stages.md")
def writing_stages():
    page = yield {}
    air = xr.open_dataset("data/A1B_north_america.nc").air_temperature.values
    anomalies = page.anomalies.open()
    np.testing.assert_allclose(page.warm.open().air_temperature, air - 273)
    np.testing.assert_allclose(anomalies.air_temperature, air - air[:192].mean(0, dtype=float), atol=1e-4)
    np.testing.assert_allclose(page.anomalies.invert(anomalies).air_temperature, air, atol=1e-4)
    np.testing.assert_allclose(page.changes.open().air_temperature, np.diff(air, axis=0))
    assert page.means.metrics["warmest"] == pytest.approx(air.mean((1, 2)).max())
    upended = page.Upended(input=stages.Fetch(url=page.warm.url, in_place=True))
    np.testing.assert_allclose(pipeline.run(upended).open().air_temperature, air[:, ::-1] - 273)


@setting("sources.md")
def sources():
    import contextlib

    page = yield {**usual_names(), "contextlib": contextlib}
    Path("six.bin").write_bytes(bytes(range(6)))
    fetched = pipeline.run(stages.Fetch(url="six.bin", format=page.Bytes(width=3))).open()
    assert fetched.v.values.tolist() == [[0, 1, 2], [3, 4, 5]]


@setting("loader.md")
def loader():
    result = pipeline.run(parts(weather().assign_coords(difficulty=("time", -np.arange(40.0)))))
    two = {name: pipeline.ShardedDataset(result.url) for name in ("reanalysis", "simulation")}
    page = yield {**usual_names(), "result": result, **two}
    easy_first = pipeline.ShardedDataset(result.url, batch_size=4, sampler=page.EasyFirst())
    assert sorted(next(iter(easy_first))["index"].tolist()) == [36, 37, 38, 39]


@setting("training.md")
def training():
    import torch

    model = stages.Train(input=parts(weather()), task="forecast", model={"use": "unet", "depth": 1}, steps=1)
    shutil.copy(f"{pipeline.run(stages.Export(input=model)).url}/model.pt2", ".")
    page = yield {**usual_names(), "result": pipeline.run(model), "air": torch.tensor(weather(3).air.values[:, None])}
    assert page.forecast.air.shape == (4, 5, 6)

    random = np.random.default_rng(0)
    table = parts(
        xr.Dataset({"u": (("sample", "x"), random.random((20, 3))), "y": (("sample", "k"), np.ones((20, 1)))})
    )
    task = {"use": "supervised", "inputs": ["u"], "targets": ["y"], "loss": {"use": "mine.py:pinball", "level": 0.9}}
    own = stages.Train(input=table, task=task, model="mine.py:Net", steps=1)
    scores = pipeline.run(stages.Evaluate(input=own, metrics=[{"use": "mine.py:within", "limit": 100}]))
    assert scores.metrics["y/within"] == 1
    assert (
        pipeline.run(stages.Train(input=table, task=page.Denoise(), model="mine.py:Net", steps=1)).metrics["steps"] == 1
    )


@setting("evaluation.md")
def evaluation():
    import torch

    z = weather(60).air.expand_dims(level=[500, 850], axis=1).to_dataset(name="z")
    model = stages.Train(input=parts(z), task="forecast", model={"use": "unet", "depth": 1}, steps=1)
    task, regions = stages.Forecast(lead=1, rollout=12), {"tropics": {"lat": [-20, 20]}}
    scores = stages.Evaluate(input=model, split="train", task=task, regions=regions)
    page = yield {**usual_names(), "catalog": {"scores": scores}}

    class Later(torch.nn.Linear):
        def forward(self, earlier, later):
            return later + 0 * self.bias

    class Between(pipeline.Task):
        predict = page.predict

        def sampling(self, schema):
            return {"window": 3}

        def baseline_names(self):
            return ["linear"]

        def training_step(self, model, batch, step):
            return model(None, batch["u"]).sum(), 1

    squares = weather(20).rename(air="u") * 0 + xr.DataArray(np.arange(20.0) ** 2, dims="time")
    network = {"use": Later, "in_features": 1, "out_features": 1}
    model = stages.Train(input=parts(squares), task=Between(), model=network, steps=1)
    found = pipeline.run(stages.Evaluate(input=model, metrics=[page.Worst()], baselines=["linear"])).metrics
    assert (found["u/worst"], found["linear/u/worst"]) == (19**2 - 18**2, 1)


@setting("hooks.md")
def hooks():
    import torch

    lightning = pytest.importorskip("lightning")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(6, 6)

        def forward(self, x):
            return self.head(x[:, -1])

    model, module = Net(), lightning.LightningModule()
    optimizer, module.model = torch.optim.SGD(model.parameters()), Net()
    page = yield {
        **usual_names(),
        "model": model,
        "optimizer": optimizer,
        "criterion": torch.nn.MSELoss(),
        "scheduler": None,
        "accuracy": lambda model: 1.0,
        "other_model": Net(),
        "module": module,
        "lightning": lightning,
        "data_module": lightning.LightningDataModule(),
        "network": Net(),
    }
    trained = stages.Train(input=stages.Normalize(input=parts(weather())), task="forecast", model=Net, steps=1)
    pruned = pipeline.run(page.Prune(input=trained, sparsity=0.5))
    assert (pipeline.load_model(pruned.url, classes=[Net]).module.head.weight == 0).sum() == 18


@setting("pruning.md")
def pruning():
    import torch

    def train(model, optimizer, criterion, scheduler, max_steps, max_epochs):
        for _ in range(max_steps or 1):
            optimizer.zero_grad()
            criterion(model(torch.randn(8, 10)), torch.randn(8, 10)).backward()
            optimizer.step()

    model = torch.nn.Sequential(torch.nn.Linear(10, 10))
    optimizer = torch.optim.SGD(model.parameters())
    evaluator = pipeline.FunctionEvaluator(train, model, optimizer, torch.nn.MSELoss(), max_epochs=1)
    evaluator.bind_model(model)
    yield {"stages": stages, "evaluator": evaluator}
    assert (model[0].weight == 0).sum() == 80


@setting("atoms.md")
def atoms():
    import ase.build
    import ase.md.verlet

    frozen = cli("path", "catalogs/water.yaml", "frozen", "--set", "data=deepmd-kit/examples/water/data").out.strip()
    shutil.copy(next(Path(frozen).glob("*.safetensors")), "water.safetensors")
    molecule = ase.build.molecule("H2O")
    start = molecule.positions.copy()
    dynamics = ase.md.verlet.VelocityVerlet
    with mock.patch.object(dynamics, "run", lambda self, steps, run=dynamics.run: run(self, min(steps, 5))):
        yield {"ase": ase, "atoms": molecule}
    assert np.isfinite(molecule.positions).all() and (molecule.positions != start).any()


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield manual.Reader(provide)
    for name in [path.stem for path in tmp_path.glob("*.py")]:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("page", [page for page in manual.PAGES if manual.examples(page)], ids=lambda page: page.name)
def test_the_examples_work(page, reader):
    around = None
    for example in manual.examples(page):
        try:
            if example.language == "python" and not around and page.name in SETTINGS:
                reader.names.update(next(around := SETTINGS[page.name]()))
            reader.follow(example)
        except Exception as error:
            error.add_note(f"in the example at {page.relative_to(ROOT)}:{example.line}; see tests/support/manual.py")
            raise
    if page.name in SETTINGS:
        with pytest.raises(StopIteration):
            around.send(SimpleNamespace(**reader.names))


@pytest.mark.parametrize(
    ("fenced", "complaint"),
    [
        ("```python\nfrom stages import Fetsch\n```", "Fetsch"),
        ("<!-- not run: no GPU -->\n```python\nraise SystemExit\nfrom stages import Fetsch\n```", "Fetsch"),
        ("```sh\npipeline run absent.yaml\n```", "cannot read the catalog"),
        ("<!-- not run: no SLURM -->\n```sh\npipeline sbatch absent.yaml --nods 2\n```", "--nods"),
        ("```console\n$ srun pipeline walk catalog.yaml\n```", "walk"),
        ("```sh\npip install '.[gribs]'\n```", "gribs"),
        ("```sh\nrsync a b\n```", "cannot follow"),
        ("```yaml\nscaled: {use: normalize, input: parts, methods: log}\n```", "methods"),
        ("```yaml\nscheduler: cosine\nscheduler: {use: cosine, flor: 0.1}\n```", "flor"),
        ("```yaml\ncompute: {worker: 2}\n```", "worker"),
        ("```yaml\nstages:\n  raw: {use: fetch, url: 's3://weather/ncep', variables: [wind]}\n```", "wind"),
        ("```\npipeline ls\n```", "start the fence"),
    ],
)
def test_a_wrong_example_is_caught(fenced, complaint, reader, tmp_path):
    (example,) = manual.examples(write(tmp_path / "page.md", f"{fenced}\n"))
    with pytest.raises(Exception, match=complaint):
        reader.follow(example)


def prose(page):
    return manual.FENCE.sub("", page.read_text())


@EACH_PAGE
def test_commands_and_extras_in_the_text_exist(page):
    manual.check_extras(page.read_text())
    for name, rest in re.findall(r"`(?:srun )?pipeline ([a-z]+)([^`]*)`", prose(page)):
        assert name in main.commands
        options = {option for parameter in main.commands[name].params for option in parameter.opts}
        assert set(re.findall(r"(?<!\S)--[a-z-]+", rest)) <= options


@EACH_PAGE
def test_links_lead_somewhere(page):
    def leads_somewhere(path, anchor):
        target = page.parent / path if path else page
        if not anchor or not target.exists():
            return target.exists()
        headings = re.findall(r"^#+ (.+)", prose(target), re.MULTILINE)
        names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        return anchor in [f"{name}-{n}" if (n := names[:i].count(name)) else name for i, name in enumerate(names)]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\((docs/[\w-]+\.md)\)", manual.PAGES[0].read_text().partition("## Documentation")[2])
    assert {ROOT / path for path in listed} == set(manual.PAGES[1:])


def test_the_readme_lists_every_extra():
    listed = re.findall(r"`(\w+)`", manual.PAGES[0].read_text().partition("## Extras")[2].partition("##")[0])
    assert set(listed) == manual.PROJECT["optional-dependencies"].keys() - {"bench", "dev"}
