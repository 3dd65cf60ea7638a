"""MinIO is stopped for a minute in the middle of training. And what checkpoints cost as a run gets longer."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

import numpy as np
import s3fs
import torch
import xarray as xr

from benchmarks import servers
from pipeline import Storage, run
from stages import Train
from stress.case import PATIENCE, Case, command, require, status
from stress.variants import Variant, upload_source

SECONDS = 60
_EPOCHS = 6
_QUICK_SECONDS = 30
_STEPS_A_CHECKPOINT = 10


class _Minio:
    """One of this scenario's own, which comes back at the same address with the same data."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._running = folder, contextlib.ExitStack()
        self.endpoint = self._running.enter_context(servers.minio(folder))

    def close(self) -> None:
        self._running.close()

    def start(self) -> None:
        self._running.enter_context(servers.minio(self._folder, self.endpoint.removeprefix("http://")))

    def stop_once_written(self, cache: str, pattern: str, process: BaseProcess) -> None:
        """MinIO keeps an object in a folder of its name."""
        folder, deadline = self._folder / "data" / cache.removeprefix("s3://"), time.monotonic() + PATIENCE
        while not any(folder.glob(pattern)):
            require(process.is_alive() and time.monotonic() < deadline, f"a run writes {pattern}")
            time.sleep(0.01)
        self.close()


@contextlib.contextmanager
def _own_minio(case: Case) -> Iterator[_Minio]:
    with mock.patch.dict(os.environ), contextlib.closing(_Minio(case.folder / "outage-minio")) as minio:
        s3fs.S3FileSystem(endpoint_url=minio.endpoint).call_s3("create_bucket", Bucket="stress")
        yield minio


def main(case: Case) -> str:
    log, unsent = case.folder / "outage.log", case.folder / "unsent"
    with _own_minio(case) as minio:
        os.environ["PIPELINE_UNSENT_FOLDER"] = str(unsent)
        os.environ["PIPELINE_SILENCE_SECONDS"] = str(SECONDS // 2)
        source = upload_source(case)
        copied = Variant(case, source, epochs=_EPOCHS)
        for variant in (copied, Variant(case, source, in_place=True, ranks=2, epochs=_EPOCHS)):
            _outlast(variant, minio, log)
        step = _give_up_and_resume(copied, minio, log, unsent)
        slowest = _mistakes(case, minio, log)
    return (
        f"runs copied on 1 rank and in place on 2 outlasted {SECONDS} s without MinIO; one that gave up resumed at "
        f"step {step} from the local disk; a wrong address or secret failed within {slowest:.0f} s. {_cost(case)}"
    )


def _outlast(variant: Variant, minio: _Minio, log: Path) -> None:
    cache = variant.case.new_cache(on_s3=True)
    process = variant.start(cache, log, minio.endpoint)
    minio.stop_once_written(cache, "checkpoints/*/*/step-*/checkpoint.json", process)
    time.sleep(SECONDS)
    said = log.read_text()
    minio.start()
    require(status(process) == 0, f"{variant}: a run outlasts the outage:\n{log.read_text()}")
    require("has been failing since" in said, f"{variant}: the user is told while it waits:\n{said}")
    variant.check(cache)


def _give_up_and_resume(variant: Variant, minio: _Minio, log: Path, unsent: Path) -> int:
    cache = variant.case.new_cache(on_s3=True)
    with mock.patch.dict(os.environ, PIPELINE_OUTAGE_SECONDS="8"):
        process = variant.start(cache, log, minio.endpoint)
    minio.stop_once_written(cache, "checkpoints/*/*/step-*/checkpoint.json", process)
    require(status(process) == 1, f"a run gives up when it is told to:\n{log.read_text()}")
    kept = [int(path.parent.name.removeprefix("step-")) for path in unsent.rglob("checkpoint.json")]
    require(kept, f"it leaves a checkpoint on the local disk:\n{log.read_text()}")
    minio.start()
    require(status(variant.start(cache, log, minio.endpoint)) == 0, f"the next run finishes:\n{log.read_text()}")
    resumed_from = variant.check(cache).stages["model"].details["resumed_from"]
    require(resumed_from == max(kept) and not any(unsent.iterdir()), "it takes up that checkpoint, and sends it")
    return max(kept)


def _mistakes(case: Case, minio: _Minio, log: Path) -> float:
    """The seconds that the slower of them took."""
    seconds = []
    for message, secret in (("credentials are wrong", "wrong-secret"), ("does not answer", servers.SECRET)):
        started = time.monotonic()
        with mock.patch.dict(os.environ, AWS_SECRET_ACCESS_KEY=secret):
            process = command(log, "run", case.catalog, "--cache", case.new_cache(on_s3=True), endpoint=minio.endpoint)
        require(status(process) == 1 and message in log.read_text(), f"the error says '{message}':\n{log.read_text()}")
        seconds.append(time.monotonic() - started)
        minio.close()  # from now on, nothing is at that address
    require(max(seconds) < _QUICK_SECONDS, f"a mistake is not waited for: {max(seconds):.0f} s")
    return max(seconds)


class _Metered(Storage):
    def __init__(self) -> None:
        super().__init__()
        self.written = Counter[str]()

    def write(self, url: str, data: bytes) -> None:
        self.written["checkpoints"] += len(data) if "/checkpoints/" in url else 0
        self.written["lines"] += data.count(b"\n") if url.endswith("/metrics.jsonl") else 0
        super().write(url, data)


def _cost(case: Case) -> str:
    """A tiny model that logs every step, so that the log is most of what is written."""
    values = np.random.default_rng(0).normal(size=(400, 1)).astype(np.float32)
    fields = {
        "input": xr.Dataset({"x": (("sample", "in"), values), "y": (("sample", "out"), 2 * values)}),
        "task": {"use": "supervised", "inputs": ["x"], "targets": ["y"]},
        "model": {"use": torch.nn.Linear, "in_features": 1, "out_features": 1},
        "batch_size": 4,
        "log_every": 1,
        "checkpoint": {"every_steps": _STEPS_A_CHECKPOINT},
    }
    sizes, found = [], []
    for steps in (300, 3000):
        storage = _Metered()
        result = run(Train(**fields, steps=steps), cache=case.new_cache(on_s3=False), storage=storage)
        lines = storage.written["lines"]
        sizes.append(storage.written["checkpoints"] / (steps // _STEPS_A_CHECKPOINT))
        found.append(f"{steps:,} steps: {sizes[-1]:,.0f} bytes a checkpoint, {lines / steps:.1f} lines of log a step")
        # All but the last two writes of the log are spaced to 200 lines a second.
        require(lines < 200 * (result.seconds or 0) + 2.1 * steps, f"the log costs no more as it grows: {found[-1]}")
    require(sizes[1] < 1.05 * sizes[0], f"a checkpoint costs no more in a longer run: {found}")
    return "; ".join(found)
