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
from pipeline.execution import clusters, schedulers, slurm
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


class Slurm:
    """Stand-ins for sbatch, squeue and scancel. A job is a group of processes, and its id is the group's."""

    def __init__(self, folder):
        self.folder = folder
        self.catalog, self.gate = gated_catalog(folder)
        for name in ("submitted", "cancelled", "ended"):
            (folder / name).touch()
        submit = f"""
            cp "$1" job.sh
            setsid sh -c 'bash job.sh; echo $$ >>{folder}/ended' >job.log 2>&1 &
            echo $! >>submitted
            echo "Submitted batch job $!"
        """
        self.command("sbatch", submit)
        self.command("squeue", "grep -vxFf ended submitted; exit 0")
        self.command("scancel", 'echo "$1" >>cancelled')

    def command(self, name, text):
        write(self.folder / "bin" / name, f"#!/bin/sh\ncd {self.folder}\n{text}\n").chmod(0o755)

    def ids(self, name):
        return (self.folder / name).read_text().split()

    def end(self, job):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(job), signal.SIGKILL)
        with open(self.folder / "ended", "a") as ended:
            print(job, file=ended)

    def run(self, options="queue: short"):
        options += ", cores: 1, memory: 4GB, nanny: false, scheduler_options: {host: 127.0.0.1}"
        compute = f"compute: {{scheduler: slurm, slurm: {{{options}, worker_extra_args: [--host, 127.0.0.1]}}}}\n"
        self.catalog.write_text(compute + self.catalog.read_text())
        return cli("run", self.catalog, "--json")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    pytest.importorskip("dask_jobqueue")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr(schedulers, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(slurm, "_SHORTEST_PAUSE", 0.1)
    monkeypatch.setattr(slurm, "_LONGEST_PAUSE", 0.5)
    yield (stand_in := Slurm(tmp_path))
    for job in set(stand_in.ids("submitted")) - set(stand_in.ids("ended")):
        stand_in.end(job)


@pytest.mark.slow
def test_a_slurm_job_that_reaches_its_walltime_is_replaced_and_the_last_is_cancelled(cluster):
    def reach_the_walltime():
        try:
            cluster.gate.wait()
            cluster.end(cluster.ids("submitted")[0])
        finally:
            cluster.gate.open()

    with ThreadPoolExecutor(1) as pool:
        ending = pool.submit(reach_the_walltime)
        result = cluster.run().stages["doubled"]
        ending.result()
    xr.testing.assert_equal(xr.open_zarr(result["url"]), weather(32) * 2)
    assert "#SBATCH -p short" in (cluster.folder / "job.sh").read_text()
    _, second = cluster.ids("submitted")
    wait_until(lambda: second in cluster.ids("cancelled"))


@pytest.mark.slow
def test_a_slurm_job_that_ends_before_it_hands_over_a_value_is_replaced(cluster, monkeypatch):
    works = schedulers._result

    def end_first(future):
        if future.key.startswith("rows") and not cluster.ids("ended"):
            cluster.end(cluster.ids("submitted")[0])
        return works(future)

    monkeypatch.setattr(schedulers, "_result", end_first)
    cluster.gate.open()
    xr.testing.assert_equal(xr.open_zarr(cluster.run().stages["doubled"]["url"]), weather(32) * 2)
    assert len(cluster.ids("submitted")) == 2


@pytest.mark.slow
def test_slurm_jobs_that_end_at_once_are_not_submitted_for_ever(cluster):
    reply = cluster.run("job_script_prologue: [exit 1]")
    assert (reply.status, len(cluster.ids("submitted"))) == (1, 3)
    assert "3 SLURM jobs in a row ended before any partition was finished" in reply.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queue", "message"),
    [("none", "job: sbatch: error: invalid partition"), ("short --exclusive", "`compute.slurm.queue` cannot be")],
)
def test_a_slurm_job_that_cannot_be_submitted_is_an_error(cluster, queue, message):
    cluster.command("sbatch", "echo 'sbatch: error: invalid partition specified: none' >&2; exit 1")
    reply = cluster.run(f"queue: {queue}")
    assert reply.status == 2
    assert message in reply.err


def test_slurm_without_its_extra_gives_the_install_line(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "dask_jobqueue.slurm", None)
    with pytest.raises(ConfigError, match=r"pip install 'chunkline\[slurm\]'"):
        run(Normalize(input=weather(4)), cache=cache, scheduler="slurm")
