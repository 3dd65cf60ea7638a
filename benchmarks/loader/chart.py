"""Draws the results of `speed`: `python -m benchmarks.loader.chart RESULTS PICTURE`."""

from __future__ import annotations

import math
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.loader import tables
from benchmarks.loader.contest import PLACES
from benchmarks.loader.workloads import WORKLOADS

_OTHERS = "the best of zarrs, zarr, xbatcher and xarray"
_BARS = {
    "chunkline": ("#d1495b", ["chunkline"]),
    "tensorstore": ("#00798c", ["tensorstore"]),
    "insitubatch": ("#edae49", ["insitubatch"]),
    "zarr-beluga": ("#66a182", ["beluga"]),
    _OTHERS: ("#8d96a3", ["zarrs", "newest-zarr", "zarr", "xbatcher", "xarray"]),
}
_PLACES = dict(zip(PLACES, ("disk", "MinIO", "nginx", "nginx,\n+25 ms"), strict=True))
_TITLES = {
    "1.5deg-3": "1.5°, 3 of 13 levels",
    "1.5deg-all": "1.5°, all levels",
    "0.25deg-3": "0.25°, 3 of 13 levels",
    "0.25deg-all": "0.25°, all levels",
    "anemoi": "Anemoi",
}


def main(results: str, picture: str) -> None:
    found = {(result["workload"], result["place"]): result["contenders"] for result in tables.load(Path(results))}
    groups: dict[str, list[str]] = {}
    for name, workload in WORKLOADS.items():
        if any((name, place) in found for place in PLACES):
            groups.setdefault("In place, with normalizing" if workload.in_place else "From a copy", []).append(name)
    figure = Figure(figsize=(11, 0.4 + 2.7 * len(groups)), layout="constrained")
    for row, (title, names) in zip(figure.subfigures(len(groups), squeeze=False).flat, groups.items(), strict=True):
        row.suptitle(title, fontweight="bold")
        row.supylabel("samples a second", fontsize=10)
        for panel, name in zip(row.subplots(1, len(names), squeeze=False).flat, names, strict=True):
            places = [place for place in PLACES if (name, place) in found]
            for position, (colour, contenders) in enumerate(_BARS.values()):
                fields = [found[name, place] for place in places]
                rates = [[field[one]["rate"] for one in contenders if one in field] for field in fields]
                centres = [x + 0.17 * (position - 2) for x in range(len(places))]
                panel.bar(centres, [max(own, default=math.nan) for own in rates], 0.16, color=colour)
            panel.set_xticks(range(len(places)), [_PLACES[place] for place in places], fontsize=9)
            panel.set_title(_TITLES.get(name, name), fontsize=10)
            panel.yaxis.set_major_formatter("{x:,.7g}")
            panel.spines[["top", "right"]].set_visible(False)
    patches = [Patch(color=colour, label=label) for label, (colour, _) in _BARS.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
