"""Crops, augmentation and tiles, for the built-in tasks and for a user's own."""

import itertools

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import weather
from learners import FROZEN

from pipeline import ConfigError, GridTask, Prediction, Tiling, load_model, run
from stages import Evaluate, Export, Fetch, Normalize, Predict, Split, Train

SEEN = []
REACH = 2


class Stencil(torch.nn.Sequential):
    """Two convolutions of 3 x 3, so it looks two points far. It notes what it is given."""

    def __init__(self, spec):
        channels = int(np.prod(spec.shape[:-2]))
        super().__init__(
            torch.nn.Conv2d(channels, 4, 3, padding=1), torch.nn.Tanh(), torch.nn.Conv2d(4, 1, 3, padding=1)
        )
        self.keeps_channel = "history" in spec.axes

    def forward(self, fields, context=None):
        SEEN.append(fields.detach() if context is None else (fields.detach(), context))
        found = super().forward(fields.reshape(fields.shape[0], -1, *fields.shape[-2:]))
        return found if self.keeps_channel else found[:, 0]


class Mine(GridTask):
    """It knows nothing of crops. `y` is stored with its axes the other way round."""

    def training_step(self, model, batch, step):
        SEEN.append(dict(batch))
        errors = (model(batch["x"]) - batch["y"].mT).square()
        return errors.sum(), errors.numel()

    def predict(self, model, batch, step):
        return Prediction({"y": model(batch["x"]).mT}, {"y": batch["y"]})


def images(count=4, height=21, width=26):
    x = np.random.default_rng(0).normal(size=(count, height, width)).astype("float32")
    return xr.Dataset({"x": (("sample", "row", "column"), x), "y": (("sample", "column", "row"), 2 * x.swapaxes(1, 2))})


def batches_seen():
    return [batch for batch in SEEN if isinstance(batch, dict)]


@pytest.fixture(autouse=True)
def forget():
    SEEN.clear()


def test_weights_add_up_to_one_and_leave_the_margins_out():
    for length, size, margin, blend, wraps in itertools.product(
        (9, 10, 23), (7, 9), (0, 1, 2), (0, 1, 2), (False, True)
    ):
        total = np.zeros(length)
        for stretch in Tiling(size, 2 * margin + blend, blend, wraps).stretches(length):
            np.add.at(total, stretch.points, stretch.weights)
            if size < length and (wraps or stretch.points[0] > 0):
                assert not stretch.weights[:margin].any()
            if size < length and (wraps or stretch.points[-1] < length - 1):
                assert not stretch.weights[size - margin :].any()
        np.testing.assert_allclose(total, 1)
    first, second = Tiling(10, 6, 2).stretches(14)
    np.testing.assert_allclose(3 * first.weights, [3, 3, 3, 3, 3, 3, 2, 1, 0, 0])
    np.testing.assert_allclose(second.weights, first.weights[::-1])


def test_a_users_task_trains_on_crops_and_its_tiles_equal_the_whole_grid(cache):
    data, task = images(), {"use": Mine, "crop": {"row": 8, "column": 10}, "overlap": REACH}
    trained = Train(input=data, task=task, model=Stencil, steps=2, batch_size=4)
    model = load_model(run(trained, cache=cache).url, classes=[Mine, Stencil])
    assert model.spec.shape == (8, 10)
    for batch in batches_seen():
        for x, row, (top, left) in zip(batch["x"], batch["index"], batch["origin"], strict=True):
            np.testing.assert_array_equal(x, data.x.values[row, top : top + 8, left : left + 10])

    whole = model.module(torch.tensor(data.x.values)).detach().mT.numpy()
    SEEN.clear()
    np.testing.assert_allclose(model(data).y, whole, atol=1e-6)
    assert {fields.shape[1:] for fields in SEEN} == {(8, 10)}
    np.testing.assert_allclose(model(data, crop=None).y, whole, atol=1e-6)
    assert np.abs(model(data, overlap=REACH - 1).y - whole).max() > 1e-3
    np.testing.assert_allclose(run(Predict(input=trained, split=None), cache=cache).open().y, whole, atol=1e-6)
    scores = run(Evaluate(input=trained, split=None), cache=cache).metrics
    assert scores["y/rmse"] == pytest.approx(np.sqrt(np.mean((whole - data.y.values) ** 2)), rel=1e-5)


def test_a_model_of_crops_takes_a_grid_of_any_size_anywhere_at_its_own_resolution(cache):
    def scene(height, width, west, step=10.0):
        return images(2, height, width).assign_coords(
            row=step * np.arange(height), column=west + step * np.arange(width)
        )

    task = {"use": "supervised", "inputs": ["x"], "targets": ["z"], "crop": {"row": 8, "column": 8}, "overlap": REACH}
    trained = Train(
        input=Normalize(input=scene(9, 9, 0).assign(z=lambda own: own.x)), task=task, model=Stencil, steps=1
    )
    model, elsewhere = load_model(run(trained, cache=cache).url, classes=[Stencil]), scene(19, 12, 5000)[["x"]]
    scaled = torch.tensor(model.chain.apply(elsewhere).x.values)
    whole = model.chain.invert(elsewhere.rename(x="z").copy(data={"z": model.module(scaled).detach().numpy()}))
    for found in (model(elsewhere), run(Predict(input=trained, data=elsewhere), cache=cache).open()):
        np.testing.assert_allclose(found.z, whole.z, atol=1e-6)
        np.testing.assert_array_equal(found.column, elsewhere.column)
    assert model(scene(5, 12, 0)).z.notnull().sum() == 2 * 5 * 12
    with pytest.raises(ConfigError, match="runs in steps of 20"):
        model(scene(9, 9, 0, step=20.0))


@pytest.mark.slow
def test_an_exported_program_tiles_too(cache):
    data, task = images(height=10, width=3), {"use": "supervised", "inputs": ["x"], "targets": ["y"]}
    data["y"] = data.x
    trained = Train(input=data, task={**task, "crop": {"row": 8}, "overlap": REACH}, model=Stencil, steps=1)
    program = torch.export.load(f"{run(Export(input=trained), cache=cache).url}/model.pt2").module()
    module, x = load_model(run(trained, cache=cache).url, classes=[Stencil]).module, torch.tensor(data.x.values)
    torch.testing.assert_close(program(x)["y"], module(x))


def test_one_image_is_cropped_along_its_rows_and_no_crop_crosses_a_split(tmp_path, cache):
    values = np.random.default_rng(0).normal(size=(2, 60, 17)).astype("float32")
    image = xr.Dataset({"bands": (("channel", "y", "x"), values), "height": (("y", "x"), values[0] - values[1])})
    image.assign_coords(y=30.0 * np.arange(60), x=30.0 * np.arange(17)).to_netcdf(tmp_path / "image.nc")
    parts = Split(input=Fetch(url=tmp_path / "image.nc", along="y"), fractions={"train": 0.65, "val": 0.35})
    task = {"use": "supervised", "inputs": ["bands"], "targets": ["height"], "crop": {"y": 8, "x": 8}, "overlap": REACH}

    class ByRows(Stencil):
        def __init__(self, spec):
            assert dict(spec.sizes) == {"y": 8, "channel": 2, "x": 8}
            super().__init__(type(spec)([], ["channel", "y", "x"], spec.sizes))

        def forward(self, fields):
            return super().forward(fields.transpose(1, 2))

    trained = Train(input=parts, task=task, model=ByRows, epochs=12, batch_size=4, validation=None)
    result = run(trained, cache=cache)
    tops = {int(np.argwhere(values[0] == crop[0, 0, 0].item())[0, 0]) for fields in SEEN for crop in fields}
    assert max(tops) <= 39 - 8 and len(tops) > 24
    assert result.metrics["steps"] == 12 * 2  # 4 x 2 crops an epoch cover the 39 x 17 points about once

    module = load_model(result.url, classes=[ByRows]).module
    whole = module(torch.tensor(values[None, :, 39:]).transpose(1, 2))[0].detach().numpy()
    found = run(Predict(input=trained, split="val", batch_size=5), cache=cache).open()
    np.testing.assert_allclose(found.height, whole, atol=1e-6)
    np.testing.assert_array_equal(found.y, 30.0 * np.arange(39, 60))
    scores = run(Evaluate(input=trained, split="val"), cache=cache).metrics
    assert scores["height/rmse"] == pytest.approx(np.sqrt(np.mean((whole - image.height.values[39:]) ** 2)), rel=1e-5)


def test_a_forecast_is_put_together_at_every_lead_and_round_the_globe(cache):
    data = weather(8, lat=12, lon=16) / 300
    task = {"use": "forecast", "history": 2, "crop": {"lat": 7, "lon": 8}, "overlap": REACH}
    model = load_model(run(Train(input=data, task=task, model=Stencil, steps=1), cache=cache).url, classes=[Stencil])
    history = torch.tensor(data.air.values[None, :2, None])
    for found in model(data.isel(time=[0, 1]), rollout=3).air.values[0]:
        wrapped = torch.cat([history[..., -REACH:], history, history[..., :REACH]], dim=-1)
        expected = model.module(wrapped)[..., REACH:-REACH].detach()
        np.testing.assert_allclose(found, expected[0, 0], atol=1e-6)
        history = torch.cat([history[:, 1:], expected[:, None]], dim=1)


def test_forcings_and_areas_follow_a_crop_that_is_flipped(cache):
    """Static fields of the coordinates are cropped and flipped as data, so they tell where each point lies."""
    data = weather(5, lat=9, lon=12) / 300
    data["north"], data["east"] = xr.broadcast(data.lat.copy(), data.lon.copy())
    data["air"] = data.air * 0 + data.north / 70 * xr.DataArray(np.arange(5), dims="time")
    task = {"use": "forecast", "inputs": ["north", "east"], "forcings": ["time_of_day"], "loss": "weighted_mse"}
    task |= {"crop": {"lat": 4, "lon": 5}, "augment": {"flip": "both"}}

    class Still(Stencil):
        def forward(self, history, context):
            return history[:, -1] + 0 * super().forward(history, context)

    result = run(Train(input=data, task=task, model=Still, batch_size=64, **FROZEN), cache=cache)
    [(history, context)] = SEEN
    north, east, sine, _ = context.unbind(1)
    assert {bool(own[0, 0] > own[-1, 0]) for own in north} == {True, False}
    hours = 6 * (1 + (history[:, 0, 0] / north * 70).round())
    np.testing.assert_allclose(sine, torch.sin(torch.deg2rad(15 * hours + east)), atol=1e-5)
    area = north.deg2rad().cos()
    assert result.metrics["train/loss"] == pytest.approx(float((area * (north / 70) ** 2).sum() / area.sum()), rel=1e-5)


def test_augmentation_moves_targets_alike_spares_them_noise_and_follows_the_seed(cache):
    data = images(6, 8, 8)
    data["label"] = (data.x > 0).astype("int16") * 7
    moves = {"flip": ["row"], "quarter_turns": True, "rotate": 20, "zoom": 0.2, "shift": 0.1}

    class SeesX(Mine):
        def spec(self, schema):
            spec = super().spec(schema)
            return type(spec)(["x"], spec.axes, spec.sizes, {"targets": ["y"]})

    def seen(augment, batch_size=6, **fields):
        SEEN.clear()
        task = {"use": SeesX, "augment": augment}
        run(Train(input=data, task=task, model=Stencil, epochs=1, batch_size=batch_size, **fields), cache=cache)
        whole = {name: torch.cat([batch[name] for batch in batches_seen()]) for name in ("x", "y", "label", "index")}
        return {name: values[whole["index"].argsort()] for name, values in whole.items()}

    moved = seen(moves)
    assert (moved["x"] - torch.tensor(data.x.values)).abs().flatten(1).amax(1).min() > 0.1
    np.testing.assert_allclose(moved["y"].mT, 2 * moved["x"], atol=1e-5)
    assert set(moved["label"].unique().tolist()) == {0, 7}
    assert ((moved["label"] > 0) == (moved["x"] > 0)).float().mean() > 0.75
    noisy = seen({**moves, "noise": 0.5}, batch_size=2)
    np.testing.assert_array_equal(noisy["y"], moved["y"])
    assert (noisy["x"] - moved["x"]).std() == pytest.approx(0.5, rel=0.15)
    assert not torch.equal(seen(moves, seed=1)["x"], moved["x"])


def test_a_classifier_of_crops_averages_its_tiles(cache):
    data = images(4, 4, 8)[["x"]].assign(label=("sample", [0, 1, 0, 1]))
    task = {"use": "classify", "crop": {"column": 4}, "overlap": 0}
    model = load_model(run(Train(input=data, task=task, model="small_cnn", steps=1), cache=cache).url)
    left, right = (model.module(half).softmax(1).detach() for half in torch.tensor(data.x.values[:, None]).chunk(2, -1))
    np.testing.assert_allclose(model(data).label_probability, (left + right) / 2, atol=1e-6)


def test_a_volume_is_flipped_along_any_axis_and_warped_with_its_target(cache):
    x = np.random.default_rng(0).normal(size=(48, 4, 5, 6)).astype("float32")
    data = xr.Dataset({"x": (("sample", "i", "j", "k"), x), "y": (("sample", "i", "j", "k"), 3 * x)})

    class Thrice(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1)

        def forward(self, x):
            SEEN.append(x)
            return 3 * x + 0 * self.bias

    for augment in ({"zoom": 0.3, "shift": 0.2, "rotate": 30}, {"flip": "all"}):
        task = {"use": "supervised", "inputs": ["x"], "targets": ["y"], "augment": augment}
        result = run(Train(input=data, task=task, model=Thrice, batch_size=48, **FROZEN), cache=cache)
        assert result.metrics["train/loss"] < 1e-10
    flips = [axes for count in range(4) for axes in itertools.combinations((1, 2, 3), count)]
    used = {axes for axes in flips for own in SEEN[-1].numpy() if (np.flip(x, axes) == own).all((1, 2, 3)).any()}
    assert len(used) == 8


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"crop": {"lats": 2}}, "there is no axis 'lats'"),
        ({"crop": {"lat": 6}}, "a crop of 6 does not fit the 5 points of 'lat'"),
        ({"crop": {"time": 2}}, "takes windows"),
        ({"crop": {"lat": 4}, "overlap": 2}, "leave nothing of 4"),
        ({"crop": {"lat": 4}, "overlap": {"lon": 1}}, "'lon' is not cropped"),
        ({"overlap": 1}, "no tiles"),
        ({"augment": {"quarter_turns": True}}, "would change the shape"),
        ({"augment": {"flip": ["x"]}}, "no axis 'x' to flip"),
        ({"use": "autoencode", "augment": {"noise": 1}}, "spoil its target"),
    ],
)
def test_mistakes(fields, message, cache):
    with pytest.raises(ConfigError, match=message):
        run(Train(input=weather(8), task={"use": "forecast", **fields}, model=Stencil, steps=1), cache=cache)
