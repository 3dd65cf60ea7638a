"""A project that is moved, copied or touched stays cached, and a file that changes in disguise does not."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import cli, weather, write, write_files

from pipeline import Catalog, plan, run
from pipeline.cache import ledger, sources
from stages import Fetch

SHIFT = """
    from pathlib import Path
    from pipeline import Transform

    class Shift(Transform):
        by: Path

        def apply(self, data):
            return data + float(self.by.read_text())
"""
CATALOG = """
    stages:
      raw: {use: fetch, url: ../data/air_*.nc, partition_rows: 8}
      shifted: {use: "shift.py:Shift", input: raw, by: ../by.txt}
      fixed: {use: fetch, url: ../data/air.zarr, immutable: true}
      chunked: {use: fetch, url: ../data/air.zarr, partition_rows: 8}
      lying: {use: fetch, url: ../data/air.zarr, in_place: true}
      parts: {use: split, input: lying, fractions: {train: 0.5, test: 0.5}}
      scaled: {use: normalize, input: parts, cache: true}
"""
WAYS = {
    "mv": os.rename,
    "cp -a": shutil.copytree,
    "cp -r": lambda a, b: shutil.copytree(a, b, copy_function=shutil.copy),
}


def chunked(path, data):
    data.to_zarr(path, encoding={"air": {"chunks": (8, 5, 6), "compressors": None}}, zarr_format=2)
    return path


def make_project(folder, text=CATALOG):
    write_files(folder / "data", 2)
    chunked(folder / "data/air.zarr", weather(16))
    write(folder / "by.txt", "1")
    write(folder / "catalogs/shift.py", SHIFT)
    write(folder / "catalogs/c.yaml", text)
    return folder


def ran(project, *arguments):
    statuses = cli("run", project / "catalogs/c.yaml", "--json", *arguments).statuses
    return {name for name, status in statuses.items() if status == "ran"}


def overwrite(path, data):
    """As `cp -p` of a file with the same size and time does."""
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def save(path, value, rows=4):
    path.parent.mkdir(exist_ok=True)
    np.save(path, np.full((rows, 3), value, "float32"))
    os.utime(path, ns=(10**18, 10**18))
    return path


def fetched(url, cache):
    result = run(Fetch(url=url, dims=("sample", "x")), cache=cache)
    return result.status, float(result.open().to_dataarray().max())


@pytest.mark.parametrize("way", WAYS)
def test_a_project_that_moves_stays_cached_and_goes_on_from_there(tmp_path, way):
    first = make_project(tmp_path / "a")
    assert ran(first, "--force", "raw") == {"raw", "shifted", "fixed", "chunked", "scaled"}
    WAYS[way](first, second := tmp_path / "b")
    assert json.loads(cli("gc", second / "catalogs/c.yaml", "--delete", "--json").out)["garbage"] == []
    assert ran(second) == set()
    write_files(second / "data", 1, first=2)
    raw = cli("run", second / "catalogs/c.yaml", "--json").stages["raw"]
    assert (raw["partitions"], raw["sources"]) == ({"computed": 1, "reused": 2}, {"new": [f"{second}/data/air_2.nc"]})
    (tmp_path / "deeper").mkdir()
    WAYS[way](second, third := tmp_path / "deeper/c")
    assert ran(third) == set()
    write(third / "by.txt", "2")
    shifted = run(Catalog.load(third / "catalogs/c.yaml")["shifted"])
    assert shifted.reason == "by.txt changed"
    xr.testing.assert_equal(shifted.open(), weather(24) + 2)


def test_a_project_that_leaves_its_cache_behind_stays_cached_where_contents_show_it(tmp_path, cache):
    ran(make_project(tmp_path / "a"), "--cache", cache)
    os.rename(tmp_path / "a", tmp_path / "b")
    assert ran(tmp_path / "b", "--cache", cache) == {"fixed"}


def test_projects_that_share_a_cache_through_links_keep_their_own_data(tmp_path, cache):
    cache.mkdir()
    for number in range(2):
        project = tmp_path / f"p{number}"
        store = chunked(project / "air.zarr", weather(8) + number)
        (project / ".pipeline").symlink_to(cache)
        result = run(Fetch(url=store, immutable=True), cache=project / ".pipeline")
        xr.testing.assert_equal(result.open(), weather(8) + number)


def test_an_immutable_source_that_was_deleted_is_still_cached_after_a_move(tmp_path):
    run(Fetch(url=write_files(tmp_path / "a/data", 2), immutable=True), cache=tmp_path / "a/.pipeline")
    shutil.rmtree(tmp_path / "a/data")
    os.rename(tmp_path / "a", tmp_path / "b")
    assert (
        run(Fetch(url=tmp_path / "b/data/air_*.nc", immutable=True), cache=tmp_path / "b/.pipeline").status == "cached"
    )


@pytest.mark.parametrize("way", ["mv", "cp -a"])
def test_a_cache_without_a_ledger_counts_also_after_a_move(tmp_path, way):
    """Earlier releases kept none, and had the keys that a file gets when it is first met."""
    ran(make_project(tmp_path / "a"))
    shutil.rmtree(tmp_path / "a/catalogs/.pipeline/files")
    WAYS[way](tmp_path / "a", tmp_path / "b")
    assert ran(tmp_path / "b") == set()


def test_a_cache_without_a_ledger_does_not_take_another_dataset_for_its_own(tmp_path):
    cache = tmp_path / "project/.pipeline"
    (tmp_path / "other").mkdir()
    assert fetched(save(tmp_path / "other/data/u.npy", 1), cache) == ("ran", 1)
    shutil.rmtree(cache / "files")
    assert fetched(save(tmp_path / "project/data/u.npy", 2), cache) == ("ran", 2)


def test_data_that_is_copied_elsewhere_is_cached_but_for_what_differs(tmp_path, cache):
    run(Fetch(url=write_files(tmp_path / "data", 3), partition_rows=8), cache=cache)
    store = chunked(tmp_path / "air.zarr", weather(16))
    run(Fetch(url=store), cache=cache)
    WAYS["cp -r"](store, tmp_path / "scratch/copy.zarr")
    assert run(Fetch(url=tmp_path / "scratch/copy.zarr"), cache=cache).status == "cached"
    shutil.copytree(tmp_path / "data", tmp_path / "mended")
    weather(8, 16).assign(air=lambda d: d.air.copy(data=d.air.values + 1)).to_netcdf(tmp_path / "mended/air_2.nc")
    result = run(Fetch(url=tmp_path / "mended/air_*.nc", partition_rows=8), cache=cache)
    assert result.partitions == {"computed": 1, "reused": 2}
    assert run(Fetch(url=tmp_path / "data/air_*.nc", partition_rows=8), cache=cache).status == "cached"


def test_a_touched_or_restored_file_is_cached_and_a_replaced_one_is_not(tmp_path, cache):
    path = save(tmp_path / "data/u.npy", 1)
    one, two = path.read_bytes(), save(tmp_path / "two.npy", 2).read_bytes()
    assert fetched(path, cache) == ("ran", 1)
    overwrite(path, two)
    assert fetched(path, cache) == ("ran", 2)
    path.touch()
    assert fetched(path, cache) == ("cached", 2)
    path.write_bytes(one)
    assert fetched(path, cache) == ("cached", 1)


def test_a_replaced_file_has_its_header_read_again(tmp_path, cache):
    for name, unit in (("a.nc", "K"), ("b.nc", "m")):
        weather(8).air.assign_attrs(units=unit).to_netcdf(tmp_path / name, engine="h5netcdf")
    run(Fetch(url=tmp_path / "a.nc"), cache=cache)
    overwrite(tmp_path / "a.nc", (tmp_path / "b.nc").read_bytes())
    assert run(Fetch(url=tmp_path / "a.nc"), cache=cache).open().air.units == "m"


@pytest.mark.parametrize("linked", ["file", "folder"])
def test_a_retargeted_link_is_noticed(tmp_path, cache, linked):
    link = tmp_path / ("u.npy" if linked == "file" else "current")
    for value, status in ((1, "ran"), (2, "ran"), (1, "cached")):
        target = tmp_path / f"v{value}/u.npy"
        target = target if target.exists() else save(target, value)
        link.unlink(missing_ok=True)
        link.symlink_to(target if linked == "file" else target.parent)
        assert fetched(link if linked == "file" else link / "u.npy", cache) == (status, value)


def test_a_disguised_change_is_noticed_in_a_chunk_and_in_a_fields_file(tmp_path):
    project = make_project(tmp_path)
    ran(project)
    overwrite(project / "by.txt", b"5")
    overwrite(project / "data/air.zarr/air/1.0.0", np.zeros((8, 5, 6), "float32").tobytes())
    stages = cli("run", project / "catalogs/c.yaml", "--json").stages
    assert stages["chunked"]["partitions"] == {"computed": 1, "reused": 1}
    assert np.ptp(zarr.open_group(stages["scaled"]["url"])["air"][8:]) == 0
    xr.testing.assert_equal(xr.open_zarr(stages["shifted"]["url"]), weather(16) + 5)


def test_a_disguised_change_is_noticed_in_a_file_that_another_points_at(tmp_path, cache):
    for name, value in (("part.h5", 1), ("other.h5", 2)):
        with h5py.File(tmp_path / name, "w") as file:
            file["u"] = np.full((4, 3), value, "float32")
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file["u"] = h5py.ExternalLink("part.h5", "u")
    assert fetched(tmp_path / "all.h5", cache) == ("ran", 1)
    overwrite(tmp_path / "part.h5", (tmp_path / "other.h5").read_bytes())
    assert fetched(tmp_path / "all.h5", cache) == ("ran", 2)
    (tmp_path / "part.h5").touch()
    assert fetched(tmp_path / "all.h5", cache) == ("cached", 2)


def test_files_are_read_once_and_not_again_after_a_rename(tmp_path, monkeypatch):
    read, digest_of = [], ledger.digest_of
    monkeypatch.setattr(ledger, "digest_of", lambda path, whole: read.append(Path(path).name) or digest_of(path, whole))
    write_files(tmp_path / "a", 2)
    for project in "aab":
        if not (tmp_path / project).exists():
            os.rename(tmp_path / "a", tmp_path / project)
        plan(Fetch(url=tmp_path / project / "air_*.nc"), cache=tmp_path / project / ".pipeline")
    assert sorted(read) == ["air_0.nc", "air_1.nc"]


def test_beyond_the_allowance_samples_and_times_decide(tmp_path, monkeypatch):
    monkeypatch.setenv(sources.DIGEST_SIZE, "10kB")
    (tmp_path / "a").mkdir()
    assert fetched(save(tmp_path / "a/data/u.npy", 1, rows=9000), tmp_path / "a/cache") == ("ran", 1)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    path, cache = tmp_path / "b/data/u.npy", tmp_path / "b/cache"
    with pytest.warns(UserWarning, match="sizes, times and samples are the same"):
        assert fetched(path, cache) == ("cached", 1)
    overwrite(path, save(tmp_path / "two.npy", 2, rows=9000).read_bytes())
    assert fetched(path, cache) == ("ran", 2)
    path.touch()  # samples alone cannot show that nothing else has changed
    assert fetched(path, cache) == ("ran", 2)


def test_a_source_that_outgrows_the_limits_keeps_its_partitions(tmp_path, cache, monkeypatch):
    stage = Fetch(url=write_files(tmp_path, 2), partition_rows=8)
    run(stage, cache=cache)
    monkeypatch.setenv(sources.DIGEST_SIZE, "1kB")
    monkeypatch.setattr(sources, "MOST_FILES", 3)
    write_files(tmp_path, 2, first=2)
    (tmp_path / "air_0.nc").touch()
    assert run(stage, cache=cache).partitions == {"computed": 2, "reused": 2}
    assert run(stage, cache=cache).status == "cached"


@pytest.mark.parametrize("way", ["mv", "cp -r"])
def test_units_that_a_reader_finds_move_too(tmp_path, way):
    def stage(project):
        return Fetch(url=tmp_path / project / "data", format="deepmd")

    system = tmp_path / "a/data/water"
    write(system / "type.raw", "0 1")
    write(system / "type_map.raw", "O H")
    write(system / "nopbc", "")
    (system / "set.000").mkdir()
    np.save(system / "set.000/coord.npy", np.arange(12.0).reshape(2, 6))
    run(stage("a"), cache=tmp_path / "a/cache")
    WAYS[way](tmp_path / "a", tmp_path / "b")
    assert run(stage("b"), cache=tmp_path / "b/cache").status == "cached"
    overwrite(tmp_path / "b/data/water/type.raw", b"1 0")
    assert run(stage("b"), cache=tmp_path / "b/cache").status == "ran"


@pytest.mark.parametrize("way", ["mv", "cp -r"])
@pytest.mark.parametrize("name", ["air.nc", "air.zarr"])
def test_a_written_file_moves_with_its_project(tmp_path, way, name):
    text = "stages: {raw: {use: fetch, url: ../data/air_*.nc}, out: {use: write, input: raw, url: ../out/NAME}}"
    assert ran(make_project(tmp_path / "a", text.replace("NAME", name))) == {"raw", "out"}
    WAYS[way](tmp_path / "a", tmp_path / "b")
    assert cli("run", tmp_path / "b/catalogs/c.yaml", "--json").statuses == {"raw": "cached", "out": "cached"}
    if way == "cp -r":
        written = tmp_path / "b/out" / name
        written = written if written.is_file() else written / "air/c/0/0/0"
        written.write_bytes(written.read_bytes()[::-1])
        assert ran(tmp_path / "b", "--set", "stages.out.replace=true") == {"out"}
