"""The life of a potential: training from a catalog, starting again, freezing, compressing, and dynamics."""

import json
import subprocess
import sys
from pathlib import Path

import ase
import numpy as np
import pytest
import safetensors.torch
import torch
import xarray as xr
import yaml
from ase.calculators.fd import calculate_numerical_stress
from ase.calculators.morse import MorsePotential
from ase.md.verlet import VelocityVerlet
from helpers import ROOT, cli, shared, write

from pipeline import Catalog, ConfigError, DataError, PipelineError, run
from stages import Fetch
from stages.atoms import Calculator, Compress, DeviationLog, ModelDeviation

pytestmark = pytest.mark.slow

CATALOG = """
stages:
  frames: {use: fetch, format: deepmd, url: {train: [crystal, cluster], val: [crystal_val, cluster_val]}}
  stats: {use: neighbor_stats, input: frames, rcut: 3.0, sel: "auto:2"}
  lists: {use: neighbor_list, input: stats}
  model:
    use: train
    input: lists
    task: {use: potential, start_pref_v: 0.02, limit_pref_v: 1}
    model: {use: deep_potential, fitting: {neuron: [12, 12]},
            descriptor: {use: se_e2_a, neuron: [4, 8], axis_neuron: 2}}
    optimizer: {use: adam, lr: 0.02}
    scheduler: {use: exponential_decay, floor: 0.1, decay_steps: 10}
    sampler: {use: systems, steps: 60}
    batch_size: 4
    steps: 60
    log_every: 20
    log_validation: 2
    checkpoint: {every_steps: 40}
  frozen: {use: freeze, input: model}
  small: {use: compress, input: frozen}
  scores: {use: evaluate, input: model, split: val}
"""
SHORT = {"stages.model.steps": 2}


def sample(periodic, seed):
    """Eight atoms in a cell, or four alone, with a Morse potential."""
    grid = 1.6 * np.indices((2, 2, 2 if periodic else 1)).reshape(3, -1).T
    coord = grid + np.random.default_rng(seed).normal(0, 0.08, grid.shape)
    atoms = ase.Atoms("OHHO" * (1 + periodic), coord, cell=3.2 * np.eye(3), pbc=periodic)
    atoms.calc = MorsePotential(epsilon=0.3, r0=1.7, rho0=3, rcut1=1.3, rcut2=1.7)
    return atoms


def save_system(folder, frames):
    periodic = frames[0].pbc.all()
    write(folder / "type.raw", " ".join(str("OH".index(name)) for name in frames[0].symbols))
    write(folder / "type_map.raw", "O H")
    arrays = {
        "coord": [atoms.positions for atoms in frames],
        "energy": [atoms.get_potential_energy() - 100 * len(atoms) for atoms in frames],
        "force": [atoms.get_forces() for atoms in frames],
        "atomic_dipole": [0.1 * atoms.get_forces() for atoms in frames],
        "fparam": [atoms.positions[0, :2] for atoms in frames],
        "aparam": [atoms.positions[:, 2] for atoms in frames],
    }
    if periodic:
        arrays["box"] = [atoms.cell.array for atoms in frames]
        arrays["virial"] = [-atoms.get_volume() * atoms.get_stress(voigt=False) for atoms in frames]
    else:
        write(folder / "nopbc", "")
    (folder / "set.000").mkdir()
    for name, values in arrays.items():
        np.save(folder / "set.000" / name, np.reshape(values, (len(frames), -1)))


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    folder = tmp_path_factory.mktemp("potential")
    for name, periodic in (("crystal", True), ("cluster", False)):
        save_system(folder / name, [sample(periodic, seed) for seed in range(10, 22)])
        save_system(folder / f"{name}_val", [sample(periodic, seed) for seed in range(3)])
    return write(folder / "catalog.yaml", CATALOG)


@pytest.fixture(scope="module")
def trained(catalog):
    return cli("run", catalog, "--json").stages


def changed(catalog, settings, stage="model"):
    return run(Catalog.load(catalog, settings)[stage])


def weights(url):
    return safetensors.torch.load_file(f"{url}/model.safetensors")


def errors(calculator, frames, **parameters):
    """The RMSE of energies and of forces, computed apart from `evaluate`."""
    energies, forces = [], []
    for atoms in frames:
        calculator.set(**{name: of(atoms) for name, of in parameters.items()})
        energies.append(calculator.get_potential_energy(atoms) - atoms.get_potential_energy() + 100 * len(atoms))
        forces.append(calculator.get_forces(atoms) - atoms.get_forces())
    return [np.sqrt(np.mean(np.square(values))) for values in (energies, np.concatenate(forces))]


def test_it_learns_and_is_scored_by_system(trained):
    scores, calculator = trained["scores"]["metrics"], Calculator(trained["model"]["url"])
    frames = {name: [sample(name == "crystal", seed) for seed in range(3)] for name in ("crystal", "cluster")}
    everything = [*frames["crystal"], *frames["cluster"]]
    assert [scores["energy/rmse"], scores["force/rmse"]] == pytest.approx(errors(calculator, everything))
    assert scores["force/rmse"] < 0.6 * np.concatenate([atoms.get_forces() for atoms in everything]).std()
    for name, own in frames.items():
        key = f"energy_per_atom/system={name}_val/rmse"
        assert scores[key] == pytest.approx(errors(calculator, own)[0] / len(own[0]))
    stresses = [calculator.get_stress(atoms) - atoms.get_stress() for atoms in frames["crystal"]]
    assert scores["virial/mae"] == pytest.approx(3.2**3 * np.mean(np.abs(stresses) @ [1, 1, 1, 2, 2, 2] / 9))
    assert '"parity":true' in Path(trained["scores"]["url"], "pictures.json").read_text().replace(" ", "")


def test_details_list_each_label_beside_its_prediction_whatever_the_batch(catalog, trained):
    stage = Catalog.load(catalog, {"stages.scores.detail": True})["scores"]
    seen = []
    url, calculator = run(stage, listeners=[seen.append]).url, Calculator(trained["model"]["url"])
    assert [event.total for event in seen if getattr(event, "unit", "") == "batches"] == [1]
    frames = [sample(periodic, seed) for periodic in (True, False) for seed in range(3)]
    forces = [np.hstack([atoms.get_forces(), calculator.get_forces(atoms)]) for atoms in frames]
    np.testing.assert_allclose(np.loadtxt(f"{url}/detail.f.out"), np.concatenate(forces), atol=1e-10)
    energies = [[a.get_potential_energy() / len(a) - 100, calculator.get_potential_energy(a) / len(a)] for a in frames]
    np.testing.assert_allclose(np.loadtxt(f"{url}/detail.e_peratom.out"), energies, atol=1e-10)
    assert np.isnan(np.loadtxt(f"{url}/detail.v.out")).sum(1).tolist() == [0, 0, 0, 9, 9, 9]
    headings = [line for line in Path(url, "detail.e.out").read_text().splitlines() if line.startswith("#")]
    assert headings == [f"# {catalog.parent}/{name}_val: data_e pred_e" for name in ("crystal", "cluster")]


def test_the_systems_are_shown_and_the_resolved_catalog_has_the_slots(catalog, trained):
    reply = cli("run", catalog, "model", "--set", "stages.model.steps=1", "--set", "stages.model.batch_size=auto:16")
    rows = [line.split() for line in reply.err.splitlines() if line.startswith("  ")]
    assert rows == [
        ["system", "atoms", "frames", "batch", "batches", "probability"],
        [f"{catalog.parent}/crystal", "8", "12", "2", "6", "0.6667"],
        [f"{catalog.parent}/cluster", "4", "12", "4", "3", "0.3333"],
    ]
    resolved = yaml.safe_load(Path(trained["model"]["url"], "catalog.yaml").read_text())["stages"]
    assert resolved["stats"]["sel"] == [trained["stats"]["metrics"][f"sel/{name}"] for name in "OH"]


def test_labels_that_only_held_out_systems_have_are_refused(catalog, trained):
    task = {
        "use": "potential",
        "start_pref_v": 1,
        **{f"{end}_pref_{of}": 0 for end in ("start", "limit") for of in "ef"},
    }
    url = {"train": str(catalog.parent / "cluster"), "val": str(catalog.parent / "crystal_val")}
    with pytest.raises(ConfigError, match=r"labels \['virial'\], and the training frames have \['energy', 'force'\]"):
        changed(catalog, {"stages.frames.url": url, "stages.model.task": task, "stages.stats.sel": [30, 30]})


def test_the_deviation_of_a_sweep_picks_frames_to_label(catalog, trained, tmp_path):
    more = """
      held_out: {use: fetch, format: deepmd, url: [crystal_val, cluster_val]}
      doubt: {use: model_deviation, input: held_out, models: ["model[*]"]}
    """
    text = CATALOG.replace("steps: 60", "steps: 2").replace("log_every", "sweep: {seed: [0, 1, 2]}\n    log_every")
    file = write(catalog.with_name("swept.yaml"), text + more.replace("\n    ", "\n"))
    result = run(Catalog.load(file)["doubt"])
    models = [result.stages[f"model[seed={seed}]"].url for seed in range(3)]
    frames, expected = [sample(periodic, seed) for periodic in (True, False) for seed in range(3)], []
    calculators = list(map(Calculator, models))
    for atoms in frames:
        forces = np.array([own.get_forces(atoms) for own in calculators])
        each = np.sqrt(np.square(forces - forces.mean(0)).sum(2).mean(0))
        energy = np.std([own.get_potential_energy(atoms) for own in calculators]) / len(atoms)
        virial = np.std([own.get_stress(atoms) for own in calculators], 0)
        virial = virial[[0, 1, 2, 3, 3, 4, 4, 5, 5]] * atoms.get_volume() / len(atoms)
        of_virial = [virial.max(), virial.min(), np.linalg.norm(virial) / 3]
        expected.append([len(expected) % 3, *of_virial, each.max(), each.min(), each.mean(), energy])
    np.testing.assert_allclose(np.loadtxt(f"{result.url}/model_devi.out"), expected, rtol=1e-5, atol=1e-12)

    largest = np.array(expected)[:, 4]
    order = np.argsort(largest)
    trust = [largest[order[:2]].mean(), largest[order[-2:]].mean()]
    picked = changed(file, {"stages.doubt.trust": trust}, "doubt")
    assert [picked.metrics[name] for name in ("accurate", "candidates", "failed")] == [1, 4, 1]
    written = run(Fetch(url=f"{picked.url}/candidates", format="deepmd"), cache=tmp_path).open()
    for row, number in enumerate(sorted(order[1:-1])):
        np.testing.assert_array_equal(written.coord[row, : len(frames[number])], frames[number].positions)
        assert written.periodic[row] == (number < 3)
    assert changed(file, {"stages.doubt.trust": trust, "stages.doubt.limit": 2}, "doubt").metrics["chosen"] == 2
    with pytest.raises(PipelineError, match="at least two models"):
        Catalog.load(file, {"stages.doubt.models": ["model[seed=0]"]})

    atoms = sample(True, 0)
    atoms.calc = Calculator(models)
    np.testing.assert_array_equal(atoms.get_forces(), calculators[0].get_forces(atoms))
    dynamics = VelocityVerlet(atoms, 0.2 * ase.units.fs)
    dynamics.attach(log := DeviationLog(dynamics, tmp_path / "model_devi.out", trust=(0, 100)), interval=2)
    dynamics.run(4)
    table = np.genfromtxt(tmp_path / "model_devi.out", names=True)
    assert table["step"].tolist() == [own.info["step"] for own in log.candidates] == [0, 2, 4]
    assert list(table[0]) == pytest.approx(expected[0], rel=1e-5)


def test_a_slab_among_the_candidates_gives_a_warning(trained, tmp_path):
    slab = sample(True, 0)
    slab.pbc = [True, True, False]
    slab.write(tmp_path / "slab.xyz")
    frames, models = Fetch(url=tmp_path / "slab.xyz", format="extxyz"), [trained[n]["url"] for n in ("model", "small")]
    with pytest.warns(UserWarning, match="written as periodic along all three"):
        run(ModelDeviation(input=frames, models=models, trust=(0, 1)), cache=tmp_path / "cache")


def test_the_deviation_of_a_crystal_without_its_box_is_refused(catalog, trained, tmp_path):
    frames = Fetch(url=catalog.parent / "crystal_val", format="deepmd", variables=["coord", "type", "periodic"])
    with pytest.raises(ConfigError, match="the data has no `box`"):
        run(ModelDeviation(input=frames, models=[trained[name]["url"] for name in ("model", "small")]), cache=tmp_path)


def test_the_deviation_takes_types_and_a_cell_that_all_frames_share(trained, tmp_path):
    frames = [sample(True, seed) for seed in range(3)]
    data = xr.Dataset(
        {
            "coord": (("frame", "atom", "xyz"), [atoms.positions for atoms in frames]),
            "type": ("atom", [0, 1, 1, 0] * 2, {"classes": ["O", "H"]}),
            "box": (("vector", "xyz"), frames[0].cell.array),
        }
    )
    models = [trained[name]["url"] for name in ("model", "small")]
    result = run(ModelDeviation(input=data, models=models, trust=(0, 1)), cache=tmp_path)
    assert np.loadtxt(f"{result.url}/model_devi.out")[:, 0].tolist() == [0, 1, 2]
    np.testing.assert_array_equal(
        np.load(f"{result.url}/candidates/000/set.000/box.npy"), [data.box.values.ravel()] * 3
    )


def test_lcurve_has_deepmds_columns(trained):
    file = Path(trained["model"]["url"], "lcurve.out")
    titles = "step rmse_val rmse_trn rmse_e_val rmse_e_trn rmse_f_val rmse_f_trn rmse_v_val rmse_v_trn lr"
    assert file.read_text().splitlines()[0].split() == ["#", *titles.split()]
    curve = np.genfromtxt(file, names=True)
    assert curve["step"].tolist() == [20, 40, 60]
    assert curve["lr"] == pytest.approx(0.02 * 0.1 ** (np.array([10, 30, 50]) / 60), rel=1e-3)
    assert curve["rmse_f_val"][-1] == pytest.approx(trained["model"]["metrics"]["val/force_mse"] ** 0.5, rel=1e-3)


def test_a_restart_ends_where_the_whole_run_does(catalog, trained, tmp_path):
    class Crash(Exception):
        pass

    def crash(event):
        if type(event).__name__ == "CheckpointSaved":
            raise Crash

    stage = Catalog.load(catalog)["model"]
    with pytest.raises((Crash, PipelineError)):
        run(stage, cache=tmp_path, listeners=[crash])
    again, whole = run(stage, cache=tmp_path).url, trained["model"]["url"]
    assert json.loads(Path(again, "run.json").read_text())["resumed_from"] == 40
    torch.testing.assert_close(weights(again), weights(whole), rtol=0, atol=0)
    assert Path(again, "lcurve.out").read_text() == Path(whole, "lcurve.out").read_text()


def test_two_ranks_train_the_same_model(catalog, tmp_path):
    stages = [Catalog.load(catalog, {**SHORT, "stages.model.resources": {"ranks": n}})["model"] for n in (1, 2)]
    one, two = (weights(run(stage, cache=tmp_path / str(i)).url) for i, stage in enumerate(stages))
    torch.testing.assert_close(one, two, rtol=0, atol=1e-7)


@pytest.mark.parametrize("source", ["checkpoint", "frozen", "small"])
def test_a_start_from_weights_keeps_their_statistics(catalog, trained, source):
    last = next(catalog.parent.glob(".pipeline/checkpoints/*/*/step-000000060"))
    start = str(last) if source == "checkpoint" else f"{trained[source]['url']}/model.safetensors"
    other = {"stages.frames.url": str(catalog.parent / "cluster")}
    other["stages.stats.sel"] = [trained["stats"]["metrics"][f"sel/{name}"] for name in "OH"]
    found = changed(catalog, {**SHORT, **other, "stages.model.init_from": start, "stages.model.optimizer.lr": 0})
    assert found.metrics["steps"] == 2
    atoms = sample(True, 0)
    expected = Calculator(trained["model"]["url"]).get_potential_energy(atoms)
    assert Calculator(found.url).get_potential_energy(atoms) == pytest.approx(expected, abs=1e-7)


def test_other_slots_than_the_weights_had_and_a_term_without_labels_warn(catalog, trained):
    settings = {
        "stages.frames.url": str(catalog.parent / "cluster"),
        "stages.model.init_from": trained["frozen"]["url"],
    }
    with pytest.warns(UserWarning) as caught:
        changed(catalog, {**SHORT, **settings})
    sel, said = [trained["stats"]["metrics"][f"sel/{name}"] for name in "OH"], str([str(w.message) for w in caught])
    assert f"were trained with `rcut: 3, sel: {sel}`" in said and "no system has virial," in said


def test_weights_for_other_types_are_refused(catalog, trained):
    swapped = {"stages.frames.format": {"use": "deepmd", "type_map": ["H", "O"]}}
    with pytest.raises(ConfigError, match=r"weights are for the types \['O', 'H'\]"):
        changed(catalog, {**SHORT, **swapped, "stages.model.init_from": trained["frozen"]["url"]})


def test_a_frozen_file_alone_is_compressed_once(catalog, trained, tmp_path):
    file = tmp_path / "morse.safetensors"
    file.write_bytes(Path(trained["frozen"]["url"], "model.safetensors").read_bytes())
    small, atoms = run(Compress(input=file), cache=tmp_path).url, sample(True, 0).repeat(3)
    expected = Calculator(trained["model"]["url"]).get_forces(atoms)
    np.testing.assert_array_equal(Calculator(file).get_forces(atoms), expected)
    np.testing.assert_allclose(Calculator(small).get_forces(atoms), expected, rtol=0, atol=1e-6)
    scored = changed(catalog, {"stages.scores.input": "small"}, "scores").metrics
    assert scored["force/rmse"] == pytest.approx(trained["scores"]["metrics"]["force/rmse"], abs=1e-7)
    with pytest.raises(ConfigError, match="compressed already"):
        run(Compress(input=small), cache=tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(DataError, match=r"morse.safetensors is damaged"):
        Calculator(file)
    with pytest.raises(ConfigError, match="holds weights alone"):
        Calculator(f"{trained['model']['url']}/model.safetensors")


def test_dynamics_conserve_energy(trained):
    atoms = sample(True, 1)
    atoms.calc = Calculator(trained["small"]["url"])
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), rtol=0, atol=1e-7)
    assert atoms.get_potential_energies().sum() == pytest.approx(atoms.get_potential_energy())
    dynamics, energies = VelocityVerlet(atoms, 0.2 * ase.units.fs), []
    dynamics.attach(lambda: energies.append((atoms.get_kinetic_energy(), atoms.get_total_energy())))
    dynamics.run(60)
    kinetic, total = np.ptp(energies, axis=0)
    assert kinetic > 0.01
    assert total < 1e-3 * kinetic
    atoms.set_cell(0.6 * atoms.cell, scale_atoms=True)
    with pytest.warns(UserWarning, match="slots, which were enough for the training frames"):
        atoms.get_forces()
    with pytest.raises(DataError, match="an atom of N, and the model knows only O, H"):
        atoms.calc.get_forces(ase.Atoms("N"))


def test_a_modifier_is_subtracted_for_training_and_added_back(catalog):
    more = """
      crystals: {use: fetch, format: deepmd, url: {train: crystal, val: crystal_val}}
      near: {use: neighbor_stats, input: crystals, rcut: 2.8, sel: 24, by_type: false}
      near_lists: {use: neighbor_list, input: near}
      dipoles:
        use: train
        input: near_lists
        task: dipole
        model: {use: deep_dipole, elements: [O], descriptor: {use: se_atten_v2, neuron: [4], attn: 4}}
        batch_size: 2
        steps: 2
      dipole_scores: {use: evaluate, input: dipoles, split: val}
      charged: {use: dipole_charge, input: crystals, model: dipoles,
                sys_charge_map: [6, 1], model_charge_map: [-7], ewald_beta: 1}
    """
    text = CATALOG.replace("input: frames", "input: charged").replace("steps: 60", "steps: 2")
    text = text.replace("deep_potential,", "deep_potential, numb_fparam: 2, numb_aparam: 1,")
    file = write(catalog.with_name("charged.yaml"), text + more.replace("\n    ", "\n"))
    stages, frames = (
        cli("run", file, "scores", "small", "dipole_scores", "--json").stages,
        [sample(True, i) for i in range(3)],
    )
    scores, calculator = stages["scores"]["metrics"], Calculator(f"{stages['small']['url']}/model.safetensors")
    with pytest.raises(ConfigError, match="takes 2 values of `fparam`, not 0"):
        calculator.get_forces(frames[0])
    found = errors(calculator, frames, fparam=lambda a: a.positions[0, :2], aparam=lambda a: a.positions[:, 2])
    assert [scores["energy/rmse"], scores["force/rmse"]] == pytest.approx(found, rel=1e-6)
    assert stages["model"]["metrics"]["val/energy_mse"] ** 0.5 == pytest.approx(found[0] / 8, rel=1e-6)
    dipoles = Calculator(stages["dipoles"]["url"])
    missed = [(dipoles.get_property("dipoles", a) - 0.1 * a.get_forces())[a.symbols == "O"] for a in frames]
    assert stages["dipole_scores"]["metrics"]["atomic_dipole/mae"] == pytest.approx(np.abs(missed).mean())
    with pytest.raises(PipelineError, match="`model_charge_map` has 2 charges"):
        changed(file, {"stages.charged.model_charge_map": [-7, 1]}, "charged")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.model.descriptor=se_atten", "attention mixes an atom's neighbours"),
        ("model.model.descriptor.neighbors=far", "the data has no list 'far'"),
        ("stats.by_type=false", "set `by_type: true`"),
        ("model.model.descriptor.rcut_smth=3", "the list ends at 3.0"),
        ("model.model.descriptor.axis_neuron=9", "the embedding has 8 columns"),
        ("model.model.atom_ener={N: 1}", "the data has no element 'N'"),
        ("model.model.numb_fparam=1", "set `numb_fparam: 2`"),
        ("model.task=dipole", "this model is for the task `potential`"),
        ("model.input=stats", "the data has no neighbour lists"),
        ("frames.variables=[coord, type, box]", "the loss needs one of the labels"),
    ],
)
def test_mistakes_are_named(catalog, setting, message):
    reply = cli("run", catalog, "model", "--set", f"stages.{setting}")
    assert reply.status == 2
    assert message in reply.err


def test_the_water_catalog_has_deepmd_kits_energy_bias(cache):
    small = {"stats.rcut": 2, "model.steps": 1, "model.resources": None, "model.validation": None}
    small["model.model"] = {"use": "deep_potential", "stat_frames": 160, "fitting": {"neuron": [2]}}
    settings = {"data": str(shared("data/deepmd/water")), **{f"stages.{k}": value for k, value in small.items()}}
    url = run(Catalog.load(ROOT / "catalogs/water.yaml", settings)["model"], cache=cache).url
    bias = json.loads(Path(url, "model.json").read_text())["spec"]["extras"]["statistics"]["energy_bias"]
    assert bias == pytest.approx([-93.57379624684653, -187.14759249369305], abs=1e-9)  # deepmd-kit 3.2.0


def test_planning_does_not_import_torch(catalog, trained):
    code = "import sys, pipeline as p; p.plan(p.Catalog.load(sys.argv[1])['small']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, catalog]).returncode == 0
