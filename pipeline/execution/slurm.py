"""Dask workers as SLURM jobs. A job ends at its walltime, so while there is work, another takes its place."""

from __future__ import annotations

import getpass
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping
from typing import Any

from pipeline.errors import ConfigError, PipelineError

_IN_DIRECTIVES = ("account", "job_mem", "job_name", "log_directory", "queue", "walltime")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 5.0, 60.0
"""Seconds between two questions to SLURM's controller, which all users of a cluster share."""
_MOST_ROUNDS = 3
_OPTIONS_HINT = "give SLURMCluster's arguments in the catalog: compute: {slurm: {cores: 8, memory: 32GB, queue: ...}}"


def check_word(value: object, name: str) -> None:
    """Refuse a value that sbatch would split into several options, or cut short, in an `#SBATCH` line."""
    if re.search(r"""[\s"'\\#]""", text := str(value)) or not text.isprintable():
        raise ConfigError(f"{name} cannot be {text!r}", hint="give one word, without spaces, quotes, `#` or `\\`")


class Jobs:
    """dask-jobqueue's cluster, kept at a number of jobs. Its own `adapt` overlooks a lost job of several workers."""

    def __init__(self, count: int, options: Mapping[str, Any], dashboard: str) -> None:
        self.cluster = _cluster(options, dashboard)
        self._count = count
        self._ended_in_vain = 0
        self._pause, self._next_look = _SHORTEST_PAUSE, 0.0
        self._lock = threading.Lock()

    def note_progress(self) -> None:
        """A task has finished, so the jobs that ended before now did not all end in vain."""
        self._ended_in_vain = 0

    def tend(self) -> None:
        """Submit the jobs that are missing. Call it often while waiting for tasks."""
        with self._lock:
            if time.monotonic() < self._next_look:
                return
            silent = self._without_workers()
            ended = self._ended(silent) if silent else []
            self._ended_in_vain += len(ended)
            if self._ended_in_vain >= _MOST_ROUNDS * self._count and len(silent) == self._count:
                raise PipelineError(
                    f"{self._ended_in_vain} SLURM jobs in a row ended before any partition was finished",
                    hint="their logs, slurm-*.out, say why; in `compute.slurm`, check `walltime`, `memory` and "
                    "`interface`. Finished work is kept",
                )
            if ended or not self.cluster.worker_spec:
                self._replace(ended)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE) if silent else _SHORTEST_PAUSE
            self._next_look = time.monotonic() + self._pause

    def _without_workers(self) -> list[str]:
        """The names of the jobs that wait in the queue, are starting, or have ended."""
        workers = [str(worker["name"]) for worker in list(self.cluster.scheduler_info["workers"].values())]
        # The workers of a job of several processes are called JOB-0, JOB-1 and so on.
        working = {*workers, *(name.rpartition("-")[0] for name in workers)}
        return [name for name in self.cluster.worker_spec if name not in working]

    def _ended(self, names: list[str]) -> list[str]:
        """Of some jobs, those that Dask has given up, or that SLURM no longer lists."""
        ids = {name: job.job_id for name, job in list(self.cluster.workers.items())}
        listed = _listed_jobs()
        return [name for name in names if name not in ids or (listed is not None and ids[name] not in listed)]

    def _replace(self, ended: list[str]) -> None:
        from distributed import Status

        wanted = self.cluster.worker_spec
        while len(wanted) < self._count + len(ended):
            wanted.update(self.cluster.new_worker_spec())
        try:
            # This also submits the new jobs and, unlike `scale`, waits for sbatch's answer.
            self.cluster.sync(self.cluster.scale_down, ended)
        except RuntimeError as error:
            for job in self.cluster.workers.values():
                job.status = Status.failed  # or Dask would fail an assertion as it closes the cluster
            reason = str(error).rpartition("stderr:")[2].strip()
            raise ConfigError(f"sbatch refuses a worker's job: {reason}", hint="correct `compute.slurm`") from None


def _listed_jobs() -> list[str] | None:
    """The ids of the user's jobs that wait or run. None if SLURM does not answer, as when its controller is busy."""
    command = ["squeue", "--all", "--noheader", "--format=%i", f"--user={getpass.getuser()}"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return None


def _cluster(options: Mapping[str, Any], dashboard: str) -> Any:
    try:
        from dask_jobqueue.slurm import SLURMCluster
    except ImportError as error:
        hint = "pip install 'chunkline[slurm]'"
        raise ConfigError("the scheduler `slurm` needs dask-jobqueue", hint=hint) from error
    for name in _IN_DIRECTIVES:
        check_word(options.get(name), f"`compute.slurm.{name}`")
    if not shutil.which("sbatch"):
        raise ConfigError("the scheduler `slurm` needs the command sbatch", hint="run it on a cluster's login node")
    scheduler = {"dashboard_address": dashboard, **options.get("scheduler_options", {})}
    extra = ["--dashboard-address", dashboard, *options.get("worker_extra_args", ())]
    try:
        return SLURMCluster(**{**options, "scheduler_options": scheduler, "worker_extra_args": extra})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"dask-jobqueue refuses `compute.slurm`: {error}", hint=_OPTIONS_HINT) from error
