"""Projections, areas, longitudes, groups, stations and meshes."""

import netCDF4
import numpy as np
import pyproj
import pytest
import xarray as xr
from helpers import shared
from scipy.spatial import SphericalVoronoi
from sources import EAST, NORTH, characters, hours, netcdf, on_a_map, opened, put

from pipeline import Context, DataError, Storage, Surveyor, run
from stages import Concat, Derive, Evaluate, Fetch, Merge, Normalize, Regrid, Rename, Select
from stages.coordinates.areas import cosine_on


def scene(path, step, mapping):
    axes = {"y": ("y", [5300010.0, 5300000.0]), "x": ("x", [400000.0, 400010.0])}
    red = "time y x", np.ones((1, 2, 2), "f4"), {"grid_mapping": "crs"}
    return Fetch(url=netcdf(path, time=hours([step]), **axes, crs=("", np.int32(0), mapping), red=red))


def test_a_projection_is_kept_and_compared_by_where_it_puts_points(tmp_path, cache):
    zone = pyproj.CRS("EPSG:32632")
    first = scene(tmp_path / "a.nc", 0, {"crs_wkt": zone.to_wkt()})
    scene(tmp_path / "b.nc", 1, {key: value for key, value in zone.to_cf().items() if key != "crs_wkt"})
    data = opened(Fetch(url=str(tmp_path / "[ab].nc")), cache)
    assert pyproj.CRS.from_cf(data[data.red.attrs["grid_mapping"]].attrs) == zone
    other = scene(tmp_path / "c.nc", 1, pyproj.CRS("EPSG:32633").to_cf())
    with pytest.raises(DataError, match="the grid mapping has"):
        run(Concat(of=[first, other]), cache=cache)


def test_a_projection_may_be_only_a_code_or_a_line_for_proj(tmp_path, cache):
    scene(tmp_path / "a.nc", 0, {"epsg_code": "EPSG:32632"})
    scene(tmp_path / "b.nc", 1, {"proj4_params": "+proj=utm +zone=32 +datum=WGS84"})
    scene(tmp_path / "c.nc", 2, {"epsg_code": 32633})
    assert "crs" in opened(Fetch(url=str(tmp_path / "[ab].nc")), cache).coords
    assert "crs" not in opened(scene(tmp_path / "plain.nc", 0, {"epsg_code": "EPSG:4326"}), cache).coords
    with pytest.raises(DataError, match=r"the grid mapping is epsg_code EPSG:32632 in .*a.nc, but epsg_code 32633"):
        run(Fetch(url=str(tmp_path / "[ac].nc")), cache=cache)


def mae(folder, cache, error, dims, grid, attrs=(), **fields):
    """Of a stored forecast that has this error."""
    stages = []
    for name, values in {"forecast": error, "truth": 0 * error}.items():
        url = netcdf(folder / f"{name}.nc", time=hours([0]), **grid, v=(f"time {dims}", np.float32([values]), attrs))
        stages.append(Fetch(url=url, variables=["v"], **fields))
    return run(Evaluate(input=stages[0], data=stages[1], metrics=["mae"]), cache=cache).metrics["v/mae"]


def test_scores_weigh_cells_by_their_measure_or_by_the_users_weights(tmp_path, cache):
    grid = {"lat": ("cell", [0.0, 60.0], NORTH), "area": ("cell", [1e9, 3e9]), "people": ("cell", [9, 1])}
    error, attrs = np.array([1.0, 0.0]), {"cell_measures": "area: area", "coordinates": "lat"}
    assert mae(tmp_path, cache, error, "cell", grid, attrs) == pytest.approx(0.25)
    assert mae(tmp_path, cache, error, "cell", grid, attrs, weights="people") == pytest.approx(0.9)


def test_areas_in_another_file_are_used_or_asked_for(tmp_path, cache):
    with pytest.warns(UserWarning, match="count alike, because their areas, 'area', are not in its source"):
        assert mae(tmp_path, cache, np.array([1.0, 0]), "cell", {}, {"cell_measures": "area: area"}) == 0.5
    areas = netcdf(tmp_path / "fx.nc", area=("cell", [1.0, 3.0], {"standard_name": "cell_area"}))
    forecast, truth = (Fetch(url=[str(tmp_path / n), areas], variables=["v"]) for n in ("forecast.nc", "truth.nc"))
    assert run(Evaluate(input=forecast, data=truth, metrics=["mae"]), cache=cache).metrics["v/mae"] == pytest.approx(
        0.25
    )


def test_bounds_give_the_areas_of_an_uneven_grid(tmp_path, cache):
    edges = np.array([0.0, 10, 30, 90])
    lat = "lat", [5.0, 20, 60], NORTH | {"bounds": "edges"}
    bounds = {"lat": lat, "edges": ("lat two", np.c_[edges[:-1], edges[1:]])}
    grid = {**bounds, "lon": ("lon", [0.0, 10], EAST)}
    assert mae(tmp_path, cache, np.array([[0.0, 0], [0, 0], [1, 1]]), "lat lon", grid) == pytest.approx(
        0.5
    )  # 1 - sin 30
    raw = Fetch(url=str(tmp_path / "forecast.nc"))
    halves = opened(Regrid(input=raw, to={"lat": [15, 45]}, method="conservative"), cache)
    np.testing.assert_allclose(halves.v[0, :, 0], [0, 1], atol=1e-6)
    renamed = Rename(input=raw, names={"lat": "latitude"})
    halves = opened(Regrid(input=renamed, to={"latitude": [15, 45]}, method="conservative"), cache)
    np.testing.assert_allclose(halves.v[0, :, 0], [0, 1], atol=1e-6)


def test_corners_give_the_areas_of_unstructured_cells(tmp_path, cache):
    """An octant of the globe, and a third of it, in radians."""
    corners = {"clat": [[0, 0, 90], [0, 0, 90]], "clon": [[0, 90, 0], [90, 120, 90]]}
    grid = {}
    for name, word in {"clat": "latitude", "clon": "longitude"}.items():
        attrs = {"standard_name": word, "units": "radian", "bounds": f"{name}_vertices"}
        grid[name] = "cell", np.radians(corners[name]).mean(axis=1), attrs
        grid[f"{name}_vertices"] = "cell nv", np.radians(corners[name])
    assert mae(tmp_path, cache, np.array([1.0, 0]), "cell", grid, {"coordinates": "clat clon"}) == pytest.approx(0.75)


@pytest.mark.parametrize("with_places", [True, False])
def test_a_projection_gives_the_areas_of_its_cells(tmp_path, cache, with_places):
    crs, metres = pyproj.CRS("+proj=stere +lat_0=90 +lat_ts=90 +R=6371000"), np.linspace(-6e6, 6e6, 41)
    lon, lat = pyproj.Proj(crs)(*np.meshgrid(metres, metres), inverse=True)
    grid = {name: (name, metres / 1000, {"units": "km"}) for name in "yx"}
    grid |= {"lat": ("y x", lat, NORTH), "lon": ("y x", lon, EAST)} if with_places else {"crs": ("", 0, crs.to_cf())}
    attrs = {"coordinates": "lat lon"} if with_places else {"grid_mapping": "crs"}
    areas = (1 + np.sin(np.radians(lat))) ** 2  # the map's scale is 2 / (1 + sin(latitude))
    expected = areas[lat > 65].sum() / areas.sum()
    assert mae(tmp_path, cache, 1.0 * (lat > 65), "y x", grid, attrs) == pytest.approx(expected, rel=0.003)


def octahedral(rings):
    """The points of ECMWF's grid with so many rings from a pole to the equator."""
    lat = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(2 * rings)[0]))[::-1]
    counts = 20 + 4 * np.r_[0:rings, rings - 1 : -1 : -1]
    return np.repeat(lat, counts), np.concatenate([np.arange(count) * 360 / count for count in counts])


def cells(lat, lon):
    return {"lat": ("cell", lat, NORTH), "lon": ("cell", lon, EAST)}


def test_a_reduced_gaussian_grid_has_the_areas_that_anemoi_gives_it(tmp_path, cache):
    """Anemoi takes those of a spherical Voronoi diagram."""
    lat, lon = octahedral(24)
    north, east = np.radians([lat, lon])
    points = np.c_[np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
    areas, is_polar = SphericalVoronoi(points).calculate_areas(), np.abs(lat) > 60
    found = mae(tmp_path, cache, 1.0 * is_polar, "cell", cells(lat, lon), {"coordinates": "lat lon"})
    assert found == pytest.approx(areas[is_polar].sum() / areas.sum(), rel=0.005)
    assert is_polar.mean() > 1.2 * found
    weights = opened(Fetch(url=str(tmp_path / "truth.nc")), cache).area_weight
    np.testing.assert_allclose(weights, areas / areas.max(), rtol=0.03)


def test_a_flattened_box_across_greenwich_counts_as_it_does_on_two_axes(tmp_path, cache):
    lon, lat = (own.ravel() for own in np.meshgrid([0.0, 10, 20, 340, 350], [70.0, 50, 30, 10]))
    found = mae(tmp_path, cache, 1.0 * (lat == 70), "cell", cells(lat, lon), {"coordinates": "lat lon"})
    assert found == pytest.approx(np.cos(np.radians(70)) / np.cos(np.radians([70, 50, 30, 10])).sum())


def test_scores_say_that_cells_count_alike_where_their_areas_are_not_known(tmp_path, cache):
    lon, lat = (own.ravel() for own in np.meshgrid([0.0, 10, 20, 30], [80.0, 70, 20, 10]))
    with pytest.warns(UserWarning, match="all points along 'cell' count alike"):
        assert mae(tmp_path, cache, 1.0 * (lat == 80), "cell", cells(lat, lon), {"coordinates": "lat lon"}) == 0.25


def test_a_loss_takes_the_latitudes_of_its_own_grid():
    data = xr.Dataset(coords={"coarse": ("coarse", [0.0, 40], NORTH), "lat": [0.0, 60]})
    np.testing.assert_allclose(cosine_on(data, ["lat"]), [1, 0.5])


def test_a_repeated_meridian_counts_once(tmp_path, cache):
    grid = {"lat": ("lat", [0.0], NORTH), "lon": ("lon", [-180.0, -90, 0, 90, 180], EAST)}
    assert mae(tmp_path, cache, np.array([[1.0, 0, 0, 0, 1]]), "lat lon", grid) == pytest.approx(0.25)
    box = Fetch(url=str(tmp_path / "forecast.nc"), select={"lon": [90, -90]})
    assert opened(box, cache).lon.values.tolist() == [90, 180, 270]


def test_derive_sets_the_weights(tmp_path, cache):
    raw = on_a_map(tmp_path / "a.nc", np.ones((2, 2)), [0, 60], [0, 10], land=("lat lon", [[1, 0], [1, 1]]))
    data = opened(Derive(input=raw, variables={"area_weight": "land * cos(radians(lat))"}), cache)
    np.testing.assert_allclose(data.coords["area_weight"], [[1, 0], [0.5, 0.5]], rtol=1e-6)


def test_regrid_hands_the_users_weights_to_the_cells_that_cover_them(tmp_path, cache):
    people = np.array([[1, 2, 0, 0], [3, 4, 0, 1], [0, 0, 5, 5], [0, 2, 5, 5]])
    raw = on_a_map(tmp_path / "a.nc", np.ones((4, 4)), [10, 30, 50, 70], [0, 90, 180, 270], people=("lat lon", people))
    coarse = Regrid(input=Fetch(url=raw.url, weights="people"), to={"lat": [20, 60], "lon": [45, 225]})
    np.testing.assert_allclose(opened(coarse, cache).area_weight, np.array([[10, 1], [2, 20]]) / 20, rtol=1e-6)


@pytest.mark.parametrize("method", ["bilinear", "conservative", "nearest"])
def test_a_box_across_greenwich_may_be_stored_in_two_pieces(tmp_path, cache, method):
    lon = np.r_[0:31:10, 330:351:10]
    raw = on_a_map(tmp_path / "a.nc", np.float32([(lon + 180) % 360 - 180] * 2), [0, 10], lon)
    data = opened(Regrid(input=raw, to={"lon": {"start": -20, "end": 60, "step": 10}}, method=method), cache)
    np.testing.assert_allclose(data.v[0, 0], [-20, -10, 0, 10, 20, 30, np.nan, np.nan, np.nan], atol=1e-5)


def test_a_pole_has_the_mean_of_the_row_around_it(tmp_path, cache):
    values = np.float32([[1, 2, 3, 6], [0, 0, 0, 0], [5, 5, 5, 5]])
    raw = on_a_map(tmp_path / "a.nc", values, [60, 0, -60], [0, 90, 180, 270])
    data = opened(Regrid(input=raw, to={"lat": [90, 75, -90]}), cache)
    np.testing.assert_allclose(data.v[0], [[3, 3, 3, 3], [2, 2.5, 3, 4.5], [5, 5, 5, 5]])


def test_a_group_sees_coordinates_in_its_parents_and_by_their_paths(tmp_path, cache):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        put(file, "time", *hours([0, 6]))
        put(file, "x", "x", [10.0, 20.0])
        put(file.createGroup("geo"), "lat", "x", [40.0, 50.0], NORTH)
        put(file.createGroup("product"), "ozone", "time x", np.eye(2), {"coordinates": "/geo/lat"})
    raw = Fetch(url=str(tmp_path / "a.nc"), format={"use": "netcdf4", "group": "product"}, select={"lat": [45, 55]})
    data = opened(raw, cache)
    assert (data.ozone.values.tolist(), data.x.values.tolist(), data.time.dtype.kind) == ([[0], [1]], [20], "M")


@pytest.mark.filterwarnings("ignore:Consolidated")
def test_a_zarr_group_sees_its_parents_coordinates(tmp_path, cache):
    root, child = xr.Dataset(coords={"lat": [40.0, 50.0]}), xr.Dataset({"ozone": (("sample", "lat"), np.eye(2))})
    xr.DataTree.from_dict({"/": root, "product": child}).to_zarr(tmp_path / "a.zarr")
    assert opened(Fetch(url=str(tmp_path / "a.zarr/product"), select={"lat": 50}), cache).ozone.shape == (2, 1)


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_stations_are_matched_by_their_names_in_files_and_in_stages(tmp_path, cache, form):
    def stations(name, step, variable, order, width):
        names = "site letters", characters(order, width), {"cf_role": "timeseries_id"}
        values = "time site", np.float32([[len(own) for own in order]])
        return Fetch(url=netcdf(tmp_path / name, form, time=hours([step]), station_name=names, **{variable: values}))

    first = stations("a.nc", 0, "flow", ["Ulm", "Bonn", "Mainz"], 5)
    stations("b.nc", 1, "flow", ["Mainz", "Ulm", "Bonn"], 8)
    joined = Fetch(url=str(tmp_path / "[ab].nc"), select={"site": ["Bonn", "Ulm"]})
    assert opened(joined, cache).flow.values.tolist() == [[4, 3], [4, 3]]
    merged = Merge(of=[first, stations("c.nc", 0, "level", ["Bonn", "Mainz", "Ulm"], 6)])
    assert opened(merged, cache).level.values.tolist() == [[3, 4, 5]]


def test_stations_that_are_numbered_in_another_order_are_not_joined_by_position(tmp_path, cache):
    for step, ids in enumerate([[11, 22, 33], [33, 22, 11]]):
        netcdf(tmp_path / f"{step}.nc", time=hours([step]), station_id=("site", ids), flow=("time site", [ids]))
    fields = {"url": str(tmp_path / "*.nc"), "variables": ["flow"]}
    with pytest.raises(DataError, match=r"'station_id' differs between .*\n.*coords: {site: station_id}"):
        run(Fetch(**fields), cache=cache)
    assert opened(Fetch(**fields, coords={"site": "station_id"}), cache).flow.values.tolist() == [[11, 22, 33]] * 2


def test_a_mesh_keeps_its_triangles_where_part_of_it_is_selected(cache):
    url = shared("data/mesh/ADH_SanDiego.nc")
    with netCDF4.Dataset(url) as file:
        corners = np.asarray(file["node_x"][:][file["face_node_connectivity"][:]])
    middle = float(np.median(corners))
    raw = Fetch(url=str(url), select={"time": {"every": 24}})
    west = Select(input=raw, where={"node_x": {"end": middle}}, variables=["depth"])
    data = opened(Normalize(input=west, cache=True), cache)
    assert data.face_node_connectivity.dtype.kind == "i"
    expected = corners[(corners <= data.node_x.values.max()).all(axis=1)]
    np.testing.assert_array_equal(data.node_x.values[data.face_node_connectivity.values], expected)


def test_a_regrid_runs_again_only_where_poles_or_pieces_change_it(tmp_path):
    """The released `identify_rows` gave 0 for every grid."""

    def identity(lat, lon, to):
        stage = Regrid(input=on_a_map(tmp_path / "a.nc", np.ones((len(lat), len(lon))), lat, lon), to=to)
        index = stage.input.survey(Surveyor(Storage(), str(tmp_path / "notes.json"), forced=True)).schema.index
        return stage.identify_rows(range(1), Context(Storage(), {"input": index}, {}, {}))

    globe = [0, 90, 180, 270]
    assert identity([-60, 0, 60], globe, {"lat": [-30, 30]}) == identity([-90, 0, 90], globe, {"lat": [0, 90]}) == 0
    assert identity([-60, 0, 60], globe, {"lat": [0, 90]}) != 0
    assert identity([0, 1], [0, 10, 20, 100, 110], {"lon": [5]}) != 0
    assert identity([0, 1], np.r_[0:101:10, 260:351:10], {"lon": [180]}) != 0
    assert identity([0, 1], [340, 350, 0, 10], {"lon": [5]}) == identity([0, 1], [20, 10, 0, -10], {"lon": [5]}) == 0


def test_a_direction_is_scored_the_short_way_round(tmp_path, cache):
    attrs = {"standard_name": "wind_from_direction", "units": "degree"}
    assert mae(tmp_path, cache, np.array([350.0, 20]), "x", {}, attrs) == pytest.approx(15)
