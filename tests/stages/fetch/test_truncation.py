"""A file that is cut short, or whose structure is damaged, gives an error that names it, and never a bare exception."""

import gzip
import io
import struct

import h5py
import numpy as np
import pytest
import scipy.io
from helpers import weather

from pipeline import DataError, Storage, run
from stages import Fetch

X = np.arange(30, dtype="f4").reshape(6, 5)
AXES = {"dims": ["sample", "a"]}


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def hdf5(file, **options):
    with h5py.File(file, "w", **options) as root:
        root.create_dataset("x", data=X, compression="gzip").attrs["MATLAB_class"] = b"single"


FILES = {
    "a.npy": lambda: saved(lambda file: np.save(file, X)),
    "a.npy.gz": lambda: gzip.compress(FILES["a.npy"]()),
    "a.npz": lambda: saved(lambda file: np.savez(file, x=X, y=X)),
    "deflated.npz": lambda: saved(lambda file: np.savez_compressed(file, x=X, y=X)),
    "a.mat": lambda: saved(lambda file: scipy.io.savemat(file, {"s": {"x": X, "y": X}})),
    "deflated.mat": lambda: saved(lambda file: scipy.io.savemat(file, {"x": X}, do_compression=True)),
    "new.mat": lambda: b"MATLAB 7.3" + saved(lambda file: hdf5(file, userblock_size=512))[10:],
    "a.h5": lambda: saved(hdf5),
    "a.idx": lambda: struct.pack(">4B2I", 0, 0, 8, 2, 6, 5) + bytes(range(30)),
    "classic.nc": lambda: bytes(weather(2).to_netcdf(engine="scipy")),
    "a.csv.gz": lambda: gzip.compress(b"a,b\n1,2\n3,4\n"),
}


def problems(path, data):
    """What `inspect` finds; None if it can read the file. It lets any exception through but a `DataError`."""
    path.write_bytes(data)
    report = Fetch.inspect({"url": str(path), **(AXES if path.suffix in (".mat", ".h5") else {})}, Storage())
    return None if report["readable"] else report["problems"][0]["message"]


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_anywhere_is_refused_by_name(tmp_path, name):
    data = FILES[name]()
    assert problems(tmp_path / name, data) is None
    for length in {*range(0, min(len(data), 140), 3), *range(0, len(data), len(data) // 30), len(data) - 1}:
        assert f"{length}{name}" in (problems(tmp_path / f"{length}{name}", data[:length]) or ""), length


@pytest.mark.parametrize(
    ("name", "landmark", "offset"),
    [
        ("a.npz", b"PK\x01\x02", 6),  # the version of zip that it needs
        ("a.npz", b"PK\x01\x02", 10),  # the compression
        ("a.npz", b"PK\x01\x02", 44),  # where the member lies
        ("a.h5", b"SNOD", 0),
        ("new.mat", b"SNOD", 0),
    ],
)
def test_a_damaged_directory_is_refused_by_name(tmp_path, name, landmark, offset):
    data = bytearray(FILES[name]())
    data[data.index(landmark) + offset] ^= 0xF0
    assert f"{name}: it is" in problems(tmp_path / name, data)


@pytest.mark.parametrize("rows", [6, 100_000])
@pytest.mark.parametrize("name", ["a.npz", "a.pt"])
def test_a_flipped_bit_in_an_uncompressed_array_is_refused_by_name(tmp_path, cache, name, rows):
    import torch

    x = np.arange(rows * 5, dtype="f4").reshape(rows, 5)
    save = (lambda f: np.savez(f, x=x)) if name == "a.npz" else (lambda f: torch.save({"x": torch.tensor(x)}, f))
    data = bytearray(saved(save))
    (tmp_path / name).write_bytes(data)
    stage = Fetch(url=tmp_path / name, partition_rows=rows // 2 + 1)
    np.testing.assert_array_equal(run(stage, cache=cache).open().to_dataarray()[0], x)
    data[data.index(x[1].tobytes())] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DataError, match=f"{name}.*does not match its checksum"):
        run(stage, cache=cache)
