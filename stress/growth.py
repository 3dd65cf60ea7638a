"""Many rows, large tables, many classes and long chains, each at a tenth of its size and whole, from the command line.

Time is the processor's, which other work on the machine hardly changes. It counts from what the same command takes
on a trivial catalog.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from stress.case import Peaks, require

MB = 10**6
_PATIENCE = 1200
_SLACK = 1.5
_TABLE_MB = 93
_PARTITIONS_BYTES = 40 * MB
"""What a smaller table may take besides. Parsing a block and writing a partition cost as much as in a large one."""
_NOISE_SECONDS, _NOISE_BYTES = 0.5, 10 * MB

# A process starts with its parent's peak memory as its own, so the command is started by a small one.
_METER = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[3:], timeout=int(sys.argv[2])).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
with open(sys.argv[1], "w") as file:
    print(used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024), file=file)
sys.exit(status)
"""


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak: int
    output: str

    @property
    def stages(self) -> Any:
        return json.loads(self.output)["stages"]

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak / MB:.0f} MB"


def pipeline(folder: Path, command: str, *options: str, status: int = 0, cap: int | None = None) -> Usage:
    """Run a command on the folder's catalog, with at most `cap` bytes of address space."""
    options += ("--json", "--workers", "2") if command == "run" else ()
    measured = [sys.executable, "-m", "pipeline", command, "catalog.yaml", *options]
    if cap:
        measured = ["sh", "-c", f'ulimit -v {cap // 1024}; exec "$@"', "sh", *measured]
    arguments = [sys.executable, "-c", _METER, "usage", str(_PATIENCE), *measured]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=False)
    require(done.returncode == status, f"`{command}` in {folder.name} ends with {status}: {done.stderr[-1000:]}")
    seconds, peak = (folder / "usage").read_text().split()
    return Usage(float(seconds), int(peak), done.stdout + done.stderr * bool(status))


def write_catalog(folder: Path, stages: dict[str, dict[str, Any]]) -> None:
    lines = [f"  {name}: {json.dumps(fields)}" for name, fields in stages.items()]
    (folder / "catalog.yaml").write_text("\n".join(["stages:", *lines]))


def stored(run: Usage, stage: str) -> xr.Dataset:
    data: xr.Dataset = xr.open_zarr(run.stages[stage]["url"], chunks=None)
    return data


def rows(folder: Path, count: int, dated: bool = False) -> dict[str, Usage]:
    values = np.random.default_rng(0).normal(5, 2, count)
    if dated:
        time = ("time", np.arange(count), {"units": "seconds since 2000-01-01"})
        xr.Dataset({"x": ("time", values)}, {"time": time}).to_netcdf(folder / "x.nc")
    else:
        np.save(folder / "x.npy", values)
    write_catalog(
        folder,
        {
            "raw": {"use": "fetch", "url": "x.nc" if dated else "x.npy"},
            "parts": {"use": "split", "input": "raw", "fractions": {"train": 0.8, "val": 0.1, "test": 0.1}},
            "scaled": {"use": "normalize", "input": "parts"},
        },
    )
    used = {command: pipeline(folder, command) for command in ("plan", "run")}
    training, found = values[: count * 8 // 10], stored(used["run"], "scaled")
    expected = (values[-9:] - training.mean()) / training.std()
    require(np.allclose(found.x[-9:], expected, atol=1e-5) and found.split[-1] == "test", "the last rows are right")
    for command, usage in used.items():
        require(usage.peak < 600 * MB, f"`{command}` of {count:,} rows stays under 600 MB: {usage}")
    return used


def _table(folder: Path, idle: Usage, besides: int, name: str, expected: Any, **fields: Any) -> dict[str, Usage]:
    write_catalog(folder, {"raw": {"use": "fetch", "url": "table.csv", **fields}})
    run, size = pipeline(folder, "run"), (folder / "table.csv").stat().st_size
    require(np.array_equal(stored(run, "raw")[name], expected), f"the column '{name}' is right")
    limit = 5 * size + besides
    promise = f"a CSV of {size:,} bytes takes under {limit / MB:.0f} MB over an idle {idle.peak / MB:.0f} MB: {run}"
    require(run.peak - idle.peak < limit, promise)
    return {"run": run}


def _besides(megabytes: int) -> int:
    return _PARTITIONS_BYTES if megabytes < _TABLE_MB else 0


def measurements(folder: Path, megabytes: int, idle: Usage) -> dict[str, Usage]:
    count, random = megabytes * MB // 83, np.random.default_rng(0)
    table = pd.DataFrame(random.integers(-(10**7), 10**7, (count, 8)) / 10**6, columns=list("abcdefgh"))
    table.insert(0, "id", np.arange(count))
    table["label"] = random.choice(["cat", "dog", "horse"], count)
    table.to_csv(folder / "table.csv", index=False)
    return _table(folder, idle, _besides(megabytes), "h", table.h)


def pixels(folder: Path, megabytes: int, idle: Usage) -> dict[str, Usage]:
    """As MNIST is passed around. Most cells take 2 bytes in the file, and all take 8 in the store."""
    random = np.random.default_rng(0)
    some = random.integers(256, size=(541, 785)) * (random.random((541, 785)) < 0.2)  # a megabyte
    (folder / "table.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in some.tolist()) * megabytes)
    form = {"use": "csv", "columns": {"image": [0, 783], "label": 784}}
    return _table(folder, idle, _besides(megabytes), "image", np.tile(some[:, :784], (megabytes, 1)), format=form)


def long_cell(folder: Path, count: int, idle: Usage) -> dict[str, Usage]:
    cells = [("a", "b")[row % 2] for row in range(count - 1)] + ["c" * 10_000]
    (folder / "table.csv").write_text("x,label\n" + "".join(f"1,{cell}\n" for cell in cells))
    return _table(folder, idle, _NOISE_BYTES, "label", [*(np.arange(count - 1) % 2), 2])


def own_keys(folder: Path, count: int) -> dict[str, Usage]:
    (folder / "table.json").write_text(json.dumps([{f"key{row}": row} for row in range(count)]))
    write_catalog(folder, {"raw": {"use": "fetch", "url": "table.json"}})
    plan = pipeline(folder, "plan", status=1)
    require("table.json" in plan.output and "keys" in plan.output, f"the file and the cause are named: {plan.output}")
    require(plan.seconds < 10 and plan.peak < 500 * MB, f"it is refused within seconds and under 500 MB: {plan}")
    return {"plan": plan}


_NETWORK = """
import torch

class Linear(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layer = torch.nn.Linear(4, len(spec.extras["classes"]))

    def forward(self, images):
        return self.layer(images.flatten(1))
"""


def classes(folder: Path, count: int) -> dict[str, Usage]:
    labels = np.arange(count + 5000) % count
    np.savez(folder / "data.npz", image=np.random.default_rng(0).random((len(labels), 2, 2), np.float32), label=labels)
    (folder / "network.py").write_text(_NETWORK)
    training = {"task": "classify", "model": "network.py:Linear", "epochs": 1, "batch_size": 256}
    write_catalog(
        folder,
        {
            "raw": {"use": "fetch", "url": "data.npz"},
            "parts": {
                "use": "split",
                "input": "raw",
                "ranges": {"train": {"end": count - 1}, "test": {"start": count}},
            },
            "model": {"use": "train", "input": "parts", **training, "resources": {"device": "cpu", "threads": 1}},
            "scores": {"use": "evaluate", "input": "model"},
        },
    )
    used = {command: pipeline(folder, command) for command in ("run", "report")}
    scores = used["run"].stages["scores"]["metrics"]
    require(scores["samples"] == 5000 and scores["majority/auc"] == 0.5, "every test sample is scored")
    for command, usage in used.items():
        require(usage.peak < 1000 * MB, f"`{command}` with {count:,} classes stays under 1 GB: {usage}")
    return used


def _every_command(folder: Path, last: str) -> dict[str, Usage]:
    commands = {"graph": (), "plan": (), "run": (), "show": (last,), "report": (), "gc": ()}
    return {command: pipeline(folder, command, *options) for command, options in commands.items()}


def chain(folder: Path, length: int) -> dict[str, Usage]:
    """Written from its end. A stretch that is fused follows one that is stored."""
    np.save(folder / "x.npy", np.arange(10, dtype=np.float32))
    stages: dict[str, dict[str, Any]] = {"s0": {"use": "fetch", "url": "x.npy"}}
    for number in range(1, length):
        stages[f"s{number}"] = {"use": "derive", "input": f"s{number - 1}", "variables": {"x": "x + 1"}}
        stages[f"s{number}"] |= {"cache": True} if number < length // 4 else {}
    write_catalog(folder, dict(reversed(stages.items())))
    last = f"s{length - 1}"
    used = _every_command(folder, last)
    require(np.array_equal(stored(used["run"], last).x, np.arange(10) + length - 1), "every stage has added its 1")
    return used


def _grow(
    folder: Path, title: str, measure: Callable[[Path, int], dict[str, Usage]], size: int, idle: dict[str, Usage]
) -> tuple[str, list[str]]:
    """Returns all that was measured, and the highest peak of any command at each size."""
    used = []
    for own in (size // 10, size):
        folder.mkdir()
        try:
            used.append(measure(folder, own))
        finally:
            shutil.rmtree(folder)
    lines = []
    for command, small in used[0].items():
        large, start = used[1][command], idle[command].seconds
        lines.append(f"{command} {small} and {large}")
        allowed = _SLACK * 10 * (max(small.seconds - start, 0) + _NOISE_SECONDS)
        require(large.seconds - start <= allowed, f"time grows linearly. {title}: {lines[-1]}")
    peaks = [f"{max(usage.peak for usage in commands.values()) / MB:.0f} MB" for commands in used]
    return f"{title}, at a tenth and whole: {', '.join(lines)}", peaks


def _idle(folder: Path) -> dict[str, Usage]:
    """What each command takes on a trivial catalog. It is a median: an error counts 15-fold in the time allowed."""
    rounds = []
    for number in range(3):
        (own := folder / f"idle_{number}").mkdir()
        (own / "table.csv").write_text("x,label\n1,a\n2,b\n")
        write_catalog(own, {"raw": {"use": "fetch", "url": "table.csv"}})
        rounds.append(_every_command(own, "raw"))
    return {name: sorted((used[name] for used in rounds), key=lambda usage: usage.seconds)[1] for name in rounds[0]}


def main(folder: Path, peaks: Peaks) -> str:
    trivial = _idle(folder)
    idle = trivial["run"]
    found = [f"idle: {idle}"]

    def grow(title: str, measure: Callable[[Path, int], dict[str, Usage]], size: int) -> None:
        outcome, own_peaks = _grow(folder / "growing", title, measure, size, trivial)
        found.append(outcome)
        peaks.append([title, *own_peaks])

    grow("10 million rows of 8 bytes", rows, 10**7)
    grow("The same, with a time for each row", partial(rows, dated=True), 10**7)
    grow(f"A CSV of {_TABLE_MB} MB", partial(measurements, idle=idle), _TABLE_MB)
    grow("The same, of pixels", partial(pixels, idle=idle), _TABLE_MB)
    grow("A CSV of 30,000 rows, with one cell of 10,000 characters", partial(long_cell, idle=idle), 30_000)
    grow("A million JSON records that share no keys, which are refused", own_keys, 10**6)
    grow("Training and scoring with 10,000 classes", classes, 10_000)
    grow("A chain of 1,000 stages", chain, 1000)
    return "; ".join(found)
