"""`ShardedDataset` against other loaders, in the same memory.

It writes the stores, tunes the peers, and times them all. The data folder keeps the stores and the tuning.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import io
import itertools
import json
import math
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import servers
from benchmarks.loader import tables
from benchmarks.loader.contenders import CONTENDERS, PEERS, RELEASED
from benchmarks.loader.contest import PLACES, Arena, Contest, Figures
from benchmarks.loader.meter import ROOT, ContenderError
from benchmarks.loader.stores import Stores
from benchmarks.loader.tuning import TUNED_IN, OutOfTime, Tuner, choices
from benchmarks.loader.values import REAL_VALUES
from benchmarks.loader.workloads import WORKLOADS

_PLACES_IN_PLACE = ("disk", "nginx+25ms")
_STEPS = ("stores", "tuning", "timing")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, rivals = parser.add_argument, [RELEASED, *PEERS]
    add("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    add("--places", nargs="+", choices=PLACES, help=f"by default all, and in place {' and '.join(_PLACES_IN_PLACE)}")
    add("--peers", nargs="*", default=rivals, choices=rivals)
    add("--data", type=Path, default=ROOT / ".bench", help="the folder of the stores (about 30 GB) and the tuning")
    add("--peer-python", default=str(ROOT / ".venv-peers/bin/python"), help="has benchmarks/loader/peers.txt installed")
    add("--real-values", type=Path, default=REAL_VALUES, help="a file with a variable (time, y, x), for `real`")
    add(
        "--scale", type=float, default=1.0, help="the share of the full size: 0.01 tries everything, and proves nothing"
    )
    add("--until", choices=_STEPS, default="timing", help="the last step to take")
    add(
        "--tune-for", type=float, default=math.inf, metavar="SECONDS", help="stop then; the next run goes on from there"
    )
    add("--seconds", type=float, default=1.0, help="the length of one timing")
    add("--rounds", type=int, default=3)
    add("--json", type=Path, help="append each result to this file as a line; by default results.jsonl in the folder")
    options = parser.parse_args()
    if not (0 < options.scale <= 1 and options.seconds > 0 and options.rounds > 0):
        parser.error("--seconds and --rounds must be positive, and --scale between 0 and 1")
    needs_peer_python = any(CONTENDERS[name].newer_python for name in options.peers) and options.until != "stores"
    if needs_peer_python and not os.path.exists(options.peer_python):
        parser.error(f"there is no {options.peer_python}: `make bench-loader` installs it")
    return options


@contextlib.contextmanager
def open_arena(options: argparse.Namespace) -> Iterator[Arena]:
    data = options.data.resolve() / ("full" if options.scale == 1 else f"scale-{options.scale}")
    data.mkdir(parents=True, exist_ok=True)
    arena = Arena(data, {}, os.path.abspath(options.peer_python))
    if RELEASED in options.peers and not arena.released.exists():
        archive = subprocess.check_output(["git", "archive", RELEASED, "pipeline", "stages"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(arena.released, filter="data")
    with contextlib.ExitStack() as stack:
        stack.callback(arena.close)
        if options.places != ["disk"]:
            minio = arena.endpoints["minio"] = stack.enter_context(servers.minio(data / "minio"))
            arena.endpoints["nginx"] = stack.enter_context(servers.nginx(data, minio))
            arena.endpoints["nginx+25ms"] = stack.enter_context(servers.nginx(data, minio, delay=0.025))
        yield arena


def write_stores(contest: Contest, rivals: list[str]) -> None:
    """All that tuning may try. Those that win are uploaded to MinIO later."""
    contest.store_for("chunkline", {})
    for name in rivals:
        for settings in itertools.chain(*choices(name, contest.workload, contest.place != "disk")):
            if "layout" in settings:
                contest.stores.plain(settings["layout"])
                if contest.place != "minio":
                    contest.store_for(name, settings)


def tune(contest: Contest, rivals: list[str], deadline: float) -> tuple[dict[str, Figures], dict[str, str]]:
    """The best trial of each rival that takes part, and the errors of those that always failed."""
    tuner = Tuner(Contest(contest.arena, contest.stores, TUNED_IN[contest.place]), deadline)
    tuned, failures = {}, {}
    for name in rivals:
        try:
            if best := tuner.best(name):
                tuned[name] = best
        except ContenderError as error:
            failures[name] = str(error)
    return tuned, failures


def main() -> None:
    options = parse()
    with open_arena(options) as arena:
        contests = []
        for name in options.workloads:
            workload = WORKLOADS[name].scaled(options.scale)
            places = options.places or (_PLACES_IN_PLACE if workload.in_place else PLACES)
            stores = Stores(arena.data, workload, options.real_values.resolve())
            contests += [Contest(arena, stores, place) for place in places]
        for contest in contests:
            write_stores(contest, options.peers)
        if options.until == "stores":
            return
        try:
            deadline = time.monotonic() + options.tune_for
            tunings = [tune(contest, options.peers, deadline) for contest in contests]
        except OutOfTime:
            raise SystemExit("the tuning is not finished: run the same command again to go on") from None
        for contest, (tuned, _) in zip(contests, tunings, strict=True):
            for name, best in tuned.items():
                contest.store_for(name, best["settings"])
        if options.until == "tuning":
            return
        commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
        results = []
        for contest, (tuned, failures) in zip(contests, tunings, strict=True):
            started = time.monotonic()
            result = contest.run(tuned, options.seconds, options.rounds)
            result["failures"] |= failures
            results.append({"commit": commit, "date": datetime.datetime.now(datetime.UTC).isoformat(), **result})
            with (options.json or arena.data / "results.jsonl").open("a") as file:
                print(json.dumps(results[-1]), file=file)
            print(f"{contest.workload.name}, {contest.place}: {time.monotonic() - started:.0f} s", file=sys.stderr)
    print(tables.report(results))
    if any(result["failures"] for result in results):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
