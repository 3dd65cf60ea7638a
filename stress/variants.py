"""The small pipeline with its source on S3: copied or in place, on one rank or two."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import xarray as xr

from pipeline import Catalog, Result, Storage, run
from stress.case import Case, command, require


def upload_source(case: Case) -> str:
    """The netCDF files, and a zarr group of the same values. Returns their folder on S3."""
    folder, url = case.folder / "source", case.new_cache(on_s3=True)
    if not (folder / "air.zarr").exists():
        data = xr.concat([xr.load_dataset(file) for file in folder.glob("*.nc")], "time").sortby("time")
        data.drop_encoding().chunk(time=4).to_zarr(folder / "air.zarr", zarr_format=2)
    storage = Storage()
    for file in (file for file in folder.rglob("*") if file.is_file()):
        storage.write(f"{url}/{file.relative_to(folder)}", file.read_bytes())
    return url


@dataclass(frozen=True)
class Variant:
    case: Case
    source: str
    in_place: bool = False
    ranks: int = 1
    epochs: int = 2

    def __str__(self) -> str:
        return f"{'in place' if self.in_place else 'copied'} on {self.ranks} rank{'s' * (self.ranks > 1)}"

    def start(self, cache: str, log: Path, endpoint: str) -> BaseProcess:
        settings = [f"--set={name}={json.dumps(value)}" for name, value in self._settings(self.source).items()]
        return command(log, "run", self.case.catalog, "--cache", cache, *settings, endpoint=endpoint)

    def check(self, cache: str) -> Result:
        """A command has finished with this cache."""
        result = self._run(self.source, cache)
        require(result.status == "cached", f"{self}: the scores were committed")
        for name in ("model.safetensors", "metrics.jsonl"):
            ours, expected = (
                Storage().read(f"{own.stages['model'].url}/{name}") for own in (result, self._undisturbed)
            )
            require(ours == expected, f"{self}: {name} is that of an undisturbed run, bit for bit")
        require(result.metrics == self._undisturbed.metrics, f"{self}: the scores are those of an undisturbed run")
        return result

    @functools.cached_property
    def _undisturbed(self) -> Result:
        return self._run(str(self.case.folder / "source"), self.case.new_cache(on_s3=False))

    def _run(self, source: str, cache: str) -> Result:
        return run(Catalog.load(self.case.catalog, set=self._settings(source))["scores"], cache=cache)

    def _settings(self, source: str) -> dict[str, Any]:
        settings = {"data": source, "stages.model.resources.ranks": self.ranks, "stages.model.epochs": self.epochs}
        if self.in_place:
            settings |= {"stages.raw.url": f"{source}/air.zarr", "stages.raw.in_place": True}
        return settings
