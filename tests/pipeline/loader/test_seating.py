"""Samples that are decoded straight into future batches, against numpy and against samples that are gathered."""

import itertools

import numpy as np
import pytest
import torch
import xarray as xr

from pipeline import ShardedDataset
from pipeline.loader.pool.seating import Seating

SHAPE = (90, 2, 40, 72)
FIELD = np.arange(np.prod(SHAPE), dtype="f4").reshape(SHAPE)
CASES = {
    "rows": {"batch_size": 4, "buffer": "1.9MB"},
    "rows in order": {"batch_size": 4, "buffer": "1.9MB", "shuffle": False},
    "single windows": {"batch_size": 2, "buffer": "300kB", "window": 2, "lead": 5},
    "crops round the globe": {"batch_size": 6, "buffer": "1MB", "window": 2, "crop": {"lat": 12, "lon": 18}},
    "crops that overlap": {"batch_size": 96, "buffer": "1.9MB", "crop": {"level": 1, "lat": 13}},
    "half precision": {"batch_size": 4, "buffer": "1MB", "crop": {"lon": 24}, "dtype": "bfloat16"},
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """`zonal` lacks the axis that is cut into columns, and `label` all but the first."""
    arrays = {
        "field": (("time", "level", "lat", "lon"), FIELD),
        "zonal": (("lat", "time"), FIELD[:, 0, :, 0].T),
        "label": ("time", np.arange(len(FIELD))),
    }
    path, chunks = tmp_path_factory.mktemp("seating"), {"field": {"chunks": (2, 1, 16, 32)}}
    xr.Dataset(arrays, {"lon": np.arange(72) * 5.0}).to_zarr(path, zarr_format=2, encoding=chunks)
    return path


def true_values(batch, sample, arguments):
    frames = [0, 1, 6] if "lead" in arguments else [0, 1] if "window" in arguments else 0
    values = xr.DataArray(FIELD, dims=["time", "level", "lat", "lon"])[int(batch["index"][sample]) + np.array(frames)]
    for i, (dim, size) in enumerate(arguments.get("crop", {}).items()):
        values = values.isel({dim: (int(batch["origin"][sample, i]) + np.arange(size)) % values.sizes[dim]})
    return torch.from_numpy(values.values).to(batch["field"].dtype)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("steps", [slice(None), slice(3, None, 2)], ids=["all", "as a resumed worker"])
def test_seated_samples_are_the_true_values_and_equal_gathered_ones(store, case, steps, monkeypatch):
    monkeypatch.setattr("pipeline.loader.order.schedule._SAMPLES_AT_ONCE", 16)  # so that pieces span several stretches
    monkeypatch.setattr("pipeline.loader.pool.assembly._LONGEST_BUNDLE", 2)
    arguments = CASES[case]
    data = ShardedDataset(store, rank=1, world_size=2, **arguments)
    steps = range(len(data))[steps]
    seated = list(data.batches(0, steps))
    assert isinstance(data._idle[0].holding, Seating)
    for batch in seated[:: len(seated) // 5 + 1]:
        for sample, values in enumerate(batch["field"]):
            assert torch.equal(values, true_values(batch, sample, arguments))

    monkeypatch.setattr("pipeline.loader.dataset.can_seat", lambda *_: False)
    gathered = list(ShardedDataset(store, rank=1, world_size=2, **arguments).batches(0, steps))
    torch.testing.assert_close(seated, gathered, rtol=0, atol=0)


def test_a_batch_that_is_kept_stays_as_it_is_in_later_passes(store):
    data = ShardedDataset(store, **CASES["rows"])
    kept = list(itertools.islice(data, 3))
    for epoch in (1, 2):
        data.set_epoch(epoch)
        assert sum(len(batch["index"]) for batch in data) == len(FIELD)
    for batch in kept:
        np.testing.assert_array_equal(batch["field"], FIELD[batch["index"]])


def test_what_crops_share_is_not_held_once_for_each(tmp_path):
    arrays = {"x": (("time", "lat", "lon"), FIELD[:, 0]), "code": (("time", "n"), FIELD[:, 1].reshape(90, -1))}
    xr.Dataset(arrays).to_zarr(tmp_path, zarr_format=2)
    data = ShardedDataset(tmp_path, crop={"lat": 20, "lon": 8}, batch_size=4, buffer="1.5MB")
    assert sum(len(batch["index"]) for batch in data) == data.samples
    assert not data._blocks.resident and not isinstance(data._idle[0].holding, Seating)
