"""Finds each rival's fastest settings that keep to the rules, by trying one setting at a time.

Every trial is kept in the data folder, so the search goes on where it stopped and is never done twice.
"""

from __future__ import annotations

import itertools
import json
import os
import sys
import time
from collections import ChainMap
from typing import Any

from benchmarks.loader.contenders import RELEASED
from benchmarks.loader.contest import Contest, Figures, Settings, keeps_the_rules
from benchmarks.loader.meter import ContenderError, OverLimit
from benchmarks.loader.workloads import Workload

TUNED_IN = {"disk": "disk", "minio": "nginx", "nginx": "nginx", "nginx+25ms": "nginx+25ms"}
"""The place whose settings each place uses."""
_TRIAL_SECONDS = 0.8
_FITS = 2

# As `Stores.plain` reads them: for loaders that read a sample at a time, and for one that pools whole chunks.
_LAYOUTS_FOR_SAMPLES = {
    "windows": ["4", "1", "1-in-256"],
    "real": ["4", "1", "1-in-256"],
    "small": ["32", "1-in-4096"],
    "crops": ["6x4x72x72", "3x4x24x48-in-24", "2x4x36x72-in-24"],
}
_LAYOUTS_FOR_POOLS = {"windows": ["16", "4"], "real": ["16", "4"], "small": ["2048", "512"]}


class OutOfTime(Exception):
    pass


def choices(name: str, workload: Workload, remote: bool) -> list[list[Settings]]:
    """The decisions to take for a rival, each with its likeliest answer first. There are none if it takes no part."""
    stored, huge = not workload.in_place, workload.batch == 1
    layouts = _LAYOUTS_FOR_SAMPLES.get(workload.source, [])
    if name == RELEASED and stored:
        steps = [(1.0, None), (0.85, None), (0.85, 8), (0.7, 8)] if remote else [(1.0, None), (0.85, None), (0.7, None)]
        return [[{"share": share, "threads": threads} for share, threads in steps]]
    if name == "tensorstore":
        # Its cache holds the shards' indexes too. It takes over twice the memory that it is given.
        with_cache = [{"layout": layout, "cache": 0.1 if "-in-" in layout else 0.0} for layout in layouts]
        ahead = [1, 0, 2] if huge else [2, 1, 4] if workload.in_place else [8, 3, 16] if remote else [2]
        methods = ["indexed"] if workload.labels else ["stacked"]
        methods += ["indexed"] if workload.window and stored and not (remote or workload.crop) else []
        mapped = [] if remote else [False, True]
        return [with_cache, *_each(cache=[0.0, 0.5], ahead=ahead, method=methods, mapped=mapped)]
    if name == "insitubatch" and not workload.crop:
        inflight = [2, 4] if huge else [4, 2, 8] if workload.in_place else [16, 64] if remote else [8, 32]
        shares = [0.2, 0.1] if workload.levels and not huge else [0.4, 0.7]  # whole chunks queue for its transform
        return _each(layout=_LAYOUTS_FOR_POOLS.get(workload.source, []), share=shares, inflight=inflight)
    if name == "beluga" and workload.source in ("windows", "real", "1.5deg", "0.25deg"):  # whole fields along time
        ahead = [2, 1, 4] if huge else [8, 4, 16] if workload.in_place else [16, 32, 64, 128] if remote else [8, 32]
        unsharded = [layout for layout in layouts if "-in-" not in layout]  # it reads a shard whole
        return _each(layout=unsharded, mode=["fetch_decode", "concurrent"], ahead=ahead)
    if name in ("zarrs", "newest-zarr"):
        methods = ["all-levels", "fields"] if name == "zarrs" and workload.levels else ["each"]
        if name == "zarrs" and remote:  # it asks for parts of chunks one call at a time, but for whole ones all at once
            methods.insert(0, "chunks")
        methods += ["indexed"] if name == "newest-zarr" and workload.labels else []
        workers = [2, 1] if workload.in_place else [4, 2] if remote else [2]
        # A request blocks one of zarrs's threads, and by default it has only one for each core.
        threads = [] if name != "zarrs" else [16, 4, 64] if remote else [os.cpu_count()]
        return _each(layout=layouts[:2], method=methods, threads=threads, workers=workers)
    if name in ("zarr", "xbatcher") and stored and not remote:  # over HTTP, `newest-zarr` stands for them
        return _each(layout=layouts[:1], workers=[2])
    if name == "xarray" and workload.in_place:
        return _each(workers=[2, 1])
    return []


def _each(**settings: list[Any]) -> list[list[Settings]]:
    return [[{setting: value} for value in values] for setting, values in settings.items()]


class Tuner:
    def __init__(self, contest: Contest, deadline: float) -> None:
        self._contest, self._deadline = contest, deadline
        self._path = contest.stores.folder / f"tuning-{contest.workload.name}-{contest.place}.json"
        self._trials = json.loads(self._path.read_text()) if self._path.exists() else {}

    def best(self, name: str) -> Figures | None:
        """The best trial of a rival, or None if it does not take part."""
        workload = self._contest.workload
        decisions = [answers for answers in choices(name, workload, self._contest.place != "disk") if answers]
        if not decisions:
            return None
        likeliest = dict(ChainMap(*(answers[0] for answers in decisions)))
        if workload.scale < 1:  # data that fit in any cache tell nothing
            return {"settings": likeliest, "over_memory": False, "reads_too_little": False}
        best = self._trial(name, likeliest)
        for answer in itertools.chain(*decisions):
            if name == RELEASED and _merit(best)[0] == _FITS:  # like chunkline, it only gives way to the limit
                break
            to_beat = best["rate"] if _merit(best)[0] == _FITS else None
            if (settings := best["settings"] | answer) != best["settings"]:
                best = max(best, self._trial(name, settings, to_beat), key=_merit)
        if "failure" in best:
            raise ContenderError(best["failure"])
        return best

    def _trial(self, name: str, settings: Settings, to_beat: float | None = None) -> Figures:
        key = f"{name} {json.dumps(settings, sort_keys=True)}"
        if key in self._trials:
            return self._trials[key]
        if time.monotonic() > self._deadline:
            raise OutOfTime
        title = f"{self._contest.workload.name}, {self._contest.place}: {key}"
        try:
            figures = self._contest.trial(name, settings, _TRIAL_SECONDS, to_beat)
            verdict = f"{figures['rate']:,.1f}/s, {figures['added_bytes'] / 1e6:.0f} MB"
            print(f"{title}: {verdict}{'' if keeps_the_rules(figures) else ', against the rules'}", file=sys.stderr)
        except ContenderError as error:
            figures, is_beaten = {"settings": settings, "failure": str(error)}, to_beat and isinstance(error, OverLimit)
            print(f"{title} {'was stopped' if is_beaten else 'failed'}: {error}", file=sys.stderr)
            if not is_beaten:  # it is not kept, so the next run tries it again
                return figures
        self._trials[key] = figures
        self._path.with_suffix(".partial").write_text(json.dumps(self._trials, indent=1))
        self._path.with_suffix(".partial").rename(self._path)
        return figures


def _merit(figures: Figures) -> tuple[int, float]:
    """The fastest that keeps to the rules; or else the smallest, from which the next setting may get there."""
    if "failure" in figures:
        return 0, 0.0
    return (_FITS, figures["rate"]) if keeps_the_rules(figures) else (1, -figures["added_bytes"])
