"""Awkward but ordinary sources: the right values, or a message with the remedy."""

import functools
import http.server
import json
import os
import re
import runpy
import shutil
import threading
import urllib.parse

import cftime
import numpy as np
import pytest
import xarray as xr
import yaml
from helpers import cli, shared, weather, write, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import DataError, ShardedDataset, StorageError, run, times
from stages import Fetch, Merge, Normalize

# For each case of ../shared/make_awkward.py: the fields of fetch, and those that its error asks for.
PDE = {"dims": ["sample", "t", "x"], "coords": {"t": "t-coordinate", "x": "x-coordinate"}}
CASES = {
    **dict.fromkeys(["packed_per_file", "time_units_differ", "era5_old_and_new", "era5_expver_axis"], ({}, None)),
    **dict.fromkeys(["grid_rounded_and_flipped", "calendar_360_day", "undeclared_fill"], ({}, None)),
    **dict.fromkeys(["truncated_download", "offset_and_constant"], ({}, None)),
    "box_across_greenwich": ({"select": {"latitude": [35, 55], "longitude": [-70, 70]}}, None),
    "zarr2_zero_fill": ({}, {"fill_value": "none"}),
    "overlap_conflicts": ({}, {"overlap": "last"}),
    "missing_day": ({}, {"gaps": "allow"}),
    "units_differ": ({}, {"units": {"t2m": "K"}}),
    "pde_numbered_runs": (PDE, {"coords": {"t": "t-coordinate[:-1]", "x": "x-coordinate"}}),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fetched(cache, url, storage=None, **fields):
    return run(Fetch(url=url, **fields), cache=cache, storage=storage).open().load()


def awkward(name, folder):
    folder.mkdir()
    return runpy.run_path(str(shared("make_awkward.py")))[name](folder)


def check(found, answer):
    for name, expected in answer["variables"].items():
        values = found[name].values.astype("float64")
        assert [list(found[name].dims), list(values.shape)] == [expected["dims"], expected["shape"]]
        assert np.isnan(values).sum() == expected["missing"]
        means = np.array(expected["step_means"], float)
        np.testing.assert_allclose(values.reshape(len(values), -1).mean(axis=1), means, rtol=0, atol=expected["atol"])
        extremes = [np.nanmin(values), np.nanmax(values)]
        np.testing.assert_allclose(extremes, [expected["min"], expected["max"]], rtol=0, atol=expected["atol"])
    for name, labels in answer.get("coords", {}).items():
        np.testing.assert_allclose(found[name], labels)
    if "time" in answer:
        assert found.time.dt.strftime("%Y-%m-%dT%H:%M:%S").values.tolist() == answer["time"]
    if "latitude_means" in answer:
        np.testing.assert_allclose(found.t2m.mean(["time", "longitude"]), answer["latitude_means"])


@pytest.mark.parametrize("name", CASES)
def test_awkward_case(tmp_path, cache, name):
    expected, (fields, remedy) = awkward(name, tmp_path / "data"), CASES[name]
    if expected.get("outcome") != "error":
        check(fetched(cache, tmp_path / "data", **fields), expected)
        return
    with pytest.raises(DataError) as caught:
        fetched(cache, tmp_path / "data", **fields)
    assert all(word in str(caught.value) for word in [*expected["error_must_name"], *(remedy or ())])
    if remedy:
        check(fetched(cache, tmp_path / "data", **fields | remedy), expected["if_resolved"])
    if count := expected.get("if_resolved", {}).get("two_step_windows"):
        url = run(Fetch(url=tmp_path / "data", **fields | remedy), cache=cache).url
        assert sum(len(batch["index"]) for batch in ShardedDataset(url, window=2)) == count


def test_awkward_statistics(tmp_path, cache):
    expected = awkward("offset_and_constant", tmp_path / "data")["variables"]["sp"]
    found = run(Normalize(input=Fetch(url=tmp_path / "data")), cache=cache).open().load()
    assert found.sp.normalize_std == pytest.approx(expected["std"], rel=1e-9)
    assert np.isfinite(found.sp).all() and np.isfinite(found.lsm).all()


def test_awkward_atoms(tmp_path, cache):
    expected = awkward("atoms_type_maps", tmp_path / "data")["systems"]
    found = fetched(cache, tmp_path / "data", format="deepmd")
    for name, answer in expected.items():
        own = found.isel(frame=found.system.str.endswith(name).values)
        own = own.isel(atom=own["mask"].values[0])
        check(own, answer)
        assert [found.type.classes[number] for number in own.type.values[0]] == answer["elements"]
        assert own.virial.notnull().all() == answer["has_virial"]


def levels(rows=8):
    air = weather(rows).air
    t = xr.concat([air, air - 20, air - 40], xr.DataArray([850, 500, 250], dims="level", name="level"))
    return xr.Dataset({"t": t, "q": t / 1000}).transpose("time", ...)


@pytest.mark.parametrize("scalar", [False, True])
def test_files_split_by_time_variable_and_level(tmp_path, cache, scalar):
    data = levels()
    for name in data:
        for level in range(3):
            for day in (1, 0):
                part = data[[name]].isel(time=slice(4 * day, 4 * day + 4), level=level if scalar else [level])
                part.to_netcdf(tmp_path / f"{name}{level}{1 - day}.nc", format="NETCDF3_64BIT")
    (land := (data.t[0, 0] > 275).astype("int8").reset_coords(drop=True).rename("land")).to_netcdf(tmp_path / "land.nc")
    expected = data.assign(land=land).sortby("level")
    xr.testing.assert_equal(fetched(cache, tmp_path / "*.nc", partition_rows=3), expected)
    (tmp_path / "q10.nc").unlink()
    with pytest.raises(DataError, match=r"'q' at level 500 .* no other file has it at 2020-01-02T00"):
        fetched(cache, tmp_path / "*.nc")
    found = fetched(cache, tmp_path / "*.nc", select={"level": [850, 250], "lat": [20, 60]})
    xr.testing.assert_equal(found, expected.sel(level=[850, 250], lat=slice(60, 20)))


def test_scalar_times_equal_repeats_and_static_fields(tmp_path, cache):
    data = weather(6)
    data.isel(time=[2, 0, 1, 2, 3]).to_netcdf(tmp_path / "a.nc")
    for step in (3, 4, 5):
        data.isel(time=step).to_netcdf(tmp_path / f"b{step}.nc")
    data.isel(time=[0]).rename(air="land").to_netcdf(tmp_path / "c.nc")
    with pytest.raises(DataError, match="static"):
        fetched(cache, tmp_path / "*.nc")
    found = fetched(cache, tmp_path / "*.nc", static=["land"], partition_rows=2)
    xr.testing.assert_equal(found, data.assign(land=data.air.isel(time=0, drop=True)))


@pytest.mark.parametrize(
    ("attrs", "values", "expected"),
    [
        ({"units": "months since 1960-01-01"}, [0.5, 1.5, 2.5], ["1960-01-16T12", "1960-02-15T12", "1960-03-16T12"]),
        ({"units": "years since 2299-7-1"}, [0, 1, 2], ["2299-07-01T00", "2300-07-01T00", "2301-07-01T00"]),
        ({"units": "day as %Y%m%d.%f"}, [20000228.5, 20000229.5], ["2000-02-28T12", "2000-02-29T12"]),
        ({"units": "days since 1900-02-28", "calendar": "julian"}, [0, 1], ["1900-02-28T00", "1900-02-29T00"]),
        ({"units": "days since 2001-02-28", "calendar": "366_day"}, [0, 1], ["2001-02-28T00", "2001-02-29T00"]),
        ({"units": "days since 0850-02-28", "calendar": "NOLEAP"}, [0, 1], ["0850-02-28T00", "0850-03-01T00"]),
    ],
)
def test_calendars_and_odd_units(tmp_path, cache, attrs, values, expected):
    xr.Dataset({"v": ("time", np.ones(len(values)))}, {"time": ("time", values, attrs)}).to_netcdf(tmp_path / "a.nc")
    assert fetched(cache, tmp_path / "a.nc").time.dt.strftime("%Y-%m-%dT%H").values.tolist() == expected


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    calendar=st.sampled_from(["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]),
    unit=st.sampled_from(["days", "hours", "seconds"]),
    year=st.integers(900, 5000),
    values=st.lists(st.integers(-(10**5), 10**6), min_size=1, max_size=4),
)
def test_times_equal_cftimes(calendar, unit, year, values):
    units = f"{unit} since {year:04}-03-01 06:00"
    ticks, found = times.cf_to_ticks(np.array(values), {"units": units, "calendar": calendar})
    expected = [date.isoformat() for date in cftime.num2date(values, units, calendar)]
    assert [times.format_tick(tick, found) for tick in ticks] == expected


def test_wrong_time_units_can_be_corrected(tmp_path, cache):
    xr.Dataset({"v": ("time", [1, 2])}, {"time": ("time", [0, 1], {"units": "days since start"})}).to_netcdf(
        tmp_path / "a.nc"
    )
    with pytest.raises(DataError, match=r"days since start(.|\n)*attrs"):
        fetched(cache, tmp_path / "a.nc")
    found = fetched(cache, tmp_path / "a.nc", attrs={"time": {"units": "days since 2000-01-01"}})
    assert found.time.dt.day.values.tolist() == [1, 2]


@pytest.mark.parametrize("dims", [("y", "x"), ("cell",)])
def test_curvilinear_and_unstructured_grids(tmp_path, cache, dims):
    lat, lon = (grid.reshape((4, 4) if dims[1:] else 16) for grid in np.mgrid[0:40:10, 340:380:10] % 360.0)
    data = xr.Dataset(
        {"v": (("time", *dims), np.stack([lat + lon, lat - lon]))}, {"lat": (dims, lat), "lon": (dims, lon)}
    )
    data.assign(lat_bnds=((*dims, "corner"), np.zeros((*lat.shape, 4)))).to_netcdf(tmp_path / "a.nc")
    found = fetched(cache, tmp_path / "a.nc")
    if dims == ("cell",):  # as a list of points, the grid needs its areas spelt out
        np.testing.assert_allclose(found.area_weight, np.cos(np.radians(lat)), rtol=1e-6)
        found = found.drop_vars("area_weight")
    xr.testing.assert_equal(found, data)
    box = fetched(cache, tmp_path / "a.nc", select={"lat": [25, 5], "lon": [-15, 5]})
    assert box.v[0].values.ravel().tolist() == [360, 10, 370, 20]


@pytest.mark.parametrize(("dtype", "marker"), [("f4", -9999), ("f4", 1e20), ("i2", -32767), ("u2", 65535)])
def test_undeclared_markers_are_counted_until_declared(tmp_path, cache, dtype, marker):
    xr.Dataset({"v": ("time", np.array([1, marker, 3, marker], dtype))}).to_netcdf(tmp_path / "a.nc")
    with pytest.warns(UserWarning, match=r"a\.nc: 2 of 4 values of 'v' are .*fill_value"):
        fetched(cache, tmp_path / "a.nc")
    np.testing.assert_array_equal(fetched(cache, tmp_path / "a.nc", fill_value=marker).v, [1, np.nan, 3, np.nan])


def test_markers_in_a_static_variable_are_reported_by_every_plan(tmp_path, cache):
    weather(4).assign(ground=("lat", [1.0, -9999, 3, -9999, 5])).to_netcdf(tmp_path / "a.nc")
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"a\.nc: 2 of 5 values of 'ground' are .*fill_value"):
            fetched(cache, tmp_path / "a.nc")


def test_a_changing_variable_is_not_static_in_any_unit(tmp_path, cache):
    weather(4).assign(skin=weather(4).air).to_netcdf(tmp_path / "a.nc")
    with pytest.raises(DataError, match="'skin' is declared static"):
        fetched(cache, tmp_path / "a.nc", static=["skin"], units={"skin": "degC"})


def test_a_later_end_or_a_changed_file_redoes_only_its_partitions(tmp_path, cache):
    pattern = write_files(tmp_path, 4)

    def work(end):
        return run(Fetch(url=pattern, select={"time": {"end": end}}, partition_rows=8), cache=cache).partitions

    assert work("2020-01-05") == {"computed": 3, "reused": 0}
    assert work("2020-01-08") == {"computed": 2, "reused": 2}
    (weather(8, 8).map(lambda a: a.copy(data=a.values + 1), keep_attrs=True)).to_netcdf(tmp_path / "air_1.nc")
    assert work("2020-01-08") == {"computed": 1, "reused": 3}


class Handler(http.server.BaseHTTPRequestHandler):
    """Files by range, under their own paths and as objects of Google Cloud Storage's JSON API."""

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        path = self.server.folder / urllib.parse.unquote(url.path).rpartition("/")[2]
        if not path.is_file():
            return self.send_error(404)
        body, status = path.read_bytes(), 200
        if "/storage/v1/" in url.path and "alt=media" not in url.query:
            fields = {"name": path.name, "bucket": "data", "size": str(len(body)), "generation": "1"}
            body = json.dumps({"kind": "storage#object", **fields}).encode()
        elif part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            body, status = body[int(part[1]) : int(part[2] or len(body)) + 1], 206
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", "1")
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(body)
        return None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.sent, server.url = tmp_path, 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=functools.partial(server.serve_forever, 0.05), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("form", ["NETCDF3_64BIT", "NETCDF4", "npy"])
def test_a_subset_of_a_remote_file_is_not_a_download(tmp_path, cache, web, form):
    data, path = weather(40, lat=300, lon=400), tmp_path / "air.bin"
    if form == "npy":
        with path.open("wb") as file:
            np.save(file, data.air)
        fields = {"dims": ["time", "lat", "lon"], "select": {"time": {"every": 20}, "lat": [0, 29]}}
    else:
        data.to_netcdf(path, format=form)
        fields = {"select": {"time": {"every": 20}, "lat": [70, float(data.lat[29])]}}
    np.testing.assert_array_equal(fetched(cache, f"{web.url}/air.bin", **fields).air, data.air[::20, :30])
    assert web.sent < path.stat().st_size / 5


def test_s3_profiles_and_anonymous_access(tmp_path, cache, bucket, monkeypatch):
    weather().to_netcdf(tmp_path / "a.nc")
    url, name = bucket.upload(tmp_path / "a.nc"), bucket.url.removeprefix("s3://")
    keys = "".join(f"{key.lower()} = {os.environ[key]}\n" for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(write(tmp_path / "credentials", f"[lab]\n{keys}")))
    public = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": ["s3:GetObject", "s3:ListBucket"]}
    public["Resource"] = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    def read(folder, **options):
        return fetched(cache / folder, url, {bucket.url: bucket.options | options})

    xr.testing.assert_equal(read("profile", profile="lab"), weather())
    with pytest.raises(StorageError, match="lba"):
        read("misspelt", profile="lba")
    with pytest.raises(StorageError, match=r"no credentials(.|\n)*anon: true"):
        read("nothing")
    bucket.fs.call_s3(
        "put_bucket_policy", Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [public]})
    )
    if not shutil.which("minio"):  # moto goes by the object's own grant, which MinIO does not have
        bucket.fs.call_s3("put_object_acl", Bucket=name, Key="a.nc", ACL="public-read")
    xr.testing.assert_equal(read("anonymous", anon=True), weather())


def test_google_storage(tmp_path, cache, web, monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # it would ask Google for the bucket's kind
    weather().to_netcdf(tmp_path / "a.nc")
    storage = {"gs://data": {"token": "anon", "project": "none", "endpoint_url": web.url}}
    xr.testing.assert_equal(fetched(cache, "gs://data/a.nc", storage), weather())


def test_inspect_proposes_an_entry_that_runs(tmp_path):
    weather(4).to_netcdf(tmp_path / "a.nc")
    later = weather(4, 8)
    later.assign(air=(later.air - 273.15).assign_attrs(units="Celsius")).to_netcdf(tmp_path / "b.nc")
    reply = cli("inspect", tmp_path / "*.nc")
    assert reply.status == 0 and "no step at 2020-01-02T00" in reply.out and "'Celsius' in" in reply.out
    entry = reply.out[reply.out.index("stages:") :]
    assert yaml.safe_load(entry)["stages"]["raw"]["units"] == {"air": "K"}
    url = cli("run", write(tmp_path / "catalog.yaml", entry), "--json").stages["raw"]["url"]
    np.testing.assert_allclose(xr.open_zarr(url).air[4:], later.air, atol=1e-4)
    (tmp_path / "c.nc").touch()
    reply = cli("inspect", tmp_path / "*.nc")
    assert reply.status == 1 and "c.nc: it is empty" in reply.out


def test_a_grid_shifted_by_a_step_is_not_a_rounded_one(tmp_path, cache):
    for day in (0, 1):
        north = 5_400_000.0 + 2 * (np.arange(3) + day)
        data = xr.Dataset({"v": (("time", "y"), np.ones((1, 3)))}, {"time": [day], "y": north})
        data.to_netcdf(tmp_path / f"{day}.nc")
    with pytest.raises(DataError, match=r"step 0 of 'y' is 5400000\.0 .* but 5400002\.0"):
        fetched(cache, tmp_path / "*.nc")


@pytest.mark.parametrize(("origin", "dtype"), [(2_460_000.0, "f8"), (0.0, "f4")])
def test_merge_matches_undated_times_step_by_step(tmp_path, cache, origin, dtype):
    sources = []
    for name, steps, kind in (("a", np.arange(6), "f8"), ("b", np.arange(1, 7), dtype)):
        data = xr.Dataset({name: ("time", steps * 1.0)}, {"time": (origin + steps / 10).astype(kind)})
        data.to_netcdf(tmp_path / f"{name}.nc")
        sources.append(Fetch(url=tmp_path / f"{name}.nc"))
    found = run(Merge(of=sources, join="inner"), cache=cache).open()
    assert found.a.values.tolist() == found.b.values.tolist() == [1, 2, 3, 4, 5]


def test_a_whole_turn_of_longitude_written_backwards(tmp_path, cache):
    weather().to_netcdf(tmp_path / "a.nc")
    assert fetched(cache, tmp_path / "a.nc", select={"lon": [360, 0]}).lon.values.tolist() == list(range(0, 360, 60))
