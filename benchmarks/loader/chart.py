"""Draws the results of `speed --json`: `python -m benchmarks.loader.chart RESULTS PICTURE`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.loader.speed import PEERS, PLACES
from benchmarks.loader.workloads import WORKLOADS

COLOURS = dict(zip(("chunkline", *PEERS), ("#d1495b", "#00798c", "#edae49", "#66a182", "#8d96a3"), strict=True))
LABELS = dict(zip(PLACES, ("disk", "disk,\nno codec", "MinIO", "MinIO,\n+25 ms"), strict=True))


def main(results: str, picture: str) -> None:
    rates = {
        (row["workload"], row["place"]): row["rates"] for row in map(json.loads, Path(results).read_text().splitlines())
    }
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for panel, workload in zip(figure.subplots(1, len(WORKLOADS)), WORKLOADS, strict=True):
        places = [place for place in PLACES if (workload, place) in rates]
        for i, (name, colour) in enumerate(COLOURS.items()):
            heights = [rates[workload, place].get(name, 0) for place in places]
            panel.bar([x + 0.17 * (i - 2) for x in range(len(places))], heights, 0.16, color=colour, label=name)
        panel.set_xticks(range(len(places)), [LABELS[place] for place in places], fontsize=9)
        panel.set_title(workload)
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.spines[["top", "right"]].set_visible(False)
    figure.supylabel("samples a second", fontsize=10)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
