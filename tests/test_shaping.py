"""`split`, `normalize` and `tokenize`."""

import numpy as np
import pytest
import torch
import xarray as xr
from helpers import trajectories, weather
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import ConfigError, run
from stages import Normalize, Split, Tokenize, from_tokens, to_tokens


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
