"""The `model` and `loss` of an input, as a catalog's `model` and `task`, and the neighbour lists that they need."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pipeline import Component, ConfigError, Model
from stages.atoms.descriptors import OTHER_NAMES, SeA, SeAtten, SeAttenV2, SeR
from stages.atoms.importing.keys import Keys
from stages.atoms.models import AtomicModel
from stages.atoms.neighbors import list_name
from stages.atoms.skips import SKIPS
from stages.atoms.table import PARAMETERS
from stages.atoms.tasks import Dipole, Potential

_DESCRIPTORS: dict[str, type[Component]] = {"se_e2_a": SeA, "se_e2_r": SeR}
_DESCRIPTORS |= {"se_atten": SeAtten, "se_atten_v2": SeAttenV2}
_TITLES = {"dpa2": " (DPA-2)", "dpa3": " (DPA-3)"}
_ONE_SEED = "the train stage's one `seed` draws all the weights"
_TRAINED = "every weight is trained"
_ONLY_ON_TORCH = ("tebd_dim", "scaling_factor", "normalize", "temperature", "concat_output_tebd", "use_econf_tebd")
_TENSORFLOW_LN_EPS = 1e-3

Backend = Literal["tensorflow", "torch"]


def backend_of(model: Any) -> Backend:
    """The one that an input's `model` is written for: TensorFlow, as for `dp train`, unless it has keys of torch's."""
    if not isinstance(model, dict):
        return "tensorflow"
    inner = [model.get("descriptor"), *(model["list"] if isinstance(model.get("list"), list) else ())]
    named = model.get("type") == "dpa1" or any(key in model for key in (*_ONLY_ON_TORCH, "atom_exclude_types"))
    return "torch" if named or "torch" in map(backend_of, inner) else "tensorflow"


class ModelImport:
    """Reads the section `model` into `fields` and `lists`.

    `elements` gives the type map, for keys that name elements by number; it is empty if that is not known.
    """

    def __init__(self, keys: Keys, seed: int, elements: Callable[[], Sequence[str]], backend: Backend) -> None:
        self._keys, self._seed, self._elements = keys, seed, elements
        self._backend = backend
        self.depends_on_backend = False
        """Whether the other backend would make another model of the same input."""
        self._precisions: list[tuple[Keys, str]] = []
        self.lists: list[dict[str, Any]] = []
        """The fields of each `neighbor_stats`."""
        self.fields: dict[str, Any] = {
            "use": "deep_potential",
            "descriptor": self._descriptor(keys.section("descriptor")),
        }
        self._fitting(keys.section("fitting_net"))
        self._skips()
        if self.is_dipole and (excluded := keys.items("atom_exclude_types")):
            without = self._named(keys, "atom_exclude_types", excluded)
            self.fields["elements"] = [name for name in self.fields.get("elements", elements()) if name not in without]
        if (kind := keys.typed("standard", "type")) != "standard":
            keys.refuse("type", f"only the standard model is built here, not `{kind}`")
        keys.expect("data_stat_protect", 0.01, "standard deviations are kept above 0.01")
        self._precision()

    def _precision(self) -> None:
        if self._precisions and all(precision == "float32" for _, precision in self._precisions):
            self.fields["precision"] = "float32"
            return
        for own, precision in self._precisions:
            if precision not in ("default", "float64"):
                own.drop("precision", "all networks share one precision, which is float64 unless all ask for float32")

    @property
    def is_dipole(self) -> bool:
        return bool(self.fields["use"] == "deep_dipole")

    def reads(self, task: Mapping[str, Any]) -> set[str]:
        """The quantities of a system that this model needs, to be trained on a task and scored."""
        if self.is_dipole:
            return set(Dipole.labels)
        keys = {"atom_ener": "ae", "atom_pref": "pf"}
        labels = {name for name, key in keys.items() if task.get(f"start_pref_{key}") or task.get(f"limit_pref_{key}")}
        parameters = {name for name in PARAMETERS if self.fields.get(f"numb_{name}")}
        return {"energy", "force", "virial", *labels, *parameters}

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
        kind = OTHER_NAMES.get(given, given)
        if kind == "se_ar":
            parts = [keys.within(name, {**keys.typed({}, name), "type": f"se_{name}"}) for name in "ar"]
            return {"use": "hybrid", "descriptors": list(map(self._descriptor, parts))}
        if kind == "hybrid":
            items = keys.items("list")
            if not items or not all(isinstance(item, dict) for item in items):
                keys.refuse("list", "it must be a list of descriptors")
            parts = [keys.within(f"list.{i}", item) for i, item in enumerate(items) if isinstance(item, dict)]
            return {"use": "hybrid", "descriptors": list(map(self._descriptor, parts))}
        if kind == "loc_frame":
            return self._local_frame(keys)
        if kind not in _DESCRIPTORS:
            found = f"`{given}`{_TITLES.get(given, '')} is not built here" if given else "it is missing"
            keys.refuse("type", f"{found}; the descriptors are {', '.join(_DESCRIPTORS)}, loc_frame and hybrid")
            keys.close(f"it belongs to `{given}`" if given else "it belongs to a descriptor without a type")
            return {}
        attends = kind.startswith("se_atten")
        known = _DESCRIPTORS[kind].model_fields.keys() - {"neighbors"}
        fields = {"use": kind, **self._list(keys, keys.take("sel"), attends)}
        if "axis_neuron" in known and (axis := keys.take("axis_neuron", "n_axis_neuron")) is not None:
            fields["axis_neuron"] = axis
        if pairs := keys.items("exclude_types"):
            if attends:
                keys.drop("exclude_types", "with attention, all elements see each other")
            else:
                fields["exclude_types"] = [self._named(keys, "exclude_types", pair) for pair in pairs]
        if attends:
            fields |= self._attention(keys, kind)
        self._network(keys)
        fields |= keys.pick(known)
        if kind == "se_e2_r" and not fields.get("type_one_side"):
            self.depends_on_backend = True
            if self._backend == "torch":
                fields["type_one_side"] = True  # it has no other, whatever the key says
        return fields

    def _attention(self, keys: Keys, kind: str) -> dict[str, Any]:
        """The fields that the keys of the same names do not settle."""
        self.depends_on_backend = True
        keys.expect("attn_mask", False, "a neighbour attends to itself too")
        keys.expect("normalize", True, "queries, keys and values have unit length")
        fields = dict(self._type_embedding)
        scaling = keys.typed(1.0, "scaling_factor")
        if (stripped := keys.take("stripped_type_embedding")) is not None:
            fields["tebd_input_mode"] = "strip" if stripped else "concat"
        if (smooth := keys.take("smooth_type_embedding", "smooth_type_embdding")) is not None:
            fields["smooth_type_embedding"] = smooth
        if self._backend == "tensorflow":
            fields |= {"ln_eps": _TENSORFLOW_LN_EPS, "temperature": 1.0}
            if kind == "se_atten_v2" or smooth:
                keys.findings.notes.append(
                    "the attention fades at the cutoff as it does on torch; on TensorFlow it does so slightly otherwise"
                )
            return fields
        fields |= keys.pick(["attn"])
        width = fields.get("attn", SeAtten().attn)
        is_scaled = scaling != 1 and isinstance(width, int) and width * scaling > 0
        return {**fields, "temperature": (width * scaling) ** -0.5 if is_scaled else None}

    def _local_frame(self, keys: Keys) -> dict[str, Any]:
        near, far, rule = (keys.items(name) for name in ("sel_a", "sel_r", "axis_rule"))
        if not near or len(near) != len(far) or not all(type(count) is int for count in (*near, *far)):
            keys.refuse("sel_a", "it and `sel_r` must each list a number for every element")
            return {}
        lists = self._list(keys, [a + r for a, r in zip(near, far, strict=True)], attends=False)
        # Without a rule, DeePMD takes the first two slots.
        return {
            "use": "loc_frame",
            **lists,
            "sel_a": near,
            "sel_r": far,
            "axis_rule": rule or [0, 0, 0, 0, 0, 1] * len(near),
        }

    def _skips(self) -> None:
        """The backends give other layers of a fitting net a skip connection, though with usual widths they agree."""
        if self._keys.findings.refused:
            return
        with contextlib.suppress(ConfigError, ValueError):  # the catalog's own check names a wrong value
            model = Model.model_validate(self.fields)
            assert isinstance(model, AtomicModel)
            copies = {skips: model.fitting.copies(model.fitting_inputs, skips) for skips in SKIPS}
            self.depends_on_backend |= copies["tensorflow"] != copies["torch"]
            if copies[self._backend] != copies["equal"]:
                self.fields.setdefault("fitting", {})["skips"] = self._backend

    def _list(self, keys: Keys, sel: Any, attends: bool) -> dict[str, Any]:
        """Descriptors with one cutoff and `sel` share their list."""
        if attends and isinstance(sel, list) and all(isinstance(count, int) for count in sel):
            sel = sum(sel)
        fields = {"rcut": keys.typed(6.0, "rcut"), "sel": "auto" if sel is None else sel}
        if attends:
            fields["by_type"] = False
        if fields not in self.lists:
            self.lists.append(fields)
        number = self.lists.index(fields)
        return {"neighbors": list_name(number)} if number else {}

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
        fitting = {} if neuron is None else {"neuron": neuron}
        fitting |= keys.pick(["resnet_dt", "activation_function"])
        if fitting:
            self.fields["fitting"] = fitting
        self._network(keys)
        if kind == "dipole":
            self.fields["use"] = "deep_dipole"
            if (chosen := keys.take("sel_type", "dipole_type")) is not None:
                if self._backend == "torch":
                    keys.findings.notes.append("`sel_type` is followed, although deepmd-kit passes it over on torch")
                self.fields["elements"] = self._named(
                    keys, "sel_type", chosen if isinstance(chosen, list) else [chosen]
                )
            return
        self.fields |= keys.pick(["numb_fparam", "numb_aparam", "rcond"])
        if "rcond" not in self.fields:
            keys.findings.notes.append(
                "without `rcond`, the energy bias is fitted with 1e-3, and in deepmd-kit 3 with the machine's "
                "precision; they differ where the systems' compositions are nearly proportional"
            )
        if fixed := {i: value for i, value in enumerate(keys.items("atom_ener")) if value is not None}:
            keys.findings.notes.append(
                "`atom_ener` fixes the energy bias; deepmd-kit also takes away what the fitting net gives a lone atom"
            )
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
