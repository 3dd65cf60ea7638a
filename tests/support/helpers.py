"""Small datasets, and ways to drive the command."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

from pipeline.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-P", "-m", "pipeline"]


def shared(name):
    """A file of the development data, which lies beside the checkout; the test is skipped without it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent")
    return path


def weather(rows=40, start=0, lat=5, lon=6):
    """Six-hourly waves that drift east. A row's values depend on its time alone."""
    t, y, x = np.ogrid[start : start + rows, :lat, :lon]
    air = 280 + 10 * np.sin(0.9 * x - 0.4 * t) * np.cos(0.5 * y) - 2.0 * y + 0.01 * t
    coords = {
        "time": np.datetime64("2020-01-01", "ns") + np.timedelta64(6, "h") * np.arange(start, start + rows),
        "lat": ("lat", np.linspace(70, 10, lat), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(lon) * 360 / lon, {"units": "degrees_east"}),
    }
    return xr.Dataset({"air": (("time", "lat", "lon"), air.astype("float32"), {"units": "K"})}, coords)


def layered(rows):
    """`weather` on two levels, with a point that is always missing."""
    air = weather(rows).air.where(lambda air: (air.lat < 70) | (air.lon > 0))
    levels = xr.concat([0.5 * air + 110, air], "level").assign_coords(level=[500, 850]).assign_attrs(units="K")
    return levels.transpose("time", ...).to_dataset()


def trajectories(samples=10, steps=8):
    """Waves with a phase of their own, as `(sample, time, x, y)`."""
    s, t, x, y = np.ogrid[:samples, :steps, :4, :6]
    u = np.sin(1.7 * s + 0.5 * t + 0.8 * x) * np.cos(0.6 * y)
    return xr.Dataset({"u": (("sample", "time", "x", "y"), u.astype("float32"))}, {"time": 0.1 * np.arange(steps)})


def anemoi(path, rows=12, members=1, missing=()):
    """Write a dataset of 2t, a constant lsm, and tp. Its statistics are of the first 8 dates. Returns its array."""
    import zarr

    values = np.random.default_rng(0).normal(size=(rows, 3, members, 7)).astype("float32")
    values[:, 0], values[:, 1] = 280 + 9 * values[:, 0], values[0, 1]
    values[list(missing)] = np.nan
    dates = np.datetime64("2020-01-01", "s") + np.arange(rows) * np.timedelta64(6, "h")
    arrays = {"dates": ("time", dates), "latitudes": ("cell", np.linspace(-60, 60, 7))}
    arrays["longitudes"] = "cell", np.arange(7) * 50.0
    for name, reduce in {"mean": np.nanmean, "stdev": np.nanstd, "minimum": np.nanmin, "maximum": np.nanmax}.items():
        arrays[name] = "variable", reduce(values[:8].astype(float), axis=(0, 2, 3))
    group = zarr.open_group(path, mode="w", zarr_format=2)
    for name, (dim, array) in arrays.items():
        group.create_array(name, data=array, attributes={"_ARRAY_DIMENSIONS": [dim]})
    dims = {"_ARRAY_DIMENSIONS": ["time", "variable", "ensemble", "cell"]}
    group.create_array("data", data=values, chunks=(1, *values.shape[1:]), fill_value=np.nan, attributes=dims)
    group.attrs.update(
        variables=["2t", "lsm", "tp"],
        constant_fields=["lsm"],
        frequency="6h",
        start_date=str(dates[0]),
        missing_dates=[str(dates[row]) for row in missing],
        statistics_start_date=str(dates[0]),
        statistics_end_date=str(dates[7]),
    )
    return values


def write_files(folder, count, rows=8, first=0, **options):
    """`weather` as one netCDF file for each `rows` steps. Returns their glob."""
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(first, first + count):
        weather(rows, i * rows).to_netcdf(folder / f"air_{i}.nc", **options)
    return str(folder / "air_*.nc")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


@dataclass
class Reply:
    status: int
    out: str
    err: str

    @property
    def stages(self):
        assert self.status == 0, self.err
        return json.loads(self.out)["stages"]

    @property
    def statuses(self):
        return {name: stage["status"] for name, stage in self.stages.items()}


def cli(*arguments):
    """The command, in this process."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return Reply(result.exit_code, result.stdout, result.stderr)


def command(*arguments, env=None, cwd=None):
    """The command, in a process of its own."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=280,
    )
    return Reply(done.returncode, done.stdout, done.stderr)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Bucket:
    def __init__(self, endpoint, name):
        import s3fs

        self.endpoint, self.url = endpoint, f"s3://{name}"
        self.options = {"endpoint_url": endpoint}
        self.storage = {self.url: self.options}
        self.fs = s3fs.S3FileSystem(**self.options, use_listings_cache=False)
        self.fs.call_s3("create_bucket", Bucket=name)

    def upload(self, path):
        url = f"{self.url}/{path.name}"
        self.fs.put(str(path), url, recursive=True)
        return url
