"""Random crops reach every origin, about equally often."""

import numpy as np
import pytest
import torch
import xarray as xr

from pipeline import ShardedDataset, run
from stages import Split


@pytest.mark.parametrize("buffer", ["1GB", "200kB"])
@pytest.mark.parametrize(("height", "width", "size"), [(16, 16, 4), (9, 21, 4), (12, 10, 5), (8, 7, 4)])
def test_every_origin_is_reached_evenly(cache, buffer, height, width, size):
    values = np.arange(900 * height * width, dtype="float64").reshape(900, height, width) % 9973
    stage = Split(input=xr.Dataset({"u": (("sample", "y", "x"), values)}), fractions={"train": 1.0})
    data = ShardedDataset(run(stage, cache=cache).url, crop={"y": size, "x": size}, batch_size=48, buffer=buffer)
    origins = []
    for epoch in range(4 if buffer == "1GB" else 12):
        data.set_epoch(epoch)
        for batch in data:
            origins.append(batch["origin"])
        for crop, row, (y, x) in zip(batch["u"], batch["index"], batch["origin"].tolist(), strict=True):
            np.testing.assert_array_equal(crop, values[row, y : y + size, x : x + size])
    for along, length in zip(torch.cat(origins).T, (height, width), strict=True):
        counts = np.bincount(along)
        assert len(counts) == length - size + 1
        assert 0.6 < counts.min() / counts.mean() <= counts.max() / counts.mean() < 1.4
