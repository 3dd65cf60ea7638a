"""Small files and catalogs that ask for far more than any machine has, each with the words that must refuse it."""

from __future__ import annotations

import gzip
import io
import json
import pickle
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import scipy.io
import xarray as xr
import zarr

TRILLION, BILLION = 10**12, 10**9


@dataclass(frozen=True)
class Hostile:
    file: str
    make: Callable[[Path], object]
    cause: str
    """Part of the error. Unless there are further `stages`, the error must also name the file."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Of `fetch`."""
    stages: dict[str, Any] = field(default_factory=dict)
    status: int = 1

    def write(self, folder: Path) -> Path:
        """Write the file, and return the catalog that reads it."""
        self.make(folder / self.file)
        stages = {"raw": {"use": "fetch", "url": self.file, **self.fields}, **self.stages}
        (folder / "catalog.yaml").write_text(json.dumps({"stages": stages}))
        return folder / "catalog.yaml"

    def is_named_in(self, error: str) -> bool:
        return self.cause in error and (bool(self.stages) or self.file in error)


def _bomb(head: bytes, filler: bytes) -> Callable[[Path], object]:
    """A gzip of about 10 MB that unpacks to 10 GB."""
    return lambda path: path.write_bytes(gzip.compress(head) + gzip.compress(filler * (10**7 // len(filler))) * 1000)


def _npy_header(*shape: int) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return header.getvalue()


def _bytes(data: bytes) -> Callable[[Path], object]:
    return lambda path: path.write_bytes(data)


def _zip(members: dict[str, bytes], repeats: int = 1) -> Callable[[Path], object]:
    def make(path: Path) -> None:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                with archive.open(name, "w") as member:
                    member.writelines([data] * repeats)

    return make


def _expanded_tensor() -> bytes:
    """The pickle of `torch.zeros(1).expand(TRILLION)`, whose stride is 0."""

    def value(item: object) -> bytes:
        return pickle.dumps(item, protocol=2)[2:-1]

    storage = b"(" + value("storage") + b"ctorch\nFloatStorage\n" + value("0") + b"tQ"
    layout = b"".join(map(value, (0, (TRILLION,), (0,), False)))
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"tR."


def _netcdf3(path: Path) -> None:
    """CDF-5, with one record variable of floats and a trillion records."""

    def numbers(*values: int) -> bytes:
        return struct.pack(f">{len(values)}q", *values)

    def tag(number: int) -> bytes:
        return struct.pack(">i", number)

    nothing = tag(0) + numbers(0)
    dims = tag(10) + numbers(1, 4) + b"time" + numbers(0)
    variables = tag(11) + numbers(1, 4) + b"rain" + numbers(1, 0) + nothing + tag(5) + numbers(4, 128)
    path.write_bytes((b"CDF\x05" + numbers(TRILLION) + dims + nothing + variables).ljust(256, b"\0"))


def _hdf5(*shape: int, matlab: bool = False) -> Callable[[Path], object]:
    def make(path: Path) -> None:
        with h5py.File(path, "w", userblock_size=512 * matlab) as file:
            array = file.create_dataset("x", shape, "f4", chunks=tuple(min(length, 1000) for length in shape))
            array.attrs["MATLAB_class"] = b"single"
        if matlab:
            path.write_bytes(b"MATLAB 7.3" + path.read_bytes()[10:])

    return make


def _netcdf4(path: Path) -> None:
    with h5netcdf.File(path, "w") as file:
        file.dimensions = {"time": TRILLION}
        for name in ("time", "rain"):
            file.create_variable(name, ("time",), "f8", chunks=(1000,))


def _zarr(shape: tuple[int, ...], chunks: tuple[int, ...]) -> Callable[[Path], object]:
    return lambda path: zarr.open_group(path, mode="w").create_array("x", shape=shape, chunks=chunks, dtype="f4")


def _anemoi(path: Path) -> None:
    group = zarr.open_group(path, mode="w", attributes={"frequency": "6h", "start_date": "2020", "variables": ["2t"]})
    shapes = {"data": (TRILLION, 1, 1, 2), "dates": (TRILLION,), "latitudes": (2,), "longitudes": (2,)}
    for name, shape in shapes.items():
        group.create_array(name, shape=shape, chunks=(1, *shape[1:]), dtype="i8")


def _old_matlab(path: Path) -> None:
    """A cell array of 2 x 3, whose header is changed to a million by a million."""
    scipy.io.savemat(path, {"x": np.ones((2, 3), object)})
    path.write_bytes(path.read_bytes().replace(struct.pack("<ii", 2, 3), struct.pack("<ii", 10**6, 10**6), 1))


def _weather(path: Path) -> None:
    coords = {"time": xr.date_range("2020", periods=8), "lat": np.arange(4) * 20.0, "lon": np.arange(4) * 90.0}
    xr.Dataset({"air": (tuple(coords), np.ones((8, 4, 4)))}, coords).to_netcdf(path)


def _after(cause: str, use: str, status: int = 2, **fields: Any) -> Hostile:
    return Hostile("air.nc", _weather, cause, {}, {"next": {"use": use, "input": "raw", **fields}}, status)


def _train(cause: str, **fields: Any) -> Hostile:
    return _after(cause, "train", **{"task": "forecast", "model": "unet", "epochs": 1, **fields})


_UNPACKS, _STEPS = "the limit is 100 times as many", "has an axis of 1,000,000,000,000 steps"
_PLAIN = {"dims": ["sample", "a"]}
_CRYSTAL = b'1\nLattice="3 0 0 0 3 0 0 0 3" Properties=species:S:1:pos:R:3:forces:R:3 energy=0\nH 0 0 0 0 0 0\n'
_REFERENCES = b'{"version": 1, "refs": {".zgroup": "{}"'
_GENERATED = {"version": 1, "gen": [{"key": "x/{{i}}", "url": "b.bin", "dimensions": {"i": {"stop": TRILLION}}}]}

CASES = {
    "csv bomb": Hostile("a.csv.gz", _bomb(b"a,b\n" + b"1,2\n" * 2000, b"1,2\n"), _UNPACKS),
    "json bomb": Hostile("a.json.gz", _bomb(b"[" + b"1," * 4000, b"1,"), _UNPACKS),
    "kerchunk bomb": Hostile("a.json.gz", _bomb(_REFERENCES, b" "), _UNPACKS),
    "extxyz bomb": Hostile("a.xyz.gz", _bomb(_CRYSTAL, b" "), _UNPACKS, {"format": "extxyz"}),
    "pickle bomb": Hostile("a.pt", _zip({"a/data.pkl": b"N" * 10**6}, repeats=100), _UNPACKS),
    "npy": Hostile("a.npy", _bytes(_npy_header(TRILLION)), "implies 4,000,000,000,128 bytes"),
    "npy of empty rows": Hostile("a.npy", _bytes(_npy_header(TRILLION, 0)), _STEPS),
    "gzipped npy": Hostile("a.npy.gz", _bomb(_npy_header(TRILLION), b"\0"), "implies 4,000,000,000,128 bytes"),
    "npz": Hostile("a.npz", _zip({"x.npy": _npy_header(TRILLION)}), "implies 4,000,000,000,128 bytes"),
    "idx": Hostile("a.idx", _bytes(struct.pack(">4B2I", 0, 0, 8, 2, 10**6, 10**6)), "implies 1,000,000,000,012 bytes"),
    "netcdf3": Hostile("a.nc", _netcdf3, "implies 4,000,000,000,128 bytes"),
    "netcdf4": Hostile("a.nc", _netcdf4, _STEPS),
    "hdf5": Hostile("a.h5", _hdf5(TRILLION, 2), _STEPS, _PLAIN),
    "hdf5 row": Hostile("a.h5", _hdf5(2, 10**6, 10**6), "takes 4 TB", {"dims": ["sample", "y", "x1"]}),
    "zarr": Hostile("a.zarr", _zarr((TRILLION,), (1000,)), _STEPS),
    "zarr chunks": Hostile("a.zarr", _zarr((10**6, 10**6), (1, 1)), "has 1,000,000,000,000 chunks"),
    "zarr chunk": Hostile("a.zarr", _zarr((4, 4), (10**6, 10**6)), "takes 4 TB"),
    "anemoi": Hostile("a.zarr", _anemoi, _STEPS),
    "kerchunk": Hostile("a.json", _bytes(json.dumps(_GENERATED).encode()), "makes 1,000,000,000,000 references"),
    "matlab": Hostile("a.mat", _old_matlab, "claims the shape (1000000, 1000000)", _PLAIN),
    "matlab 7.3": Hostile("a.mat", _hdf5(2, TRILLION, matlab=True), _STEPS, _PLAIN),
    "torch": Hostile("a.pt", _zip({"a/data.pkl": _expanded_tensor(), "a/data/0": bytes(4)}), _STEPS),
    "extxyz": Hostile("a.xyz", _bytes(b"1000000000000\n\n"), "claims 1,000,000,000,000 atoms", {"format": "extxyz"}),
    "batch_size": _train("'batch_size' cannot be", batch_size=BILLION),
    "rollout": _train("'task.rollout' cannot be", task={"use": "forecast", "rollout": BILLION}),
    "history": _train("'task.history' cannot be", task={"use": "forecast", "history": BILLION}),
    "crop": _train("does not fit the 4 points", task={"use": "forecast", "crop": {"lat": BILLION}}),
    "width": _train("'model.width' cannot be", model={"use": "unet", "width": BILLION}),
    "ranks": _train("'resources.ranks' cannot be", resources={"ranks": BILLION}),
    "regrid step": _after("makes 600,000,001 points of 'lat'", "regrid", to={"lat": {"step": 1e-7}}),
    "regrid grid": _after("takes 130 GB", "regrid", status=1, to={"lat": {"step": 1e-3}, "lon": {"step": 1e-3}}),
    "token": _after("'size.lat' cannot be", "tokenize", size={"lat": BILLION}, edge="pad"),
    "padded row": _after(
        "a partition takes 80 GB", "tokenize", status=1, size={"lat": 10**5, "lon": 10**5}, edge="pad"
    ),
    "period": _after("the limit is 1,000 years", "resample", every=f"{BILLION} days"),
    "folds": _after("'folds' cannot be", "split", folds=BILLION, fold=0),
    "rcut": Hostile(
        "a.xyz",
        _bytes(_CRYSTAL),
        "neighbours, and the limit is",
        {"format": "extxyz"},
        {"next": {"use": "neighbor_stats", "input": "raw", "rcut": BILLION}},
    ),
}
