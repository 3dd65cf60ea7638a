"""The baseline `linear`, against ridge regression by the normal equations."""

import numpy as np
import pytest
import xarray as xr
from helpers import weather
from learners import frozen, table, training

from pipeline import ConfigError, plan, run
from stages import Evaluate, Split, Train

SHARES = {"train": 0.5, "val": 0.25, "test": 0.25}


def ridge_error(inputs, targets):
    """The test RMSE with the penalty that is best on the validation part. Both are (train, val, test)."""
    x, y = [part - inputs[0].mean(0) for part in inputs], [part - targets[0].mean(0) for part in targets]
    gram = x[0].T @ x[0]
    penalties = np.logspace(-7, 2, 37) * np.linalg.norm(gram, 2)
    fits = [np.linalg.solve(gram + penalty * np.eye(len(gram)), x[0].T @ y[0]) for penalty in penalties]
    best = min(fits, key=lambda fit: np.square(x[1] @ fit - y[1]).sum())
    return np.sqrt(np.square(x[2] @ best - y[2]).mean())


@pytest.mark.parametrize("points", [3, 40])  # fewer inputs than samples, and more
def test_each_lead_is_a_ridge_regression_on_the_history(cache, points):
    noise = np.random.default_rng(0).normal(size=(120, points))
    values = (np.sin(0.5 * np.arange(120)[:, None] + np.arange(points)) + 0.3 * noise).astype("float32")
    data = xr.Dataset({"u": (("time", "x"), values)}, {"time": weather(120).time})
    model = frozen(Split(input=data, fractions=SHARES), history=2, rollout=2)
    found = run(Evaluate(input=model, baselines=["linear"]), cache=cache).metrics
    parts = np.split(values.astype("float64"), [60, 90])
    inputs = [np.hstack([part[:-3], part[1:-2]]) for part in parts]
    for lead in (1, 2):
        changes = [part[1 + lead : len(part) - 2 + lead] - part[1:-2] for part in parts]
        assert found[f"linear/u/lead={6 * lead}h/rmse"] == pytest.approx(ridge_error(inputs, changes), rel=1e-4)


def test_a_table_is_regressed_row_by_row_and_labels_are_refused(cache):
    data = table(80)
    model = training(input=Split(input=data, fractions=SHARES), steps=1)
    found = run(Evaluate(input=model, baselines=["linear"]), cache=cache).metrics
    inputs, targets = (np.split(data[name].values.astype("float64"), [40, 60]) for name in "xy")
    assert found["linear/y/rmse"] == pytest.approx(ridge_error(inputs, targets), rel=1e-4)
    images = xr.Dataset({"u": (("sample", "y", "x"), np.ones((8, 4, 4), "f4")), "label": ("sample", np.arange(8) % 2)})
    classifier = Train(input=images, task="classify", model="small_cnn", steps=1)
    with pytest.raises(ConfigError, match="`linear` does not apply"):
        plan(Evaluate(input=classifier, split=None, baselines=["linear"]), cache=cache)
