"""Inputs of DeePMD's versions 0 and 1, rewritten as version 2."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

STEPS = ("numb_steps", "stop_batch", "num_steps", "num_step", "numb_step")
_DATA = ("systems", "set_prefix", "batch_size", "sys_probs", "sys_weights", "auto_prob", "auto_prob_style")
_TRAINING: tuple[str, ...] = (
    *_DATA,
    *STEPS,
    "seed",
    "disp_file",
    "disp_freq",
    "numb_test",
    "save_freq",
    "save_ckpt",
    "load_ckpt",
)
_TRAINING += ("disp_training", "time_training", "profiling", "profiling_file")
_RATE = ("start_lr", "stop_lr", "decay_steps", "decay_rate")
_SMOOTH = {"sel_a": "sel", "rcut": "rcut", "rcut_smth": "rcut_smth", "filter_neuron": "neuron"}
_SMOOTH |= {"axis_neuron": "axis_neuron", "n_axis_neuron": "axis_neuron", "filter_resnet_dt": "resnet_dt"}
_LOCAL = {name: name for name in ("sel_a", "sel_r", "rcut", "axis_rule")}
_FITTING = {
    "fitting_neuron": "neuron",
    "n_neuron": "neuron",
    "fitting_resnet_dt": "resnet_dt",
    "resnet_dt": "resnet_dt",
}


def version_of(entries: Mapping[str, Any]) -> int:
    if "model" not in entries:
        return 0
    return 1 if isinstance(entries.get("training"), dict) and "systems" in entries["training"] else 2


def upgrade(entries: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """The input as version 2, and whether that has cost it `numb_test`. Keys that are not known stay where they are."""
    version = version_of(entries)
    new = copy.deepcopy(dict(entries))
    if version == 0:
        new = _nested(new)
    training, rate = new.get("training"), new.get("learning_rate")
    if not isinstance(training, dict):
        return new, False
    if version < 2 and "training_data" not in training:
        training["training_data"] = _moved(training, {name: name for name in _DATA})
    if isinstance(rate, dict) and "stop_lr" not in rate:
        steps = next((training[name] for name in STEPS if name in training), 0)
        start, decay, stair = rate.get("start_lr", 1e-3), rate.get("decay_rate", 0), rate.get("decay_steps", 5000)
        if (
            all(isinstance(number, int | float) and number > 0 for number in (start, decay, stair, steps))
            and decay <= 1
        ):
            rate["stop_lr"] = start * rate.pop("decay_rate") ** (steps / stair)
    return new, training.pop("numb_test", None) is not None


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Version 0 as version 1."""
    if flat.pop("use_smooth", False):
        descriptor = {"type": "se_a", **_moved(flat, _SMOOTH)}
    else:
        descriptor = {"type": "loc_frame", **_moved(flat, _LOCAL)}
    model = {**_moved(flat, {"type_map": "type_map"}), "descriptor": descriptor, "fitting_net": _moved(flat, _FITTING)}
    prefactors = [name for name in flat if name.startswith(("start_pref_", "limit_pref_"))]
    sections = {"learning_rate": _RATE, "loss": prefactors, "training": _TRAINING}
    nested = {section: _moved(flat, {name: name for name in names}) for section, names in sections.items()}
    return {"model": model, **nested, **flat}


def _moved(source: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    moved: dict[str, Any] = {}
    for old, new in names.items():
        if old in source and new not in moved:
            moved[new] = source.pop(old)
    return moved
