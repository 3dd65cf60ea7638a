"""What the loader reads, from where, in which processes, and what it does when that fails."""

import gc
import itertools
import os
import re
import shutil
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from helpers import weather
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from pipeline import ConfigError, DataError, ShardedDataset, Storage, core, run, units
from pipeline.core import tables
from pipeline.loader.pool import rolling as pool
from pipeline.storage import web
from pipeline.storage.direct import RangeReader
from stages import Fetch, Split

pytestmark = pytest.mark.filterwarnings("ignore:this pass repeats", "ignore:.*fork")

# 256 kB a row, in bands of latitude. Each value is its own position.
FIELD = np.arange(160 * 250 * 256, dtype="float32").reshape(160, 250, 256)
STREAMED = {"buffer": FIELD.nbytes // 4, "batch_size": 8}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")
    xr.Dataset({"v": (("time", "lat", "lon"), FIELD)}, {"lon": np.arange(256) * 360 / 256}).to_netcdf(folder / "a.nc")
    source = {codec: Fetch(url=folder / "a.nc", codec=codec, partition_rows=50) for codec in ("lz4", "none")}
    return {codec: run(stage, cache=folder).url for codec, stage in source.items()}


@pytest.fixture
def bytes_read(monkeypatch):
    counts, engine = [], core.engine()

    def counting(*jobs):
        stored = [job for job in jobs if not isinstance(job[0], np.ndarray)]
        counts.extend(np.frombuffer(engine.select(job), np.int64)[1::6].sum() for job in stored)
        return decode(*jobs)

    decode = engine.decode
    monkeypatch.setattr(engine, "decode", counting)

    def measure(*datasets):
        counts.clear()
        for data in datasets:
            assert sum(len(batch["index"]) for batch in data)
        return sum(counts)

    return measure


def indices(data):
    return [batch["index"].tolist() for batch in data]


def assert_true_values(batches):
    for batch in batches:
        np.testing.assert_array_equal(batch["v"], FIELD[batch["index"].numpy()])


@pytest.mark.parametrize("arguments", [{}, {"window": 3}, {"crop": {"lat": 125, "lon": 128}}, {"shuffle": False}])
def test_four_ranks_together_read_what_one_does(stores, bytes_read, arguments):
    alone = bytes_read(ShardedDataset(stores["lz4"], **STREAMED, **arguments))
    ranks = [ShardedDataset(stores["lz4"], rank=rank, world_size=4, **STREAMED, **arguments) for rank in range(4)]
    assert bytes_read(*ranks) <= 1.15 * alone


def test_resuming_does_not_read_what_it_skips(stores, bytes_read):
    data = ShardedDataset(stores["lz4"], **STREAMED)
    whole = bytes_read(data)
    data.load_state_dict(data.state_dict(step=18))
    assert bytes_read(data) == pytest.approx(whole / 10, rel=0.2)


def test_data_that_fit_are_decoded_once_for_all_epochs(stores, bytes_read):
    data = ShardedDataset(stores["lz4"])
    assert bytes_read(data) > 0
    data.set_epoch(1)
    assert bytes_read(data) == 0


def test_at_least_48_blocks_are_mixed_and_order_ignores_later_rows(tmp_path):
    def order(rows):
        data = xr.Dataset({"v": (("sample", "x"), np.zeros((rows, 64), "float32"))})
        url = run(Split(input=data, ranges={"train": {"end": 39_999}}), cache=tmp_path).url
        return np.concatenate(indices(ShardedDataset(url, split="train", batch_size=16, buffer="1MB")))

    drawn = order(40_000)
    np.testing.assert_array_equal(drawn, order(50_000))
    # A block has under 64 rows here, and six batches take two samples from each open one.
    for start in range(0, 39_000, 960):
        assert len(set(drawn[start : start + 96] // 64)) >= 44


@pytest.mark.slow
@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    codec=st.sampled_from(["lz4", "none"]),
    height=st.sampled_from([130, 249, 250]),
    width=st.sampled_from([100, 128, 256]),
    lead=st.none() | st.integers(1, 3),
    buffer=st.sampled_from(["5MB", "35MB"]),
)
def test_crops_across_chunks_and_shards(stores, codec, height, width, lead, buffer):
    data = ShardedDataset(
        stores[codec], window=3, lead=lead, crop={"lat": height, "lon": width}, batch_size=8, buffer=buffer
    )
    for batch in itertools.islice(data, 8):
        for values, row, (y, x) in zip(batch["v"], batch["index"].tolist(), batch["origin"].tolist(), strict=True):
            rows = [row, row + 1, row + 2, *([row + 2 + lead] if lead else [])]
            assert np.array_equal(values, np.roll(FIELD[rows, y : y + height], -x, axis=2)[..., :width])


def test_uncompressed_stores_give_the_same_batches(stores):
    data = ShardedDataset(stores["none"], **STREAMED)
    assert_true_values(data)
    assert indices(data) == indices(ShardedDataset(stores["lz4"], **STREAMED))


@pytest.mark.parametrize("seated", [False, True])
def test_memory_is_recycled_only_once_every_view_is_gone(stores, monkeypatch, seated):
    """Seated, the pool is made of batches too: its 51 rows fill 26 of these 80."""
    monkeypatch.setattr("pipeline.loader.dataset.can_seat", lambda *_: seated)
    monkeypatch.setattr("pipeline.loader.pool.assembly._LONGEST_BUNDLE", 1)  # so that a view holds one batch
    kept, addresses = [], set()
    data = ShardedDataset(stores["lz4"], **STREAMED | ({"batch_size": 2} if seated else {}))
    for step, batch in enumerate(data):
        addresses.add(batch["v"].data_ptr())
        if step % (len(data) // 4) == 0:
            kept.append((batch["v"][1, 2].numpy(), int(batch["index"][1])))
    assert len(addresses) < 12 + 26 * seated
    for line, row in kept:
        np.testing.assert_array_equal(line, FIELD[row, 2])


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_dataloader_workers_give_the_same_batches(stores, bucket, context):
    data = ShardedDataset(bucket.upload(Path(stores["lz4"])), storage=bucket.storage, **STREAMED)
    loader = DataLoader(
        data, batch_size=None, num_workers=2, multiprocessing_context=context, persistent_workers=True, timeout=120
    )
    for epoch in range(2):
        data.set_epoch(epoch)
        expected = indices(data)  # used in the parent first, as after a sanity check
        batches = list(loader)
        assert indices(batches) == expected
    assert_true_values(batches)
    with pytest.raises(ConfigError, match=r"state_dict\(step=n\)"):
        data.state_dict()
    data.load_state_dict(data.state_dict(step=3))
    assert indices(loader) == expected[3:]


def test_s3_is_read_directly_and_falls_back_on_s3fs(stores, bucket, monkeypatch):
    url, ranged, read = bucket.upload(Path(stores["lz4"])), [], Storage.read

    def recording(self, url, start=None, stop=None):
        ranged.extend([url] if stop and "/c/" in url else [])
        return read(self, url, start, stop)

    monkeypatch.setattr(Storage, "read", recording)
    assert_true_values(ShardedDataset(url, storage=bucket.storage, **STREAMED))
    assert not ranged
    download = web.download
    monkeypatch.setattr(web, "download", lambda *a: [own._replace(outcome=tables.BROKEN_OFF) for own in download(*a)])
    monkeypatch.setattr("pipeline.storage.web.PAUSE_SECONDS", 0)  # what ends sooner is taken for an outage
    with pytest.warns(UserWarning, match="its replies break off.*go through fsspec"):
        assert_true_values(ShardedDataset(url, storage=bucket.storage, **STREAMED))
    monkeypatch.undo()
    assert ranged
    bucket.fs.rm(f"{url}/v/c/1/0/0")
    with pytest.raises(DataError, match="v/c/1/0/0 is damaged: it is missing"):
        list(ShardedDataset(url, storage=bucket.storage, **STREAMED))


@pytest.mark.parametrize("ours", [True, False])
def test_disk_cache_spares_later_epochs_the_download(stores, bucket, tmp_path, ours):
    source = Path(stores["lz4"]) if ours else tmp_path / "other.zarr"
    if not ours:
        xr.Dataset({"v": (("time", "lat", "lon"), FIELD[:48])}).to_zarr(
            source, encoding={"v": {"chunks": (2, 250, 256)}}, consolidated=False
        )
    url = bucket.upload(source)
    data = ShardedDataset(url, storage=bucket.storage, disk_cache=tmp_path / "disk", buffer="5MB", batch_size=8)
    assert_true_values(data)
    with max((tmp_path / "disk").glob("*/*"), key=lambda path: path.stat().st_size).open("r+b") as file:
        file.write(b"damage")
    assert_true_values(data)  # the damaged copy is downloaded again
    bucket.fs.rm(f"{url}/v/c", recursive=True)
    data.set_epoch(1)
    assert_true_values(data)


def test_a_full_disk_cache_drops_old_copies_and_keeps_its_own(stores, bucket, tmp_path, monkeypatch):
    sizes, download = [], web.download
    monkeypatch.setattr(
        web, "download", lambda wanted: sizes.append(wanted[0].stop - wanted[0].start) or download(wanted)
    )
    url, limit = bucket.upload(Path(stores["none"])), FIELD.nbytes // 2
    old, other = tmp_path / "00" / ("0" * 30), tmp_path / "00" / "notes.txt"
    old.parent.mkdir()
    for path in (old, other):
        path.write_bytes(bytes(4_000_000))
        os.utime(path, (0, 0))
    data = ShardedDataset(url, storage=bucket.storage, disk_cache=tmp_path, disk_cache_size=limit, **STREAMED)
    assert_true_values(data)
    assert sum(sizes) >= FIELD.nbytes
    assert other.exists() and not old.exists()
    assert 0.8 * limit < sum(path.stat().st_blocks * 512 for path in tmp_path.glob("*/*") if path != other) <= limit
    data.set_epoch(1)
    sizes.clear()
    assert_true_values(data)
    assert sum(sizes) < 0.75 * FIELD.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("buffer", [2000, "1GB"])
def test_batches_of_16_bits_are_torchs_rounding_in_the_same_order(tmp_path, dtype, buffer):
    data = weather().assign(count=("time", np.arange(40)), height=("lat", np.float32([1.001, 2, 3, 4, 5])))
    data.to_zarr(tmp_path, consolidated=False)
    arguments = {"variables": ["air", "count", "height", "lat"], "window": 2, "batch_size": 4, "buffer": buffer}
    halved = ShardedDataset(tmp_path, dtype=dtype, **arguments)
    assert f"torch.{halved.layout['air'][0]}" == str(dtype)
    for found, full in zip(halved, ShardedDataset(tmp_path, **arguments), strict=True):
        for name, tensor in full.items():
            expected = tensor.to(dtype) if name in ("air", "height") else tensor
            torch.testing.assert_close(found[name], expected, rtol=0, atol=0)


def test_a_value_too_large_for_float16_is_refused(stores):
    with pytest.raises(DataError, match=r"(?s)v/c/\d/0/0: a value is too large for float16.*bfloat16"):
        list(ShardedDataset(stores["lz4"], dtype="float16"))


def test_a_static_value_too_large_for_float16_is_refused(tmp_path):
    weather().assign(height=("lat", np.float32([1, 2, 3, 4, 1e5]))).to_zarr(tmp_path, consolidated=False)
    with pytest.raises(DataError, match="100000: a value is too large for float16"):
        ShardedDataset(tmp_path, variables=["air", "height"], dtype="float16")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("buffer", [2000, "1GB"])
def test_other_tools_zarr_is_decoded(tmp_path, version, buffer):
    data = weather().where(lambda d: d.air < 287).transpose("lat", "time", "lon")
    data["wind"] = data.air.astype("float64") - 280
    packed = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -32767, "chunks": (2, 7, 4)}
    data.to_zarr(
        tmp_path, zarr_format=version, encoding={"air": packed, "wind": {"_FillValue": -999.0}}, consolidated=False
    )
    expected = xr.open_zarr(tmp_path, consolidated=False).transpose("time", ...).astype("float32").load()
    batches = list(ShardedDataset(tmp_path, window=2, batch_size=5, buffer=buffer))
    assert sorted(itertools.chain(*indices(batches))) == list(range(39))
    for batch, name in itertools.product(batches, ("air", "wind")):
        assert batch[name].dtype == torch.float32
        np.testing.assert_array_equal(batch[name], expected[name].values[batch["index"].numpy()[:, None] + [0, 1]])


def test_zarr_without_axis_names_on_s3(tmp_path, bucket):
    group = zarr.open_group(tmp_path / "plain.zarr", mode="w")
    images = np.arange(20 * 9, dtype="uint8").reshape(20, 3, 3)
    group.create_array("image", data=images, chunks=(2, 3, 3), shards=(8, 3, 3), compressors=zarr.codecs.GzipCodec())
    group.create_array("label", data=np.arange(20))
    (batch,) = ShardedDataset(bucket.upload(tmp_path / "plain.zarr"), storage=bucket.storage)
    np.testing.assert_array_equal(batch["image"], images[batch["label"]])


def test_float64_arrives_only_where_it_is_declared(tmp_path):
    values = ("time", -30000 + 1e-6 * np.arange(4))
    xr.Dataset({"energy": values, "other": values}).to_netcdf(tmp_path / "a.nc")
    (batch,) = ShardedDataset(run(Fetch(url=tmp_path / "a.nc", float64=["energy"]), cache=tmp_path).url, shuffle=False)
    assert (batch["energy"].tolist(), batch["other"].dtype) == (values[1].tolist(), torch.float32)


@pytest.mark.parametrize("codec", ["lz4", "none"])
@pytest.mark.parametrize("damage", ["delete", "flip", "truncate"])
def test_damage_is_named_and_never_read_as_fill(stores, tmp_path, codec, damage, loader_threads):
    shard = Path(shutil.copytree(stores[codec], tmp_path / "copy.zarr"), "v/c/2/0/0")
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 4
    shard.unlink() if damage == "delete" else shard.write_bytes(content if damage == "flip" else content[:-999])
    with pytest.raises(DataError, match="v/c/2/0/0 is damaged"):
        assert_true_values(ShardedDataset(tmp_path / "copy.zarr", **STREAMED))
    assert not loader_threads()


def test_missing_coordinate_is_damage_too(tmp_path):
    url = run(Split(input=weather(), fractions={"train": 1}), cache=tmp_path).url
    Path(url, "time/c/0").unlink()
    with pytest.raises(DataError, match="time/c/0 is damaged: it is missing"):
        ShardedDataset(url, window=2)


@pytest.fixture
def one_piece_a_thread(monkeypatch):
    """Then a read that is held up holds up no other."""
    monkeypatch.setattr("pipeline.loader.pool.holding._ONE_THREAD_BYTES", FIELD[0].nbytes)


@pytest.mark.usefixtures("one_piece_a_thread")
def test_error_in_a_read_ahead_does_not_wait_for_its_step(stores, monkeypatch):
    failed, calls, opening = threading.Event(), itertools.count(), RangeReader.open

    def failing(*given):
        if next(calls) == 60:  # needed at the fourth step, or later
            threading.Timer(0.2, failed.set).start()
            raise DataError("broken")
        return opening(*given)

    monkeypatch.setattr(RangeReader, "open", failing)
    taken = 0
    with pytest.raises(DataError, match="broken"):
        for _ in ShardedDataset(stores["lz4"], buffer=STREAMED["buffer"], batch_size=2):
            failed.wait(30)
            taken += 1
    assert taken <= 4


@pytest.mark.slow
def test_few_large_chunks_are_downloaded_at_once(tmp_path, bucket, monkeypatch):
    values = np.arange(1, 13, dtype="f4").repeat(1_000_000).reshape(12, -1)
    group = zarr.open_group(tmp_path / "large.zarr", mode="w")
    group.create_array("v", data=values, chunks=(1, 1_000_000), dimension_names=["sample", "x"])  # zstd has no blocks
    monkeypatch.setenv(units.CORES, "1")
    data = ShardedDataset(bucket.upload(tmp_path / "large.zarr"), storage=bucket.storage, batch_size=4, buffer="32MB")
    readers, most, part = set(), [], RangeReader.part

    def slowly(*given):
        readers.add(threading.get_ident())
        most.append(len(readers))
        time.sleep(0.05)
        found = part(*given)
        readers.discard(threading.get_ident())
        return found

    monkeypatch.setattr(RangeReader, "part", slowly)
    assert sorted(value for batch in data for value in batch["v"][:, -1].tolist()) == list(range(1, 13))
    assert max(most) <= 2  # two chunks of 4 MB are a quarter of the buffer


def test_abandoned_iterator_leaves_no_thread(stores, loader_threads):
    batches = iter(ShardedDataset(stores["lz4"], **STREAMED))
    next(batches)
    del batches
    gc.collect()
    assert not loader_threads()


def test_batches_arrive_on_the_device(stores):
    device = "cuda" if torch.cuda.is_available() else "meta"
    batch = next(iter(ShardedDataset(stores["lz4"], device=device, **STREAMED)))
    assert {tensor.device.type for tensor in batch.values()} == {device}


@pytest.mark.parametrize("encoding", [{}, {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280, "_FillValue": 0}])
@pytest.mark.parametrize("version", [2, 3])
def test_xarrays_copy_of_our_store_is_another_tools_store(tmp_path, encoding, version):
    ours = xr.open_zarr(run(Split(input=weather().where(lambda d: d.lat < 70), fractions={"a": 1}), cache=tmp_path).url)
    ours.drop_encoding().to_zarr(
        tmp_path / "copy.zarr",
        zarr_format=version,
        encoding={"air": {**encoding, "chunks": (40, 1, 6)}},
        consolidated=False,
    )
    (batch,) = ShardedDataset(tmp_path / "copy.zarr", batch_size=40, shuffle=False)
    np.testing.assert_allclose(batch["air"], xr.open_zarr(tmp_path / "copy.zarr", consolidated=False).air, rtol=1e-6)


def test_wide_integers_keep_their_values(tmp_path):
    data = xr.Dataset({"count": ("time", np.int32([2**24 + 1, 2])), "id": ("time", np.uint64([2**63 + 5, 1]))})
    data.to_zarr(tmp_path, encoding={"count": {"_FillValue": -1}}, consolidated=False)
    (batch,) = ShardedDataset(tmp_path, shuffle=False)
    assert (batch["count"].tolist(), batch["id"].tolist()) == ([2**24 + 1, 2], [2**63 + 5, 1])


@pytest.mark.parametrize("codec", ["lz4", "none"])
def test_a_far_lead_does_not_read_the_steps_between(stores, bytes_read, codec):
    data = ShardedDataset(stores[codec], window=2, lead=140, batch_size=2, buffer="3MB")
    assert 0 < bytes_read(data) <= 1.1 * 19 * 3 * FIELD[0].nbytes
    for batch in data:
        np.testing.assert_array_equal(batch["v"], FIELD[batch["index"].numpy()[:, None] + [0, 1, 141]])


@pytest.mark.parametrize("rows", [1, 4])
def test_crops_from_s3_take_one_request_a_row(tmp_path, bucket, monkeypatch, rows):
    data = xr.Dataset({"v": (("time", "lat", "lon"), FIELD[:12])}, {"lon": np.arange(256) * 360 / 256})
    data.to_netcdf(tmp_path / "a.nc")
    url = bucket.upload(Path(run(Fetch(url=tmp_path / "a.nc", partition_rows=rows), cache=tmp_path).url))
    requests, request = [], web.Client.request  # those for an index start from the end
    monkeypatch.setattr(
        web.Client, "request", lambda *a: requests.extend([1] * (a[2] >= 0 and "/v/" in a[1])) or request(*a)
    )
    crops = ShardedDataset(url, storage=bucket.storage, window=2, crop={"lat": 200, "lon": 256}, buffer=1, batch_size=2)
    for batch in crops:
        for values, row, (y, x) in zip(batch["v"], batch["index"].tolist(), batch["origin"].tolist(), strict=True):
            assert np.array_equal(values, np.roll(FIELD[row : row + 2, y : y + 200], -x, axis=2))
    assert 0 < len(requests) <= 2 * crops.samples


def test_a_buffer_too_small_for_its_crops_names_one_that_is_not(stores, bytes_read):
    arguments = {"crop": {"lat": 125, "lon": 32}, "batch_size": 48}
    with pytest.warns(UserWarning, match="8 times the data are read") as caught:
        cramped = ShardedDataset(stores["lz4"], buffer="1MB", **arguments)
    ample = ShardedDataset(stores["lz4"], buffer=re.search(r"\d+MB", str(caught[0].message))[0], **arguments)
    assert bytes_read(cramped) == pytest.approx(8 * bytes_read(ample), rel=0.25)


@pytest.mark.parametrize("crop", [None, {"lat": 100, "lon": 128}])
def test_a_slow_store_is_asked_before_slots_are_free(stores, bucket, monkeypatch, crop, loader_threads):
    url, download = bucket.upload(Path(stores["lz4"])), web.download
    arguments = {"window": 2, "crop": crop, "batch_size": 2, "buffer": 1}
    waits, wait = [], pool._Vacancy.wait
    monkeypatch.setattr(pool._Vacancy, "wait", lambda self: waits.append(self) or wait(self))
    expected = list(itertools.islice(ShardedDataset(stores["lz4"], **arguments), 60))
    monkeypatch.setattr(web, "download", lambda *given: time.sleep(0.02) or download(*given))
    found = list(itertools.islice(ShardedDataset(url, storage=bucket.storage, **arguments), 60))
    assert waits
    assert all(torch.equal(a["v"], b["v"]) for a, b in zip(found, expected, strict=True))
    assert not loader_threads()


@pytest.mark.usefixtures("one_piece_a_thread")
def test_an_iterator_may_be_collected_in_a_thread_that_its_readers_wait_for(stores, monkeypatch, loader_threads):
    waiting, served = threading.Event(), threading.Event()
    calls, opening = itertools.count(), RangeReader.open

    def stalling(*given):
        if next(calls) == 40:  # read ahead, and needed only after some steps
            waiting.set()
            served.wait(60)
        return opening(*given)

    monkeypatch.setattr(RangeReader, "open", stalling)
    held = [iter(ShardedDataset(stores["lz4"], buffer=STREAMED["buffer"], batch_size=2, threads=2))]
    next(held[0])
    assert waiting.wait(60)
    readers = loader_threads()
    event_loop = threading.Thread(target=held.clear)  # as zarr's or fsspec's, when it collects garbage
    event_loop.start()
    event_loop.join(20)
    stuck = event_loop.is_alive()
    served.set()
    for thread in readers:
        thread.join(60)
    assert not stuck and not any(thread.is_alive() for thread in readers)


@pytest.mark.parametrize("taken", [1, None])
def test_the_buffer_goes_with_its_dataset_without_the_garbage_collector(stores, taken):
    data = ShardedDataset(stores["lz4"], **STREAMED)
    gc.disable()
    try:
        list(itertools.islice(data, taken))
        slots = weakref.ref(data._idle[0].holding)
        del data
        assert slots() is None
    finally:
        gc.enable()


def test_large_rows_come_from_s3_along_another_axis(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr("pipeline.zarr.chunked.REQUEST_BYTES", 1)
    values = FIELD[:3, :5, :4]
    xr.Dataset({"v": (("time", "lat", "lon"), values)}).to_netcdf(tmp_path / "a.nc")
    url = bucket.upload(Path(run(Fetch(url=tmp_path / "a.nc"), cache=tmp_path).url))
    (batch,) = ShardedDataset(url, storage=bucket.storage, along="lat", shuffle=False)
    np.testing.assert_array_equal(batch["v"], values.transpose(1, 0, 2))
