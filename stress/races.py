"""Four runs on one cache, while `gc --delete` runs over and over."""

from __future__ import annotations

import random
import time

from stress.case import PATIENCE, Case, command, require, status

RUNS = 4


def main(case: Case, rounds: int, seed: int) -> str:
    rng, collections = random.Random(seed), 0
    logs, log = [case.folder / f"race-{i}.log" for i in range(RUNS)], case.folder / "gc.log"
    for number in range(rounds):
        cache = case.new_cache(on_s3=bool(number % 2))
        where = (case.catalog, "--cache", cache)
        # Garbage, whose raw partitions the racers would like to reuse.
        older = command(log, "run", *where, "tokens", "--set", "stages.raw.url=${data}/air_[0-5].nc")
        require(status(older) == 0, f"the older catalog runs:\n{log.read_text()}")
        racers, deadline = [], time.monotonic() + PATIENCE
        for own in logs:
            racers.append(command(own, "run", *where))
            time.sleep(rng.uniform(0, 0.3))
        while any(racer.is_alive() for racer in racers) and time.monotonic() < deadline:
            require(status(command(log, "gc", *where, "--delete")) == 0, f"gc succeeds:\n{log.read_text()}")
            collections += 1
        for racer, own in zip(racers, logs, strict=True):
            require(status(racer) == 0, f"a racing run succeeds:\n{own.read_text()}")
        require(status(command(log, "gc", *where, "--delete")) == 0, f"gc succeeds:\n{log.read_text()}")
        require(status(command(log, "verify", "--cache", cache)) == 0, f"the cache is sound:\n{log.read_text()}")
        case.check_finished(cache)
    return f"{rounds} races of {RUNS} runs, on disk and on MinIO in turn, beside {collections} runs of gc"
