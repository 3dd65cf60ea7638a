"""What only matters with millions of objects, shown on a few. These count requests; none of them times."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from aiobotocore.client import AioBaseClient
from helpers import cli, weather, write, write_files

from pipeline import DataError, Storage, StorageError, Surveyor, ZarrGroup, plan, run
from pipeline.cache.store import Store
from pipeline.execution import schedulers
from pipeline.storage import failures, s3
from stages import Fetch, Normalize
from stages.fetch import scan, stage


@pytest.fixture
def requests(monkeypatch):
    """Every S3 request. Those in `failing`, by their name and their count so far, are reset."""
    seen, call = SimpleNamespace(made=[], failing=set(), options={}), AioBaseClient._make_api_call

    async def counted(client, method, query):
        seen.made.append((method, query.get("Key") or query.get("Prefix") or ""))
        if (method, sum(name == method for name, _ in seen.made)) in seen.failing:
            raise ConnectionResetError
        return await call(client, method, query | seen.options.get(method, {}))

    monkeypatch.setattr(AioBaseClient, "_make_api_call", counted)
    return seen


def test_a_listing_goes_on_from_the_page_that_failed(bucket, requests):
    names = [f"{bucket.url}/a/{i} +%é" for i in range(5)]
    storage = Storage(bucket.storage)
    for name in [*names, f"{bucket.url}/ab/0"]:
        storage.write(name, b"12")
    requests.made.clear()
    requests.failing, requests.options = {("ListObjectsV2", 3)}, {"ListObjectsV2": {"MaxKeys": 2}}
    found = storage.walk(f"{bucket.url}/a")
    assert len(requests.made) == 4
    assert found == [storage.stat(name) for name in names]
    assert storage.folders(bucket.url) == ["a", "ab"]


def test_a_transfer_that_breaks_after_minutes_is_still_retried(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(failures, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=lambda _: None))

    def upload():
        clock.now += 120
        if clock.now == 120:
            raise ConnectionResetError
        return "sent"

    assert failures.attempt("write", "s3://b/k", upload) == "sent"


def test_appending_ls_and_gc_make_few_requests_for_each_shard(tmp_path, bucket, requests):
    write_files(tmp_path, 4)
    text = f"{{cache: '{bucket.url}/c', storage: {json.dumps(bucket.storage)}, "
    catalog = write(tmp_path / "c.yaml", text + "stages: {raw: {use: fetch, url: air_*.nc, partition_rows: 8}}}")
    old = cli("run", catalog, "--json").stages["raw"]
    write_files(tmp_path, 1, first=4)

    def made(*arguments, about):
        requests.made.clear()
        assert cli(*arguments).status == 0
        return Counter(method for method, key in requests.made if about in key or method == "DeleteObjects")

    assert made("run", catalog, about="/air/c/2/") == {"HeadObject": 2, "CopyObject": 1}
    assert made("ls", catalog, about=old["key"]) == {"GetObject": 1}  # its manifest
    assert made("gc", catalog, "--delete", about="/air/c/") == {"DeleteObjects": 1}
    assert not bucket.fs.find(old["url"].removesuffix("/data.zarr"))
    assert cli("verify", catalog).status == 0


def test_objects_are_deleted_one_by_one_where_the_server_has_no_other_way(bucket, monkeypatch):
    def refuse(*_):
        raise StorageError("NotImplemented")

    monkeypatch.setattr(s3, "delete", refuse)
    storage = Storage(bucket.storage)
    for name in "abc":
        storage.write(f"{bucket.url}/{name}", b"1")
    storage.delete_all([f"{bucket.url}/a", f"{bucket.url}/c"])
    assert [entry.url for entry in storage.walk(bucket.url)] == [f"{bucket.url}/b"]


def test_a_large_stage_outlasts_a_partition_whose_requests_failed(tmp_path, monkeypatch):
    write_partition, source = Store.write_partition, Fetch(url=write_files(tmp_path, 4), partition_rows=8)

    def flaky(store, number, *others):
        marker = write_partition(store, number, *others)
        if number == 2 and faults and faults.pop():
            raise StorageError("throttled")
        return marker

    monkeypatch.setattr(Store, "write_partition", flaky)
    faults = [True]
    with pytest.raises(StorageError, match="throttled"):
        run(source, cache=tmp_path / "small")
    monkeypatch.setattr(schedulers, "_ITEMS_A_RETRY", 2)
    faults = [True, True]
    with pytest.warns(UserWarning, match="trying that partition again"):
        xr.testing.assert_equal(run(source, cache=tmp_path / "large").open(), weather(32))


def test_one_bad_file_does_not_cost_the_headers_of_the_others(tmp_path, cache, monkeypatch):
    source, read, read_header = Fetch(url=write_files(tmp_path, 4)), [], scan.read_header
    monkeypatch.setattr(scan, "read_header", lambda *given: read.append(1) or read_header(*given))
    (tmp_path / "air_3.nc").write_text("")
    with pytest.raises(DataError, match="air_3"):
        plan(source, cache=cache)
    write_files(tmp_path, 1, first=3)
    xr.testing.assert_equal(run(source, cache=cache).open(), weather(32))
    assert len(read) == 4


def test_files_that_are_alike_share_one_template(tmp_path):
    survey = Fetch(url=write_files(tmp_path, 3)).survey(Surveyor(Storage(), str(tmp_path / "notes.json")))
    assert len({id(file.template) for file in survey.files}) == 1


def test_chunks_much_longer_than_a_partition_get_a_warning(tmp_path, cache, monkeypatch, recwarn):
    monkeypatch.setattr(stage, "_COSTLY_BYTES", 1)
    weather(48).to_netcdf(tmp_path / "a.nc", encoding={"air": {"chunksizes": (24, 5, 6)}})
    plan(Fetch(url=tmp_path / "a.nc", partition_rows=24), cache=cache)
    assert not [warning for warning in recwarn if "chunks" in str(warning.message)]
    with pytest.warns(UserWarning, match="each chunk is read 12 times; `partition_rows: 24`"):
        plan(Fetch(url=tmp_path / "a.nc", partition_rows=2), cache=cache)


def test_a_store_is_ours_when_moved_but_not_when_another_tool_wrote_it(tmp_path, cache):
    url = run(Normalize(input=weather(8)), cache=cache).url
    assert ZarrGroup(Storage(), str(shutil.copytree(url, tmp_path / "moved"))).ours
    (xr.open_zarr(url).load() * 0).assign_attrs(xr.open_zarr(url).attrs).to_zarr(
        copy := tmp_path / "copy", consolidated=False
    )
    (copy / "zarr.json").write_text(json.dumps(json.loads((copy / "zarr.json").read_text())))  # not even indented
    group = ZarrGroup(Storage(), str(copy))
    assert not group.ours
    np.testing.assert_array_equal(group.read("air", group.arrays["air"].whole), np.zeros((8, 5, 6)))
