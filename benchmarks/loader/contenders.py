"""Each loader, as an endless stream of shuffled batches. Each imports only its own library."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.loader.workloads import BUFFER, DIMS, Workload

Stream = Callable[[], Iterator[int]]
"""Starts a pass, which yields the samples begun since it last did. Closing it finishes them all."""


def chunkline(workload: Workload, url: str, endpoint: str | None) -> Stream:
    from pipeline import ShardedDataset

    data, epochs = (
        ShardedDataset(url, storage={"s3://": {"endpoint_url": endpoint}}, **workload.arguments),
        itertools.count(),
    )

    def stream() -> Iterator[int]:
        for epoch in epochs:
            data.set_epoch(epoch)
            yield sum(len(batch["x"]) for batch in data)  # a whole epoch, with the filling of the pool

    return stream


def tensorstore(
    workload: Workload, url: str, endpoint: str | None, method: str, cache: bool, ahead: int, mapped: bool = False
) -> Stream:
    """Batched asynchronous reads, some batches ahead: one indexed read a batch, or one a sample into its place."""
    import tensorstore as ts

    limits = {"cache_pool": {"total_bytes_limit": BUFFER if cache else 0}, "s3_request_concurrency": {"limit": 64}}
    limits |= {"file_io_mode": {"mode": "memmap"}} if mapped else {}
    context = ts.Context({**limits, "aws_credentials": {"type": "environment"}})

    def open_array(name: str) -> Any:
        store: Any = f"file://{url}/{name}"
        if endpoint:
            bucket, _, path = url.removeprefix("s3://").partition("/")
            store = {
                "driver": "s3",
                "bucket": bucket,
                "path": f"{path}/{name}",
                "endpoint": endpoint,
                "aws_region": "us-east-1",
            }
        return ts.open({"driver": "zarr3", "kvstore": store, "recheck_cached_data": False}, context=context).result()

    x, rng = open_array("x"), np.random.default_rng(0)
    labels = open_array("label").read().result() if workload.labels else None  # small enough to hold
    buffers = itertools.cycle(
        [np.empty((workload.batch, *workload.sample_shape), np.float32) for _ in range(ahead + 1)]
    )

    def start() -> list[Any]:
        if method == "indexed":
            rows = rng.integers(0, workload.shape[0] - workload.sample_shape[0] + 1, workload.batch)
            _ = labels is None or labels[rows]
            with ts.Batch() as together:
                return [x[rows[:, None] + np.arange(workload.sample_shape[0])].read(batch=together)]
        samples = ts.stack([x[box].translate_to[0] for box in workload.draw(rng, workload.batch)], context=context)
        with ts.Batch() as together:
            return [ts.array(next(buffers), copy=False, write=True).write(samples, batch=together)]

    def stream() -> Iterator[int]:
        pending = deque(start() for _ in range(ahead))
        try:
            yield ahead * workload.batch
            while True:
                for future in pending.popleft():
                    future.result()
                pending.append(start())
                yield workload.batch
        finally:
            for future in itertools.chain(*pending):
                future.result()

    return stream


def insitubatch(workload: Workload, url: str, endpoint: str | None, inflight: int, blocks: int) -> Stream:
    """`blocks` is how many of its shuffle blocks share the memory budget. It has no crops."""
    import insitubatch as ib

    options = {"endpoint": endpoint, "region": "us-east-1", "client_options": {"allow_http": True}} if endpoint else {}
    store = ib.obstore_store(url if endpoint else f"file://{url}", **options)
    found = ib.open_geometries(store)
    x = found.pop("x")
    steps = {f"x{i}": x.shift(i) for i in range(workload.window or 1)}
    data = ib.InSituDataset(
        store,
        ib.split_by_chunk(x, fractions=(1.0, 0.0, 0.0)),
        geometries={**steps, **found},
        batch_size=workload.batch,
        block_chunks=BUFFER // blocks // x.chunk_bytes,
        max_inflight=inflight,
    )
    epochs = itertools.count()

    def stream() -> Iterator[int]:
        for epoch in epochs:
            data.set_epoch(epoch)
            # It fills a whole block before its first batch, so part of an epoch would understate it.
            # A window's steps stay separate arrays, which spares it a copy.
            yield sum(len(batch) for batch in data.train)

    return stream


class _PerSample:
    """A map-style dataset that opens its store in each worker."""

    def __init__(self, length: int, opener: Callable[[], Callable[[int], Any]]) -> None:
        self._length, self._opener = length, opener
        self._read: Callable[[int], Any] | None = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, i: int) -> Any:
        self._read = self._read or self._opener()
        return self._read(i)


def _through_dataloader(workload: Workload, length: int, opener: Any, workers: int, remote: bool) -> Stream:
    """In short epochs. Workers that are left in the middle of one would go on reading during the next timing."""
    from torch.utils.data import DataLoader, RandomSampler

    data: Any = _PerSample(length, opener)
    sampler = RandomSampler(data, num_samples=workload.batch * workers * (1 if remote else 8))
    loader = DataLoader(data, workload.batch, sampler=sampler, num_workers=workers, persistent_workers=True)

    def stream() -> Iterator[int]:
        while True:
            yield sum(len(batch) for batch in loader)

    return stream


def zarr(workload: Workload, url: str, endpoint: str | None, workers: int) -> Stream:
    """zarr-python, a read a sample, in a DataLoader."""
    import zarr

    def opener() -> Callable[[int], Any]:
        x = zarr.open_array(f"{url}/x", mode="r", storage_options={"endpoint_url": endpoint} if endpoint else None)
        return lambda i: x[workload.draw(np.random.default_rng(i), 1)[0]]

    return _through_dataloader(workload, 100_000, opener, workers, bool(endpoint))


def xbatcher(workload: Workload, url: str, endpoint: str | None, workers: int) -> Stream:
    """Its generator of samples, over xarray without Dask, in a DataLoader."""
    import xarray as xr
    from xbatcher import BatchGenerator

    rows = workload.sample_shape[0]
    sizes = dict(zip(("sample" if workload.labels else "time", *DIMS[1:]), workload.sample_shape, strict=True))
    tiles = (workload.shape[2] // sizes["lat"]) * (workload.shape[3] // sizes["lon"])

    def opener() -> Callable[[int], Any]:
        options = {"endpoint_url": endpoint} if endpoint else None
        x = xr.open_zarr(url, chunks=None, consolidated=False, storage_options=options).x
        samples = BatchGenerator(x, input_dims=sizes, input_overlap={x.dims[0]: rows - 1})
        return lambda i: samples[i].values

    return _through_dataloader(workload, (workload.shape[0] - rows + 1) * tiles, opener, workers, bool(endpoint))
