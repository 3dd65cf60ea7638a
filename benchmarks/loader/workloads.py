"""The three workloads, and the stores that each contender reads them from."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

BUFFER = 256_000_000
DIMS = ("time", "level", "lat", "lon")


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, int, int, int]
    batch: int
    window: int | None = None
    crop: int | None = None
    labels: bool = False

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.window or 1, self.shape[1], *((self.crop, self.crop) if self.crop else self.shape[2:]))

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `ShardedDataset`."""
        crop = {"lat": self.crop, "lon": self.crop} if self.crop else None
        return {"window": self.window, "crop": crop, "batch_size": self.batch, "buffer": BUFFER}

    def draw(self, rng: np.random.Generator, count: int) -> list[tuple[slice, ...]]:
        """The boxes of some samples, from anywhere."""
        sizes = self.sample_shape
        starts = rng.integers(0, np.subtract(self.shape, sizes) + 1, (count, 4)).tolist()
        return [tuple(slice(at, at + size) for at, size in zip(start, sizes, strict=True)) for start in starts]


WORKLOADS = {
    "windows": Workload("windows", (4096, 8, 64, 128), batch=16, window=4),
    "small": Workload("small", (327_680, 1, 28, 28), batch=256, labels=True),
    "crops": Workload("crops", (240, 4, 360, 720), batch=16, window=6, crop=72),
}


def fields(workload: Workload) -> np.ndarray:
    """Smooth float32 fields: noise with a red spectrum."""
    rng, (rows, levels, height, width) = np.random.default_rng(0), workload.shape
    wave = np.hypot(np.fft.fftfreq(height)[:, None] * height, np.fft.rfftfreq(width) * width)
    amplitude = (1 + wave).astype(np.float32) ** -2
    out, step = np.empty(workload.shape, np.float32), max(4_000_000 // (levels * height * width), 1)
    for start in range(0, rows, step):
        noise = rng.standard_normal((len(out[start : start + step]), levels, *wave.shape, 2), np.float32)
        spectrum = noise.view(np.complex64)[..., 0] * amplitude
        out[start : start + step] = 15 + 10 * np.fft.irfft2(spectrum, (height, width), norm="forward")
    return out


class Stores:
    """Writes each store on first use. All hold the same values."""

    def __init__(self, folder: Path, workload: Workload) -> None:
        self._folder, self._workload = folder / workload.name, workload

    def ours(self, codec: str) -> Path:
        """What `fetch` writes by default, with this codec."""
        from pipeline import run
        from stages import Fetch

        return Path(run(Fetch(url=self._source(), codec=codec), cache=self._folder / "cache").url)

    def peer(self, codec: str, chunks: tuple[int, ...], shard_rows: int | None) -> Path:
        """A plain zarr 3 group in a peer's own chunking, with our codec and without checksums."""
        import tensorstore
        import xarray as xr

        path = self._folder / f"{codec}-{'x'.join(map(str, chunks))}-{shard_rows}.zarr"
        if (path / "zarr.json").exists():
            return path
        for name, array in xr.open_dataset(self._source()).data_vars.items():
            blosc = {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": array.dtype.itemsize}
            codecs = [{"name": "bytes", "configuration": {"endian": "little"}}]
            codecs += [{"name": "blosc", "configuration": blosc}] if codec != "none" else []
            grid = list(chunks) if name == "x" else [max(chunks[0], 32_768)]
            if shard_rows and name == "x":
                codecs = [{"name": "sharding_indexed", "configuration": {"chunk_shape": grid, "codecs": codecs}}]
                grid = [shard_rows, *array.shape[1:]]
            metadata = {
                "shape": array.shape,
                "data_type": array.dtype.name,
                "dimension_names": array.dims,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": grid}},
                "codecs": codecs,
            }
            spec = {"driver": "zarr3", "kvstore": f"file://{path}/{name}", "metadata": metadata}
            context = tensorstore.Context({"file_io_sync": False})
            tensorstore.open(spec, create=True, delete_existing=True, context=context).result().write(
                array.values
            ).result()
        (path / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
        return path

    def _source(self) -> Path:
        import xarray as xr

        path, workload = self._folder / "source.nc", self._workload
        if not path.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            dims = ("sample", *DIMS[1:]) if workload.labels else DIMS
            data = xr.Dataset(
                {"x": (dims, fields(workload))}, {"lon": np.arange(workload.shape[3]) * 360 / workload.shape[3]}
            )
            if workload.labels:
                data["label"] = ("sample", np.arange(workload.shape[0]) % 10)
            data.to_netcdf(path.with_suffix(".tmp"), engine="h5netcdf")
            path.with_suffix(".tmp").rename(path)
        return path
