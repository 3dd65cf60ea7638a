"""`format: deepmd`, of `export`; and `.dp` files wherever a model is loaded."""

from __future__ import annotations

import shlex
import warnings
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import xarray as xr

from pipeline import (
    ConfigError,
    DataError,
    DataStage,
    ForeignModel,
    JobContext,
    Model,
    ModelFolder,
    ModelFormat,
    Outcome,
    Spec,
    Transform,
)
from stages.atoms.descriptors import LocFrame, SeAtten, Single
from stages.atoms.kit.differences import difference, is_split
from stages.atoms.models import AtomicModel, DeepPotential
from stages.atoms.neighbor_stages import NeighborList, NeighborStats
from stages.atoms.neighbors import Neighborhood
from stages.atoms.skips import SKIPS
from stages.atoms.table import ATOM, FRAME, PBC, attrs_of, axes_of
from stages.atoms.tasks import Dipole, Potential

if TYPE_CHECKING:
    from stages.atoms.frozen import Frozen

NAME = "model.dp"


class DeePMDFile(ModelFormat):
    """`model.dp`, deepmd-kit's file for all its backends, from which `dp convert-backend` makes one for LAMMPS.

    It needs no deepmd-kit. The stage's JSON lists under `backends` those that give this model's values.
    """

    suffixes: ClassVar[tuple[str, ...]] = (".dp", ".pb", ".pth", ".pt", ".pte", ".pt2", ".savedmodel", ".hlo")

    def check(self, model: Model) -> None:
        if not isinstance(model, AtomicModel):
            hint = "leave `format` out for a torch program"
            raise ConfigError("only a deep_potential or a deep_dipole can go to deepmd-kit", hint=hint, field="format")
        parts = model.descriptor.parts
        if any(isinstance(part, LocFrame) for part in parts):
            raise _refusal("its file has no place for loc_frame", "se_e2_a")
        if not all(type(part).__module__ == Single.__module__ for part in parts):
            raise _refusal("it does not have your descriptor", "a built-in one")
        if found := difference(model):
            raise _refusal(*found)
        first_skips = any(model.fitting.copies(model.fitting_inputs)[:1])
        if any(map(is_split, parts)) and (model.shares_fitting or first_skips):
            cause = "its se_e2_r has no networks for each type of centre, and this fitting net cannot make up for that"
            raise _refusal(cause, "`type_one_side: true` on se_e2_r")
        if not isinstance(model, DeepPotential) and not all(part.sizes[1] for part in parts):
            raise _refusal("its dipoles take no se_e2_r", "se_e2_a or se_atten alone")

    def write(self, source: ModelFolder, context: JobContext) -> Outcome:
        from stages.atoms.frozen import Frozen
        from stages.atoms.kit import file, writing

        frozen = Frozen.read(source.storage, source.url)
        if "tables" in frozen.spec.extras:
            hint = "export the model that it was made from; `dp compress` then makes deepmd-kit's own tables"
            raise ConfigError("a compressed model has tables that deepmd-kit cannot read", hint=hint, field="input")
        if frozen.modifier:
            hint = "run it with the ASE calculator, which adds that part"
            message = "the model's long-range part, from `dipole_charge`, has no place in a .dp file"
            raise ConfigError(message, hint=hint, field="input")
        if found := difference(frozen.recipe, frozen.spec):
            raise _refusal(*found)
        tree = writing.records(frozen)
        data = file.dumps(tree)
        context.write(NAME, data)
        backends = _backends(frozen.recipe, frozen.spec, tree["model"]["fitting"]["nets"]["networks"][0]["in_dim"])
        return Outcome({"bytes": len(data)}, {"backends": backends})

    def read(self, name: str, data: bytes) -> ForeignModel:
        if not name.lower().endswith(".dp"):
            command = shlex.join(["dp", "convert-backend", name, f"{name.rpartition('.')[0]}.dp"])
            hint = f"if it is a model of deepmd-kit, convert it first: {command}"
            raise ConfigError("it is neither a model's folder nor a .dp file", hint=hint)
        from stages.atoms.kit import file, reading

        try:
            frozen = reading.model_of(file.loads(data))
        except ConfigError:  # it is a ValueError too
            raise
        except (LookupError, TypeError, ValueError, RuntimeError, AttributeError, StopIteration) as error:
            message = f"its records are damaged, or not those of deepmd-kit 3 ({type(error).__name__}: {error})"
            raise DataError(message, hint="make it again with `dp convert-backend`") from error
        task = Potential() if isinstance(frozen.recipe, DeepPotential) else Dipole()
        weights = frozen.module.state_dict()
        return ForeignModel(task, frozen.recipe, frozen.spec, weights, _source(frozen), FRAME, _steps(frozen))


def _refusal(cause: str, remedy: str) -> ConfigError:
    return ConfigError(
        f"deepmd-kit cannot give this model's values: {cause}", hint=f"train it with {remedy}", field="input"
    )


def _backends(recipe: AtomicModel, spec: Spec, inputs: int) -> list[str]:
    """Torch follows the file. TensorFlow and `dp compress` place skip connections by rules of their own."""
    own = recipe.fitting.copies(recipe.fitting_inputs)
    theirs = {name: recipe.fitting.copies(inputs, name) for name in SKIPS}
    if own != theirs["tensorflow"]:
        message = "convert model.dp to .pth, not to .pb: TensorFlow would give other values without a word"
        warnings.warn(f"{message}, since it has no skip connection in some layers of this fitting net", stacklevel=1)
    if own != theirs["torch"]:
        message = "`dp --pt compress` and `dp --pt train` would add skip connections to this fitting net"
        warnings.warn(f"{message}; use the converted model as it is, or train with `skips: torch`", stacklevel=1)
    crowded = list(filter(_is_crowded, (part.lists(spec) for part in recipe.descriptor.parts)))
    if crowded:
        warnings.warn(
            f"the training frames have up to {list(crowded[0].max_neighbors or ())} neighbours for `sel: "
            f"{list(crowded[0].sel)}`. On torch, deepmd-kit leaves out other neighbours of an atom that has more than "
            "all its slots together, so model.pth may give other values; train with `sel: auto`",
            stacklevel=1,
        )
    attends = any(isinstance(part, SeAtten) for part in recipe.descriptor.parts)
    faithful = {"torch": not crowded, "tensorflow": own == theirs["tensorflow"] and not attends}
    return [backend for backend, is_faithful in faithful.items() if is_faithful]


def _is_crowded(lists: Neighborhood) -> bool:
    """Whether it matters that torch first takes the nearest of all types, and only then shares them out by type."""
    return len(lists.sel) > 1 and sum(lists.max_neighbors or ()) > sum(lists.sel)


def _source(frozen: Frozen) -> xr.Dataset:
    """Frames as `fetch` gives them, with only what decides the results."""

    def empty(dims: dict[str, int], attrs: dict[str, Any], dtype: type = np.float64) -> xr.Variable:
        return xr.Variable((FRAME, *dims), np.empty((0, *dims.values()), dtype), attrs)

    variables = {
        "coord": empty(axes_of("coord", 1), attrs_of("coord")),
        "box": empty(axes_of("box", 1), attrs_of("box")),
        PBC: empty(axes_of(PBC, 1), {}, bool),
        "type": empty({ATOM: 1}, {"classes": frozen.spec.extras["type_map"]}, np.int32),
    }
    for name, count in frozen.recipe.parameters.items():
        variables[name] = empty(axes_of(name, 1, count), attrs_of(name))
    return xr.Dataset(variables)


def _steps(frozen: Frozen) -> list[tuple[str, Transform, Any]]:
    """The stages that give frames the model's lists, as if they had measured its training data."""
    steps: list[tuple[str, Transform, Any]] = []
    for lists in map(Neighborhood.from_dict, frozen.spec.extras["neighbors"].values()):
        stage = NeighborStats(input=DataStage(), rcut=lists.rcut, sel=lists.sel, by_type=lists.by_type, name=lists.name)
        state = {"type_map": list(lists.type_map), "most": [0] * len(lists.type_map), "together": 0}
        steps.append((f"{lists.name}_stats", stage, {**state, "least": lists.min_distance or np.inf}))
    return [*steps, ("lists", NeighborList(input=DataStage()), None)]
