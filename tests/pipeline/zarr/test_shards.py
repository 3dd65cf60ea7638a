"""Any box of an array, however its axes are cut into shards and chunks."""

import itertools
import math
import tempfile

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import GroupWriter, Storage, ZarrGroup
from pipeline.zarr.shards import ShardFormat


@st.composite
def axes(draw):
    """An axis's length, chunk and shard, and a stretch of it."""
    length = draw(st.integers(1, 7))
    start = draw(st.integers(0, length - 1))
    chunk = draw(st.integers(1, length))
    return length, chunk, chunk * draw(st.integers(1, 7)), slice(start, draw(st.integers(start + 1, length)))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(axes(), min_size=1, max_size=5), st.sampled_from(["lz4", "none"]))
@pytest.mark.slow
def test_every_reader_finds_the_same_box(drawn, codec):
    shape, chunk, shard, box = zip(*drawn, strict=True)
    values = np.arange(math.prod(shape), dtype="float32").reshape(shape)
    form = ShardFormat(values.dtype, shard, chunk, codec)
    with tempfile.TemporaryDirectory() as group:
        writer = GroupWriter(Storage(), group, xr.Dataset({"v": (tuple("abcde"[: len(shape)]), values)}), {"v": form})
        for corner in itertools.product(*map(range, [0] * len(shape), shape, shard)):
            writer.write("v", corner, values[tuple(slice(at, at + n) for at, n in zip(corner, shard, strict=True))])
        writer.finish()
        found = [zarr.open_array(f"{group}/v", mode="r")[box], ZarrGroup(Storage(), group).direct("v").read(box)]
    for one in found:
        np.testing.assert_array_equal(one, values[box])
