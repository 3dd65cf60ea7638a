"""The files of `dp test --detail-file`: each label beside its prediction, under a heading for each system."""

from __future__ import annotations

import io
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.atoms.table import run_starts

Arrays = Mapping[str, NDArray[Any]]

_VIRIAL = [f"v{a}{b}" for a in "xyz" for b in "xyz"]
_FILES = {
    "energy": ("detail.e.out", ["e"]),
    "energy_per_atom": ("detail.e_peratom.out", ["e"]),
    "force": ("detail.f.out", ["fx", "fy", "fz"]),
    "virial": ("detail.v.out", _VIRIAL),
    "virial_per_atom": ("detail.v_peratom.out", _VIRIAL),
    "dipole": ("detail.dipole.out", ["x", "y", "z"]),
    "atomic_dipole": ("detail.atomic_dipole.out", ["x", "y", "z"]),
}


def render(predicted: Arrays, truth: Arrays, systems: NDArray[Any]) -> dict[str, str]:
    """A file for each label that the data has. A row is a frame, or an atom of one; a label that it lacks is nan."""
    files = {}
    for name in truth.keys() & _FILES.keys():
        file, columns = _FILES[name]
        titles = " ".join(f"{side}_{column}" for side in ("data", "pred") for column in columns)
        is_per_atom = predicted[name].ndim == 3 and len(columns) == 3
        text = io.StringIO()
        for start, stop in itertools.pairwise([*run_starts(systems), len(systems)]):
            labels, found = (side[name][start:stop].reshape(-1, len(columns)) for side in (truth, predicted))
            table = np.hstack([labels, found])
            if is_per_atom:
                table = table[~np.isnan(found).all(1)]  # padding, and atoms that the model does not answer for
            np.savetxt(text, table, header=f"{systems[start]}: {titles}")
        files[file] = text.getvalue()
    return files
