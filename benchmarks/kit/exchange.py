"""Do deepmd-kit and LAMMPS give our values, and we theirs?

`models` has deepmd-kit train a small model of each kind, and loads its `.dp` file here. Then it imports the same
input, trains it here, exports it, and has both of deepmd-kit's backends evaluate that. `dynamics` trains the water
model of `benchmarks.atoms`, and runs it from one start in LAMMPS and in ASE.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.atoms import add_places, reference, validation_frames, water_in
from benchmarks.kit import cases
from pipeline import Catalog, Storage, run
from stages import Export
from stages.atoms.frames import Configuration
from stages.atoms.importing.importer import DeePMDInput

TOLERANCE = 1e-8
BACKENDS = ("torch", "tensorflow")
TRAINING_STEPS, DYNAMICS_STEPS, FEMTOSECONDS, KELVIN = 1000, 1000, 0.5, 330
TORCH_STEPS = 10
"""The long run is on TensorFlow, which is faster. A short one on torch must follow it."""
LAMMPS = f"""
units metal
read_data water.data
pair_style deepmd ${{model}}
pair_coeff * * O H
neigh_modify every 1 delay 0 check yes
fix dynamics all nve
variable potential equal pe
variable total equal etotal
fix energies all print 1 "$(v_potential:%.10f) $(v_total:%.10f)" file energies.txt screen no
timestep {FEMTOSECONDS / 1000}
run ${{steps}}
"""


def call_peer(environment: Path, folder: Path, *arguments: str) -> None:
    command = [str(environment / "bin/python"), str(Path(__file__).with_name("peer.py")), *arguments]
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "NUM_WORKERS": "0"}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"deepmd-kit failed in `{' '.join(arguments)}`:\n{(done.stdout + done.stderr)[-3000:]}")


def difference(model: Path, values: Path) -> float | str:
    """The largest between our energy, forces and virial, or dipoles, and deepmd-kit's; or why it has none."""
    from stages.atoms.frozen import Frozen

    theirs = json.loads(values.read_text())
    if "error" in theirs:
        return str(theirs["error"])
    frame, elements = cases.frame(0), [cases.TYPE_MAP[kind] for kind in cases.TYPES]
    atoms = Configuration(frame.pop("coord"), elements, frame.pop("box"), True, frame)
    ours = Frozen.read(Storage(), str(model))(atoms)
    return max(float(np.abs(ours[name].ravel() - own).max()) for name, own in theirs.items())


def train_here(folder: Path, name: str) -> tuple[Path, list[str]]:
    """The folder of a case's model, and the backends that its export is for."""
    imported = DeePMDInput(backend=name.partition("-")[0]).convert(folder / f"{name}.json")
    (catalog := folder / f"{name}.yaml").write_text(json.dumps({"vars": imported.vars, "stages": imported.stages}))
    model = Catalog.load(catalog)["model"]
    with warnings.catch_warnings(action="ignore"):
        exported = run(Export(input=model, format="deepmd"), cache=folder / "cache")
    shutil.copy(f"{exported.url}/model.dp", folder / f"ours-{name}.dp")
    return Path(run(model, cache=folder / "cache").url), exported.details["backends"]


def compare_models(folder: Path, peer: Path) -> bool:
    cases.prepare(folder)
    ours = {name: train_here(folder, name) for name in cases.CASES}
    for backend in BACKENDS:
        wanted = [f"ours-{name}.dp" for name, (_, backends) in ours.items() if backend in backends]
        call_peer(peer, folder, "train", backend, *(f"{n}.json" for n in cases.CASES if n.startswith(backend)))
        call_peer(peer, folder, "evaluate", backend, *wanted)
    call_peer(peer, folder, "local_frames")
    print("| Model | Theirs, here | Ours, on torch | Ours, on TensorFlow |\n|---|---|---|---|")
    found: list[float | str] = []
    for name, (model, backends) in ours.items():
        row = {"theirs": difference(folder / f"{name}.dp", folder / f"{name}.{name.partition('-')[0]}.values")}
        row |= {backend: difference(model, folder / f"ours-{name}.{backend}.values") for backend in backends}
        cells = [row.get(column, "not for it") for column in ("theirs", *BACKENDS)]
        print(f"| {name} | {' | '.join(own if isinstance(own, str) else f'{own:.0e}' for own in cells)} |")
        found += row.values()
    return all(isinstance(own, float) and own <= TOLERANCE for own in found)


def save_for_tests(folder: Path, target: Path) -> None:
    """All that deepmd-kit wrote of its own models."""
    names = ["local_frames.values"]
    names += [f"{name}.{ending}" for name in cases.CASES for ending in ("dp", f"{name.partition('-')[0]}.values")]
    with zipfile.ZipFile(target, "w", zipfile.ZIP_LZMA) as archive:
        for name in names:
            archive.write(folder / name, name)


def starting_water(water: Path) -> Any:
    import ase
    from ase.md.velocitydistribution import Stationary, thermalize_momenta

    first = validation_frames(water)[0]
    atoms = ase.Atoms(first.elements, first.coord, cell=first.box, pbc=True)
    atoms.wrap()
    thermalize_momenta(atoms, KELVIN, rng=np.random.default_rng(0))
    Stationary(atoms)
    return atoms


def in_lammps(atoms: Any, model: str, folder: Path, peer: Path, converted: str, steps: int) -> Any:
    """The potential and the total energy of each step."""
    shutil.copy(f"{model}/model.dp", folder)
    atoms.write(folder / "water.data", format="lammps-data", specorder=["O", "H"], masses=True, velocities=True)
    (folder / "in.lammps").write_text(LAMMPS)
    call_peer(peer, folder, "lammps", converted, str(steps))
    return np.loadtxt(folder / "energies.txt")


def in_ase(atoms: Any, model: str) -> Any:
    import ase.units
    from ase.md.verlet import VelocityVerlet

    from stages.atoms import Calculator

    atoms.calc, energies = Calculator(model), []
    dynamics = VelocityVerlet(atoms, FEMTOSECONDS * ase.units.fs)
    dynamics.attach(lambda: energies.append((atoms.get_potential_energy(), atoms.get_total_energy())))
    dynamics.run(DYNAMICS_STEPS)
    return np.array(energies)


def report_dynamics(runs: dict[str, Any], atoms: int) -> bool:
    print("| Program | Potential energy at the start, eV | Drift, µeV an atom and ps | Spread, µeV an atom |")
    print("|---|---|---|---|")
    spreads = []
    for name, energies in runs.items():
        total = (energies[:, 1] - energies[0, 1]) / atoms * 1e6
        drift = np.polyfit(np.arange(len(total)) * FEMTOSECONDS / 1000, total, 1)[0]
        spreads.append(total.std())
        print(f"| {name}, {len(total) - 1:,} steps | {energies[0, 0]:.8f} | {drift:.1f} | {total.std():.1f} |")
    starts = [energies[0, 0] for energies in runs.values()]
    return bool(np.ptp(starts) < 1e-6 and max(spreads) < 2 * min(spreads))


def compare_dynamics(folder: Path, peer: Path, water: Path, cache: str) -> bool:
    model, atoms = reference(water, TRAINING_STEPS, validation=None)["model"], starting_water(water)
    exported = run(Export(input=model, format="deepmd"), cache=cache).url
    on_torch = in_lammps(atoms, exported, folder, peer, "model.pth", TORCH_STEPS)
    runs = {"LAMMPS": in_lammps(atoms, exported, folder, peer, "model.pb", DYNAMICS_STEPS)}
    runs["ASE"] = in_ase(atoms, run(model, cache=cache).url)
    agree = report_dynamics(runs, len(atoms))
    apart = float(np.abs(on_torch - runs["LAMMPS"][: len(on_torch)]).max())
    print(f"\nOver {TORCH_STEPS} steps in LAMMPS, the energies of model.pth and model.pb differ by {apart:.0e} eV.")
    return agree and apart < TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_places(parser)
    parser.add_argument("--parts", nargs="+", choices=("models", "dynamics"), default=("models", "dynamics"))
    parser.add_argument("--cache", help="keeps the water model; by default a temporary one")
    parser.add_argument("--save", type=Path, help="also write deepmd-kit's files there: tests/data/deepmd-kit.zip")
    options = parser.parse_args()
    peer = options.peer.absolute()
    water = water_in(options.data) if "dynamics" in options.parts else None
    agree = []
    with tempfile.TemporaryDirectory() as folder:
        if "models" in options.parts:
            agree.append(compare_models(Path(folder), peer))
            if options.save:
                save_for_tests(Path(folder), options.save)
        if water:
            agree.append(compare_dynamics(Path(folder), peer, water, options.cache or f"{folder}/cache"))
    if not all(agree):
        sys.exit("the programs disagree")


if __name__ == "__main__":
    main()
