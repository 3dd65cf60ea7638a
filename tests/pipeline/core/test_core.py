"""The compiled core and the interpreter, against each other and against numpy and torch."""

import array
import sys

import numpy as np
import pytest
import torch
from helpers import weather
from numcodecs import blosc
from plans import random_gathering, random_plan, seated

from pipeline import ShardedDataset, core, run
from pipeline.arrays.transfers import Arithmetic, Transfer
from pipeline.core import _compiled, interpreter, tables  # without the compiled core, the tests fail here
from stages import Split

ENGINES = pytest.mark.parametrize("engine", [_compiled, interpreter], ids=["compiled", "interpreter"])


def as_float64(values):
    if values.dtype == tables.BFLOAT16:
        return (
            torch.from_numpy(np.ascontiguousarray(values).view(np.int16).copy()).view(torch.bfloat16).double().numpy()
        )
    return values.astype(np.float64)


@np.errstate(all="ignore")
def expected(plan):
    values, arithmetic = plan.values.astype(np.float64), plan.transfer.arithmetic
    if arithmetic:
        values = np.where(np.isin(values, arithmetic.markers), np.nan, values) * arithmetic.scale + arithmetic.offset
        if arithmetic.figures is not None:
            coarse, fine, spread = np.moveaxis(arithmetic.figures.reshape(-1, 3)[plan.rows], -1, 0)
            values = (values - coarse - fine) / spread
    return values


@pytest.mark.slow
def test_both_deliver_the_same_right_values(tmp_path):
    for seed in range(200):
        plan, found = random_plan(seed), []
        (tmp_path / "object").write_bytes(plan.stored)
        with open(tmp_path / "object", "rb") as file:
            for engine in (_compiled, interpreter):
                assert plan.run(engine, file.fileno() if seed % 2 else None) is None
                found.append(as_float64(plan.transfer.out))
        job = b"", 0, plan.spans, plan.layout, (plan.transfer.target(plan.values.dtype),)
        assert _compiled.select(job) == interpreter.select(job)
        np.testing.assert_array_equal(*found, err_msg=f"seed {seed}")
        tolerance = 2**-8 if plan.transfer.out.itemsize == 2 else 1e-5
        np.testing.assert_allclose(found[0], expected(plan), rtol=tolerance, atol=1e-5, err_msg=f"seed {seed}")


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16"])
@pytest.mark.parametrize("start", [0, 1, 3])
def test_shuffled_planes_reach_a_large_array_at_any_alignment(dtype, start):
    """The low bytes are noise, so their planes are stored as they are. The frame's last block is short."""
    size = np.dtype(dtype).itemsize
    octets = np.random.default_rng(0).integers(0, 256, (2_400_000 // size + 7, size), "u1")
    octets[:, size // 2 :] //= 128
    values, frame = octets.view(dtype).ravel(), blosc.compress(octets, b"lz4", 5, blosc.SHUFFLE, typesize=size)
    halves = [slice(5, 1000), slice(1003, len(values))]
    out = np.zeros(start + len(values), dtype)[start:]
    layout = tables.Layout(tables.table([len(values), 1, 0]), 0, bytes(size))
    spans = tables.table([0, len(frame), 0, tables.BLOSC, 0, values.nbytes])
    jobs = [(frame, 0, spans, layout, (Transfer.of([half], out[half]).target(out.dtype),)) for half in halves]
    assert _compiled.decode(*jobs) is None
    values[:5] = values[1000:1003] = 0
    assert out.tobytes() == values.tobytes()


def test_a_large_array_is_standardized_to_numpys_bits():
    values = np.random.default_rng(0).normal(280, 9, (3, 200_003)).astype("f4")
    values[:, ::1001], values[:, 5::997] = -999, 1e20
    frame, out = blosc.compress(values, b"lz4", 5, blosc.SHUFFLE), np.zeros_like(values)
    figures = np.float32([[280, 1e-5, 9], [270, -2e-6, 7], [0, 0, 3]])
    runs = [[tables.Run(0, 3, 1, 0, out.strides[0], 0, 1)], [tables.Run(0, 200_003, 1, 0, 4)]]
    target = Transfer(runs, out, Arithmetic(out.dtype, (-999, 1e20), figures=figures)).target(out.dtype)
    layout = tables.Layout(tables.table([3, 1, 0, 200_003, 1, 0]), 0, bytes(4))
    spans = tables.table([0, len(frame), 0, tables.BLOSC, 0, values.nbytes])
    assert _compiled.decode((frame, 0, spans, layout, (target,))) is None
    values[:, ::1001] = values[:, 5::997] = np.nan
    coarse, fine, spread = figures.T[..., None]
    np.testing.assert_array_equal(out, (values - coarse - fine) / spread)


@ENGINES
def test_samples_reach_their_seats_and_nothing_else(engine):
    plans = [plan for plan in map(random_plan, range(100)) if plan.transfer.out.flags.c_contiguous]
    assert len(plans) > 30
    for seed, plan in enumerate(plans):
        assert plan.run(_compiled) is None
        target, homes, places = seated(plan, seed)
        expected = [home.copy() for home in homes]
        for sample, place in zip(plan.transfer.out, places, strict=True):
            if place:
                expected[place[0]][place[1]] = sample
        assert engine.decode((plan.stored, 0, plan.spans, plan.layout, (target,))) is None
        np.testing.assert_array_equal(as_float64(np.stack(homes)), as_float64(np.stack(expected)))
        if any(places):
            target.out.homes[:] = 0
            with pytest.raises(IndexError, match="does not fit"):
                engine.decode((plan.stored, 0, plan.spans, plan.layout, (target,)))


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "f4"])
@pytest.mark.parametrize("rows", [3, 30_000])
def test_short_shuffled_lines_are_standardized_to_numpys_bits(dtype, rows):
    """So many rows make an array that is written past the caches."""
    values = np.random.default_rng(0).integers(0, 2**16, (rows, 40)).astype(dtype)
    frame = blosc.compress(values & 0xFF0F if dtype == "u2" else values, b"lz4", 5, blosc.SHUFFLE)
    values = np.frombuffer(blosc.decompress(frame), dtype).reshape(values.shape)
    layout = tables.Layout(tables.table([rows, 1, 0, 40, 1, 0]), 0, bytes(values.itemsize))
    spans = tables.table([0, len(frame), 0, tables.BLOSC, 0, values.nbytes])
    figures, marker = np.float32([[100, 1e-6, 7]]), float(values[1, 3])
    for width in (7, 8, 9, 23, 37):
        out = np.zeros((rows, width), "f4")
        transfer = Transfer.of([slice(0, rows), slice(2, 2 + width)], out)
        transfer.arithmetic = Arithmetic(out.dtype, (marker,), figures=figures)
        assert _compiled.decode((frame, 0, spans, layout, (transfer.target(values.dtype),))) is None
        wanted = np.where(values == marker, np.float32("nan"), values.astype("f4"))[:, 2 : 2 + width]
        np.testing.assert_array_equal(out, (wanted - figures[0, 0] - figures[0, 1]) / figures[0, 2])


@ENGINES
def test_a_file_is_read_whole_and_its_time_is_noted(engine, tmp_path):
    values, out, changed_at = np.arange(50, dtype="f4"), np.zeros(50, "f4"), array.array("q", [-1])
    file = tables.File(bytes(tmp_path / "chunk"), changed_at)
    layout, span = tables.Layout(tables.table([50, 1, 0]), 0, bytes(4)), tables.table([0, 1, 0, tables.BLOSC, 0, 200])
    job = file, 0, span, layout, (Transfer.of([slice(0, 50)], out).target(out.dtype),)
    assert engine.decode(job) is None and changed_at[0] == -1
    (tmp_path / "chunk").write_bytes(blosc.compress(values, b"lz4", 5, blosc.SHUFFLE))
    assert engine.decode(job) is None and changed_at[0] == (tmp_path / "chunk").stat().st_mtime_ns
    np.testing.assert_array_equal(out, values)


@ENGINES
def test_gathering_wraps_every_axis(engine):
    for seed in range(200):
        (one, ones), (other, others) = random_gathering(seed), random_gathering(seed + 1)
        stop = min(len(one.out), len(other.out))
        engine.gather((one, other), 1, stop)
        for copy, samples in ((one, ones), (other, others)):
            np.testing.assert_array_equal(copy.out[1:stop], samples[: stop - 1])
            assert not copy.out[0].any() and not copy.out[stop:].any()


@ENGINES
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_16_bits_round_as_torch_does(engine, name, monkeypatch):
    monkeypatch.setattr(core, "engine", lambda: engine)
    ties = np.arange(1 << 20, dtype=np.uint32) << 12  # every tie of either type, and their neighbours
    values = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
    values = values[~(np.isfinite(values) & (np.abs(values) >= 65520))] if name == "float16" else values
    out = np.empty(len(values), tables.BFLOAT16 if name == "bfloat16" else name)
    Transfer.of([slice(0, len(out))], out).fill_from(values, [0])
    found, dtype = torch.from_numpy(out.view(np.int16)), getattr(torch, name)
    torch.testing.assert_close(found.view(dtype), torch.from_numpy(values).to(dtype), rtol=0, atol=0, equal_nan=True)


@ENGINES
@pytest.mark.slow
def test_a_checksum_finds_any_changed_bit(engine):
    plans = [
        plan
        for plan in map(random_plan, range(120), [True] * 120)
        if plan.layout.flags & tables.CHECKSUM and plan.stored
    ]
    assert len(plans) > 40
    for number, plan in enumerate(plans):
        damaged = bytearray(plan.stored)
        damaged[number * 7919 % len(damaged)] ^= 1 << number % 8
        assert plan.run(engine, damaged)[1] == "a chunk fails its checksum"
        assert plan.run(engine, plan.stored[:-1])[1] == "a chunk is cut short"


def test_a_plan_that_leaves_its_memory_is_refused():
    out = np.zeros(8, np.float32)
    with pytest.raises(IndexError, match="does not fit"):
        Transfer.of([slice(0, 5)], out[:4]).fill_from(np.ones(5, np.float32), [0])
    assert not out.any()


def test_without_the_compiled_core_the_first_use_says_so(cache, monkeypatch):
    url = run(Split(input=weather(), fractions={"train": 1}), cache=cache).url
    arguments = {"window": 2, "crop": {"lon": 3}, "batch_size": 5, "buffer": 2000}
    compiled = list(ShardedDataset(url, **arguments))
    monkeypatch.setitem(sys.modules, "pipeline.core._compiled", None)
    core.engine.cache_clear()
    try:
        with pytest.warns(UserWarning, match="compiled core is missing.*C compiler"):
            interpreted = list(ShardedDataset(url, **arguments))
    finally:
        core.engine.cache_clear()
    torch.testing.assert_close(interpreted, compiled, rtol=0, atol=0)
