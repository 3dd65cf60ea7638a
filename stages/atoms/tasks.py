"""The tasks `potential` and `dipole`. A sample is a frame, and the model is called with the whole batch."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from pipeline import ConfigError, Prediction, Schema, Spec, Step, Task
from stages.atoms import details, lcurve
from stages.atoms.neighbors import Neighborhood, neighborhoods
from stages.atoms.sampling import Systems
from stages.atoms.table import ATOM, PARAMETERS, SYSTEM, UNITS
from stages.trained.outputs import Outputs

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    Batch = Mapping[str, Tensor]
    Losses = tuple[Tensor, int, dict[str, tuple[Tensor, Tensor]]]

MODIFIED = {name: f"modifier_{name}" for name in ("energy", "force", "virial")}
"""The labels that a modifier explains a part of, and the variables that hold that part."""
_ATOMS_AT_ONCE = 512


class AtomicTask(Task):
    """What both tasks share. `spec.extras` has `type_map`, the lists' descriptions, and the widths of parameters."""

    exportable: ClassVar[bool] = False
    has_fixed_points: ClassVar[bool] = False
    name: ClassVar[str]
    labels: ClassVar[tuple[str, ...]]

    def sampling(self, schema: Schema) -> Mapping[str, Any]:
        data = schema.template
        lists = [name for own in neighborhoods(data).values() for name in own.variables]
        if not set(lists) <= set(data.variables):
            hint = "put `{use: neighbor_list}` after the last `neighbor_stats`, and train on that"
            raise ConfigError("the data has no neighbour lists", hint=hint, field="input")
        optional = ["box", *PARAMETERS, *self.labels, *MODIFIED.values()]
        return {"variables": ["coord", "type", *lists, *(name for name in optional if name in data)]}

    def sampler(self) -> Systems:
        return Systems()

    def spec(self, schema: Schema) -> Spec:
        data = schema.template
        given = self.sampling(schema)["variables"]
        parameters = {name: data[name].shape[-1] for name in PARAMETERS if name in given}
        labels = [name for name in self.labels if name in given]
        return self.spec_of(data["type"].attrs["classes"], neighborhoods(data).values(), parameters, labels)

    def spec_of(
        self, type_map: Sequence[str], lists: Iterable[Neighborhood], parameters: Mapping[str, int], labels: list[str]
    ) -> Spec:
        """The spec for data that has these. It has no sizes, since a model takes any number of atoms."""
        extras = {
            "task": self.name,
            "type_map": list(type_map),
            "neighbors": {own.name: own.as_dict() for own in lists},
            "parameters": parameters,
            "labels": labels,
        }
        return Spec(["coord", "type"], [], {}, extras)

    def check_training(self, spec: Spec) -> None:
        self._require(spec.extras["labels"], "the data has")

    def calibration(self, schema: Schema) -> Mapping[str, Any]:
        return {"variables": ["type", *(name for name in self.labels if name in schema.template)]}

    def calibrate(self, spec: Spec, batches: Iterator[Batch]) -> Spec:
        """A label may be in the data although only held-out systems have it, or although it is NaN throughout."""
        labels, found = spec.extras["labels"], set[str]()
        for batch in batches:
            found |= {name for name in labels if batch[name].isfinite().any()}
            if found >= set(labels) & set(self._fitted()):
                break
        self._require(sorted(found), "the training frames have")
        self._note_absent([name for name in self._fitted() if name not in found])
        return spec

    def check_data(self, trained: Spec, given: Spec) -> None:
        for name, count in trained.extras["parameters"].items():
            if name in trained.extras.get("statistics", ()) and given.extras["parameters"].get(name) != count:
                raise ConfigError(f"the model takes {count} values of `{name}`, which the data lacks", field="data")

    def scoring(self) -> Mapping[str, Any]:
        return {"metrics": ["rmse", "mae", "parity"], "by": ["system"]}

    def least_batch(self, schema: Schema) -> int:
        return max(_ATOMS_AT_ONCE // schema.template.sizes[ATOM], 1)

    def detail_files(
        self, predicted: details.Arrays, truth: details.Arrays, labels: details.Arrays
    ) -> Mapping[str, str]:
        frames = len(next(iter(predicted.values())))
        return details.render(predicted, truth, labels.get(SYSTEM, np.full(frames, "frames")))

    def log_files(self, log: Sequence[Mapping[str, float]]) -> Mapping[str, str]:
        return {lcurve.NAME: lcurve.render(log)}

    def _fitted(self) -> list[str]:
        """The labels that the loss has a term for."""
        raise NotImplementedError

    def _require(self, labels: Sequence[str], holder: str) -> None:
        usable = set(labels) - (set() if "force" in labels else {"atom_pref"})  # it only weighs the forces
        if not usable & set(self._fitted()):
            raise ConfigError(
                f"the loss needs one of the labels {self._fitted()}, and {holder} {list(labels) or 'none'}",
                hint="train on labelled systems, or give a prefactor above 0 to a label that they have",
                field="task",
            )

    def _note_absent(self, labels: Sequence[str]) -> None:
        """Called with the labels of the loss that no training frame has."""


class Potential(AtomicTask):
    """Fits energies, forces and virials. Each term's prefactor goes from its start to its limit as the rate falls.

    A frame's loss is p_e (ΔE)²/N + p_f mean(ΔF²) + p_v mean(ΔV²)/N, for N atoms. A label that it lacks adds nothing.
    """

    gives: ClassVar[Outputs] = ()
    name: ClassVar[str] = "potential"
    labels: ClassVar[tuple[str, ...]] = ("energy", "force", "virial", "atom_ener", "atom_pref")

    start_pref_e: NonNegativeFloat = 0.02
    limit_pref_e: NonNegativeFloat = 1.0
    start_pref_f: NonNegativeFloat = 1000.0
    limit_pref_f: NonNegativeFloat = 1.0
    start_pref_v: NonNegativeFloat = 0.0
    limit_pref_v: NonNegativeFloat = 0.0
    start_pref_ae: NonNegativeFloat = 0.0
    """Of each atom's own energy, `atom_ener`."""
    limit_pref_ae: NonNegativeFloat = 0.0
    start_pref_pf: NonNegativeFloat = 0.0
    """Of the forces once more, with each atom weighted by its `atom_pref`."""
    limit_pref_pf: NonNegativeFloat = 0.0
    relative_f: PositiveFloat | None = None
    """Divide the error of each force by the label's length plus this."""

    def training_step(self, model: torch.nn.Module, batch: Batch, step: Step) -> Losses:
        terms = {name: ends for name, ends in self._prefactors().items() if name in batch}
        found = model(batch, virial="virial" in terms)
        atoms = (batch["type"] >= 0).sum(1)
        loss = 0 * found["energy"].sum()  # it has a gradient even if no term is added
        figures = {}
        for name, (start, limit) in terms.items():
            if name == "atom_pref" and "force" not in batch:
                continue
            squares, known = self._mean_squares(name, found, batch)
            extensive = name in ("energy", "virial")
            prefactor = limit + (start - limit) * step.rate
            loss = loss + prefactor * (squares / atoms if extensive else squares).sum()
            figures[f"{name}_mse"] = ((squares / atoms**2 if extensive else squares).sum().detach(), known.sum())
        return loss, len(atoms), figures

    def predict(self, model: torch.nn.Module, batch: Batch, step: Step) -> Prediction:
        found = model(batch)
        real = batch["type"] >= 0
        predicted = {name: found[name] + batch.get(part, 0) for name, part in MODIFIED.items()}
        predicted["force"] = predicted["force"].where(real[:, :, None], float("nan"))
        if "atom_ener" in batch:
            predicted["atom_ener"] = found["atom_ener"].where(real, float("nan"))
        truth = {name: batch[name] for name in predicted if name in batch}
        atoms = real.sum(1)
        units = {name: UNITS[name] for name in MODIFIED if name not in batch}
        for name, divisor in (("energy", atoms), ("virial", atoms[:, None, None])):
            units[f"{name}_per_atom"] = UNITS[name]
            predicted[f"{name}_per_atom"] = predicted[name] / divisor
            if name in truth:
                truth[f"{name}_per_atom"] = truth[name] / divisor
        return Prediction(predicted, truth, units=units)

    def _prefactors(self) -> dict[str, tuple[float, float]]:
        ends = [
            (self.start_pref_e, self.limit_pref_e),
            (self.start_pref_f, self.limit_pref_f),
            (self.start_pref_v, self.limit_pref_v),
            (self.start_pref_ae, self.limit_pref_ae),
            (self.start_pref_pf, self.limit_pref_pf),
        ]
        return {name: own for name, own in zip(self.labels, ends, strict=True) if any(own)}

    def _fitted(self) -> list[str]:
        return list(self._prefactors())

    def _note_absent(self, labels: Sequence[str]) -> None:
        if labels:
            warnings.warn(
                f"no system has {' or '.join(labels)}, so the loss has no term for it; if that is meant, "
                "set its prefactors to 0",
                stacklevel=1,
            )

    def _mean_squares(self, term: str, found: Batch, batch: Batch) -> tuple[Tensor, Tensor]:
        name = "force" if term == "atom_pref" else term
        label = batch[name] - batch.get(MODIFIED.get(name, ""), 0)
        weights = batch["atom_pref"][:, :, None] if term == "atom_pref" else None
        if name == "force" and self.relative_f:
            relative = (label.norm(dim=-1, keepdim=True) + self.relative_f) ** -2
            weights = relative if weights is None else weights * relative
        return _mean_squares(found[name], label, weights)


class Dipole(AtomicTask):
    """Fits `atomic_dipole` on the atoms that the model answers for, and `dipole` to their sum."""

    gives: ClassVar[Outputs] = ()
    name: ClassVar[str] = "dipole"
    labels: ClassVar[tuple[str, ...]] = ("atomic_dipole", "dipole")

    pref: NonNegativeFloat = 1.0
    """The prefactor of the frame's dipole."""
    pref_atomic: NonNegativeFloat = 1.0

    def training_step(self, model: torch.nn.Module, batch: Batch, step: Step) -> Losses:
        found = model(batch)
        labels = _dipole_labels(found, batch)
        loss = 0 * found["dipole"].sum()  # it has a gradient even if no term is added
        figures = {}
        for name in [name for name in self._fitted() if name in batch]:
            squares, known = _mean_squares(found[name], labels[name], None)
            loss = loss + (self.pref if name == "dipole" else self.pref_atomic) * squares.sum()
            shown = squares / found["selected"].sum(1).clamp(min=1) ** 2 if name == "dipole" else squares
            figures[f"{name}_mse"] = (shown.sum().detach(), known.sum())
        return loss, len(batch["type"]), figures

    def predict(self, model: torch.nn.Module, batch: Batch, step: Step) -> Prediction:
        found = model(batch)
        atomic = found["atomic_dipole"].where(found["selected"][:, :, None], float("nan"))
        predicted = {"atomic_dipole": atomic, "dipole": found["dipole"]}
        units = {name: "" for name in self.labels if name not in batch}
        return Prediction(predicted, _dipole_labels(found, batch), units=units)

    def _fitted(self) -> list[str]:
        return [name for name, pref in zip(self.labels, (self.pref_atomic, self.pref), strict=True) if pref]


def _dipole_labels(found: Batch, batch: Batch) -> dict[str, Tensor]:
    """Those that the data has, with NaN for the atoms that the model does not answer for."""
    labels = {name: batch[name] for name in Dipole.labels if name in batch}
    if "atomic_dipole" in labels:
        labels["atomic_dipole"] = labels["atomic_dipole"].where(found["selected"][:, :, None], float("nan"))
    return labels


def _mean_squares(predicted: Tensor, label: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each frame's mean squared error over the values that have a label and a weight, and whether any has."""
    known = label.isfinite() if weights is None else label.isfinite() & weights.isfinite()
    squares = (predicted - label).where(known, 0).square()
    if weights is not None:
        squares = squares * weights.nan_to_num()
    counts = known.reshape(len(known), -1).sum(1)
    return squares.reshape(len(known), -1).sum(1) / counts.clamp(min=1), counts > 0
