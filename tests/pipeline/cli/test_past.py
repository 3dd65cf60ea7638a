"""Finding, naming, comparing and keeping results; the first batch; and a notebook."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import cli, weather, write

from pipeline import Catalog, events, run

TASK = """
    from pipeline import Prediction, Task
    class Shifted(Task):
        def training_step(self, model, batch, step):
            return model(batch["air"]).square().mean(), 1

        def predict(self, model, batch, step):
            return Prediction({"air": batch["air"] + 1}, {"air": batch["air"]})
"""
CATALOG = """
    stages:
      raw: {use: fetch, url: air.nc}
      parts: {use: split, input: raw, fractions: {train: 0.5, test: 0.5}}
      model:
        use: train
        input: parts
        task: "task.py:Shifted"
        model: {use: "torch.nn:Linear", in_features: 6, out_features: 1}
        batch_size: 3
        steps: 1
      scores: {use: evaluate, input: model, metrics: [bias]}
"""


@pytest.fixture
def catalog(tmp_path):
    weather(8).to_netcdf(tmp_path / "air.nc")
    write(tmp_path / "task.py", TASK)
    return write(tmp_path / "c.yaml", CATALOG)


def reply(*arguments):
    done = cli(*arguments, "--json")
    assert done.status == 0, done.err
    return json.loads(done.out)


def test_a_past_result_is_listed_compared_tagged_and_published(catalog, tmp_path):
    earlier = reply("run", catalog, "--set", "stages.model.steps=2")["stages"]
    reply("run", catalog)
    past, current = sorted(reply("runs", catalog)["runs"], key=lambda own: own["state"] == "current")
    assert (past["settings"]["model.steps"], current["settings"]["model.steps"]) == ("2", "1")
    header = cli("runs", catalog).out.splitlines()[1].split()
    assert header[-3:] == ["model.steps", "air", "bias"]
    compared = reply("compare", catalog, f"scores@{past['id']}", "scores")
    assert compared["settings"] == {"model.steps": ["2", "1"]} and compared["same_points"]
    reply("tag", catalog, f"scores@{past['id']}", "paper")
    assert cli("tag", catalog, "scores", "paper").status == 2
    reply("gc", catalog, "--delete")
    assert cli("path", catalog, "model@paper").out.strip() == earlier["model"]["url"]
    assert reply("show", catalog, "model@paper")["metrics"]["steps"] == 2
    assert reply("show", catalog, "raw@paper")["sizes"] == {"time": 8, "lat": 5, "lon": 6}
    reply("publish", catalog, "model@paper", tmp_path / "out")
    weights = [Path(folder, "model.safetensors").read_bytes() for folder in (tmp_path / "out", earlier["model"]["url"])]
    assert weights[0] == weights[1]
    reply("tag", catalog, "paper", "--delete")
    reply("gc", catalog, "--delete")
    assert len(reply("runs", catalog)["runs"]) == 1 and cli("path", catalog, "model@paper").status == 2


def test_a_model_is_kept_after_an_edit_of_how_it_predicts(catalog, tmp_path):
    first = reply("run", catalog)["stages"]
    write(tmp_path / "task.py", TASK.replace("+ 1", "+ 5"))
    assert "pipeline keep" in reply("plan", catalog)["stages"]["model"]["advice"]
    refused = cli("keep", catalog, "model", "--set", "stages.model.steps=2")
    assert refused.status == 2 and "steps: 1 -> 2" in refused.err
    reply("keep", catalog, "model")
    second = reply("run", catalog)["stages"]
    assert (second["model"]["status"], second["scores"]["metrics"]["air/bias"]) == ("cached", pytest.approx(5))
    assert second["model"]["kept"]["key"] == first["model"]["key"]
    assert "+ 5" in Path(second["model"]["url"], "code/task.py").read_text()
    assert "code changed" in Path(second["model"]["url"], "run.json").read_text()


def test_a_running_job_is_listed_by_name_with_its_curve_so_far(catalog, tmp_path):
    seen = []

    def look(event):
        if isinstance(event, events.StepsLogged) and event.step == 3:
            seen.extend(own["name"] for own in reply("ls", catalog)["results"] if own["state"] == "running")
            page = cli("report", catalog, "-o", "-").out
            seen.append(">running<" in page and "Training so far" in page)

    write(catalog, CATALOG.replace("steps: 1", "steps: 4\n        log_every: 1"))
    run(Catalog.load(catalog)["model"], listeners=[look])
    assert seen == ["model", True]


def test_the_first_batch_is_printed_and_drawn(catalog, tmp_path):
    shown = reply("show", catalog, "model", "--batch", "-o", tmp_path / "b.html", "--set", "stages.model.batch_size=4")
    rows = {row[0]: row for row in shown["tables"][0]["rows"]}
    mean = float(xr.load_dataset(tmp_path / "air.nc").air[:4].mean())
    assert rows["model: argument 1"][1:3] == ["(4, 5, 6)", "float32"]
    assert np.isclose(float(rows["model: argument 1"][3]), mean, rtol=1e-4)
    assert "data:image/png" in (tmp_path / "b.html").read_text()


@pytest.mark.slow
def test_a_kernel_shows_progress_plans_and_results(catalog, tmp_path):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "k.json"))
    manager.start_kernel(cwd=str(tmp_path), env={**os.environ, "IPYTHONDIR": str(tmp_path)})
    client, shown = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        begin = "from pipeline import *; from stages import Fetch, Normalize; s = Normalize(input=Fetch(url='air.nc'))"
        for cell in (f"{begin}; plan(s)", "run(s)"):
            client.execute_interactive(cell, timeout=120, output_hook=shown.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    pages = [(own["msg_type"], own["content"]["data"].get("text/html")) for own in shown if "data" in own["content"]]
    planned, finished = (page for kind, page in pages if kind == "execute_result")
    assert "<td>not in the cache</td>" in planned and "<td>air/mean</td>" in finished
    assert any("<progress" in page for kind, page in pages if "display_data" in kind)
