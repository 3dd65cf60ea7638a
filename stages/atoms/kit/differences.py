"""Where the same weights would give other energies here than in deepmd-kit, in whichever direction they go."""

from __future__ import annotations

from pipeline import Spec
from stages.atoms.descriptors import Part, SeAtten, SeR
from stages.atoms.models import AtomicModel

Difference = tuple[str, str]
"""Its cause, and the setting with which it would not arise."""


def difference(recipe: AtomicModel, spec: Spec | None = None) -> Difference | None:
    """The first from its backends for numpy, torch and JAX. Without `spec`, only the recipe is looked at."""
    parts = recipe.descriptor.parts
    for part in parts:
        if isinstance(part, SeR) and part.exclude_types:
            return "an excluded pair adds nothing to se_e2_r here, and a constant in deepmd-kit", "no `exclude_types`"
        if not isinstance(part, SeAtten):
            continue
        fades = part.smooth_type_embedding and part.tebd_input_mode == "strip"
        if not (fades or part.set_davg_zero):
            cause = "an empty slot of se_atten has no element here, and that of the frame's first atom in deepmd-kit"
            return cause, "`set_davg_zero: true`, or se_atten_v2"
        is_nearer = spec and part.lists(spec).rcut < max(other.lists(spec).rcut for other in parts)
        if is_nearer and part.attn_layer and not part.smooth_type_embedding:
            cause = "in deepmd-kit, the se_atten of a hybrid attends to atoms beyond its own cutoff"
            return cause, "the largest `rcut` for se_atten, or se_atten_v2"
    return None


def is_split(part: Part) -> bool:
    """Whether it is written as one descriptor for each type of centre."""
    return isinstance(part, SeR) and not part.type_one_side
