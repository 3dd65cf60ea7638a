import json
import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import safetensors.numpy
import torch
from helpers import cli, trajectories, weather, write, write_files

from pipeline import ConfigError, PipelineError, Resources, StageError, Transform, launch, run
from pipeline.ranks.launch import _supervise
from stages import Evaluate, Normalize, Split, Tokenize, Train

HALVES = {"train": 0.5, "test": 0.5}


class Affine(torch.nn.Module):
    def __init__(self, spec, shift: float = 0.0):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.eye(spec.sizes["history"])[-1])
        self.shift = shift

    def forward(self, history):
        return torch.einsum("bh...,h->b...", history, self.weights) + self.shift


def test_trajectories_are_split_whole_and_windowed_inside(cache):
    data = trajectories(10, steps=8)
    tokens = Tokenize(
        input=Normalize(input=Split(input=data, fractions={"train": 0.8, "test": 0.2})), size={"x": 2, "y": 3}
    )
    model = Train(
        input=tokens, task={"use": "forecast", "history": 2}, model="token_transformer", batch_size=8, epochs=10
    )
    result = run(Evaluate(input=model, baselines=["persistence", "climatology"]), cache=cache)
    assert result.stages["train"].metrics["steps"] == 10 * 8 * 6 // 8
    u = data.u.values.astype("float64")
    assert result.metrics["samples"] == 2 * 6
    assert result.metrics["persistence/u/rmse"] == pytest.approx(
        np.mean((u[8:, 2:] - u[8:, 1:-1]) ** 2) ** 0.5, rel=1e-5
    )
    assert result.metrics["climatology/u/rmse"] == pytest.approx(
        np.mean((u[8:, 2:] - u[:8].mean((0, 1))) ** 2) ** 0.5, rel=1e-5
    )
    assert result.metrics["u/rmse"] < 0.5 * result.metrics["persistence/u/rmse"]


class FillZero(Transform):
    def apply(self, data):
        return data.fillna(0)


def test_padding_and_nan_enter_neither_loss_nor_score(cache):
    data = weather(20).where(lambda d: (d.lat > 20) | (d.lon > 100))
    scaled = Normalize(input=Split(input=data, fractions=HALVES))
    frozen = {
        "task": "forecast",
        "model": {"use": Affine, "shift": 0.5},
        "optimizer": {"use": "sgd", "lr": 0},
        "epochs": 1,
    }
    tokens = Tokenize(input=scaled, size={"lat": 4, "lon": 4}, edge="pad")
    result = run(Evaluate(input=Train(input=tokens, **frozen), metrics=["rmse", "bias"]), cache=cache)
    air = data.air.astype("float64")
    std = float(air[:10].std())
    error = air.shift(time=1) + 0.5 * std - air
    assert result.stages["train"].metrics["train/loss"] == pytest.approx(
        float((error[1:10] ** 2).mean()) / std**2, rel=1e-5
    )
    area = np.cos(np.deg2rad(air.lat))
    assert result.metrics["air/rmse"] == pytest.approx(float((error[11:] ** 2).weighted(area).mean()) ** 0.5, rel=1e-5)
    assert result.metrics["air/bias"] == pytest.approx(float(error[11:].weighted(area).mean()), rel=1e-5)
    assert result.details["space"] == "physical"


def test_padding_that_a_later_stage_fills_is_still_not_data(cache):
    scaled = Normalize(input=Split(input=weather(20), fractions=HALVES))
    frozen = {
        "task": "forecast",
        "model": {"use": Affine, "shift": 0.5},
        "optimizer": {"use": "sgd", "lr": 0},
        "epochs": 1,
    }
    filled = FillZero(input=Tokenize(input=scaled, size={"lon": 4}, edge="pad"))
    padded, plain = (run(Evaluate(input=Train(input=data, **frozen)), cache=cache) for data in (filled, scaled))
    assert padded.stages["train"].metrics["train/loss"] == pytest.approx(plain.stages["train"].metrics["train/loss"])
    assert padded.details["space"] == "fill_zero"
    assert padded.metrics["air/rmse"] == pytest.approx(
        plain.metrics["air/rmse"] / plain.stages["normalize"].metrics["air/std"]
    )


def test_other_data_is_scored_with_the_models_own_statistics(cache):
    def prepared(data):
        return Tokenize(input=Normalize(input=data), size={"lon": 3})

    model = Train(
        input=prepared(Split(input=weather(20), fractions=HALVES)),
        task="forecast",
        model={"use": Affine, "shift": 1},
        optimizer={"use": "sgd", "lr": 0},
        steps=1,
    )
    other = weather(9, start=100) * 2
    error = other.air.shift(time=1) + float(weather(10).air.std()) - other.air
    expected = float(error[1:].weighted(np.cos(np.deg2rad(other.lat))).mean())
    for data in (other, prepared(other)):
        metrics = run(Evaluate(input=model, data=data, metrics=["bias"]), cache=cache).metrics
        assert metrics == pytest.approx({"samples": 8, "air/bias": expected}, rel=1e-4)


def test_retrained_model_is_scored_again(cache):
    model = Train(input=Split(input=weather(20), fractions=HALVES), task="forecast", model=Affine, steps=1)
    first = run(Evaluate(input=model), cache=cache)
    run(model, cache=cache, force=model)
    second = run(Evaluate(input=model), cache=cache)
    assert (second.status, second.key) == ("ran", first.key)


def test_divergence_names_the_step_and_a_wrong_shape_the_right_one(cache):
    with pytest.raises(PipelineError, match=r"the loss is (inf|nan) at step \d+, on the samples that start at rows"):
        run(
            Train(input=weather(), task="forecast", model=Affine, optimizer={"use": "sgd", "lr": 1e6}, steps=20),
            cache=cache,
        )
    with pytest.raises(ConfigError, match=r"returned \(32, 1, 1, 5, 2\)(.|\n)*\(32, 1, 5, 6\)"):
        run(
            Train(
                input=weather(),
                task="forecast",
                model={"use": torch.nn.Linear, "in_features": 6, "out_features": 2},
                steps=1,
            ),
            cache=cache,
        )


MODEL = """
    import torch
    from layers import scale

    class Net(torch.nn.Module):
        def __init__(self, spec, gain: float = 1.0, fail: bool = False):
            super().__init__()
            self.gain, self.fail = torch.nn.Parameter(torch.tensor(gain)), fail
            print("built for", spec.shape)

        def forward(self, history):
            if self.fail and torch.distributed.get_rank() == 1:
                [][0]
            return scale(history[:, -1], self.gain)
"""


@pytest.fixture
def project(tmp_path):
    write_files(tmp_path, 3)
    write(tmp_path / "net.py", MODEL)
    write(tmp_path / "layers.py", "def scale(x, gain):\n    return x * gain")
    return write(
        tmp_path / "c.yaml",
        """
        stages:
          raw: {use: fetch, url: "air_*.nc"}
          parts: {use: split, input: raw, fractions: {train: 0.8, test: 0.2}}
          model:
            use: train
            input: parts
            task: forecast
            model: {use: "net.py:Net", gain: 9e-1}
            optimizer: {use: "torch.optim:RMSprop", lr: 1e-2}
            epochs: 3
            resources: {ranks: 2}
          scores: {use: evaluate, input: model}
        """,
    )


@pytest.mark.slow
def test_users_model_on_two_ranks(project, capfd):
    stages = cli("run", project, "--json").stages
    printed = capfd.readouterr()  # by the ranks, which must leave standard output to the JSON
    assert (printed.out, "built for" in printed.err) == ("", True)
    assert 0.91 < safetensors.numpy.load_file(stages["model"]["url"] + "/model.safetensors")["gain"] < 1.1
    assert stages["scores"]["metrics"]["samples"] == 4  # fewer than one rank's share of a batch
    write(project.parent / "layers.py", "def scale(x, gain):\n    return x * gain * 1.5")
    assert cli("plan", project, "--json").stages["model"]["reason"] == "code changed: layers.py"
    assert "did you mean 'gain'" in cli("plan", project, "--set", "stages.model.model.gian=1").err


@pytest.mark.slow
def test_failing_rank_ends_the_job_with_its_own_error(project):
    reply = cli("run", project, "--set", "stages.model.model.fail=true")
    assert reply.status == 1
    assert "rank 1: IndexError" in reply.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (partial(os._exit, 9), "rank 1 exited with status 9"),
        (partial(time.sleep, 250), "rank 1 kept the others waiting for over 3 s"),
    ],
    ids=["exits", "hangs"],
)
def test_rank_that_is_lost_is_named_and_not_the_one_that_waited_for_it(monkeypatch, forked_ranks, mishap, message):
    monkeypatch.setenv("PIPELINE_SILENCE_SECONDS", "3")
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(StageError, match=message):
        launch(lambda world: mishap() if world.rank else world.gather(None), Resources(ranks=2), print)
    interpreters = {psutil.Process(idle.process.pid) for idle in forked_ranks.idle}
    assert set(psutil.Process().children(recursive=True)) - interpreters <= before


def test_rank_that_hangs_after_the_others_have_finished_is_named(monkeypatch):
    """Pipes stand in for the processes, which would cost seconds."""
    monkeypatch.setenv("PIPELINE_SILENCE_SECONDS", "0.1")
    pipes = [multiprocessing.Pipe() for _ in range(3)]
    ranks = [SimpleNamespace(rank=i, channel=ours, receive=ours.recv) for i, (ours, _) in enumerate(pipes)]
    for finished in (0, 2):
        pipes[finished][1].send(("result", None))
    with pytest.raises(StageError, match="rank 1 kept the others waiting"):
        _supervise(ranks, print)


def test_one_step_of_a_scripts_classes_on_three_ranks_is_plain_gradient_descent(tmp_path):
    """The classes live in `__main__`. Four samples in a batch of nine: the ranks get three, one and none."""
    script = """
import safetensors.numpy, torch, xarray as xr
from pipeline import Transform, run
from stages import Train

class Shrink(Transform):
    def apply(self, data):
        return (data - 280) / 10

class Blend(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor([0.0, 1.0]))
    def forward(self, history):
        return torch.einsum("bh...,h->b...", history, self.weights)

stage = Train(
    input=Shrink(input=xr.load_dataset("air.nc")), task={"use": "forecast", "history": 2}, model=Blend,
    optimizer={"use": "sgd", "lr": 0.5}, batch_size=9, steps=1, resources={"ranks": 3},
)
print(safetensors.numpy.load_file(run(stage).url + "/model.safetensors")["weights"].tolist())
"""
    weather(6).to_netcdf(tmp_path / "air.nc")
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    air = (weather(6).air.values.astype("float64") - 280) / 10
    error = air[1:5] - air[2:6]
    gradient = np.array([2 * np.mean(error * air[0:4]), 2 * np.mean(error * air[1:5])])
    np.testing.assert_allclose(found, [0, 1] - 0.5 * gradient, atol=1e-6)
