"""Fetch, normalize and tokenize beside the usual xarray script: `python -m benchmarks.preprocess [PART...]`.

| Part | Measures |
|---|---|
| `speed` | A cold run against the script, a 25th file, and a run with nothing to do. |
| `memory` | The peak memory of a cold run at ten times the data. It needs 30 GB of disk. |
| `planning` | `--help`, and a plan over 10,000 files that were seen before. |

Every figure is of a whole process. This one stays small, since a child's peak memory starts at its parent's.
"""

from __future__ import annotations

import argparse
import compileall
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.tables import print_table

FILES, VARIABLES, SHAPE = 24, 8, (168, 64, 128)
PIPELINE = [sys.executable, "-P", "-m", "pipeline"]

CATALOG = """
stages:
  raw: {use: fetch, url: source/*.nc}
  parts: {use: split, input: raw, ranges: {train: {end: 2020-05-05}, test: {start: 2020-05-06}}}
  scaled: {use: normalize, input: parts}
  tokens: {use: tokenize, input: scaled, size: {lat: 8, lon: 8}}
"""
EARLY_SPLIT = CATALOG.replace("05-05", "01-05").replace("05-06", "01-06")

SCRIPT = """
import xarray as xr

data = xr.open_mfdataset("source/*.nc")
train = data.sel(time=slice(None, "2020-05-05"))
mean, std = train.mean().compute(), train.std().compute()
scaled = (data - mean) / std
tokens = scaled.coarsen(lat=8, lon=8).construct(lat=("lat_token", "lat_patch"), lon=("lon_token", "lon_patch"))
tokens.transpose("time", "lat_token", "lon_token", "lat_patch", "lon_patch").drop_encoding().to_zarr("script.zarr")
"""

Row = tuple[str, str, str]
"""What is measured, the result, and the most that it should be."""


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float
    output: str


def measure(command: list[str], folder: Path) -> Measured:
    os.sync()  # or this run would wait for the last one's writes
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(errors.read())
        return Measured(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), output.read())


def aside(function: Callable[..., None], *arguments: Any) -> None:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def write_files(folder: Path, numbers: range) -> None:
    """Hourly fields with a red spectrum. The files differ in their times alone, which nothing measured can exploit."""
    import h5py
    import numpy as np
    import xarray as xr

    random = np.random.default_rng(0)
    wavenumber = np.hypot(np.fft.fftfreq(SHAPE[1])[:, None], np.fft.rfftfreq(SHAPE[2])) + 0.01
    fields = {}
    for i in range(VARIABLES):
        field = np.fft.irfft2(np.fft.rfft2(random.normal(size=SHAPE)) / wavenumber**1.5, SHAPE[1:])
        fields[f"v{i}"] = ("time", "lat", "lon"), (280 + 10 * field / field.std()).astype("float32")
    coords = {
        "time": ("time", np.arange(SHAPE[0]), {"units": "hours since 2020-01-01"}),
        "lat": np.linspace(-88, 88, SHAPE[1]),
        "lon": np.arange(SHAPE[2]) * 360 / SHAPE[2],
    }
    folder.mkdir(exist_ok=True)
    xr.Dataset(fields, coords).to_netcdf(model := folder / "model.tmp")
    for number in numbers:
        with h5py.File(shutil.copyfile(model, folder / f"part_{number:05}.nc"), "r+") as file:
            file["time"][:] = np.arange(SHAPE[0]) + number * SHAPE[0]
    model.unlink()


def write_small_files(folder: Path, count: int) -> None:
    """As netCDF-3, whose headers are quick to read. A plan opens no file that it has seen, whatever its format."""
    import numpy as np
    import xarray as xr

    hours = np.arange(4, dtype=">i4")
    coords = {"time": ("time", hours + 1_000_000, {"units": "hours since 2020-01-01"})}
    data = xr.Dataset({"v": (("time", "lat", "lon"), np.ones((4, 8, 8), "float32"))}, coords)
    data = data.assign_coords(lat=np.linspace(-80, 80, 8), lon=np.arange(8) * 45.0)
    folder.mkdir()
    data.to_netcdf(model := folder / "model.tmp", format="NETCDF3_64BIT")
    head, tail = model.read_bytes().split((hours + 1_000_000).astype(">i4").tobytes())
    for number in range(count):
        (folder / f"part_{number:05}.nc").write_bytes(head + (hours + 4 * number).astype(">i4").tobytes() + tail)


def compare(ours: str, theirs: Path) -> None:
    import numpy as np
    import xarray as xr

    a, b = (xr.open_zarr(url)["v7"].isel(time=[0, -1]).values for url in (ours, theirs))
    np.testing.assert_allclose(a, b, atol=1e-3)


def run(folder: Path, *, cold: bool = False) -> Measured:
    if cold:
        shutil.rmtree(folder / ".pipeline", ignore_errors=True)
    return measure([*PIPELINE, "run", "catalog.yaml", "--json"], folder)


def speed(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    aside(write_files, folder / "source", range(FILES + 1))
    spare = (last := folder / "source" / f"part_{FILES:05}.nc").rename(folder / "spare")
    rounds = []
    for _ in range(options.repeats):
        shutil.rmtree(folder / "script.zarr", ignore_errors=True)
        script, cold, cached = measure([sys.executable, "-c", SCRIPT], folder), run(folder, cold=True), run(folder)
        spare.rename(last)
        rounds.append((script, cold, cached, run(folder)))
        last.rename(spare)
    aside(compare, json.loads(cold.output)["stages"]["tokens"]["url"], folder / "script.zarr")
    theirs, ours, idle, more = (statistics.median(m.seconds for m in column) for column in zip(*rounds, strict=True))
    yield "The xarray script, which stores the tokens", f"{theirs:.1f} s, {script.megabytes:.0f} MB", ""
    measured = f"{ours:.1f} s, {cold.megabytes:.0f} MB: {ours / theirs:.2f}x the time"
    yield "A cold run, which stores the raw data too", measured, "1.0x"
    yield "A 25th file", f"{(more - idle) / (ours - idle):.0%} of the cold time, start-up aside", "25%"
    yield "Nothing changed", f"{idle:.1f} s", "2 s"


def memory(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    few, many = options.memory_files, 10 * options.memory_files
    (folder / "catalog.yaml").write_text(EARLY_SPLIT)
    aside(write_files, folder / "source", range(few))
    one = run(folder, cold=True).megabytes
    aside(write_files, folder / "source", range(few, many))
    ten = run(folder, cold=True).megabytes
    yield f"Peak memory at {many} files, against {few}", f"{ten / one:.2f}x", "1.5x"


def planning(folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    def median(*arguments: str) -> float:
        return statistics.median(measure([*PIPELINE, *arguments], folder).seconds for _ in range(options.repeats))

    count = options.planning_files
    (folder / "catalog.yaml").write_text(EARLY_SPLIT.replace("lat: 8, lon: 8", "lat: 4, lon: 4"))
    aside(write_small_files, folder / "source", count)
    new, seen = measure([*PIPELINE, "plan", "catalog.yaml"], folder).seconds, median("plan", "catalog.yaml")
    yield f"Planning {count:,} files: new, and seen before", f"{new:.1f} s, and {seen:.1f} s", "10 s, seen before"
    yield "`pipeline --help`", f"{median('--help'):.2f} s", "0.4 s"


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory, planning)}
    parser = argparse.ArgumentParser(description="Preprocessing, beside the usual xarray script.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--repeats", type=int, default=3, help="rounds, of which the median is shown")
    parser.add_argument("--memory-files", type=int, default=FILES, help="the smaller of the two runs of `memory`")
    parser.add_argument("--planning-files", type=int, default=10_000, help="the files that `planning` plans")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    for package in ("pipeline", "stages"):  # as pip does, and has done for the script's libraries
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    rows: list[Row] = []
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory(prefix="chunkline-bench-") as folder:
            Path(folder, "catalog.yaml").write_text(CATALOG)
            rows += parts[name](Path(folder), options)
    print_table(["", "Measured"], [row[:2] for row in rows], labels=2)
    print_table(["Target", "Measured", "At most"], [row for row in rows if row[2]], labels=3)


if __name__ == "__main__":
    main()
