"""Every built-in network serves any task with channels on a grid; graphs follow a mesh's cells or the sphere."""

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import layered, weather
from learners import FROZEN
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pipeline import ConfigError, Mesh, Spec, Task, load_model, run
from stages import Evaluate, Normalize, Split, Tokenize, Train
from stages.pde import FNO, UNet
from stages.tensors.graphs import Graphs, neighbor_pairs

FIELD_NETWORKS = [
    {"use": "unet", "width": 4, "depth": 1},
    {"use": "fno", "width": 4, "depth": 1, "modes": 2},
    {"use": "token_transformer", "width": 8, "depth": 1},
    {"use": "graph_network", "width": 8, "depth": 1},
]
POOLING_NETWORKS = [{"use": "small_cnn", "widths": [4]}, {"use": "shufflenet_v2", "units": [0, 0, 0]}]


class Denoise(Task):
    def training_step(self, model, batch, step):
        clean = batch["air"].nan_to_num()
        found = model(clean + 0.1 * torch.randn_like(clean))
        assert found.shape == clean.shape
        return (found - clean).square().sum(), clean.numel()


def samples():
    air = layered(8).air.drop_vars("time").rename(time="sample") / 300
    return xr.Dataset({"air": air, "mean": air.mean(["lat", "lon"]), "label": ("sample", np.arange(8) % 3)})


@pytest.mark.parametrize("model", FIELD_NETWORKS + POOLING_NETWORKS, ids=lambda model: model["use"])
def test_a_network_regresses_classifies_and_serves_a_users_task(model, cache):
    def predicted(task):
        return load_model(run(Train(input=samples(), task=task, model=model, steps=1), cache=cache).url)(samples())

    assert predicted({"use": "supervised", "inputs": ["air"], "targets": ["mean"]})["mean"].dims == ("sample", "level")
    assert predicted("classify").label_probability.shape == (8, 3)
    denoising = Train(input=samples()[["air"]], task=Denoise, model=model, steps=1)
    if model in FIELD_NETWORKS:
        assert run(denoising, cache=cache).metrics["train/loss"] > 0
    else:
        with pytest.raises(ConfigError, match="the task wants fields"):
            run(denoising, cache=cache)


def test_a_cnn_learns_to_regress(cache):
    random = np.random.default_rng(0)
    brightness = random.normal(size=64).astype("float32")
    image = brightness[:, None, None] + random.normal(size=(64, 6, 6)).astype("float32")
    data = xr.Dataset({"image": (("sample", "y", "x"), image), "brightness": ("sample", brightness)})
    task, optimizer = {"use": "supervised", "inputs": ["image"], "targets": ["brightness"]}, {"use": "adam", "lr": 0.01}
    result = run(Train(input=data, task=task, model=POOLING_NETWORKS[0], optimizer=optimizer, epochs=20), cache=cache)
    assert result.metrics["train/loss"] < 0.15 * brightness.var()


@pytest.mark.parametrize("kind", [UNet, FNO])
def test_padding_wraps_in_longitude_alone(kind):
    spec = Spec(["air"], ["channel", "lat", "lon"], {"channel": 1, "lat": 8, "lon": 12})
    module, fields = kind(width=4, depth=1, periodic=["lon"]).build(spec), torch.randn(1, 1, 8, 12)
    torch.testing.assert_close(module(fields.roll(2, 3)), module(fields).roll(2, 3), atol=1e-5, rtol=0)
    assert (module(fields.roll(2, 2)) - module(fields).roll(2, 2)).abs().max() > 1e-3
    with pytest.raises(ConfigError, match="no axis 'longitude'"):
        kind(depth=1, periodic=["longitude"]).check(spec)


def test_a_unet_of_crops_is_not_resampled_and_one_of_the_whole_grid_is_not_tiled(cache):
    data, unet = weather(3, lat=48, lon=8) / 300, {"use": "unet", "width": 4, "depth": 1, "norm": "none"}
    task = {"use": "forecast", "crop": {"lat": 32}, "overlap": 10, "blend": 4}
    model = load_model(run(Train(input=data, task=task, model=unet, steps=1), cache=cache).url)
    np.testing.assert_allclose(model(data).air, model(data, crop=None).air, atol=1e-6)
    whole = load_model(run(Train(input=data, task="forecast", model=unet, steps=1), cache=cache).url)
    with pytest.raises(ConfigError, match="only the size that it was trained on"):
        whole(data, crop={"lat": 32})


@pytest.mark.parametrize("model", [FIELD_NETWORKS[0], {**FIELD_NETWORKS[2], "members": 2}], ids=lambda own: own["use"])
def test_with_a_linear_path_a_network_that_learns_nonsense_falls_back_on_the_regression(model, cache):
    """The field moves one point east at each step. Nothing but that can be predicted."""
    random = np.random.default_rng(0)
    values = random.normal(size=(160, 2, 4))
    for step in range(1, len(values)):
        values[step] = np.roll(values[step - 1], 1, axis=1) * 0.9 + 0.2 * values[step]
    data = xr.Dataset({"u": (("time", "y", "x"), values.astype("float32"))}, {"time": weather(160).time})
    parts = Split(input=data, fractions={"train": 0.6, "val": 0.2, "test": 0.2})
    wild = {"use": "sgd", "lr": 30}
    trained = Train(input=parts, task="forecast", model={**model, "linear": True}, optimizer=wild, steps=2)
    scores = run(Evaluate(input=trained, baselines=["linear"]), cache=cache).metrics
    assert run(trained, cache=cache).metrics["network_share"] < 0.1
    assert scores["u/rmse"] == pytest.approx(scores["linear/u/rmse"], rel=0.01)
    assert scores["u/rmse"] == pytest.approx(0.2, rel=0.15)
    with pytest.warns(UserWarning, match="loses to the baseline `linear` in 'u': give the model `linear: true`"):
        alone = Train(input=parts, task="forecast", model=model, steps=1)
        run(Evaluate(input=alone, baselines=["linear"]), cache=cache)
    with pytest.raises(ConfigError, match="validation split, and there is none"):
        run(Train(input=data, task="forecast", model={**model, "linear": True}, steps=1), cache=cache)


@pytest.mark.parametrize(
    "model",
    [FIELD_NETWORKS[3], {**FIELD_NETWORKS[0], "positions": 2, "tendencies": True}, FIELD_NETWORKS[2]],
    ids=lambda own: own["use"],
)
def test_a_network_that_is_tied_to_its_points_takes_noise_and_no_flips(model, cache):
    """Untrained, each is persistence. So noise on a field that never changes is its whole error."""
    data = xr.ones_like(weather(41, lat=8, lon=12))
    data = Tokenize(input=data, size={"lat": 4, "lon": 4}) if model["use"] == "token_transformer" else data

    def loss(**augment):
        trained = Train(input=data, task={"use": "forecast", "augment": augment}, model=model, batch_size=40, **FROZEN)
        return run(trained, cache=cache).metrics["train/loss"]

    assert loss(noise=0.5) == pytest.approx(0.25, rel=0.1)
    with pytest.raises(ConfigError, match=r"moves the data|only a plain grid"):
        loss(noise=0.5, flip="horizontal")


def bay():
    """A triangle and a square, counted from 1, as a Fortran program writes them.

    4 - 3
    |   | 5
    1 - 2
    """
    cells = {"cf_role": "face_node_connectivity", "start_index": 1}
    return xr.Dataset(
        {
            "depth": (("time", "node"), np.random.default_rng(0).normal(size=(4, 5))),
            "flow": (("time", "face"), np.random.default_rng(1).normal(size=(4, 2))),
        },
        {
            "time": weather(4).time,
            "cells": (("face", "corner"), [[1, 2, 3, 4], [2, 5, 3, np.nan]], cells),
            "east": ("node", [0.0, 1, 1, 0, 2], {"standard_name": "projection_x_coordinate"}),
            "north": ("node", [0.0, 0, 1, 1, 0.5], {"standard_name": "projection_y_coordinate"}),
        },
    )


class Asking(torch.nn.Linear):
    def __init__(self, mesh):
        super().__init__(1, 1)
        self.mesh = mesh

    def forward(self, history):
        return history[:, -1] + self.bias


def mesh_of(data, variable, cache):
    task = {"use": "forecast", "variables": [variable]}
    result = run(Train(input=Normalize(input=data), task=task, model=Asking, **FROZEN), cache=cache)
    return load_model(result.url, classes=[Asking]).module.mesh


def joined(mesh):
    return {tuple(sorted(pair)) for pair in neighbor_pairs(mesh, 2).tolist() if pair[0] != pair[1]}


def test_a_model_that_asks_gets_the_mesh_also_when_it_is_loaded(cache):
    nodes = mesh_of(bay(), "depth", cache)
    np.testing.assert_array_equal(nodes.coordinates, [[0, 0], [1, 0], [1, 1], [0, 1], [2, 0.5]])
    np.testing.assert_array_equal(nodes.connectivity, [[0, 1, 2, 3], [1, 4, 2, -1]])
    assert joined(nodes) == {(0, 1), (1, 2), (2, 3), (0, 3), (1, 4), (2, 4)}
    faces = mesh_of(bay(), "flow", cache)
    np.testing.assert_allclose(faces.coordinates, [[0.5, 0.5], [4 / 3, 0.5]])
    assert (faces.location, joined(faces)) == ("cell", {(0, 1)})
    with pytest.raises(ConfigError, match="have no coordinates"):
        mesh_of(bay().drop_vars(["east", "north"]), "depth", cache)


def test_neighbours_lie_on_the_sphere(cache):
    grid = mesh_of(weather(3, lat=3, lon=8), "air", cache)
    assert {b for a, b in joined(grid) if a == 0} == {1, 7, 8, 9, 15}
    lat, lon = [0.0, 0, 0, 0, 89, 89, 90, 90], [359.0, 1, 5, 352, 0, 180, 0, 90]
    cells = Mesh({"cell": 8}, [], ["lat", "lon"], np.array([lat, lon]).T, True, None, "node")
    assert {(0, 1), (0, 3), (4, 5), (4, 6), (4, 7)} <= joined(cells)
    assert not [pair for pair in joined(cells) if (pair[0] < 4) != (pair[1] < 4)]
    # The point at 1 degree east sees the one at 359 due west.
    edges = Graphs.of(cells, neighbors=2, coarsen=1).points
    np.testing.assert_allclose(edges.features[(edges.senders == 0) & (edges.receivers == 1), :2], [[-1, 0]], atol=1e-9)


def test_the_coarser_graph_has_even_nodes_and_is_connected():
    directions = np.random.default_rng(0).normal(size=(3, 500))
    lat, lon = np.arctan2(directions[2], np.hypot(*directions[:2])), np.arctan2(*directions[:2])
    graphs = Graphs.of(Mesh({"cell": 500}, [], ["lat", "lon"], np.degrees([lat, lon]).T, True, None, "node"), 6, 4)
    assert set(np.bincount(graphs.down.receivers)) == {3, 4}
    nodes = graphs.nodes
    assert connected_components(coo_array((np.ones(len(nodes.senders)), (nodes.senders, nodes.receivers))))[0] == 1


def test_the_graph_network_learns_a_wave_that_runs_round_scattered_cells(cache):
    """One step of history, so only the neighbours can tell where the wave goes."""
    lon = np.random.default_rng(0).permutation(24) * 15.0
    wave = np.sin(np.deg2rad(3 * lon) - 0.7 * np.arange(33)[:, None])
    coords = {"time": weather(33).time, "latitudes": ("cell", 0 * lon), "longitudes": ("cell", lon)}
    data = xr.Dataset({"u": (("time", "cell"), wave)}, coords)
    model, optimizer = {"use": "graph_network", "width": 12, "depth": 1, "neighbors": 2}, {"use": "adam", "lr": 0.02}
    result = run(Train(input=data, task="forecast", model=model, optimizer=optimizer, epochs=40), cache=cache)
    error = load_model(result.url)(data).u.values[:-1] - wave[1:]
    assert np.mean(error**2) < 0.05 * np.mean(np.diff(wave, axis=0) ** 2)


def test_pooling_for_deterministic_gpus_equals_torchs():
    from stages.pde.networks.layers import Layers
    from stages.vision.networks import Pooling

    volumes, functional = torch.randn(2, 3, 5, 7, 6), torch.nn.functional
    halved = Layers(3, (False,) * 3).halve()(volumes)
    torch.testing.assert_close(halved, functional.avg_pool3d(volumes, 2, ceil_mode=True))
    torch.testing.assert_close(Pooling(4, 4)(volumes[:, 0]), functional.adaptive_avg_pool2d(volumes[:, 0], 4))


def test_the_inverse_transform_is_given_a_real_mean(monkeypatch):
    """cuFFT, unlike a CPU, does not ignore an imaginary part there."""
    from stages.pde.networks.fourier import SpectralConvolution

    given, irfft = [], torch.fft.irfft
    monkeypatch.setattr(torch.fft, "irfft", lambda x, *rest, **named: given.append(x) or irfft(x, *rest, **named))
    SpectralConvolution(2, [3, 3])(1 + torch.randn(1, 8, 8, 2))
    assert not given[0][:, :, 0].imag.any() and given[0][:, :, 1].imag.all()


def test_a_unet_of_a_large_and_nearly_empty_volume_is_as_exact_as_float32_allows():
    from stages.pde.networks.layers import Layers
    from stages.pde.networks.unet import UNetwork

    torch.manual_seed(0)
    network, volume = UNetwork(1, 2, None, 8, 1, Layers(3, (False,) * 3), True), torch.zeros(1, 1, 48, 48, 48)
    volume[..., 10:20, 10:20, 10:20] = 1
    with torch.no_grad():
        torch.testing.assert_close(network(volume), network.double()(volume.double()).float(), atol=3e-5, rtol=0)
