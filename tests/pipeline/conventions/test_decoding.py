"""Stored numbers on their way to values and statistics: inflated, unpacked and summarised."""

import gzip
import math
import uuid
import zlib

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import DataError, moments, packing, run
from stages import Fetch
from stages.sources import inflating


def fetched(cache, url, **fields):
    return run(Fetch(url=url, **fields), cache=cache).open().load()


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize(("dtype", "mean"), [("f4", 0), ("f4", 30), ("f4", 1e5), ("f8", 31), ("f8", 1e9)])
def test_moments_equal_exact_sums(dtype, mean, holes):
    values = (mean + np.random.default_rng(0).standard_normal((2, 140_001))).astype(dtype)
    if holes:
        values[:, 5:8] = np.nan, np.inf, -np.inf
    found = moments.summarize(xr.Variable(("level", "x"), values), ["level"])
    for row, own in zip(values, found.T, strict=True):
        row = row[np.isfinite(row)].astype("f8")
        centre = math.fsum(row) / len(row)
        exact = [len(row), centre, math.fsum((row - centre) ** 2), row.min(), row.max()]
        np.testing.assert_allclose(own, exact, rtol=1e-9 if mean > 1e6 else 2e-12, atol=1e-15)


def test_moments_of_nothing_and_of_a_constant():
    for values in (np.empty(0), np.full(3, np.nan)):
        assert moments.summarize(xr.Variable("x", values)).tolist() == [0, 0, 0, np.inf, -np.inf]
    assert moments.deviation(moments.summarize(xr.Variable("x", np.full(5000, 0.1)))) == 0


def test_unpacking_rounds_once():
    raw = np.random.default_rng(0).integers(-32767, 32767, (700, 500), "i2").T
    attrs = {"scale_factor": 0.002, "add_offset": 270.0, "_FillValue": raw[3, 4]}
    expected = np.where(raw == raw[3, 4], np.nan, raw * 0.002 + 270).astype("f4")
    np.testing.assert_array_equal(packing.Packing.of(raw.dtype, attrs).decode(raw), expected, strict=True)


@pytest.mark.parametrize("valid", [np.array([0, -6], "i2"), np.array([-20.5, 32745.0], "f4")])
def test_unsigned_numbers_may_have_a_negative_offset(valid):
    raw = np.array([0, 100, 40000, 65533, 65535], "u2").view("i2")
    attrs = {"_Unsigned": "true", "_FillValue": np.int16(-1), "scale_factor": 0.5, "add_offset": -20.25}
    decoded = packing.Packing.of(raw.dtype, {**attrs, "valid_range": valid}).decode(raw)
    np.testing.assert_array_equal(decoded, [-20.25, 29.75, 19979.75, np.nan, np.nan])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    members=st.lists(st.binary(max_size=60) | st.integers(0, 300).map(bytes), min_size=1, max_size=3),
    spans=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 200), st.booleans()), max_size=8),
    padding=st.integers(0, 20),
)
def test_any_range_of_a_gzip_stream(members, spans, padding):
    packed, whole, name = b"".join(map(gzip.compress, members)) + bytes(padding), b"".join(members), uuid.uuid4()
    with pytest.MonkeyPatch.context() as patch:
        for constant, value in {"_INPUT": 7, "_PIECE": 11, "_MARK_EVERY": 30}.items():
            patch.setattr(inflating, constant, value)
        source = None
        for start, length, anew in spans:
            source = inflating.Inflating(name, lambda a, b: packed[a:b]) if anew or not source else source
            assert source(start, start + length) == whole[start : start + length]
        with pytest.raises((EOFError, zlib.error)):
            inflating.Inflating(uuid.uuid4(), lambda a, b: packed[: -padding - 1][a:b])(0, len(whole))


def test_partitions_do_not_unpack_a_file_from_its_start(monkeypatch):
    monkeypatch.setattr(inflating, "_MARK_EVERY", 1 << 16)
    whole, step, read = np.random.default_rng(0).bytes(1 << 23), 1 << 19, []
    packed = gzip.compress(whole, 0)
    for start in range(0, len(whole), step):
        source = inflating.Inflating("partitions", lambda a, b: read.append(b - a) or packed[a:b])
        assert source(start, start + step) == whole[start : start + step]
    assert sum(read) < 1.5 * len(packed)


@pytest.mark.parametrize("name", ["u.npy.gz", "u.npz"])
def test_a_flipped_bit_in_a_compressed_array_is_refused(tmp_path, cache, name):
    values, path = np.random.default_rng(0).integers(0, 256, (40, 5000), "u1"), tmp_path / name
    if name.endswith(".gz"):
        with gzip.open(path, "wb") as file:
            np.save(file, values)
    else:
        np.savez_compressed(path, u=values)
    np.testing.assert_array_equal(fetched(cache, path, partition_rows=16).u, values)
    data = bytearray(path.read_bytes())
    data[data.index(values[30, :8].tobytes())] ^= 1  # noise is stored as it is, so only the checksum tells
    path.write_bytes(data)
    with pytest.raises(DataError, match=f"{name}: it is truncated or damaged"):
        fetched(cache, path, partition_rows=16)


def test_groups_with_their_own_packing_are_not_decoded_with_the_firsts(tmp_path, cache):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in (1, 2):
            file.create_dataset(f"run_{number}/u", data=np.arange(3, dtype="i2")).attrs["scale_factor"] = number / 2
    with pytest.raises(DataError, match=r"scale_factor=0\.5 in group run_1, .*scale_factor=1\.0 in group run_2"):
        fetched(cache, tmp_path / "a.h5", dims=["sample", "x"])


def test_splits_with_their_own_packing_stay_apart(tmp_path, cache):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, scale in {"u_train": 0.5, "u_test": 2.0}.items():
            file.create_dataset(name, data=np.ones((2, 3), "i2")).attrs["scale_factor"] = scale
    found = fetched(cache, tmp_path / "a.h5", dims=["sample", "x"])
    assert (found.u_train == 0.5).all() and (found.u_test == 2).all()


def test_arrays_that_would_share_a_name_are_refused(tmp_path, cache):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["wind/u"], file["wind_u"] = np.zeros((2, 3)), np.ones((2, 3))
    with pytest.raises(DataError, match="'wind/u' and another array"):
        fetched(cache, tmp_path / "a.h5", dims=["sample", "x"])
