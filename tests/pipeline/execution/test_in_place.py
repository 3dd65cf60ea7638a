"""Data that is read where it lies: the same values as a copy's, nothing stored, and nothing stale."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from helpers import cli, weather, write
from torch.utils.data import DataLoader

from pipeline import ConfigError, DataError, Job, Outcome, ShardedDataset, Transform, load_model, plan, run
from pipeline.storage.direct import RangeReader
from stages import Concat, Derive, Fetch, Merge, Normalize, Rename, Resample, Select, Split, Tokenize

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:Consolidated metadata")

CATALOG = """
vars: {data: , in_place: true}
stages:
  raw:    {use: fetch, url: "${data}", in_place: "${in_place}"}
  parts:  {use: split, input: raw, fractions: {train: 0.6, val: 0.2, test: 0.2}}
  scaled: {use: normalize, input: parts}
  mine:   {use: "mine.py:halve", input: scaled}
  model:
    use: train
    input: mine
    task: {use: forecast, history: 2}
    model: {use: unet, width: 4, depth: 1}
    batch_size: 4
    epochs: 1
  scores: {use: evaluate, input: model, baselines: [persistence]}
  ahead:  {use: predict, input: model}
"""


def atmosphere(rows=24, start=0):
    rng = np.random.default_rng(start)
    dims, shape = ("time", "level", "lon", "lat"), (rows, 4, 8, 6)
    time = np.datetime64("2020-01-01", "ns") + np.timedelta64(6, "h") * np.arange(start, start + rows)
    variables = {
        "t": (dims, 250 + 10 * rng.normal(size=shape), {"units": "K"}),
        "q": (dims, rng.uniform(0, 1e-2, shape).astype("float32")),
        "surface": (("lat", "time", "lon"), rng.normal(size=(6, rows, 8)).astype("float32")),
        "count": ("time", np.arange(rows) % 3),
        "mask": (("lon", "lat"), np.arange(48.0).reshape(8, 6)),
    }
    coords = {"time": time, "level": [250, 500, 850, 1000], "lon": np.arange(8) * 45.0, "lat": np.linspace(50, -50, 6)}
    return xr.Dataset(variables, coords)


def store(data, path, zarr_format=2):
    encoding = {
        name: {"chunks": tuple(4 if d == "time" else n for d, n in v.sizes.items())} for name, v in data.items()
    }
    if "t" in data:
        encoding["t"] |= {"dtype": "int16", "scale_factor": 0.01, "add_offset": 250, "_FillValue": -32767}
    data.to_zarr(path, zarr_format=zarr_format, encoding=encoding, mode="w")
    return str(path)


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder, later = tmp_path_factory.mktemp("sources"), atmosphere(start=24).isel(lat=slice(None, None, -1))
    later["mask"] = atmosphere().mask
    other = atmosphere(start=4)[["q"]].rename(q="r").isel(lat=slice(None, None, -1))
    return store(atmosphere(), folder / "a.zarr"), store(later, folder / "b.zarr", 3), store(other, folder / "c.zarr")


class Smoothed(Transform):
    halo = 1

    def apply(self, data):
        return data.assign(q=data.q.rolling(time=3, center=True, min_periods=1).max())


class Shifted(Normalize):
    def apply(self, data):
        return super().apply(data).assign(q=lambda scaled: scaled.q + 1)


def scaled(stage, **fields):
    return Normalize(input=Split(input=stage, fractions={"train": 0.75, "test": 0.25}), **fields)


CHAINS = {
    "picked": lambda fetch, a, b, c: scaled(fetch(url=a, select={"level": [1000, 250, 500], "lon": [-90, 90]})),
    "two stores": lambda fetch, a, b, c: scaled(fetch(url=[a, b], units={"t": "degC"}, float64=["surface"])),
    "selected": lambda fetch, a, b, c: Rename(
        input=Select(input=fetch(url=b), where={"time": {"every": 2}, "lat": [-30, 30]}, variables=["q", "surface"]),
        names={"q": "surface", "surface": "q", "lat": "y"},
    ),
    "joined": lambda fetch, a, b, c: Merge(of=[Concat(of=[fetch(url=a), fetch(url=b)]), fetch(url=c)], join="inner"),
    "tokens": lambda fetch, a, b, c: Tokenize(
        input=scaled(fetch(url=a), method={"q": "log", "t": "minmax"}, per=["point"]),
        size={"lat": 4, "lon": 2},
        edge="trim",
    ),
    "computed": lambda fetch, a, b, c: Tokenize(
        input=Smoothed(input=scaled(Derive(input=fetch(url=a), variables={"both": "t * q"}), per=["month"])),
        size={"lat": 4},
        edge="pad",
    ),
    "subclass": lambda fetch, a, b, c: Shifted(input=fetch(url=a)),
}


def by_row(data):
    batches = list(data)
    joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    return {name: values[joined["index"].argsort()] for name, values in joined.items()}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.slow
def test_batches_equal_those_of_a_copy_bit_for_bit(urls, tmp_path, chain):
    copy = run(CHAINS[chain](Fetch, *urls), cache=tmp_path / "copy")
    stage = CHAINS[chain](lambda **fields: Fetch(in_place=True, **fields), *urls)
    arguments = {"window": 2, "lead": 3, "batch_size": 4, "buffer": 20_000}
    found = by_row(ShardedDataset(stage, cache=tmp_path / "none", **arguments))
    torch.testing.assert_close(found, by_row(ShardedDataset(copy.url, **arguments)), rtol=0, atol=0, equal_nan=True)
    result = run(stage, cache=tmp_path / "none")
    assert {own.status for own in result.stages.values()} == {"fused"}
    assert not list((tmp_path / "none").rglob("zarr.json"))
    xr.testing.assert_equal(result.open(), copy.open())


def test_crops_ranks_workers_and_resumption_from_s3(urls, bucket, cache, tmp_path):
    stage = scaled(Fetch(url=bucket.upload(Path(urls[0])), variables=["q"], in_place=True))
    arguments = {"crop": {"lon": 3, "lat": 2}, "window": 2, "batch_size": 4, "buffer": 9000, "split": "train"}
    arguments |= {"cache": cache, "storage": bucket.storage}
    whole = list(ShardedDataset(stage, **arguments))
    q = atmosphere().q
    expected = ((q - q[:18].mean(["time", "lon", "lat"])) / q[:18].std(["time", "lon", "lat"])).values
    for batch in whole:
        for values, row, (x, y) in zip(batch["q"], batch["index"].tolist(), batch["origin"].tolist(), strict=True):
            np.testing.assert_allclose(values, np.roll(expected[row : row + 2], -x, 2)[:, :, :3, y : y + 2], atol=1e-5)
    second = ShardedDataset(stage, rank=1, world_size=2, disk_cache=tmp_path / "disk", **arguments)
    second.load_state_dict(second.state_dict(step=5))
    resumed = list(DataLoader(second, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120))
    torch.testing.assert_close(
        [batch["q"] for batch in resumed], [batch["q"][2:] for batch in whole[5:]], rtol=0, atol=0
    )
    assert list((tmp_path / "disk").glob("*/*"))


@pytest.mark.slow
def test_a_catalog_trains_scores_and_predicts_as_on_a_copy_and_reruns_after_a_change(tmp_path):
    url = store(weather(), tmp_path / "air.zarr")
    write(tmp_path / "mine.py", "def halve(data):\n    return data / 2\n")
    catalog = write(tmp_path / "catalog.yaml", CATALOG)

    def outcome(*more):
        reply = cli("run", catalog, "--set", f"data={url}", "--json", *more)
        return json.loads(reply.out)["stages"]

    copied = outcome("--set", "in_place=false", "--cache", tmp_path / "copy")
    stages = outcome("--set", "stages.model.resources.ranks=2")
    assert [stages[name]["status"] for name in ("raw", "parts", "scaled", "mine", "model")] == [*["fused"] * 4, "ran"]
    assert not (tmp_path / ".pipeline/stores").exists()
    assert stages["scores"]["metrics"] == pytest.approx(copied["scores"]["metrics"], rel=1e-4)
    assert stages["model"]["epoch_reads"]["once"]
    one, other = (load_model(own["model"]["url"])(weather()[["air"]].isel(time=[0, 1])) for own in (stages, copied))
    xr.testing.assert_allclose(one, other, rtol=1e-4)

    def statuses():
        reply = cli("plan", catalog, "--set", f"data={url}", "--json")
        return [json.loads(reply.out)["stages"][name]["status"] for name in ("model", "scores")]

    assert statuses() == ["cached", "cached"]
    air = zarr.open_array(f"{url}/air")
    air[39] += 1
    assert statuses() == ["cached", "run"]
    air[0] += 1
    assert statuses() == ["run", "run"]


def test_a_chunk_that_changes_after_planning_is_an_error(urls, tmp_path, bucket, cache):
    local = shutil.copytree(urls[0], tmp_path / "a.zarr")
    remote = bucket.upload(local)
    datasets = [
        ShardedDataset(Fetch(url=u, in_place=True), cache=cache, storage=bucket.storage) for u in (local, remote)
    ]
    zarr.open_array(local / "q")[5] = 0.5
    bucket.fs.put(str(local / "q/1.0.0.0"), f"{remote}/q/1.0.0.0")
    for data in datasets:
        with pytest.raises(DataError, match=r"q/1\.0\.0\.0 has changed during the run"):
            list(data)


@pytest.fixture
def half_filled(tmp_path):
    url = store(atmosphere()[["t", "q", "count"]], tmp_path / "half.zarr")
    for key in ("t/0.0.0.0", "q/0.0.0.0", "t/3.0.0.0", "q/3.0.0.0", "q/5.0.0.0"):
        os.unlink(f"{url}/{key}")
    return url


def test_rows_without_any_chunk_are_refused_or_left_out(half_filled, cache):
    with pytest.raises(DataError, match=r"(?s)no chunk of 8 rows, the first 2020-01-01.*from 2020-01-02.*gaps: allow"):
        plan(Fetch(url=half_filled, in_place=True), cache=cache)
    with pytest.warns(UserWarning, match="they are left out"):
        data = ShardedDataset(
            Fetch(url=half_filled, in_place=True, gaps="allow"), cache=cache, window=3, variables=["t", "time"]
        )
    found = by_row(data)
    hours = (found["time"][:, 0] - np.datetime64("2020-01-01", "s").astype(int)) // 3600
    assert (hours // 6).tolist() == [*range(4, 10), *range(16, 22)]
    assert found["t"].isfinite().all()
    with pytest.warns(UserWarning, match="no chunk was written"):
        list(ShardedDataset(half_filled))


def test_without_a_listing_such_rows_are_found_by_attributes_or_when_they_are_read(half_filled, cache):
    stage = Fetch(url=half_filled, in_place=True, immutable=True, select={"time": {"start": "2020-01-02"}})
    with pytest.raises(DataError, match="no chunk of 2020-01-04"):
        list(ShardedDataset(stage, cache=cache))
    assert len(
        list(ShardedDataset(stage.model_copy(update={"select": {"time": ("2020-01-05", "2020-01-06")}}), cache=cache))
    )
    zarr.open_group(half_filled).attrs.update(valid_time_start="2020-01-02", valid_time_stop="2020-01-03")
    with pytest.raises(DataError, match="no chunk of 16 rows"):
        plan(Fetch(url=half_filled, in_place=True, immutable=True), cache=cache)


def test_the_empty_half_of_a_shard_is_no_data(tmp_path, cache):
    array = zarr.open_group(tmp_path / "a.zarr", mode="w").create_array(
        "v", shape=(8, 4), dtype="f4", chunks=(2, 2), shards=(8, 2), dimension_names=["sample", "x"]
    )
    array[:4], array[4:6, 2:] = 1, 2
    with pytest.raises(DataError, match="no chunk of its row 6"):
        list(ShardedDataset(Fetch(url=tmp_path / "a.zarr", in_place=True), cache=cache))


def test_other_formats_are_refused_with_the_reason(tmp_path, cache):
    weather().to_netcdf(tmp_path / "a.nc")
    with pytest.raises(ConfigError, match=r"(?s)a\.nc cannot be read in place.*kerchunk"):
        plan(Fetch(url=tmp_path / "a.nc", in_place=True), cache=cache)


class ByUrl(Job):
    input: Normalize

    def run(self, context, emit):
        return Outcome({"rows": xr.open_zarr(context.data["input"].url).sizes["time"]})


def test_what_cannot_be_read_in_place_is_stored_and_the_plan_says_why(urls, cache):
    raw = Fetch(url=urls[0], variables=["q"], in_place=True)
    results = run(ByUrl(input=Normalize(input=raw)), cache=cache).stages
    assert [own.details.get("stored_because") for own in results.values()] == [
        None,
        "'by_url' can read only a store",
        None,
    ]
    results = plan(Normalize(input=Resample(input=raw, every="1D")), cache=cache)
    assert [own.details.get("stored_because") for own in results.values()] == [
        None,
        "it does not work row for row",
        None,
    ]


def training(stage, **fields):
    from stages import Train

    model = {"use": "unet", "width": 4, "depth": 1}
    return Train(input=stage, task={"use": "forecast", "history": 2}, model=model, batch_size=4, epochs=1, **fields)


def test_a_copy_is_stored_once_and_gives_the_same_model(tmp_path, monkeypatch):
    weather(200).to_netcdf(tmp_path / "a.nc")
    parts = Split(input=Fetch(url=tmp_path / "a.nc"), fractions={"train": 1})
    monkeypatch.setattr("pipeline.execution.estimates._WORTH_SPARING_BYTES", 1)
    twice = run(training(Normalize(input=parts), buffer=20_000), cache=tmp_path / "twice")
    once = run(training(Normalize(input=parts, cache=False), buffer=20_000), cache=tmp_path / "once")
    assert "`cache: false`" in twice.stages["normalize"].details["advice"]
    assert [len(list((tmp_path / name / "stores").iterdir())) for name in ("twice", "once")] == [2, 1]
    assert once.key == twice.key
    assert Path(once.url, "model.safetensors").read_bytes() == Path(twice.url, "model.safetensors").read_bytes()


@pytest.mark.parametrize(("chunks", "is_wasteful"), [((4, 32, 32), False), ((400, 8, 8), True)])
def test_the_plan_says_what_an_epoch_reads(tmp_path, cache, monkeypatch, chunks, is_wasteful):
    weather(400, lat=32, lon=32).to_zarr(tmp_path / "a.zarr", encoding={"air": {"chunks": chunks}})
    raw = Fetch(url=tmp_path / "a.zarr", in_place=True)
    details = plan(training(raw, buffer=1_500_000), cache=cache)["train"].details
    monkeypatch.setattr(RangeReader, "is_file", lambda *_: False)  # or the core would open them, unseen
    data, sizes, part = ShardedDataset(raw, cache=cache, window=3, batch_size=4, buffer=1_500_000), [], RangeReader.part
    monkeypatch.setattr(RangeReader, "part", lambda *given: sizes.append((found := part(*given)).size) or found)
    list(data)
    assert details["epoch_reads"]["requests"] == pytest.approx(len(sizes), rel=0.15)
    assert details["epoch_reads"]["bytes"] == pytest.approx(sum(sizes), rel=0.15)
    assert ("leave out `in_place`" in details.get("advice", "")) == is_wasteful


def test_a_copy_too_fetches_only_the_blocks_of_its_levels(tmp_path, cache, monkeypatch):
    values = np.random.default_rng(0).normal(size=(1, 13, 360, 360)).round(2).astype("float32")
    data = xr.Dataset({"v": (("time", "level", "y", "x"), values)}, {"level": np.arange(13)})
    data.to_zarr(tmp_path / "a.zarr", zarr_format=2, encoding={"v": {"chunks": values.shape}})
    sizes, part = [], RangeReader.part_holding
    monkeypatch.setattr(RangeReader, "part_holding", lambda *a: sizes.append(a[2][:, 1].sum()) or part(*a))
    result = run(Fetch(url=tmp_path / "a.zarr", select={"level": [0, 12]}), cache=cache, scheduler="threads")
    assert 0 < sum(sizes) < 0.3 * (tmp_path / "a.zarr/v/0.0.0.0").stat().st_size
    np.testing.assert_array_equal(result.open().v, values[:, [0, 12]])
