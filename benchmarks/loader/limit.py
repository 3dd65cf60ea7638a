"""The limit: each part of a loader's work alone, on every core, with no checksum and no order to keep."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numcodecs import blosc

from benchmarks.loader.contenders import Stream
from benchmarks.loader.workloads import BUFFER, Workload
from pipeline import Storage, ZarrGroup
from pipeline.storage.direct import HEADROOM, RangeReader
from pipeline.units import cores
from pipeline.zarr.shards import _one_frame

_MEGABYTE = 1 << 20


def limit(workload: Workload, url: str, endpoint: str | None, part: str) -> Stream:
    rows = BUFFER // (4 * int(np.prod(workload.shape[1:])))
    pool = np.ones((rows, *workload.shape[1:]), np.float32)
    work = {"download": _download_only, "decode": _decode_only, "gather": _gather_only}[part](
        workload, url, pool, cores()
    )

    def stream() -> Iterator[int]:
        def spell(thread: int) -> float:
            done, until = 0.0, time.perf_counter() + 0.1
            while time.perf_counter() < until:
                done += next(work[thread])
            return done

        with ThreadPoolExecutor(cores()) as threads:
            while True:
                yield round(sum(threads.map(spell, range(cores()))))

    return stream


def _download_only(workload: Workload, url: str, pool: np.ndarray, threads: int) -> list[Iterator[float]]:
    """Whole shards, which cost the server least."""
    storage = Storage()
    array, reader = ZarrGroup(storage, url).direct("x"), RangeReader(storage)
    samples = np.prod(array.form.shard) / np.prod(workload.sample_shape if workload.crop else workload.shape[1:])

    def download(thread: int) -> Iterator[float]:
        for number in itertools.cycle(range(thread, workload.shape[0] // array.form.shard[0], threads)):
            size = int(array.index(number)[..., 1].sum())
            for _ in reader.pieces(array.shard_url(number), 0, [[_MEGABYTE]] * (size // _MEGABYTE)):
                yield samples * _MEGABYTE / size

    return [download(thread) for thread in range(threads)]


def _decode_only(workload: Workload, url: str, pool: np.ndarray, threads: int) -> list[Iterator[float]]:
    """Every stored byte is decoded once an epoch, but for crops, whose windows each have their own."""
    array = ZarrGroup(Storage(), url).direct("x")
    size = int(np.prod(array.form.chunk))
    samples = size / np.prod(workload.sample_shape if workload.crop else workload.shape[1:])
    run = 8  # chunks decoded in one call, as the loader does
    places = pool.reshape(-1)[: pool.size // (size * run) * size * run].reshape(-1, size * run)

    def decode(thread: int) -> Iterator[float]:
        scratch, targets = np.empty(2 * 4 * size * run + HEADROOM, np.uint8), itertools.cycle(places[thread::threads])
        for number in itertools.cycle(range(thread, workload.shape[0] // array.form.shard[0], threads)):
            with open(array.shard_url(number), "rb") as file:
                extents = sorted(array.index(number).reshape(-1, 2).tolist())
                for first in range(0, len(extents), run):
                    offsets, lengths = zip(*extents[first : first + run], strict=True)
                    starts = list(itertools.accumulate(lengths, initial=HEADROOM))
                    os.preadv(file.fileno(), [scratch[HEADROOM : starts[-1]]], offsets[0])
                    blosc.decompress(_one_frame(scratch, starts), next(targets))
                    yield samples * len(lengths)

    return [decode(thread) for thread in range(threads)]


def _gather_only(workload: Workload, url: str, pool: np.ndarray, threads: int) -> list[Iterator[float]]:
    inside = Workload("", pool.shape, workload.batch, workload.window, workload.crop)

    def gather(thread: int) -> Iterator[float]:
        rng, out = np.random.default_rng(thread), np.empty((workload.batch, *workload.sample_shape), np.float32)
        steps = np.arange(out.shape[1])
        while True:
            if workload.crop:
                for sample, box in zip(out, inside.draw(rng, workload.batch), strict=True):
                    sample[...] = pool[box]
            else:
                rows = rng.integers(0, len(pool) - len(steps), (workload.batch, 1))
                np.take(pool, rows + steps, axis=0, out=out, mode="clip")
            yield workload.batch

    return [gather(thread) for thread in range(threads)]
