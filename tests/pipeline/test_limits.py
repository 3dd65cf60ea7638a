"""Input beyond the limits is refused with its cause. `make stress` measures the time and memory that this takes."""

import gzip
import struct

import h5py
import numpy as np
import pytest
import scipy.io
import xarray as xr
from helpers import cli, weather
from sources import opened

from pipeline import ConfigError, DataError, ShardedDataset, files, limits, run
from pipeline.storage.access import Storage
from stages import Fetch, Rename
from stress.hostile import CASES


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_hostile_input_is_refused_with_its_cause(tmp_path, name):
    reply = cli("run", CASES[name].write(tmp_path))
    assert reply.status == CASES[name].status
    assert CASES[name].is_named_in(reply.err), reply.err
    assert "--debug" not in reply.err


@pytest.mark.parametrize("argument", ["batch_size", "window"])
def test_the_loader_has_the_same_limits(cache, argument):
    url = run(Rename(input=weather(4), names={"air": "t"}), cache=cache).url
    with pytest.raises(ConfigError, match=f"{argument} is 1,000,000,000, and the limit is"):
        ShardedDataset(url, **{"batch_size": 2, argument: 10**9})


def test_an_array_beyond_the_limits_does_not_bar_the_others_in_its_file(tmp_path, cache):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["small"] = [1.0, 2.0]
        file.create_dataset("huge", (10**12,), "f4", chunks=(1000,))
    raw = Fetch(url=str(tmp_path / "a.h5"), dims=["sample"], variables=["small"])
    assert opened(raw, cache).small.values.tolist() == [1, 2]


def test_only_text_is_limited_in_how_far_it_unpacks(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(limits, "TEXT_BYTES", 0)
    np.savez_compressed(tmp_path / "mask.npz", mask=np.zeros((4, 10**5), "u1"))
    assert opened(Fetch(url=str(tmp_path / "mask.npz")), cache).mask.shape == (4, 10**5)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"n\n" + b"".join(b"%d\n" % n for n in range(10**4))))
    assert opened(Fetch(url=str(tmp_path / "a.csv.gz")), cache).n.values.tolist() == list(range(10**4))


def test_a_files_variables_may_have_the_names_of_paths(tmp_path, cache):
    names = ["..", ".", "zarr.json", "../../up", ".zattrs", "a?b#c%2F*"]
    np.savez(tmp_path / "a.npz", **{name: np.full((3, 2), float(i)) for i, name in enumerate(names)})
    result = run(Fetch(url=str(tmp_path / "a.npz")), cache=cache)
    found = {name: float(array.mean()) for name, array in xr.open_zarr(result.url).items()}
    assert found == {"_..": 0, "_.": 1, "_zarr.json": 2, ".._.._up": 3, ".zattrs": 4, "a?b#c%2F*": 5}


@pytest.mark.parametrize("name", ["..", ".", "zarr.json", "../../up", "..\\up", "a\0", "a" * 300])
@pytest.mark.parametrize("old", ["air", "lat"])
def test_a_stage_cannot_store_a_variable_outside_its_folder(tmp_path, cache, old, name):
    with pytest.raises(DataError, match="cannot be stored"):
        run(Rename(input=weather(4), names={old: name}), cache=cache)
    with pytest.raises(DataError, match="cannot be stored"):
        files.write_dataset(weather(4).rename({old: name}), str(tmp_path / "out.zarr"), Storage())
    assert not list(tmp_path.rglob("zarr.json")) and not list(tmp_path.rglob("c"))


def test_a_matlab_file_whose_sizes_scipy_cannot_list_is_still_read(tmp_path, cache):
    """MATLAB writes a `string` as a matrix of class 17, with three names and no shape."""

    def element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    def matrix(kind, *parts):
        return element(14, element(6, struct.pack("<II", kind, 0)) + b"".join(parts))

    handle = matrix(13, element(5, struct.pack("<ii", 1, 1)), element(1, b""), element(6, bytes(4)))
    string = matrix(17, element(1, b"title"), element(1, b"MCOS"), element(1, b"string"), handle)
    scipy.io.savemat(path := tmp_path / "a.mat", {"u": np.ones((3, 2))})
    path.write_bytes(path.read_bytes() + string)
    with pytest.warns(UserWarning, match="is left out"):
        assert opened(Fetch(url=str(path), dims=["sample", "x"]), cache).u.shape == (3, 2)
