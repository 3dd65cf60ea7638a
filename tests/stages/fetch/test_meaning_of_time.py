"""Origins, stamps, bounds, and dates that lie beside their axis."""

import numpy as np
import pytest
from helpers import write
from sources import characters, hours, netcdf, opened, texts

from pipeline import DataError, Storage, plan, run, times
from stages import Derive, Evaluate, Fetch, Merge, Normalize, Rename, Resample, Select, Split

LENGTHS = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("2020-01-01 12", "2020-01-01T12:00:00"),
        ("2020-01-01T06Z", "2020-01-01T06:00:00"),
        ("2020-1-1 6 UTC", "2020-01-01T06:00:00"),
        ("2020-01-01 00:00:00 UTC+8", "2019-12-31T16:00:00"),
        ("2020-01-01 00:00 GMT-03:30", "2020-01-01T03:30:00"),
        ("1992-10-8 15:15:42.0 -6:00", "1992-10-08T21:15:42"),
        ("2020-01-01T00:00:00+0530", "2019-12-31T18:30:00"),
        ("2020-01-01 00:00:00 0:00", "2020-01-01T00:00:00"),
        ("2020-01-01 +8", "2019-12-31T16:00:00"),
        ("2020-01-01_18:00:00", "2020-01-01T18:00:00"),
        ("20000101", "2000-01-01T00:00:00"),
        ("20200102 1230", "2020-01-02T12:30:00"),
        ("2020-01-01 1:30 PM", "2020-01-01T13:30:00"),
    ],
)
def test_an_origin_is_read_whole(origin, expected):
    ticks, _ = times.cf_to_ticks(np.zeros(1), {"units": f"hours since {origin}"})
    assert texts(ticks.astype("M8[us]")) == [expected]


def test_a_zone_that_is_only_named_is_refused():
    with pytest.raises(DataError, match="CST"):
        times.cf_to_ticks(np.zeros(1), {"units": "hours since 2020-01-01 00:00:00 CST"})


@pytest.mark.parametrize(
    "days",
    [
        np.float32(43829 + np.arange(48) / 24),
        np.round(43829 + np.arange(48) / 24, 4),
        43829 + np.cumsum(np.full(48, 1 / 24)) - 1 / 24,
        43829 + (np.arange(48) * 3600 + np.resize([-2, 1, 0], 48)) / 86400,
    ],
    ids=["float32", "four decimals", "summed", "a logger's jitter"],
)
def test_times_that_are_slightly_off_come_out_round(tmp_path, cache, days):
    url = netcdf(tmp_path / "a.nc", time=("time", days, {"units": "days since 1900-01-01"}), v=("time", np.ones(48)))
    assert texts(opened(Fetch(url=url), cache).time) == texts(np.datetime64("2020-01-01T00") + np.arange(48))


def test_times_that_are_meant_to_be_odd_stay():
    last_seconds = (np.arange(1, 9) * 86400 - 1) * 10**6
    irregular = np.cumsum([3607, 3171, 4222, 3599, 3850]) * 10**6
    for ticks in (last_seconds, last_seconds + 999_999, irregular):
        assert times.tidied(ticks).tolist() == ticks.tolist()


def months(path, stamp, **others):
    """Two years. The value is the month's number, plus 100 in the second year."""
    edges = np.cumsum([0.0, *LENGTHS * 2])
    at = {"end": edges[1:], "middle": (edges[1:] + edges[:-1]) / 2}[stamp]
    time = hours(at, units="days since 2000-01-01", calendar="noleap", bounds="edges")
    values = "time", np.float32([100 * year + month for year in range(2) for month in range(1, 13)])
    return Fetch(url=netcdf(path, time=time, edges=("time two", np.c_[edges[:-1], edges[1:]]), v=values, **others))


def test_months_stamped_at_their_end_are_their_own_months(tmp_path, cache):
    raw = months(tmp_path / "a.nc", "end")
    summer = Select(input=Derive(input=raw, variables={"w": "2 * v"}), where={"time": ["2000-06-01", "2000-08-31"]})
    assert opened(summer, cache).w.values.tolist() == [12, 14, 16]
    parts = Split(input=raw, ranges={"train": {"end": 2000}, "test": {"start": 2001}})
    scaled = opened(Normalize(input=parts, per=["month"]), cache)
    assert scaled.split.values.tolist() == ["train"] * 12 + ["test"] * 12
    assert scaled.v.attrs["normalize_mean"] == list(range(1, 13))


def test_scores_and_groups_by_date_go_by_the_periods(tmp_path, cache):
    raw = months(tmp_path / "a.nc", "end")
    zeros = Derive(input=raw, variables={"v": "0 * v"})
    scores = run(Evaluate(input=zeros, data=raw, metrics=["mae"], by=["time.month"]), cache=cache).metrics
    assert (scores["v/month=7/mae"], scores["v/month=12/mae"]) == (57, 62)
    halves = opened(Split(input=raw, group="time.year", fractions={"train": 0.5, "test": 0.5}), cache).split.values
    assert len(set(halves[:12])) == len(set(halves[12:])) == 1 and halves[0] != halves[12]


@pytest.mark.parametrize("stamp", ["end", "middle"])
def test_a_mean_of_months_weighs_them_by_their_bounds(tmp_path, cache, stamp):
    years = opened(Resample(input=months(tmp_path / "a.nc", stamp), every="year"), cache)
    mean = np.average(np.arange(1, 13), weights=LENGTHS)
    np.testing.assert_allclose(years.v, [mean, 100 + mean], rtol=1e-6)
    assert [date.year for date in years.time.values] == [2000, 2001]


@pytest.mark.filterwarnings("ignore:resample")
def test_instants_and_sums_on_one_axis_each_fall_into_their_own_day(tmp_path, cache):
    steps = np.arange(0, 49, 6)
    sums = {"time": hours(steps, bounds="b"), "b": ("time two", np.c_[steps - 6.0, steps])}
    rain = Fetch(url=netcdf(tmp_path / "a.nc", **sums, rain=("time", np.float32([9, 1, 1, 1, 1, 2, 2, 2, 2]))))
    air = Fetch(url=netcdf(tmp_path / "b.nc", time=hours(steps), air=("time", np.float32(steps))))
    both = Derive(input=Merge(of=[air, rain]), variables={"mm": "10 * rain"})
    days = opened(Resample(input=both, every="1 day", how={"rain": "sum", "mm": "sum"}), cache)
    assert (days.air.values.tolist(), days.rain.values.tolist(), days.mm.values.tolist()) == ([9, 33], [4, 8], [40, 80])


def test_periods_of_unequal_length_in_different_files_are_reported(tmp_path, cache):
    for end, length in ((3, 3), (6, 6)):
        rain = "time", np.ones(1), {"cell_methods": "time: sum"}
        netcdf(tmp_path / f"{end}.nc", time=hours([end], bounds="b"), b=("time two", [[end - length, end]]), rain=rain)
    with pytest.warns(UserWarning, match=r"3.nc and .*6.nc: 'rain' is accumulated over 3 to 6 hours"):
        plan(Fetch(url=str(tmp_path / "*.nc")), cache=cache)


def test_nemo_files_are_ordered_by_the_dates_beside_their_counter(tmp_path, cache):
    for name, day in {"jan": 15, "feb": 45, "mar": 75}.items():
        dates = "time_counter", [day], {"units": "days since 2015-01-01", "calendar": "360_day", "bounds": "b"}
        bounds = "time_counter two", [[day - 15, day + 15]]
        values = "time_counter y x", np.full((1, 1, 2), day, "f4"), {"coordinates": "time_centered"}
        counter = "time_counter", [0.0], {"axis": "T"}
        netcdf(tmp_path / f"{name}.nc", time_counter=counter, time_centered=dates, b=bounds, sst=values)
    raw = Fetch(url=str(tmp_path / "*.nc"), along="time_counter")
    data = opened(Rename(input=raw, names={"time_counter": "time"}), cache)
    assert [date.month for date in data.time.values] == [1, 2, 3]
    assert data.sst[:, 0, 0].values.tolist() == [15, 45, 75]


def wrf(path, day, north):
    plane, dims = np.ones((2, 2, 3), "f4"), "Time south_north west_east"
    netcdf(
        path,
        "NETCDF3_CLASSIC",
        Times=("Time DateStrLen", characters([f"2020-01-0{day}_00:00:00", f"2020-01-0{day}_12:00:00"])),
        XLAT=(dims, plane * [[north], [north + 1]], {"units": "degree_north"}),
        XLONG=(dims, plane * [10, 11, 12], {"units": "degree_east"}),
        T2=(dims, plane, {"coordinates": "XLONG XLAT"}),
    )


def test_wrf_has_its_dates_as_text_and_a_grid_that_may_move(tmp_path, cache):
    wrf(tmp_path / "b", 1, 40)
    wrf(tmp_path / "a", 2, 40)
    data = opened(Fetch(url=[str(tmp_path / name) for name in "ab"]), cache)
    assert texts(data.time) == texts(np.datetime64("2020-01-01T00") + 12 * np.arange(4))
    assert data.XLAT.dims == ("south_north", "west_east")
    wrf(tmp_path / "c", 3, 45)
    moving = opened(Fetch(url=[str(tmp_path / name) for name in "abc"]), cache)
    assert moving.XLAT[:, 0, 0].values.tolist() == [40, 40, 40, 40, 45, 45]


def test_the_dates_of_observations_do_not_become_an_axis(tmp_path, cache):
    time = "obs", [5.0, 5.0, 1.0], {"units": "hours since 2020-01-01"}
    url = netcdf(tmp_path / "a.nc", time=time, v=("obs", [1.0, 2.0, 3.0], {"coordinates": "time"}))
    assert opened(Fetch(url=url), cache).v.values.tolist() == [1, 2, 3]


def test_a_table_of_dates_is_a_series(tmp_path, cache):
    rows = "".join(f"2020-01-0{1 + i // 2}T{12 * (i % 2) + 2:02}:00+02:00,{i}\n" for i in range(4))
    raw = Fetch(url=str(write(tmp_path / "a.csv", "date,flow\n" + rows)))
    days = opened(Resample(input=raw, every="1 day"), cache)
    assert (texts(days.time), days.flow.values.tolist()) == (["2020-01-01T00:00:00", "2020-01-02T00:00:00"], [0.5, 2.5])
    assert "the column 'date' holds dates" in Fetch.inspect({"url": raw.url}, Storage())["traits"]


def test_the_dates_of_a_table_need_no_header(tmp_path, cache):
    raw = Fetch(url=str(write(tmp_path / "a.csv", ",flow\n2020-01-02,2\n2020-01-01,1\n")))
    assert opened(raw, cache).flow.sel(time="2020-01-02") == 2


def test_dates_in_a_table_of_samples_label_its_rows(tmp_path, cache):
    np.save(tmp_path / "x.npy", np.arange(3.0))
    write(tmp_path / "y.csv", "taken,label\n2020-01-01,0\n2020-01-02,1\n2020-01-03,0\n")
    raw = Fetch(url=[str(tmp_path / "x.npy"), str(tmp_path / "y.csv")], select={"taken": {"start": "2020-01-02"}})
    assert opened(raw, cache).x.values.tolist() == [1, 2]
