"""`pipeline import deepmd`."""

import json
import math

import numpy as np
import pytest
import yaml
from helpers import cli, shared, write
from systems import write_system

from pipeline import Catalog, run
from stages.atoms.importing.versions import upgrade

SMALL = {"type": "se_e2_a", "rcut": 3, "sel": [4, 6], "neuron": [2, 4], "axis_neuron": 2}


def entries(descriptor=SMALL, fitting=None, model=None, rate=None, data=None, **training):
    return {
        "model": {
            "type_map": ["O", "H"],
            "descriptor": descriptor,
            "fitting_net": fitting or {"neuron": [4]},
            **(model or {}),
        },
        "learning_rate": {"start_lr": 2e-3, "stop_lr": 1e-6, **(rate or {})},
        "training": {"training_data": {"systems": ["data/a", "data/b"], **(data or {})}, "numb_steps": 2, **training},
    }


@pytest.fixture
def folder(tmp_path):
    write_system(tmp_path / "data/a", ["O", "H"], [0, 1, 1], atomic_dipole=np.full((3, 3), 0.1))
    write_system(tmp_path / "data/b", ["H", "O"], [0, 1, 0] * 2, atomic_dipole=np.full((3, 6), 0.1))
    return tmp_path


def imported(folder, given, *options, name="input.json"):
    file = write(folder / name, given if isinstance(given, str) else json.dumps(given))
    reply = cli("import", "deepmd", file, "-o", folder / "catalog.yaml", "--overwrite", "--json", *options)
    assert reply.status == 0, reply.err
    return Catalog.load(folder / "catalog.yaml"), json.loads(reply.out)


def test_every_shipped_input_imports_and_plans(tmp_path):
    root = shared("data/deepmd")
    for file in (root / "inputs").glob("*.json"):
        data, catalog = root / ("dplr_water" if "dplr" in file.name else "water"), tmp_path / f"{file.stem}.yaml"
        reply = cli("import", "deepmd", file, "-o", catalog, "--data", data, "--json")
        named = {key.rpartition(".")[2] for key in json.loads(reply.out)["not_honoured"]}
        assert reply.status == 0 and named <= {"seed", "save_ckpt", "load_ckpt", "numb_test", "profiling_file"}
        assert cli("plan", catalog, "--json").statuses["scores"] == "run"
    hybrid, dplr = (Catalog.load(tmp_path / name) for name in ("hybrid.yaml", "dplr_ener.yaml"))
    assert [(hybrid[name].rcut, hybrid[name].sel) for name in ("stats", "stats_2")] == [(4, (20, 40)), (6, (46, 92))]
    assert [part.neighbors for part in hybrid["model"].model.descriptor.parts] == ["neighbors", "neighbors_2"]
    assert dplr["charged"].model is dplr["dipole"] and dplr["dipole"].optimizer.lr == 0.01


def test_fields_follow_the_input(folder):
    given = entries(
        {**SMALL, "exclude_types": [[1, 1]], "precision": "float32"},
        {"n_neuron": [7], "atom_ener": [None, -13.6], "precision": "float32"},
        data={"batch_size": [1, 2], "sys_weights": [0.25, -1], "set_prefix": "part"},
        validation_data={"systems": "other/c", "batch_size": 2, "numb_btch": 3},
        seed=2**32 + 5,
        save_freq=7,
    )
    catalog, report = imported(folder, {**given, "loss": {"start_pref_v": 0.5}})
    stage, frames = catalog["model"], catalog["frames"]
    assert frames.url == {"train": (f"{folder}/data/a", f"{folder}/data/b"), "val": f"{folder}/other/c"}
    assert (frames.format.type_map, frames.format.set_prefix) == (("O", "H"), "part")
    assert (stage.batch_size, stage.sampler.sys_probs, stage.log_validation) == ((1, 2), (0.25, -1), 6)
    assert (stage.seed, stage.steps, stage.checkpoint.every_steps, stage.task.start_pref_v) == (5, 2, 7, 0.5)
    assert (stage.optimizer.lr, stage.scheduler.floor, catalog["scores"].split) == (2e-3, 5e-4, "val")
    assert (stage.model.atom_ener, stage.model.descriptor.exclude_types) == ({"H": -13.6}, (("H", "H"),))
    assert (stage.model.precision, stage.model.fitting.neuron) == ("float32", (7,))
    assert not report["not_honoured"] and "there is no" in report["notes"][0]
    assert imported(folder, given, "--data", "s3://b/k")[0]["frames"].url["val"] == "s3://b/k/other/c"


@pytest.mark.parametrize(
    ("batch", "scaling", "size", "scale", "rate"),
    [
        (3, "linear", 12, 1, 8e-3),
        ([1, 2], "sqrt", (4, 8), 1, 4e-3),
        ("auto:2", "none", 4, 1, 2e-3),
        ("auto", None, "auto", 4, 8e-3),
    ],
)
def test_ranks_fix_the_batch_and_the_rate(folder, batch, scaling, size, scale, rate):
    given = entries(rate={"scale_by_worker": scaling}, data={"batch_size": batch})
    stage = imported(folder, given, "--ranks", 4)[0]["model"]
    assert (stage.batch_size, stage.drawn_by.scale, stage.optimizer.lr) == (size, scale, rate)
    assert (stage.scheduler.floor, stage.resources.ranks) == (5e-4, 4)


@pytest.mark.parametrize(("systems", "frames", "named"), [(["data/a"], 2 * 11, False), (["data"], 2 * 6, True)])
def test_statistics_take_as_many_frames_as_automatic_batches_hold(folder, systems, frames, named):
    catalog, report = imported(folder, entries(model={"data_stat_nbatch": 2}, data={"systems": systems}))
    assert (catalog["model"].model.stat_frames, "model.data_stat_nbatch" in report["not_honoured"]) == (frames, named)


def test_version_1_is_converted_as_deepmd_does():
    """The expected result is deepmd-kit 2.1.5's."""
    rate = {"type": "exp", "start_lr": 0.001, "decay_steps": 5000}
    training = {"systems": ["a", "b"], "batch_size": 1, "stop_batch": 1000000, "numb_test": 10}
    assert upgrade({"model": {}, "learning_rate": {**rate, "decay_rate": 0.95}, "training": training})[0] == {
        "model": {},
        "learning_rate": {**rate, "stop_lr": pytest.approx(3.505266624882874e-08)},
        "training": {"stop_batch": 1000000, "training_data": {"systems": ["a", "b"], "batch_size": 1}},
    }


def test_version_0_in_yaml(folder):
    text = """
        use_smooth: true
        sel_a: [4, 6]
        rcut: 3.0
        filter_neuron: [2, 4]
        n_axis_neuron: 2
        fitting_neuron: [5]
        coord_norm: true
        systems: [data]
        sys_probs: [0.5, 0.5]
        stop_batch: 200
        start_lr: 5e-3
        decay_steps: 100
        decay_rate: 0.5
        limit_pref_f: 3
        numb_test: 10
    """
    catalog, report = imported(folder, text, name="old.yaml")
    stage = catalog["model"]
    assert (stage.steps, stage.optimizer.lr, stage.scheduler.floor, stage.task.limit_pref_f) == (200, 5e-3, 0.25, 3)
    assert (stage.model.descriptor.axis_neuron, stage.model.fitting.neuron, catalog["stats"].sel) == (2, (5,), (4, 6))
    assert stage.sampler.sys_probs == (0.5, 0.5) and set(report["not_honoured"]) == {"coord_norm", "training.numb_test"}
    assert "version 0" in report["notes"][0]
    assert imported(folder, (folder / "old_v2.json").read_text())[0]["model"] == stage


def test_no_key_is_dropped_silently(folder):
    """Each mapping in turn gets a key that nothing knows."""

    def mappings(value, path):
        children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        yield from [(value, path)] if isinstance(value, dict) else []
        for key, child in children:
            yield from mappings(child, f"{path}{key}.")

    attention = {"type": "se_atten", "sel": [4, 6], "attn_mask": True, "trainable": False, "seed": 9}
    given = entries({"type": "hybrid", "list": [dict(SMALL), attention]}, validation_data={"systems": ["data/b"]})
    given |= {"loss": {}, "_comment": "not a key"}
    given["model"]["type_embedding"] = {"neuron": [3]}
    expected = {f"model.descriptor.list.1.{key}" for key in ("attn_mask", "trainable", "seed")}
    for mapping, path in list(mappings(given, "")):
        mapping["novel"] = 1
        expected.add(f"{path}novel")
    catalog, report = imported(folder, given)
    assert set(report["not_honoured"]) == {*expected, "training.validation_data.systems"}
    assert all(f"Not honoured: {key}:" in (folder / "catalog.yaml").read_text() for key in expected)
    assert (catalog["stats_2"].sel, catalog["stats_2"].by_type) == (10, False)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (
            entries({"type": "loc_frame", "axis_rule": [0]}),
            ["model.descriptor.sel_a: it and `sel_r` must each list"],
        ),
        (
            entries({"type": "dpa2", "repinit": {}}, {"type": "polar"}),
            ["DPA-2", "repinit", "fitting_net.type: `polar`"],
        ),
        (entries(model={"modifier": {"type": "zbl"}}), ["model.modifier.type: `zbl`"]),
        (entries(fitting={"type": "dipole", "sel_type": [2]}), ["sel_type: [2] are not numbers"]),
        (entries(numb_steps="many", data={"systems": 3}), ['a whole number, not "many"', "training_data.systems"]),
        ({"systems": ["data"], "stop_batch": 1, "sel_a": [1]}, ["descriptor.sel_a"]),
        ('{"model": {}, "model": {}}', ["the key 'model' comes twice"]),
        ('{"model": ', ["line 1 column 11"]),
        ("[]", ["not a DeePMD input"]),
    ],
)
def test_what_cannot_be_imported_is_named_and_nothing_is_written(tmp_path, given, named):
    file = write(tmp_path / "input.json", given if isinstance(given, str) else json.dumps(given))
    reply = cli("import", "deepmd", file, "-o", tmp_path / "catalog.yaml")
    assert reply.status == 2 and all(text in reply.err for text in named), reply.err
    assert list(tmp_path.iterdir()) == [file]


def test_a_catalog_is_not_overwritten_and_can_move_with_its_data(folder):
    file, catalog = write(folder / "input.json", json.dumps(entries())), write(folder / "catalog.yaml", "mine")
    assert cli("import", "deepmd", file, "-o", catalog).status == 2 and catalog.read_text() == "mine"
    assert cli("import", "deepmd", file, "-o", catalog, "--overwrite").status == 0
    assert yaml.safe_load(catalog.read_text())["vars"] == {"data": "data"}
    assert "the importers are: deepmd" in cli("import", "vasp", file).err


def test_sel_type_tells_which_atoms_have_dipoles(tmp_path):
    for name in "ab":
        write_system(tmp_path / "data" / name, ["O", "H"], [0, 1, 1, 0], atomic_dipole=np.ones((3, 6)))
    catalog, _ = imported(tmp_path, entries(fitting={"type": "dipole", "sel_type": [1]}))
    found = run(catalog["frames"], cache=tmp_path / "cache").open()
    assert found.atomic_dipole[0, :, 0].notnull().values.tolist() == [False, True, True, False]


@pytest.mark.slow
def test_a_modifier_refers_to_a_train_stage_and_trains(folder):
    modifier = {"type": "dipole_charge", "model_name": "dw.pb", "model_charge_map": [-8], "sys_charge_map": [6, 1]}
    given = entries(model={"modifier": modifier})
    catalog, report = imported(folder, given)
    assert catalog["charged"].model.model.elements == ("O",) and "model.modifier.model_name" in report["not_honoured"]
    write(folder / "dw.json", json.dumps(entries(fitting={"type": "dipole", "dipole_type": [0], "neuron": [3]})))
    catalog, report = imported(folder, given)
    assert catalog["charged"].model.model.fitting.neuron == (3,) and not report["not_honoured"]
    stages = cli("run", folder / "catalog.yaml", "--json").stages
    assert stages["dipole"]["metrics"]["steps"] == stages["model"]["metrics"]["steps"] == 2
    assert math.isfinite(stages["scores"]["metrics"]["force/rmse"])


@pytest.mark.parametrize(
    ("keys", "options", "temperature", "ln_eps", "backend"),
    [
        ({}, (), 1, 1e-3, "tensorflow"),
        ({"type": "dpa1"}, (), None, 1e-5, "torch"),
        ({"scaling_factor": 4, "attn": 16}, (), 0.125, 1e-5, "torch"),
        ({"type": "se_atten_v2"}, ("--set", "backend=torch"), None, 1e-5, "torch"),
    ],
)
def test_attention_has_the_defaults_of_the_named_backend(folder, keys, options, temperature, ln_eps, backend):
    catalog, report = imported(folder, entries({"type": "se_atten", "sel": 8, **keys}), *options)
    descriptor = catalog["model"].model.descriptor
    assert (descriptor.temperature, descriptor.ln_eps, report["not_honoured"]) == (temperature, ln_eps, {})
    assert f"as deepmd-kit builds it on {backend};" in report["notes"][-1]


@pytest.mark.parametrize(("fitting", "rcond", "notes"), [({}, 1e-3, 1), ({"rcond": 1e-9}, 1e-9, 0)])
def test_a_default_rcond_that_is_not_deepmd_kits_is_noted(folder, fitting, rcond, notes):
    catalog, report = imported(folder, entries(fitting={"neuron": [4], **fitting}))
    assert catalog["model"].model.rcond == rcond
    assert sum("`rcond`" in note for note in report["notes"]) == notes
