"""Every value in these stores encodes its own position, so a batch can be checked against its indices."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from pipeline import ConfigError, ShardedDataset, run
from pipeline.zarr.chunked import ChunkedArray
from stages import Fetch, Split

pytestmark = pytest.mark.filterwarnings("ignore:this pass repeats", "ignore:the buffer cannot hold", "ignore:.*fork")
quick = settings(max_examples=25, deadline=None, derandomize=True)

HOURS = np.r_[0:150, 155:400]  # a gap after row 149
SERIES = np.arange(len(HOURS) * 6 * 8, dtype="float32").reshape(-1, 6, 8)
RUNS = np.arange(30 * 12 * 6 * 8, dtype="float32").reshape(30, 12, 6, 8)
LABELS = ["train"] * 316 + ["test"] * 79


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    grid = {"lat": np.arange(6.0), "lon": np.arange(8) * 45.0}
    time = np.datetime64("2020-01-01", "ns") + HOURS * np.timedelta64(1, "h")
    series = xr.Dataset(
        {
            "v": (("time", "lat", "lon"), SERIES),
            "row": ("time", np.arange(len(HOURS))),
            "land": (("lat", "lon"), SERIES[0]),
        },
        {"time": time, **grid},
    )
    runs = xr.Dataset(
        {"v": (("sample", "time", "lat", "lon"), RUNS), "row": ("sample", np.arange(30))}, {"time": np.arange(12.0)}
    )
    urls = {}
    for name, data in {"series": series, "runs": runs}.items():
        data.to_netcdf(folder / f"{name}.nc")
        source = Fetch(url=folder / f"{name}.nc", gaps="allow", partition_rows=20)
        urls[name] = run(Split(input=source, fractions={"train": 0.8, "test": 0.2}), cache=folder).url
    return urls


def identities(batch):
    columns = [
        batch[key].reshape(len(batch[key]), -1)
        for key in ("index", "offset", "origin")
        if key in batch and len(batch[key])
    ]
    return list(map(tuple, torch.cat(columns, dim=1).tolist())) if columns else []


def global_batches(url, world, epoch=0, state=None, **arguments):
    ranks = [ShardedDataset(url, rank=rank, world_size=world, **arguments) for rank in range(world)]
    for data in ranks:
        data.load_state_dict(state) if state else data.set_epoch(epoch)
    return [[sample for batch in step for sample in identities(batch)] for step in zip(*ranks, strict=True)]


orders = st.fixed_dictionaries(
    {
        "batch_size": st.sampled_from([4, 12, 60]),
        "buffer": st.sampled_from([1, 20_000, 50_000, "1GB"]),
        "shuffle": st.booleans(),
        "seed": st.integers(0, 3),
    }
)


@pytest.mark.slow
@quick
@given(
    order=orders,
    window=st.integers(1, 5),
    stride=st.integers(1, 3),
    step=st.integers(1, 2),
    lead=st.none() | st.integers(1, 3),
    split=st.sampled_from([None, "train", "test"]),
)
def test_each_valid_window_comes_once_with_its_values(stores, order, window, stride, step, lead, split):
    frames = [i * step for i in range(window)] + ([(window - 1) * step + lead] if lead else [])
    expected = [
        row
        for first, stop in ((0, 150), (150, 316), (316, 395))
        if split in (None, LABELS[first])
        for row in range(first, stop - frames[-1], stride)
    ]
    data = ShardedDataset(stores["series"], split=split, window=window, stride=stride, step=step, lead=lead, **order)
    batches = list(data)
    assert len(batches) == len(data) == -(-len(expected) // order["batch_size"])
    index = torch.cat([batch["index"] for batch in batches]).numpy()
    assert (sorted(index) if order["shuffle"] else index.tolist()) == expected
    np.testing.assert_array_equal(torch.cat([batch["v"] for batch in batches]), SERIES[index[:, None] + frames])
    np.testing.assert_array_equal(torch.cat([batch["row"] for batch in batches]), index[:, None] + frames)


@pytest.mark.slow
@quick
@given(order=orders, window=st.integers(1, 12), crop=st.sampled_from([None, {"lon": 3}, {"lat": 2, "lon": 4}]))
def test_windows_inside_trajectories(stores, order, window, crop):
    batches = list(ShardedDataset(stores["runs"], split="train", window=window, crop=crop, **order))
    samples = [sample for batch in batches for sample in identities(batch)]
    assert len(set(samples)) == len(samples)
    assert {sample[:2] for sample in samples} == set(itertools.product(range(24), range(13 - window)))
    for (row, offset, *origin), values in zip(samples, torch.cat([batch["v"] for batch in batches]), strict=True):
        box = {dim: slice(start, start + crop[dim]) for dim, start in zip(crop or (), origin, strict=True)}
        assert np.array_equal(
            values, RUNS[row, offset : offset + window, box.get("lat", slice(None)), box.get("lon", slice(None))]
        )
    assert all(torch.equal(batch["row"], batch["index"]) for batch in batches)


@pytest.mark.slow
@quick
@given(order=orders, height=st.integers(2, 6), width=st.integers(2, 8))
def test_crops_wrap_in_longitude_and_bring_static_fields_and_coordinates(stores, order, height, width):
    names = ["v", "land", "lon", "time"]
    data = ShardedDataset(
        stores["series"], split="test", variables=names, window=2, crop={"lon": width, "lat": height}, **order
    )
    batch = {
        key: torch.cat(parts).numpy()
        for key, *parts in zip([*names, "index", "origin"], *(b.values() for b in data), strict=True)
    }
    lon = (batch["origin"][:, :1] + np.arange(width)) % 8
    lat = batch["origin"][:, 1:] + np.arange(height)
    rows = batch["index"][:, None] + np.arange(2)
    np.testing.assert_array_equal(
        batch["v"], SERIES[rows[:, :, None, None], lat[:, None, :, None], lon[:, None, None, :]]
    )
    np.testing.assert_array_equal(batch["land"], SERIES[0][lat[:, :, None], lon[:, None, :]])
    np.testing.assert_array_equal(batch["lon"], 45 * lon)
    np.testing.assert_array_equal(batch["time"], 1577836800 + 3600 * HOURS[rows])
    assert len({(row, *origin) for row, origin in zip(batch["index"], batch["origin"].tolist(), strict=True)}) == len(
        rows
    )
    if height < 6:  # otherwise there is only one band
        assert abs(len(rows) / 78 - 48 / (height * width)) <= 8 // width / 2


@pytest.mark.slow
@quick
@given(
    order=orders,
    name=st.sampled_from(["series", "runs"]),
    crop=st.sampled_from([None, {"lat": 3, "lon": 4}]),
    taken=st.floats(0, 1),
)
def test_global_batches_and_resumption_do_not_depend_on_the_ranks(stores, order, name, crop, taken):
    arguments = {"split": "train", "window": 3, "crop": crop, **order}
    whole = global_batches(stores[name], 1, epoch=2, **arguments)
    assert global_batches(stores[name], 4, epoch=2, **arguments) == whole
    data, steps = ShardedDataset(stores[name], **arguments), round(taken * len(whole))
    data.set_epoch(2)
    list(itertools.islice(data, steps))
    assert global_batches(stores[name], 2, state=data.state_dict(), **arguments) == whole[steps:]


def test_millions_of_single_samples_are_shuffled_without_a_table(stores, monkeypatch):
    monkeypatch.setattr("pipeline.loader.order.lanes._MOST_SORTED_SAMPLES", 0)
    monkeypatch.delattr("pipeline.loader.order.lanes.BlockShuffle")
    url, arguments = stores["series"], {"split": "test", "window": 2, "batch_size": 12, "buffer": 1}
    whole = global_batches(url, 1, **arguments)
    rows = [row for batch in whole for (row,) in batch]
    assert sorted(rows) == list(range(316, 394)) != rows
    assert global_batches(url, 4, **arguments) == whole != global_batches(url, 1, epoch=1, **arguments)
    assert global_batches(url, 2, state={"epoch": 0, "step": 3}, **arguments) == whole[3:]
    for batch in ShardedDataset(url, crop={"lat": 3, "lon": 4}, rank=1, world_size=2, **arguments):
        for values, (row, lat, lon) in zip(batch["v"], identities(batch), strict=True):
            np.testing.assert_array_equal(values, np.roll(SERIES[row : row + 2, lat : lat + 3], -lon, 2)[..., :4])


@pytest.mark.parametrize("buffer", [50_000, "1GB"])
def test_order_changes_with_epoch_and_seed(stores, buffer):
    drawn = [
        global_batches(stores["series"], 1, epoch, seed=seed, buffer=buffer)
        for epoch, seed in ((0, 0), (0, 0), (1, 0), (0, 1))
    ]
    assert drawn[0] == drawn[1] and drawn[0] != drawn[2] != drawn[3] != drawn[0]


def test_rows_have_no_window_axis_and_drop_last_drops(stores):
    data = ShardedDataset(stores["runs"], batch_size=8, drop_last=True)
    assert [tuple(batch["v"].shape) for batch in data] == [(8, 12, 6, 8)] * 3


def test_a_buffer_too_small_for_bands_gets_a_warning_unless_no_pool_is_asked_for(stores, recwarn):
    arguments = {"crop": {"lat": 3, "lon": 2}, "batch_size": 60}
    ShardedDataset(stores["series"], buffer=1, **arguments)
    assert not [warning for warning in recwarn if "band of crops" in str(warning.message)]
    with pytest.warns(UserWarning, match="4 times the data"):
        ShardedDataset(stores["series"], buffer=1000, **arguments)


def test_mistakes(stores):
    with pytest.raises(ConfigError, match=r"30 or 33.*1, 2, 4, 8"):
        ShardedDataset(stores["series"], batch_size=32, rank=0, world_size=3)
    with pytest.raises(ConfigError, match="did you mean 'train'"):
        ShardedDataset(stores["series"], split="trian")
    with pytest.raises(ConfigError, match="threads takes a whole number from 1"):
        ShardedDataset(stores["series"], threads=-1)
    with pytest.raises(ConfigError, match="another sample order"):
        ShardedDataset(stores["series"], seed=1).load_state_dict(ShardedDataset(stores["series"]).state_dict())


def test_leaving_early_leaves_no_thread(stores, loader_threads):
    for _ in ShardedDataset(stores["series"], buffer=20_000, batch_size=4):
        assert loader_threads()
        break
    assert not loader_threads()


def test_numpy_integers_give_the_same_order(stores):
    plain = {"seed": 3, "lead": 2, "window": 2, "batch_size": 8}
    data = ShardedDataset(stores["series"], **{name: np.int64(value) for name, value in plain.items()})
    data.load_state_dict(ShardedDataset(stores["series"], **plain).state_dict())
    assert [identities(batch) for batch in data] == global_batches(stores["series"], 1, **plain)


def test_windows_run_along_t_and_never_across_runs(tmp_path):
    xr.Dataset({"u": (("run", "t", "lat", "lon"), RUNS)}).to_zarr(tmp_path / "t.zarr", consolidated=False)
    assert ShardedDataset(tmp_path / "t.zarr", window=4).samples == 30 * 9
    xr.Dataset({"u": (("shot", "step", "lat", "lon"), RUNS)}).to_zarr(tmp_path / "step.zarr", consolidated=False)
    with pytest.raises(ConfigError, match="rows along 'shot' are not steps of time"):
        ShardedDataset(tmp_path / "step.zarr", window=4)


@pytest.mark.slow
@settings(max_examples=10, deadline=None, derandomize=True)
@given(share=st.sampled_from([0.02, 0.3, 0.5]), blend=st.booleans(), taken=st.integers(0, 50), seed=st.integers(0, 3))
def test_mixture_follows_its_weights_on_any_ranks_and_resumes(stores, share, blend, taken, seed):
    def mixture(rank=0, world=1):
        place = {"batch_size": 6, "rank": rank, "world_size": world}
        parts = [ShardedDataset(stores["series"], split=split, **place) for split in ("train", "test")]
        return ShardedDataset.mix(parts, [10 * share, 10 * (1 - share)], steps=50, seed=seed, blend=blend)

    data, epochs = mixture(), []
    for epoch in range(2):
        data.set_epoch(epoch)
        epochs.append(list(data))
    batch = {key: torch.cat([part[key] for part in itertools.chain(*epochs)]) for key in ("v", "index", "source")}
    np.testing.assert_array_equal(batch["v"], SERIES[batch["index"]])
    assert torch.equal(batch["source"], (batch["index"] >= 316).long())
    first = batch["index"][batch["source"] == 0].tolist()
    assert abs(len(first) - share * 600) <= 6 and len(set(first)) == len(first)  # under one epoch of it
    assert any(len(set(part["source"].tolist())) == 2 for part in itertools.chain(*epochs)) == blend
    ranks = [mixture(rank, 2) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(data.state_dict(step=taken))
    resumed = [torch.cat([part["index"] for part in step]).tolist() for step in zip(*ranks, strict=True)]
    assert resumed == [part["index"].tolist() for part in epochs[1][taken:]]


def test_mixture_of_other_shapes_needs_whole_batches(stores):
    parts = [ShardedDataset(stores["series"], batch_size=8), ShardedDataset(stores["runs"], batch_size=2)]
    with pytest.raises(ConfigError, match="blend=False"):
        ShardedDataset.mix(parts, [1, 1])
    shapes = {tuple(batch["v"].shape) for batch in ShardedDataset.mix(parts, [1, 1], blend=False)}
    assert shapes == {(8, 6, 8), (2, 12, 6, 8)}


@pytest.mark.parametrize("buffer", [1, 100_000])
@pytest.mark.parametrize("crop", [None, {"lon": 4}])
def test_far_frames_inside_trajectories(stores, buffer, crop):
    for batch in ShardedDataset(stores["runs"], window=2, lead=[7, 4], crop=crop, buffer=buffer, batch_size=8):
        for (row, offset, *origin), values in zip(identities(batch), batch["v"], strict=True):
            expected = RUNS[row, offset + np.array([0, 1, 8, 5])]
            assert np.array_equal(values, expected[..., origin[0] : origin[0] + 4] if crop else expected)


def test_gaps_are_found_in_other_forms_of_time(tmp_path):
    steps = np.array([0, 1, 2, 10, 11, 12])
    dated = xr.Dataset(
        {"u": ("time", steps)}, {"valid_time": ("time", np.datetime64("2020-01-01", "ns") + steps * 10**9)}
    )
    own = xr.Dataset({"u": (("trajectory", "t"), [steps, steps])}, {"time": (("trajectory", "t"), [steps, steps + 5])})
    for name, data in {"dated": dated, "own": own}.items():
        data.to_zarr(tmp_path / name, consolidated=False)
        (batch,) = ShardedDataset(tmp_path / name, window=2)
        assert set(map(tuple, batch["u"].tolist())) == {(0, 1), (1, 2), (10, 11), (11, 12)}


def test_an_unused_iterator_keeps_the_loaded_place(stores):
    data = ShardedDataset(stores["series"])
    data.load_state_dict(data.state_dict(step=10))
    iter(data)
    assert sum(1 for _ in data) == len(data) - 10


@pytest.mark.parametrize(("batch_size", "window", "world"), [(96, None, 32), (144, 3, 4), (240, 2, 5)])
def test_lanes_of_a_large_batch_share_blocks_yet_ranks_read_their_own(tmp_path, monkeypatch, batch_size, window, world):
    steps = np.r_[0:9_001, 9_005:9_010, 9_020:30_000]  # two gaps, with a block of a few samples between them
    time = np.datetime64("2020-01-01", "ns") + steps * np.timedelta64(1, "h")
    rows = np.arange(len(steps), dtype="float32")
    xr.Dataset({"v": ("time", rows)}, {"time": time}).to_zarr(
        tmp_path, consolidated=False, encoding={"v": {"chunks": 8_000}}
    )
    read, reads = [], ChunkedArray.reads

    def counting(self, transfers):
        read.extend(transfer.axes[0][0].count for transfer in transfers if self.url.endswith("/v"))
        return reads(self, transfers)

    monkeypatch.setattr(ChunkedArray, "reads", counting)
    arguments = {"batch_size": batch_size, "window": window, "buffer": 60_000}
    batches = list(ShardedDataset(tmp_path, **arguments))
    index, frames = torch.cat([batch["index"] for batch in batches]), np.arange(window or 1)
    assert (
        sorted(index.tolist())
        == np.flatnonzero(steps[frames[-1] :] - steps[: len(steps) - frames[-1]] == frames[-1]).tolist()
    )
    assert np.array_equal(
        torch.cat([batch["v"] for batch in batches]).reshape(len(index), -1), index.numpy()[:, None] + frames
    )
    assert max(read) > 60_000 / 4 / batch_size  # longer than a lane's share of the buffer
    alone, read[:] = sum(read), []
    assert global_batches(tmp_path, world, **arguments) == [identities(batch) for batch in batches]
    assert sum(read) <= 1.01 * alone


def test_the_loader_does_not_import_xarray(stores):
    code = "import sys, pipeline; next(iter(pipeline.ShardedDataset(sys.argv[1]))); print('xarray' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, stores["series"]], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "False"


def test_a_worker_frees_the_blocks_that_end_at_the_steps_it_skips(stores):
    data = ShardedDataset(stores["series"], variables=["v"], batch_size=48, buffer=48 * 2 * SERIES[0].nbytes * 5 // 4)
    loader = DataLoader(data, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60)
    batches = list(loader)
    assert list(map(identities, batches)) == list(map(identities, data))
    assert all(np.array_equal(batch["v"], SERIES[batch["index"]]) for batch in batches)
