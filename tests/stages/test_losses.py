"""Losses and forcings, against figures from other programs."""

import math

import cftime
import numpy as np
import pytest
import torch
from helpers import weather

from pipeline import ConfigError, Index, Schema
from stages import losses
from stages.tensors import forcings

# The figures are from scoringrules 0.10.0, and for `stats`, `stats_area` and the squared errors from numpy.
MEMBERS = [
    [[0.1, 1.2, -0.7], [2.0, 0.4, 3.1]],
    [[0.6, 0.3, -1.5], [2.9, 0.9, 2.2]],
    [[-0.4, 1.9, -0.2], [1.1, -0.6, 2.6]],
    [[1.3, 0.8, -1.1], [2.4, 1.7, 3.8]],
]
OBSERVED = [[0.5, 2.5, -1.0], [0.7, 0.6, 3.3]]
MEANS = [
    (losses.SquaredError(), 0.7047916666666666),
    (losses.RelativeSquaredError(), 0.219789501039501),
    (losses.EnsembleSquaredError(), 1.1141666666666667),
    (losses.StatisticalLoss(), 1.0997281203048013),
    (losses.StatisticalAreaLoss(), 0.9430228382731829),
    (losses.GaussianCRPS(), 0.4747062259973392),
    (losses.KernelCRPS(), 0.39166666666666666),
    (losses.KernelCRPS(fair=False), 0.5083333333333333),
    (losses.Mix(of=[losses.EnsembleSquaredError(), losses.StatisticalLoss()]), (1.1141666666666667 + 1.0997281203) / 2),
    (losses.Mix(of=["mse", losses.KernelCRPS()], weights=[1, 3]), (0.7047916666666666 + 3 * 0.39166666666666666) / 4),
]
STATISTICAL = [losses.StatisticalLoss(), losses.StatisticalAreaLoss()]


def doubles(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def mean(loss, members, target, area=None):
    total, count = losses.total(loss, members, target, area)
    return total / count


@pytest.mark.parametrize(("loss", "expected"), MEANS)
def test_each_loss_has_its_reference_value_however_the_batch_is_cut_or_padded(loss, expected):
    members, target = doubles(MEMBERS), doubles(OBSERVED)
    assert mean(loss, members, target).item() == pytest.approx(expected, rel=1e-8)
    totals, counts = zip(*(losses.total(loss, members[:, [i]], target[[i]]) for i in range(2)), strict=True)
    assert (sum(totals) / sum(counts)).item() == pytest.approx(expected, rel=1e-8)
    padded = torch.cat([members, members * math.nan], 1).requires_grad_()
    found = mean(loss, padded, torch.cat([target, target * math.nan]))
    found.backward()
    assert found.item() == pytest.approx(expected, rel=1e-8)
    assert padded.grad[:, :2].isfinite().all() and not padded.grad[:, 2:].any()


@pytest.mark.parametrize("loss", [loss for loss, _ in MEANS])
@pytest.mark.parametrize("count", [1, 3])
def test_members_without_spread_have_finite_gradients(loss, count):
    members = torch.tensor([0.0, 1.0, -30.0]).repeat(count, 1).requires_grad_()
    mean(
        losses.Mix(of=[loss, "mse"]) if loss in STATISTICAL else loss, members, torch.tensor([0.0, 2.0, 5.0])
    ).backward()
    assert members.grad.isfinite().all()


@pytest.mark.parametrize("loss", [*STATISTICAL, losses.Mix(of=STATISTICAL)])
def test_a_loss_that_could_teach_one_member_nothing_is_refused(loss):
    with pytest.raises(ConfigError, match="no gradient for a model of one member"):
        loss.total(doubles(MEMBERS[0]), doubles(OBSERVED))


def test_gaussian_crps_and_its_gradients():
    mu, sigma = doubles([0.0, 0.0, 0.5, 1.0, 281.5], True), doubles([1.0, 1.0, 2.0, 0.5, 0.8], True)
    members = torch.stack([mu - sigma, mu, mu + sigma])
    found = losses.GaussianCRPS().of_members(members, doubles([0.0, 1.0, -2.0, 3.5, 280.0]))
    found.sum().backward()
    np.testing.assert_allclose(found.detach(), [0.2336949773, 0.6024413576, 1.5739683061, 2.2179052617, 1.0675172892])
    np.testing.assert_allclose(mu.grad, [0, -0.6826894921, 0.7887004527, -0.9999994267, 0.9392072765], atol=1e-9)
    np.testing.assert_allclose(sigma.grad, [0.2336949773, -0.0802481345, -0.1988914128, -0.5641866101, -0.4266170319])


def test_kernel_crps_at_each_point_and_its_gradient():
    members, target = doubles(MEMBERS, True), doubles(OBSERVED)
    plain = losses.KernelCRPS(fair=False).of_members(members, target)
    np.testing.assert_allclose(plain.detach(), [[0.2, 1.125, 0.15625], [1.0375, 0.2375, 0.29375]])
    mean(losses.KernelCRPS(), members, target).backward()
    in_36ths = [[[-1, -2, 1], [2, -1, -2]], [[1, 0, 0], [0, 1, 0]], [[0, -3, 0], [3, 0, -1]], [[0, -1, -1], [1, 0, 0]]]
    np.testing.assert_allclose(members.grad * 36, in_36ths, atol=1e-9)
    total, count = losses.KernelCRPS().total(members[0], target)
    assert (total / count).item() == pytest.approx(0.6166666666666666)


def test_kernel_crps_needs_no_memory_for_pairs():
    # Evenly spread members are the uniform distribution, whose CRPS at its middle is 1/12. Pairs would take 320 GB.
    members = torch.linspace(0, 1, 200_000, dtype=torch.float64)[:, None]
    assert mean(losses.KernelCRPS(), members, doubles([0.5])).item() == pytest.approx(1 / 12, abs=1e-5)


def test_weighted_mse_is_the_square_of_the_pooled_rmse():
    # The RMSE is from scores 2.7.0, for these errors on (time, lat, lon).
    errors = [
        [[0.1, 0.8, 2.2], [0.0, 0.1, 1.3], [-0.6, 0.0, 1.2], [0.9, 0.4, 1.0]],
        [[-2.5, 1.3, -0.7], [-1.4, 0.6, 1.0], [-0.1, -0.8, 0.3], [0.2, 1.7, 1.0]],
    ]
    area, errors = doubles([75.0, 30.0, 0.0, -45.0]).deg2rad().cos()[:, None], doubles(errors)
    for loss in (losses.WeightedSquaredError(), losses.Mix(of=["mse"], weighted=True)):
        assert mean(loss, errors[None], errors * 0, area).sqrt().item() == pytest.approx(0.92892392971916)
    unweighted = mean(losses.EnsembleSquaredError(), errors[None], errors * 0, area)
    assert unweighted.sqrt().item() == pytest.approx(1.0680979980008023)
    with pytest.raises(ConfigError, match="no latitudes"):
        losses.WeightedSquaredError().total(errors, errors)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"of": ["mse", "mae"], "weights": [1]}, "1 weights for 2 losses"),
        ({"of": ["mse", losses.RelativeSquaredError()]}, "cannot be mixed"),
    ],
)
def test_a_mix_refuses_what_has_no_mean(fields, message):
    with pytest.raises(ConfigError, match=message):
        losses.Mix(**fields)


def forcing(name, date, lat=0.0, lon=0.0, calendar="standard"):
    seconds = cftime.date2num(cftime.datetime(*date, calendar=calendar), "seconds since 1970-01-01")
    return forcings.compute([name], calendar, torch.tensor(int(seconds)), torch.tensor(lat), torch.tensor(lon))


@pytest.mark.parametrize(
    ("date", "lat", "lon", "zenith"),
    [
        ((2003, 10, 17, 19, 30, 30), 39.742476, -105.1786, 50.1116),  # the worked example of NREL's solar positions
        ((2020, 6, 20, 21, 44), 90.0, 0.0, 90 - 23.44),  # at the solstice, the pole's sun is as high as the tilt
        ((1960, 12, 21, 20, 26), -90.0, 77.0, 90 - 23.44),
        ((2021, 11, 3, 8, 43, 33), 0.0, 0.0, math.degrees(math.acos(math.cos(math.radians(15.1)) * 0.5**0.5))),
        ((2020, 12, 21, 12), 80.0, 0.0, 90.0),  # polar night
    ],
)
def test_the_sun_stands_where_the_almanac_has_it(date, lat, lon, zenith):
    assert math.degrees(math.acos(forcing("sun", date, lat, lon))) == pytest.approx(zenith, abs=0.4)


def test_the_time_of_day_is_local_and_the_season_follows_the_calendar():
    np.testing.assert_allclose(forcing("time_of_day", (2020, 5, 5, 6), lon=90.0), [0, -1], atol=1e-6)
    np.testing.assert_allclose(forcing("time_of_day", (1950, 5, 5, 12), lon=270.0), [1, 0], atol=1e-6)
    np.testing.assert_allclose(forcing("season", (2099, 4, 1), calendar="360_day"), [1, 0], atol=1e-6)
    np.testing.assert_allclose(forcing("season", (1850, 7, 2, 12), calendar="noleap"), [0, -1], atol=1e-6)
    np.testing.assert_allclose(forcing("season", (2021, 1, 1)), [0, 1], atol=0.02)


def test_forcings_lie_on_the_grid_in_its_own_order():
    data = weather(4)
    schema = Schema.like(data, Index("time", 4, {"time": data.time.variable}))
    seconds = torch.from_numpy(data.time.values.astype("datetime64[s]").astype(np.int64)).view(2, 2)
    found = forcings.on_grid(forcings.describe(["season", "sun"], schema, ["lon", "lat"]), seconds)
    assert found.shape == (2, 2, forcings.count(["season", "sun"]), 6, 5)
    assert found[1, 0, 2, 1, 4].item() == pytest.approx(forcing("sun", (2020, 1, 1, 12), 10.0, 60.0).item())
    with pytest.raises(ConfigError, match="need a latitude"):
        forcings.describe(["sun"], Schema(schema.index, schema.template.drop_vars("lat")), ["lat", "lon"])
