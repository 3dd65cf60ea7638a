"""kerchunk and Icechunk, against what netCDF's and Icechunk's own libraries read and write."""

import base64
import json
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

import h5py
import icechunk
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from fsspec.implementations.reference import LazyReferenceMapper
from helpers import cli, shared
from torch.utils.data import DataLoader

from pipeline import ConfigError, DataError, ShardedDataset, plan, run
from pipeline.core import tables
from pipeline.zarr.chunked import ChunkedArray
from stages import Fetch

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork", "ignore:Consolidated metadata", "ignore:.*is deprecated and will be"
)


def series(rows=8, start=0, shape=(5, 60)):
    values = np.random.default_rng(start).normal(280, 9, (rows, *shape)).astype("float32")
    time = np.datetime64("2020-01-01", "ns") + np.timedelta64(1, "D") * np.arange(start, start + rows)
    return xr.Dataset({"t": (("time", "y", "x"), values, {"units": "K"})}, {"time": time})


def netcdf_references(folder, files=2):
    """References to compressed netCDF files of 4 rows, by the places that HDF5 gives for their chunks."""
    rows = 4 * files
    array = {"zarr_format": 2, "order": "C", "compressor": None, "filters": None, "fill_value": None}
    filters = [{"id": "shuffle", "elementsize": 4}, {"id": "zlib", "level": 4}]
    documents = {
        ".zgroup": {"zarr_format": 2},
        "t/.zarray": {**array, "shape": [rows, 5, 60], "chunks": [2, 5, 60], "dtype": "<f4", "filters": filters},
        "t/.zattrs": {"_ARRAY_DIMENSIONS": ["time", "y", "x"], "units": "K"},
        "time/.zarray": {**array, "shape": [rows], "chunks": [rows], "dtype": "<i8"},
        "time/.zattrs": {"_ARRAY_DIMENSIONS": ["time"], "units": "days since 2020-01-01"},
    }
    references = {key: json.dumps(document) for key, document in documents.items()}
    references["time/0"] = "base64:" + base64.b64encode(np.arange(rows).tobytes()).decode()
    folder.mkdir(exist_ok=True)
    for number in range(files):
        if not (path := folder / f"{number}.nc").exists():
            encoding = {"t": {"zlib": True, "shuffle": True, "chunksizes": (2, 5, 60)}}
            series(4, 4 * number).to_netcdf(path, engine="h5netcdf", encoding=encoding)
        with h5py.File(path) as file:
            for chunk in map(file["t"].id.get_chunk_info, range(2)):
                key = f"t/{2 * number + chunk.chunk_offset[0] // 2}.0.0"
                references[key] = [path.name, chunk.byte_offset, chunk.size]
    (folder / "all.json").write_text(json.dumps({"version": 1, "refs": references}))
    return references, xr.concat([series(4, 4 * number) for number in range(files)], "time")


def as_parquet(references, path):
    tables = LazyReferenceMapper.create(str(path), record_size=3)
    for key, value in references.items():
        tables[key] = base64.b64decode(value[7:]) if key == "time/0" else value
    tables.flush()


def commit(repository, data, **options):
    session = repository.writable_session("main")
    data.to_zarr(session.store, consolidated=False, **options)
    return session.commit("rows")


def new_repository(path):
    return icechunk.Repository.create(icechunk.local_filesystem_storage(str(path)))


def partitions(cache):
    return set(Path(cache).glob("partitions/*/*"))


@pytest.mark.parametrize("in_place", [False, True])
def test_real_references_and_a_real_repository(cache, in_place):
    found = run(Fetch(url=shared("data/stores/canesm5_tas.json"), in_place=in_place), cache=cache).open()
    with xr.open_dataset(shared("data/weather/tas_Amon_CanESM5_subset.nc")) as expected:
        np.testing.assert_array_equal(found.tas, expected.tas)
        np.testing.assert_array_equal(found.time, expected.time)
    path = shared("data/stores/ncep_iberia.icechunk")
    found = run(Fetch(url=path, gaps="allow", in_place=in_place), cache=cache).open()
    session = icechunk.Repository.open(icechunk.local_filesystem_storage(str(path))).readonly_session("main")
    np.testing.assert_array_equal(found.psl, xr.open_zarr(session.store, consolidated=False).psl)


@pytest.mark.parametrize("name", ["all.json", "all.parq"])
def test_compressed_netcdf_is_read_in_place_by_the_core(cache, tmp_path, monkeypatch, name):
    references, expected = netcdf_references(tmp_path / "files")
    as_parquet(references, tmp_path / "files/all.parq")
    decoded, reads = [], ChunkedArray.reads
    monkeypatch.setattr(ChunkedArray, "reads", lambda self, *a: decoded.append(self.encoding) or reads(self, *a))
    found = run(Fetch(url=tmp_path / "files" / name, in_place=True), cache=cache).open().load()
    xr.testing.assert_equal(found, expected)
    assert (tables.DEFLATE, tables.SHUFFLED) in {(own.codec, own.flags) for own in decoded}


def test_a_changed_target_changes_only_its_rows_and_a_missing_one_is_an_error(cache, tmp_path):
    netcdf_references(tmp_path / "files")
    stage = Fetch(url=tmp_path / "files/all.json", partition_rows=4)
    run(stage, cache=cache)
    before = partitions(cache)
    _, expected = netcdf_references(tmp_path / "files", 3)
    xr.testing.assert_equal(run(stage, cache=cache).open(), expected)
    assert (len(before), len(partitions(cache) - before)) == (2, 1)
    data = ShardedDataset(Fetch(url=stage.url, in_place=True), cache=cache, batch_size=4)
    later = os.path.getmtime(stage.url) + 3600
    os.utime(tmp_path / "files/1.nc", (later, later))
    with pytest.warns(UserWarning, match="1.nc is newer than the references"):
        assert run(stage, cache=cache).status == "cached"
        with open(tmp_path / "files/1.nc", "ab") as file:
            file.write(b"\0")
        run(stage, cache=cache)
        assert len(partitions(cache) - before) == 2
        with pytest.raises(DataError, match="has changed during the run"):
            list(data)
    os.remove(tmp_path / "files/1.nc")
    with pytest.raises(DataError, match=r"1\.nc is missing"):
        plan(stage, cache=cache)


def test_a_damaged_table_of_references_is_not_taken_for_absent_chunks(cache, tmp_path):
    as_parquet(netcdf_references(tmp_path / "files")[0], tmp_path / "files/all.parq")
    os.truncate(tmp_path / "files/all.parq/t/refs.1.parq", 100)
    with pytest.raises(DataError, match=r"refs\.1\.parq is not a whole Parquet table"):
        plan(Fetch(url=tmp_path / "files/all.parq"), cache=cache)


@pytest.mark.parametrize("remote", [False, True])
def test_generated_references_and_parts_of_large_chunks(cache, tmp_path, request, remote):
    values = series(2, shape=(300, 1000)).t.values
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/values.bin").write_bytes(bytes(100) + values.tobytes())
    array = {"zarr_format": 2, "order": "C", "compressor": None, "filters": None, "fill_value": None, "dtype": "<f4"}
    references = {".zgroup": {"zarr_format": 2}, "t/.zattrs": {"_ARRAY_DIMENSIONS": ["sample", "y", "x"]}}
    references["t/.zarray"] = {**array, "shape": values.shape, "chunks": [1, 300, 1000]}
    rule = {"key": "t/{{i}}.0.0", "url": "values.bin", "offset": "{{100 + i * 1200000}}", "length": "1200000"}
    document = {"version": 1, "gen": [{**rule, "dimensions": {"i": {"stop": 2}}}], "refs": references}
    (tmp_path / "raw/all.json").write_text(json.dumps(document))
    bucket = request.getfixturevalue("bucket") if remote else None
    folder, storage = (bucket.upload(tmp_path / "raw"), bucket.storage) if remote else (tmp_path / "raw", None)
    found = run(Fetch(url=f"{folder}/all.json", in_place=True), cache=cache, storage=storage).open()
    np.testing.assert_array_equal(found.t[:, 200:210], values[:, 200:210])


def test_an_append_recomputes_only_the_new_rows_and_old_versions_can_be_named(cache, tmp_path):
    repository = new_repository(tmp_path / "repo")
    first = commit(repository, series(), encoding={"t": {"chunks": (2, 5, 60)}})
    repository.create_tag("v1", first)
    stage = Fetch(url=tmp_path / "repo", partition_rows=4)
    run(stage, cache=cache)
    before, planned = partitions(cache), ShardedDataset(Fetch(url=stage.url, in_place=True), cache=cache, batch_size=8)
    commit(repository, series(4, 8), append_dim="time")
    xr.testing.assert_equal(run(stage, cache=cache).open(), xr.concat([series(), series(4, 8)], "time"))
    assert (len(before), len(partitions(cache) - before)) == (2, 1)
    commit(repository, (series(2) + 1).drop_vars("time"), region={"time": slice(0, 2)})
    np.testing.assert_array_equal(run(stage, cache=cache).open().t[:2], series(2).t + 1)
    assert len(partitions(cache) - before) == 2
    (batch,) = planned
    np.testing.assert_array_equal(batch["t"][batch["index"].argsort()], series().t)
    for version in ({"tag": "v1"}, {"snapshot": first}):
        old = Fetch(url=stage.url, format={"use": "icechunk", **version}, in_place=True)
        xr.testing.assert_equal(run(old, cache=cache).open(), series())
    with pytest.raises(ConfigError, match=r"(?s)no branch 'mian'.*main"):
        plan(Fetch(url=stage.url, format={"use": "icechunk", "branch": "mian"}), cache=cache)
    shutil.rmtree(tmp_path / "repo/chunks")
    with pytest.raises(DataError, match=r"chunks/\w+ is missing"):
        list(ShardedDataset(Fetch(url=stage.url, in_place=True), cache=cache, batch_size=4))


def test_a_sharded_repository_on_s3_feeds_forked_workers_and_a_disk_cache(bucket, cache, tmp_path):
    commit(new_repository(tmp_path / "repo"), series(), encoding={"t": {"chunks": (1, 5, 60), "shards": (4, 5, 60)}})
    stage = Fetch(url=bucket.upload(tmp_path / "repo"), in_place=True)
    data = ShardedDataset(stage, cache=cache, storage=bucket.storage, batch_size=2, disk_cache=tmp_path / "disk")
    assert len(list(data)) == 4
    batches = list(DataLoader(data, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120))
    values, rows = (torch.cat([batch[name] for batch in batches]) for name in ("t", "index"))
    np.testing.assert_array_equal(values[rows.argsort()], series().t)
    assert list((tmp_path / "disk").glob("*/*"))


def test_virtual_chunks_are_held_to_the_time_that_was_recorded(cache, tmp_path):
    values, path = series(1).t.values, tmp_path / "values.bin"
    path.write_bytes(values.tobytes())
    session = new_repository(tmp_path / "repo").writable_session("main")
    array = {"shape": values.shape, "dtype": "f4", "compressors": None, "dimension_names": ["sample", "y", "x"]}
    zarr.open_group(session.store).create_group("inner").create_array("t", **array)
    place = {"offset": 0, "length": values.nbytes, "checksum": datetime.now(UTC), "validate_container": False}
    session.store.set_virtual_ref("inner/t/c/0/0/0", path.as_uri(), **place)
    session.commit("one reference")
    stage = Fetch(url=tmp_path / "repo", format={"use": "icechunk", "group": "inner"})
    np.testing.assert_array_equal(run(stage, cache=cache).open().t, values)
    os.utime(path, (path.stat().st_mtime + 60,) * 2)
    with pytest.raises(DataError, match=r"values\.bin has changed since"):
        plan(stage, cache=cache)


def test_version_2_of_the_format_is_read_and_a_later_one_refused(cache, tmp_path):
    """Icechunk 2.4.1 wrote the repository: 0 to 5 with the tag `first`, and then 6 to 11, in rows of 3."""
    url = shutil.copytree(Path(__file__).with_name("version2.icechunk"), tmp_path / "data")
    np.testing.assert_array_equal(run(Fetch(url=url), cache=cache).open().v, np.arange(12).reshape(4, 3))
    tagged = Fetch(url=url, format={"use": "icechunk", "tag": "first"}, in_place=True)
    np.testing.assert_array_equal(run(tagged, cache=cache).open().v, np.arange(6).reshape(2, 3))
    assert "icechunk" in cli("inspect", str(url)).out
    data = (url / "repo").read_bytes()
    (url / "repo").write_bytes(data[:36] + b"\x03" + data[37:])
    with pytest.raises(DataError, match="version 3 of Icechunk's format"):
        plan(Fetch(url=url), cache=cache)
