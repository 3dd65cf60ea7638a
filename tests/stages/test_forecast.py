"""The forecasting recipe: diagnostic variables, weights, bounds, and a roll-out that lengthens."""

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import layered, weather
from learners import FROZEN, frozen, log

from pipeline import ConfigError, load_model, run
from stages import Export, Fill, Normalize, Predict, Tokenize, Train

SEEN = []


class Drift(torch.nn.Module):
    """The last step plus a shift. Any diagnostic channel is the shift itself."""

    def __init__(self, spec, shift: float):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.tensor(shift))
        self.further = spec.extras.get("output_channels", spec.shape[1]) - spec.shape[1]

    def forward(self, history):
        SEEN.append(history.detach())
        return torch.cat([history[:, -1], 0 * history[:, -1, : self.further]], dim=1) + self.shift


def wet(rows=12, months=False):
    data = weather(rows)
    rain = np.random.default_rng(0).gamma(0.5, 0.003, data.air.shape).astype("float32")
    data["tp"] = data.air.copy(data=rain).assign_attrs(units="m")
    return data.assign_coords(time=xr.date_range("2000-01", periods=rows, freq="MS")) if months else data


def drifting(data, shift, **task):
    return Train(input=data, task={"use": "forecast", **task}, model={"use": Drift, "shift": shift}, **FROZEN)


def test_a_diagnostic_variable_is_learnt_never_seen_and_not_needed(cache):
    data = wet()
    SEEN.clear()
    trained = drifting(data, 0.5, diagnostic=["tp"], rollout=2)
    result = run(trained, cache=cache)
    assert {history.shape[1:3] for history in SEEN} == {(1, 1)}
    air, tp = data.air.values, data.tp.values
    errors = [air[:-2] + 0.5 - air[1:-1], air[:-2] + 1 - air[2:], 0.5 - tp[1:-1], 0.5 - tp[2:]]
    assert result.metrics["train/loss"] == pytest.approx(np.mean(np.square(errors)), rel=1e-5)
    dry = weather(3, start=50)
    stored = run(Predict(input=trained, data=dry), cache=cache).open()
    for found in (stored, load_model(result.url, classes=[Drift])(dry)):
        assert found.tp.attrs["units"] == "m"
        np.testing.assert_array_equal(found.tp, np.full((3, 2, 5, 6), 0.5))


@pytest.mark.parametrize(
    ("scaling", "shift"),
    [({}, -1.5), ({"per": ["point"]}, 1.5), ({"per": ["month"]}, -1.5), ({"method": "log", "epsilon": 1e-3}, -1.5)],
    ids=str,
)
def test_bounds_hold_exactly_in_the_output_and_in_what_is_fed_back(scaling, shift, cache):
    data = wet(36, months=True)
    scaled = Normalize(input=data, **scaling)
    tokens = Tokenize(input=scaled, size={"lat": 2, "lon": 3}, edge="pad")
    model = load_model(run(drifting(tokens, shift, bounds={"tp": [0, 0.01]}), cache=cache).url, classes=[Drift])
    SEEN.clear()
    found = model(data.isel(time=[0]), rollout=7).tp.values[0]
    assert found.min() >= 0 and float(found.max()) <= 0.01
    assert (found[-1] == 0).all() if shift < 0 else found[-1] == pytest.approx(0.01, rel=2e-7)
    # The last six histories are the model's own predictions. Back in metres, they are what it gave out.
    fed = model.chain.apply(data.isel(time=slice(1, 7)))
    fed["tp"] = fed.tp.copy(data=torch.cat(SEEN[-6:])[:, 0, 1].double().numpy())
    fed = model.chain.invert(fed).tp.values
    assert fed.min() >= 0 and fed.max() <= 0.01
    np.testing.assert_allclose(fed, found[:6], atol=1e-7)


@pytest.mark.slow
def test_an_exported_program_keeps_the_bounds_and_needs_no_diagnostic(cache):
    data = wet()
    task = {"use": "forecast", "diagnostic": ["tp"], "bounds": {"tp": [None, 0.0015]}}
    trained = Train(input=Normalize(input=data), task=task, model={"use": "unet", "width": 4, "depth": 1}, steps=1)
    program = torch.export.load(f"{run(Export(input=trained), cache=cache).url}/model.pt2").module()
    found = program(torch.tensor(data.air.values[:, None]))["tp"].numpy()
    assert float(found.max()) <= 0.0015 and found.max() == pytest.approx(0.0015)
    np.testing.assert_allclose(found, load_model(run(trained, cache=cache).url)(data).tp, atol=1e-8)


def test_a_point_that_is_held_at_a_bound_still_learns(cache):
    task, model = {"use": "forecast", "bounds": {"tp": [0, None]}, "variables": ["tp"]}, {"use": Drift, "shift": -9.0}
    result = run(Train(input=wet(), task=task, model=model, optimizer={"use": "sgd", "lr": 1}, steps=1), cache=cache)
    shift = load_model(result.url, classes=[Drift]).module.shift.item()
    assert shift == pytest.approx(-9 + 2 * float(wet().tp[1:].mean()), abs=1e-5)


def test_weights_by_variable_and_level_and_the_scale_of_the_change(cache):
    data = layered(9).assign(tp=wet(9).tp)
    squares = [own.diff("time") ** 2 for own in (data.air.sel(level=500), data.air.sel(level=850), data.tp)]
    sums, counts = np.array([[float(own.sum()), int(own.count())] for own in squares]).T

    def loss(**task):
        return run(frozen(data, **task), cache=cache).metrics["train/loss"]

    for weights, each in [
        ({"tp": 5, "air": {500: 0}}, [0, 1, 5]),
        ({"level": "proportional", "air": 2}, [2 * 500 / 675, 2 * 850 / 675, 1]),
    ]:
        assert loss(weights=weights) == pytest.approx(each @ sums / (each @ counts), rel=1e-5)
    # Persistence errs by just the usual change.
    assert loss(scale_by_change=True, weights={"tp": 3}) == pytest.approx(1, rel=1e-5)
    norms = [float((own[1:] ** 2).sum()) for own in (data.air.sel(level=500), data.air.sel(level=850), data.tp)]
    expected = np.dot([1, 4, 1], sums) / np.dot([1, 4, 1], norms)
    assert loss(loss="relative_mse", weights={"air": {"850": 4}}) == pytest.approx(expected, rel=1e-4)


def test_the_rollout_lengthens_on_its_schedule_and_validation_takes_it_whole(cache):
    task = {"use": "forecast", "rollout": 3, "rollout_schedule": {"after": 2, "every": 1, "unit": "step"}}
    still = xr.zeros_like(weather(8))
    model, optimizer = {"use": Drift, "shift": 1.0}, FROZEN["optimizer"]
    labelled = still.assign_coords(split=("time", ["train"] * 4 + ["val"] * 4))
    lines = log(run(Train(input=labelled, task=task, model=model, optimizer=optimizer, steps=5), cache=cache))
    assert [line["train/rollout"] for line in lines] == [1, 1, 2, 3, 3]
    assert [line["train/loss"] for line in lines] == pytest.approx([1, 1, 5 / 2, 14 / 3, 14 / 3])
    assert [line["val/loss"] for line in lines] == pytest.approx([14 / 3] * 5)


def test_a_loss_names_its_arguments_asks_for_the_spec_and_mixes_with_a_weighted_one(cache):
    def by_change(guess, observed, spec, power: int = 2):
        return ((guess - observed) / spec.extras["change"][0]).abs() ** power

    data = layered(9).sel(level=850, drop=True)
    change = data.air.diff("time")
    weighted = float((change**2).weighted(np.cos(np.deg2rad(data.lat))).mean())
    relative = float(np.abs(change).mean() / np.sqrt((change**2).mean()))
    mix = {"use": "mix", "of": ["weighted_mse", {"use": by_change, "power": 1}], "weights": [1, 3]}
    found = run(frozen(data, loss=mix), cache=cache).metrics["train/loss"]
    assert found == pytest.approx((weighted + 3 * relative) / 4, rel=1e-5)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"diagnostic": ["tp"], "variables": ["air", "tp"]}, "listed twice"),
        ({"diagnostic": ["rain"]}, "no variable 'rain'"),
        ({"bounds": {"tp": [1, 0]}}, "no room"),
        ({"bounds": {"rain": [0, None]}}, "no variable 'rain' among those predicted"),
        ({"bounds": {"air": [-50, 50]}}, "lie outside its bounds"),
        ({"weights": {"t": 2}}, "neither a predicted variable"),
        ({"weights": {"air": {700: 2}}}, "no level '700'"),
        ({"weights": {"tp": {500: 2}}}, "has no levels"),
        ({"weights": {"tp": 0, "air": 0}}, "every weight is 0"),
    ],
)
def test_mistakes(task, message, cache):
    with pytest.raises(ConfigError, match=message):
        run(frozen(Normalize(input=layered(6).assign(tp=wet(6).tp)), **task), cache=cache)


def test_bounds_are_refused_where_the_scaling_cannot_be_undone(cache):
    with pytest.raises(ConfigError, match="its scaling cannot be undone"):
        run(frozen(Fill(input=Normalize(input=wet()), value=0), bounds={"tp": [0, None]}), cache=cache)
