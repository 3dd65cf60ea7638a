"""Models that come from deepmd-kit and go there.

deepmd-kit 3.2.0 trained the models in tests/data/deepmd-kit.zip, wrote their files, and computed their values:
`python -m benchmarks.kit.exchange --parts models --save tests/data/deepmd-kit.zip`.
"""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import ase
import h5py
import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, cli, write

from benchmarks.kit import cases
from pipeline import Catalog, ConfigError, DataError, Model, Spec, Storage, load_model, run
from stages import Export, Fetch
from stages.atoms import Calculator, Compress, DeePMDFile, LocFrame, Neighborhood
from stages.atoms.frames import Configuration
from stages.atoms.frozen import Frozen
from stages.atoms.kit import file, writing
from stages.atoms.networks.geometry import Atoms

FRAME = cases.frame(0)
ELEMENTS = [cases.TYPE_MAP[kind] for kind in cases.TYPES]
ATOMS = Configuration(FRAME["coord"], ELEMENTS, FRAME["box"], True, {n: FRAME[n] for n in ("fparam", "aparam")})


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    """deepmd-kit's files, the inputs that it was given, and the compared frame as a system."""
    folder = tmp_path_factory.mktemp("kit")
    cases.prepare(folder)
    zipfile.ZipFile(ROOT / "tests/data/deepmd-kit.zip").extractall(folder)
    write(folder / "frame/type.raw", " ".join(str(2 - kind) for kind in cases.TYPES))
    write(folder / "frame/type_map.raw", " ".join(reversed(cases.TYPE_MAP)))
    for name, values in {**FRAME, **expected(folder, "torch-se_e2_a")}.items():
        write(folder / f"frame/{name}.raw", " ".join(map(repr, np.ravel(values).tolist())))
    return folder


def expected(kit, name):
    return json.loads(next(kit.glob(f"{name}.*.values")).read_text())


def assert_values(url, values, tolerance=1e-10):
    found = Frozen.read(Storage(), str(url))(ATOMS)
    for name, own in values.items():
        np.testing.assert_allclose(found[name].ravel(), own, rtol=0, atol=tolerance, err_msg=name)


def edited(kit, name, target, change):
    tree = file.loads((kit / f"{name}.dp").read_bytes())
    change(tree["model"])
    target.write_bytes(file.dumps(tree))
    return target


@pytest.mark.parametrize("name", cases.CASES)
def test_a_file_gives_deepmd_kits_values_and_so_does_its_export(kit, name, tmp_path):
    assert_values(kit / f"{name}.dp", expected(kit, name))
    frozen = Frozen.read(Storage(), str(kit / f"{name}.dp"))
    (tmp_path / "model.dp").write_bytes(file.dumps(writing.records(frozen)))
    assert_values(tmp_path / "model.dp", expected(kit, name))


@pytest.mark.parametrize("name", ["torch-se_e2_a", "torch-one_side", "torch-mixed_hybrid", "torch-strip"])
def test_an_export_has_the_records_that_deepmd_kit_wrote(kit, name):
    """It may leave out what later versions added, and what is not used."""
    free = {"@version", "trainable", "set_davg_zero", "rcond", "out_std", "atom_ener"}

    def compare(ours, theirs, path):
        if isinstance(ours, dict):
            for key in ours.keys() - free:
                compare(ours[key], theirs[key], f"{path}.{key}")
        elif isinstance(ours, list):
            for number, pair in enumerate(zip(ours, theirs, strict=True)):
                compare(*pair, f"{path}.{number}")
        elif isinstance(ours, np.ndarray):
            np.testing.assert_allclose(ours, theirs, rtol=1e-14, err_msg=path, strict=True)
        elif not path.endswith(".resnet"):  # deepmd-kit sets it also where a layer's shape allows no skip connection
            assert ours == ("float64" if theirs == "default" else theirs), path

    ours = file.loads(file.dumps(writing.records(Frozen.read(Storage(), str(kit / f"{name}.dp")))))
    compare(ours["model"], file.loads((kit / f"{name}.dp").read_bytes())["model"], "model")


def test_an_excluded_pair_is_exported_so_that_its_empty_slots_add_nothing(kit):
    tree = writing.records(Frozen.read(Storage(), str(kit / "tensorflow-se_e2_a.dp")))
    mean = tree["model"]["descriptor"]["@variables"]["davg"][:, :, 0]
    assert [[bool(own.any()) for own in np.split(row, [14, 30])] for row in mean] == [
        [True, False, True],
        [False, True, True],
        [True, True, True],
    ]


def test_a_file_is_scored_predicted_with_compressed_and_exported_in_a_catalog(kit):
    text = """
    stages:
      frame: {use: fetch, format: deepmd, url: frame}
      theirs: {use: load_model, url: torch-se_e2_a.dp}
      scores: {use: evaluate, input: theirs, data: frame}
      small: {use: compress, input: theirs}
      again: {use: export, input: theirs, format: deepmd}
    """
    stages, values = cli("run", write(kit / "load.yaml", text), "--json").stages, expected(kit, "torch-se_e2_a")
    assert max(stages["scores"]["metrics"][f"{name}/rmse"] for name in values) < 1e-10
    assert_values(stages["small"]["url"], values, 1e-7)
    assert_values(f"{stages['again']['url']}/model.dp", values)
    assert stages["again"]["backends"] == ["torch", "tensorflow"]
    frames = run(Fetch(url=kit / "frame", format="deepmd"), cache=kit / ".pipeline").open()
    found = load_model(kit / "torch-se_e2_a.dp")(frames)
    np.testing.assert_allclose(found.force.values.ravel(), values["force"], rtol=0, atol=1e-10)
    atoms = ase.Atoms(ELEMENTS, FRAME["coord"], cell=FRAME["box"], pbc=True)
    atoms.calc = Calculator(kit / "torch-se_e2_a.dp", fparam=FRAME["fparam"], aparam=FRAME["aparam"])
    assert atoms.get_potential_energy() == pytest.approx(values["energy"][0], abs=1e-10)
    with pytest.raises(ConfigError, match="a compressed model has tables"):
        run(Export(input=Catalog.load(kit / "load.yaml")["small"], format="deepmd"))


def imported(kit, name, **settings):
    backend, catalog = name.partition("-")[0], kit / f"{name}.yaml"
    reply = cli("import", "deepmd", kit / f"{name}.json", "-o", catalog, "--overwrite", "--set", f"backend={backend}")
    assert reply.status == 0, reply.err
    return Catalog.load(catalog, {f"stages.model.{key}": value for key, value in settings.items()})


@pytest.mark.parametrize("name", [name for name in cases.CASES if not name.startswith("torch") or "dipole" not in name])
def test_an_imported_input_describes_the_model_that_its_backend_made_of_it(kit, name):
    weights, _ = imported(kit, name)["model"].model.read_weights(Storage(), str(kit / f"{name}.dp"))
    assert weights


def test_a_run_starts_from_a_file_and_only_as_the_same_model(kit):
    name = "torch-mixed_hybrid"
    start = {"init_from": str(kit / f"{name}.dp"), "optimizer.lr": 0, "steps": 1}
    assert_values(run(imported(kit, name, **start)["frozen"]).url, expected(kit, name))
    with pytest.raises(ConfigError, match="is built otherwise") as caught:
        run(imported(kit, name, **start, **{"model.fitting.activation_function": "gelu"})["model"])
    assert caught.value.hint == 'give `model` `fitting.activation_function: "tanh"`'
    with pytest.raises(ConfigError, match="neither a model's folder nor") as caught:
        run(imported(kit, name, init_from=str(write(kit / "graph.pth", "")))["model"])
    assert caught.value.hint.endswith("dp convert-backend graph.pth graph.dp")


@pytest.mark.parametrize("load", [load_model, Calculator])
def test_other_files_are_explained(kit, tmp_path, load):
    with pytest.raises(ConfigError) as caught:
        load(write(tmp_path / "my graph.pb", ""))
    assert caught.value.hint.endswith("dp convert-backend 'my graph.pb' 'my graph.dp'")
    with pytest.raises(ConfigError, match=r"there is no .*lost\.dp"):
        load(tmp_path / "lost.dp")
    (tmp_path / "cut.dp").write_bytes((kit / "torch-se_e2_a.dp").read_bytes()[:-4000])
    h5py.File(tmp_path / "empty.dp", "w").close()
    write(tmp_path / "text.dp", "{}")
    edited(kit, "torch-se_e2_a", tmp_path / "bare.dp", lambda model: model["fitting"].pop("nets"))
    for name, cause in (("cut", "truncated"), ("empty", "no model"), ("text", "not an HDF5"), ("bare", "damaged")):
        with pytest.raises(DataError, match=rf"cannot load .*{name}\.dp: .*{cause}"):
            load(tmp_path / f"{name}.dp")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("torch-se_e2_a", lambda m: m.update(type="zbl"), "its model is `zbl`"),
        ("torch-se_e2_a", lambda m: m["descriptor"].update(type="dpa2"), "its descriptor is `dpa2`"),
        ("torch-se_e2_a", lambda m: m["descriptor"].update({"@version": 9}), "version 9"),
        ("torch-se_e2_a", lambda m: m["descriptor"].update(env_protection=0.1), "`env_protection: 0.1`"),
        ("torch-se_e2_a", lambda m: m["descriptor"].update(exclude_types=[[0, 1]]), "its empty slots count"),
        ("torch-se_e2_a", lambda m: m["descriptor"]["@variables"]["dstd"][0, 3].fill(2), "from slot to slot"),
        ("torch-se_e2_a", lambda m: m.update(atom_exclude_types=[1]), "have no energy"),
        ("torch-se_e2_a", lambda m: m.update(pair_exclude_types=[[0, 1]]), "pair_exclude_types"),
        ("torch-se_e2_a", lambda m: m["fitting"].update(atom_ener=[1.0]), "`atom_ener` together with"),
        ("torch-se_e2_r", lambda m: m["descriptor"].update(exclude_types=[[0, 1]]), "a constant in deepmd-kit"),
        ("torch-se_atten", lambda m: m["descriptor"]["@variables"]["davg"].fill(1), "the frame's first atom"),
        ("torch-dipole", lambda m: m["fitting"].update(type="polar"), "its fitting net is `polar`"),
    ],
)
def test_a_file_that_would_give_other_values_is_refused(kit, tmp_path, name, change, cause):
    with pytest.raises(ConfigError, match=cause):
        load_model(edited(kit, name, tmp_path / "model.dp", change))


@pytest.mark.parametrize(
    ("descriptor", "cause"),
    [
        ({"use": "se_atten", "set_davg_zero": False}, "an empty slot of se_atten"),
        ({"use": "se_e2_r", "exclude_types": [["O", "H"]]}, "an excluded pair"),
        ({"use": "hybrid", "descriptors": ["se_e2_r", "se_atten"]}, "no networks for each type of centre"),
        ({"use": "loc_frame", "sel_a": [2], "sel_r": [0], "axis_rule": [0, 0, 0, 0, 0, 1]}, "no place for loc_frame"),
    ],
)
def test_a_model_that_would_give_other_values_there_is_refused_before_it_is_trained(descriptor, cause):
    with pytest.raises(ConfigError, match=cause):
        DeePMDFile().check(Model.model_validate({"use": "deep_potential", "descriptor": descriptor}))


def test_an_export_warns_where_tensorflow_would_build_another_network(kit):
    text = "stages: {m: {use: load_model, url: torch-one_side.dp}, out: {use: export, input: m, format: deepmd}}"
    with pytest.warns(UserWarning, match=r"convert model\.dp to \.pth, not to \.pb"):
        assert run(Catalog.load(write(kit / "wide.yaml", text))["out"]).details["backends"] == ["torch"]


def test_an_export_warns_where_torch_would_leave_out_other_neighbours(kit):
    name = "tensorflow-se_e2_r"
    imported(kit, name)
    settings = {"stages.stats.sel": [1, 1, 9], "stages.model.steps": 1}
    with pytest.warns(UserWarning) as caught:
        exported = run(Export(input=Catalog.load(kit / f"{name}.yaml", settings)["model"], format="deepmd"))
    assert any("model.pth may give other values" in str(own.message) for own in caught)
    assert exported.details["backends"] == ["tensorflow"]


@pytest.mark.parametrize("name", ["torch-no_attention", "hybrid"])
def test_se_atten_v2_without_attention_is_compressed(kit, tmp_path, name):
    def without_attention(model):
        model["descriptor"]["list"][1] |= {"attn_layer": 0, "attention_layers": {"attention_layers": []}}

    source = kit / f"{name}.dp"
    if name == "hybrid":
        source = edited(kit, "torch-mixed_hybrid", tmp_path / "hybrid.dp", without_attention)
    whole, small = Frozen.read(Storage(), str(source)), run(Compress(input=source), cache=tmp_path)
    assert small.metrics["table_error"] < 1e-8
    # Eight cells have enough pairs for a series, and eight times the energy.
    shifts = np.indices((2, 2, 2)).reshape(3, -1).T @ FRAME["box"]
    crowd = Configuration((shifts[:, None] + FRAME["coord"]).reshape(-1, 3), ELEMENTS * 8, 2 * FRAME["box"])
    one = whole(ATOMS)
    for model, tolerance in ((whole, 1e-10), (Frozen.read(Storage(), small.url), 1e-6)):
        found = model(crowd)
        np.testing.assert_allclose(found["force"], np.tile(one["force"], (8, 1)), rtol=0, atol=tolerance)
        np.testing.assert_allclose(found["virial"], 8 * one["virial"], rtol=0, atol=tolerance)
        assert found["energy"] == pytest.approx(8 * one["energy"], abs=tolerance)
    assert "descriptor.embedding.0.weight" not in Frozen.read(Storage(), small.url).module.state_dict()


def local_model(sel_a, sel_r, axis_rule, rcut, type_map=cases.TYPE_MAP):
    descriptor = LocFrame(sel_a=sel_a, sel_r=sel_r, axis_rule=axis_rule)
    recipe = Model.model_validate({"use": "deep_potential", "descriptor": descriptor, "fitting": {"neuron": [4]}})
    lists = Neighborhood("neighbors", rcut, tuple(type_map), tuple(np.add(sel_a, sel_r).tolist()))
    ones = np.ones((len(type_map), descriptor.sizes[0]))
    statistics = {"type_map": type_map, "matrices": [{"mean": 0 * ones, "std": ones}], "energy_bias": ones[:, 0]}
    spec = Spec(
        [], [], {}, {"type_map": type_map, "neighbors": {"neighbors": lists.as_dict()}, "statistics": statistics}
    )
    torch.manual_seed(0)
    return Frozen({}, recipe, spec, recipe.build(spec).eval(), "")


@pytest.mark.parametrize("number", range(len(cases.LOCAL_FRAMES)))
def test_loc_frame_has_deepmd_kits_features_and_their_derivatives(kit, number):
    model = local_model(**cases.LOCAL_FRAMES[number])
    features = model.module.descriptor(Atoms(model.batch(ATOMS), range(3)))
    theirs = json.loads((kit / "local_frames.values").read_text())[number]
    np.testing.assert_allclose(torch.cat([own.invariant for own in features.values()]).detach(), theirs, atol=1e-12)
    rng, found = np.random.default_rng(0), model(ATOMS)
    move, strain = 1e-6 * rng.normal(size=(12, 3)), 1e-6 * rng.normal(size=(3, 3))

    def energy(sign):
        deform = np.eye(3) + sign * strain
        return model(replace(ATOMS, coord=(ATOMS.coord + sign * move) @ deform, box=ATOMS.box @ deform))["energy"]

    work = (found["force"] * move).sum() + (found["virial"] * strain).sum()
    assert work == pytest.approx((energy(-1) - energy(1)) / 2, rel=1e-6)


def test_loc_frame_passes_over_an_opposite_neighbour_and_names_a_missing_one():
    model = local_model([3], [0], [0, 0, 0, 0, 0, 1], 4.0, ["O"])
    coord = np.array([[0, 0, 0], [1.0, 0, 0], [-1.25, 0, 0], [0, 0, 1.3]])
    with pytest.raises(DataError, match="an atom of O lacks one of the neighbours"):
        model(Configuration(coord[:2], ["O"] * 2, None))
    features = model.module.descriptor(Atoms(model.batch(Configuration(coord, ["O"] * 4, None)), [0]))[0].invariant
    assert features[0].tolist() == pytest.approx([1, 0, 1, 0, 0.8, 0, -0.8, 0, 1 / 1.3, 0, 0, 1 / 1.3])


def test_an_input_of_the_first_version_trains_loc_frame_and_ends_frozen(kit):
    settings = {**cases.LOCAL_FRAMES[0], "use_smooth": False, "fitting_neuron": [8, 4], "systems": ["system"]}
    settings |= {
        "stop_batch": 20,
        "batch_size": [4],
        "start_lr": 0.01,
        "stop_lr": 0.01,
        "disp_freq": 2,
        "limit_pref_f": 1000,
    }
    assert cli("import", "deepmd", write(kit / "v0.json", json.dumps(settings)), "-o", kit / "v0.yaml").status == 0
    stages = yaml.safe_load((kit / "v0.yaml").read_text())["stages"]
    assert (list(stages)[-1], stages["stats"]["sel"]) == ("frozen", [14, 16, 12])
    assert stages["frames"]["format"]["ignore"] == ["aparam", "atomic_dipole", "fparam"]
    ran = cli("run", kit / "v0.yaml", "frozen", "--json").stages
    curve = np.genfromtxt(Path(ran["model"]["url"], "lcurve.out"), names=True)["rmse_f_trn"]
    assert curve[-1] < 0.8 * curve[0]
    model = Frozen.read(Storage(), f"{ran['frozen']['url']}/model.safetensors")
    frames = [replace(ATOMS, coord=cases.frame(seed)["coord"]) for seed in range(1, 5)]
    seen = torch.cat([model.module.descriptor(Atoms(model.batch(own), [1]))[1].invariant for own in frames]).detach()
    assert seen.mean(0).abs().max() < 1e-9 and seen[:, 1:4].std(0, correction=0).max() == pytest.approx(1)
