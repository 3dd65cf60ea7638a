"""The constants behind docs/scaling.md: what a row, a partition, a source file and a rank cost at ERA5's shape.

Each figure is CPU time, peak memory or a count, taken in a process of its own at two or three sizes. A cost for each
unit is the slope between two sizes, so that start-up drops out. The page's tables, which follow from them, come last.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import multiprocessing
import os
import pickle
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import dask.array
import numcodecs
import numpy as np
import xarray as xr
import zarr
from aiobotocore.client import AioBaseClient
from s3fs import S3FileSystem

from benchmarks import servers
from benchmarks.tables import print_table
from pipeline import ShardedDataset, Storage, run
from pipeline.arrays import moments
from pipeline.cache import collect, contents
from pipeline.cache.cache import Cache
from pipeline.cache.store import GROUP, Store
from pipeline.core.tables import Request
from pipeline.execution.needs import needs_of
from pipeline.execution.node import DataNode
from pipeline.execution.plan import Plan, make_plan
from pipeline.execution.schedulers import make_executor
from pipeline.storage import web
from pipeline.zarr.chunking import Chunking, partitions
from stages import Fetch, Normalize, Split

UPPER, SURFACE = ["z", "q", "t", "u", "v"], ["msl", "u10", "v10", "t2m"]
LEVELS = [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000]
GRID, TINY, YEAR, RANKS = (721, 1440), (2, 2), 8766, 256
ROWS = 40 * YEAR
CROPS = {"window": 6, "crop": {"lat": 72, "lon": 72}}
TRAINING_ROWS, SAMPLED_ROWS = ROWS * 9 // 10, 400
WRITES_A_SECOND = 3500  # what AWS promises for a prefix
THREE_LEVELS = {"level": [500, 700, 850]}
COPIED: list[tuple[str, dict[str, Any]]] = [
    ("A whole row", {"buffer": "2GB"}),
    ("6 rows of 72 x 72", {**CROPS, "buffer": "2GB"}),
    ("The same", {**CROPS, "buffer": "64GB"}),
    ("The same", {**CROPS, "buffer": "128GB"}),
]
IN_PLACE: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("A whole row", {}, {"buffer": "2GB"}),
    ("The same, of 3 levels", THREE_LEVELS, {"buffer": "2GB"}),
    ("6 rows of 72 x 72", {}, {**CROPS, "buffer": "64GB"}),
    ("The same, of 3 levels", THREE_LEVELS, {**CROPS, "buffer": "64GB"}),
]
Figures = dict[str, float]


@dataclass
class Page:
    """The rows of the tables in docs/scaling.md."""

    preparing: list[list[str]] = field(default_factory=list)
    training: list[list[str]] = field(default_factory=list)

    def add_rank(self, sample: str, buffer: str, figures: Figures) -> None:
        print(f"One of {RANKS} ranks, {sample.lower()}, with {buffer}: {_show(figures)}")
        own = [f"{figures['peak kB'] / 1e6:.1f} GB", f"{_rounded(figures['CPU ms a step'])} ms"]
        together = [_rounded(RANKS * figures["requests a step"]), _rounded(RANKS * figures["MB a step"] / 1e3)]
        self.training.append([sample, buffer, *own, *together])


def _rounded(value: float) -> str:
    """To two digits."""
    return f"{float(f'{value:.2g}'):,.10g}"


def _cpu_time(milliseconds: float) -> str:
    seconds = milliseconds / 1e3
    if seconds >= 3600:
        return f"{_rounded(seconds / 3600)} core-hours"
    return f"{_rounded(seconds / 60)} minutes" if seconds >= 60 else f"{_rounded(seconds)} s"


def era5(rows: range, grid: tuple[int, int], values: Callable[[tuple[int, ...]], Any]) -> xr.Dataset:
    """Hourly steps of 69 fields: five variables on 13 levels, and four at the surface."""
    coords = {
        "time": np.datetime64("1979-01-01", "ns") + np.array(rows) * np.timedelta64(1, "h"),
        "level": LEVELS,
        "lat": np.linspace(90, -90, grid[0]),
        "lon": np.arange(grid[1]) * 360 / grid[1],
    }
    upper = {name: (("time", "level", "lat", "lon"), values((len(rows), len(LEVELS), *grid))) for name in UPPER}
    return xr.Dataset(upper | {name: (("time", "lat", "lon"), values((len(rows), *grid))) for name in SURFACE}, coords)


def noise(shape: tuple[int, ...]) -> Any:
    return 280 + np.random.default_rng(0).standard_normal(shape, np.float32)


def unwritten(folder: Path, rows: int) -> Fetch:
    """A source with all its metadata and none of its chunks, which is enough to plan."""
    data = era5(range(rows), GRID, partial(dask.array.empty, dtype="f4", chunks=-1))
    encoding = {name: {"chunks": (1, *array.shape[1:])} for name, array in data.data_vars.items()}
    data.to_zarr(folder / f"{rows}.zarr", encoding=encoding, compute=False, safe_chunks=False, mode="w")
    return Fetch(url=str(folder / f"{rows}.zarr"), immutable=True)


def scaled(source: Fetch, last_training_hour: int) -> Normalize:
    end = np.datetime64("1979-01-01T00") + last_training_hour
    return Normalize(input=Split(input=source, ranges={"train": {"end": str(end)}, "test": {"start": str(end + 1)}}))


def measure(work: Callable[[], Figures | None]) -> Figures:
    """In a fork, so that the peak is this work's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measured, work).result()


def _measured(work: Callable[[], Figures | None]) -> Figures:
    requests, call = collections.Counter[str](), AioBaseClient._make_api_call

    def counted(client: Any, operation: str, parameters: Any) -> Any:
        requests[operation] += 1
        return call(client, operation, parameters)

    def memory(name: str) -> int:
        return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    with mock.patch.object(AioBaseClient, "_make_api_call", counted):
        before, started = memory("VmRSS"), time.process_time()
        own = work() or {}
        return {"CPU ms": 1e3 * (time.process_time() - started), "peak kB": memory("VmHWM") - before, **own, **requests}


def _show(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:,.{0 if value > 99 else 3}f}" for name, value in figures.items() if value)


def report(title: str, unit: str, found: Mapping[int, Figures]) -> Figures:
    """Returns the cost of each unit, between the last two sizes."""
    print(title)
    for size, figures in found.items():
        print(f"  {size:,} {unit}s: {_show(figures)}")
    for (fewer, low), (more, high) in itertools.pairwise(found.items()):
        slope = {name: (high[name] - low.get(name, 0)) / (more - fewer) for name in high}
        print(f"  each {unit}, {fewer:,} to {more:,}: {_show(slope)}")
    return slope


def _plan(stage: Any, cache: str) -> Plan:
    return make_plan([stage], Cache(cache, Storage()))


def _only_plan(stage: Any, cache: str) -> Figures:
    source = _plan(stage, cache).nodes[0]
    assert isinstance(source, DataNode)
    notes = Path(cache, source.notes_name).stat().st_size
    return {"bytes of notes": notes, "bytes to a worker": len(pickle.dumps(source.context))}


def _fingerprint(stage: Any, cache: str) -> None:
    """What a plan adds once some partitions are in the cache, and what a run does before its first task."""
    for node in (plan := _plan(stage, cache)).nodes:
        if isinstance(node, DataNode) and node in plan.stored:
            for rows in partitions(node.index.size, 1):
                node.fingerprint(rows)


def planning(folder: Path, page: Page) -> None:
    stages = {rows: scaled(unwritten(folder, rows), rows * 9 // 10) for rows in (YEAR // 2, 2 * YEAR, ROWS)}
    cache = str(folder / "cache")
    found = {rows: measure(partial(_only_plan, stage, cache)) for rows, stage in stages.items()}
    report("Planning from a zarr group", "row", found)
    page.preparing.append(["A plan, with `immutable`", _cpu_time(found[ROWS]["CPU ms"])])
    stages = dict(list(stages.items())[:2])
    found = {rows: measure(partial(_fingerprint, stage, cache)) for rows, stage in stages.items()}
    report("Fingerprints of both stores", "partition", found)


def files(folder: Path, page: Page) -> None:
    """A netCDF-4 file for each variable and day, with the real grid's labels and no values."""
    import netCDF4

    new, seen = {}, {}
    for days in (4, 16, 64):
        (place := folder / str(days)).mkdir()
        for day in range(days):
            data = era5(range(24 * day, 24 * day + 24), GRID, partial(np.broadcast_to, np.float32(0)))
            for name, array in data.data_vars.items():
                with netCDF4.Dataset(place / f"{name}_{day}.nc", "w") as file:
                    for dim in map(str, array.dims):
                        labels = np.arange(24) + 24 * day if dim == "time" else array[dim].values
                        file.createDimension(dim, len(labels))
                        file.createVariable(dim, labels.dtype, dim)[:] = labels
                    file["time"].units = "hours since 1979-01-01"
                    file.createVariable(str(name), "f4", array.dims, chunksizes=(1, *array.shape[1:]))
        work = partial(_only_plan, scaled(Fetch(url=str(place / "*.nc")), 20 * days), str(place / "cache"))
        new[9 * days], seen[9 * days] = measure(work), measure(work)
    report("Planning from new files", "file", new)
    report("Planning from files seen before", "file", seen)


def _run(stage: Any, cache: str) -> None:
    run(stage, cache=cache, workers=1)


def _collect(stage: Any, cache: str) -> None:
    plan = _plan(stage, cache)
    assert collect.collect(plan.cache, needs_of([plan]), delete=True).results


def _ls(cache: str) -> None:
    assert sum(item.size for item in contents.results(Cache(cache, Storage())))


def _list(cache: str) -> Figures:
    entries = Storage().walk(cache)
    kinds = {"markers": "/partitions/", "inventories": "/inventory.json", "manifests": "/manifest.json"}
    sizes = {f"bytes of {kind}": sum(e.size for e in entries if part in e.url) for kind, part in kinds.items()}
    return {"objects": len(entries), **sizes}


def _plan_from_store(source: Fetch, cache: str) -> Figures:
    """Without `immutable`, every plan lists the group's chunks: here nine a row."""
    url = _plan(source, cache).targets[0].url
    started = time.process_time()
    _plan(Fetch(url=url), f"{cache}-other")
    return {"CPU ms of that plan": 1e3 * (time.process_time() - started)}


def _make_bucket() -> None:
    Storage().filesystem("s3://cache")[0].mkdir("cache")


def _on_s3(folder: Path) -> dict[str, Figures]:
    """Partitions of one tiny row, so that all that is left of their cost is bookkeeping."""
    found: dict[str, dict[int, Figures]] = {}
    with servers.minio(folder):
        measure(_make_bucket)
        for rows in (20, 100):
            era5(range(rows), TINY, noise).to_netcdf(folder / f"{rows}_0.nc", format="NETCDF3_64BIT")
            stage, cache = scaled(Fetch(url=f"{folder}/{rows}_*.nc", partition_rows=1), rows - 3), f"s3://cache/{rows}"

            def step(title: str, work: Callable[[], Figures | None], rows: int = rows) -> None:
                found.setdefault(title, {})[rows] = measure(work)

            step("Fetching, fitting and normalizing", partial(_run, stage, cache))
            step("Listing both stores", partial(_list, cache))
            step("Planning from a zarr group that may change", partial(_plan_from_store, stage.input.input, cache))
            step("A cached run", partial(_run, stage, cache))
            era5(range(rows, rows + 1), TINY, noise).to_netcdf(folder / f"{rows}_1.nc", format="NETCDF3_64BIT")
            step("Appending a row to both stores", partial(_run, stage, cache))
            step("ls", partial(_ls, cache))
            step("gc of both older stores", partial(_collect, stage, cache))
    return {title: report(title, "row", figures) for title, figures in found.items()}


def _dispatch(count: int, folder: Path) -> None:
    cache = Cache(str(folder), Storage())
    cache.claim()
    scheduler = make_executor("local", 1, {}, cache)
    scheduler.map(abs, range(count), lambda *_: None)
    scheduler.close()


def _fold(count: int) -> None:
    total = moments.summarize_rows(era5(range(1), TINY, noise), "time")
    sent = pickle.dumps(total)
    for _ in range(count):
        total = {name: moments.merge(total[name], own) for name, own in pickle.loads(sent).items()}


def dispatch(folder: Path, page: Page) -> None:
    report("Dask's client and scheduler", "task", {n: measure(partial(_dispatch, n, folder)) for n in (500, 2500)})
    report("The client's part in a result", "partition", {n: measure(partial(_fold, n)) for n in (500, 2500)})


def _real_rows(folder: Path) -> Figures:
    found = {}
    for rows in (2, 4):
        era5(range(rows), GRID, noise).to_netcdf(folder / f"{rows}.nc")
        stage = scaled(Fetch(url=str(folder / f"{rows}.nc")), rows - 2)
        found[rows] = measure(partial(_run, stage, str(folder / f"cache_{rows}")))
    return report("Fetching and normalizing rows of 287 MB, on one thread and a local disk", "row", found)


def copying(folder: Path, page: Page) -> None:
    """A row's cost is that of its requests, on S3, plus that of its values, on a disk."""
    each = _on_s3(folder)
    listing, bookkeeping = each["Planning from a zarr group that may change"], each["Fetching, fitting and normalizing"]
    milliseconds = bookkeeping["CPU ms"] + _real_rows(folder)["CPU ms"]
    page.preparing.append(["A plan, without it", _cpu_time(ROWS * listing["CPU ms of that plan"])])
    page.preparing.append(["A copy, raw and normalized", _cpu_time(ROWS * milliseconds)])
    appending = each["Appending a row to both stores"]
    requests = ROWS * sum(count for name, count in appending.items() if name not in ("CPU ms", "peak kB"))
    cores = WRITES_A_SECOND / (bookkeeping["PutObject"] * 1e3 / milliseconds)
    print(f"Appending a row takes {_rounded(requests / 1e6)} million requests.")
    print(f"About {_rounded(cores)} writing cores reach S3's limit.")


def _lay_out(stage: Any, folder: str) -> Figures:
    """A store's metadata, and the shards of its first row alone."""
    plan = _plan(stage, folder)
    node = plan.targets[0]
    assert isinstance(node, DataNode)
    schema = plan.resolver.final_schema(node)
    store = Store(Cache("s3://cache", Storage()), "store", node.family, schema, Chunking.of(schema))
    store._writer.finish()
    shards = store.write_partition(0, "", era5(range(1), GRID, noise))["objects"]
    return {"stored MB a row": sum(size for size, _ in shards.values()) / 1e6}


def _rank(source: Any, options: Mapping[str, Any]) -> Figures:
    """Some steps of an epoch. Each row is asked for by its own URL, and answered with the first row's object."""
    sign, download, sizes = S3FileSystem.sign, web.download, list[int]()

    def first_row(system: S3FileSystem, url: str, **settings: Any) -> Any:
        return sign(system, re.sub(r"(?<=/c/)\d+(?=/)|(?<=/)\d+(?=\.0\.0)", "0", url), **settings)

    def counted(wanted: Any, wait: Any = None) -> Any:
        replies = download(wanted, wait)
        for item, reply in zip(wanted, replies, strict=True):
            request = item if isinstance(item, Request) else item[0]
            sizes.append((reply.size if request.stop < 0 else min(request.stop, reply.size)) - reply.start)
        return replies

    def take(steps: range) -> Any:
        started = time.process_time()
        sizes.clear()
        collections.deque(data.batches(0, steps), maxlen=0)
        return np.array([1e3 * (time.process_time() - started), len(sizes), sum(sizes) / 1e6])

    started = time.process_time()
    with mock.patch.object(S3FileSystem, "sign", first_row), mock.patch.object(web, "download", counted):
        data = ShardedDataset(source, split="train", batch_size=RANKS, rank=0, world_size=RANKS, **options)
        with mock.patch.object(data, "_order", return_value=data._order(0)):
            figures = {"CPU ms to plan": 1e3 * (time.process_time() - started), "steps an epoch": len(data)}
            block = int(data._blocks.counts.max())
            # The first pass touches the pool's pages. The other two differ by four whole blocks.
            _, short, long = (take(range(start * block, stop * block)) for start, stop in ((0, 5), (6, 7), (8, 13)))
    each = zip(("CPU ms a step", "requests a step", "MB a step"), (long - short) / (4 * block), strict=True)
    return {**figures, "samples a block": block, "MB a block": data._blocks.slot_bytes / 1e6, **dict(each)}


def loader(folder: Path, page: Page) -> None:
    stage = scaled(unwritten(folder, ROWS), TRAINING_ROWS).input
    with servers.minio(folder):
        measure(_make_bucket)
        print("Writing a row to S3:", _show(measure(partial(_lay_out, stage, str(folder / "cache")))))
        page.training.append(["**Copied**", *[""] * 5])
        for title, options in COPIED:
            page.add_rank(title, options["buffer"], measure(partial(_rank, f"s3://cache/store/{GROUP}", options)))


def _public_store(url: str, rows: int, written: int) -> None:
    """WeatherBench 2's layout: zarr 2, with a blosc chunk for each variable and row. Only some are `written`."""
    data = era5(range(rows), GRID, partial(dask.array.empty, dtype="f4", chunks=-1))
    blosc = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)
    encoding = {name: {"chunks": (1, *own.shape[1:]), "compressors": blosc} for name, own in data.data_vars.items()}
    data.to_zarr(url, zarr_format=2, encoding=encoding, compute=False, safe_chunks=False)
    for name, own in era5(range(1), GRID, noise).data_vars.items():
        for row in range(written):
            zarr.open_array(f"{url}/{name}")[row] = own.values[0]


def _fit(stage: Any, cache: str) -> None:
    run(stage, cache=cache, scheduler="threads", workers=1)


def in_place(folder: Path, page: Page) -> None:
    measure(partial(_public_store, str(folder / "short.zarr"), 6, 5))
    short = Fetch(url=str(folder / "short.zarr"), in_place=True, immutable=True)
    found = {rows: measure(partial(_fit, scaled(short, rows - 1), str(folder / f"cache_{rows}"))) for rows in (2, 5)}
    each = report("Statistics of rows of 287 MB, on one thread and a local disk", "row", found)
    page.preparing.append([f"Statistics, with `sample: {SAMPLED_ROWS}`", _cpu_time(SAMPLED_ROWS * each["CPU ms"])])
    page.preparing.append(["Statistics of all the training rows", _cpu_time(TRAINING_ROWS * each["CPU ms"])])
    given = {name: {"mean": 280, "std": 1} for name in UPPER + SURFACE}
    with servers.minio(folder):
        measure(_make_bucket)
        measure(partial(_public_store, "s3://cache/era5.zarr", ROWS, 1))
        page.training.append(["**In place**", *[""] * 5])
        for title, select, options in IN_PLACE:
            source = Fetch(url="s3://cache/era5.zarr", select=select, in_place=True, immutable=True)
            stage = Normalize(input=scaled(source, TRAINING_ROWS).input, statistics=given)
            figures = measure(partial(_rank, stage, {**options, "cache": str(folder / "cache")}))
            page.add_rank(title, options["buffer"], figures)


def main(arguments: Sequence[str] | None = None) -> None:
    parts = {part.__name__: part for part in (planning, files, dispatch, copying, in_place, loader)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    warnings.simplefilter("ignore")
    os.environ["PYTHONWARNINGS"] = "ignore"
    page = Page()
    for name in parser.parse_args(arguments).parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), page)
    print_table(["Work", "CPU time"], page.preparing)
    print_table(["Sample", "`buffer`", "Memory", "CPU a step", "Requests/s", "GB/s"], page.training)


if __name__ == "__main__":
    main()
