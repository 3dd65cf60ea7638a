"""Each loader, behind one interface. Each imports only its own libraries, since two Pythons share this file.

A contender's function opens the store and returns a *pass*. A loader that reads at random delivers the samples that the
pass is given. One with an order of its own ignores them and delivers a whole epoch, since it fills a pool first. Either
way nothing is in flight when a pass ends, so all that it read was both paid for and counted.
"""

from __future__ import annotations

import asyncio
import ctypes
import functools
import itertools
import math
import mmap
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.loader.values import anemoi_names, statistics
from benchmarks.loader.workloads import PRESSURES, Workload

_REQUESTS = 64

Starts = NDArray[np.int64]
"""As `Workload.draw` gives them."""


class Batch(NamedTuple):
    rows: Any
    """Each sample's first row."""
    corners: Any
    """Each crop's first point, or None."""
    labels: Any
    frame: Callable[[str, int, int], Any]
    """The values of a variable, a sample and a frame. It is called only for the check, after the timing."""


Pass = Callable[[Starts], Iterator[Batch]]


class Location(NamedTuple):
    url: str
    endpoint: str | None
    scratch: str

    @property
    def bucket_and_path(self) -> list[str]:
        return self.url.removeprefix("s3://").split("/", 1)


def chunkline(workload: Workload, at: Location, share: float = 1.0, threads: int | None = None) -> Pass:
    """`share` is the part of the budget that its buffer gets."""
    from pipeline import ShardedDataset

    arguments = {**workload.arguments, "buffer": round(share * workload.budget), "threads": threads}
    arguments["storage"] = {"s3://": {"endpoint_url": at.endpoint}}
    if workload.in_place:
        data = ShardedDataset(_normalized_in_place(workload, at.url), cache=at.scratch, **arguments)
    else:
        data = ShardedDataset(at.url, **arguments)
    epochs = itertools.count()

    def frame(batch: Any, variable: str, sample: int, step: int) -> Any:
        names = anemoi_names(workload) if workload.source == "anemoi" else [variable]
        return np.stack([batch[name][(sample, step) if workload.window else sample] for name in names])

    def serve(_: Starts) -> Iterator[Batch]:
        data.set_epoch(next(epochs))
        for batch in data:
            yield Batch(batch["index"], batch.get("origin"), batch.get("label"), functools.partial(frame, batch))

    return serve


def _normalized_in_place(workload: Workload, url: str) -> Any:
    from stages import Fetch, Normalize

    means, deviations = (figures.ravel().tolist() for figures in statistics(workload))
    if workload.source == "anemoi":
        each = zip(anemoi_names(workload), means, deviations, strict=True)
        given = {name: {"mean": mean, "std": deviation} for name, mean, deviation in each}
    else:
        given = {name: {"mean": means, "std": deviations} for name in workload.variables}
    select = {"level": [PRESSURES[level] for level in workload.levels]} if workload.levels else {}
    return Normalize(input=Fetch(url=url, select=select, in_place=True), variables=list(given), statistics=given)


def tensorstore(
    workload: Workload, at: Location, cache: float, ahead: int, method: str = "stacked", mapped: bool = False
) -> Pass:
    """Asynchronous reads, some batches ahead: one a sample into its place in the batch, or one indexed read a batch."""
    import tensorstore as ts

    limits = {"cache_pool": {"total_bytes_limit": round(cache * workload.budget)}}
    limits |= {"s3_request_concurrency": {"limit": 128}, "aws_credentials": {"type": "environment"}}
    context = ts.Context(limits | ({"file_io_mode": {"mode": "memmap"}} if mapped else {}))

    def open_array(name: str) -> Any:
        store: Any = f"file://{at.url}/{name}"
        if at.endpoint:
            bucket, path = at.bucket_and_path
            store = {"driver": "s3", "bucket": bucket, "path": f"{path}/{name}"}
            store |= {"endpoint": at.endpoint, "aws_region": "us-east-1"}
        spec = {"driver": "zarr" if workload.in_place else "zarr3", "kvstore": store, "recheck_cached_data": False}
        return ts.open(spec, context=context).result()

    arrays = {name: open_array(name) for name in workload.variables}
    labels = open_array("label").read().result() if workload.labels else None  # small enough to hold
    buffers = itertools.cycle(_buffers(workload, ahead + 1))
    normalize = _normalizer(workload)

    def start(starts: Starts) -> tuple[Starts, Any, list[Any]]:
        out, futures = next(buffers), []
        with ts.Batch() as together:
            for name, array in arrays.items():
                if method == "indexed":
                    samples = array[starts[:, :1] + np.arange(workload.frames)]
                else:
                    boxes = [array[workload.box(*start)].translate_to[0] for start in starts.tolist()]
                    samples = ts.stack(boxes, context=context)
                futures.append(ts.array(out[name], copy=False, write=True).write(samples, batch=together))
        return starts, out, futures

    def serve(batches: Starts) -> Iterator[Batch]:
        for starts, out, futures in _ahead(map(start, batches), ahead):
            for future, values in zip(futures, out.values(), strict=True):
                future.result()
                normalize(values)
            yield _batch(starts, out, labels)

    return serve


def insitubatch(workload: Workload, at: Location, share: float, inflight: int) -> Pass:
    """`share` is the part of the budget that its pool gets. A window's frames stay apart, which spares it a copy."""
    import insitubatch as ib

    store = ib.obstore_store(at.url if at.endpoint else f"file://{at.url}", **_obstore_options(at))
    arrays = ib.open_geometries(store, [*workload.variables, *(["label"] if workload.labels else [])])
    views = {
        f"{name}{step}": arrays[name].shift(step) for name in workload.variables for step in range(workload.frames)
    }
    first = arrays[workload.variables[0]]
    chunk_rows = first.sample_chunk_size
    chunk_bytes = chunk_rows * workload.wanted_bytes // workload.shape[0]
    # It holds two blocks. With windows it holds three, and with each chunk those that its windows reach into.
    held = 3 * (1 + math.ceil((workload.frames - 1) / chunk_rows)) if workload.window else 2
    data = ib.InSituDataset(
        store,
        ib.split_by_chunk(first, fractions=(1.0, 0.0, 0.0)),
        geometries=views | ({"label": arrays["label"]} if workload.labels else {}),
        batch_size=workload.batch,
        block_chunks=1,
        max_inflight=inflight,
        prefetch_depth=1 if workload.batch == 1 else 2,
        shuffle=False,
        chunk_transforms=[_ScaleChunk(workload)] if workload.in_place else [],
    )
    # Its constructor keeps all the data for shuffled windows, unless it may keep them on a disk. So the shuffle is
    # turned on afterwards, with `reread_spill`, which makes it let go of a block's chunks and read them again.
    data.shuffle, data.reread_spill = True, workload.window is not None
    data.block_chunks = max(data.block_chunks, int(share * workload.budget // (held * chunk_bytes)))
    label_bytes = 8 * workload.shape[0] if workload.labels else 0
    pool_bytes = max(round(share * workload.budget), held * data.block_chunks * chunk_bytes) + label_bytes
    # It charges a chunk for all its levels, even where it keeps only some.
    data._pool._budget = pool_bytes * workload.level_count // len(workload.wanted_levels)
    epochs = itertools.count()

    def frame(batch: Any, variable: str, sample: int, step: int) -> Any:
        return batch.arrays[f"{variable}{step}"][sample]

    def serve(_: Starts) -> Iterator[Batch]:
        data.set_epoch(next(epochs))
        for batch in data.train:
            yield Batch(batch.sample_indices, None, batch.arrays.get("label"), functools.partial(frame, batch))

    return serve


@dataclass
class _ScaleChunk:
    """Picks levels and normalizes once for each chunk, so that insitubatch pools only what is wanted."""

    workload: Workload

    def output_inner(self, geometry: Any) -> tuple[tuple[int, ...], Any]:
        return self.workload.sample_shape[1:], np.dtype(np.float32)

    def __call__(self, chunk: Any) -> Any:
        if self.workload.levels:
            chunk.data = chunk.data.take(self.workload.levels, axis=1)
        chunk.data = _normalizer(self.workload)(np.require(chunk.data, requirements="W"))
        return chunk


def beluga(workload: Workload, at: Location, ahead: int, mode: str) -> Pass:
    """`ahead` counts samples. Those of a batch stay apart, as it leaves them until they reach the device."""
    import beluga

    parent, name = at.url.rsplit("/", 1)
    options = {"aws_endpoint": at.endpoint, "aws_allow_http": "true"} if at.endpoint else {}
    sched = {"prefetch_depth": ahead, "extra": {"zarr_read": mode}}
    reader = beluga.open_zarr_group(parent, name, variables=workload.variables, store_options=options, sched=sched)
    normalize = _normalizer(workload)

    def values_of(sample: Any) -> Any:
        """Writable, as torch would have them. numpy's `from_dlpack` makes them read-only."""
        return np.ndarray(sample.shape, np.float32, (ctypes.c_char * sample.nbytes).from_address(sample.data_ptr))

    def frame(samples: list[Any], variable: str, sample: int, step: int) -> Any:
        return np.split(values_of(samples[sample])[step], len(workload.variables))[workload.variables.index(variable)]

    def serve(batches: Starts) -> Iterator[Batch]:
        order, channels = batches[..., 0].ravel().tolist(), workload.levels and list(workload.levels)
        stream = reader.stream(order, frames=workload.frames, channels=channels, queue_depth=min(ahead, workload.batch))
        for starts in batches:
            samples = []
            for sample in itertools.islice(stream, len(starts)):
                normalize(values_of(sample))
                samples.append(sample)
            yield Batch(starts[:, 0], None, None, functools.partial(frame, samples))
        stream.close()

    return serve


def newest_zarr(workload: Workload, at: Location, workers: int, method: str = "each", threads: int = 0) -> Pass:
    """Each worker reads all of a batch at once, into shared memory: a DataLoader without torch, or its copy.

    With `threads`, zarrs reads and decodes on that many.
    """
    buffers = _buffers(workload, workers + 1, shared=True)
    # Forked before anything is opened: neither zarrs nor obstore works in the fork of a process that has used it.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _ZarrWorker.start, (workload, at, buffers, method, threads))
    slots = itertools.cycle(range(len(buffers)))

    def start(starts: Starts) -> tuple[Starts, int, Any]:
        slot = next(slots)
        return starts, slot, pool.submit(_ZarrWorker.fill, starts, slot)

    def serve(batches: Starts) -> Iterator[Batch]:
        for starts, slot, future in _ahead(map(start, batches), workers):
            yield _batch(starts, buffers[slot])._replace(labels=future.result())

    return serve


class _ZarrWorker:
    current: _ZarrWorker

    def __init__(self, workload: Workload, at: Location, buffers: list[Any], method: str, threads: int) -> None:
        import obstore.store
        import zarr

        if threads:
            os.environ["RAYON_NUM_THREADS"] = str(threads)
            zarr.config.set({"threading.max_workers": threads, "codec_pipeline.chunk_concurrent_maximum": threads})
            zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline", "codec_pipeline.strict": True})
        zarr.config.set({"async.concurrency": _REQUESTS})
        store: Any = at.url
        if at.endpoint:
            store = zarr.storage.ObjectStore(obstore.store.from_url(at.url, **_obstore_options(at)), read_only=True)
        group = zarr.open_group(store, mode="r")
        self.arrays = {name: group[name].async_array for name in workload.variables}
        self.labels = zarr.open_group(store, mode="r")["label"][:] if workload.labels else None
        self.workload, self.buffers, self.method, self.normalize = workload, buffers, method, _normalizer(workload)
        self.wrap = zarr.core.buffer.cpu.NDBuffer.from_numpy_array
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(ThreadPoolExecutor(_REQUESTS if at.endpoint else 4))

    @classmethod
    def start(cls, *arguments: Any) -> None:
        cls.current = cls(*arguments)

    @classmethod
    def fill(cls, starts: Starts, slot: int) -> Any:
        """Returns the labels."""
        worker = cls.current
        worker.loop.run_until_complete(worker.read(starts, worker.buffers[slot]))
        return None if worker.labels is None else worker.labels[starts[:, 0]]

    async def read(self, starts: Starts, out: dict[str, Any]) -> None:
        reads = []
        for name, array in self.arrays.items():
            if self.method == "indexed":
                reads.append(array.get_orthogonal_selection((starts[:, 0],), out=self.wrap(out[name][:, 0])))
            else:
                for start, sample in zip(starts.tolist(), out[name], strict=True):
                    reads.append(self.read_sample(array, self.workload.box(*start), sample))
        await asyncio.gather(*reads)
        for values in out.values():
            self.normalize(values)

    async def read_sample(self, array: Any, box: Any, out: Any) -> None:
        """zarrs takes no list of levels, so it reads all of them or a field at a time, or else whole chunks."""
        if self.method == "chunks":
            around, inside = [], []
            for part, step, size in zip(box, array.chunks, array.shape, strict=True):
                first, last, _ = part.indices(size) if isinstance(part, slice) else (0, size, 1)
                around.append(slice(start := first - first % step, min(last + -last % step, size)))
                inside.append(slice(first - start, last - start) if isinstance(part, slice) else part)
            out[...] = (await array.getitem(tuple(around)))[tuple(inside)]
        elif self.method == "all-levels":
            np.take(await array.getitem(box[0]), box[1], axis=1, out=out, mode="clip")
        elif self.method == "fields":
            fields = itertools.product(range(box[0].start, box[0].stop), box[1])
            boxes = [np.s_[row : row + 1, level : level + 1] for row, level in fields]
            places = zip(boxes, out.reshape(-1, 1, 1, *out.shape[2:]), strict=True)
            await asyncio.gather(*(array.get_orthogonal_selection(box, out=self.wrap(field)) for box, field in places))
        else:
            await array.get_orthogonal_selection(box, out=self.wrap(out))


Reader = Callable[[int, int, int], dict[str, Any]]
"""Reads the sample that starts at a row and a point."""


def zarr(workload: Workload, at: Location, workers: int) -> Pass:
    def opener() -> Reader:
        import zarr

        group = zarr.open_group(at.url, mode="r")
        arrays = {name: group[name] for name in workload.variables}
        return lambda *start: {name: array[workload.box(*start)] for name, array in arrays.items()}

    return _through_dataloader(workload, at, opener, workers)


def xarray(workload: Workload, at: Location, workers: int) -> Pass:
    def opener() -> Reader:
        data, normalize = _open_with_xarray(workload, at), _normalizer(workload)
        return lambda *start: {name: normalize(data[name][workload.box(*start)].values) for name in workload.variables}

    return _through_dataloader(workload, at, opener, workers)


def xbatcher(workload: Workload, at: Location, workers: int) -> Pass:
    """Its crops are fixed tiles, so each start moves back to the corner of its tile."""
    tile = np.array([1, *workload.sample_shape[-2:]])
    counts = np.array([workload.shape[0] - workload.frames + 1, *workload.shape[-2:]]) // tile

    def opener() -> Reader:
        from xbatcher import BatchGenerator

        sizes = dict(zip(workload.dims, workload.sample_shape, strict=True))
        overlap = {workload.dims[0]: workload.frames - 1}
        samples = BatchGenerator(_open_with_xarray(workload, at), input_dims=sizes, input_overlap=overlap)

        def read(*start: int) -> dict[str, Any]:
            sample = samples[int(np.ravel_multi_index(start // tile, counts))]
            return {name: sample[name].values for name in workload.variables}

        return read

    serve = _through_dataloader(workload, at, opener, workers)
    return lambda batches: serve(batches // tile * tile)


def _open_with_xarray(workload: Workload, at: Location) -> Any:
    """Without Dask, and without the masking that would copy each sample."""
    import xarray as xr

    options = {"storage_options": {"endpoint_url": at.endpoint}} if at.endpoint else {}
    return xr.open_zarr(at.url, chunks=None, decode_cf=False, **options)[list(workload.variables)]


class _PerSample:
    """A map-style dataset whose keys are starts. It opens the store in each worker."""

    def __init__(self, workload: Workload, at: Location, opener: Callable[[], Reader]) -> None:
        self._workload, self._at, self._opener = workload, at, opener

    @functools.cached_property
    def _read(self) -> Reader:
        return self._opener()

    @functools.cached_property
    def _labels(self) -> Any:
        import zarr

        return zarr.open_array(f"{self._at.url}/label", mode="r")[:]

    def __getitem__(self, start: list[int]) -> dict[str, Any]:
        return self._read(*start) | ({"label": self._labels[start[0]]} if self._workload.labels else {})


def _through_dataloader(workload: Workload, at: Location, opener: Callable[[], Reader], workers: int) -> Pass:
    from torch.utils.data import DataLoader

    keys: list[Any] = []
    options = {"num_workers": workers, "persistent_workers": True, "prefetch_factor": 1 if workload.in_place else 2}
    loader = DataLoader(_PerSample(workload, at, opener), batch_sampler=keys, **options)

    def serve(batches: Starts) -> Iterator[Batch]:
        keys[:] = batches.tolist()
        for starts, batch in zip(batches, loader, strict=True):
            yield _batch(starts, batch)._replace(labels=batch.get("label"))

    return serve


def _batch(starts: Starts, arrays: Any, all_labels: Any = None) -> Batch:
    labels = None if all_labels is None else all_labels[starts[:, 0]]
    return Batch(starts[:, 0], starts[:, 1:], labels, lambda variable, sample, step: arrays[variable][sample, step])


def _buffers(workload: Workload, count: int, shared: bool = False) -> list[dict[str, Any]]:
    """Batches to read into again and again. Forked workers can write to shared ones."""
    shape = (workload.batch, *workload.sample_shape)

    def empty() -> Any:
        return np.ndarray(shape, np.float32, mmap.mmap(-1, 4 * math.prod(shape)) if shared else None)

    return [{name: empty() for name in workload.variables} for _ in range(count)]


def _ahead(started: Iterable[Any], count: int) -> Iterator[Any]:
    """Keeps `count` more items started than the one that it yields."""
    pending: deque[Any] = deque()
    for item in started:
        pending.append(item)
        if len(pending) > count:
            yield pending.popleft()
    yield from pending


def _normalizer(workload: Workload) -> Callable[[Any], Any]:
    """Normalizes an array where it lies, if the workload asks for that."""
    if not workload.in_place:
        return lambda values: values
    mean, deviation = statistics(workload)
    scale = 1 / deviation

    def normalize(values: Any) -> Any:
        values -= mean
        values *= scale
        return values

    return normalize


def _obstore_options(at: Location) -> dict[str, Any]:
    if not at.endpoint:
        return {}
    return {"endpoint": at.endpoint, "region": "us-east-1", "client_options": {"allow_http": True}}


@dataclass(frozen=True)
class Contender:
    open: Callable[..., Pass]
    modules: tuple[str, ...]
    """What its idle process has imported."""
    package: str
    """Whose version is recorded."""
    whole_epochs: bool = False
    newer_python: bool = False


RELEASED = "1afb7a3"
_OURS = Contender(chunkline, ("pipeline.loader.dataset", "s3fs"), "chunkline", whole_epochs=True)
CONTENDERS = {
    "chunkline": _OURS,
    RELEASED: _OURS,
    "tensorstore": Contender(tensorstore, ("tensorstore",), "tensorstore"),
    "insitubatch": Contender(insitubatch, ("insitubatch",), "insitubatch", whole_epochs=True, newer_python=True),
    "beluga": Contender(beluga, ("beluga",), "zarr-beluga", newer_python=True),
    "zarrs": Contender(newest_zarr, ("zarrs", "obstore"), "zarrs", newer_python=True),
    "newest-zarr": Contender(newest_zarr, ("zarr", "obstore"), "zarr", newer_python=True),
    "zarr": Contender(zarr, ("torch", "zarr"), "zarr"),
    "xbatcher": Contender(xbatcher, ("torch", "zarr", "xbatcher"), "xbatcher"),
    "xarray": Contender(xarray, ("torch", "zarr", "xarray", "s3fs"), "xarray"),
}
PEERS = [name for name in CONTENDERS if name not in ("chunkline", RELEASED)]
