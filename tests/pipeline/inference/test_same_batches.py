"""Training, `evaluate`, `predict` and `load_model` agree on what a sample is. Expected batches are cut with numpy."""

import itertools
import tempfile
from typing import ClassVar

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import weather
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import FROZEN, frozen

from pipeline import Prediction, Task, Transform, load_model, run
from stages import Evaluate, Fill, Predict, Split, Train


class Recording(Task):
    """Keeps every sample that it is given, by its row and offset."""

    seen: ClassVar[dict] = {}
    window: int | None
    step: int = 1
    stride: int = 1

    def sampling(self, schema):
        return {"variables": ["u", "mask"], "window": self.window, "step": self.step, "stride": self.stride}

    def training_step(self, model, batch, step):
        self._record(batch)
        return model.weight.sum(), 1

    def predict(self, model, batch, step):
        self._record(batch)
        first = (batch["u"] if self.window is None else batch["u"][:, 0]).float()
        return Prediction({"u": first}, {"u": first})

    def _record(self, batch):
        for i, row in enumerate(batch["index"].tolist()):
            place = (row, int(batch["offset"][i]) if "offset" in batch else None)
            type(self).seen[place] = {name: (str(t.dtype), t[i].tolist()) for name, t in batch.items()}


def recorded(action):
    Recording.seen.clear()
    action()
    return dict(Recording.seen)


# By name: the axes of `u`, the axis of time, and the coordinate that holds the times.
LAYOUTS = {
    "rows of time": (("time", "x"), "time", "time"),
    "rows of t": (("t", "x"), "t", "t"),
    "dated rows": (("record", "x"), "record", "valid_time"),
    "time inside": (("sample", "time", "x"), "time", "time"),
    "t inside": (("sample", "t", "x"), "t", "t"),
    "t last": (("sample", "x", "t"), "t", "t"),
}
BATCH_TYPES = {"uint8": "uint8", "uint16": "int32", "uint32": "int64", "float16": "float32", "float64": "float32"}


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    layout=st.sampled_from(sorted(LAYOUTS)),
    dtype=st.sampled_from(sorted(BATCH_TYPES)),
    window=st.sampled_from([None, 1, 2, 3]),
    step=st.integers(1, 2),
    stride=st.integers(1, 3),
    gap=st.none() | st.integers(5, 11),
    second_trajectory=st.none() | st.integers(5, 11),
)
def test_every_use_of_a_model_gets_the_same_batches(layout, dtype, window, step, stride, gap, second_trajectory):
    (dims, along, label), steps = LAYOUTS[layout], np.arange(12)
    shape = [{"x": 3, "sample": 4}.get(dim, len(steps)) for dim in dims]
    u = xr.DataArray(np.arange(np.prod(shape)).reshape(shape).astype(dtype), dims=dims)
    hours = 6 * (steps + (3 * (steps >= gap) if gap else 0))
    labels = hours / 10 if label == "t" else np.datetime64("2020-01-01", "ns") + hours.astype("m8[h]")
    data = xr.Dataset({"u": u, "mask": ("x", np.array([1, 0, 1], "uint16"))}, {label: (along, labels)})
    inside, seams = along != dims[0], {gap}
    if second_trajectory and not inside:
        data.coords["trajectory"] = along, (steps >= second_trajectory).astype(int)
        seams.add(second_trajectory)
    step, stride = (step, stride) if window else (1, 1)

    frames, edges = step * np.arange(window or 1), sorted({0, *seams, len(steps)} - {None})
    starts = [s for a, b in itertools.pairwise(edges) for s in range(a, b - frames[-1], stride)]
    if window is None:
        expected = {(row, None): u[row] for row in range(len(u))}
    elif inside:
        expected = {(r, s): u[r].isel({along: s + frames}).transpose(along, "x") for r in range(4) for s in starts}
    else:
        expected = {(s, None): u[s + frames] for s in starts}

    task = Recording(window=window, step=step, stride=stride)
    linear = {"use": torch.nn.Linear, "in_features": 1, "out_features": 1}
    model = Train(input=data, task=task, model=linear, batch_size=5, epochs=1)
    with tempfile.TemporaryDirectory() as cache:
        trained = recorded(lambda: run(model, cache=cache))
        url = run(model, cache=cache).url
        assert recorded(lambda: run(Evaluate(input=model, split=None), cache=cache)) == trained
        assert recorded(lambda: run(Predict(input=model, split=None), cache=cache)) == trained
        assert recorded(lambda: load_model(url, classes=[Recording])(data)) == trained
    wanted = {place: (f"torch.{BATCH_TYPES[dtype]}", values.values.tolist()) for place, values in expected.items()}
    assert {place: sample["u"] for place, sample in trained.items()} == wanted
    assert all(sample["mask"] == ("torch.int32", [1, 0, 1]) for sample in trained.values())


def test_a_forecast_along_t_stays_within_its_trajectory(cache):
    u = np.random.default_rng(0).normal(size=(6, 5, 4)).astype("float32")
    data = xr.Dataset({"u": (("sample", "t", "x"), u)}, {"t": 0.5 * np.arange(5)})
    model = frozen(Split(input=data, fractions={"train": 0.5, "test": 0.5}))
    ahead = run(Predict(input=model), cache=cache).open()
    assert ahead.u.dims == ("sample", "init_time", "lead", "x")
    np.testing.assert_array_equal(ahead.u.isel(lead=0), u[3:])
    np.testing.assert_allclose(ahead.t.isel(lead=0), 0.5 * np.arange(1, 6))
    scores = run(Evaluate(input=model, baselines=["persistence"]), cache=cache).metrics
    persistence = np.sqrt(np.mean(np.diff(u[3:], axis=1) ** 2))
    assert (scores["u/rmse"], scores["persistence/u/rmse"]) == pytest.approx((persistence, persistence))


class Smooth(Transform):
    halo: ClassVar[int] = 1

    def apply(self, data):
        return data.assign(smooth=data.air.rolling(time=3, center=True, min_periods=1).mean())


def smoothed(air, edges):
    """The mean of each step and its neighbours, within each stretch."""
    stretches = np.split(air, edges)
    return np.stack([part[max(i - 1, 0) : i + 2].mean(axis=0) for part in stretches for i in range(len(part))])


class Echo(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, values):
        return values + 0 * self.weight.sum()


@pytest.mark.parametrize("seam", ["gap", "trajectory"])
def test_a_halo_stops_at_the_same_seams_in_a_run_and_in_a_loaded_model(cache, seam):
    data = weather(12).drop_isel(time=[5, 6]) if seam == "gap" else weather(10)
    if seam == "trajectory":
        data.coords["trajectory"] = "time", np.arange(10) // 5
    task = {"use": "supervised", "inputs": ["smooth"], "targets": ["air"]}
    model = Train(input=Smooth(input=data), task=task, model=Echo, **FROZEN)
    expected = smoothed(data.air.values, [5])
    np.testing.assert_allclose(run(Predict(input=model, split=None), cache=cache).open().air, expected, rtol=1e-6)
    loaded = load_model(run(model, cache=cache).url, classes=[Smooth, Echo])
    np.testing.assert_allclose(loaded(data).air, expected, rtol=1e-6)


def test_fill_takes_no_value_from_another_trajectory(cache):
    data = weather(6).assign_coords(trajectory=("time", [0, 0, 0, 1, 1, 1]))
    data.air[[1, 3]] = np.nan
    filled = run(Fill(input=data, method="previous"), cache=cache).open().air
    np.testing.assert_array_equal(filled[1], data.air[0])
    assert filled[3].isnull().all()
