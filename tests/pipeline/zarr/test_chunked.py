"""Other tools' arrays, as zarr-python writes them, through the core."""

import os
import struct

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

from pipeline import DataError, ShardedDataset, Storage, View, ZarrGroup, core
from pipeline.arrays import views
from pipeline.core import interpreter
from pipeline.storage.direct import RangeReader

pytestmark = pytest.mark.filterwarnings("ignore:.*not in the Zarr version 3")

SMALL = np.arange(7 * 5 * 6, dtype="float32").reshape(7, 5, 6)
LEVELS = np.round(np.random.default_rng(0).normal(size=(2, 13, 180, 241)), 2).astype("float32")
SHARDS = {"shape": (6, 4, 8), "index_location": "start"}


def write(folder, values, zarr_format=3, **settings):
    group = zarr.open_group(folder, mode="w", zarr_format=zarr_format)
    array = group.create_array("v", shape=values.shape, dtype=values.dtype, **settings)
    array[:] = values
    return array


def levels_of(group, levels):
    picked = views.Rearranged(group.direct("v"), range(4), [None, views.Steps(levels)])
    return picked.read((slice(0, 2), slice(0, len(levels)), slice(0, 180), slice(0, 241)))


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        ("f4", {"zarr_format": 2, "compressors": numcodecs.Blosc("lz4")}),
        (">i2", {"zarr_format": 2, "compressors": numcodecs.Zlib(), "order": "F"}),
        (">f8", {"zarr_format": 2, "compressors": numcodecs.GZip(), "filters": [numcodecs.Shuffle(8)]}),
        ("u1", {"zarr_format": 2, "compressors": None, "chunk_key_encoding": {"name": "v2", "separator": "/"}}),
        ("bool", {"zarr_format": 2, "compressors": numcodecs.Zstd()}),
        ("f2", {"compressors": [ZstdCodec(checksum=True), Crc32cCodec()]}),
        ("c8", {"compressors": GzipCodec(), "chunk_key_encoding": {"name": "default", "separator": "."}}),
        ("i4", {"compressors": BloscCodec(cname="zstd", shuffle="bitshuffle"), "serializer": BytesCodec(endian="big")}),
        ("f4", {"filters": [TransposeCodec(order=(2, 0, 1))], "shards": SHARDS}),
        ("i8", {"compressors": None, "shards": (6, 4, 4)}),
    ],
)
def test_the_core_reads_what_zarr_writes(tmp_path, dtype, settings):
    values = SMALL.astype(dtype)
    values[:3, :2], values[6:] = 1, 1  # chunks and whole shards of fill, which are left out
    write(tmp_path, values, chunks=(3, 2, 4), fill_value=values.flat[0], **settings)
    reader = ZarrGroup(Storage(), str(tmp_path)).direct("v")
    for box in (np.s_[0:7, 0:5, 0:6], np.s_[2:7, 1:4, 3:5]):
        np.testing.assert_array_equal(reader.read(box), values[box])


@pytest.mark.parametrize(
    "settings",
    [
        {"zarr_format": 2, "compressors": numcodecs.Blosc("lz4", blocksize=8192)},
        {"zarr_format": 2, "compressors": numcodecs.Blosc("zstd", 1, numcodecs.Blosc.BITSHUFFLE, blocksize=32768)},
        {"zarr_format": 2, "compressors": numcodecs.Blosc("lz4", clevel=0)},
        {"compressors": None},
        {"compressors": BloscCodec(cname="lz4", shuffle="shuffle", blocksize=8192), "shards": LEVELS.shape},
    ],
)
@pytest.mark.parametrize("compiled", [True, False])
def test_only_the_blocks_of_wanted_levels_are_read(tmp_path, monkeypatch, settings, compiled):
    write(tmp_path, LEVELS, chunks=(1, 13, 180, 241), **settings)
    sizes, part = [], RangeReader.part_holding
    monkeypatch.setattr(RangeReader, "part_holding", lambda *a: sizes.append(a[2][:, 1].sum()) or part(*a))
    if not compiled:
        monkeypatch.setattr(core, "engine", lambda: interpreter)
    group = ZarrGroup(Storage(), str(tmp_path))
    np.testing.assert_array_equal(levels_of(group, [12, 0]), LEVELS[:, [12, 0]])
    assert sum(sizes) < 0.3 * sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    np.testing.assert_array_equal(levels_of(group, list(range(13))), LEVELS)


def test_blocks_may_lie_in_any_order_on_s3(tmp_path, bucket):
    write(tmp_path / "a.zarr", LEVELS, 2, chunks=(1, 13, 180, 241), compressors=numcodecs.Blosc("lz4", blocksize=8192))
    path = tmp_path / "a.zarr/v/1.0.0.0"
    frame = path.read_bytes()
    size, block = struct.unpack_from("<II", frame, 4)
    starts = np.frombuffer(frame, "<u4", -(-size // block), 16)
    ends = dict(zip(sorted(starts), [*sorted(starts)[1:], len(frame)], strict=True))
    body, moved = b"", np.zeros_like(starts)
    for number in np.random.default_rng(0).permutation(len(starts)):
        moved[number] = 16 + starts.nbytes + len(body)
        body += frame[starts[number] : ends[starts[number]]]
    path.write_bytes(frame[:16] + moved.tobytes() + body)
    np.testing.assert_array_equal(zarr.open_array(path.parent)[:], LEVELS)
    group = ZarrGroup(Storage(bucket.storage), bucket.upload(tmp_path / "a.zarr"), str(tmp_path / "disk"))
    for levels in ([3, 7], list(range(13)), [12]):
        np.testing.assert_array_equal(levels_of(group, levels), LEVELS[:, levels])


@pytest.mark.parametrize("values", [LEVELS, LEVELS[:, :2]], ids=["by blocks", "whole"])
@pytest.mark.parametrize("kept", [0, 9, 30, -1])
def test_a_cut_chunk_is_named(tmp_path, values, kept):
    write(tmp_path, values, 2, chunks=(1, *values.shape[1:]), compressors=numcodecs.Blosc("lz4"))
    path = tmp_path / "v/1.0.0.0"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=r"(?s)v/1\.0\.0\.0 is damaged.*write the store again"):
        list(ShardedDataset(tmp_path))


@pytest.mark.parametrize("values", [LEVELS, LEVELS[:, :5]], ids=["by blocks", "whole"])
@pytest.mark.parametrize("compiled", [True, False])
def test_a_wiped_block_is_not_read_as_zeros(tmp_path, monkeypatch, values, compiled):
    write(tmp_path, values, 2, chunks=(1, *values.shape[1:]), compressors=numcodecs.Blosc("lz4"))
    path = tmp_path / "v/1.0.0.0"
    frame = path.read_bytes()
    second_block = struct.unpack_from("<I", frame, 20)[0]
    path.write_bytes(frame[:second_block].ljust(len(frame), b"\0"))
    if not compiled:
        monkeypatch.setattr(core, "engine", lambda: interpreter)
    with pytest.raises(DataError, match=r"v/1\.0\.0\.0 is damaged"):
        list(ShardedDataset(tmp_path))


@pytest.mark.filterwarnings("ignore:.*zarr-python decodes", "ignore:this pass repeats")
@pytest.mark.parametrize("codec", [numcodecs.Blosc(), numcodecs.BZ2()])
@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_a_store_that_changes_while_it_is_read_is_an_error(tmp_path, codec, change):
    array = (
        write(tmp_path, LEVELS, 2, chunks=(1, 13, 180, 241), compressors=codec)
        if codec.codec_id == "blosc"
        else write(tmp_path, SMALL[..., None], 2, chunks=(1, 5, 6, 1), compressors=codec)
    )
    data = ShardedDataset(tmp_path, buffer=1, batch_size=1)
    list(data)
    if change == "deleted":
        os.unlink(tmp_path / "v/1.0.0.0")
    else:
        array[1] = 5
    with pytest.raises(DataError, match=r"v/1\.0\.0\.0 (has changed|was deleted) during the run"):
        list(data)


def test_another_codec_is_read_with_a_word_on_its_cost(tmp_path):
    write(tmp_path, SMALL, 2, chunks=(2, 5, 6), compressors=numcodecs.BZ2())
    with pytest.warns(UserWarning, match="uses the codec 'bz2', so zarr-python decodes it"):
        (batch,) = ShardedDataset(tmp_path, shuffle=False)
    np.testing.assert_array_equal(batch["v"], SMALL)


def test_many_views_of_one_chunk_are_read_together(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 60, 1, 9000)).astype("f4")
    group = zarr.open_group(tmp_path, mode="w", zarr_format=2)
    dims = ["time", "variable", "member", "cell"]
    codec = {"id": "blosc", "cname": "lz4", "blocksize": 1 << 15}
    attributes = {"_ARRAY_DIMENSIONS": dims}
    group.create_array("a", data=values, chunks=(1, *values.shape[1:]), compressors=codec, attributes=attributes)
    whole = View(ZarrGroup(Storage(), str(tmp_path)).reader("a"), dims)
    views = [whole.at(2, 0).at(1, step).take({"time": [1, 0]}).transposed(["cell", "time"]) for step in range(20, 60)]
    found = View.read_together([(view, (9000, 2)) for view in views])
    np.testing.assert_array_equal(found, values[::-1, 20:, 0].transpose(1, 2, 0))
