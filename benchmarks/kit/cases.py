"""Small models of every kind that a `.dp` file can bring, and a small system to train them on."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

TYPE_MAP = ["O", "H", "C"]
TYPES = np.array([1, 0, 2, 1, 1, 0, 2, 1, 0, 1, 2, 0])

_BY_TYPE = {"sel": [14, 16, 12], "rcut": 3.25, "rcut_smth": 1.0, "neuron": [3, 6]}
_SE_A = {"type": "se_e2_a", **_BY_TYPE, "axis_neuron": 2}
_SE_R = {"type": "se_e2_r", **_BY_TYPE}
_ATTEN = {**_SE_A, "type": "se_atten", "sel": 30, "attn": 5}
_V2 = {**_ATTEN, "type": "se_atten_v2"}
_NEAR = {"rcut": 2.5, "sel": [8, 9, 7]}
_PARAMETERS = {"numb_fparam": 2, "numb_aparam": 1}
_DIPOLE = {"type": "dipole", "sel_type": [0, 2]}

CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "torch-se_e2_a": ({**_SE_A, "resnet_dt": True}, _PARAMETERS),
    "torch-one_side": ({**_SE_A, "type_one_side": True, "activation_function": "gelu"}, {"neuron": [4, 8, 8]}),
    "torch-atom_ener": (
        {**_SE_A, "set_davg_zero": True, "exclude_types": [[0, 2]]},
        {"atom_ener": [None, -13.6, None]},
    ),
    "torch-se_e2_r": (_SE_R, {"neuron": [6, 6]}),
    "torch-se_atten": ({**_ATTEN, "tebd_dim": 6, "scaling_factor": 2.0, "use_tebd_bias": True}, _PARAMETERS),
    "torch-plain_atten": (_ATTEN, {}),
    "torch-smooth": ({**_ATTEN, "smooth_type_embedding": True, "type_one_side": True, "tebd_dim": 3}, {}),
    "torch-strip": ({**_ATTEN, "tebd_input_mode": "strip", "attn_dotr": False, "temperature": 2.0}, {}),
    "torch-se_atten_v2": (_V2, {}),
    "torch-no_attention": ({**_V2, "attn_layer": 0}, {}),
    "torch-hybrid": ({"type": "hybrid", "list": [{**_SE_A, **_NEAR}, _SE_R]}, {}),
    "torch-mixed_hybrid": ({"type": "hybrid", "list": [{**_SE_A, **_NEAR}, _V2]}, {}),
    "torch-dipole": (_SE_A, _DIPOLE),
    "torch-attentive_dipole": (_V2, _DIPOLE),
    "tensorflow-se_e2_a": ({**_SE_A, "type_one_side": True, "exclude_types": [[0, 1]]}, _PARAMETERS),
    "tensorflow-se_e2_r": (_SE_R, {"neuron": [6, 12, 12]}),
    "tensorflow-two_sides": (_SE_R, {"atom_ener": [None, -13.6, None]}),
    "tensorflow-se_atten": (_ATTEN, _PARAMETERS),
    "tensorflow-strip": ({**_ATTEN, "tebd_input_mode": "strip"}, {"neuron": [6, 6]}),
    "tensorflow-hybrid": ({"type": "hybrid", "list": [{**_SE_A, **_NEAR}, _SE_R]}, {}),
    "tensorflow-dipole": (_SE_A, _DIPOLE),
}
"""The descriptor and the fitting net of each, named after the backend that trains it."""

LOCAL_FRAMES = [
    {"rcut": 3.25, "sel_a": [2, 3, 2], "sel_r": [12, 13, 10], "axis_rule": rule}
    for rule in (
        [0, 1, 0, 0, 1, 1, 0, 0, 0, 0, 1, 0, 0, 2, 1, 0, 0, 1],
        [0, -1, 0, 0, -1, 1, 0, -3, 1, 0, -2, 3, 0, 1, 0, 1, -1, 0],
    )
]


def frame(seed: int) -> dict[str, Any]:
    """Twelve atoms in a skewed cell that is smaller than twice the cutoff."""
    rng = np.random.default_rng(seed)
    box = np.array([[4.8, 0, 0], [0.5, 4.4, 0], [0.3, -0.4, 4.6]])
    places = (np.indices((3, 2, 2)).reshape(3, -1).T + rng.uniform(0.3, 0.7, (12, 3))) / [3, 2, 2]
    return {"coord": places @ box, "box": box, "fparam": rng.normal(3, 2, 2), "aparam": rng.normal(-1, 3, (12, 1))}


def prepare(folder: Path) -> None:
    """Write a system with random labels, the frame that values are compared on, and an input for each case."""
    (folder / "system/set.000").mkdir(parents=True)
    (folder / "system/type.raw").write_text(" ".join(map(str, TYPES)))
    (folder / "system/type_map.raw").write_text(" ".join(TYPE_MAP))
    frames, rng = [frame(seed) for seed in range(1, 5)], np.random.default_rng(0)
    arrays = {name: np.array([own[name].ravel() for own in frames]) for name in frames[0]}
    arrays |= {"energy": rng.normal(-900, 1, 4), **{n: rng.normal(size=(4, 36)) for n in ("force", "atomic_dipole")}}
    for name, values in arrays.items():
        np.save(folder / "system/set.000" / name, values)
    compared = {name: values.tolist() for name, values in {**frame(0), "type": TYPES}.items()}
    (folder / "frame.json").write_text(json.dumps(compared))
    (folder / "local_frames.json").write_text(json.dumps(LOCAL_FRAMES))
    for name, (descriptor, fitting) in CASES.items():
        model: dict[str, Any] = {"type_map": TYPE_MAP, "descriptor": descriptor}
        model["fitting_net"] = {"neuron": [5, 5], **fitting}
        loss = {"type": "tensor", "pref": 0.0, "pref_atomic": 1.0} if "sel_type" in fitting else {}
        training = {"training_data": {"systems": [str(folder / "system")], "batch_size": 2}, "numb_steps": 3}
        rate = {"type": "exp", "start_lr": 0.05, "stop_lr": 0.01}
        entries = {"model": model, "loss": loss, "learning_rate": rate, "training": training}
        (folder / f"{name}.json").write_text(json.dumps(entries))
