"""Small models, tasks and data that the training tests share. Some copy it as a user's file, so it stands alone."""

import json
import os
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import xarray as xr

from pipeline import Task, events
from stages import Split, Train


def table(rows=26):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 3)).astype("float32")
    y = (x @ [[1.0], [-2.0], [0.5]] + 0.1 * random.normal(size=(rows, 1))).astype("float32")
    return xr.Dataset({"x": (("sample", "feature"), x), "y": (("sample", "out"), y)})


def parts(data=None, held_out=4):
    data = table() if data is None else data
    share = held_out / data.sizes["sample"]
    return Split(input=data, fractions={"train": 1 - share, "val": share})


class Net(torch.nn.Module):
    def __init__(self, dropout: float = 0.0, norm: bool = False):
        super().__init__()
        self.first, self.last = torch.nn.Linear(3, 37, bias=not norm), torch.nn.Linear(37, 1)
        self.middle = torch.nn.Sequential(torch.nn.BatchNorm1d(37) if norm else torch.nn.Identity(), torch.nn.Tanh())
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, x):
        return self.last(self.dropout(self.middle(self.first(x))))


class Transposed(Net):
    """Has a buffer whose elements do not lie in order."""

    def __init__(self, norm: bool = False):
        super().__init__(norm=norm)
        self.register_buffer("basis", (torch.arange(18.0).view(3, 6) / 18)[:, ::2].T)

    def forward(self, x):
        return super().forward(x @ self.basis)


def training(**fields):
    """By default 22 samples to train on, so four steps an epoch, and four to validate on."""
    usual = {"task": {"use": "supervised", "inputs": ["x"], "targets": ["y"]}, "model": Net, "batch_size": 6}
    return Train(**{"input": parts(), **usual, **fields})


FROZEN = {"optimizer": {"use": "sgd", "lr": 0}, "steps": 1}


class Persist(torch.nn.Module):
    """The last step plus a shift; with several shifts, an ensemble."""

    def __init__(self, shifts: tuple[float, ...] = (0.0,)):
        super().__init__()
        self.shifts = torch.nn.Parameter(torch.tensor(shifts))

    def forward(self, history):
        return (history[:, -1:] + self.shifts.view(-1, *[1] * (history.ndim - 2))).squeeze(1)


def frozen(data, shifts=(0.0,), **task):
    """A forecaster whose predictions can be worked out by hand."""
    model = {"use": Persist, "shifts": list(map(float, shifts))}
    return Train(input=data, task={"use": "forecast", **task}, model=model, **FROZEN)


class Rivals(Task):
    """Two optimizers, each with a layer and a loss of its own, of which the second rests every other step."""

    def parameters(self, model):
        return {"first": model.first.parameters(), "last": model.last.parameters()}

    def training_step(self, model, batch, step):
        if step.optimizer == "last" and step.number % 2:
            return torch.zeros(()), 0
        error = model.last(model.first(batch["x"]).tanh()) - batch["y"]
        losses = error.square() if step.optimizer == "first" else error.abs()
        return losses.sum(), len(losses), {"bias": error}

    def evaluation_step(self, model, batch, step):
        y = batch["y"][:, 0]
        return {"loss": y, "mean": y.mean(), "n": torch.ones_like(y), "low": y, "high": y, "median": y}

    def reducers(self):
        return {"n": "sum", "low": "min", "high": "max", "median": np.median}


class Crash(Exception):
    pass


def crash_at(step):
    """A listener, for a run with `log_every: 1`."""

    def listen(event):
        if isinstance(event, events.StepsLogged) and event.step == step:
            raise Crash

    return listen


def weights(result):
    return safetensors.numpy.load_file(f"{getattr(result, 'url', result)}/model.safetensors")


def log(result):
    return [json.loads(line) for line in Path(result.url, "metrics.jsonl").read_text().splitlines()]


def assert_weights(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


class Signalled(Net):
    """Sends a signal at one step, on one rank, as `SIGNAL=<rank> <step> <signal> <self|parent>` says."""

    calls = 0

    def forward(self, x):
        self.calls += self.training
        if os.environ.get("SIGNAL"):
            rank, step, number, whom = os.environ["SIGNAL"].split()
            if (os.environ.get("RANK", "0"), str(self.calls)) == (rank, step) and self.training:
                os.kill(os.getpid() if whom == "self" else os.getppid(), int(number))
        return super().forward(x)
