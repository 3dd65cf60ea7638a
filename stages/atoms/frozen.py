"""A frozen model: all that inference needs, in one safetensors file, and its use on single configurations."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline import ConfigError, DataError, Model, ModelFolder, ModelFormat, Spec, Storage, load_model, serial, urls
from stages.atoms.charges import Charges
from stages.atoms.frames import Configuration
from stages.atoms.models import AtomicModel
from stages.atoms.networks.ewald import reciprocal_energy
from stages.atoms.networks.geometry import Atoms
from stages.atoms.networks.heads import DipoleModel, Fitted
from stages.trained.transform import ModelTransform, building

_DIPOLES = "dipoles/"


@dataclass(frozen=True)
class Frozen:
    """A model of atoms that needs no dataset. Call it with a `Configuration`."""

    description: Mapping[str, Any]
    """The model, as a catalog writes it."""
    recipe: AtomicModel
    spec: Spec
    module: Fitted
    catalog: str
    """The resolved catalog that it was trained from."""
    modifier: Modifier | None = None

    @classmethod
    def read(cls, storage: Storage, url: str) -> Frozen:
        """From a frozen file, from the folder of a stage that left a model, or from deepmd-kit's file."""
        folder = ModelFormat.opened(storage, url) or ModelFolder(storage, url)
        try:
            storage.stat(folder.weights_url)
        except (FileNotFoundError, NotADirectoryError):
            hint = "give the `url` that a run reported for a `freeze`, `compress` or `train` stage, or a frozen file"
            raise ConfigError(f"there is no {urls.redact(folder.weights_url)}", hint=hint) from None
        metadata = folder.metadata()
        if "model" in metadata:
            return cls._unpack(metadata, folder.weights())
        if folder.is_file:
            hint = "give its folder, or freeze it with a stage `{use: freeze}`"
            raise ConfigError(f"{urls.redact(url)} holds weights alone", hint=hint)
        with building():
            loaded = load_model(folder.url, storage=storage)
        assert isinstance(loaded.module, Fitted)
        description = folder.parts().model
        model_steps = [step for _, step in loaded.chain.steps if isinstance(step, ModelTransform)]
        modifier = next((Modifier.of(step) for step in model_steps if isinstance(step, Charges)), None)
        return cls(description, _recipe(description), loaded.spec, loaded.module, folder.catalog(), modifier)

    def on(self, device: str | torch.device) -> Frozen:
        """Move it to a device, for inference alone."""
        self.module.to(device).requires_grad_(False)
        if self.modifier:
            self.modifier.dipoles.on(device)
        return self

    def dumps(self) -> bytes:
        """The frozen file. All but the weights is JSON in its metadata."""
        metadata, weights = self._pack()
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in weights.items()}, metadata)

    def batch(self, atoms: Configuration) -> dict[str, Tensor]:
        """A batch of one frame, with its neighbour lists, on the module's device."""
        numbers = {name: number for number, name in enumerate(self.spec.extras["type_map"])}
        if unknown := sorted(set(atoms.elements) - numbers.keys()):
            raise DataError(f"there is an atom of {unknown[0]}, and the model knows only {', '.join(numbers)}")
        types = np.array([numbers[name] for name in atoms.elements])
        for name, count in self.recipe.parameters.items():
            if (given := np.shape(atoms.parameters.get(name, ()))[-1]) != count:
                raise DataError(f"the model takes {count} values of `{name}`, and the frame has {given}")
        arrays = {"coord": atoms.coord, "type": types, **atoms.parameters}
        if atoms.box is not None:
            arrays["box"] = atoms.box
        for lists in {part.lists(self.spec) for part in self.recipe.descriptor.parts}:
            arrays |= zip(lists.variables, lists.lists(atoms.coord, types, atoms.box, atoms.periodic), strict=True)
        device = next(self.module.parameters()).device
        return {name: torch.tensor(values[None], device=device) for name, values in arrays.items()}

    def __call__(self, atoms: Configuration) -> dict[str, NDArray[Any]]:
        """What the model gives, with the modifier's part added."""
        with torch.no_grad():
            found = {name: values[0].cpu().numpy() for name, values in self.module(self.batch(atoms)).items()}
        added = self.modifier(atoms) if self.modifier else {}
        return {name: values + added[name] if name in added else values for name, values in found.items()}

    def _pack(self) -> tuple[dict[str, str], dict[str, Tensor]]:
        records = {"model": self.description, "spec": dataclasses.asdict(self.spec)}
        metadata = {"catalog": self.catalog, **{name: serial.dumps(own).decode() for name, own in records.items()}}
        weights = dict(self.module.state_dict())
        if self.modifier:
            described, more = self.modifier.dipoles._pack()
            metadata |= {"charges": self.modifier.charges.model_dump_json(), "dipoles": json.dumps(described)}
            weights |= {_DIPOLES + name: tensor for name, tensor in more.items()}
        return metadata, weights

    @classmethod
    def _unpack(cls, metadata: Mapping[str, str], weights: Mapping[str, Tensor]) -> Frozen:
        description = serial.loads(metadata["model"].encode())
        spec = Spec(**serial.loads(metadata["spec"].encode()))
        recipe = _recipe(description)
        with building():
            module = recipe.build(spec).eval()
        assert isinstance(module, Fitted)
        module.load_state_dict({name: tensor for name, tensor in weights.items() if not name.startswith(_DIPOLES)})
        modifier = None
        if "charges" in metadata:
            more = {name[len(_DIPOLES) :]: tensor for name, tensor in weights.items() if name.startswith(_DIPOLES)}
            dipoles = cls._unpack(json.loads(metadata["dipoles"]), more)
            modifier = Modifier(dipoles, Charges.model_validate_json(metadata["charges"]))
        return cls(description, recipe, spec, module, metadata["catalog"], modifier)


def _recipe(description: Mapping[str, Any]) -> AtomicModel:
    if not isinstance(recipe := Model.model_validate(description), AtomicModel):
        raise ConfigError(f"the model is a {description['use']}", hint="give a deep_potential or a deep_dipole")
    return recipe


@dataclass(frozen=True)
class Modifier:
    """The long-range energy of charges on the atoms, and on the sites that a dipole model puts beside some."""

    dipoles: Frozen
    charges: Charges

    @classmethod
    def of(cls, stage: ModelTransform) -> Modifier:
        """The modifier that a `dipole_charge` stage describes."""
        charges = Charges(**{name: getattr(stage, name) for name in Charges.model_fields})
        return cls(stage.loaded(lambda folder: Frozen.read(folder.storage, folder.url)), charges)

    def __post_init__(self) -> None:
        type_map = self.dipoles.spec.extras["type_map"]
        selected = [type_map[kind] for kind in self.dipoles.module.types]
        for field, elements in (("sys_charge_map", type_map), ("model_charge_map", selected)):
            if len(given := getattr(self.charges, field)) != len(elements):
                hint = f"give one for each of {', '.join(elements)}, in that order"
                raise ConfigError(f"`{field}` has {len(given)} charges", hint=hint, field=field)

    def __call__(self, configuration: Configuration) -> dict[str, NDArray[Any]]:
        """Its `energy`, `force` and `virial`, which follow the sites as they move with the atoms."""
        if configuration.box is None or np.isnan(configuration.box).any() or not np.all(configuration.periodic):
            raise DataError("an Ewald sum needs a cell that repeats in all three directions")
        model, settings = self.dipoles.module, self.charges
        assert isinstance(model, DipoleModel)
        batch = self.dipoles.batch(configuration)
        box = batch["box"][0].double()
        with torch.enable_grad():
            atoms = Atoms(batch, model.types)
            offsets = model.dipoles(atoms)
            coord = batch["coord"][0].double().clone().requires_grad_()
            strain = torch.eye(3).to(box).requires_grad_()
            sites = torch.cat([coord @ strain, (coord @ strain)[atoms.places] + offsets])
            of_atoms = box.new_tensor(settings.sys_charge_map)
            of_tips = torch.zeros_like(of_atoms)
            of_tips[model.types] = box.new_tensor(settings.model_charge_map)
            charge = torch.cat([of_atoms[atoms.all_types], of_tips[atoms.types]])
            energy = reciprocal_energy(sites, charge, box @ strain, settings.ewald_beta, settings.ewald_h)
            # The energy changes as the sites move with their atoms, and as the dipoles themselves change.
            pull, stress = torch.autograd.grad(energy, [coord, strain], retain_graph=True)
            through = atoms.derivatives(energy, virial=True, create_graph=False)
        found = {"energy": energy, "force": through["force"][0] - pull, "virial": through["virial"][0] - stress}
        return {name: values.detach().cpu().numpy() for name, values in found.items()}
