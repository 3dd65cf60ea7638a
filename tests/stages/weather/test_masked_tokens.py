"""Tokens, masks, tiles and the multi-field network, on batches made by hand."""

import datetime

import numpy as np
import pytest
import torch
import xarray as xr

from pipeline import ConfigError, Index, Schema, Step, Tiling
from stages.weather import BertMask, ForecastMask, InterpolationMask, MaskedTokens, MultiFieldTransformer
from stages.weather.embedding import first_guess
from stages.weather.fields import layouts


def atmosphere(steps=8, lat=8, lon=12, start="2020-02-28T18", span=360):
    """Noise: `t` on three levels with longitude before latitude, `rain` on none, and static `land`."""
    draw = np.random.default_rng(0).standard_normal
    coords = {
        "time": np.datetime64(start, "ns") + np.timedelta64(6, "h") * np.arange(steps),
        "level": [500, 700, 850],
        "lat": np.linspace(70, -70, lat),
        "lon": np.arange(lon) * span / lon,
    }
    variables = {
        "t": (("time", "lon", "level", "lat"), draw((steps, lon, 3, lat), "f")),
        "rain": (("time", "lat", "lon"), draw((steps, lat, lon), "f")),
        "land": (("lat", "lon"), draw((lat, lon), "f")),
    }
    return xr.Dataset(variables, coords)


def masking(**fields):
    return MaskedTokens(**{"window": 4, "token": {"lat": 4, "lon": 6}, **fields})


def spec_of(task, data):
    return task.spec(Schema.like(data, Index("time", data.sizes["time"], {"time": data.time.variable})))


def batch_of(task, data, starts=(0, 1)):
    data = data.drop_vars("time").assign(when=("time", data.time.values.astype("M8[s]").astype(np.int64)))
    windows = [data.isel(time=slice(start, start + task.window)) for start in starts]
    batch = {name: torch.tensor(np.stack([part[name].values for part in windows])) for name in data.variables}
    return {**batch, "time": batch["when"], "index": torch.tensor(starts)}


class Spy:
    """Keeps what it is given. Its two members are each wanted token's longitude and latitude."""

    def __call__(self, fields):
        self.given = fields
        places = {name: own.info[own.wanted][:, [5, 4]].T for name, own in fields.items()}
        return {n: own[..., None, None, None].expand(-1, -1, *fields[n].values.shape[-3:]) for n, own in places.items()}


def shown(task, data, starts=(0, 1), **step):
    spy = Spy()
    task.training_step(spy, batch_of(task, data, starts), Step(spec_of(task, data), **step))
    return spy.given


def test_tokens_run_through_time_then_latitude_then_longitude():
    # The values are those of einops 0.8.2 for arange(192).reshape(2, 4, 4, 6).
    data = atmosphere(4, 4, 6).isel(level=[0, 1])
    data["t"] = ("time", "level", "lat", "lon"), np.arange(192.0).reshape(2, 4, 4, 6).swapaxes(0, 1)
    task = masking(token={"time": 2, "lat": 2, "lon": 3}, fields={"t": {"role": "prescribed"}, "rain": None})
    values = shown(task, data, [0])["t"].values
    assert values.shape == (1, 2, 2, 2, 2, 2, 2, 3)
    assert values[0, 1, 0, 1, 1].tolist() == [[[111, 112, 113], [117, 118, 119]], [[135, 136, 137], [141, 142, 143]]]


def test_fields_have_their_own_tokens_and_levels_and_the_grid_is_padded_for_all():
    data = atmosphere(lat=7)
    fields = {"t": {"levels": [850, 500], "token": {"time": 2, "lon": 4}}, "rain": None, "land": None}
    given = shown(masking(fields=fields, mask=[ForecastMask(slices=1)], forcings=["sun", "season"]), data)
    assert {name: tuple(own.values.shape[1:]) for name, own in given.items()} == {
        "t": (2, 2, 2, 3, 2, 4, 4),
        "rain": (1, 4, 2, 2, 1, 4, 6),
        "land": (1, 1, 2, 2, 1, 4, 6),
    }
    assert given["t"].values[1, 0, 0, 1, 2, 1, 2, 3] == data.t.sel(level=850).isel(time=2, lat=6, lon=11).item()
    assert not given["land"].known[:, :, :, 1, :, :, 3].any() and given["land"].known.sum() == 2 * 7 * 12
    assert given["t"].forcings.shape == (2, 2, 2, 3, 3, 2, 4, 4)
    # A slice is two steps here, so that no field shows a time that another hides.
    assert given["rain"].known.any(-1).any(-1)[0, 0, :, 0, 0, 0].tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("last", "expected"),
    [("2020-02-29T06", [2020, 59, 6]), ("2021-03-01T06", [2021, 59, 6]), ("2020-12-31T23", [2020, 365, 23])],
)
def test_info_has_a_tokens_last_time_and_its_middle_point(last, expected):
    data = atmosphere(start=datetime.datetime.fromisoformat(last) - datetime.timedelta(hours=6))
    info = shown(masking(token={"time": 2, "lat": 4, "lon": 3}), data)["t"].info
    assert info[0, 2, 0, 1, 3].tolist() == [*expected, 850, -50, 300, 850, 20]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (ForecastMask(slices=1), range(12, 16)),
        (InterpolationMask(), range(8, 12)),
        (InterpolationMask(slices=[1, 2]), range(4, 12)),
    ],
)
def test_masks_in_time_hide_the_tokens_that_atmorep_does(mask, expected):
    fields = {"t": {"role": "input"}, "rain": None, "land": None}
    given = shown(masking(mask=[mask], fields=fields), atmosphere())
    assert given["rain"].wanted[1].flatten().nonzero().flatten().tolist() == list(expected)
    for name in ("t", "rain"):
        hidden = (given[name].values[0, -1].flatten(3) == 0).all(-1).flatten()
        assert hidden.nonzero().flatten().tolist() == list(expected)
    assert not given["t"].wanted.any() and not given["land"].wanted.any() and given["land"].known.all()


def test_bert_draws_at_its_rates():
    layout = layouts(spec_of(masking(token={}), atmosphere()))["t"]
    draws = [BertMask().draw("t", layout, 4, (seed, 1)) for seed in range(300)]
    selected, zeroed, noised, coarse = (
        np.stack([getattr(draw, name) for draw in draws]) for name in ("selected", "zeroed", "noised", "coarsening")
    )
    shares = selected.mean((2, 3, 4))
    assert 0 < shares.min() < 0.02 and 0.48 < shares.max() <= 0.5 and shares.mean() == pytest.approx(0.25, abs=0.015)
    assert abs(np.corrcoef(shares[:, 0], shares[:, 1])[0, 1]) < 0.2
    found = [part[selected].mean() for part in (zeroed, noised, coarse > 1, zeroed & noised)]
    assert found == pytest.approx([0.9, 0.2, 0.05, 0.18], abs=0.006)
    assert not (zeroed | noised | (coarse > 1))[~selected].any() and coarse.max() <= 2


def spoiled(**chances):
    """The selected tokens of `t`, clean and as they are shown."""
    data, none = atmosphere(40) * 3, {"rate": 1, "zero": 0, "noise": 0, "coarsen": 0}
    clean, own = (shown(masking(mask=[BertMask(**{**none, **c})]), data, range(30))["t"] for c in ({}, chances))
    assert torch.equal(clean.values[~own.wanted], own.values[~own.wanted])
    return clean.values[own.wanted], own.values[own.wanted]


def test_bert_spoils_tokens_in_three_ways():
    assert not spoiled(zero=1)[1].any()
    assert spoiled(zero=1, noise=1)[1].std() == pytest.approx(0.1 * 3, rel=0.08)
    clean, faded = spoiled(noise=1)
    kept = (clean * faded).sum((1, 2, 3)) / clean.square().sum((1, 2, 3))
    assert (kept.mean(), kept.std()) == pytest.approx((0.5, 12**-0.5), abs=0.04)
    clean, coarse = spoiled(coarsen=1)
    assert set(torch.linalg.matrix_rank(coarse, rtol=1e-5).flatten().tolist()) == {2, 3}  # of 4 rows
    assert np.corrcoef(clean.flatten(), coarse.flatten())[0, 1] > 0.4


def test_bert_by_field_and_synchronized():
    given = shown(masking(mask=[BertMask(rate={"rain": 0})]), atmosphere())
    assert given["rain"].known.all() and not given["rain"].wanted.any() and given["t"].wanted.any()
    for together in (True, False):
        given = shown(masking(mask=[BertMask(synchronized=together)]), atmosphere())
        assert torch.equal(given["t"].wanted[:, 0], given["rain"].wanted[:, 0]) == together


def test_each_sample_draws_one_of_several_masks_anew_each_epoch():
    task, data = masking(mask=[ForecastMask(slices=1), InterpolationMask()]), atmosphere(24)
    first, second = (shown(task, data, range(20), training=True, epoch=n)["rain"].wanted[:, 0, :, 0, 0] for n in (0, 1))
    assert set(map(tuple, first.int().tolist())) == {(0, 0, 0, 1), (0, 0, 1, 0)}
    assert not torch.equal(first, second)


def network(spec, **fields):
    torch.manual_seed(0)
    recipe = MultiFieldTransformer(**{"width": 24, "heads": 2, "encoder": 1, "decoder": 1, "members": 3, **fields})
    recipe.check(spec)
    return recipe.build(spec)


def test_loss_and_gradient_do_not_depend_on_how_a_batch_is_cut():
    task, data = (
        masking(forcings=["sun"], mask=[BertMask(noise=0.5, coarsen=0.5), InterpolationMask()]),
        atmosphere(lat=7),
    )
    data.rain[:, :2, :3] = np.nan
    step = Step(spec_of(task, data), training=True)
    model, found = network(step.spec, tail=1, fields={"land": {"width": 18}}), []
    for parts in ([[0, 1, 2, 3]], [[0], [1, 2, 3]]):
        totals, counts, _ = zip(*(task.training_step(model, batch_of(task, data, p), step) for p in parts), strict=True)
        loss = sum(totals) / sum(counts)
        found.append((loss, *torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-3)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in found[0])


def test_a_target_that_is_never_selected_trains_nothing_of_its_own():
    task, data = masking(mask=BertMask(rate={"rain": 0})), atmosphere()
    model = network(spec := spec_of(task, data))
    task.training_step(model, batch_of(task, data), Step(spec))[0].backward()
    assert all(own.grad is None or own.grad.isfinite().all() for own in model.parameters())
    assert [decoder.stencil.grad is not None for decoder in model.decoders] == [True, False]


def test_the_loss_is_the_weighted_mean_of_the_fields_whatever_their_levels():
    data = atmosphere()
    task = masking(mask=[InterpolationMask()], fields={"t": None, "rain": {"weight": 3}}, loss="weighted_mse")

    def zeros(fields):
        return {name: 0 * own.values[own.wanted][None] for name, own in fields.items()}

    total, count, figures = task.training_step(zeros, batch_of(task, data), Step(spec_of(task, data)))
    squares = (data.isel(time=[2, 3]) ** 2).weighted(np.cos(np.deg2rad(data.lat))).mean()
    assert (total / count).item() == pytest.approx((squares.t + 3 * squares.rain).item() / 4, rel=1e-5)
    assert torch.div(*figures["t/loss"]).item() == pytest.approx(squares.t.item(), rel=1e-5)


def predicted(task, data, model):
    with torch.no_grad():
        return list(task.predictions(model, batch_of(task, data, [0]), Step(spec_of(task, data))))


def test_a_prediction_depends_on_what_it_attends_to_and_never_on_what_is_hidden():
    data, task = atmosphere(), masking(mask=[InterpolationMask()], fields={"t": None, "rain": None, "land": None})
    model = network(spec_of(task, data), fields={"t": {"attends": ["land"]}, "rain": {"attends": ["t"]}})

    def moved(name, **where):
        other = data.copy(deep=True)
        other[name][where] += 1
        before, after = (predicted(task, own, model)[0].predicted for own in (data, other))
        return {name for name in before if not torch.equal(before[name], after[name])}

    assert moved("t", time=2) == moved("rain", time=2) == set()
    assert moved("rain", time=1) == {"rain"}
    assert moved("t", time=3) == moved("land") == {"t", "rain"}


def test_the_first_guess_is_numpys_interpolation():
    generator = np.random.default_rng(1)
    values, known = generator.normal(size=(7, 40)), generator.random((7, 40)) < 0.3
    found = first_guess(*(torch.tensor(own)[None, None, :, None] for own in (values, known)))[0, 0, :, 0]
    for guess, series, has in zip(found.T, values.T, known.T, strict=True):
        np.testing.assert_allclose(guess, np.interp(range(7), np.flatnonzero(has), series[has]) if has.any() else 0)


def test_baselines_are_exact_for_polynomials_of_their_degree():
    data, steps = atmosphere(), xr.DataArray(np.arange(8.0), dims="time")
    data["t"], data["rain"] = data.t * 0 + steps**3, data.rain * 0 + 2 * steps
    found = predicted(masking(window=6, mask=[InterpolationMask(slices=[2, 3])]), data, Spy())
    assert [(own.frame, own.initial) for own in found] == [(2, 1), (3, 1)]
    for own, chord in zip(found, (22, 43), strict=True):
        torch.testing.assert_close(own.baselines["cubic"], dict(own.truth))
        torch.testing.assert_close(own.baselines["linear"], {**own.truth, "t": own.truth["t"] * 0 + chord})


@pytest.mark.parametrize("wraps", [False, True])
def test_tiles_cover_each_point_once(wraps):
    for length, size, overlap in [(721, 54, 0), (1440, 108, 36), (12, 8, 7), (13, 6, 2), (9, 9, 3), (7, 6, 0)]:
        found = Tiling(size, overlap, wraps=wraps).stretches(length)
        assert sorted(np.concatenate([own.points[own.kept] for own in found])) == list(range(length))
        assert all(len(own.points) == size and own.kept.size for own in found)
        if wraps and size < length:
            assert all(overlap // 2 <= own.kept.min() and own.kept.max() < size - overlap // 2 for own in found)
        else:
            assert found[-1].points.tolist() == list(range(length - size, length))


@pytest.mark.parametrize(
    ("span", "middles"), [(360, [0, 2, 2, 2, 6, 6, 6, 6, 0, 0]), (100, [2] * 4 + [6] * 3 + [8] * 3)]
)
def test_tiles_put_each_token_back_where_it_was_cut(span, middles):
    data = atmosphere(lat=7, lon=10, span=span)
    fields = {"t": {"levels": [700]}}
    task = masking(token={"lat": 2, "lon": 4}, crop={"lat": 4, "lon": 4}, mask=[InterpolationMask()], fields=fields)
    (found,) = predicted(task, data, Spy())
    lon, lat = found.predicted["t"][0, :, :, 1]
    assert lon[:, 0].tolist() == data.lon[middles].values.tolist()
    assert lat[0].tolist() == pytest.approx(data.lat[[1, 1, 3, 3, 4, 6, 6]].values)
    np.testing.assert_array_equal(found.truth["t"][0], data.t[2].where(data.level == 700))


def test_bert_is_scored_only_where_it_masked():
    data, spy = atmosphere(), Spy()
    found = predicted(
        masking(mask=BertMask(rate=1, zero=0.5, noise=0.3, coarsen=0.2), token={"lat": 2, "lon": 2}), data, spy
    )
    assert [(own.frame, own.initial) for own in found] == [(frame, None) for frame in range(4)]
    truth = torch.stack([own.truth["rain"][0] for own in found])
    clean = torch.tensor(data.rain.values[:4]).view(4, 4, 2, 6, 2).transpose(2, 3)
    changed = (spy.given["rain"].values[0, 0, :, :, :, 0] != clean).flatten(3).any(3)
    assert (spy.given["rain"].wanted[0, 0] & ~changed).any()  # selected, yet shown: copying it is no prediction
    assert torch.equal(truth[:, ::2, ::2].isfinite(), changed)
    assert torch.equal(torch.stack([own.predicted["rain"][0, 0] for own in found]).isnan(), truth.isnan())


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        ({"token": {"time": 3}}, {}, "3 long in time, which does not divide 4"),
        ({"crop": {"lon": 6}, "fields": {"t": {"token": {"lon": 4}}}}, {}, "tokens of 't' are 4 long in lon"),
        ({"crop": {"lat": 12}}, {}, "does not fit the 8 points"),
        ({"crop": {"lat": 4}, "overlap": 1}, {}, "leaves nothing"),
        ({"overlap": 1}, {}, "no tiles"),
        ({"mask": [ForecastMask(slices=4)]}, {}, "has only 4"),
        ({"mask": [InterpolationMask(slices=[3])]}, {}, "on either side"),
        ({"mask": [BertMask(rate=0)]}, {}, "nothing is masked"),
        ({"mask": [BertMask(rate={"land": 0.1})]}, {}, "'land' is no field that is masked"),
        ({"mask": [BertMask(synchronized=True)], "fields": {"t": {"token": {"lat": 2}}, "rain": None}}, {}, "sizes"),
        ({"fields": {"rian": None}}, {}, "did you mean 'rain'"),
        ({"fields": {"t": {"levels": [50]}}}, {}, "has no level 50"),
        ({"fields": {"land": {"role": "target"}}}, {}, "does not vary along time"),
        ({}, {"fields": {"t": {"attends": ["sea"]}}}, "no field 'sea'"),
        ({}, {"fields": {"t": {"attends": []}, "rain": {"attends": []}}}, "depend on 'land'"),
        ({}, {"heads": 5}, "do not divide"),
    ],
)
def test_mistakes_are_named(task, model, message):
    with pytest.raises(ConfigError, match=message):
        network(spec_of(masking(**task), atmosphere()), **model)


def test_unfit_data_and_models_are_refused():
    data, task = atmosphere(), masking()
    with pytest.raises(ConfigError, match="along: number"):
        spec_of(task, data.assign(t=data.t.expand_dims(number=2, axis=1)))
    with pytest.raises(ConfigError, match="no axis `time` of dates"):
        spec_of(task, data.assign_coords(time=np.arange(8)))
    with pytest.raises(ConfigError, match="no axis of latitude"):
        spec_of(task, data.rename(lat="y"))
    with pytest.raises(ConfigError, match="as the token of 't'"):
        task.check_data(spec_of(task, data), spec_of(masking(token={"lat": 2, "lon": 6}), data))
    with pytest.raises(ConfigError, match=r"returned \(1, 3, 4, 2, 2, 1, 4, 6\) for 't'"):
        predicted(task, data, lambda given: {"t": given["t"].values})
