"""The stages that cut, combine, split, scale and tokenize."""

import contextlib

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import trajectories, weather, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import ConfigError, DataError, run
from stages import (
    Concat,
    Derive,
    Fetch,
    Fill,
    Merge,
    Normalize,
    Regrid,
    Rename,
    Resample,
    Select,
    Split,
    Tokenize,
    from_tokens,
    to_tokens,
)
from stages.arguments import expressions


def labels(cache, data, **fields):
    return run(Split(input=data, **fields), cache=cache).open().split.values.tolist()


def test_fractions_cut_at_the_rounded_cumulative_share(cache):
    found = labels(cache, weather(11), fractions={"train": 0.7, "val": 0.1, "test": 0.2})
    assert found == ["train"] * 8 + ["val"] + ["test"] * 2  # 7.7 and 8.8
    assert labels(cache, weather(4), fractions={"test": 0.25, "train": 0.75}) == ["test", "train", "train", "train"]


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_an_end_includes_its_whole_period(cache, calendar):
    data = weather(132).convert_calendar(calendar)
    ranges = {"train": {"start": 2020, "end": "2020-01"}, "test": {"start": "2020-02-01T12", "end": "2020-02-01"}}
    assert labels(cache, data, ranges=ranges) == ["train"] * 124 + [""] * 2 + ["test"] * 2 + [""] * 4


def test_ranges_of_row_numbers_keep_trajectories_whole(cache):
    ranges = {"train": [{"end": 1}, {"start": 4}], "test": {"start": 2, "end": 3}}
    assert labels(cache, trajectories(5), ranges=ranges) == ["train", "train", "test", "test", "train"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ranges": {"train": {"end": 2020}, "test": {"start": "2020-01-05"}}}, "both hold 2020-01-05T00"),
        ({"ranges": {"train": {"start": 2021}}}, "holds no rows"),
        ({"ranges": {"train": {"end": "01/02/2020"}}}, "not a date"),
        ({"fractions": {"train": 0.999, "test": 0.001}}, "'test' gets none of the 40 rows"),
    ],
)
def test_bad_splits(cache, fields, message):
    with pytest.raises(ConfigError, match=message):
        labels(cache, weather(), **fields)


def test_normalizing_before_splitting_is_refused_as_a_leak(cache):
    with pytest.raises(ConfigError, match="normalized before it is split"):
        labels(cache, Normalize(input=weather()), fractions={"train": 0.5, "test": 0.5})
    assert labels(cache, Normalize(input=weather(2), split=None), fractions={"a": 0.5, "b": 0.5}) == ["a", "b"]


def test_statistics_are_of_the_training_rows_by_level_without_nan(cache):
    air = weather().air
    data = xr.concat([air, 3 * air + air.time.dt.day], xr.DataArray([850, 500], dims="level", name="level")).to_dataset(
        name="air"
    )
    data = data.transpose("time", ...).where(air < 287)
    result = run(Normalize(input=Split(input=data, fractions={"train": 0.5, "test": 0.5})), cache=cache)
    training = data.air[:20].astype("float64")
    mean, std = training.mean(["time", "lat", "lon"]), training.std(["time", "lat", "lon"])
    np.testing.assert_allclose(result.open().air, (data.air - mean) / std, atol=1e-6)
    assert result.metrics["air/level=500/std"] == pytest.approx(float(std[1]), rel=1e-12)
    np.testing.assert_allclose(result.invert(result.open()).air, data.air, rtol=2e-7)


def test_large_offset_constant_field_and_labels(cache):
    data = xr.Dataset(
        {
            "sp": (("time", "x"), (101325 + np.arange(64).reshape(16, 4) / 128).astype("float32")),
            "flat": (("time", "x"), np.full((16, 4), 0.1)),
            "mask": ("x", np.ones(4, "float32")),
            "label": ("time", np.arange(16)),
        }
    )
    result = run(Normalize(input=data), cache=cache)
    scaled, exact = result.open().load(), data.sp.values.astype("float64")
    np.testing.assert_allclose(scaled.sp, (exact - exact.mean()) / exact.std(), atol=1e-6)
    assert not scaled.flat.any() and not scaled["mask"].any()
    xr.testing.assert_identical(scaled.label, data.label)
    xr.testing.assert_allclose(result.invert(scaled), data, rtol=1e-7)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_token_order_matches_the_reference(convert):
    # From einops 0.8.2; AtmoRep agrees.
    flat = to_tokens(convert(np.arange(24).reshape(4, 6)), (2, 3)).reshape(4, 6).tolist()
    assert flat == [[0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11], [12, 13, 14, 18, 19, 20], [15, 16, 17, 21, 22, 23]]
    array = convert(np.arange(192).reshape(2, 4, 4, 6))
    tokens = to_tokens(array, (2, 2, 3))
    assert tokens[1, 0, 1, 1].tolist() == [[[111, 112, 113], [117, 118, 119]], [[135, 136, 137], [141, 142, 143]]]
    assert from_tokens(tokens, 3).tolist() == array.tolist()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(lat=st.integers(1, 7), lon=st.integers(1, 7), dtype=st.sampled_from(["float32", "uint8", "int32", "bool"]))
def test_tokenize_inverts_exactly(lat, lon, dtype):
    data = weather(3).assign_coords(row=("lat", np.arange(5)))
    data["other"] = (data.air % 2 // 1).astype(dtype).expand_dims(channel=2).transpose("time", "lon", "lat", "channel")
    data["zonal"] = data.air.mean("lon")
    stage = Tokenize(input=data, size={"lat": lat, "lon": lon}, edge="pad")
    back = stage.invert(stage.apply(data))
    xr.testing.assert_identical(back, data)
    assert back.other.dtype == dtype


def test_tokenize_edges(cache):
    data = weather(4)
    padded = run(Tokenize(input=data, size={"lat": 2, "lon": 3}, edge="pad"), cache=cache).open()
    assert dict(padded.air.sizes) == {"time": 4, "lat_token": 3, "lon_token": 2, "lat_patch": 2, "lon_patch": 3}
    np.testing.assert_array_equal(padded.air[:, 1, 1], data.air[:, 2:4, 3:])
    assert padded.air[:, 2, :, 1].isnull().all()
    trimmed = run(Tokenize(input=data, size={"lat": 2, "lon": 3}, edge="trim"), cache=cache)
    xr.testing.assert_equal(trimmed.invert(trimmed.open()), data.isel(lat=slice(4)))
    with pytest.raises(ConfigError, match=r"4 do not divide the 6 steps of 'lon'(.|\n)*1, 2, 3, 6"):
        run(Tokenize(input=data, size={"lon": 4}), cache=cache)
    with pytest.raises(ConfigError, match="windows run along it"):
        run(Tokenize(input=trajectories(), size={"time": 2}), cache=cache)


def test_shuffled_and_stratified_splits(tmp_path, cache):
    kinds = np.repeat([0, 1, 2], [60, 30, 10])
    np.savez(tmp_path / "a.npz", x=np.arange(100.0), y=kinds)
    source, fields = Fetch(url=tmp_path / "a.npz"), {"fractions": {"train": 0.8, "test": 0.2}, "shuffle": True}
    one, two = (np.array(labels(cache, source, **fields, stratify="y", seed=seed)) for seed in (1, 2))
    assert np.bincount(kinds[one == "test"]).tolist() == np.bincount(kinds[two == "test"]).tolist() == [12, 6, 2]
    assert (one != two).any() and labels(tmp_path / "other", source, **fields, stratify="y", seed=1) == one.tolist()
    assert "test" in labels(cache, source, **fields)[:50]
    with pytest.raises(ConfigError, match="no label 'x'"):
        labels(cache, source, **fields, stratify="x")


def test_the_files_own_splits_are_kept(tmp_path, cache):
    np.savez(tmp_path / "a.npz", x=np.arange(4.0))
    np.savez(tmp_path / "b.npz", x=np.arange(2.0))
    source = Fetch(url={"train": tmp_path / "a.npz", "test": tmp_path / "b.npz"})
    assert labels(cache, source) == ["train"] * 4 + ["test"] * 2
    found = labels(cache, source, within="train", fractions={"train": 0.75, "val": 0.25})
    assert found == ["train"] * 3 + ["val", "test", "test"]
    with pytest.raises(ConfigError, match="normalized before it is split"):
        labels(cache, Normalize(input=source), within="train", fractions={"train": 0.75, "val": 0.25})


def daily(days=800):
    values = np.random.default_rng(0).gamma(2, 3, (days, 3, 4)).astype("float32")
    time = np.datetime64("2019-01-01", "ns") + np.timedelta64(1, "D") * np.arange(days)
    return xr.Dataset({"rain": (("time", "lat", "lon"), values), "flat": ("time", np.full(days, 3.0))}, {"time": time})


def zscore(x, dims=None):
    return (x - x.mean(dims)) / x.std(dims)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"method": "minmax"}, lambda x: (x - x.min()) / (x.max() - x.min())),
        ({"method": "log", "epsilon": 0.01}, lambda x: zscore(np.log(x + 0.01))),
        ({"method": {"rain": "signed_log"}}, lambda x: zscore(np.sign(x) * np.log(1 + abs(x)))),
        ({"per": ["point"]}, lambda x: zscore(x, "time")),
        ({"per": ["lat"]}, lambda x: zscore(x, ["time", "lon"])),
        ({"per": ["month"]}, lambda x: x.groupby("time.month").map(zscore)),
        ({"per": ["month", "point"]}, lambda x: x.groupby("time.month").map(zscore, args=["time"])),
        ({"statistics": {"rain": {"mean": 6, "std": 4}}}, lambda x: (x - 6) / 4),
    ],
)
def test_every_scaling_is_right_and_inverts(tmp_path, cache, fields, expected):
    (data := daily()).to_netcdf(tmp_path / "a.nc")
    result = run(Normalize(input=Fetch(url=tmp_path / "a.nc", partition_rows=256), **fields), cache=cache)
    scaled = result.open().load()
    np.testing.assert_allclose(scaled.rain, expected(data.rain.astype("float64")), atol=2e-6)
    assert not scaled.flat.any()
    xr.testing.assert_allclose(result.invert(scaled), data, rtol=5e-7, atol=1e-6)


def test_scalings_that_cannot_work(cache):
    with pytest.raises(DataError, match=r"no logarithm(.|\n)*epsilon"):
        run(Normalize(input=daily(9) - 5, method="log"), cache=cache)
    with pytest.raises(DataError, match="no step of month 3"):
        run(Normalize(input=Split(input=daily(90), fractions={"train": 0.5, "test": 0.5}), per=["month"]), cache=cache)


def output(cache, stage):
    return run(stage, cache=cache).open().load()


@pytest.mark.parametrize(
    ("box", "expected"),
    [([-70, 70], [-60, 0, 60]), ([70, -70], [-60, 0, 60]), ([290, 10], [-60, 0]), ([170, -110], [180, 240])],
)
def test_select(cache, box, expected):
    data = weather()
    where = {"time": {"start": "2020-01-04", "end": "2020-01-02", "every": 3}, "lat": [20, 60], "lon": box}
    found = output(cache, Select(input=data, where=where))
    assert found.lon.values.tolist() == expected
    np.testing.assert_array_equal(found.air, data.air.sel(lon=np.mod(expected, 360))[4:16:3, 1:4])
    with pytest.raises(ConfigError, match="'lat' has no step from 71 to 80"):
        output(cache, Select(input=data, where={"lat": [71, 80]}))


def test_select_by_a_duration_and_by_a_flag(cache):
    data = xr.Dataset({"v": (("sample", "lead"), np.arange(8.0).reshape(2, 4))})
    data = data.assign_coords(lead=np.timedelta64(12, "h") * np.arange(1, 5), is_good=("sample", [False, True]))
    where = {"lead": {"start": "24h", "end": "1.5 days"}, "is_good": "true"}
    assert output(cache, Select(input=data, where=where)).v.values.tolist() == [[5, 6]]
    with pytest.raises(ConfigError, match=r"'lead' has no step at 6h\n.* it has 12h, 24h, 36h, 48h"):
        output(cache, Select(input=data, where={"lead": "6h"}))
    with pytest.raises(ConfigError, match="'12' is not a duration"):
        output(cache, Select(input=data, where={"lead": 12}))


def test_rename_inverts(cache):
    names = {"air": "t", "time": "date", "lat": "lon", "lon": "lat"}
    result = run(Rename(input=weather(), names=names), cache=cache)
    assert result.open().t.dims == ("date", "lon", "lat")
    xr.testing.assert_equal(result.invert(result.open()), weather())


def test_merge(cache):
    air, wind = weather(8), weather(8, 2).rename(air="wind")
    land = air.isel(time=0, drop=True).rename(air="land")
    stages = [air, wind.isel(lat=slice(None, None, -1)), land]
    xr.testing.assert_equal(output(cache, Merge(of=stages, join="inner")), xr.merge([air, wind, land], join="inner"))
    with pytest.raises(DataError, match="only some of the stages have time 2020-01-01T00"):
        output(cache, Merge(of=stages))
    with pytest.raises(DataError, match="'lat' has 5 steps"):
        output(cache, Merge(of=[air, weather(8, lat=4).rename(air="wind")]))


def test_concat(tmp_path, cache):
    early = Fetch(url=write_files(tmp_path, 1), partition_rows=3)
    late = weather(5, 8).isel(lat=slice(None, None, -1))
    xr.testing.assert_equal(output(cache, Concat(of=[early, late])), weather(13))
    assert output(cache, Concat(of={"a": early, "b": late})).split.values.tolist() == ["a"] * 8 + ["b"] * 5
    for other in (weather(5, 7), weather(5, 9)):
        with pytest.raises(DataError, match="the stage before it ends at 2020-01-02T18"):
            output(cache, Concat(of=[early, other]))


def test_concat_keeps_the_text_of_labels_that_its_stages_number_differently(tmp_path, cache):
    parts = []
    for name, sites in {"a": ["lima", "oslo"], "b": ["oslo", "rome"]}.items():
        (tmp_path / f"{name}.csv").write_text("site,v\n" + "".join(f"{site},1.5\n" for site in sites))
        parts.append(Select(input=Fetch(url=tmp_path / f"{name}.csv"), variables=["v"]))
    found = labels(cache, Concat(of=parts), group="site", folds=3, fold=1)
    assert found == ["train", "test", "test", "train"]


def test_derive(cache):
    data = weather(4)
    variables = {"c": "air - 273.15", "warm": "0 < c <= 5", "flux": "where(warm, cos(radians(lat)) * c**2, -1)"}
    found = output(cache, Derive(input=data, variables=variables, units={"c": "degC"}, drop=["air"]))
    c = data.air.astype("float64") - 273.15
    np.testing.assert_allclose(
        found.flux, (c**2 * np.cos(data.lat * np.pi / 180)).where((c > 0) & (c <= 5), -1), rtol=1e-6
    )
    assert set(found) == {"c", "warm", "flux"} and found.c.units == "degC"
    for text in ("__import__('os').getpid()", "air.values", "air[0]", "(lambda: 1)()", "open('x')", "air +"):
        with pytest.raises(ValueError, match=r"not arithmetic|no function|not an expression"):
            Derive(input=data, variables={"x": text})


def combined(children):
    def join(left, sign, right):
        return f"({left[0]} {sign} {right[0]})", {"+": np.add, "-": np.subtract, "*": np.multiply}[sign](
            left[1], right[1]
        )

    return st.builds(join, children, st.sampled_from("+-*"), children)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.recursive(st.integers(-9, 9).map(lambda n: (str(n), float(n))) | st.just(("x", 0.5)), combined), st.text())
def test_expressions_are_arithmetic_or_refused(case, junk):
    assert expressions.evaluate(expressions.parse(case[0]), {"x": xr.Variable((), 0.5)}) == case[1]
    with contextlib.suppress(ConfigError):
        expressions.parse(junk)


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize(
    ("every", "rule", "how"), [("month", "MS", "mean"), ("3 months", "QS", "sum"), ("year", "YS", "max")]
)
def test_resample_equals_xarrays(cache, calendar, every, rule, how):
    data = daily().convert_calendar(calendar)
    expected = getattr(data.resample(time=rule), how)()
    xr.testing.assert_allclose(output(cache, Resample(input=data, every=every, how=how, partial="keep")), expected)
    with pytest.warns(UserWarning, match="1 periods .* not complete"):
        xr.testing.assert_allclose(
            output(cache, Resample(input=data, every=every, how=how)), expected.isel(time=slice(-1))
        )


def test_resample_keeps_splits_apart_and_works_within_rows(cache):
    parts = Split(input=weather(12), fractions={"train": 0.5, "test": 0.5})
    assert output(cache, Resample(input=parts, every="1D")).split.values.tolist() == ["train", "", "test"]
    found = output(cache, Resample(input=trajectories(), every="4 steps"))
    np.testing.assert_allclose(found.u, trajectories().u.coarsen(time=4).mean(), atol=1e-6)


def globe():
    values = np.random.default_rng(0).random((2, 19, 36))
    return xr.Dataset(
        {"v": (("time", "lat", "lon"), values)}, {"lat": np.linspace(90, -90, 19), "lon": np.arange(0, 360, 10.0)}
    )


def test_bilinear_equals_scipys_across_the_seam(cache):
    data, to = globe(), {"lat": {"start": -88, "end": 88, "step": 7}, "lon": {"start": -180, "end": 179, "step": 7}}
    found = output(cache, Regrid(input=data, to=to))
    wrapped = xr.concat([data, data.isel(lon=[0]).assign_coords(lon=[360.0])], "lon")
    np.testing.assert_allclose(found.v, wrapped.v.interp(lat=found.lat.values, lon=found.lon.values % 360), atol=1e-12)
    xr.testing.assert_equal(output(cache, Regrid(input=data, like=found)), found)


def test_conservative_equals_xarray_regrids_and_keeps_the_integral(cache):
    import xarray_regrid  # noqa: F401

    data = globe().isel(lat=slice(1, None)).assign_coords(lat=np.arange(85, -90, -10.0))
    to = {"lat": np.arange(-78.75, 90, 22.5).tolist(), "lon": np.arange(7, 360, 24.0).tolist()}
    found = output(cache, Regrid(input=data, to=to, method="conservative"))
    means = [own.v.weighted(np.cos(np.radians(own.lat))).mean(["lat", "lon"]) for own in (found, data)]
    np.testing.assert_allclose(*means, rtol=1e-12)
    # That library weights part of a cell by the whole cell's latitude, so the rows must nest to compare;
    # and it adds a row of zonal means at each pole, so the outer rows are left out.
    to["lat"] = np.arange(-75, 90, 30.0).tolist()
    expected = data.regrid.conservative(xr.Dataset(coords=to), latitude_coord="lat")
    found = output(cache, Regrid(input=data, to=to, method="conservative"))
    np.testing.assert_allclose(found.v[:, 1:-1], expected.v[:, 1:-1], rtol=1e-6)


@pytest.mark.parametrize(("ends", "first"), [({}, 350), ({"start": 350, "end": 10}, -10)])
def test_regrid_steps_across_greenwich(cache, ends, first):
    data = xr.Dataset({"v": (("time", "lon"), [[0.0, 10, 20]])}, {"lon": [350, 0, 10]})
    found = output(cache, Regrid(input=data, to={"lon": {"step": 5, **ends}}))
    assert found.v[0].values.tolist() == (found.lon.values - first).tolist() == [0, 5, 10, 15, 20]


def test_regrid_does_not_spread_or_invent_missing_values(cache):
    data = xr.Dataset({"v": (("time", "x"), [[1, np.nan, 3, 5]])}, {"x": [0, 1, 2, 3]})
    found = output(cache, Regrid(input=data, to={"x": [0.25, 0.75, 2, 2.5, 3.5]}))
    np.testing.assert_array_equal(found.v[0], [1, np.nan, 3, 4, np.nan])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"value": 0}, [1, 0, 0, 4, 0, 0, 7, 9]),
        ({"value": "mean"}, [1, 2.5, 2.5, 4, 2.5, 2.5, 7, 9]),
        ({"method": "previous"}, [1, 1, np.nan, 4, 4, np.nan, 7, 9]),
        ({"method": "linear", "halo": 3, "value": -1}, [1, 2, 3, 4, -1, -1, 7, 9]),
    ],
)
def test_fill_never_draws_on_another_split(tmp_path, cache, fields, expected):
    values = np.array([1, np.nan, np.nan, 4, np.nan, np.nan, 7, 9])
    xr.Dataset({"v": ("time", values)}, {"time": weather(8).time}).to_netcdf(tmp_path / "a.nc")
    parts = Split(input=Fetch(url=tmp_path / "a.nc", partition_rows=2), fractions={"train": 0.625, "test": 0.375})
    found = output(cache, Fill(input=parts, mask=True, **fields))
    np.testing.assert_allclose(found.v, expected)
    np.testing.assert_array_equal(found.v_missing, np.isnan(values))


@pytest.mark.parametrize("along", ["step", "run"])
def test_fill_and_resample_follow_a_declared_window_axis(tmp_path, cache, along):
    whole = xr.DataArray(np.arange(48.0).reshape(2, 8, 3), {"step": np.arange(8) * 0.5}, ("run", "step", "x"))
    whole.where(~whole.step.isin([1.0, 2.0])).to_dataset(name="u").to_netcdf(tmp_path / "flow.nc")
    raw = Fetch(url=tmp_path / "flow.nc", along=along, roles={"step": "window"}, partition_rows=1)
    found = run(Resample(input=Fill(input=raw, method="linear"), every="2 steps"), cache=cache).open()
    np.testing.assert_allclose(found.u.transpose(*whole.dims), whole.coarsen(step=2).mean())
    assert found.step.values.tolist() == [0, 1, 2, 3] and found.step.attrs["axis_role"] == "window"
