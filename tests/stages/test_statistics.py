"""Where `normalize` takes its statistics from, for data in place, and how much it reads for them."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import anemoi, shared, weather, write

from pipeline import ConfigError, load_model, plan, run
from pipeline.storage.direct import RangeReader
from stages import Derive, Fetch, LoadModel, Normalize, Predict, Resample, Split, Train

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture
def levels(tmp_path):
    """40 rows, a chunk each, of which 30 are for training. Levels 850 and 500 are picked, in that order."""
    data = weather(40).air.expand_dims(level=[250, 500, 850], axis=1) + xr.DataArray([0, 20, 40], dims="level")
    data = data.astype("float32").assign_attrs(units="K")
    data.to_dataset(name="t").to_zarr(tmp_path / "a.zarr", encoding={"t": {"chunks": (1, *data.shape[1:])}})
    raw = Fetch(url=tmp_path / "a.zarr", select={"level": [850, 500]}, in_place=True, partition_rows=1)
    return Split(input=raw, fractions={"train": 0.75, "test": 0.25}), data.sel(level=[850, 500]).astype(float)


@pytest.fixture
def rows_read(monkeypatch):
    rows, part = [], RangeReader.part

    def noted(self, url, *bounds):
        if "/t/c/" in url:
            rows.append(int(url.partition("/t/c/")[2].split("/")[0]))
        return part(self, url, *bounds)

    monkeypatch.setattr(RangeReader, "part", noted)
    return rows


def figures(result, key):
    return [result.metrics[f"t/level={level}/{key}"] for level in (850, 500)]


def test_one_pass_reads_each_training_row_once_and_is_cached(levels, cache, rows_read):
    parts, data = levels
    assert plan(Normalize(input=parts), cache=cache)["normalize"].details["fit_bytes"] == data[:30].size * 4
    result = run(Normalize(input=parts), cache=cache, scheduler="threads")
    np.testing.assert_allclose(figures(result, "std"), data[:30].std(["time", "lat", "lon"]))
    assert sorted(rows_read) == list(range(30))
    longer = parts.model_copy(update={"fractions": {"train": 0.8, "test": 0.2}})
    run(Normalize(input=longer), cache=cache, scheduler="threads")
    assert sorted(rows_read[30:]) == [30, 31]


def test_a_sample_is_spread_over_the_training_rows_and_follows_its_seed(levels, tmp_path, rows_read):
    parts, data = levels
    drawn = []
    for number, seed in enumerate([None, 0, 1]):
        rows_read.clear()
        result = run(Normalize(input=parts, sample=5, seed=seed), cache=tmp_path / str(number), scheduler="threads")
        drawn.append(sorted(rows_read))
        assert [row // 6 for row in drawn[-1]] == [0, 1, 2, 3, 4]
        np.testing.assert_allclose(figures(result, "mean"), data[drawn[-1]].mean(["time", "lat", "lon"]))
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize("form", ["inline", "json", "yaml", "netcdf"])
def test_given_statistics_read_no_row(levels, tmp_path, cache, rows_read, form):
    parts, data = levels
    given = {"t": {"mean": [320, 300], "std": [10, 0.5]}}
    write(tmp_path / "json", "\N{BYTE ORDER MARK}" + json.dumps({**given, "other": {"min": 0}}, indent="\t"))
    write(tmp_path / "yaml", "t: {mean: [320, 300], std: [10, 5e-1]}")
    for key, values in {"mean": [1, 300, 320], "std": [1, 0.5, 10]}.items():
        xr.Dataset({"t": ("level", values)}, {"level": [250.0, 500, 850]}).to_netcdf(tmp_path / f"{key}.nc")
    file = {key: tmp_path / f"{key}.nc" for key in ("mean", "std")} if form == "netcdf" else tmp_path / form
    stage = Normalize(input=parts, **({"statistics": given} if form == "inline" else {"statistics_file": file}))
    assert "fit_bytes" not in plan(stage, cache=cache)["normalize"].details
    result = run(stage, cache=cache, scheduler="threads")
    assert not rows_read
    mean, std = (xr.DataArray(own, dims="level") for own in given["t"].values())
    np.testing.assert_allclose(result.open().t, (data - mean) / std, rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "there is no file"),
        ("t: [", "neither JSON nor YAML"),
        ("t: {mean: 1, sd: 2}", "at t.sd"),
        ("t: {mean: 1, std: 0}", "cannot scale it"),
        ("t: {min: 1, max: 2}", "takes `mean` and `std`"),
        ("t: {mean: [1, 2, 3], std: 2}", "3 figures, but has 2 of 'level'"),
        ("temperature: {mean: 1, std: 2}", "(?s)none of the variables.*temperature"),
        (xr.DataArray([1, 2], {"level": [250, 500]}), "no figure for level 850"),
        (xr.DataArray([1, 2], {"plev": [850, 500]}), "has the axis 'plev'"),
        (xr.DataArray(1.0, attrs={"units": "degC"}), "in degC, but the data is in K"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_the_plan(levels, tmp_path, cache, content, complaint):
    file = tmp_path / "given"
    if isinstance(content, str):
        write(file, content)
    elif content is not None:
        content.to_dataset(name="t").to_netcdf(file)
        file = {"mean": file, "std": file}
    with pytest.raises(ConfigError, match=complaint):
        plan(Normalize(input=levels[0], statistics_file=file), cache=cache)


@pytest.mark.parametrize(("mean", "attrs"), [(9.969209968386869e36, {}), (-999.0, {"valid_min": 0.0})])
def test_a_figure_that_its_file_marks_as_missing_is_refused(levels, tmp_path, cache, mean, attrs):
    files = {key: tmp_path / f"{key}.nc" for key in ("mean", "std")}
    xr.Dataset({"t": ((), mean, attrs)}).to_netcdf(files["mean"])
    xr.Dataset({"t": 10.0}).to_netcdf(files["std"])
    with pytest.raises(ConfigError, match="`mean` of 't' is not finite"):
        plan(Normalize(input=levels[0], statistics_file=files), cache=cache)


def test_packed_figures_are_unpacked_and_a_spread_need_not_lie_in_the_valid_range(levels, tmp_path, cache):
    files = {key: tmp_path / f"{key}.nc" for key in ("mean", "std")}
    attrs = {"scale_factor": 0.5, "add_offset": 200.0, "valid_range": [185.5, 331.5]}
    for key, stored in {"mean": 200, "std": -380}.items():
        xr.Dataset({"t": ((), np.int16(stored), attrs)}).to_netcdf(files[key])
    metrics = run(Normalize(input=levels[0], statistics_file=files), cache=cache).metrics
    assert [value for name, value in metrics.items() if name.endswith(("mean", "std"))][:2] == [300, 10]


def test_an_edited_file_takes_effect_and_a_model_carries_its_own(levels, tmp_path, cache):
    parts, data = levels
    stage = Normalize(input=parts, statistics_file=write(tmp_path / "s.yaml", "t: {mean: 1, std: 2}"))
    assert run(stage, cache=cache).metrics["t/mean"] == 1
    write(tmp_path / "s.yaml", "t: {mean: 300, std: 20}")
    model = run(
        Train(input=stage, task="forecast", model={"use": "unet", "width": 4, "depth": 1}, steps=1), cache=cache
    )
    assert model.stages["normalize"].metrics["t/mean"] == 300
    before = load_model(model.url)(data[:1].to_dataset(name="t"))
    (tmp_path / "s.yaml").unlink()
    xr.testing.assert_equal(load_model(model.url)(data[:1].to_dataset(name="t")), before)
    ahead = run(Predict(input=LoadModel(url=model.url), data=parts, split="train"), cache=cache).open()
    np.testing.assert_allclose(ahead.t[0].squeeze(), before.t.squeeze(), rtol=1e-6)
    assert not list(Path(cache).glob("stores/*"))


def test_a_real_stores_own_statistics(cache):
    url = shared("data/stores/anemoi_minimal.zarr")
    group = zarr.open_group(url, mode="r")
    found = run(Normalize(input=Fetch(url=url, in_place=True), statistics="source"), cache=cache).open()
    for name in ("2t", "q_850"):
        place = group.attrs["variables"].index(name)
        expected = (group["data"][:, place, 0] - group["mean"][place]) / group["stdev"][place]
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


def test_a_stores_statistics_follow_its_units_and_neither_leak_nor_outlive_a_change(tmp_path, cache):
    values = anemoi(tmp_path / "a.zarr").astype(float)
    raw = Fetch(url=tmp_path / "a.zarr", in_place=True, attrs={"2t": {"units": "K"}}, units={"2t": "degC"})
    parts = Split(input=Derive(input=raw, variables={"tp": "tp * 1000"}), fractions={"train": 0.75, "test": 0.25})
    with pytest.warns(UserWarning, match="no statistics for tp, so they are fitted"):
        found = run(Normalize(input=parts, statistics="source"), cache=cache).metrics
    assert found["2t/mean"] == pytest.approx(values[:8, 0].mean() - 273.15)
    assert found["tp/std"] == pytest.approx(1000 * values[:9, 2].std())
    halves = Split(input=raw, fractions={"train": 0.5, "test": 0.5})
    with pytest.raises(ConfigError, match="includes rows of 'test'"):
        plan(Normalize(input=halves, statistics="source"), cache=cache)
    plan(Normalize(input=halves, statistics="source", split=None), cache=cache)
    with pytest.raises(ConfigError, match="Resample may have changed"):
        plan(Normalize(input=Resample(input=raw, every="1D", how="sum"), statistics="source"), cache=cache)
