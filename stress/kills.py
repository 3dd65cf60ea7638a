"""kill -9 at random moments. Up to three runs in a row are killed on one cache, and then one may finish."""

from __future__ import annotations

import random
import shutil
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

from pipeline import events
from stress.case import PATIENCE, PROCESSES, Case, require

STAGES = ("raw", "tokens", "model", "scores")
_ODDS = (3, 3, 4, 1)


def _run(folder: Path, cache: str, pipe: Connection) -> None:
    def tell(event: events.Event) -> None:
        if isinstance(event, events.StageStarted | events.StageFinished):
            pipe.send((isinstance(event, events.StageStarted), event.stage))

    Case(folder).run(cache, listeners=[tell])


def _watch(case: Case, cache: str, target: str | None, delay: float) -> tuple[str | None, dict[str, float]]:
    """Kill a run `delay` after it starts `target`. Returns the stage that it died in, and how long others took."""
    ours, theirs = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=_run, args=(case.folder, cache, theirs))
    process.start()
    theirs.close()
    current, seconds = None, {}
    started = time.monotonic()
    deadline, armed = started + PATIENCE, False
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            starts, stage = ours.recv()
            if starts:
                current, started = stage, time.monotonic()
                if stage == target:
                    deadline, armed = started + delay, True
            elif stage == current:
                seconds[stage] = time.monotonic() - started
        process.kill()
        require(armed, "a run does not hang")
    except EOFError:
        pass
    process.join()
    require(process.exitcode in (0, -9), f"a run after a kill does not fail ({cache})")
    return current if process.exitcode else None, seconds


def _kill(case: Case, on_s3: bool, count: int, seed: str) -> tuple[Counter[str], int, int]:
    """Returns the kills by stage, on how many caches they were, and how many of those resumed from a checkpoint."""
    warnings.simplefilter("ignore")
    rng = random.Random(seed)
    _, seconds = _watch(case, case.new_cache(on_s3), None, 0)
    killed, resumed, caches = Counter[str](), 0, 0
    while killed.total() < count:
        require(caches <= 4 * count, "runs last long enough to be killed")
        cache, caches = case.new_cache(on_s3), caches + 1
        targets = rng.choices(STAGES, _ODDS, k=min(rng.randint(1, 3), count - killed.total()))
        for target in sorted(targets, key=STAGES.index):
            if stage := _watch(case, cache, target, rng.uniform(0, seconds[target]))[0]:
                killed[stage] += 1
            case.check_stores(cache)
        result = case.run(cache)
        case.check_result(cache, result)
        resumed += bool(result.stages["model"].details.get("resumed_from"))
        if not on_s3:
            shutil.rmtree(cache)
    return killed, caches, resumed


def main(case: Case, count: int, seed: int) -> str:
    """The kills are shared between two processes, each with caches of its own."""
    _ = case.undisturbed  # once, so that all are held to the same result
    shares, lines = (count // 4, count // 2 - count // 4), []
    with ProcessPoolExecutor(len(shares), PROCESSES) as pool:
        for place, on_s3 in (("disk", False), ("MinIO", True)):
            halves = [pool.submit(_kill, case, on_s3, own, f"{seed} {place} {n}") for n, own in enumerate(shares)]
            kills, caches, resumed = zip(*(half.result() for half in halves), strict=True)
            killed = sum(kills, Counter[str]())
            where = ", ".join(f"{times} in {stage}" for stage, times in killed.items())
            outcome = f"{killed.total()} kills ({where}) on {sum(caches)} caches"
            lines.append(f"{place}: {outcome}, {sum(resumed)} resumed from a checkpoint")
    return "; ".join(lines)
