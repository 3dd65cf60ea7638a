"""Runs under torchrun and SLURM's variables, with real processes, and the job script."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from types import SimpleNamespace
from unittest.mock import Mock

import learners
import psutil
import pytest
from helpers import COMMAND, cli, free_port, write
from learners import assert_weights, table, weights

from pipeline import ConfigError
from pipeline.ranks import cluster
from pipeline.ranks.placement import Placement, find_placement, host_names, tasks_per_node

SLOW = """
    import os, time
    from pipeline import Transform

    class Slow(Transform):
        def apply(self, data):
            with open(os.environ["NOTES"], "a") as notes:
                first = not notes.tell()
                print(os.getpid(), file=notes)
            time.sleep(first * float(os.environ.get("PAUSE", 0)))
            return data
"""


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES", str(tmp_path / "notes"))
    table().to_netcdf(tmp_path / "table.nc")
    shutil.copy(learners.__file__, tmp_path / "mine.py")
    write(tmp_path / "slow.py", SLOW)
    return write(
        tmp_path / "c.yaml",
        """
        stages:
          raw: {use: fetch, url: table.nc}
          slow: {use: "slow.py:Slow", input: raw}
          model:
            use: train
            input: slow
            task: {use: supervised, inputs: x, targets: y}
            model: "mine.py:Signalled"
            optimizer: {use: sgd, lr: 0.01}
            batch_size: 4
            steps: 400
        """,
    )


@pytest.fixture
def start(tmp_path):
    """Starts processes, and checks at the end that nothing they started is left."""
    mark, started = uuid.uuid4().hex, []

    def left():
        return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_MARK") == mark]

    def begin(arguments, **variables):
        environment = {**os.environ, "TEST_MARK": mark, **{name: str(value) for name, value in variables.items()}}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(list(map(str, arguments)), env=environment, cwd=tmp_path, **pipes))
        return started[-1]

    yield begin
    orphans = psutil.wait_procs(left(), timeout=20)[1]
    for process in orphans:
        process.kill()
    assert not orphans


def srun(start, catalog, ranks=(0, 1), **variables):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2}
    step |= {"SLURM_STEP_NODELIST": "node01", "MASTER_PORT": free_port(), **variables}
    return [start([*COMMAND, "run", catalog, "--json"], SLURM_PROCID=r, SLURM_LOCALID=r, **step) for r in ranks]


def finish(processes):
    return [(*process.communicate(timeout=200), process.returncode) for process in processes]


def test_srun_checkpoints_on_a_warning_and_one_process_continues(start, catalog, tmp_path):
    (out, _, first), (silent, err, second) = finish(srun(start, catalog, SIGNAL=f"1 9 {signal.SIGUSR1:d} parent"))
    assert (first, second, silent) == (128 + signal.SIGUSR1, 128 + signal.SIGUSR1, ""), err
    assert json.loads(out)["stages"]["slow"]["status"] == "ran"
    assert len(set((tmp_path / "notes").read_text().split())) == 1
    model = cli("run", catalog, "--json").stages["model"]
    assert f"stopped by SIGUSR1, with a checkpoint at step {model['resumed_from']}\n" in err
    straight = cli("run", catalog, "--json", "--cache", tmp_path / "straight").stages["model"]
    assert_weights(weights(model["url"]), weights(straight["url"]), 1e-4)
    records = [json.loads(path.read_text()) for path in tmp_path.glob(".pipeline/jobs/*/*/run.json")]
    assert {len(r["hardware"]["ranks"]): r["slurm"] for r in records} == {2: {"job_id": "7"}, 1: None}
    assert records[0]["run"] == records[1]["run"]


def test_rank_that_dies_while_data_is_built_ends_the_job(start, catalog, tmp_path):
    leader, follower = srun(start, catalog, PAUSE=2)
    for _ in range(2000):
        if (tmp_path / "notes").exists() or leader.poll() is not None:
            break
        time.sleep(0.1)
    follower.kill()
    (_, err, status), _ = finish([leader, follower])
    assert status == 1
    assert "rank 1 on" in err and "is gone" in err
    assert not list(tmp_path.glob(".pipeline/jobs/*"))


@pytest.mark.parametrize(
    ("rank", "message"), [(0, "2 ranks (1, 2) of 3 did not arrive within 0.3 s"), (2, "rank 0 did not answer at")]
)
def test_rank_that_never_arrives(catalog, monkeypatch, rank, message):
    variables = {"RANK": rank, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in {**variables, "PIPELINE_JOIN_SECONDS": 0.3}.items():
        monkeypatch.setenv(name, str(value))
    reply = cli("run", catalog)
    assert reply.status == 1
    assert message in reply.err


@pytest.fixture
def hosts():
    """Two network namespaces, joined to each other and to nothing else."""
    names = [f"chunkline-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(text):
        subprocess.run(["ip", *text.split()], check=True, capture_output=True)

    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("making network namespaces needs root and iproute2")
        for number, name in enumerate(names, start=1):
            ip(f"-n {name} address add 192.0.2.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]


def test_torchrun_on_two_hosts(hosts, start, catalog, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=192.0.2.1", "--no-python"]
    arguments = ["run", catalog, "--json", "--set", "stages.model.steps=10"]
    agents = [start([*host, *torchrun, f"--node-rank={i}", *COMMAND, *arguments]) for i, host in enumerate(hosts)]
    (out, err, first), (silent, other_err, second) = finish(agents)
    assert (first, second, silent) == (0, 0, ""), err + other_err
    assert len(set((tmp_path / "notes").read_text().split())) == 1
    url = json.loads(out)["stages"]["model"]["url"]
    assert len(json.loads((tmp_path / url / "run.json").read_text())["hardware"]["ranks"]) == 2
    alone = cli(*arguments, "--cache", tmp_path / "alone").stages["model"]["url"]
    assert_weights(weights(url), weights(alone), 1e-6)


STEP = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NODEID": "2", "MASTER_PORT": "99"}


@pytest.mark.parametrize(
    "spelling",
    [
        "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=gpu[08-11]"
        " SLURM_NTASKS=64 SLURM_TASKS_PER_NODE=8(x8) SLURM_JOB_NODELIST=gpu[04-11]",
        "SLURM_STEPID=3 SLURM_NPROCS=7 SLURM_TASKS_PER_NODE=2(x3),1 SLURM_NODELIST=gpu08,gpu09,big[1-2]",
        "SLURM_STEP_ID=0 SLURM_NTASKS=7 SLURM_NTASKS_PER_NODE=2 SLURM_JOB_NODELIST=gpu[08,10-12]",
        "SLURM_STEP_ID=0 SLURM_TASKS_PER_NODE=2,2,2,1 SLURM_NODELIST=a[1-4] MASTER_ADDR=gpu08",
        "RANK=5 WORLD_SIZE=7 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=gpu08 SLURM_STEP_ID=0 SLURM_NTASKS=9",
    ],
)
def test_spellings_of_one_place(spelling):
    variables = {**STEP, **dict(pair.split("=") for pair in spelling.split())}
    assert find_placement(variables) == Placement(5, 7, 1, 2, "gpu08", 99)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"},  # a batch script without srun
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "4294967290"},  # salloc's shell
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "4000"},
        {"SLURM_PROCID": "0", "SLURM_STEP_ID": "0"},
        {"RANK": "0", "WORLD_SIZE": "1"},
    ],
)
def test_process_without_peers(variables):
    assert find_placement(variables) is None


def test_slurm_lists():
    assert [tasks_per_node(text) for text in ("4", "16(x2)", "2(x3),1")] == [[4], [16, 16], [2, 2, 2, 1]]
    assert host_names("n[09-10,3],login,r[1-2]c[1,4]-ib") == [
        "n09", "n10", "n3", "login", "r1c1-ib", "r1c4-ib", "r2c1-ib", "r2c4-ib",
    ]  # fmt: skip
    for bad in (
        lambda: tasks_per_node("2x3"),
        lambda: host_names("n[1-"),
        lambda: find_placement({"RANK": "0", "WORLD_SIZE": "2"}),
    ):
        with pytest.raises(ConfigError):
            bad()


@pytest.mark.parametrize(("status", "requeued"), [(0, ""), (1, ""), (128 + signal.SIGUSR1, "requeue 42\n")])
def test_job_script_runs_the_catalog_and_requeues_on_the_warning(catalog, tmp_path, status, requeued):
    """SLURM's two commands are stand-ins that print their arguments."""
    setting = "stages.raw.url=it's $HERE/*.nc"
    script = cli("sbatch", catalog, "--nodes=2", "--gpus-per-node=2", "--set", setting, "--directive=--mem=1G").out
    for line in ("--nodes=2", "--ntasks-per-node=2", "--signal=USR1@180", "--requeue", "--mem=1G"):
        assert f"\n#SBATCH {line}\n" in script
    stand_ins = (
        f'srun() {{ printf "%s\\n" "$@"; return {status}; }}; scontrol() {{ echo "$@" >&2; }}; SLURM_JOB_ID=42\n'
    )
    done = subprocess.run(["bash", "-c", stand_ins + script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, requeued)
    assert done.stdout.splitlines() == ["--kill-on-bad-exit=0", *COMMAND, "run", str(catalog), "--set", setting]


# Two tasks exit with 138, a moment apart. As in SLURM, KillOnBadExit=1 holds unless the option says otherwise:
# the first bad exit has the other task terminated, and a death by a signal outranks any exit status.
KILLING_SRUN = """
srun() {
    (exit 138) & first=$!
    sh -c "sleep 0.2; exit 138" & second=$!
    wait $first
    [ "$1" = --kill-on-bad-exit=0 ] || kill $second
    wait $second
}
scontrol() { echo "$@"; }
SLURM_JOB_ID=42
"""


@pytest.mark.parametrize(("restarts", "requeued"), [("", True), ("2", True), ("3", False)])
def test_job_is_requeued_despite_kill_on_bad_exit_but_not_for_ever(catalog, restarts, requeued):
    script = f"{KILLING_SRUN}SLURM_RESTART_COUNT={restarts}\n{cli('sbatch', catalog, '--max-requeues=3').out}"
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (138, "requeue 42\n" * requeued)
    assert ("has restarted 3 times" in done.stderr) != requeued


@pytest.mark.parametrize(
    ("options", "warned"), [((), True), (["--cpus-per-rank=8"], False), (["--directive=--cpus-per-gpu=8"], False)]
)
def test_gpus_with_one_cpu_each_are_warned_of(catalog, options, warned):
    assert ("add --cpus-per-rank" in cli("sbatch", catalog, "--gpus-per-node=2", *options).err) == warned


def test_the_name_of_a_catalog_stays_one_option(catalog):
    """sbatch splits a line at white space, honours quotes, ends it at `#`, and looks for `hetjob` anywhere in it."""
    odd = catalog.rename(catalog.with_name("hetjob --exclusive\n#SBATCH --mem=0 '.yaml"))
    header = cli("sbatch", odd).out.partition("\n\n")[0].splitlines()[1:]
    assert all(len(shlex.split(line.removeprefix("#SBATCH"), comments=True)) == 1 for line in header)
    assert header[0] == "#SBATCH --job-name=het_job_--exclusive__SBATCH_--mem_0__"


def test_keepalive_is_set_under_the_names_of_macos(monkeypatch):
    """macOS has TCP_KEEPALIVE, 0x10, in place of TCP_KEEPIDLE, and no TCP_USER_TIMEOUT."""
    macos = {"TCP_KEEPALIVE": 0x10, "TCP_KEEPINTVL": 0x101, "TCP_KEEPCNT": 0x102}
    monkeypatch.setattr(cluster, "socket", SimpleNamespace(SOL_SOCKET=0xFFFF, SO_KEEPALIVE=8, IPPROTO_TCP=6, **macos))
    peer = Mock(detach=lambda: os.open(os.devnull, os.O_RDWR))
    cluster._channel(peer).close()
    options = {call.args[1]: call.args[2] for call in peer.setsockopt.call_args_list}
    assert options[0x10] + options[0x101] * options[0x102] == 60


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--gpus-per-node=3", "cannot be shared equally by 3"),
        ("--time=3", "stopped as it starts"),
        ("--partition=gpu --exclusive", "--partition cannot be 'gpu --exclusive'"),
        ("--account=a#b", "--account cannot be"),
        ("--directive=--mem=1G\rreboot", "is not an option"),
    ],
)
def test_job_that_cannot_work_gets_no_script(catalog, option, message):
    reply = cli("sbatch", catalog, option)
    assert (reply.status, reply.out) == (2, "")
    assert message in reply.err
