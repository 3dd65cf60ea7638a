"""The results as Markdown tables: `python -m benchmarks.loader.tables RESULTS`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.loader.contenders import CONTENDERS, PEERS, RELEASED
from benchmarks.loader.workloads import TOLERANCE, WORKLOADS

Result = dict[str, Any]

_MARKS = {
    "first_epoch_only": ("*", "timed on its first epoch only, since no setting kept it to the rules"),
    "over_memory": ("†", f"added more than {TOLERANCE} times the budget to its idle process"),
    "reads_too_little": ("‡", "read less than the data that its memory cannot hold"),
}


def load(path: Path) -> list[Result]:
    """The latest result of each workload in each place."""
    results = map(json.loads, path.read_text().splitlines())
    return list({(result["workload"], result["place"]): result for result in results}.values())


def report(results: Sequence[Result]) -> str:
    parts = []
    for in_place in (False, True):
        if chosen := [result for result in results if WORKLOADS[result["workload"]].in_place == in_place]:
            parts.append(_speeds(chosen, in_place))
    everyone = [figures for result in results for figures in result["contenders"].values()]
    parts += [f"{mark} {meaning}." for key, (mark, meaning) in _MARKS.items() if any(one[key] for one in everyone)]
    parts.append(_costs(results))
    for result in results:
        parts += [f"{_title(result)}: {name} failed: {error}" for name, error in result["failures"].items()]
        if result.get("warnings"):
            parts.append(f"{_title(result)}: chunkline warned: {result['warnings']}")
    return "\n\n".join(parts)


def _speeds(results: Sequence[Result], in_place: bool) -> str:
    names = [name for name in CONTENDERS if any(name in {**one["contenders"], **one["failures"]} for one in results)]
    heads = ["In place, samples/s" if in_place else "Samples/s", *names, "Against the best peer"]
    heads += ["Bytes, against whole chunks"] if in_place else [f"Against {RELEASED}", "The same, for a CPU second"]
    rows = []
    for result in results:
        field = result["contenders"]
        best = max((field[name] for name in PEERS if name in field), key=lambda one: one["rate"], default=None)
        row = [_title(result), *(_rate(result, name) for name in names), _ratio(field, best, "rate")]
        if in_place:
            row.append(f"{result['moved_share']:.1%}" if "moved_share" in result else "")
        else:
            row += [_ratio(field, field.get(RELEASED), figure) for figure in ("rate", "samples_per_cpu_second")]
        rows.append([*row, f"{result['gil_share']:.1%}" if "gil_share" in result else ""])
    return _table([*heads, "GIL held"], rows)


def _costs(results: Sequence[Result]) -> str:
    heads = ["For an epoch", "Memory over idle (MB)", "In all", "Store (MB)", "Read from disk", "From the network"]
    sizes = ("added_bytes", "peak_bytes", "stored_bytes", "disk_bytes", "network_bytes")
    rows = []
    for result in results:
        for name, figures in result["contenders"].items():
            cells = {size: f"{figures[size] / 1e6:,.0f}" for size in sizes}
            cells |= {"disk_bytes": "mapped"} if figures["settings"].get("mapped") else {}
            cpu = [f"{figures['cpu_seconds']:.2f}", _number(figures["samples_per_cpu_second"])]
            settings = ", ".join(f"{key} {value}" for key, value in figures["settings"].items() if value is not None)
            rows.append([f"{_title(result)}: {name}", *cells.values(), *cpu, settings])
    return _table([*heads, "CPU seconds", "Samples for a CPU second", "Settings"], rows)


def _title(result: Result) -> str:
    return f"{result['workload']}, {result['place']}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _rate(result: Result, name: str) -> str:
    if (figures := result["contenders"].get(name)) is None:
        return "failed" if name in result["failures"] else ""
    return _number(figures["rate"]) + "".join(mark for key, (mark, _) in _MARKS.items() if figures[key])


def _ratio(field: dict[str, Any], other: dict[str, Any] | None, figure: str) -> str:
    return f"{field['chunkline'][figure] / other[figure]:.2f}x" if other and "chunkline" in field else ""


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    lines.insert(1, "|---" + "|--:" * (len(heads) - 1) + "|")
    return "\n".join(lines)


if __name__ == "__main__":
    print(report(load(Path(sys.argv[1]))))
