"""Any box of a shard, however its axes are cut into chunks."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Storage
from pipeline.zarr.mapped import MappedArray
from pipeline.zarr.sharded import ShardedArray
from pipeline.zarr.shards import ShardFormat


@st.composite
def axes(draw):
    """An axis's length and chunk, and a stretch of it."""
    length = draw(st.integers(1, 7))
    start = draw(st.integers(0, length - 1))
    return length, draw(st.integers(1, length)), slice(start, draw(st.integers(start + 1, length)))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(axes(), min_size=1, max_size=5), st.sampled_from(["lz4", "none"]), st.integers(1, 3))
def test_every_reader_finds_the_same_box(drawn, codec, chunks_a_shard):
    shape, chunk, box = zip(*drawn, strict=True)
    values = np.arange(math.prod(shape), dtype="float32").reshape(shape)
    rows = chunks_a_shard * chunk[0]
    padded = (math.ceil(length / step) * step for length, step in zip(shape[1:], chunk[1:], strict=True))
    form = ShardFormat(values.dtype, (rows, *padded), chunk, codec)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "zarr.json").write_text(json.dumps(form.metadata(shape, tuple("abcde"[: len(shape)]), {})))
        for number, first in enumerate(range(0, len(values), rows)):
            path = Path(folder, form.key(number))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"".join(b"".join(piece) for piece in form.encode(values[first : first + rows])))
        array = ShardedArray(Storage(), folder, form)
        whole, parts, mapped = (np.full_like(values[box], -1) for _ in range(3))
        array.read_into(box, whole)
        array.read_parts(box, parts.__setitem__)
        found = [zarr.open_array(folder, mode="r")[box], whole, parts]
        if codec == "none":
            MappedArray(array).map(box).read_into(box, mapped)
            found.append(mapped)
    for one in found:
        np.testing.assert_array_equal(one, values[box])
