"""Tiled prediction of a U-Net: that it equals the whole grid's, and that its memory does not grow with the grid.

python -m benchmarks.tiles

The grid is one image, fetched along its rows. Each prediction runs in a process of its own.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import xarray as xr

from benchmarks.tables import print_table, print_targets
from pipeline import load_model, run
from stages import Fetch, Predict, Train

WIDTH, HEIGHTS = 1024, (512, 2048, 8192)
CROP, OVERLAP, BLEND = 128, 12, 8  # this U-Net looks 10 points far
TOLERANCE, MOST_GROWTH = 1e-5, 1.25


def image(folder: Path, height: int) -> Fetch:
    path = folder / f"{height}.nc"
    if not path.exists():
        bands = np.random.default_rng(height).standard_normal((4, height, WIDTH), np.float32)
        data = xr.Dataset({"bands": (("channel", "y", "x"), bands), "height": (("y", "x"), bands[0] * bands[1])})
        data.assign_coords(y=np.arange(height) * 10.0, x=np.arange(WIDTH) * 10.0).to_netcdf(path)
    return Fetch(url=path, along="y", partition_rows=256)


def trained(folder: Path) -> Train:
    task = {"use": "supervised", "inputs": ["bands"], "targets": ["height"]}
    task |= {"crop": {"y": CROP, "x": CROP}, "overlap": OVERLAP, "blend": BLEND}
    model = {"use": "unet", "width": 8, "depth": 1, "norm": "none"}
    return Train(input=image(folder, HEIGHTS[0]), task=task, model=model, batch_size=4, steps=20)


def measure(folder: Path, height: int) -> None:
    started = time.process_time()
    run(Predict(input=trained(folder), data=image(folder, height)), cache=folder / "cache")
    status = Path("/proc/self/status").read_text()
    print(json.dumps([int(status.partition("VmHWM:")[2].split()[0]) / 1e3, time.process_time() - started]))


def main() -> None:
    import torch

    with tempfile.TemporaryDirectory() as name:
        folder, peaks, rows = Path(name), [], []
        model = load_model(run(trained(folder), cache=folder / "cache").url)
        for height in HEIGHTS:
            run(image(folder, height), cache=folder / "cache")
            command = [sys.executable, "-m", "benchmarks.tiles", name, str(height)]
            peak, seconds = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            rows.append(
                [f"{height} x {WIDTH}", f"{20 * height * WIDTH / 1e6:.0f} MB", f"{peak:.0f} MB", f"{seconds:.0f} s"]
            )
            peaks.append(peak)
        source = image(folder, HEIGHTS[0])
        tiled = run(Predict(input=trained(folder), data=source), cache=folder / "cache").open().height.values
        with torch.no_grad():
            [whole] = model.module(torch.tensor(xr.open_dataset(source.url).bands.values).transpose(0, 1)[None])
    error, growth = np.abs(tiled - whole[0].numpy()).max(), peaks[-1] / peaks[0]
    print_table(["Grid", "Data", "Peak memory", "CPU time"], rows)
    times = HEIGHTS[-1] // HEIGHTS[0]
    print(f"Predicting {times} times the rows takes {growth:.2f} times the memory ({peaks[-1]:.0f} MB),")
    print(f"and a U-Net's tiles are within {error:.0e} of the whole grid's result.")
    equal = f"Tiles equal the whole grid to {TOLERANCE:g}", f"{error:.1e}", error <= TOLERANCE
    print_targets([equal, (f"Memory grows at most {MOST_GROWTH}x", f"{growth:.2f}x", growth <= MOST_GROWTH)])


if __name__ == "__main__":
    measure(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
