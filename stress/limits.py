"""Input beyond the limits, from the command line: each is refused with its cause, in seconds and under 500 MB."""

from __future__ import annotations

import shutil
from pathlib import Path

from stress.case import require
from stress.growth import MB, pipeline
from stress.hostile import CASES

_SECONDS, _PEAK = 10, 500 * MB
_CAP = 4000 * MB
"""Of address space, so that a limit that has gone cannot take the machine with it."""


def main(root: Path) -> str:
    used = {}
    for name, case in CASES.items():
        folder = root / name
        folder.mkdir()
        case.write(folder)
        used[name] = usage = pipeline(folder, "run", status=case.status, cap=_CAP)
        shutil.rmtree(folder)
        require(case.is_named_in(usage.output), f"the refusal of '{name}' names its cause: {usage.output}")
        require(usage.seconds < _SECONDS and usage.peak < _PEAK, f"'{name}' is refused quickly and cheaply: {usage}")
    slowest = max(used, key=lambda name: used[name].seconds)
    largest = max(used, key=lambda name: used[name].peak)
    return f"{len(used)} refusals; the slowest, {slowest}: {used[slowest]}; the largest, {largest}: {used[largest]}"
