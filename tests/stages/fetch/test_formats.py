"""Each reader against the library that wrote the file, and the parsers on random input."""

import contextlib
import csv
import gzip
import io
import json
import struct

import h5py
import numpy as np
import pytest
import scipy.io
import torch
import xarray as xr
from helpers import cli, shared, weather, write
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from pipeline import DataError, Storage, run
from stages import Fetch
from stages.fetch.readers import grib_messages, pytorch
from stages.fetch.readers.idx import Idx
from stages.fetch.readers.netcdf3 import NetCDF3
from stages.fetch.readers.npy import Npy
from stages.fetch.readers.tables import Csv, Json
from stages.sources.ranges import Strided

quick = settings(max_examples=60, deadline=None, derandomize=True)
CUBE = np.arange(6 * 4 * 5, dtype="float32").reshape(6, 4, 5)


def fetched(cache, url, **fields):
    return run(Fetch(url=url, **fields), cache=cache).open().load()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@quick
@given(data=st.data(), array=hnp.arrays(">i2", hnp.array_shapes(min_dims=0, max_dims=4)), fortran=st.booleans())
def test_any_box_of_any_layout(data, array, fortran):
    edges = [sorted(data.draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in array.shape]
    box, raw = tuple(slice(*edge) for edge in edges), b"pad" + array.tobytes("F" if fortran else "C")
    found = Strided.packed(3, array.dtype, array.shape, fortran).read(lambda a, b: raw[a:b], box)
    np.testing.assert_array_equal(found, array[box])


@pytest.mark.parametrize("reader", [NetCDF3(), Npy(), Idx()], ids=repr)
def test_a_damaged_header_is_an_error_and_never_a_crash(tmp_path, reader):
    path, storage = tmp_path / "file", Storage()
    np.save(buffer := io.BytesIO(), CUBE)
    classic = bytes(weather(2, lat=2, lon=2).to_netcdf(engine="scipy"))
    whole = {NetCDF3: classic, Npy: buffer.getvalue(), Idx: idx(CUBE.astype("u1"))}[type(reader)]

    @quick
    @given(place=st.integers(0, min(len(whole), 300) - 1), byte=st.integers(0, 255), cut=st.integers(5, len(whole)))
    def check(place, byte, cut):
        path.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        with contextlib.suppress(DataError), reader.open(storage, storage.stat(str(path))):
            pass
        path.write_bytes(whole[:-cut])
        with pytest.raises(DataError), reader.open(storage, storage.stat(str(path))):
            pass

    check()


def test_npy_folder_is_joined_by_name_split_and_number(tmp_path, cache):
    (folder := tmp_path / "my données").mkdir()
    for name, rows in (("train_10", slice(3, 4)), ("train_2", slice(0, 3)), ("test", slice(4, 6))):
        np.save(folder / f"x_{name}.npy", np.asfortranarray(CUBE[rows]))
        np.save(folder / f"y_{name}.npy", np.arange(6)[rows])
    write(folder / "README.md", "Notes\non the data")
    found = fetched(cache, folder, dims=["sample", "row", "col"], partition_rows=4)
    np.testing.assert_array_equal(found.x, CUBE)
    assert found.y.values.tolist() == list(range(6)) and found.x.dims == ("sample", "row", "col")
    assert found.split.values.tolist() == ["train"] * 4 + ["test"] * 2
    np.save(folder / "y_test.npy", np.arange(3))
    with pytest.raises(DataError, match=r"'x' has 2 rows up to .*x_test.npy, but 'y' has 3"):
        fetched(cache, folder)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_with_splits_in_its_names(tmp_path, cache, save):
    save(tmp_path / "a.npz", x_test=CUBE[4:], y_test=["b", "a"], x_train=CUBE[:4], y_train=["a", "c", "c", "b"])
    found = fetched(cache, tmp_path / "a.npz", partition_rows=3)
    np.testing.assert_array_equal(found.x, CUBE)
    assert [found.y.classes[number] for number in found.y.values] == list("accbba")
    assert found.split.values.tolist() == ["train"] * 4 + ["test"] * 2


@pytest.mark.parametrize("table", ["labels.json", "labels.csv"])
def test_a_file_a_sample_with_labels_by_name(tmp_path, cache, table):
    for kind, factor in (("near", 1), ("far", -1)):
        (tmp_path / "data" / kind).mkdir(parents=True)
        for row, name in enumerate(["s1", "s2", "s10"]):
            np.save(tmp_path / "data" / kind / f"{name}.npy", factor * CUBE[row])
    text = json.dumps({"s10": 7, "s1": 5, "s2": 6}) if "json" in table else "file,label\ns10.npy,7\ns1.npy,5\ns2.npy,6"
    write(tmp_path / "data" / table, text)
    found = fetched(cache, tmp_path / "data", stack=True, dims=["y", "x"])
    np.testing.assert_array_equal(found.near, CUBE[:3])
    np.testing.assert_array_equal(found.far, -CUBE[:3])
    assert found.label.values.tolist() == [5, 6, 7] and found["sample"].values.tolist() == ["s1", "s2", "s10"]
    write(tmp_path / "data" / table, text.replace("s2", "s3"))
    with pytest.raises(DataError, match=r"lacks the sample 's2'"):
        fetched(cache, tmp_path / "data", stack=True, dims=["y", "x"])


class Trap:
    def __reduce__(self):
        return exec, ("raise SystemExit('it was unpickled')",)  # `sys.exit` cannot be pickled once wandb wraps it


def test_nothing_is_unpickled(tmp_path, cache):
    np.save(tmp_path / "a.npy", np.array([Trap()]))
    torch.save({"x": torch.ones(2), "trap": Trap()}, tmp_path / "b.pt")
    torch.save(torch.ones(2), tmp_path / "c.pt", _use_new_zipfile_serialization=False)
    for name in ("a.npy", "b.pt", "c.pt"):
        with pytest.raises(DataError, match=rf"{name}.*(pickle|run any code)"):
            fetched(cache, tmp_path / name)


@pytest.mark.parametrize("protocol", [2, 4])
def test_torch_views_types_and_nesting(tmp_path, cache, protocol):
    cube = torch.tensor(CUBE)
    tensors = {"view": cube.permute(0, 2, 1)[:, 1::2], "flag": cube > 9, "brain": cube.bfloat16(), "half": cube.half()}
    saved = {**tensors, "more": {"wide": torch.nn.Parameter(cube[:, :1].expand(6, 3, 5))}, "note": "text", "nu": 0.1}
    torch.save(saved, tmp_path / "a.pt", pickle_protocol=protocol)
    found = fetched(cache, tmp_path / "a.pt", partition_rows=4)
    for name, tensor in {**tensors, "more_wide": saved["more"]["wide"]}.items():
        np.testing.assert_array_equal(found[name], tensor.detach().double())
    assert found.attrs["nu"] == 0.1


@quick
@given(st.binary(max_size=60))
def test_random_bytes_are_neither_a_pickle_nor_grib(junk):
    with contextlib.suppress(DataError):
        pytorch.parse(b"\x80\x02" + junk)
    message = b"GRIB\0\0\0\x02" + junk
    with pytest.raises(DataError):
        list(grib_messages.fields(lambda a, b: message[a:b], len(message)))


def test_idx_folder(tmp_path, cache):
    images, folder = CUBE.astype("u1"), tmp_path / "mnist"
    folder.mkdir()
    for split, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images[rows])))
        (folder / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(images[rows, 0, 0])))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx(images[rows, 0, 0]))  # unpacked beside it
    found = fetched(cache, folder, partition_rows=3)
    np.testing.assert_array_equal(found.image, images)
    np.testing.assert_array_equal(found.label, images[:, 0, 0])
    assert found.split.values.tolist() == ["train"] * 4 + ["test"] * 2


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_matlab(tmp_path, cache, version):
    arrays = {"u": CUBE[0].astype("f8"), "x": np.arange(4.0)[:, None], "t": np.arange(5.0)[None] / 4}
    if version == "5":
        scipy.io.savemat(tmp_path / "a.mat", arrays, do_compression=True)
    else:
        with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
            for name, array in arrays.items():
                file.create_dataset(name, data=array.T).attrs["MATLAB_class"] = np.bytes_("double")
        with open(tmp_path / "a.mat", "r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file")
    with pytest.raises(DataError, match="no names for its axes"):
        fetched(cache, tmp_path / "a.mat")
    found = fetched(cache, tmp_path / "a.mat", dims=["x", "time"], coords={"x": "x", "time": "t"})
    np.testing.assert_array_equal(found.u, CUBE[0].T)
    assert found.time.values.tolist() == [0, 0.25, 0.5, 0.75, 1]


def test_pdebench_with_a_group_a_sample(tmp_path, cache):
    values = np.random.default_rng(0).random((3, 5, 4, 4, 2), "float32")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, sample in enumerate(values):
            file.create_dataset(f"{number:04}/data", data=sample, compression="lzf")
            for name, length in (("t", 5), ("x", 4), ("y", 4)):
                file[f"{number:04}/grid/{name}"] = np.arange(length, dtype="f4") / 4
    report = json.loads(cli("inspect", tmp_path / "a.h5", "--json").out)
    assert report["fields"]["dims"] == ["sample", "time", "x", "y", "channel"]
    found = fetched(cache, **report["fields"], partition_rows=2)
    np.testing.assert_array_equal(found["data"], values)
    assert list(found.data_vars) == ["data"] and found.group.values.tolist() == ["0000", "0001", "0002"]
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["0002/grid/t"][0] = 9
    with pytest.raises(DataError, match="'grid/t' is not one axis"):
        fetched(cache, **report["fields"])


def test_a_dataset_beside_numbered_groups_is_not_hidden_by_theirs(tmp_path, cache):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"0/u": [1.0, 2.0], "1/u": [3.0, 4.0], "u": [[5.0, 6.0], [7.0, 8.0]]})
    found = fetched(cache, url=tmp_path / "a.h5", dims=["sample", "x"])
    assert sorted(array.values.tolist() for array in found.data_vars.values()) == [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]


def test_pdebench_with_an_array_a_variable(tmp_path, cache):
    with h5py.File(tmp_path / "a_Train.hdf5", "w") as file:
        file.update({"nu": CUBE, "tensor": -CUBE[:, None], "x-coordinate": np.arange(4), "y-coordinate": np.arange(5)})
    coords = {"x": "x-coordinate", "y": "y-coordinate"}
    found = fetched(cache, tmp_path / "a_Train.hdf5", dims=["sample", "x", "y"], coords=coords)
    np.testing.assert_array_equal(found.tensor, -found.nu)
    np.testing.assert_array_equal(found.nu, CUBE)
    assert "split" not in found.coords


def grib(name, hour, level, base, kind="isobaricInhPa"):
    import eccodes

    handle = eccodes.codes_grib_new_from_samples("regular_ll_pl_grib2")
    for key, value in {"typeOfLevel": kind, "level": level, "shortName": name, "dataTime": 100 * hour}.items():
        eccodes.codes_set(handle, key, value)
    eccodes.codes_set_values(handle, base + np.arange(31 * 16.0))
    message = eccodes.codes_get_message(handle)
    eccodes.codes_release(handle)
    return message


def test_grib_drops_no_message(tmp_path, cache):
    messages = [grib("t", hour, level, level + hour) for hour in (6, 0) for level in (500, 850)]
    messages += [grib("t", hour, 3, hour, "hybrid") for hour in (0, 6)]
    first, second = grib("q", 0, 500, 9900), grib("q", 6, 500, 1)
    packed = first[16:-4] + second[16:-4]  # two fields in one message, of which ecCodes by default shows one
    messages.append(first[:8] + (len(packed) + 20).to_bytes(8, "big") + packed + b"7777")
    (path := tmp_path / "a.grib").write_bytes(b"".join(messages))
    found = fetched(cache, path)
    assert found.t_isobaricInhPa[:, :, 0, 0].values.tolist() == [[850, 500], [856, 506]]
    assert found.t_hybrid[:, 0, 1].values.tolist() == [1, 7]
    assert found.q[:, 0, 0].values.tolist() == [9900, 1] and found.q.notnull().all()
    for content, message in (
        (messages[1:], r"no message holds 't_isobaricInhPa' at time .*T06:00:00, isobaricInhPa 500"),
        ([*messages, grib("t", 0, 500, 0)], "2 messages differ"),
        ([*messages, first[:-9]], "truncated"),
        ([first[4:], *messages], "belong to no GRIB message|format is not known"),
    ):
        path.write_bytes(b"".join(content))
        with pytest.raises(DataError, match=message):
            fetched(cache, path)
    path.write_bytes(b"".join(messages[1:]))
    assert fetched(cache, path, format={"use": "grib", "holes": "missing"}).t_isobaricInhPa[1, 1].isnull().all()


def test_real_grib_equals_cfgrib(cache):
    path = shared("data/weather/era5-levels-members.grib")
    found, expected = fetched(cache, path), xr.open_dataset(path, engine="cfgrib", indexpath="")
    xr.testing.assert_equal(found, expected.transpose("time", ...).reset_coords(drop=True))


def test_real_pde_files_and_images(cache):
    data = shared("data")
    darcy = fetched(cache, data / "pde/darcy")
    for split in ("train", "test"):
        for name, tensor in torch.load(data / f"pde/darcy/darcy_{split}_16.pt").items():
            np.testing.assert_array_equal(darcy[name][darcy.split == split], tensor)
    burgers = fetched(
        cache, data / "pde/burgers_lowres.pt", dims={"input": ["sample", "x"], "output": ["sample", "time", "x"]}
    )
    np.testing.assert_array_equal(burgers.output, torch.load(data / "pde/burgers_lowres.pt")["output"])
    mnist = fetched(cache, data / "images/mnist")
    assert mnist.image[:60000].values.mean() / 255 == pytest.approx(0.13066, abs=1e-5)  # as published
    assert mnist.label[60000:60005].values.tolist() == [7, 2, 1, 0, 4]


words = st.text(st.sampled_from('xyzé ,;"\n'), min_size=1).map(lambda text: f"w{text}w")


@quick
@given(
    rows=st.lists(st.tuples(words, st.integers(-(10**9), 10**9), st.floats(allow_nan=False)), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
    end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_tables_read_back_what_the_standard_library_writes(rows, delimiter, end, quoting):
    names, text = ["kind", "count", "size"], io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows([names, *rows])
    records = json.dumps([dict(zip(names, row, strict=True)) for row in rows])
    for found in (Csv().parse(text.getvalue()), Json().parse(records)):
        assert list(zip(*(found[name].tolist() for name in names), strict=True)) == rows


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfid,label\r\na,1\r\nb,0\r\n\r\n",
        "id\tlabel\na\t1\nb\t0".encode("utf-16"),
        b'Survey of 2020;;\n\nid;label;\n"a";"1";\n;;\nb; 0;\n',
        b"sep=;\nid;label\na;1\nb;0",
        b",id,label\n0,a,1\n1,b,0",
        b"a,1\nb,0",
        b'{"labels": {"a": "1", "b": 0}}',
        b'{"id": "a", "label": 1}\n{"id": "b", "label": 0}\n',
        b'{"id": ["a", "b"], "label": [1, 0]}',
    ],
)
def test_labels_as_people_save_them(tmp_path, cache, content):
    (path := tmp_path / ("labels.json" if content.startswith(b"{") else "labels.csv")).write_bytes(content)
    xr.testing.assert_equal(fetched(cache, path), xr.Dataset({"label": ("sample", [1, 0])}, {"sample": ["a", "b"]}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id;y\na;1,5\nb;2,5", r"line 2: '1,5'(.|\n)*decimal"),
        ("id,y\na,1\nb,high", "line 3: 'high' in the column 'y' is not a number"),
        ("id,y\na,1\nb,2,3\nc,4", "line 3 has 3 cells"),
        ("id,y\na,1\nTotal,1", "line 3 is a total"),
        ("cat\ndog\ncat", "may be a header or a row"),
        ("1,2,3\n4,5,6", "no header"),
        ("<html>\n<body>Sign in", "web page"),
    ],
)
def test_ambiguous_tables_are_refused(tmp_path, cache, text, message):
    with pytest.raises(DataError, match=message):
        fetched(cache, write(tmp_path / "labels.csv", text))


def test_table_options(tmp_path, cache):
    form = {"use": "csv", "decimal": ",", "columns": {"image": [0, 3], "label": 4}, "shapes": {"image": [2, 2]}}
    found = fetched(cache, write(tmp_path / "a.csv", "1;2;3;4,5;0\n5;6;7;8;1"), format={**form, "header": False})
    assert found.image.values.tolist() == [[[1, 2], [3, 4.5]], [[5, 6], [7, 8]]]


def test_a_users_reader(tmp_path):
    source = """
        import contextlib
        import numpy as np
        from stages import Contents, Reader

        class Bytes(Reader):
            width: int

            @contextlib.contextmanager
            def open(self, storage, entry):
                values = np.frombuffer(storage.read(entry.url), "u1").reshape(-1, self.width)
                yield Contents.of({"v": values}, {"v": ["sample", "x"]})
    """
    write(tmp_path / "mine.py", source)
    (tmp_path / "a.bin").write_bytes(bytes(range(6)))
    entry = 'stages: {raw: {use: fetch, url: a.bin, format: {use: "mine.py:Bytes", width: 3}}}'
    url = cli("run", write(tmp_path / "catalog.yaml", entry), "--json").stages["raw"]["url"]
    assert xr.open_zarr(url).v.values.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_real_deepmd_systems(cache):
    folder = shared("data/deepmd")
    names = ["water/data_1", "raw_B1C9", "nopbc_C1H4O2", "single_system.hdf5", "mixed_type_water"]
    found = fetched(cache, [folder / name for name in names], format="deepmd")
    water = found.isel(frame=slice(80, 160))
    np.testing.assert_array_equal(water.force.values.reshape(80, -1), np.load(folder / names[0] / "set.001/force.npy"))
    np.testing.assert_array_equal(
        found.virial[160:162].values.reshape(2, 9), np.loadtxt(folder / "raw_B1C9/virial.raw")
    )
    assert found["mask"].sum("atom").values[[0, 160, 162, -5, -1]].tolist() == [192, 10, 7, 20, 192]
    assert found.periodic.values[[0, 162]].tolist() == [True, False]
    np.testing.assert_array_equal(found.type[-4:], np.load(folder / names[4] / "set.000/real_atom_types.npy"))
