"""The PDE field's solver, losses, metrics and networks, against independent calculations."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
import xarray as xr

from pipeline import Comparison, ConfigError, DataError, Index, Schema, Spec, Step, run
from stages import pde
from stages.pde.networks.fourier import FourierOperator, SpectralConvolution


def test_the_solver_agrees_with_scipy_on_the_published_equation(cache):
    from scipy.integrate import solve_ivp
    from scipy.ndimage import laplace

    def rates(_, state):
        u, v = state.reshape(2, 24, 24)
        spread = [laplace(field, mode="nearest") * 12**2 for field in (u, v)]
        return np.ravel([1e-3 * spread[0] + u - u**3 - 5e-3 - v, 5e-3 * spread[1] + u - v])

    found = run(pde.Simulate(samples=1, seed=3, cells=24, frames=11), cache=cache).open().data[0]
    initial = np.random.default_rng(3).standard_normal(2 * 24 * 24)
    expected = solve_ivp(rates, (0, 5), initial, t_eval=np.linspace(0, 5, 11), rtol=1e-9, atol=1e-9).y
    np.testing.assert_allclose(found, expected.reshape(2, 24, 24, 11).transpose(3, 1, 2, 0), atol=2e-4)


def smooth(cells):
    x = (np.arange(cells) + 0.5) * 2 / cells
    return np.stack([np.outer(np.cos(np.pi * x), np.cos(np.pi * x / 2)), np.outer(np.cos(np.pi * x / 2), x * 0 + 0.5)])


def test_the_solver_converges_at_second_order_in_space():
    def solved(cells):  # at the centres of 8 x 8 cells, which tripling the cells keeps
        last = pde.Simulate(samples=1, cells=cells, frames=2, duration=0.1).solve(smooth(cells))[-1]
        return last[cells // 16 :: cells // 8, cells // 16 :: cells // 8]

    coarse, middle, fine = map(solved, (24, 72, 216))
    assert math.log(np.abs(coarse - middle).max() / np.abs(middle - fine).max(), 3) == pytest.approx(2, abs=0.1)


def test_the_solver_converges_at_fourth_order_in_time():
    stages = [pde.Simulate(samples=1, cells=8, frames=2, duration=0.4, max_step=0.01 / n) for n in (1, 2, 4)]
    coarse, middle, fine = (stage.solve(smooth(8))[-1] for stage in stages)
    assert math.log2(np.abs(coarse - middle).max() / np.abs(middle - fine).max()) == pytest.approx(4, abs=0.1)


def test_more_trajectories_reuse_those_that_are_cached_and_a_seed_gives_one_trajectory(cache):
    small = functools.partial(pde.Simulate, cells=4, frames=2, duration=0.1, partition_rows=2)
    run(small(samples=4), cache=cache, workers=2)
    more = run(small(samples=7), cache=cache, workers=2)
    assert more.partitions == {"computed": 2, "reused": 2}
    xr.testing.assert_identical(run(small(samples=2, seed=5), cache=cache).open(), more.open().sel(sample=[5, 6]))
    assert run(small(samples=4, k=0.1), cache=cache).partitions == {"computed": 2, "reused": 0}


def test_a_solution_that_blows_up_is_an_error(cache):
    with pytest.raises(DataError, match="blew up"):
        run(pde.Simulate(samples=1, cells=4, k=1e6), cache=cache)


def mean(loss, predicted, target):
    total, count = loss.total(predicted, target)
    return float(total / count)


def test_the_pyramid_has_the_values_of_lfdm():
    """From CVPR23_LFDM in float32."""
    x = torch.arange(64.0).reshape(1, 1, 8, 8) / 64
    quarter = [[0.05124475, 0.11012664], [0.31988162, 0.54726148]]
    np.testing.assert_allclose(pde.Pyramid().level(x, 4)[0, 0], quarter, atol=1e-6)
    each = [mean(pde.Pyramid(scales=[scale]), x, x**2) for scale in (1, 0.5, 0.25, 0.125)]
    assert each == pytest.approx([0.03333333, 0.03070723, 0.01759393, 0.00220486], abs=1e-6)
    assert mean(pde.Pyramid(), x, x**2) == pytest.approx(0.02095984, abs=1e-6)
    assert mean(pde.Pyramid(), x, x) == 0


@pytest.mark.parametrize(("padding", "mode"), [("zeros", "constant"), ("periodic", "wrap")])
@pytest.mark.parametrize("dimensions", [1, 2])
def test_the_pyramid_blurs_space_alone_and_skips_missing_points(padding, mode, dimensions):
    from scipy.ndimage import gaussian_filter

    predicted, target = torch.randn(2, 2, 3, 2, 9, 13, generator=torch.Generator().manual_seed(0))
    loss, error = pde.Pyramid(scales=[1 / 3, 0.125], padding=padding, dimensions=dimensions), predicted - target
    levels = [
        gaussian_filter(error.numpy(), (n - 1) / 2, mode=mode, axes=range(-dimensions, 0))[
            (..., *[slice(None, None, n)] * dimensions)
        ]
        for n in (3, 8)
    ]
    assert mean(loss, predicted, target) == pytest.approx(np.mean([(level**2).mean() for level in levels]), rel=1e-5)
    target[0, 0, 0, 4] = torch.nan
    total, count = loss.total(predicted.requires_grad_(), target)
    total.backward()
    assert count == target.numel() - 13
    assert predicted.grad.isfinite().all() and not predicted.grad[0, 0, 0, 4].any()


def test_the_pyramid_refuses_what_it_cannot_thin():
    with pytest.raises(ConfigError, match="not one over a whole number"):
        pde.Pyramid(scales=[1, 0.3])
    with pytest.raises(ConfigError, match="listed twice"):
        pde.Pyramid(scales=[1, 1.0])
    with pytest.raises(ConfigError, match="set `dimensions`"):  # one axis of space, after the channels
        pde.Pyramid().total(torch.zeros(4, 2, 64), torch.zeros(4, 2, 64))


def test_the_relative_loss_counts_samples_that_have_a_scale():
    target = torch.tensor([[3.0, 4.0], [0.0, 0.0], [torch.nan, 2.0]])
    predicted = torch.tensor([[3.0, 5.0], [1.0, 1.0], [7.0, 2.0]], requires_grad=True)
    total, count = pde.RelativeL2().total(predicted, target)
    total.backward()
    assert (total.item(), count) == (pytest.approx(0.2), 2)
    assert predicted.grad.isfinite().all()


def by_the_book(predicted, truth):
    """PDEBench's definitions for one channel and step, with loops and a plain Fourier sum."""
    error, grid = predicted - truth, truth.shape[1:]
    rmse = np.array([np.sqrt((e**2).mean()) for e in error])
    edges = [[e[0], e[-1]] if len(grid) == 1 else [*e[0], *e[-1], *e[:, 0], *e[:, -1]] for e in error]
    shells = np.zeros((len(error), grid[0] // 2 + 1 if len(grid) == 1 else min(grid) // 2))
    for mode in itertools.product(*(range(n // 2 + (len(grid) == 1)) for n in grid)):
        if (shell := int(math.hypot(*mode))) < shells.shape[1]:
            phase = sum(k * places / n for k, places, n in zip(mode, np.indices(grid), grid, strict=True))
            shells[:, shell] += [abs((e * np.exp(-2j * np.pi * phase)).sum()) ** 2 for e in error]
    spectrum = np.sqrt(shells.mean(0)) / math.prod(grid)
    return {
        "sample_rmse": rmse.mean(),
        "nrmse": (rmse / [np.sqrt((t**2).mean()) for t in truth]).mean(),
        "relative_l2": np.mean([np.linalg.norm(e) / np.linalg.norm(t) for e, t in zip(error, truth, strict=True)]),
        "crmse": np.sqrt(np.mean([e.mean() ** 2 for e in error])),
        "max_error": np.abs(error).max(),
        "brmse": np.sqrt(np.square(edges).mean(1)).mean(),
        "frmse": [band.mean() for band in (spectrum[:4], spectrum[4:12], spectrum[12:]) if len(band)],
    }


BANDS = ["frmse_low", "frmse_middle", "frmse_high"]
METRICS = [pde.SampleRMSE, pde.NRMSE, pde.RelativeL2Error, pde.CRMSE, pde.MaxError, pde.BRMSE, pde.FRMSE]


@pytest.mark.parametrize("grid", [(32,), (27, 30), (25, 25)])
def test_metrics_follow_pdebench_in_batches_of_any_size(grid):
    predicted, truth = np.random.default_rng(0).normal(size=(2, 10, *grid))
    steps = np.arange(10) % 2
    expected = [by_the_book(predicted[steps == step], truth[steps == step]) for step in (0, 1)]

    def case(rows):
        arrays = [xr.DataArray(values[rows]) for values in (predicted, truth, np.ones_like(truth))]
        return Comparison(*arrays, rows.astype(np.uint64), batch={"offset": torch.tensor(steps[rows])})

    for kind, cuts in itertools.product(METRICS, ([], [1, 2, 7])):
        metric = kind()
        found = metric.score(
            functools.reduce(metric.merge, (metric.sums(case(r)) for r in np.split(np.arange(10), cuts)))
        )
        found = [found[key] for key in BANDS if key in found] if metric.name == "frmse" else found
        np.testing.assert_allclose(found, np.mean([own[metric.name] for own in expected], axis=0), err_msg=metric.name)


def test_neither_a_targets_time_nor_an_axis_of_one_cell_is_taken_for_space():
    predicted, truth = np.random.default_rng(0).normal(size=(2, 4, 1, 32, 3))
    arrays = [xr.DataArray(own, dims=("sample", "z", "x", "time")) for own in (predicted, truth, np.ones_like(truth))]
    case = Comparison(*arrays, np.arange(4, dtype=np.uint64))
    steps = [by_the_book(predicted[:, 0, :, step], truth[:, 0, :, step]) for step in range(3)]
    expected = {name: np.mean([own[name] for own in steps], axis=0) for name in steps[0]}
    expected["relative_l2"] = by_the_book(predicted[:, 0], truth[:, 0])["relative_l2"]
    for metric in (kind() for kind in METRICS):
        found = metric.score(metric.sums(case))
        found = [found[key] for key in BANDS if key in found] if metric.name == "frmse" else found
        np.testing.assert_allclose(found, expected[metric.name], err_msg=metric.name)
    assert pde.SpaceTime().sums(case) is None  # without a batch, as for stored forecasts


@pytest.mark.parametrize("grid", [(9,), (8, 7), (6, 5, 8)])
def test_a_spectral_layer_multiplies_each_low_mode_by_its_matrix(grid):
    layer, fields = SpectralConvolution(2, [3] * len(grid)), torch.randn(2, *grid, 2)
    space, weight = tuple(range(1, len(grid) + 1)), torch.view_as_complex(layer.weight.detach()).numpy()
    spectrum = np.fft.rfftn(fields.numpy(), axes=space)
    mixed = np.zeros_like(spectrum)
    for mode in itertools.product(*[range(-2, 3)] * (len(grid) - 1), range(3)):
        mixed[:, *mode] = spectrum[:, *mode] @ weight[*(k + 2 for k in mode[:-1]), mode[-1]]
    np.testing.assert_allclose(layer(fields).detach(), np.fft.irfftn(mixed, grid, axes=space), atol=1e-5)


@pytest.mark.parametrize("periodic", [True, False])
def test_the_operator_gives_one_function_on_any_grid(periodic):
    torch.manual_seed(0)
    operator = FourierOperator(1, 1, (16, 16), (3, 3), 4, 2, periodic).requires_grad_(False)

    def output(cells):
        x = (torch.arange(cells) + 0.5) / cells
        return operator(torch.outer(torch.sin(2 * torch.pi * x), torch.cos(2 * torch.pi * x))[None, None])[0, 0]

    coarse, fine = output(16), output(48)[1::3, 1::3]
    assert (coarse - fine).abs().max() < 0.02 * (coarse - coarse.mean()).abs().max()


def frames(*grid, channels=2):
    sides = dict(zip("xyz", grid, strict=False))
    extras = {"grid": list(sides), "layouts": {"u": {"channel": channels, **sides}}}
    return Spec(["u"], ["channel", *sides], {"channel": channels, **sides}, extras)


def test_mirroring_draws_each_symmetry_of_the_square_by_sample_and_only_in_training():
    square = np.arange(4, dtype="f4").reshape(2, 2)
    data = xr.Dataset({"u": (("sample", "x", "y"), np.tile(square, (100, 1, 1)))})
    task = pde.Autoencode(mirror=True)
    spec = task.spec(Schema.like(data, Index("sample", 100)))

    def seen(rows, training=True):
        given, batch = [], {"u": torch.tensor(data.u.values[rows]), "index": torch.arange(100)[rows]}
        loss, _ = task.training_step(lambda x: given.append(x) or x, batch, Step(spec, training=training))
        assert loss == 0  # the target is mirrored too
        return [tuple(frame.flatten().tolist()) for frame in given[0]]

    assert set(seen(slice(None))) == {tuple(np.rot90(own, k).ravel()) for own in (square, square.T) for k in range(4)}
    assert seen(slice(40, 50)) == seen(slice(None))[40:50]
    assert set(seen(slice(None), training=False)) == {(0, 1, 2, 3)}


def test_the_default_autoencoder_has_the_reference_blocks():
    def conv(given, wanted, size):
        return given * wanted * size**2 + wanted

    down = sum(conv(a, b, size) + 2 * b for a, b, size in [(2, 64, 7), (64, 128, 3), (128, 256, 3)])
    up = sum(conv(a, b, 3) + 2 * b for a, b in [(256, 128), (128, 64)]) + conv(64, 2, 7)
    with torch.device("meta"):
        module = pde.Autoencoder().build(frames(128, 128))
    assert sum(p.numel() for p in module.parameters()) == down + 12 * (conv(256, 256, 3) + 2 * 256) + up


@pytest.mark.parametrize("grid", [(8,), (4, 6), (4, 2, 6)])
def test_the_shortcut_starts_as_a_cosine_transform_of_patches(grid):
    fields, whole = torch.randn(3, 2, *grid), 2 * 2 ** len(grid)
    recipe = pde.Autoencoder(width=2, depth=1, blocks=1, latent_channels=whole, shortcut=True)
    module = recipe.build(frames(*grid))
    latents = module.encode(fields)
    assert latents.shape[1:] == recipe.latent_shape(frames(*grid))
    torch.testing.assert_close(latents[:, :2], getattr(torch.nn.functional, f"avg_pool{len(grid)}d")(fields, 2))
    torch.testing.assert_close(module.decode(latents), fields)


@pytest.mark.parametrize("grid", [(12,), (8, 12), (4, 8, 4), (7, 9)])
@pytest.mark.parametrize("recipe", [pde.UNet(width=4, depth=2, periodic=True), pde.FNO(width=4, periodic=True)])
def test_periodic_surrogates_step_any_grid_and_commute_with_shifts(grid, recipe):
    spec = frames(*grid)
    module = recipe.build(Spec(["u"], ["history", *spec.axes], {"history": 3, **spec.sizes}, spec.extras))
    history = torch.randn(2, 3, 2, *grid)
    assert module(history).shape == (2, 2, *grid)
    if grid[-1] % 4 == 0:
        torch.testing.assert_close(module(history.roll(4, -1)), module(history).roll(4, -1), atol=1e-4, rtol=0)
