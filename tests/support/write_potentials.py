"""Writes tests/data/format-1-potentials.zip: a cache of tiny potentials of every kind, and the values that they give.

It was run with the code of commit 1afb7a3. Like the fixtures of `write_format.py`, its file is never rewritten.
"""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import ase
import fsspec
import numpy as np
from systems import write_system

from pipeline import Catalog, run
from stages.atoms import Calculator

CATALOG = """\
stages:
  frames: {use: fetch, format: deepmd, url: "memory://format/system", immutable: true}
  near: {use: neighbor_stats, input: frames, rcut: 3.0, sel: [12, 18]}
  mixed: {use: neighbor_stats, input: near, rcut: 2.8, sel: 24, by_type: false, name: mixed}
  lists: {use: neighbor_list, input: mixed}
  smooth_model: &train
    use: train
    input: lists
    task: potential
    model:
      use: deep_potential
      descriptor:
        use: hybrid
        descriptors:
          - {use: se_e2_a, neuron: [2, 4], axis_neuron: 2, resnet_dt: true}
          - {use: se_e2_r, neuron: [3], type_one_side: true, exclude_types: [[O, O]]}
      fitting: {neuron: [4, 4]}
      numb_fparam: 1
    optimizer: {use: adam, lr: 0.05}
    batch_size: 2
    steps: 2
  attention_model:
    <<: *train
    model:
      use: deep_potential
      descriptor:
        use: hybrid
        descriptors:
          - {use: se_atten, neighbors: mixed, neuron: [4], axis_neuron: 2, attn: 3, attn_layer: 1, tebd_dim: 2}
          - {use: se_atten_v2, neighbors: mixed, neuron: [4], axis_neuron: 2, attn: 3, attn_layer: 1, tebd_dim: 2}
          - {use: se_atten_v2, neighbors: mixed, neuron: [4], axis_neuron: 2, attn_layer: 0, tebd_dim: 2}
      fitting: {neuron: [4, 4]}
  dipole_model:
    <<: *train
    task: dipole
    model: {use: deep_dipole, elements: [O], descriptor: {use: se_e2_a, neuron: [4]}, fitting: {neuron: [4]}}
  charges: {use: dipole_charge, input: frames, model: dipole_model, sys_charge_map: [6, 1], model_charge_map: [-8]}
  charged_stats: {use: neighbor_stats, input: charges, rcut: 3.0, sel: [12, 18]}
  charged_lists: {use: neighbor_list, input: charged_stats}
  charged_model:
    <<: *train
    input: charged_lists
    model: {use: deep_potential, descriptor: {use: se_e2_a, neuron: [4]}, fitting: {neuron: [4]}}
  smooth: {use: freeze, input: smooth_model}
  compressed: {use: compress, input: smooth, step: 0.5, extrapolate: 2}
  attention: {use: freeze, input: attention_model}
  dipole: {use: freeze, input: dipole_model}
  charged: {use: freeze, input: charged_model}
"""
FROZEN = ("smooth", "compressed", "attention", "dipole", "charged")
TYPES = [0, 1, 1] * 4


def positions(seed):
    grid = np.indices((3, 2, 2)).reshape(3, -1).T
    return (grid + np.random.default_rng(seed).uniform(0.3, 0.7, grid.shape)) / [3, 2, 2] * 4.6


def values(name, url):
    """What a model gives for a frame that it was not trained on."""
    atoms = ase.Atoms(["OH"[kind] for kind in TYPES], positions(9), cell=4.6 * np.eye(3), pbc=True)
    calculator = Calculator(url, fparam=[0.3] if name in ("smooth", "compressed") else None)
    properties = ["dipoles"] if name == "dipole" else ["energy", "forces", "stress"]
    return {f"{name}/{own}": calculator.get_property(own, atoms) for own in properties}


def fill(folder, scratch):
    random = np.random.default_rng(0)
    arrays = {"coord": [positions(seed).ravel() for seed in range(4)], "fparam": random.normal(size=(4, 1))}
    write_system(scratch, ["O", "H"], TYPES, (4,), 4.6, atomic_dipole=random.normal(0, 0.1, (4, 36)), **arrays)
    fsspec.filesystem("memory").put(str(scratch), "/format/system", recursive=True)
    (folder / "catalog.yaml").write_text(CATALOG)
    catalog, expected = Catalog.load(folder / "catalog.yaml"), {}
    for name in FROZEN:
        expected |= values(name, f"{run(catalog[name]).url}/model.safetensors")
    shutil.rmtree(folder / ".pipeline/checkpoints")
    np.savez(folder / "values.npz", **expected)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("socket.gethostname", return_value="host"),
        mock.patch("platform.platform", return_value="platform"),
    ):
        (folder := Path(scratch, "project")).mkdir()
        fill(folder, Path(scratch, "system"))
        shutil.make_archive(str(Path(__file__).parents[1] / "data/format-1-potentials"), "zip", folder)
