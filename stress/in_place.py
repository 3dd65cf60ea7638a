"""A store of WeatherBench 2's 1.5 degree layout on S3, from `pipeline run` to scores on 2 ranks, with no copy."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path

from benchmarks.loader import stores
from benchmarks.loader.workloads import WORKLOADS
from stress.case import Peaks, require
from stress.scale import run_under_cap

LARGEST_CACHE = 10e6
_ROWS_A_GB = 670

CATALOG = """
stages:
  raw: {{use: fetch, url: "{url}", in_place: true}}
  parts: {{use: split, input: raw, fractions: {{train: 0.8, val: 0.1, test: 0.1}}}}
  scaled: {{use: normalize, input: parts}}
  tokens: {{use: tokenize, input: scaled, size: {{latitude: 11, longitude: 24}}}}
  model:
    use: train
    input: tokens
    task: {{use: forecast, history: 1}}
    model: {{use: token_transformer, width: 16, depth: 1}}
    batch_size: 8
    epochs: 1
    buffer: 512MB
    resources: {{ranks: 2}}
  scores: {{use: evaluate, input: model, metrics: [bias], baselines: [persistence], resources: {{ranks: 2}}}}
"""


def main(folder: Path, endpoint: str, gigabytes: int, peaks: Peaks) -> str:
    layout = WORKLOADS["1.5deg-all"]
    workload = replace(layout, shape=(_ROWS_A_GB * gigabytes, *layout.shape[1:]))
    source = stores.Stores(folder, workload)
    url = stores.upload(source.plain(), folder, endpoint)
    shutil.rmtree(source.folder)

    (folder / "catalog.yaml").write_text(CATALOG.format(url=url))
    stages, seconds, peak = run_under_cap(folder / "catalog.yaml", gigabytes)

    test_rows = workload.shape[0] // 10
    require(stages["scores"]["metrics"]["samples"] == test_rows - 1, "every test sample is scored")
    cache = stores.stored_bytes(folder / ".pipeline") - stores.stored_bytes(Path(stages["model"]["url"]))
    found = f"{gigabytes} GB: {seconds:.0f} s, peak {peak / 1e9:.2f} GB; the cache less the model: {cache / 1e6:.1f} MB"
    title = f"{gigabytes} GB in place on MinIO, to scores on 2 ranks in {seconds:.0f} s"
    peaks.append([title, "", f"{peak / 1e9:.2f} GB"])
    require(cache < LARGEST_CACHE, f"no copy is stored: {found}")
    return found
