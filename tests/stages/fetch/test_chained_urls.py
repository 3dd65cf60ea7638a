"""fsspec's chained URLs: files and zarr groups in archives, and behind its caches."""

import shutil
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr
from fsspec.implementations.zip import ZipFileSystem
from helpers import weather, write_files
from images import ome_zarr

from pipeline import ConfigError, DataError, ShardedDataset, Storage, run
from stages import Fetch

URLS = [
    "simplecache::{}/all.nc",
    "simplecache::{}/files/*.nc",
    "filecache::{}/files",
    "blockcache::{}/stores",
    "simplecache://::{}/stores/a.zarr",
    "zip://*.nc::{}/files.zip",
    "zip://*.nc::simplecache::{}/files.zip",
    "simplecache::zip://*.nc::{}/files.zip",
    "zip::{}/files.zip",
    "tar://files/*.nc::{}/files.tar",
    "zip://a.zarr::{}/stores.zip",
    "zip://::{}/stores.zip",
    "zip://::{}/version_2.zip",
]


def zipped(folder):
    return shutil.make_archive(str(folder), "zip", folder)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("chained") / "data"
    (root / "files").mkdir(parents=True)
    write_files(root / "files", 2)
    weather(16).to_netcdf(root / "all.nc")
    weather(16).to_zarr(root / "stores/a.zarr", consolidated=False)
    weather(16).to_zarr(root / "version_2", zarr_format=2)
    for name in ("files", "stores", "version_2"):
        zipped(root / name)
    with tarfile.open(root / "files.tar", "w") as archive:
        archive.add(root / "files", "files")
    return root


def fetched(url, cache, storage=None, **fields):
    return run(Fetch(url=url, **fields), cache=cache, storage=storage).open().load()


def test_every_chain_gives_the_data_from_a_disk(sources, cache):
    for url in URLS:
        xr.testing.assert_equal(fetched(url.format(sources), cache, partition_rows=5), weather(16))


def test_every_chain_reaches_a_bucket_with_its_options(sources, cache, bucket):
    root = bucket.upload(sources)
    for url in URLS:
        xr.testing.assert_equal(fetched(url.format(root), cache, bucket.storage, partition_rows=5), weather(16))


@pytest.mark.parametrize(
    ("prefix", "url"),
    [
        ("simplecache::s3://", "simplecache::{}/all.nc"),
        ("simplecache::zip://", "simplecache::zip://*.nc::{}/files.zip"),
    ],
)
def test_options_may_be_nested_by_link_as_fsspec_has_them(sources, cache, bucket, tmp_path, prefix, url):
    storage = {prefix: {"s3": bucket.options, "cache_storage": str(tmp_path / "copies")}}
    xr.testing.assert_equal(fetched(url.format(bucket.upload(sources)), cache, storage), weather(16))


def test_a_cache_never_serves_the_earlier_content_of_a_file(tmp_path, cache, bucket):
    for data in (weather(), weather() + 1):
        data.to_netcdf(tmp_path / "a.nc")
        url = f"simplecache::{bucket.upload(tmp_path / 'a.nc')}"
        xr.testing.assert_equal(fetched(url, cache, bucket.storage), data)


def test_two_colons_in_the_names_of_objects_make_no_chain(tmp_path, cache, bucket):
    (tmp_path / "runs").mkdir()
    for number in range(2):
        weather(8, 8 * number).to_netcdf(tmp_path / f"runs/air::{number}.nc")
    xr.testing.assert_equal(fetched(str(tmp_path / "runs"), cache), weather(16))
    storage = Storage(bucket.storage)
    for path in (tmp_path / "runs").iterdir():
        storage.write(f"{bucket.url}/runs/{path.name}", path.read_bytes())
    xr.testing.assert_equal(fetched(f"{bucket.url}/runs", cache, bucket.storage), weather(16))


@pytest.mark.parametrize("consolidated", [True, False])
def test_two_colons_in_the_name_of_a_zipped_variable_are_refused(tmp_path, cache, consolidated):
    data = weather()
    data["run::air"] = data.air
    data.to_zarr(tmp_path / "a.zarr", zarr_format=2, consolidated=consolidated)
    with pytest.raises(DataError, match=r"(?s)'run::air.* cannot be read there.*unpack the archive"):
        fetched(f"zip://::{zipped(tmp_path / 'a.zarr')}", cache)


def test_two_colons_in_the_name_of_a_zipped_file_are_refused(tmp_path, cache):
    (tmp_path / "runs").mkdir()
    weather().to_netcdf(tmp_path / "runs/air::0.nc")
    with pytest.raises(DataError, match=r"'air::0.nc' in .* cannot be read there"):
        fetched(f"zip://*.nc::{zipped(tmp_path / 'runs')}", cache)


def test_a_changed_store_in_an_archive_is_fetched_again(tmp_path, cache):
    for data in (weather(), weather() + 1):
        data.to_zarr(tmp_path / "a.zarr", mode="w", zarr_format=2)
        xr.testing.assert_equal(fetched(f"zip://::{zipped(tmp_path / 'a.zarr')}", cache), data)


def test_a_sharded_store_in_an_archive_is_read_in_place(tmp_path, cache):
    data = weather(16)
    sizes = data.air.shape[1:]
    data.to_zarr(
        tmp_path / "a.zarr", encoding={"air": {"chunks": (2, *sizes), "shards": (8, *sizes)}}, consolidated=False
    )
    stage = Fetch(url=f"zip://::{zipped(tmp_path / 'a.zarr')}", in_place=True)
    with pytest.warns(UserWarning, match="zarr-python decodes it"):
        batches = [batch["air"] for batch in ShardedDataset(stage, cache=cache, batch_size=4, shuffle=False)]
    np.testing.assert_array_equal(np.concatenate(batches), data.air)


def test_an_archive_is_opened_once_for_each_version(tmp_path, monkeypatch):
    storage, openings, works = Storage(), [], ZipFileSystem.__init__
    monkeypatch.setattr(ZipFileSystem, "__init__", lambda *given: openings.append(works(*given)))
    for text in (b"first", b"the second"):
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            archive.writestr("a", text)
        assert [storage.read(f"zip://a::{tmp_path}/all.zip") for _ in range(3)] == [text] * 3
    assert len(openings) == 2


def test_an_archive_that_is_cut_short_is_named(sources, tmp_path, cache):
    (tmp_path / "cut.zip").write_bytes((sources / "files.zip").read_bytes()[:-100])
    with pytest.raises(DataError, match=r"cut.zip is not a whole zip file"):
        fetched(f"zip://*.nc::{tmp_path}/cut.zip", cache)


SPELLINGS = {
    "backslashes": lambda name: name.replace("/", "\\"),
    "a leading slash": lambda name: f"/{name}",
    "a leading dot": lambda name: f"./{name}",
}


def respelt(archive, target, spell, every=1):
    """A copy of a zip file, in which every so many members have their names spelt otherwise."""
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(target, "w") as new:
        for number, name in enumerate(sorted(old.namelist())):
            new.writestr(name if number % every else spell(name), old.read(name))
    return target


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_members_are_found_where_unzip_would_put_them(tmp_path, cache, spelling, every):
    (tmp_path / "all/runs").mkdir(parents=True)
    for number in range(4):
        weather(4, 4 * number).to_netcdf(tmp_path / f"all/runs/{number}.nc")
    weather(16).chunk(time=2).to_zarr(tmp_path / "all/a.zarr", zarr_format=2)
    archive = respelt(zipped(tmp_path / "all"), tmp_path / "other.zip", SPELLINGS[spelling], every)
    for member in ("runs/*.nc", "runs", "a.zarr"):
        xr.testing.assert_equal(fetched(f"zip://{member}::{archive}", cache), weather(16))


@pytest.mark.parametrize("member", ["./runs/a.nc", "./runs/*.nc", "runs\\a.nc"])
def test_a_member_may_be_named_as_the_archive_spells_it(tmp_path, cache, member):
    weather().to_netcdf(tmp_path / "a.nc")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr(member.replace("*", "a"), (tmp_path / "a.nc").read_bytes())
    xr.testing.assert_equal(fetched(f"zip://{member}::{tmp_path}/all.zip", cache), weather())


@pytest.mark.parametrize(("pattern", "member"), [("*.nc", "runs\\a.nc"), ("*/runs/*.nc", "./runs/a.nc")])
def test_a_pattern_that_fits_only_the_archives_spelling_matches_as_in_the_release(tmp_path, cache, pattern, member):
    weather().to_netcdf(tmp_path / "a.nc")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr(member, (tmp_path / "a.nc").read_bytes())
    xr.testing.assert_equal(fetched(f"zip://{pattern}::{tmp_path}/all.zip", cache), weather())


def test_a_large_member_with_backslashes_is_read(tmp_path):
    data = np.random.default_rng(0).bytes(20_000_000)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("runs\\a", data)
    assert Storage().read(f"zip://runs/a::{tmp_path}/all.zip", -10) == data[-10:]


def test_an_ome_zarr_in_an_archive_keeps_its_labels(tmp_path, cache):
    values = np.arange(48, dtype="u2").reshape(6, 8)
    ome_zarr(tmp_path / "set/a.zarr", [values], "yx", labels={"cells": {"levels": [values % 3], "axes": "yx"}})
    data = fetched(f"zip://a.zarr::{zipped(tmp_path / 'set')}", cache)
    np.testing.assert_array_equal(data.image[0], values)
    np.testing.assert_array_equal(data.cells[0], values % 3)


@pytest.mark.parametrize("rows", [100, 5000])
def test_threads_that_share_an_archive_get_their_own_bytes(tmp_path, rows):
    members = np.random.default_rng(0).integers(0, 256, (2, rows, 4000), "u1")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for number, values in enumerate(members):
            archive.writestr(str(number), values.tobytes())
    storage = Storage()

    def is_right(turn):
        number, row = turn % 2, turn * 37 % rows
        found = storage.read(f"zip://{number}::{tmp_path}/all.zip", 4000 * row, 4000 * (row + 1))
        return found == members[number, row].tobytes()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(20_000 // rows * 10)))


def test_a_member_whose_name_starts_at_the_current_folder_is_not_hidden(sources, tmp_path, cache):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ("air_0.nc", "./air_1.nc"):
            archive.writestr(name, (sources / "files" / name).read_bytes())
    xr.testing.assert_equal(fetched(f"zip://::{tmp_path}/all.zip", cache).sortby("time"), weather(16))


def test_a_missing_archive_matches_nothing(tmp_path, cache):
    with pytest.raises(ConfigError, match="nothing matches"):
        fetched(f"zip://*.nc::{tmp_path}/absent.zip", cache)


def test_nested_options_are_for_their_chain_alone(sources, cache, bucket):
    url = f"simplecache::{bucket.upload(sources)}/all.nc"
    storage = Storage({"simplecache::s3://": {"s3": bucket.options}, bucket.url: {"secret": "wrong", "key": "wrong"}})
    xr.testing.assert_equal(fetched(url, cache, storage), weather(16))
    assert storage.options("s3://other/a.nc") == {}
