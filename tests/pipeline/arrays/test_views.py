"""Views give what numpy's indexing and arithmetic would."""

import numpy as np
import pytest

from pipeline.arrays import views
from pipeline.arrays.boxes import Fetched
from pipeline.conventions.packing import Packing


def held(values):
    return Fetched(values.__getitem__, values.dtype)


def random_view(reader, values, rng):
    axis = int(rng.integers(values.ndim))
    kind = rng.choice(["pick", "drop", "repeat", "join", "scale", "map", "cast"])
    axes, steps = list(range(values.ndim)), [None] * values.ndim
    if kind == "pick":
        length = values.shape[axis]
        chosen = [np.arange(length)[::-1], np.arange(0, length, 2), rng.integers(0, length, 5)][rng.integers(3)]
        steps[axis], order = views.Steps(chosen), rng.permutation(values.ndim)
        return views.Rearranged(reader, np.argsort(order).tolist(), steps), values.take(chosen, axis).transpose(order)
    if kind == "drop" and values.ndim > 1:
        steps[axis] = views.Steps([step := rng.integers(values.shape[axis])])
        return views.Rearranged(reader, [*axes[:axis], None, *axes[axis:-1]], steps), values.take(step, axis)
    if kind == "repeat":
        return views.Rearranged(reader, [a + (a >= axis) for a in axes]), np.stack([values] * 2, axis)
    if kind == "join":
        joined = views.Joined([reader, held(values + 1)], [values.shape[axis]] * 2, axis)
        return joined, np.concatenate([values, values + 1], axis)
    dtype = np.dtype(rng.choice(["f4", "f8"]))
    if kind == "scale":
        centre, spread = rng.uniform(1, 2, [2, *(n if a == axis else 1 for a, n in enumerate(values.shape))])
        work = np.result_type(values.dtype, dtype)
        scaled = (
            values.astype(work) - centre.astype(work) - (centre - centre.astype(work)).astype(work)
        ) / spread.astype(work)
        return views.standardized(reader, centre, spread, dtype), scaled.astype(dtype)
    if kind == "map":
        return views.Mapped(reader, np.negative, values.dtype), -values
    return views.cast(reader, dtype), values.astype(dtype)


def test_any_chain_of_views_equals_its_copy_bit_for_bit():
    for seed in range(400):
        rng = np.random.default_rng(seed)
        stored = rng.integers(-50, 50, rng.integers(1, 7, rng.integers(1, 4))).astype(rng.choice(["i2", "i4", "f4"]))
        attrs = {"_FillValue": 3, "scale_factor": 0.37, "add_offset": 280.1, "valid_min": -40}
        packing = Packing.of(stored.dtype, {key: attrs[key] for key in list(attrs)[: rng.integers(5)]})
        reader, values = views.unpacked(held(stored), packing), packing.decode(stored.copy())
        for _ in range(4):
            reader, values = random_view(reader, values, rng)
        box = tuple(slice(start := int(rng.integers(n)), int(rng.integers(start, n)) + 1) for n in values.shape)
        np.testing.assert_array_equal(reader.read(box), values[box], err_msg=f"seed {seed}", strict=True)
        reader.read_into(box, single := np.empty(values[box].shape, np.float32))
        np.testing.assert_array_equal(single, values[box].astype(np.float32), err_msg=f"seed {seed}")


@pytest.mark.parametrize(("chunks", "boxes"), [((2,), [(0, 1), (9, 10)]), ((5,), [(0, 10)])])
def test_a_function_is_not_asked_for_chunks_between_the_wanted_ones(chunks, boxes):
    asked, values = [], np.arange(10.0)
    array = Fetched(lambda box: asked.append((box[0].start, box[0].stop)) or values[box], values.dtype, chunks)
    assert views.Rearranged(array, [0], [views.Steps([9, 0])]).read((slice(0, 2),)).tolist() == [9, 0]
    assert asked == boxes
