import os
import zipfile

import netCDF4
import numpy as np
import pytest
import xarray as xr
from helpers import shared, weather, write_files

from pipeline import ConfigError, DataError, Storage, events, run
from stages import Fetch
from stages.sources.files import expand


def fetched(cache, url, storage=None, **fields):
    return run(Fetch(url=url, **fields), cache=cache, storage=storage).open().load()


@pytest.mark.parametrize("unlimited", [[], ["time"]])
@pytest.mark.parametrize(
    "form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA", "NETCDF4", "NETCDF4_CLASSIC"]
)
def test_netcdf_equals_what_the_reference_library_reads(tmp_path, cache, form, unlimited):
    data = weather(11, lat=3, lon=5)
    data["count"] = (data.air > 278).astype("int16").transpose("time", "lon", "lat")  # 30 bytes a record: padded
    data["height"] = data.air.isel(time=0, drop=True).astype("float64")
    data.to_netcdf(
        tmp_path / "a.nc", format=form, engine="netcdf4", unlimited_dims=unlimited, encoding={"time": {"dtype": "f8"}}
    )
    found = fetched(cache, tmp_path / "a.nc", partition_rows=4)
    xr.testing.assert_equal(found, xr.open_dataset(tmp_path / "a.nc", engine="netcdf4"))
    assert found.air.attrs == {"units": "K"}


def test_lone_record_variable_is_not_padded(tmp_path, cache):
    values = np.arange(12, dtype="int16").reshape(4, 3)
    xr.Dataset({"v": (("step", "x"), values)}).to_netcdf(
        tmp_path / "a.nc", format="NETCDF3_CLASSIC", unlimited_dims=["step"]
    )
    np.testing.assert_array_equal(fetched(cache, tmp_path / "a.nc").v, values)


@pytest.mark.parametrize("version", [2, 3])
def test_packed_zarr_with_missing_values(tmp_path, cache, version):
    data = weather().where(lambda d: d.air < 287)
    data["wind"] = data.air - 280
    encoding = {
        "air": {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -32767, "chunks": (7, 2, 4)},
        "wind": {"_FillValue": -999.0},
    }
    data.to_zarr(tmp_path / "a.zarr", zarr_format=version, encoding=encoding, consolidated=False)
    xr.testing.assert_allclose(
        fetched(cache, tmp_path / "a.zarr"), xr.open_zarr(tmp_path / "a.zarr", consolidated=False), rtol=1e-7
    )


@pytest.mark.parametrize("form", ["NETCDF3_64BIT", "NETCDF4"])
def test_glob_on_s3_is_ordered_by_time(tmp_path, cache, bucket, form):
    for name, start in (("b", 0), ("c", 8), ("a", 16)):
        weather(8, start).to_netcdf(tmp_path / f"{name}.nc", format=form)
        bucket.upload(tmp_path / f"{name}.nc")
    xr.testing.assert_equal(fetched(cache, f"{bucket.url}/*.nc", bucket.storage, partition_rows=5), weather(24))


def test_zarr_on_s3(tmp_path, cache, bucket):
    weather().to_zarr(tmp_path / "a.zarr", zarr_format=2)
    xr.testing.assert_equal(fetched(cache, bucket.upload(tmp_path / "a.zarr"), bucket.storage), weather())


def test_any_fsspec_url(tmp_path, cache):
    write_files(tmp_path, 2)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ("air_0.nc", "air_1.nc"):
            archive.write(tmp_path / name, name)
    xr.testing.assert_equal(fetched(cache, f"zip://*.nc::{tmp_path}/all.zip"), weather(16))
    xr.testing.assert_equal(fetched(cache, f"file://{tmp_path}/air_*.nc"), weather(16))
    weather().to_zarr("memory://fetch/a.zarr", zarr_format=2)
    xr.testing.assert_equal(fetched(cache, "memory://fetch/a.zarr"), weather())


def test_each_file_is_unpacked_with_its_own_scale(tmp_path, cache):
    parts = [weather(4, 0), weather(4, 4) + 60]
    for i, (part, offset) in enumerate(zip(parts, (275, 335), strict=True)):
        encoding = {
            "air": {"dtype": "int16", "scale_factor": 0.001 * (i + 1), "add_offset": offset, "_FillValue": -32767}
        }
        part.air.attrs["units"] = "K"
        part.to_netcdf(tmp_path / f"{i}.nc", encoding=encoding)
    np.testing.assert_allclose(fetched(cache, tmp_path / "*.nc").air, xr.concat(parts, "time").air, atol=0.0011)


def test_flipped_rounded_grid_and_another_time_name(tmp_path, cache):
    data = weather(8).assign_coords(lat=lambda d: d.lat + 0.1)
    data.isel(time=slice(4)).to_netcdf(tmp_path / "a.nc")
    later = data.isel(time=slice(4, None), lat=slice(None, None, -1)).rename(time="valid_time")
    later.assign_coords(lat=later.lat.astype("float32")).to_netcdf(tmp_path / "b.nc")
    xr.testing.assert_equal(fetched(cache, tmp_path / "*.nc"), data)


def test_unwritten_cells_and_values_out_of_range_are_missing(tmp_path, cache):
    weather(4).drop_vars("air").to_netcdf(tmp_path / "a.nc")
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file.createVariable("unfinished", "f4", ("time",))[:3] = [1, 2, 3]
        ranged = file.createVariable("ranged", "f4", ("time",))
        ranged[:] = [0, 0.1, 7, -1]
        ranged.valid_range = np.array([0, 0.1])
    found = fetched(cache, tmp_path / "a.nc")
    np.testing.assert_array_equal(found.unfinished, [1, 2, 3, np.nan])
    np.testing.assert_array_equal(found.ranged, np.float32([0, 0.1, np.nan, np.nan]))


def test_zarr2_zero_fill_must_be_explained(tmp_path, cache):
    xr.Dataset({"tp": ("time", [0.0, 2.0])}).to_zarr(
        tmp_path / "a.zarr", zarr_format=2, encoding={"tp": {"_FillValue": 0}}
    )
    with pytest.raises(DataError, match=r"'tp'.*fill_value 0"):
        fetched(cache, tmp_path / "a.zarr")
    np.testing.assert_array_equal(fetched(cache, tmp_path / "a.zarr", fill_value="none").tp, [0, 2])
    np.testing.assert_array_equal(fetched(cache, tmp_path / "a.zarr", fill_value=0).tp, [np.nan, 2])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (
            weather(4, 3).map(lambda a: a.copy(data=a.values + 1), keep_attrs=True),
            r"a\.nc and .*b\.nc overlap at 2020-01-01T18",
        ),
        (weather(4, 6), r"no step at 2020-01-02T00:00:00(.|\n)*gaps: allow"),
        (weather(4, 4, lat=4), r"length of 'lat' is 5 in .*a\.nc, but 4 in .*b\.nc"),
        (weather(4, 4).assign_coords(lon=np.arange(6.0)), r"step 1 of 'lon' is 60"),
        (weather(4, 4).rename(air="t"), r"'air' is present in .*a\.nc, but absent in .*b\.nc"),
        (
            weather(4, 4).assign(air=lambda d: d.air.assign_attrs(units="degC")),
            r"unit of 'air' is 'K'.*'degC' in .*b\.nc",
        ),
        (weather(4, 4).convert_calendar("noleap"), r"calendar of 'time' is standard.*noleap"),
    ],
)
def test_files_that_disagree_are_refused(tmp_path, cache, second, message):
    weather(4).to_netcdf(tmp_path / "a.nc")
    second.to_netcdf(tmp_path / "b.nc")
    with pytest.raises(DataError, match=message):
        fetched(cache, tmp_path / "*.nc")


@pytest.mark.parametrize("form", ["NETCDF3_64BIT", "NETCDF4"])
def test_truncated_file_is_refused(tmp_path, cache, form):
    weather().to_netcdf(tmp_path / "cut.nc", format=form)
    os.truncate(tmp_path / "cut.nc", os.path.getsize(tmp_path / "cut.nc") - 200)
    with pytest.raises(DataError, match=r"cut\.nc.*truncated"):
        fetched(cache, tmp_path / "cut.nc")


def test_file_replaced_after_planning_is_not_cached_under_its_old_identity(tmp_path, cache):
    def replace(event):
        if isinstance(event, events.StageStarted):
            (weather(8) + 1).to_netcdf(tmp_path / "air_0.nc")

    with pytest.raises(DataError, match="changed since the run was planned"):
        run(Fetch(url=write_files(tmp_path, 1)), cache=cache, listeners=[replace])


def test_mistakes_name_the_remedy(tmp_path, cache):
    pattern = write_files(tmp_path, 1)
    with pytest.raises(ConfigError, match="did you mean 'air'"):
        fetched(cache, pattern, variables=["aire"])
    with pytest.raises(ConfigError, match="nothing matches"):
        fetched(cache, tmp_path / "*.nc4")


@pytest.mark.parametrize(
    "name",
    [
        "A1B_north_america.nc",
        "cmip6_canesm5_noleap/*.nc",
        "cmip6_miroc6_yearly/*.nc",
        "era5_newcds_tcw_2012.nc",
        "era5_zt_global.zarr",
        "ncep_air_temperature.zarr",
        "ncep_r1_hgt_1960_global.nc",
        "ostia_monthly.nc",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_real_files_equal_xarrays_reading(cache, name):
    folder = shared("data/weather")
    found = fetched(cache, folder / name)
    parts = [xr.open_dataset(path) for path in sorted(folder.glob(name))]
    expected = xr.concat(parts, "time", data_vars="minimal") if parts[1:] else parts[0]
    expected = expected.rename(valid_time="time") if "valid_time" in expected.dims else expected
    assert found.data_vars
    for variable, array in found.data_vars.items():
        written = expected[variable] < 9e36  # the MIROC files hold netCDF's default fill, which xarray leaves in
        np.testing.assert_allclose(array, expected[variable].where(written), rtol=2e-7)
        for dim in array.dims:
            np.testing.assert_array_equal(array[dim], expected[dim])


def test_immutable_source_is_not_touched_once_cached(tmp_path, cache):
    pattern = write_files(tmp_path / "data", 2)
    fetched(cache, pattern, immutable=True)
    (tmp_path / "data").rename(tmp_path / "gone")
    xr.testing.assert_equal(fetched(cache, pattern, immutable=True), weather(16))
    with pytest.raises(ConfigError, match="nothing matches"):
        fetched(cache, pattern)


def test_a_folder_stands_for_its_data_alone(tmp_path):
    data = ["a.zarr", "era5_zarr.json", "license_plate/1.png"]
    others = [".a.zarr.chunkline-x/zarr.json", "a.zarr/zarr.json", "LICENSE-CC.txt", "licenses/a.txt", "license.png"]
    for name in [*data[1:], *others]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    found = expand(Storage(), [Storage().stat(str(tmp_path))])
    assert [os.path.relpath(entry.url, tmp_path) for entry in found] == data
