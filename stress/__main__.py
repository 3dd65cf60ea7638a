"""Each scenario checks its own promises. The exit status is 1 if any is broken."""

from __future__ import annotations

import argparse
import random
import tempfile
import time
import warnings
from pathlib import Path

import s3fs

from benchmarks import servers
from benchmarks.tables import print_table
from stress import disk, faults, growth, in_place, kills, limits, mosaic, moved, outage, races, scale
from stress.case import Broken, Case, Peaks

SCENARIOS = ("kills", "faults", "outage", "races", "disk", "moved", "growth", "limits", "scale", "in_place", "mosaic")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m stress", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=6, help="runs through the faulty proxy, and races")
    parser.add_argument("--gigabytes", type=int, default=10, help="it needs three times as much free disk")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options, broken = parser.parse_args(), 0
    peaks: Peaks = []
    warnings.simplefilter("ignore")
    print(f"Seed {options.seed}\n\n| Scenario | Seconds | Outcome |\n|---|--:|---|", flush=True)
    with tempfile.TemporaryDirectory() as name, servers.minio(Path(name, "minio")) as endpoint:
        s3fs.S3FileSystem(endpoint_url=endpoint).call_s3("create_bucket", Bucket="stress")
        case = Case.create(Path(name, "case"))
        scenarios = {
            "kills": lambda: kills.main(case, options.kills, options.seed),
            "faults": lambda: faults.main(case, endpoint, options.rounds, options.seed),
            "outage": lambda: outage.main(case),
            "races": lambda: races.main(case, options.rounds, options.seed),
            "disk": lambda: disk.main(case),
            "moved": lambda: moved.main(case),
            "growth": lambda: growth.main(Path(name), peaks),
            "limits": lambda: limits.main(Path(name)),
            "scale": lambda: scale.main(Path(name), options.gigabytes, peaks),
            "in_place": lambda: in_place.main(Path(name), endpoint, options.gigabytes, peaks),
            "mosaic": lambda: mosaic.main(Path(name), peaks),
        }
        for scenario in options.only:
            started = time.monotonic()
            try:
                outcome = scenarios[scenario]()
            except Broken as promise:
                outcome, broken = f"BROKEN: {promise}", 1
            print(f"| {scenario} | {time.monotonic() - started:.0f} | {outcome} |", flush=True)
    if peaks:
        print_table(["Input", "A tenth of it", "All of it"], peaks)
    return broken


if __name__ == "__main__":
    raise SystemExit(main())
