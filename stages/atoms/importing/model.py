"""The `model` and `loss` of an input, as a catalog's `model` and `task`, and the neighbour lists that they need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pipeline import Component
from stages.atoms.descriptors import SeA, SeAtten, SeAttenV2, SeR
from stages.atoms.importing.keys import Keys
from stages.atoms.tasks import Potential

_DESCRIPTORS: dict[str, type[Component]] = {"se_e2_a": SeA, "se_e2_r": SeR}
_DESCRIPTORS |= {"se_atten": SeAtten, "se_atten_v2": SeAttenV2}
_ALIASES = {"se_a": "se_e2_a", "se_r": "se_e2_r", "dpa1": "se_atten"}
_TITLES = {"dpa2": " (DPA-2)", "dpa3": " (DPA-3)"}
_ONE_SEED = "the train stage's one `seed` draws all the weights"
_TRAINED = "every weight is trained"


class ModelImport:
    """`elements` gives the type map, for keys that name elements by number; it is empty if that is not known."""

    def __init__(self, keys: Keys, seed: int, elements: Callable[[], Sequence[str]]) -> None:
        self._keys, self._seed, self._elements = keys, seed, elements
        self._precisions: list[tuple[Keys, str]] = []
        self.lists: list[dict[str, Any]] = []
        """The fields of each `neighbor_stats`."""
        self.fields: dict[str, Any] = {
            "use": "deep_potential",
            "descriptor": self._descriptor(keys.section("descriptor")),
        }
        self._fitting(keys.section("fitting_net"))
        if (kind := keys.typed("standard", "type")) != "standard":
            keys.refuse("type", f"only the standard model is built here, not `{kind}`")
        keys.expect("data_stat_protect", 0.01, "standard deviations are kept above 0.01")
        if self._precisions and all(precision == "float32" for _, precision in self._precisions):
            self.fields["precision"] = "float32"
            return
        for own, precision in self._precisions:
            if precision not in ("default", "float64"):
                own.drop("precision", "all networks share one precision, which is float64 unless all ask for float32")

    @property
    def is_dipole(self) -> bool:
        return bool(self.fields["use"] == "deep_dipole")

    def task(self, keys: Keys) -> dict[str, Any]:
        wanted = "tensor" if self.is_dipole else "ener"
        if (kind := keys.typed(wanted, "type")) != wanted:
            keys.refuse("type", f"this fitting net is trained with the loss `{wanted}`, not `{kind}`")
        if not self.is_dipole:
            keys.expect("enable_atom_ener_coeff", False, "the energy is the plain sum over atoms")
            return {"use": "potential", **keys.pick(Potential.model_fields)}
        given = {
            "pref": keys.take("pref", "pref_weight"),
            "pref_atomic": keys.take("pref_atomic", "pref_atomic_weight"),
        }
        return {"use": "dipole", **{name: value for name, value in given.items() if value is not None}}

    def _descriptor(self, keys: Keys) -> dict[str, Any]:
        given = keys.typed("", "type")
        kind = _ALIASES.get(given, given)
        if kind == "se_ar":
            parts = [keys.within(name, {**keys.typed({}, name), "type": f"se_{name}"}) for name in "ar"]
            return {"use": "hybrid", "descriptors": list(map(self._descriptor, parts))}
        if kind == "hybrid":
            items = keys.items("list")
            if not items or not all(isinstance(item, dict) for item in items):
                keys.refuse("list", "it must be a list of descriptors")
            parts = [keys.within(f"list.{i}", item) for i, item in enumerate(items) if isinstance(item, dict)]
            return {"use": "hybrid", "descriptors": list(map(self._descriptor, parts))}
        if kind not in _DESCRIPTORS:
            found = f"`{given}`{_TITLES.get(given, '')} is not built here" if given else "it is missing"
            keys.refuse("type", f"{found}; the descriptors are {', '.join(_DESCRIPTORS)} and hybrid")
            keys.close(f"it belongs to `{given}`" if given else "it belongs to a descriptor without a type")
            return {}
        attends, known = kind.startswith("se_atten"), _DESCRIPTORS[kind].model_fields.keys() - {"neighbors"}
        fields = {"use": kind, **self._list(keys, attends)}
        if "axis_neuron" in known and (axis := keys.take("axis_neuron", "n_axis_neuron")) is not None:
            fields["axis_neuron"] = axis
        if pairs := keys.items("exclude_types"):
            if attends:
                keys.drop("exclude_types", "with attention, all elements see each other")
            else:
                fields["exclude_types"] = [self._named(keys, "exclude_types", pair) for pair in pairs]
        if attends:
            keys.expect("attn_mask", False, "a neighbour attends to itself too")
            fields |= self._type_embedding
        self._network(keys)
        return fields | keys.pick(known)

    def _list(self, keys: Keys, attends: bool) -> dict[str, Any]:
        """Descriptors with one cutoff and `sel` share their list."""
        sel = keys.take("sel")
        if attends and isinstance(sel, list) and all(isinstance(count, int) for count in sel):
            sel = sum(sel)
        fields = {"rcut": keys.typed(6.0, "rcut"), "sel": "auto" if sel is None else sel}
        fields |= {"by_type": False} if attends else {}
        if fields not in self.lists:
            self.lists.append(fields)
        return {"neighbors": list_name(number)} if (number := self.lists.index(fields)) else {}

    @functools.cached_property
    def _type_embedding(self) -> dict[str, Any]:
        keys = self._keys.section("type_embedding")
        *hidden, width = keys.items("neuron") or [None]
        if hidden:
            keys.drop("neuron", "types are embedded by one table, as wide as the last of these layers")
        return {} if width is None else {"tebd_dim": width}

    def _fitting(self, keys: Keys) -> None:
        kind = keys.typed("ener", "type")
        if kind not in ("ener", "dipole"):
            keys.refuse("type", f"`{kind}` is not built here; the fitting nets are ener and dipole")
        neuron = keys.take("neuron", "n_neuron")
        if fitting := ({} if neuron is None else {"neuron": neuron}) | keys.pick(["resnet_dt", "activation_function"]):
            self.fields["fitting"] = fitting
        self._network(keys)
        if kind == "dipole":
            self.fields["use"] = "deep_dipole"
            if (chosen := keys.take("sel_type", "dipole_type")) is not None:
                self.fields["elements"] = self._named(
                    keys, "sel_type", chosen if isinstance(chosen, list) else [chosen]
                )
            return
        self.fields |= keys.pick(["numb_fparam", "numb_aparam", "rcond"])
        if fixed := {i: value for i, value in enumerate(keys.items("atom_ener")) if value is not None}:
            self.fields["atom_ener"] = dict(
                zip(self._named(keys, "atom_ener", list(fixed)), fixed.values(), strict=False)
            )

    def _network(self, keys: Keys) -> None:
        """The keys that every network has."""
        self._precisions.append((keys, keys.typed("default", "precision")))
        keys.expect("seed", self._seed, _ONE_SEED)
        trainable = keys.take("trainable")
        if trainable is not None and not all(trainable if isinstance(trainable, list) else [trainable]):
            keys.drop("trainable", _TRAINED)

    def _named(self, keys: Keys, name: str, numbers: Any) -> list[str]:
        elements = self._elements()
        if not elements:
            keys.refuse(name, "it names elements by number, so it needs `model.type_map`, or the data (--data)")
        elif not isinstance(numbers, list) or not all(type(n) is int and 0 <= n < len(elements) for n in numbers):
            keys.refuse(name, f"{numbers} are not numbers of the elements {list(elements)}")
        else:
            return [elements[number] for number in numbers]
        return []


def list_name(number: int) -> str:
    return f"neighbors_{number + 1}" if number else "neighbors"
