"""A small pipeline from netCDF to scores, and what its results must be, whatever happened on the way."""

from __future__ import annotations

import functools
import multiprocessing
import os
import sys
import uuid
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pipeline import Catalog, Result, Storage, run

FILES, STEPS, LAT, LON, TOKEN = 12, 32, 16, 32, 8
TRAINING_ROWS = 288
PATIENCE = 300
"""Seconds after which a process counts as hung."""

# The buffer is smaller than the data, so that training reads the store throughout.
CATALOG = f"""
vars: {{data: ./source}}
stages:
  raw: {{use: fetch, url: "${{data}}/air_*.nc", partition_rows: 16}}
  parts: {{use: split, input: raw, fractions: {{train: 0.75, val: 0.125, test: 0.125}}}}
  scaled: {{use: normalize, input: parts}}
  tokens: {{use: tokenize, input: scaled, size: {{lat: {TOKEN}, lon: {TOKEN}}}}}
  model:
    use: train
    input: tokens
    task: {{use: forecast, history: 2}}
    model: {{use: token_transformer, width: 16, depth: 1}}
    batch_size: 16
    epochs: 2
    buffer: 500kB
    checkpoint: {{every_steps: 4}}
    resources: {{threads: 1}}
  scores: {{use: evaluate, input: model, baselines: [persistence]}}
"""

# Children are forked from a process that has the imports behind it, or starting them would take most of the time.
PROCESSES = multiprocessing.get_context("forkserver")
_LIBRARIES = ("torch._dynamo", "dask.array", "dask.threaded", "h5netcdf", "h5py", "s3fs", "safetensors.torch", "zarr")
_STAGES = ("fetch.stage", "split", "normalize", "tokenize", "train", "forecast", "models", "evaluate.scoring")
PROCESSES.set_forkserver_preload(
    ["stress.case", "pipeline.training.fit", *_LIBRARIES, *(f"stages.{s}" for s in _STAGES)]
)

Peaks = list[list[str]]
"""The manual's table of memory, to which scenarios add rows: an input, its peak at a tenth of its size, and whole."""


class Broken(Exception):
    """A promise did not hold."""


def require(holds: object, promise: str) -> None:
    if not holds:
        raise Broken(promise)


def air(rows: range, lat: int = LAT, lon: int = LON) -> xr.Dataset:
    """Waves with noise. No two values are alike, so one in the wrong place shows."""
    t, y, x = np.ogrid[rows.start : rows.stop, :lat, :lon]
    values = np.random.default_rng(rows.start).standard_normal((len(rows), lat, lon), np.float32)
    values += (280 + 10 * np.sin(0.3 * x - 0.4 * t)).astype(np.float32) * np.cos(0.2 * y / lat).astype(np.float32)
    coords = {
        "time": np.datetime64("2000-01-01", "ns") + np.timedelta64(6, "h") * np.array(rows),
        "lat": np.linspace(60, -60, lat),
        "lon": np.arange(lon) * 360 / lon,
    }
    return xr.Dataset({"air": (("time", "lat", "lon"), values, {"units": "K"})}, coords)


@dataclass(frozen=True)
class Case:
    folder: Path

    @classmethod
    def create(cls, folder: Path) -> Case:
        (folder / "source").mkdir(parents=True)
        for number in range(FILES):
            air(range(number * STEPS, (number + 1) * STEPS)).to_netcdf(folder / f"source/air_{number}.nc")
        (folder / "catalog.yaml").write_text(CATALOG)
        return cls(folder)

    @property
    def catalog(self) -> Path:
        return self.folder / "catalog.yaml"

    def new_cache(self, on_s3: bool) -> str:
        return f"s3://stress/{uuid.uuid4().hex}" if on_s3 else str(self.folder / uuid.uuid4().hex)

    def run(self, cache: str, **arguments: Any) -> Result:
        return run(Catalog.load(self.catalog)["scores"], cache=cache, **arguments)

    @functools.cached_property
    def expected(self) -> dict[int, np.ndarray]:
        """The raw values and the tokens, by their number of axes. From numpy alone."""
        raw = np.concatenate([air(range(n * STEPS, (n + 1) * STEPS)).air.values for n in range(FILES)])
        training = raw[:TRAINING_ROWS].astype(np.float64)
        scaled = (raw - training.mean()) / training.std()
        return {3: raw, 5: scaled.reshape(-1, LAT // TOKEN, TOKEN, LON // TOKEN, TOKEN).transpose(0, 1, 3, 2, 4)}

    @functools.cached_property
    def undisturbed(self) -> tuple[bytes, dict[str, float]]:
        result = self.run(self.new_cache(on_s3=False))
        return _weights(result), dict(result.metrics)

    def check_stores(self, cache: str) -> int:
        """Every store that zarr can open, committed or not, is whole. Returns how many there are."""
        files = Storage().walk(f"{cache}/stores")
        groups = [file.url.removesuffix("/zarr.json") for file in files if file.url.endswith("data.zarr/zarr.json")]
        manifests = [file.url.removesuffix("manifest.json") for file in files if file.url.endswith("/manifest.json")]
        require({f"{folder}data.zarr" for folder in manifests} <= set(groups), "a committed store opens")
        for url in groups:
            values = xr.open_zarr(url, chunks=None).air.values
            require(np.allclose(values, self.expected[values.ndim], rtol=0, atol=1e-5), f"{url} has the right values")
        return len(groups)

    def check_result(self, cache: str, result: Result) -> None:
        require(self.check_stores(cache) == 2, "the raw data and the tokens are stored")
        weights, scores = self.undisturbed
        require(_weights(result) == weights, "the weights are those of an undisturbed run, bit for bit")
        require(dict(result.metrics) == scores, "the scores are those of an undisturbed run")

    def check_finished(self, cache: str) -> None:
        result = self.run(cache)
        require(all(stage.status != "ran" for stage in result.stages.values()), "nothing is left to compute")
        self.check_result(cache, result)


def _weights(result: Result) -> bytes:
    return Storage().read(f"{result.stages['model'].url}/model.safetensors")


def command(log: Path, *arguments: object, endpoint: str | None = None) -> BaseProcess:
    """Start `pipeline` with these arguments. All that it prints goes to `log`."""
    environment = {**os.environ, **({"AWS_ENDPOINT_URL": endpoint} if endpoint else {})}
    process = PROCESSES.Process(target=_command, args=(log, list(map(str, arguments)), environment))
    process.start()
    return process


def _command(log: Path, arguments: list[str], environment: dict[str, str]) -> None:
    from pipeline.cli.main import main

    os.environ.clear()  # it is that of the first command, which started the process that this one is forked from
    os.environ.update(environment)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    main(arguments)


def status(process: BaseProcess) -> int | None:
    process.join(PATIENCE)
    if process.is_alive():
        process.kill()
        raise Broken(f"a command ends within {PATIENCE} s")
    return process.exitcode
