"""The mathematics of atomistic models: against deepmd-kit's figures, their symmetries, and finite differences."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ROOT
from scipy.spatial.transform import Rotation

from pipeline import DataError, Model, Spec, Step
from stages.atoms import Dipole, ExponentialDecay, Neighborhood, Potential
from stages.atoms.charges import Charges
from stages.atoms.frames import Configuration
from stages.atoms.frozen import Frozen, Modifier
from stages.atoms.networks import series
from stages.atoms.networks.ewald import reciprocal_energy
from stages.atoms.networks.geometry import Atoms
from stages.atoms.networks.tables import tabulate

KIT = json.loads((ROOT / "tests/data/deepmd_kit.json").read_text())
ENERGY_MODELS = ["two sides, with parameters", "se_e2_r", "se_atten", "se_atten_v2", "hybrid"]
PARAMETERS = {"fparam": np.array([0.3]), "aparam": np.arange(12).reshape(6, 2) / 10}
SIX = Configuration(np.array(KIT["coord"]), ["OH"[t] for t in KIT["types"]], np.array(KIT["box"]), True, PARAMETERS)


def spec_for(sel=(3, 5), **statistics):
    lists = [
        Neighborhood("neighbors", 3.0, ("O", "H"), sel, min_distance=0.8),
        Neighborhood("together", 3.0, ("O", "H"), (sum(sel),), by_type=False),
    ]
    extras = {"type_map": ["O", "H"], "neighbors": {own.name: own.as_dict() for own in lists}}
    return Spec([], [], {}, {**extras, "statistics": {"type_map": ["O", "H"], **statistics}})


def known_model(name, sel=(3, 5), **changes):
    case = KIT["models"][name]
    recipe = Model.model_validate({**case["model"], **changes})
    scales = {name: [[0.0] * count, [1.0] * count] for name, count in getattr(recipe, "parameters", {}).items()}
    spec = spec_for(sel, matrices=[KIT] * len(recipe.descriptor.parts), energy_bias=case["energy_bias"], **scales)
    module = recipe.build(spec).eval()
    module.load_state_dict({name: torch.tensor(own, dtype=torch.float64) for name, own in case["weights"].items()})
    return Frozen(case["model"], recipe, spec, module, "")


def crowd(side=6, seed=0):
    """Enough atoms for the embeddings to be taken as series."""
    rng = np.random.default_rng(seed)
    coord = 1.5 * np.indices((side,) * 3).reshape(3, -1).T + rng.uniform(-0.3, 0.3, (side**3, 3))
    parameters = {"fparam": np.array([0.3]), "aparam": rng.normal(size=(side**3, 2))}
    return Configuration(coord, rng.choice(["O", "H"], side**3).tolist(), 1.5 * side * np.eye(3), True, parameters)


def assert_close(found, expected, tolerance):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance, err_msg=name)


def assert_derivatives(function, atoms, h=1e-5):
    """Along a random displacement and a random strain."""
    found, rng = function(atoms), np.random.default_rng(1)
    move, strain = rng.normal(size=atoms.coord.shape), rng.normal(size=(3, 3))

    def energy(move, strain):
        deform = np.eye(3) + strain
        return function(replace(atoms, coord=(atoms.coord + move) @ deform, box=atoms.box @ deform))["energy"]

    for work, (dx, de) in ((found["force"] * move, (h * move, 0)), (found["virial"] * strain, (0, h * strain))):
        assert abs(work.sum()) > 1e-5
        assert work.sum() == pytest.approx((energy(-dx, -de) - energy(dx, de)) / (2 * h), rel=2e-6)


@pytest.mark.parametrize("name", KIT["models"])
def test_models_equal_deepmd_kits(name):
    case, model = KIT["models"][name], known_model(name)
    atoms = SIX if case["periodic"] else replace(SIX, box=None)
    assert_close(model(atoms), case["expected"], 1e-10)
    if "descriptor_atom_0" in case:
        features = model.module.descriptor(Atoms(model.batch(atoms), [0, 1]))[0].invariant[0]
        np.testing.assert_allclose(features.detach(), case["descriptor_atom_0"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", [*ENERGY_MODELS, "dipole"])
def test_results_follow_translation_rotation_and_permutation(name):
    model, turn = known_model(name), Rotation.random(random_state=0).as_matrix()
    order, before = np.array([4, 2, 0, 5, 3, 1]), known_model(name)(SIX)
    parameters = {**PARAMETERS, "aparam": PARAMETERS["aparam"][order]}
    coord = (SIX.coord[order] + np.array([7.3, -11.0, 0.4])) @ turn
    after = model(Configuration(coord, [SIX.elements[i] for i in order], SIX.box @ turn, True, parameters))
    if name == "dipole":
        expected = {"atomic_dipole": before["atomic_dipole"][order] @ turn, "dipole": before["dipole"] @ turn}
    else:
        virial = turn.T @ before["virial"] @ turn
        expected = {"energy": before["energy"], "force": before["force"][order] @ turn, "virial": virial}
    assert_close(after, expected, 1e-11)


@pytest.mark.parametrize("name", ENERGY_MODELS)
def test_forces_and_virials_are_the_energys_derivatives(name):
    model = known_model(name, sel=(30, 40))
    assert_derivatives(model, replace(SIX, box=np.array([[2.7, 0, 0], [0.4, 5.5, 0], [0, 0.3, 6]])))  # own images
    if "atten" not in name:
        assert_derivatives(model, crowd())


@pytest.mark.parametrize("name", ["two sides, with parameters", "hybrid"])
def test_series_give_the_networks_results_and_gradients(name, monkeypatch):
    model, expand, taken = known_model(name, sel=(30, 30)), series.expand, []
    batch = model.batch(crowd())

    def results(expansion):
        monkeypatch.setattr(series, "expand", expansion)
        found = model.module.train()(batch)
        loss = sum(values.square().mean() for values in found.values())
        return [*found.values(), *torch.autograd.grad(loss, list(model.module.parameters()))]

    fast = results(lambda *given: taken.append(expand(*given)) or taken[-1])
    assert taken and all(taken)
    for ours, direct in zip(fast, results(lambda *_: None), strict=True):
        assert (ours - direct).abs().max() <= 1e-9 * direct.abs().max()


def test_a_network_with_kinks_is_not_taken_as_a_series():
    assert series.expand(torch.nn.ReLU(), torch.linspace(-1, 3, 10_000, dtype=torch.float64).view(100, 100)) is None


@pytest.mark.parametrize("name", ["hybrid", "se_atten", "se_atten_v2", "dipole"])
def test_padding_and_other_frames_change_nothing(name):
    model = known_model(name)
    frames = [SIX, Configuration(SIX.coord[:2], ["H", "H"], None), Configuration(SIX.coord[:1], ["O"], None)]
    alone, batch = [model.batch(frame) for frame in frames], {}
    for key in alone[0].keys() - PARAMETERS.keys():
        batch[key] = torch.full_like(alone[0][key], np.nan if key in ("coord", "box") else -1).repeat_interleave(3, 0)
        for row, own in enumerate(alone):
            if key in own:
                batch[key][row, : own[key].shape[1]] = own[key][0]
    found = model.module.train()(batch)
    for row, frame in enumerate(frames):
        for key, values in known_model(name)(frame).items():
            part = found[key][row].detach().double().numpy()
            np.testing.assert_allclose(part[: len(values)] if values.ndim else part, values, rtol=0, atol=1e-12)
    sum(values.square().sum() for values in found.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.module.parameters())


def test_float32_networks_keep_energies_in_float64():
    exact, single = (known_model("hybrid", (30, 30), precision=precision) for precision in ("float64", "float32"))
    for model in (exact, single):
        model.module._bias -= 1e4
    assert next(single.module.parameters()).dtype == torch.float32
    assert_close(single(crowd()), exact(crowd()), 2e-4)


@pytest.mark.parametrize("name", ["two sides, with parameters", "excluded types", "hybrid", "dipole"])
def test_tables_give_the_networks_results(name):
    model = known_model(name, sel=(30, 30))
    small = copy.deepcopy(model)
    assert tabulate(small.module, 0.01, 5)["table_error"] < 1e-8
    assert not any("embeddings" in key for key in small.module.state_dict())
    assert_close(small(crowd()), model(crowd()), 1e-7)
    near, crushed = (replace(SIX, coord=np.vstack([SIX.coord[1] + [d, 0, 0], SIX.coord[1:]])) for d in (0.4, 0.1))
    assert_close(small(near), model(near), 1e-6)
    with pytest.raises(DataError, match="closer than the compressed model's tables reach"):
        small(crushed)


def test_statistics_count_empty_slots_and_fit_the_energies():
    recipe = Model.model_validate({"use": "deep_potential", "stat_frames": 1, "numb_fparam": 1})
    model, batches = known_model("se_e2_r"), []
    systems = [(["O", "H"], 1.0, -7.0), (["H", "H"], 2.0, -4.0), (["O", "O"], 0.6, 1e3)]
    for number, (elements, length, energy) in enumerate(systems):
        pair = Configuration(
            np.array([[0, 0, 0], [0, length, 0]]), elements, None, True, {"fparam": np.array([length])}
        )
        labels = {"energy": torch.tensor([energy]), "group": torch.tensor([number % 2])}
        batches.append({**model.batch(pair), **labels})
    found = recipe.calibrate(spec_for(), iter(batches)).extras["statistics"]
    s1, s2 = 0.94208, 0.31744 / 2  # u is 0.2 and 0.6
    slots = [np.pad([s1], (0, 7)), np.pad([s1, s2, s2], (0, 21))]
    assert [row[0] for row in found["matrices"][0]["mean"]] == pytest.approx([own.mean() for own in slots])
    std = [[own.std(), *[np.sqrt(np.mean(own**2) / 3)] * 3] for own in slots]
    np.testing.assert_allclose(found["matrices"][0]["std"], std)
    assert found["energy_bias"] == pytest.approx([-5, -2])
    assert found["fparam"] == [[1.5], [0.5]]
    fixed = recipe.model_copy(update={"atom_ener": {"H": -1.0}}).calibrate(spec_for(), iter(batches))
    assert fixed.extras["statistics"]["energy_bias"] == pytest.approx([-6, -1])


def tensors(values):
    shapes = {"energy": (-1,), "force": (2, -1, 3), "virial": (-1, 3, 3)}
    found = {name: torch.tensor(own, dtype=torch.float64) for name, own in values.items()}
    return {name: own.reshape(shapes.get(name, own.shape)) for name, own in found.items()}


@pytest.mark.parametrize("case", KIT["energy_loss"]["cases"])
def test_the_loss_equals_deepmd_kits(case):
    known = KIT["energy_loss"]
    task = Potential(**{name: value for name, value in known.items() if "pref" in name})
    batch = {**tensors(known["label"]), "type": torch.zeros(2, 2)}
    batch["virial"] *= 1 if case["has_virial_label"] else np.nan
    step = Step(spec_for(), rate=case["lr"] / known["start_lr"])
    total, count, figures = task.training_step(lambda *_, **__: tensors(known["prediction"]), batch, step)
    assert float(total / count) == pytest.approx(case["loss"], rel=1e-12)
    for name, key in (("energy_mse", "rmse_e"), ("force_mse", "rmse_f")):
        assert float(figures[name][0] / figures[name][1]) ** 0.5 == pytest.approx(case[key], rel=1e-12)
    assert figures["virial_mse"][1] == 2 * case["has_virial_label"]


def test_the_other_terms_of_the_loss():
    nan, off = np.nan, {f"{end}_pref_{term}": 0 for end in ("start", "limit") for term in "ef"}
    found = tensors({"energy": [0, 0], "force": np.zeros((2, 2, 3)), "atom_ener": [[1, 2], [3, 0]]})
    labels = {"force": [[3, 4, 0], [0, 0, 1], [2, 0, 0], [nan] * 3], "atom_pref": [[1, 0], [nan, nan]]}
    batch = {**tensors({**labels, "atom_ener": [[0, 0], [1, nan]]}), "type": torch.tensor([[0, 0], [0, -1]])}

    def loss(more=None, **fields):
        task, given = Potential(**{**off, **fields}), {**batch, **(more or {})}
        return float(task.training_step(lambda *_, **__: found, given, Step(spec_for()))[0])

    assert loss(start_pref_ae=2) == pytest.approx(2 * (5 / 2 + 4))
    assert loss(start_pref_pf=1) == pytest.approx(25 / 6)
    assert loss(start_pref_f=1, relative_f=1) == pytest.approx((25 / 36 + 1 / 4) / 6 + 4 / 9 / 3)
    assert loss({"modifier_force": batch["force"] / 2}, start_pref_f=1) == pytest.approx((26 / 6 + 4 / 3) / 4)

    dipoles = tensors({"atomic_dipole": [[[1, 0, 0], [0, 0, 0]]], "dipole": [[1, 0, 0]]})
    batch = tensors({"atomic_dipole": [[[0, 2, 0], [9, 9, 9]]], "dipole": [[4, 0, 0]], "type": [[0, 1]]})
    found = {**dipoles, "selected": torch.tensor([[True, False]])}
    total = Dipole(pref=2, pref_atomic=3).training_step(lambda _: found, batch, Step(spec_for()))[0]
    assert float(total) == pytest.approx(3 * 5 / 3 + 2 * 9 / 3)


@pytest.mark.parametrize("case", KIT["learning_rate"]["cases"])
def test_the_rate_decays_as_in_deepmd_kit(case):
    schedule = ExponentialDecay(floor=case["stop_lr"] / case["start_lr"], decay_steps=case["decay_steps"])
    built = schedule.build(torch.optim.SGD([torch.zeros(1)], case["start_lr"]), case["numb_steps"])
    rates = [case["start_lr"] * built.lr_lambdas[0](step) for step in case["steps"]]
    assert rates == pytest.approx(case["lr"], rel=1e-12)


@pytest.mark.parametrize("case", KIT["ewald_reciprocal"]["cases"])
def test_the_ewald_sum_equals_deepmd_kits(case):
    known = tensors({name: KIT["ewald_reciprocal"][name] for name in ("coord", "charge", "box_rows")})
    coord, strain = known["coord"].requires_grad_(), torch.eye(3, dtype=torch.float64, requires_grad=True)
    box = known["box_rows"] @ strain
    energy = reciprocal_energy(coord @ strain, known["charge"], box, case["ewald_beta"], case["ewald_h"])
    force, virial = torch.autograd.grad(-energy, [coord, strain])
    found = {"energy": energy.detach(), "force": force, "virial": virial}
    assert_close(found, {name: case[name] for name in found}, 1e-9)


def test_the_modifier_differentiates_through_the_dipoles():
    dipoles = known_model("dipole")
    modifier = Modifier(dipoles, Charges(sys_charge_map=[6, 1], model_charge_map=[-4, -2], ewald_h=0.9, ewald_beta=0.8))
    sites = np.vstack([SIX.coord, SIX.coord + dipoles(SIX)["atomic_dipole"]])
    charge = np.array([[6.0, 1], [-4, -2]])[:, KIT["types"]].ravel()
    expected = reciprocal_energy(*map(torch.tensor, (sites, charge, SIX.box)), 0.8, 0.9)
    assert modifier(SIX)["energy"] == pytest.approx(float(expected), rel=1e-12)
    assert_derivatives(modifier, SIX)
    with pytest.raises(DataError, match="repeats in all three directions"):
        modifier(replace(SIX, periodic=[True, True, False]))
