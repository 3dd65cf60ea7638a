"""HDF5 files that point at others, and values that each file has once. HDF5's own reading is the reference."""

import shutil

import h5py
import numpy as np
import pytest
from helpers import command, write
from sources import opened

from pipeline import DataError, plan
from stages import Fetch


def source(path, values):
    with h5py.File(path, "w") as file:
        file["u"] = np.float32(values)


def woven(folder):
    """Rows from two files in turn, and a last row that is a flat file's values in another shape."""
    (folder / "parts").mkdir(parents=True)
    layout = h5py.VirtualLayout((5, 2, 3), "f4")
    for part in range(2):
        source(folder / f"parts/{part}.h5", 100 * part + np.arange(18).reshape(3, 2, 3))
        layout[part:4:2] = h5py.VirtualSource(f"parts/{part}.h5", "u", (3, 2, 3))[1:]
    source(folder / "flat.h5", np.arange(6))
    layout[4] = h5py.VirtualSource("flat.h5", "u", (6,))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("u", layout)
        file["linked"] = h5py.ExternalLink("flat.h5", "u")
    with h5py.File(folder / "all.h5") as file:
        return file["u"][:]


def test_a_virtual_dataset_and_a_link_read_from_an_archive(tmp_path, cache):
    expected = woven(tmp_path / "data")
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")
    dims = {"u": ["sample", "y", "x"], "linked": ["point"]}
    data = opened(Fetch(url=f"zip://all.h5::{archive}", dims=dims, select={"x": [1, 2]}, partition_rows=2), cache)
    np.testing.assert_array_equal(data.u, expected[..., 1:])
    assert data.linked.values.tolist() == list(range(6))


def test_the_sources_are_in_the_key_and_a_missing_one_is_an_error(tmp_path, cache):
    woven(tmp_path)
    raw = Fetch(url=str(tmp_path / "all.h5"), dims=["sample", "y", "x"], variables=["u"])
    assert opened(raw, cache).u[1].max() == 111
    source(tmp_path / "parts/1.h5", np.full((3, 2, 3), 7))
    assert opened(raw, cache).u[1].max() == 7
    source(tmp_path / "parts/1.h5", np.zeros((2, 2, 3)))
    with pytest.raises(DataError, match=r"does not fit 'u' \(2, 2, 3\) in parts/1.h5"):
        plan(raw, cache=cache)
    (tmp_path / "parts/1.h5").unlink()
    with pytest.raises(DataError, match=r"all.h5: .* has values in parts/1.h5, which is not there"):
        plan(raw, cache=cache)


def test_the_command_ends_in_good_order_after_a_missing_source(tmp_path):
    woven(tmp_path)
    (tmp_path / "parts/1.h5").unlink()
    catalog = write(tmp_path / "c.yaml", "stages: {raw: {use: fetch, url: all.h5, dims: [sample, y, x]}}")
    reply = command("run", catalog, "--json")
    assert reply.status == 1 and "parts/1.h5, which is not there" in reply.err


def test_a_virtual_dataset_that_grows_with_its_source(tmp_path, cache):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file.create_dataset("u", data=np.float32([[1, 2], [3, 4], [5, 6]]), maxshape=(None, 2))
    layout = h5py.VirtualLayout((1, 2), "f4", maxshape=(None, 2))
    everything = slice(0, h5py.h5s.UNLIMITED)
    layout[everything] = h5py.VirtualSource("part.h5", "u", (1, 2), maxshape=(None, 2))[everything]
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("u", layout)
    assert opened(Fetch(url=str(tmp_path / "all.h5"), dims=["sample", "x"]), cache).u[:, 0].values.tolist() == [1, 3, 5]


def test_values_in_raw_files_are_checked_and_in_the_key(tmp_path, cache):
    values = np.arange(12, dtype=">f4").reshape(4, 3)
    (tmp_path / "a.bin").write_bytes(b"head" + values.tobytes()[:20])
    (tmp_path / "b.bin").write_bytes(values.tobytes()[20:])
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_dataset("u", (4, 3), ">f4", external=[("a.bin", 4, 20), ("b.bin", 0, h5py.h5f.UNLIMITED)])
    raw = Fetch(url=str(tmp_path / "all.h5"), dims=["sample", "x"], select={"x": [1, 2]}, partition_rows=3)
    np.testing.assert_array_equal(opened(raw, cache).u, values[:, 1:])
    (tmp_path / "b.bin").write_bytes(bytes(32))
    assert opened(raw, cache).u.values.tolist() == [[1, 2], [4, 0], [0, 0], [0, 0]]
    (tmp_path / "b.bin").write_bytes(bytes(8))
    with pytest.raises(DataError, match=r"all.h5: .* has values in b.bin, which is too short"):
        plan(raw, cache=cache)


def test_the_coordinate_of_a_named_axis_may_be_virtual(tmp_path, cache):
    (folder := tmp_path / "data").mkdir()
    source(folder / "steps.h5", [10, 20, 30])
    layout = h5py.VirtualLayout((3,), "f4")
    layout[:] = h5py.VirtualSource("steps.h5", "u", (3,))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("time", layout).make_scale("time")
        file.create_dataset("v", data=[1.0, 2.0, 3.0]).dims[0].attach_scale(file["time"])
    archive = shutil.make_archive(folder, "zip", folder)
    assert opened(Fetch(url=f"zip://all.h5::{archive}"), cache).time.values.tolist() == [10, 20, 30]


def test_a_value_that_each_file_has_once_becomes_a_value_a_sample(tmp_path, cache):
    for number, (nu, samples) in enumerate([(0.1, 2), (0.4, 3)]):
        with h5py.File(tmp_path / f"run{number}.h5", "w") as file:
            file["t0_fields/u"], file["scalars/nu"] = np.ones((samples, 3, 2), "f4"), nu
            file.attrs.update({"reynolds": 1 / nu, "solver": "spectral", "note": f"run {number}"})
    fields = {"url": str(tmp_path / "*.h5"), "dims": ["sample", "time", "x"]}
    data = opened(Fetch(**fields), cache)
    assert data.scalars_nu.values.tolist() == [0.1, 0.1, 0.4, 0.4, 0.4]
    assert data.reynolds.values.tolist() == [10, 10, 2.5, 2.5, 2.5]
    assert "solver" in data.attrs and not {"reynolds", "note"} & data.attrs.keys()
    listed = Fetch(**fields, variables=["t0_fields/u", "scalars/nu"], select={"sample": [1, 2]})
    assert opened(listed, cache).scalars_nu.values.tolist() == [0.1, 0.4]
