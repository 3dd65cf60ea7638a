"""Gigabytes through the whole path under a memory cap: time grows with the data, and memory does not."""

from __future__ import annotations

import contextlib
import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import xarray as xr

from stress.case import Peaks, air, require

CAP = 3e9
STEPS, LAT, LON = 480, 180, 360  # a file of an eighth of a GB
_SECONDS_A_GB = 300
_SLACK = 1.25

CATALOG = """
stages:
  raw: {use: fetch, url: "air_*.nc"}
  parts: {use: split, input: raw, fractions: {train: 0.8, val: 0.1, test: 0.1}}
  scaled: {use: normalize, input: parts}
  tokens: {use: tokenize, input: scaled, size: {lat: 30, lon: 30}}
  model:
    use: train
    input: tokens
    task: {use: forecast, history: 1}
    model: {use: token_transformer, width: 16, depth: 1}
    batch_size: 16
    epochs: 1
    buffer: 256MB
  scores: {use: evaluate, input: model, baselines: [persistence, climatology]}
"""


def _resident(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def run_under_cap(catalog: Path, gigabytes: int) -> tuple[dict[str, Any], float, int]:
    """The stages, seconds and peak bytes of one run. It is watched, and killed as a scheduler would at the cap."""
    out_path, log_path = catalog.with_name("out"), catalog.with_name("log")
    arguments = [sys.executable, "-m", "pipeline", "run", catalog, "--json", "--workers", "2"]
    with out_path.open("w") as out, log_path.open("w") as log:
        process, peak, started = psutil.Popen(arguments, stdout=out, stderr=log), 0, time.monotonic()
        while process.poll() is None:
            peak = max(peak, _resident(process))
            if peak > CAP or time.monotonic() - started > _SECONDS_A_GB * gigabytes:
                process.kill()
            time.sleep(0.05)
    seconds = time.monotonic() - started
    require(process.returncode == 0, f"{gigabytes} GB pass under the cap, at {peak:,} bytes:\n{log_path.read_text()}")
    return json.loads(out_path.read_text())["stages"], seconds, peak


def _measure(folder: Path, gigabytes: int) -> tuple[float, int]:
    folder.mkdir()
    files = 8 * gigabytes
    for number in range(files):
        last = air(range(number * STEPS, (number + 1) * STEPS), LAT, LON)
        last.to_netcdf(folder / f"air_{number}.nc")
    (folder / "catalog.yaml").write_text(CATALOG)
    stages, seconds, peak = run_under_cap(folder / "catalog.yaml", gigabytes)
    stored = xr.open_zarr(stages["raw"]["url"], chunks=None).air
    require(len(stored) == files * STEPS and np.array_equal(stored[-STEPS:], last.air), "the last file is stored")
    require(stages["scores"]["metrics"]["samples"] == files * STEPS // 10 - 1, "every test sample is scored")
    shutil.rmtree(folder)
    return seconds, peak


def main(folder: Path, gigabytes: int, peaks: Peaks) -> str:
    (small, low), (large, high) = _measure(folder / "small", 1), _measure(folder / "large", gigabytes)
    found = f"1 GB: {small:.0f} s, peak {low / 1e9:.2f} GB; {gigabytes} GB: {large:.0f} s, peak {high / 1e9:.2f} GB"
    peaks.append([f"{gigabytes} GB, copied and trained on", f"{low / 1e9:.2f} GB", f"{high / 1e9:.2f} GB"])
    require(large <= _SLACK * gigabytes * small, f"time grows linearly: {found}")
    require(high <= _SLACK * low, f"memory stays flat: {found}")
    return found
