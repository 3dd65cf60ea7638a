"""A model of ours from deepmd-kit's records. What would give other values here is refused, never approximated.

A file that the TensorFlow backend wrote is read as that backend computes it, since that is how it was trained.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline import ConfigError, Model, Spec
from stages.atoms.descriptors import OTHER_NAMES, SeAtten
from stages.atoms.frozen import Frozen
from stages.atoms.kit.differences import difference
from stages.atoms.kit.file import VARIABLES, Record
from stages.atoms.models import AtomicModel, Fitting
from stages.atoms.neighbors import Neighborhood, list_name
from stages.atoms.networks.attention import Attention
from stages.atoms.networks.heads import Fitted
from stages.atoms.networks.layers import ACTIVATIONS, Layer, Linear
from stages.atoms.networks.smooth import Smooth, parts_of
from stages.atoms.skips import SKIPS, skip_copies
from stages.atoms.table import PARAMETERS
from stages.atoms.tasks import Dipole, Potential
from stages.trained.transform import building

_DESCRIPTORS = ("se_e2_a", "se_e2_r", "se_atten", "se_atten_v2", "hybrid")
_NEWEST = {"standard": 2, "hybrid": 1, "se_e2_a": 3, "se_e2_r": 3, "se_atten": 4, "se_atten_v2": 4}
_NEWEST |= {"ener": 4, "dipole": 4}
"""The latest version of each record that is known to mean what it is taken for."""
_EMBEDDING = ("rcut_smth", "neuron", "resnet_dt", "type_one_side", "axis_neuron")
_ATTENTION = ("tebd_dim", "attn", "attn_layer", "attn_dotr")
_USUAL_DESCRIPTOR = {"env_protection": 0, "spin": None, "attn_mask": False, "normalize": True, "lmax": 1}
_USUAL_DESCRIPTOR |= {"concat_output_tebd": True, "use_econf_tebd": False}
_USUAL_FITTING = {"dim_case_embd": 0, "tot_ener_zero": False, "use_aparam_as_mask": False, "spin": None}


def model_of(tree: Record) -> Frozen:
    return _Reader(tree).frozen()


class _Reader:
    """It describes the model as a catalog would, builds that, and then copies the file's weights into it."""

    def __init__(self, tree: Record) -> None:
        self._model = model = tree["model"]
        self._tensorflow = tree.get("backend") == "TensorFlow"
        _check(model, model.get("type", "standard"), "model", ["standard"], {"pair_exclude_types": []})
        self._fitting = model["fitting"]
        _check(self._fitting, self._fitting["type"], "fitting net", ["ener", "dipole"], _USUAL_FITTING)
        self._is_potential = self._fitting["type"] == "ener"
        self._kinds = range(self._fitting["ntypes"])
        self._type_map = list(model.get("type_map") or map(str, self._kinds))
        self._parts = _leaves(model["descriptor"])
        least = tree.get(VARIABLES, {}).get("min_nbor_dist")
        self._least = None if least is None else float(least.item())
        self._lists: dict[tuple[float, tuple[int, ...], bool], Neighborhood] = {}

    def frozen(self) -> Frozen:
        matrices = [self._matrix(record) for record in self._parts]
        parts = [self._descriptor(record, own) for record, own in zip(self._parts, matrices, strict=True)]
        precisions = {record["precision"] for record in (*self._parts, self._fitting)}
        description = {
            **self._head(),
            "descriptor": {"use": "hybrid", "descriptors": parts} if parts[1:] else parts[0],
            "fitting": self._fitting_fields(),
            "precision": "float32" if precisions == {"float32"} else "float64",
        }
        recipe = Model.model_validate(description)
        assert isinstance(recipe, AtomicModel)
        if recipe.shares_fitting != self._fitting["mixed_types"]:
            raise _refusal("its elements share a fitting net without se_atten, or do not with it")
        spec = self._spec(recipe, matrices)
        recipe.check(spec)
        if not self._tensorflow and (found := difference(recipe, spec)):
            raise _refusal(found[0])
        with building():
            module = recipe.build(spec).eval()
        assert isinstance(module, Fitted)
        with torch.no_grad():
            for record, part in zip(self._parts, parts_of(module.descriptor), strict=True):
                self._load_descriptor(record, part)
            for kind in module.types:
                self._load_fitting(module.network(kind), kind)
        return Frozen(description, recipe, spec, module, "")

    def _head(self) -> Record:
        excluded = {*self._model.get("atom_exclude_types", ()), *self._fitting.get("exclude_types", ())}
        counts = {f"numb_{name}": self._fitting.get(f"numb_{name}", 0) for name in PARAMETERS}
        if self._is_potential:
            if excluded:
                raise _refusal("some of its elements have no energy (`atom_exclude_types`)")
            return {"use": "deep_potential", **counts}
        if any(counts.values()) or np.any(self._fitting[VARIABLES].get("bias_atom_e")):
            raise _refusal("its dipoles depend on `fparam`, `aparam` or a bias")
        return {"use": "deep_dipole", "elements": [self._type_map[k] for k in self._kinds if k not in excluded]}

    def _descriptor(self, record: Record, matrix: Record) -> Record:
        fields = {"use": _kind(record), **{name: record[name] for name in _EMBEDDING if name in record}}
        fields["activation_function"] = record["activation_function"].lower()
        fields["set_davg_zero"] = not np.any(matrix["mean"])
        fields["neighbors"] = self._list(record).name
        if not _attends(record):
            fields["type_one_side"] = record["embeddings"]["ndim"] == 1
            fields["exclude_types"] = [[self._type_map[kind] for kind in pair] for pair in record["exclude_types"]]
            return fields
        if record["exclude_types"]:
            raise _refusal("its se_atten has `exclude_types`")
        fields |= {name: record[name] for name in _ATTENTION}
        fields |= {name: record[name] for name in ("tebd_input_mode", "smooth_type_embedding") if name in record}
        fields["ln_eps"] = record["ln_eps"] or SeAtten().ln_eps
        fields["temperature"] = 1.0 if self._tensorflow else record["temperature"]
        if fields["temperature"] is None and record["scaling_factor"] != 1:
            fields["temperature"] = (record["attn"] * record["scaling_factor"]) ** -0.5
        return fields

    def _list(self, record: Record) -> Neighborhood:
        """A descriptor's list. Those with one cutoff and `sel` share theirs."""
        by_type = not _attends(record)
        sel = tuple(record["sel"]) if by_type else (int(np.sum(record["sel"])),)
        key = (record["rcut"], sel, by_type)
        if key not in self._lists:
            name = list_name(len(self._lists))
            most = (0,) * len(
                sel
            )  # its training frames are taken to have fitted, so a more crowded one gives a warning
            self._lists[key] = Neighborhood(
                name, record["rcut"], tuple(self._type_map), sel, by_type, self._least, most
            )
        return self._lists[key]

    def _matrix(self, record: Record) -> Record:
        """There each slot has a mean and a deviation of its own. Here all slots of an atom have the same."""
        mean, std = (record[VARIABLES][name].astype(np.float64) for name in ("davg", "dstd"))
        mean, std = (own.reshape(len(self._kinds), int(np.sum(record["sel"])), -1) for own in (mean, std))
        slots = self._list(record).slots
        seen = np.ones(mean.shape[:2], bool)  # (type of centre, slot)
        if not _attends(record):
            for kind, other in record["exclude_types"]:
                seen[kind, slots[other]] = seen[other, slots[kind]] = False
        if "axis_neuron" in record and mean[~seen].any() and not self._tensorflow:
            raise _refusal("an excluded pair adds nothing here, whereas its empty slots count in deepmd-kit")
        found = {}
        for name, values in (("mean", mean), ("std", std)):
            first = values[self._kinds, seen.argmax(1)]
            if (values != first[:, None])[seen].any():
                raise _refusal("its statistics differ from slot to slot")
            found[name] = first.tolist()
        return found

    def _fitting_fields(self) -> Record:
        fields = {name: self._fitting[name] for name in ("neuron", "resnet_dt")}
        fields["activation_function"] = self._fitting["activation_function"].lower()
        network = next(own for own in self._fitting["nets"]["networks"] if own)
        copies = [_copies(layer) for layer in network["layers"][:-1]]
        fitting = Fitting(**fields)
        if self._tensorflow:  # it writes the flags of the other backends, and does not follow them
            copies = fitting.copies(network["in_dim"], "tensorflow")
        for skips in SKIPS:
            if fitting.copies(network["in_dim"], skips) == copies:
                return {**fields, "skips": skips}
        raise _refusal("its fitting net has skip connections in other layers than ours can")

    def _spec(self, recipe: AtomicModel, matrices: list[Record]) -> Spec:
        statistics: Record = {"type_map": self._type_map, "matrices": matrices}
        variables = self._fitting[VARIABLES]
        for name in recipe.parameters:
            mean, inverse = (variables[f"{name}_{part}"].astype(np.float64).ravel() for part in ("avg", "inv_std"))
            statistics[name] = [mean.tolist(), (1 / inverse).tolist()]
        if self._is_potential:
            bias = variables["bias_atom_e"].astype(np.float64).ravel() + self._model[VARIABLES]["out_bias"].ravel()
            statistics["energy_bias"] = (bias - self._vacuum(recipe)).tolist()
        task = Potential() if self._is_potential else Dipole()
        spec = task.spec_of(self._type_map, self._lists.values(), recipe.parameters, labels=[])
        return replace(spec, extras={**spec.extras, "statistics": statistics})

    def _vacuum(self, recipe: AtomicModel) -> list[float]:
        """With `atom_ener`, deepmd-kit takes from an atom's energy what its network gives for zeros."""
        fixed = [kind for kind, energy in enumerate(self._fitting.get("atom_ener") or ()) if energy is not None]
        if fixed and (recipe.parameters or recipe.shares_fitting):
            raise _refusal("it has `atom_ener` together with se_atten, `fparam` or `aparam`")
        energies = [0.0] * len(self._kinds)
        for kind in fixed:
            with building(), torch.no_grad():
                network = recipe.networks([kind], 1)[kind]
                self._load_fitting(network, kind)
                energies[kind] = float(network(torch.zeros(recipe.fitting_inputs, dtype=torch.float64)))
        return energies

    def _load_fitting(self, network: nn.Module, kind: int) -> None:
        networks = self._fitting["nets"]["networks"]
        _load_network(network, networks[0 if self._fitting["mixed_types"] else kind])

    def _load_descriptor(self, record: Record, module: nn.Module) -> None:
        networks = record["embeddings"]["networks"]
        if isinstance(module, Smooth):
            for kind, other in itertools.product(self._kinds, repeat=2):
                place = other if record["embeddings"]["ndim"] == 1 else kind + other * len(self._kinds)
                if networks[place] or (kind, other) in module.slots:
                    _load_network(module.embedding(kind, other), networks[place])
            return
        assert isinstance(module, Attention)
        _load_network(module.embedding, networks[0])
        if module.type_embedding is not None:
            _load_network(module.type_embedding, record["embeddings_strip"]["networks"][0])
        _fill(module.types, _type_table(record["type_embedding"]["embedding"]))
        for layer, own in zip(module.attention_layers, record["attention_layers"]["attention_layers"], strict=True):
            attention, norm = own["attention_layer"], own["attn_layer_norm"][VARIABLES]
            _expect(attention, "attention", {"num_heads": 1, "smooth": module.smooth})
            _load_layer(layer.inward, attention["in_proj"])
            _load_layer(layer.outward, attention["out_proj"])
            _fill(layer.norm.weight, norm["w"])
            _fill(layer.norm.bias, norm["b"])


def _kind(descriptor: Record) -> str:
    given = str(descriptor["type"])
    return OTHER_NAMES.get(given, given)


def _attends(descriptor: Record) -> bool:
    return _kind(descriptor).startswith("se_atten")


def _leaves(descriptor: Record) -> list[Record]:
    """The descriptor itself, or all those that a hybrid is made of."""
    kind = _kind(descriptor)
    _check(descriptor, kind, "descriptor", _DESCRIPTORS, _USUAL_DESCRIPTOR)
    return [leaf for part in descriptor["list"] for leaf in _leaves(part)] if kind == "hybrid" else [descriptor]


def _check(record: Record, kind: str, title: str, known: Sequence[str], usual: Mapping[str, Any]) -> None:
    if kind not in known:
        raise _refusal(f"its {title} is `{kind}`, and only {', '.join(known)} can be built here")
    if (version := record.get("@version", 1)) > _NEWEST[kind]:
        message = f"its {title} has version {version} of the format, and this release reads up to {_NEWEST[kind]}"
        raise ConfigError(message, hint="upgrade chunkline")
    _expect(record, title, usual)


def _expect(record: Record, title: str, usual: Mapping[str, Any]) -> None:
    for name, value in usual.items():
        if record.get(name) not in (None, value):
            raise _refusal(f"its {title} has `{name}: {record[name]}`")


def _refusal(cause: str) -> ConfigError:
    hint = "use it in deepmd-kit, or train it anew from its input, with `pipeline import deepmd`"
    return ConfigError(f"no model here gives the same values: {cause}", hint=hint)


def _copies(layer: Record) -> int:
    """How many copies of its input a layer adds to its output."""
    [copies] = skip_copies(layer[VARIABLES]["w"].shape, "torch")
    return copies if layer["resnet"] else 0


def _load_network(network: nn.Module, record: Record) -> None:
    for layer, own in zip(network.children(), record["layers"], strict=True):
        _load_layer(layer, own)


def _load_layer(layer: nn.Module, record: Record) -> None:
    assert isinstance(layer, Linear)
    variables = record[VARIABLES]
    _fill(layer.weight, variables["w"])
    _fill(layer.bias, np.zeros(len(layer.bias)) if variables["b"] is None else variables["b"])
    if isinstance(layer, Layer) and layer.step is not None:
        _fill(layer.step, variables["idt"])


def _fill(parameter: Tensor, values: Any) -> None:
    given = torch.as_tensor(values)
    if not given.isfinite().all():
        raise ValueError("some of its weights are not finite")
    parameter.copy_(given.reshape(parameter.shape))


def _type_table(network: Record) -> Tensor:
    """What the network of types gives for each."""
    x = torch.eye(network["in_dim"], dtype=torch.float64)
    for layer in network["layers"]:
        given = {name: torch.as_tensor(own).double() for name, own in layer[VARIABLES].items() if own is not None}
        y = x @ given["w"] + given.get("b", 0)
        activation = str(layer["activation_function"]).lower()
        if activation not in ("none", "linear", *ACTIVATIONS):
            raise _refusal(f"its types are embedded with the activation `{activation}`")
        y = (ACTIVATIONS[activation](y) if activation in ACTIVATIONS else y) * given.get("idt", 1)
        copies = _copies(layer)
        x = y + x.repeat(1, copies) if copies else y
    return x
