"""Peak memory over an idle process with torch, and the wait for the first batch: on a disk, and on MinIO."""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import servers
from benchmarks.loader.meter import ROOT
from benchmarks.loader.stores import Stores, upload
from benchmarks.loader.workloads import WORKLOADS


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line.split()[1] for line in lines if line.startswith(field)))


def measure(name: str, url: str) -> None:
    """In a fresh process. The loader's own imports count against it."""
    import torch  # noqa: F401

    idle, started, first = _resident("VmRSS"), time.perf_counter(), None
    from pipeline import ShardedDataset

    for _ in ShardedDataset(url, **WORKLOADS[name].arguments):
        first = first or time.perf_counter() - started
        if time.perf_counter() - started > 12:
            break
    print(json.dumps([_resident("VmHWM") - idle, first]))


def repeated(store: Path, copy: Path, times: int, variables: Sequence[str]) -> Path:
    """A store with its whole shards several times over, as hard links."""
    from pipeline import Storage, ZarrGroup
    from pipeline.zarr.marks import seal_group

    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(store, copy, copy_function=os.link)
    group = json.loads((copy / "zarr.json").read_text())
    group["consolidated_metadata"]["metadata"].pop("time", None)  # repeated, the times would run backwards
    for name in {*variables, "label"} & set(group["consolidated_metadata"]["metadata"]):
        array = group["consolidated_metadata"]["metadata"][name]
        shard_rows = array["chunk_grid"]["configuration"]["chunk_shape"][0]
        shards = array["shape"][0] // shard_rows  # a short last one is left out
        array["shape"][0] = shards * shard_rows * times
        shutil.rmtree(copy / name / "c" / str(shards), ignore_errors=True)
        for number in range(shards, shards * times):
            original, target = (copy / name / "c" / str(i) for i in (number % shards, number))
            shutil.copytree(original, target, copy_function=os.link) if original.is_dir() else os.link(original, target)
    (copy / "zarr.json").unlink()
    (copy / "zarr.json").write_bytes(seal_group(group))
    if not ZarrGroup(Storage(), str(copy)).ours:
        raise SystemExit(f"{copy} would be read as another tool's store")
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT / ".bench", help="the folder of the stores, as for `speed`")
    options = parser.parse_args()
    heads = ["Added (MB)", "At 10x the rows", "On MinIO", "Allowed", "First batch (s)", "At 10x the rows", "On MinIO"]
    print(f"| | {' | '.join(heads)} |\n|---" + "|--:" * len(heads) + "|")
    folder = options.data.resolve() / "full"
    with servers.minio(folder / "minio") as endpoint:
        for name, workload in WORKLOADS.items():
            if workload.in_place:
                continue
            store, figures = Stores(folder, workload).ours, []
            tenfold = repeated(store, folder / f"{name}-tenfold.zarr", 10, workload.variables)
            for url in (store, tenfold, upload(store, folder, endpoint)):
                script = f"from benchmarks.loader.memory import measure; measure({name!r}, {str(url)!r})"
                figures.append(json.loads(subprocess.check_output([sys.executable, "-c", script])))
            batch = 4 * len(workload.variables) * workload.batch * math.prod(workload.sample_shape)
            in_flight = 4 * batch * max(4_000_000 // batch, 1)
            sizes = [
                f"{size / 1e6:.0f}" for size in (*(added for added, _ in figures), 1.25 * workload.budget + in_flight)
            ]
            print(f"| {name} | {' | '.join([*sizes, *(f'{first:.2f}' for _, first in figures)])} |")


if __name__ == "__main__":
    main()
