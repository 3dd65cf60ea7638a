"""Inputs that could be read wrongly without a word. Each gives the right values, or says what is doubtful."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import weather, write

from pipeline import ConfigError, DataError, run
from stages import Concat, Derive, Fetch, Normalize, Select, Split


def fetched(cache, url, **fields):
    return run(Fetch(url=list(map(str, url)) if isinstance(url, list) else str(url), **fields), cache=cache).open()


def labelled(folder, cache, name, text, **fields):
    """The labels of the images 1, 2 and 10, which are a file each."""
    (folder / "image").mkdir(exist_ok=True)
    for number in (1, 2, 10):
        np.save(folder / "image" / f"{number}.npy", np.full((2, 2), number))
    return fetched(cache, [folder / "image", write(folder / name, text)], stack=True, **fields).label.values.tolist()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", "ImageId,label\n10,7\n1,5\n2,6"),
        ("labels.csv", "image_id,label\n10.0,7\n1.0,5\n2.0,6"),
        ("labels.csv", "label,Image Name\n7,10\n5,1\n6,2"),
        ("labels.csv", "scan,label\nimage/10.png,7\nimage/1.png,5\nimage/2.png,6"),
        ("labels.csv", ",label\n10.npy,7\n1.npy,5\n2.npy,6"),
        ("labels.csv", "id,filename,label\n10,10.npy,7\n1,1.npy,5\n2,2.npy,6"),
        ("labels.csv", "10.npy,c\n1.npy,a\n2.npy,b"),
        ("labels.json", json.dumps([{"image_id": n, "label": label} for n, label in ((10, 7), (1, 5), (2, 6))])),
        ("labels.json", json.dumps({"id": {"0": 10, "1": 1, "2": 2}, "label": {"0": 7, "1": 5, "2": 6}})),
    ],
)
def test_labels_follow_their_samples_whatever_names_them(tmp_path, cache, name, text):
    assert labelled(tmp_path, cache, name, text) == ([0, 1, 2] if text.endswith("b") else [5, 6, 7])


def test_columns_that_name_samples_differently_are_refused(tmp_path, cache):
    text = "id,filename,label\n1,10.npy,7\n2,1.npy,5\n10,2.npy,6"
    with pytest.raises(DataError, match=r"both 'id' and 'filename' may name the samples\n.*key: filename"):
        labelled(tmp_path, cache, "labels.csv", text)
    assert labelled(tmp_path, cache, "labels.csv", text, format={"use": "csv", "key": "filename"}) == [5, 6, 7]


def test_a_repeated_name_does_not_hide_the_key(tmp_path, cache):
    with pytest.raises(DataError, match="the sample '10' occurs twice"):
        labelled(tmp_path, cache, "labels.csv", "image_id,label\n10,7\n1,5\n10,6")


def test_shuffled_row_numbers_are_reported(tmp_path, cache):
    with pytest.warns(UserWarning, match="first column has no name, and numbers the rows out of order"):
        assert labelled(tmp_path, cache, "labels.csv", ",label\n2,7\n0,5\n1,6") == [7, 5, 6]


def test_spellings_of_no_label(tmp_path, cache):
    with pytest.warns(UserWarning, match="blank in 1 rows"):
        assert labelled(tmp_path, cache, "labels.json", '["cat", NaN, "dog"]') == [0, -1, 1]
    with pytest.warns(UserWarning, match=r"'NA' in the column 'label' is taken for a class.*blanks: \[NA\]"):
        assert labelled(tmp_path, cache, "labels.csv", "label\ncat\nNA\ndog") == [1, 0, 2]
    with pytest.warns(UserWarning, match="blank in 1 rows"):
        form = {"use": "csv", "blanks": ["NA"]}
        assert labelled(tmp_path, cache, "labels.csv", "label\ncat\nNA\ndog", format=form) == [0, -1, 1]


def test_ranges_of_named_samples_go_by_their_numbers(cache):
    data = xr.Dataset({"x": ("sample", np.arange(12.0))}, {"sample": [f"s{i}" for i in range(12)]})
    parts = run(Split(input=data, ranges={"train": {"end": "s8"}, "test": {"start": "s9"}}), cache=cache).open()
    assert parts.split.values.tolist() == ["train"] * 9 + ["test"] * 3


def test_dividing_one_split_does_not_feed_another(cache):
    parts = Split(input=xr.Dataset({"x": ("sample", np.arange(8.0))}), fractions={"train": 0.5, "test": 0.5})
    with pytest.raises(ConfigError, match="rows of 'train' would be added to the split 'test'"):
        run(Split(input=parts, within="train", fractions={"train": 0.5, "test": 0.5}), cache=cache)


def test_statistics_of_other_units_are_refused(cache):
    kelvin, celsius = (xr.Dataset({"t": ("sample", np.arange(4.0), {"units": unit})}) for unit in ("K", "degC"))
    with pytest.raises(DataError, match="'t' is in degC, but its statistics are in K"):
        run(Normalize(input=celsius, fit_on=kelvin), cache=cache)


def test_matlab_says_what_it_leaves_out(tmp_path, cache):
    io, sparse = pytest.importorskip("scipy.io"), pytest.importorskip("scipy.sparse")
    cells = np.array([np.ones(2), np.ones(3)], object)
    io.savemat(tmp_path / "a.mat", {"u": np.ones((3, 2)), "s": {"runs": cells}, "k": sparse.eye(3).tocsc(), "by": "me"})
    with pytest.warns(UserWarning, match="'s/runs', 'k' are left out"):
        assert list(fetched(cache, tmp_path / "a.mat", dims=["sample", "x"])) == ["u"]


def test_matlab_structures_keep_their_types_and_objects_are_no_data():
    from pipeline import Storage
    from stages.fetch.readers.matlab import Matlab

    folder, storage = Path(pytest.importorskip("scipy.io.matlab").__file__).parent / "tests/data", Storage()
    if not folder.is_dir():
        pytest.skip("scipy was installed without its files from MATLAB")

    def types(name):
        with Matlab().open(storage, storage.stat(str(folder / name))) as contents:
            return {key: info.dtype.name for key, info in contents.arrays.items()}

    assert set(types("teststructnest_7.4_GLNX86.mat").values()) == {"float64"}
    assert types("teststruct_7.4_GLNX86.mat")["teststruct/complexfield"] == "complex128"
    assert types("testobject_7.4_GLNX86.mat") == {}


def test_grib_keeps_lone_levels_and_reports_uneven_accumulations(tmp_path, cache):
    eccodes = pytest.importorskip("eccodes")

    def message(**keys):
        handle = eccodes.codes_grib_new_from_samples("regular_ll_pl_grib2")
        for key, value in keys.items():
            eccodes.codes_set(handle, key, value)
        found = eccodes.codes_get_message(handle)
        eccodes.codes_release(handle)
        return found

    (tmp_path / "a.grib").write_bytes(message(shortName="t", level=850) + message(shortName="z", level=500))
    found = fetched(cache, tmp_path / "a.grib")
    assert (found.t.attrs["GRIB_level"], found.z.attrs["GRIB_level"]) == (850, 500)
    sums = (message(stepType="accum", shortName="tp", stepRange=steps) for steps in ("0-3", "0-6", "6-9"))
    (tmp_path / "b.grib").write_bytes(b"".join(sums))
    with pytest.warns(UserWarning, match="'tp' is accumulated over 3 to 6 hours"):
        assert fetched(cache, tmp_path / "b.grib").sizes["time"] == 3


def test_attrs_reach_an_array_by_either_of_its_names_and_a_slip_is_refused(tmp_path, cache):
    data = xr.Dataset({"v": ("t", [1.0, 2.0])}, {"t": ("t", [58, 59], {"units": "days since 2000-01-01"})})
    data.to_netcdf(tmp_path / "a.nc")
    for name in ("t", "time"):
        found = fetched(cache, tmp_path / "a.nc", attrs={name: {"calendar": "noleap"}})
        assert found.time.dt.day.values.tolist() == [28, 1]  # there is no 29 February
    with pytest.raises(ConfigError, match=r"no data variable 'tiem'(.|\n)*'time'"):
        fetched(cache, tmp_path / "a.nc", attrs={"tiem": {"calendar": "noleap"}})


def test_paths_in_a_file_name_its_arrays_in_attrs_and_units(tmp_path, cache):
    import h5py

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["air/mean"], file["grid/t"] = [[0.0, 10.0], [20.0, 30.0]], [0, 1]
    attrs = {"air/mean": {"units": "degC"}, "grid/t": {"units": "days since 2000-01-05"}}
    fields = {"dims": ["time", "x"], "coords": {"time": "grid/t"}, "attrs": attrs, "units": {"air/mean": "K"}}
    found = fetched(cache, tmp_path / "a.h5", **fields)
    np.testing.assert_allclose(found.air_mean, [[273.15, 283.15], [293.15, 303.15]])
    assert found.time.dt.day.values.tolist() == [5, 6]


def test_rows_are_not_picked_by_a_label_that_has_since_been_replaced(tmp_path, cache):
    np.savez(tmp_path / "a.npz", x=np.arange(8.0).reshape(4, 2), label=[0, 1, 2, 3])
    raw = Fetch(url=str(tmp_path / "a.npz"))
    kept = Select(input=Derive(input=raw, variables={"y": "2 * x"}), where={"label": [1, 3]})
    assert run(kept, cache=cache).open().y.values.tolist() == [[4, 6], [12, 14]]
    with pytest.raises(DataError, match="the source's 'label', which a stage before this one has changed"):
        run(Select(input=Derive(input=raw, variables={"label": "label >= 2"}), where={"label": 1}), cache=cache)


def test_data_of_two_scales_is_not_concatenated(cache):
    parts = [Normalize(input=weather(4, start), method="minmax") for start in (0, 4)]
    with pytest.raises(DataError, match="disagree on the scaling of 'air'"):
        run(Concat(of=parts), cache=cache)
