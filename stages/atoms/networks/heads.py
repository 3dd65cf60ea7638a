"""Whole models: a descriptor, and fitting networks that turn its features into energies or dipoles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipeline import DataError, devices
from stages.atoms.networks.geometry import Atoms, may_check
from stages.atoms.table import PARAMETERS


class Fitted(nn.Module):
    """A descriptor and its fitting networks."""

    def __init__(self, descriptor: nn.Module, networks: Mapping[int, nn.Module], shared: bool) -> None:
        """`networks` has an entry for each type that the model answers for; all the same one, if `shared`."""
        super().__init__()
        self.descriptor, self.types, self.shared = descriptor, list(networks), shared
        self.fitting = nn.ModuleList(list(networks.values())[: 1 if shared else None])

    def network(self, kind: int) -> nn.Module:
        return self.fitting[0 if self.shared else self.types.index(kind)]


class EnergyModel(Fitted):
    """Takes a batch with neighbour lists. Gives `energy`, `atom_ener`, `force` and `virial`, in float64."""

    def __init__(
        self, descriptor: nn.Module, networks: Mapping[int, nn.Module], shared: bool, statistics: Mapping[str, Any]
    ) -> None:
        super().__init__(descriptor, networks, shared)
        # No buffers, which would follow the networks into float32.
        self._bias = torch.tensor(statistics["energy_bias"], dtype=torch.float64)
        self._scales = {
            name: torch.tensor(statistics[name], dtype=torch.float64) for name in PARAMETERS if name in statistics
        }

    def forward(self, batch: Mapping[str, Tensor], virial: bool = True) -> dict[str, Tensor]:
        with torch.enable_grad():
            atoms = Atoms(batch, self.types)
            given, parts = self._parameters_of(atoms), []
            for kind, features in self.descriptor(atoms).items():
                x = features.invariant
                if given:
                    x = torch.cat([x, *(values[atoms.by_type[kind]].to(x) for values in given)], -1)
                parts.append(self.network(kind)(x)[:, 0])
            energies = torch.cat(parts)
            found = atoms.derivatives(energies, virial=virial, create_graph=self.training)
        energies = energies if self.training else energies.detach()
        each = atoms.spread(energies + devices.send(self._bias, energies.device)[atoms.types])
        return {"energy": each.sum(1), "atom_ener": each, **found}

    def _parameters_of(self, atoms: Atoms) -> list[Tensor]:
        """The standardised frame and atom parameters of each atom."""
        found = []
        for name, scale in self._scales.items():
            values = atoms.batch[name]
            values = values[atoms.frame] if name == "fparam" else values.flatten(0, 1)[atoms.places]
            if may_check(self, values) and values.isnan().any():
                hint = f"give every system its {name}.npy, or set `numb_{name}: 0`"
                raise DataError(f"the model takes `{name}`, and some frames have none", hint=hint)
            mean, std = devices.send(scale, values.device)
            found.append((values - mean) / std)
        return found


class DipoleModel(Fitted):
    """Gives `atomic_dipole`, which is zero but for the `selected` atoms, and its sum, `dipole`."""

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        atoms = Atoms(batch, self.types)
        each = atoms.spread(self.dipoles(atoms))
        selected = atoms.spread(torch.ones_like(atoms.places, dtype=torch.bool))
        return {"dipole": each.sum(1), "atomic_dipole": each, "selected": selected}

    def dipoles(self, atoms: Atoms) -> Tensor:
        """`(atom, 3)`, in the order of `atoms`."""
        parts = [
            (features.equivariant * self.network(kind)(features.invariant)[:, None]).sum(-1).double()
            for kind, features in self.descriptor(atoms).items()
        ]
        # A batch may have no such atom. Its loss must still have a gradient.
        return torch.cat(parts) if parts else atoms.coord.new_zeros(0, 3) * next(self.parameters()).sum()
