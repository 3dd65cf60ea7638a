"""The files of `dp test --detail-file`: each label beside its prediction, under a heading for each system."""

from __future__ import annotations

import io
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    starts = np.flatnonzero(np.append(True, systems[1:] != systems[:-1]))
    files = {}
    for name in truth.keys() & _FILES.keys():
        (file, columns), text = _FILES[name], io.StringIO()
        titles = " ".join(f"{side}_{column}" for side in ("data", "pred") for column in columns)
        for start, stop in itertools.pairwise([*starts, len(systems)]):
            labels, found = (side[name][start:stop].reshape(-1, len(columns)) for side in (truth, predicted))
            real = ~np.isnan(found).all(1) if predicted[name].ndim == 3 and len(columns) == 3 else slice(None)
            np.savetxt(text, np.hstack([labels, found])[real], header=f"{systems[start]}: {titles}")
        files[file] = text.getvalue()
    return files
