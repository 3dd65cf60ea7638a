"""Kills, Ctrl-C, races and full disks lose nothing."""

import errno
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import xarray as xr
from gates import gated_catalog, wait_until
from helpers import COMMAND, cli, weather, write_files

from pipeline import Storage, StorageError, Transform, run
from pipeline.storage import local
from stages import Fetch, Normalize


@pytest.mark.slow
def test_a_run_resumes_from_the_state_after_any_write(tmp_path, cache, monkeypatch):
    stage, states, write = Normalize(input=Fetch(url=write_files(tmp_path, 2), partition_rows=8)), [], local.write

    one_at_a_time = threading.Lock()

    def write_and_copy(path, data, exclusive):
        with one_at_a_time:
            outcome = write(path, data, exclusive=exclusive)
            if not any(f"/{name}/" in path for name in ("lat", "lon", "time")):
                states.append(shutil.copytree(cache, tmp_path / str(len(states))))
        return outcome

    with monkeypatch.context() as patch:
        patch.setattr(local, "write", write_and_copy)
        unbroken = run(stage, cache=cache, workers=1).open().load()
    assert len(states) > 20
    for state in states:
        finished = len(list(state.glob("partitions/*/*.json")))
        result = run(stage, cache=state)
        assert sum(each.partitions["computed"] for each in result.stages.values() if each.partitions) == 4 - finished
        xr.testing.assert_identical(result.open(chunks=None), unbroken)


@pytest.mark.parametrize(
    ("sign", "scheduler", "status"),
    [(signal.SIGKILL, "threads", -9), (signal.SIGINT, "threads", 130), (signal.SIGINT, "local", 130)],
)
def test_a_signal_ends_everything_and_keeps_the_finished_partitions(tmp_path, sign, scheduler, status):
    catalog, gate = gated_catalog(tmp_path)
    arguments = [*COMMAND, "run", catalog, "--workers", "1", "--scheduler", scheduler]
    # A shell ignores SIGINT for what it runs in the background, and children inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True)
    signal.signal(signal.SIGINT, previous)
    try:
        gate.wait()
        finished = len(list(tmp_path.glob(".pipeline/partitions/*/*.json"))) - 4  # less those of `raw`
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, sign)  # as a terminal does
        _, errors = process.communicate(timeout=90)  # the task itself would go on for four minutes
    finally:
        process.kill()
        gate.open()
    assert (process.returncode, "Traceback" in errors) == (status, False), errors
    wait_until(lambda: not any(map(is_alive, children)))
    result = cli("run", catalog, "--json").stages["doubled"]
    assert finished >= 1
    assert result["partitions"] == {"computed": 4 - finished, "reused": finished}
    xr.testing.assert_equal(xr.open_zarr(result["url"]), weather(32) * 2)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_two_racing_runs_both_succeed_and_leave_one_store(tmp_path, request, monkeypatch, place):
    bucket = request.getfixturevalue("bucket") if place == "s3" else None
    cache, storage = (f"{bucket.url}/cache", bucket.storage) if bucket else (str(tmp_path / "cache"), None)
    stage, together = Fetch(url=write_files(tmp_path, 3), partition_rows=8), threading.Barrier(2)

    def meeting(create, ending):
        def create_together(self, url, data):
            if url.endswith(ending):
                together.wait(120)
            return create(self, url, data)

        return create_together

    monkeypatch.setattr(Storage, "create_from", meeting(Storage.create_from, "/air/c/0/0/0"))
    monkeypatch.setattr(Storage, "create", meeting(Storage.create, "manifest.json"))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: run(stage, cache=cache, storage=storage), range(2))
    assert (first.status, second.status, first.url) == ("ran", "ran", second.url)
    assert sum(entry.url.endswith("manifest.json") for entry in first.storage.walk(cache)) == 1
    xr.testing.assert_equal(first.open(), weather(24))
    if bucket:
        monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
    assert cli("verify", "--cache", cache).status == 0


def test_a_shard_whose_write_is_retried_is_whole(tmp_path, cache, monkeypatch):
    stage, write, tried = Fetch(url=write_files(tmp_path, 1)), local.write, set()

    def time_out_halfway(path, data, exclusive):  # as a network disk may
        if "/air/c/" in path and path not in tried:
            tried.add(path)
            next(data)
            raise TimeoutError
        return write(path, data, exclusive=exclusive)

    monkeypatch.setattr(local, "write", time_out_halfway)
    xr.testing.assert_equal(run(stage, cache=cache).open(), weather(8))
    assert (len(tried), cli("verify", "--cache", cache).status) == (1, 0)


def test_a_full_disk_loses_nothing_committed(tmp_path, cache, monkeypatch):
    class Negate(Transform):
        def apply(self, data):
            return -data

    raw, sync = Fetch(url=write_files(tmp_path, 4), partition_rows=8), os.fsync
    stored = run(raw, cache=cache)

    def fill_up(descriptor):
        if len(list(cache.glob("partitions/*/*.json"))) >= 6 and list(cache.rglob("*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="the disk is full"):
        patch.setattr(os, "fsync", fill_up)
        run(Negate(input=raw), cache=cache, workers=1)
    assert not list(cache.rglob("*.partial"))
    xr.testing.assert_equal(stored.open(), weather(32))
    assert run(Negate(input=raw), cache=cache).partitions == {"computed": 2, "reused": 2}


@pytest.mark.parametrize("change", [lambda data: data[:-9], lambda data: data[:20] + bytes([data[20] ^ 1]) + data[21:]])
def test_a_damaged_shard_is_neither_reused_nor_kept(tmp_path, cache, change):
    stage = Fetch(url=write_files(tmp_path, 2), partition_rows=8)
    shard = Path(run(stage, cache=cache).url, "air/c/1/0/0")
    shard.write_bytes(change(shard.read_bytes()))
    shard.parents[5].joinpath("manifest.json").unlink()  # as if the run had been killed
    resumed = run(stage, cache=cache)
    assert resumed.partitions == {"computed": 1, "reused": 1}
    xr.testing.assert_equal(resumed.open(), weather(16))
    shard.write_bytes(change(shard.read_bytes()))
    write_files(tmp_path, 1, first=2)
    appended = run(stage, cache=cache)
    assert appended.partitions == {"computed": 2, "reused": 1}
    xr.testing.assert_equal(appended.open(), weather(24))
