"""Real `dask scheduler` and `dask worker` processes on 127.0.0.1, and SLURM through stand-ins for its commands."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import xarray as xr
from distributed import Client
from gates import gated_catalog, wait_until
from helpers import cli, free_port, weather, write, write_files

from pipeline import Catalog, ConfigError, StageError, Transform, run
from pipeline.execution import clusters, schedulers
from stages import Fetch, Normalize


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("dask"), free_port()
    address, quiet = f"tcp://127.0.0.1:{port}", ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", address, "--nthreads", "1", "--no-nanny"]
    commands = [["scheduler", "--port", str(port)], worker, worker]
    with open(folder / "log", "wb") as log:
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "dask", *command, *quiet, "--no-dashboard"], cwd=folder, stdout=log, stderr=log
            )
            for command in commands
        ]
    try:
        with Client(address, timeout=120, set_as_default=False) as connected:
            connected.wait_for_workers(2, timeout=120)
            yield connected
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_workers_get_users_files_and_killing_one_loses_nothing(tmp_path, client, bucket):
    path, gate = gated_catalog(tmp_path)
    stage = Normalize(input=Catalog.load(path)["doubled"])
    shutil.move(tmp_path / "code", tmp_path / "elsewhere")  # the workers cannot find it on this disk

    def kill_the_worker_at_the_gate():
        try:
            os.kill(gate.wait(), signal.SIGKILL)
        finally:
            gate.open()

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_the_worker_at_the_gate)
        result = run(stage, cache=f"{bucket.url}/cache", storage=bucket.storage, scheduler=client.scheduler.address)
        killing.result()
    assert len(client.nthreads()) == 1
    assert result.stages["doubled"].partitions == {"computed": 4, "reused": 0}
    shutil.move(tmp_path / "elsewhere", tmp_path / "code")
    threaded = run(Normalize(input=Catalog.load(path)["doubled"]), cache=tmp_path / "threads")
    assert threaded.key == result.key
    xr.testing.assert_identical(result.open(), threaded.open())


def test_a_users_client_stays_open_and_its_workers_follow_edits(tmp_path, client):
    path, gate = gated_catalog(tmp_path)
    gate.open()
    for factor in (2, 3):
        write(tmp_path / "code" / "factors.py", f"TWO = {factor}")
        result = run(Catalog.load(path)["doubled"], scheduler=client)
        xr.testing.assert_equal(result.open(), weather(32) * factor)
    assert client.submit(abs, -1).result() == 1


def test_the_partitions_of_a_large_stage_share_tasks(tmp_path, cache, client, monkeypatch):
    monkeypatch.setattr(schedulers, "_MOST_TASKS", 3)
    keys, submit = [], client.submit
    monkeypatch.setattr(
        client, "submit", lambda *given, key, **rest: keys.append(key) or submit(*given, key=key, **rest)
    )
    result = run(Fetch(url=write_files(tmp_path, 4), partition_rows=4), cache=cache, scheduler=client)
    assert result.partitions == {"computed": 8, "reused": 0}
    assert sum(key.startswith("rows") for key in keys) == 3
    xr.testing.assert_equal(result.open(), weather(32))
    assert cli("verify", "--cache", cache).status == 0


def test_an_error_on_a_worker_names_the_stage(cache, client):
    class Broken(Transform):
        def apply(self, data):
            return data["nothing"]

    with pytest.raises(StageError, match=r"stage 'broken': KeyError.*test_dask.py"):
        run(Broken(input=weather(4)), cache=cache, scheduler=client)


def test_a_cache_that_the_workers_cannot_see_is_refused(client):
    with pytest.raises(ConfigError, match="cannot see the cache"):
        run(Normalize(input=weather(4)), cache="memory://only-in-this-process", scheduler=client)


def test_an_address_without_a_scheduler(cache, monkeypatch):
    monkeypatch.setattr(clusters, "_CONNECT_SECONDS", 0.3)
    with pytest.raises(ConfigError, match="no Dask scheduler answers"):
        run(Normalize(input=weather(4)), cache=cache, scheduler=f"tcp://127.0.0.1:{free_port()}")


@pytest.mark.slow
def test_slurm_jobs_are_submitted_used_and_cancelled(tmp_path, monkeypatch):
    pytest.importorskip("dask_jobqueue")
    path, gate = gated_catalog(tmp_path)
    gate.open()
    options = "cores: 1, memory: 4GB, queue: short, nanny: false, scheduler_options: {host: 127.0.0.1}"
    compute = f"compute: {{scheduler: slurm, slurm: {{{options}, worker_extra_args: [--host, 127.0.0.1]}}}}\n"
    path.write_text(compute + path.read_text())
    sbatch = f"""
        #!/bin/sh
        cp "$1" {tmp_path}/job.sh
        setsid bash {tmp_path}/job.sh >{tmp_path}/job.log 2>&1 &
        echo $! | tee {tmp_path}/job.id
    """
    write(tmp_path / "bin" / "sbatch", sbatch).chmod(0o755)
    write(tmp_path / "bin" / "scancel", f'#!/bin/sh\necho "$1" >{tmp_path}/cancelled').chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    try:
        result = cli("run", path, "--json").stages["doubled"]
    finally:
        with contextlib.suppress(OSError):
            os.killpg(int((tmp_path / "job.id").read_text()), signal.SIGKILL)
    xr.testing.assert_equal(xr.open_zarr(result["url"]), weather(32) * 2)
    assert "#SBATCH -p short" in (tmp_path / "job.sh").read_text()
    wait_until((tmp_path / "cancelled").exists)
    assert (tmp_path / "cancelled").read_text() == (tmp_path / "job.id").read_text()


def test_slurm_without_its_extra_gives_the_install_line(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "dask_jobqueue.slurm", None)
    with pytest.raises(ConfigError, match=r"pip install 'chunkline\[slurm\]'"):
        run(Normalize(input=weather(4)), cache=cache, scheduler="slurm")
