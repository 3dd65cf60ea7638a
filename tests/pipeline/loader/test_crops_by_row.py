"""Crops inside each row's own extent, and around favoured places."""

import numpy as np
import pytest
import torch
import xarray as xr
from images import noise, ome_zarr
from numpy.testing import assert_array_equal

from pipeline import ConfigError, DataError, ShardedDataset, run
from pipeline.graph.data import InMemory
from stages import Fetch

HEIGHTS, WIDTHS = np.array([40, 5, 23, 8, 31, 40] * 2), np.array([50, 30, 9, 8, 47, 17] * 2)
CROP = {"y": 8, "x": 8}
BUFFERS = pytest.mark.parametrize("buffer", ["1GB", 1_000_000, 100_000, 1], ids=["kept", "rows", "patches", "crops"])
FAVOUR = {"variable": "mask", "share": 0.5, "ignore": [0, 255]}


def stored(data, cache):
    return run(InMemory(data=data), cache=cache).url


def labelled(name, lengths):
    return "sample", lengths, {"extent_of": name, "padded_to": int(lengths.max())}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Each value tells its row and its place. The masks have one cell of class 1, and many of class 2 and of 255."""
    heights, widths = np.tile(HEIGHTS, 6), np.tile(WIDTHS, 6)
    row, y, x = np.ogrid[: len(heights), :40, :50]
    inside = (y < heights[:, None, None]) & (x < widths[:, None, None])
    mask = np.zeros(inside.shape)
    mask[::6, 3, 44], mask[::6, 30:, :6], mask[:, :2, :20] = 1, 2, 255
    fields = {"v": row * 10_000 + y * 100 + x, "mask": mask}
    data = xr.Dataset(
        {name: (("sample", "y", "x"), np.where(inside, own, np.nan).astype("f4")) for name, own in fields.items()},
        {"extent_y": labelled("y", heights), "extent_x": labelled("x", widths)},
    )
    return data, stored(data, tmp_path_factory.mktemp("cache"))


def joined(batches):
    batches = list(batches)
    return {name: torch.cat([batch[name] for batch in batches]).numpy() for name in batches[0]}


def epochs(dataset, count):
    return joined(batch for epoch in range(count) for batch in dataset.batches(epoch, range(len(dataset))))


@BUFFERS
@pytest.mark.parametrize("options", [{}, {"favour": FAVOUR}, {"shuffle": False}])
def test_crops_stay_inside_their_rows_and_are_as_many_as_fit(store, buffer, options):
    data, url = store
    epoch = joined(ShardedDataset(url, crop=CROP, batch_size=12, buffer=buffer, **options))
    rows, origins = epoch["index"], epoch["origin"]
    values = data.v.values
    assert_array_equal(epoch["v"], [values[r, y : y + 8, x : x + 8] for r, (y, x) in zip(rows, origins, strict=True)])
    extents = np.stack([data.extent_y, data.extent_x], axis=1)
    assert (origins <= np.maximum(extents[rows] - 8, 0)).all()
    room = np.maximum(extents / 8, 1).prod(axis=1)
    assert np.abs(np.bincount(rows) / room - 1).max() < 0.2


@pytest.mark.parametrize("buffer", ["1GB", 100_000])
def test_every_origin_of_a_row_is_reached_evenly(store, buffer):
    dataset = ShardedDataset(store[1], variables=["v"], crop=CROP, batch_size=48, buffer=buffer)
    drawn = epochs(dataset, 8)
    origins = drawn["origin"][drawn["index"] % 6 == 4]
    for own, count in zip(origins.T, (31 - 7, 47 - 7), strict=True):
        assert len(set(own)) == count and abs(own.mean() / (count - 1) - 0.5) < 0.05


@BUFFERS
def test_the_order_is_the_same_on_any_ranks_and_after_a_resume(store, buffer):
    def dataset(**place):
        return ShardedDataset(store[1], crop=CROP, favour=FAVOUR, batch_size=12, buffer=buffer, seed=3, **place)

    alone = list(dataset().batches(1, range(9)))
    ranks = [dataset(rank=rank, world_size=3) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict({**dataset().state_dict(), "epoch": 1, "step": 5})
    for whole, *shares in zip(alone[5:], *ranks, strict=False):
        for name, values in joined(shares).items():
            assert_array_equal(values, whole[name])
    with pytest.raises(ConfigError, match="another sample order"):
        ShardedDataset(store[1], crop=CROP, batch_size=12, buffer=buffer, seed=3).load_state_dict(ranks[0].state_dict())


@pytest.mark.parametrize("chunks, patch", [((8, 8, 8), (2, 2, 2)), ((1, 8, 64), (1, 1, 8)), ((64, 1, 1), (8, 1, 1))])
def test_crops_that_are_read_together_lie_along_the_sources_chunks(tmp_path, cache, chunks, patch):
    stage = Fetch(url=ome_zarr(tmp_path / "a.zarr", [noise(64, 64, 64)], "zyx", chunks=chunks), in_place=True)
    options = {"crop": dict.fromkeys("zyx", 8), "batch_size": 48, "buffer": 60 * 8 * 8**3 * 4, "shuffle": False}
    origins = next(iter(ShardedDataset(stage, cache=cache, **options)))["origin"][:8].numpy()
    assert tuple(len(set(along)) for along in origins.T) == patch


def test_a_share_of_crops_holds_a_class_and_a_small_class_is_as_likely_as_a_large_one(store):
    def shares(**options):
        drawn = epochs(ShardedDataset(store[1], variables=["mask"], crop=CROP, batch_size=256, **options), 20)
        masks = drawn["mask"][drawn["index"] % 6 == 0]
        return np.array([(masks == value).any(axis=(1, 2)).mean() for value in (1, 2)])

    plain, favoured = shares(), shares(favour=FAVOUR)
    assert plain.max() < 0.08 and np.abs(favoured - (0.25 + plain / 2)).max() < 0.02
    assert shares(favour={**FAVOUR, "share": 1}).sum() == pytest.approx(1)


@pytest.mark.parametrize("buffer", ["1GB", 1])
def test_favoured_crops_wrap_round_a_periodic_axis(cache, buffer):
    rain = np.zeros((3, 16, 36), "u1")
    rain[:, 5, 0] = 1
    url = stored(xr.Dataset({"rain": (("time", "lat", "lon"), rain)}, {"lon": np.arange(36) * 10.0}), cache)
    epoch = joined(
        ShardedDataset(url, crop={"lat": 4, "lon": 8}, favour={"variable": "rain", "share": 1}, buffer=buffer)
    )
    assert (epoch["rain"].sum(axis=(1, 2)) == 1).all() and (epoch["origin"][:, 1] > 28).all()


@pytest.mark.parametrize("buffer", ["1GB", 60_000, 1])
def test_windows_end_where_their_rows_do(cache, buffer):
    lengths = np.array([9, 2, 5] * 40)
    values = np.where(np.arange(9) < lengths[:, None], np.arange(9.0), np.nan)[..., None].repeat(25, axis=2)
    data = xr.Dataset({"v": (("sample", "time", "x"), values)}, {"steps": labelled("time", lengths)})
    epoch = joined(ShardedDataset(stored(data, cache), window=2, lead=2, buffer=buffer, batch_size=48))
    assert np.bincount(epoch["index"]).tolist() == [6, 0, 2] * 40
    assert_array_equal(epoch["v"][..., 0], epoch["offset"][:, None] + [0, 1, 3])


def test_a_favour_that_cannot_be_meant_is_refused(store):
    for options, message in [
        ({"favour": "mask"}, "places crops"),
        ({"crop": CROP, "favour": "masks"}, "no variable 'masks'"),
        ({"crop": CROP, "favour": {"variable": "mask", "share": 33}}, "between 0 and 1"),
        ({"crop": CROP, "favour": {"name": "mask"}}, "favour cannot be"),
    ]:
        with pytest.raises(ConfigError, match=message):
            ShardedDataset(store[1], **options)
    with pytest.raises(DataError, match="so they are no classes"):
        list(ShardedDataset(store[1], crop=CROP, favour="v"))
