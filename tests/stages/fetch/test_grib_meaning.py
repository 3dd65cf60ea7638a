"""GRIB's scanning modes, levels, products, and headers that would end the process."""

import eccodes
import numpy as np
import pytest
from sources import opened

from pipeline import DataError, Storage, plan
from stages import Fetch, Resample

CORNER = {"latitudeOfFirstGridPointInDegrees": 50, "longitudeOfFirstGridPointInDegrees": 10}
PLAIN = CORNER | {"Ni": 3, "Nj": 2, "latitudeOfLastGridPointInDegrees": 49, "longitudeOfLastGridPointInDegrees": 12}
PLAIN |= {"iDirectionIncrementInDegrees": 1, "jDirectionIncrementInDegrees": 1}


def message(values, grid=PLAIN, sample="GRIB2", **keys):
    handle = eccodes.codes_grib_new_from_samples(sample)
    for key, value in {"centre": 7, "dataDate": 20200101, "dataTime": 0, **grid, **keys, "bitsPerValue": 16}.items():
        eccodes.codes_set(handle, key, value)
    eccodes.codes_set_values(handle, np.array(np.broadcast_to(values, 6), "f8"))
    return eccodes.codes_get_message(handle)


def fetch(path, *messages, **fields):
    path.write_bytes(b"".join(messages))
    return Fetch(url=str(path), **fields)


def test_a_reduced_grids_rings_count_by_their_gaussian_weights(tmp_path, cache):
    handle = eccodes.codes_grib_new_from_samples("reduced_gg_pl_32_grib2")
    counts = eccodes.codes_get_array(handle, "pl")
    weights = opened(fetch(tmp_path / "a.grib", eccodes.codes_get_message(handle)), cache).area_weight
    expected = np.repeat(np.polynomial.legendre.leggauss(64)[1] / counts, counts)
    # Next to a pole, a ring's area is a little more than its weight in the quadrature.
    np.testing.assert_allclose(weights, expected / expected.max(), atol=0.015)


@pytest.mark.parametrize(
    ("keys", "stored"),
    [
        ({"alternativeRowScanning": 1}, [0, 1, 2, 5, 4, 3]),
        ({"jPointsAreConsecutive": 1}, [0, 3, 1, 4, 2, 5]),
        ({"jPointsAreConsecutive": 1, "alternativeRowScanning": 1}, [0, 3, 4, 1, 2, 5]),
    ],
)
def test_every_order_of_points_gives_one_grid(tmp_path, cache, keys, stored):
    data = opened(fetch(tmp_path / "a.grib2", message(stored, **keys)), cache)
    np.testing.assert_allclose(data.t[0], [[0, 1, 2], [3, 4, 5]], atol=1e-3)
    assert (data.latitude.values.tolist(), data.longitude.values.tolist()) == ([50, 49], [10, 11, 12])


def test_a_polar_grid_is_the_same_from_its_opposite_corner(tmp_path, cache):
    """ecCodes places the points of the grid that is scanned in the usual way."""
    polar = {"gridDefinitionTemplateNumber": 20, "shapeOfTheEarth": 6, "Nx": 3, "Ny": 2, "LaDInDegrees": 60}
    polar |= {"orientationOfTheGridInDegrees": 0, "DxInMetres": 200000, "DyInMetres": 150000}
    usual = opened(fetch(tmp_path / "a.grib2", message(0, polar | CORNER, jScansPositively=1)), cache)
    last = dict(zip(CORNER, (usual.latitude.values[-1, -1], usual.longitude.values[-1, -1]), strict=True))
    turned = opened(
        fetch(tmp_path / "b.grib2", message(0, polar | last, jScansPositively=0, iScansNegatively=1)), cache
    )
    for name in ("latitude", "longitude"):
        np.testing.assert_allclose(turned[name][::-1, ::-1], usual[name], atol=1e-4)
    assert "scanned westwards" in str(Fetch.inspect({"url": str(tmp_path / "b.grib2")}, Storage())["traits"])


def test_levels_keep_their_fractions(tmp_path, cache):
    height = {"typeOfFirstFixedSurface": 103, "scaleFactorOfFirstFixedSurface": 1}
    raw = fetch(tmp_path / "a.grib2", *(message(1, **height, scaledValueOfFirstFixedSurface=v) for v in (305, 309)))
    assert opened(raw, cache).heightAboveGround.values.tolist() == [30.5, 30.9]
    assert "heightAboveGround 30.5" in str(Fetch.inspect({"url": raw.url}, Storage())["traits"])


def test_products_of_one_quantity_are_variables_of_their_own(tmp_path, cache):
    derived = [message(v, productDefinitionTemplateNumber=2, derivedForecast=code) for v, code in ((280, 0), (2, 4))]
    chance = {"productDefinitionTemplateNumber": 5, "probabilityType": 1, "scaleFactorOfUpperLimit": 0}
    chances = [message(v, **chance, scaledValueOfUpperLimit=limit) for v, limit in ((80, 273), (10, 300))]
    data = opened(fetch(tmp_path / "a.grib2", *derived, *chances, units={"t_mean": "degC", "t_spread": "degC"}), cache)
    found = {name: (round(float(array.mean()), 2), array.attrs["units"]) for name, array in data.items()}
    assert found == {
        "t_mean": (6.85, "degC"),
        "t_spread": (2, "degC"),
        "t_probability_above_273": (80, "%"),
        "t_probability_above_300": (10, "%"),
    }


def test_a_maximum_belongs_to_the_day_that_it_covers(tmp_path, cache):
    period = {"productDefinitionTemplateNumber": 8, "stepType": "max"}
    maxima = [message(value, **period, stepRange=f"{12 * i}-{12 * i + 12}") for i, value in enumerate([1, 5, 2, 3])]
    days = opened(Resample(input=fetch(tmp_path / "a.grib2", *maxima), every="1 day", how="max"), cache)
    assert days.to_dataarray()[0, :, 0, 0].values.tolist() == [5, 3]


@pytest.mark.parametrize("kind", ["avg", "max", "min"])
def test_means_and_extremes_over_unequal_periods_are_warned_of(tmp_path, cache, kind):
    """GFS starts its periods anew every six hours."""
    period = {"productDefinitionTemplateNumber": 8, "stepType": kind}
    messages = [message(1, **period, stepRange=hours) for hours in ("0-3", "0-6", "6-9", "6-12")]
    with pytest.warns(UserWarning, match="is taken over 3 to 6 hours"):
        plan(fetch(tmp_path / "a.grib2", *messages), cache=cache)


@pytest.mark.parametrize("along_grid", [0, 1])
def test_a_wind_along_a_projected_grid_is_marked(tmp_path, cache, along_grid):
    polar = {"gridDefinitionTemplateNumber": 20, "shapeOfTheEarth": 6, "Nx": 3, "Ny": 2, "LaDInDegrees": 60}
    polar |= {"DxInMetres": 200000, "DyInMetres": 150000, "resolutionAndComponentFlags": 8 * along_grid}
    wind = message(1, polar | CORNER, parameterCategory=2, parameterNumber=2)
    assert opened(fetch(tmp_path / "a.grib2", wind), cache).u.attrs.get("GRIB_uvRelativeToGrid", 0) == along_grid


@pytest.mark.parametrize(("sample", "place", "byte"), [("GRIB1", 25, 17), ("GRIB1", 48, 191), ("GRIB2", 126, 255)])
def test_a_damaged_header_is_an_error_that_names_the_file(tmp_path, cache, sample, place, byte):
    damaged = bytearray(message(1, sample=sample, centre=98, step=6))
    damaged[place] = byte
    with pytest.raises(DataError, match=r"a.grib: the message at byte 0 has a damaged header"):
        plan(fetch(tmp_path / "a.grib", damaged), cache=cache)
