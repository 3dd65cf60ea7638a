"""`lcurve.out`: a run's log in the columns that DeePMD's users plot."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

NAME = "lcurve.out"
_COLUMNS = {
    "loss": "rmse",
    "energy_mse": "rmse_e",
    "atom_ener_mse": "rmse_ae",
    "force_mse": "rmse_f",
    "virial_mse": "rmse_v",
    "atom_pref_mse": "rmse_pf",
    "atomic_dipole_mse": "rmse_lc",
    "dipole_mse": "rmse_gl",
}
_SPLITS = {"val_batch": "val", "batch": "trn"}


def render(log: Sequence[Mapping[str, float]]) -> str:
    """A row for each line of the log that follows `log_every` steps. Each figure is the root of a mean square."""
    lines = [line for line in log if "lr" in line]
    logged = {name for line in lines for name in line}
    columns = {
        f"{prefix}/{figure}": f"{title}_{split}"
        for figure, title in _COLUMNS.items()
        for prefix, split in _SPLITS.items()
        if f"{prefix}/{figure}" in logged
    }
    rows = ["#" + f"{'step':>7}" + "".join(f"{title:>13}" for title in [*columns.values(), "lr"])]
    for line in lines:
        values = [*(math.sqrt(line.get(name, math.nan)) for name in columns), line["lr"]]
        rows.append(f"{int(line['step']):8d}" + "".join(f"{value:13.3e}" for value in values))
    return "\n".join(rows) + "\n"
