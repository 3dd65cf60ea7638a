"""A model as deepmd-kit's records, in the oldest versions that deepmd-kit 3 reads.

Two of our models have no like there, and are written as other models that give the same values:

- An excluded pair of `se_e2_a` adds nothing here, whereas its empty slots count there, as minus the mean. So
  the mean of those slots is written as zero.
- Only its TensorFlow backend has an `se_e2_r` with networks for each type of centre. That is written as a hybrid of
  one `se_e2_r` for each type, and a type's fitting network has zero weights for the others' features.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from stages.atoms.descriptors import OTHER_NAMES, ByType, SeAtten, SeAttenV2, Single, type_numbers
from stages.atoms.frozen import Frozen
from stages.atoms.kit.differences import is_split
from stages.atoms.kit.file import VARIABLES, Record
from stages.atoms.models import DeepPotential
from stages.atoms.networks.attention import Attention
from stages.atoms.networks.layers import Layer, Linear
from stages.atoms.networks.smooth import Smooth, Standardized, parts_of
from stages.atoms.skips import skip_copies
from stages.atoms.table import PARAMETERS

_SHARED = ("rcut_smth", "neuron", "activation_function", "resnet_dt", "type_one_side", "set_davg_zero")
_ATTENTION = ("axis_neuron", "tebd_dim", "attn", "attn_layer", "attn_dotr", "temperature", "ln_eps")
_NOT_IN_INPUT = {"ntypes", "spin", "type_map", "env_mat", "embeddings", "embeddings_strip", "attention_layers"}
_NOT_IN_INPUT |= {"type_embedding", "@class", "@version", VARIABLES}


def records(frozen: Frozen) -> Record:
    """The whole tree of a `.dp` file."""
    writer = _Writer(frozen)
    descriptors, fitting = writer.descriptors(), writer.fitting()
    width = 1 if isinstance(frozen.recipe, DeepPotential) else 3
    # There the bias is float64 whatever the networks are.
    bias = np.zeros((1, len(writer.type_map), width))
    bias[0, :, 0] = frozen.spec.extras["statistics"].get("energy_bias", 0)
    model = {
        **_head("Model", 2, "standard"),
        "type_map": writer.type_map,
        "descriptor": {**_head("Descriptor", 1, "hybrid"), "list": descriptors} if descriptors[1:] else descriptors[0],
        "fitting": fitting,
        "atom_exclude_types": fitting["exclude_types"],
        "pair_exclude_types": [],
        "rcond": None,
        "preset_out_bias": None,
        VARIABLES: {"out_bias": bias, "out_std": np.ones_like(bias)},
    }
    distances = [part.lists(frozen.spec).min_distance for part in frozen.recipe.descriptor.parts]
    least = min((distance for distance in distances if distance is not None), default=None)
    return {
        "software": "chunkline",
        "backend": "chunkline",
        "model": model,
        "model_def_script": _as_input(model, descriptors),
        VARIABLES: {} if least is None else {"min_nbor_dist": np.float64(least)},
    }


class _Writer:
    def __init__(self, frozen: Frozen) -> None:
        self._recipe, self._spec, self._module = frozen.recipe, frozen.spec, frozen.module
        self._precision = frozen.recipe.precision
        self.type_map = list(frozen.spec.extras["type_map"])
        self._kinds = range(len(self.type_map))

    def descriptors(self) -> list[Record]:
        found = []
        for part, module in zip(self._recipe.descriptor.parts, parts_of(self._module.descriptor), strict=True):
            if isinstance(part, SeAtten) and isinstance(module, Attention):
                found.append(self._attention(part, module))
                continue
            assert isinstance(part, ByType) and isinstance(module, Smooth)
            centres = self._kinds if is_split(part) else [None]
            found += [self._smooth(part, module, centre) for centre in centres]
        return found

    def fitting(self) -> Record:
        recipe, module, statistics = self._recipe, self._module, self._spec.extras["statistics"]
        # A type that has no dipole has no network here. There it has one, which is masked.
        kinds = [kind if kind in module.types else module.types[0] for kind in self._kinds]
        networks = [self._fitting_network(kind) for kind in kinds[: 1 if module.shared else None]]
        variables: Record = {"bias_atom_e": np.zeros((len(kinds), networks[0]["out_dim"]), self._precision)}
        for name in PARAMETERS:
            mean, std = np.array(statistics[name], self._precision) if name in recipe.parameters else (None, None)
            variables |= {f"{name}_avg": mean, f"{name}_inv_std": None if std is None else 1 / std}
        if isinstance(recipe, DeepPotential):
            own: Record = {**_head("Fitting", 2, "ener"), "var_name": "energy", "dim_out": 1, "atom_ener": []}
        else:
            own = {**_head("Fitting", 2, "dipole"), "var_name": "dipole", "embedding_width": networks[0]["out_dim"]}
            own |= {"r_differentiable": True, "c_differentiable": True}
        return {
            **own,
            **recipe.fitting.model_dump(exclude={"skips"}),
            **{f"numb_{name}": recipe.parameters.get(name, 0) for name in PARAMETERS},
            "ntypes": len(kinds),
            "type_map": self.type_map,
            "dim_descrpt": networks[0]["in_dim"] - sum(recipe.parameters.values()),
            "precision": self._precision,
            "mixed_types": module.shared,
            "exclude_types": [kind for kind in self._kinds if kind not in module.types],
            "nets": self._collection("fitting_network", 0 if module.shared else 1, networks),
            "rcond": None,
            "tot_ener_zero": False,
            "trainable": [True] * (len(recipe.fitting.neuron) + 1),
            "layer_name": None,
            "use_aparam_as_mask": False,
            "spin": None,
            VARIABLES: variables,
        }

    def _common(self, part: Single, module: Standardized) -> Record:
        lists = module.lists
        mean, std = (np.repeat(_array(own)[:, None], sum(lists.sel), axis=1) for own in (module.mean, module.std))
        return {
            **part.model_dump(include=set(_SHARED)),
            "rcut": lists.rcut,
            "sel": list(lists.sel),
            "type_map": self.type_map,
            "precision": self._precision,
            "exclude_types": [],
            "env_protection": 0.0,
            "trainable": True,
            "spin": None,
            "env_mat": {"rcut": lists.rcut, "rcut_smth": part.rcut_smth},
            VARIABLES: {"davg": mean, "dstd": std},
        }

    def _smooth(self, part: ByType, module: Smooth, centre: int | None) -> Record:
        """With `centre`, as a descriptor that has that type's networks for all atoms."""
        one_side = part.type_one_side or centre is not None
        centres = [centre or 0] if one_side else self._kinds
        networks = [self._embedding(module.embedding(kind, other), part) for other in self._kinds for kind in centres]
        record = {
            **_head("Descriptor", 2, "se_e2_a" if module.axis_neuron else "se_r"),
            **self._common(part, module),
            **({"axis_neuron": module.axis_neuron} if module.axis_neuron else {}),
            "type_one_side": one_side,
            "exclude_types": [type_numbers(pair, self._spec, "exclude_types") for pair in part.exclude_types],
            "embeddings": self._collection("embedding_network", 1 if one_side else 2, networks),
        }
        for kind, other in set(itertools.product(self._kinds, repeat=2)) - module.slots.keys():
            record[VARIABLES]["davg"][kind, module.lists.slots[other]] = 0
        return record

    def _attention(self, part: SeAtten, module: Attention) -> Record:
        is_v2 = isinstance(part, SeAttenV2)
        record = {
            **_head("Descriptor", 2, "se_atten_v2" if is_v2 else "dpa1"),
            **self._common(part, module),
            **part.model_dump(include={*_ATTENTION, *(() if is_v2 else ("tebd_input_mode", "smooth_type_embedding"))}),
            "ntypes": len(self.type_map),
            "attn_mask": False,
            "scaling_factor": 1.0,
            "normalize": True,
            "trainable_ln": True,
            "concat_output_tebd": True,
            "use_econf_tebd": False,
            "use_tebd_bias": False,
            "embeddings": self._collection("embedding_network", 0, [self._embedding(module.embedding, part)]),
            "type_embedding": self._type_embedding(_array(module.types)),
            "attention_layers": self._attention_layers(part, module),
        }
        if module.type_embedding is not None:
            typed = [self._embedding(module.type_embedding, part)]
            record["embeddings_strip"] = self._collection("embedding_network", 0, typed)
        return record

    def _attention_layers(self, part: SeAtten, module: Attention) -> Record:
        sizes = {"nnei": sum(module.lists.sel), "embed_dim": part.neuron[-1], "hidden_dim": part.attn}
        settings: Record = {**sizes, "dotr": part.attn_dotr, "do_mask": False, "scaling_factor": 1.0, "normalize": True}
        settings |= {"temperature": part.temperature, "precision": self._precision}
        norms = {"trainable_ln": True, "ln_eps": part.ln_eps}
        layers = []
        for layer in module.attention_layers:
            attention = {**settings, "num_heads": 1, "bias": True, "smooth": module.smooth}
            attention |= {"in_proj": self._layer(layer.inward), "out_proj": self._layer(layer.outward)}
            norm = {**_head("LayerNorm", 1), "eps": part.ln_eps, "trainable": True, "precision": self._precision}
            norm[VARIABLES] = {"w": _array(layer.norm.weight), "b": _array(layer.norm.bias)}
            layers.append({**settings, **norms, "attention_layer": attention, "attn_layer_norm": norm})
        head = _head("NeighborGatedAttention", 1)
        return {**head, **settings, **norms, "layer_num": len(layers), "attention_layers": layers}

    def _type_embedding(self, table: NDArray[Any]) -> Record:
        """A linear layer on a type's one-hot vector. It always has a skip connection where its shape allows one."""
        count, width = table.shape
        [copies] = skip_copies([count, width], "torch")
        skipped = np.tile(np.eye(count, dtype=table.dtype), copies) if copies else 0
        layer = {**_head("Layer", 1), "bias": False, "use_timestep": False, "activation_function": "Linear"}
        layer |= {
            "resnet": True,
            "precision": self._precision,
            VARIABLES: {"w": table - skipped, "b": None, "idt": None},
        }
        settings = {"neuron": [width], "activation_function": "Linear", "resnet_dt": False}
        settings["precision"] = self._precision
        return {
            **_head("TypeEmbedNet", 2),
            **settings,
            "ntypes": count,
            "type_map": self.type_map,
            "trainable": True,
            "padding": True,
            "use_econf_tebd": False,
            "use_tebd_bias": False,
            "embedding": {
                **_head("EmbeddingNetwork", 2),
                **settings,
                "in_dim": count,
                "bias": False,
                "layers": [layer],
            },
        }

    def _embedding(self, network: nn.Module, part: Single) -> Record:
        layers = [self._layer(layer, part.activation_function) for layer in network.children()]
        return {
            **_head("EmbeddingNetwork", 2),
            **part.model_dump(include={"neuron", "activation_function", "resnet_dt"}),
            "in_dim": len(layers[0][VARIABLES]["w"]),
            "bias": True,
            "precision": self._precision,
            "layers": layers,
        }

    def _fitting_network(self, kind: int) -> Record:
        fitting = self._recipe.fitting
        layers = [self._layer(layer, fitting.activation_function) for layer in self._module.network(kind).children()]
        first = layers[0][VARIABLES]
        first["w"] = self._widened(first["w"], kind)
        return {
            **_head("FittingNetwork", 1),
            **fitting.model_dump(exclude={"skips"}),
            "in_dim": len(first["w"]),
            "out_dim": len(layers[-1][VARIABLES]["b"]),
            "precision": self._precision,
            "bias_out": True,
            "layers": layers,
        }

    def _widened(self, weight: NDArray[Any], kind: int) -> NDArray[Any]:
        """A first layer's weights, with rows of zeros for the features that were split off for other types."""
        parts = self._recipe.descriptor.parts
        *blocks, parameters = np.split(weight, np.cumsum([part.sizes[0] for part in parts]))
        rows = []
        for part, block in zip(parts, blocks, strict=True):
            rows += [block * (centre == kind) for centre in self._kinds] if is_split(part) else [block]
        return np.concatenate([*rows, parameters])

    def _layer(self, layer: nn.Module, activation: str = "none") -> Record:
        assert isinstance(layer, Linear)
        step, copies = (layer.step, layer.copies) if isinstance(layer, Layer) else (None, 0)
        return {
            **_head("Layer", 1),
            "bias": True,
            "use_timestep": step is not None,
            "activation_function": activation if isinstance(layer, Layer) else "none",
            "resnet": bool(copies),
            "precision": self._precision,
            VARIABLES: {
                "w": _array(layer.weight),
                "b": _array(layer.bias),
                "idt": None if step is None else _array(step),
            },
        }

    def _collection(self, kind: str, axes: int, networks: list[Record]) -> Record:
        """It has `axes` axes of types. The first, which is the centre's, runs fastest."""
        sizes = {"ndim": axes, "ntypes": len(self.type_map)}
        return {**_head("NetworkCollection", 1), **sizes, "network_type": kind, "networks": networks}


def _head(kind: str, version: int, name: str | None = None) -> Record:
    return {"@class": kind, "@version": version, **({"type": name} if name else {})}


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().cpu().numpy().copy()


def _as_input(model: Record, descriptors: Sequence[Record]) -> Record:
    """The section `model` of an input.json, from which `dp compress` and `dp train --finetune` rebuild the model."""
    parts = []
    for record in descriptors:
        part = {key: value for key, value in record.items() if key not in _NOT_IN_INPUT and value is not None}
        parts.append({**part, "type": OTHER_NAMES.get(record["type"], record["type"])})
    names: tuple[str, ...] = ("type", "neuron", "activation_function", "resnet_dt", "precision")
    names += ("numb_fparam", "numb_aparam") if model["fitting"]["type"] == "ener" else ()
    return {
        "type_map": model["type_map"],
        "descriptor": {"type": "hybrid", "list": parts} if parts[1:] else parts[0],
        "fitting_net": {name: model["fitting"][name] for name in names},
        "atom_exclude_types": model["atom_exclude_types"],
    }
