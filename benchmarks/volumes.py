"""Random 3-D crops: from an OME-Zarr against tensorstore, and from fetched NIfTI volumes against MONAI.

python -m benchmarks.volumes [--only cubes|planes|scans] [--folder DIR] [--seconds 8]

Every contender delivers batches of normalised float32 crops at uniformly random places, in a process of its own. A peer
first tries each of its settings, and is timed with the fastest. All read from a warm page cache, which counts against
nobody's memory. The values are those of the microscope's image and the hippocampus scans in ../shared, or else noise.
"""

import argparse
import collections
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil

BATCH = 8
SHAPE, CROP = (1280, 2048, 2048), 64
CHUNKS = {"cubes": (64, 64, 64), "planes": (1, 1024, 1024)}
"""Cubes of the crop's size suit a reader of single crops best. Planes are what bioformats2raw writes."""
BUFFER = 2 * int(np.prod(SHAPE)) // 10
"""A tenth of the volume's uint16 values."""
MEAN, STD = 80.0, 150.0
SHARED = Path(__file__).resolve().parents[2] / "shared/data/volumes"
CELLS, SCANS = SHARED / "idr_6001240.zarr/2", SHARED / "msd_hippocampus"
SCAN_COPIES, SCAN_CROP = 4, 32
TARGETS = {"cubes": ("tensorstore", 2), "planes": ("tensorstore", 2), "scans": ("monai", 3)}


def write_ome_zarr(path: Path, chunks: tuple[int, int, int]) -> None:
    """Version 0.4 as ome-zarr-py writes it, with blosc-lz4. It is a mosaic of random boxes of the real image."""
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=2)
    codec = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}
    keys = {"name": "v2", "separator": "/"}
    array = group.create_array("0", shape=SHAPE, chunks=chunks, dtype="u2", compressors=codec, chunk_key_encoding=keys)
    random = np.random.default_rng(0)
    image = zarr.open_array(CELLS, mode="r")[0] if CELLS.exists() else random.poisson(300, (2, 236, 68, 67))
    box, values = (chunks[0], 64, 64), np.empty(chunks, "u2")
    for place in np.ndindex(array.cdata_shape):
        starts = list(itertools.product(range(0, chunks[1], 64), range(0, chunks[2], 64)))
        corners = random.integers(np.subtract(image.shape, [0, *box]), size=(len(starts), 4)).tolist()
        for (y, x), (channel, k, j, i) in zip(starts, corners, strict=True):
            values[:, y : y + 64, x : x + 64] = image[channel, k : k + box[0], j : j + 64, i : i + 64]
        file = path.joinpath("0", *map(str, place))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(array.compressors[0].encode(values))
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1.0, 0.5, 0.5]}]}
    axes = [{"name": name, "type": "space"} for name in "zyx"]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [level]}]


def write_scans(path: Path) -> None:
    """Several copies of each, which makes about as many as the whole public set has."""
    import nibabel

    random = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (path / kind).mkdir(parents=True, exist_ok=True)
    for number, scan in enumerate(sorted(SCANS.glob("images/*.nii.gz")) or [None] * 59):
        noise = random.random(random.integers([31, 40, 24], [43, 59, 47]), np.float32)
        for copy, kind in itertools.product(range(SCAN_COPIES), ("images", "labels")):
            file = path / kind / f"{number}_{copy}.nii.gz"
            if scan:
                shutil.copy(SCANS / kind / scan.name, file)
            else:
                nibabel.save(nibabel.Nifti1Image(noise if kind == "images" else np.uint8(noise > 0.95), None), file)


def endless(dataset):
    for epoch in itertools.count():
        dataset.set_epoch(epoch)
        yield from dataset


def ours_on_zarr(folder: Path):
    from pipeline import ShardedDataset
    from stages import Fetch, Normalize

    raw = Fetch(url=folder / "source", in_place=True, tile="none", immutable=True)
    scaled = Normalize(input=raw, statistics={"image": {"mean": MEAN, "std": STD}})
    crop = dict.fromkeys("zyx", CROP)
    dataset = ShardedDataset(scaled, cache=folder / "cache", crop=crop, batch_size=BATCH, buffer=BUFFER)
    return ((batch["image"], batch["origin"]) for batch in endless(dataset))


def tensorstore(folder: Path, cache: float, ahead: int, mapped: bool):
    """Asynchronous reads, some batches ahead, each crop into its place. Its cache of chunks may fill the buffer."""
    import tensorstore as ts

    limits = {"cache_pool": {"total_bytes_limit": round(cache * BUFFER)}}
    context = ts.Context(limits | ({"file_io_mode": {"mode": "memmap"}} if mapped else {}))
    spec = {"driver": "zarr", "kvstore": f"file://{folder}/source/0", "recheck_cached_data": False}
    array, random = ts.open(spec, context=context).result(), np.random.default_rng(0)
    stored = itertools.cycle(np.empty((ahead + 1, BATCH, CROP, CROP, CROP), np.uint16))
    out, pending = np.empty((BATCH, CROP, CROP, CROP), np.float32), collections.deque()
    while True:
        origins, values = random.integers(0, np.subtract(SHAPE, CROP - 1), (BATCH, 3)), next(stored)
        with ts.Batch() as together:
            boxes = [array[z : z + CROP, y : y + CROP, x : x + CROP].translate_to[0] for z, y, x in origins.tolist()]
            target = ts.array(values, copy=False, write=True)
            pending.append((target.write(ts.stack(boxes, context=context), batch=together), values, origins))
        if len(pending) > ahead:
            future, values, origins = pending.popleft()
            future.result()
            np.subtract(values, np.float32(MEAN), out=out)
            out *= np.float32(1 / STD)
            yield out, origins


def ours_on_scans(folder: Path, buffer: str):
    from pipeline import ShardedDataset, run
    from stages import Fetch, Normalize

    scaled = Normalize(input=Fetch(url=folder / "source", kinds={"labels": "class"}), by_sample=True)
    url = run(scaled, cache=folder / "cache").url
    dataset = ShardedDataset(url, crop=dict.fromkeys("zyx", SCAN_CROP), batch_size=BATCH, buffer=buffer)
    return ((batch["images"], batch["labels"]) for batch in endless(dataset))


def monai(folder: Path, workers: int, threads: bool):
    """It caches all but the crop, as plain tensors, and takes two crops from each volume that it loads, as we do."""
    from monai import data, transforms

    keys, size = ("images", "labels"), (SCAN_CROP,) * 3
    steps = [
        transforms.LoadImaged(keys, ensure_channel_first=True),
        transforms.NormalizeIntensityd("images"),
        transforms.SpatialPadd(keys, size),
        transforms.EnsureTyped(keys, track_meta=False),
        transforms.RandSpatialCropSamplesd(keys, size, num_samples=2),
    ]
    files = [{key: str(folder / "source" / key / file.name) for key in keys} for file in folder.glob("source/images/*")]
    dataset = data.PersistentDataset(files, steps, cache_dir=folder / "monai")
    if not any((folder / "monai").iterdir()):
        data.set_track_meta(True)
        collections.deque(map(dataset.__getitem__, range(len(dataset))), 0)
    data.set_track_meta(False)
    kind = data.ThreadDataLoader if threads else data.DataLoader
    loader = kind(dataset, batch_size=BATCH // 2, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    while True:
        yield from ((batch["images"][:, 0], batch["labels"][:, 0]) for batch in loader)


def settings(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


CORES = len(os.sched_getaffinity(0))
ON_ZARR = {
    "chunkline": (ours_on_zarr, settings()),
    "tensorstore": (tensorstore, settings(cache=(0, 0.9), ahead=(1, 4), mapped=(False, True))),
}
CONTENDERS = {
    **dict.fromkeys(CHUNKS, ON_ZARR),
    "scans": {
        "chunkline": (ours_on_scans, settings(buffer=["2GB"])),
        "chunkline, reading volumes each epoch": (ours_on_scans, settings(buffer=["64MB"])),
        "chunkline, reading single crops": (ours_on_scans, settings(buffer=["16MB"])),
        "monai": (monai, settings(workers=sorted({0, 1, min(CORES, 8)}), threads=(False, True))),
    },
}


def check(source: str, folder: Path, batch) -> None:
    crops, beside = map(np.asarray, batch)
    assert crops.dtype == np.float32 and crops.shape == (BATCH, *[CROP if source in CHUNKS else SCAN_CROP] * 3)
    if source in CHUNKS:
        import zarr

        stored = zarr.open_array(folder / "source/0", mode="r")[tuple(slice(at, at + CROP) for at in beside[-1])]
        np.testing.assert_allclose(crops[-1], (stored - MEAN) / STD, atol=1e-5)
    else:
        assert beside.shape == crops.shape and 0.5 < np.nanstd(crops) < 1.5


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def timed(batches, seconds: float) -> dict[str, float]:
    """After a warm-up that fills the pools and the caches. Memory is what no file backs, with shared pages once."""

    def take(seconds: float) -> tuple[int, float, float]:
        count, started, cpu = 0, time.perf_counter(), sum(sum(own.cpu_times()[:2]) for own in family())
        while time.perf_counter() - started < seconds:
            count += len(next(batches)[0])
        return count, time.perf_counter() - started, sum(sum(own.cpu_times()[:2]) for own in family()) - cpu

    next(batches)
    take(seconds / 2)
    count, wall, cpu = take(seconds)
    rollups = "".join(Path(f"/proc/{own.pid}/smaps_rollup").read_text() for own in family())
    memory = sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s*(\d+)", rollups, re.MULTILINE))) / 1e3
    return {"rate": count / wall, "per_cpu": count / cpu, "memory": memory}


def read_all(folder: Path) -> None:
    """Into the page cache."""
    for file in filter(Path.is_file, folder.rglob("*")):
        file.read_bytes()


def work(source: str, name: str, folder: Path, seconds: float, chosen: dict | None) -> None:
    """Prints the fastest of a contender's settings, or else its figures with the chosen one."""
    import torch

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    start, options = CONTENDERS[source][name]
    if chosen is None:
        read_all(folder)
        print(json.dumps(max(options, key=lambda own: timed(start(folder, **own), seconds / 8)["rate"])))
        return
    batches = start(folder, **chosen)
    check(source, folder, next(batches))
    read_all(folder)  # only now, since some machines drop what has lain unread for a minute
    print(json.dumps(timed(batches, seconds)))


def ask(*arguments):
    command = [sys.executable, "-m", "benchmarks.volumes", "--work", json.dumps(arguments, default=str)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def contest(source: str, folder: Path, seconds: float) -> str:
    """Prints a line for each contender, and returns that of the target."""
    found = {}
    for name, (_, options) in CONTENDERS[source].items():
        best = ask(source, name, folder, seconds, None) if options[1:] else options[0]
        own = found[name] = ask(source, name, folder, seconds, best)
        setting = ", ".join(f"{key}={value}" for key, value in best.items())
        print(
            f"| {source} | {name} | {setting} | {own['rate']:,.0f} | {own['per_cpu']:,.0f} | {own['memory']:.0f} MB |"
        )
    peer, target = TARGETS[source]
    ratio, per_cpu = (found["chunkline"][key] / found[peer][key] for key in ("rate", "per_cpu"))
    verdict = "yes" if ratio >= target else "NO"
    return f"| {source}: {target}x {peer} | {ratio:.1f}x, and {per_cpu:.1f}x a CPU second | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=list(CONTENDERS))
    parser.add_argument("--folder", type=Path, help="keep the data here for later runs; they take 12 GB")
    parser.add_argument("--seconds", type=float, default=8.0, help="of each timing")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.work:
        source, name, folder, seconds, chosen = given.work
        work(source, name, Path(folder), seconds, chosen)
        return
    verdicts = []
    print("| Source | Contender | Setting | Crops/s | Crops a CPU second | Memory |\n|---|---|---|--:|--:|--:|")
    for source in [given.only] if given.only else CONTENDERS:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (given.folder or Path(temporary)).absolute() / source
            if not (folder / "source").exists():
                write = functools.partial(write_ome_zarr, chunks=CHUNKS[source]) if source in CHUNKS else write_scans
                write(folder / "unfinished")
                (folder / "unfinished").rename(folder / "source")
            verdicts.append(contest(source, folder, given.seconds))
    print("\n| Target | Measured | Met |\n|---|---|---|", *verdicts, sep="\n")


if __name__ == "__main__":
    main()
