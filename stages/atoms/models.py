"""Deep potentials and dipole models, described without importing torch."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, FiniteFloat, NonNegativeFloat, NonNegativeInt, PositiveInt

from pipeline import ConfigError, Model, ModelFormat, Role, Spec, Storage, limits
from stages.arguments.options import Options
from stages.atoms.descriptors import Activation, Descriptor, SeA, type_numbers
from stages.atoms.skips import SKIPS, Skips, skip_copies
from stages.atoms.table import PARAMETERS

if TYPE_CHECKING:
    import torch

    from stages.atoms.networks.heads import Fitted

    Batch = Mapping[str, torch.Tensor]


class Fitting(Options):
    """The networks that turn an atom's features into its energy or dipole."""

    neuron: tuple[limits.Width, ...] = (120, 120, 120)
    activation_function: Activation = "tanh"
    resnet_dt: bool = True
    """Scale the layers that have a skip connection by learned vectors."""
    skips: Skips = "equal"
    """Which layers have a skip connection: all that are as wide as their input. In deepmd-kit, `torch` has one also
    where a layer is twice as wide, and `tensorflow` never in the first layer."""

    def copies(self, inputs: int, skips: Skips | None = None) -> list[int]:
        """How many copies of its input each hidden layer adds to its output; with `skips`, by that rule instead."""
        return skip_copies([inputs, *self.neuron], skips or self.skips)


class AtomicModel(Model):
    """A descriptor, and a fitting network for each type; or one for all, if the descriptor tells them apart."""

    descriptor: Descriptor = SeA()
    fitting: Fitting = Fitting()
    precision: Literal["float64", "float32"] = "float64"
    """Of the networks. Distances, and sums of energies and forces, are always float64."""
    stat_frames: PositiveInt = 10
    """The frames of each training system that statistics are taken from."""

    def check(self, spec: Spec) -> None:
        if spec.extras.get("task") != self._task:
            raise ConfigError(f"this model is for the task `{self._task}`", hint="change one of them", field="model")
        for part in self.descriptor.parts:
            part.check(spec)

    def calibrate(self, spec: Spec, batches: Iterator[Batch]) -> Spec:
        from stages.atoms.networks.statistics import first_frames

        matrices = [part.measuring(spec) for part in self.descriptor.parts]

        def noted() -> Iterator[Batch]:
            for batch in first_frames(batches, self.stat_frames):
                for moments in matrices:
                    moments.add(batch)
                yield batch

        statistics = self._statistics(spec, noted())
        statistics |= {"type_map": spec.extras["type_map"], "matrices": [moments.result() for moments in matrices]}
        return replace(spec, extras={**spec.extras, "statistics": statistics})

    def check_start(self, stored: Spec, spec: Spec) -> None:
        for part in self.descriptor.parts:
            if part.neighbors not in stored.extras.get("neighbors", ()):
                continue
            before, now = part.lists(stored), part.lists(spec)
            if (before.rcut, before.sel) != (now.rcut, now.sel):
                warnings.warn(
                    f"the weights of `init_from` were trained with `rcut: {before.rcut:g}, sel: {list(before.sel)}`, "
                    f"and the list '{now.name}' has `rcut: {now.rcut:g}, sel: {list(now.sel)}`, so the run starts from "
                    "other predictions than theirs; to keep them, give `neighbor_stats` the former",
                    stacklevel=1,
                )

    def read_weights(self, storage: Storage, url: str) -> tuple[Batch, Spec | None] | None:
        if (folder := ModelFormat.opened(storage, url)) is None:
            return None
        theirs = Model.model_validate(folder.parts().model)
        assert isinstance(theirs, AtomicModel)
        spec = folder.spec()
        ours, stored = self._settings(spec), theirs._settings(spec)
        if changed := [name for name in stored if _differ(ours.get(name), stored[name])]:
            raise ConfigError(
                f"the model in {url.rpartition('/')[2]} is built otherwise, so its weights would mean something else",
                hint="give `model` " + ", ".join(f"`{name}: {json.dumps(stored[name])}`" for name in changed),
                field="init_from",
            )
        return folder.weights(), spec

    def _settings(self, spec: Spec) -> dict[str, Any]:
        """Those that decide what a set of weights computes, by their paths."""
        found: dict[str, Any] = {f"numb_{name}": self.parameters.get(name, 0) for name in PARAMETERS}
        found |= {f"fitting.{name}": value for name, value in self.fitting.model_dump(mode="json").items()}
        parts = self.descriptor.parts
        for number, part in enumerate(parts):
            path = f"descriptor.descriptors.{number}" if parts[1:] else "descriptor"
            fields = part.model_dump(mode="json", exclude={"neighbors"})
            if "exclude_types" in fields:
                fields["exclude_types"] = sorted(map(sorted, fields["exclude_types"]))
            found |= {f"{path}.{name}": value for name, value in fields.items()}
        # Several rules may give the same skip connections.
        copies = {rule: self.fitting.copies(self.fitting_inputs, rule) for rule in SKIPS}
        return {**found, "fitting.skips": next(rule for rule in SKIPS if copies[rule] == copies[self.fitting.skips])}

    def build(self, spec: Spec) -> torch.nn.Module:
        import torch

        from stages.atoms.networks.smooth import side_by_side
        from stages.atoms.networks.tables import install_tables

        statistics, parts = spec.extras["statistics"], self.descriptor.parts
        before, now = list(statistics["type_map"]), list(spec.extras["type_map"])
        if before != now:
            hint = f"fetch the data with `format: {{use: deepmd, type_map: [{', '.join(before)}]}}`"
            raise ConfigError(
                f"the weights are for the types {before}, the data has {now}", hint=hint, field="init_from"
            )
        if len(parts) != len(statistics["matrices"]) or not self._needed() <= statistics.keys():
            hint = "give the model the fields that it was trained with"
            raise ConfigError("the weights are those of another kind of model", hint=hint, field="init_from")
        built = [part.build(spec, own) for part, own in zip(parts, statistics["matrices"], strict=True)]
        module = self._assemble(spec, side_by_side(built))
        if "tables" in spec.extras:
            install_tables(module, spec.extras["tables"])
        return module.to(getattr(torch, self.precision))

    @property
    def parameters(self) -> dict[str, int]:
        """How many values of `fparam` and of `aparam` it takes, where it takes any."""
        return {}

    @property
    def fitting_inputs(self) -> int:
        return sum(part.sizes[0] for part in self.descriptor.parts) + sum(self.parameters.values())

    @property
    def shares_fitting(self) -> bool:
        return any(part.mixes_types for part in self.descriptor.parts)

    @property
    def _task(self) -> str:
        raise NotImplementedError

    def _needed(self) -> set[str]:
        """The statistics that it needs besides the descriptor's."""
        return set()

    def _statistics(self, spec: Spec, batches: Iterator[Batch]) -> dict[str, Any]:
        """Those of `_needed`. It must go through all the batches, since the descriptor's are taken on the way."""
        for _ in batches:
            pass
        return {}

    def _assemble(self, spec: Spec, descriptor: torch.nn.Module) -> Fitted:
        raise NotImplementedError

    def networks(self, types: Sequence[int], outputs: int) -> dict[int, torch.nn.Module]:
        """A fitting network for each type. With `shares_fitting`, all have the same one."""
        from stages.atoms.networks.layers import fitting_network

        fitting, inputs = self.fitting, self.fitting_inputs

        def network() -> torch.nn.Module:
            sizes = [inputs, *fitting.neuron]
            return fitting_network(sizes, fitting.skips, outputs, fitting.activation_function, fitting.resnet_dt)

        return dict.fromkeys(types, network()) if self.shares_fitting else {kind: network() for kind in types}


class DeepPotential(AtomicModel):
    """Energy as a sum over atoms, with its forces and virial, for the task `potential`."""

    numb_fparam: NonNegativeInt = 0
    """The values of `fparam`, such as an electronic temperature, which the fitting networks are given too."""
    numb_aparam: NonNegativeInt = 0
    """Likewise of `aparam`, which each atom has its own of."""
    atom_ener: Annotated[dict[str, FiniteFloat], Role.UNORDERED] = Field(default_factory=dict)
    """The energy bias of some elements, in eV. That of the others is fitted to the systems' mean energies."""
    rcond: NonNegativeFloat = 1e-3
    """That fit ignores singular values below this share of the largest."""

    def check(self, spec: Spec) -> None:
        super().check(spec)
        type_numbers(list(self.atom_ener), spec, "model.atom_ener")
        for name, count in self.parameters.items():
            if count != (found := spec.extras["parameters"].get(name, 0)):
                message = f"the model takes {count} values of `{name}`, and the data has {found}"
                raise ConfigError(message, hint=f"set `numb_{name}: {found}`", field=f"model.numb_{name}")

    @property
    def parameters(self) -> dict[str, int]:
        counts = {"fparam": self.numb_fparam, "aparam": self.numb_aparam}
        return {name: count for name, count in counts.items() if count}

    @property
    def _task(self) -> str:
        return "potential"

    def _needed(self) -> set[str]:
        return {"energy_bias", *self.parameters}

    def _statistics(self, spec: Spec, batches: Iterator[Batch]) -> dict[str, Any]:
        from stages.atoms.networks.statistics import MeanEnergies, ParameterMoments

        energies = MeanEnergies(len(spec.extras["type_map"]))
        parameters = {name: ParameterMoments(name) for name in self.parameters}
        for batch in batches:
            energies.add(batch)
            for moments in parameters.values():
                moments.add(batch)
        types = type_numbers(list(self.atom_ener), spec, "model.atom_ener")
        bias = energies.bias(dict(zip(types, self.atom_ener.values(), strict=True)), self.rcond)
        return {"energy_bias": bias, **{name: moments.result() for name, moments in parameters.items()}}

    def _assemble(self, spec: Spec, descriptor: torch.nn.Module) -> Fitted:
        from stages.atoms.networks.heads import EnergyModel

        networks = self.networks(range(len(spec.extras["type_map"])), 1)
        return EnergyModel(descriptor, networks, self.shares_fitting, spec.extras["statistics"])


class DeepDipole(AtomicModel):
    """A vector for each atom of some elements, such as the offset of its Wannier centroid, for the task `dipole`."""

    elements: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default all."""

    def check(self, spec: Spec) -> None:
        super().check(spec)
        self.types(spec)
        if not any(part.sizes[1] for part in self.descriptor.parts):
            message = "a dipole needs a descriptor that sees directions"
            raise ConfigError(message, hint="use se_e2_a or se_atten", field="model.descriptor")

    def types(self, spec: Spec) -> list[int]:
        """The numbers of `elements`, in the order of the type map."""
        return sorted(set(type_numbers(self.elements or spec.extras["type_map"], spec, "model.elements")))

    def _settings(self, spec: Spec) -> dict[str, Any]:
        return {**super()._settings(spec), "elements": [spec.extras["type_map"][kind] for kind in self.types(spec)]}

    @property
    def _task(self) -> str:
        return "dipole"

    def _assemble(self, spec: Spec, descriptor: torch.nn.Module) -> Fitted:
        from stages.atoms.networks.heads import DipoleModel

        vectors = sum(part.sizes[1] for part in self.descriptor.parts)
        return DipoleModel(descriptor, self.networks(self.types(spec), vectors), self.shares_fitting)


def _differ(a: Any, b: Any) -> bool:
    """A catalog may have rounded a number."""
    return not math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else bool(a != b)
