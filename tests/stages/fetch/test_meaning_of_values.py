"""Classes, directions, units, packing, tables' keys and codes, and formats that have no reader."""

import gzip

import numpy as np
import pytest
import xarray as xr
from helpers import cli, write
from sources import hours, netcdf, on_a_map, opened

from pipeline import Catalog, DataError, Storage, linear_conversion, packing, plan, quantities, run, same_unit
from stages import Fetch, Fill, Normalize, Regrid, Resample

COVER = {"flag_values": np.int8([13, 15, 17]), "flag_meanings": "urban ice water"}
WIND = {"standard_name": "wind_from_direction", "units": "degree"}


@pytest.mark.parametrize(
    ("attrs", "stored", "kind"),
    [
        ({"flag_masks": [1, 2]}, "u1", "class"),
        ({"standard_name": "land_binary_mask"}, "f4", "class"),
        ({"long_name": "land-sea mask"}, "i1", "class"),
        ({"units": "(Code table 4.201)"}, "f4", "class"),
        ({"start_index": 1}, "i4", "index"),
        ({"long_name": "Mean wave direction", "units": "Degree true"}, "f4", "direction"),
        ({"standard_name": "land_binary_mask", "units": "(0 - 1)"}, "f4", "measurement"),
        ({"flag_values": [251, 254], "scale_factor": 0.01, "units": "1"}, "u1", "measurement"),
        ({"long_name": "wave directional spread", "units": "degree"}, "f4", "measurement"),
        ({"long_name": "digital number"}, "u2", "measurement"),
    ],
)
def test_metadata_tells_the_kind(attrs, stored, kind):
    assert quantities.recognise(attrs, np.dtype(stored)) == kind


def test_normalize_scales_pixels_by_band_and_leaves_masks(tmp_path, cache):
    pixels = np.uint8([[[0, 2], [10, 30]], [[0, 2], [10, 30]]])
    mask = "sample x", np.int8([[0, 1], [1, 1]])
    url = netcdf(tmp_path / "a.nc", image=("sample band x", pixels), cover=(*mask, COVER), mask=mask)
    data = opened(Normalize(input=Fetch(url=url, kinds={"mask": "class"})), cache)
    assert data.image[0].values.tolist() == [[-1, 1], [-1, 1]]
    for name in ("cover", "mask"):
        np.testing.assert_array_equal(data[name].values, mask[1], strict=True)


def test_a_tasks_labels_are_not_scaled_and_cost_no_other_catalog_its_key(tmp_path):
    np.savez(tmp_path / "a.npz", image=np.ones((4, 2, 2)), y=np.float32([0, 1, 2, 1]))
    text = """
        stages:
          raw: {use: fetch, url: a.npz}
          named: {use: rename, input: raw, names: {y: label}}
          scaled: {use: normalize, input: named}
          model: {use: train, input: %s, task: classify, model: small_cnn, epochs: 1}
          new: {use: fetch, url: a.npz, variables: [y, image]}
          scores: {use: evaluate, input: model, data: new}
    """
    catalog = Catalog.load(write(tmp_path / "a.yaml", text % "scaled"))
    assert run(catalog["scaled"]).open().label.values.tolist() == [0, 1, 2, 1]
    assert run(catalog["new"]).open().y.attrs["quantity_kind"] == "class"
    unscaled = Catalog.load(write(tmp_path / "b.yaml", text % "named"))["raw"]
    alone = Fetch(url=str(tmp_path / "a.npz"))
    assert len({next(iter(plan(raw, cache=tmp_path / "c").values())).key for raw in (unscaled, alone)}) == 1


def test_resample_and_fill_heed_classes_and_directions(tmp_path, cache):
    cover = "time", np.int8([17, 13, 17, -1, 13, 13, 17, 15]), COVER | {"_FillValue": np.int8(-1)}
    wind = "time", np.float32([350, np.nan, 30, 10, 340, 20, 340, 20]), WIND
    raw = Fetch(url=netcdf(tmp_path / "a.nc", time=hours(range(0, 48, 6)), cover=cover, wind=wind))
    assert np.isnan(opened(Resample(input=raw, every="1 day"), cache).cover[0])
    days = opened(Resample(input=Fill(input=raw, method="linear"), every="1 day"), cache)
    assert days.cover.values.tolist() == [17, 13]
    np.testing.assert_allclose(days.wind, [10, 0], atol=1e-4)


def test_regrid_mixes_neither_classes_nor_the_ends_of_the_compass(tmp_path, cache):
    cover = np.int8([[13, 17, 13, 17, 15, 17]] * 2)
    wind = "time lat lon", np.float32([[[350, 30] * 3] * 2]), WIND
    raw = on_a_map(tmp_path / "a.nc", cover, [0, 1], range(6), COVER, wind=wind)
    coarse = opened(Regrid(input=raw, to={"lon": [1, 4]}, method="conservative"), cache)
    np.testing.assert_array_equal(coarse.v[0, 0], np.int8([13, 17]), strict=True)
    between = opened(Regrid(input=raw, to={"lon": [0.5, 3.6, 9]}), cache)
    np.testing.assert_allclose(between.v[0, 0], [13, 15, np.nan])
    assert between.wind[0, 0, 0] == pytest.approx(10)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("kg m**-2 s**-1", "Kg/m^2/s"),
        ("W/m²", "watt meter-2"),
        ("J kg-1", "m2 s-2"),
        ("m s⁻¹", "metres per second"),
        ("mm/hr", "h-1 mm"),
        ("mb", "100 Pa"),
        ("deg C", "Celsius"),
        ("kg kg-1", "1"),
    ],
)
def test_equal_units_are_equal_however_they_are_spelt(a, b):
    assert same_unit(a, b)


def test_unequal_units_convert_or_do_not():
    assert linear_conversion("degF", "K") == pytest.approx((5 / 9, 459.67 * 5 / 9), rel=1e-12)
    assert linear_conversion("kg m-2 s-1", "kg m-2 day-1") == pytest.approx((86400, 0))
    assert not same_unit("Pa", "hPa")
    assert [linear_conversion(*pair) for pair in [("s", "Hz"), ("degree", "%"), ("m", ""), ("m", "K")]] == [None] * 4


@pytest.mark.parametrize(
    ("attrs", "expected"),
    [
        ({"standard_name": "air_temperature_anomaly"}, 9),
        ({"cell_methods": "time: standard_deviation"}, 9),
        ({"long_name": "diurnal temperature range"}, 9),
        ({"long_name": "bias-corrected temperature"}, -450.67),
        ({"long_name": "anomaly", "units_metadata": "temperature: on_scale"}, -450.67),
    ],
)
def test_a_difference_of_temperatures_takes_no_offset(tmp_path, cache, attrs, expected):
    url = netcdf(tmp_path / "a.nc", time=hours([0]), v=("time", [5.0], {"units": "K", **attrs}))
    assert opened(Fetch(url=url, units={"v": "degF"}), cache).v.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("stored", "attrs", "expected"),
    [
        (np.uint8([156, 255, 1]), {"_Unsigned": "false", "_FillValue": np.uint8(255)}, [-100, np.nan, 1]),
        (np.int16([5000, 20000]), {"scale_factor": 0.01, "valid_range": [0.0, 10000.0]}, [50, np.nan]),
        (
            np.int16([-30000, 30000]),
            {"scale_factor": 7.312e-4, "add_offset": 40, "valid_range": [0.0, 1e4]},
            [18.064, 61.936],
        ),
        (np.int16([-999, 7]), {"missing_value": "-999s", "scale_factor": "0.5f"}, [np.nan, 3.5]),
        (np.int16([-6, 7]), {"valid_range": "[-5 to 100]", "missing_value": "none"}, [np.nan, 7]),
    ],
)
def test_packing_is_read_as_its_writer_meant(stored, attrs, expected):
    np.testing.assert_allclose(packing.Packing.of(stored.dtype, attrs).decode(stored), expected, rtol=1e-6)


def test_packing_in_words_is_refused_by_name(tmp_path, cache):
    url = netcdf(tmp_path / "a.nc", time=hours([0]), v=("time", [1], {"scale_factor": "tenths"}))
    with pytest.raises(DataError, match=r"a.nc: 'v': its attribute scale_factor is the text 'tenths'"):
        plan(Fetch(url=url), cache=cache)


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["aa", "bb", "cc"], "id,specimen,label\n1,cc,7\n2,aa,5\n3,bb,6"),
        (["aa", "bb", "cc"], ",label\ncc,7\naa,5\nbb,6"),
        (["0", "1", "2"], ",label\n2,7\n0,5\n1,6"),
        (["0", "1", "2"], ",nr,label\n1,2,7\n2,0,5\n0,1,6"),
        (["aa", "bb", "cc"], "id,filename,label\n1,cc.npy,7\n2,aa.npy,5\n3,bb.npy,6"),
        (["4", "17", "30"], "label,nr\n7,30\n5,4\n6,17"),
        (["001", "002", "003"], "slide,label\n003,7\n001,5\n002,6\n004,9"),
        (["2020-01-01", "2020-01-02", "2020-01-03"], "day,label\n2020-01-03,7\n2020-01-01,5\n2020-01-02,6"),
    ],
)
@pytest.mark.filterwarnings("error:.*first column", "ignore:1 samples")
def test_the_column_that_holds_the_files_names_is_the_key(tmp_path, cache, names, text):
    for name in names:
        np.save(tmp_path / f"{name}.npy", np.ones(2))
    url = [str(tmp_path / "*.npy"), str(write(tmp_path / "labels.csv", text))]
    assert opened(Fetch(url=url, stack=True), cache).label.values.tolist() == [5, 6, 7]


def test_codes_stay_text(tmp_path, cache):
    text = "county,label,size\n001,1.1,1.1\n01,1.10,1.10\n12,1.2,1.2\n"
    data = opened(Fetch(url=str(write(tmp_path / "a.csv", text))), cache)
    assert (data.county.attrs["classes"], data.label.attrs["classes"]) == (["001", "01", "12"], ["1.1", "1.10", "1.2"])
    assert data["size"].values.tolist() == [1.1, 1.1, 1.2]


@pytest.mark.parametrize(
    ("name", "content", "form"),
    [
        ("a.vtu", b'<?xml version="1.0"?>\n<VTKFile type="UnstructuredGrid">', "a VTK file"),
        ("a.vtk", b"# vtk DataFile Version 3.0\nmesh\nASCII\n", "a VTK file"),
        ("a.mgh.gz", gzip.compress(b"NRRD0004\ntype: float\n", mtime=0), "an NRRD volume"),
        ("a.parquet", b"PAR1\x15\x04", "a Parquet table"),
        ("a.kml", b'<?xml version="1.0"?><kml></kml>', "XML with the root <kml>"),
    ],
)
def test_a_format_without_a_reader_is_named(tmp_path, name, content, form):
    (tmp_path / name).write_bytes(content)
    (problem,) = Fetch.inspect({"url": str(tmp_path / name)}, Storage())["problems"]
    assert form in problem["message"] and "add a reader" in problem["fix"] and "download" not in problem["fix"]


def test_inspect_says_what_it_has_understood(tmp_path):
    lon = np.r_[0:31:10, 330:351:10]
    time = {"time": hours([6], bounds="b"), "b": ("time two", [[0, 6]])}
    raw = on_a_map(tmp_path / "a.nc", np.full((2, 7), 13, "i1"), [0, 1], lon, COVER, **time)
    said = cli("inspect", raw.url).out
    for trait in ("'v' holds class codes", "covers the period that ends at its time", "stored in two pieces"):
        assert trait in said


def test_inspect_tells_of_spellings_origins_and_codes(tmp_path):
    for step, unit in enumerate(["m/s", "m s-1"]):
        time = hours([step], units="hours since 2020-01-01 06")
        netcdf(tmp_path / f"{step}.nc", time=time, v=("time", [1.0 + step], {"units": unit}))
    said = cli("inspect", str(tmp_path / "*.nc")).out
    assert "read as 06:00" in said and "as 'm/s' and as 'm s-1'" in said
    (tmp_path / "a.csv").write_text("zone,size\n001,1\n010,2\n")
    assert "'zone' holds codes that look like numbers" in cli("inspect", str(tmp_path / "a.csv")).out


def test_data_in_memory_is_heeded_too(cache):
    data = xr.Dataset({"cover": (("sample", "x"), np.int8([[13, 17]]), COVER)})
    assert opened(Normalize(input=data), cache).cover.values.tolist() == [[13, 17]]
