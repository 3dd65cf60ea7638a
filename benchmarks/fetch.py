"""`fetch` against xarray's own `to_zarr` with the same codec; and its memory as the source grows."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import xarray as xr
from zarr.codecs import BloscCodec, Crc32cCodec

from benchmarks.tables import print_table
from pipeline import run
from stages import Fetch

FILES, STEPS, LAT, LON = 16, 256, 181, 360
MEGABYTES = FILES * STEPS * LAT * LON * 4 / 1e6
ROUNDS = 3
LEVEL = 5  # of lz4 in the cache's stores
# The peak of this program alone: getrusage would count the parent's, which a child inherits.
PEAK = """
import re, sys, pipeline, stages
pipeline.run(stages.Fetch(url=sys.argv[1]), cache=sys.argv[2])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def month(number: int) -> xr.Dataset:
    steps = np.arange(number * STEPS, (number + 1) * STEPS)
    lat, lon = np.linspace(90, -90, LAT), np.arange(LON) * 360 / LON
    values = np.random.default_rng(number).standard_normal((STEPS, LAT, LON), np.float32)
    values += (250 + 40 * np.cos(np.radians(lat))[:, None]).astype(np.float32)
    coords = {"time": np.datetime64("2000-01-01", "ns") + steps * np.timedelta64(1, "h"), "lat": lat, "lon": lon}
    return xr.Dataset({"t": (("time", "lat", "lon"), values)}, coords)


def make(folder: Path) -> dict[str, str]:
    packed = {"t": {"dtype": "int16", "scale_factor": 0.002, "add_offset": 270.0, "_FillValue": -32767}}
    for number in range(FILES):
        data = month(number)
        data.to_netcdf(folder / f"plain_{number}.nc", engine="netcdf4")
        data.to_netcdf(folder / f"packed_{number}.nc", format="NETCDF3_64BIT", encoding=packed)
        first = {"encoding": {"t": {"chunks": (32, LAT, LON)}}, "zarr_format": 2}
        data.to_zarr(folder / "source.zarr", **({"append_dim": "time"} if number else first))
    os.sync()  # or the disk would still be writing the sources while the first rounds are timed
    names = {"zarr": "source.zarr", "netCDF-4": "plain_*.nc", "netCDF-3, packed": "packed_*.nc"}
    return {name: str(folder / pattern) for name, pattern in names.items()}


def ours(url: str, target: Path) -> str:
    return run(Fetch(url=url), cache=target).url


def peer(url: str, target: Path) -> str:
    data = xr.open_zarr(url) if url.endswith(".zarr") else xr.open_mfdataset(url, chunks={"time": 32})
    codecs = [BloscCodec(cname="lz4", clevel=LEVEL, shuffle="shuffle"), Crc32cCodec()]
    data.astype("float32").drop_encoding().to_zarr(target, encoding={"t": {"compressors": codecs}})
    return str(target)


def peak_megabytes(folder: Path, copies: int) -> float:
    """Of a process that fetches this many files, which are links to one file's samples."""
    (links := folder / f"links_{copies}").mkdir()
    for number in range(copies):
        (links / f"u_{number}.npy").symlink_to(folder / "u.npy")
    done = subprocess.run([sys.executable, "-c", PEAK, links, links / ".cache"], capture_output=True, check=True)
    shutil.rmtree(links)
    return int(done.stdout) / 1024


def race(source: str, url: str, target: Path) -> list[str]:
    seconds: dict[object, list[float]] = {ours: [], peer: []}
    for _ in range(ROUNDS):
        last_rows = []
        for write in (ours, peer):
            start = time.perf_counter()
            store = write(url, target)
            seconds[write].append(time.perf_counter() - start)
            last_rows.append(xr.open_zarr(store).t[-1].values)
            shutil.rmtree(target)
        np.testing.assert_allclose(*last_rows, rtol=1e-6)
    our_rate, their_rate = (MEGABYTES / statistics.median(own) for own in seconds.values())
    return [source, f"{our_rate:.0f}", f"{their_rate:.0f}", f"{our_rate / their_rate:.2f}x"]


def main() -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = (race(source, url, folder / "out") for source, url in make(folder).items())
        print_table(["Source", "`fetch` (MB/s)", "xarray (MB/s)", "Ratio"], rows)
        if sys.platform == "linux":
            np.save(folder / "u.npy", month(0).t.values)
            small, large = (peak_megabytes(folder, copies) for copies in (FILES // 4, 2 * FILES))
            print(f"Peak memory is {small:.0f} MB for a source of {MEGABYTES / 4:.0f} MB,")
            print(f"and {large:.0f} MB for one of {2 * MEGABYTES / 1000:.1f} GB.")


if __name__ == "__main__":
    main()
