"""An axis of millions of rows is held, digested and written in blocks. Here the blocks are made tiny instead."""

import pickle

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pipeline import Index, plan, run, serial
from pipeline.arrays import compact
from pipeline.conventions import times
from pipeline.zarr import writer
from stages import Fetch, Normalize, Split
from stages.fetch import notes


def shrink_blocks(monkeypatch):
    monkeypatch.setattr(compact, "BLOCK_ROWS", 7)
    monkeypatch.setattr(times, "_AT_ONCE", 7)
    monkeypatch.setattr(writer, "_LABEL_CHUNK_ROWS", 150)
    monkeypatch.setattr(notes, "_FEWEST_BYTES", 1)


def test_blocks_change_no_key_and_no_value(tmp_path, monkeypatch):
    x, label = np.random.default_rng(1).random(400), np.arange(400) % 3 * 2**40 - 5
    time = pd.date_range("2000", periods=400, freq="h")
    xr.Dataset({"x": ("time", x), "label": ("time", label)}, {"time": time}).to_netcdf(tmp_path / "a.nc")
    shares = {"train": 0.5, "test": 0.5}
    parts = Split(input=Fetch(url=tmp_path / "a.nc"), fractions=shares, shuffle=True, stratify="label")
    stage = Normalize(input=parts, variables=["x"])
    whole = run(stage, cache=tmp_path / "whole")
    shrink_blocks(monkeypatch)
    cut = run(stage, cache=tmp_path / "cut")
    assert cut.key == whole.key == plan(stage, cache=tmp_path / "cut")["normalize"].key  # the last from the notes
    data = cut.open().load()
    xr.testing.assert_identical(data, whole.open().load())
    training = x[data.split == "train"]
    np.testing.assert_allclose(data.x, (x - training.mean()) / training.std(), atol=1e-6)
    assert (data.time == time).all() and data.label.values.tolist() == label.tolist() and len(training) == 200


@pytest.mark.parametrize(
    "labels",
    [
        np.datetime64("2000", "ns") + np.append(np.arange(150) * 86400 * 10**9, 150 * 86400 * 10**9 + 1),
        np.append(np.arange(150) * 3600, 150 * 3600 + 1).astype("m8[s]").astype("m8[ns]"),
        cftime.num2date([*range(150), 150.5], "days since 2000-01-01", "noleap"),
    ],
    ids=["dates", "durations", "noleap"],
)
def test_a_late_label_may_be_finer_than_all_of_the_first_chunk(cache, monkeypatch, labels):
    shrink_blocks(monkeypatch)
    data = xr.Dataset({"x": ("sample", np.zeros(151))}, {"when": ("sample", labels)})
    stored = run(Split(input=data, fractions={"train": 1}), cache=cache).open(decode_timedelta=True)
    np.testing.assert_array_equal(stored["when"].values, labels)


def test_the_splits_of_a_long_axis_take_a_byte_a_row(monkeypatch):
    shrink_blocks(monkeypatch)
    index = Index("sample", 10_000).with_splits(["train", "validation"], np.int8([1, -1, 0, 0] * 2500))
    assert len(pickle.dumps(index)) < 12_000
    assert index.labels(range(1, 5))["split"].values.tolist() == ["", "train", "train", "validation"]
    assert index.rows_of("train")[:2] == [range(2, 4), range(6, 8)] and index.splits == ["validation", "train"]


@pytest.mark.parametrize("length", [0, 1, 5000])
def test_a_list_has_one_digest_whether_it_is_held_or_not(length):
    items = [[number, 1] for number in range(length)]
    assert serial.digest_of_list(iter(items)) == serial.digest(items)
