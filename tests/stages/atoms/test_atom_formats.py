"""DeePMD systems and extended XYZ, against what numpy, h5py and ASE read from the same files."""

import gzip
import shutil

import ase.build
import ase.io
import h5py
import numpy as np
import pytest
from ase.calculators.emt import EMT
from helpers import shared
from systems import write_system

from pipeline import PipelineError, ShardedDataset, Storage, plan, run
from stages import Fetch


def fetched(cache, url, storage=None, format="deepmd"):
    return run(Fetch(url=url, format=format), cache=cache, storage=storage).open().load()


def elements(frame):
    return [frame.type.classes[number] for number in frame.type.values if number >= 0]


def to_hdf5(folder, group):
    group["type.raw"] = np.loadtxt(folder / "type.raw", ndmin=1)
    group["type_map.raw"] = np.array((folder / "type_map.raw").read_text().split(), "S")
    if (folder / "nopbc").exists():
        group["nopbc"] = True
    for path in folder.glob("set.*/*.npy"):
        group[f"{path.parent.name}/{path.name}"] = np.load(path)


def to_raw(folder):
    for path in folder.glob("set.000/*.npy"):
        np.savetxt(folder / f"{path.stem}.raw", np.load(path), header="a comment", newline="\r\n")
    shutil.rmtree(folder / "set.000")


def test_every_real_system(cache):
    root = shared("data/deepmd")
    found = run(Fetch(url=root, format="deepmd", select={"system_frame": [0]}), cache=cache).open().load()
    folders = [path.parent for path in root.rglob("type.raw")]
    assert set(found.system.values) == {*map(str, folders), str(root / "single_system.hdf5")}
    for folder in folders:
        names, types = (folder / "type_map.raw").read_text().split(), np.loadtxt(folder / "type.raw").astype(int)
        own, files = fetched(cache, folder), sorted(folder.glob("set.*/*.npy")) or folder.glob("*.raw")
        stored = {}
        for path in (path for path in files if not path.stem.startswith("type")):
            stored.setdefault(path.stem, []).extend(np.load(path) if path.suffix == ".npy" else np.loadtxt(path))
        types = stored.pop("real_atom_types", [types])[0]
        assert elements(own.isel(frame=0)) == [names[int(number)] for number in types]
        assert (own.periodic != (folder / "nopbc").exists()).all()
        stored.pop("box" if (folder / "nopbc").exists() else "", None)
        for name in {*own.data_vars, *stored} - {"type", "mask", "periodic"}:
            values = own[name].values
            np.testing.assert_array_equal(values[~np.isnan(values)], np.ravel(stored.get(name, [])), f"{folder} {name}")
    dplr = found.isel(frame=found.system.values == str(root / "dplr_water")).isel(frame=0)
    assert {dplr.type.classes[t] for t in dplr.type.values[dplr.atomic_dipole.notnull().all("xyz")]} == {"O"}


def test_sets_text_and_hdf5_read_alike_on_disk_and_on_s3(tmp_path, cache, bucket):
    parameters = {"fparam": np.arange(6.0).reshape(3, 2), "aparam": np.arange(9.0).reshape(3, 3)}
    water = write_system(tmp_path / "sets/a", ["O", "H"], [0, 1, 1], atom_ener=np.ones((3, 3)), **parameters)
    methyl = write_system(tmp_path / "sets/b", ["H", "C"], [0, 0, 1, 0], side=None, seed=1)
    with h5py.File(tmp_path / "all.hdf5", "w") as file:
        to_hdf5(water, file.create_group("x/a"))
        to_hdf5(methyl, file.create_group("x/b"))
    shutil.copytree(tmp_path / "sets", tmp_path / "raw")
    for folder in (tmp_path / "raw").iterdir():
        to_raw(folder)
    expected = fetched(cache, tmp_path / "sets").drop_vars("system")
    assert elements(expected.isel(frame=3)) == ["H", "H", "C", "H"] and expected.type.classes == ["O", "H", "C"]
    np.testing.assert_array_equal(expected.aparam[:3, :3, 0], parameters["aparam"])
    np.testing.assert_array_equal(expected.fparam[:3], parameters["fparam"])
    assert expected.fparam[3:].isnull().all() and expected.box[3:].isnull().all() and not expected["mask"][0, 3]
    remote = [bucket.upload(tmp_path / name) for name in ("sets", "raw", "all.hdf5")]
    groups = [[f"{file}#/x/a", f"{file}#x/b/"] for file in (tmp_path / "all.hdf5", remote[2])]
    for url in [tmp_path / "raw", tmp_path / "all.hdf5", f"{tmp_path}/all.hdf5#/x", *groups, *remote]:
        assert fetched(cache, url, bucket.storage).drop_vars("system").identical(expected), url
    batch = next(iter(ShardedDataset(run(Fetch(url=water, format="deepmd"), cache=cache).url, shuffle=False)))
    assert batch["energy"].tolist() == np.load(water / "set.000/energy.npy").tolist()


def test_mixed_types_are_renumbered_frame_by_frame(tmp_path, cache):
    real = np.array([[0, 1, 1], [2, -1, 0], [1, 1, 1]])
    write_system(tmp_path / "mixed", ["H", "O", "C"], [0, 0, 0], real_atom_types=real)
    found = fetched(cache, tmp_path / "mixed", format={"use": "deepmd", "type_map": ["C", "N", "O", "H"]})
    assert found.type.values.tolist() == [[3, 2, 2], [0, -1, 3], [2, 2, 2]]
    assert (found["mask"].values == (real >= 0)).all()


def test_one_frame_may_be_saved_without_its_axis(tmp_path, cache):
    flat = {"coord": np.arange(6.0), "force": np.ones((2, 3)), "energy": np.float64(-3), "box": 9 * np.eye(3)}
    found = fetched(cache, write_system(tmp_path / "one", ["H"], [0, 0], sets=[1], **flat))
    assert found.energy.values.tolist() == [-3] and found.coord.values.tolist() == [[[0, 1, 2], [3, 4, 5]]]
    np.testing.assert_array_equal(found.box[0], flat["box"])


def test_a_label_of_some_atoms_needs_its_elements_where_counts_do_not_tell(tmp_path, cache):
    folder = write_system(tmp_path / "salt", ["Na", "Cl"], [0, 1, 1, 0], atom_dipole=np.ones((3, 6)))
    with pytest.raises(PipelineError, match=r"salt has atomic_dipole for 2 of its 4 atoms\n.*labeled"):
        fetched(cache, folder)
    found = fetched(cache, folder, format={"use": "deepmd", "labeled": ["Cl"]})
    assert found.atomic_dipole[0, :, 0].notnull().values.tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "type.raw").unlink(), "has no type.raw"),
        (lambda f: (f / "type_map.raw").unlink(), "has no type_map.raw, but others do"),
        (lambda f: (f / "set.001/box.npy").unlink(), "has no box.npy in set.001, and no nopbc file"),
        (lambda f: (f / "set.000/coord.npy").unlink(), "has no coord.npy in set.000"),
        (lambda f: [shutil.move(own, f / f"part{own.suffix}") for own in f.glob("set.*")], "set_prefix: part"),
        (lambda f: shutil.move(f / "set.000/coord.npy", f), "has coord.npy beside type.raw"),
        (lambda f: (f / "type.raw").write_text("0 1 2"), "the type 2 in type.raw, which type_map.raw does not name"),
        (lambda f: (f / "type.raw").write_text("0 0.5 1"), "needs a whole number"),
        (lambda f: (f / "type.raw").write_text("0 1"), "3 rows of 9 in set.000/coord.npy, which is not 2 atoms"),
        (lambda f: np.save(f / "set.001/energy.npy", np.ones(3)), "3 rows of 1 in set.001/energy.npy, which is not 2"),
        (lambda f: np.save(f / "set.000/force.npy", np.ones((3, 6))), "has 6 values of force a frame, not 9"),
        (lambda f: np.save(f / "set.000/fparam.npy", np.ones((3, 2))), "'fparam' cannot be read"),
        (lambda f: (path := f / "set.000/force.npy").write_bytes(path.read_bytes()[:-8]), "force.npy is truncated"),
    ],
)
def test_an_invalid_system_is_named_while_planning(tmp_path, cache, spoil, message):
    write_system(tmp_path / "data/good", ["O", "H"], [0, 1, 1], fparam=np.ones((3, 1)))
    spoil(bad := write_system(tmp_path / "data/bad", ["O", "H"], [0, 1, 1], sets=[3, 2]))
    with pytest.raises(PipelineError, match=message) as caught:
        plan(Fetch(url=tmp_path / "data", format="deepmd"), cache=cache)
    assert str(bad) in str(caught.value)


def test_mistakes_in_the_catalog_are_named(tmp_path, cache):
    water = write_system(tmp_path / "water", ["O", "H"], [0, 1, 1])
    with h5py.File(tmp_path / "all.h5", "w") as file:
        to_hdf5(water, file.create_group("water"))
    (tmp_path / "empty").mkdir()
    for url, form, message in [
        (water, {"use": "deepmd", "type_map": ["O"]}, "water has the element 'H', and the type map is"),
        (water / "set.000", "deepmd", "set.000 is only a part of a system"),
        (water, None, "add `format: deepmd`"),
        (tmp_path / "empty", "deepmd", "there is no type.raw in or below .*empty"),
        (f"{tmp_path}/all.h5#/waters", "deepmd", "no group 'waters'\n.*did you mean 'water'"),
    ]:
        with pytest.raises(PipelineError, match=message):
            plan(Fetch(url=url, format=form), cache=cache)


def test_files_beside_systems_are_skipped_and_a_stray_label_is_named(tmp_path, cache):
    water = write_system(tmp_path / "data/water", ["O", "H"], [0, 1, 1])
    (tmp_path / "data/README").write_text("From a run at 300 K.")
    for name, width in (("energy", 1), ("virial", 9)):
        np.savetxt(water / f"{name}.raw", np.ones((3, width)))
    with pytest.warns(UserWarning, match="water has virial.raw, which is not read") as caught:
        assert fetched(cache, f"{tmp_path}/data/*").sizes["frame"] == 3
    assert not [warning for warning in caught if "energy.raw" in str(warning.message)]


def test_unchanged_systems_are_not_read_again(tmp_path, cache, monkeypatch):
    for number in range(2):
        write_system(tmp_path / f"data/{number}", ["O", "H"], [0, 1, 1], sets=[4], seed=number)
    stage = Fetch(url=tmp_path / "data", format="deepmd", partition_rows=4)
    run(stage, cache=cache)
    (tmp_path / "data/0/notes.txt").write_text("converged")
    with monkeypatch.context() as patch:
        read, urls = Storage.read, []
        patch.setattr(Storage, "read", lambda self, url, *rest: (urls.append(url), read(self, url, *rest))[1])
        assert run(stage, cache=cache).status == "cached"
    assert urls and not [url for url in urls if url.startswith(str(tmp_path / "data"))]
    write_system(tmp_path / "data/2", ["H", "O"], [0, 1, 1], sets=[4])
    np.save(tmp_path / "data/1/set.000/energy.npy", np.zeros(4, "f4"))
    result = run(stage, cache=cache)
    assert result.partitions == {"computed": 2, "reused": 1} and not result.open().energy[4:8].any()


@pytest.fixture(scope="module")
def structures():
    found = [ase.build.bulk("Cu"), ase.build.molecule("CH4"), ase.build.fcc111("Al", (1, 2, 2), vacuum=5)]
    found += [ase.build.bulk("Cu", a=3.4), ase.build.bulk("CuAu", "rocksalt", a=5)]
    for number, atoms in enumerate(found):
        atoms.rattle(0.1, seed=number)
        atoms.set_cell(atoms.cell @ [[1, 0.05, 0], [0, 1, 0.1], [0.02, 0, 1]] if atoms.pbc.all() else atoms.cell)
        atoms.info, atoms.calc = {}, EMT()
        atoms.get_stress() if atoms.pbc.all() else atoms.get_forces()
    return found


@pytest.mark.parametrize("name", ["all.extxyz", "all.xyz.gz"])
def test_extended_xyz(tmp_path, cache, structures, name):
    ase.io.write(tmp_path / "plain.xyz", structures)
    text = (tmp_path / "plain.xyz").read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text.replace(b"\n", b"\r\n"))
    found = fetched(cache, tmp_path / name, format="extxyz")
    assert [system.rpartition("#")[2] for system in found.system.values] == ["Cu", "CH4", "Al4", "Cu", "AuCu"]
    for number, atoms in enumerate(structures):
        own = found.isel(frame=number, atom=slice(len(atoms)))
        assert elements(own) == atoms.get_chemical_symbols() and own.pbc.values.tolist() == atoms.pbc.tolist()
        assert own.energy == atoms.get_potential_energy() and own.system_frame == number
        np.testing.assert_allclose(own.coord, atoms.positions, atol=1e-8)
        np.testing.assert_allclose(own.force, atoms.get_forces(), atol=1e-8)
        np.testing.assert_allclose(own.box, atoms.cell if atoms.pbc.any() else np.nan)
        virial = -atoms.get_stress(voigt=False) * atoms.get_volume() if atoms.pbc.all() else np.nan
        np.testing.assert_allclose(own.virial, virial, atol=1e-12)


def test_extended_xyz_with_other_keys_and_with_damage(tmp_path, cache):
    frame = (
        '2\nREF_energy=-7.25 Properties=species:S:1:pos:R:3:REF_forces:R:3 pbc="F F F"\nO 0 0 0 1 2 3\nH 0 0 1 4 5 6\n'
    )
    (path := tmp_path / "a.xyz").write_text(2 * frame)
    with pytest.warns(UserWarning, match="but has REF_energy, REF_forces"):
        fetched(cache, path, format="extxyz")
    form = {"use": "extxyz", "keys": {"energy": "REF_energy", "force": "REF_forces"}}
    found = fetched(cache, path, format=form)
    assert found.energy.values.tolist() == [-7.25] * 2 and found.force[1].values.tolist() == [[1, 2, 3], [4, 5, 6]]
    for keys, message in [
        ({**form["keys"], "virial": "REF_virial"}, "no frame has 'REF_virial'"),
        ({"energy": "REF_energy", "forces": "REF_forces"}, "is a column, so it cannot be forces\n.*call it force"),
    ]:
        with pytest.raises(PipelineError, match=message):
            fetched(cache, path, format={**form, "keys": keys})
    for text, message in [
        (frame + frame[:-14], "truncated: frame 1 has 1 of 2 atoms"),
        (frame + frame[:-5], "frame 1 is not extended XYZ: its last atom has fewer than 7 columns"),
        (frame + frame.replace("0 0 1", "0 x 1"), "frame 1 is not extended XYZ"),
        (frame + "H 0 0 2 0 0 0\n" + frame, "frame 1 should start with its count of atoms"),
        (frame.replace("REF_energy", "E"), "no frame has 'REF_energy'"),
    ]:
        path.write_text(text)
        with pytest.raises(PipelineError, match=f"a.xyz: .*{message}"):
            fetched(cache, path, format=form)


def test_raw_text_with_byte_order_marks_and_a_comment_in_latin_1(tmp_path, cache):
    folder = tmp_path / "system"
    write_system(folder, ["O", "H"], [0, 1, 1])
    coord = np.load(folder / "set.000/coord.npy")
    to_raw(folder)
    for path in folder.glob("*.raw"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    with (folder / "coord.raw").open("ab") as file:
        file.write("# in Å\n".encode("latin-1"))
    frames = fetched(cache, folder)
    np.testing.assert_allclose(frames.coord.values.reshape(coord.shape), coord, rtol=1e-6)
    assert elements(frames.isel(frame=0)) == ["O", "H", "H"]


def test_type_names_that_are_not_utf8_stay_apart(tmp_path, cache):
    write_system(tmp_path / "system", ["A", "B"], [0, 1])
    (tmp_path / "system/type_map.raw").write_bytes(b"C\xe1\nC\xe2\n")
    assert elements(fetched(cache, tmp_path / "system").isel(frame=0)) == [r"C\xe1", r"C\xe2"]


def test_extended_xyz_with_byte_order_marks_and_keys_in_latin_1(tmp_path, cache):
    frame = b'\xef\xbb\xbf2\r\nenergy=%d unit="\xc5" \xc5energy=9\r\nH 0 0 0\r\nH 0 0 1\r\n'
    (tmp_path / "a.xyz").write_bytes(frame % -1 + frame % -2)
    with pytest.warns(UserWarning, match="lacks `energy` or `forces`, but has .energy"):
        frames = fetched(cache, tmp_path / "a.xyz", format="extxyz")
    assert frames.energy.values.tolist() == [-1, -2] and frames.coord.values[:, 1, 2].tolist() == [1, 1]


def test_arrays_are_cut_into_frames_as_deepmd_does_and_only_wanted_ones_count(tmp_path, cache):
    values = np.arange(36.0)
    flat = {
        "aparam": values[None, :12],
        "fparam": values[:8],
        "force": values.reshape(12, 3),
        "energy": values[None, :4],
    }
    folder = write_system(tmp_path / "a", ["O", "H"], [0, 1, 1], sets=[4], **flat)
    found = run(Fetch(url=folder, format="deepmd", partition_rows=3), cache=cache).open()
    for name, given in flat.items():
        np.testing.assert_array_equal(found[name].values.reshape(4, -1), given.reshape(4, -1))
    np.save(folder / "set.000/aparam.npy", values[:7])
    with pytest.warns(UserWarning, match=r"'aparam' is left out: .* 7 rows of 1 in set.000/aparam.npy"):
        assert "aparam" not in fetched(cache, folder)
    with pytest.raises(PipelineError, match="7 rows of 1"):
        fetched(cache, folder, format={"use": "deepmd", "quantities": {"coord": 3, "aparam": 1}})
    np.save(folder / "set.000/force.npy", values.reshape(9, 4))  # a frame in each column
    with pytest.raises(PipelineError, match=r"9 rows of 4 in set.000/force.npy, which is not 4 frames"):
        fetched(cache, folder)
    assert "force" not in fetched(cache, folder, format={"use": "deepmd", "ignore": ["force", "aparam"]})
