"""How much of a GPU's time goes to waiting for data, when a forecaster trains on a store where it lies.

The store has WeatherBench 2's 1.5 degree layout: four variables on 13 levels, in chunks of eight steps.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import zarr

from benchmarks.loader import stores
from benchmarks.loader.workloads import WORKLOADS
from benchmarks.tables import print_table
from pipeline import ShardedDataset, events, run
from pipeline.units import cores
from stages import Fetch, Normalize, Train

_VARIABLES, _BATCH, _HISTORY = "xyzw", 16, 2


def write_store(folder: Path, rows: int) -> Path:
    layout = WORKLOADS["1.5deg-all"]
    path = stores.Stores(folder, replace(layout, shape=(rows, *layout.shape[1:]))).plain()
    for name in _VARIABLES[1:]:
        shutil.copytree(path / "x", path / name)
    zarr.consolidate_metadata(path)
    return path


def loader_alone(data: Normalize, cache: Path) -> str:
    batches = ShardedDataset(data, cache=cache, window=_HISTORY + 1, batch_size=_BATCH, device="cuda")
    started = time.perf_counter()
    size = sum(tensor.nbytes for batch in batches for tensor in batch.values())
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    rates = f"{batches.samples / seconds:,.0f} samples a second on the GPU: {size / seconds / 1e9:.1f} GB/s"
    return f"The loader alone puts {rates}."


def trained(data: Normalize, cache: Path, width: int) -> list[str]:
    stage = Train(
        input=data,
        task={"use": "forecast", "history": _HISTORY},
        model={"use": "unet", "width": width},
        batch_size=_BATCH,
        epochs=1,
        drop_last=True,
        precision="bf16",
        log_every=10,
        resources={"device": "cuda"},
    )
    logged: list[tuple[int, float]] = []

    def listen(event: events.Event) -> None:
        if isinstance(event, events.StepsLogged):
            logged.append((event.step, time.perf_counter()))

    metrics = run(stage, cache=cache, listeners=[listen]).metrics
    (first, began), (last, ended) = logged[0], logged[-1]
    seconds = (ended - began) / (last - first)
    figures = [str(metrics["steps"]), f"{1e3 * seconds:.0f}", f"{_BATCH / seconds:,.0f}", f"{metrics['data_wait']:.1%}"]
    return [f"unet, {metrics['parameters'] / 1e6:.1f} M parameters", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rows", type=int, default=2400, help="each takes 6 MB in memory, and about 5 on the disk")
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 128, 256])
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, {cores()} cores, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as name:
        source, cache = write_store(Path(name), options.rows), Path(name, "cache")
        data = Normalize(input=Fetch(url=str(source), in_place=True), sample=64)
        print(loader_alone(data, cache))
        rows = (trained(data, cache, width) for width in options.widths)
        print_table(["Model", "Steps", "ms a step", "Samples a second", "Waiting for data"], rows)


if __name__ == "__main__":
    main()
